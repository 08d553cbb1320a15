"""Counts the instructions, traffic and waits of one block under a thread layout, over all turns of all groups.

schedule/gpu ranks layouts by them, and cost/gpu/resources.py adds them up for a kernel.
"""

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import NamedTuple

from satura.cost.arithmetic import instructions
from satura.cost.common import miss_rate
from satura.cost.gpu.transactions import SECTOR, accesses
from satura.ir.index import Var
from satura.ir.tiles.gpu.exchange import EXCHANGED_BITS, EXCHANGED_VALUES
from satura.ir.tiles.gpu.layouts import FRAGMENT, WARP, WARP_BITS, Phase, ThreadLayout, initial_accumulator, phases
from satura.ir.tiles.gpu.memory import Allocation, contiguous_axis, loads_as_matrix, vector_access
from satura.ir.tiles.gpu.warpgroups import ROWS, by_descriptor, columns_at_once
from satura.ir.tiles.nests import cuts, extent, tile_lengths, tiled_axes, tiles_along, trip_count
from satura.ir.tiles.program import Block, MemoryRef
from satura.ir.values.nodes import Apply, PartialFold, Prefix, Value, volume
from satura.targets.device import Gpu

# The instructions of the scalar functions that cost a GPU otherwise than a CPU's vector unit.
_INSTRUCTIONS = {"max": 1, "min": 1, "exp": 8, "exp_nonpositive": 4, "sqrt": 8, "recip": 6, "pow": 60}
_IN_FLIGHT = 4  # turns of a loop whose loads the compiler issues together
_BARRIER, _SHUFFLE, _SHARED_LATENCY = 40, 25, 30  # cycles
_BULK_ISSUES = 10  # instructions that start one bulk copy
_PASS = 128  # bytes that shared memory serves in a cycle
_L1_SHARE = 48 << 10  # bytes of L1 that a group can count on


class Work(NamedTuple):
    issues: float = 0  # warp instructions
    passes: float = 0  # cycles of the port of L1 and shared memory
    sectors: float = 0  # that loads and stores of global memory ask for
    fetched: float = 0  # bytes of those sectors that miss L1
    products: float = 0  # multiply-adds of matrix instructions, as if all ran at the device's `matrix_rate`
    trips: float = 0  # times that a group waits for global memory
    stalls: float = 0  # cycles that a group waits for anything else

    def plus(self, other: Iterable[float], times: float = 1) -> "Work":
        return Work(*(x + y * times for x, y in zip(self, other, strict=True)))


def bulk_work(block: Block, alloc: Allocation) -> Work:
    """A bulk copy takes no thread's time but one's."""
    assert alloc.swizzle
    copies, nbytes = trip_count(block.nest), volume(block.axes) * alloc.stored.itemsize
    nbytes *= prod(tiles_along(block.nest, axis) for axis in tiled_axes(block.nest).difference(block.axes))
    issues = copies * _BULK_ISSUES * alloc.swizzle.pitch // alloc.swizzle.width
    return Work(issues, copies * alloc.nbytes / _PASS / 2, nbytes / SECTOR, nbytes, trips=copies)


def barrier(warps: int) -> Work:
    return Work(issues=warps, stalls=_BARRIER)


@lru_cache(maxsize=1 << 14)
def work(block: Block, layout: ThreadLayout, allocs: tuple[Allocation | None, ...], threads: int, gpu: Gpu) -> Work:
    """`allocs` has one for each of the block's memories, and None for those in registers."""
    places, warps, total = dict(zip(block.memories, allocs, strict=True)), threads // WARP, Work()
    for phase in phases(block, layout):
        turns = _turns(block, layout, {*block.axes, *phase.band})
        issues = 2.0 + sum(_instructions(x) * _slots(x, phase) for x in phase.values)
        total = total.plus(Work(issues=issues * warps * turns))
        reads = [places[x] for x in phase.values if isinstance(x, MemoryRef) and x is not block.target]
        if any(alloc and not alloc.shared for alloc in reads):
            total = total.plus(Work(trips=max(_turns(block, layout, ()), turns / _IN_FLIGHT)))
        elif any(reads):
            total = total.plus(Work(stalls=_SHARED_LATENCY * max(_turns(block, layout, ()), turns / _IN_FLIGHT)))
        for at, x in enumerate(phase.values):
            if isinstance(x, MemoryRef) and (alloc := places[x]):
                total = total.plus(_traffic(block, layout, phase, at, alloc, warps, gpu))
    for fold in block.folds:
        total = total.plus(
            _matrices(block, layout, fold, warps) if layout.matrix else _exchange(block, layout, fold, warps, gpu)
        )
    return total


def _instructions(value: Value) -> float:
    fn = value.fn if isinstance(value, Apply | PartialFold | Prefix) else ""
    return _INSTRUCTIONS.get(fn) or min(instructions(value), 40 * value.dtype.itemsize / 4)


def _slots(value: Value, phase: Phase) -> int:
    """How many elements of a value one thread computes in one turn."""
    return prod(len(phase.by_axis[axis].offsets) for axis in value.axes.union(getattr(value, "band", ())))


