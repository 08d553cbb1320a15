"""Lowering rules for ONNX's linear quantisation and its products in int32. `lowering.py` finds them in the table."""

from typing import Any

import numpy as np

from satura.composite import linalg, views
from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.frontends.onnx.table import Op, element_type, lowers
from satura.frontends.onnx.window_rules import GEOMETRY, conv
from satura.ir.dtypes import DType
from satura.ir.functions import SEVEN_BITS
from satura.ir.graph.nodes import Binary, Node, Reduce, behind_views


def expanded(parameter: Node, x: Node, axis: int, block: int = 0) -> Node:
    """A per-tensor, per-axis or per-block scale or zero point, in a shape that broadcasts against `x`."""
    if parameter.size == 1:
        return views.reshape(parameter, ())
    dim = views.axis(axis, len(x.shape))
    if not block:
        return views.place(views.broadcast(parameter, x.shape[dim : dim + 1]), x.shape, [dim])
    index = views.positions(x.shape)
    index[dim] //= block
    blocks = views.broadcast(parameter, views.resized(x.shape, dim, -(-x.shape[dim] // block)))
    return views.view(blocks, x.shape, index)


def _zero_point(op: Op, zero: Node | None) -> Node | None:
    """None if it is known to be all zeros, as that of weights mostly is."""
    values = None if zero is None else op.constants.stored(zero)
    return None if zero is None or (values is not None and not values.any()) else op.constants.as_weight(zero)


def _centred(op: Op, x: Node, zero: Node | None, axis: int, block: int = 0) -> Node:
    """`x` less its zero point, in int32."""
    # Many files keep their weights to seven bits, for an instruction that saturates. This clamp is the proof of it.
    values = op.constants.stored(x) if x.dtype is DType.int8 and x.size > 1 else None
    if values is not None and values.min() >= -SEVEN_BITS and values.max() <= SEVEN_BITS:
        x = pw.clamp(x, -SEVEN_BITS, SEVEN_BITS)
    x = pw.cast(x, DType.int32)
    if (zero := _zero_point(op, zero)) is None:
        return x
    zero = pw.cast(zero, DType.int32)
    return pw.sub(x, zero if len(zero.shape) > 1 and not block else expanded(zero, x, axis, block))


def _saturated(x: Node, zero: Node | None, dtype: DType) -> Node:
    if not dtype.is_integer:
        raise UnsupportedError(f"quantising to {dtype.name} is not supported")
    # Rounding comes last, where it is one instruction with the conversion.
    x, bounds = pw.widen(x), np.iinfo(dtype.numpy)
    shift = pw.cast(zero or 0, DType.int64 if dtype.itemsize > 2 else DType.int32)
    low, high = (pw.cast(pw.sub(end, shift), x.dtype) for end in (bounds.min, bounds.max))
    return pw.cast(pw.add(pw.cast(pw.unary("round", pw.clamp(x, low, high)), shift.dtype), shift), dtype)


def _is_scaled_sum(x: Node, depth: int = 4) -> bool:
    """Whether it is a sum of float products, perhaps with a bias or a clamp. The order of the terms decides its last
    bit anyway, so a reciprocal may be moved across it, which saves a slow division."""
    match behind_views(x):
        case Reduce("add", Binary("mul")) as total:
            return total.dtype is DType.float32
        case Binary("add" | "mul" | "max" | "min", a, b) if depth:
            return _is_scaled_sum(a, depth - 1) or _is_scaled_sum(b, depth - 1)
    return False


@lowers("QuantizeLinear", ignores="saturate")
def _quantise(
    op: Op,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
) -> Node:
    dtype = zero.dtype if zero else element_type(output_dtype) if output_dtype else DType.uint8
    scale, zero = op.constants.as_weight(scale), _zero_point(op, zero)
    exact = element_type(precision) if precision else scale.dtype if scale.dtype.is_float else DType.float64
    if exact is DType.float32 and _is_scaled_sum(x) and not op.constants.depends_on_data(scale):
        scaled = pw.mul(pw.cast(x, exact), expanded(pw.recip(pw.cast(scale, exact)), x, axis, block_size))
    else:
        scaled = pw.div(pw.cast(x, exact), pw.cast(expanded(scale, x, axis, block_size), exact))
    return _saturated(scaled, zero and expanded(zero, x, axis, block_size), dtype)


@lowers("DequantizeLinear")
def _dequantise(
    op: Op, x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Node:
    scale = op.constants.as_weight(scale)
    whole = pw.cast(_centred(op, x, zero, axis, block_size), DType.float32)
    result = pw.mul(whole, pw.widen(expanded(scale, x, axis, block_size)))
    return pw.cast(result, element_type(output_dtype) if output_dtype else scale.dtype)


@lowers("MatMulInteger")
def _integer_matmul(op: Op, x: Node, y: Node, x_zero: Node | None = None, y_zero: Node | None = None) -> Node:
    return linalg.matmul(_centred(op, x, x_zero, -2), _centred(op, y, y_zero, -1))


@lowers("ConvInteger", takes=f"{GEOMETRY} group")
def _integer_conv(
    op: Op, x: Node, weight: Node, x_zero: Node | None = None, weight_zero: Node | None = None, **attributes: Any
) -> Node:
    return conv(_centred(op, x, x_zero, 1), _centred(op, weight, weight_zero, 0), **attributes)


def _requantised(total: Node, x_scale: Node, y_scale: Node, scale: Node, zero: Node) -> Node:
    factor = pw.div(pw.mul(pw.widen(x_scale), pw.widen(y_scale)), pw.widen(scale))
    return _saturated(pw.mul(pw.cast(total, DType.float32), factor), zero, zero.dtype)


@lowers("QLinearMatMul")
def _quantised_matmul(
    op: Op, x: Node, x_scale: Node, x_zero: Node, y: Node, y_scale: Node, y_zero: Node, scale: Node, zero: Node
) -> Node:
    total = _integer_matmul(op, x, y, x_zero, y_zero)
    rows, columns, scale, zero = (
        each if len(each.shape) > 1 else expanded(op.constants.as_weight(each), total, axis)
        for each, axis in ((x_scale, -2), (y_scale, -1), (scale, -2), (zero, -2))
    )
    return _requantised(total, rows, columns, scale, zero)


@lowers("QLinearConv", takes=f"{GEOMETRY} group")
def _quantised_conv(
    op: Op,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    weight: Node,
    weight_scale: Node,
    weight_zero: Node,
    scale: Node,
    zero: Node,
    bias: Node | None = None,
    **attributes: Any,
) -> Node:
    total = _integer_conv(op, x, weight, x_zero, weight_zero, bias=bias, **attributes)
    parameters = map(op.constants.as_weight, (x_scale, weight_scale, scale, zero))
    return _requantised(total, *(expanded(each, total, 1) for each in parameters))
