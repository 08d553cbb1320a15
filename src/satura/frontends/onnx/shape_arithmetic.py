"""Evaluates single elements of tensors, for `constant_folding.py`: to numbers, to symbolic sizes where those can say
it exactly, and else to the scalar nodes from which a kernel computes them."""

import operator
from collections.abc import Callable, Collection
from fractions import Fraction
from functools import reduce
from itertools import product
from math import lcm
from typing import Any, NamedTuple

import numpy as np

from satura.composite import views
from satura.composite.pointwise import cast
from satura.errors import UnsupportedError
from satura.ir.dtypes import Array, DType
from satura.ir.graph.decided import is_decided, surely
from satura.ir.graph.nodes import Binary, Cast, Constant, Gather, Iota, Node, Reduce, Select, Unary, View, dims
from satura.ir.graph.reference import evaluate_boxes
from satura.ir.index import const
from satura.ir.sizes import Symbol, Symbolic, equal, hint, symbols_in

_LONGEST_FOLD = 64
_WHOLE = {DType.float32: 2**24, DType.float64: 2**53}  # Each holds all integers up to this.
_SIMPLEST = 1 << 10  # A constant with a larger numerator or denominator would leave few sizes exact.

Position = tuple[int, ...]


class NeedsSizesError(Exception):
    """A shape or a branch cannot be written in these symbols, so they must be specialised to concrete sizes."""

    def __init__(self, symbols: Collection[Symbol]) -> None:
        self.symbols = symbols


def _truncated(x: int, y: int) -> int:
    return x // y if (x >= 0) == (y > 0) else -(-x // y)


def _ordered(x: int, y: int) -> tuple[int, int]:
    """The smaller and the larger. It compares with `<=`, so that the guard which it records also allows a tie."""
    low, high = sorted((x, y), key=hint)
    return (low, high) if low <= high else (high, low)


# The pointwise functions that can be applied to symbolic sizes.
_EXACT: dict[str, Callable[..., Any]] = {
    "neg": operator.neg,
    "abs": abs,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "truncdiv": _truncated,
    "fmod": lambda x, y: x - _truncated(x, y) * y,
    "max": lambda x, y: _ordered(x, y)[1],
    "min": lambda x, y: _ordered(x, y)[0],
    "lt": operator.lt,
    "le": operator.le,
    "eq": equal,
    "ne": lambda x, y: not equal(x, y),
}
_COMPARING = {"abs", "max", "min", "lt", "le", "eq", "ne"}


class _InexactError(Exception):
    """No symbolic size says what an op gives."""


class _Ratio(NamedTuple):
    """A float that is computed from sizes. A rounded one is a quotient, and is still right to the whole number."""

    top: int
    bottom: int
    is_rounded: bool = False


class SymbolicEvaluator:
    """It computes only the elements that are asked for, so the side of a Where that is not taken leaves no guard."""

    def __init__(self, is_known: Callable[[Node], bool], values: Callable[[Node], Array]) -> None:
        """`values` computes a node of which `is_known` holds."""
        self._is_known, self._values = is_known, values
        self._found: dict[tuple[Node, Position], Any] = {}

    def element(self, x: Node, position: Position) -> Any:
        found = self._at(x, position)
        return _scalar(x, position) if isinstance(found, _Ratio) else found

    def _at(self, x: Node, position: Position) -> Any:
        if (x, position) not in self._found:
            try:
                self._found[x, position] = self._compute(x, position)
            except (_InexactError, RecursionError):  # An unrolled loop over sizes can be deeper than Python's stack.
                self._found[x, position] = _scalar(x, position)
        return self._found[x, position]

    def _exact(self, x: Node, position: Position) -> Any:
        if isinstance(found := self._at(x, position), Node):
            raise _InexactError
        return found

    def _compute(self, x: Node, position: Position) -> Any:
        match x:
            case Constant():
                return x.value
            case Iota(_, dim):
                return position[dim]
            case View(source, shape, index, valid, fill):
                here = dict(zip(dims(shape), position, strict=True))
                if fill and not all(_applied("le", [0, test.evaluate(here)]) for test in valid):
                    return fill.value
                return self._at(source, tuple(each.evaluate(here) for each in index))
            case _ if self._is_known(x) and not symbols_in(*position):
                return self._values(x)[position].item()
            case Select(condition, first, second):
                return self._at(first if self._exact(condition, position) else second, position)
            case Cast(source, dtype) if source.dtype.is_integer and dtype is DType.int64:
                found = self._at(source, position)
                return cast(found, dtype) if isinstance(found, Node) else found
            case Cast() | Unary() | Binary():
                return _apply(x, [self._exact(operand, position) for operand in x.operands])
            case Gather(source, indices):
                place = tuple(self._exact(index, position) for index in indices)
                if is_decided(*place, *source.shape):
                    raise _InexactError
                if not all(0 <= at < size for at, size in zip(place, source.shape, strict=True)):
                    raise IndexError(f"index {place} is out of range for shape {source.shape}")
                return self._at(source, place)
            case Reduce(fn, source, over) if not symbols_in(source.size) and 0 < source.size <= _LONGEST_FOLD * x.size:
                kept, scalar = iter(position), cast(0, x.dtype)
                spans = [range(size) if dim in over else [next(kept)] for dim, size in enumerate(source.shape)]
                terms = (self._exact(source, place) for place in product(*spans))
                return reduce(lambda a, b: _apply(Binary(fn, scalar, scalar), [a, b]), terms)
        raise _InexactError


