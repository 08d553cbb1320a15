"""Counts what a block's accesses to one memory cost: instructions, sectors of global memory and passes over
the banks of shared memory. cost/gpu/work.py calls it.
"""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from itertools import product
from math import gcd, prod
from typing import NamedTuple

from satura.ir.index import Var
from satura.ir.sizes import hint
from satura.ir.tiles.gpu.layouts import WARP, WARP_BITS, AxisLayout, by_name
from satura.ir.tiles.gpu.memory import Allocation
from satura.ir.tiles.nests import Nest, cuts, tile_lengths
from satura.ir.tiles.program import MemoryRef
from satura.ir.values.nodes import Lookup

SECTOR = 32  # bytes
_LINE = 128
_BANKS, _WORD = 32, 4
_SCATTERED = 4099 * _LINE + _WORD  # the stride in bytes that is assumed where addresses depend on data


class Accesses(NamedTuple):
    instructions: float
    sectors: float
    passes: float  # cycles of the port that L1 and shared memory have in common


class _Pattern(NamedTuple):
    """How a warp's lanes lie along one axis."""

    lanes: tuple[tuple[int, int], ...]  # for each bit of the lane's number: the bit, and the positions that it adds
    stride: int  # bytes
    left: int  # positions from the first lane's to the end of the tile. Lanes past them are masked.


def accesses(
    memory: MemoryRef, alloc: Allocation, by_axis: Mapping[Var, AxisLayout], nest: Nest, pack: tuple[Var, int] | None
) -> Accesses:
    """The cost of accessing each element of the memory once. `pack` is the axis and length of a vector access."""
    itemsize = alloc.stored.itemsize
    origin = dict.fromkeys(alloc.address.vars, 0)
    start = hint(alloc.address.evaluate(origin))
    alignment, cases = SECTOR, []
    for axis in by_name(memory.axes):
        step = alloc.address.stride(axis)
        step = hint(alloc.address.evaluate(origin | {axis: 1}) - start if step is None else step)
        stride = _SCATTERED if isinstance(memory, Lookup) and axis in memory.offset.axes else step * itemsize
        vector = pack[1] if pack and pack[0] is axis else 1
        lanes, lefts, unit = _axis_patterns(by_axis[axis], axis.size, cuts(nest, axis), vector)
        alignment = gcd(alignment, (0 if stride == _SCATTERED else stride) * unit)
        cases.append([(_Pattern(lanes, stride, left), count) for left, count in lefts])
    width, total = itemsize * (pack[1] if pack else 1), [0.0, 0.0, 0.0]
    for case in product(*cases):
        count, patterns = prod(count for _, count in case), tuple(x for x, _ in case if x.lanes)
        if alloc.shared:
            sectors, passes = 0.0, _bank_passes(patterns, width)
        else:
            sectors, passes = _sectors(patterns, width, start * itemsize % alignment, alignment)
        total = [total[0] + count, total[1] + count * sectors, total[2] + count * passes]
    return Accesses(*total)


@lru_cache(maxsize=1 << 13)
def _axis_patterns(
    along: AxisLayout, size: int, tiles: tuple[int, ...], pack: int
) -> tuple[tuple[tuple[int, int], ...], list[tuple[int, int]], int]:
    """Along one axis: the lanes, how many instructions have each `_Pattern.left`, and the alignment of their starts."""
    lanes = tuple((bit, stride) for bit, stride in along.bits.items() if bit < WARP_BITS)
    width, starts = 1 + sum(stride for _, stride in lanes), along.offsets[::pack]
    for stride in (stride for bit, stride in along.bits.items() if bit >= WARP_BITS):
        starts = [*starts, *(start + stride for start in starts)]
    lefts: Counter[int] = Counter()
    for length, count in tile_lengths(size, tiles):
        lefts[width] += count * (length // along.step) * len(starts)
        for start in starts:
            lefts[min(width, max(0, length % along.step - start))] += count
    unit = gcd(*(x for x in (*starts, along.step, *tiles) if x < size))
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
    """The sectors of one instruction, averaged over its possible alignments, and the cycles that L1 needs for it."""
    addresses, starts = _addresses(patterns), range(offset, SECTOR, alignment)
    sectors = sum(len({(start + x) // SECTOR for x in addresses}) for start in starts) / len(starts)
    return sectors, max(len({x // _LINE for x in addresses}) / 2, sectors * SECTOR / _LINE, 1, width / 8)


@lru_cache(maxsize=1 << 13)
def _bank_passes(patterns: tuple[_Pattern, ...], width: int) -> float:
    """The passes that bank conflicts force. In one pass a bank serves one word, to any number of lanes."""
    words = {(x + byte) // _WORD for x in _addresses(patterns) for byte in range(0, width, _WORD)}
    return max(*Counter(word % _BANKS for word in words).values(), width // 8)
