"""Turns a plan's calls into the source and the call of one cooperative CUDA launch, with a worker on each
multiprocessor. search/graph/gpu_launch_mode.py decides whether that pays, and builds it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from satura.codegen.gpu.megakernel import LINE, NAME, Entry, Routine, Step, generate
from satura.codegen.source import DeviceFunction, Launch
from satura.ir.tiles.gpu.layouts import WARP
from satura.plan.megakernel import parts_of, split_kernels, weights_of
from satura.plan.plan import Call, Plan, launch_of, sizes_of
from satura.plan.tasks import Task, schedule
from satura.plan.verify import verify_tasks
from satura.targets.device import Device

DeviceFunctions = Mapping[str, Mapping[str, DeviceFunction]]  # by a library's source, and then a kernel's name

_NAMED_BARRIERS = 15  # A team of several warps needs one of these hardware barriers.
_MOST_PLACES = 4000  # Their addresses must fit the 32 KiB of a kernel's parameters.
_MOST_CALLS, _MOST_ARGUMENTS = 1500, 12_000  # Their tables must fit the 64 KiB of constant memory.
_OWN_REGISTERS = 16  # that a worker needs for walking its queue
_FEW_WAITS = 8
_PREFETCHED = 1 / 4  # the share of L2 that all workers together may prefetch for their next tasks


def threads_for(calls: Sequence[Call], device: Device) -> int:
    """A worker's threads: as many as the calls can use and the registers allow, or 0 if they cannot be fused."""
    gpu, launches = device.gpu, list(map(launch_of, calls))
    assert gpu
    places = [place for call in calls for place in call.args]
    small = len(set(places)) <= _MOST_PLACES and len(calls) <= _MOST_CALLS and len(places) <= _MOST_ARGUMENTS
    if not small or any(launch.bundle or launch.warpgroups or not all(launch.sizes) for launch in launches):
        return 0
    registers = min(device.registers, max(launch.registers for launch in launches) + _OWN_REGISTERS)
    possible = 1 << min(gpu.group_threads, gpu.core_registers // registers).bit_length() - 1
    useful = max(launch_of(call).threads * -(-call.tasks // device.cores) for call in calls)
    threads = min(possible, 1 << (useful - 1).bit_length())
    return threads if threads >= max(launch.threads for launch in launches) else 0


def teams_of(call: Call, threads: int, device: Device) -> int:
    """How many of a call's groups a worker runs at once."""
    assert device.gpu
    launch = launch_of(call)
    most = min(threads // launch.threads, device.gpu.group_shared // max(launch.shared, 1))
    return min(most, -(-call.tasks // device.cores), most if launch.threads == WARP else _NAMED_BARRIERS)


def checked_tasks(calls: Sequence[Call], workers: int, latency: float) -> list[Task]:
    """The scheduled and verified tasks. A kernel's tasks with many waits share one list, to keep the table short."""
    kernels, tasks = split_kernels(calls, workers), []
    for _, own in groupby(schedule(kernels, workers, latency), lambda task: task.kernel):
        parts = list(own)
        # The waits are sorted, so the dict keeps the largest count for each worker.
        common = tuple(dict(sorted({wait for x in parts if len(x.waits) > _FEW_WAITS for wait in x.waits})).items())
        tasks += [replace(x, waits=common) if len(x.waits) > _FEW_WAITS else x for x in parts]
    verify_tasks(kernels, tasks, workers)
    return tasks


def fuse(
    plan: Plan, functions: DeviceFunctions, calls: Sequence[Call], tasks: Sequence[Task], threads: int, device: Device
) -> tuple[str, Call]:
    """The source of a megakernel that makes `calls`, and its own call once that source is the plan's next library."""
    sizes, workers = sizes_of(calls), 1 + max(task.worker for task in tasks)
    written = {x for call in calls for x, writes in zip(call.args, launch_of(call).written, strict=True) if writes}
    numbers = {place: at for at, place in enumerate(sorted(sizes, key=written.__contains__))}
    fixed, most_lines = sizes.keys() - written, int(device.caches[-1] * _PREFETCHED) // device.cores // LINE
    routines: dict[Routine, int] = {}
    steps = []
    for call in calls:
        launch, function = launch_of(call), functions[plan.libraries[call.library].source][call.name]
        teams = teams_of(call, threads, device)
        routine = Routine(call.library, call.name, function, launch.threads, launch.shared, teams)
        places = tuple(numbers[place] for place in call.args)
        parts = parts_of(call, device.cores)
        steps.append(Step(routines.setdefault(routine, len(routines)), call.tasks, parts, places))
    queues: list[list[Entry]] = [[] for _ in range(workers)]
    for task in tasks:
        arg, start, nbytes = weights_of(calls[task.kernel], task.part, device.cores, fixed)
        if (queue := queues[task.worker]) and nbytes:
            lines = range(start // LINE, -(-(start + nbytes) // LINE))[:most_lines]
            queue[-1] = queue[-1]._replace(weights=steps[task.kernel].places[arg], lines=lines)
        queue.append(Entry(task.kernel, task.part, task.waits, 0, range(0)))
    source = generate(list(routines), steps, queues, len(fixed), threads)
    launch = Launch(
        threads,
        max(routine.teams * routine.shared for routine in routines),
        tuple(sizes[place] for place in numbers),
        tuple(place in written for place in numbers),
        any(launch_of(call).faults for call in calls),
        cooperative=True,
    )
    return source, Call(len(plan.libraries), NAME, tuple(numbers), workers, False, launch)
