"""What the scalar functions cost, in vector instructions, and how much of them a form needs."""

from collections.abc import Sequence
from functools import lru_cache

from satura.ir.values.nodes import (
    Apply,
    Horner,
    IndexTest,
    PartialFold,
    Position,
    Prefix,
    Reduction,
    RunningMax,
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
    "below": 6,
    "nonzero": 6,
    "pair_bf16": 14,
}
_INSTRUCTIONS |= {
    "exp": 17,
    "exp_nonpositive": 13,
    "tanh": 20,
    "erf": 22,
    "log": 22,
    "expm1": 22,
    "log1p": 26,
    "sin": 26,
    "cos": 26,
}
_BY_LANE = "pow atan2 erfc tan asin acos atan sinh cosh asinh acosh atanh floordiv mod fmod truncdiv"
_INSTRUCTIONS |= dict.fromkeys(_BY_LANE.split(), 300)


@lru_cache(maxsize=1 << 14)
def instructions(value: Value) -> float:
    """For one vector of a value, or for one step of a fold, apart from its operands."""
    match value:
        case (
            Reduction("add", _, Apply("mul" | "dot_bf16"))
            | PartialFold("add", _, Apply("mul" | "dot_bf16"))
            | Horner(_, _, Apply("mul"))
        ):
            count = 0  # The multiply's instruction adds too.
        case Apply(fn) | Reduction(fn) | PartialFold(fn) | Prefix(fn):
            count = _INSTRUCTIONS.get(fn, 1)
        case RunningMax():
            count = _INSTRUCTIONS["max"]
        case Horner():
            count = 1
        case IndexTest() | Position():
            count = 2
        case _:
            count = 0
    return count * (3 if value.dtype.itemsize == 8 else 1)


def least_work(roots: Sequence[Value]) -> float:
    """The instructions of a form on scalars, if nothing is computed twice and what can be kept costs nothing."""
    return sum(
        instructions(value) * volume(value.axes.union(*(x.axes for x in value.operands)))
        for value in walk(roots)
        if not value.fixed or expands_weights(value)
    )
