"""Collects a function's graph inputs while it is traced: its arguments, and the arrays that `Tensor` ops capture."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from satura.errors import UnsupportedError
from satura.ir.dtypes import Array, DType
from satura.ir.graph.layers import label
from satura.ir.graph.nodes import Input, Layers, Node, Shape, constant


class Trace:
    """`inputs` has the function's arguments, and then each array that it closes over, in the order of use."""

    def __init__(self, examples: Sequence[Array], freeze: bool, shapes: Sequence[Shape] = ()) -> None:
        """`shapes` are symbolic ones, to use in place of the examples' own."""
        pairs = zip(examples, shapes or [array.shape for array in examples], strict=True)
        self.inputs = [Input(n, shape, DType.of(array.dtype), False) for n, (array, shape) in enumerate(pairs)]
        self.captured: list[Array] = []
        self.layers: Layers = {}
        self._freeze = freeze
        self._seen: dict[int, tuple[Array, Array, Node]] = {}

    def label(self, node: Node) -> None:
        """A function has no layers, so a new node is named after the user's function and line."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").startswith(("satura.frontends", "satura.component")):
            frame = frame.f_back
        if frame:
            label(self.layers, [node], f"{frame.f_code.co_name}:{frame.f_lineno}")

    def capture(self, array: Array) -> Node:
        """The node for an array that the function closes over: an input, or a constant if it is a frozen scalar."""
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
def tracing(examples: Sequence[Array], freeze: bool, shapes: Sequence[Shape] = ()) -> Iterator[Trace]:
    trace = Trace(examples, freeze, shapes)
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
