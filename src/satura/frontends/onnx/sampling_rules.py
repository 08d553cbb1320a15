"""Lowering rules for ONNX's GridSample, DFT and STFT. `lowering.py` finds them in the table."""

import math
from functools import partial

from satura.composite import linalg, resampling, views
from satura.composite import pointwise as pw
from satura.errors import ShapeError, UnsupportedError
from satura.frontends.onnx import limits
from satura.frontends.onnx.pointwise_rules import as_float
from satura.frontends.onnx.table import Op, choose, lowers
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Iota, Node


@lowers("GridSample")
def _grid_sample(op: Op, x: Node, grid: Node, *, align_corners: int, mode: str, padding_mode: str) -> Node:
    count = choose("mode", mode, {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4})
    reflection = resampling.reflected if align_corners else resampling.mirrored
    borders = {"zeros": None, "border": resampling.clamped, "reflection": reflection}
    border = choose("padding_mode", padding_mode, borders)
    locate = partial(resampling.grid_point, align_corners=bool(align_corners))
    return pw.cast(resampling.sampled(x if count == 1 else pw.widen(as_float(x)), grid, locate, count, border), x.dtype)


def _fourier(x: Node, length: int, onesided: int) -> Node:
    """The DFT of `x`, of shape (..., time, real and imaginary part), as a product with a table of cosines."""
    (time, parts), frequencies = x.shape[-2:], length // 2 + 1 if onesided else length
    if parts not in (1, 2):
        raise ShapeError(f"the last dim holds a real or a complex number, so it cannot have size {parts}")
    limits.check_evaluated(frequencies * time)
    shape = (frequencies, 2, time, parts)
    # The unit of angle is a quarter turn over `length`. A sine is then a cosine that is shifted by `length` units.
    phase = pw.mul(pw.mul(Iota(shape, 0), Iota(shape, 2)), -4)
    angle = resampling.wrapped(pw.add(phase, pw.mul(pw.sub(Iota(shape, 3), Iota(shape, 1)), length)), 4 * length)
    table = pw.unary("cos", pw.mul(pw.cast(angle, DType.float64), math.pi / 2 / length))
    return linalg.einsum("...tp,fqtp->...fq", pw.cast(x, DType.float64), table)


@lowers("DFT")
def _dft(
    op: Op, x: Node, size: Node | None = None, axis: Node | int | None = None, *, inverse: int, onesided: int
) -> Node:
    if inverse:
        raise UnsupportedError("the inverse transform is not supported")
    dim = views.axis(op.number(-2 if axis is None else axis), len(x.shape))
    length = op.number(size or x.shape[dim])
    signal = views.transpose(views.take_range(x, dim, range(min(length, x.shape[dim]))), dim, -2)
    return pw.cast(views.transpose(_fourier(signal, length, onesided), dim, -2), x.dtype)


@lowers("STFT")
def _stft(op: Op, x: Node, step: Node, window: Node | None = None, size: Node | None = None, *, onesided: int) -> Node:
    x = x if len(x.shape) != 2 else views.unsqueeze(x, 2)  # ONNX Runtime takes a real signal without its last dim.
    length = op.number(size or (window.size if window else x.shape[1]))
    frames = views.unfold(pw.widen(x), 1, length, op.number(step))
    frames = views.transpose(pw.mul(frames, pw.widen(window)) if window else frames, -1, -2)
    return pw.cast(_fourier(frames, length, onesided), x.dtype)
