"""From the calls of a plan to buffers and commands."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from satura.codegen.source import Launch
from satura.errors import UnsupportedError
from satura.plan.plan import Call, Place, Plan, launch_of, sizes_of
from satura.runtime.gpu.queue import Command, Copy, Dispatch, Queue, Range
from satura.targets.device import Device


def check_size(nbytes: int, device: Device, what: str = "a tensor") -> None:
    limit = device.gpu.tensor_bytes if device.gpu else 0
    if 0 < limit < nbytes:
        raise UnsupportedError(f"{what} of {nbytes} bytes is too large for {device.name}, which binds at most {limit}")


def check_sizes(calls: Iterable[Call], device: Device) -> None:
    for launch in map(launch_of, calls):
        check_size(max(launch.sizes, default=0), device)
        check_size(_bundle_bytes(launch), device, "a bundle of tensors")


def _bundled(launch: Launch) -> Iterable[tuple[int, int]]:
    """The number of each argument in the bundle, and its offset there."""
    return enumerate(launch.bundle, len(launch.sizes) - len(launch.bundle))


def _bundle_bytes(launch: Launch) -> int:
    return max((offset + launch.sizes[number] for number, offset in _bundled(launch)), default=0)


def _zeros(queue: Queue, nbytes: int) -> Range:
    target = Range(queue.allocate(nbytes), 0, nbytes)
    queue.upload(target, np.zeros(nbytes, np.uint8))
    return target


class Workspace:
    """The memory that some calls need only while they run. Two runs that use it must not overlap."""

    def __init__(self, plan: Plan, calls: Sequence[Call], queue: Queue, device: Device) -> None:
        self._plan, self._calls, self._queue = plan, calls, queue
        sizes = {place: nbytes for place, nbytes in sizes_of(calls).items() if place.kind == "arena"}
        extent = max((place.at + nbytes for place, nbytes in sizes.items()), default=0)
        self.ranges: dict[Place, Range] = {}
        if device.gpu and 0 < device.gpu.tensor_bytes < extent:
            # Too large for one buffer. Tensors at different offsets overlap only to save memory, so they can part.
            self.ranges = {place: Range(queue.allocate(nbytes), 0, nbytes) for place, nbytes in sizes.items()}
        elif extent:
            arena = queue.allocate(extent)
            self.ranges = {place: Range(arena, place.at, nbytes) for place, nbytes in sizes.items()}
        bundle = max((_bundle_bytes(launch_of(call)) for call in calls), default=0)
        self._bundle: Any = queue.allocate(bundle) if bundle else None
        self._counters = [_zeros(queue, 8 * call.tasks) for call in calls if launch_of(call).cooperative]
        self.is_empty = not (extent or bundle or self._counters)

    def commands(self, others: Mapping[Place, Range], faults: Range) -> list[Command]:
        """The calls as commands, given the memory of every place outside the arena."""
        ranges = {**others, **self.ranges}
        return [command for call in self._calls if call.tasks for command in self._commands(call, ranges, faults)]

    def _commands(self, call: Call, ranges: Mapping[Place, Range], faults: Range) -> list[Command]:
        launch = launch_of(call)
        args = [
            ranges[place]._replace(nbytes=nbytes) if nbytes else self._nothing()
            for place, nbytes in zip(call.args, launch.sizes, strict=True)
        ]
        bindings = args[: len(args) - len(launch.bundle)]
        if launch.bundle:
            nbytes = _bundle_bytes(launch)
            bindings.append(Range(self._bundle, 0, nbytes) if nbytes else self._nothing())
        parts = {n: Range(self._bundle, offset, args[n].nbytes) for n, offset in _bundled(launch) if args[n].nbytes}
        library, bound = self._plan.libraries[call.library], (*bindings, *self._counters, faults)
        return [
            # Those that are written go in too, since a kernel may write only some of their elements.
            *(Copy(args[number], part) for number, part in parts.items()),
            Dispatch(library, call.name, bound, call.tasks, launch.threads, launch.shared, launch.cooperative),
            *(Copy(part, args[number]) for number, part in parts.items() if launch.written[number]),
        ]

    def _nothing(self) -> Range:
        """For an empty tensor. WebGPU wants room for an element in each binding, and no overlap between two."""
        return Range(self._queue.allocate(16), 0, 0)
