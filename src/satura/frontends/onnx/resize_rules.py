"""The lowering rule for ONNX's Resize and Upsample. `lowering.py` finds it in the table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from satura.composite import pointwise as pw
from satura.composite import reductions, resampling, views
from satura.errors import ShapeError
from satura.frontends.onnx import limits
from satura.frontends.onnx.pointwise_rules import as_float
from satura.frontends.onnx.shape_arithmetic import concrete
from satura.frontends.onnx.table import Op, choose, lowers
from satura.ir.dtypes import Array, DType
from satura.ir.graph.nodes import Iota, Node, constant
from satura.ir.sizes import divide

Kernel = Callable[[Node], Node]


@dataclass(frozen=True)
class _Resized:
    """One dim of a Resize. Sizes and positions are computed in float32, op by op and in ONNX Runtime's order, because
    rounding decides whole numbers: 10 times the float32 nearest to 0.7 is 7 in float32, but just under 7 in float64."""

    old: int
    new: int
    scale: float
    start: float  # The region of interest runs from `start` to `end`, as fractions of the dim.
    end: float

    @property
    def repeats(self) -> bool:
        return self.scale >= 1 and self.new == self.old * int(self.scale) and float(self.scale).is_integer()

    def centres(self, y: Array) -> Array:
        return (y + 0.5) / self.scale - 0.5

    def symmetric(self, y: Array) -> Array:
        """ONNX Runtime computes the offset in float32, and the rest in float64."""
        offset = self.old / 2 * (1 - self.new / (np.float32(self.scale) * self.old))
        return (offset + (y.astype(np.float64) + 0.5) / self.scale - 0.5).astype(np.float32)

    def cropped(self, y: Array) -> Array:
        last, start, end = self.old - 1, np.float32(self.start), np.float32(self.end)
        if self.new <= 1:
            return y + (start + end) / 2 * last
        return start * last + y * (end - start) * last / (self.new - 1)


# Where in the input each output position lies. The positions are float32, and NumPy rounds a Python number to match.
_SOURCES: dict[str, Callable[[_Resized, Array], Array]] = {
    "half_pixel": _Resized.centres,
    "half_pixel_symmetric": _Resized.symmetric,
    "pytorch_half_pixel": lambda d, y: d.centres(y) if d.new > 1 else y,
    "align_corners": lambda d, y: y * (d.old - 1) / max(d.new - 1, 1),
    "asymmetric": lambda d, y: y / d.scale,
    "tf_half_pixel_for_nn": lambda d, y: (y + 0.5) / d.scale,
    "tf_crop_and_resize": _Resized.cropped,
}
_TIE = 1e-6  # ONNX Runtime takes a position that is this close to a half for a tie.
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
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
    new, factors = _targets(lengths, op.numbers(scales or ()), op.sizes(sizes or ()), keep_aspect_ratio_policy)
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
            result = views.repeat_each(result, dim, int(d.scale))
            continue
        d = replace(d, old=concrete(d.old), new=concrete(d.new))  # noqa: PLW2901
        limits.check_evaluated(d.new)
        points = source(d, np.arange(d.new, dtype=np.float32)).astype(np.float64)
        if mode == "nearest":
            rounding = choose("nearest_mode", nearest_mode or ("ceil" if d.scale < 1 else "floor"), _ROUNDINGS)
            result = _nearest(op, result, dim, np.clip(rounding(points), 0, d.old - 1).astype(np.int64))
        else:
            narrowing = min(d.scale, 1) if antialias else 1
            result = _filter(op, result, dim, points, *choose("mode", mode, filters), narrowing, exclude_outside)
        if cropping:
            beyond = ((points < 0) | (points > d.old - 1)).reshape(-1, *[1] * (len(x.shape) - dim - 1))
            outside = pw.either(outside, op.constants.add(beyond))
    result = pw.where(outside, extrapolation_value, result)
    if result.dtype.is_float and not x.dtype.is_float:
        # ONNX leaves the rounding of integers open. ONNX Runtime truncates in its plain linear mode, and else rounds.
        whole = result if mode == "linear" and not antialias else pw.unary("floor", pw.add(result, 0.5))
        result = pw.clamp(whole, np.iinfo(x.dtype.numpy).min, np.iinfo(x.dtype.numpy).max)
    return pw.cast(result, x.dtype)


def _targets(lengths: list[int], scales: list[float], sizes: list[int], policy: str) -> tuple[list[int], list[float]]:
    """The new length and the scale of each dim, from whichever of the two the node gives."""
    if bool(scales) == bool(sizes) or len(scales or sizes) != len(lengths) or any(x < 0 for x in scales or sizes):
        raise ShapeError(f"it needs scales or sizes, 0 or more, for {len(lengths)} dims, not {scales} and {sizes}")
    if scales:
        return list(map(_scaled, lengths, scales)), scales
    scales = list(map(_ratio, sizes, lengths))
    if policy == "stretch":
        return sizes, scales
    scale = choose("keep_aspect_ratio_policy", policy, {"not_larger": min(scales), "not_smaller": max(scales)})
    return [int(_product(length, scale) + 0.5) for length in lengths], [scale] * len(lengths)


def _scaled(length: int, scale: float) -> int:
    return length * int(scale) if float(scale).is_integer() else int(_product(length, scale))


def _product(length: int, scale: float) -> float:
    return float(np.float32(concrete(length)) * np.float32(scale))


def _ratio(size: int, length: int) -> float:
    """`size / length`. An integer ratio is found without making the sizes concrete."""
    times, rest = divide(size, length) if length != 0 else (1, 0)
    return times if rest == 0 and isinstance(times, int) else float(np.float32(concrete(size)) / concrete(length))


def _nearest(op: Op, x: Node, dim: int, positions: Array) -> Node:
    times = len(positions) // x.shape[dim]
    if np.array_equal(positions, np.arange(x.shape[dim] * times) // max(times, 1)):
        return views.repeat_each(x, dim, times)
    return resampling.take(x, dim, op.constants.add(positions))


def _filter(
    op: Op, x: Node, dim: int, points: Array, kernel: Kernel, radius: int, narrowing: float, exclude: int
) -> Node:
    """Interpolate `x` at `points` along `dim`. A `narrowing` under 1 widens the kernel, for antialiasing."""
    reach = math.ceil(radius / narrowing)
    shape, centre = (len(points), 2 * reach), op.constants.add(points[:, None])
    index = pw.add(pw.cast(pw.unary("floor", centre), DType.int64), pw.sub(Iota(shape, 1), reach - 1))
    inside = resampling.clamped(index, x.shape[dim])
    weights = kernel(pw.mul(pw.sub(pw.cast(index, DType.float64), centre), narrowing))
    if exclude:
        weights = pw.where(pw.eq(index, inside), weights, 0)
    if exclude or narrowing < 1:
        weights = pw.div(weights, reductions.broadcast_back(reductions.fold(weights, "add", (1,)), weights, (1,)))
    return resampling.filtered(x, dim, inside, weights)
