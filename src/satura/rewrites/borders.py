"""The rules `store-between` and `store-whole`, which propose borders where partitioning would fuse a product."""

from collections.abc import Iterator

from satura.ir.dag import postorder
from satura.ir.graph.nodes import Binary, Cast, Reduce, Unary, is_plain_view
from satura.ir.sizes import symbols_in
from satura.rewrites.products import product, products
from satura.rewrites.proposal import MatchContext, Proposal, materialised


def store_between(context: MatchContext) -> Iterator[Proposal]:
    """Materialise the tensor between two products with weights. They cannot fuse then, but each is searched better."""
    for found in products(context):
        between = found.x.source
        # With a symbolic weight, as the keys of attention are, that tensor could outgrow all others.
        if between not in context.stored and context.is_weight(found.w.node) and not symbols_in(found.w.source.size):
            inside = postorder([between], lambda node: () if node in context.stored else node.operands)
            if any(product(node, context) for node in inside if node not in context.stored):
                yield Proposal(("store-between",), {between: materialised(between)}, found.node.x.shape, found.work)


def store_whole(context: MatchContext) -> Iterator[Proposal]:
    """Materialise a product before a fold takes it in groups, as a group norm does. Fused, the two would share the
    groups' axes, which may be too short for the product's register tiles."""
    for node in context.order:
        if not (isinstance(node, Reduce) and is_plain_view(groups := node.x) and groups.x not in context.read):
            continue
        if groups.size == groups.x.size and any(len(position.vars) > 1 for position in groups.index):
            inside = postorder([groups.x], lambda x: x.operands if isinstance(x, Unary | Binary | Cast) else ())
            if found := next(filter(None, (product(x, context) for x in inside if x not in context.read)), None):
                yield Proposal(("store-whole",), {groups.x: materialised(groups.x)}, found.node.x.shape, found.work)
