"""The element of one rank, and the first k elements, without a sort of them all. For the front ends.
Both give what `sorting.sort` without `stable` would."""

import math

from satura.composite import keys, reductions, sorting, views
from satura.composite import pointwise as pw
from satura.composite.pointwise import Operand
from satura.errors import ShapeError
from satura.ir.dtypes import DType
from satura.ir.functions import identity
from satura.ir.graph.decided import is_decided
from satura.ir.graph.nodes import Iota, Node, Scan, constant
from satura.ir.sizes import at_most, hint, symbols_in

_SHORTEST_BLOCK, _LONGEST_BLOCK = 4, 32  # If that leaves many blocks, the best of them are found in blocks again.
_LEAST_BLOCKED = 2048  # Fewer elements are sorted sooner than the kernels for blocks are started.


def select(x: Node, rank: Operand, dim: int) -> tuple[Node, Node]:
    """The element that a stable sort would put at `rank`, and its position. Both have a length of 1 along `dim`, and so
    does `rank` if it is a tensor."""
    length = x.shape[dim]
    if length == 0:
        raise ShapeError("an empty dim has no element to select")
    sorting.check_length(length)
    exact = keys.encode(x)
    chosen = _of_rank(exact, rank, dim)
    # The position is of the same rank, if elements that tie with the chosen one are replaced by their positions.
    own, wanted = (keys.tied(each, x.dtype) for each in (exact, chosen))
    place = pw.cast(Iota(x.shape, dim), DType.int32)
    places = pw.where(pw.lt(own, wanted), 0, pw.where(pw.eq(own, wanted), place, length - 1))
    return keys.decode(chosen, x.dtype), pw.cast(_of_rank(places, rank, dim), DType.int64)


def _of_rank(words: Node, rank: Operand, dim: int) -> Node:
    line = _extended(words, dim, 1, 0)
    line = pw.where(pw.lt(Iota(line.shape, dim), words.shape[dim]), line, pw.cast(rank, words.dtype))
    return views.narrow(Scan("select", line, dim), dim, 0, 1)


def _extended(x: Node, dim: int, count: int, fill: float) -> Node:
    return views.pad(x, [(0, count)] + [(0, 0)] * (len(x.shape) - dim - 1), fill)


def top_k(x: Node, k: int, dim: int, largest: bool = True) -> tuple[Node, Node]:
    """The first `k` of a sort, which is descending if `largest`."""
    if not x.shape:
        return sorting.sort(x, dim)
    length = x.shape[dim]
    if not 0 <= k <= length:
        raise ShapeError(f"k must be from 0 to {length}, not {k}")
    if k == 0 or x.size == 0:
        shape = views.resized(x.shape, dim, k)
        return constant(0, x.dtype, shape), constant(0, DType.int64, shape)
    # This size makes as many blocks as there will be candidates.
    block = min(1 << round(math.log2(hint(length) / hint(k)) / 2), _LONGEST_BLOCK)
    saves = block >= _SHORTEST_BLOCK and 2 * hint(length // block + k * block) <= hint(length)
    if not saves or symbols_in(k) or is_decided(length) or hint(x.size) < _LEAST_BLOCKED or x.dtype is DType.bool:
        values, positions = sorting.sort(x, dim, largest, stable=False)
        return views.narrow(values, dim, 0, k), views.narrow(positions, dim, 0, k)
    last = len(x.shape) - 1
    values, positions = _top_of_blocks(views.transpose(x, dim, last), k, block, largest)
    return views.transpose(values, dim, last), views.transpose(positions, dim, last)


def _top_of_blocks(x: Node, k: int, block: int, largest: bool) -> tuple[Node, Node]:
    """The first `k` along the last dim lie in the `k` blocks with the best leaders, or after the last whole block.

    All of `x` is read only by the fold that finds the leaders, which can fuse with what computes `x`.
    """
    *outer, length = x.shape
    last = len(outer)
    worst = math.nan if x.dtype.is_float and not largest else identity("max" if largest else "min", x.dtype)
    enough = x if at_most(k * block, length) else _extended(x, last, k * block, worst)
    count = enough.shape[last] // block
    leaders = _leaders(views.reshape(views.narrow(enough, last, 0, count * block), (*outer, count, block)), largest)
    # Candidates stay in their first order, so that ties go as in one stable sort.
    best = sorting.sort(pw.cast(top_k(leaders, k, last, largest)[1], DType.int32), last)[0]
    has_rest = count * block != length and enough is x
    best = pw.cast(_extended(best, last, has_rest, 0), DType.int64)
    best = pw.where(pw.lt(Iota(best.shape, last), k), best, count) if has_rest else best
    places = pw.add(pw.mul(views.unsqueeze(best, last + 1), block), Iota((block,), 0))
    places = views.reshape(places, (*outer, (k + has_rest) * block))
    if count * block == length:
        candidates = sorting.take_along(x, last, places)
    else:
        candidates = pw.where(pw.lt(places, length), sorting.take_along(x, last, pw.minimum(places, length - 1)), worst)
    values, winners = (views.narrow(y, last, 0, k) for y in sorting.sort(candidates, last, largest, stable=False))
    blocks = sorting.take_along(best, last, pw.binary("shr", winners, block.bit_length() - 1))
    return values, pw.add(pw.mul(blocks, block), pw.both(winners, block - 1))


def _leaders(blocks: Node, largest: bool) -> Node:
    """The element of each block that a sort would put first."""
    if largest or not blocks.dtype.is_float:
        return reductions.fold_last(blocks, "max" if largest else "min", 1)
    is_number = pw.eq(blocks, blocks)
    least = reductions.fold_last(pw.where(is_number, blocks, math.inf), "min", 1)
    return pw.where(reductions.fold_last(is_number, "or", 1), least, math.nan)
