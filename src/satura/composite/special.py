"""Special functions, for the front ends. Those whose terms cancel are computed in float64, and rounded once."""

import math
from collections.abc import Callable, Sequence
from functools import reduce, wraps

import numpy as np

from satura.composite import pointwise as pw
from satura.ir.dtypes import DType
from satura.ir.functions import REINTERPRETED
from satura.ir.graph.nodes import Node, Unary, constant

# The Bernoulli numbers B2, B4, ... make the asymptotic series of the gamma family exact to float64 from _LARGE on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_LARGE = 10
# From tools/fit_inverse_erf.py. With w = -log(1 - x^2), erfinv(x) / x is the first polynomial of w - 2.5 up to w = 5.
# Beyond, it is the second of u - 0.25, over u, where u = 1 / sqrt(w). Both are as close as float32 can tell.
_CENTRE = (
    *(1.5014094, 0.24664028, -0.00417767, -0.0012527559, 0.00021857902, -4.9432574e-06, -3.5241671e-06),
    *(4.5988872e-07, 2.823187e-08, -8.231662e-09),
)
_TAIL = (
    *(0.95994604, -0.1981831, 0.0804734, 0.56253, -0.5206759, 6.4671307, 31.391228, 22.343306, -589.68866),
    *(-1385.4497, 3455.0928, 13315.866),
)


def _in_float64(op: Callable[[Node], Node]) -> Callable[[Node], Node]:
    @wraps(op)
    def run(x: Node) -> Node:
        return pw.cast(op(pw.cast(x, DType.float64)), x.dtype)

    return run


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """The lowest power comes first."""
    highest: Node = constant(coefficients[-1], x.dtype)
    return reduce(lambda total, factor: pw.add(pw.mul(total, x), factor), coefficients[-2::-1], highest)


def _reflected(x: Node) -> tuple[Node, Node]:
    """`1 - x` in place of a negative `x`, and the angle of the reflection formulas, reduced without error."""
    return pw.where(pw.lt(x, 0), pw.sub(1, x), x), pw.mul(pw.sub(x, pw.unary("round", x)), math.pi)


@_in_float64
def lgamma(x: Node) -> Node:
    y, angle = _reflected(x)
    near = pw.lt(y, _LARGE)
    z = pw.where(near, pw.add(y, _LARGE), y)
    series = _polynomial(pw.power(z, -2), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)])
    result = pw.mul(pw.sub(z, 0.5), pw.sub(pw.log(z), 1))
    result = pw.add(result, pw.add(pw.div(series, z), (math.log(math.tau) - 1) / 2))
    result = pw.sub(result, pw.log(pw.where(near, reduce(pw.mul, (pw.add(y, k) for k in range(_LARGE))), 1)))
    mirrored = pw.sub(pw.sub(math.log(math.pi), pw.log(pw.absolute(pw.unary("sin", angle)))), result)
    result = pw.where(pw.lt(x, 0), mirrored, pw.where(pw.either(pw.eq(x, 1), pw.eq(x, 2)), 0, result))
    return pw.where(pw.either(pw.eq(x, 0), pw.both(pw.lt(x, 0), pw.eq(x, pw.unary("round", x)))), math.inf, result)


