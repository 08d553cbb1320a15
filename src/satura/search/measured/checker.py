"""One heat of the measured search: some programs are built, checked, and timed beside the best so far."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from satura.errors import ToolchainError
from satura.plan.linking import link_alone
from satura.plan.plan import Binary
from satura.search.backends import build_binary
from satura.search.cache.keys import digest
from satura.search.measured.worker import Worker, WorkerError
from satura.search.problem import Problem
from satura.targets.device import Device
from satura.targets.host import host

_MARGIN = 0.985  # A challenger must win by this, twice.
_HANG_SECONDS = 5.0
INCUMBENT = -1  # its number among the challengers


@dataclass(frozen=True)
class Batch:
    problem: Problem
    incumbent: Binary | None  # None if it has failed
    candidates: tuple[Binary, ...]  # not yet built
    expected: float  # seconds for one run
    patience: float  # seconds for the whole heat


@dataclass
class BatchResult:
    """Programs go by their number in the heat. One that is in neither table was cut short, through no fault."""

    seconds: dict[int, float] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)
    winner: tuple[int, Binary] | None = None  # a challenger that beat the holder
    broken: str = ""  # why no heat of this region can run


class Checker:
    """Runs heats on this machine, one at a time, in a worker process that it replaces when that dies."""

    width = 1  # heats that run at once

    def __init__(self) -> None:
        self._worker = Worker()
        self._problem: Problem | None = None  # whose trial the worker holds
        self._loaded: set[str] = set()
        self._end = 0.0

    def run(self, batches: Sequence[Batch]) -> list[BatchResult]:
        return [self._run(batch) for batch in batches]

    def close(self) -> None:
        self._worker.close()
        self._problem = None

    def _run(self, batch: Batch) -> BatchResult:
        self._end, result = time.monotonic() + batch.patience, BatchResult()
        self._worker.start()
        field = {INCUMBENT: batch.incumbent} if batch.incumbent else {}
        with ThreadPoolExecutor(host().cores) as pool:
            for number, binary in enumerate(pool.map(partial(self._build, batch.problem.device), batch.candidates)):
                if binary:
                    field[number] = binary
                elif self._patience(1):
                    result.faults[number] = "did not compile"
        try:
            self._admit(batch, field, result)
            if field and (INCUMBENT in field or INCUMBENT in result.faults or not batch.incumbent):
                self._race(field, result)
        except WorkerError as error:
            self._problem, result.broken = None, str(error)
        return result

    def _patience(self, seconds: float) -> float:
        return max(0.0, min(seconds, self._end - time.monotonic()))

    def _build(self, device: Device, binary: Binary) -> Binary | None:
        try:
            return build_binary(binary, device, self._patience(30))
        except ToolchainError:
            return None

    def _admit(self, batch: Batch, field: dict[int, Binary], result: BatchResult) -> None:
        """Leave in `field` the programs that pass their checks, all loaded in one worker."""
        problem, body = batch.problem, batch.problem.body
        while True:
            if self._problem != problem:
                self._worker.call("begin", body, problem.device, problem.weights, timeout=self._patience(60))
                self._problem, self._loaded = problem, set()
            number = next((number for number, binary in field.items() if _name(binary) not in self._loaded), None)
            if number is None:
                return
            binary = field[number]
            plan = link_alone(body, binary, problem.device.target)
            try:
                patience = self._patience(_HANG_SECONDS + 50 * batch.expected)
                fault = (
                    "" if self._worker.call("check", _name(binary), plan, timeout=patience) else "gave a wrong answer"
                )
            except WorkerError as error:
                if not self._patience(1):
                    raise
                self._problem, fault = None, str(error)
            if fault:
                result.faults[number] = fault
                del field[number]
            else:
                self._loaded.add(_name(binary))

    def _race(self, field: dict[int, Binary], result: BatchResult) -> None:
        seconds = result.seconds = self._time(field, 3)
        best = min(seconds, key=seconds.__getitem__)
        if INCUMBENT in field:
            if seconds[best] >= _MARGIN * seconds[INCUMBENT]:
                return
            again = self._time({number: field[number] for number in (INCUMBENT, best)}, 6)
            seconds[best] = seconds[INCUMBENT] * again[best] / again[INCUMBENT]
            if again[best] >= _MARGIN * again[INCUMBENT]:
                return
        result.winner = best, field[best]

    def _time(self, field: dict[int, Binary], turns: int) -> dict[int, float]:
        names = [_name(binary) for binary in field.values()]
        self._loaded = set(names)  # The trial lets the others go.
        return dict(zip(field, self._worker.call("time", names, turns, timeout=self._patience(600)), strict=True))


def _name(binary: Binary) -> str:
    return digest(binary.source.text)
