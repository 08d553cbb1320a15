"""What the accesses of a warp cost: sectors and lines of global memory, and passes over the banks of shared memory."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from satura.ir.index import Var
from satura.ir.tiles.gpu.layouts import WARP, WARP_BITS, AxisLayout, by_name
from satura.ir.tiles.gpu.program import Allocation
from satura.ir.tiles.nests import Nest, cuts, tile_lengths
from satura.ir.tiles.program import MemoryRef
from satura.ir.values.nodes import Lookup

SECTOR = 32  # bytes
_LINE = 128
_BANKS, _WORD = 32, 4
_SCATTERED = 4099 * _LINE + _WORD  # Stands for the bytes between two elements whose addresses are data.


class Accesses(NamedTuple):
    instructions: float
    sectors: float
    passes: float  # cycles of the port that L1 and shared memory have in common


class _Pattern(NamedTuple):
    """How a warp's lanes lie along one axis."""

    lanes: tuple[tuple[int, int], ...]  # for each bit of the lane's number: the bit, and the positions that it adds
    stride: int  # bytes
    left: int  # positions of the tile from the first lane's on


def accesses(
    memory: MemoryRef, home: Allocation, spreads: Mapping[Var, AxisLayout], nest: Nest, pack: tuple[Var, int] | None
) -> Accesses:
    """For one sweep over all tiles of the memory's axes, by the warps that differ along them."""
    itemsize = home.stored.itemsize
    origin = dict.fromkeys(home.address.vars, 0)
    start = home.address.evaluate(origin)
    alignment, cases = SECTOR, []
    for axis in by_name(memory.axes):
        step = home.address.stride(axis)
        step = home.address.evaluate(origin | {axis: 1}) - start if step is None else step
        stride = _SCATTERED if isinstance(memory, Lookup) and axis in memory.offset.axes else step * itemsize
        lanes, lefts, unit = _corners(
            spreads[axis], axis.size, cuts(nest, axis), pack[1] if pack and pack[0] is axis else 1
        )
        alignment = gcd(alignment, (0 if stride == _SCATTERED else stride) * unit)
        cases.append([(_Pattern(lanes, stride, left), count) for left, count in lefts])
    width, total = itemsize * (pack[1] if pack else 1), [0.0, 0.0, 0.0]
    for case in product(*cases):
        count, patterns = prod(count for _, count in case), tuple(x for x, _ in case if x.lanes)
        if home.shared:
            sectors, passes = 0.0, _bank_passes(patterns, width)
        else:
            sectors, passes = _sectors(patterns, width, start * itemsize % alignment, alignment)
        total = [total[0] + count, total[1] + count * sectors, total[2] + count * passes]
    return Accesses(*total)


@lru_cache(maxsize=1 << 13)
def _corners(
    spread: AxisLayout, size: int, tiles: tuple[int, ...], pack: int
) -> tuple[tuple[tuple[int, int], ...], list[tuple[int, int]], int]:
    """Along one axis: the lanes, how many instructions have each length left, and what divides all of their starts."""
    lanes = tuple((bit, stride) for bit, stride in spread.bits.items() if bit < WARP_BITS)
    reach, corners = 1 + sum(stride for _, stride in lanes), spread.offsets[::pack]
    for stride in (stride for bit, stride in spread.bits.items() if bit >= WARP_BITS):
        corners = [*corners, *(corner + stride for corner in corners)]
    lefts: Counter[int] = Counter()
    for length, count in tile_lengths(size, tiles):
        lefts[reach] += count * (length // spread.step) * len(corners)
        for corner in corners:
            lefts[min(reach, max(0, length % spread.step - corner))] += count
    unit = gcd(*(x for x in (*corners, spread.step, *tiles) if x < size))
    return lanes, [(left, count) for left, count in lefts.items() if left and count], unit


def _addresses(patterns: tuple[_Pattern, ...]) -> set[int]:
    found = set()
    for lane in range(WARP):
        positions = [sum(stride for bit, stride in x.lanes if lane >> bit & 1) for x in patterns]
        if all(position < x.left for position, x in zip(positions, patterns, strict=True)):
            found.add(sum(position * x.stride for position, x in zip(positions, patterns, strict=True)))
    return found


@lru_cache(maxsize=1 << 13)
def _sectors(patterns: tuple[_Pattern, ...], width: int, offset: int, alignment: int) -> tuple[float, float]:
    """The sectors of one instruction, as a mean over where it may start, and the cycles that its lines take."""
    addresses, starts = _addresses(patterns), range(offset, SECTOR, alignment)
    sectors = sum(len({(start + x) // SECTOR for x in addresses}) for start in starts) / len(starts)
    return sectors, max(len({x // _LINE for x in addresses}) / 2, sectors * SECTOR / _LINE, 1, width / 8)


@lru_cache(maxsize=1 << 13)
def _bank_passes(patterns: tuple[_Pattern, ...], width: int) -> float:
    """A bank gives one word in a pass, to any number of lanes."""
    words = {(x + byte) // _WORD for x in _addresses(patterns) for byte in range(0, width, _WORD)}
    return max(*Counter(word % _BANKS for word in words).values(), width // 8)
