"""Stable sorts and searches, for the front ends. NaN is larger than any number. A Scan sorts the `keys`, and a position
rides in the low bits of its element's key, where it also breaks ties. `rewrites/sorts.py` fits it to the device."""

from satura.composite import indexing, keys, reductions, views
from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Iota, Node, Scan, constant
from satura.ir.sizes import Symbolic, at_most, hint

POSITION_BITS = 32
_FEW = 64  # elements, which are sooner all compared with than sorted and searched
_HEADROOM = 2  # A search of a symbolic length has this many steps more than its hint needs, so that it can grow.


def less(x: Node, y: Node) -> Node:
    """`x < y`, in the order that puts NaN last."""
    if not x.dtype.is_float:
        return pw.lt(x, y)
    return pw.both(pw.unary("not", pw.le(y, x)), pw.eq(x, x))


def take_along(x: Node, dim: int, positions: Node) -> Node:
    return indexing.gather(x, indexing.along(x.shape, dim, positions))


def sort(x: Node, dim: int, descending: bool = False, stable: bool = True) -> tuple[Node, Node]:
    """The sorted elements, and where they stood. Equal elements keep their order.

    Without `stable`, and if the positions are not used, that may not hold of 0 and -0, or of NaNs. It is then faster.
    """
    positions = argsort(x, dim, descending)
    if _is_sorted(x, dim):
        return x, positions
    if stable and x.dtype.is_float:
        return take_along(keys.stored(x), dim, positions), positions
    return keys.decode(Scan("sort", keys.encode(x, descending), dim), x.dtype, descending), positions


def argsort(x: Node, dim: int, descending: bool = False) -> Node:
    """The positions along `dim`, in the order of their elements."""
    if _is_sorted(x, dim):
        return constant(0, DType.int64, x.shape)
    check_length(x.shape[dim])
    return order_of(keys.tied(keys.encode(x, descending), x.dtype, descending), dim)


def _is_sorted(x: Node, dim: int) -> bool:
    return not x.shape or x.shape[dim] == 1 or x.size == 0


def check_length(length: int) -> None:
    if length >= 2**31:
        raise UnsupportedError(f"a sort of {length} elements, whose positions do not fit 32 bits")


def order_of(words: Node, dim: int) -> Node:
    """`argsort` of keys. Those of 64 bits leave no room for a position, so they are sorted by one half at a time."""
    if words.dtype is DType.int32:
        packed = pw.either(pw.binary("shl", pw.cast(words, DType.int64), POSITION_BITS), Iota(words.shape, dim))
        return pw.both(Scan("sort", packed, dim), (1 << POSITION_BITS) - 1)
    by_low = order_of(pw.binary("xor", pw.cast(words, DType.int32), -(2**31)), dim)
    high = pw.cast(pw.binary("shr", take_along(words, dim, by_low), 32), DType.int32)
    return take_along(by_low, dim, order_of(high, dim))


def search_sorted(sequence: Node, x: Node, right: bool = False, guarded: bool = True) -> Node:
    """How many elements of `sequence` go before each of `x`, by bisection. With `right`, equal ones do.

    `sequence` is sorted along its last dim. It is one vector, or has a row for each row of `x`. A symbolic length gets
    a guard on how far it can grow or, without `guarded`, steps enough for its whole range.
    """
    last, length = len(sequence.shape) - 1, sequence.shape[-1]
    if length == 0:
        return constant(0, DType.int64, x.shape)
    steps = next(bits for bits in range(64) if at_most(length, 1 << bits))
    if guarded and (fewer := hint(length).bit_length() + _HEADROOM) < steps and length <= 1 << fewer:
        steps = fewer
    found: Node = constant(0, DType.int32 if steps < 31 else DType.int64, x.shape)

    def is_before(at: Node) -> Node:
        at = pw.cast(at, DType.int64)
        probe = take_along(sequence, last, at) if last else indexing.gather(sequence, (at,))
        return pw.unary("not", less(x, probe)) if right else less(probe, x)

    for step in range(steps):
        if isinstance(length, Symbolic):
            further = pw.minimum(pw.add(found, 1 << (steps - 1 - step)), length - 1)
        else:  # These halves add up to the last position, so no probe can lie past it.
            further = pw.add(found, (length - 1 + (1 << step)) >> (step + 1))
        found = pw.where(is_before(further), further, found)
    return pw.cast(pw.add(found, pw.cast(is_before(found), found.dtype)), DType.int64)


def is_in(x: Node, others: Node) -> Node:
    """Whether each element of `x` equals one of the vector `others`."""
    if at_most(x.size, _FEW) or at_most(others.size, _FEW):
        return reductions.fold_last(pw.eq(views.unsqueeze(x, -1), others), "or", 1)
    ordered = sort(others, 0, stable=False)[0]
    at = pw.minimum(search_sorted(ordered, x), others.size - 1)
    return pw.eq(indexing.gather(ordered, (at,)), x)


def longest_run(x: Node, dim: int) -> Node:
    """In sorted lines, the position at which the first of the longest runs of equal elements ends."""
    place = Iota(x.shape, dim)
    before = views.pad(x, [(1, -1)] + [(0, 0)] * (len(x.shape) - dim - 1))
    start = reductions.scan(pw.where(pw.eq(x, before), 0, place), "max", dim)
    return reductions.arg_extreme(pw.sub(place, start), "max", dim)
