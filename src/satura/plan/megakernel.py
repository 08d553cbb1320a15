"""A plan's calls as the tasks of a megakernel."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np

from satura.codegen.source import Footprint
from satura.ir.sizes import Symbolic
from satura.plan.plan import Call, Place
from satura.plan.tasks import Access, Integers, SplitKernel, Task, schedule
from satura.plan.verify import verify_tasks

WAIT_SECONDS = 1e-7  # for one core to see what another has written


def tasks_of(calls: Sequence[Call], workers: int, latency: float = WAIT_SECONDS) -> list[Task]:
    """Scheduled, and checked."""
    stages = stages_of(calls, workers)
    tasks = schedule(stages, workers, latency)
    verify_tasks(stages, tasks, workers)
    return tasks


def stages_of(calls: Sequence[Call], workers: int) -> list[SplitKernel]:
    written = {_memory(call.args[x.arg])[0] for call in calls for x in call.footprints if x.writes}
    stages = []
    for call in calls:
        parts, touches = parts_of(call, workers), []
        for reach in call.footprints:
            memory, offset = _memory(call.args[reach.arg])
            if memory in written:
                starts, ends = spans(reach, call.grid, parts)
                touches.append(Access(memory, reach.writes, starts + offset, ends + offset))
        stages.append(SplitKernel(parts, call.seconds, tuple(touches)))
    return stages


def parts_of(call: Call, workers: int) -> int:
    """Part `k` of `n` runs the call's tasks from `tasks * k // n` on, whatever their number turns out to be."""
    return workers if isinstance(call.tasks, Symbolic) else min(workers, call.tasks)


def weights_of(call: Call, part: int, workers: int, fixed: set[Place]) -> tuple[int, int, int]:
    """The most that a part reads of one of the `fixed` places: the argument, the first byte, and how many."""
    found = [(0, 0, 0)]
    for reach in call.footprints:
        if call.args[reach.arg] in fixed and not reach.is_lookup:
            start, end = (int(edges[part]) for edges in spans(reach, call.grid, parts_of(call, workers)))
            found.append((reach.arg, start, end - start))
    return max(found, key=lambda span: span[2])


@lru_cache(maxsize=1 << 10)
def spans(reach: Footprint, grid: tuple[int, ...], parts: int) -> tuple[Integers, Integers]:
    """For each part, the first byte that it may touch and the one after the last."""
    least = most = np.zeros(parts, np.int64)
    if any(reach.steps):
        moves = np.tensordot(reach.steps, np.indices(grid), 1).reshape(-1)
        firsts = prod(grid) * np.arange(parts) // parts
        least, most = np.minimum.reduceat(moves, firsts), np.maximum.reduceat(moves, firsts)
    return (least + reach.start).clip(0, reach.limit), (most + reach.end).clip(0, reach.limit)


def _memory(place: Place) -> tuple[Place, int]:
    return (Place("arena", 0), place.at) if place.kind == "arena" else (place, 0)
