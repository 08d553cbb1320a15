"""Lowering rules for ONNX's ops that read or write at computed indices. `lowering.py` finds them in the table."""

from satura.composite import indexing, resampling, views
from satura.composite import pointwise as pw
from satura.composite.indexing import Indices
from satura.errors import ShapeError
from satura.frontends.onnx.table import Op, choose, lowers
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Iota, Node, constant

_FOLDS = {"none": "set", "add": "add", "mul": "mul", "max": "max", "min": "min", "mean": "add"}


@lowers("Gather")
def _gather(x: Node, index: Node, *, axis: int) -> Node:
    dim = views.axis(axis, len(x.shape))
    return resampling.take(x, dim, indexing.wrap(index, x.shape[dim]))


def _element_indices(x: Node, index: Node, axis: int) -> Indices:
    dim = views.axis(axis, len(x.shape))
    return indexing.along(x.shape, dim, indexing.wrap(index, x.shape[dim]))


def _slice_indices(x: Node, index: Node, batch: int = 0) -> Indices:
    """The last dim of `index` holds positions in the dims of `x` that follow the batch."""
    *lead, depth = index.shape
    if batch + depth > len(x.shape) or tuple(lead[:batch]) != x.shape[:batch]:
        raise ShapeError(f"indices of shape {index.shape} do not fit shape {x.shape}")
    shape = (*lead, *x.shape[batch + depth :])
    given = [indexing.wrap(views.take_one(index, len(lead), n), x.shape[batch + n]) for n in range(depth)]
    return (
        *(Iota(shape, dim) for dim in range(batch)),
        *(views.place(position, shape, range(len(lead))) for position in given),
        *(Iota(shape, dim) for dim in range(len(lead), len(shape))),
    )


lowers("GatherElements")(lambda x, index, axis: indexing.gather(x, _element_indices(x, index, axis)))
lowers("GatherND")(lambda x, index, batch_dims=0: indexing.gather(x, _slice_indices(x, index, batch_dims)))


@lowers("Scatter ScatterElements ScatterND")
def _scatter(op: Op, x: Node, index: Node, updates: Node, *, axis: int = 0, reduction: str = "none") -> Node:
    indices = _slice_indices(x, index) if op.name == "ScatterND" else _element_indices(x, index, axis)
    fn = choose("reduction", reduction, _FOLDS)
    if reduction != "mean":
        return indexing.scatter(x, fn, indices, updates)
    wide = DType.float64 if x.dtype.is_float else DType.int64
    counts = indexing.scatter(constant(1, wide, x.shape), fn, indices, constant(1, wide))
    if x.dtype.is_float:
        return pw.cast(pw.div(indexing.scatter(pw.cast(x, wide), fn, indices, updates), counts), x.dtype)
    # Quotients and remainders are summed apart, since the sum itself may not fit.
    own, added, shares = pw.cast(x, wide), pw.cast(updates, wide), indexing.gather(counts, indices)
    quotients, remainders = (
        indexing.scatter(pw.binary(part, own, counts), fn, indices, pw.binary(part, added, shares))
        for part in ("floordiv", "mod")
    )
    return pw.cast(pw.add(quotients, pw.binary("floordiv", remainders, counts)), x.dtype)


@lowers("TensorScatter")
def _update_cache(cache: Node, update: Node, starts: Node | None = None, *, axis: int, mode: str) -> Node:
    dim = views.axis(axis, len(cache.shape))
    position: Node = Iota(update.shape, dim)
    if starts:
        position = pw.add(position, views.place(starts, update.shape, [0]))
    if choose("mode", mode, {"linear": False, "circular": True}):
        position = resampling.wrapped(position, cache.shape[dim])
    return indexing.scatter(cache, "set", indexing.along(cache.shape, dim, position), update)


@lowers("OneHot")
def _one_hot(op: Op, index: Node, depth: Node, values: Node, *, axis: int) -> Node:
    [count], dim = op.sizes(pw.cast(depth, DType.int64)), views.axis(axis, len(index.shape) + 1)
    index = views.unsqueeze(indexing.wrap(pw.cast(index, DType.int64), count), dim)
    hot = pw.eq(index, Iota(views.resized(index.shape, dim, count), dim))
    return pw.where(hot, views.take_one(values, 0, 1), views.take_one(values, 0, 0))


@lowers("ReverseSequence")
def _reverse_sequence(x: Node, lengths: Node, *, batch_axis: int, time_axis: int) -> Node:
    time, length = Iota(x.shape, time_axis), views.place(lengths, x.shape, [batch_axis])
    source = pw.where(pw.lt(time, length), pw.sub(pw.sub(length, 1), time), time)
    return indexing.gather(x, indexing.along(x.shape, time_axis, source))
