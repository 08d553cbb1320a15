"""Checking and timing the candidates of one region, on inputs made for the purpose. This runs in the worker."""

import statistics
import time
from collections.abc import Sequence

import numpy as np

from satura.ir.dtypes import Array
from satura.ir.graph.nodes import Graph
from satura.ir.graph.specialise import hints, specialised
from satura.plan.plan import Plan
from satura.runtime.binding import Runnable, bind
from satura.runtime.gpu.executable import GpuExecutable
from satura.runtime.memory import aligned_copy
from satura.search.measured.cases import Case, Cases
from satura.search.measured.guard_pages import run_guarded
from satura.targets.device import Device

_POISON = 0x7F  # In every byte, this is a huge number or a NaN in each type.
_TURN_SECONDS = 0.008
_MOST_COPIES = 32


class Harness:
    def __init__(self, region: Graph, device: Device, weights: int) -> None:
        self.sizes = hints(region)
        region = specialised(region, self.sizes)
        self.region, self.device = region, device
        self.cases = Cases(region)
        self.inputs = self.cases.ordinary.inputs
        self.addresses = self._addresses(self.cases.ordinary)
        # In the model other weights push these out of the cache between calls. On a CPU, copies of them do so here.
        frozen = self._frozen(self.cases.ordinary)
        own = sum(array.nbytes for array in frozen.values())
        copies = min(_MOST_COPIES, min(weights, 2 * device.caches[2]) // own) if own and not device.gpu else 1
        self.frozen = [frozen] + [{at: aligned_copy(array) for at, array in frozen.items()} for _ in range(copies - 1)]
        self.first: list[Array] | None = None
        self.passed: dict[str, list[Runnable]] = {}

    def check(self, name: str, plan: Plan) -> bool:
        """Whether a candidate matches the reference on the samples, and the first that did so everywhere else."""
        executable = bind(plan, self.frozen[0], self.device.cores)
        for case in (*self.cases.wide, self.cases.ordinary):  # The last stays on a GPU, to be timed on.
            frozen = self._frozen(case)
            same_weights = all(frozen[at] is array for at, array in self.frozen[0].items())
            outputs = self._poisoned_run(executable if same_weights else bind(plan, frozen, self.device.cores), case)
            if not self.cases.accepts(case, outputs):
                return False
        if self.first and not self.cases.agree(outputs, self.first):
            return False
        self.first = self.first or outputs
        self.passed[name] = [executable, *(bind(plan, frozen, self.device.cores) for frozen in self.frozen[1:])]
        return True

    def fence(self, plan: Plan) -> None:
        run_guarded(plan, self.inputs)

    def time(self, names: Sequence[str], turns: int) -> list[float]:
        """The seconds of each candidate, in alternating turns, since the machine's speed drifts. Others are let go."""
        self.passed = {name: self.passed[name] for name in names}
        seconds = [[self._turn(self.passed[name]) for name in names] for _ in range(turns)]
        # Each turn is compared with itself, and then scaled to a typical one.
        typical = statistics.median(min(turn) for turn in seconds)
        return [typical * statistics.median(turn[at] / min(turn) for turn in seconds) for at in range(len(names))]

    def _frozen(self, case: Case) -> dict[int, Array]:
        return {x.position: case.inputs[x.position] for x in self.region.inputs if x.frozen}

    def _addresses(self, case: Case) -> list[int]:
        return [case.inputs[x.position].ctypes.data for x in self.region.inputs if not x.frozen]

    def _poisoned_run(self, executable: Runnable, case: Case) -> list[Array]:
        """The outputs of a call in memory that holds no earlier answer, so that what it fails to write is wrong."""
        addresses = self._addresses(case)
        if isinstance(executable, GpuExecutable):
            executable.poison(_POISON)
        else:
            _poison(executable.run(addresses, self.sizes))  # The next call gets this memory back.
        return executable.run(addresses, self.sizes)

    def _turn(self, copies: list[Runnable]) -> float:
        if isinstance(copies[0], GpuExecutable):
            return copies[0].seconds()
        times: list[float] = []
        while sum(times) < _TURN_SECONDS or (len(times) < 2 and times[0] < 10 * _TURN_SECONDS):
            copies.append(copies.pop(0))
            start = time.perf_counter()
            copies[0].run(self.addresses, self.sizes)
            times.append(time.perf_counter() - start)
        return statistics.median_low(times)


def _poison(outputs: Sequence[Array]) -> None:
    for output in outputs:
        output.reshape(-1).view(np.uint8)[...] = _POISON
