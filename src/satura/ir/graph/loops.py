"""What passes need to know of a graph's loops: where each node runs, what a body reads from outside, and which state
is dead. Partitioning and the verifier ask."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from satura.ir.dag import postorder, rewrite
from satura.ir.graph.layers import rebuilt
from satura.ir.graph.nodes import Carried, Final, Graph, Loop, Node, walk
from satura.ir.sizes import hint

Nest = tuple[Loop, ...]  # outermost first

_GUESSED_TURNS = 16  # of a loop that data ends


class Counted(Protocol):
    """A loop of a graph or of a plan."""

    @property
    def count(self) -> int | None: ...
    @property
    def condition(self) -> object: ...


def nests(order: Sequence[Node]) -> dict[Node, Nest]:
    """For each node that is in a body, the loops around it. `order` lists operands first."""
    found: dict[Node, Nest] = {}
    for loop in (node for node in reversed(order) if isinstance(node, Loop)):
        found |= dict.fromkeys(loop.body, (*found.get(loop, ()), loop))
    return found


def typical_turns(nest: Iterable[Counted]) -> int:
    """How often the innermost body is taken to run in a call, for choices that cannot make an answer wrong."""
    turns = 1
    for loop in nest:
        most = _GUESSED_TURNS if loop.count is None else hint(loop.count)
        turns *= most if loop.condition is None else min(most, _GUESSED_TURNS)
    return turns


def without_dead_state(graph: Graph) -> Graph:
    """Drop the state that no output depends on, such as a stack of results that nothing reads."""
    loops = [node for node in walk(graph.outputs) if isinstance(node, Loop)]
    sources: dict[Node, tuple[Node, ...]] = {x: ends for loop in loops for x, *ends in loop.slots}  # type: ignore[misc]

    def needs(node: Node) -> Iterable[Node]:
        if isinstance(node, Final):
            return [x for x in node.loop.state if x.position in (node.position, node.loop.condition)]
        return sources[node] if isinstance(node, Carried) else node.operands

    def rule(_: Node, node: Node) -> Node:
        if not isinstance(node, Loop):
            return node
        kept = [slot for slot in node.slots if slot[0] in live]
        state, initial, following = (tuple(slot[n] for slot in kept) for n in range(3))
        return Loop(state, initial, following, node.count, node.condition)  # type: ignore[arg-type]

    if not loops or (live := set(postorder(graph.outputs, needs))).issuperset(sources):
        return graph
    done: dict[Node, Node] = {}
    return rebuilt(graph, rewrite(graph.outputs, rule, done), done)
