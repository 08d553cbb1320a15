"""Checks a megakernel's tasks: that they cannot deadlock, and compute what the kernels would with barriers between."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from satura.errors import ScheduleError
from satura.plan.tasks import Integers, SplitKernel, Task


def verify_tasks(kernels: Sequence[SplitKernel], tasks: Sequence[Task], workers: int) -> None:
    """Raise ScheduleError unless each part runs once, no queue can wait for ever and all reuse of memory is ordered."""
    wanted = [(number, part) for number, kernel in enumerate(kernels) for part in range(kernel.parts)]
    if [(task.kernel, task.part) for task in tasks] != wanted:
        raise ScheduleError("the tasks are not the parts of the kernels, each once and in order")
    clocks, first = _clocks(tasks, workers), 0
    edges: dict[Hashable, list[Integers]] = defaultdict(list)
    for access in (access for kernel in kernels for access in kernel.accesses):
        edges[access.memory] += [access.starts, access.ends]
    bounds = {memory: np.unique(np.concatenate(found)) for memory, found in edges.items()}
    # For the bytes between each two bounds: each worker's last task to access them, and its last to write them.
    seen = {memory: np.zeros((2, len(cuts), workers), np.int64) for memory, cuts in bounds.items()}
    for kernel in kernels:
        marks = []
        for access in kernel.accesses:
            spans = np.searchsorted(bounds[access.memory], [access.starts, access.ends]).T.tolist()
            for number, (start, end) in enumerate(spans, first):
                latest = seen[access.memory][:, start:end]
                if (latest[int(not access.writes)] > clocks[number]).any():
                    verb = "write" if access.writes else "read"
                    raise ScheduleError(
                        f"task {number} may {verb} {access.memory} before an earlier task is done with it"
                    )
                marks.append((latest[: 1 + access.writes], tasks[number].worker, number))
        for latest, worker, number in marks:  # The parts of one kernel do not depend on each other.
            latest[..., worker] = np.maximum(latest[..., worker], clocks[number, worker])
        first += kernel.parts


def _clocks(tasks: Sequence[Task], workers: int) -> Integers:
    """Vector clocks: for each task, how many tasks of each worker are surely done when it ends.

    Every wait is for an earlier task, so the first task that is not done can always run. That holds too if fewer
    threads share the queues, each taking its tasks in this order.
    """
    clocks = np.zeros((len(tasks), workers), np.int64)
    queues: list[list[int]] = [[] for _ in range(workers)]
    for number, task in enumerate(tasks):
        before = queues[task.worker][-1:]
        for worker, count in task.waits:
            if not 0 < count <= len(queues[worker]):
                raise ScheduleError(f"task {number} may deadlock: task {count} of worker {worker} is not before it")
            before.append(queues[worker][count - 1])
        queues[task.worker].append(number)
        clocks[number] = clocks[before].max(axis=0, initial=0)
        clocks[number, task.worker] = len(queues[task.worker])
    return clocks
