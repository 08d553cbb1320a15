"""Lowering rules for JAX's reductions, sorts, contractions and windows. `lowering.py` finds them in the table."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from jax import lax

from satura.composite import convolution, indexing, keys, linalg, reductions, selection, sorting, views
from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.frontends.jax.movement_rules import Dims, padded
from satura.frontends.jax.pointwise_rules import convert, is_finite
from satura.frontends.jax.table import RULES, Spec, lowers
from satura.ir.functions import identity
from satura.ir.graph.nodes import Binary, Iota, Node, Shape, Unary

_FOLDS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}


def _fold(fn: str, x: Node, *, axes: Dims) -> Node:
    over = tuple(sorted(axes))
    return (fn == "add" and _logsumexp_sum(x, over)) or reductions.fold(x, fn, over)


def _logsumexp_sum(terms: Node, over: reductions.Dims) -> Node | None:
    """If `terms` are those of JAX's `logsumexp`, their sum in a form that the streaming rewrites can match.

    JAX subtracts 0 in place of an infinite maximum. This moves that test from inside the sum to after it.
    """
    match terms:
        case Unary("exp", Binary("sub", x, shift)):
            peak = reductions.fold(x, "max", over)
        case _:
            return None
    bare, kept = (pw.where(is_finite(m), m, 0) for m in (peak, reductions.keep_dims(peak, x, over)))
    if shift not in (reductions.broadcast_back(bare, x, over), views.broadcast(kept, x.shape)):
        return None
    total = reductions.fold(pw.exp(pw.sub(x, reductions.broadcast_back(peak, x, over))), "add", over)
    return pw.where(pw.isinf(peak), pw.maximum(peak, 0), total)


def _collective(fn: str, x: Node, *, axes: Sequence[Any], axis_index_groups: Any) -> Node:
    """`psum` and its kin under `vmap`, which has turned the named axis into a dim."""
    if axis_index_groups is not None or not all(isinstance(axis, int) for axis in axes):
        raise UnsupportedError("across devices")
    return reductions.fold(x, fn, tuple(sorted(axes)))


def _scan(fn: str, x: Node, *, axis: int, reverse: bool) -> Node:
    x = views.flip(x, [axis] * reverse)
    result = reductions.logcumsumexp(x, axis) if fn == "logsumexp" else reductions.scan(x, fn, axis)
    return views.flip(result, [axis] * reverse)


RULES.update({f"reduce_{name}": partial(_fold, fn) for name, fn in (_FOLDS | {"and": "and", "or": "or"}).items()})
RULES.update({f"p{name}": partial(_collective, _FOLDS[name]) for name in ("sum", "max", "min")})
RULES.update(argmax=lambda x, axes: reductions.arg_extreme(x, "max", axes[0]))
RULES.update(argmin=lambda x, axes: reductions.arg_extreme(x, "min", axes[0]))
RULES.update({f"cum{name}": partial(_scan, fn) for name, fn in (_FOLDS | {"logsumexp": "logsumexp"}).items()})


@lowers("sort")
def _sort(*operands: Node, dimension: int, is_stable: bool, num_keys: int) -> Sequence[Node]:
    if len(operands) == 1:
        return sorting.sort(operands[0], dimension, stable=is_stable)[:1]
    for key in reversed(range(num_keys)):
        order = sorting.argsort(operands[key], dimension)
        operands = tuple(sorting.take_along(x, dimension, order) for x in operands)
    return operands


@lowers("top_k")
def _top_k(x: Node, *, k: int, axis: int = -1) -> Sequence[Node]:
    axis %= len(x.shape)  # jax 0.8.0 gives none, and means the last.
    # XLA puts -0 below 0, and a NaN with its sign set below everything.
    x = keys.stored(x)
    positions = selection.top_k(keys.total_order(x) if x.dtype.is_float else x, k, axis)[1]
    return sorting.take_along(x, axis, positions), positions


def _factors(out: Spec, x: Node, y: Node, precision: Any) -> list[Node]:
    """The operands of a product, in the type that it is summed in."""
    if isinstance(precision, lax.DotAlgorithm):
        raise UnsupportedError("with an algorithm of its own")
    if isinstance(precision, lax.DotAlgorithmPreset):
        for side, allowed in ((x, precision.supported_lhs_types), (y, precision.supported_rhs_types)):
            if allowed is not None and side.dtype.numpy not in allowed:
                raise UnsupportedError(f"with {precision.name} on {side.dtype.name}")
    if x.dtype is y.dtype and x.dtype.is_float and x.dtype.widened.itemsize >= out.dtype.itemsize:
        return [pw.widen(x), pw.widen(y)]
    return [pw.widen(convert(out, side)) for side in (x, y)]


@lowers("dot_general")
def _dot(out: Spec, x: Node, y: Node, *, dimension_numbers: Any, precision: Any) -> Node:
    summed, batch = dimension_numbers
    shape = (*out.shape, *(x.shape[dim] for dim in summed[0]))
    free = iter(range(len(batch[0]), len(out.shape)))
    sides = []
    for side, own_summed, own_batch in zip(_factors(out, x, y, precision), summed, batch, strict=True):
        at = {dim: n for n, dim in enumerate(own_batch)} | {dim: len(out.shape) + n for n, dim in enumerate(own_summed)}
        sides.append(views.place(side, shape, [at[dim] if dim in at else next(free) for dim in range(len(side.shape))]))
    return convert(out, linalg.contract(sides[0], sides[1], len(summed[0])))


@lowers("conv_general_dilated")
def _conv(
    out: Spec,
    x: Node,
    weight: Node,
    *,
    window_strides: Dims,
    padding: Sequence[Dims],
    lhs_dilation: Dims,
    rhs_dilation: Dims,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
) -> Node:
    x, weight = _factors(out, x, weight, precision)
    x, weight = views.permute(x, dimension_numbers.lhs_spec), views.permute(weight, dimension_numbers.rhs_spec)
    x, groups = _regrouped(x, batch_group_count), feature_group_count * batch_group_count
    kernel = weight.shape[2:]
    crops = [(size - 1) * step - before for size, step, (before, _) in zip(kernel, rhs_dilation, padding, strict=True)]
    if max(lhs_dilation, default=1) > 1 == max(window_strides) and min(crops) >= 0:
        # This is the gradient of a strided convolution. As a transposed one, it skips the zeros that dilation inserts.
        along = convolution.windows(len(kernel), kernel, lhs_dilation, crops, rhs_dilation)
        weight = views.flip(_regrouped(weight, groups), range(2, len(weight.shape)))
        extra = [after - before for before, after in padding]
        result = convolution.conv_transpose(x, views.transpose(weight, 0, 1), None, along, extra, groups)
    else:
        config = [(*widths, step - 1) for widths, step in zip(padding, lhs_dilation, strict=True)]
        fields = zip(kernel, window_strides, rhs_dilation, strict=True)
        along = [convolution.Window(size, stride, 0, step) for size, stride, step in fields]
        result = convolution.conv(padded(x, [(0, 0, 0)] * 2 + config, 0), weight, None, along, groups)
    return convert(out, views.place(result, out.shape, dimension_numbers.out_spec))


def _regrouped(x: Node, groups: int) -> Node:
    """From shape (groups * a, b, ...) to (a, groups * b, ...)."""
    first, second, *rest = x.shape
    split = views.reshape(x, (groups, first // groups, second, *rest))
    return views.reshape(views.transpose(split, 0, 1), (first // groups, groups * second, *rest))


def _windows(
    x: Node,
    counts: Shape,
    fill: float,
    *,
    window_dimensions: Dims,
    window_strides: Dims,
    padding: Sequence[Dims],
    base_dilation: Dims | None = None,
    window_dilation: Dims | None = None,
) -> Node:
    """The sliding windows of `x`. The first half of the dims picks a window, and the second an element in it."""
    rank = len(counts)
    gaps, steps = base_dilation or [1] * rank, window_dilation or [1] * rank
    x = padded(x, [(*widths, gap - 1) for widths, gap in zip(padding, gaps, strict=True)], fill)
    shape = (*counts, *window_dimensions)
    here = views.positions(shape)
    return views.view(x, shape, [here[n] * window_strides[n] + here[rank + n] * steps[n] for n in range(rank)])


def _window_dims(counts: Shape) -> reductions.Dims:
    return tuple(range(len(counts), 2 * len(counts)))


def _pool(fn: str, out: Spec, x: Node, **window: Any) -> Node:
    values = _windows(pw.widen(x), out.shape, identity(fn, x.dtype), **window)
    return reductions.fold(values, fn, _window_dims(out.shape))


RULES.update({f"reduce_window_{name}": partial(_pool, _FOLDS[name]) for name in ("sum", "max", "min")})


def _selected(x: Node, counts: Shape, select: Any, window: dict[str, Any]) -> Node:
    """The row-major position in `x` of the element that each window selects, or `x.size` for padding.

    XLA walks a window, and keeps what it holds only while that is at least as extreme as the next
    element. So it takes the first extreme after the last NaN, or that NaN if it comes last.
    """
    fn, over = {"ge": "max", "le": "min"}[select.name], _window_dims(counts)
    nothing, sizes = identity(fn, x.dtype), window["window_dimensions"]
    values = _windows(pw.widen(x), counts, nothing, **window)
    last = math.prod(sizes) - 1
    step = views.place(views.reshape(Iota((last + 1,), 0), sizes), values.shape, over)

    def over_window(terms: Node, fn: str) -> Node:
        return reductions.broadcast_back(reductions.fold(terms, fn, over), values, over)

    after = pw.lt(over_window(pw.where(pw.isnan(values), step, -1), "max"), step)
    extreme = pw.both(after, pw.eq(values, over_window(pw.where(after, values, nothing), fn)))
    chosen = pw.eq(step, over_window(pw.where(extreme, step, last), "min"))
    position = _windows(views.reshape(Iota((x.size,), 0), x.shape), counts, x.size, **window)
    return reductions.fold(pw.where(chosen, position, 0), "max", over)


@lowers("select_and_scatter_add")
def _select_and_scatter_add(out: Spec, source: Node, x: Node, *, select_prim: Any, **window: Any) -> Node:
    zeros = views.broadcast(pw.cast(0, out.dtype), (x.size + 1,))
    flat = indexing.scatter(zeros, "add", (_selected(x, source.shape, select_prim, window),), source)
    return views.reshape(views.take_range(flat, 0, range(x.size)), x.shape)


@lowers("select_and_gather_add")
def _select_and_gather_add(out: Spec, tangent: Node, x: Node, *, select_prim: Any, **window: Any) -> Node:
    flat = views.pad(views.reshape(tangent, (tangent.size,)), [(0, 1)])  # A window that selects padding reads this 0.
    return indexing.gather(flat, (_selected(x, out.shape, select_prim, window),))
