"""The rule `winograd`, which trades accuracy for fewer multiplications. The search tries it under a tolerance."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from satura.composite import pointwise as pw
from satura.composite import views
from satura.ir.dtypes import Array, DType
from satura.ir.graph.nodes import Binary, Iota, Node, Reduce, Select, View, constant, substituted
from satura.ir.index import Var, const
from satura.ir.sizes import symbols_in
from satura.rewrites.layouts import innermost
from satura.rewrites.products import WIDE, Product, contract, count, flat, products, view_along
from satura.rewrites.proposal import MatchContext, Proposal, materialised

_TAPS = 3
# Winograd's interpolation points, besides infinity, by tile length. These round less than the usual 0, 1 and 2.
_POINTS = {4: (0, 0.75, -0.75, 1.5, -1.5), 2: (0, 1, -1)}


def winograd(context: MatchContext) -> Iterator[Proposal]:
    """A 3x3 window, for a tile of results at once, is a product of two polynomials: evaluate, multiply, interpolate."""
    for found in products(context, DType.float32):
        sliding = _sliding(found)
        if len(sliding) != 2 or len(found.folded) != 3 or found.batch or symbols_in(found.node.x.size):
            continue
        rows, columns = sliding
        [channel] = set(found.folded) - {*rows, *columns}
        if min(channel.length, count(found.columns)) < WIDE or not context.is_weight(found.w.node):
            continue
        for tile in _POINTS:
            result = _winograd(found, tile, rows, columns, channel)
            yield Proposal((f"winograd-{tile}x{tile}",), {found.node: result}, found.node.x.shape, found.work)


def _sliding(found: Product) -> list[tuple[Var, Var]]:
    """The pairs of an output axis `y` and a three-tap axis `t` that index `x` only as `y + t`."""
    pairs = [(y, t) for y in found.rows for t in found.folded if t.length == _TAPS]
    own = {pair: [at for at in found.x.index if not at.vars.isdisjoint(pair)] for pair in pairs}
    return [(y, t) for (y, t), where in own.items() if where == [y.index + t.index]]


def _winograd(found: Product, tile: int, rows: tuple[Var, Var], columns: tuple[Var, Var], channel: Var) -> Node:
    results, weights, inputs = map(_table, _matrices(tile))
    (height, down), (width, across) = rows, columns
    others = [axis for axis in found.rows if axis not in (height, width)]
    w = views.reshape(found.w.laid_out([down, across, channel, *found.columns]), (_TAPS, _TAPS, channel.length, -1))
    w = materialised(contract(contract(w, "ijco", weights, "ai", "ajco"), "ajco", weights, "bj", "abco"))
    # This is one sum over both dims of a patch. The rules `exchange` and `hoist` split it within a single region.
    v = _patches(found, tile, others, rows, columns, channel)
    v = views.place(v, [*v.shape[:3], *v.shape[-2:], *v.shape[3:]], [0, 1, 2, 5, 6, 7])
    for point, place in ((3, 6), (4, 7)):
        v = Binary("mul", v, views.place(inputs, v.shape, [point, place]))
    # Each point's matrix is stored contiguously, for the product that follows.
    v = materialised(views.permute(Reduce("add", v, (6, 7)), [3, 4, 0, 1, 2, 5]))
    m = materialised(contract(v, "abnyxc", w, "abco", "nyxabo"))
    out = contract(contract(m, "nyxabo", results, "pa", "nyxpbo"), "nyxpbo", results, "qb", "nypxqo")
    y, x = height.index, width.index
    index = [flat(others), y // tile, y % tile, x // tile, x % tile, flat(found.columns)]
    return view_along(out, found.results, index)


def _patches(
    found: Product, tile: int, others: list[Var], rows: tuple[Var, Var], columns: tuple[Var, Var], channel: Var
) -> Node:
    """What each tile's windows cover, as (image, tile, tile, channel, row, column). It is padded to full tiles."""
    span = tile + _TAPS - 1
    tiles = [-(-axis.length // tile) for axis, _ in (rows, columns)]
    shape = [count(others), *(tile * n + _TAPS - 1 for n in tiles), channel.length]
    n, y, x, c = views.positions(shape)
    change = {axis: n // count(others[at + 1 :]) % axis.length for at, axis in enumerate(others)} | {channel: c}
    valid = []
    for (axis, tap), position in ((rows, y), (columns, x)):
        change |= {axis: position, tap: const(0)}
        valid.append((axis.hi + tap.hi) - position)
    source, index, fill = found.x.source, [position.substitute(change) for position in found.x.index], 0.0
    if isinstance(source, View) and source.fill:
        # The convolution's own padding joins that to full tiles, so that the image is padded only once.
        valid += substituted(source.valid, source.shape, index)
        index, fill = list(substituted(source.index, source.shape, index)), source.fill.value
        source = source.x
    image = views.view(innermost(source, index.index(c)) if c in index else source, shape, index, valid, fill)
    n, y, x, c, i, j = views.positions(patches := [shape[0], *tiles, channel.length, span, span])
    return views.view(image, patches, [n, y * tile + i, x * tile + j, c])


@cache
def _matrices(tile: int) -> tuple[Array, Array, Array]:
    """The transforms of results, weights and inputs. Only the weights' is scaled, so the others stay exact."""
    points = np.array(_POINTS[tile], float)

    def powers(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    scales = np.array([*(np.prod(x - points[points != x]) for x in points), 1])[:, None]
    inputs = np.linalg.inv(powers(tile + _TAPS - 1)).T * scales
    return powers(tile).T, powers(_TAPS) / scales, inputs.round(12)


def _table(values: Array) -> Node:
    """An array as a node. A Constant holds only one number, so this is a chain of selects."""
    position = Iota((values.size,), 0)
    found: Node = constant(0, DType.float32, position.shape)
    for at in np.flatnonzero(values).tolist():
        found = Select(pw.eq(position, at), constant(values.flat[at], DType.float32, position.shape), found)
    return views.reshape(materialised(found), values.shape)
