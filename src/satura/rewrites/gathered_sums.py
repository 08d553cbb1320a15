"""The rule `gather-first`: a gather of a few sums computes them itself, from gathered operands. The other sums then
need not be stored, as in a top-k of a product, or need not be computed at all. The same goes for pointwise work,
as in a cross-entropy."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

from satura.ir.graph.nodes import Binary, Gather, Node, Reduce, Unary, behind_views, dims, walk
from satura.ir.index import Index, Var
from satura.ir.sizes import hint
from satura.rewrites.elements import Element, Expression, TableRead, any_element, read, table_read
from satura.rewrites.products import view_along
from satura.rewrites.proposal import GATHER_WORK, MatchContext, Proposal

_LEAST_SAVING = 8  # A gather that takes a larger share than one in this many is left as it is.


def gather_first(context: MatchContext) -> Iterator[Proposal]:
    for node in context.order:
        if not isinstance(node, Gather) or hint(node.size) * _LEAST_SAVING > hint(node.x.size):
            continue
        if not node.dtype.is_float or not (found := table_read(any_element(node))):
            continue
        ends = context.stored - {behind_views(node.x), node.x}
        outer = Expression((found.table, found.at), ends)
        match [leaf for leaf in outer.leaves if isinstance(leaf[0], Reduce)]:
            case [(Reduce("add", terms) as total, at)] if total not in context.fixed:
                if _may_differ(total, node, outer, context) and (new := _anew(node, found, outer, total, at, ends)):
                    yield Proposal(("gather-first",), {node: new}, (node.shape, terms.shape), hint(terms.size))
        is_private = sum(node.x in x.operands for x in context.order) == 1 and node.x not in context.graph.outputs
        computes = any(isinstance(x, Unary | Binary) for x, _ in outer.elements) and node.x not in context.fixed
        if is_private and computes and _keeps_its_check(outer.leaves, found.picked):
            new = outer.on(partial(_gathered, found, dims(node.shape)))
            yield Proposal(("gather-first",), {node: new}, node.x.shape, GATHER_WORK * hint(node.x.size))


def _may_differ(total: Node, gather: Gather, table: Expression, context: MatchContext) -> bool:
    """Whether the gather may round a sum differently from its other readers. It may if those only decide its index.
    Anywhere else, the two results might be compared with each other."""
    allowed = {*walk(gather.indices), *(node for node, _ in table.elements)}
    floats = {total}
    for node in context.order:
        if node is not gather and not floats.isdisjoint(node.operands):
            if node not in allowed:
                return False
            if node.dtype.is_float:
                floats.add(node)
    return floats.isdisjoint(context.graph.outputs)


def _anew(
    node: Gather, found: TableRead, outer: Expression, total: Reduce, at: Sequence[Index], ends: Collection[Node]
) -> Node | None:
    """The gather, from the operands of the sum `total[at]` and of what follows it."""
    axes = dims(node.shape)
    folded = {dim: Var(f"folded{dim}", 0, total.x.shape[dim] - 1) for dim in total.dims}
    free = iter(at)
    position = tuple(folded[dim].index if dim in folded else next(free) for dim in range(len(total.x.shape)))
    terms = Expression((total.x, position), ends)
    if not _keeps_its_check([leaf for leaf in (*outer.leaves, *terms.leaves) if leaf[0] is not total], found.picked):
        return None
    inner = terms.on(partial(_gathered, found, [*axes, *folded.values()]))
    again = Reduce("add", inner, tuple(range(len(axes), len(inner.shape))))
    return outer.on(lambda leaf: again if leaf[0] is total else _gathered(found, axes, leaf))


def _keeps_its_check(leaves: Sequence[Element], picked: Var) -> bool:
    """The index must stay as it is and meet dims of the same length, so that one out of range still raises."""
    met = {(x, size) for source, at in leaves for x, size in zip(at, source.shape, strict=True) if picked in x.vars}
    return met == {(picked.index, picked.length)}


def _gathered(found: TableRead, axes: Sequence[Var], leaf: Element) -> Node:
    index = view_along(found.index[0], axes, found.index[1])
    return read(leaf[0], [index if x is found.picked.index else x for x in leaf[1]], axes)
