"""Binds a GPU plan to its frozen inputs, and runs it on a queue of any back end. `binding` and `plan_files` make
executables, and every compiled program calls one."""

import ctypes
import functools
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from satura.errors import DeviceError
from satura.ir.dtypes import Array
from satura.plan.plan import Place, Plan, sizes_of
from satura.runtime.gpu.devices import open_queue
from satura.runtime.gpu.loops import Repeated, recorded
from satura.runtime.gpu.queue import Bytes, DeviceMemory, Queue, Range, new_range
from satura.runtime.gpu.sized import GrowingBuffers, SizedPlan
from satura.runtime.gpu.timing import Stopwatch, host_seconds
from satura.runtime.gpu.workspace import FaultWord, Workspace, largest_buffer
from satura.runtime.memory import OutputPool

_REMEMBERED_SIZES = 256


class _HostCall:
    """The commands of a call whose tensors come from the host, with the device's copies of those."""

    def __init__(
        self, sized: SizedPlan, queue: Queue, buffers: GrowingBuffers, weights: Mapping[Place, Range], faults: FaultWord
    ) -> None:
        self.sized, self._queue = sized, queue
        used = (place for place in sized.inputs + sized.outputs if place in sized.nbytes)
        self.varying = {place: buffers.take(place, sized.nbytes[place]) for place in used}
        arena = buffers.take("arena", sized.arena).buffer if sized.arena and buffers.fits(sized.arena) else None
        self.space = Workspace(sized.plan, sized.calls, queue, sized.sizes, arena)
        self.commands = self.space.looped({**weights, **self.varying}, faults.range, sized.calls)
        self.submit = recorded(self.commands, queue.record, faults.holds)
        self.pools = [OutputPool(shape, dtype.numpy) for shape, dtype in sized.plan.outputs]

    @functools.cached_property
    def stopwatch(self) -> Stopwatch:
        return Stopwatch(self._queue, [x for x in self.commands if not isinstance(x, Repeated)])


