"""The predicted time of a kernel on a GPU: its busiest pipe, or its waits where too few groups hide them."""

from collections import defaultdict
from collections.abc import Sequence
from math import inf, prod
from typing import NamedTuple

from satura.cost.common import SETUP_WEIGHT, compulsory_bytes, miss_rate, takes_too_much_memory, unmasked_blocks
from satura.cost.gpu.occupancy import resident
from satura.cost.gpu.work import Work, barrier, temporaries, work
from satura.ir.index import Var
from satura.ir.tiles.gpu.layouts import WARP, WARP_BITS
from satura.ir.tiles.gpu.program import GpuProgram, global_allocation
from satura.ir.tiles.nests import Buffer, extent, trip_count
from satura.ir.tiles.program import Block, For, Kernel, Statement, base_of, blocks, storage
from satura.ir.values.nodes import Load
from satura.schedule.gpu.barriers import barriers
from satura.schedule.gpu.shared_memory import shared_layout
from satura.targets.device import Device, Gpu

_BASE_REGISTERS = 24  # for addresses and counters
_MARGIN = 16  # registers that an estimate may be short by
_PLENTY = 128  # registers
_SPILLING = 2  # A kernel that spills is taken to be this many times slower.
_GROUP_START = 200  # cycles
_WARP_PACE = 1.5  # cycles between two instructions of one warp


class Resources(NamedTuple):
    """What a kernel needs."""

    groups: int
    registers: int  # of each thread, estimated
    shared: int
    work: Work


