"""The laws of folds over a tuple of state. `lower.py` streams and merges any such fold by them.

A state has *slots*, which are plain folds, and members that are folded against a *reference*, which follows from the
slots. When two parts of the fold meet, their slots are folded, and each member is first rebased to the new reference.
"""

from collections.abc import Mapping
from math import inf, nan

import numpy as np

from satura.ir.functions import identity
from satura.ir.values.nodes import Highest, Lowest, Running, RunningMax, RunningMean, Value, apply, literal

Slots = Mapping[str, Value]


class Law:
    remembered: tuple[str, ...] = ()  # the slots whose earlier values `change` reads

    def slots(self, x: Value) -> dict[str, tuple[str, Value]]:
        """The function and the terms of each slot. The first is the leader's own fold."""
        raise NotImplementedError

    def reference(self, slots: Slots) -> Value:
        raise NotImplementedError

    def change(self, old: Value, slots: Slots, new: Value) -> Value:
        """What all members need to know when the reference goes from `old`, which had these slots, to `new`."""
        raise NotImplementedError

    def rebased(self, member: Value, change: Value, new: Value) -> Value:
        raise NotImplementedError

    def finished(self, member: Value, slots: Slots) -> Value:
        return member


class _Exponentials(Law):
    """Sums of multiples of `exp(x - maximum)`. The reference stays finite, so that a masked start gives no NaN."""

    def slots(self, x: Value) -> dict[str, tuple[str, Value]]:
        return {"peak": ("max", x)}

    def reference(self, slots: Slots) -> Value:
        peak = slots["peak"]
        return apply("max", peak, literal(np.finfo(peak.dtype.numpy).min, peak.dtype))

    def change(self, old: Value, slots: Slots, new: Value) -> Value:
        return apply("exp", apply("sub", old, new))

    def rebased(self, member: Value, change: Value, new: Value) -> Value:
        return apply("mul", member, change)

    def finished(self, member: Value, slots: Slots) -> Value:
        # If the maximum is -inf, the program as written subtracts -inf from -inf and gives NaN.
        is_empty = apply("eq", slots["peak"], literal(-inf, member.dtype))
        return apply("select", is_empty, literal(nan, member.dtype), member)


class _Deviations(Law):
    """Sums of `(x - mean)²`, by Chan's update. Nothing cancels, since each term is a square."""

    remembered = ("count",)

    def slots(self, x: Value) -> dict[str, tuple[str, Value]]:
        return {"summed": ("add", x), "count": ("add", literal(1, x.dtype))}

    def reference(self, slots: Slots) -> Value:
        return apply("div", slots["summed"], apply("max", slots["count"], literal(1, slots["count"].dtype)))

    def change(self, old: Value, slots: Slots, new: Value) -> Value:
        # The count comes first: it is zero at the start, where the square alone could overflow.
        shift = apply("sub", old, new)
        return apply("mul", apply("mul", slots["count"], shift), shift)

    def rebased(self, member: Value, change: Value, new: Value) -> Value:
        return apply("add", member, change)


class _FirstPosition(Law):
    """The least of some numbers where `x` is at its extreme. It is forgotten when that is beaten, which no NaN is."""

    def __init__(self, fn: str) -> None:
        self._fn = fn

    def slots(self, x: Value) -> dict[str, tuple[str, Value]]:
        return {"peak": (self._fn, x)}

    def reference(self, slots: Slots) -> Value:
        return slots["peak"]

    def change(self, old: Value, slots: Slots, new: Value) -> Value:
        return old

    def rebased(self, member: Value, change: Value, new: Value) -> Value:
        holds = apply("or", apply("eq", change, new), apply("ne", change, change))
        return apply("select", holds, member, literal(identity("min", member.dtype), member.dtype))


_LAWS: dict[type, Law] = {
    RunningMax: _Exponentials(),
    RunningMean: _Deviations(),
    Highest: _FirstPosition("max"),
    Lowest: _FirstPosition("min"),
}


def law_of(running: Value) -> tuple[Law, dict[str, tuple[str, Value]]]:
    """A leader's law, and its slots."""
    assert isinstance(running, Running)
    law = _LAWS[type(running)]
    return law, law.slots(running.x)
