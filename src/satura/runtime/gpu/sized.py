"""What a GPU executable keeps for one value of each of its plan's symbols, and the memory that all those share."""

import functools
from collections.abc import Sequence
from typing import Any

from satura.plan.plan import Call, Place, Plan, sizes_of
from satura.plan.specialise import specialised
from satura.runtime.gpu.queue import DeviceQueue, Queue, Range
from satura.runtime.gpu.workspace import arena_bytes, check_sizes


class SizedPlan:
    def __init__(self, plan: Plan, sizes: Sequence[int], queue: Queue) -> None:
        self.plan, self.sizes = specialised(plan, sizes), sizes
        check_sizes(self.plan)
        self.calls = _calls_of(self.plan, queue)
        self.inputs = [Place("input", position) for position in plan.inputs]
        self.outputs = [Place("output", position) for position in range(len(plan.outputs))]
        self.arena = arena_bytes(self.calls)
        self.runner: Any = None  # for calls on a CUDA stream

    @functools.cached_property
    def nbytes(self) -> dict[Place, int]:
        return sizes_of(self.calls)


def _calls_of(plan: Plan, queue: Queue) -> list[Call]:
    """The calls of each run. A card with fewer multiprocessors than the megakernel has workers cannot use it."""
    fused = plan.cooperative if plan.megakernel else None
    if fused and (not isinstance(queue, DeviceQueue) or fused.tasks <= queue.describe().cores):
        return [fused]
    return [call for call in plan.calls if not call.once]


class GrowingBuffers:
    """Buffers that only grow, so that earlier sizes allocate nothing, and state stays where it is."""

    def __init__(self, queue: Queue, largest: int) -> None:
        self._queue, self._largest = queue, largest
        self._held: dict[object, Range] = {}

    def fits(self, nbytes: int) -> bool:
        return not 0 < self._largest < nbytes

    def take(self, key: object, nbytes: int) -> Range:
        if key not in self._held or self._held[key].nbytes < nbytes:
            # Sizes that creep up, as the length of a text does, should seldom need new memory.
            roomy = nbytes + nbytes // 4 if self._held.pop(key, None) else nbytes
            roomy = roomy if self.fits(roomy) else nbytes
            self._held[key] = Range(self._queue.allocate(roomy), 0, roomy)
        return self._held[key]._replace(nbytes=nbytes)
