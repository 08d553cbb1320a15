"""Lowering rules for ONNX's GridSample, RoiAlign, DFT and STFT. `lowering.py` finds them in the table."""

import math
from functools import partial

from satura.composite import indexing, linalg, reductions, resampling, views
from satura.composite import pointwise as pw
from satura.errors import ShapeError, UnsupportedError
from satura.frontends.onnx import limits
from satura.frontends.onnx.pointwise_rules import as_float
from satura.frontends.onnx.table import Op, choose, lowers
from satura.ir.dtypes import DType
from satura.ir.graph import decided
from satura.ir.graph.decided import Data
from satura.ir.graph.nodes import Cast, Iota, Node, constant


@lowers("GridSample")
def _grid_sample(op: Op, x: Node, grid: Node, *, align_corners: int, mode: str, padding_mode: str) -> Node:
    count = choose("mode", mode, {"nearest": 1, "linear": 2, "bilinear": 2, "cubic": 4, "bicubic": 4})
    reflection = resampling.reflected if align_corners else resampling.mirrored
    borders = {"zeros": None, "border": resampling.clamped, "reflection": reflection}
    border = choose("padding_mode", padding_mode, borders)
    locate = partial(resampling.grid_point, align_corners=bool(align_corners))
    return pw.cast(resampling.sampled(x if count == 1 else pw.widen(as_float(x)), grid, locate, count, border), x.dtype)


def _bin_taps(low: Node, high: Node, bins: int, ratio: int, length: int) -> tuple[Node, Node, Node]:
    """Along one axis: each tap's position and weight, as (region, bin, tap), and each region's count of taps."""
    width = pw.div(pw.sub(high, low), bins)
    counts = constant(ratio, low.dtype, low.shape) if ratio else pw.relu(pw.unary("ceil", width))
    most = ratio or decided.size(
        Data(pw.maximum(pw.cast(reductions.fold(pw.minimum(counts, 2.0**40), "max", (0,)), DType.int64), 1)), 2
    )
    shape = (low.shape[0], bins, most, 2)
    low, width, count = (views.place(x, shape, [0]) for x in (low, width, counts))
    which, sample, is_upper = (pw.cast(Iota(shape, dim), low.dtype) for dim in (1, 2, 3))
    point = pw.add(pw.add(low, pw.mul(which, width)), pw.div(pw.mul(pw.add(sample, 0.5), width), count))
    is_used = pw.both(pw.lt(sample, count), pw.both(pw.le(-1, point), pw.le(point, length)))
    point = pw.clamp(point, 0, length - 1)
    tap = pw.add(pw.unary("floor", point), is_upper)
    weight = pw.where(is_used, resampling.linear_kernel(pw.sub(point, tap)), 0)
    position = resampling.clamped(pw.cast(pw.where(is_used, tap, 0), DType.int64), length)
    position, weight = (views.reshape(Cast(x, x.dtype), (*shape[:2], 2 * most)) for x in (position, weight))
    return position, weight, pw.mul(counts, 2)


