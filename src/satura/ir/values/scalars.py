"""Constructors of scalar functions on values, which `partition.naming` calls. They turn arithmetic on positions into
index arithmetic, whose bounds can settle a comparison or show that a mask empties a tile."""

import numpy as np

from satura.ir.dtypes import DType
from satura.ir.functions import DIVISIONS, PAIRS
from satura.ir.index import Index, const
from satura.ir.sizes import at_most, hint
from satura.ir.values.nodes import Apply, IndexTest, Literal, Load, Position, Value, apply, literal

TRUE, FALSE = literal(True, DType.bool), literal(False, DType.bool)


def as_index(value: Value) -> Index | None:
    match value:
        case Position(index):
            return index
        case Literal(number) if number.dtype.is_integer and abs(number.value) < 2**40:
            return const(number.value)
    return None


def position(index: Index, dtype: DType) -> Value | None:
    """`index` as a number, or None if `dtype` would wrap it."""
    limit = min(np.iinfo(dtype.numpy).max, 2**40)
    if dtype not in (DType.int32, DType.int64) or not index.is_within(-limit, limit):
        return None
    return Position(index, dtype) if index.terms or index.symbols else literal(index.offset, dtype)


def as_int64(index: Index) -> Value:
    return position(index, DType.int64) or Position(index, DType.int64)


def at_least_zero(index: Index) -> Value:
    return TRUE if at_most(0, index.lo) else FALSE if at_most(index.hi, -1) else IndexTest(index)


def cast(x: Value, dtype: DType) -> Value:
    if dtype is x.dtype or (isinstance(x, Apply) and x.fn == dtype.value):
        return x
    if isinstance(x, Position):
        if dtype.is_integer and (same := position(x.index, dtype)):
            return same
        x = position(x.index, DType.int32) or x  # Vector units convert 32-bit integers far faster.
    return apply(dtype.value, x)


def select(condition: Value, x: Value, y: Value) -> Value:
    return x if condition is TRUE else y if condition is FALSE else apply("select", condition, x, y)


def unary(fn: str, x: Value) -> Value:
    match fn, x:
        case "not", _ if x in (TRUE, FALSE):
            return FALSE if x is TRUE else TRUE
        case "not", IndexTest(index):
            return IndexTest(-1 - index)
        case "neg", Position(index):
            return Position(-index, x.dtype)
    return apply(fn, x)


def binary(fn: str, x: Value, y: Value) -> Value:
    if found := _on_indices(fn, x, y) or _as_one_load(fn, x, y):
        return found
    if fn in ("and", "or") and x.dtype is DType.bool:
        neutral = TRUE if fn == "and" else FALSE
        if neutral in (x, y):
            return y if x is neutral else x
    if fn in DIVISIONS and y.dtype.is_integer and not (isinstance(y, Literal) and y.number.value):
        y = apply("nonzero", y)
    return apply(fn, x, y)


def _as_one_load(fn: str, x: Value, y: Value) -> Load | None:
    """Members that lie side by side in memory are a word already."""
    match x, y:
        case Apply(cast, (Load() as low,)), Apply(other, (Load() as high,)) if cast == other == x.dtype.value:
            pass
        case Load() as low, Load() as high:
            pass
        case _:
            return None
    name, wide = PAIRS.get(low.stored, ("", low.stored))
    if name != fn or high is not low.at(low.address + 1) or low.address % 2 is not const(0) or low.size % 2 != 0:
        return None
    return Load(low.slot, low.address // 2, low.size // 2, wide, low.frozen, low.padded)


def _on_indices(fn: str, x: Value, y: Value) -> Value | None:
    """`fn(x, y)` as index arithmetic, or None if it is not quasi-affine."""
    match fn, x, y:
        case "lt" | "le", Apply("abs", (Position() as inner,)), _:
            return binary("and", binary(fn, inner, y), binary(fn, unary("neg", inner), y))
        case "lt" | "le", _, Apply("abs", (Position() as inner,)):
            return binary("or", binary(fn, x, inner), binary(fn, x, unary("neg", inner)))
    a, b = as_index(x), as_index(y)
    if a is None or b is None:
        return None
    match fn:
        case "add":
            return position(a + b, x.dtype)
        case "sub":
            return position(a - b, x.dtype)
        case "mul" if not (a.terms and b.terms):
            index, factor = (a, b.offset) if a.terms else (b, a.offset)
            has_one_sign = at_most(0, factor if hint(factor) > 0 else -factor)
            return position(index * factor, x.dtype) if has_one_sign else None
        case "floordiv" | "mod" if not b.terms and at_most(1, b.offset) and not a.is_long:
            return position(a // b.offset if fn == "floordiv" else a % b.offset, x.dtype)
        case "lt":
            return at_least_zero(b - a - 1)
        case "le":
            return at_least_zero(b - a)
        case "eq":
            return binary("and", at_least_zero(b - a), at_least_zero(a - b))
        case "ne":
            return binary("or", at_least_zero(b - a - 1), at_least_zero(a - b - 1))
    return None
