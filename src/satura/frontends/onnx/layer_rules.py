"""Products, norms and attention."""

from collections.abc import Sequence
from typing import Any

from satura.composite import indexing, linalg, reductions, views
from satura.composite import pointwise as pw
from satura.composite.reductions import Dims
from satura.errors import ShapeError, UnsupportedError
from satura.frontends.onnx.pointwise_rules import as_float
from satura.frontends.onnx.table import Op, element_type, lowers
from satura.ir.graph.nodes import Iota, Node


@lowers("MatMul")
def _matmul(op: Op, x: Node, y: Node) -> Node:
    return linalg.matmul(x, y)


@lowers("Gemm")
def _gemm(
    op: Op,
    x: Node,
    y: Node,
    bias: Node | None = None,
    *,
    alpha: float,
    beta: float,
    trans_a: int,
    trans_b: int,
    broadcast: int = 0,
) -> Node:
    left, right = (
        views.transpose(x, -1, -2) if trans_a and len(x.shape) > 1 else x,
        views.permute(y, (1, 0) if trans_b else (0, 1)),
    )
    terms = [
        (linalg.matmul(pw.widen(left), pw.widen(right)), alpha),
        *([(pw.widen(bias), beta)] if bias and beta else []),
    ]
    whole = all(float(factor).is_integer() for _, factor in terms)
    product, *added = (pw.mul(term if whole else as_float(term), factor) for term, factor in terms)
    return pw.cast(pw.add(product, views.broadcast(added[0], product.shape)) if added else product, x.dtype)


@lowers("Einsum")
def _einsum(op: Op, *operands: Node, equation: str) -> Node:
    op.afford(len(operands))
    return linalg.einsum(equation, *operands)


def _from(axis: int, x: Node) -> Dims:
    return tuple(range(views.axis(axis, len(x.shape)), len(x.shape)))


@lowers("LayerNormalization")
def _layer_norm(
    op: Op, x: Node, scale: Node, bias: Node | None = None, *, axis: int, epsilon: float, stash_type: int
) -> list[Node]:
    over, wide = _from(axis, x), pw.widen(x)
    statistics = reductions.mean(wide, over), reductions.inverse_deviation(wide, over, epsilon)
    stashed = [pw.cast(reductions.keep_dims(each, x, over), element_type(stash_type)) for each in statistics]
    return [reductions.layer_norm(x, over, scale, bias, epsilon), *stashed]


@lowers("RMSNormalization")
def _rms_norm(op: Op, x: Node, scale: Node, *, axis: int, epsilon: float, stash_type: int) -> Node:
    return pw.cast(reductions.rms_norm(pw.widen(x), _from(axis, x), scale, epsilon), scale.dtype)


@lowers("InstanceNormalization")
def _instance_norm(op: Op, x: Node, scale: Node, bias: Node, *, epsilon: float) -> Node:
    return reductions.layer_norm(x, _from(2, x), _per_channel(scale, x), _per_channel(bias, x), epsilon)


def _per_channel(values: Node, x: Node) -> Node:
    return views.place(views.broadcast(values, x.shape[1:2]), x.shape, [1])


@lowers("GroupNormalization")
def _group_norm(
    op: Op, x: Node, scale: Node, bias: Node, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Node:
    if op.version < 21:  # They were given for each group, not for each channel.
        scale, bias = (views.repeat_each(each, 0, x.shape[1] // num_groups) for each in (scale, bias))
    scale, bias = (views.broadcast(each, x.shape[1:2]) for each in (scale, bias))
    return reductions.group_norm(x, num_groups, scale, bias, epsilon)


@lowers("BatchNormalization")
def _batch_norm(
    op: Op,
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    var: Node,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    is_test: int = 1,
    spatial: int = 1,
) -> list[Node]:
    if not spatial or not is_test:
        raise UnsupportedError("spatial=0 and is_test=0 are not supported")
    wide = pw.widen(x if len(x.shape) > 1 else views.unsqueeze(x, 1))
    weight, shift, *kept = (
        pw.cast(views.broadcast(each, wide.shape[1:2]), wide.dtype) for each in (scale, bias, mean, var)
    )
    over = (0, *range(2, len(wide.shape)))
    used = [reductions.mean(wide, over), reductions.variance(wide, over)] if training_mode else kept
    result = pw.cast(
        views.reshape(reductions.batch_norm(wide, used[0], used[1], weight, shift, epsilon), x.shape), x.dtype
    )
    running = [pw.add(pw.mul(old, momentum), pw.mul(new, 1 - momentum)) for old, new in zip(kept, used, strict=True)]
    return [result, *(pw.cast(each, mean.dtype) for each in running if training_mode)]


@lowers("MeanVarianceNormalization")
def _standardise(op: Op, x: Node, *, axes: Sequence[int], epsilon: float = 1e-9) -> Node:
    """ONNX's own body takes the variance from raw moments."""
    over, wide = views.axes(axes or None, len(x.shape)), pw.widen(x)
    centred = pw.sub(wide, reductions.spread(reductions.mean(wide, over), x, over))
    return pw.cast(
        pw.div(centred, reductions.spread(pw.add(reductions.deviation(wide, over), epsilon), x, over)), x.dtype
    )


@lowers("LpNormalization")
def _normalise(op: Op, x: Node, *, axis: int, p: int) -> Node:
    over, wide = (views.axis(axis, len(x.shape)),), pw.widen(x)
    norm = reductions.spread(reductions.norm(wide, over, p), x, over)
    return pw.cast(pw.where(pw.eq(norm, 0), 0, pw.div(wide, norm)), x.dtype)


@lowers("LRN")
def _local_response(op: Op, x: Node, *, alpha: float, beta: float, bias: float, size: int) -> Node:
    wide, rank = pw.widen(x), len(x.shape)
    squares = views.pad(pw.mul(wide, wide), [((size - 1) // 2, size // 2)] + [(0, 0)] * (rank - 2))
    total = reductions.fold(views.unfold(squares, 1, size, 1), "add", (rank,))
    return pw.cast(pw.div(wide, pw.power(pw.add(pw.mul(total, alpha / size), bias), beta)), x.dtype)


@lowers("Attention")
def _attention(
    op: Op,
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None = None,
    past_k: Node | None = None,
    past_v: Node | None = None,
    lengths: Node | None = None,
    *,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Any:
    """The usual forms, with masks that let tiles be skipped. ONNX's own body serves the rest."""
    if lengths or softcap or softmax_precision or op.outputs > 3 or max(left_window_size, right_window_size) >= 0:
        return NotImplemented
    if flat := len(q.shape) == 3:
        q, k, v = _heads(q, q_num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    if past_k and past_v:
        k, v = indexing.concatenate([past_k, k], 2), indexing.concatenate([past_v, v], 2)
    if mask and (mask.shape[-1] != k.shape[2] or mask.dtype.is_integer or is_causal):
        return NotImplemented
    if q.shape[1] % k.shape[1]:
        raise ShapeError(f"{q.shape[1]} heads of queries cannot share {k.shape[1]} heads of keys")
    if is_causal and past_k:
        scores = (q.shape[2], k.shape[2])
        mask = pw.le(Iota(scores, 1), pw.add(Iota(scores, 0), past_k.shape[2]))
    result = linalg.attention(q, k, v, mask, bool(is_causal and not past_k), scale)
    batch, heads, length, width = result.shape
    return [views.reshape(views.transpose(result, 1, 2), (batch, length, heads * width)) if flat else result, k, v]


def _heads(x: Node, count: int) -> Node:
    return views.transpose(views.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), 1, 2)
