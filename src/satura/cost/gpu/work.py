"""What one block asks of a GPU, summed over all of its turns in all groups."""

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import NamedTuple

from satura.cost.arithmetic import instructions
from satura.cost.common import miss_rate
from satura.cost.gpu.transactions import SECTOR, accesses
from satura.ir.index import Var
from satura.ir.tiles.gpu.layouts import FRAGMENT, WARP, WARP_BITS, Phase, ThreadLayout, carried, phases
from satura.ir.tiles.gpu.program import Allocation, contiguous_axis, loads_as_matrix, packed
from satura.ir.tiles.nests import cuts, extent, tile_lengths
from satura.ir.tiles.program import Block, MemoryRef
from satura.ir.values.nodes import Apply, PartialFold, Prefix, Value
from satura.schedule.gpu.shared_memory import BITS_AT_ONCE, PASSED_AT_ONCE
from satura.targets.device import Gpu

# Where a GPU differs from a CPU's vector unit: it has instructions for these.
_INSTRUCTIONS = {"max": 1, "min": 1, "exp": 8, "exp_nonpositive": 4, "sqrt": 8, "recip": 6, "pow": 60}
_IN_FLIGHT = 4  # turns of a loop whose loads the compiler issues together
_BARRIER, _SHUFFLE, _SHARED_LATENCY = 40, 25, 30  # cycles
_L1_SHARE = 48 << 10  # bytes that a group can count on


class Work(NamedTuple):
    issues: float = 0  # warp instructions
    passes: float = 0  # cycles of the port of L1 and shared memory
    sectors: float = 0  # that loads and stores of global memory ask for
    fetched: float = 0  # bytes of those that L1 does not have
    products: float = 0  # multiply-adds of matrix instructions
    trips: float = 0  # times that a group waits for global memory
    stalls: float = 0  # cycles that a group waits for anything else

    def plus(self, other: Iterable[float], times: float = 1) -> "Work":
        return Work(*(x + y * times for x, y in zip(self, other, strict=True)))


def barrier(warps: int) -> Work:
    return Work(issues=warps, stalls=_BARRIER)


@lru_cache(maxsize=1 << 14)
def work(block: Block, deal: ThreadLayout, homes: tuple[Allocation | None, ...], threads: int, gpu: Gpu) -> Work:
    """`homes` goes with the block's memories, and has None for those in registers."""
    places, warps, total = dict(zip(block.memories, homes, strict=True)), threads // WARP, Work()
    for phase in phases(block, deal):
        turns = _turns(block, deal, {*block.axes, *phase.band})
        issues = 2.0 + sum(_instructions(x) * _slots(x, phase) for x in phase.values)
        total = total.plus(Work(issues=issues * warps * turns))
        reads = [places[x] for x in phase.values if isinstance(x, MemoryRef) and x is not block.target]
        if any(home and not home.shared for home in reads):
            total = total.plus(Work(trips=max(_turns(block, deal, ()), turns / _IN_FLIGHT)))
        elif any(reads):
            total = total.plus(Work(stalls=_SHARED_LATENCY * max(_turns(block, deal, ()), turns / _IN_FLIGHT)))
        for at, x in enumerate(phase.values, 1):
            if isinstance(x, MemoryRef) and (home := places[x]):
                stores = not phase.band and at == len(phase.values)
                total = total.plus(_moving(block, deal, phase, x, home, warps, stores, gpu))
    for fold in block.folds:
        total = total.plus(
            _matrices(block, deal, fold, warps) if deal.matrix else _meeting(block, deal, fold, warps, gpu)
        )
    return total


def _instructions(value: Value) -> float:
    fn = value.fn if isinstance(value, Apply | PartialFold | Prefix) else ""
    return _INSTRUCTIONS.get(fn) or min(instructions(value), 40 * value.dtype.itemsize / 4)


def _slots(value: Value, phase: Phase) -> int:
    return prod(len(phase.spreads[axis].offsets) for axis in value.axes.union(getattr(value, "band", ())))