@_in_float64
def digamma(x: Node) -> Node:
    """NaN at the negative integers."""
    y, angle = _reflected(x)
    z = pw.add(y, _LARGE)
    series = _polynomial(pw.power(z, -2), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    steps = reduce(pw.add, (pw.recip(pw.add(y, k)) for k in range(1, _LARGE)), pw.recip(y))
    result = pw.sub(pw.sub(pw.log(z), pw.add(pw.div(0.5, z), series)), steps)
    mirrored = pw.where(pw.eq(angle, 0), math.nan, pw.sub(result, pw.div(math.pi, pw.unary("tan", angle))))
    return pw.where(pw.lt(x, 0), mirrored, result)


@_in_float64
def trigamma(x: Node) -> Node:
    y, angle = _reflected(x)
    small = pw.recip(pw.add(y, _LARGE))
    series = pw.add(_polynomial(pw.power(small, 2), [1, *_BERNOULLI]), pw.mul(small, 0.5))
    result = reduce(pw.add, (pw.power(pw.add(y, k), -2) for k in range(_LARGE)), pw.mul(series, small))
    return pw.where(pw.lt(x, 0), pw.sub(pw.power(pw.div(math.pi, pw.unary("sin", angle)), 2), result), result)


def _inverse_erf(value: Node, rest: Node) -> Node:
    """The `y >= 0` with `erf(y) = value` and `erfc(y) = rest`. The smaller of the two holds the digits."""
    w = pw.neg(pw.log(pw.mul(rest, pw.add(value, 1))))
    root = pw.sqrt(w)
    tail = pw.mul(_polynomial(pw.sub(pw.recip(root), 0.25), _TAIL), root)
    y = pw.mul(value, pw.where(pw.lt(w, 5), _polynomial(pw.sub(w, 2.5), _CENTRE), tail))
    if y.dtype is DType.float64:  # A step of Halley's method triples the digits.
        miss = pw.where(pw.lt(value, 0.5), pw.sub(pw.unary("erf", y), value), pw.sub(rest, pw.unary("erfc", y)))
        growth = pw.exp(pw.mul(pw.power(y, 2), 0.5))  # Its square could overflow.
        step = pw.mul(pw.mul(pw.mul(miss, growth), growth), math.sqrt(math.pi) / 2)
        y = pw.sub(y, pw.div(step, pw.add(pw.mul(y, step), 1)))
    return pw.where(pw.eq(rest, 0), math.inf, y)


@pw.widening
def erfinv(x: Node) -> Node:
    return pw.binary("copysign", _inverse_erf(pw.absolute(x), pw.sub(1, pw.absolute(x))), x)


@pw.widening
def ndtri(p: Node) -> Node:
    """The quantiles of the standard normal distribution."""
    centred = pw.sub(pw.mul(p, 2), 1)
    y = _inverse_erf(pw.absolute(centred), pw.mul(pw.minimum(p, pw.sub(1, p)), 2))
    return pw.binary("copysign", pw.mul(y, math.sqrt(2)), centred)


@_in_float64
def erfcx(x: Node) -> Node:
    """`exp(x * x) * erfc(x)`, by its asymptotic series where the factors would leave the range."""
    terms = [math.prod(range(1, 2 * k, 2)) * (-0.5) ** k / math.sqrt(math.pi) for k in range(8)]
    asymptotic = pw.div(_polynomial(pw.power(x, -2), terms), x)
    return pw.where(pw.lt(25, x), asymptotic, pw.mul(pw.exp(pw.power(x, 2)), pw.unary("erfc", x)))


@pw.widening
def scaled_bessel(x: Node, order: int) -> Node:
    """`exp(-abs(x))` times the modified Bessel function of the first kind, of order 0 or 1."""
    # Where the power series hands over to the asymptotic one, and the terms that each needs there.
    border, first, second = (20, 36, 20) if x.dtype is DType.float64 else (9, 17, 11)
    y = pw.absolute(x)
    # The powers are those of y / 8, so that float32 can hold the coefficients.
    rising = [16**k / (math.factorial(k) * math.factorial(k + order) * 2**order) for k in range(first)]
    near = pw.mul(pw.mul(_polynomial(pw.power(pw.div(y, 8), 2), rising), pw.power(y, order)), pw.exp(pw.neg(y)))
    falling = [math.prod(((2 * j + 1) ** 2 - 4 * order) / (8 * j + 8) for j in range(k)) for k in range(second)]
    inverse = pw.recip(pw.maximum(y, border))
    asymptotic = pw.div(_polynomial(inverse, [term / math.sqrt(math.tau) for term in falling]), pw.sqrt(y))
    result = pw.where(pw.lt(y, border), near, asymptotic)
    return pw.binary("copysign", result, x) if order else result


@pw.widening
def hypot(x: Node, y: Node) -> Node:
    """No square overflows, and an infinity wins over a NaN."""
    x, y = pw.absolute(x), pw.absolute(y)
    large = pw.maximum(x, y)
    result = pw.mul(large, pw.sqrt(pw.add(pw.power(pw.div(pw.minimum(x, y), large), 2), 1)))
    return pw.where(pw.either(pw.isinf(x), pw.isinf(y)), math.inf, pw.where(pw.eq(large, 0), 0, result))


@pw.widening
def exp2(x: Node) -> Node:
    """The whole part goes into the exponent's bits, in two halves so that the result may be subnormal or infinite."""
    info, integer = np.finfo(x.dtype.numpy), REINTERPRETED[x.dtype]
    whole = pw.unary("round", pw.clamp(x, -3 * info.maxexp // 2, 3 * info.maxexp // 2))
    result, exponent = pw.exp(pw.mul(pw.sub(x, whole), math.log(2))), pw.cast(whole, integer)
    half = pw.binary("shr", exponent, 1)
    for part in (half, pw.sub(exponent, half)):
        result = pw.mul(result, Unary("reinterpret", pw.binary("shl", pw.add(part, info.maxexp - 1), info.nmant)))
    return result
