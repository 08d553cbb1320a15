"""Rules for ATen's backward ops, where PyTorch's decomposition is missing or gives slow code. See `table.py`."""

from collections.abc import Sequence
from functools import partial
from math import pi, prod, sqrt
from typing import Any

from satura.composite import adaptive, convolution, indexing, linalg, norm_gradients, reductions, views
from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.frontends.torch.specs import Spec
from satura.frontends.torch.table import lowers
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Iota, Node, constant
from satura.ir.sizes import at_most

Sizes = Sequence[int]


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention(out: list[Spec], *args: Any, attn_mask: Node | None = None, scale: float | None = None) -> list[Node]:
    grad, q, k, v, result, logsumexp, _dropout_p, is_causal = args
    return linalg.attention_gradients(grad, q, k, v, result, logsumexp, attn_mask, is_causal, scale)


@lowers("convolution_backward")
def _convolution(out: list[Spec | None], grad: Node, x: Node, weight: Node, _: Any, *rest: Any) -> list[Node | None]:
    stride, padding, dilation, transposed, _, groups, wanted = rest
    along = convolution.windows(len(weight.shape) - 2, weight.shape[2:], stride, padding, dilation)
    if transposed:
        of_input = convolution.conv(grad, weight, None, along, groups)
        of_input = views.view(of_input, x.shape, views.positions(x.shape))
    else:
        of_input = convolution.conv_transpose(grad, weight, None, along, _left_over(x, grad, along), groups)
    of_weight = convolution.weight_gradient(*((grad, x) if transposed else (x, grad)), along, groups)
    of_bias = reductions.fold(grad, "add", (0, *range(2, len(grad.shape))))
    return _asked((of_input, of_weight, of_bias), wanted)


def _left_over(x: Node, grad: Node, along: Sequence[convolution.Window]) -> list[int]:
    """How far `x` reaches beyond its last window."""
    sizes = zip(x.shape[-len(along) :], grad.shape[-len(along) :], along, strict=True)
    return [length + 2 * w.padding - (count - 1) * w.stride - w.span for length, count, w in sizes]


def _avg_pool(
    rank: int, out: Spec, grad: Node, x: Node, kernel: Sizes, stride: Sizes, padding: Sizes, ceil: bool, *rest: Any
) -> Node:
    along = convolution.windows(rank, kernel, stride or kernel, padding)
    shares = convolution.per_element(pw.widen(grad), x.shape[-rank:], along, *rest)
    shares = views.reshape(shares, (prod(grad.shape[:-rank]), 1, *grad.shape[-rank:]))
    ones = constant(1, shares.dtype, (1, 1, *(window.size for window in along)))
    return views.reshape(convolution.conv_transpose(shares, ones, None, along, _left_over(x, grad, along)), x.shape)


def _max_pool(rank: int, out: Spec, grad: Node, x: Node, *rest: Any) -> Node:
    planes, count = prod(x.shape[:-rank]), prod(grad.shape[-rank:])
    grad, positions = (views.reshape(side, (planes, count)) for side in (grad, rest[-1]))
    zeros = constant(0, grad.dtype, (planes, prod(x.shape[-rank:])))
    return views.reshape(indexing.scatter(zeros, "add", indexing.along(zeros.shape, 1, positions), grad), x.shape)


def _adaptive_avg_pool(rank: int, out: Spec, grad: Node, x: Node) -> Node:
    return adaptive.avg_pool_gradient(grad, x.shape[-rank:])


