"""Finds the exponentials of a softmax and of a sigmoid, for which `egraph/extract.py` picks cheaper functions."""

from collections import defaultdict
from functools import lru_cache

from satura.ir.dtypes import DType
from satura.ir.values.nodes import Apply, Final, Rebased, Reduction, RunningMax, Value, is_contraction, literal, walk

Peak = Reduction | RunningMax | Final
_ONE = literal(1, DType.float32)


@lru_cache(maxsize=256)
def cheaper_exponentials(roots: tuple[Value, ...], on_cpu: bool) -> dict[Value, str]:
    """The function for each `exp(x - max(x))`, and on a CPU for each that is only added to one.

    Where the former only weighs the terms of sums, a subnormal weight is lost beside that of the maximum, which is
    one. It is flushed there, since Intel's cores multiply such numbers very slowly, and a mask of -100 gives nothing
    else.
    """
    values, users = walk(roots), defaultdict[Value, list[Value]](list)
    for value in values:
        for x in value.operands:
            users[x].append(value)

    def only_weighs(value: Value, weight: Value, peak: Peak) -> bool:
        def takes(user: Value) -> bool:
            if isinstance(user, Reduction | Rebased):
                return user.fn == "add" and user.band == peak.band and (value is weight or is_contraction(user))
            return _is_linear(user, value) and only_weighs(user, weight, peak)

        return all(map(takes, users[value]))

    peaks = {x: peak for x in values if (peak := _peak(x))}
    found = {x: "exp_weight" if on_cpu and only_weighs(x, x, y) else "exp_nonpositive" for x, y in peaks.items()}
    sigmoids = (x for x in values if on_cpu and _is_exp(x) and all(_ONE in y.operands and _is_sum(y) for y in users[x]))
    return dict.fromkeys(sigmoids, "exp_beside_one") | found


def _is_exp(value: Value) -> bool:
    return isinstance(value, Apply) and value.fn == "exp" and value.dtype is DType.float32


def _is_sum(value: Value) -> bool:
    return isinstance(value, Apply) and value.fn == "add"


def _is_linear(user: Value, value: Value) -> bool:
    if not isinstance(user, Apply):
        return False
    return user.fn in ("mul", "select") or (user.fn == "div" and value is not user.operands[1])


def _peak(value: Value) -> Peak | None:
    match value:
        case Apply("exp", (Apply("sub", (x, peak)),)) if value.dtype is DType.float32:
            match peak:
                case Reduction("max", _, y) | RunningMax(_, y) | Final(_, RunningMax(_, y)) if x is y:
                    return peak
    return None
