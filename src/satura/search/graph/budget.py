"""The option `budget` at work: how much search a region's share of a call earns, and how many seconds are left.

Effort is a share of one full modelled search, and so counts evaluations. The effort of `budget=0` is given at any
budget, so that a small one does not search less than none. The clock can only cut short what goes beyond that.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from satura.targets.device import Device

_NO_STAKE = 0.002  # A region with less of a call keeps its first plan.
_LEAST_EFFORT = 1 / 24  # Less would end before it had found anything.
# With no budget: the full searches that a graph's regions share, and the most that one of them gets.
_ON_A_CPU = (2.0, 0.25)
_ON_A_GPU = (4.0, 0.5)
_SEARCHES_PER_SECOND = 1.2  # more of them, for each second of the budget
# The shares of the budget after which rewrites, and then all regions, get only the effort that is always given.
_PRICING_SHARE, _MODELLED_SHARE = 0.2, 0.5
# A region is worth timing for as long as this many calls keep the cores busy with it, for each second of the budget.
_CALLS = 2500
WORTH_RESUMING = 1.5  # A region or a graph is timed further if it is given this many times what it has had.


class Budget:
    def __init__(self, seconds: float, device: Device, stake: float = 1.0) -> None:
        self.asked = self.seconds = seconds  # Only `seconds` shrinks where little is at stake.
        self._device, self._stake = device, stake
        self._start = time.monotonic()

    def effort(self, share: float, paid: bool) -> float:
        """For a region with this share of a call: what it always gets, or what the budget has `paid` for."""
        searches, most = _ON_A_GPU if self._device.gpu else _ON_A_CPU
        searches *= self._stake
        if paid and self.seconds:
            searches, most = searches + _SEARCHES_PER_SECOND * self.seconds, 1.0
        effort = min(most, searches * share)
        return effort if share * self._stake >= _NO_STAKE and effort >= _LEAST_EFFORT else 0.0

    def worth(self, seconds: float) -> float:
        """The most seconds of timing for a region that takes this long in a call."""
        return _CALLS * self.seconds * seconds * self._device.cores

    def deadline(self, is_pricing: bool) -> float:
        """When the paid effort ends, on the monotonic clock: for the regions of rewrites, or for those of the plan."""
        return self._start + (_PRICING_SHARE if is_pricing else _MODELLED_SHARE) * self.seconds

    @property
    def left(self) -> float:
        """On a GPU the effort that is always given may outlast the budget, and timing still gets its share."""
        least = (1 - _MODELLED_SHARE) * self.seconds if self._device.gpu else 0.0
        return max(least, self._start + self.seconds - time.monotonic())

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For what any plan needs: a first program for each region, and the native code that a plan runs."""
        start = time.monotonic()
        yield
        self._start += time.monotonic() - start
