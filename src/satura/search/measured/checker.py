"""Builds a batch of candidates, and has a worker check and time them beside the incumbent. Their times and faults go
back to `Tuner`."""

import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from satura.errors import ToolchainError
from satura.ir.sizes import hint
from satura.plan.linking import link_alone
from satura.plan.plan import Binary
from satura.search.backends import build_binary
from satura.search.cache.keys import program_key
from satura.search.measured.load import undisturbed
from satura.search.measured.worker import NoDeviceError, Worker, WorkerError
from satura.search.problem import Problem
from satura.targets.device import Device
from satura.targets.host import host

_MARGIN = 0.985  # A candidate must take under this share of the incumbent's time in two separate timings.
_HANG_SECONDS = 5.0
# Bytes of a region's tensors that a check gets through in a second. On a GPU, their copies far outlast the kernel.
_CHECK_RATE = 2e7
INCUMBENT = -1  # stands for the incumbent where candidates are numbered


@dataclass(frozen=True)
class Batch:
    problem: Problem
    incumbent: Binary | None  # None if it has failed its check
    candidates: tuple[Binary, ...]  # not yet built
    expected: float  # seconds for one run
    timeout: float  # seconds for the batch


@dataclass
class BatchResult:
    """The keys are positions in the batch. A candidate is in neither table if the batch timed out before its turn."""

    seconds: dict[int, float] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)
    winner: tuple[int, Binary] | None = None  # a candidate that beat the incumbent, now built
    error: str = ""  # why no batch of this region can run


class Checker:
    """Runs batches on this machine, one at a time, in a worker process that it replaces when that dies."""

    parallelism = 1  # batches that run at once

    def __init__(self) -> None:
        self._worker = Worker()
        self._problem: Problem | None = None  # the one that the worker has a harness for
        self._loaded: set[str] = set()  # the programs that this harness can time
        self._deadline = 0.0

    def run(self, batches: Sequence[Batch]) -> list[BatchResult]:
        with undisturbed():  # A batch that the user's load left no time for must not count as searched.
            return [self._run(batch) for batch in batches]

    def close(self) -> None:
        self._worker.close()
        self._problem = None

    def _run(self, batch: Batch) -> BatchResult:
        self._deadline, result = time.monotonic() + batch.timeout, BatchResult()
        self._worker.start()
        programs = {INCUMBENT: batch.incumbent} if batch.incumbent else {}
        with ThreadPoolExecutor(host().cores) as pool:
            for number, binary in enumerate(pool.map(partial(self._build, batch.problem.device), batch.candidates)):
                if binary:
                    programs[number] = binary
                elif time.monotonic() < self._deadline:
                    result.faults[number] = "did not compile"
        try:
            self._check(batch, programs, result)
            if programs and (INCUMBENT in programs or INCUMBENT in result.faults or not batch.incumbent):
                self._compare(programs, result)
        except WorkerError as error:
            self._problem, result.error = None, str(error)
            if isinstance(error, NoDeviceError):
                warnings.warn(f"{error}, so the cost model's programs are kept", stacklevel=1)
        return result

    def _timeout(self, seconds: float) -> float:
        """`seconds`, or the time that the batch has left if that is less."""
        return max(0.0, min(seconds, self._deadline - time.monotonic()))

    def _build(self, device: Device, binary: Binary) -> Binary | None:
        try:
            return build_binary(binary, device, self._timeout(30))
        except ToolchainError:
            return None

    def _check(self, batch: Batch, programs: dict[int, Binary], result: BatchResult) -> None:
        """Remove from `programs` those that fail. A crash loses the worker, so the earlier ones are loaded again."""
        problem, body = batch.problem, batch.problem.body
        nbytes = sum(hint(x.size) * x.dtype.itemsize for x in (*body.inputs, *body.outputs))
        while True:
            if self._problem != problem:
                self._worker.call(
                    "begin", body, problem.device, problem.weights, problem.cold, timeout=self._timeout(60)
                )
                self._problem, self._loaded = problem, set()
            number = next((at for at, binary in programs.items() if program_key(binary) not in self._loaded), None)
            if number is None:
                return
            binary = programs[number]
            plan = link_alone(body, binary, problem.device.target)
            timeout = self._timeout(_HANG_SECONDS + 50 * batch.expected + nbytes / _CHECK_RATE)
            try:
                passed = self._worker.call("check", program_key(binary), plan, timeout=timeout)
                fault = "" if passed else "gave a wrong answer"
            except WorkerError as error:
                if time.monotonic() >= self._deadline:
                    raise
                self._problem, fault = None, str(error)
            if fault:
                result.faults[number] = fault
                del programs[number]
            else:
                self._loaded.add(program_key(binary))

    def _compare(self, programs: dict[int, Binary], result: BatchResult) -> None:
        seconds = result.seconds = self._time(programs, 3)
        best = min(seconds, key=seconds.__getitem__)
        if INCUMBENT in programs:
            if seconds[best] >= _MARGIN * seconds[INCUMBENT]:
                return
            again = self._time({number: programs[number] for number in (INCUMBENT, best)}, 6)
            seconds[best] = seconds[INCUMBENT] * again[best] / again[INCUMBENT]
            if again[best] >= _MARGIN * again[INCUMBENT]:
                return
        result.winner = best, programs[best]

    def _time(self, programs: dict[int, Binary], turns: int) -> dict[int, float]:
        names = [program_key(binary) for binary in programs.values()]
        self._loaded = set(names)  # The harness frees the others.
        with undisturbed():
            seconds = self._worker.call("time", names, turns, timeout=self._timeout(600))
        return dict(zip(programs, seconds, strict=True))
