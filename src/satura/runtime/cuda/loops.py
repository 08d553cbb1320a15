"""Commands with loops among them, in the form of a `Recording`, for streams.py."""

from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from satura.errors import DeviceError
from satura.runtime.cuda.driver import CudaQueue
from satura.runtime.cuda.recording import Buffer, Recording
from satura.runtime.cuda.status import checked
from satura.runtime.gpu.loops import Repeated, Submit, recorded
from satura.runtime.gpu.queue import Command, Range
from satura.runtime.gpu.workspace import FaultWord


class LoopedRecording:
    is_graph = True  # Its parts may be, so it has to be told of a capture.

    def __init__(self, queue: CudaQueue, commands: Sequence[Command | Repeated], faults: FaultWord) -> None:
        self._queue, self._faults = queue, faults
        self._parts: list[Recording] = []
        self._stream: Any = None
        self._is_captured = False
        self._submit = recorded(commands, self._record, self._holds)

    def move(self, buffer: Buffer, address: int) -> None:
        buffer.address = address
        for part in self._parts:
            part.move(buffer, address)

    def launch(self, stream: Any) -> None:
        self._stream, self._is_captured = stream, False
        self._submit()

    def launch_singly(self, stream: Any) -> None:
        self._stream, self._is_captured = stream, True
        self._submit()

    def _record(self, commands: Sequence[Command]) -> Submit:
        self._parts.append(part := Recording(self._queue, commands))
        return lambda: (part.launch_singly if self._is_captured else part.launch)(self._stream)

    def _holds(self, condition: Range) -> bool:
        if self._is_captured:
            raise DeviceError("a loop or a branch that data decides cannot be captured in a CUDA graph")
        checked(driver.cuStreamSynchronize(self._stream))
        return self._faults.holds(condition)
