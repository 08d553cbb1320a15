"""Rewrites that only a tolerance admits."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from satura.composite import pointwise as pw
from satura.composite import views
from satura.ir.dtypes import Array, DType
from satura.ir.graph.nodes import Binary, Iota, Node, Reduce, Select, View, constant, dims
from satura.ir.index import Var, const
from satura.ir.sizes import symbols_in
from satura.rewrites.layouts import innermost
from satura.rewrites.products import Product, contract, count, flat, products
from satura.rewrites.proposal import MatchContext, Proposal, materialised

_TAPS = 3
# Where the polynomials are evaluated, beside infinity, for each length of a tile. These round less than 0, 1 and 2.
_POINTS = {4: (0, 0.75, -0.75, 1.5, -1.5), 2: (0, 1, -1)}
_FEWEST_TILES = 16  # With fewer, the transformed weights cost more to fetch than the product saves.
_WIDE = 16


def bfloat16_products(context: MatchContext) -> Iterator[Proposal]:
    """Both factors are rounded to bfloat16, two to a word, and one instruction multiplies and adds a pair."""
    for found in products(context):
        depth = count(found.folded)
        if found.batch or symbols_in(depth) or depth % 2 or len(found.folded) > 1 or not found.columns:
            continue
        sides = []
        for factor, own in ((found.x, found.rows), (found.w, found.columns)):
            matrix = views.reshape(factor.laid_out([*own, *found.folded]), (count(own), depth))
            halves = (views.narrow(matrix, 1, start, depth // 2) for start in (0, depth // 2))
            sides.append(materialised(Binary("pair_bf16", *halves)))
        result = found.read(
            contract(sides[0], "rk", sides[1], "nk", "rn", "dot_bf16"), [flat(found.rows), flat(found.columns)]
        )
        yield Proposal(("bfloat16-products",), {found.node: result}, (sides[0].shape, sides[1].shape), found.work)


def winograd(context: MatchContext) -> Iterator[Proposal]:
    """A 3x3 window, for a tile of results at once, is a product of two polynomials: evaluate, multiply, interpolate."""
    for found in products(context):
        sliding = _sliding(found)
        if len(sliding) != 2 or len(found.folded) != 3 or found.batch or symbols_in(found.node.x.size):
            continue
        rows, columns = sliding
        [channel] = set(found.folded) - {*rows, *columns}
        if min(channel.length, count(found.columns)) < _WIDE or not context.is_weight(found.w.node):
            continue
        for tile in _POINTS:
            if count(found.rows) >= _FEWEST_TILES * tile * tile * 0.75:
                result = _winograd(found, tile, rows, columns, channel)
                yield Proposal((f"winograd-{tile}x{tile}",), {found.node: result}, found.node.x.shape, found.work)
                break


def _sliding(found: Product) -> list[tuple[Var, Var]]:
    """Each axis of the rows that stands in `x` only as a sum with three taps, and those taps."""
    pairs = [(y, t) for y in found.rows for t in found.folded if t.length == _TAPS]
    own = {pair: [at for at in found.x.index if not at.vars.isdisjoint(pair)] for pair in pairs}
    return [(y, t) for (y, t), where in own.items() if where == [y.index + t.index]]


def _winograd(found: Product, tile: int, rows: tuple[Var, Var], columns: tuple[Var, Var], channel: Var) -> Node:
    results, weights, inputs = map(_table, _matrices(tile))
    (height, down), (width, across) = rows, columns
    others = [axis for axis in found.rows if axis not in (height, width)]
    w = views.reshape(found.w.laid_out([down, across, channel, *found.columns]), (_TAPS, _TAPS, channel.length, -1))
    w = materialised(contract(contract(w, "ijco", weights, "ai", "ajco"), "ajco", weights, "bj", "abco"))
    # One sum over both sides of a patch, which `exchange` and `hoist` part within a single region.
    v = _patches(found, tile, others, rows, columns, channel)
    for point, place in ((3, 6), (4, 7)):
        v = Binary("mul", v, views.place(inputs, v.shape, [point, place]))
    # Each point's matrix lies in one piece, as the product wants it.
    v = materialised(views.permute(Reduce("add", v, (6, 7)), [3, 4, 0, 1, 2, 5]))
    m = materialised(contract(v, "abnyxc", w, "abco", "nyxabo"))
    out = contract(contract(m, "nyxabo", results, "pa", "nyxpbo"), "nyxpbo", results, "qb", "nypxqo")
    y, x = height.index, width.index
    return found.read(out, [flat(others), y // tile, y % tile, x // tile, x % tile, flat(found.columns)])


def _patches(
    found: Product, tile: int, others: list[Var], rows: tuple[Var, Var], columns: tuple[Var, Var], channel: Var
) -> Node:
    """What each tile's windows cover, as (image, tile, tile, point, point, channel, row, column).

    It repeats along the points, and is padded to whole tiles.
    """
    span = tile + _TAPS - 1
    tiles = [-(-axis.length // tile) for axis, _ in (rows, columns)]
    shape = [count(others), *tiles, span, span, channel.length, span, span]
    n, y, x, _, _, c, i, j = views.positions(shape)
    change = {axis: n // count(others[at + 1 :]) % axis.length for at, axis in enumerate(others)} | {channel: c}
    valid = []
    for (axis, tap), position in ((rows, y * tile + i), (columns, x * tile + j)):
        change |= {axis: position, tap: const(0)}
        valid.append((axis.hi + tap.hi) - position)
    source, index, fill = found.x.source, [position.substitute(change) for position in found.x.index], 0.0
    if isinstance(source, View) and source.fill:
        # Each element is read only a few times, so testing costs less than a padded copy.
        at = dict(zip(dims(source.shape), index, strict=True))
        valid += [test.substitute(at) for test in source.valid]
        index, fill = [position.substitute(at) for position in source.index], source.fill.value
        source = source.x
    return views.view(innermost(source, index.index(c)) if c in index else source, shape, index, valid, fill)


@cache
def _matrices(tile: int) -> tuple[Array, Array, Array]:
    """For the results, the weights and the inputs. The scales go to the weights, which leaves the others exact."""
    points = np.array(_POINTS[tile], float)

    def powers(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    scales = np.array([*(np.prod(x - points[points != x]) for x in points), 1])[:, None]
    inputs = np.linalg.inv(powers(tile + _TAPS - 1)).T * scales
    return powers(tile).T, powers(_TAPS) / scales, inputs.round(12)


def _table(values: Array) -> Node:
    position, table = Iota((values.size,), 0), constant(0, DType.float32, (values.size,))
    found: Node = table
    for at in np.flatnonzero(values).tolist():
        found = Select(pw.eq(position, at), constant(values.flat[at], DType.float32, table.shape), found)
    return views.reshape(materialised(found), values.shape)
