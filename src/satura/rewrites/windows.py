"""The rules `multiply-first` and `dense-band`, which propose a dense product in place of one over windows."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import product
from math import gcd

import numpy as np

from satura.composite import pointwise as pw
from satura.composite import views
from satura.ir.graph.nodes import Binary, Iota, Node, Reduce, View, dims, substituted
from satura.ir.index import Index, Var, const, vars_in
from satura.ir.sizes import symbols_in
from satura.rewrites.products import Factor, Product, lengths, products, view_along
from satura.rewrites.proposal import MatchContext, Proposal, materialised

_BLOCKS = (16, 8)  # rows of a band that become one dense product
_MOSTLY_READ = 0.85  # A mask that keeps more is not worth another search.


def multiply_first(context: MatchContext) -> Iterator[Proposal]:
    """`sum over c, t of x[c, y + t] * w[c, t]` is `sum over t of z[y + t, t]`, with `z = sum over c of x * w`.

    The padding moves from `x` to `z`, so no zero is multiplied, be it at an edge or between a transposed
    convolution's inputs.
    """
    for found in products(context):
        x, w, source = found.x, found.w, found.x.source
        valid = tuple[Index, ...]()
        if isinstance(source, View) and source.fill and source.fill.value == 0:
            valid = substituted(source.valid, source.shape, x.index)
            x = Factor(x.node, source.x, substituted(source.index, source.shape, x.index))
        places = {axis: (_own_dim(x, axis), _own_dim(w, axis)) for axis in found.folded if axis not in vars_in(valid)}
        shared = {axis: (a, b) for axis, (a, b) in places.items() if a is not None and b is not None}
        taps = [axis for axis in found.folded if axis not in shared]
        if not shared or not taps or symbols_in(found.node.x.size):
            continue
        x_dims, w_dims = (
            [at for at in range(len(f.index)) if at not in {p[n] for p in shared.values()}]
            for n, f in enumerate((x, w))
        )
        w_dims.sort(key=lambda at: w.index[at].vars.isdisjoint(taps))  # Both sums then have vectors along the channels.
        shape = [*(x.source.shape[at] for at in x_dims), *(w.source.shape[at] for at in w_dims)]
        full = [*shape, *lengths(list(shared))]
        here = views.positions(full)
        sides = []
        for side, (factor, own, first) in enumerate(((x, x_dims, 0), (w, w_dims, len(x_dims)))):
            at = {dim: here[first + n] for n, dim in enumerate(own)}
            at |= {pair[side]: here[len(shape) + n] for n, pair in enumerate(shared.values())}
            sides.append(views.view(factor.source, full, [at[dim] for dim in sorted(at)]))
        read = [*(x.index[at] for at in x_dims), *(w.index[at] for at in w_dims)]
        dense = _dense_product(sides, len(shape))
        for z in dict.fromkeys([dense, _only_where_read(dense, read, len(x_dims), taps)]):
            terms = view_along(z, [*found.results, *taps], read, valid)
            total = Reduce("add", terms, tuple(range(len(found.results), len(terms.shape))))
            kind = x.source.shape, found.node.x.shape, z is dense
            yield Proposal(("multiply-first",), {found.node: total}, kind, found.work)


def _only_where_read(z: Node, read: Sequence[Index], x_rank: int, taps: Sequence[Var]) -> Node:
    """`z` under a mask, if that spares much. A position in `x` and one in `w` together name a result, which may lie
    outside the tensor. The bounds of any sum of the positions that are `read` hold wherever `z` is read."""
    mask, here, share = [], views.positions(z.shape), 1.0
    for p, q in product(range(x_rank), range(x_rank, len(read))):
        steps = [at.stride(tap) for tap in taps if tap in read[p].vars & read[q].vars for at in (read[p], read[q])]
        if len(steps) == 2 and steps[0] and steps[1]:
            wanted, own = (at[p] * steps[1] - at[q] * steps[0] for at in (read, here))
            where = own.evaluate(
                {dims(z.shape)[p]: np.arange(z.shape[p])[:, None], dims(z.shape)[q]: np.arange(z.shape[q])}
            )
            share *= np.mean((wanted.lo <= where) & (where <= wanted.hi))
            number = pw.sub(pw.mul(Iota(z.shape, p), steps[1]), pw.mul(Iota(z.shape, q), steps[0]))
            mask += [pw.le(wanted.lo, number), pw.le(number, wanted.hi)]
    if share > _MOSTLY_READ:
        return z
    return materialised(pw.where(reduce(partial(pw.binary, "and"), mask), z.operands[0], 0))


def _own_dim(factor: Factor, axis: Var) -> int | None:
    """The dim of the source that is this axis and no other, if the axis stands nowhere else."""
    found = [dim for dim, position in enumerate(factor.index) if axis in position.vars]
    plain = len(found) == 1 and factor.index[found[0]] is axis.index and factor.source.shape[found[0]] == axis.length
    return found[0] if plain else None


def dense_band(context: MatchContext) -> Iterator[Proposal]:
    """`sum over k of x[m, k] * w[m + d * j, k]`, for a block of the `m` that are `d` apart, is a skewed slice of a
    dense product: they all read nearly the same rows of `w`."""
    for found in products(context):
        for x, w in ((found.x, found.w), (found.w, found.x)):
            for position in w.index:
                match _band(position, x, w, found):
                    case m, j, dilation if not symbols_in(found.node.x.size):
                        for rows in _BLOCKS:
                            dense = _dense(found, x, w, m, j, dilation, rows)
                            yield Proposal(("dense-band",), {found.node: dense}, (found.node.x.shape, rows), found.work)


def _band(position: Index, x: Factor, w: Factor, found: Product) -> tuple[Var, Var, int] | None:
    """If `position` is `c * (m + d * j)`, and no other position of `w` uses `m` or `j`: those two axes and `d`."""
    if not position.is_affine or len(position.terms) != 2 or position.symbols:
        return None
    m, j = sorted(position.vars, key=lambda axis: axis not in x.axes)
    step, jump = position.stride(m) or 0, position.stride(j) or 0
    alone = sum(not at.vars.isdisjoint((m, j)) for at in w.index) == 1
    fits = alone and m in x.axes and j not in x.axes and {m, j} <= set(found.results) and step > 0 < jump
    return (m, j, jump // step) if fits and gcd(step, jump) == step else None


def _dense(found: Product, x: Factor, w: Factor, m: Var, j: Var, dilation: int, rows: int) -> Node:
    others = [axis for axis in found.results if axis not in (m, j)]
    shape = [*lengths(others), -(-m.length // (rows * dilation)), dilation, rows, rows + j.length - 1]
    full = [*shape, *lengths(found.folded)]
    here = views.positions(full)
    block, phase, row, column = here[len(others) : len(shape)]
    moved = dict(zip([*others, *found.folded], here[: len(others)] + here[len(shape) :], strict=True))
    first = block * (rows * dilation) + phase
    changes = moved | {m: first + row * dilation}, moved | {m: first + column * dilation, j: const(0)}
    sides = [_filled(factor, change, full) for factor, change in zip((x, w), changes, strict=True)]
    inside = m.index // dilation % rows
    index = [*(at.index for at in others), m.index // (rows * dilation), m.index % dilation, inside, inside + j.index]
    return view_along(_dense_product(sides, len(shape)), found.results, index)


def _filled(factor: Factor, change: dict[Var, Index], shape: list[int]) -> Node:
    """A factor at other positions. The last block may reach past its end, for results that are never read."""
    index = [at.substitute(change) for at in factor.index]
    widths = [(0, max(at.hi + 1 - size, 0)) for at, size in zip(index, factor.source.shape, strict=True)]
    return views.view(views.pad(factor.source, widths), shape, index)


def _dense_product(sides: list[Node], rank: int) -> Node:
    """The stored sum of a product over all but its first `rank` dims."""
    return materialised(Reduce("add", Binary("mul", *sides), tuple(range(rank, len(sides[0].shape)))))