class GpuExecutable:
    """A plan with the frozen inputs that it reads. It touches no device until it first runs.

    Calls from several threads take turns. Frozen inputs that are on the device already must hold their values by the
    first call, in the order of that call's stream if it has one.
    """

    def __init__(self, plan: Plan, memory: Mapping[Place, Array | DeviceMemory], queue: Queue | None = None) -> None:
        self.plan, self.memory = plan, memory
        self._given_queue = queue
        self._updated = {Place("input", position) for position in plan.updated}
        self._sized: dict[tuple[int, ...], SizedPlan] = {}
        self._captured: list[SizedPlan] = []  # They are no longer remembered, but a graph of the caller's needs them.
        self._latest: _HostCall | None = None
        self._poison: int | None = None
        self._lock = threading.Lock()

    @functools.cached_property
    def queue(self) -> Queue:
        return self._given_queue or open_queue(self.plan.target)

    def run(self, addresses: Sequence[int], sizes: Sequence[int] = ()) -> list[Array]:
        """New outputs, given the host address of each input that is not frozen, and the value of each symbol.

        The caller has checked the inputs. One that the plan updates is copied back. If its address is 0, it is copied
        neither way: the call goes on from what the last one left on the device.
        """
        with self._lock:
            sized = self._at(sizes)
            if not self._latest or self._latest.sized is not sized:
                self._latest = None  # Its memory can then be freed first.
                self._latest = _HostCall(sized, self.queue, self._buffers, self._weights, self._faults)
            call, varying = self._latest, self._latest.varying
            if self._poison is not None:
                self._fill([*(varying[x] for x in sized.outputs if x in varying), *call.space.ranges.values()])
                self._poison = None
            given = {
                place: _bytes_at(address, varying[place].nbytes)
                for place, address in zip(sized.inputs, addresses, strict=True)
                if place in varying and (address or place not in self._updated)
            }
            for place, data in given.items():
                self.queue.upload(varying[place], data)
            call.submit()
            if self._faults.possible:
                self._faults.check()
            for place in self._updated.intersection(given):
                self.queue.download(varying[place], given[place])
            outputs = [pool.take()[0] for pool in call.pools]
            for place, output in zip(sized.outputs, outputs, strict=True):
                if source := varying.get(place):
                    self.queue.download(source, _bytes_of(output))
        return outputs

    def scratch_bytes(self, sizes: Sequence[int] = ()) -> int:
        with self._lock:
            return self._at(sizes).arena

    def run_on_device(
        self, inputs: Sequence[int], outputs: Sequence[int], stream: int, scratch: int = 0, sizes: Sequence[int] = ()
    ) -> None:
        """Queue a call on a CUDA stream, given the device address, aligned to 16, of each tensor that is not frozen.

        `scratch` is the address of `scratch_bytes` that the call may use. Without it, the executable keeps its own.
        It waits only for the kernels that can fault. A stream that is being captured cannot be waited for, so the fault
        of a replay is raised by the next call that is not captured.
        """
        with self._lock:
            sized = self._at(sizes)
            if (len(inputs), len(outputs)) != (len(sized.inputs), len(sized.outputs)):
                raise ValueError(f"the plan has {len(sized.inputs)} inputs and {len(sized.outputs)} outputs")
            sized.runner = sized.runner or self._open_runner(sized, stream)
            sized.runner([*inputs, *outputs, scratch] if scratch else [*inputs, *outputs], stream)

    def seconds(self) -> float:
        """The device's time for one call with cold caches, on the inputs of the last `run`, without any transfer."""
        with self._lock:
            call = self._latest
            assert call
            if self.plan.loops:  # The host drives them, so its clock counts. Reading the faults waits for their end.
                return host_seconds(call.submit) + host_seconds(self._faults.check)
            seconds = call.stopwatch.seconds()
            if self._faults.possible:
                self._faults.clear()
        return seconds

    def poison(self, byte: int) -> None:
        """Fill what the next `run` writes on the device: outputs, intermediates and, the first time, constants.

        Otherwise a kernel that fails to write could pass a check, with the answer of an earlier call or plan.
        """
        self._poison = byte

    def _at(self, sizes: Sequence[int]) -> SizedPlan:
        key = tuple(sizes) if self.plan.symbols else ()
        if key not in self._sized:
            if len(self._sized) >= _REMEMBERED_SIZES:
                oldest = self._sized.pop(next(iter(self._sized)))
                self._captured += [oldest] if oldest.runner and oldest.runner.is_captured else []
            self._sized[key] = SizedPlan(self.plan, key, self.queue)
        return self._sized[key]

    def _fill(self, targets: Iterable[Range]) -> None:
        if self._poison is not None:
            for target in targets:
                self.queue.upload(target, np.full(target.nbytes, self._poison, np.uint8))

    def host_memory(self) -> dict[Place, Array]:
        """`memory`, with a copy on the host of whatever is on the device."""
        return {place: self._on_host(value) for place, value in self.memory.items()}

    def _on_host(self, value: Array | DeviceMemory) -> Array:
        if not isinstance(value, DeviceMemory):
            return value
        data = np.empty(value.nbytes, np.uint8)
        self.queue.download(self._borrowed(value), data)
        return data

    @functools.cached_property
    def _weights(self) -> dict[Place, Range]:
        """The frozen inputs and the constants that each call reads. What only the `once` calls read is freed."""
        sized = next(iter(self._sized.values()))  # Any will do, since no weight's size is symbolic.
        sizes = sizes_of(sized.plan.calls)
        ranges = {place: self._frozen(place, n) for place, n in sizes.items() if place in self.memory}
        made = {x: new_range(self.queue, n) for x, n in sizes.items() if x.kind == "constant" and x not in ranges}
        ranges |= made
        if once := [call for call in sized.plan.calls if call.once]:
            faults, space = FaultWord(self.queue, once), Workspace(sized.plan, once, self.queue)
            self._fill([*made.values(), *space.ranges.values()])
            submit = self.queue.record(space.commands(ranges, faults.range, once))
            submit()
            faults.check()  # Also waits, so that the constants are ready for any stream.
        return {place: ranges[place] for place in sized.nbytes if place in ranges}

    def _frozen(self, place: Place, nbytes: int) -> Range:
        value = self.memory[place]
        if value.nbytes < nbytes:
            raise ValueError(f"{place.kind} {place.at} has {value.nbytes} bytes, and the plan reads {nbytes}")
        if isinstance(value, DeviceMemory):
            return self._borrowed(value)
        target = new_range(self.queue, nbytes)
        self.queue.upload(target, _bytes_of(value)[:nbytes])
        return target

    def _borrowed(self, value: DeviceMemory) -> Range:
        self._require_cuda()
        return Range(value, 0, value.nbytes)

    def _require_cuda(self) -> None:
        if not self.plan.target.startswith("cuda") or self.plan.target == "cuda:emulated":
            raise DeviceError(f"a plan for {self.plan.target} takes arrays on the host, and none on a CUDA device")

    @functools.cached_property
    def _buffers(self) -> GrowingBuffers:
        return GrowingBuffers(self.queue, largest_buffer(self.plan))

    @functools.cached_property
    def _faults(self) -> FaultWord:
        return FaultWord(self.queue, [call for call in self.plan.calls if not call.once])

    def _open_runner(self, sized: SizedPlan, stream: int) -> Any:
        self._require_cuda()
        queue = self.queue  # Its errors say what to install, so it comes before the imports.
        from satura.runtime.cuda.driver import CudaQueue
        from satura.runtime.cuda.streams import StreamRunner

        assert isinstance(queue, CudaQueue)
        if "_weights" not in vars(self):
            queue.wait_for(stream)  # It may still be writing the frozen inputs.
        return StreamRunner(queue, sized, self._weights, self._faults)


def _bytes_of(array: Array) -> Bytes:
    return array.reshape(-1).view(np.uint8)


def _bytes_at(address: int, nbytes: int) -> Bytes:
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (nbytes,))
