"""The rule `group-rows`, for a product in which each row looks up a matrix of its own, as in a mixture of experts.
Rows that get the same matrix are gathered into tiles, and each tile is an ordinary product."""

from collections.abc import Iterator
from dataclasses import dataclass

from satura.composite import grouped, indexing, reductions, views
from satura.ir.graph.nodes import Binary, Constant, Gather, Iota, Node, Reduce, dims
from satura.ir.index import Index, Quotient, Var, const, unflatten, vars_in
from satura.ir.sizes import hint, symbols_in
from satura.rewrites.elements import Element, Expression, TableRead, any_element, is_elementwise, read, table_read
from satura.rewrites.products import WIDE, count, flat, lengths, view_along
from satura.rewrites.proposal import MatchContext, Proposal, materialised

# The heights that a tile may have, and how many rows take as long to multiply by a matrix as it takes to read. Vectors
# run along the columns of a packed matrix. One that may change is read as it lies, and they run along the tile's rows.
_FOR_PACKED, _FOR_CHANGING = ((2, 4, 6, 12, 24, 48, 96), 2), ((2, 4, 8, 16, 32, 64), 6)


@dataclass(frozen=True)
class _Match:
    """`node` sums `x * w`. The axes are those of that product."""

    node: Reduce
    x: Node
    w: Expression
    choice: TableRead  # Every gather in `w` has this index.
    rows: list[Var]  # The index varies along these. The node may sum over some of them.
    own_rows: list[Var]  # those along which `x` varies too
    batch: list[Var]
    columns: list[Var]
    folded: list[Var]


def group_rows(context: MatchContext) -> Iterator[Proposal]:
    looked_up: set[Node] = set()  # Tensors that are gathered from tables, and perhaps dequantised.
    for node in (x for x in context.order if x not in context.fixed):
        if isinstance(node, Gather) or (
            is_elementwise(node) and all(x in looked_up or x in context.fixed for x in node.operands)
        ):
            looked_up.add(node)
        match node:
            case Reduce("add", Binary("mul", a, b)) if node.dtype.is_float and node.x.size:
                matches = (_match(*_unmerged(node, x, w), context) for x, w in ((a, b), (b, a)) if w in looked_up)
                if found := next(filter(None, matches), None):
                    new = views.reshape(_in_tiles(found, context), node.shape)
                    yield Proposal(("group-rows",), {node: new}, a.shape, hint(a.size))


