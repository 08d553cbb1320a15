"""Checks a megakernel's tasks: that they cannot deadlock, and compute what the kernels would with barriers between."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from satura.errors import ScheduleError
from satura.plan.tasks import Access, Integers, SplitKernel, Task


def verify_tasks(kernels: Sequence[SplitKernel], tasks: Sequence[Task], workers: int) -> None:
    """Raise ScheduleError unless each part runs once, no queue can wait for ever and all reuse of memory is ordered."""
    wanted = [(number, part) for number, kernel in enumerate(kernels) for part in range(kernel.parts)]
    if [(task.kernel, task.part) for task in tasks] != wanted:
        raise ScheduleError("the tasks are not the parts of the kernels, each once and in order")
    clocks, first = clocks_of(tasks, workers), 0
    # For each task, the counts that it and all later ones know of.
    floors = np.minimum.accumulate(clocks[::-1])[::-1]
    owners = np.array([task.worker for task in tasks], np.int64)
    # For each memory, the first task of the latest kernel to make each access from the same workers.
    seen: dict[Hashable, dict[tuple[Access, bytes], int]] = defaultdict(dict)
    for kernel in kernels:
        own = slice(first, first + kernel.parts)
        for access in kernel.accesses:
            for key, start in list(seen[access.memory].items()):
                other = key[0]
                if not (access.writes or other.writes) or _is_outside(access.hull, other.hull):
                    continue
                earlier = np.arange(start, start + len(other.starts))
                counts = clocks[earlier, owners[earlier]]
                if (counts <= floors[first, owners[earlier]]).all():
                    del seen[access.memory][key]
                    continue
                late, early = np.nonzero(clocks[own, owners[earlier]] < counts)
                for part in late[_have_a_common_byte(access, late, other, early)]:
                    verb = "write" if access.writes else "read"
                    raise ScheduleError(
                        f"task {first + part} may {verb} {access.memory} before an earlier task is done with it"
                    )
        for access in kernel.accesses:  # The parts of one kernel do not depend on each other.
            seen[access.memory][access, owners[own].tobytes()] = first
        first += kernel.parts


def _is_outside(a: tuple[int, int], b: tuple[int, int]) -> bool:
    return a[1] <= b[0] or b[1] <= a[0]


def _have_a_common_byte(a: Access, of_a: Integers, b: Access, of_b: Integers) -> NDArray[np.bool_]:
    """For each pair of parts, whether no side that both boxes have separates them."""
    common = np.maximum(a.starts[of_a], b.starts[of_b]) < np.minimum(a.ends[of_a], b.ends[of_b])
    for side in a.box.keys() & b.box.keys():
        (a_starts, a_ends), (b_starts, b_ends) = a.box[side], b.box[side]
        common &= np.maximum(a_starts[of_a], b_starts[of_b]) < np.minimum(a_ends[of_a], b_ends[of_b])
    return common


def clocks_of(tasks: Sequence[Task], workers: int) -> Integers:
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
