"""Evaluates single elements of tensors that depend on symbols, to ints or `Symbolic`s, for `constant_folding.py`."""

import operator
from collections.abc import Callable, Collection
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from satura.composite.pointwise import cast
from satura.ir.dtypes import Array, DType
from satura.ir.graph.nodes import Binary, Cast, Constant, Gather, Iota, Node, Reduce, Select, Unary, View, dims
from satura.ir.graph.reference import evaluate_boxes
from satura.ir.sizes import Symbol, Symbolic, equal, hint, symbols_in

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


class SymbolicEvaluator:
    """It computes only the elements that are asked for, so the side of a Where that is not taken leaves no guard."""

    def __init__(self, symbols: Callable[[Node], frozenset[Symbol]], values: Callable[[Node], Array]) -> None:
        """`symbols` gives the symbols that a node depends on, and `values` computes a node that depends on none."""
        self._symbols, self._values = symbols, values
        self._found: dict[tuple[Node, Position], Any] = {}

    def at(self, x: Node, position: Position) -> Any:
        if (x, position) not in self._found:
            try:
                self._found[x, position] = self._compute(x, position)
            except RecursionError:  # An unrolled loop over sizes can be deeper than Python's stack.
                raise NeedsSizesError(self._symbols(x)) from None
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
                return _apply(x, [self.at(operand, position) for operand in x.operands])
            case Gather(source, indices):
                place = tuple(self.at(index, position) for index in indices)
                if not all(0 <= at < size for at, size in zip(place, source.shape, strict=True)):
                    raise IndexError(f"index {place} is out of range for shape {source.shape}")
                return self.at(source, place)
            case Reduce(fn, source, over) if source.size != 0 and not symbols_in(source.size):
                kept, scalar = iter(position), cast(0, x.dtype)
                spans = [range(size) if dim in over else [next(kept)] for dim, size in enumerate(source.shape)]
                terms = (self.at(source, place) for place in product(*spans))
                return reduce(lambda a, b: _apply(Binary(fn, scalar, scalar), [a, b]), terms)
        raise NeedsSizesError(self._symbols(x))


def _apply(x: Node, operands: list[Any]) -> Any:
    """The pointwise op of `x` on single numbers."""
    if any(isinstance(operand, Symbolic) for operand in operands):
        match x:
            case Cast(_, DType.bool):
                return not equal(operands[0], 0)
            case Cast(_, dtype) if dtype.is_integer:
                return _without_overflow(operands[0], dtype)
            case Unary(fn) | Binary(fn) if fn in _EXACT:
                return _without_overflow(_EXACT[fn](*operands), x.dtype)
    numbers = tuple(cast(concrete(value), y.dtype) for value, y in zip(operands, x.operands, strict=True))
    return evaluate_boxes([x.with_operands(numbers)], [], {})[0].item()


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
        raise NeedsSizesError(value.symbols)
    return value
