"""The dtypes of a graph on a GPU: no float64 where the device lacks it, and 16 bits for as long as they last."""

from dataclasses import replace

from satura.errors import DTypeError
from satura.ir.dag import rewrite
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Cast, Graph, Node, Scan, View, constant, walk

_NARROW = (DType.float16, DType.bfloat16)


def without_float64(graph: Graph, device: str) -> Graph:
    """A scan of narrower floats is carried in float32 there, as on PyTorch's GPUs. Any other use is refused."""

    def rule(_: Node, node: Node) -> Node:
        match node:
            case Cast(Scan(fn, Cast(x, DType.float64), dim), dtype) if x.dtype.is_float and dtype.is_float:
                return _cast(Scan(fn, _cast(x, DType.float32), dim), dtype)
        return node

    outputs = tuple(rewrite(graph.outputs, rule))
    if any(x.dtype is DType.float64 for x in walk(outputs)):
        raise DTypeError(f"device {device!r} has no float64; use float32, or the device 'cpu' or 'cuda'")
    return replace(graph, outputs=outputs)


def widened_late(graph: Graph) -> Graph:
    """A 16-bit float is widened after it is viewed. What a window reads is stored, and so stays fit for matrices."""

    def rule(_: Node, node: Node) -> Node:
        match node:
            case View(Cast(x, DType.float32), shape, index, valid, fill) if x.dtype in _NARROW:
                narrow = fill and constant(fill.value, x.dtype)
                if not (fill and narrow) or narrow.value == fill.value:
                    return Cast(View(x, shape, index, valid, narrow), DType.float32)
        return node

    return replace(graph, outputs=tuple(rewrite(graph.outputs, rule)))


def _cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else Cast(x, dtype)
