"""Lowering rules for ONNX's linear quantisation and its products in int32. `lowering.py` finds them in the table."""

from typing import Any

import numpy as np

from satura.composite import linalg, views
from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.frontends.onnx.table import element_type, lowers
from satura.frontends.onnx.window_rules import GEOMETRY, conv
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node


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


def _centred(x: Node, zero: Node | None, axis: int, block: int = 0) -> Node:
    """`x` less its zero point, in int32."""
    x = pw.cast(x, DType.int32)
    if zero is None:
        return x
    zero = pw.cast(zero, DType.int32)
    return pw.sub(x, zero if len(zero.shape) > 1 and not block else expanded(zero, x, axis, block))


def _saturated(x: Node, zero: Node | None, dtype: DType) -> Node:
    if not dtype.is_integer:
        raise UnsupportedError(f"quantising to {dtype.name} is not supported")
    whole, bounds = pw.unary("round", pw.widen(x)), np.iinfo(dtype.numpy)
    return pw.cast(pw.clamp(pw.add(whole, pw.cast(zero or 0, whole.dtype)), bounds.min, bounds.max), dtype)


@lowers("QuantizeLinear", ignores="saturate")
def _quantise(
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
    exact = element_type(precision) if precision else scale.dtype if scale.dtype.is_float else DType.float64
    scaled = pw.div(pw.cast(x, exact), pw.cast(expanded(scale, x, axis, block_size), exact))
    return _saturated(scaled, zero and expanded(zero, x, axis, block_size), dtype)


@lowers("DequantizeLinear")
def _dequantise(
    x: Node, scale: Node, zero: Node | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Node:
    whole = pw.cast(_centred(x, zero, axis, block_size), DType.float32)
    result = pw.mul(whole, pw.widen(expanded(scale, x, axis, block_size)))
    return pw.cast(result, element_type(output_dtype) if output_dtype else scale.dtype)


@lowers("MatMulInteger")
def _integer_matmul(x: Node, y: Node, x_zero: Node | None = None, y_zero: Node | None = None) -> Node:
    return linalg.matmul(_centred(x, x_zero, -2), _centred(y, y_zero, -1))


@lowers("ConvInteger", takes=f"{GEOMETRY} group")
def _integer_conv(
    x: Node, weight: Node, x_zero: Node | None = None, weight_zero: Node | None = None, **attributes: Any
) -> Node:
    return conv(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), **attributes)


def _requantised(total: Node, x_scale: Node, y_scale: Node, scale: Node, zero: Node) -> Node:
    factor = pw.div(pw.mul(pw.widen(x_scale), pw.widen(y_scale)), pw.widen(scale))
    return _saturated(pw.mul(pw.cast(total, DType.float32), factor), zero, zero.dtype)


@lowers("QLinearMatMul")
def _quantised_matmul(
    x: Node, x_scale: Node, x_zero: Node, y: Node, y_scale: Node, y_zero: Node, scale: Node, zero: Node
) -> Node:
    total = _integer_matmul(x, y, x_zero, y_zero)
    rows, columns, scale, zero = (
        each if len(each.shape) > 1 else expanded(each, total, axis)
        for each, axis in ((x_scale, -2), (y_scale, -1), (scale, -2), (zero, -2))
    )
    return _requantised(total, rows, columns, scale, zero)


@lowers("QLinearConv", takes=f"{GEOMETRY} group")
def _quantised_conv(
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
    total = _integer_conv(x, weight, x_zero, weight_zero, bias=bias, **attributes)
    return _requantised(total, *(expanded(each, total, 1) for each in (x_scale, weight_scale, scale, zero)))
