"""Schedules the parts of kernels on the workers of a megakernel, and finds what each such task must wait for.
A worker runs its queue in order and counts its finished tasks, so a wait is only a worker and a count.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Access:
    """For each part of a kernel, the bytes from `starts` up to `ends` of one memory that also lie within its `box`.

    That has more starts and ends, for where a byte lies in its row. Its keys are a tensor's offset and a row's length.
    """

    memory: Hashable
    writes: bool
    starts: Integers
    ends: Integers
    box: Mapping[tuple[int, int], tuple[Integers, Integers]] = field(default_factory=dict)

    @cached_property
    def hull(self) -> tuple[int, int]:
        return int(self.starts.min()), int(self.ends.max())


class SplitKernel(NamedTuple):
    """A kernel, in parts that may run at once. Memory that nothing writes is left out."""

    parts: int
    seconds: float  # for each part
    accesses: tuple[Access, ...]
    may_grow: bool = False  # Its sizes are symbolic, so `seconds` may be far too few.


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
    queues, history = _Queues(workers, latency), _History()
    for number, kernel in enumerate(kernels):
        needs = history.needs(kernel, queues.known_to_all())
        taken, counts = np.zeros(workers, bool), []
        alone = queues.better_alone(kernel, needs)
        for part in range(kernel.parts):
            # Where it can, a part keeps its worker from kernel to kernel, whose cache has what that part wrote.
            worker = alone if alone is not None else part if kernel.parts == workers else None
            worker = queues.soonest(needs[part], taken)[0] if worker is None else worker
            taken[worker] = True
            tasks.append(Task(number, part, worker, *queues.append(worker, needs[part], kernel.seconds)))
            counts.append(len(queues.times[worker]) - 1)
        history.record(kernel, tuple(task.worker for task in tasks[len(tasks) - kernel.parts :]), np.array(counts))
    return tasks


class _History:
    """The accesses that a later one may have to wait for. Layers repeat, and so do the pairs that are compared."""

    def __init__(self) -> None:
        # For each memory: an access and the workers of its parts, with those as an array and the parts' counts.
        self._past: dict[Hashable, dict[tuple[Access, tuple[int, ...]], tuple[Integers, Integers]]] = defaultdict(dict)
        self._meetings: dict[tuple[Access, Access], tuple[Integers, ...]] = {}

    def needs(self, kernel: SplitKernel, known: Integers) -> Integers:
        """For each part, how many tasks each worker must have done. All workers know of the counts `known`."""
        needs = np.zeros((kernel.parts, len(known)), np.int64)
        for access in kernel.accesses:
            past, (start, end) = self._past[access.memory], access.hull
            for key, (workers, counts) in list(past.items()):
                earlier = key[0]
                if not ((access.writes or earlier.writes) and earlier.hull[0] < end and start < earlier.hull[1]):
                    continue
                if (counts <= known[workers]).all():
                    del past[key]
                    continue
                parts, others = self._meeting(access, earlier)
                np.maximum.at(needs, (parts, workers[others]), counts[others])
        return needs

    def _meeting(self, a: Access, b: Access) -> tuple[Integers, ...]:
        """The pairs of parts whose boxes meet."""
        if (a, b) not in self._meetings:
            sides = [((a.starts, a.ends), (b.starts, b.ends)), *((a.box[x], b.box[x]) for x in a.box if x in b.box)]
            meets = [(x[0][:, None] < y[1]) & (y[0] < x[1][:, None]) for x, y in sides]
            self._meetings[a, b] = np.nonzero(np.logical_and.reduce(meets))
        return self._meetings[a, b]

    def record(self, kernel: SplitKernel, workers: tuple[int, ...], counts: Integers) -> None:
        for access in (x for x in kernel.accesses if x.writes and not x.box):
            starts, ends, past = access.starts, access.ends, self._past[access.memory]
            if (starts[1:] <= ends[:-1]).all() and (starts[1:] >= starts[:-1]).all():
                # What these writes cover can be forgotten: whatever conflicts with it will wait for one of them.
                for key in [x for x in past if access.hull[0] <= x[0].hull[0] and x[0].hull[1] <= access.hull[1]]:
                    del past[key]
        for access in kernel.accesses:
            self._past[access.memory][access, workers] = np.array(workers), counts


class _Queues:
    def __init__(self, workers: int, latency: float) -> None:
        self.latency = latency
        # For each worker after each of its tasks: a vector clock of the counts that it knows to be done, and the time.
        self.known: list[list[Integers]] = [[np.zeros(workers, np.int64)] for _ in range(workers)]
        self.times = [[0.0] for _ in range(workers)]

    def known_to_all(self) -> Integers:
        least: Integers = np.minimum.reduce([clocks[-1] for clocks in self.known])
        return least

    def soonest(self, needs: Integers, taken: NDArray[np.bool_]) -> tuple[int, float]:
        """The worker, of those not `taken`, that could first start a task which needs these counts, and when."""
        ends = np.array([self.times[worker][count] if count else -np.inf for worker, count in enumerate(needs)])
        last = int(ends.argmax())
        ready = np.full(len(needs), ends[last] + self.latency)
        ends[last] -= self.latency
        ready[last] = ends.max() + self.latency
        starts = np.where(taken, np.inf, np.maximum(ready, [times[-1] for times in self.times]))
        return int(starts.argmin()), starts.min()

    def better_alone(self, kernel: SplitKernel, needs: Integers) -> int | None:
        """The worker that takes all parts of a kernel which is too short to be worth handing over and back."""
        if kernel.may_grow or kernel.parts < 2 or (kernel.parts - 1) * kernel.seconds > 2 * self.latency:
            return None
        worker, start = self.soonest(needs.max(0), np.zeros(len(self.times), bool))
        is_local = kernel.parts == len(self.times) and all(
            (x <= self.known[at][-1]).all() for at, x in enumerate(needs)
        )
        apart = max(times[-1] for times in self.times) if is_local else start + 2 * self.latency
        return worker if start + kernel.parts * kernel.seconds < apart + kernel.seconds else None

    def append(self, worker: int, needs: Integers, seconds: float) -> tuple[tuple[tuple[int, int], ...], float, float]:
        """Queue a task. Returns its waits, less those that other waits imply, and its start and end."""
        known, start, waits = self.known[worker][-1].copy(), self.times[worker][-1], []
        pending = [(self.times[other][needs[other]], other) for other in np.flatnonzero(needs > known).tolist()]
        for end, other in sorted(pending, reverse=True):
            if (count := int(needs[other])) > known[other]:
                np.maximum(known, self.known[other][count], out=known)
                waits.append((other, count))
                start = max(start, end + self.latency)
        known[worker] += 1
        self.known[worker].append(known)
        self.times[worker].append(start + seconds)
        return tuple(waits), start, start + seconds
