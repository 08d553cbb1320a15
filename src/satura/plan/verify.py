"""The proof that a megakernel ends, and that it computes what its kernels would with a barrier after each."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from satura.errors import ScheduleError
from satura.plan.tasks import Integers, SplitKernel, Task


def verify_tasks(stages: Sequence[SplitKernel], tasks: Sequence[Task], workers: int) -> None:
    """Raise ScheduleError unless each part runs once, no queue can wait for ever and all reuse of memory is ordered."""
    wanted = [(number, part) for number, stage in enumerate(stages) for part in range(stage.parts)]
    if [(task.stage, task.part) for task in tasks] != wanted:
        raise ScheduleError("the tasks are not the parts of the kernels, each once and in order")
    clocks, first = _clocks(tasks, workers), 0
    edges: dict[Hashable, list[Integers]] = defaultdict(list)
    for touch in (touch for stage in stages for touch in stage.touches):
        edges[touch.memory] += [touch.starts, touch.ends]
    bounds = {memory: np.unique(np.concatenate(found)) for memory, found in edges.items()}
    # Between each two bounds: the last task of each worker that has touched those bytes, and that has written them.
    seen = {memory: np.zeros((2, len(cuts), workers), np.int64) for memory, cuts in bounds.items()}
    for stage in stages:
        marks = []
        for touch in stage.touches:
            spans = np.searchsorted(bounds[touch.memory], [touch.starts, touch.ends]).T.tolist()
            for number, (start, end) in enumerate(spans, first):
                touched = seen[touch.memory][:, start:end]
                if (touched[int(not touch.writes)] > clocks[number]).any():
                    verb = "write" if touch.writes else "read"
                    raise ScheduleError(
                        f"task {number} may {verb} {touch.memory} before an earlier task is done with it"
                    )
                marks.append((touched[: 1 + touch.writes], tasks[number].worker, number))
        for touched, worker, number in marks:  # The parts of one kernel do not depend on each other.
            touched[..., worker] = np.maximum(touched[..., worker], clocks[number, worker])
        first += stage.parts


def _clocks(tasks: Sequence[Task], workers: int) -> Integers:
    """For each task, how many of each worker's are surely done when it ends.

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
