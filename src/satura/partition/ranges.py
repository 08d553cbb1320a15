"""Range analysis of a region's values, for `naming`. It drops the checks and comparisons that bounds settle, and
computes in 32 bits the int64 values that fit: a vector holds twice as many, and GPUs have no 64-bit units."""

from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from satura.ir.dag import rewrite
from satura.ir.dtypes import DType
from satura.ir.functions import COMPARISONS
from satura.ir.sizes import at_most, hint, symbols_in
from satura.ir.values import scalars
from satura.ir.values.nodes import CASTS, Apply, Literal, Lookup, Position, Reduction, Update, Value, apply, literal

# On operands that fit, these give the same result in 32 bits as in 64, if that fits too.
_NARROWABLE = frozenset(
    {"add", "sub", "mul", "neg", "abs", "min", "max", "select", "and", "shr", "floordiv", "mod", "below", "nonzero"}
)
# Rounding keeps the order of numbers, so these take their extremes where their operands do.
_MONOTONE: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "min": np.minimum, "max": np.maximum,
    "floor": np.floor, "ceil": np.ceil, "round": np.rint, "trunc": np.trunc,
}  # fmt: skip


class Range(NamedTuple):
    """Both ends are included. An integer's may be symbolic. A float has a range only if it is sure to be finite."""

    lo: Any
    hi: Any

    def is_within(self, other: "Range") -> bool:
        return at_most(other.lo, self.lo) and at_most(self.hi, other.hi)


_LIMITS = {x: Range(int(np.iinfo(x.numpy).min), int(np.iinfo(x.numpy).max)) for x in DType if x.is_integer}


def narrowed(roots: Sequence[Value]) -> list[Value]:
    """The same roots, with fewer checks and narrower integers."""
    return rewrite(roots, _Narrowing().rule)


class _Narrowing:
    def __init__(self) -> None:
        self.ranges: dict[Value, Range | None] = {}  # of the rewritten values

    def rule(self, _: Value, value: Value) -> Value:
        if isinstance(value, Lookup) and self.fits(value.offset):
            value = Lookup(value.base, _as_int32(value.offset))
        elif isinstance(value, Update) and self.fits(value.offset):
            value = value.with_operands((_as_int32(value.offset), value.x))
        known = [self.ranges[x] for x in value.operands] if isinstance(value, Apply | Reduction) else []
        if isinstance(value, Apply) and (settled := _settled(value, known)):
            self.ranges.setdefault(settled, None)
            return settled
        self.ranges.setdefault(value, _range(value, known))
        narrow = self.in_32_bits(value)
        self.ranges[narrow] = self.ranges[value]
        return narrow

    def fits(self, value: Value) -> bool:
        """Whether it is an int64 whose range an int32 holds."""
        known = self.ranges[value]
        return value.dtype is DType.int64 and known is not None and known.is_within(_LIMITS[DType.int32])

    def in_32_bits(self, value: Value) -> Value:
        """The op on int32 operands, and widened again if need be, so that a chain of such ops stays narrow."""
        wide = [x for x in value.operands if x.dtype is DType.int64]
        if not isinstance(value, Apply | Reduction) or not wide or not all(map(self.fits, wide)):
            return value
        operands = tuple(_as_int32(x) if x in wide else x for x in value.operands)
        if value.fn in CASTS:
            return scalars.cast(operands[0], CASTS[value.fn])
        if value.fn in COMPARISONS:
            return value.with_operands(operands)
        return apply("i64", value.with_operands(operands)) if value.fn in _NARROWABLE and self.fits(value) else value


def _as_int32(value: Value) -> Value:
    """An int64 that is known to fit."""
    match value:
        case Apply("i64", (x,)):
            return scalars.cast(x, DType.int32)
        case Literal(number):
            return literal(number.value, DType.int32)
        case Position(index):
            return Position(index, DType.int32)
    return apply("i32", value)


def _settled(value: Apply, known: Sequence[Any]) -> Value | None:
    """The operand or the constant that the value always equals, if there is one."""
    if value.fn == "select":
        chosen = scalars.select(*value.operands)
        return None if chosen is value else chosen
    if len(known) != 2 or not value.operands[0].dtype.is_integer:
        return None
    (x, y), (a, b) = value.operands, known
    match value.fn:
        case "below" if a.is_within(Range(0, b.lo - 1)):
            return x
        case "lt" | "le":
            gap = int(value.fn == "lt")
            always, never = at_most(a.hi + gap, b.lo), at_most(b.hi + 1 - gap, a.lo)
            return scalars.TRUE if always else scalars.FALSE if never else None
        case "min" | "max" if at_most(a.hi, b.lo) or at_most(b.hi, a.lo):
            return x if at_most(a.hi, b.lo) == (value.fn == "min") else y
    return None


