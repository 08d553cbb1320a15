"""Lowering rules for ONNX's elementwise ops, which never promote types. `lowering.py` finds them in the table."""

from collections.abc import Callable
from functools import partial, reduce

from satura.composite import bits, views
from satura.composite import pointwise as pw
from satura.composite.pointwise import Operand, widening
from satura.errors import UnsupportedError
from satura.frontends.onnx.table import Op, choose, element_type, lowers
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Constant, Node, constant


@lowers("Softplus")
@widening
def softplus(x: Node) -> Node:
    return pw.add(pw.relu(x), pw.log1p(pw.exp(pw.neg(pw.absolute(x)))))


@lowers("Softsign")
@widening
def softsign(x: Node) -> Node:
    return pw.div(x, pw.add(pw.absolute(x), 1))


@lowers("Elu Selu")
@widening
def elu(x: Node, alpha: float, gamma: float = 1, divisor: float = 1) -> Node:
    return pw.mul(pw.where(pw.lt(0, x), x, pw.mul(pw.unary("expm1", pw.div(x, divisor)), alpha)), gamma)


@lowers("HardSigmoid")
@widening
def hard_sigmoid(x: Node, alpha: float, beta: float) -> Node:
    return pw.clamp(pw.add(pw.mul(x, alpha), beta), 0, 1)


@lowers("ThresholdedRelu")
def thresholded_relu(x: Node, alpha: float) -> Node:
    return pw.where(pw.lt(alpha, x), x, 0)


def as_float(x: Node) -> Node:
    return x if x.dtype.is_float else pw.cast(x, DType.float64)


def divide(x: Node, y: Operand) -> Node:
    return pw.binary("div" if x.dtype.is_float else "truncdiv", x, y)


def _power(x: Node, y: Node) -> Node:
    shape = views.broadcast_shapes(x.shape, y.shape)
    if isinstance(y, Constant) and y.value in (1, 2, 3):
        return views.broadcast(pw.power(x, int(y.value)), shape)
    if x.dtype.is_integer and y.dtype.is_integer:
        return pw.cast(pw.power(pw.cast(x, DType.int64), pw.cast(y, DType.int64)), x.dtype)
    # An integer exponent must keep its parity, so it is not rounded to float32.
    wide = x.dtype.widened if x.dtype.widened is y.dtype.widened else DType.float64
    return pw.cast(pw.binary("pow", pw.cast(x, wide), pw.cast(y, wide)), x.dtype)


_UNARY = "Abs Neg Floor Ceil Round Sqrt Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
_ARITHMETIC = "Add Sub Mul And Or Xor BitwiseAnd BitwiseOr BitwiseXor"
_COMPARISONS = {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"}
_FUNCTIONS = {name: name.removeprefix("Bitwise").lower() for name in _ARITHMETIC.split()} | _COMPARISONS
_BINARY: dict[str, Callable[[Node, Node], Node]] = {"Div": divide, "Pow": _power}
_BINARY |= {name: partial(pw.binary, fn) for name, fn in _FUNCTIONS.items()}

lowers(_UNARY)(lambda op, x: pw.unary(op.name.lower(), x))
lowers("Not BitwiseNot")(partial(pw.unary, "not"))
lowers("Reciprocal")(pw.recip)
lowers("IsNaN")(pw.isnan)
lowers("Sign")(lambda x: pw.where(pw.isnan(x), x, pw.sign(x)))
lowers("Erf")(lambda x: pw.cast(pw.unary("erf", as_float(x)), x.dtype))
lowers("Relu")(pw.relu)
lowers("LeakyRelu")(lambda x, alpha: pw.leaky_relu(x, slope=alpha))
lowers("Celu")(lambda x, alpha: elu(x, alpha, divisor=alpha))
lowers("Sigmoid")(pw.sigmoid)
lowers("Gelu")(pw.gelu)
lowers("Where")(pw.where)
lowers("Clip")(lambda x, min=None, max=None: pw.clamp(x, min, max))
lowers("Mod")(lambda x, y, fmod: pw.binary("fmod" if fmod else "mod", x, y))


@lowers(" ".join(_BINARY))
def _binary(op: Op, x: Node, y: Node, broadcast: int = 0, axis: int | None = None) -> Node:
    if broadcast and axis is not None:  # Before opset 7, `axis` is where the dims of `y` start.
        y = _starting_at(y, views.axis(axis, len(x.shape)), x)
    return _BINARY[op.name](x, y)


def _starting_at(y: Node, dim: int, x: Node) -> Node:
    """`y` with trailing dims of size 1, so that it broadcasts against the dims of `x` from `dim` on."""
    return views.reshape(y, y.shape + (1,) * (len(x.shape) - dim - len(y.shape)))


@lowers("Max Min Sum Mean")
def _variadic(op: Op, *operands: Node) -> Node:
    result = reduce(partial(pw.binary, {"Max": "max", "Min": "min"}.get(op.name, "add")), map(pw.widen, operands))
    return pw.cast(pw.div(result, len(operands)) if op.name == "Mean" else result, operands[0].dtype)


@lowers("BitShift")
def _shift(x: Node, y: Node, *, direction: str) -> Node:
    return pw.binary(choose("direction", direction, {"LEFT": "shl", "RIGHT": "shr"}), x, y)


@lowers("IsInf")
def _isinf(x: Node, *, detect_negative: int, detect_positive: int) -> Node:
    wanted = pw.where(pw.lt(x, 0), constant(detect_negative, DType.bool), detect_positive)
    return pw.both(pw.isinf(x), wanted)


@lowers("Cast CastLike", ignores="saturate round_mode")  # Those concern only 8-bit floats.
def _cast(op: Op, x: Node, like: Node | None = None, *, to: int = 0) -> Node:
    result = pw.cast(x, like.dtype if like else element_type(to))
    if result is not x:
        op.explicit_casts.add(result)
    return result


@lowers("BitCast")
def _bit_cast(op: Op, x: Node, *, to: int) -> Node:
    if (dtype := element_type(to)).itemsize != x.dtype.itemsize:
        raise UnsupportedError(f"the bits of {x.dtype.name} cannot be read as {dtype.name}")
    if x.dtype is DType.float16:  # It may still be held as a float32, and the bits must be those of the rounded value.
        x = _cast(op, pw.widen(x), x)
    return bits.bitcast(x, dtype)


@lowers("PRelu")
def _prelu(op: Op, x: Node, slope: Node) -> Node:
    return pw.leaky_relu(x, _starting_at(slope, 1, x) if op.version < 7 and len(slope.shape) == 1 else slope)
