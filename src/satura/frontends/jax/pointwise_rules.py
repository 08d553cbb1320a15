"""Lowering rules for JAX's elementwise primitives, which `lowering.py` finds in the table.

Where XLA defines a result that C and PyTorch leave open or raise on, the rules give XLA's.
"""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import lax

from satura.composite import bits
from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.frontends.jax.table import RULES, Spec, lowers
from satura.ir.dtypes import DType
from satura.ir.functions import identity
from satura.ir.graph.nodes import Constant, Node, constant


@lowers("convert_element_type")
def convert(out: Spec, x: Node) -> Node:
    """A float that does not fit an integer type gives the nearest value that does, and NaN gives 0."""
    if not (x.dtype.is_float and out.dtype.is_integer):
        return pw.cast(x, out.dtype)
    x, limits = pw.widen(x), np.iinfo(out.declared)
    fits = pw.lt(x, float(limits.max + 1))  # The maximum may not be exact as a float, but the power of 2 above is.
    number = pw.cast(pw.where(fits, pw.maximum(x, float(limits.min)), 0), out.dtype)
    return pw.where(pw.either(fits, pw.isnan(x)), number, limits.max)


@lowers("is_finite")
def is_finite(x: Node) -> Node:
    return pw.lt(pw.absolute(x), math.inf)


_UNARY = """neg abs not sqrt floor ceil exp expm1 log log1p erf erfc
sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"""
_BINARY = "add sub atan2 and or xor eq ne lt le gt ge"
RULES.update({fn: partial(pw.unary, fn) for fn in _UNARY.split()})
RULES.update({fn: partial(pw.binary, fn) for fn in _BINARY.split()})
RULES.update(
    add_any=pw.add,
    mul=lambda out, x, y: pw.mul(convert(out, x), convert(out, y)),
    shift_left=partial(pw.binary, "shl"),
    clamp=lambda low, x, high: pw.clamp(x, low, high),
    logistic=pw.sigmoid,
    rsqrt=pw.rsqrt,
    square=lambda x: pw.mul(x, x),
    exp2=lambda x: pw.exp(pw.mul(x, constant(math.log(2), x.dtype))),
)


def _extreme(fn: str, x: Node, y: Node) -> Node:
    """Drop the `-inf` of softmax's `max(-inf, maximum)`, which would hide the maximum from the streaming rewrites."""
    for known, other in ((x, y), (y, x)):
        if isinstance(known, Constant) and x.dtype.is_float and known.value == identity(fn, x.dtype):
            return other
    return pw.binary(fn, x, y)


RULES.update(max=partial(_extreme, "max"), min=partial(_extreme, "min"))


@lowers("div")
def _div(x: Node, y: Node) -> Node:
    return pw.div(x, y) if x.dtype.is_float else _divided("truncdiv", x, y, constant(-1, x.dtype))


@lowers("rem")
def _rem(x: Node, y: Node) -> Node:
    return pw.binary("fmod", x, y) if x.dtype.is_float else _divided("fmod", x, y, x)


def _divided(fn: str, x: Node, y: Node, by_zero: Node) -> Node:
    is_zero = pw.eq(y, 0)
    return pw.where(is_zero, by_zero, pw.binary(fn, x, pw.where(is_zero, 1, y)))


@lowers("pow")
def _pow(x: Node, y: Node) -> Node:
    if isinstance(y, Constant) and y.value in (-1, 0, 1, 2, 3):
        return _integer_pow(x, y=int(y.value))
    return pw.binary("pow", x, pw.cast(y, x.dtype))


@lowers("integer_pow")
def _integer_pow(x: Node, *, y: int) -> Node:
    if y < 0:
        return pw.recip(_integer_pow(x, y=-y))
    if y < 2:
        return x if y else constant(1, x.dtype)
    even = _integer_pow(pw.mul(x, x), y=y // 2)
    return pw.mul(x, even) if y % 2 else even


@lowers("cbrt")
def _cbrt(x: Node) -> Node:
    wide = pw.cast(x, DType.float64)  # The exponent 1/3 is not accurate enough in float32.
    return pw.binary("copysign", pw.binary("pow", pw.absolute(wide), 1 / 3), wide)


@lowers("sign")
def _sign(x: Node) -> Node:
    """A NaN and a zero stay as they are."""
    return pw.where(pw.lt(0, x), 1, pw.where(pw.lt(x, 0), -1, x))


@lowers("round")
def _round(x: Node, *, rounding_method: lax.RoundingMethod) -> Node:
    if rounding_method is lax.RoundingMethod.TO_NEAREST_EVEN:
        return pw.unary("round", x)
    whole = pw.unary("trunc", x)
    return pw.where(pw.le(0.5, pw.absolute(pw.sub(x, whole))), pw.add(whole, pw.binary("copysign", 1, x)), whole)


@lowers("shift_right_arithmetic")
def _shift_right_arithmetic(out: Spec, x: Node, count: Node) -> Node:
    signed = DType.int8 if x.dtype is DType.uint8 else out.stored
    return pw.binary("shr", pw.cast(x, signed), pw.cast(count, signed))


@lowers("shift_right_logical")
def _shift_right_logical(out: Spec, x: Node, count: Node) -> Node:
    shifted = pw.binary("shr", x, count)
    if out.declared.kind == "u":
        return shifted
    signs = pw.binary("shl", pw.binary("shr", np.iinfo(out.declared).min, count), 1)
    within = pw.both(pw.le(0, count), pw.lt(count, 8 * x.dtype.itemsize))
    return pw.where(within, pw.both(shifted, pw.unary("not", signs)), 0)


@lowers("select_n")
def _select(which: Node, *cases: Node) -> Node:
    if which.dtype is DType.bool:
        match cases:
            case Constant() as no, Constant() as yes if no.dtype is DType.bool and no.value < yes.value:
                return which  # This is how jnp.tril makes a mask.
        return pw.where(which, cases[-1], cases[0])
    result = cases[-1]
    for number in reversed(range(len(cases) - 1)):
        result = pw.where(pw.le(which, number), cases[number], result)
    return result


@lowers("bitcast_convert_type")
def _bitcast(out: Spec, x: Node) -> Node:
    if x.dtype is DType.int64:  # It may stand for uint16 or uint32. Its true width follows from the result's bytes.
        x = pw.cast(x, DType[f"int{8 * out.stored.itemsize * math.prod(out.shape) // x.size}"])
    return bits.bitcast(x, out.stored)


@lowers("reduce_precision")
def _reduce_precision(out: Spec, x: Node, *, exponent_bits: int, mantissa_bits: int) -> Node:
    """Only the cases that need no new rounding: `jax.checkpoint`'s, which keeps every bit, and bfloat16's."""
    held = jnp.finfo(out.declared)  # type: ignore[no-untyped-call]
    if exponent_bits >= held.nexp and mantissa_bits >= held.nmant:
        return x
    if x.dtype is DType.float32 and (exponent_bits, mantissa_bits) == (8, 7):
        return pw.cast(x, DType.bfloat16)
    raise UnsupportedError(f"to {exponent_bits} and {mantissa_bits} bits")
