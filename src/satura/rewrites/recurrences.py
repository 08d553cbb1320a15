"""A pass from graph to graph: where a stack of states has become a scan, their other readers read the scan too."""

from satura.composite import rolling, views
from satura.ir.graph.nodes import Graph, LinearScan, Node, walk
from satura.rewrites.proposal import rewritten


def reading_scans(graph: Graph) -> Graph:
    """Without this, a model that also returns its last state would compute every step twice."""
    order = walk(graph.outputs)
    if not (scans := {x for x in order if isinstance(x, LinearScan)}):
        return graph
    replacements: dict[Node, Node] = {}
    for sides in rolling.SIDES:
        seen: set[Node] = set()
        for node in (x for x in reversed(order) if x not in seen and x not in replacements):
            states = [node]
            while step := rolling.step_of(states[-1], sides):
                states.append(step[0])
            seen.update(states)
            # The chain ends in the first state, which the stack may or may not hold.
            for chain in (states[::-1], states[-2::-1]):
                if (scan := rolling.rolled(chain)) in scans:
                    assert scan
                    # The scan itself starts from the first of the chain.
                    replacements |= {x: views.take_one(scan, 0, at) for at, x in enumerate(chain) if at}
    return rewritten(graph, replacements) if replacements else graph
