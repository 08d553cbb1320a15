"""Takes the calls of a GPU plan, and gives the buffers and the commands that run them. `GpuExecutable` calls it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from satura.codegen.source import Launch
from satura.errors import UnsupportedError
from satura.plan.plan import Call, Place, Plan, Repeat, launch_of, nested, sizes_of
from satura.runtime.faults import raise_faults
from satura.runtime.gpu.devices import describe
from satura.runtime.gpu.loops import Repeated
from satura.runtime.gpu.queue import Command, Copy, Dispatch, Queue, Range, new_range


def check_sizes(plan: Plan) -> None:
    """Refuse a plan that binds more bytes at once than its device allows."""
    device = describe(plan.target)
    limit = largest_buffer(plan)
    for launch in map(launch_of, plan.calls):
        for what, n in ("a tensor", max(launch.sizes, default=0)), ("a bundle of tensors", _bundle_bytes(launch)):
            if 0 < limit < n:
                cause = f"{what} of {n} bytes is too large for {device.name}"
                raise UnsupportedError(f"{cause}, which binds at most {limit}")


def largest_buffer(plan: Plan) -> int:
    """In bytes, or 0 if the plan's device has no such limit."""
    gpu = describe(plan.target).gpu
    return gpu.tensor_bytes if gpu else 0


def arena_bytes(calls: Sequence[Call]) -> int:
    return max((place.at + nbytes for place, nbytes in sizes_of(calls).items() if place.kind == "arena"), default=0)


def _bundled(launch: Launch) -> Iterable[tuple[int, int]]:
    """The arguments that share one buffer because bindings ran out: the number of each, and its offset there."""
    return enumerate(launch.bundle, len(launch.sizes) - len(launch.bundle))


def _bundle_bytes(launch: Launch) -> int:
    return max((offset + launch.sizes[number] for number, offset in _bundled(launch)), default=0)


def _zeros(queue: Queue, nbytes: int) -> Range:
    target = new_range(queue, nbytes)
    queue.upload(target, np.zeros(nbytes, np.uint8))
    return target


class FaultWord:
    """The word in which kernels report faults. It is zero unless one of the calls has faulted since the last check."""

    def __init__(self, queue: Queue, calls: Sequence[Call]) -> None:
        self._queue, self.range = queue, _zeros(queue, 4)
        self.possible = any(launch_of(call).faults for call in calls)

    def clear(self) -> None:
        self._queue.upload(self.range, np.zeros(4, np.uint8))

    def check(self) -> None:
        """Wait for the queue's work, and raise the fault that it has reported, if any."""
        word = np.empty(1, np.uint32)
        self._queue.download(self.range, word.view(np.uint8))
        if faults := int(word[0]):
            self.clear()
            raise_faults(faults)

    def holds(self, condition: Range) -> bool:
        """Wait for the queue's work, and read a loop's condition. After a fault that might never turn false."""
        if self.possible:
            self.check()
        byte = np.empty(1, np.uint8)
        self._queue.download(condition, byte)
        return bool(byte[0])


class Workspace:
    """The memory that some calls need only while they run. Two runs that use it must not overlap."""

    def __init__(
        self, plan: Plan, calls: Sequence[Call], queue: Queue, sizes: Sequence[int] = (), lent: object = None
    ) -> None:
        """The plan is specialised at `sizes`. `lent` is a buffer of the caller's that serves as the arena."""
        self._plan, self._queue, self._sizes = plan, queue, sizes
        tensors = {place: nbytes for place, nbytes in sizes_of(calls).items() if place.kind == "arena"}
        extent = 0 if lent else arena_bytes(calls)
        if 0 < largest_buffer(plan) < extent:
            # The arena is too large for one buffer. Tensors overlap in it only to save memory, so each can get its own.
            self.ranges = {place: new_range(queue, nbytes) for place, nbytes in tensors.items()}
        else:
            arena = queue.allocate(extent) if extent else lent
            self.ranges = {place: Range(arena, place.at, nbytes) for place, nbytes in tensors.items()}
        bundle = max((_bundle_bytes(launch_of(call)) for call in calls), default=0)
        self._bundle = queue.allocate(bundle) if bundle else None
        self._counters = [_zeros(queue, 8 * call.tasks) for call in calls if launch_of(call).cooperative]
        self.is_empty = not (extent or bundle or self._counters)

    def commands(self, others: Mapping[Place, Range], faults: Range, calls: Sequence[Call]) -> list[Command]:
        """Some of its calls as commands, given the memory of every place outside the arena."""
        ranges = {**others, **self.ranges}
        return [command for call in calls if call.tasks for command in self._commands(call, ranges, faults)]

    def looped(self, others: Mapping[Place, Range], faults: Range, calls: Sequence[Call]) -> list[Command | Repeated]:
        """As `commands`, for all calls that do not run once, in the plan's loops."""
        ranges = {**others, **self.ranges}

        def converted(tree: Iterable[Call | tuple[Repeat, list[Any]]]) -> Iterator[Command | Repeated]:
            for item in tree:
                if isinstance(item, Call):
                    yield from self._commands(item, ranges, faults) if item.tasks else ()
                else:
                    loop, body = item
                    condition = loop.condition and ranges[loop.condition]._replace(nbytes=1)
                    yield Repeated(tuple(converted(body)), loop.count, condition)

        return list(converted(nested(calls, self._plan.loops)))

    def _commands(self, call: Call, ranges: Mapping[Place, Range], faults: Range) -> list[Command]:
        launch = launch_of(call)
        args = [
            ranges[place]._replace(nbytes=nbytes) if nbytes else self._empty()
            for place, nbytes in zip(call.args, launch.sizes, strict=True)
        ]
        bindings = args[: len(args) - len(launch.bundle)]
        if launch.bundle:
            nbytes = _bundle_bytes(launch)
            bindings.append(Range(self._bundle, 0, nbytes) if nbytes else self._empty())
        parts = {n: Range(self._bundle, offset, args[n].nbytes) for n, offset in _bundled(launch) if args[n].nbytes}
        library, bound = self._plan.libraries[call.library], (*bindings, *self._counters, faults)
        overlaps = launch.overlaps and not call.once  # What a kernel takes for weights, the one before may be folding.
        how = launch.cooperative, launch.maps, overlaps, tuple(self._sizes[n] for n in launch.symbols)
        return [
            # Outputs are copied into the bundle too, since a kernel may write only some of their elements.
            *(Copy(args[number], part) for number, part in parts.items()),
            Dispatch(library, call.name, bound, call.tasks, launch.threads, launch.shared, *how),
            *(Copy(part, args[number]) for number, part in parts.items() if launch.written[number]),
        ]

    def _empty(self) -> Range:
        """For an empty tensor. WebGPU wants room for an element in each binding, and no overlap between two."""
        return Range(self._queue.allocate(16), 0, 0)
