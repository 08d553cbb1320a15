"""Grows the e-graph of a whole graph: applies the rules of `satura.rewrites` to one of its programs, partitions what
they give, and records which steps came from which rules."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from satura.egraph.graphs import GraphSpace, Step, Swap, nodes_of, swaps
from satura.ir.graph.nodes import Graph, Node, behind_views, walk
from satura.ir.sizes import guarding
from satura.partition.regions import Region
from satura.rewrites.proposal import MatchContext, Proposal, Rule, rewritten
from satura.search.graph.partitioned import PartitionedGraph

LEAST_WORK = 1 << 21  # multiply-adds. A smaller proposal is not worth the search of its new regions.
_CORE_THREADS = 128  # that keep one core of a GPU busy
_MOST_MIXES = 3  # graphs in which a rule changes only some of the neighbours that it could


MayPay = Callable[[Sequence[Proposal], MatchContext, Collection[Step]], bool]  # given the steps that may be replaced


class Origin(NamedTuple):
    """A proposal that led to a step."""

    number: int  # It rises from one to the next.
    rules: tuple[str, ...]
    is_place: bool  # If not, the step only reads or writes what the proposal has changed elsewhere.
    layers: tuple[str, ...] = ()  # the user's names for the place
    position: int = 0  # of the place in the graph


@dataclass(frozen=True)
class Program:
    """A graph, as steps of the e-graph."""

    parts: PartitionedGraph
    steps: dict[Step, Region]


@dataclass(eq=False)
class Alternative:
    """What proposals of the same kinds change, as in repeated layers. Extraction may take any part of it."""

    rules: tuple[str, ...]
    swaps: list[Swap] = field(default_factory=list)

    @property
    def old(self) -> list[Step]:
        return [step for swap in self.swaps for step in swap.old]

    @property
    def new(self) -> list[Step]:
        return [step for swap in self.swaps for step in swap.new]


class Alternatives:
    def __init__(self, parts: PartitionedGraph) -> None:
        self.space = GraphSpace()
        self.turns: dict[Step, int] = {}  # how often each step would run in a call
        self.origins: dict[Step, frozenset[Origin]] = defaultdict(frozenset)
        self._count = self.round_start = 0  # Origins from the latest round have numbers from this one on.
        self._matched: set[tuple[Rule, Step]] = set()
        self._offered: set[tuple[frozenset[Step], frozenset[Step]]] = set()
        self.first = self._add(parts)

    def _add(self, parts: PartitionedGraph, equal: Sequence[tuple[Node, Node]] = ()) -> Program:
        steps = self.space.add(parts.graph, parts.cut, equal)
        self.turns |= {step: parts.turns(region) for step, region in steps.items()}
        return Program(parts, steps)

    def _of_graph(self, graph: Graph, equal: Sequence[tuple[Node, Node]], borders: Collection[Node] = ()) -> Program:
        first, images = self.first.parts, dict(equal)
        kept = {behind_views(images[x]) for x in borders if x in images}
        return self._add(PartitionedGraph(graph, first.device, first.calls_in, kept, first.tf32_weights), equal)

    def program(self, cover: Sequence[Step], as_it_is: bool = False) -> Program:
        """A cover as a graph. That is partitioned anew, so that a change of layout can join one of its neighbours.
        `as_it_is`, it needs no regions but those that have been searched."""
        borders = _borders([x.region for x in cover], [x.inside for x in cover]) if as_it_is else ()
        program = self._of_graph(*self.space.graph_of(cover, self.first.parts.graph), borders)
        for swap in swaps(dict.fromkeys(cover), program.steps):
            self._inherit(swap)
        return program

    def _inherit(self, swap: Swap, own: Sequence[Origin] = ()) -> None:
        for step in (x for x in swap.new if x not in self.origins and x not in self.first.steps):
            self.origins[step] = frozenset(own).union(*(self.origins.get(x, ()) for x in swap.old))

    def grow(
        self, current: Program, rules: Sequence[Rule], tolerance: float | None = None, may_pay: MayPay | None = None
    ) -> list[Alternative]:
        """The new alternatives to parts of a program. A rule is matched once against each step, and again if a
        neighbour of that step has changed."""
        parts, device = current.parts, current.parts.device
        stored = frozenset(x for region in parts.regions for x in region.outputs)
        read = frozenset(x for region in parts.regions for x in region.inputs)
        workers = device.cores * (_CORE_THREADS if device.gpu else 1)
        context = MatchContext(parts.graph, stored, workers, device.lanes, device.dots, read, tolerance)
        inside = {step: nodes_of(region) for step, region in current.steps.items()}
        holders: dict[Node, list[Step]] = defaultdict(list)
        for step, nodes in inside.items():
            for node in nodes:
                holders[node].append(step)

        def around(proposals: Sequence[Proposal]) -> set[Step]:
            """The steps that these change, and those whose results they no longer need."""
            changed = (behind_views(node) for x in proposals for node in x.replacements)
            own = {step for node in changed for step in holders[node]}
            return own.union(x for step in own for node in current.steps[step].inputs for x in holders[node])

        found, self.round_start = [], self._count
        for rule in rules:
            new = [step for step in current.steps if (rule, step) not in self._matched]
            self._matched.update((rule, step) for step in new)
            tensors = {x.tensor for step in new for x in (*step.reads, *step.writes)}
            near = (x for x in current.steps if any(y.tensor in tensors for y in (*x.reads, *x.writes)))
            matched = _kinds(rule, context, frozenset[Node]().union(*map(inside.__getitem__, near)))
            for kinds in _compatible([x for x in matched if not may_pay or may_pay(x, context, around(x))]):
                alternatives, neighbours = self._apply(current, inside, kinds)
                found += alternatives
                for some in _apart(kinds, neighbours):
                    found += self._apply(current, inside, some)[0]
        return found

    def _apply(
        self, current: Program, inside: dict[Step, frozenset[Node]], kinds: Sequence[Sequence[Proposal]]
    ) -> tuple[list[Alternative], list[frozenset[int]]]:
        """Add the graph with all of these proposals. It also gives the sets of kinds that no tensor separates."""
        proposals = [(kind, x) for kind, own in enumerate(kinds) for x in own]
        places = {old: (kind, x) for kind, x in proposals for old in x.replacements}
        equal: list[tuple[Node, Node]] = []
        replacements = {old: new for _, x in proposals for old, new in (*x.layouts.items(), *x.replacements.items())}
        graph, layers = rewritten(current.parts.graph, replacements, equal), current.parts.graph.layers
        apart = {old for old, (_, x) in places.items() if x.is_apart}
        borders = _borders(
            [x for step, x in current.steps.items() if not apart.isdisjoint(inside[step])], inside.values()
        )
        numbers = {old: self._count + at for at, old in enumerate(places)}
        order = {node: at for at, node in enumerate(walk(current.parts.graph.outputs))}
        self._count += len(places) + 1
        first_rules = proposals[0][1].rules
        groups: dict[frozenset[int], Alternative] = {}
        found = list(swaps(current.steps, self._of_graph(graph, equal, borders).steps))
        for swap in found:
            own = [x for step in swap.old for x in inside[step] if x in places]
            origins = [Origin(numbers[x], places[x][1].rules, True, layers.get(x, ()), order[x]) for x in own]
            self._inherit(swap, origins or [Origin(self._count - 1, first_rules, False)])
            key = frozenset(places[x][0] for x in own) or frozenset([0])
            groups.setdefault(key, Alternative(kinds[min(key)][0].rules)).swaps.append(swap)
        keys = {x: (frozenset(x.old), frozenset(x.new)) for x in groups.values()}
        new = [x for x, key in keys.items() if key not in self._offered]
        self._offered.update(keys.values())
        return new, [key for key in groups if len(key) > 1]


def _borders(regions: Sequence[Region], insides: Iterable[frozenset[Node]]) -> set[Node]:
    """The inputs of these regions, but for those that the region which makes them reads too."""
    inputs = {x for region in regions for x in region.inputs}
    return inputs.difference(x for inside in insides if inputs for node in inside for x in node.operands if x in inside)


def _kinds(rule: Rule, context: MatchContext, among: frozenset[Node]) -> list[list[Proposal]]:
    """A rule's proposals for these nodes, by their kinds, and those with the most work first."""
    groups: dict[Hashable, list[Proposal]] = defaultdict(list)
    with guarding() as guards:
        for proposal in rule(context) if among else ():
            if not among.isdisjoint(map(behind_views, proposal.replacements)):
                groups[proposal.rules, proposal.kind].append(proposal)
    work = {key: sum(x.work for x in group) for key, group in groups.items()}
    # A rule that added a guard would narrow the sizes that the plan serves.
    return [groups[x] for x in sorted(work, key=lambda x: -work[x]) if work[x] >= LEAST_WORK and not guards]


def _compatible(kinds: Sequence[list[Proposal]]) -> list[list[list[Proposal]]]:
    """Kinds that replace the same node are rivals, and go into different graphs."""
    graphs: list[tuple[set[Node], list[list[Proposal]]]] = []
    for kind in kinds:
        nodes = {node for proposal in kind for node in proposal.replacements}
        if not (graph := next((x for x in graphs if x[0].isdisjoint(nodes)), None)):
            graphs.append(graph := (set(), []))
        graph[0].update(nodes)
        graph[1].append(kind)
    return [own for _, own in graphs]


def _apart(kinds: Sequence[list[Proposal]], neighbours: Sequence[frozenset[int]]) -> Iterator[list[list[Proposal]]]:
    """Sets of kinds in which none is another's neighbour, so that each can also be taken alone."""
    colours: dict[int, int] = {}
    for kind in sorted(frozenset[int]().union(*neighbours)):
        taken = {colours.get(other) for group in neighbours if kind in group for other in group}
        colours[kind] = min(set(range(len(kinds))) - taken) % _MOST_MIXES
    for colour in sorted(set(colours.values())):
        yield [kinds[kind] for kind, own in colours.items() if own == colour]
