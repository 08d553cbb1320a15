"""Lowering rules for ONNX's reductions, scans, TopK and softmax. `lowering.py` finds them in the table."""

import math
from collections.abc import Callable

from satura.composite import pointwise as pw
from satura.composite import reductions, selection, views
from satura.composite.reductions import Dims, fold
from satura.frontends.onnx.pointwise_rules import as_float, divide
from satura.frontends.onnx.precision import log_softmax
from satura.frontends.onnx.table import Ints, Op, lowers
from satura.ir.functions import identity
from satura.ir.graph import decided
from satura.ir.graph.nodes import Iota, Node
from satura.ir.sizes import hint

_FOLDS: dict[str, Callable[[Node, Dims], Node]] = {
    "ReduceSum": lambda x, over: fold(x, "add", over),
    "ReduceProd": lambda x, over: fold(x, "mul", over),
    "ReduceMax": lambda x, over: fold(x, "max", over),
    "ReduceMin": lambda x, over: fold(x, "min", over),
    "ReduceMean": lambda x, over: divide(fold(x, "add", over), reductions.count(x, over)),
    "ReduceSumSquare": lambda x, over: fold(pw.mul(x, x), "add", over),
    "ReduceL1": lambda x, over: fold(pw.absolute(x), "add", over),
    "ReduceL2": lambda x, over: reductions.norm(as_float(x), over),
    "ReduceLogSum": lambda x, over: pw.log(fold(as_float(x), "add", over)),
    "ReduceLogSumExp": lambda x, over: reductions.logsumexp(as_float(x), over),
}


@lowers(" ".join(_FOLDS))
def _reduce(op: Op, x: Node, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Node:
    over = views.axes(op.numbers(axes or ()) or (() if noop_with_empty_axes else None), len(x.shape))
    result = pw.cast(_FOLDS[op.name](pw.widen(x), over), x.dtype)
    return reductions.keep_dims(result, x, over) if keepdims else result


@lowers("ArgMax ArgMin")
def _arg_extreme(op: Op, x: Node, *, axis: int, keepdims: int, select_last_index: int = 0) -> Node:
    dim, fn = views.axis(axis, len(x.shape)), op.name[3:].lower()
    if select_last_index:
        found = pw.sub(x.shape[dim] - 1, reductions.arg_extreme(views.flip(x, [dim]), fn, dim))
    else:
        found = reductions.arg_extreme(x, fn, dim)
    return reductions.keep_dims(found, x, (dim,)) if keepdims else found


@lowers("TopK", ignores="sorted")
def _top_k(op: Op, x: Node, k: Node | int, *, axis: int, largest: int = 1) -> list[Node]:
    [count], dim = op.amounts(k), views.axis(axis, len(x.shape))
    count = decided.size(count, min(decided.TYPICAL, hint(x.shape[dim])))
    return list(selection.top_k(x, count, dim, bool(largest)))


@lowers("CumSum CumProd")
def _scan(op: Op, x: Node, axis: Node, *, exclusive: int, reverse: int) -> Node:
    dim, fn = views.axis(op.number(axis), len(x.shape)), "add" if op.name == "CumSum" else "mul"
    flipped = [dim] if reverse else []
    x = views.flip(x, flipped)
    if exclusive:
        x = views.pad(x, [(1, -1)] + [(0, 0)] * (len(x.shape) - dim - 1), identity(fn, x.dtype))
    return views.flip(reductions.scan(x, fn, dim), flipped)


lowers("LogCumSumExp")(lambda x, axis: reductions.logcumsumexp(x, views.axis(axis, len(x.shape))))


def _softmax_dims(op: Op, x: Node, axis: int) -> Dims:
    """The dims that a softmax runs over. Before opset 13, those are all the dims from `axis` on."""
    dim = views.axis(axis, len(x.shape))
    return (dim,) if op.version >= 13 else tuple(range(dim, len(x.shape)))


@lowers("Softmax LogSoftmax")
def _softmax(op: Op, x: Node, *, axis: int) -> Node:
    return (reductions.softmax if op.name == "Softmax" else log_softmax)(x, _softmax_dims(op, x, axis))


@lowers("Hardmax")
def _hardmax(op: Op, x: Node, *, axis: int) -> Node:
    if not x.size:
        return x
    over = _softmax_dims(op, x, axis)
    dim, end = over[0], over[-1] + 1
    rows = views.reshape(x, (*x.shape[:dim], math.prod(x.shape[dim:end]), *x.shape[end:]))
    first = reductions.broadcast_back(reductions.arg_extreme(rows, "max", dim), rows, (dim,))
    return views.reshape(pw.cast(pw.eq(first, Iota(rows.shape, dim)), x.dtype), x.shape)