def _scalar(x: Node, position: Position) -> Node:
    return views.view(x, (), list(map(const, position)))


def _apply(x: Node, operands: list[Any]) -> Any:
    """The pointwise op of `x` on single numbers."""
    if not any(isinstance(operand, Symbolic | _Ratio) for operand in operands):
        numbers = tuple(cast(value, y.dtype) for value, y in zip(operands, x.operands, strict=True))
        return evaluate_boxes([x.with_operands(numbers)], [], {})[0].item()
    match x:
        case _ if x.operands[0].dtype.is_float:
            return _on_floats(x, list(map(_ratio, operands)))
        case Cast(_, DType.bool):
            return _applied("ne", [operands[0], 0])
        case Cast(_, dtype):
            return _without_overflow(operands[0], dtype) if dtype.is_integer else _float(operands[0], 1, dtype)
        case Unary(fn) | Binary(fn) if fn in _EXACT:
            return _without_overflow(_applied(fn, operands), x.dtype)
    raise _InexactError


def _applied(fn: str, operands: list[Any]) -> Any:
    """An exact function of sizes. What a guard would choose between sizes that data decides is left to a kernel."""
    a, b = (*operands, 0)[:2]
    if fn in _COMPARING and is_decided(a - b):
        weak = fn in ("abs", "max", "min")  # A tie makes no difference to these.
        below, above = surely(b - a - (not weak and fn != "le")), surely(a - b - (not weak and fn != "lt"))
        if not (below or above):
            raise _InexactError
    if fn in ("truncdiv", "fmod") and is_decided(a) and not surely(a):
        raise _InexactError
    return _EXACT[fn](*operands)


def _ratio(x: Any) -> _Ratio:
    if isinstance(x, _Ratio | Symbolic):
        return x if isinstance(x, _Ratio) else _Ratio(x, 1)
    if not np.isfinite(x) or (exact := Fraction(x)).denominator > _SIMPLEST:
        raise _InexactError
    return _Ratio(exact.numerator, exact.denominator)


def _float(top: int, bottom: int, dtype: DType) -> Any:
    """A quotient in a float type, with a guard that the type holds all the digits of its top."""
    if dtype not in _WHOLE or abs(hint(top)) > _WHOLE[dtype] // 4 or not -_WHOLE[dtype] <= top <= _WHOLE[dtype]:
        raise _InexactError
    return top if bottom == 1 else _Ratio(top, bottom, bottom.bit_count() != 1)


def _on_floats(x: Node, operands: list[_Ratio]) -> Any:
    a, b = operands[0], operands[-1]
    match x:
        case Cast(_, dtype) if dtype.is_integer:
            return _without_overflow(_applied("truncdiv", [a.top, a.bottom]), dtype)
        case Unary("floor" | "ceil" | "trunc" as fn):
            sign = -1 if fn == "ceil" else 1
            return sign * _applied("truncdiv" if fn == "trunc" else "floordiv", [sign * a.top, a.bottom])
        case _ if a.is_rounded or b.is_rounded:
            pass
        case Cast(_, dtype) if dtype.is_float:
            return _float(a.top, a.bottom, dtype)
        case Binary("mul"):
            return _float(a.top * b.top, a.bottom * b.bottom, x.dtype)
        case Binary("div") if isinstance(b.top, int) and b.top > 0:
            return _float(a.top * b.bottom, a.bottom * b.top, x.dtype)
        case Binary("add" | "sub" | "max" | "min" | "lt" | "le" | "eq" | "ne" as fn):
            bottom = lcm(a.bottom, b.bottom)
            top = _applied(fn, [each.top * (bottom // each.bottom) for each in (a, b)])
            return _float(top, bottom, x.dtype) if x.dtype.is_float else top
    raise _InexactError


def _without_overflow(value: Any, dtype: DType) -> Any:
    """Symbolic sizes do not wrap around, so comparing with a narrow type's bounds guards that the value fits."""
    if dtype.is_integer and dtype is not DType.int64:
        bounds = np.iinfo(dtype.numpy)
        if not bounds.min <= value <= bounds.max:
            return np.array(concrete(value)).astype(dtype.numpy).item()
    return value


def concrete(value: Any) -> Any:
    """`value`, unless it is symbolic, in which case the model is lowered again with its symbols specialised."""
    if isinstance(value, Symbolic):
        if is_decided(value):
            raise UnsupportedError("it needs a size while compiling that data decides")
        raise NeedsSizesError(value.symbols)
    return value
