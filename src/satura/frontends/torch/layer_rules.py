"""Rules that lower ATen's matrix products, attention, dropout, convolutions and pools to primitives. See `table.py`."""

import math
from collections.abc import Sequence
from functools import partial
from string import ascii_lowercase
from typing import Any

from satura.composite import adaptive, convolution, indexing, linalg, reductions, sorting, views
from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.frontends.torch.specs import Spec
from satura.frontends.torch.table import lowers
from satura.ir.graph.nodes import Iota, Node, Shape, constant

Sizes = Sequence[int]

lowers("matmul mv dot vdot")(lambda out, x, y: linalg.matmul(x, y))
lowers("linear")(lambda out, x, weight, bias=None: linalg.linear(x, weight, bias))
lowers("einsum")(lambda out, equation, operands, path=None: linalg.einsum(equation, *operands))
lowers("_int_mm")(lambda out, x, y: linalg.matmul(pw.cast(x, out.dtype), pw.cast(y, out.dtype)))
lowers("_cdist_forward")(lambda out, x, y, order, mode: linalg.distances(x, y, order))
lowers("_euclidean_dist")(lambda out, x, y: linalg.distances(x, y))


@lowers("_weight_int8pack_mm")
def _scaled_bytes(out: Spec, x: Node, weight: Node, scales: Node) -> Node:
    x = pw.widen(x)
    return pw.cast(pw.mul(linalg.linear(x, pw.cast(weight, x.dtype), None), pw.widen(scales)), out.dtype)


@lowers("mm.default bmm.default")
def _product(out: Spec, x: Node, y: Node, viewed_as: Shape | None = None) -> Node:
    """PyTorch merges leading dims for a product and splits them after it. `viewed_as` undoes both."""
    return views.reshape(linalg.matmul(x, y, viewed_as), out.shape)


@lowers("addmm.default baddbmm.default addmv")
def _biased_product(
    out: Spec, bias: Node, x: Node, y: Node, beta: float = 1, alpha: float = 1, viewed_as: Shape | None = None
) -> Node:
    result = pw.mul(linalg.matmul(pw.widen(x), pw.widen(y), viewed_as), alpha)
    if beta != 0:  # A zero beta drops the bias, NaN and all.
        result = pw.add(result, views.reshape(views.broadcast(pw.mul(pw.widen(bias), beta), out.shape), result.shape))
    return views.reshape(pw.cast(result, out.dtype), out.shape)


@lowers("addbmm")
def _summed_products(out: Spec, bias: Node, x: Node, y: Node, beta: float = 1, alpha: float = 1) -> Node:
    inner = x.shape[0] * x.shape[2]
    x, y = views.reshape(views.transpose(x, 0, 1), (x.shape[1], inner)), views.reshape(y, (inner, y.shape[2]))
    return _biased_product(out, bias, x, y, beta, alpha)


@lowers("_trilinear")
def _trilinear(out: Spec, *args: Any) -> Node:
    """The arguments are three tensors, the dims that each lacks, and the dims to sum over."""
    rank = len(args[0].shape) + len(args[3])
    terms = ["".join(ascii_lowercase[n] for n in range(rank) if n not in views.axes(over, rank)) for over in args[3:7]]
    return linalg.einsum(f"{','.join(terms[:3])}->{terms[3]}", *args[:3])


@lowers("_pdist_forward")
def _pairwise_distances(out: Spec, x: Node, order: float = 2) -> Node:
    """The upper triangle of all distances, row by row."""
    count, place = x.shape[0], Iota(out.shape, 0)

    def start(row: Node) -> Node:
        return pw.binary("shr", pw.mul(row, pw.sub(2 * count - 1, row)), 1)

    row = pw.sub(sorting.search_sorted(start(Iota((count,), 0)), place, right=True), 1)
    return indexing.gather(linalg.distances(x, x, order), (row, pw.add(pw.sub(place, start(row)), pw.add(row, 1))))


@lowers("native_dropout")
def _dropout(out: list[Spec], x: Node, p: float, train: bool | None, kept: Node | None = None) -> list[Node]:
    """`kept` is the mask, which PyTorch's generator has drawn."""
    if train is False:
        return [x, constant(True, out[1].dtype, x.shape)]
    if p == 1:
        return [pw.mul(x, 0), constant(False, out[1].dtype, x.shape)]
    if kept is None:
        raise UnsupportedError("random numbers")
    return [pw.mul(x, pw.mul(pw.cast(kept, x.dtype), 1 / (1 - p))), kept]


