"""Shape arithmetic on symbols: single elements of tensors that depend on sizes, as ints or as `Symbolic`.

Only the elements that are asked for are computed, so a side of a Where that is not taken leaves no guard.
"""

import operator
from collections.abc import Callable, Collection
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from satura.ir.dtypes import Array, DType
from satura.ir.graph.nodes import (
    Binary,
    Cast,
    Constant,
    Gather,
    Iota,
    Node,
    Reduce,
    Select,
    Unary,
    View,
    constant,
    dims,
)
from satura.ir.graph.reference import evaluate_boxes
from satura.ir.sizes import Symbol, Symbolic, equal, hint, symbols_in

Position = tuple[int, ...]


class PinnedError(Exception):
    """A shape or a branch depends on these symbols in a way that takes their values."""

    def __init__(self, symbols: Collection[Symbol]) -> None:
        self.symbols = symbols


def _truncated(x: int, y: int) -> int:
    return x // y if (x >= 0) == (y > 0) else -(-x // y)


def _ordered(x: int, y: int) -> tuple[int, int]:
    """The guard that keeps them so admits a tie."""
    low, high = sorted((x, y), key=hint)
    return (low, high) if low <= high else (high, low)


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


class Elements:
    def __init__(self, symbols: Callable[[Node], frozenset[Symbol]], values: Callable[[Node], Array]) -> None:
        """`symbols` gives those that a node depends on, and `values` computes a node that depends on none."""
        self._symbols, self._values = symbols, values
        self._found: dict[tuple[Node, Position], Any] = {}

    def at(self, x: Node, position: Position) -> Any:
        if (x, position) not in self._found:
            try:
                self._found[x, position] = self._compute(x, position)
            except RecursionError:  # A long loop over sizes.
                raise PinnedError(self._symbols(x)) from None
        return self._found[x, position]

    def _compute(self, x: Node, position: Position) -> Any:
        match x:
            case Constant():
                return x.value
            case Iota(_, dim):
                return position[dim]
            case View(source, shape, index, valid, fill):
                here = dict(zip(dims(shape), position, strict=True))
                if fill and any(test.evaluate(here) < 0 for test in valid):
                    return fill.value
                return self.at(source, tuple(each.evaluate(here) for each in index))
            case _ if not self._symbols(x):
                return self._values(x)[tuple(map(concrete, position))].item()
            case Select(condition, first, second):
                return self.at(first if self.at(condition, position) else second, position)
            case Cast() | Unary() | Binary():
                return _applied(x, [self.at(operand, position) for operand in x.operands])
            case Gather(source, indices):
                place = tuple(self.at(index, position) for index in indices)
                if not all(0 <= at < size for at, size in zip(place, source.shape, strict=True)):
                    raise IndexError(f"index {place} is out of range for shape {source.shape}")
                return self.at(source, place)
            case Reduce(fn, source, over) if source.size != 0 and not symbols_in(source.size):
                kept, scalar = iter(position), constant(0, x.dtype)
                spans = [range(size) if dim in over else [next(kept)] for dim, size in enumerate(source.shape)]
                terms = (self.at(source, place) for place in product(*spans))
                return reduce(lambda a, b: _applied(Binary(fn, scalar, scalar), [a, b]), terms)
        raise PinnedError(self._symbols(x))


def _applied(x: Node, operands: list[Any]) -> Any:
    """The pointwise op of `x` on single numbers."""
    if any(isinstance(operand, Symbolic) for operand in operands):
        match x:
            case Cast(_, DType.bool):
                return not equal(operands[0], 0)
            case Cast(_, dtype) if dtype.is_integer:
                return _unwrapped(operands[0], dtype)
            case Unary(fn) | Binary(fn) if fn in _EXACT:
                return _unwrapped(_EXACT[fn](*operands), x.dtype)
    numbers = tuple(constant(concrete(value), y.dtype) for value, y in zip(operands, x.operands, strict=True))
    return evaluate_boxes([x.with_operands(numbers)], [], {})[0].item()


def _unwrapped(value: Any, dtype: DType) -> Any:
    """Polynomials do not wrap around, so a narrow type gets guards that it does not either."""
    if dtype.is_integer and dtype is not DType.int64:
        bounds = np.iinfo(dtype.numpy)
        if not bounds.min <= value <= bounds.max:
            return constant(concrete(value), dtype).value
    return value


def concrete(value: Any) -> Any:
    if isinstance(value, Symbolic):
        raise PinnedError(value.symbols)
    return value
