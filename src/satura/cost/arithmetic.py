"""Counts the vector instructions of values and of whole forms, for the models of both devices and for the search."""

from collections.abc import Sequence
from functools import lru_cache

from satura.ir.functions import PRODUCTS
from satura.ir.values.nodes import (
    Apply,
    IndexTest,
    Literal,
    PartialFold,
    Position,
    Prefix,
    Rebased,
    Reduction,
    Running,
    RunningMean,
    Value,
    expands_weights,
    volume,
    walk,
)

_INSTRUCTIONS = {
    "max": 3,
    "min": 3,
    "select": 1,
    "div": 7,
    "recip": 7,
    "sqrt": 9,
    "pair_bf16": 14,
    "pair_i16": 3,
    "pair_i8": 4,
}
_INSTRUCTIONS |= {"below": 6, "nonzero": 6}  # the checks of indices and of divisors
_INSTRUCTIONS |= {"exp": 17, "exp_nonpositive": 13, "exp_weight": 12, "expm1": 22, "log": 22, "log1p": 26}
_INSTRUCTIONS |= {"exp_beside_one": 14, "tanh": 20, "erf": 22, "sin": 26, "cos": 26}
_INSTRUCTIONS |= {"tan": 30, "asin": 28, "acos": 32, "atan": 26, "atan2": 36, "sinh": 32, "cosh": 26}
_INSTRUCTIONS |= {"asinh": 54, "acosh": 48, "atanh": 40, "erfc": 62, "pow": 100}
_INSTRUCTIONS |= {"truncdiv": 28, "fmod": 28, "mod": 34, "floordiv": 44}
# A vector of 64-bit lanes is two registers, and the polynomials of float64 are longer too.
_WIDE, _WIDE_POLYNOMIAL = 2, 3


@lru_cache(maxsize=1 << 14)
def instructions(value: Value) -> float:
    """The instructions for one vector of a value, or for one step of a fold, not counting its operands."""
    match value:
        case Reduction("add", _, Apply(fn)) | PartialFold("add", _, Apply(fn)) | Rebased(_, _, Apply(fn)) if (
            fn in PRODUCTS
        ):
            count = 0  # The multiply's instruction adds too.
        case Apply("max" | "min", (Literal(), _) | (_, Literal())):
            count = 1  # It needs no test for NaN.
        case Apply(fn) | Reduction(fn) | PartialFold(fn) | Prefix(fn):
            count = _INSTRUCTIONS.get(fn, 1)
        case RunningMean():
            count = 0  # Its sum takes the place of the plain one.
        case Running():
            count = _INSTRUCTIONS["max"]
        case Rebased():
            count = 1
        case IndexTest() | Position():
            count = 2
        case _:
            count = 0
    return count * (1 if value.dtype.itemsize < 8 else _WIDE_POLYNOMIAL if count >= _INSTRUCTIONS["exp"] else _WIDE)


def scalar_work(value: Value) -> float:
    """The instructions for all elements of a value, one at a time, not counting its operands."""
    return instructions(value) * volume(value.axes.union(*(x.axes for x in value.operands)))


def least_work(roots: Sequence[Value]) -> float:
    """A lower bound on a form's scalar instructions: nothing is computed twice, and stored constants are free."""
    return sum(scalar_work(value) for value in walk(roots) if not value.fixed or expands_weights(value))