def _range(value: Value, known: Sequence[Range | None]) -> Range | None:
    """A value's range, from those of its operands."""
    if value.dtype.is_float:
        return _float_range(value, known)
    if not value.dtype.is_integer:
        return None
    found, limits = _integer_range(value, known), _LIMITS[value.dtype]
    return found if found and found.is_within(limits) else limits  # What does not fit wraps around.


def _float_range(value: Value, known: Sequence[Any]) -> Range | None:
    number = value.dtype.numpy.type
    if None in known or any(symbols_in(*each) for each in known):
        return None
    with np.errstate(all="ignore"):
        match value:
            case Literal(constant):
                ends = [constant.value]
            case Apply("f32" | "f64", (x,)):
                ends = list(np.array(known[0], x.dtype.numpy).astype(number))
            case Apply(fn) if fn in _MONOTONE:
                ends = [_MONOTONE[fn](*map(number, corner)) for corner in product(*known)]
            case _:
                return None
    return Range(float(min(ends)), float(max(ends))) if np.isfinite(ends).all() else None


def _integer_range(value: Value, known: Sequence[Any]) -> Range | None:
    """The range that it would have if integers did not wrap around."""
    match value:
        case Literal(number):
            return Range(number.value, number.value)
        case Position(index):
            return Range(index.lo, index.hi)
        case Reduction("min" | "max"):
            return Range(*known[0])
        case Reduction("add", band):  # The partial sums lie in this range too.
            return _times(_hull(known[0], Range(0, 0)), Range(0, prod(axis.length for axis in band)))
        case Apply(fn, (x,)) if fn in CASTS:
            if x.dtype is DType.bool:
                return Range(0, 1)
            return Range(*map(int, known[0])) if x.dtype.is_float and known[0] else known[0]
        case Apply(fn):
            return _of_function(fn, known)
    return None


def _of_function(fn: str, known: Sequence[Any]) -> Range | None:
    a, b = known[0], known[-1]
    match fn:
        case "add":
            return Range(a.lo + b.lo, a.hi + b.hi)
        case "sub":
            return Range(a.lo - b.hi, a.hi - b.lo)
        case "mul":
            return _times(a, b)
        case "neg":
            return _negated(a)
        case "abs":
            both = _hull(a, _negated(a))
            return both and Range(0, both.hi)
        case "min":
            return _minimum(a, b)
        case "max":
            least = _minimum(_negated(a), _negated(b))
            return least and _negated(least)
        case "select":
            return _hull(known[1], b)
        case "nonzero":
            return _hull(a, Range(1, 1))
        case "below":
            return Range(0, b.hi - 1)
        case "mod" if at_most(1, b.lo):
            return Range(0, b.hi - 1)
        case "floordiv" if at_most(1, b.lo):
            return Range(a.lo // b.lo, a.hi // b.lo) if b.lo == b.hi else _hull(a, Range(0, 0))
        case "shr":
            return _hull(a, Range(0, 0))
        case "and" if at_most(0, a.lo) or at_most(0, b.lo):
            return Range(0, min((x.hi for x in (a, b) if at_most(0, x.lo)), key=hint))
    return None


def _negated(a: Range) -> Range:
    return Range(-a.hi, -a.lo)


def _least(a: int, b: int) -> int | None:
    return a if at_most(a, b) else b if at_most(b, a) else None


def _minimum(a: Range, b: Range) -> Range | None:
    """Either upper end bounds a minimum, so the one that is usually lower is taken."""
    lo = _least(a.lo, b.lo)
    return None if lo is None else Range(lo, min(a.hi, b.hi, key=hint))


def _hull(a: Range, b: Range) -> Range | None:
    lo, hi = _least(a.lo, b.lo), _least(-a.hi, -b.hi)
    return None if lo is None or hi is None else Range(lo, -hi)


def _times(a: Range | None, b: Range) -> Range | None:
    if a is None:
        return None
    if at_most(0, a.lo) and at_most(0, b.lo):
        return Range(a.lo * b.lo, a.hi * b.hi)
    corners = [x * y for x, y in product(a, b)]
    return None if symbols_in(*corners) else Range(min(corners), max(corners))
