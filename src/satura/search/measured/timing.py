"""The one timer: functions go in, and their seconds come out. The search, the commands and the benchmarks use it."""

import statistics
from collections.abc import Callable, Sequence
from math import inf
from time import perf_counter


def time_calls(call: Callable[[], object], seconds: float, least: int = 1, limit: float = inf) -> list[float]:
    """The time of each call, repeated for `seconds`. There are at least `least`, unless those take over `limit`."""
    times: list[float] = []
    total = 0.0
    while total < seconds or (len(times) < least and total < limit):
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
        total += times[-1]
    return times


def median_time(call: Callable[[], object], seconds: float, least: int = 1, limit: float = inf) -> float:
    return statistics.median_low(time_calls(call, seconds, least, limit))


def time_in_turns(rivals: Sequence[Callable[[], float]], turns: int) -> list[float]:
    """The typical seconds of each rival, which is a function that takes one timing.

    A machine's speed drifts, so the rivals alternate, and each time counts relative to the fastest of its turn.
    """
    seconds = [[rival() for rival in rivals] for _ in range(turns)]
    typical = statistics.median(map(min, seconds))
    return [typical * statistics.median(turn[at] / min(turn) for turn in seconds) for at in range(len(rivals))]
