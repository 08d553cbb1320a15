"""Finds the conditions under which a mask makes an iteration of a fold loop idle, so that `lower.py` can skip it."""

from functools import lru_cache
from math import inf
from typing import Any

from satura.ir.dtypes import DType
from satura.ir.functions import identity
from satura.ir.index import Index
from satura.ir.values.nodes import (
    Apply,
    Band,
    Final,
    IndexTest,
    Literal,
    Load,
    Rebased,
    Reduction,
    RunningMax,
    Value,
    walk,
)


@lru_cache(maxsize=1 << 10)
def skip_conditions(folds: tuple[Value, ...], band: Band) -> tuple[Index, ...]:
    """Indices such that a position where any of them is negative contributes nothing to any of the folds."""
    tests = [x for x in walk(folds) if isinstance(x, IndexTest) and x.index.is_affine and not x.axes.isdisjoint(band)]
    return tuple(
        -1 - test.index if holds else test.index
        for test in tests
        for holds in (False, True)
        if all(_is_idle(fold, _Assuming(test, holds)) for fold in folds)
    )


class _Assuming:
    """Constant propagation, given the outcome of one test. It maps a value to its constant, or to None."""

    def __init__(self, test: IndexTest, holds: bool) -> None:
        self.known: dict[Value, Any] = {test: holds}

    def __call__(self, value: Value) -> Any:
        if value not in self.known:
            self.known[value] = self._evaluate(value)
        return self.known[value]

    def _evaluate(self, value: Value) -> Any:
        if isinstance(value, Literal):
            return value.number.value
        if not isinstance(value, Apply):
            return None
        known = [self(x) for x in value.operands]
        # Only a zero or -inf that comes from the mask may absorb a NaN. One that the user wrote may not.
        masked = [None if isinstance(x, Literal) else self(x) for x in value.operands]
        is_bool = value.dtype is DType.bool
        match value.fn, *known:
            case "select", bool(condition), x, y:
                return x if condition else y
            case "select", _, x, y if x == y == 0 and 0 in masked:
                return 0
            case "not", bool(x):
                return not x
            case "and" | "or", x, y if is_bool:
                decisive = value.fn == "or"
                return decisive if decisive in (x, y) else None if None in (x, y) else not decisive
            case "eq" | "ne", x, y if None not in known:
                return (x == y) == (value.fn == "eq")
            case "bool", x if x is not None:
                return bool(x)
            case "f16" | "bf16" | "f32" | "f64", x if x in (0, 1, -inf):
                return float(x)
            case "add", _, _ if -inf in masked:
                return -inf
            case "sub", x, _ if x == -inf and isinstance(value.operands[1], RunningMax):
                return -inf
            case "min", _, 0 if self._is_masked_difference(value.operands[0]):
                return -inf
            case "mul" | "div", x, y if x == -inf and isinstance(y, float) and 0 < y < inf:
                return -inf
            case "mul", _, _ if 0 in masked:
                return 0
            case "exp", x if x == -inf:
                return 0
        return None

    def _is_masked_difference(self, value: Value) -> bool:
        """Whether it is a masked value less a stored maximum. A row that is all masked has NaN only under its mask."""
        match value:
            case Apply("sub", (Apply() as x, Load())):
                return bool(self(x) == -inf)
        return False


def _is_idle(fold: Value, constant: _Assuming) -> bool:
    match fold:
        case Reduction(fn, _, x):
            return not isinstance(x, Literal) and bool(constant(x) == identity(fn, x.dtype))
        case Rebased(_, RunningMax(_, x), term):
            return bool(constant(x) == -inf and constant(term) == 0)
        case Final(_, RunningMax(_, x)):
            return bool(constant(x) == -inf)
    return False
