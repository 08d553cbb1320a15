"""The rule `store-between`, which proposes a border between regions where partitioning would fuse two products."""

from collections.abc import Iterator

from satura.ir.dag import postorder
from satura.rewrites.products import product, products
from satura.rewrites.proposal import MatchContext, Proposal, materialised


def store_between(context: MatchContext) -> Iterator[Proposal]:
    """Materialise the tensor between two products with weights. They cannot fuse then, but each is searched better."""
    for found in products(context):
        between = found.x.source
        if between not in context.stored and context.is_weight(found.w.node):
            inside = postorder([between], lambda node: () if node in context.stored else node.operands)
            if any(product(node, context) for node in inside if node not in context.stored):
                yield Proposal(("store-between",), {between: materialised(between)}, found.node.x.shape, found.work)
