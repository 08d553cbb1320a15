"""What the rules in this package take and yield, and `rewritten`, by which `search.graph` applies a proposal."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field

from satura.composite import views
from satura.ir.dag import rewrite
from satura.ir.graph.constants import constant_nodes
from satura.ir.graph.layers import rebuilt
from satura.ir.graph.nodes import Cast, Graph, Input, Node, View, is_materialised, narrow_source, walk

GATHER_WORK = 8  # multiply-adds, which take about as long as gathering or scattering one element


@dataclass(frozen=True, eq=False)
class Proposal:
    """Replacements of nodes by equal ones. A replacement may use the node that it replaces."""

    rules: tuple[str, ...]
    replacements: Mapping[Node, Node]
    kind: Hashable  # Proposals of the same rules and kind, as in repeated layers, are searched and timed together.
    work: int  # the multiply-adds that it affects
    layouts: Mapping[Node, Node] = field(default_factory=dict)  # further replacements, which others may share
    is_apart: bool = False  # It is priced within the present borders, so that it can be combined with any neighbour.


class MatchContext:
    """A graph, and what all rules need to know of it."""

    def __init__(
        self,
        graph: Graph,
        stored: frozenset[Node],
        workers: int = 1,
        lanes: int = 8,
        dots: tuple[str, ...] = (),
        read: frozenset[Node] = frozenset(),
        tolerance: float | None = None,
    ) -> None:
        self.graph, self.order = graph, walk(graph.outputs)
        self.nodes = frozenset(self.order)
        self.stored = stored  # the tensors that pass from region to region
        self.read = read  # those of them that some region reads from memory, and the inputs
        self.workers = workers  # how many separate jobs it takes to keep the device busy
        self.lanes = lanes  # of its vectors
        self.dots = dots  # its dot-product instructions
        self.tolerance = tolerance  # With None, lossy rules offer all that they have.
        self.fixed = constant_nodes(self.order)

    def is_weight(self, node: Node) -> bool:
        """Whether it is a view of an input or of a stored constant, perhaps widened from 16 bits. A weight that is
        derived from it then takes no more memory than it does."""
        source = narrow_source(node)
        return isinstance(source, Input) or (source in self.fixed and is_materialised(source))


Rule = Callable[[MatchContext], Iterator[Proposal]]


def materialised(node: Node) -> Node:
    """The same tensor, stored in row-major order. The mark is a cast to its own dtype, where partitioning must cut."""
    return node if isinstance(node, Input) or is_materialised(node) else Cast(node, node.dtype)


def tidied(old: Node, new: Node) -> Node:
    """A rule for `rewrite` that composes a view with a replaced view under it, and materialises nothing twice."""
    if isinstance(new, View) and new is not old:
        return views.view(new.x, new.shape, new.index, new.valid, new.fill.value if new.fill else 0)
    return materialised(new.operands[0]) if is_materialised(old) else new


def rewritten(graph: Graph, replacements: Mapping[Node, Node], equal: list[tuple[Node, Node]] | None = None) -> Graph:
    """Apply the replacements, operands first, since one may use nodes that others replace.

    It adds to `equal` each old node with the new ones that equal it.
    """
    done: dict[Node, Node] = {}
    equal = [] if equal is None else equal
    for node in (x for x in walk(graph.outputs) if x in replacements):
        unreplaced, done[node] = rewrite([node, replacements[node]], tidied, done)
        equal.append((node, unreplaced))
    outputs = rewrite(graph.outputs, tidied, done)
    equal += done.items()
    return rebuilt(graph, outputs, done, replacements)
