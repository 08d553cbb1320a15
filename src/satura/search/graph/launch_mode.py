"""Predicts a CPU plan's time as a megakernel and with a barrier after each kernel, for `compiler.pipeline`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from satura.plan.megakernel import WAIT_SECONDS, tasks_of
from satura.plan.placing import placed_for_tasks, typical_calls
from satura.plan.plan import Binary, Call, Plan
from satura.plan.tasks import Task
from satura.search.outcome import Outcome
from satura.search.reports import TaskSpan, Timeline
from satura.targets.device import Device

_MOST_SPANS = 256  # tasks that a report keeps


def with_seconds(outcome: Outcome, device: Device) -> Binary:
    """A region's binary, with each kernel's time less its barrier. A measured time is split as predicted."""
    report = outcome.report
    scale = report.history.seconds / report.predicted if report.history.seconds else 1
    # The model charges a CPU's kernel of one task half a barrier, since two in a row need none.
    shares = [0.5 if x.tasks == 1 and not device.gpu else 1 for x in outcome.binary.source.functions]
    kernels = zip(report.kernels, shares, strict=True)
    seconds = [max(x.predicted * scale - share * _barrier(device), x.predicted / 10) for x, share in kernels]
    return replace(outcome.binary, seconds=tuple(seconds))


def forecast(plan: Plan, device: Device) -> tuple[Plan, Timeline | None]:
    """The plan with its memory placed for a megakernel, and the tasks as the model expects them, if it can have one."""
    calls = [call for call in plan.calls if not call.once]
    if device.cores < 2 or len(calls) < 2 or plan.loops or not all(call.footprints for call in calls):
        return plan, None
    plan = placed_for_tasks(plan, device.cores, WAIT_SECONDS)
    tasks = tasks_of(calls := typical_calls(plan), device.cores)
    # Two kernels of one task each need no barrier between them. With no barriers at all, the other threads can
    # stay asleep, and a megakernel would pay to wake them.
    barriers = sum(a.tasks != 1 or b.tasks != 1 for a, b in pairwise(calls))
    apart = sum(call.seconds for call in calls) + barriers * _barrier(device)
    fused = max(task.end for task in tasks) + (0 if barriers else 3 * _barrier(device))
    return plan, Timeline(len(tasks), sum(len(x.waits) for x in tasks), task_spans(calls, tasks), (apart, fused))


def task_spans(calls: Sequence[Call], tasks: Sequence[Task]) -> tuple[TaskSpan, ...]:
    return tuple(
        TaskSpan(
            x.worker, calls[x.kernel].library, calls[x.kernel].name, x.start, x.end, tuple(at for at, _ in x.waits)
        )
        for x in tasks[:_MOST_SPANS]
    )


def _barrier(device: Device) -> float:
    return device.gpu.launch if device.gpu else device.rates.per_barrier / (device.gigahertz * 1e9)