def _turns(block: Block, deal: ThreadLayout, looped: Iterable[Var], apart: Iterable[Var] = ()) -> int:
    """How often the inside of the block's loops over some axes runs. The axes `apart` are not counted."""
    looped, total = set(looped), 1
    for axis in looped.union(*(level.band for level in block.nest)).difference(apart):
        step = deal.of[axis].step if axis in looped else axis.size
        total *= sum(count * -(-length // step) for length, count in tile_lengths(axis.size, cuts(block.nest, axis)))
    return total


def _moving(
    block: Block,
    deal: ThreadLayout,
    phase: Phase,
    memory: MemoryRef,
    home: Allocation,
    warps: int,
    stores: bool,
    gpu: Gpu,
) -> Work:
    repeats: float = _turns(block, deal, {*block.axes, *phase.band}, memory.axes)
    own_warps = 1 << sum(bit >= WARP_BITS for axis in memory.axes for bit in phase.spreads[axis].bits)
    repeats *= 1 if memory is block.target else warps / own_warps  # Of warps that repeat it, one has the target.
    if (matrix := deal.matrix) and phase.band:
        outer = matrix.rows if phase.spreads is deal.of else matrix.columns
        depth = next(axis for axis in matrix.depths if axis in phase.band)
        if memory.axes >= {outer, depth} and loads_as_matrix(memory, home, outer, depth, deal, block.nest):
            squares = _slots(memory, phase) / 2 * warps * _turns(block, deal, {*block.axes, *phase.band})
            return Work(issues=squares / (matrix.side // FRAGMENT) ** 2, passes=squares * home.stored.itemsize / 2)
    pack = packed(memory, home, phase.spreads, block, gpu.vector_bytes)
    count, sectors, passes = (x * repeats for x in accesses(memory, home, phase.spreads, block.nest, pack))
    fetched = sectors * SECTOR
    if not stores and not home.shared:
        # What a block reads of one tile comes from L2 once, if L1 can hold it meanwhile.
        along = contiguous_axis(memory, block.nest)
        waste = max(1, SECTOR / home.stored.itemsize / (extent(block.nest, along) if along else 1))
        tile = prod(extent(block.nest, axis) for axis in memory.axes) * home.stored.itemsize * waste
        once = min(fetched, tile * _turns(block, deal, ()))
        fetched = once + (fetched - once) * miss_rate(tile, _L1_SHARE)
    return Work(issues=count * (1.2 if home.shared else 2.5), passes=passes, sectors=sectors, fetched=fetched)


def _meeting(block: Block, deal: ThreadLayout, fold: PartialFold | Prefix, warps: int, gpu: Gpu) -> Work:
    """The threads along a fold put their results together: by shuffles within a warp, and else through memory."""
    bits, sums = deal.bits(fold.band), prod(len(deal.of[axis].offsets) for axis in block.axes)
    near = sum(bit < WARP_BITS for bit in bits) if gpu.shuffles else 0
    far = len(bits) - near
    rounds = -(-far // BITS_AT_ONCE)
    moves = sums * warps * (near + rounds * (1 + 2 ** (far / max(rounds, 1))))
    each = Work(issues=2 * moves, passes=moves, stalls=near * _SHUFFLE)
    each = each.plus(barrier(warps), 2 * rounds * -(-sums // PASSED_AT_ONCE))
    return Work().plus(each, _turns(block, deal, block.axes))


def _matrices(block: Block, deal: ThreadLayout, fold: PartialFold | Prefix, warps: int) -> Work:
    assert deal.matrix
    results = prod(len(deal.of[axis].offsets) for axis in block.axes) * WARP * warps
    depth = prod(deal.of[axis].step for axis in fold.band)
    products = results * depth * _turns(block, deal, {*block.axes, *fold.band})
    total = Work(issues=products / (deal.matrix.side**2 * FRAGMENT), products=products)
    if deal.matrix.side == FRAGMENT:  # Opaque matrices give up their elements through shared memory.
        squares = results / FRAGMENT**2
        total = total.plus(Work(issues=6 * squares, passes=4 * squares), _turns(block, deal, block.axes))
    return total


@lru_cache(maxsize=1 << 13)
def temporaries(block: Block, deal: ThreadLayout) -> int:
    """About the registers that a block needs beside those of its buffers."""

    def words(value: Value, phase: Phase, most: int) -> int:
        return min(_slots(value, phase), most) * max(1, value.dtype.itemsize // 4)

    def operands(phase: Phase) -> int:
        """The compiler need not hold more than a vector's worth along a fold, or a few vectors of a stream."""
        steps = prod(len(phase.spreads[axis].offsets) for axis in phase.band)
        reads = [x for x in phase.values if isinstance(x, MemoryRef) and x is not block.target]
        if deal.matrix:
            return sum(words(x, phase, 16 * steps) for x in reads) * 2 // steps
        return sum(words(x, phase, 32 if phase.band else 16) for x in reads)

    sums = 0 if carried(block, deal) else prod(len(deal.of[axis].offsets) for axis in block.axes)
    held = sum(max(1, fold.dtype.itemsize // 4) * sums for fold in block.folds)
    return held + min(80, sum(map(operands, phases(block, deal))))
