"""Two whole plans against each other, end to end on the example inputs."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from satura.plan.plan import Plan
from satura.runtime.binding import Runnable
from satura.runtime.gpu.executable import GpuExecutable
from satura.search.backends import can_be_timed
from satura.search.cache.memo import Memo
from satura.search.graph.partitioned import Examples, PartitionedGraph
from satura.targets.device import Device

_SHARE = 0.3  # of the budget, at most
_TURNS = 5
_TURN_SECONDS = 0.004
_PACKING_RATE = 2e9  # bytes of weights that are bound in a second, about


class EndToEndTimer:
    def __init__(self, examples: Examples | None, budget: float, device: Device, memo: Memo) -> None:
        self._examples, self._memo = examples, memo
        self._left = _SHARE * budget if examples and can_be_timed(device) else 0.0

    @property
    def has_time(self) -> bool:
        return self._left > 0

    def price(self, plan: Plan) -> float:
        """About how long a final of two such plans takes, or 0 if there is no time for one."""
        call = sum(call.seconds for call in plan.calls if not call.once)
        seconds = 2 * ((_TURNS + 1) * max(call, _TURN_SECONDS) + sum(plan.constants) / _PACKING_RATE)
        return seconds if seconds < self._left else 0.0

    def seconds(
        self, key: str, rivals: Callable[[], Sequence[tuple[PartitionedGraph, Plan]]] | None
    ) -> tuple[float, float] | None:
        """Of a call of each rival, as timed now or in an earlier search. Without `rivals`, only in an earlier one."""
        if (known := self._memo.pair(key)) or not (rivals and self._examples):
            return known
        start, arrays = time.monotonic(), self._examples()
        with suppress(IndexError, ZeroDivisionError):  # The examples need not be inputs that the program accepts.
            bound = [whole.on(arrays, plan) for whole, plan in rivals()]
            known = race(bound)
            self._memo.put_pair(key, known)
        self._left -= time.monotonic() - start
        return known


def race(rivals: Sequence[tuple[Runnable, Callable[[Runnable], object]]]) -> tuple[float, float]:
    """The seconds of each of two, from alternating turns. Each comes with a function that calls it."""
    turns = [[_turn(*rival) for rival in rivals] for _ in range(1 + _TURNS)][1:]
    first = statistics.median(a for a, _ in turns)
    return first, first * statistics.median(b / a for a, b in turns)


def _turn(runnable: Runnable, call: Callable[[Runnable], object]) -> float:
    if isinstance(runnable, GpuExecutable):
        call(runnable)
        return runnable.seconds()
    times: list[float] = []
    while sum(times) < _TURN_SECONDS:
        start = time.perf_counter()
        call(runnable)
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)
