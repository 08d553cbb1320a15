"""Keys: integers that stand in the order of a tensor's elements, since a Scan sorts only int32 and int64.
`sorting` and `selection` work on them. NaN is larger than any number."""

import math

import numpy as np

from satura.composite import pointwise as pw
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Cast, Input, Node, Unary, behind_views, is_materialised


def stored(x: Node) -> Node:
    """Floats are stored before they become keys. Two evaluations may round differently, and a key shows every bit."""
    source = behind_views(x)
    return x if not x.dtype.is_float or isinstance(source, Input) or is_materialised(source) else Cast(x, x.dtype)


def total_order(x: Node) -> Node:
    """The bits of floats, as integers in IEEE 754's total order, which runs from -NaN by -0 and 0 to NaN."""
    return _negatives_flipped(Unary("reinterpret", pw.widen(stored(x))))


def _negatives_flipped(bits: Node) -> Node:
    limits = np.iinfo(bits.dtype.numpy)
    return pw.binary("xor", bits, pw.both(pw.binary("shr", bits, limits.bits - 1), limits.max))


def _nans(dtype: DType) -> int:
    """How many NaNs of one sign there are."""
    return (1 << np.finfo(dtype.widened.numpy).nmant) - 1


def encode(x: Node, descending: bool = False) -> Node:
    """Keys that `decode` turns back into `x`. So -0 has a smaller one than 0, and NaNs have different ones."""
    if x.dtype.is_float:
        keys = pw.sub(total_order(x), _nans(x.dtype))  # The negative NaNs wrap around, from the bottom to the top.
    else:
        keys = x if x.dtype is DType.int64 else pw.cast(x, DType.int32)
    return pw.unary("not", keys) if descending else keys


def decode(keys: Node, dtype: DType, descending: bool = False) -> Node:
    keys = pw.unary("not", keys) if descending else keys
    if dtype.is_float:
        keys = Unary("reinterpret", _negatives_flipped(pw.add(keys, _nans(dtype))))
    return pw.cast(keys, dtype)


def tied(keys: Node, dtype: DType, descending: bool = False) -> Node:
    """The keys of a tensor of `dtype`, with one key for both zeros and one for all NaNs, so that they tie."""
    if not dtype.is_float:
        return keys
    if descending:
        return pw.unary("not", tied(pw.unary("not", keys), dtype))
    zero = -_nans(dtype)
    infinity = np.array(math.inf, dtype.widened.numpy).view(keys.dtype.numpy).item() + zero
    return pw.where(pw.eq(keys, zero - 1), zero, pw.minimum(keys, infinity + 1))
