"""Pointwise ops on nodes, for the front ends and the other composite ops. They broadcast and take Python numbers,
but each front end promotes dtypes by its own rules."""

import math
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec

import numpy as np

from satura.composite.views import broadcast, broadcast_shapes
from satura.errors import DTypeError, UnsupportedError
from satura.ir.dtypes import DType
from satura.ir.functions import BINARY, DIVISIONS, UNARY
from satura.ir.graph import arithmetic
from satura.ir.graph.nodes import Binary, Cast, Constant, Node, Select, Unary, constant, number
from satura.ir.sizes import Symbolic, at_most

Operand = Node | float
P = ParamSpec("P")

ON_BOOL = {"add": "or", "max": "or", "mul": "and", "min": "and"}


def cast(x: Operand, dtype: DType) -> Node:
    if isinstance(x, Symbolic):
        return cast(_size(x), dtype)
    if not isinstance(x, Node):
        return constant(x, dtype)
    if x.dtype is dtype:
        return x
    if isinstance(x, Constant):
        with np.errstate(all="ignore"):
            return constant(x.value, dtype, x.shape)
    return Cast(x, dtype)


def _size(x: Symbolic) -> Node:
    """A symbolic size as an int64 node. One that may be negative is built as a difference of two that are not."""
    if at_most(0, x):
        return number(x, DType.int64)
    terms = [(product, -n) for product, n in x.terms if n < 0]
    lack: int = Symbolic(tuple(terms)) if terms and terms[0][0] else sum(n for _, n in terms)  # type: ignore[call-overload]
    return sub(number(x + lack, DType.int64), number(lack, DType.int64))


def widen(x: Node) -> Node:
    return cast(x, x.dtype.widened)


def widening(op: Callable[Concatenate[Node, P], Node]) -> Callable[Concatenate[Node, P], Node]:
    """Run a composite on float32 in place of 16-bit floats, and round once, at its end."""

    def wide(argument: Any) -> Any:
        return widen(argument) if isinstance(argument, Node) else argument

    @wraps(op)
    def run(x: Node, /, *args: P.args, **kwargs: P.kwargs) -> Node:
        call: Callable[..., Node] = op
        return cast(call(widen(x), *map(wide, args), **{name: wide(kwargs[name]) for name in kwargs}), x.dtype)

    return run


def unary(fn: str, x: Node) -> Node:
    if not x.dtype.is_float and fn in ("floor", "ceil", "trunc", "round"):
        return x
    if x.dtype not in UNARY[fn]:
        raise DTypeError(f"{fn} does not take {x.dtype.name}")
    return cast(Unary(fn, widen(x)), x.dtype)


def binary(fn: str, x: Operand, y: Operand) -> Node:
    """`fn` is from the table of binary functions, or "gt" or "ge"."""
    if fn in ("gt", "ge"):
        return binary("l" + fn[1], y, x)
    dtype = _shared_dtype(fn, x, y)
    if dtype is DType.bool:
        if fn in ("lt", "le"):
            return binary(fn, cast(x, DType.uint8), cast(y, DType.uint8))
        fn = ON_BOOL.get(fn, fn)
    if dtype not in BINARY[fn]:
        raise DTypeError(f"{fn} does not take {dtype.name}")
    # A number is compared after rounding to the tensor's type, but enters arithmetic unrounded.
    rounded = dtype if fn in ("lt", "le", "eq", "ne") else dtype.widened
    result = _simplified(fn, *_broadcast(widen(cast(x, rounded)), widen(cast(y, rounded))))
    return result if result.dtype is DType.bool else cast(result, dtype)


def where(condition: Node, x: Operand, y: Operand) -> Node:
    dtype = _shared_dtype("where", x, y)
    condition, x, y = _broadcast(cast(condition, DType.bool), cast(x, dtype), cast(y, dtype))
    if isinstance(condition, Constant):
        return x if condition.value else y
    return Select(condition, x, y)


def _shared_dtype(op: str, x: Operand, y: Operand) -> DType:
    dtypes = [side.dtype for side in (x, y) if isinstance(side, Node)]
    if len(set(dtypes)) != 1:
        raise DTypeError(f"{op} needs tensors of one dtype, not {dtypes}")
    return dtypes[0]


def _broadcast(*nodes: Node) -> list[Node]:
    shape = broadcast_shapes(*(node.shape for node in nodes))
    return [broadcast(node, shape) for node in nodes]


