"""The interface between a GPU executable and the back ends: commands go into a queue, which each of them implements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from satura.ir.tiles.gpu.warpgroups import TensorMap
from satura.plan.plan import Library
from satura.targets.device import Device

Bytes = NDArray[np.uint8]


class Range(NamedTuple):
    """Bytes of the device's memory. The offset of one that is bound to a kernel is a multiple of 256."""

    buffer: Any  # from `Queue.allocate`
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Dispatch:
    """One launch of a kernel."""

    library: Library
    name: str
    bindings: tuple[Range, ...]  # the kernel's parameters, the fault word last
    groups: int
    threads: int
    shared: int
    cooperative: bool = False  # If so, all groups are resident at once, and the bindings are one parameter.
    maps: tuple[tuple[int, TensorMap], ...] = ()  # further parameters, each of which describes one of the bindings
    overlaps: bool = False  # It may start before the kernel before it has ended.


@dataclass(frozen=True)
class Copy:
    source: Range
    target: Range


Command = Dispatch | Copy


@dataclass(frozen=True, eq=False)
class DeviceMemory:
    """Dense bytes on a CUDA device, aligned to 16."""

    address: int
    nbytes: int
    owner: object = None  # whatever keeps them allocated, such as a tensor


class Queue(Protocol):
    """A device's command queue. Transfers and commands take effect in the order in which they are submitted."""

    def allocate(self, nbytes: int) -> Any:
        """A buffer, which is freed with its last reference. Its size is rounded up to whole words."""

    def upload(self, target: Range, data: Bytes) -> None: ...

    def download(self, source: Range, data: Bytes) -> None:
        """Fill `data`, once all earlier work is done."""

    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        """A function that submits the commands, all at once, each time that it is called."""


@runtime_checkable
class DeviceQueue(Queue, Protocol):
    """The queue of a real device, as opposed to an emulator."""

    def describe(self) -> Device: ...

    def timer(self, commands: Sequence[Command], before: Sequence[Command]) -> Callable[[], float]:
        """A function that runs `before` and then `commands` to their end, and gives the seconds of the latter alone."""


def new_range(queue: Queue, nbytes: int) -> Range:
    return Range(queue.allocate(nbytes), 0, nbytes)


def whole_words(nbytes: int) -> int:
    return -(-nbytes // 4) * 4
