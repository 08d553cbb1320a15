"""The word in which kernels note their faults."""

from collections.abc import Sequence

import numpy as np

from satura.plan.plan import Call, launch_of
from satura.runtime.cpu.launch import DIVISION_FAULT, INDEX_FAULT
from satura.runtime.gpu.queue import Queue, Range


class FaultWord:
    """It is zero unless one of the calls has faulted since the last check."""

    def __init__(self, queue: Queue, calls: Sequence[Call]) -> None:
        self._queue = queue
        self.range = Range(queue.allocate(4), 0, 4)
        self.possible = any(launch_of(call).faults for call in calls)
        self.clear()

    def clear(self) -> None:
        self._queue.upload(self.range, np.zeros(4, np.uint8))

    def read(self) -> int:
        """Its value once the queue's work is done."""
        word = np.empty(1, np.uint32)
        self._queue.download(self.range, word.view(np.uint8))
        return int(word[0])

    def check(self) -> None:
        """Wait for the queue's work, and raise what it has noted."""
        if not (faults := self.read()):
            return
        self.clear()
        if faults & INDEX_FAULT:
            raise IndexError("index out of range in a gather or scatter")
        if faults & DIVISION_FAULT:
            raise ZeroDivisionError("integer division by zero")
