"""Takes a graph and returns its regions, which `search.graph` searches one by one. Every cut starts as a region.
Regions then merge across the largest tensors first, since those cost the most to store, for as long as the result
stays small and repeats no reduction. No region crosses the border of a loop."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from satura.composite.views import positions
from satura.ir.dag import postorder, rewrite
from satura.ir.graph import nodes
from satura.ir.graph.constants import constant_nodes
from satura.ir.graph.loops import Nest, nests
from satura.ir.graph.nodes import Final, Graph, Layers, Loop, Node
from satura.ir.sizes import hint, symbols_in
from satura.ir.values import nodes as values
from satura.ir.values.bands import bands
from satura.partition.cuts import find_cuts
from satura.partition.loops import factors, hoisted
from satura.partition.naming import RepeatedWorkError, name_axes
from satura.partition.streaming import stream

MAX_CUTS = 12
MAX_VALUES = 100
MAX_REDUCTIONS = 6
MAX_CONTRACTIONS = 2
MAX_BANDS = 7

Group = frozenset[Node]  # the cuts that make up one region


@dataclass(frozen=True)
class Region:
    """A part of a graph. Equal parts have equal bodies, whatever tensors they read and write."""

    body: Graph
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    fixed: bool  # It reads nothing that changes and writes no output, so it runs once.
    layers: Layers = field(default_factory=dict, compare=False, repr=False)  # those of the whole graph
    loops: Nest = ()  # those that repeat it
    steady: tuple[int, ...] = ()  # the inputs that `body` calls frozen only since no turn of its last loop changes them


def partition(
    graph: Graph, borders: Collection[Node] = (), narrow: bool = False
) -> tuple[list[Region], tuple[Node, ...]]:
    """The regions in an order that can run, and the distinct tensors that hold the graph's outputs.

    A loop's regions follow each other. Copies into its state come just before them, and are the last of them.
    Regions end at the `borders`, whatever merging might gain. `narrow` is as in `find_cuts`.
    """
    outputs: list[Node] = []
    for output in graph.outputs:
        is_unchanged = isinstance(output, Final) and any(x is new is output.state for x, _, new in output.loop.slots)
        copy = _copy(output) if isinstance(output, nodes.Input) or is_unchanged else output
        while copy in outputs:
            copy = _copy(copy)
        outputs.append(copy)
    regions = _Grouping([output for output in outputs if output.size], borders, narrow).regions()
    return [replace(region, layers=graph.layers) for region in regions], tuple(outputs)


def copy_region(node: Node, target: Node | None = None, loops: Nest = ()) -> Region:
    """The region that copies a tensor. With no target, its output is a double cast, which collides with no node."""
    source = nodes.Input(0, node.shape, node.dtype, False)
    copy = target or nodes.Cast(nodes.Cast(node, node.dtype), node.dtype)
    return Region(Graph((source,), (_copy(source),)), (node,), (copy,), fixed=False, loops=loops)


def _copy(node: Node) -> Node:
    return nodes.View(node, node.shape, tuple(positions(node.shape)), (), None)


class _Grouping:
    def __init__(self, outputs: list[Node], borders: Collection[Node], narrow: bool) -> None:
        order = nodes.walk(outputs)
        self.nests = nests(order)
        # For each loop's state, the tensors that are copied into it: at first, and after each turn.
        self.first: dict[Node, Node] = {}
        self.following: dict[Node, Node] = {}
        loops, before_loops = [node for node in order if isinstance(node, Loop)], []
        if loops:
            constants = constant_nodes(order)
            for loop in loops:
                self._find_sources(loop, constants)
            order = postorder(
                outputs, lambda x: [*x.operands, *self._sources(x)] if isinstance(x, Loop) else x.operands
            )
            before_loops = hoisted(order, self.nests, constants)
        outputs = [*outputs, *(x for loop in loops for x in self._sources(loop))]
        self.outputs = {x for x in outputs if not isinstance(x, nodes.Input)}
        self.position = {node: number for number, node in enumerate(order)}
        self.cuts = find_cuts(order, [*outputs, *before_loops], narrow)
        self.cuts.required.update(x for x in borders if x.operands and x in self.position)
        self.siblings = stream(order, self.outputs.union(before_loops), self.cuts)
        self.stored = {x for x in self.cuts.required | self.cuts.optional if not isinstance(x, Final)}.union(loops)
        self.users: dict[Node, set[Node]] = defaultdict(set)
        # Each call needs outputs of its own, so those are computed anew even if they never change.
        self.fixed = constant_nodes(order, varying=self.outputs)
        self.contracting: set[Node] = set()
        settled: set[Node] = set()
        while settled != self.stored:  # A new cut may lie inside a region that was settled before it.
            settled = set(self.stored)
            self.users.clear()
            self.contracting.clear()
            for node in order:
                if node in settled:
                    self._settle(node)
        self.made: dict[Group, Region] = {}  # No cut moves from here on, so a group's region stays the same.
        self.group = {node: frozenset([node]) for node in self.stored}
        # A group's rank is above that of every group that it reads.
        self.rank = {self.group[node]: self.position[node] for node in self.stored}

    def _find_sources(self, loop: Loop, constants: set[Node]) -> None:
        def source(node: Node, is_overwritten: bool = False) -> Node:
            """A constant is stored as a copy, so that its other readers still see a constant."""
            if is_overwritten or node in constants or isinstance(node, nodes.Constant | nodes.Iota):
                self.nests[_copy(node)] = self.nests.get(node, ())
                return _copy(node)
            return node

        for state, first, following in loop.slots:
            self.first[state] = source(first)
            if following is not state:
                self.following[state] = source(following, is_overwritten=following in loop.state)
            elif state.position == loop.condition:  # The plan has to find it in the state's own memory.
                self.following[state] = state

    def _sources(self, loop: Loop) -> list[Node]:
        return [table[x] for table in (self.first, self.following) for x in loop.state if x in table]

    def _in_memory(self, node: Node) -> Node:
        """A state that no turn changes only holds its readers inside the loop, and they can read its first value."""
        while (state := node.state if isinstance(node, Final) else node) in self.first and state not in self.following:
            node = self.first[state]
        return node

    def regions(self) -> list[Region]:
        for sums in self.siblings:
            self._merge_siblings({self.group[x] for x in sums})
        mergeable = (self.cuts.optional - self.cuts.required) & self.stored
        # What reads more cuts than a region holds, as a stack of many steps does, must not keep them all apart.
        reads = Counter(user for node in mergeable for user in self.users[node])
        self.collectors = {user for user, count in reads.items() if count > MAX_CUTS}
        largest_first = sorted(mergeable, key=lambda node: (-hint(node.size), self.position[node]))
        # The parts of a norm merge first, before a contraction on either side can claim one of them.
        for with_contractions in (False, True):
            for node in largest_first:
                self._merge_users(node, with_contractions)
        groups = sorted(self.rank, key=lambda group: (self.rank[group], max(map(self.position.__getitem__, group))))
        by_nest: dict[Nest, list[Group]] = defaultdict(list)
        for group in groups:
            by_nest[self._nest(group)].append(group)
        return list(self._in_order(by_nest, ()))

    def _nest(self, group: Group) -> Nest:
        return self.nests.get(next(iter(group)), ())

    def _in_order(self, by_nest: dict[Nest, list[Group]], nest: Nest) -> Iterator[Region]:
        for group in by_nest[nest]:
            if isinstance(loop := next(iter(group)), Loop):
                state = [x for x in loop.state if x in self.following]
                yield from (copy_region(self._in_memory(self.first[x]), x, nest) for x in state)
                yield from self._in_order(by_nest, (*nest, loop))
                changed = (x for x in state if self.following[x] is not x)
                yield from (copy_region(self._in_memory(self.following[x]), x, (*nest, loop)) for x in changed)
            elif (region := self._region(group)).outputs:
                yield self._repeated(region, nest) if nest else region

    def _repeated(self, region: Region, nest: Nest) -> Region:
        """The factors that no turn changes count as frozen, so that they are packed as weights are."""
        found = [
            x
            for x in factors(region.body)
            if not (x.frozen or symbols_in(*x.shape) or nest[-1].count == 1)
            and self.nests.get(region.inputs[x.position]) != nest
        ]
        done: dict[Node, Node] = {x: nodes.Input(x.position, x.shape, x.dtype, True) for x in found}
        inputs = tuple(nodes.Input(x.position, x.shape, x.dtype, x.frozen or x in done) for x in region.body.inputs)
        body = Graph(inputs, tuple(rewrite(region.body.outputs, done=done)))
        return replace(region, body=body, loops=nest, steady=tuple(x.position for x in found))

    def _settle(self, node: Node) -> None:
        """Record what a cut reads. Where `name_axes` would repeat work inside it, add a required cut."""
        group = frozenset([node])
        if isinstance(node, Loop):
            self._record_reads(node, self._sources(node))
            return
        while True:
            region, origins = self._cut_out(group, [node])
            try:
                contractions = _measure(region.body).contractions
                break
            except RepeatedWorkError as error:
                repeated = origins[error.args[0]]
                self.stored.add(repeated)
                self.cuts.required.add(repeated)
                self._settle(repeated)
        self._record_reads(node, region.inputs)
        if contractions:
            self.contracting.add(node)

    def _record_reads(self, user: Node, sources: Iterable[Node]) -> None:
        for source in sources:
            self.users[source.loop if isinstance(source, Final) else source].add(user)

    def _region(self, group: Group) -> Region:
        if group not in self.made:
            members = sorted(group, key=self.position.__getitem__)
            roots = [x for x in members if x in self.outputs or not self.users[x] <= group]
            self.made[group] = self._cut_out(group, roots)[0]
        return self.made[group]

    def _cut_out(self, group: Group, roots: list[Node]) -> tuple[Region, dict[Node, Node]]:
        """The region of a group, and the node of the graph behind each node of its body."""

        def is_outside(node: Node) -> bool:
            return isinstance(node, nodes.Input | Final) or (node in self.stored and node not in group)

        inputs: dict[Node, nodes.Input] = {}
        inside: dict[Node, Node] = {}

        def rule(old: Node, new: Node) -> Node:
            if not old.size:
                return nodes.constant(0, old.dtype, old.shape)
            if is_outside(old):
                read = self._in_memory(old)
                return inputs.setdefault(read, nodes.Input(len(inputs), old.shape, old.dtype, read in self.fixed))
            return new

        outputs = rewrite(roots, rule, inside, is_leaf=lambda node: not node.size or is_outside(node))
        body, fixed = Graph(tuple(inputs.values()), tuple(outputs)), self.fixed.issuperset(roots or group)
        return Region(body, tuple(inputs), tuple(roots), fixed), {new: old for old, new in inside.items()}

    def _readers(self, group: Group) -> set[Group]:
        return {self.group[user] for node in group for user in self.users[node]} - {group}

    def _with_paths_between(self, groups: set[Group]) -> set[Group]:
        """Add the groups on paths between these. A region runs as one step, so no path may leave it and return."""
        last = max(self.rank[group] for group in groups)
        closed = set(groups)
        for group in postorder(groups, lambda group: [x for x in self._readers(group) if self.rank[x] <= last]):
            if not closed.isdisjoint(self._readers(group)):
                closed.add(group)
        return closed

    def _merge_users(self, node: Node, with_contractions: bool) -> None:
        nest = self.nests.get(node, ())

        def is_beside(other: Node) -> bool:
            return self.nests.get(other, ()) == nest and not isinstance(other, Loop)

        groups = {self.group[x] for x in (node, *self.users[node] - self.collectors) if is_beside(x)}
        if not 1 < len(groups) <= MAX_CUTS:
            return
        groups = self._with_paths_between(groups)
        merged = frozenset[Node]().union(*groups)
        if len(merged) > MAX_CUTS or not (with_contractions or self.contracting.isdisjoint(merged)):
            return
        if all(map(is_beside, merged)) and self._merging_pays(node, groups, merged):
            self._merge(groups, merged)

    def _merge_siblings(self, groups: set[Group]) -> None:
        """Sums that compute the same wide tensors share a region, unless one of them has to wait for another."""
        merged = frozenset[Node]().union(*groups)
        apart = self._with_paths_between(groups) == groups and all(merged.isdisjoint(self.users[x]) for x in merged)
        places = {(x in self.fixed, self.nests.get(x, ())) for x in merged}
        if apart and len(places) == 1 and _measure_if_nameable(self._region(merged).body):
            self._merge(groups, merged)

    def _merge(self, groups: set[Group], merged: Group) -> None:
        self.group.update(dict.fromkeys(merged, merged))
        self._raise_rank(merged, max(self.rank.pop(group) for group in groups))

    def _raise_rank(self, group: Group, rank: int) -> None:
        pending = [(group, rank)]
        while pending:
            group, rank = pending.pop()
            if self.rank.get(group, -1) < rank:
                self.rank[group] = rank
                pending += [(reader, rank + 1) for reader in self._readers(group)]

    def _merging_pays(self, across: Node, groups: set[Group], merged: Group) -> bool:
        if any(not merged.isdisjoint(self.users[x]) for x in merged & self.cuts.required):
            return False
        if any(isinstance(x, nodes.Scan | nodes.Scatter) for x in merged) or len({x in self.fixed for x in merged}) > 1:
            return False
        region = self._region(merged)
        whole = _measure_if_nameable(region.body)
        if not whole or whole.values > MAX_VALUES or whole.reductions > MAX_REDUCTIONS or whole.bands > MAX_BANDS:
            return False
        parts = [_measure(self._region(group).body) for group in groups]
        if whole.contractions <= max(part.contractions for part in parts):
            return True
        # Joining contractions doubles the search. It pays if they run over the same axes, or if the tensor between
        # them is large beside the region's inputs and outputs, or much larger than those that it is computed from.
        smallest_output = min(hint(x.size) for x in region.outputs)
        largest_input = max((hint(x.size) for x in region.inputs), default=0)
        alike = whole.bands <= max(part.bands for part in parts)
        sources = max((hint(x.size) for x in self._region(self.group[across]).inputs), default=0)
        pays = alike or hint(across.size) > min(4 * sources, max(smallest_output, largest_input // 8))
        return pays and whole.contractions <= MAX_CONTRACTIONS


class _Measures(NamedTuple):
    values: int
    reductions: int
    contractions: int
    bands: int


# Repeated layers ask about the same bodies, and so does each rewrite of a graph.
@lru_cache(maxsize=4096)
def _measure(body: Graph) -> _Measures:
    named = values.walk(roots := name_axes(body))
    reductions = sum(isinstance(value, values.Reduction) for value in named)
    return _Measures(len(named), reductions, sum(map(values.is_contraction, named)), len(bands(roots)))


@lru_cache(maxsize=4096)
def _measure_if_nameable(body: Graph) -> _Measures | None:
    try:
        return _measure(body)
    except RepeatedWorkError:
        return None
