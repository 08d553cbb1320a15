"""The rules `split-window` and `gather-late`, which turn a separable filter into one pass for each dim."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from satura.composite import resampling, views
from satura.ir.functions import DIVISIONS
from satura.ir.graph.nodes import (
    Binary,
    Cast,
    Constant,
    Gather,
    Iota,
    Node,
    Reduce,
    Select,
    Unary,
    dims,
    is_materialised,
    is_plain_view,
)
from satura.ir.index import const, vars_in
from satura.ir.sizes import hint
from satura.rewrites.products import view_along
from satura.rewrites.proposal import GATHER_WORK, MatchContext, Proposal, materialised


class _Picked(NamedTuple):
    """A tensor, as the slices of `every` that `picks` lists along `dim`."""

    every: Node
    dim: int
    picks: Node


def split_window(context: MatchContext) -> Iterator[Proposal]:
    """A pool folds its windows along their first dim, once for all that overlap along the others."""
    for node in context.order:
        if not (isinstance(node, Reduce) and is_plain_view(window := node.x)) or node in context.fixed:
            continue
        axes = dims(window.shape)
        taps = [axes[dim] for dim in node.dims if window.shape[dim] != 1]
        own = [dim for dim, at in enumerate(window.index) if not at.vars.isdisjoint(taps[:1])]
        if len(taps) < 2 or len(own) != 1 or len((slid := window.index[own[0]]).vars.difference(taps)) != 1:
            continue
        [dim], [row], tap = own, slid.vars.difference(taps), taps[0]
        if len(slid.vars) > 2 or sum(row in at.vars for at in window.index) > 1:
            continue
        *here, step = views.positions(shape := (*views.resized(window.x.shape, dim, row.length), tap.length))
        here[dim] = slid.substitute({row: here[dim], tap: step})
        lines = materialised(Reduce(node.fn, views.view(window.x, shape, here), (len(here),)))
        rest, folded = [x for x in axes if x is not tap], {axes[at] for at in node.dims}
        terms = view_along(lines, rest, [row.index if at is slid else at for at in window.index])
        total = Reduce(node.fn, terms, tuple(at for at, x in enumerate(rest) if x in folded))
        if hint(lines.size) * hint(tap.length) + hint(terms.size) < hint(window.size):
            yield Proposal(("split-window",), {node: total}, window.shape, hint(window.size))


def gather_late(context: MatchContext) -> Iterator[Proposal]:
    """Where the same arithmetic is done on several picks of a tensor's rows, do it once on all rows, and then pick."""
    picked: dict[Node, _Picked] = {}
    for node in context.order:
        if found := _of_gather(node) if isinstance(node, Gather) else _of_pointwise(node, picked):
            picked[node] = found
    used = [x for node in context.order if node not in picked for x in node.operands] + list(context.graph.outputs)
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in dict.fromkeys(x for x in used if x in picked and not isinstance(x, Gather)):
        users[picked[node].every].append(node)
    for every, own in users.items():
        if len(own) > 1 and hint(every.size) < (size := sum(hint(x.size) for x in own)):
            replacements = {x: resampling.take(*picked[x]) for x in own}
            yield Proposal(("gather-late",), replacements, every.shape, GATHER_WORK * size)


def _of_gather(node: Gather) -> _Picked | None:
    """It takes the outermost of several computed indices, if that alone runs along one dim of the result."""
    computed = [at for at, index in enumerate(node.indices) if not isinstance(index, Iota)]
    if len(computed) < 2 or len(along := _varying_dims(node.indices[computed[0]])) != 1:
        return None
    at, (dim,) = computed[0], along
    if any(dim in _varying_dims(index) for other, index in enumerate(node.indices) if other != at):
        return None
    shape, count = views.resized(node.shape, dim, node.x.shape[at]), node.shape[dim]
    indices = tuple(Iota(shape, dim) if n == at else _stretched(x, shape, dim) for n, x in enumerate(node.indices))
    line = [views.positions((count,))[0] if other == dim else const(0) for other in range(len(shape))]
    return _Picked(Gather(node.x, indices), dim, views.view(node.indices[at], (count,), line))


def _of_pointwise(node: Node, picked: dict[Node, _Picked]) -> _Picked | None:
    # A division of integers could raise in a row that is never picked.
    raises = isinstance(node, Binary) and node.fn in DIVISIONS
    own = [picked[x] for x in node.operands if x in picked]
    if not own or raises or is_materialised(node) or not isinstance(node, Unary | Binary | Select | Cast):
        return None
    first = own[0]
    if any((x.every.shape, x.dim, x.picks) != (first.every.shape, first.dim, first.picks) for x in own):
        return None
    if any(first.dim in _varying_dims(x) for x in node.operands if x not in picked):
        return None
    operands = (picked[x].every if x in picked else _stretched(x, first.every.shape, first.dim) for x in node.operands)
    return first._replace(every=node.with_operands(tuple(operands)))


def _varying_dims(node: Node) -> list[int]:
    """The dims along which it is not known to repeat."""
    if is_plain_view(node):
        return [dim for dim, var in enumerate(dims(node.shape)) if var in vars_in(node.index)]
    return [node.dim] if isinstance(node, Iota) else [] if isinstance(node, Constant) else list(range(len(node.shape)))


def _stretched(node: Node, shape: tuple[int, ...], dim: int) -> Node:
    """A tensor that repeats along `dim`, with another length there."""
    index = views.positions(shape)
    index[dim] = const(0)
    return views.view(node, shape, index)
