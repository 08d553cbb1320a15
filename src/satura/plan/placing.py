"""Places a megakernel's tensors after its tasks have been scheduled, so that reusing memory makes no worker wait.

With barriers, a tensor's memory is free after the last kernel that uses it. Without them, it is free only once every
worker knows that kernel to be done.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from satura.ir.sizes import hint
from satura.plan.megakernel import at_sizes, split_kernels
from satura.plan.memory import LiveRange, placed
from satura.plan.plan import Call, Place, Plan
from satura.plan.tasks import Task, schedule
from satura.plan.verify import clocks_of

_MOST_BYTES = 256 << 10  # Beside the work on a larger tensor a wait is nothing, and the memory is worth more.
_MOST_KERNELS = 8  # A wait for a task that lies further back is over at once.


def typical_calls(plan: Plan) -> list[Call]:
    """Those that a megakernel makes, at the symbols' hints."""
    hints = {x.number: x.hint for x in plan.symbols}
    calls = [call for call in plan.calls if not call.once and call.tasks]
    return at_sizes(calls, [hints.get(at, 0) for at in range(max(hints) + 1)]) if hints else calls


def placed_for_tasks(plan: Plan, workers: int, latency: float) -> Plan:
    """The plan with its tensors kept apart for as long as the schedule needs, if that saves any waits."""

    def scheduled(each: Plan) -> list[Task]:
        return schedule(split_kernels(typical_calls(each), workers), workers, latency)

    def waits(tasks: Sequence[Task]) -> int:
        return sum(len(task.waits) for task in tasks)

    usual = waits(scheduled(plan))
    ideal = scheduled(_moved(plan, [Place("slot", at) for at in range(len(plan.tenants))])) if usual else []
    if waits(ideal) >= usual:
        return plan
    numbers = [at for at, call in enumerate(plan.calls) if not call.once and call.tasks]
    settled = dict(zip(numbers, (numbers[at] for at in _settled(ideal, workers)), strict=True))
    lives = {
        at: replace(life, last=settled.get(life.last, life.last)) if hint(life.nbytes) <= _MOST_BYTES else life
        for at, (_, life) in enumerate(plan.tenants)
    }
    found, arena, slots = placed(lives)
    roomy = replace(_moved(plan, [Place(*found[at]) for at in lives]), arena=arena, slots=slots)
    return roomy if waits(scheduled(roomy)) < usual else plan


def _settled(tasks: Sequence[Task], workers: int) -> list[int]:
    """For each kernel, the last one that may start before it is known to be done."""
    clocks = clocks_of(tasks, workers)
    firsts = [at for at, task in enumerate(tasks) if task.part == 0]
    done, known = np.maximum.reduceat(clocks, firsts), np.minimum.reduceat(clocks, firsts)
    nearby = (range(at + 1, min(at + 1 + _MOST_KERNELS, len(firsts))) for at in range(len(firsts)))
    return [max((x for x in own if (known[x] < done[at]).any()), default=at) for at, own in enumerate(nearby)]


def _moved(plan: Plan, places: Sequence[Place]) -> Plan:
    """The plan with each of its tenants in a new place."""
    arrivals: dict[int, list[tuple[Place, Place]]] = {}
    tenants: list[tuple[Place, LiveRange]] = []
    for (old, life), new in zip(plan.tenants, places, strict=True):
        arrivals.setdefault(life.first, []).append((old, new))
        tenants.append((new, life))
    now, calls = dict[Place, Place](), []
    for at, call in enumerate(plan.calls):
        now.update(arrivals.get(at, ()))
        calls.append(structs.replace(call, args=tuple(now.get(x, x) for x in call.args)))
    return replace(plan, calls=tuple(calls), tenants=tuple(tenants))
