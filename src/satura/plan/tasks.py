"""Schedules the parts of kernels on the workers of a megakernel, and finds what each such task must wait for.
A worker runs its queue in order and counts its finished tasks, so a wait is only a worker and a count.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Access(NamedTuple):
    """For each part of a kernel, the bytes from `starts` up to `ends` of one memory."""

    memory: Hashable
    writes: bool
    starts: Integers
    ends: Integers


class SplitKernel(NamedTuple):
    """A kernel, in parts that may run at once. Memory that nothing writes is left out."""

    parts: int
    seconds: float  # for each part
    accesses: tuple[Access, ...]


@dataclass(frozen=True)
class Task:
    """One part of one kernel, in the queue of one worker."""

    kernel: int  # its number among the calls
    part: int
    worker: int
    waits: tuple[tuple[int, int], ...]  # another worker, and how many tasks it must have done
    start: float  # predicted
    end: float


def schedule(kernels: Sequence[SplitKernel], workers: int, latency: float) -> list[Task]:
    """The tasks, in an order that respects all waits. `latency` is how long after a task's end other workers see it."""
    tasks: list[Task] = []
    queues = _Queues(workers, sum(kernel.parts for kernel in kernels), latency)
    # For each memory, a row for each earlier access that a later one may conflict with: start, end, writes, task.
    history: dict[Hashable, Integers] = {}
    for number, kernel in enumerate(kernels):
        first, needs = len(tasks), np.zeros((kernel.parts, workers), np.int64)
        for access in kernel.accesses:
            if (past := history.get(access.memory)) is not None:
                past = past if access.writes else past[past[:, 2] == 1]
                parts, rows = np.nonzero((access.starts[:, None] < past[:, 1]) & (past[:, 0] < access.ends[:, None]))
                earlier = past[rows, 3]
                np.maximum.at(needs, (parts, queues.worker[earlier]), queues.count[earlier])
        taken = np.zeros(workers, bool)
        for part in range(kernel.parts):
            # Where it can, a part keeps its worker from kernel to kernel, whose cache has what that part wrote.
            worker = part if kernel.parts == workers else queues.soonest(needs[part], taken)
            taken[worker] = True
            tasks.append(Task(number, part, worker, *queues.append(len(tasks), worker, needs[part], kernel.seconds)))
        for access in kernel.accesses:
            _record(history, access, first)
    return tasks


def _record(history: dict[Hashable, Integers], access: Access, first: int) -> None:
    memory, writes, starts, ends = access
    rows = np.stack([starts, ends, np.full(len(starts), writes), first + np.arange(len(starts))], axis=1)
    past = history.get(memory, rows[:0])
    if writes and (starts[1:] <= ends[:-1]).all() and (starts[1:] >= starts[:-1]).all():
        # An access that these writes cover can be forgotten: whatever conflicts with it will wait for one of them.
        covered = (starts[0] <= past[:, 0]) & (past[:, 1] <= ends.max()) & (past[:, 3] < first)
        past = past[~covered]
    history[memory] = np.concatenate([past, rows])


class _Queues:
    def __init__(self, workers: int, tasks: int, latency: float) -> None:
        self.latency = latency
        self.worker, self.count = np.zeros((2, tasks), np.int64)  # for each task: its worker, and its count there
        # For each worker after each of its tasks: a vector clock of the counts that it knows to be done, and the time.
        self.known: list[list[Integers]] = [[np.zeros(workers, np.int64)] for _ in range(workers)]
        self.times = [[0.0] for _ in range(workers)]

    def soonest(self, needs: Integers, taken: NDArray[np.bool_]) -> int:
        """The worker, of those not `taken`, that could first start a task which needs these counts."""
        ends = np.array([self.times[worker][count] if count else -np.inf for worker, count in enumerate(needs)])
        last = int(ends.argmax())
        ready = np.full(len(needs), ends[last] + self.latency)
        ends[last] -= self.latency
        ready[last] = ends.max() + self.latency
        return int(np.where(taken, np.inf, np.maximum(ready, [times[-1] for times in self.times])).argmin())

    def append(
        self, task: int, worker: int, needs: Integers, seconds: float
    ) -> tuple[tuple[tuple[int, int], ...], float, float]:
        """Queue a task. Returns its waits, less those that other waits imply, and its start and end."""
        known, start, waits = self.known[worker][-1].copy(), self.times[worker][-1], []
        pending = [(self.times[other][needs[other]], other) for other in np.flatnonzero(needs > known).tolist()]
        for end, other in sorted(pending, reverse=True):
            if (count := int(needs[other])) > known[other]:
                np.maximum(known, self.known[other][count], out=known)
                waits.append((other, count))
                start = max(start, end + self.latency)
        known[worker] += 1
        self.worker[task], self.count[task] = worker, known[worker]
        self.known[worker].append(known)
        self.times[worker].append(start + seconds)
        return tuple(waits), start, start + seconds
