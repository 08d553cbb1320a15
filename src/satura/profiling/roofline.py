"""The roofs of the device that a plan ran on, and the least time that they allow a kernel."""

from functools import cache
from math import ceil, log2

from satura.errors import ToolchainError
from satura.explain.profile import Hardware
from satura.explain.summary import Summary, in_bytes
from satura.runtime.cpu import roofs
from satura.runtime.gpu.devices import is_emulated, open_queue
from satura.runtime.gpu.queue import DeviceQueue
from satura.targets.host import host

_LEAST_BLOCK = 1 << 15  # Smaller blocks fit the first cache too.


class Roofline:
    """A CPU's roofs are measured, and a GPU's are those of its description. An emulator has none."""

    def __init__(self, summary: Summary, largest: float) -> None:
        """`largest` is the most bytes that a kernel touches."""
        self._read = cache(roofs.bytes_per_second)
        self._on_cpu, target = not summary.device.gpu, summary.device.target
        if is_emulated(target):
            note = "These are the emulator's times on this CPU. They say nothing of a GPU's, and have no roofline."
            self.hardware = Hardware(summary.device.name, target, None, None, note, emulated=True)
        elif self._on_cpu:
            try:
                rates = roofs.operations_per_second(), self._read(_block(largest))
                note = f"Measured just now, on {in_bytes(_block(largest))}. Smaller kernels get their cache's rate."
                self.hardware = Hardware(host().name, target, *rates, note)
            except ToolchainError:
                self.hardware = Hardware(host().name, target, None, None, "Measuring the roofs needs a C compiler.")
        else:
            queue = open_queue(target)
            assert isinstance(queue, DeviceQueue)
            device = queue.describe()
            how = "assumed, since WebGPU tells no rates" if target.startswith("webgpu") else "nominal"
            note = f"The roofs are {how}. Each kernel is timed alone, with cold caches."
            self.hardware = Hardware(device.name, target, *summary.nominal_roofs(device), note)

    def least_seconds(self, operations: float, nbytes: float) -> float | None:
        peak, bandwidth = self.hardware.operations_per_second, self.hardware.bytes_per_second
        if peak is None or bandwidth is None:
            return None
        # Reading a smaller block is no slower, so a kernel that is bound by arithmetic needs no probe of its own.
        if self._on_cpu and nbytes / bandwidth > operations / peak:
            bandwidth = self._read(_block(nbytes))
        return max(operations / peak, nbytes / bandwidth)


def _block(nbytes: float) -> int:
    """The power of two just under a size. Few sizes need a probe then, and no roof is too low."""
    return 1 << ceil(log2(max(nbytes, _LEAST_BLOCK))) - 1
