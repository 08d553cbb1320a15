"""Loop nests, the buffers that live in them, and the tile lengths and trip counts that follow from them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import ClassVar

from satura.ir.dtypes import DType
from satura.ir.index import Index, Var, vars_in
from satura.ir.interned import Interned
from satura.ir.values.halos import Follower, leader_of, overlap
from satura.ir.values.nodes import Band, Load, Value


class Level(Interned):
    """One loop of a nest. It cuts each axis of `band` into tiles of the matching size."""

    band: Band
    sizes: tuple[int, ...]
    carried: bool  # Each iteration hands the state of a fold on to the next.
    rolling: bool  # It has one axis, and each iteration hands the halos of its stages on to the next.


Nest = tuple[Level, ...]
# When a fold is split among cores, each iteration writes its partial result to its own copy of a buffer in this role.
SHARE = "share"
# A buffer in this role reads all of those copies at once, with the iteration as one more axis.
SHARES = "shares"
# This one does too, but each iteration has the copy of the one before it, and the first has that of the last.
EARLIER = "earlier"


class Buffer(Value):
    """The tile of `value` in `nest`, in memory. At the top that is the whole value."""

    nest: Nest
    value: Value
    role: (
        str  # It tells one value's buffers apart: "", one of the above, "total", "stage", "rows" or a part of a state.
    )

    def __post_init__(self) -> None:
        iteration = [iteration_axis(self.nest)] if self.role in (SHARES, EARLIER) else []
        self.infer_attributes(self.value.dtype, own=self.value.axes.union(iteration))
        self.derive(fixed=self.value.fixed and not self.nest)

    @property
    def stored(self) -> DType:
        """Its type in a CPU's memory. Packed weights stay as narrow as they came."""
        return self.value.stored if self.fixed and isinstance(self.value, Load) else self.dtype

    @property
    def is_local(self) -> bool:
        """Whether it belongs to one task, and ends with it."""
        return bool(self.nest) and self.role not in (SHARE, SHARES, EARLIER)


class Window(Value):
    """The element of a stage's `buffer` at which each of its axes `over` has the matching position of `index`."""

    buffer: Buffer
    over: tuple[Var, ...]
    index: tuple[Index, ...]

    def __post_init__(self) -> None:
        self.infer_attributes(self.buffer.dtype, own=vars_in(self.index))
        self.derive(fixed=self.buffer.fixed, positions=dict(zip(self.over, self.index, strict=True)))

    positions: ClassVar[dict[Var, Index]]


def rolled_axes(nest: Nest, axes: Iterable[Var]) -> list[Var]:
    """Those of `axes` whose tiles a rolling loop of the nest moves."""
    return [axis for level in nest if level.rolling for axis in axes if leader_of(axis) is level.band[0]]


def _reach(nest: Nest, axis: Follower, length: int) -> int:
    """The length of a follower's tile, if its leader's has this one. In a rolling loop, that of its new part."""
    return axis.reach(length) - (overlap(axis) if rolled_axes(nest, [axis]) else 0)


