"""Products whose rows, or whose terms, fall into groups that data decides, as the tokens of a mixture of experts do.
For the front ends, and for `rewrites/gathered.py`."""

from dataclasses import dataclass

from satura.composite import indexing, linalg, reductions, views
from satura.composite import pointwise as pw
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Cast, Iota, Node, constant


@dataclass(frozen=True)
class Tiles:
    """Items laid out in tiles of one size, so that all items of a tile are of one group. Groups and items keep their
    order. There are tiles enough for any groups, so some places stay empty."""

    places: Node  # for each item, its tile times the size, plus its place in that tile
    groups: Node  # for each tile. It is stored, so that a product need not find it.
    size: int

    def filled(self, values: Node, empty: int) -> Node:
        """For each tile and place, the integer of its item."""
        [count] = self.groups.shape
        flat = indexing.scatter(constant(empty, values.dtype, (count * self.size,)), "set", (self.places,), values)
        return views.reshape(flat, (count, self.size))


def tiles(group: Node, groups: int, size: int, count: int | None = None) -> Tiles:
    """The tiles of items whose groups are the vector `group`. One that is not below `groups` raises IndexError."""
    [items] = group.shape
    table = (groups, items)
    is_member = pw.cast(pw.eq(Iota(table, 0), group), DType.int32)
    seen = reductions.scan(is_member, "add", 1)
    lengths = pw.binary("floordiv", pw.add(views.take_one(seen, 1, items - 1), size - 1), size)

    def tiles_before(group: Node) -> Node:
        is_before = pw.lt(Iota((group.size, groups), 1), views.unsqueeze(group, 1))
        return reductions.fold_last(pw.where(is_before, lengths, 0), "add", 1)

    places = pw.add(pw.mul(tiles_before(group), size), pw.sub(indexing.gather(seen, (group, Iota((items,), 0))), 1))
    ends = tiles_before(pw.add(Iota((groups,), 0), 1))
    owners = group_of(ends, count or (items + groups * (size - 1)) // size)
    return Tiles(pw.cast(places, DType.int64), Cast(owners, owners.dtype), size)


def group_of(ends: Node, count: int) -> Node:
    """The group of each of `count` positions, given where the groups end. Past the last end it is the last group."""
    [groups] = ends.shape
    has_ended = pw.le(ends, pw.cast(Iota((count, groups), 0), ends.dtype))
    return pw.cast(pw.minimum(reductions.fold_last(pw.cast(has_ended, DType.int32), "add", 1), groups - 1), DType.int64)


def _is_grouped(ends: Node, count: int) -> Node:
    return pw.lt(Iota((count,), 0), pw.cast(views.take_one(ends, 0, ends.shape[0] - 1), DType.int64))


def rows_product(x: Node, matrices: Node, ends: Node) -> Node:
    """Each row of `x` times the matrix of its group. The rows up to `ends[0]` are the first group, and so on.
    Rows past the last end give zeros."""
    rows, shape = x.shape[0], (x.shape[0], matrices.shape[2])
    if 0 in (x.size, matrices.size):
        return constant(0, x.dtype, shape)
    own = indexing.gather(matrices, indexing.advanced(matrices.shape, [group_of(ends, rows)]))
    return pw.where(views.unsqueeze(_is_grouped(ends, rows), 1), linalg.einsum("rk,rkn->rn", x, own), 0)


def terms_product(x: Node, y: Node, ends: Node) -> Node:
    """For each group, the product of its columns of `x` and its rows of `y`. It is the gradient of `rows_product`'s
    matrices. There are twice as many tiles as groups, so it takes twice the work of `x @ y`."""
    [groups], terms = ends.shape, y.shape[0]
    zeros = constant(0, x.dtype.widened, (groups, x.shape[0], y.shape[1]))
    if 0 in (terms, zeros.size):
        return pw.cast(zeros, x.dtype)
    laid = tiles(group_of(ends, terms), groups, (terms + groups - 1) // groups, 2 * groups)
    term = laid.filled(pw.where(_is_grouped(ends, terms), Iota((terms,), 0), -1), -1)

    def tiled(rows: Node) -> Node:
        taken = indexing.gather(rows, indexing.advanced(rows.shape, [pw.maximum(term, 0)]))
        return pw.widen(pw.where(views.unsqueeze(pw.le(0, term), 2), taken, 0))

    parts = linalg.einsum("gtm,gtn->gmn", tiled(views.transpose(x, 0, 1)), tiled(y))
    return pw.cast(indexing.scatter(zeros, "add", indexing.advanced(zeros.shape, [laid.groups]), parts), x.dtype)
