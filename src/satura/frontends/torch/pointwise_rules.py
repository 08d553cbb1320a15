"""Rules that lower ATen's pointwise ops to primitives, with PyTorch's type promotion. See `table.py`."""

import math
from functools import partial
from typing import Any

import torch

from satura.composite import pointwise as pw
from satura.composite import special, views
from satura.composite.pointwise import Operand
from satura.errors import UnsupportedError
from satura.frontends.torch.specs import TORCH_DTYPES, Spec, dtype_of
from satura.frontends.torch.table import lowers
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node, constant
from satura.ir.sizes import hint


def _operand(out: Spec, x: Operand) -> Node:
    """`x` in the type that the op computes in. Scalars skip the rounding to 16 bits."""
    if isinstance(x, Node) and x.shape:
        x = pw.cast(x, out.dtype)
    return pw.cast(x, out.dtype.widened)


def _binary(fn: str, out: Spec, x: Operand, y: Operand) -> Node:
    return pw.binary(fn, _operand(out, x), _operand(out, y))


def _rounded_binary(fn: str, out: Spec, x: Operand, y: Operand) -> Node:
    return pw.binary(fn, pw.cast(x, out.dtype), pw.cast(y, out.dtype))


def _unary(op: Any, out: Spec, x: Node, *args: Any, **kwargs: Any) -> Any:
    return op(_operand(out, x), *args, **kwargs)


def promoted(x: Operand, y: Operand) -> tuple[Node, Node]:
    """Both operands in their common type, for an op whose result has another type, as a comparison's has."""
    examples: list[Any] = [
        torch.empty(side.shape and (1,), dtype=TORCH_DTYPES[side.dtype], device="meta")
        if isinstance(side, Node)
        else hint(side)  # type: ignore[arg-type]
        for side in (x, y)
    ]
    dtype = dtype_of(torch.result_type(*examples))
    return pw.cast(x, dtype), pw.cast(y, dtype)


def _compare(fn: str, out: Spec, x: Node, y: Operand) -> Node:
    return pw.binary(fn, *promoted(x, y))


def _logical(fn: str, out: Spec, x: Node, y: Node) -> Node:
    return pw.binary(fn, pw.cast(x, DType.bool), pw.cast(y, DType.bool))