def resources(kernel: Kernel, program: GpuProgram, gpu: Gpu) -> Resources:
    threads, total, waits = program.config.threads, Work(), barriers(kernel, program)
    for block, share in unmasked_blocks(kernel.body, 1.0):
        own = work(block, program.tilings[block], tuple(map(program.home, block.memories)), threads, gpu)
        if block in program.ahead:  # It passes no register, and has had some turns to arrive.
            own = own._replace(
                issues=own.issues / 2, passes=own.passes / 2, trips=own.trips / 4 / program.config.stages
            )
            # Warps that have the same positions as another start no copy.
            copying = (WARP << sum(bit >= WARP_BITS for bit in program.tilings[block].bits(block.axes))) / threads
            own = own._replace(sectors=own.sectors * copying)
        total = total.plus(own, share)
        if block in waits or block in program.ahead:
            total = total.plus(
                barrier(threads // WARP), share * trip_count(block.nest) * (1 if block in waits else 0.5)
            )
    groups = trip_count(kernel.parallel[-1].nest) if kernel.parallel else 1
    return Resources(groups, _registers(kernel, program), shared_layout(kernel, program).nbytes, total)


def few_resident(needs: Resources, threads: int, gpu: Gpu) -> int:
    """The groups on a multiprocessor, if they are so few that registers are plentiful, and else 0.

    A compiler does not know how much shared memory a launch asks for, and may spill to make room for more groups.
    """
    held = resident(gpu, threads, needs.registers + _MARGIN, needs.shared)
    return held if held * threads * _PLENTY <= gpu.core_registers else 0


def predict(program: GpuProgram, device: Device, registers: Sequence[int] = ()) -> list[float]:
    """The seconds of each kernel, which are infinite past a limit. `registers` are the compiler's counts, if known."""
    gpu = device.gpu
    assert gpu
    far = {
        base_of(x) for block in program.tilings for x in block.memories if not isinstance(x, Buffer) or not x.is_local
    }
    sizes = {x: global_allocation(x).length * global_allocation(x).stored.itemsize for x in far}
    buffers = [size for x, size in sizes.items() if not isinstance(x, Load)]
    if takes_too_much_memory(buffers, (size for x, size in sizes.items() if isinstance(x, Load))):
        return [inf]
    seconds = []
    for at, kernel in enumerate(program.kernels):
        needs, slowdown = resources(kernel, program, gpu), 1
        if registers:
            slowdown = _SPILLING if registers[at] > device.registers else 1
            most = min(device.registers, gpu.core_registers // program.config.threads)
            needs = needs._replace(registers=min(registers[at], most))
        each = _seconds(kernel, needs, program.config.threads, device) if _fits(kernel, program, needs, device) else inf
        seconds.append(each * slowdown * (SETUP_WEIGHT if kernel.once else 1))
    return seconds


def _fits(kernel: Kernel, program: GpuProgram, needs: Resources, device: Device) -> bool:
    gpu = device.gpu
    assert gpu
    launches = resident(gpu, program.config.threads, needs.registers, needs.shared) and needs.groups < 2**31
    ends = not gpu.loop_turns or loop_turns(kernel.inside, program) < gpu.loop_turns
    return bool(launches) and ends and needs.registers <= device.registers


def _pipes(needs: Resources, gpu: Gpu) -> tuple[float, float, float, float]:
    """The cycles that one group takes of issue, of shared memory, of the matrix units and of L2."""
    each = Work().plus(needs.work, 1 / needs.groups)
    matrix = each.products / gpu.matrix_rate if each.products else 0
    return each.issues / gpu.issue_rate, each.passes, matrix, each.fetched / gpu.l2_rate


def cycles_alone(needs: Resources, threads: int, gpu: Gpu) -> float:
    """One group alone waits for each of its loads, and its warps may be too few for the multiprocessor's schedulers."""
    pipes, schedulers = _pipes(needs, gpu), gpu.issue_rate / (threads // WARP)
    busy = max(pipes[0] * schedulers * _WARP_PACE, pipes[2] * schedulers, *pipes)
    return busy + (needs.work.trips * gpu.latency + needs.work.stalls) / needs.groups + _GROUP_START


def _seconds(kernel: Kernel, needs: Resources, threads: int, device: Device) -> float:
    gpu = device.gpu
    assert gpu
    queue = -(-needs.groups // device.cores)
    held = resident(gpu, threads, needs.registers, needs.shared)
    waves = -(-queue // held)
    cycles = _slowest(queue * _slowest(*_pipes(needs, gpu)), waves * cycles_alone(needs, threads, gpu))
    least = sum(compulsory_bytes(kernel).values())
    moved = min(_from_main_memory(kernel, held * device.cores, device.caches[-1]), max(needs.work.fetched, least))
    return gpu.launch + _slowest(cycles / (device.gigahertz * 1e9), moved / gpu.bandwidth)


def _from_main_memory(kernel: Kernel, wave: int, cache: int) -> float:
    """Groups start in the order of their loops. Those that share a tile fetch it once if L2 keeps it between them."""
    sizes, axes = compulsory_bytes(kernel), defaultdict[Buffer | int, set[Var]](set)
    for memory in (memory for block in blocks(kernel.body) for memory in block.memories):
        axes[storage(memory)] |= memory.axes.union(*(x.band for x in getattr(memory, "nest", ())))
    moved = {key: float(size) for key, size in sizes.items()}
    touched, later = dict(moved), trip_count(kernel.parallel[-1].nest) if kernel.parallel else 1
    for loop in kernel.parallel:
        for axis, size in zip(loop.level.band, loop.level.sizes, strict=True):
            count = -(-extent(loop.nest[:-1], axis) // size)
            touched = {key: each / count if axis in axes[key] else each for key, each in touched.items()}
            waves, later = min(count, max(1, later / wave)), later // count
            for key in (key for key in moved if axis not in axes[key]):
                moved[key] *= 1 + miss_rate(sum(touched.values()), cache) * (waves - 1)
    return sum(moved.values())


def _slowest(*times: float) -> float:
    """Things that overlap, though never perfectly."""
    return float(sum(time**3 for time in times) ** (1 / 3))


def _registers(kernel: Kernel, program: GpuProgram) -> int:
    """The most that are live in one block. A buffer that a deeper loop touches lives through all of that loop."""
    order = blocks(kernel.body)
    live = [temporaries(block, program.tilings[block]) for block in order]
    for buffer, spreads in program.registers.items():
        users = [at for at, block in enumerate(order) if buffer in block.memories]
        if not users:
            continue
        first, last, depth = users[0], users[-1], len(buffer.nest) + 1
        loop = order[last].nest[:depth]
        while len(loop) == depth and last + 1 < len(order) and order[last + 1].nest[:depth] == loop:
            last += 1
        words = prod(len(dealt.offsets) for _, dealt in spreads) * max(1, buffer.dtype.itemsize // 4)
        for at in range(first, last + 1):
            # A block that folds makes its target of its accumulators, and one that does not can reuse its operands'.
            live[at] += words * (at != first or len(users) == 1)
    return _BASE_REGISTERS + max(live)


def loop_turns(body: Sequence[Statement], program: GpuProgram) -> int:
    """No fewer than the turns of all loops of one thread, with one more to leave each."""
    total = 0
    for x in body:
        if isinstance(x, For):
            count = prod(
                -(-extent(x.nest[:-1], axis) // size) for axis, size in zip(x.level.band, x.level.sizes, strict=True)
            )
            total += 1 + count * (1 + loop_turns(x.body, program))
        else:
            total += _block_turns(x, program)
    return total


def _block_turns(block: Block, program: GpuProgram) -> int:
    def nested(axes: Sequence[Var], inside: int) -> int:
        for axis in reversed(axes):
            count = -(-extent(block.nest, axis) // program.tilings[block].of[axis].step)
            inside = 1 + count * (1 + inside) if count > 1 else inside
        return inside

    bands = dict.fromkeys(fold.band for fold in block.folds)
    return nested([x for x in block.axes if x not in block.scanned], sum(nested(band, 0) for band in bands))
