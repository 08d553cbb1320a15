"""Constant analysis: the nodes of a graph that are the same in every call. Partitioning and rewrites ask for them."""

from collections.abc import Collection, Iterable

from satura.ir.graph.nodes import Input, Node, symbols_of


def constant_nodes(order: Iterable[Node], varying: Collection[Node] = ()) -> set[Node]:
    """Those that come from frozen inputs alone, by concrete sizes and past none of `varying`. Operands come first."""
    found: set[Node] = set()
    for node in order:
        is_steady = node.frozen if isinstance(node, Input) else not symbols_of(node)
        if is_steady and node not in varying and (found.issuperset(node.operands) or not node.size):
            found.add(node)
    return found
