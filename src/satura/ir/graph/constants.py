"""Constant analysis: the nodes of a graph that are the same in every call. Partitioning and rewrites ask for them."""

from collections.abc import Collection, Iterable

from satura.ir.graph.nodes import Input, Node, symbols_of


def constant_nodes(order: Iterable[Node], varying: Collection[Node] = ()) -> set[Node]:
    """The nodes that depend on no unfrozen input, no symbol and none of `varying`. `order` lists operands first."""
    found: set[Node] = set()
    for node in order:
        is_static = node.frozen if isinstance(node, Input) else not symbols_of(node)
        if is_static and node not in varying and (found.issuperset(node.operands) or not node.size):
            found.add(node)
    return found
