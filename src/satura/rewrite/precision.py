"""Graphs for devices that have no float64."""

from dataclasses import replace

from satura.errors import DTypeError
from satura.ir.dtypes import DType
from satura.ir.nodes import Cast, Graph, Node, Scan, walk, with_operands


def without_float64(graph: Graph, device: str) -> Graph:
    """A scan of narrower floats is carried in float32 there, as on PyTorch's GPUs. Any other use is refused."""
    made: dict[Node, Node] = {}
    for node in walk(graph.outputs):
        match node:
            case Cast(Scan(fn, Cast(x, DType.float64), dim), dtype) if x.dtype.is_float and dtype.is_float:
                made[node] = _cast(Scan(fn, _cast(made[x], DType.float32), dim), dtype)
            case _:
                made[node] = with_operands(node, tuple(made[x] for x in node.operands))
    outputs = tuple(made[x] for x in graph.outputs)
    if any(x.dtype is DType.float64 for x in walk(outputs)):
        raise DTypeError(f"device {device!r} has no float64; use float32, or the device 'cpu' or 'cuda'")
    return replace(graph, outputs=outputs)


def _cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else Cast(x, dtype)
