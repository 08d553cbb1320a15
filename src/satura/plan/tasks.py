"""A whole graph as one megakernel: each kernel cut into a task for each worker, and what each task must wait for.

A worker runs its queue in order and counts the tasks that it has done. So "worker 3 has done 17" is
all that a wait needs to say, and a task has at most one wait for each other worker.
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
    touches: tuple[Access, ...]


@dataclass(frozen=True)
class Task:
    stage: int
    part: int
    worker: int
    waits: tuple[tuple[int, int], ...]  # another worker, and how many tasks it must have done
    start: float  # predicted
    end: float


def schedule(stages: Sequence[SplitKernel], workers: int, latency: float) -> list[Task]:
    """The tasks in an order in which one worker could run them all. `latency` is for news to reach another worker."""
    tasks: list[Task] = []
    queues = _Queues(workers, sum(stage.parts for stage in stages), latency)
    # For each memory, a row for each touch that may still be in another's way: start, end, writes, task.
    history: dict[Hashable, Integers] = {}
    for number, stage in enumerate(stages):
        first, needs = len(tasks), np.zeros((stage.parts, workers), np.int64)
        for touch in stage.touches:
            if (past := history.get(touch.memory)) is not None:
                past = past if touch.writes else past[past[:, 2] == 1]
                parts, rows = np.nonzero((touch.starts[:, None] < past[:, 1]) & (past[:, 0] < touch.ends[:, None]))
                earlier = past[rows, 3]
                np.maximum.at(needs, (parts, queues.worker[earlier]), queues.count[earlier])
        taken = np.zeros(workers, bool)
        for part in range(stage.parts):
            # A part stays on one worker from kernel to kernel where it can, and so near what it wrote.
            worker = part if stage.parts == workers else queues.soonest(needs[part], taken)
            taken[worker] = True
            tasks.append(Task(number, part, worker, *queues.append(len(tasks), worker, needs[part], stage.seconds)))
        for touch in stage.touches:
            _record(history, touch, first)
    return tasks


def _record(history: dict[Hashable, Integers], touch: Access, first: int) -> None:
    count = len(touch.starts)
    rows = np.stack([touch.starts, touch.ends, np.full(count, touch.writes), first + np.arange(count)], axis=1)
    past = history.get(touch.memory, rows[:0])
    if touch.writes and (touch.starts[1:] <= touch.ends[:-1]).all() and (touch.starts[1:] >= touch.starts[:-1]).all():
        # Whatever would meet a touch that these writes cover meets one of them, and they come after it.
        covered = (touch.starts[0] <= past[:, 0]) & (past[:, 1] <= touch.ends.max()) & (past[:, 3] < first)
        past = past[~covered]
    history[touch.memory] = np.concatenate([past, rows])


class _Queues:
    def __init__(self, workers: int, tasks: int, latency: float) -> None:
        self.latency = latency
        self.worker, self.count = np.zeros((2, tasks), np.int64)  # for each task: whose it is, and which of theirs
        # For each worker and each count of its tasks: the counts that it then knows of, and the time.
        self.known: list[list[Integers]] = [[np.zeros(workers, np.int64)] for _ in range(workers)]
        self.times = [[0.0] for _ in range(workers)]

    def soonest(self, needs: Integers, taken: NDArray[np.bool_]) -> int:
        ends = np.array([self.times[worker][count] if count else -np.inf for worker, count in enumerate(needs)])
        last = int(ends.argmax())
        ready = np.full(len(needs), ends[last] + self.latency)
        ends[last] -= self.latency
        ready[last] = ends.max() + self.latency
        return int(np.where(taken, np.inf, np.maximum(ready, [times[-1] for times in self.times])).argmin())

    def append(
        self, task: int, worker: int, needs: Integers, seconds: float
    ) -> tuple[tuple[tuple[int, int], ...], float, float]:
        """Its waits, less those that an earlier wait has already seen to, and its start and end."""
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
