"""Rewrites a lowered graph to keep digits that op-by-op evaluation would lose. `lowering.py` calls it last."""

from collections.abc import Collection

from satura.composite import pointwise as pw
from satura.composite import views
from satura.composite.pointwise import widening
from satura.composite.reductions import Dims, below_peak, broadcast_back, fold, keep_dims
from satura.ir.dag import rewrite
from satura.ir.dtypes import DType
from satura.ir.graph.layers import rebuilt
from satura.ir.graph.nodes import Binary, Cast, Graph, Node, Reduce, Select, Unary, View


def keep_precision(graph: Graph, explicit_casts: Collection[Node]) -> Graph:
    """Drop the roundings to 16 bits between ops, but not the model's own casts, and make LogSoftmax accurate."""
    new: dict[Node, Node] = {}
    exact: dict[Node, Node] = {}  # for a 16-bit float, the float32 that it was rounded from

    def rule(old: Node, node: Node) -> Node:
        match old:
            case Cast(x, DType.float32) if x in exact:
                return exact[x]
            case Cast(x, dtype) if dtype is not x.dtype and dtype.widened is x.dtype and old not in explicit_casts:
                exact[old] = new[x]
            case View(x, shape, index, valid, fill) if x in exact:
                exact[old] = views.view(exact[x], shape, index, valid, fill.value if fill else 0)
            case Select(condition, x, y) if x in exact or y in exact:
                exact[old] = pw.where(new[condition], *(exact.get(side) or pw.widen(new[side]) for side in (x, y)))
        return _match_log_softmax(node)

    return rebuilt(graph, rewrite(graph.outputs, rule, new), new)


@widening
def log_softmax(x: Node, over: Dims) -> Node:
    """ONNX keeps a log-probability that is near 0 from rounding to it, so the largest term stays out of the sum."""
    centred = below_peak(x, over)
    largest = pw.eq(centred, 0)
    ties = pw.sub(fold(pw.cast(largest, x.dtype), "add", over), 1)
    rest = pw.add(fold(pw.where(largest, 0, pw.exp(centred)), "add", over), ties)
    return pw.sub(centred, broadcast_back(pw.log1p(rest), x, over))


def _match_log_softmax(node: Node) -> Node:
    """A LogSoftmax that is spelled out in other ops, as its function body is, gets the op's own lowering."""
    match node:
        case Binary("sub", Binary("sub", x, View(Reduce("max", source, over))), View(Unary("log"))) if source is x:
            centred = below_peak(x, over)
            if node is pw.sub(centred, pw.log(keep_dims(fold(pw.exp(centred), "add", over), x, over))):
                return log_softmax(x, over)
    return node
