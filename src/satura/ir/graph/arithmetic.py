"""The scalar functions and folds on NumPy arrays, for the reference interpreter and for constant folding. Callers
silence NumPy's warnings."""

from collections.abc import Sequence
from itertools import combinations
from math import prod
from typing import Any

import numpy as np

from satura.ir.dtypes import Array, DType
from satura.ir.functions import DIVISIONS, DOTS, PAIRS, identity

# A contraction is split until no operand has more elements than this.
_BLOCK = 1 << 21

_NUMPY_NAMES = {
    "neg": "negative",
    "not": "invert",
    "recip": "reciprocal",
    "round": "rint",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "max": "maximum",
    "min": "minimum",
    "floordiv": "floor_divide",
    "pow": "power",
    "shl": "left_shift",
    "shr": "right_shift",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lt": "less",
    "le": "less_equal",
    "eq": "equal",
    "ne": "not_equal",
}


def ufunc(fn: str) -> Any:
    if fn in ("erf", "erfc"):
        import scipy.special  # Slow to import, and seldom needed.

        return getattr(scipy.special, fn)
    return getattr(np, _NUMPY_NAMES.get(fn, fn))


def binary(fn: str, x: Array, y: Array) -> Array:
    if fn in DIVISIONS and y.dtype.kind in "iu" and not y.all():
        raise ZeroDivisionError("integer division by zero")
    if member := next((member for member, (name, _) in PAIRS.items() if name == fn), None):
        halves = np.broadcast_arrays(*(side.astype(member.numpy) for side in (x, y)))
        return np.stack(halves, -1).view(x.dtype)[..., 0]
    if fn in DOTS:
        sides = zip((x, y), DOTS[fn], strict=True)
        a, b = (np.array(side[..., None]).view(member.numpy).astype(x.dtype) for side, member in sides)
        terms = a * b
        if fn == "dot_u8_i7":
            terms = np.clip(terms[..., ::2] + terms[..., 1::2], -(2**15), 2**15 - 1)
        return np.asarray(terms.sum(-1, x.dtype))
    if fn == "truncdiv":
        return np.asarray((x - np.fmod(x, y)) // y)
    if fn == "pow":
        # NumPy takes a square root for one shared exponent of 0.5, which differs at -inf and -0.0.
        return np.asarray(np.where((y == 0.5) & ((x == 0) | np.isinf(x)), np.abs(x), np.power(x, y)))
    return np.asarray(ufunc(fn)(x, y))


def accumulator(fn: str, dtype: DType) -> np.dtype[Any]:
    """The type in which a fold is carried out."""
    return np.dtype(np.float64) if fn == "add" and dtype.is_float else dtype.widened.numpy


def fold(fn: str, x: Array, over: tuple[int, ...], dtype: DType) -> Array:
    carried = accumulator(fn, dtype)
    return np.asarray(ufunc(fn).reduce(x, axis=over, dtype=carried, initial=carried.type(identity(fn, dtype))))


def scan(fn: str, x: Array, dim: int, dtype: DType) -> Array:
    """A fold of each prefix, or an ordering of each line."""
    if fn == "sort":
        return np.sort(x, dim)
    if fn == "select":
        others, rank = np.split(x, [-1], dim)
        chosen = np.take_along_axis(np.sort(others, dim), rank.clip(0, others.shape[dim] - 1), dim)
        return np.broadcast_to(chosen, x.shape)
    return np.asarray(ufunc(fn).accumulate(x, dim, accumulator(fn, dtype)))


def contract(factors: Sequence[Array], extents: dict[int, int], dtype: DType) -> Array:
    """The sum over the dims in `extents` of a product of arrays that broadcast. The product is never built."""
    left = list(factors)
    while len(left) > 2:
        pairs = combinations(range(len(left)), 2)
        first, second = min(pairs, key=lambda pair: np.broadcast(left[pair[0]], left[pair[1]]).size)
        left[first] = left[first] * left.pop(second)
    x, y = (broadcast_along(factor, extents) for factor in left)
    return _contract_blocks(x, y, tuple(extents), accumulator("add", dtype)).squeeze(tuple(extents))


def broadcast_along(x: Array, extents: dict[int, int]) -> Array:
    """`x` broadcast along the given dims only."""
    return np.broadcast_to(x, [extents.get(dim, size) for dim, size in enumerate(x.shape)])


def _contract_blocks(x: Array, y: Array, over: tuple[int, ...], carried: np.dtype[Any]) -> Array:
    """A contraction as a batched matmul. Large operands are halved, so that their widened copies stay small."""
    if x.size < y.size:
        x, y = y, x
    if x.size > _BLOCK:
        dim = int(np.argmax(x.shape))
        halves = zip(np.array_split(x, 2, dim), np.array_split(y, 2, dim) if y.shape[dim] > 1 else (y, y), strict=True)
        first, second = (_contract_blocks(a, b, over, carried) for a, b in halves)
        return first + second if dim in over else np.concatenate([first, second], dim)
    free = [dim for dim in range(x.ndim) if dim not in over]
    batch = [dim for dim in free if x.shape[dim] == y.shape[dim]]
    rows = [dim for dim in free if x.shape[dim] > y.shape[dim]]
    columns = [dim for dim in free if x.shape[dim] < y.shape[dim]]

    def matrices(z: Array, own: list[int], other: list[int]) -> Array:
        sizes = [prod(z.shape[dim] for dim in group) for group in (batch, own, over)]
        return z.transpose([*batch, *own, *over, *other]).astype(carried, order="C").reshape(sizes)

    product = matrices(x, rows, columns) @ matrices(y, columns, rows).swapaxes(1, 2)
    order = [*batch, *rows, *columns, *over]
    sizes = [1 if dim in over else max(x.shape[dim], y.shape[dim]) for dim in order]
    return np.asarray(product.reshape(sizes).transpose(np.argsort(order).tolist()))