for _rank in (2, 3):
    lowers(f"avg_pool{_rank}d_backward")(partial(_avg_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices_backward adaptive_max_pool{_rank}d_backward")(partial(_max_pool, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d_backward")(partial(_adaptive_avg_pool, _rank))


@lowers("embedding_dense_backward")
def _embedding(out: Spec, grad: Node, index: Node, rows: int, padding: int, by_frequency: bool) -> Node:
    index = pw.cast(index, DType.int64)

    def summed(updates: Node, width: int) -> Node:
        zeros = constant(0, updates.dtype, (rows, width))
        return indexing.scatter(zeros, "add", indexing.advanced(zeros.shape, [index]), updates)

    grad = pw.widen(grad)
    total = summed(grad if padding < 0 else pw.where(views.unsqueeze(pw.eq(index, padding), -1), 0, grad), out.shape[1])
    return pw.div(total, pw.maximum(summed(constant(1, grad.dtype), 1), 1)) if by_frequency else total


@lowers("nll_loss_backward nll_loss2d_backward")
def _nll_loss(
    out: Spec, grad: Node, x: Node, target: Node, weight: Node | None, reduction: int, ignored: int, total: Node
) -> Node:
    """It compares where PyTorch scatters, so that it can fuse with the softmax's gradient."""
    classes = min(len(x.shape) - 1, 1)
    shape = views.resized(x.shape, classes, 1)
    target = views.reshape(pw.cast(target, DType.int64), shape)
    grad = pw.neg(pw.widen(views.reshape(grad, shape if reduction == 0 else ())))
    grad = pw.div(grad, pw.widen(total)) if reduction == 1 else grad
    grad = grad if weight is None else pw.mul(grad, views.place(pw.widen(weight), x.shape, [classes]))
    # The forward op has checked the targets, and a vector compares twice as many of 32 bits.
    narrow = DType.int32 if at_most(x.shape[classes], 2**31 - 1) else DType.int64
    target = pw.cast(pw.where(pw.eq(target, ignored), -1, target), narrow)
    return pw.where(pw.eq(pw.cast(Iota(x.shape, classes), narrow), target), grad, 0)


@lowers("_softmax_backward_data")
def _softmax(out: Spec, grad: Node, result: Node, dim: int, _: Any) -> Node:
    result, over = pw.widen(result), views.axes(dim, len(grad.shape))
    terms = pw.mul(pw.widen(grad), result)
    return pw.sub(terms, pw.mul(result, reductions.broadcast_back(reductions.fold(terms, "add", over), terms, over)))


@lowers("_log_softmax_backward_data")
def _log_softmax(out: Spec, grad: Node, result: Node, dim: int, _: Any) -> Node:
    grad, over = pw.widen(grad), views.axes(dim, len(grad.shape))
    total = reductions.broadcast_back(reductions.fold(grad, "add", over), grad, over)
    return pw.sub(grad, pw.mul(pw.exp(pw.widen(result)), total))


@lowers("native_dropout_backward")
def _dropout(out: Spec, grad: Node, kept: Node, scale: float) -> Node:
    return pw.mul(grad, pw.mul(pw.cast(kept, grad.dtype), scale))


def _asked(gradients: Sequence[Node], wanted: Sequence[bool]) -> list[Node | None]:
    return [node if needed else None for node, needed in zip(gradients, wanted, strict=True)]


@lowers("native_layer_norm_backward")
def _layer_norm(out: list[Spec | None], grad: Node, x: Node, shape: Sizes, *rest: Any) -> list[Node | None]:
    mean, scale, weight, _, wanted = rest
    over = tuple(range(len(x.shape) - len(shape), len(x.shape)))
    mean, scale = (views.reshape(side, (*x.shape[: -len(shape)], *[1] * len(shape))) for side in (mean, scale))
    return _asked(norm_gradients.layer_norm(grad, x, over, mean, scale, weight), wanted)


@lowers("native_group_norm_backward")
def _group_norm(out: list[Spec | None], grad: Node, x: Node, *rest: Any) -> list[Node | None]:
    mean, scale, weight, *_, wanted = rest
    return _asked(norm_gradients.group_norm(grad, x, mean, scale, weight), wanted)


@lowers("slice_backward")
def _slice(out: Spec, grad: Node, _: Sizes, dim: int, start: int, end: int, step: int) -> Node:
    """As a padding, which a sum can leave out."""
    if step != 1 or not grad.size:
        raise UnsupportedError("a step or an empty slice")  # The decomposition takes those.
    dim = views.axis(dim, len(out.shape))
    before = views.sliced(out.shape[dim], start, end)[0]
    return views.pad(
        grad, [(before, out.shape[dim] - before - grad.shape[dim])] + [(0, 0)] * (len(out.shape) - dim - 1)
    )


# Tracing a decomposition takes a quarter of a second where sizes are symbolic, and every layer has one of these.
@lowers("gelu_backward")
def _gelu(out: Spec, grad: Node, x: Node, approximate: str = "none") -> Node:
    x = pw.widen(x)
    square = pw.mul(x, x)
    if approximate == "tanh":
        step = pw.tanh(pw.mul(pw.add(x, pw.mul(pw.mul(square, x), 0.044715)), sqrt(2 / pi)))
        bell = pw.mul(pw.sub(1, pw.mul(step, step)), pw.mul(pw.add(pw.mul(square, 3 * 0.044715), 1), sqrt(0.5 / pi)))
    else:
        step, bell = pw.unary("erf", pw.mul(x, sqrt(0.5))), pw.mul(pw.exp(pw.mul(square, -0.5)), sqrt(0.5 / pi))
    return pw.mul(pw.widen(grad), pw.add(pw.mul(pw.add(step, 1), 0.5), pw.mul(x, bell)))


@lowers("silu_backward")
def _silu(out: Spec, grad: Node, x: Node) -> Node:
    gate = pw.sigmoid(x := pw.widen(x))
    return pw.mul(pw.mul(pw.widen(grad), gate), pw.add(pw.mul(x, pw.sub(1, gate)), 1))