@lru_cache(maxsize=1 << 12)
def tile_lengths(size: int, cuts: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    """The lengths that result from tiling `size` by each of `cuts`, with how often each occurs. Longest first."""
    counts = {size: 1}
    for cut in cuts:
        finer: dict[int, int] = {}
        for length, count in counts.items():
            for piece, number in ((cut, length // cut), (length % cut, 1)):
                if piece and number:
                    finer[piece] = finer.get(piece, 0) + number * count
        counts = finer
    return tuple(sorted(counts.items(), reverse=True))


@lru_cache(maxsize=1 << 14)
def cuts(nest: Nest, axis: Var) -> tuple[int, ...]:
    """The tile sizes of the loops over `axis`, outermost first. For a follower, the steps between its tiles."""
    if isinstance(axis, Follower):
        return tuple(axis.scale * size for size in cuts(nest, axis.leader))
    return tuple(level.sizes[level.band.index(axis)] for level in nest if axis in level.band)


@lru_cache(maxsize=1 << 14)
def extent(nest: Nest, axis: Var) -> int:
    """The length of the longest tile of `axis`. For a symbolic axis that no loop cuts, a typical one."""
    if isinstance(axis, Follower):
        return _reach(nest, axis, extent(nest, axis.leader))
    return min((axis.size, *cuts(nest, axis)))


def lengths_in(nest: Nest, axis: Var) -> tuple[tuple[int, int], ...]:
    """The lengths of an axis's tiles, with how often each occurs. Those of a follower overlap."""
    if isinstance(axis, Follower):
        lengths = tuple((_reach(nest, axis, length), count) for length, count in lengths_in(nest, axis.leader))
        if not rolled_axes(nest, [axis]):
            return lengths
        runs = tiles_along(tuple(level for level in nest if not level.rolling), axis.leader)
        return *lengths, *((n, count * runs) for n, count in tile_lengths(overlap(axis), cuts(nest, axis)[-1:]))
    return tile_lengths(axis.size, cuts(nest, axis))


def longest(nest: Nest, axis: Var) -> int:
    """The length of the longest tile of `axis`. It is symbolic if the axis is and no loop cuts it."""
    if isinstance(axis, Follower):
        return _reach(nest, axis, longest(nest, axis.leader))
    return min(cuts(nest, axis), default=axis.length) if axis.is_symbolic else extent(nest, axis)


def loop_bound(nest: Nest, axis: Var) -> int:
    """The longest tile of `axis`, or the axis's own length if that provably fits in one tile, and so gets no loop."""
    if isinstance(axis, Follower):
        return _reach(nest, axis, loop_bound(nest, axis.leader))
    sizes = cuts(nest, axis)
    fits = sizes and sizes[0] == min(sizes) and (axis.length - 1) // sizes[0] == 0
    return axis.length if fits else longest(nest, axis)


def tiles_along(nest: Nest, axis: Var, *finer: int) -> int:
    """How many tiles a nest cuts an axis into, if each is then also cut by the sizes `finer`."""
    return sum(count for _, count in tile_lengths(axis.size, cuts(nest, axis) + finer))


def tiled_axes(nest: Nest) -> set[Var]:
    return {axis for level in nest for axis in level.band}


def tile_count(level: Level) -> int:
    """The exact, and so perhaps symbolic, trip count of an outermost loop."""
    return prod((axis.length - 1) // size + 1 for axis, size in zip(level.band, level.sizes, strict=True))


@lru_cache(maxsize=1 << 12)
def trip_count(nest: Nest) -> int:
    """How often the body of a nest runs."""
    return prod(tiles_along(nest, axis) for axis in tiled_axes(nest))


def iteration_axis(nest: Nest) -> Var:
    """An axis with one position for each iteration of an outermost loop."""
    return Var("turn", 0, tile_count(nest[0]) - 1)


def divides_tiles(step: int, nest: Nest, axis: Var) -> bool:
    """Whether every tile of an axis is provably a multiple of `step` long."""
    return all(length % step == 0 for length in (axis.length, *cuts(nest, axis)))


def is_bounded(buffer: Buffer) -> bool:
    """Whether its tile has a largest size that is known before the call."""
    return all(cuts(buffer.nest, axis) or not axis.is_symbolic for axis in buffer.axes)


def tile_sizes(band: Band, positions: int) -> tuple[int, ...]:
    """The sizes of a tile of about `positions` elements, which takes the innermost axes whole."""
    sizes = []
    for axis in reversed(band):
        sizes.append(max(1, min(axis.size, positions)))
        positions //= axis.size
    return tuple(reversed(sizes))


def shared_depth(first: Nest, second: Nest) -> int:
    """How many outer loops two nests have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((depth for depth, (a, b) in pairs if a is not b), min(len(first), len(second)))
