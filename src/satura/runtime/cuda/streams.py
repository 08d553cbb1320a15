"""Takes the device addresses of a caller's tensors, and queues a plan's kernels on the caller's CUDA stream.
`GpuExecutable.run_on_device` calls it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cuda.bindings import driver

from satura.plan.plan import Call, Place, Plan
from satura.runtime.cuda.driver import Buffer, CudaQueue, Recording, checked
from satura.runtime.gpu.queue import Range
from satura.runtime.gpu.workspace import FaultWord, Workspace

_ALIGNMENT = 16  # of a kernel's widest access


@dataclass(frozen=True)
class _Instance:
    """The recorded kernels of a call, with a workspace of their own."""

    recording: Recording
    pointers: list[Buffer]  # one for each input and output, which moves to wherever the caller's tensor is
    has_workspace: bool

    def point_at(self, addresses: Sequence[int]) -> None:
        for pointer, address in zip(self.pointers, addresses, strict=True):
            if pointer.address != address:
                if address % _ALIGNMENT:
                    raise ValueError(f"the device address {address:#x} is not a multiple of {_ALIGNMENT}")
                self.recording.move(pointer, address)


class StreamRunner:
    """Calls must not overlap on the host. On the device, an event orders those that share a workspace."""

    def __init__(
        self, queue: CudaQueue, plan: Plan, calls: Sequence[Call], weights: Mapping[Place, Range], places: list[Place]
    ) -> None:
        self._queue, self._plan, self._calls, self._weights, self._places = queue, plan, calls, weights, places
        self._faults = FaultWord(queue, calls)
        self._eager: _Instance | None = None
        self._captured: dict[tuple[int, int], _Instance] = {}
        self._done = queue.event(self, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)

    def __call__(self, addresses: Sequence[int], stream: int) -> None:
        with self._queue.current():
            if checked(driver.cuStreamIsCapturing(stream)):
                self._capture(addresses, stream)
                return
            self._launch(addresses, stream)
            if self._faults.possible:
                checked(driver.cuStreamSynchronize(stream))
                self._faults.check()

    def _new_instance(self) -> _Instance:
        space = Workspace(self._plan, self._calls, self._queue)
        varying = {place: Range(Buffer(0), 0, 0) for place in self._places}
        recording = Recording(self._queue, space.commands({**self._weights, **varying}, self._faults.range))
        return _Instance(recording, [span.buffer for span in varying.values()], not space.is_empty)

    def _launch(self, addresses: Sequence[int], stream: int) -> None:
        instance = self._eager = self._eager or self._new_instance()
        instance.point_at(addresses)
        if instance.has_workspace:
            # The same handle as in the last call proves nothing: it may have been reused, or name a per-thread stream.
            checked(driver.cuStreamWaitEvent(stream, self._done, 0))
        instance.recording.launch(stream)
        if instance.has_workspace:
            checked(driver.cuEventRecord(self._done, stream))

    def _capture(self, addresses: Sequence[int], stream: int) -> None:
        """The caller's graph may be replayed at any time, beside any other call, so it gets a workspace for good."""
        key = int(checked(driver.cuStreamGetCaptureInfo(stream)[:3])), stream
        if key not in self._captured:
            self._captured[key] = self._new_instance()
        self._captured[key].point_at(addresses)
        self._captured[key].recording.launch_singly(stream)
