"""Calls on tensors that are on a CUDA device already, in the order of the caller's stream."""

import functools
from collections.abc import Callable, Mapping, Sequence

from cuda.bindings import driver

from satura.plan.plan import Place
from satura.runtime.cuda.driver import CudaQueue, Recording, checked
from satura.runtime.gpu.faults import FaultWord
from satura.runtime.gpu.queue import Range
from satura.runtime.gpu.workspace import Workspace

_ALIGNMENT = 16  # of a kernel's widest access


class _Pointer:
    """A buffer that is wherever the caller's tensor is."""

    address = 0


class _Instance:
    """The kernels of a call, with a workspace of their own."""

    def __init__(
        self,
        queue: CudaQueue,
        workspace: Callable[[], Workspace],
        weights: Mapping[Place, Range],
        places: Sequence[Place],
        faults: Range,
    ) -> None:
        space = workspace()
        self._pointers = [_Pointer() for _ in places]
        varying = {place: Range(pointer, 0, 0) for place, pointer in zip(places, self._pointers, strict=True)}
        self.recording = Recording(queue, space.commands({**weights, **varying}, faults))
        self.has_workspace = not space.is_empty

    def point_at(self, addresses: Sequence[int]) -> None:
        for pointer, address in zip(self._pointers, addresses, strict=True):
            if pointer.address != address:
                if address % _ALIGNMENT:
                    raise ValueError(f"the device address {address:#x} is not a multiple of {_ALIGNMENT}")
                self.recording.move(pointer, address)


class StreamRunner:
    """Calls must not overlap on the host. On the device, it keeps apart those that share a workspace."""

    def __init__(
        self,
        queue: CudaQueue,
        workspace: Callable[[], Workspace],
        weights: Mapping[Place, Range],
        places: Sequence[Place],
        faults: FaultWord,
    ) -> None:
        self._queue, self._faults = queue, faults
        self._new_instance = functools.partial(_Instance, queue, workspace, weights, places, faults.range)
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

    def _launch(self, addresses: Sequence[int], stream: int) -> None:
        instance = self._eager = self._eager or self._new_instance()
        instance.point_at(addresses)
        if instance.has_workspace:
            # Even if the handle is that of the last call: it may be a new stream's by now, or mean this thread's own.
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
