"""One megakernel, or a barrier after each kernel: the model says first, and the clock has the last word."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from satura.cost.device import Device
from satura.runtime.executable import Executable
from satura.runtime.megakernel import tasks_of
from satura.runtime.plan import Binary, Call, Plan
from satura.schedule.tasks import Task
from satura.search.account import Bar, Timeline
from satura.search.outcome import Outcome

_TURNS = 5
_TURN_SECONDS = 0.004
_PACKING_RATE = 1e9  # bytes of weights that are bound in a second, about
_BARS = 256


def with_seconds(outcome: Outcome, device: Device) -> Binary:
    """A region's binary, with each kernel's time apart from its barrier. A measured time is shared as predicted."""
    account = outcome.account
    scale = account.history.seconds / account.predicted if account.history.seconds else 1
    seconds = [max(x.predicted * scale - _barrier(device), x.predicted / 10) for x in account.kernels]
    return replace(outcome.binary, seconds=tuple(seconds))


def forecast(plan: Plan, device: Device) -> Timeline | None:
    """The tasks of the plan's megakernel as the model expects them to run, if it can have one."""
    calls = _calls(plan)
    if device.cores < 2 or len(calls) < 2 or not all(call.reaches for call in calls):
        return None
    tasks = tasks_of(calls, device.cores)
    # Kernels of one task each need no barrier between them, and no other thread if there are no others.
    barriers = sum(a.tasks != 1 or b.tasks != 1 for a, b in pairwise(calls))
    apart = sum(call.seconds for call in calls) + barriers * _barrier(device)
    fused = max(task.end for task in tasks) + (0 if barriers else 3 * _barrier(device))
    return Timeline(len(tasks), sum(len(task.waits) for task in tasks), bars_of(calls, tasks), (apart, fused))


def bars_of(calls: Sequence[Call], tasks: Sequence[Task]) -> tuple[Bar, ...]:
    return tuple(
        Bar(x.worker, calls[x.stage].library, calls[x.stage].name, x.start, x.end, tuple(at for at, _ in x.waits))
        for x in tasks[:_BARS]
    )


def race_seconds(plan: Plan) -> float:
    """About how long it takes to bind a plan and `race` it."""
    call = sum(call.seconds for call in _calls(plan))
    return 2 * (_TURNS + 1) * max(call, _TURN_SECONDS) + sum(plan.constants) / _PACKING_RATE


def race(bound: Executable, threads: int, call: Callable[[Executable], object]) -> tuple[float, float]:
    """The seconds of a call with barriers and as a megakernel, from alternating turns."""
    rivals = [Executable(replace(bound.plan, megakernel=fused), bound.memory, threads) for fused in (False, True)]

    def turn(executable: Executable) -> float:
        times: list[float] = []
        while sum(times) < _TURN_SECONDS:
            start = time.perf_counter()
            call(executable)
            times.append(time.perf_counter() - start)
        return statistics.median_low(times)

    turns = [[turn(rival) for rival in rivals] for _ in range(1 + _TURNS)][1:]
    apart = statistics.median(first for first, _ in turns)
    return apart, apart * statistics.median(second / first for first, second in turns)


def _calls(plan: Plan) -> list[Call]:
    return [call for call in plan.calls if not call.once]


def _barrier(device: Device) -> float:
    return device.gpu.launch if device.gpu else device.rates.per_barrier / (device.gigahertz * 1e9)
