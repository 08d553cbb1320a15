"""Splits a plan's calls into parts, finds the bytes that each part accesses, and has tasks.py schedule them.

The CPU's runtime, the CUDA megakernel and the choice of launch mode all start from here.
"""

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
    """The scheduled and verified tasks of a megakernel that makes these calls."""
    kernels = split_kernels(calls, workers)
    tasks = schedule(kernels, workers, latency)
    verify_tasks(kernels, tasks, workers)
    return tasks


def split_kernels(calls: Sequence[Call], workers: int) -> list[SplitKernel]:
    """Each call in parts, with their accesses to the memory that any call writes."""
    written = {_memory(call.args[x.arg])[0] for call in calls for x in call.footprints if x.writes}
    kernels = []
    for call in calls:
        parts, accesses = parts_of(call, workers), []
        for footprint in call.footprints:
            memory, offset = _memory(call.args[footprint.arg])
            if memory in written:
                starts, ends = byte_ranges(footprint, call.grid, parts)
                accesses.append(Access(memory, footprint.writes, starts + offset, ends + offset))
        kernels.append(SplitKernel(parts, call.seconds, tuple(accesses)))
    return kernels


def parts_of(call: Call, workers: int) -> int:
    """How many parts a call is split into. Part `k` of `n` starts at the call's task `tasks * k // n`."""
    return workers if isinstance(call.tasks, Symbolic) else min(workers, call.tasks)


def weights_of(call: Call, part: int, workers: int, fixed: set[Place]) -> tuple[int, int, int]:
    """The longest range that a part reads of a `fixed` place, to prefetch: the argument, its first byte and length."""
    found = [(0, 0, 0)]
    for footprint in call.footprints:
        if call.args[footprint.arg] in fixed and not footprint.is_lookup:
            start, end = (int(edges[part]) for edges in byte_ranges(footprint, call.grid, parts_of(call, workers)))
            found.append((footprint.arg, start, end - start))
    return max(found, key=lambda span: span[2])


@lru_cache(maxsize=1 << 10)
def byte_ranges(footprint: Footprint, grid: tuple[int, ...], parts: int) -> tuple[Integers, Integers]:
    """For each part, the first byte that it may access and the one after the last."""
    least = most = np.zeros(parts, np.int64)
    if any(footprint.steps):
        moves = np.tensordot(footprint.steps, np.indices(grid), 1).reshape(-1)
        firsts = prod(grid) * np.arange(parts) // parts
        least, most = np.minimum.reduceat(moves, firsts), np.maximum.reduceat(moves, firsts)
    return (least + footprint.start).clip(0, footprint.limit), (most + footprint.end).clip(0, footprint.limit)


def _memory(place: Place) -> tuple[Place, int]:
    """The allocation that a place lies in, and its offset there."""
    return (Place("arena", 0), place.at) if place.kind == "arena" else (place, 0)
