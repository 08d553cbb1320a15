"""The lowering rule for ONNX's Resize and Upsample. `lowering.py` finds it in the table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from satura.composite import pointwise as pw
from satura.composite import reductions, resampling, views
from satura.composite.pointwise import Operand
from satura.errors import ShapeError
from satura.frontends.onnx import limits
from satura.frontends.onnx.pointwise_rules import as_float
from satura.frontends.onnx.shape_arithmetic import concrete
from satura.frontends.onnx.table import Op, choose, lowers
from satura.ir.dtypes import DType
from satura.ir.graph import decided
from satura.ir.graph.decided import Data
from satura.ir.graph.nodes import Cast, Constant, Iota, Node, constant
from satura.ir.sizes import Symbolic, divide, hint, symbols_in

Kernel = Callable[[Node], Node]


@dataclass(frozen=True)
class _Resized:
    """One dim of a Resize. Sizes and positions are computed in float32, op by op and in ONNX Runtime's order, because
    rounding decides whole numbers: 10 times the float32 nearest to 0.7 is 7 in float32, but just under 7 in float64."""

    old: int
    new: int
    scale: Operand  # It is a node if it follows from sizes that vary.
    start: float  # The region of interest runs from `start` to `end`, as fractions of the dim.
    end: float

    @property
    def repeats(self) -> int:
        """How often the dim's length goes into the new one, if that is the scale. Else 0."""
        times = 0 if isinstance(self.scale, Node) or not float(self.scale).is_integer() else int(self.scale)
        return times if self.new == self.old * times else 0

    def centres(self, y: Node) -> Node:
        return pw.sub(pw.div(pw.add(y, 0.5), self.scale), 0.5)

    def symmetric(self, y: Node) -> Node:
        """ONNX Runtime computes the offset in float32, and the rest in float64."""
        old, scale = _real(self.old), _real(self.scale)
        offset = pw.mul(pw.div(old, 2), pw.sub(1, pw.div(_real(self.new), pw.mul(scale, old))))
        y, scale, offset = (pw.cast(x, DType.float64) for x in (y, scale, offset))
        return _real(pw.sub(pw.add(offset, pw.div(pw.add(y, 0.5), scale)), 0.5))

    def cropped(self, y: Node) -> Node:
        last, start, end = _real(self.old - 1), _real(self.start), _real(self.end)
        along = pw.add(pw.mul(start, last), self.between_ends(pw.mul(y, pw.sub(end, start))))
        return self.unless_single(along, pw.mul(pw.div(pw.add(start, end), 2), last))

    def between_ends(self, y: Node) -> Node:
        return pw.div(pw.mul(y, self.old - 1), pw.maximum(_real(self.new - 1), 1))

    def unless_single(self, positions: Node, single: Operand) -> Node:
        return pw.where(pw.lt(1, _real(self.new)), positions, single)


def _real(x: Operand) -> Node:
    return pw.cast(x, DType.float32)


# Where in the input each output position lies.
_SOURCES: dict[str, Callable[[_Resized, Node], Node]] = {
    "half_pixel": _Resized.centres,
    "half_pixel_symmetric": _Resized.symmetric,
    "pytorch_half_pixel": lambda d, y: d.unless_single(d.centres(y), 0),
    "align_corners": _Resized.between_ends,
    "asymmetric": lambda d, y: pw.div(y, d.scale),
    "tf_half_pixel_for_nn": lambda d, y: pw.div(pw.add(y, 0.5), d.scale),
    "tf_crop_and_resize": _Resized.cropped,
}
_TIE = 1e-6  # ONNX Runtime takes a position that is this close to a half for a tie.
_ROUNDINGS: dict[str, Callable[[Node], Node]] = {
    "round_prefer_floor": lambda x: pw.unary("ceil", pw.sub(x, 0.5 + _TIE)),
    "round_prefer_ceil": lambda x: pw.unary("floor", pw.add(x, 0.5 + _TIE)),
    "floor": partial(pw.unary, "floor"),
    "ceil": partial(pw.unary, "ceil"),
}
_TRIED_LENGTHS = 1 << 20
# With these coordinate and nearest modes, an integer scale repeats each element, so the length can stay symbolic.
_REPEATING = {("asymmetric", ""), ("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")}


