"""Estimates the work, registers and cycles of one kernel. schedule/gpu keeps the estimate in the tile program."""

from collections.abc import Container, Sequence
from math import prod

from satura.cost.common import unmasked_blocks
from satura.cost.gpu.work import Work, barrier, bulk_work, temporaries, work
from satura.ir.tiles.gpu.layouts import WARP, WARP_BITS
from satura.ir.tiles.gpu.program import GpuProgram, Resources
from satura.ir.tiles.nests import trip_count
from satura.ir.tiles.program import Block, Kernel, Statement, blocks
from satura.targets.device import Gpu

_BASE_REGISTERS = 24  # for addresses and counters
_GROUP_START = 200  # cycles
_WARP_PACE = 1.5  # cycles between two instructions of one warp


def estimate_resources(kernel: Kernel, program: GpuProgram, barriers: Container[Block], gpu: Gpu) -> Resources:
    groups, total, lone = trip_count(kernel.parallel[-1].nest) if kernel.parallel else 1, Work(), float(_GROUP_START)
    # A lone group waits for each of its loads, and may have fewer warps than the multiprocessor has schedulers.
    schedulers = gpu.issue_rate / (program.config.threads // WARP)
    for statement in kernel.inside:  # They follow each other, so only another group can overlap them.
        each = Work().plus(_work_of([statement], program, barriers, gpu), 1 / groups)
        issue, _, matrix, _ = pipes = _pipes(each, gpu)
        issue, matrix = issue * schedulers * _WARP_PACE, matrix * schedulers
        # A warpgroup does nothing else while it waits for its own products.
        waits = program.uses_warpgroups and program.lagging.isdisjoint(blocks([statement]))
        busy = max(issue + matrix * waits, matrix, *pipes)
        total, lone = total.plus(each), lone + busy + each.trips * gpu.latency + each.stalls
    return Resources(groups, _registers(kernel, program), overlapped(*_pipes(total, gpu)), lone, total.fetched * groups)


def _pipes(each: Work, gpu: Gpu) -> tuple[float, float, float, float]:
    """The cycles of instruction issue, of shared memory, of the matrix units and of L2."""
    matrix = each.products / gpu.matrix_rate if each.products else 0
    return each.issues / gpu.issue_rate, each.passes, matrix, each.fetched / gpu.l2_rate


def kernel_work(kernel: Kernel, program: GpuProgram, barriers: Container[Block], gpu: Gpu) -> Work:
    """The work of all blocks in all groups, with that of the barriers which precede some of them."""
    return _work_of(kernel.body, program, barriers, gpu)


def _work_of(body: Sequence[Statement], program: GpuProgram, barriers: Container[Block], gpu: Gpu) -> Work:
    threads, total = program.config.threads, Work()
    for block, share in unmasked_blocks(body, 1.0):
        own = work(block, program.tilings[block], tuple(map(program.allocation, block.memories)), threads, gpu)
        if block in program.bulk and (stage := program.allocation(block.target)):
            own = bulk_work(block, stage)
            own = own._replace(trips=own.trips / 4 / program.config.stages)
        elif block in program.ahead:
            # Warps that have the same positions as another start no copy.
            copying = (WARP << sum(bit >= WARP_BITS for bit in program.tilings[block].bits(block.axes))) / threads
            # An asynchronous copy bypasses the registers, and has had some turns to arrive.
            trips = own.trips / 4 / program.config.stages
            own = own._replace(issues=own.issues / 2, passes=own.passes / 2, sectors=own.sectors * copying, trips=trips)
        total = total.plus(own, share)
        if waits := 1 if block in barriers else 0.5 * (block in program.ahead):
            total = total.plus(barrier(threads // WARP), share * trip_count(block.nest) * waits)
    return total


def overlapped(*times: float) -> float:
    """The time of activities that run at once. They never overlap perfectly, so it is a little over the longest."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def _registers(kernel: Kernel, program: GpuProgram) -> int:
    """The most that are live in any block. A buffer that an inner loop uses is live throughout that loop."""
    order = blocks(kernel.body)
    live = [0 if block in program.bulk else temporaries(block, program.tilings[block]) for block in order]
    for buffer, by_axis in program.registers.items():
        users = [at for at, block in enumerate(order) if buffer in block.memories]
        if not users:
            continue
        first, last, depth = users[0], users[-1], len(buffer.nest) + 1
        loop = order[last].nest[:depth]
        while len(loop) == depth and last + 1 < len(order) and order[last + 1].nest[:depth] == loop:
            last += 1
        words = prod(len(along.offsets) for _, along in by_axis) * max(1, buffer.dtype.itemsize // 4)
        for at in range(first, last + 1):
            # The block that fills a buffer reuses its accumulators or its operands' registers for it.
            live[at] += words * (at != first or len(users) == 1)
    return _BASE_REGISTERS + max(live)
