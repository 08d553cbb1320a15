"""Lowering rules for ONNX Runtime's attentions and its rotary embedding."""

import math
from collections.abc import Sequence

from satura.composite import indexing, linalg, reductions, resampling, views
from satura.composite import pointwise as pw
from satura.errors import ShapeError, UnsupportedError
from satura.frontends.onnx.layer_rules import merge_heads, split_heads
from satura.frontends.onnx.table import Op, lowers
from satura.ir.dtypes import DType
from satura.ir.graph import decided
from satura.ir.graph.nodes import Iota, Node, constant
from satura.ir.sizes import equal

_MASKED = -10000.0  # A padding mask adds a finite number, so a row that it covers whole is left as it was.


def _refuse(**features: object) -> None:
    if used := [name for name, value in features.items() if value]:
        raise UnsupportedError(f"it is not supported with {' or '.join(used)}")


def _attend(scores: Node, v: Node, sink: Node | None = None) -> Node:
    """The heads' results side by side. `sink` is one more score for each head, which has no value."""
    over = (3,)
    if sink is None:
        weights = reductions.softmax(scores, over)
    else:
        sink = views.reshape(pw.cast(sink, scores.dtype), (-1, 1))
        peak = pw.maximum(reductions.fold(scores, "max", over), sink)
        weights = pw.exp(pw.sub(scores, views.unsqueeze(peak, 3)))
        total = pw.add(reductions.fold(weights, "add", over), pw.exp(pw.sub(sink, peak)))
        weights = pw.mul(weights, views.unsqueeze(pw.recip(total), 3))
    shared = views.repeat_each(v, 1, scores.shape[1] // v.shape[1])
    return merge_heads(linalg.matmul(pw.cast(weights, v.dtype), shared))


def _padding(mask: Node, batch: int, keys: int) -> Node:
    """Which keys are seen, in a shape that broadcasts against the scores."""
    match len(mask.shape):
        case 1:
            position, limits = Iota((batch, 1, 1, keys), 3), pw.cast(mask, DType.int64)
            seen = pw.lt(position, views.place(views.narrow(limits, 0, 0, batch), position.shape, [0]))
            if equal(mask.size, batch):
                return seen
            if not equal(mask.size, 2 * batch):
                raise UnsupportedError(f"a mask of shape {mask.shape} is not supported")
            return pw.both(
                seen, pw.le(views.place(views.narrow(limits, 0, batch, batch), position.shape, [0]), position)
            )
        case 2 | 3:
            return pw.lt(0, views.reshape(mask, (mask.shape[0], 1, math.prod(mask.shape[1:-1]), mask.shape[-1])))
    raise UnsupportedError(f"a mask of shape {mask.shape} is not supported")


def _multi_head(
    heads: Sequence[Node],
    past: Sequence[Node | None],
    mask: Node | None,
    bias: Node | None,
    *,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = _MASKED,
) -> list[Node]:
    """The result, and the keys and the values with their past."""
    (q, *new), earlier = heads, past[0].shape[2] if past[0] else 0
    k, v = (indexing.concatenate([old, x], 2) if old else x for old, x in zip(past, new, strict=True))
    scores = linalg.attention_scores(q, k, None, False, scale or None)
    if bias:
        scores = pw.add(scores, pw.widen(bias))
    if mask:
        seen = _padding(mask, q.shape[0], k.shape[2])
        scores = pw.add(scores, pw.where(seen, constant(0, scores.dtype), mask_filter_value))
    if unidirectional:
        row, column = (Iota(scores.shape, dim) for dim in (2, 3))
        # A single query sees all keys, even those of another sequence.
        is_single = pw.eq(pw.cast(q.shape[2], DType.int64), 1)
        seen = pw.le(column, pw.add(row, earlier))
        scores = pw.where(seen if q.shape[2] == new[0].shape[2] else pw.either(seen, is_single), scores, -math.inf)
    return [_attend(scores, v), k, v]


_OPTIONS = "unidirectional scale mask_filter_value"


def projected_attention(
    projected: Node,
    mask: Node | None,
    past: Node | None,
    bias: Node | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    **options: float,
) -> list[Node]:
    """Attention, given the queries, the keys and the values side by side."""
    _refuse(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    parts = views.split(projected, 2, qkv_hidden_sizes or [projected.shape[2] // 3] * 3)
    earlier = [past and views.take_one(past, 0, at) for at in (0, 1)]
    result, k, v = _multi_head([split_heads(x, num_heads) for x in parts], earlier, mask, bias, **options)  # type: ignore[arg-type]
    return [result, indexing.stack([k, v], 0)] if k.shape == v.shape else [result]


PROJECTED = f"{_OPTIONS} num_heads qkv_hidden_sizes do_rotary past_present_share_buffer"


@lowers("com.microsoft.Attention", takes=PROJECTED, ignores="rotary_embedding_dim")
def _attention(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    _past_length: Node | None = None,
    **options: int,
) -> list[Node]:
    projected = linalg.linear(x, views.transpose(weight, 0, 1), bias)
    return projected_attention(projected, mask, past, attention_bias, **options)  # type: ignore[arg-type]


@lowers("com.microsoft.MultiHeadAttention", takes=_OPTIONS)
def _multi_head_attention(
    q: Node,
    k: Node | None = None,
    v: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    attention_bias: Node | None = None,
    past_k: Node | None = None,
    past_v: Node | None = None,
    past_length: Node | None = None,
    indirection: Node | None = None,
    *,
    num_heads: int,
    **options: int,
) -> list[Node]:
    _refuse(past_sequence_length=past_length, cache_indirection=indirection)
    parts: list[Node] = []
    for x in filter(None, (q, k, v)):  # Five dims hold several of the three, packed for each head.
        packed = range(x.shape[3]) if len(x.shape) == 5 else ()
        parts += [views.reshape(views.take_one(x, 3, at), (*x.shape[:2], -1)) for at in packed] or [x]
    if len(parts) != 3:
        raise ShapeError("it needs queries, keys and values")
    # Keys and values of four dims come from a cache, and have their bias already.
    biases = views.split(bias, 0, [width := parts[0].shape[2], width, bias.size - 2 * width]) if bias else [None] * 3
    heads = [
        x if len(x.shape) == 4 else split_heads(reductions.affine(x, None, own), num_heads)
        for x, own in zip(parts, biases, strict=True)
    ]
    return _multi_head(heads, (past_k, past_v), mask, attention_bias, **options)


def _rotated(x: Node, positions: Node, cos: Node, sin: Node, interleaved: int, width: int = 0) -> Node:
    """`x` is (batch, heads, length, features), and `positions` is (batch, length). The first `width` features turn."""
    half = width // 2 or cos.shape[1]
    cos, sin = (
        views.unsqueeze(pw.widen(resampling.take(views.narrow(y, 1, 0, half), 0, positions)), 1) for y in (cos, sin)
    )
    shape = (*x.shape[:3], 2 * half)
    *lead, feature = views.positions(shape)
    pair, side = (feature // 2, feature % 2) if interleaved else (feature % half, feature // half)
    partner = pair * 2 + 1 - side if interleaved else pair + (1 - side) * half
    row = lead[0] if cos.shape[0] != 1 else lead[0] * 0
    cos, sin = (views.view(y, shape, [row, lead[1] * 0, lead[2], pair]) for y in (cos, sin))
    own, other = (views.view(pw.widen(x), shape, [*lead, at]) for at in (feature, partner))
    is_first = pw.eq(views.view(Iota((2,), 0), shape, [side]), 0)
    turned = pw.cast(pw.add(pw.mul(own, cos), pw.mul(other, pw.where(is_first, pw.neg(sin), sin))), x.dtype)
    return indexing.concatenate([turned, views.narrow(x, 3, 2 * half, x.shape[3] - 2 * half)], 3)


@lowers("com.microsoft.RotaryEmbedding")
def _rotary_embedding(
    x: Node,
    positions: Node,
    cos: Node,
    sin: Node,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Node:
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    is_flat = len(x.shape) == 3
    if is_flat:
        x = split_heads(x, num_heads if rotary_embedding_dim else x.shape[2] // (2 * cos.shape[1]))
    if len(positions.shape) < 2:  # It is the position of the first token.
        positions = pw.add(Iota((1, x.shape[2]), 1), views.reshape(positions, ()))
    positions = views.broadcast(positions, (positions.shape[0], x.shape[2]))
    result = _rotated(x, positions, cos, sin, interleaved, rotary_embedding_dim)
    return merge_heads(result) if is_flat else result


def _cache(past: Node | None, new: Node, length: int, starts: Node) -> Node:
    """Each row's past up to its start, then `new`, and then zeros."""
    shape = views.resized(new.shape, 2, length)
    kept: Node = constant(0, new.dtype, shape)
    if past:
        padded = views.pad(past, [(0, length - past.shape[2]), (0, 0)])
        kept = pw.where(pw.lt(Iota(shape, 2), views.place(starts, shape, [0])), views.broadcast(padded, shape), 0)
    position = pw.add(Iota(new.shape, 2), views.place(starts, new.shape, [0]))
    return indexing.scatter(kept, "set", indexing.along(shape, 2, position), new)


@lowers("com.microsoft.GroupQueryAttention")
def _group_query_attention(
    op: Op,
    q: Node,
    k: Node | None,
    v: Node | None,
    past_k: Node | None,
    past_v: Node | None,
    lasts: Node,
    total: Node,
    cos: Node | None = None,
    sin: Node | None = None,
    positions: Node | None = None,
    bias: Node | None = None,
    sink: Node | None = None,
    k_scale: Node | None = None,
    v_scale: Node | None = None,
    q_norm: Node | None = None,
    k_norm: Node | None = None,
    query_lengths: Node | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> list[Node]:
    """`lasts` has each row's last position, and `total` the length of the longest row."""
    is_quantised = k_scale or v_scale or {k_quant_type, v_quant_type} != {"NONE"}
    _refuse(quantised_caches=is_quantised, query_seqlens=query_lengths)
    _refuse(qk_output=qk_output, sliding_window_cache=sliding_window_cache)
    if num_heads % kv_num_heads:
        raise ShapeError(f"{num_heads} heads of queries cannot share {kv_num_heads} heads of keys")
    if not k or not v:
        width = q.shape[2] // (num_heads + 2 * kv_num_heads)
        q, k, v = views.split(q, 2, [width * count for count in (num_heads, kv_num_heads, kv_num_heads)])
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    q, k = (
        reductions.rms_norm(x, (3,), gain, qk_norm_epsilon) if gain else x for x, gain in ((q, q_norm), (k, k_norm))
    )
    batch, _, count, _ = q.shape
    ends = pw.add(pw.cast(views.reshape(lasts, (batch,)), DType.int64), 1)
    starts = pw.relu(pw.sub(ends, count))  # A first prompt may be padded at its end, and then starts at 0 too.
    own = pw.add(Iota((batch, count), 1), views.unsqueeze(starts, 1))
    if do_rotary:
        if not cos or not sin:
            raise ShapeError("do_rotary needs cos_cache and sin_cache")
        q, k = (_rotated(x, positions or own, cos, sin, rotary_interleaved) for x in (q, k))
    [longest] = op.amounts(total)
    length = decided.size(decided.greatest(longest, past_k.shape[2] if past_k else 0))
    k, v = _cache(past_k, k, length, starts), _cache(past_v, v, length, starts)
    scores = linalg.attention_scores(q, k, None, False, scale or None)
    if softcap:
        scores = pw.mul(pw.tanh(pw.div(scores, softcap)), softcap)
    if bias:
        scores = pw.add(scores, pw.widen(views.pad(bias, [(0, length - bias.shape[3])])))
    column, row = Iota(scores.shape, 3), views.place(own, scores.shape, [0, 2])
    seen = pw.le(column, row) if causal else pw.lt(column, views.place(ends, scores.shape, [0]))
    if local_window_size >= 0:
        seen = pw.both(seen, pw.lt(pw.sub(row, local_window_size), column))
    sink = sink or (constant(0, scores.dtype) if smooth_softmax == 1 else None)
    return [_attend(pw.where(seen, scores, -math.inf), v, sink), k, v]