for _name in (
    *("neg", "abs", "sqrt", "floor", "ceil", "trunc", "round", "exp", "expm1", "log", "log1p", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
):
    lowers(f"{_name}.default")(partial(_unary, partial(pw.unary, _name)))
lowers("reciprocal")(partial(_unary, pw.recip))
lowers("bitwise_not logical_not")(partial(_unary, partial(pw.unary, "not")))

for _fn, _names in {
    "mul": "mul",
    "div": "div.Tensor div.Scalar true_divide",
    "max": "maximum max.other clamp_min",
    "min": "minimum min.other clamp_max",
    "and": "bitwise_and __and__",
    "or": "bitwise_or __or__",
    "xor": "bitwise_xor __xor__",
    "shl": "bitwise_left_shift __lshift__",
    "shr": "bitwise_right_shift __rshift__",
    "atan2": "atan2",
    "copysign": "copysign",
}.items():
    lowers(_names)(partial(_binary, _fn))
lowers("remainder")(partial(_rounded_binary, "mod"))
lowers("fmod")(partial(_rounded_binary, "fmod"))

for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    lowers(_name)(partial(_compare, _name))
for _name in ("and", "or", "xor"):
    lowers(f"logical_{_name}")(partial(_logical, _name))
lowers("sign sgn")(partial(_unary, pw.sign))
for _name in ("rsqrt", "relu", "sigmoid", "silu", "gelu"):
    lowers(_name)(partial(_unary, getattr(pw, _name)))
for _name in ("lgamma", "digamma", "erfinv", "special_ndtri", "special_erfcx"):
    lowers(_name)(partial(_unary, getattr(special, _name.removeprefix("special_"))))

lowers("hypot")(lambda out, x, y: special.hypot(_operand(out, x), _operand(out, y)))
lowers("prims::fma")(lambda out, x, y, z: pw.add(pw.mul(_operand(out, x), _operand(out, y)), _operand(out, z)))
lowers("isnan")(lambda out, x: pw.isnan(x))
lowers("isinf")(lambda out, x: pw.isinf(x))
lowers("signbit")(lambda out, x: pw.lt(pw.binary("copysign", 1, x) if x.dtype.is_float else x, 0))
lowers("exp2")(lambda out, x: special.exp2(_operand(out, x)))
lowers("logaddexp")(lambda out, x, y: pw.logaddexp(_operand(out, x), _operand(out, y)))
lowers("leaky_relu")(lambda out, x, slope=0.01: pw.leaky_relu(x, slope))
lowers("_prelu_kernel")(lambda out, x, slope: pw.leaky_relu(x, slope))
lowers("hardtanh")(lambda out, x, low=-1, high=1: pw.clamp(x, low, high))
lowers("where.self")(lambda out, condition, x, y: pw.where(condition, pw.cast(x, out.dtype), pw.cast(y, out.dtype)))
lowers("masked_fill")(lambda out, x, mask, value: pw.where(mask, pw.cast(value, out.dtype), x))


@lowers("polygamma")
def _polygamma(out: Spec, order: int, x: Node) -> Node:
    if order > 1:
        raise UnsupportedError("an order above 1")
    return (special.trigamma if order else special.digamma)(_operand(out, x))


def _bessel(order: int, scaled: bool, out: Spec, x: Node) -> Node:
    x = _operand(out, x)
    result = special.scaled_bessel(x, order)
    return result if scaled else pw.mul(result, pw.exp(pw.absolute(x)))


for _order, _name in enumerate(("i0", "special_i1")):
    lowers(f"{_name} special_modified_bessel_i{_order}")(partial(_bessel, _order, False))
    lowers(f"special_i{_order}e")(partial(_bessel, _order, True))


@lowers("round.decimals")
def _round(out: Spec, x: Node, decimals: int) -> Node:
    there, back = (pw.mul, pw.div) if decimals >= 0 else (pw.div, pw.mul)
    return back(pw.unary("round", there(_operand(out, x), 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


@lowers("angle")
def _angle(out: Spec, x: Node) -> Node:
    x = _operand(out, x)
    return pw.where(pw.isnan(x), x, pw.mul(pw.cast(pw.lt(x, 0), x.dtype), math.pi))


def _logarithm(base: int, x: Node) -> Node:
    """Exact at the powers of the base, since users round the result to count bits or digits."""
    result = pw.div(pw.log(pw.cast(x, DType.float64)), math.log(base))
    if x.dtype is not DType.float64:
        return result
    whole = pw.unary("round", result)
    return pw.where(pw.eq(pw.binary("pow", base, whole), x), whole, result)


def _add_scaled(fn: str, out: Spec, x: Operand, y: Operand, alpha: float = 1) -> Node:
    return pw.binary(fn, _operand(out, x), pw.mul(_operand(out, y), alpha))


lowers("log2")(lambda out, x: _logarithm(2, _operand(out, x)))
lowers("log10")(lambda out, x: _logarithm(10, _operand(out, x)))
lowers("add")(partial(_add_scaled, "add"))
lowers("sub")(partial(_add_scaled, "sub"))
lowers("rsub")(lambda out, x, y, alpha=1: _add_scaled("sub", out, y, x, alpha))


@lowers("div.Tensor_mode div.Scalar_mode floor_divide")
def _divide(out: Spec, x: Operand, y: Operand, rounding_mode: str | None = "floor") -> Node:
    if rounding_mode is None:
        return _binary("div", out, x, y)
    if out.dtype.widened is not out.dtype:
        raise UnsupportedError("a rounded quotient of 16-bit floats")  # Eager rounds at steps that vary by kernel.
    if rounding_mode == "floor":
        return _binary("floordiv", out, x, y)
    return pw.unary("trunc", _binary("div", out, x, y)) if out.dtype.is_float else _binary("truncdiv", out, x, y)


@lowers("pow")
def _pow(out: Spec, x: Operand, y: Operand) -> Node:
    return views.broadcast(pw.power(_operand(out, x), _operand(out, y) if isinstance(y, Node) else y), out.shape)


@lowers("clamp")
def _clamp(out: Spec, x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    return pw.clamp(_operand(out, x), *(None if bound is None else _operand(out, bound) for bound in (min, max)))


@lowers("fmax")
def _fmax(out: Spec, x: Node, y: Node, fn: str = "max") -> Node:
    x, y = _operand(out, x), _operand(out, y)
    return pw.where(pw.isnan(x), y, pw.where(pw.isnan(y), x, pw.binary(fn, x, y)))


lowers("fmin")(partial(_fmax, fn="min"))


@lowers("log_sigmoid_forward")
def _log_sigmoid(out: list[Spec], x: Node) -> list[Node]:
    x = pw.widen(x)
    small = pw.exp(pw.neg(pw.absolute(x)))
    return [pw.sub(pw.minimum(x, 0), pw.log1p(small)), small if out[1].shape == x.shape else constant(0, x.dtype, (0,))]
