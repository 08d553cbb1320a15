"""Takes the commands of a GPU executable, and gives the device's time for them with cold caches, as when a model's
other layers have run in between."""

import functools
import statistics
import time
import weakref
from collections.abc import Callable, Sequence

from satura.runtime.gpu.queue import Command, Copy, DeviceQueue, Queue, new_range

# Only CUDA tells the size of its last cache, so others get a size that covers large ones.
_LEAST_EVICTION = 64 << 20
_MOST_CALLS = 16
_MOST_SECONDS = 0.01  # for all calls of one measurement, evictions included

# The stopwatches of a queue share one evicting copy, whose memory is freed with the last of them.
_evictions: weakref.WeakValueDictionary[Queue, Copy] = weakref.WeakValueDictionary()


class Stopwatch:
    """Times single calls, each launched as a user's would be.

    Calls in a row would find their data in L2. On CUDA, those of separate kernels would also become one graph, which
    spares them launches that a megakernel has to make.
    """

    def __init__(self, queue: Queue, commands: Sequence[Command]) -> None:
        self._once: Callable[[], float]
        if isinstance(queue, DeviceQueue):
            self._eviction = _evictions[queue] = _evictions.get(queue) or _eviction(queue)
            self._once = queue.timer(commands, [self._eviction])
        else:
            self._once = functools.partial(host_seconds, queue.record(commands))  # An emulator ends before it returns.
        self._once()  # The first run may compile.

    def seconds(self) -> float:
        """The mean of the middle half of some calls. A median would be as coarse as the device's clock."""
        end, times = time.monotonic() + _MOST_SECONDS, [self._once()]
        while len(times) < _MOST_CALLS and time.monotonic() < end:
            times.append(self._once())
        outliers = len(times) // 4
        return max(1e-9, statistics.fmean(sorted(times)[outliers : len(times) - outliers]))


def host_seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _eviction(queue: DeviceQueue) -> Copy:
    """A copy that reads as much as the last cache holds, and writes as much again."""
    device = queue.describe()
    assert device.gpu
    nbytes = max(device.caches[-1], _LEAST_EVICTION)
    nbytes = min(nbytes, device.gpu.tensor_bytes or nbytes)
    return Copy(new_range(queue, nbytes), new_range(queue, nbytes))
