"""Two passes from graph to graph that the compiler runs for GPUs: one removes float64, and one widens 16-bit floats
as late as possible."""

from satura.composite.pointwise import cast
from satura.errors import DTypeError
from satura.ir.dag import rewrite
from satura.ir.dtypes import DType
from satura.ir.graph.layers import rebuilt
from satura.ir.graph.nodes import Cast, Graph, Node, Scan, View, constant, walk

_NARROW = (DType.float16, DType.bfloat16)


def without_float64(graph: Graph, device: str) -> Graph:
    """For a device without float64. Scans accumulate in float32, as PyTorch's do on GPUs; other uses are refused."""

    def rule(_: Node, node: Node) -> Node:
        match node:
            case Cast(Scan() as scan, dtype) if dtype.is_float and all(map(_is_widened, scan.operands)):
                return cast(scan.with_operands(tuple(cast(x.operands[0], DType.float32) for x in scan.operands)), dtype)
        return node

    done: dict[Node, Node] = {}
    outputs = rewrite(graph.outputs, rule, done)
    if any(x.dtype is DType.float64 for x in walk(outputs)):
        raise DTypeError(f"device {device!r} has no float64; use float32, or the device 'cpu' or 'cuda'")
    return rebuilt(graph, outputs, done)


def widened_late(graph: Graph) -> Graph:
    """Turn pad(cast(x)) into cast(pad(x)), so that a padded tensor keeps its 16 bits."""

    def rule(_: Node, node: Node) -> Node:
        match node:
            case View(Cast(x, DType.float32), shape, index, valid, fill) if x.dtype in _NARROW and valid:
                narrow = fill and constant(fill.value, x.dtype)
                if not (fill and narrow) or narrow.value == fill.value:
                    return Cast(View(x, shape, index, valid, narrow), DType.float32)
        return node

    done: dict[Node, Node] = {}
    return rebuilt(graph, rewrite(graph.outputs, rule, done), done)


def _is_widened(node: Node) -> bool:
    return isinstance(node, Cast) and node.dtype is DType.float64 and node.x.dtype.is_float
