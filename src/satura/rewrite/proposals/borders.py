"""Where one region ends and the next begins."""

from collections.abc import Iterator

from satura.ir.interned import postorder
from satura.rewrite.proposals.products import product, products
from satura.rewrite.proposals.proposal import Proposal, Scene, kept


def store_between(scene: Scene) -> Iterator[Proposal]:
    """Store what one product with weights hands to another. Apart they cannot fuse, but each is searched better."""
    for found in products(scene):
        between = found.x.source
        if between not in scene.stored and scene.is_weight(found.w.node):
            inside = postorder([between], lambda node: () if node in scene.stored else node.operands)
            if any(product(node, scene) for node in inside if node not in scene.stored):
                yield Proposal(("store-between",), {between: kept(between)}, found.node.x.shape, found.work)
