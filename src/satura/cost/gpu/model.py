"""Predicts the seconds of each kernel of a GPU tile program, from its estimated resources. The search calls it.

A kernel is bound by its busiest pipe, by main memory, or by its waits where too few groups hide them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import inf

from satura.cost.common import SETUP_WEIGHT, compulsory_bytes, miss_rate, takes_too_much_memory
from satura.cost.gpu.occupancy import resident
from satura.cost.gpu.resources import overlapped
from satura.ir.index import Var
from satura.ir.sizes import hint
from satura.ir.tiles.gpu.program import GpuProgram, Resources
from satura.ir.tiles.nests import Buffer, extent, is_bounded, tiled_axes
from satura.ir.tiles.program import Kernel, blocks, storage
from satura.targets.device import Device

_SPILLING = 2  # A kernel that spills is taken to be this many times slower.
_SERIAL = 1.2  # So much is charged for a grid that suits the hints of the symbols, and no larger sizes.


def predict(program: GpuProgram, device: Device, registers: Sequence[int] = ()) -> list[float]:
    """The seconds of each kernel, which are infinite past a limit. `registers` are the compiler's counts, if known."""
    gpu, threads = device.gpu, program.config.threads
    assert gpu
    sizes = {key: hint(x.nbytes) for schedule in program.schedules for key, x in schedule.arguments.items()}
    buffers = [size for key, size in sizes.items() if isinstance(key, Buffer)]
    if takes_too_much_memory(buffers, (size for key, size in sizes.items() if isinstance(key, int))):
        return [inf]
    if not all(map(is_bounded, (*program.registers, *program.shared))):
        return [inf]
    seconds = []
    for at, (kernel, schedule) in enumerate(zip(program.kernels, program.schedules, strict=True)):
        needs, slowdown = schedule.resources, 1.0
        used = needs.registers
        if registers:
            slowdown = _SPILLING if registers[at] > device.registers else 1
            used = min(registers[at], device.registers, gpu.core_registers // threads)
        held = resident(gpu, threads, used, schedule.shared_bytes)
        launches = held and needs.groups < 2**31 and used <= device.registers
        fits = launches and (not gpu.loop_turns or hint(schedule.loop_turns) < gpu.loop_turns)
        each = _seconds(kernel, needs, held, device) if fits else inf
        slowdown *= _SERIAL if _ignores_growth(kernel) else 1
        seconds.append(each * slowdown * (SETUP_WEIGHT if kernel.once else 1))
    return seconds


def _ignores_growth(kernel: Kernel) -> bool:
    """Whether its results have symbolic axes, but its groups are as many at any size."""
    results = (x.target for x in blocks(kernel.body) if not (isinstance(x.target, Buffer) and x.target.is_local))
    grid = tiled_axes(kernel.parallel[-1].nest if kernel.parallel else ())
    return any(axis.is_symbolic for x in results for axis in x.axes) and not any(axis.is_symbolic for axis in grid)


def _seconds(kernel: Kernel, needs: Resources, held: int, device: Device) -> float:
    """A multiprocessor runs its share of the groups in waves of `held`."""
    assert device.gpu
    share = -(-needs.groups // device.cores)
    busy, waves = share * needs.busy_cycles, -(-share // held)
    # A group's own work is part of its time alone, so only that of the others can delay it further.
    cycles = max(busy, overlapped(busy - waves * needs.busy_cycles, waves * needs.lone_cycles))
    sizes = compulsory_bytes(kernel)
    moved = _from_main_memory(kernel, sizes, needs.groups, held * device.cores, device.caches[-1])
    moved = min(moved, max(needs.l2_bytes, sum(sizes.values())))
    return device.gpu.launch + overlapped(cycles / (device.gigahertz * 1e9), moved / device.gpu.bandwidth)


def _from_main_memory(kernel: Kernel, sizes: Mapping[Buffer | int, int], groups: int, wave: int, cache: int) -> float:
    """The bytes that miss L2. Groups start in loop order, and fetch a common tile once if L2 keeps it meanwhile."""
    axes = defaultdict[Buffer | int, set[Var]](set)
    for memory in (memory for block in blocks(kernel.body) for memory in block.memories):
        axes[storage(memory)] |= memory.axes.union(*(x.band for x in getattr(memory, "nest", ())))
    moved = {key: float(size) for key, size in sizes.items()}
    working_set, later = dict(moved), groups
    for loop in kernel.parallel:
        for axis, size in zip(loop.level.band, loop.level.sizes, strict=True):
            count = -(-extent(loop.nest[:-1], axis) // size)
            working_set = {key: each / count if axis in axes[key] else each for key, each in working_set.items()}
            waves, later = min(count, max(1, later / wave)), later // count
            for key in (key for key in moved if axis not in axes[key]):
                moved[key] *= 1 + miss_rate(sum(working_set.values()), cache) * (waves - 1)
    return sum(moved.values())
