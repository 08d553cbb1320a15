"""Makes the tables of queues.h from a plan's schedule, and makes them anew for sizes that keep coming back."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from satura.ir.sizes import Symbolic, hint
from satura.plan.megakernel import at_sizes, may_grow, parts_of, tasks_of, weights_of
from satura.plan.plan import Call, Place, Plan

_MOST_PREFETCH = 256 << 10  # Prefetched weights must stay in L2 until the part that reads them starts.
_LEAST_PREFETCH = 8 << 10
_LEAST_CLAIM = 2e-6  # seconds. Less work than this is done sooner than another core could take it over.
_CALLS_TO_REPAY = 1000  # A schedule takes about as long to make as it saves in so many calls.
_MOST_SIZES = 64


class Queues(NamedTuple):
    """The tables of Part, Wait and Pace in steps.h."""

    parts: NDArray[np.int64]
    waits: NDArray[np.int64]
    paces: NDArray[np.int64]


def queues_of(calls: Sequence[Call], constant: set[Place], workers: int, sizes: Sequence[int] = ()) -> Queues:
    """Schedule the calls as a megakernel, for these sizes or for all. It prefetches what it reads of `constant`."""
    firsts = [0, *accumulate(len(call.args) for call in calls)]
    calls = at_sizes(calls, sizes) if sizes else calls
    tasks = tasks_of(calls, workers)
    starts = [0, *accumulate(len(task.waits) for task in tasks)]
    parts, paces = [], []
    # For each worker, the next weights in its queue: their number among all args, an offset, and a length.
    coming = [(0, 0, 0)] * workers
    for number, task in reversed(list(enumerate(tasks))):
        call = calls[task.kernel]
        count = parts_of(call, workers)
        paces.append((_grain(call, count), *coming[task.worker]))
        arg, offset, nbytes = weights_of(call, task.part, workers, constant)
        if nbytes >= _LEAST_PREFETCH:
            coming[task.worker] = firsts[task.kernel] + arg, offset, min(nbytes, _MOST_PREFETCH)
        arg, *span = coming[task.worker]
        own = task.kernel, task.part, count, task.worker, starts[number], len(task.waits)
        parts.append((*own, arg - firsts[task.kernel], *span))
    # Each queue ends with a wait for all workers, so that a thread which has finished steals from the others.
    totals, enders = Counter(task.worker for task in tasks), range(workers if tasks else 0)
    parts = [*reversed(parts), *((0, 0, 0, worker, starts[-1], len(totals), 0, 0, 0) for worker in enders)]
    waits = [*(wait for task in tasks for wait in task.waits), *totals.items()]
    return Queues(*(np.array(table, np.int64) for table in (parts, waits, paces[::-1])))


def _grain(call: Call, parts: int) -> int:
    """The fewest tasks that are worth claiming. Where their number is fixed, symbolic sizes may make each one long."""
    if not call.seconds or (may_grow(call) and not isinstance(call.tasks, Symbolic)):
        return 1
    return max(int(_LEAST_CLAIM / call.seconds * hint(call.tasks) / parts), 1)


class Schedules:
    """One schedule serves all sizes, by taking each tensor of symbolic size whole. One for given sizes compares tiles.

    The hints get their own at once, and other sizes when they have come often enough to repay it.
    """

    def __init__(self, plan: Plan, constant: set[Place], workers: int) -> None:
        self._calls, self._constant, self._workers, self._symbols = plan.calls, constant, workers, plan.symbols
        self.general = queues_of(plan.calls, constant, workers)
        self._own: dict[tuple[int, ...], Queues] = {}
        self._uses = Counter[tuple[int, ...]]()

    def at(self, sizes: tuple[int, ...]) -> Queues:
        if found := self._own.get(sizes):
            return found
        if len(self._uses) > _CALLS_TO_REPAY:
            self._uses.clear()
        self._uses[sizes] += 1
        if self._uses[sizes] < _CALLS_TO_REPAY and any(sizes[x.number] != x.hint for x in self._symbols):
            return self.general
        if len(self._own) == _MOST_SIZES:
            del self._uses[oldest := next(iter(self._own))], self._own[oldest]
        return self._own.setdefault(sizes, queues_of(self._calls, self._constant, self._workers, sizes))
