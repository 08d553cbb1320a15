"""`satura.profile`: it calls a compiled program and its original many times, each time from the same state."""

import math
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from numbers import Real
from time import perf_counter
from typing import Any, TypeVar

import psutil

from satura.compiler import recording
from satura.compiler.recording import EagerRun, PlanRun, Recorder
from satura.errors import OptionError, UnsupportedError, first_line
from satura.explain.profile import Original, Profile
from satura.ir.dtypes import Array
from satura.ir.graph.layers import printable
from satura.profiling import comparison
from satura.profiling.comparison import Call
from satura.profiling.rows import eager_rows, kernel_rows
from satura.profiling.state import State

T = TypeVar("T")
_KINDS = 'what torch.compile(backend="satura"), satura.compile or satura.load returns, or a function that calls one'
_TURNS = 3  # Satura and the original take this many turns each, since a machine's speed drifts.
_MOST_RECORDED = 100  # calls
_BUSY = 0.25  # of a core
_LEAST_WATCHED = 0.2  # seconds. The system counts a core's time in steps of 10 ms.


def profile(fast: Call, /, *inputs: Any, seconds: float = 2.0, **named: Any) -> Profile:
    """Time each kernel of `fast(*inputs, **named)`, and the whole call beside the original's. Print the result.

    `fast` comes from `torch.compile(backend="satura")`, `satura.compile` or `satura.load`, or is a function that calls
    such a program. The calls are repeated for about `seconds`. Whatever they write to is put back.
    """
    if not callable(fast):
        raise UnsupportedError(f"profile takes {_KINDS}, not {type(fast).__name__}")
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 <= seconds < math.inf:
        raise OptionError(f"seconds must be a finite number, 0 or more, not {seconds!r}")
    caller = _Caller(fast, inputs, named)
    try:
        return _profile(caller, fast, float(seconds))
    finally:
        caller.state.restore_all()


class _Caller:
    """Makes calls on the user's inputs, and puts the state back after each."""

    def __init__(self, fast: Call, inputs: Sequence[Any], named: Mapping[str, Any]) -> None:
        self.inputs, self.named, self.state = inputs, named, State(fast, inputs, named)
        self._fresh: Callable[[Any], Any] = lambda given: given
        self._wait: Callable[[], None] = lambda: None
        if "torch" in sys.modules:
            self._fresh = import_module("satura.profiling.torch_state").without_history
            self._wait = import_module("satura.torch.watcher").synchronise

    def first(self, function: Call) -> list[Array]:
        """The numbers in its result. This call may compile, and it shows which parts of the state calls change."""
        inputs, named = self._fresh((self.inputs, self.named))
        try:
            result = function(*inputs, **named)
            self._wait()
            return list(comparison.numbers_in(result))
        finally:
            self.state.restore_all()

    def seconds(self, function: Call) -> float:
        inputs, named = self._fresh((self.inputs, self.named))
        self._wait()
        start = perf_counter()
        function(*inputs, **named)
        self._wait()
        elapsed = perf_counter() - start
        self.state.restore()
        return elapsed

    def recorded(self, function: Call, recorder: Recorder) -> list[PlanRun | EagerRun]:
        recorder.runs = []
        token = recording.current.set(recorder)
        try:
            self.seconds(function)
        finally:
            recording.current.reset(token)
        return recorder.runs


def _profile(caller: _Caller, fast: Call, seconds: float) -> Profile:
    results, recorder = caller.first(fast), Recorder()
    if not caller.recorded(fast, recorder) and not recorder.under_dynamo and not hasattr(fast, "explain"):
        raise UnsupportedError(f"the call ran nothing that Satura compiled; profile takes {_KINDS}")
    others = _others_load()
    calls = _repeated(lambda: caller.recorded(fast, recorder), seconds / 2, _TURNS, _MOST_RECORDED)
    kernels, hardware, plans = kernel_rows(calls)
    eager = eager_rows(calls)
    if recorder.under_dynamo:
        from satura.profiling.eager_ops import noting_ops_outside

        outside: list[EagerRun] = []
        caller.recorded(partial(noting_ops_outside, fast, outside), recorder)
        eager += eager_rows([outside])

    rivals, name, why = [fast], "", "this program has no original that can be run"
    error: tuple[float | None, float | None] = None, None
    if found := comparison.original_of(fast, caller.inputs, caller.named, recorder.under_dynamo):
        name, make = found
        try:
            error = comparison.errors(results, caller.first(original := make()))
            rivals, why = [fast, original], ""
        except Exception as fault:  # The profile is of use without it.
            why = printable(f"{name} could not be compared: {first_line(fault) or type(fault).__name__}")
    whole, *other = _in_turns(caller, rivals, seconds / 2)
    return Profile(
        kernels=sorted(kernels, key=lambda x: -x.seconds),
        pytorch=sorted(eager, key=lambda x: -x.seconds),
        graph_breaks=list(map(printable, recorder.graph_breaks)),
        hardware=hardware,
        seconds=whole,
        busy=others() > _BUSY,
        megakernel=any(run.plan.megakernel for run in calls[-1] if isinstance(run, PlanRun)),
        original=Original(name, other[0], *error) if other else None,
        why_no_original=why,
        plans=plans,
    )


def _others_load() -> Callable[[], float]:
    """A function that tells how many of this process's cores other processes have kept busy from now on."""
    process = psutil.Process()

    def used() -> float:
        times = psutil.cpu_times(percpu=True)
        cores = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(times))
        busy = sum(x.user + x.nice + x.system for at, x in enumerate(times) if at in cores)
        return busy - sum(process.cpu_times()[:4])

    start, before = perf_counter(), used()
    return lambda: (used() - before) / max(perf_counter() - start, _LEAST_WATCHED)


def _in_turns(caller: _Caller, rivals: Sequence[Call], seconds: float) -> list[float]:
    """The median time of each."""
    times: list[list[float]] = [[] for _ in rivals]
    for _ in range(_TURNS):
        for rival, own in zip(rivals, times, strict=True):
            own.extend(_repeated(partial(caller.seconds, rival), seconds / _TURNS / len(rivals)))
    return list(map(statistics.median, times))


def _repeated(call: Callable[[], T], seconds: float, least: int = 1, most: float = math.inf) -> list[T]:
    end, results = perf_counter() + seconds, list[T]()
    while len(results) < least or (len(results) < most and perf_counter() < end):
        results.append(call())
    return results
