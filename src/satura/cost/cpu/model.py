"""Predicts the seconds of a CPU program's kernels: data movement, overlapped with arithmetic, shared among cores.
`search/backends.py` calls it for each candidate.
"""

from math import inf, prod

from satura.cost.common import SETUP_WEIGHT, miss_rate, takes_too_much_memory, unmasked_blocks
from satura.cost.cpu.register_tiles import computed_share
from satura.cost.cpu.traffic import Flow, local_bytes, shared_out, traffic
from satura.ir.index import Var
from satura.ir.sizes import hint
from satura.ir.tiles.nests import Buffer, Window, extent, tiled_axes, trip_count
from satura.ir.tiles.program import Block, CpuProgram, Kernel, blocks, is_prefetched, nbytes, storage
from satura.ir.values.nodes import Load, expands_weights, volume
from satura.targets.device import CACHE_LINE, PAGE, Device, Rates

# Folds walk a stage in many short runs at once. That gets slower as a tile's buffers outgrow so many L2s.
_STAGE_ROOM = 3
_EXPOSED_IF_SPARSE, _EXPOSED_IF_STREAMED = 0.7, 0.5
_ENOUGH_STREAMS, _LONE_STREAM = 4, 0.6  # One stream takes about 45% longer than four, and two 15%.
_CONTESTED_CYCLES = 100  # to take a line from another core
_IN_BURSTS = 1.5  # times as long, if a block asks for the rows of a matrix only in some of its passes over them


def predict(program: CpuProgram, cycles: dict[Block, float], device: Device, weights: int) -> list[float]:
    """The seconds that each kernel takes in a call, in a graph whose frozen tensors have `weights` bytes."""
    memories = {memory for block in program.tilings for memory in block.memories}
    arguments = {x.slot: hint(x.size) * x.stored.itemsize for x in memories if isinstance(x, Load)}
    buffers = {buffer: hint(nbytes(program, buffer)) for buffer in program.layouts}
    if takes_too_much_memory(buffers.values(), arguments.values()) or any(
        x.fixed and expands_weights(x.value) for x in buffers
    ):
        return [inf]
    ordinary = sum(arguments.values()) + sum(size for x, size in buffers.items() if not x.nest and not x.fixed)
    cold = (miss_rate(ordinary, device.caches[2]), miss_rate(max(ordinary, weights), device.caches[2]))
    seconds = []
    for kernel in program.kernels:
        shares = {
            block: min(share, computed_share(block, program.tilings[block], program.lanes) if block.folds else 1)
            for block, share in unmasked_blocks(kernel.body, 1.0)
        }
        flows = list(traffic(kernel, program, device, cold))
        ahead = _take_fetched(flows, program, device.rates)
        total = sum(
            shares[block] * _overlapped(block, cycles[block], own, ahead.get(block, 0), program, device.rates)
            for block, own in flows
        )
        total += _contested_lines(kernel, device) * _CONTESTED_CYCLES
        if any(block.folds and any(isinstance(x, Window) for x in block.memories) for block in shares):
            held = local_bytes(kernel, program)
            total *= 1 + device.rates.crowded * miss_rate(held, _STAGE_ROOM * device.caches[1])
        seconds.append(
            _elapsed(kernel, total, device) / (device.gigahertz * 1e9) * (SETUP_WEIGHT if kernel.once else 1)
        )
    reading = (x for x in program.kernels if any(len(block.memories) > 1 for block in blocks(x.body)))
    kernels = max(sum(not kernel.once for kernel in reading), 1)
    return [each * (1 + device.rates.hand_over * (kernels - 1)) for each in seconds]


def wait_for_line(tensor: int, run: int, device: Device) -> float:
    """The cycles that a line beyond L2 holds up a block, if a tensor of these bytes is read in runs of those."""
    rates, shares = device.rates, {1: 1.0, 2: miss_rate(2 * tensor, device.caches[2])}
    each = {n: rates.per_byte[n] * rates.exposed[n] + (rates.per_run[n] + rates.per_page[n]) / run for n in shares}
    return CACHE_LINE * sum(share * each[level] for level, share in shares.items())


def _take_fetched(flows: list[tuple[Block, list[Flow]]], program: CpuProgram, rates: Rates) -> dict[Block, float]:
    """What one block prefetches, the others find in L2. Takes that out of `flows`, and gives each fetcher's cycles."""
    hosts = {storage(x): (block, share) for block, _ in flows for x, share in program.fetched.get(block, {}).items()}
    ahead = {block: 0.0 for block, _ in hosts.values()}
    for block, own in flows if hosts else ():
        for at, flow in enumerate(own):
            if storage(flow.memory) in hosts:
                (host, share), (near, *far) = hosts[storage(flow.memory)], flow.moved
                cycles = share * sum(amount * rate for amount, rate in zip(far, rates.per_byte[1:], strict=True))
                ahead[host] += cycles * (rates.write_back if flow.memory is block.target else 1)
                own[at] = flow._replace(moved=[near, *((1 - share) * amount for amount in far)])
    return ahead


