"""Loop nests, and the buffers that live in them."""

from __future__ import annotations

from functools import lru_cache
from math import prod

from satura.ir.dtypes import DType
from satura.ir.index import Var
from satura.ir.interned import Interned
from satura.ir.values.nodes import Band, Load, Value


class Level(Interned):
    """One loop of a nest. It cuts each axis of `band` into tiles of the matching size."""

    band: Band
    sizes: tuple[int, ...]
    carried: bool  # Its turns hand on a running maximum.


Nest = tuple[Level, ...]
# The role of a buffer that holds what one turn gives to a fold that is split among cores. Each turn has its own.
SHARE = "share"
# The role under which all of those are read at once. The turn is then one more axis.
SHARES = "shares"


class Buffer(Value):
    """The tile of `value` in `nest`, in memory. At the top that is the whole value."""

    nest: Nest
    value: Value
    role: str  # Empty, unless the value has several buffers in this nest.

    def __post_init__(self) -> None:
        turn = [turn_axis(self.nest)] if self.role == SHARES else []
        self.follow(self.value.dtype, own=self.value.axes.union(turn))
        self.derive(fixed=self.value.fixed and not self.nest)

    @property
    def stored(self) -> DType:
        """Its type in a CPU's memory. Packed weights stay as narrow as they came."""
        return self.value.stored if self.fixed and isinstance(self.value, Load) else self.dtype

    @property
    def is_local(self) -> bool:
        """Whether it belongs to one task, and ends with it."""
        return bool(self.nest) and self.role not in (SHARE, SHARES)


@lru_cache(maxsize=1 << 12)
def tile_lengths(size: int, cuts: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    """Each length that results from cutting `size` by each of `cuts` in turn, with its count. Longest first."""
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
    """The tile sizes of the loops over `axis`, outermost first."""
    return tuple(level.sizes[level.band.index(axis)] for level in nest if axis in level.band)


@lru_cache(maxsize=1 << 14)
def extent(nest: Nest, axis: Var) -> int:
    """The length of the longest tile of `axis`. For a symbolic axis that no loop cuts, a typical one."""
    return min((axis.size, *cuts(nest, axis)))


def longest(nest: Nest, axis: Var) -> int:
    """As `extent`, but exact, and so perhaps symbolic."""
    return min(cuts(nest, axis), default=axis.length) if axis.is_symbolic else extent(nest, axis)


def tile_count(level: Level) -> int:
    """The exact turns of a loop at the top."""
    return prod((axis.length - 1) // size + 1 for axis, size in zip(level.band, level.sizes, strict=True))


@lru_cache(maxsize=1 << 12)
def trip_count(nest: Nest) -> int:
    """How often the body of a nest runs."""
    axes = {axis for level in nest for axis in level.band}
    return prod(sum(count for _, count in tile_lengths(axis.size, cuts(nest, axis))) for axis in axes)


def turn_axis(nest: Nest) -> Var:
    return Var("turn", 0, trip_count(nest) - 1)


def tile_sizes(band: Band, positions: int) -> tuple[int, ...]:
    """Tiles of about `positions` elements, whole along the innermost axes."""
    sizes = []
    for axis in reversed(band):
        sizes.append(max(1, min(axis.size, positions)))
        positions //= axis.size
    return tuple(reversed(sizes))


def shared_depth(first: Nest, second: Nest) -> int:
    """How many outer loops two nests have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((depth for depth, (a, b) in pairs if a is not b), min(len(first), len(second)))
