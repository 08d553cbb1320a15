"""Binds a GPU plan to its frozen inputs, and runs it on a queue of any back end. `binding` and `plan_files` make
executables, and every compiled program calls one."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from satura.errors import DeviceError
from satura.ir.dtypes import Array
from satura.plan.plan import Call, Place, Plan, sizes_of
from satura.runtime.gpu.devices import open_queue
from satura.runtime.gpu.queue import Bytes, Command, DeviceMemory, DeviceQueue, Queue, Range, new_range
from satura.runtime.gpu.timing import Stopwatch
from satura.runtime.gpu.workspace import FaultWord, Workspace, arena_bytes, check_sizes
from satura.runtime.memory import OutputPool


class GpuExecutable:
    """A plan with the frozen inputs that it reads. It touches no device until it first runs.

    Calls from several threads take turns. Frozen inputs that are on the device already must hold their values by the
    first call, in the order of that call's stream if it has one.
    """

    def __init__(self, plan: Plan, memory: Mapping[Place, Array | DeviceMemory], queue: Queue | None = None) -> None:
        self.plan, self.memory = plan, memory
        self._given_queue = queue
        self._pools = [OutputPool(shape, dtype.numpy) for shape, dtype in plan.outputs]
        self._inputs = [Place("input", position) for position in plan.inputs]
        self._outputs = [Place("output", position) for position in range(len(plan.outputs))]
        self._updated = {Place("input", position) for position in plan.updated}
        self._runner: Callable[[Sequence[int], int], None] | None = None
        self._poison: int | None = None
        self._lock = threading.Lock()

    @functools.cached_property
    def queue(self) -> Queue:
        return self._given_queue or open_queue(self.plan.target)

    @functools.cached_property
    def _calls(self) -> list[Call]:
        """The calls of each run. A card with fewer multiprocessors than the megakernel has workers cannot use it."""
        fused = self.plan.cooperative if self.plan.megakernel else None
        if fused and (not isinstance(self.queue, DeviceQueue) or fused.tasks <= self.queue.describe().cores):
            return [fused]
        return [call for call in self.plan.calls if not call.once]

    @functools.cached_property
    def scratch_bytes(self) -> int:
        return arena_bytes(self._calls)

    def run(self, addresses: Sequence[int], sizes: Sequence[int] = ()) -> list[Array]:
        """New outputs, given the host address of each input that is not frozen. The caller has checked those.

        An input that the plan updates is copied back. If its address is 0, it is copied neither way: the call goes on
        from what the last one left on the device.
        """
        with self._lock:
            submit, varying = self._submit, self._varying
            given = {
                place: _bytes_at(address, varying[place].nbytes)
                for place, address in zip(self._inputs, addresses, strict=True)
                if place in varying and (address or place not in self._updated)
            }
            for place, data in given.items():
                self.queue.upload(varying[place], data)
            submit()
            if self._faults.possible:
                self._faults.check()
            for place in self._updated.intersection(given):
                self.queue.download(varying[place], given[place])
            outputs = [pool.take()[0] for pool in self._pools]
            for place, output in zip(self._outputs, outputs, strict=True):
                if source := varying.get(place):
                    self.queue.download(source, _bytes_of(output))
        return outputs

    def run_on_device(self, inputs: Sequence[int], outputs: Sequence[int], stream: int, scratch: int = 0) -> None:
        """Queue a call on a CUDA stream, given the device address, aligned to 16, of each tensor that is not frozen.

        `scratch` is the address of `scratch_bytes` that the call may use. Without it, the executable keeps its own.
        It waits only for the kernels that can fault. A stream that is being captured cannot be waited for, so the fault
        of a replay is raised by the next call that is not captured.
        """
        if (len(inputs), len(outputs)) != (len(self._inputs), len(self._outputs)):
            raise ValueError(f"the plan has {len(self._inputs)} inputs and {len(self._outputs)} outputs")
        with self._lock:
            self._runner = self._runner or self._open_runner(stream)
            self._runner([*inputs, *outputs, scratch] if scratch else [*inputs, *outputs], stream)

    def seconds(self) -> float:
        """The device's time for one call with cold caches, on the inputs of the last `run`, without any transfer."""
        with self._lock:
            seconds = self._stopwatch.seconds()
            if self._faults.possible:
                self._faults.clear()
        return seconds

    def poison(self, byte: int) -> None:
        """Fill what the next `run` writes on the device: outputs, intermediates and, the first time, constants.

        Otherwise a kernel that fails to write could pass a check, with the answer of an earlier call or plan.
        """
        with self._lock:
            self._poison = byte
            outputs = [self._varying[place] for place in self._outputs if place in self._varying]
            self._fill([*outputs, *self._space.ranges.values()])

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
        check_sizes(self.plan)
        sizes = sizes_of(self.plan.calls)
        ranges = {place: self._frozen(place, n) for place, n in sizes.items() if place in self.memory}
        made = {x: new_range(self.queue, n) for x, n in sizes.items() if x.kind == "constant" and x not in ranges}
        ranges |= made
        if once := [call for call in self.plan.calls if call.once]:
            faults, space = FaultWord(self.queue, once), Workspace(self.plan, once, self.queue)
            self._fill([*made.values(), *space.ranges.values()])
            submit = self.queue.record(space.commands(ranges, faults.range, once))
            submit()
            faults.check()  # Also waits, so that the constants are ready for any stream.
        return {place: ranges[place] for place in sizes_of(self._calls) if place in ranges}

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
    def _varying(self) -> dict[Place, Range]:
        """The device's copies of the inputs and outputs of `run`."""
        sizes = sizes_of(self._calls)
        return {place: new_range(self.queue, sizes[place]) for place in self._inputs + self._outputs if place in sizes}

    @functools.cached_property
    def _faults(self) -> FaultWord:
        return FaultWord(self.queue, self._calls)

    @functools.cached_property
    def _space(self) -> Workspace:
        return Workspace(self.plan, self._calls, self.queue)

    @functools.cached_property
    def _commands(self) -> list[Command]:
        ranges = self._weights | self._varying  # This checks the plan's sizes, so it comes before the workspace.
        return self._space.commands(ranges, self._faults.range, self._calls)

    @functools.cached_property
    def _submit(self) -> Callable[[], None]:
        return self.queue.record(self._commands)

    @functools.cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch(self.queue, self._commands)

    def _open_runner(self, stream: int) -> Callable[[Sequence[int], int], None]:
        self._require_cuda()
        queue = self.queue  # Its errors say what to install, so it comes before the imports.
        from satura.runtime.cuda.driver import CudaQueue
        from satura.runtime.cuda.streams import StreamRunner

        assert isinstance(queue, CudaQueue)
        queue.wait_for(stream)  # It may still be writing the frozen inputs.
        return StreamRunner(queue, self.plan, self._calls, self._weights, self._inputs + self._outputs)


def _bytes_of(array: Array) -> Bytes:
    return array.reshape(-1).view(np.uint8)


def _bytes_at(address: int, nbytes: int) -> Bytes:
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_uint8)), (nbytes,))