def _overlapped(
    block: Block, arithmetic: float, flows: list[Flow], ahead: float, program: CpuProgram, rates: Rates
) -> float:
    """The cycles of a block, whose arithmetic hides part of its data movement and of what it fetches `ahead`."""
    movement, exposed = ahead, ahead * rates.exposed_if_prefetched[2]
    streamed = {storage(x.memory): x for each in program.row_prefetches[block].values() for x in each}
    for memory, moved, run, page in flows:
        if memory is block.target and block in program.streamed:
            cycles = volume(memory.axes) * memory.dtype.itemsize * (rates.per_byte[0] + rates.per_byte[2])
            movement, exposed = movement + cycles, exposed + cycles * _EXPOSED_IF_STREAMED
            continue
        packed = isinstance(memory, Buffer) and bool(block.folds) and is_prefetched(memory, program)
        is_streamed = isinstance(memory, Load) and memory.slot in streamed
        prefetched = packed or is_streamed
        shares = rates.exposed_if_prefetched if prefetched else rates.exposed
        if isinstance(memory, Load) and _is_sparse(block, memory, program):
            shares = (_EXPOSED_IF_SPARSE, *shares[1:])
        if is_streamed and isinstance(memory, Load) and not streamed[memory.slot].whole:
            moved = [moved[0], *(x * _slowdown(block, memory, program) for x in moved[1:])]  # noqa: PLW2901
        for level, amount in enumerate(moved):
            cycles = amount * rates.per_byte[level] * (rates.write_back if memory is block.target else 1)
            waits = amount * (rates.per_run[level] / run + rates.per_page[level] / page)
            movement, exposed = movement + cycles + waits, exposed + cycles * shares[level] + waits
    if program.tilings[block].matrix:  # Matrix registers are not renamed, so no load runs ahead of its product.
        exposed += sum(flow.moved[0] for flow in flows) * rates.per_byte[0]
    return max(arithmetic + exposed, movement + 0.2 * arithmetic)


def _is_sparse(block: Block, factor: Load, program: CpuProgram) -> bool:
    """Whether a product takes a few numbers from a new line in each step. No prefetcher of L1 keeps ahead of that."""
    if not (band := block.contracted) or program.tilings[block].lanes in factor.axes:
        return False
    return abs(hint(factor.address.stride(band[-1]) or 0)) * factor.stored.itemsize >= CACHE_LINE


def _slowdown(block: Block, matrix: Load, program: CpuProgram) -> float:
    """Of a product that walks down a matrix, or through panels."""
    tiling, band, itemsize = program.tilings[block], block.contracted, matrix.stored.itemsize

    def apart(axis: Var | None) -> int:
        return abs(hint(matrix.address.stride(axis) or 0)) * itemsize if axis else 0

    if not band or not tiling.lanes:
        return 1
    is_reused = not matrix.axes.issuperset(x for x in block.axes if x.size > 1)
    least = _IN_BURSTS if is_reused else 1
    if tiling.lanes in band:
        return least
    if apart(band[-1]) > 2 * CACHE_LINE or is_reused:
        # Lines arrive in pairs, so a tile that takes one line of each row pays for two.
        return 2 if extent(block.nest, tiling.lanes) * itemsize <= CACHE_LINE < apart(band[-1]) else least
    # The hardware prefetches only so far ahead in each stream, so it takes several to keep the memory busy.
    streams = tiling.height if apart(tiling.rows) >= PAGE else 1
    return 1 + _LONE_STREAM * max(1 / streams - 1 / _ENOUGH_STREAMS, 0)


def _contested_lines(kernel: Kernel, device: Device) -> float:
    """How often a task writes to a line that another core is writing too, as the cores' shares of a tensor interleave
    more finely than its lines."""
    if device.cores < 2 or not (first := shared_out(kernel)):
        return 0
    axis, size, total = *first, 0.0
    for target in (x.target for x in blocks(kernel.body) if isinstance(x.target, Load)):
        step = abs(hint(target.address.stride(axis) or 0)) * target.stored.itemsize
        if 0 < step * axis.size < device.cores * CACHE_LINE:
            total += volume(target.axes) / size
    return total


def _elapsed(kernel: Kernel, cycles: float, device: Device) -> float:
    """The cycles until the busiest core is done, if the kernel's work on one core takes `cycles`."""
    if not kernel.parallel:
        return cycles + device.rates.per_barrier / 2
    nest = kernel.parallel[-1].nest
    tasks = trip_count(nest)
    largest = prod(extent(nest, axis) / axis.size for axis in tiled_axes(nest))
    busiest = min(-(-tasks // device.cores) * largest, (1 - largest) / device.cores + largest)
    # Smaller tasks also even out cores that run at different speeds.
    return (cycles + tasks * device.rates.per_task) * (busiest + 0.04 * largest) + device.rates.per_barrier
