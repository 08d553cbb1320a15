"""Lowering rules for ONNX Runtime's ops on quantised tensors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from satura.composite import indexing, linalg, reductions, resampling, views
from satura.composite import pointwise as pw
from satura.errors import ShapeError, UnsupportedError
from satura.frontends.onnx.contrib.attention_rules import PROJECTED, projected_attention
from satura.frontends.onnx.element_types import Coded
from satura.frontends.onnx.recurrent_rules import recurrent_layer
from satura.frontends.onnx.table import Op, lowers
from satura.frontends.onnx.window_rules import GEOMETRY
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Cast, Iota, Node, constant

_INT8 = 4  # the `accuracy_level` at which a model lets its activations be rounded to int8


def _unpacked(x: Node, bits: int, count: int) -> Node:
    """The first `count` numbers along the last dim, as int32. Each byte has several, from its low bits up."""
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"bits can be 2, 4 or 8, but not {bits}")
    shape = (*x.shape, 8 // bits)
    shifts = pw.mul(pw.cast(Iota(shape, len(x.shape)), DType.int32), bits)
    numbers = pw.both(pw.binary("shr", views.unsqueeze(pw.cast(x, DType.int32), -1), shifts), (1 << bits) - 1)
    if count > x.shape[-1] * shape[-1]:
        raise ShapeError(f"shape {x.shape} does not hold rows of {count} numbers of {bits} bits")
    return views.narrow(views.reshape(numbers, (*x.shape[:-1], x.shape[-1] * shape[-1])), len(x.shape) - 1, 0, count)


def _in_bytes(x: Node, steps: Node, scales: Node, block: int) -> Node:
    """The product with weights of int8, for which each block of `x` is rounded to int8 too."""
    (count, blocks), rows = scales.shape, x.shape[:-1]
    x = views.reshape(x, (*rows, blocks, block))
    peak = reductions.fold_last(pw.absolute(x), "max", 1)
    whole = pw.unary("round", pw.mul(x, views.unsqueeze(pw.where(pw.lt(2.0**-120, peak), pw.div(127, peak), 0), -1)))
    whole = pw.cast(pw.cast(whole, DType.int8), DType.int32)
    sums = linalg.einsum("...kl,jkl->...jk", whole, views.reshape(pw.cast(steps, DType.int32), (count, blocks, block)))
    factors = pw.mul(views.unsqueeze(pw.div(peak, 127), -2), scales)
    return reductions.fold_last(pw.mul(pw.cast(sums, DType.float32), factors), "add", 1)


@lowers("com.microsoft.MatMulNBits")
def _narrow_matmul(
    x: Node,
    packed: Node,
    scales: Node,
    zeros: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    *,
    _k: int,
    _n: int,
    block_size: int,
    bits: int = 4,
    weight_prepacked: int = 0,
    accuracy_level: int = 0,
) -> Node:
    if weight_prepacked:
        raise UnsupportedError("its weights are packed for one kind of GPU")
    blocks = -(-_k // block_size)
    if zeros and not zeros.dtype.is_float:
        zeros = _unpacked(views.reshape(zeros, (_n, -1)), bits, blocks)

    def for_each_column(x: Node) -> Node:
        x = views.reshape(x, (_n, blocks))
        if groups:
            return resampling.take(x, 1, pw.cast(views.narrow(groups, 0, 0, _k), DType.int64))
        return views.narrow(views.repeat_each(x, 1, block_size), 1, 0, _k)

    steps, zero = (
        _unpacked(views.reshape(packed, (_n, -1)), bits, _k),
        for_each_column(zeros) if zeros else 1 << (bits - 1),
    )
    if zeros and (zeros.dtype.is_float or bits == 8):
        steps = pw.sub(pw.cast(steps, DType.float32), pw.cast(zero, DType.float32))
    else:
        # Each gets a byte of its own, once. Unpacking in the product would cut its sum into runs of two terms.
        steps = Cast(pw.cast(pw.sub(steps, zero), DType.int8), DType.int8)
    scales = pw.widen(scales)
    if accuracy_level == _INT8 and steps.dtype is DType.int8 and not groups and _k % block_size == 0:
        total = _in_bytes(pw.widen(x), steps, views.reshape(scales, (_n, blocks)), block_size)
    else:
        total = linalg.linear(pw.widen(x), pw.mul(pw.cast(steps, DType.float32), for_each_column(scales)))
    return pw.cast(reductions.affine(total, None, bias), x.dtype)


@lowers("com.microsoft.GatherBlockQuantized")
def _narrow_gather(
    data: Node | Coded,
    index: Node,
    scales: Node,
    zeros: Node | Coded | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    """Rows are looked up and then unpacked, so that the table stays narrow."""
    rank = len(scales.shape)
    dim, along = views.axis(gather_axis, rank), views.axis(quantize_axis, rank)
    if dim == along or not block_size:
        raise UnsupportedError("it is supported only for blocks that lie across the dim that it gathers along")
    length, along = scales.shape[dim], along + (len(index.shape) - 1) * (along > dim)
    index = indexing.wrap(index, length)
    inside = resampling.clamped(index, length)

    def rows(x: Node | Coded, count: int | None = None) -> Node:
        if isinstance(x, Coded):
            return pw.cast(x.coding.decode(resampling.take(x.bits, dim, inside)), DType.float32)
        taken = resampling.take(x, dim, inside)
        return pw.cast(_unpacked(taken, bits, count or x.shape[-1] * 8 // bits), DType.float32)

    steps, scale = rows(data), pw.widen(resampling.take(scales, dim, inside))
    zero = (
        rows(zeros, scale.shape[-1])
        if zeros
        else constant(0 if isinstance(data, Coded) else 1 << (bits - 1), steps.dtype, scale.shape)
    )
    zero, scale = (
        views.narrow(views.repeat_each(x, along, block_size), along, 0, steps.shape[along]) for x in (zero, scale)
    )
    exists = views.place(pw.eq(index, inside), steps.shape, range(dim, dim + len(index.shape)))
    return pw.cast(pw.where(exists, pw.mul(pw.sub(steps, zero), scale), 0), scales.dtype)


@lowers("com.microsoft.QuantizeLinear com.microsoft.DequantizeLinear", takes="axis")
def _linear(op: Op, *inputs: Node | Coded | None, **attributes: int) -> list[Node]:
    return op.standard(op.name, *inputs, **attributes)


@lowers("com.microsoft.MatMulIntegerToFloat")
def _scaled_product(
    op: Op,
    x: Node,
    y: Node,
    x_scale: Node,
    y_scale: Node,
    x_zero: Node | None = None,
    y_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    [total] = op.standard("MatMulInteger", x, y, x_zero, y_zero)
    scaled = pw.mul(pw.cast(total, DType.float32), pw.mul(pw.widen(x_scale), pw.widen(y_scale)))
    return pw.cast(reductions.affine(scaled, None, bias), x_scale.dtype)


@lowers("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_product(
    op: Op, x: Node, y: Node, y_scale: Node, y_zero: Node | None = None, bias: Node | None = None
) -> Node:
    whole, scale, zero = op.standard("DynamicQuantizeLinear", x, outputs=3)
    return _scaled_product(op, whole, y, scale, y_scale, zero, y_zero, bias)


_OF_LSTM = "activations activation_alpha activation_beta clip input_forget"


@lowers("com.microsoft.DynamicQuantizeLSTM", takes=_OF_LSTM, ignores="hidden_size")
def _lstm(op: Op, x: Node, *inputs: Any, direction: str = "forward", **attributes: Any) -> list[Node]:
    """The input is quantised as a whole, and `h` at each step. The weights are transposed, and scales come last."""
    weights, optional, scaling = inputs[:2], inputs[2:7], inputs[7:]

    def product(x: Node, which: int, n: int) -> Node:
        return _dynamic_product(op, x, *(views.take_one(y, 0, n) for y in (weights[which], *scaling[2 * which :][:2])))

    given = (views.transpose(y, 1, 2) for y in weights)
    return recurrent_layer(
        replace(op, name="LSTM"), x, *given, *optional, direction=direction, product=product, **attributes
    )


@lowers("com.microsoft.QAttention", takes=PROJECTED)
def _attention(
    op: Op,
    x: Node,
    weight: Node,
    bias: Node,
    x_scale: Node,
    weight_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    past: Node | None = None,
    **options: Any,
) -> list[Node]:
    projected = _scaled_product(op, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    return projected_attention(projected, mask, past, **options)


def _quantised(op: Op, x: Node, scale: Node, zero: Node | None, like: Node) -> list[Node]:
    return op.standard("QuantizeLinear", x, scale, zero or constant(0, like.dtype))


@lowers("com.microsoft.QGemm")
def _gemm(
    op: Op,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    y: Node,
    y_scale: Node,
    y_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
    *,
    alpha: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
) -> list[Node]:
    x, y = (views.transpose(side, 0, 1) if flag else side for side, flag in ((x, trans_a), (y, trans_b)))
    total = reductions.affine(op.standard("MatMulInteger", x, y, x_zero, y_zero)[0], None, bias)
    result = pw.mul(pw.cast(total, DType.float32), pw.mul(pw.mul(x_scale, y_scale), alpha))
    return _quantised(op, result, scale, zero, x) if scale else [result]


def _dequantised(op: Op, inputs: Sequence[Any]) -> list[Node]:
    """The floats of inputs that come in threes: a tensor, its scale and its zero point."""
    return [op.standard("DequantizeLinear", *inputs[at : at + 3])[0] for at in range(0, len(inputs), 3)]


_ON_FLOATS = "Add Mul Sigmoid LeakyRelu Softmax AveragePool GlobalAveragePool"


@lowers(
    " ".join(f"com.microsoft.QLinear{x}" for x in _ON_FLOATS.split()), takes=f"{GEOMETRY} alpha axis count_include_pad"
)
def _on_floats(op: Op, *inputs: Any, channels_last: int = 0, opset: int = 13, **attributes: Any) -> list[Node]:
    """ONNX's op of the same name, between a dequantisation and a quantisation."""
    count = 3 * ((len(inputs) - 1) // 3)
    floats, scale, zero = _dequantised(op, inputs[:count]), inputs[count], (*inputs, None)[count + 1]
    shape = floats[0].shape
    if channels_last:
        floats = [views.permute(floats[0], (0, -1, *range(1, len(shape) - 1)))]
    if opset < 13:  # Such a Softmax runs over all dims from its axis on.
        floats = [views.reshape(floats[0], (*shape[: attributes.pop("axis", -1)], -1))]
    [result] = op.standard(op.name.removeprefix("QLinear"), *floats, **attributes)
    result = views.reshape(result, shape) if opset < 13 else result
    result = views.permute(result, (0, *range(2, len(shape)), 1)) if channels_last else result
    return _quantised(op, result, scale, zero, inputs[0])


@lowers("com.microsoft.QLinearConcat")
def _concat(op: Op, scale: Node, zero: Node, *inputs: Node, axis: int) -> list[Node]:
    return _quantised(op, op.standard("Concat", *_dequantised(op, inputs), axis=axis)[0], scale, zero, zero)


@lowers("com.microsoft.QLinearWhere")
def _where(op: Op, condition: Node, *inputs: Node) -> list[Node]:
    *sides, scale, zero = inputs
    return _quantised(op, pw.where(condition, *_dequantised(op, sides)), scale, zero, zero)