@lowers("scaled_dot_product_attention satura::attention")
def _attention(
    out: Spec,
    q: Node,
    k: Node,
    v: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Node:
    if dropout_p:
        raise UnsupportedError("attention with dropout")
    return linalg.attention(q, k, v, attn_mask, is_causal, scale)


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    out: list[Spec],
    q: Node,
    k: Node,
    v: Node,
    dropout_p: float = 0,
    is_causal: bool = False,
    attn_mask: Node | None = None,
    scale: float | None = None,
) -> list[Node]:
    total = reductions.logsumexp(linalg.attention_scores(q, k, attn_mask, is_causal, scale), (len(q.shape) - 1,))
    result = _attention(out[0], q, k, v, attn_mask, dropout_p, is_causal, scale)
    return [result, pw.where(pw.eq(total, -math.inf), 0, total)]


def _multi_head(
    sides: Sequence[Node], heads: int, weights: Sequence[Node], mask: Node | None, mask_type: int | None
) -> tuple[Node, Node]:
    """The result and the attention weights. A mask is nonzero where a key is hidden; type 1 is (batch, key)."""
    matrices, biases = (views.split(packed, 0, [packed.shape[0] // 3] * 3) for packed in weights[:2])
    q, k, v = (
        views.transpose(views.reshape(linalg.linear(x, matrix, bias), (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)
        for x, matrix, bias in zip(sides, matrices, biases, strict=True)
    )
    scores = pw.mul(linalg.matmul(q, views.transpose(k, 2, 3)), q.shape[3] ** -0.5)
    if mask is not None:
        scores = pw.where(views.place(mask, scores.shape, [0, 3]) if mask_type == 1 else mask, -math.inf, scores)
    shares = reductions.softmax(scores, (3,))
    joined = views.reshape(views.transpose(linalg.matmul(shares, v), 1, 2), sides[0].shape)
    return linalg.linear(joined, *weights[2:]), shares


@lowers("_native_multi_head_attention")
def _multi_head_attention(out: list[Spec], q: Node, k: Node, v: Node, _: int, heads: int, *rest: Any) -> list[Any]:
    defaults: tuple[Any, ...] = (None, True, True, None)
    mask, need_weights, average, mask_type = rest[4:] + defaults[len(rest) - 4 :]
    result, shares = _multi_head((q, k, v), heads, rest[:4], mask, mask_type)
    return [result, (reductions.mean(shares, (1,)) if average else shares) if need_weights else None]


@lowers("_transformer_encoder_layer_fwd")
def _encoder_layer(out: Spec, x: Node, _: int, heads: int, *rest: Any) -> Node:
    """What `nn.TransformerEncoderLayer` calls in inference."""
    use_gelu, norm_first, eps = rest[4:7]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Node) -> Node:
        return _multi_head((x, x, x), heads, rest[:4], mask, mask_type)[0]

    def feed(x: Node) -> Node:
        hidden = linalg.linear(x, *rest[11:13])
        return linalg.linear(pw.gelu(hidden) if use_gelu else pw.relu(hidden), *rest[13:15])

    for block, (weight, bias) in ((attend, rest[7:9]), (feed, rest[9:11])):
        norm = partial(reductions.layer_norm, over=(2,), weight=weight, bias=bias, eps=eps)
        x = pw.add(x, block(norm(x))) if norm_first else norm(pw.add(x, block(x)))
    return x


@lowers("convolution")
def _convolution(out: Spec, x: Node, weight: Node, bias: Node | None, *rest: Any) -> Node:
    stride, padding, dilation, transposed, extra, groups = rest
    rank = len(weight.shape) - 2
    along = convolution.windows(rank, weight.shape[2:], stride, padding, dilation)
    if transposed:
        return convolution.conv_transpose(x, weight, bias, along, convolution.per_dim(extra, rank), groups)
    return convolution.conv(x, weight, bias, along, groups)


def _max_pool(
    rank: int,
    out: list[Spec],
    x: Node,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil: bool = False,
) -> list[Node]:
    along = convolution.windows(rank, kernel, stride or kernel, padding, dilation)
    return [convolution.max_pool(x, along, ceil), convolution.max_pool_positions(x, along, ceil)]


def _avg_pool(
    rank: int, out: Spec, x: Node, kernel: Sizes, stride: Sizes = (), padding: Sizes = (0,), *rest: Any
) -> Node:
    return convolution.avg_pool(x, convolution.windows(rank, kernel, stride or kernel, padding), *rest)


lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d")(lambda out, x, counts: adaptive.avg_pool(x, counts))
lowers("adaptive_max_pool2d adaptive_max_pool3d")(lambda out, x, counts: adaptive.max_pool(x, counts))

for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_avg_pool, _rank))
