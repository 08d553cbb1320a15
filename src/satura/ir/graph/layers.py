"""The user's names for the nodes of a graph. Front ends label nodes, rewrites carry the labels, and `explain` reads
them. They lie beside the nodes and not in them, so that equal layers stay equal regions, with one search."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from satura.ir.dag import postorder
from satura.ir.graph.nodes import Final, Graph, Layers, Loop, Node, View, walk


def label(layers: Layers, results: Iterable[object], name: str) -> None:
    """Give `name` to the nodes that an op has just added: those under its results that have no name yet."""
    roots, names = (x for x in results if isinstance(x, Node)), (printable(name),)
    for node in postorder(roots, lambda node: () if node in layers else node.operands):
        layers.setdefault(node, names)


def printable(text: str) -> str:
    """`text` with escapes for what a terminal would obey, and for what UTF-8 cannot hold."""
    return text if text.isprintable() else "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def rebuilt(graph: Graph, outputs: Iterable[Node], done: Mapping[Node, Node], replaced: Collection[Node] = ()) -> Graph:
    """`graph` with the outputs that `rewrite` gave, and with its labels on the nodes that took the old ones' places.

    What stands for one of the `replaced` nodes also gets the labels of the nodes below that one which are now gone.
    """
    new, old = replace(graph, outputs=tuple(outputs), layers={}), graph.layers
    if not old:
        return new
    alive, before = set(walk(new.outputs)), walk(graph.outputs)

    def add(node: Node, names: Iterable[str]) -> None:
        if node in alive and (joined := tuple(dict.fromkeys([*new.layers.get(node, ()), *names]))):
            new.layers[node] = joined

    for node in before:
        add(done.get(node, node), old.get(node, ()))
    kept = alive.intersection(done.get(node, node) for node in before if node not in replaced)
    made: dict[Node, list[Node]] = {}  # for a replaced node, the new ones that compute it

    def is_gone(node: Node) -> bool:
        return not any(computes(x) and x in alive for x in made.get(node) or [done.get(node, node)])

    for root in (node for node in before if node in replaced):
        below = postorder(root.operands, lambda node: node.operands if is_gone(node) else ())
        gone = [node for node in below if computes(node) and is_gone(node)]
        names = [name for node in (root, *gone) for name in old.get(node, ())]
        made[root] = _down_to(done[root], kept, {x for node in below for x in made.get(node, ())})
        for node in made[root]:
            add(node, names)
    return new


def _down_to(root: Node, kept: Collection[Node], others: Collection[Node]) -> list[Node]:
    return postorder([root], lambda node: [x for x in node.operands if x not in kept and x not in others])


def computes(node: Node) -> bool:
    """Views and leaves are shared between layers and merged with each other, so their labels say little."""
    return bool(node.operands) and not isinstance(node, View | Loop | Final)