@lowers("Resize Upsample")
def _resize(
    op: Op,
    x: Node,
    roi: Node | None = None,
    scales: Node | Sequence[float] | None = None,
    sizes: Node | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Node:
    if op.version < 11 and roi:  # Before opset 11 there is no region of interest, so the scales come second.
        roi, scales = None, roi
    dims = [views.axis(axis, len(x.shape)) for axis in axes or range(len(x.shape))]
    cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    region = (op.numbers(roi) if roi and cropping else []) or [0] * len(dims) + [1] * len(dims)
    lengths = [x.shape[dim] for dim in dims]
    is_fixed = bool(antialias) or keep_aspect_ratio_policy != "stretch"
    new, factors = _targets(
        lengths, _given(op, scales, is_fixed), _given(op, sizes, is_fixed), keep_aspect_ratio_policy
    )
    resized = map(_Resized, lengths, new, factors, region[: len(dims)], region[len(dims) :])
    source = choose("coordinate_transformation_mode", coordinate_transformation_mode, _SOURCES)
    cubic = partial(resampling.cubic_kernel, a=cubic_coeff_a)
    filters: dict[str, tuple[Kernel, int]] = {"linear": (resampling.linear_kernel, 1), "cubic": (cubic, 2)}
    if new == lengths and not cropping:  # As in ONNX Runtime and PyTorch, even if a scale is a little over 1.
        return x
    result = x if mode == "nearest" else pw.widen(as_float(x))
    outside: Node = constant(False, DType.bool)
    for dim, d in zip(dims, resized, strict=True):
        # ONNX Runtime's antialiasing filter passes over any dim that keeps its length.
        if (d.new, d.start, d.end) == (d.old, 0, 1) and (d.scale == 1 or antialias):
            continue
        if mode == "nearest" and (coordinate_transformation_mode, nearest_mode) in _REPEATING and d.repeats:
            result = views.repeat_each(result, dim, d.repeats)
            continue
        limits.check_evaluated(hint(d.new))
        points = pw.cast(source(d, _real(Iota((d.new,), 0))), DType.float64)
        if mode == "nearest":
            up, down = (choose("nearest_mode", nearest_mode or x, _ROUNDINGS)(points) for x in ("floor", "ceil"))
            rounded = pw.where(pw.lt(_real(d.scale), 1), down, up) if up is not down else up
            result = _nearest(op, result, dim, resampling.clamped(pw.cast(rounded, DType.int64), d.old))
        else:
            narrowing = min(op.number(_real(d.scale)), 1) if antialias else 1
            result = _filter(result, dim, points, *choose("mode", mode, filters), narrowing, exclude_outside)
        if cropping:
            beyond = pw.either(pw.lt(points, 0), pw.lt(d.old - 1, points))
            outside = pw.either(outside, views.reshape(beyond, (d.new, *[1] * (len(x.shape) - dim - 1))))
    result = pw.where(outside, extrapolation_value, result)
    if result.dtype.is_float and not x.dtype.is_float:
        # ONNX leaves the rounding of integers open. ONNX Runtime truncates in its plain linear mode, and else rounds.
        whole = result if mode == "linear" and not antialias else pw.unary("floor", pw.add(result, 0.5))
        result = pw.clamp(whole, np.iinfo(x.dtype.numpy).min, np.iinfo(x.dtype.numpy).max)
    return pw.cast(result, x.dtype)


def _given(op: Op, x: Node | Sequence[float] | None, is_fixed: bool) -> list[Any]:
    """The scales or the sizes. If they are all an input's, its values are read, or no dim could be left alone."""
    if not isinstance(x, Node) or is_fixed:
        return op.numbers(x or ())
    found = op.constants.elements(x)
    return op.constants.elements(x, by_value=True) if all(isinstance(each, Node) for each in found) else found


def _targets(lengths: list[int], scales: list[Any], sizes: list[Any], policy: str) -> tuple[list[int], list[Operand]]:
    """The new length and the scale of each dim, from whichever of the two the node gives."""
    is_negative = any(isinstance(x, int | float) and x < 0 for x in scales or sizes)
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(lengths) or is_negative:
        raise ShapeError(f"it needs scales or sizes, 0 or more, for {len(lengths)} dims, not {scales} and {sizes}")
    if scales:
        scales = [_real(x) if isinstance(x, Symbolic) else x for x in scales]
        return list(map(_scaled, lengths, scales)), scales
    sizes = [decided.size(Data(x) if isinstance(x, Node) else x) for x in sizes]
    if policy == "stretch":
        return sizes, list(map(_ratio, sizes, lengths))
    scales = list(map(_ratio, sizes, map(concrete, lengths)))
    scale = choose("keep_aspect_ratio_policy", policy, {"not_larger": min(scales), "not_smaller": max(scales)})
    return [int(float(np.float32(length) * np.float32(scale)) + 0.5) for length in lengths], [scale] * len(lengths)


def _scaled(length: int, scale: Operand) -> int:
    """The product, rounded down. A kernel computes it, unless a simple fraction of the length always gives the same."""
    if not isinstance(scale, Node):
        if float(scale).is_integer():
            return length * int(scale)
        if not isinstance(length, Symbolic):
            return int(np.float32(length) * np.float32(scale))
        fraction, unit = Fraction(scale).limit_denominator(1 << 12), math.gcd(*(n for _, n in length.terms))
        tried = np.arange(_TRIED_LENGTHS) * unit
        exact = tried * fraction.numerator // fraction.denominator
        agreeing = np.argmin(
            [*((tried.astype(np.float32) * np.float32(scale)).astype(np.int64) == exact).tolist(), False]
        )
        if agreeing >= _TRIED_LENGTHS // 64 and length < int(agreeing) * unit:
            return length * fraction.numerator // fraction.denominator  # type: ignore[no-any-return]
    return decided.size(Data(pw.cast(pw.mul(_real(length), scale), DType.int64)))


def _ratio(size: int, length: int) -> Operand:
    """`size / length`, as a number if it is the same at all sizes."""
    times, rest = divide(size, length) if length != 0 else (1, 0)
    if rest == 0 and isinstance(times, int):
        return times
    found = pw.div(_real(size), _real(length))
    return found.value if isinstance(found, Constant) else found


def _nearest(op: Op, x: Node, dim: int, positions: Node) -> Node:
    if not symbols_in(positions.size, x.shape[dim]) and not op.constants.varies(positions):
        times = positions.size // x.shape[dim]
        if np.array_equal(op.constants.evaluate(positions), np.arange(x.shape[dim] * times) // max(times, 1)):
            return views.repeat_each(x, dim, times)
    return resampling.take(x, dim, Cast(positions, positions.dtype))


def _filter(x: Node, dim: int, points: Node, kernel: Kernel, radius: int, narrowing: float, exclude: int) -> Node:
    """Interpolate `x` at `points` along `dim`. A `narrowing` under 1 widens the kernel, for antialiasing."""
    reach = math.ceil(radius / narrowing)
    # The points are stored, so that the index and the weights come from one rounding of them.
    shape, centre = (points.size, 2 * reach), views.unsqueeze(Cast(points, points.dtype), 1)
    index = pw.add(pw.cast(pw.unary("floor", centre), DType.int64), pw.sub(Iota(shape, 1), reach - 1))
    inside = resampling.clamped(index, x.shape[dim])
    weights = kernel(pw.mul(pw.sub(pw.cast(index, DType.float64), centre), narrowing))
    if exclude:
        weights = pw.where(pw.eq(index, inside), weights, 0)
    if exclude or narrowing < 1:
        weights = pw.div(weights, reductions.broadcast_back(reductions.fold(weights, "add", (1,)), weights, (1,)))
    return resampling.filtered(x, dim, inside, weights)
