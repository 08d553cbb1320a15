"""The counters of loops over tiles, and the current tile of each axis, as every back end's printer tracks them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from satura.codegen.writer import c_size
from satura.ir.index import Index, Var, const
from satura.ir.sizes import hint
from satura.ir.tiles.nests import Level, Nest, longest
from satura.ir.values.halos import Follower


@dataclass(frozen=True)
class Span:
    """The current tile of one axis."""

    offsets: tuple[tuple[int, Index], ...]  # What each enclosing loop adds to the position, with the loop's depth.
    length: str  # as source code
    lengths: frozenset[int]  # Its possible values. On a symbolic axis this is empty, and any up to `limit` occur.
    limit: int = 0

    @staticmethod
    def whole(axis: Var) -> Span:
        if axis.is_symbolic:
            return Span((), c_size(axis.length), frozenset(), axis.length)
        return Span((), str(axis.size), frozenset([axis.size]))

    @property
    def longest(self) -> int:
        return max(self.lengths, default=self.limit)

    def start(self, depth: int = 0) -> Index:
        """Where the tile starts, counted from the start of the tile `depth` loops deep."""
        return sum((offset for level, offset in self.offsets if level >= depth), const(0))

    def shifted(self, depth: int, offset: Index) -> Span:
        return replace(self, offsets=(*self.offsets, (depth, offset)))

    def followed(self, axis: Follower) -> Span:
        """The tile of an axis that follows this one."""
        lengths = frozenset(map(axis.reach, self.lengths))
        length = str(max(lengths)) if len(lengths) == 1 else f"({axis.scale} * {self.length} + {axis.reach(0)})"
        offsets = tuple((depth, offset * axis.scale) for depth, offset in self.offsets)
        return Span(offsets, length, lengths, axis.reach(self.longest))

    def narrowed(self, depth: int, size: int, counter: Var, least: Callable[[str, str, int], None]) -> Span:
        """The tile at `counter`. If its length varies, `least(name, a, b)` must declare `name` as `min(a, b)`."""
        lengths = frozenset(piece for whole in self.lengths for piece in (min(size, whole), whole % size) if piece)
        lengths = frozenset([1]) if size == 1 else lengths
        length = str(max(lengths, default=size))
        if len(lengths) != 1:
            length = f"{counter}_length"
            least(length, f"{self.length} - {size} * {counter}", size)
        return Span(self.shifted(depth, counter.index * size).offsets, length, lengths, size)


def span_of(axis: Var, spans: Mapping[Var, Span]) -> Span:
    """The current tile of an axis, given those of the axes that loops have cut."""
    if isinstance(axis, Follower) and axis.leader in spans and axis not in spans:
        return spans[axis.leader].followed(axis)
    return spans.get(axis) or Span.whole(axis)


def counters(nest: Nest) -> list[tuple[Var, int, Var]]:
    """For each axis that the innermost loop of a nest cuts: the tile size, and the loop's counter."""
    level, depth = nest[-1], len(nest) - 1
    lasts = [(x, size, (longest(nest[:-1], x) - 1) // size) for x, size in zip(level.band, level.sizes, strict=True)]
    return [(axis, size, Var(f"{axis}_tile{depth}", 0, last)) for axis, size, last in lasts if last != 0]


def max_in_tile(index: Index, spans: Mapping[Var, Span], spell: Callable[[Index], str]) -> str:
    """The largest value of an affine index within the current tile."""
    tiles = {axis: span_of(axis, spans) for axis in sorted(index.vars, key=repr)}
    corner = spell(index.substitute({axis: span.start() for axis, span in tiles.items()}))
    steps = [(index.stride(axis) or 0, span) for axis, span in tiles.items()]
    rising = [f"{c_size(step)} * ({span.length} - 1)" for step, span in steps if hint(step) > 0]
    return " + ".join([corner, *rising])


def iteration_number(level: Level, spans: Mapping[Var, Span]) -> Index:
    """The number of the current iteration of the outermost loop."""
    number = const(0)
    for axis, size in zip(level.band, level.sizes, strict=True):
        if (last := (axis.length - 1) // size) != 0:
            number = number * (last + 1) + spans[axis].offsets[0][1] // size
    return number
