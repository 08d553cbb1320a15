"""The inputs of the function that is being traced."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from satura.errors import UnsupportedError
from satura.ir.arithmetic import Array
from satura.ir.dtypes import DType
from satura.ir.nodes import Input, Node, constant


class Trace:
    """First the function's arguments, then each array that it closes over, in the order of use."""

    def __init__(self, examples: Sequence[Array], freeze: bool) -> None:
        self.inputs = [Input(n, array.shape, DType.of(array.dtype), False) for n, array in enumerate(examples)]
        self.captured: list[Array] = []
        self._freeze = freeze
        self._seen: dict[int, tuple[Array, Array, Node]] = {}

    def capture(self, array: Array) -> Node:
        dtype = DType.of(array.dtype)
        if self._freeze and array.size == 1:
            return constant(array.item(), dtype, array.shape)
        if id(array) in self._seen:
            _, held, node = self._seen[id(array)]
            if held is array or held.tobytes() == array.astype(dtype.numpy).tobytes():
                return node
        # A frozen array is copied, as the function or its caller may go on to change it.
        held = np.array(array, dtype.numpy, order="C") if self._freeze else array
        self.inputs.append(Input(len(self.inputs), array.shape, dtype, self._freeze))
        self.captured.append(held)
        self._seen[id(array)] = array, held, self.inputs[-1]
        return self.inputs[-1]


_current: ContextVar[Trace | None] = ContextVar("trace", default=None)


@contextmanager
def tracing(examples: Sequence[Array], freeze: bool) -> Iterator[Trace]:
    trace = Trace(examples, freeze)
    token = _current.set(trace)
    try:
        yield trace
    finally:
        _current.reset(token)


def current() -> Trace:
    trace = _current.get()
    if trace is None:
        raise UnsupportedError("a Tensor exists only inside a function that satura.compile is tracing")
    return trace