def _turns(block: Block, layout: ThreadLayout, looped: Iterable[Var], ignored: Iterable[Var] = ()) -> int:
    """How often the block's loops over the axes `looped` run their body, in all tiles but those along `ignored`."""
    looped, total = set(looped), 1
    for axis in looped.union(*(level.band for level in block.nest)).difference(ignored):
        step = layout.of[axis].step if axis in looped else axis.size
        total *= sum(count * -(-length // step) for length, count in tile_lengths(axis.size, cuts(block.nest, axis)))
    return total


def _traffic(
    block: Block, layout: ThreadLayout, phase: Phase, at: int, alloc: Allocation, warps: int, gpu: Gpu
) -> Work:
    """The loads or stores of the memory that is value `at` of a phase."""
    memory, stores = phase.values[at], not phase.band and at == len(phase.values) - 1
    assert isinstance(memory, MemoryRef)
    repeats: float = _turns(block, layout, {*block.axes, *phase.band}, memory.axes)
    own_warps = 1 << sum(bit >= WARP_BITS for axis in memory.axes for bit in phase.by_axis[axis].bits)
    repeats *= 1 if memory is block.target else warps / own_warps  # Each warp loads for itself, but only one stores.
    if (matrix := layout.matrix) and phase.band:
        outer = matrix.rows if phase.by_axis is layout.of else matrix.columns
        depth = matrix.depth(phase.band)
        if memory.axes >= {outer, depth} and by_descriptor(memory, alloc, outer, depth, layout, block.nest):
            # Each instruction reads both of its factors anew. The warps of a warpgroup share the right one.
            reuse = ROWS if outer is matrix.columns else columns_at_once(layout)
            elements = layout.held(block.axes) * WARP * warps / reuse
            elements *= prod(layout.of[x].step for x in phase.band) * _turns(block, layout, {*block.axes, *phase.band})
            return Work(passes=elements * alloc.stored.itemsize / _PASS)
        if memory.axes >= {outer, depth} and loads_as_matrix(memory, alloc, outer, depth, layout, block.nest):
            fragments = _slots(memory, phase) / 2 * warps * _turns(block, layout, {*block.axes, *phase.band})
            return Work(issues=fragments / 4, passes=fragments)
    pack = vector_access(memory, alloc, phase.by_axis, block, gpu.vector_bytes)
    count, sectors, passes = (x * repeats for x in accesses(memory, alloc, phase.by_axis, block.nest, pack))
    fetched = sectors * SECTOR
    if not stores and not alloc.shared:
        # What a block reads of one tile comes from L2 once, if L1 can hold it meanwhile.
        along = contiguous_axis(memory, block.nest)
        waste = max(1, SECTOR / alloc.stored.itemsize / (extent(block.nest, along) if along else 1))
        tile = prod(extent(block.nest, axis) for axis in memory.axes) * alloc.stored.itemsize * waste
        once = min(fetched, tile * _turns(block, layout, ()))
        fetched = once + (fetched - once) * miss_rate(tile, _L1_SHARE)
    return Work(issues=count * (1.2 if alloc.shared else 2.5), passes=passes, sectors=sectors, fetched=fetched)


def _exchange(block: Block, layout: ThreadLayout, fold: PartialFold | Prefix, warps: int, gpu: Gpu) -> Work:
    """The threads along a fold combine their results: by shuffles within a warp, and else through shared memory."""
    bits, sums = layout.bits(fold.band), layout.held(block.axes)
    shuffled = sum(bit < gpu.shuffle_bits for bit in bits)
    through_memory = len(bits) - shuffled
    rounds = -(-through_memory // EXCHANGED_BITS)
    moves = sums * warps * (shuffled + rounds * (1 + 2 ** (through_memory / max(rounds, 1))))
    each = Work(issues=2 * moves, passes=moves, stalls=shuffled * _SHUFFLE)
    each = each.plus(barrier(warps), 2 * rounds * -(-sums // EXCHANGED_VALUES))
    return Work().plus(each, _turns(block, layout, block.axes))


def _matrices(block: Block, layout: ThreadLayout, fold: PartialFold | Prefix, warps: int) -> Work:
    assert layout.matrix
    results = layout.held(block.axes) * WARP * warps
    depth = prod(layout.of[axis].step for axis in fold.band)
    products = results * depth * _turns(block, layout, {*block.axes, *fold.band})
    row, columns = layout.matrix.instruction, columns_at_once(layout) / 3 if layout.matrix.by_warpgroups else FRAGMENT
    return Work(issues=products / (row.side * row.depth * columns), products=products / row.speed)


@lru_cache(maxsize=1 << 13)
def temporaries(block: Block, layout: ThreadLayout) -> int:
    """An estimate of the registers that a block needs beside those of its buffers."""

    def words(value: Value, phase: Phase, most: int) -> int:
        return min(_slots(value, phase), most) * max(1, value.dtype.itemsize // 4)

    def operands(phase: Phase) -> int:
        """The compiler need not load all operands at once, so each counts up to a cap."""
        steps = prod(len(phase.by_axis[axis].offsets) for axis in phase.band)
        reads = [x for x in phase.values if isinstance(x, MemoryRef) and x is not block.target]
        if layout.matrix and layout.matrix.by_warpgroups and phase.band:
            return 0  # Its factors are in shared memory, or in the registers of a buffer.
        if layout.matrix:
            return sum(words(x, phase, 16 * steps) for x in reads) * 2 // steps
        return sum(words(x, phase, 32 if phase.band else 16) for x in reads)

    sums = 0 if initial_accumulator(block, layout) else layout.held(block.axes)
    held = sum(max(1, fold.dtype.itemsize // 4) * sums for fold in block.folds)
    return held + min(80, sum(map(operands, phases(block, layout))))
