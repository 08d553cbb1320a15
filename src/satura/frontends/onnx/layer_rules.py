"""Lowering rules for ONNX's matrix products, normalisations and attention. `lowering.py` finds them in the table."""

from collections.abc import Sequence
from typing import Any

from satura.composite import indexing, linalg, reductions, views
from satura.composite import pointwise as pw
from satura.composite.reductions import Dims
from satura.errors import ShapeError, UnsupportedError
from satura.frontends.onnx.pointwise_rules import as_float
from satura.frontends.onnx.table import Op, element_type, lowers
from satura.ir.graph.nodes import Iota, Node

lowers("MatMul")(linalg.matmul)


@lowers("Gemm", ignores="broadcast")
def _gemm(x: Node, y: Node, bias: Node | None = None, *, alpha: float, beta: float, trans_a: int, trans_b: int) -> Node:
    left = views.transpose(x, -1, -2) if trans_a and len(x.shape) > 1 else x
    right = views.permute(y, (1, 0) if trans_b else (0, 1))
    terms = [(linalg.matmul(pw.widen(left), pw.widen(right)), alpha)]
    if bias and beta:
        terms.append((pw.widen(bias), beta))
    whole = all(float(factor).is_integer() for _, factor in terms)
    product, *added = (pw.mul(term if whole else as_float(term), factor) for term, factor in terms)
    return pw.cast(pw.add(product, views.broadcast(added[0], product.shape)) if added else product, x.dtype)


@lowers("Einsum")
def _einsum(op: Op, *operands: Node, equation: str) -> Node:
    op.count_ops(len(operands))
    return linalg.einsum(equation, *operands)


def _dims_from(axis: int, x: Node) -> Dims:
    return tuple(range(views.axis(axis, len(x.shape)), len(x.shape)))


@lowers("LayerNormalization")
def _layer_norm(
    x: Node, scale: Node, bias: Node | None = None, *, axis: int, epsilon: float, stash_type: int
) -> list[Node]:
    over, wide = _dims_from(axis, x), pw.widen(x)
    statistics = reductions.mean(wide, over), reductions.inverse_deviation(wide, over, epsilon)
    stashed = [pw.cast(reductions.keep_dims(each, x, over), element_type(stash_type)) for each in statistics]
    return [reductions.layer_norm(x, over, scale, bias, epsilon), *stashed]


@lowers("RMSNormalization", ignores="stash_type")
def _rms_norm(x: Node, scale: Node, *, axis: int, epsilon: float) -> Node:
    return pw.cast(reductions.rms_norm(pw.widen(x), _dims_from(axis, x), scale, epsilon), scale.dtype)


@lowers("InstanceNormalization")
def _instance_norm(x: Node, scale: Node, bias: Node, *, epsilon: float) -> Node:
    return reductions.layer_norm(x, _dims_from(2, x), _per_channel(scale, x), _per_channel(bias, x), epsilon)


def _per_channel(values: Node, x: Node) -> Node:
    return views.place(views.broadcast(values, x.shape[1:2]), x.shape, [1])


@lowers("GroupNormalization", ignores="stash_type")
def _group_norm(op: Op, x: Node, scale: Node, bias: Node, *, epsilon: float, num_groups: int) -> Node:
    if op.version < 21:  # Before opset 21, the scale and the bias are per group, not per channel.
        scale, bias = (views.repeat_each(each, 0, x.shape[1] // num_groups) for each in (scale, bias))
    scale, bias = (views.broadcast(each, x.shape[1:2]) for each in (scale, bias))
    return reductions.group_norm(x, num_groups, scale, bias, epsilon)


@lowers("BatchNormalization")
def _batch_norm(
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
    weight, shift, *stored = (
        pw.cast(views.broadcast(each, wide.shape[1:2]), wide.dtype) for each in (scale, bias, mean, var)
    )
    over = (0, *range(2, len(wide.shape)))
    used = [reductions.mean(wide, over), reductions.variance(wide, over)] if training_mode else stored
    result = views.reshape(reductions.batch_norm(wide, used[0], used[1], weight, shift, epsilon), x.shape)
    running = [pw.add(pw.mul(old, momentum), pw.mul(new, 1 - momentum)) for old, new in zip(stored, used, strict=True)]
    return [pw.cast(result, x.dtype), *(pw.cast(each, mean.dtype) for each in running if training_mode)]


@lowers("MeanVarianceNormalization")
def _standardise(x: Node, *, axes: Sequence[int], epsilon: float = 1e-9) -> Node:
    """ONNX's function body is not used, because its variance from raw moments loses digits."""
    over, wide = views.axes(axes or None, len(x.shape)), pw.widen(x)
    centred = pw.sub(wide, reductions.broadcast_back(reductions.mean(wide, over), x, over))
    deviation = pw.add(reductions.deviation(wide, over), epsilon)
    return pw.cast(pw.div(centred, reductions.broadcast_back(deviation, x, over)), x.dtype)


@lowers("LpNormalization")
def _normalise(x: Node, *, axis: int, p: int) -> Node:
    over, wide = (views.axis(axis, len(x.shape)),), pw.widen(x)
    norm = reductions.broadcast_back(reductions.norm(wide, over, p), x, over)
    return pw.cast(pw.where(pw.eq(norm, 0), 0, pw.div(wide, norm)), x.dtype)


@lowers("LRN")
def _local_response(x: Node, *, alpha: float, beta: float, bias: float, size: int) -> Node:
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
    """The common cases, with masks that let the search skip tiles. ONNX's function body serves the rest."""
    if lengths or softcap or softmax_precision or op.outputs > 3 or max(left_window_size, right_window_size) >= 0:
        return NotImplemented
    if flat := len(q.shape) == 3:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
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
    return [merge_heads(result) if flat else result, k, v]


def merge_heads(x: Node) -> Node:
    batch, heads, length, width = x.shape
    return views.reshape(views.transpose(x, 1, 2), (batch, length, heads * width))


def split_heads(x: Node, count: int) -> Node:
    return views.transpose(views.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), 1, 2)
