"""Ops on each element. ONNX promotes nothing: operands share a type unless an op says otherwise."""

from collections.abc import Callable
from functools import partial, reduce

from satura.composite import pointwise as pw
from satura.composite import views
from satura.composite.pointwise import Operand, widening
from satura.errors import UnsupportedError
from satura.frontends.onnx.table import Op, choose, element_type, lowers
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Constant, Node, constant

_SAME_NAME = (
    "Abs Neg Floor Ceil Round Sqrt Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
)


@widening
def softplus(x: Node) -> Node:
    return pw.add(pw.relu(x), pw.log1p(pw.exp(pw.neg(pw.absolute(x)))))


@widening
def softsign(x: Node) -> Node:
    return pw.div(x, pw.add(pw.absolute(x), 1))


@widening
def elu(x: Node, alpha: float, gamma: float = 1, inside: float = 1) -> Node:
    return pw.mul(pw.where(pw.lt(0, x), x, pw.mul(pw.unary("expm1", pw.div(x, inside)), alpha)), gamma)


@widening
def hard_sigmoid(x: Node, alpha: float, beta: float) -> Node:
    return pw.clamp(pw.add(pw.mul(x, alpha), beta), 0, 1)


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


_UNARY: dict[str, Callable[[Node], Node]] = {name: partial(pw.unary, name.lower()) for name in _SAME_NAME.split()} | {
    "Reciprocal": pw.recip,
    "Not": partial(pw.unary, "not"),
    "BitwiseNot": partial(pw.unary, "not"),
    "IsNaN": pw.isnan,
    "Sign": lambda x: pw.where(pw.isnan(x), x, pw.sign(x)),
    "Erf": lambda x: pw.cast(pw.unary("erf", as_float(x)), x.dtype),
    "Relu": pw.relu,
    "Sigmoid": pw.sigmoid,
    "Softplus": softplus,
    "Softsign": softsign,
}
_BINARY: dict[str, str | Callable[[Node, Node], Node]] = {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Div": divide,
    "Pow": _power,
    "And": "and",
    "Or": "or",
    "Xor": "xor",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
    "Greater": "gt",
    "GreaterOrEqual": "ge",
}


@lowers(" ".join(_UNARY))
def _unary(op: Op, x: Node) -> Node:
    return _UNARY[op.name](x)


@lowers(" ".join(_BINARY))
def _binary(op: Op, x: Node, y: Node, broadcast: int = 0, axis: int | None = None) -> Node:
    if broadcast and axis is not None:  # Before opset 7, `axis` is where the dims of `y` start.
        y = _starting_at(y, views.axis(axis, len(x.shape)), x)
    fn = _BINARY[op.name]
    return pw.binary(fn, x, y) if isinstance(fn, str) else fn(x, y)


def _starting_at(y: Node, dim: int, x: Node) -> Node:
    return views.reshape(y, y.shape + (1,) * (len(x.shape) - dim - len(y.shape)))


@lowers("Max Min Sum Mean")
def _variadic(op: Op, *operands: Node) -> Node:
    result = reduce(partial(pw.binary, {"Max": "max", "Min": "min"}.get(op.name, "add")), map(pw.widen, operands))
    return pw.cast(pw.div(result, len(operands)) if op.name == "Mean" else result, operands[0].dtype)


@lowers("Mod")
def _mod(op: Op, x: Node, y: Node, *, fmod: int) -> Node:
    return pw.binary("fmod" if fmod else "mod", x, y)


@lowers("BitShift")
def _shift(op: Op, x: Node, y: Node, *, direction: str) -> Node:
    return pw.binary(choose("direction", direction, {"LEFT": "shl", "RIGHT": "shr"}), x, y)


@lowers("Where")
def _where(op: Op, condition: Node, x: Node, y: Node) -> Node:
    return pw.where(condition, x, y)


@lowers("Clip")
def _clip(op: Op, x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    return pw.clamp(x, min, max)


@lowers("IsInf")
def _isinf(op: Op, x: Node, *, detect_negative: int, detect_positive: int) -> Node:
    wanted = pw.where(pw.lt(x, 0), constant(detect_negative, DType.bool), detect_positive)
    return pw.both(pw.isinf(x), wanted)


@lowers("Cast CastLike")
def _cast(op: Op, x: Node, like: Node | None = None, *, to: int = 0, saturate: int = 1, round_mode: str = "") -> Node:
    """`saturate` and `round_mode` concern only 8-bit floats."""
    return pw.cast(x, like.dtype if like else element_type(to))


@lowers("BitCast")
def _bit_cast(op: Op, x: Node, *, to: int) -> Node:
    dtype = element_type(to)
    if dtype is not x.dtype and (x.dtype.is_float or not dtype.is_integer or dtype.itemsize != x.dtype.itemsize):
        raise UnsupportedError(f"the bits of {x.dtype.name} cannot be read as {dtype.name}")
    return pw.cast(x, dtype)


@lowers("Elu Selu")
def _elu(op: Op, x: Node, *, alpha: float, gamma: float = 1) -> Node:
    return elu(x, alpha, gamma)


@lowers("Celu")
def _celu(op: Op, x: Node, *, alpha: float) -> Node:
    return elu(x, alpha, inside=alpha)


@lowers("LeakyRelu")
def _leaky_relu(op: Op, x: Node, *, alpha: float) -> Node:
    return pw.leaky_relu(x, alpha)


@lowers("PRelu")
def _prelu(op: Op, x: Node, slope: Node) -> Node:
    return pw.leaky_relu(x, _starting_at(slope, 1, x) if op.version < 7 and len(slope.shape) == 1 else slope)


@lowers("HardSigmoid")
def _hard_sigmoid(op: Op, x: Node, *, alpha: float, beta: float) -> Node:
    return hard_sigmoid(x, alpha, beta)


@lowers("ThresholdedRelu")
def _thresholded_relu(op: Op, x: Node, *, alpha: float) -> Node:
    return thresholded_relu(x, alpha)


@lowers("Gelu")
def _gelu(op: Op, x: Node, *, approximate: str) -> Node:
    return pw.gelu(x, approximate)


@lowers("Dropout")
def _dropout(
    op: Op, x: Node, ratio: Operand | None = None, training: Node | None = None, *, seed: int = 0, is_test: int = 1
) -> list[Node]:
    if (not is_test or (training and op.number(training))) and (ratio is None or op.number(ratio)):
        raise UnsupportedError("in training mode it needs random numbers, which are not supported")
    return [x, constant(1, x.dtype if op.version < 10 else DType.bool, x.shape)]
