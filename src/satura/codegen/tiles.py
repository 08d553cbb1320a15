"""Where the loops over tiles stand: their counters, and the tile of each axis. Every back end counts them alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from satura.ir.index import Index, Var, const
from satura.schedule.terms import Level, Nest, extent


@dataclass(frozen=True)
class Span:
    """The current tile of one axis."""

    offsets: tuple[tuple[int, Index], ...]  # What each enclosing loop adds to the position, with the loop's depth.
    length: str  # as source code
    lengths: frozenset[int]  # all that it can be

    @staticmethod
    def whole(axis: Var) -> Span:
        return Span((), str(axis.size), frozenset([axis.size]))

    def start(self, depth: int = 0) -> Index:
        """Where the tile starts, counted from the start of the tile `depth` loops deep."""
        return sum((offset for level, offset in self.offsets if level >= depth), const(0))

    def shifted(self, depth: int, offset: Index) -> Span:
        return replace(self, offsets=(*self.offsets, (depth, offset)))

    def narrowed(self, depth: int, size: int, counter: Var, least: Callable[[str, str, int], None]) -> Span:
        """The tile that `counter` stands at. If its length varies, `least(name, a, b)` has to declare that."""
        lengths = frozenset(piece for whole in self.lengths for piece in (min(size, whole), whole % size) if piece)
        length = str(max(lengths))
        if len(lengths) > 1:
            length = f"{counter}_length"
            least(length, f"{self.length} - {size} * {counter}", size)
        return Span(self.shifted(depth, counter.index * size).offsets, length, lengths)


def counters(nest: Nest) -> list[tuple[Var, int, Var]]:
    """For each axis that the innermost loop of a nest cuts: the tile size, and the loop's counter."""
    level, depth = nest[-1], len(nest) - 1
    counts = [
        (axis, size, -(-extent(nest[:-1], axis) // size)) for axis, size in zip(level.band, level.sizes, strict=True)
    ]
    return [(axis, size, Var(f"{axis}_tile{depth}", 0, count - 1)) for axis, size, count in counts if count > 1]


def largest(index: Index, spans: Mapping[Var, Span], spell: Callable[[Index], str]) -> str:
    """The largest value of an affine index within the current tile."""
    tiles = {axis: spans.get(axis) or Span.whole(axis) for axis in sorted(index.vars, key=repr)}
    corner = spell(index.substitute({axis: span.start() for axis, span in tiles.items()}))
    rising = [f"{step} * ({span.length} - 1)" for axis, span in tiles.items() if (step := index.stride(axis) or 0) > 0]
    return " + ".join([corner, *rising])


def turn_number(level: Level, spans: Mapping[Var, Span]) -> Index:
    """The number of the current turn of the outermost loop."""
    turn = const(0)
    for axis, size in zip(level.band, level.sizes, strict=True):
        if size < axis.size:
            turn = turn * -(-axis.size // size) + spans[axis].offsets[0][1] // size
    return turn
