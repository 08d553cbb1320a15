"""Times two plans of a graph on the example inputs, to decide on a rewrite or on a megakernel."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from satura.plan.plan import Plan
from satura.runtime.binding import AnyExecutable
from satura.runtime.gpu.executable import GpuExecutable
from satura.search.backends import can_be_timed
from satura.search.cache.memo import Memo
from satura.search.graph.budget import WORTH_RESUMING, Budget
from satura.search.graph.partitioned import Examples, PartitionedGraph
from satura.search.measured.load import undisturbed
from satura.search.measured.timing import median_time, time_in_turns
from satura.targets.device import Device
from satura.targets.host import host

_BUDGET_SHARE = 0.3  # at most
_TURNS = 5
_TURN_SECONDS = 0.004
_BUILD_SECONDS = 0.25  # for one region, about
_PACKING_RATE = 2e9  # bytes of weights that are bound in a second, about


class EndToEndTimer:
    """It spends at most a share of the budget, over all comparisons of a graph, and over all of its compilations."""

    def __init__(self, key: str, examples: Examples | None, budget: Budget, device: Device, memo: Memo) -> None:
        """`key` stands for the graph."""
        self._examples, self._budget, self._memo, self._label = examples, budget, memo, f"granted {key}"
        [had] = memo.seconds(self._label) or [0.0]
        self._is_due = bool(examples) and can_be_timed(device) and budget.asked > WORTH_RESUMING * had
        self._left = _BUDGET_SHARE * budget.seconds * self._is_due

    def finish(self) -> None:
        """Otherwise each later start would wait for the comparisons that this one had no time for."""
        if self._is_due:
            self._memo.put_seconds(self._label, [self._budget.asked])

    def price(self, call: float, weights: int, builds: int = 0) -> float:
        """About how many seconds it takes to time two plans, or 0 if too little of the budget is left.

        Each takes about `call` seconds and has `weights` bytes to pack, and `builds` regions must be built first.
        """
        seconds = 2 * ((_TURNS + 1) * max(call, _TURN_SECONDS) + weights / _PACKING_RATE)
        seconds += -(-builds // host().cores) * _BUILD_SECONDS
        return seconds if seconds < min(self._left, self._budget.left) else 0.0

    def seconds(
        self, key: str, rivals: Callable[[], Sequence[tuple[PartitionedGraph, Plan]]] | None
    ) -> tuple[float, float] | None:
        """The time of each of two plans. It comes from the memo, or else from timing what `rivals` builds, if given."""
        if (known := self._memo.pair(key)) or not (rivals and self._examples):
            return known
        start, arrays = time.monotonic(), self._examples()
        with suppress(IndexError, ZeroDivisionError):  # The examples need not be inputs that the program accepts.
            known = time_pair([graph.bind_examples(arrays, plan) for graph, plan in rivals()])
            self._memo.put_seconds(key, known)
        self._left -= time.monotonic() - start
        return known


def time_pair(rivals: Sequence[tuple[AnyExecutable, Callable[[AnyExecutable], object]]]) -> tuple[float, float]:
    """The seconds of two bound plans. Each comes with a function that calls it."""
    timers = [partial(_seconds, *rival) for rival in rivals]
    time_in_turns(timers, 1)  # to warm up
    with undisturbed():
        first, second = time_in_turns(timers, _TURNS)
    return first, second


def _seconds(runnable: AnyExecutable, call: Callable[[AnyExecutable], object]) -> float:
    if isinstance(runnable, GpuExecutable):
        call(runnable)  # It uploads the inputs, which `seconds` then runs on.
        return runnable.seconds()
    return median_time(partial(call, runnable), _TURN_SECONDS)
