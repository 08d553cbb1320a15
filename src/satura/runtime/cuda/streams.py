"""Takes the device addresses of a caller's tensors, and queues a plan's kernels on the caller's CUDA stream.
`GpuExecutable.run_on_device` calls it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cuda.bindings import driver

from satura.plan.plan import Place, launch_of
from satura.runtime.cuda.driver import CudaQueue
from satura.runtime.cuda.loops import LoopedRecording
from satura.runtime.cuda.recording import Buffer, Recording
from satura.runtime.cuda.status import checked
from satura.runtime.gpu.queue import Range
from satura.runtime.gpu.sized import SizedPlan
from satura.runtime.gpu.workspace import FaultWord, Workspace

AnyRecording = Recording | LoopedRecording

_ALIGNMENT = 16  # of a kernel's widest access


@dataclass(frozen=True)
class _Instance:
    """The recorded kernels of a call: those up to the last that can fault, and the rest."""

    recordings: tuple[AnyRecording, AnyRecording]
    pointers: list[Buffer]  # one for each input and output, and perhaps the arena. Each moves to the caller's memory.
    has_workspace: bool  # whether it has memory of its own, which two calls must not use at once

    def point_at(self, addresses: Sequence[int]) -> None:
        for pointer, address in zip(self.pointers, addresses, strict=True):
            if pointer.address != address:
                if address % _ALIGNMENT:
                    raise ValueError(f"the device address {address:#x} is not a multiple of {_ALIGNMENT}")
                for recording in self.recordings:
                    recording.move(pointer, address)


class StreamRunner:
    """Calls must not overlap on the host. On the device, an event orders those that share a workspace."""

    def __init__(self, queue: CudaQueue, sized: SizedPlan, weights: Mapping[Place, Range], faults: FaultWord) -> None:
        self._queue, self._sized, self._weights, self._faults = queue, sized, weights, faults
        self._calls, self._places = sized.calls, sized.inputs + sized.outputs
        self.is_captured = False  # whether a graph of the caller's uses memory that this owns
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._done, self._checked = (queue.event(self, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING) for _ in range(2))

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        """`addresses` has one for each place, and then one for the arena if the caller lends that."""
        if not self._queue.is_current():
            with self._queue.current():
                return self(addresses, stream)
        instance = self._instance(len(addresses))
        first, rest = instance.recordings
        is_plain = not (instance.has_workspace or self._faults.possible or rest.is_graph)
        if not is_plain and checked(driver.cuStreamIsCapturing(stream)):
            return self._capture(instance, addresses, stream)
        instance.point_at(addresses)
        if instance.has_workspace:
            # The same handle as in the last call proves nothing: it may have been reused, or name a per-thread stream.
            checked(driver.cuStreamWaitEvent(stream, self._done, 0))
        if self._faults.possible:
            first.launch(stream)
            checked(driver.cuEventRecord(self._checked, stream))
        rest.launch(stream)
        if instance.has_workspace:
            checked(driver.cuEventRecord(self._done, stream))
        if self._faults.possible:  # The device goes on with the rest meanwhile, so it does not idle between calls.
            with self._queue.current():
                checked(driver.cuEventSynchronize(self._checked))
                self._faults.check()
        return None

    def _instance(self, count: int, *capture: int) -> _Instance:
        key = count, *capture
        if key not in self._instances:
            arena = [Buffer(0)] * (count - len(self._places))
            space = Workspace(self._sized.plan, self._calls, self._queue, self._sized.sizes, *arena)
            varying = {place: Range(Buffer(0), 0, 0) for place in self._places}
            pointers = [*(span.buffer for span in varying.values()), *arena]
            self._instances[key] = _Instance(
                self._record(space, {**self._weights, **varying}), pointers, not space.is_empty
            )
        return self._instances[key]

    def _record(self, space: Workspace, ranges: Mapping[Place, Range]) -> tuple[AnyRecording, AnyRecording]:
        queue, faults, calls = self._queue, self._faults, self._calls
        if self._sized.plan.loops:
            whole, nothing = (
                LoopedRecording(queue, space.looped(ranges, faults.range, calls), faults),
                Recording(queue, []),
            )
            return (whole, nothing) if faults.possible else (nothing, whole)
        risky = max((at + 1 for at, call in enumerate(calls) if launch_of(call).faults), default=0)
        first, rest = (
            Recording(queue, space.commands(ranges, faults.range, x)) for x in (calls[:risky], calls[risky:])
        )
        return first, rest

    def _capture(self, instance: _Instance, addresses: Sequence[int], stream: int) -> None:
        """The caller's graph may be replayed at any time, beside any other call, so it gets a workspace for good."""
        if instance.has_workspace:
            self.is_captured = True
            instance = self._instance(len(addresses), int(checked(driver.cuStreamGetCaptureInfo(stream)[:3])), stream)
        instance.point_at(addresses)
        for recording in instance.recordings:
            recording.launch_singly(stream)
