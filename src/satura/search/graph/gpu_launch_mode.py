"""Adds a megakernel to a CUDA plan if the model expects it to beat a launch for each kernel. The pipeline calls it.

Metal and WebGPU promise no progress between groups, so they always launch each kernel.
"""

from collections.abc import Iterable
from dataclasses import replace

from msgspec import structs

from satura.plan import gpu_megakernel
from satura.plan.placing import placed_for_tasks, typical_calls
from satura.plan.plan import Call, Library, Plan, launch_of
from satura.runtime.gpu.devices import build, is_emulated
from satura.search.graph.launch_mode import task_spans
from satura.search.outcome import Outcome
from satura.search.reports import Timeline
from satura.targets.device import Device

_WORTHWHILE = 0.9  # of the time of separate launches. Building a megakernel compiles every kernel again.
_ROUND_TRIPS = 3  # to L2, from the end of a task to the start of one that waits: a fence, a store and a load


def forecast(plan: Plan, outcomes: Iterable[Outcome], device: Device) -> tuple[Plan, Timeline | None]:
    """Build a megakernel, with as many threads as do not spill, if it is predicted to pay. Gives its tasks too."""
    gpu, calls = device.gpu, [call for call in plan.calls if not call.once and call.tasks]
    assert gpu
    if gpu.dialect != "cuda" or int(gpu.architecture.removeprefix("sm_")) < 70:
        return plan, None
    if len(calls) < 2 or plan.symbols or plan.loops:
        return plan, None
    functions = {outcome.binary.source.text: outcome.device_functions for outcome in outcomes}
    apart = sum(call.seconds + gpu.launch for call in calls)
    latency = _ROUND_TRIPS * gpu.latency / (device.gigahertz * 1e9)
    threads = gpu_megakernel.threads_for(calls, device)
    while threads >= max(launch_of(call).threads for call in calls):
        slowed = [structs.replace(call, seconds=_seconds_inside(call, threads, device)) for call in calls]
        # Scheduling is slow, so the gain is first estimated as if every worker waited after every kernel.
        if gpu.launch + sum(call.seconds + latency for call in slowed) - latency > _WORTHWHILE * apart:
            break
        roomy = placed_for_tasks(plan, device.cores, latency)
        calls = typical_calls(roomy)
        slowed = [structs.replace(call, seconds=x.seconds) for call, x in zip(calls, slowed, strict=True)]
        tasks = gpu_megakernel.checked_tasks(slowed, device.cores, latency)
        fused = with_megakernel(roomy, *gpu_megakernel.fuse(roomy, functions, calls, tasks, threads, device), device)
        if not _spills(fused, device):
            seconds = apart, gpu.launch + max(task.end for task in tasks)
            return fused, Timeline(len(tasks), sum(len(x.waits) for x in tasks), task_spans(calls, tasks), seconds)
        threads //= 2
    return plan, None


def with_megakernel(plan: Plan, source: str, call: Call, device: Device) -> Plan:
    """Build a megakernel's source, and add it to the plan."""
    return replace(plan, libraries=(*plan.libraries, Library(source, build(source, device))), cooperative=call)


def _seconds_inside(call: Call, threads: int, device: Device) -> float:
    """A worker may hold fewer groups at once than a multiprocessor would, and so need more waves."""
    waves = -(-call.tasks // (device.cores * gpu_megakernel.teams_of(call, threads, device)))
    return max(call.seconds, waves * launch_of(call).cycles / (device.gigahertz * 1e9))


def _spills(plan: Plan, device: Device) -> bool:
    if is_emulated(device.target):
        return False
    from satura.runtime.cuda.nvrtc import usage

    return any(used.spilled_bytes for used in usage(plan.libraries[-1].code).values())
