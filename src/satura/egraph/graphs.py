"""The e-graph of a whole graph. A class is a tensor, and a node is a region that makes some tensors from others.

Rewritten graphs add their regions to it, and nothing is ever removed. So a cover may follow one rewrite up to some
tensor and another from there on. `search.graph` prices the regions, and `cover.py` chooses among them.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from satura.composite import views
from satura.egraph.cover import Offer, Order, cheapest_cover
from satura.ir.dag import postorder, rewrite
from satura.ir.graph.nodes import (
    Carried,
    Final,
    Graph,
    Layers,
    Loop,
    Node,
    Reduce,
    is_materialised,
    is_plain_view,
    walk,
)
from satura.partition.regions import Region
from satura.rewrites.proposal import materialised, tidied


class Stored(NamedTuple):
    """A class, in one layout."""

    tensor: Node  # the first of its equal nodes that was seen
    order: Order = ()


@dataclass(frozen=True, eq=False)
class Step:
    """A node of the e-graph. Its region is that of the first graph that had it."""

    region: Region
    reads: tuple[Stored, ...]  # without what never changes
    writes: tuple[Stored, ...]

    @cached_property
    def inside(self) -> frozenset[Node]:
        return nodes_of(self.region)


class Swap(NamedTuple):
    """Steps of one program, and the steps of another that make the same tensors from the same tensors."""

    old: tuple[Step, ...]
    new: tuple[Step, ...]


def nodes_of(region: Region) -> frozenset[Node]:
    inputs = set(region.inputs)
    below = postorder(region.outputs, lambda x: () if x in inputs or isinstance(x, Final) else x.operands)
    return frozenset(below) - inputs


class GraphSpace:
    def __init__(self) -> None:
        self._stored: dict[Node, Stored] = {}
        self._first: dict[Stored, Node] = {}
        self._steps: dict[Hashable, Step] = {}
        self._layers: Layers = {}

    def add(
        self, graph: Graph, regions: Iterable[Region], equal: Iterable[tuple[Node, Node]] = ()
    ) -> dict[Step, Region]:
        """The steps of a graph, each with its region there. `equal` pairs nodes that are known with some of its own."""
        for old, new in equal:
            if old in self._stored:
                self._stored.setdefault(new, self._stored[old])
        for node in walk(graph.outputs):
            self._classify(node)
        self._layers = graph.layers | self._layers
        steps = {}
        for region in (x for x in regions if not (x.fixed or isinstance(x.outputs[0], Carried))):
            reads, writes = (tuple(map(self._classify, x)) for x in (region.inputs, region.outputs))
            varying = tuple(x for at, x in enumerate(reads) if at in region.steady or not region.body.inputs[at].frozen)
            # A mere change of layout is no step: extraction adds one wherever it is needed.
            if made := tuple(x for x in writes if all(x.tensor is not y.tensor for y in reads)):
                key = region.body, reads, writes
                steps[self._steps.setdefault(key, Step(region, varying, made))] = region
        return steps

    def _classify(self, node: Node) -> Stored:
        if node not in self._stored:
            if not is_materialised(node):
                # Equal ops on equal operands are equal.
                key = node.with_operands(tuple(self._first[self._classify(x)] for x in node.operands))
                self._stored[node] = self._stored.setdefault(key, Stored(key))
            elif order := _permutation(node.operands[0]):
                tensor, inner = self._classify(node.operands[0].operands[0])
                order = tuple(inner[dim] for dim in order) if inner else order
                self._stored[node] = Stored(tensor, () if list(order) == sorted(order) else order)
            else:
                self._stored[node] = self._classify(node.operands[0])
        self._first.setdefault(self._stored[node], node)
        return self._stored[node]

    def cheapest(
        self, prices: Mapping[Step, float], needed: Iterable[Node], copying: Callable[[Node], float]
    ) -> list[Step] | None:
        """The best cover by the steps that have a price."""
        steps, offers = list(prices), [Offer(price, x.reads, x.writes) for x, price in prices.items()]
        chosen = cheapest_cover(offers, map(self._classify, needed), copying)
        return None if chosen is None else [steps[at] for at in chosen]

    def graph_of(self, cover: Sequence[Step], like: Graph) -> tuple[Graph, list[tuple[Node, Node]]]:
        """The graph that computes the outputs of `like` by these steps, and pairs of known nodes with its own."""
        makers = {x.tensor: step for step in reversed(cover) for x in step.writes}
        marked = {self._stored[x] for step in cover for x in step.region.inputs if is_materialised(x)}
        inside: dict[Step, dict[Node, Node]] = {}
        built: dict[Node, Node] = {}
        sums: dict[Stored, tuple[Step, Node]] = {}

        def rule(step: Step, old: Node, new: Node) -> Node:
            """Steps that compute the same sum must round it alike, as their results may be compared or subtracted."""
            new, own = tidied(old, new), self._stored[old]
            if isinstance(own.tensor, Reduce) and all(own.tensor is not x.tensor for x in step.reads):
                first, node = sums.setdefault(own, (step, new))
                return new if first is step else node
            return new

        def needs(item: Node | Step) -> Sequence[Node | Step]:
            if isinstance(item, Step):
                return [*item.region.inputs, *(x for x in item.inside if isinstance(x, Final))]
            if step := makers.get(self._classify(item).tensor):
                return [step]
            # All readers must see the same loop, whichever graphs they come from.
            return [self._first[self._classify(x)] if isinstance(x, Loop) else x for x in item.operands]

        roots: Sequence[Node | Step] = like.outputs
        for item in postorder(roots, needs):
            if isinstance(item, Step):
                known = {x: built[x] for x in needs(item) if isinstance(x, Node)}
                rewrite(item.region.outputs, partial(rule, item), inside.setdefault(item, known))
            elif step := makers.get((wanted := self._stored[item]).tensor):
                own = {self._stored[x]: inside[step][x] for x in step.region.outputs}
                held = wanted if wanted in own else next(x for x in own if x.tensor is wanted.tensor)
                node = materialised(own[held]) if held in marked else own[held]
                built[item] = node if held == wanted else materialised(_reordered(node, held.order, wanted.order))
            else:
                operands = tuple(built[x] for x in needs(item) if isinstance(x, Node))
                built[item] = tidied(item, item.with_operands(operands))
        equal = [*(pair for done in inside.values() for pair in done.items()), *built.items()]
        layers: Layers = {}
        for old, new in (pair for pair in equal if pair[0] in self._layers):
            layers.setdefault(new, self._layers[old])
        return replace(like, outputs=tuple(built[x] for x in like.outputs), layers=layers), equal


def _permutation(node: Node) -> Order:
    """If a node only puts the dims of another in some order, that order."""
    if not is_plain_view(node) or len(node.shape) != len(node.x.shape):
        return ()
    left = dict(enumerate(zip(node.index, node.x.shape, strict=True)))
    order = []
    for wanted in zip(views.positions(node.shape), node.shape, strict=True):
        if (dim := next((dim for dim, own in left.items() if own == wanted), None)) is None:
            return ()
        order.append(dim)
        del left[dim]
    return tuple(order)


def _reordered(x: Node, held: Order, wanted: Order) -> Node:
    natural = range(len(x.shape))
    return views.permute(x, [(held or natural).index(dim) for dim in wanted or natural])


def swaps(before: Collection[Step], after: Collection[Step]) -> Iterator[Swap]:
    """The difference of two programs, in its smallest parts."""
    old, new = [x for x in before if x not in after], [x for x in after if x not in before]
    made = [{x.tensor for step in side for x in step.writes} for side in (before, after)]
    private = made[0] ^ made[1]
    touching: dict[Node, list[Step]] = defaultdict(list)
    links = {
        step: [*(x.tensor for x in step.writes), *(x for x, _ in step.reads if x in private)] for step in old + new
    }
    for step, tensors in links.items():
        for tensor in tensors:
            touching[tensor].append(step)
    seen: set[Step] = set()
    for start in (x for x in links if x not in seen):
        seen.update(part := postorder([start], lambda step: [x for each in links[step] for x in touching[each]]))
        yield Swap(tuple(x for x in part if x in before), tuple(x for x in part if x in after))
