"""Checks the plans of a region's candidates against the reference, and times them. `Worker` runs it in a process."""

from collections.abc import Callable, Sequence
from itertools import cycle

import numpy as np

from satura.ir.dtypes import Array
from satura.ir.graph.nodes import Graph
from satura.ir.graph.specialise import hints, specialised
from satura.plan.plan import Plan
from satura.runtime.binding import AnyExecutable, bind
from satura.runtime.cpu import executable as cpu
from satura.runtime.gpu.devices import open_queue
from satura.runtime.gpu.executable import GpuExecutable
from satura.runtime.memory import aligned_copy
from satura.search.measured.cases import Case, Cases
from satura.search.measured.guard_pages import run_guarded
from satura.search.measured.timing import median_time, time_in_turns
from satura.targets.device import Device, has_lossy_matrices

_POISON = 0x7F  # In every byte, this is a huge number or a NaN in each type.
_TURN_SECONDS = 0.008
_MOST_COPIES = 32


class Harness:
    def __init__(self, region: Graph, device: Device, weights: int, cold: Sequence[int] = ()) -> None:
        """`weights` is the size in bytes of all the frozen inputs of the graph that the region is part of.

        `cold` is as in `Problem`.
        """
        if device.gpu:
            open_queue(device.target)  # A GPU that refuses this process must not look like a faulty candidate.
        self.sizes = hints(region)
        self.region, self.device = specialised(region, self.sizes), device
        self.cases = Cases(self.region, rounds=has_lossy_matrices(device))
        self.inputs = self.cases.ordinary.inputs
        # In the full graph, other weights evict these between calls. On a CPU, rotating through copies does the same.
        frozen = self._frozen(self.cases.ordinary)
        own = sum(array.nbytes for array in frozen.values())
        count = min(_MOST_COPIES, min(weights, 2 * device.caches[2]) // own) if own and not device.gpu else 1
        copies = ({at: aligned_copy(array) for at, array in frozen.items()} for _ in range(count - 1))
        self._weights = [frozen, *copies]
        passed = {x.position: self.inputs[x.position] for x in self.region.inputs if not x.frozen}
        own = sum(passed[at].nbytes for at in cold)
        count = min(_MOST_COPIES, 2 * device.caches[2] // own) if own and not device.gpu else 1
        self._passed = [passed, *(passed | {at: aligned_copy(passed[at]) for at in cold} for _ in range(count - 1))]
        self.first: list[Array] | None = None  # the outputs of the first candidate that passed
        self._timers: dict[str, Callable[[], float]] = {}

    def check(self, name: str, plan: Plan) -> bool:
        """Whether a plan matches the reference on samples, and earlier plans in full. If so, `name` can be timed."""
        executable = bind(plan, self._weights[0], self.device.cores)
        for case in (*self.cases.wide, self.cases.ordinary):  # A GPU is timed on the inputs that it had last.
            frozen = self._frozen(case)
            same_weights = all(frozen[at] is array for at, array in self._weights[0].items())
            outputs = self._poisoned_run(executable if same_weights else bind(plan, frozen, self.device.cores), case)
            if not self.cases.accepts(case, outputs):
                return False
        if self.first and not self.cases.agree(outputs, self.first):
            return False
        self.first = self.first or outputs
        # Only the weights are to be cold.
        twin = executable if isinstance(executable, cpu.CpuExecutable) else None
        copies = [cpu.bind(plan, x, self.device.cores, twin=twin) for x in self._weights[1:]]
        self._timers[name] = self._timer([*copies, executable])
        return True

    def run_guarded(self, plan: Plan) -> None:
        """Run a plan with a guard page after each tensor, so that an overrun crashes."""
        run_guarded(plan, self.inputs)

    def time(self, names: Sequence[str], turns: int) -> list[float]:
        """The seconds of the candidates with these names. All others are freed."""
        self._timers = {name: self._timers[name] for name in names}
        return time_in_turns([self._timers[name] for name in names], turns)

    def _frozen(self, case: Case) -> dict[int, Array]:
        return {x.position: case.inputs[x.position] for x in self.region.inputs if x.frozen}

    def _addresses(self, case: Case) -> list[int]:
        return [case.inputs[x.position].ctypes.data for x in self.region.inputs if not x.frozen]

    def _poisoned_run(self, executable: AnyExecutable, case: Case) -> list[Array]:
        """The outputs of a call in memory that holds no earlier answer, so that what it fails to write is wrong."""
        addresses = self._addresses(case)
        if isinstance(executable, GpuExecutable):
            executable.poison(_POISON)
        else:
            _poison(executable.run(addresses, self.sizes))  # These outputs are freed, and the next call reuses them.
        return executable.run(addresses, self.sizes)

    def _timer(self, copies: list[AnyExecutable]) -> Callable[[], float]:
        if isinstance(copies[0], GpuExecutable):
            return copies[0].seconds
        rotation, sizes = cycle(copies), self.sizes
        addresses = cycle([[x.ctypes.data for x in passed.values()] for passed in self._passed])
        return lambda: median_time(
            lambda: next(rotation).run(next(addresses), sizes), _TURN_SECONDS, 2, 10 * _TURN_SECONDS
        )


def _poison(outputs: Sequence[Array]) -> None:
    for output in outputs:
        output.reshape(-1).view(np.uint8)[...] = _POISON
