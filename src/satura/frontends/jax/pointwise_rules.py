"""Primitives on each element. Where XLA defines what C and PyTorch leave open or raise on, XLA's answer is given."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax

from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.frontends.jax.table import RULES, Rule, Spec, lowers
from satura.ir.dtypes import DType
from satura.ir.functions import identity
from satura.ir.graph.nodes import Constant, Node, constant


def _on_one(op: Callable[[Node], Node]) -> Rule:
    return lambda _, x: op(x)


def _on_two(fn: str) -> Rule:
    return lambda _, x, y: pw.binary(fn, x, y)


def is_finite(x: Node) -> Node:
    return pw.lt(pw.absolute(x), math.inf)


_SAME_NAME = """neg abs not sqrt floor ceil exp expm1 log log1p erf erfc
sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"""
RULES.update({fn: _on_one(partial(pw.unary, fn)) for fn in _SAME_NAME.split()})
RULES.update(
    {fn: _on_two(fn) for fn in ("add", "sub", "atan2", "and", "or", "xor", "eq", "ne", "lt", "le", "gt", "ge")}
)
RULES.update(
    add_any=_on_two("add"),
    shift_left=_on_two("shl"),
    logistic=_on_one(pw.sigmoid),
    rsqrt=_on_one(pw.rsqrt),
    square=_on_one(lambda x: pw.mul(x, x)),
    exp2=_on_one(lambda x: pw.exp(pw.mul(x, constant(math.log(2), x.dtype)))),
    is_finite=_on_one(is_finite),
)


@lowers("mul")
def _mul(out: Spec, x: Node, y: Node) -> Node:
    return pw.mul(convert(out, x), convert(out, y))


def _extreme(fn: str, _: Spec, x: Node, y: Node) -> Node:
    """A softmax takes `max(-inf, maximum)`, which would hide the maximum from the rules that stream it."""
    for known, other in ((x, y), (y, x)):
        if isinstance(known, Constant) and x.dtype.is_float and known.value == identity(fn, x.dtype):
            return other
    return pw.binary(fn, x, y)


RULES.update(max=partial(_extreme, "max"), min=partial(_extreme, "min"))


@lowers("clamp")
def _clamp(_: Spec, low: Node, x: Node, high: Node) -> Node:
    return pw.clamp(x, low, high)


@lowers("div")
def _div(_: Spec, x: Node, y: Node) -> Node:
    return pw.div(x, y) if x.dtype.is_float else _divided("truncdiv", x, y, constant(-1, x.dtype))


@lowers("rem")
def _rem(_: Spec, x: Node, y: Node) -> Node:
    return pw.binary("fmod", x, y) if x.dtype.is_float else _divided("fmod", x, y, x)


def _divided(fn: str, x: Node, y: Node, by_zero: Node) -> Node:
    is_zero = pw.eq(y, 0)
    return pw.where(is_zero, by_zero, pw.binary(fn, x, pw.where(is_zero, 1, y)))


@lowers("pow")
def _pow(out: Spec, x: Node, y: Node) -> Node:
    if isinstance(y, Constant) and y.value in (-1, 0, 1, 2, 3):
        return _integer_pow(out, x, y=int(y.value))
    return pw.binary("pow", x, pw.cast(y, x.dtype))


@lowers("integer_pow")
def _integer_pow(out: Spec, x: Node, *, y: int) -> Node:
    if y < 0:
        return pw.recip(_integer_pow(out, x, y=-y))
    if y < 2:
        return x if y else constant(1, x.dtype)
    even = _integer_pow(out, pw.mul(x, x), y=y // 2)
    return pw.mul(x, even) if y % 2 else even


@lowers("cbrt")
def _cbrt(_: Spec, x: Node) -> Node:
    wide = pw.cast(x, DType.float64)  # A third in float32 is too far from a third.
    return pw.binary("copysign", pw.binary("pow", pw.absolute(wide), 1 / 3), wide)


@lowers("sign")
def _sign(_: Spec, x: Node) -> Node:
    """A NaN and a zero stay as they are."""
    return pw.where(pw.lt(0, x), 1, pw.where(pw.lt(x, 0), -1, x))


@lowers("round")
def _round(_: Spec, x: Node, *, rounding_method: lax.RoundingMethod) -> Node:
    if rounding_method is lax.RoundingMethod.TO_NEAREST_EVEN:
        return pw.unary("round", x)
    whole = pw.unary("trunc", x)
    return pw.where(pw.le(0.5, pw.absolute(pw.sub(x, whole))), pw.add(whole, pw.binary("copysign", 1, x)), whole)


@lowers("shift_right_arithmetic")
def _shift_in_signs(out: Spec, x: Node, count: Node) -> Node:
    signed = DType.int8 if x.dtype is DType.uint8 else out.stored
    return pw.binary("shr", pw.cast(x, signed), pw.cast(count, signed))


@lowers("shift_right_logical")
def _shift_in_zeros(out: Spec, x: Node, count: Node) -> Node:
    shifted = pw.binary("shr", x, count)
    if out.declared.kind == "u":
        return shifted
    signs = pw.binary("shl", pw.binary("shr", np.iinfo(out.declared).min, count), 1)
    within = pw.both(pw.le(0, count), pw.lt(count, 8 * x.dtype.itemsize))
    return pw.where(within, pw.both(shifted, pw.unary("not", signs)), 0)


@lowers("select_n")
def _select(_: Spec, which: Node, *cases: Node) -> Node:
    if which.dtype is DType.bool:
        match cases:
            case Constant() as no, Constant() as yes if no.dtype is DType.bool and no.value < yes.value:
                return which  # This is how jnp.tril makes a mask.
        return pw.where(which, cases[-1], cases[0])
    result = cases[-1]
    for number in reversed(range(len(cases) - 1)):
        result = pw.where(pw.le(which, number), cases[number], result)
    return result


@lowers("convert_element_type")
def convert(out: Spec, x: Node) -> Node:
    """A float that does not fit an integer type gives the nearest value that does, and NaN gives 0."""
    if not (x.dtype.is_float and out.dtype.is_integer):
        return pw.cast(x, out.dtype)
    x, limits = pw.widen(x), np.iinfo(out.declared)
    fits = pw.lt(x, float(limits.max + 1))  # The highest integer may be no float, but the one after it is.
    number = pw.cast(pw.where(fits, pw.maximum(x, float(limits.min)), 0), out.dtype)
    return pw.where(pw.either(fits, pw.isnan(x)), number, limits.max)


@lowers("bitcast_convert_type")
def _bitcast(out: Spec, x: Node) -> Node:
    if out.shape != x.shape or x.dtype.is_float or out.dtype.is_float:
        raise UnsupportedError("other than between integers of one width")
    return x


@lowers("reduce_precision")
def _reduce_precision(out: Spec, x: Node, *, exponent_bits: int, mantissa_bits: int) -> Node:
    """`jax.checkpoint` asks for the precision that a value already has."""
    held = jnp.finfo(out.declared)  # type: ignore[no-untyped-call]
    if exponent_bits >= held.nexp and mantissa_bits >= held.nmant:
        return x
    if x.dtype is DType.float32 and (exponent_bits, mantissa_bits) == (8, 7):
        return pw.cast(x, DType.bfloat16)
    raise UnsupportedError(f"to {exponent_bits} and {mantissa_bits} bits")
