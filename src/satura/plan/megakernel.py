"""Splits a plan's calls into parts, finds the box that each part accesses, and has tasks.py schedule them.

The CPU's runtime, the CUDA megakernel and the choice of launch mode all start from here.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from math import prod

import numpy as np
from msgspec import structs

from satura.codegen.source import Extent, Footprint
from satura.ir.graph.specialise import shape_at
from satura.ir.sizes import Symbolic, evaluate, hint
from satura.plan.plan import Call, Place
from satura.plan.tasks import Access, Integers, SplitKernel, Task, schedule
from satura.plan.verify import verify_tasks

WAIT_SECONDS = 3e-7  # for one core to see that another is done, and then to fetch what that has written
_SIZES = Place("sizes", 0)


def tasks_of(calls: Sequence[Call], workers: int, latency: float = WAIT_SECONDS) -> list[Task]:
    """The scheduled and verified tasks of a megakernel that makes these calls."""
    kernels = split_kernels(calls, workers)
    tasks = schedule(kernels, workers, latency)
    verify_tasks(kernels, tasks, workers)
    return tasks


def split_kernels(calls: Sequence[Call], workers: int) -> list[SplitKernel]:
    """Each call in parts, with their accesses to the memory that any call writes."""
    written = {_memory(call.args[x.arg])[0] for call in calls for x in call.footprints if x.writes}

    @cache
    def access(place: Place, footprint: Footprint, grid: tuple[int, ...], parts: int) -> Access:
        (memory, offset), (starts, ends) = _memory(place), byte_ranges(footprint, grid, parts)
        box = {(offset, x.row): _ranges(x, grid, parts) for x in footprint.box if footprint.grid is None}
        return Access(memory, footprint.writes, starts + offset, ends + offset, box)

    kernels = []
    for call in calls:
        parts, own = parts_of(call, workers), (x for x in call.footprints if _memory(call.args[x.arg])[0] in written)
        accesses = tuple(access(call.args[x.arg], x, call.grid, parts) for x in own if parts)
        kernels.append(SplitKernel(parts, call.seconds, accesses, may_grow(call)))
    return kernels


def may_grow(call: Call) -> bool:
    return _SIZES in call.args


def at_sizes(calls: Sequence[Call], sizes: Sequence[int]) -> list[Call]:
    """The calls as the scheduler should see them at these values of the symbols: with tiles for footprints."""

    @cache
    def resolved(x: Footprint) -> Footprint:
        if x.grid is None:
            return x
        span, *box = (
            Extent(evaluate(y.row, sizes), evaluate(y.start, sizes), evaluate(y.end, sizes), shape_at(y.steps, sizes))
            for y in x.box
        )
        return Footprint(x.arg, x.writes, span.start, span.end, span.steps, span.row, box=tuple(box))

    def one(call: Call) -> Call:
        # A call keeps the form that serves all sizes if it has no boxes, as in the files of early releases.
        if not (sized := [x for x in call.footprints if x.grid is not None]):
            return call
        growth = max(evaluate(x.box[0].row, sizes) / max(hint(x.box[0].row), 1) for x in sized)
        grid, footprints = shape_at(sized[0].grid or (), sizes), tuple(map(resolved, call.footprints))
        call = structs.replace(call, tasks=prod(grid), grid=grid, footprints=footprints, seconds=call.seconds * growth)
        return structs.replace(call, args=tuple(x for x in call.args if x != _SIZES))

    return list(map(one, calls))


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


def byte_ranges(footprint: Footprint, grid: tuple[int, ...], parts: int) -> tuple[Integers, Integers]:
    """For each part, the first byte that it may access and the one after the last."""
    return _ranges(Extent(footprint.limit, footprint.start, footprint.end, footprint.steps), grid, parts)


@lru_cache(maxsize=1 << 11)
def _ranges(extent: Extent, grid: tuple[int, ...], parts: int) -> tuple[Integers, Integers]:
    least = most = np.zeros(parts, np.int64)
    if any(extent.steps):
        moves = np.tensordot(extent.steps, np.indices(grid), 1).reshape(-1)
        firsts = prod(grid) * np.arange(parts) // parts
        least, most = np.minimum.reduceat(moves, firsts), np.maximum.reduceat(moves, firsts)
    return (least + extent.start).clip(0, extent.row), (most + extent.end).clip(0, extent.row)


def _memory(place: Place) -> tuple[Place, int]:
    """The allocation that a place lies in, and its offset there."""
    return (Place("arena", 0), place.at) if place.kind == "arena" else (place, 0)
