"""The rules `fold-innermost` and `gather-rows`, which propose another order of dims for stored tensors."""

from collections import Counter
from collections.abc import Iterator

from satura.composite import views
from satura.ir.graph.nodes import Gather, Input, Iota, Node, View, is_materialised, is_plain_view, walk
from satura.ir.sizes import hint
from satura.rewrites.products import WIDE, products
from satura.rewrites.proposal import GATHER_WORK, MatchContext, Proposal, materialised


def innermost(x: Node, dim: int) -> Node:
    """`x`, read from a copy in which `dim` lies innermost."""
    order = [*(other for other in range(len(x.shape)) if other != dim), dim]
    return views.permute(materialised(views.permute(x, order)), [order.index(at) for at in range(len(order))])


def fold_innermost(context: MatchContext) -> Iterator[Proposal]:
    """Where products with weights fold an outer dim, as convolutions do the channels, store that dim innermost.

    It is offered for all tensors of that rank, and extraction chooses for each of them.
    """
    work: Counter[tuple[int, int]] = Counter()
    for found in products(context):
        x = found.x
        for dim, position in enumerate(x.index if context.is_weight(found.w.node) else ()):
            is_folded = any(position is axis.index for axis in found.folded) and hint(x.source.shape[dim]) >= WIDE
            if is_folded and any(size != 1 for size in x.source.shape[dim + 1 :]):
                work[len(x.index), dim] += found.work
    # The neighbours of a tensor that another rule has laid out so may as well follow it.
    for node in (x for x in context.order if _has_layout(x) and x not in context.fixed and x.shape):
        source = node.operands[0]
        assert isinstance(source, View)
        for dim, position in enumerate(source.index[:-1]):
            if position is views.positions(node.shape)[-1] and hint(node.shape[-1]) >= WIDE:
                work[len(source.index), dim] += GATHER_WORK * hint(node.size)
    between = [x for x in context.order if x in context.stored and not (x in context.fixed or _has_layout(x))]
    between = [x for x in between if x not in context.graph.outputs]
    for (rank, dim), total in work.items():
        tensors = [x for x in between if len(x.shape) == rank and hint(x.shape[dim]) >= WIDE]
        if tensors:
            yield Proposal(("fold-innermost",), {x: innermost(x, dim) for x in tensors}, (rank, dim), total)


def _has_layout(node: Node) -> bool:
    return is_materialised(node) and is_plain_view(node.operands[0])


def gather_rows(context: MatchContext) -> Iterator[Proposal]:
    """Where data picks single elements from a tensor over and over, store innermost a dim that it takes whole."""
    for node in context.order:
        if not isinstance(node, Gather) or hint(node.size) < 2 * hint(node.x.size) or node in context.fixed:
            continue
        whole = [dim for dim, x in enumerate(node.indices) if isinstance(x, Iota) and hint(node.x.shape[dim]) >= WIDE]
        if whole and any(isinstance(x, Input) and not x.frozen for x in walk(node.indices[-1:])):
            replacement = Gather(innermost(node.x, whole[-1]), node.indices)
            yield Proposal(("gather-rows",), {node: replacement}, node.x.shape, GATHER_WORK * hint(node.size))
