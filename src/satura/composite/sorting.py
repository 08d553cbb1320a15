"""Stable sorts and searches, for the front ends. An element's place is the number of elements that go before it,
which is one fold with no branches, at a cost that is quadratic in the length. NaN is larger than any number."""

from satura.composite import indexing, reductions, views
from satura.composite import pointwise as pw
from satura.errors import ShapeError, UnsupportedError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Iota, Node, constant

LONGEST = 2048  # elements that are all compared with each other
_SHORTEST_BLOCK = 64


def less(x: Node, y: Node) -> Node:
    """`x < y`, in the order that puts NaN last."""
    if not x.dtype.is_float:
        return pw.lt(x, y)
    return pw.both(pw.unary("not", pw.le(y, x)), pw.eq(x, x))


def ranks(x: Node, dim: int, descending: bool = False) -> Node:
    """Where each element would stand if `x` were sorted along `dim`."""
    if x.shape[dim] > LONGEST:
        raise UnsupportedError(f"a sort of {x.shape[dim]} elements, where {LONGEST} is the most")
    rank, pairs = len(x.shape), (*x.shape, x.shape[dim])
    own = views.place(x, pairs, range(rank))
    other = views.place(x, pairs, [rank if n == dim else n for n in range(rank)])
    low, high = (own, other) if descending else (other, own)
    earlier = pw.lt(Iota(pairs, rank), Iota(pairs, dim))
    goes_before = pw.either(less(low, high), pw.both(earlier, pw.unary("not", less(high, low))))
    return pw.cast(reductions.fold_last(pw.cast(goes_before, DType.int32), "add", 1), DType.int64)


def take_along(x: Node, dim: int, positions: Node) -> Node:
    return indexing.gather(x, indexing.along(x.shape, dim, positions))


def argsort(x: Node, dim: int, descending: bool = False) -> Node:
    """The positions along `dim`, in the order of their elements."""
    nothing = constant(0, DType.int64, x.shape)
    if not x.shape or x.shape[dim] == 1 or not x.size:
        return nothing
    return indexing.scatter(nothing, "set", indexing.along(x.shape, dim, ranks(x, dim, descending)), Iota(x.shape, dim))


def sort(x: Node, dim: int, descending: bool = False) -> tuple[Node, Node]:
    """The sorted elements, and where they stood."""
    positions = argsort(x, dim, descending)
    return take_along(x, dim, positions) if x.shape else x, positions


def top_k(x: Node, k: int, dim: int, largest: bool = True) -> tuple[Node, Node]:
    """The first `k` of `sort`. `x` may be of any length, if `k` is at most half of LONGEST."""
    if not x.shape:
        return sort(x, dim)
    if not 0 <= k <= x.shape[dim]:
        raise ShapeError(f"k must be from 0 to {x.shape[dim]}, not {k}")
    last = len(x.shape) - 1
    if k and x.size:
        positions = views.transpose(_leaders(views.transpose(x, dim, last), k, largest), dim, last)
    else:
        positions = constant(0, DType.int64, views.resized(x.shape, dim, k))
    return take_along(x, dim, positions), positions


def _leaders(x: Node, k: int, largest: bool) -> Node:
    """A tournament along the last dim: only the first `k` of each block go on to the next round."""
    *outer, length = x.shape
    k = int(k)
    last, block = len(outer), max(min(4 * k, LONGEST), 2 * k, _SHORTEST_BLOCK)
    if length <= block:
        return views.narrow(argsort(x, last, largest), last, 0, k)
    count, rest = divmod(int(length), block)
    blocks = views.reshape(views.take_range(x, last, range(count * block)), (*outer, count, block))
    winners = _leaders(blocks, k, largest)
    winners = views.reshape(pw.add(winners, pw.mul(Iota(winners.shape, last), block)), (*outer, count * k))
    # Equal elements are still in their first order, so ties go as in one stable sort.
    entrants = indexing.concatenate([winners, pw.add(Iota((*outer, rest), last), count * block)], last)
    return take_along(entrants, last, _leaders(take_along(x, last, entrants), k, largest))


def search_sorted(sequence: Node, x: Node, right: bool = False) -> Node:
    """How many elements of `sequence` go before each of `x`, by bisection. With `right`, equal ones do.

    `sequence` is sorted along its last dim. It is one vector, or has a row for each row of `x`.
    """
    last, length = len(sequence.shape) - 1, sequence.shape[-1]
    found: Node = constant(0, DType.int64, x.shape)
    bits = next(bits for bits in range(64) if length < 1 << bits)
    for step in (1 << bit for bit in reversed(range(bits))):
        further = pw.minimum(pw.add(found, step), length)
        at = pw.sub(further, 1)
        probe = take_along(sequence, last, at) if last else indexing.gather(sequence, (at,))
        found = pw.where(pw.unary("not", less(x, probe)) if right else less(probe, x), further, found)
    return found
