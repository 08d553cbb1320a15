"""Ops whose results have a size that data decides, for the front ends: the elements that a mask keeps, the distinct
ones, and the boxes that no better one suppresses."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from satura.composite import indexing, loops, reductions, resampling, sorting, views
from satura.composite import pointwise as pw
from satura.composite.pointwise import Operand
from satura.ir.dtypes import DType
from satura.ir.graph import decided
from satura.ir.graph.nodes import Cast, Iota, Node, constant
from satura.ir.sizes import at_most


def kept_positions(mask: Node) -> Node:
    """The row-major positions of the elements that are not zero, in rising order."""
    if not mask.size:
        return constant(0, DType.int64, (0,))
    # The mask is stored, since the count and the positions must not come from evaluations that round differently.
    flat = views.reshape(Cast(pw.cast(mask, DType.bool), DType.bool), (mask.size,))
    ones = pw.cast(flat, DType.int32 if at_most(mask.size, 2**31 - 1) else DType.int64)
    count = decided.size(decided.Data(pw.cast(reductions.fold(ones, "add", (0,)), DType.int64)))
    # Each of the others goes to one place past the end.
    places = pw.where(flat, pw.cast(pw.sub(reductions.scan(ones, "add", 0), 1), DType.int64), count)
    found = indexing.scatter(constant(0, DType.int64, (count + 1,)), "set", (places,), Iota(flat.shape, 0))
    return views.narrow(found, 0, 0, count)


def ranks(mask: Node, count: int) -> Node:
    """For each element of a mask that has `count` true ones, which of those it is. The others get any of them.

    If it has another number, all are -1, which raises as an index. A count of 1 suits any mask, since it broadcasts.
    """
    so_far = reductions.scan(pw.cast(views.reshape(mask, (mask.size,)), DType.int64), "add", 0)
    wanted = pw.cast(count, DType.int64)
    fits = pw.either(pw.eq(views.take_one(so_far, 0, mask.size - 1), wanted), pw.eq(wanted, 1))
    return views.reshape(pw.where(fits, resampling.clamped(pw.sub(so_far, 1), count), -1), mask.shape)


def coordinates(positions: Node, shape: Sequence[int]) -> list[Node]:
    """Row-major positions in `shape`, as an index for each dim."""
    found = []
    for size in reversed(shape[1:]):
        found.append(pw.binary("mod", positions, size) if size != 1 else constant(0, DType.int64, positions.shape))
        positions = pw.binary("floordiv", positions, size) if size != 1 else positions
    return [positions, *reversed(found)]


def nonzero(x: Node) -> list[Node]:
    """For each dim, where along it the elements that are not zero lie."""
    positions = kept_positions(x)
    return coordinates(positions, x.shape) if positions.size else [positions] * len(x.shape)


class Distinct(NamedTuple):
    values: Node
    first: Node  # where each of them stands first
    inverse: Node  # which of them each element is
    counts: Node


def unique(x: Node, dim: int, is_sorted: bool = True) -> Distinct:
    """The distinct slices along `dim`, in rising order or else in the order in which they first appear."""
    length = x.shape[dim]
    if length == 0:
        return Distinct(x, *[constant(0, DType.int64, (0,))] * 3)
    rows = views.reshape(views.permute(x, [dim, *(n for n in range(len(x.shape)) if n != dim)]), (length, -1))

    def by_column(column: Node, order: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        keys = resampling.take(loops.at_turn(rows, 1, column), 0, order[0])
        return [resampling.take(order[0], 0, sorting.argsort(keys, 0))], []

    [order], _ = loops.scan(by_column, [Iota((length,), 0)], rows.shape[1], reverse=True)
    ordered, place = resampling.take(rows, 0, order), Iota((length,), 0)
    before = resampling.take(ordered, 0, pw.maximum(pw.sub(place, 1), 0))
    starts = pw.either(reductions.fold(pw.ne(ordered, before), "or", (1,)), pw.eq(place, 0))
    group = pw.sub(reductions.scan(pw.cast(starts, DType.int64), "add", 0), 1)
    inverse = indexing.scatter(constant(0, DType.int64, (length,)), "set", (order,), group)
    first = resampling.take(order, 0, kept_positions(starts))
    if not is_sorted:
        appearing = sorting.argsort(first, 0)
        first, inverse = (
            resampling.take(first, 0, appearing),
            resampling.take(sorting.argsort(appearing, 0), 0, inverse),
        )
    counts = indexing.scatter(constant(0, DType.int64, first.shape), "add", (inverse,), constant(1, DType.int64))
    return Distinct(resampling.take(x, dim, first), first, inverse, counts)


def suppress(
    corners: Sequence[Node], scores: Node, most: Operand, overlap: Operand, floor: Operand | None
) -> list[Node]:
    """The batch, the class and the box of each box that greedy suppression keeps, by falling score within a class.

    `corners` are the low and the high edge along one axis and then along the other, each of shape (batch, boxes).
    `scores` is (batch, classes, boxes). Boxes are dropped whose score is not above `floor`, or whose intersection over
    union with a better one is above `overlap`. Each class keeps `most`.
    """
    if not scores.size:
        return [constant(0, DType.int64, (0,))] * 3
    # Only the candidates are looked at again. They are sorted by class, and within it by falling score.
    candidates = kept_positions(pw.eq(scores, scores) if floor is None else pw.lt(floor, scores))
    ranked = sorting.argsort(resampling.take(views.reshape(scores, (scores.size,)), 0, candidates), 0, descending=True)
    candidates = resampling.take(candidates, 0, ranked)
    line = pw.binary("floordiv", candidates, scores.shape[2])
    if (lines := math.prod(scores.shape[:2])) != 1:
        candidates = resampling.take(candidates, 0, sorting.argsort(pw.cast(line, DType.int32), 0))
        line = pw.binary("floordiv", candidates, scores.shape[2])
    batch, _, box = found = coordinates(candidates, scores.shape)
    edges = [_stored(indexing.gather(x, (batch, box))) for x in corners]
    line, length = _stored(line), candidates.shape[0]
    place = Iota((length,), 0)

    def best_of(alive: Node) -> Node:
        """For each class, its first candidate that is left, or else `length`."""
        none = views.broadcast(pw.cast(length, DType.int64), (lines,))
        return indexing.scatter(none, "min", (line,), pw.where(alive, place, length))

    def step(state: Sequence[Node]) -> tuple[Node, list[Node]]:
        alive, kept, turn = state
        best = pw.minimum(resampling.take(best_of(alive), 0, line), length - 1)
        is_best = pw.both(alive, pw.eq(best, place))
        covered = pw.lt(overlap, _shared(edges, [resampling.take(x, 0, best) for x in edges]))
        alive, turn = pw.both(alive, pw.unary("not", pw.either(is_best, covered))), pw.add(turn, 1)
        return pw.both(reductions.fold(alive, "or", (0,)), pw.lt(turn, most)), [alive, pw.either(kept, is_best), turn]

    first = [constant(True, DType.bool, (length,)), constant(False, DType.bool, (length,)), constant(0, DType.int64)]
    going = pw.both(pw.lt(first[2], most), pw.lt(first[2], length))
    outside = [*edges, line, *(x for x in (most, overlap) if isinstance(x, Node))]
    kept = kept_positions(loops.while_loop(step, going, first, outside)[1])
    return [resampling.take(x, 0, kept) for x in found]


def _stored(x: Node) -> Node:
    return Cast(x, x.dtype)


def _shared(a: Sequence[Node], b: Sequence[Node]) -> Node:
    """The intersection over the union of two boxes, or 0 if either has no area."""
    sides = [pw.sub(pw.minimum(a[n + 1], b[n + 1]), pw.maximum(a[n], b[n])) for n in (0, 2)]
    common = pw.mul(*map(pw.relu, sides))
    areas = [pw.mul(pw.sub(x[1], x[0]), pw.sub(x[3], x[2])) for x in (a, b)]
    return pw.where(pw.lt(0, common), pw.div(common, pw.sub(pw.add(*areas), common)), 0)
