"""What a rule over a whole graph sees and gives, and how a graph is rewritten."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

from satura.frontends import views
from satura.ir.interned import postorder
from satura.ir.nodes import Cast, Graph, Input, Node, View, symbols_of, walk, with_operands
from satura.rewrite.cuts import behind_views, is_kept


@dataclass(frozen=True, eq=False)
class Proposal:
    """Nodes with equal ones to put in their places. A replacement may be made from the node that it replaces."""

    rules: tuple[str, ...]
    replacements: Mapping[Node, Node]
    kind: Hashable  # Proposals of the same rules and kind, as in repeated layers, are taken or left together.
    work: int  # multiply-adds that it bears on


class Scene:
    """A graph, and what all rules need to know of it."""

    def __init__(self, graph: Graph, stored: frozenset[Node]) -> None:
        self.graph, self.order = graph, walk(graph.outputs)
        self.stored = stored  # the tensors that pass from region to region
        self.fixed: set[Node] = set()
        for node in self.order:
            steady = node.frozen if isinstance(node, Input) else not symbols_of(node)
            if steady and self.fixed.issuperset(node.operands):
                self.fixed.add(node)

    def is_weight(self, node: Node) -> bool:
        """Whether it is frozen and lies in memory as it is, so that folding it takes no more."""
        source = behind_views(node)
        return node in self.fixed and (isinstance(source, Input) or is_kept(source))


Rule = Callable[[Scene], Iterator[Proposal]]


def kept(node: Node) -> Node:
    """The same tensor, stored in row-major order."""
    return node if isinstance(node, Input) or is_kept(node) else Cast(node, node.dtype)


def substituted(root: Node, known: dict[Node, Node]) -> Node:
    """`root`, with each key of `known` under it replaced by its value. What is rebuilt on the way is added."""
    for node in postorder([root], lambda node: () if node in known else node.operands):
        if node not in known:
            operands = tuple(known[x] for x in node.operands)
            if isinstance(node, View) and operands != node.operands:
                fill = node.fill.value if node.fill else 0
                known[node] = views.view(operands[0], node.shape, node.index, node.valid, fill)
            else:
                known[node] = kept(operands[0]) if is_kept(node) else with_operands(node, operands)
    return known[root]


def rewritten(graph: Graph, replacements: Mapping[Node, Node]) -> Graph:
    known: dict[Node, Node] = {}
    for node in walk(graph.outputs):
        substituted(node, known)
        if node in replacements:
            known[node] = substituted(replacements[node], known)
    return replace(graph, outputs=tuple(known[x] for x in graph.outputs))