@lowers("RoiAlign")
def _align_regions(
    x: Node,
    regions: Node,
    batch: Node,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Node:
    offset = choose(
        "coordinate_transformation_mode", coordinate_transformation_mode, {"half_pixel": 0.5, "output_half_pixel": 0}
    )
    corners, axes = pw.sub(pw.mul(pw.widen(regions), spatial_scale), offset), []
    for first, bins, length in ((1, output_height, x.shape[2]), (0, output_width, x.shape[3])):
        low, high = (views.take_one(corners, 1, at) for at in (first, first + 2))
        axes.append(_bin_taps(low, high if offset else pw.maximum(high, pw.add(low, 1)), bins, sampling_ratio, length))
    shape = (regions.shape[0], x.shape[1], output_height, output_width, *(at.shape[2] for at, *_ in axes))
    (row, row_weight), (column, column_weight) = (
        [views.place(y, shape, [0, 2 + n, 4 + n]) for y in axis[:2]] for n, axis in enumerate(axes)
    )
    values = indexing.gather(pw.widen(x), (views.place(batch, shape, [0]), Iota(shape, 1), row, column))
    terms, counts = pw.mul(values, pw.mul(row_weight, column_weight)), [count for *_, count in axes]
    if choose("mode", mode, {"avg": True, "max": False}):
        samples = views.place(pw.maximum(pw.div(pw.mul(*counts), 4), 1), shape[:4], [0])
        return pw.cast(pw.div(reductions.fold_last(terms, "add", 2), samples), x.dtype)
    # As ONNX defines it, this is the largest of the weighted taps, and not of the interpolated samples.
    used = (
        pw.lt(pw.cast(Iota(shape, 4 + n), terms.dtype), views.place(pw.maximum(count, 1), shape, [0]))
        for n, count in enumerate(counts)
    )
    return pw.cast(reductions.fold_last(pw.where(pw.both(*used), terms, -math.inf), "max", 2), x.dtype)


def _fourier(x: Node, length: int, onesided: int, sign: int = -1) -> Node:
    """The DFT of `x`, of shape (..., time, real and imaginary part), as a product with a table of cosines."""
    (time, parts), frequencies = x.shape[-2:], length // 2 + 1 if onesided else length
    if parts not in (1, 2):
        raise ShapeError(f"the last dim holds a real or a complex number, so it cannot have size {parts}")
    limits.check_evaluated(frequencies * time)
    shape = (frequencies, 2, time, parts)
    # The unit of angle is a quarter turn over `length`. A sine is then a cosine that is shifted by `length` units.
    phase = pw.mul(pw.mul(Iota(shape, 0), Iota(shape, 2)), 4 * sign)
    angle = resampling.wrapped(pw.add(phase, pw.mul(pw.sub(Iota(shape, 3), Iota(shape, 1)), length)), 4 * length)
    table = pw.unary("cos", pw.mul(pw.cast(angle, DType.float64), math.pi / 2 / length))
    return linalg.einsum("...tp,fqtp->...fq", pw.cast(x, DType.float64), table)


@lowers("DFT")
def _dft(
    op: Op, x: Node, size: Node | None = None, axis: Node | int | None = None, *, inverse: int, onesided: int
) -> Node:
    dim = views.axis(op.number(-2 if axis is None else axis), len(x.shape))
    if inverse and not onesided:
        raise UnsupportedError("the inverse transform is supported only for half a spectrum")
    length = op.number(size or (2 * (x.shape[dim] - 1) if inverse else x.shape[dim]))
    taken = min(length // 2 + 1 if inverse else length, x.shape[dim])
    signal = views.transpose(pw.widen(views.take_range(x, dim, range(taken))), dim, -2)
    if inverse:  # Each frequency but the lowest and the highest stands for its mirror image too.
        twice = pw.mul(Iota((taken, 1), 0), 2)
        signal = pw.where(pw.either(pw.eq(twice, 0), pw.eq(twice, length)), signal, pw.mul(signal, 2))
        result = pw.div(views.narrow(_fourier(signal, length, False, 1), len(x.shape) - 1, 0, 1), length)
    else:
        result = _fourier(signal, length, onesided)
    return pw.cast(views.transpose(result, dim, -2), x.dtype)


@lowers("STFT")
def _stft(op: Op, x: Node, step: Node, window: Node | None = None, size: Node | None = None, *, onesided: int) -> Node:
    x = x if len(x.shape) != 2 else views.unsqueeze(x, 2)  # ONNX Runtime takes a real signal without its last dim.
    length = op.number(size or (window.size if window else x.shape[1]))
    frames = views.unfold(pw.widen(x), 1, length, op.number(step))
    frames = views.transpose(pw.mul(frames, pw.widen(window)) if window else frames, -1, -2)
    return pw.cast(_fourier(frames, length, onesided), x.dtype)