def _simplified(fn: str, x: Node, y: Node) -> Node:
    """`fn(x, y)` with constants folded. Only exact identities apply, so `x * 0` and `x + 0.0` stay."""
    if isinstance(y, Constant):
        value = y.value
        if isinstance(x, Constant) and (value != 0 or fn not in DIVISIONS):
            with np.errstate(all="ignore"):
                folded = arithmetic.binary(fn, *(np.frombuffer(side.data, side.dtype.numpy) for side in (x, y)))
            return Constant(folded.tobytes(), x.shape, DType.of(folded.dtype))
        if fn == "div" and abs(math.frexp(value)[0]) == 0.5 and 2.0**-100 < abs(value) < 2.0**100:
            return _simplified("mul", x, constant(1 / value, y.dtype, y.shape))
        if (fn == "mul" and value == 1) or (fn in ("add", "sub") and value == 0 and not y.dtype.is_float):
            return x
    if fn in ("and", "or") and x.dtype is DType.bool:
        for known, other in ((x, y), (y, x)):
            if isinstance(known, Constant) and known.value == (fn == "and"):
                return other
    return Binary(fn, x, y)


add, sub, mul, div = (partial(binary, fn) for fn in ("add", "sub", "mul", "div"))
maximum, minimum = (partial(binary, fn) for fn in ("max", "min"))
lt, le, eq, ne = (partial(binary, fn) for fn in ("lt", "le", "eq", "ne"))
both, either = (partial(binary, fn) for fn in ("and", "or"))
neg, absolute, recip, sqrt = (partial(unary, fn) for fn in ("neg", "abs", "recip", "sqrt"))
exp, log, log1p, tanh = (partial(unary, fn) for fn in ("exp", "log", "log1p", "tanh"))


def isnan(x: Node) -> Node:
    return ne(x, x) if x.dtype.is_float else constant(False, DType.bool, x.shape)


def isinf(x: Node) -> Node:
    return eq(absolute(x), math.inf) if x.dtype.is_float else constant(False, DType.bool, x.shape)


def sign(x: Node) -> Node:
    """-1, 0 or 1. NaN gives 0."""
    return x if x.dtype is DType.bool else sub(cast(lt(0, x), x.dtype), cast(lt(x, 0), x.dtype))


def clamp(x: Node, low: Operand | None, high: Operand | None) -> Node:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@widening
def rsqrt(x: Node) -> Node:
    return recip(sqrt(x))


@widening
def power(x: Node, exponent: Operand) -> Node:
    """Small integer and half powers are products and roots, as in PyTorch."""
    exponent = cast(exponent, x.dtype) if isinstance(exponent, Symbolic) else exponent
    if not isinstance(exponent, Node):
        if exponent == 0:
            return constant(1, x.dtype, x.shape)
        if exponent == 1:
            return x
        if exponent in (2, 3) or (not x.dtype.is_float and exponent > 0):
            half = power(x, int(exponent) // 2)
            return mul(mul(half, half), x) if exponent % 2 else mul(half, half)
        if x.dtype.is_float and exponent == 0.5:
            return sqrt(x)
        if x.dtype.is_float and exponent in (-0.5, -1, -2):
            return recip(power(x, -exponent))
    if x.dtype.is_float:
        return binary("pow", x, exponent)
    if not isinstance(exponent, Node) or not x.dtype.is_integer:
        raise UnsupportedError(f"{x.dtype.name} cannot be raised to the power {exponent}")
    return _integer_power(x, cast(exponent, x.dtype))


def _integer_power(x: Node, exponent: Node) -> Node:
    """By squaring, with wrap-around. A negative power truncates towards zero."""
    result: Node = constant(1, x.dtype)
    square = x
    for bit in range(8 * x.dtype.itemsize - (x.dtype is not DType.uint8)):
        result = mul(result, where(ne(both(exponent, 1 << bit), 0), square, 1))
        square = mul(square, square)
    return where(both(lt(exponent, 0), ne(absolute(x), 1)), 0, result)


@widening
def logaddexp(x: Node, y: Node) -> Node:
    total = add(maximum(x, y), log1p(exp(neg(absolute(sub(x, y))))))
    return where(both(isinf(x), eq(x, y)), x, total)


def relu(x: Node) -> Node:
    return maximum(x, 0)


@widening
def leaky_relu(x: Node, slope: Operand) -> Node:
    return where(lt(0, x), x, mul(x, slope))


@widening
def sigmoid(x: Node) -> Node:
    return recip(add(exp(neg(x)), 1))


@widening
def silu(x: Node) -> Node:
    return div(x, add(exp(neg(x)), 1))


@widening
def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        step = unary("erf", mul(x, math.sqrt(0.5)))
    elif approximate == "tanh":
        step = tanh(mul(add(x, mul(power(x, 3), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        raise UnsupportedError(f"gelu can be approximated by 'none' or 'tanh', not by {approximate!r}")
    return mul(mul(x, 0.5), add(step, 1))
