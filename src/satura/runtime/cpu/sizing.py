"""Takes the values of a plan's symbols in one call, and gives the buffers, output shapes and task counts for them.
The CPU executable calls it."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from satura.errors import ShapeError
from satura.ir.sizes import Symbolic, evaluate
from satura.plan.plan import Plan, why_unserved
from satura.runtime.cpu.launch import Launcher
from satura.runtime.cpu.queues import Schedules
from satura.runtime.memory import OutputPool, aligned, check_fits


class Sizing:
    """The memory and the task counts for the latest sizes. Slots only grow, so earlier sizes allocate nothing."""

    def __init__(self, plan: Plan, schedules: Schedules | None = None) -> None:
        self._plan, self._schedules = plan, schedules
        counts = list(dict.fromkeys(call.tasks for call in plan.calls))
        self._counts, self._count_of_call = counts, np.array([counts.index(x.tasks) for x in plan.calls], np.intp)
        needs = [*counts, *plan.scratches, *(x for slot in plan.slots for x in slot)]
        needs += [size for shape, _ in plan.outputs for size in shape]
        self._turns = {at: x.count for at, x in enumerate(plan.loops) if isinstance(x.count, Symbolic)}
        needs += self._turns.values()
        self._symbolic: list[int] = [x for x in dict.fromkeys(needs) if isinstance(x, Symbolic)]
        self._sizes = np.zeros(1 + max(symbol.number for symbol in plan.symbols), np.int64)
        self._slots = [aligned(0) for _ in plan.slots]
        self._pools = [OutputPool((0,), dtype.numpy) for _, dtype in plan.outputs]
        self._latest: tuple[int, ...] | None = None
        self._shapes: list[tuple[int, ...]] = []
        self._work: tuple[list[int], int] | None = None  # the launcher's distinct task counts, and its scratch
        self.bases = [self._sizes.ctypes.data, *(slot.ctypes.data for slot in self._slots)]

    def resize(self, sizes: Sequence[int], launcher: Launcher) -> None:
        if (sizes := tuple(sizes)[: len(self._sizes)]) != self._latest:
            self._change(sizes, launcher)
        if self._schedules:
            launcher.follow(self._schedules.at(sizes))

    def _change(self, sizes: tuple[int, ...], launcher: Launcher) -> None:
        plan = self._plan
        if len(sizes) < len(self._sizes):
            raise ShapeError(f"the plan needs the values of {len(self._sizes)} symbols, but was given {len(sizes)}")
        if why := why_unserved(plan, sizes):
            raise ShapeError(f"the plan does not serve these sizes: {why}")
        self._latest, known = None, {x: evaluate(x, sizes) for x in self._symbolic}
        self._shapes = [tuple(known.get(x, x) for x in shape) for shape, _ in plan.outputs]
        slots = [max(known[x] for x in slot) for slot in plan.slots]
        check_fits(sum(slots) + sum(prod(x) * y.itemsize for x, (_, y) in zip(self._shapes, plan.outputs, strict=True)))
        for at, nbytes in enumerate(slots):
            if nbytes > self._slots[at].nbytes:
                self._slots[at] = aligned(_with_slack(nbytes))
                self.bases[1 + at] = self._slots[at].ctypes.data
        for at, (shape, (_, dtype)) in enumerate(zip(self._shapes, plan.outputs, strict=True)):
            count = prod(shape)
            if not count <= self._pools[at].shape[0] <= 2 * count:  # A small output must not pin a large block.
                self._pools[at] = OutputPool((_with_slack(count),), dtype.numpy)
        self._sizes[:] = sizes
        for at, count in self._turns.items():
            launcher.recount(at, known[count])
        # Python is slow after kernels have flushed the caches, so the launcher is resized only if its work changed.
        work = [known.get(x, x) for x in self._counts], max([plan.scratch, *(known[x] for x in plan.scratches)])
        if work != self._work:
            launcher.resize(np.array(work[0], np.int64)[self._count_of_call], work[1])
        self._latest, self._work = sizes, work

    def outputs(self) -> list[tuple[NDArray[Any], int]]:
        taken = [pool.take() for pool in self._pools]
        return [(x[: prod(shape)].reshape(shape), at) for (x, at), shape in zip(taken, self._shapes, strict=True)]


def _with_slack(count: int) -> int:
    """Sizes that creep up, as the length of a text does, should seldom need new memory."""
    return count + count // 4