def _unmerged(node: Reduce, x: Node, w: Node) -> tuple[Reduce, Node, Node]:
    """The same product, with a dim split where a reshape has merged one of the index's with one of the matrix's."""
    reads = filter(None, map(table_read, Expression(any_element(w)).leaves))
    atoms = [atom for found in reads for position in found.index[1] for atom, _ in position.terms]
    inner = {x.x: x.by for x in atoms if isinstance(x, Quotient)}
    parts = [(axis.length, inner.get(axis.index, 1)) for axis in dims(w.shape)]
    sizes = [(length // by, by) if by != 1 and length % by == 0 else (length,) for length, by in parts]
    origins = [dim for dim, each in enumerate(sizes) for _ in each]
    x, w = (views.reshape(side, [size for each in sizes for size in each]) for side in (x, w))
    return Reduce("add", Binary("mul", x, w), tuple(n for n, dim in enumerate(origins) if dim in node.dims)), x, w


def _match(node: Reduce, x: Node, w: Node, context: MatchContext) -> _Match | None:
    matrix = Expression(any_element(w))
    reads = [found for leaf in matrix.leaves if (found := table_read(leaf))]
    if len({(found.index, found.picked) for found in reads}) != 1:
        return None
    in_w = vars_in([at for leaf in matrix.leaves for at in _source(leaf)[1]]) - {reads[0].picked}
    in_x = vars_in([at for _, position in Expression(any_element(x), context.stored).leaves for at in position])
    axes = {axis: dim in node.dims for dim, axis in enumerate(dims(w.shape)) if axis.length != 1}
    rows = [axis for axis in axes if axis in vars_in(reads[0].index[1])]
    others = [axis for axis in axes if axis not in rows]
    folded = [axis for axis in others if axes[axis]]
    batch, columns = ([axis for axis in others if not axes[axis] and (axis in in_x) == own] for own in (True, False))
    # Rows that share their matrix already, as those of a tile do, have another axis that `w` lacks.
    if in_w != set(others) or not folded or symbols_in(groups := reads[0].picked.length, count(columns)):
        return None
    # Tiles must have rows to share, and must save more than it takes to count each group's rows.
    if count(columns) < WIDE or not 1 < groups < min(hint(count(rows)), hint(count([*columns, *folded])) // WIDE):
        return None
    return _Match(node, x, matrix, reads[0], rows, [axis for axis in rows if axis in in_x], batch, columns, folded)


def _source(leaf: Element) -> Element:
    if found := table_read(leaf):
        return found.table, found.at
    return (leaf[0], ()) if isinstance(leaf[0], Constant) else leaf


def _in_tiles(found: _Match, context: MatchContext) -> Node:
    rows, picked, columns, batch, folded = found.rows, found.choice.picked, found.columns, found.batch, found.folded
    # Taller tiles read a matrix less often, and leave more places empty.
    heights, reading = _FOR_PACKED if found.choice.table in context.fixed else _FOR_CHANGING
    size = min(heights, key=lambda n: (hint(count(rows)) + picked.size * (n - 1)) // n * (n + reading))
    choices = view_along(found.choice.index[0], rows, found.choice.index[1])
    tiles = grouped.tiles(views.reshape(choices, (count(rows),)), picked.size, size)
    # A panel of columns is two vectors wide, as a register tile is.
    width = next(n for n in (max(2 * context.lanes, WIDE), WIDE, count(columns)) if count(columns) % n == 0)
    tile, row = Var("tile", 0, tiles.groups.size - 1), Var("row", 0, size - 1)
    panel, column = Var("panel", 0, count(columns) // width - 1), Var("column", 0, width - 1)
    axes = [tile, row, *batch, panel, column, *folded]
    by_panels = dict(zip(columns, unflatten(flat([panel, column]), lengths(columns)), strict=True))

    def matrices(leaf: Element) -> Node:
        source, at = _source(leaf)
        if isinstance(source, Constant) and not at:
            return Constant(source.data, lengths(axes), source.dtype)
        at = tuple(position.substitute(by_panels) for position in at)
        order = [axis for axis in (picked, *batch, panel, *folded, column) if axis in vars_in(at)]
        # Frozen matrices are packed in the order in which a tile reads them, unless that would expand them.
        if source in context.fixed and not symbols_in(count(order)) and count(order) <= source.size:
            source, at = materialised(view_along(source, order, at)), tuple(axis.index for axis in order)
        group = view_along(tiles.groups, axes, [tile.index])
        return read(source, [group if position is picked.index else position for position in at], axes)

    left = view_along(_rows_in(tiles, found), axes, [axis.index for axis in (tile, row, *batch, *folded)])
    over = tuple(range(len(axes) - len(folded), len(axes)))
    results: Node = Reduce("add", Binary("mul", left, found.w.on(matrices)), over)
    results = views.reshape(results, (tile.length * size, *lengths(batch), count(columns)))

    every = dims(found.x.shape)
    kept = [axis for axis in every if axis not in folded]
    place = view_along(tiles.places, kept, [flat(rows)])
    new = read(results, [place, *(axis.index for axis in batch), flat(columns)], kept)
    rest = tuple(dim for dim, axis in enumerate(kept) if every.index(axis) in found.node.dims)
    return reductions.fold(new, "add", rest) if rest else new


def _rows_in(tiles: grouped.Tiles, found: _Match) -> Node:
    """The rows of `x`, tile by tile. An empty place gets the first row, and its results are never read."""
    own, inner = found.own_rows, [*found.batch, *found.folded]
    at: list[Index] = [axis.index if axis in (*own, *inner) else const(0) for axis in dims(found.x.shape)]
    x = views.reshape(view_along(found.x, [*own, *inner], at), (count(own), *lengths(inner)))
    numbers = views.reshape(view_along(Iota((count(own),), 0), found.rows, [flat(own)]), (count(found.rows),))
    return materialised(indexing.gather(x, indexing.advanced(x.shape, [tiles.filled(numbers, 0)])))
