"""Finds the wide tensors that are better never stored, and takes them out of a graph's cuts. `regions` calls it.

A tensor is wide if it is much larger than what it is computed from, and flows only into sums that are much smaller.
Each of those sums can compute it again, tile by tile. Sums over the same axes share a region, and so the work.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from math import prod

from satura.ir.dag import postorder, rewrite
from satura.ir.functions import DIVISIONS
from satura.ir.graph import nodes
from satura.ir.graph.nodes import Graph, Node, behind_views, is_materialised, is_plain_view
from satura.ir.index import Var, vars_in
from satura.ir.sizes import Symbol, Symbolic, evaluate, hint, symbols_in
from satura.ir.values import nodes as values
from satura.partition import prices
from satura.partition.cuts import MAX_OPS, Cuts
from satura.partition.naming import RepeatedWorkError, name_axes

_POINTWISE = (nodes.Unary, nodes.Binary, nodes.Select, nodes.Cast, nodes.View)
_MERGED_ANYWAY = 2  # Around a single sum, regions with this many products merge without help.
_ALONE = 8  # With a single sum nothing is computed twice, but more products are harder to search. This ratio pays that.
_MOST_PRODUCTS = 5  # in one region
_WRITE_AND_READ = 3  # passes, since a write first fetches what it replaces


def stream(order: Sequence[Node], outputs: Collection[Node], cuts: Cuts) -> list[list[Node]]:
    """Changes `cuts`, and returns the sums that should share regions. `order` lists operands first."""
    flows, together = _Flows(order, outputs, cuts), []
    for family in flows.families():
        if groups := family.groups_if_cheaper():
            cuts.required.difference_update(family.members)
            cuts.optional.difference_update(family.members)
            cuts.required.update(x for x in (*family.sources, *family.sums) if not isinstance(x, nodes.Input))
            together += [group for group in groups if len(group) > 1]
    return together


class _Flows:
    """Which nodes flow into nothing but much smaller sums.

    A maximum is no such sum, since it must come from the very evaluation that it is subtracted from.
    """

    def __init__(self, order: Sequence[Node], outputs: Collection[Node], cuts: Cuts) -> None:
        self.order, self.cuts = order, cuts
        self.grown = _squared(order) - _squared(x for x in order if isinstance(x, nodes.Input))
        self.users: dict[Node, list[Node]] = defaultdict(list)
        varying: set[Node] = set()  # A mask that follows from positions alone is free, and so links nothing.
        for node in order:
            for x in node.operands:
                self.users[x].append(node)
            if isinstance(node, nodes.Input) or not varying.isdisjoint(node.operands):
                varying.add(node)
        self.largest_sum: dict[Node, int] = {}
        for node in reversed(order):
            if node in varying and node not in outputs and self._may_stream(node):
                ahead = [self._largest_sum_through(user) for user in self.users[node]]
                if None not in ahead and prices.WIDE * (largest := max(filter(None, ahead))) <= self.size(node):
                    self.largest_sum[node] = largest

    def size(self, node: Node) -> int:
        if not self.grown:
            return hint(node.size)
        grown = {x.number: max(x.hint, min(prices.GROWN, x.hi)) for x in self.grown}
        return evaluate(node.size, {x.number: x.hint for x in symbols_in(node.size)} | grown)

    def is_cut(self, node: Node) -> bool:
        return node in self.cuts.optional or node in self.cuts.required

    def _largest_sum_through(self, user: Node) -> int | None:
        return self.size(user) or None if _is_sum(user) else self.largest_sum.get(user)

    def _may_stream(self, node: Node) -> bool:
        if node in self.cuts.required and not self._is_padded(node):
            return False
        if _is_product(node):
            return all(prices.WIDE * self.size(behind_views(x)) <= self.size(node) for x in _factors(node))
        return isinstance(node, _POINTWISE) and not is_materialised(node) and not _is_window(node)

    def _is_padded(self, node: Node) -> bool:
        """Then it may be a required cut only for a sum under it, which becomes a cut in its place."""
        return any(isinstance(x, nodes.View) and (x.valid or self._is_padded(x)) for x in self.users[node])

    def families(self) -> list["_Family"]:
        """The sets of wide tensors that are computed from each other, each with its sums."""

        def alike(node: Node) -> list[Node]:
            below = () if _is_sum(node) else map(behind_views, node.operands)
            return [x for x in below if x in self.largest_sum and prices.WIDE * self.size(x) > self.size(node)]

        found: list[tuple[set[Node], set[Node]]] = []
        for total in filter(_is_sum, self.order):
            tops = [x for x in map(behind_views, _factors(total)) if x in self.largest_sum]
            if members := set(postorder(tops, alike)):
                joined = [pair for pair in found if not members.isdisjoint(pair[0])]
                found = [pair for pair in found if members.isdisjoint(pair[0])]
                found.append((members.union(*(x for x, _ in joined)), {total}.union(*(x for _, x in joined))))
        return [
            _Family(self, members, [x for x in self.order if x in sums])
            for members, sums in found
            if any(map(self.is_cut, members))
        ]


class _Family:
    """Wide tensors, the stored tensors that they come from, and the sums that they flow into."""

    def __init__(self, flows: _Flows, members: set[Node], sums: list[Node]) -> None:
        self.flows, self.members, self.sums = flows, members, sums
        self.sources = list(filter(self._is_source, self._cone(sums)))

    def groups_if_cheaper(self) -> list[list[Node]]:
        """The sums, in groups that share a region. There are none if storing the members is the better way."""
        size, cone = self.flows.size, self._cone(self.sums)
        stored = [x for x in self.members if self.flows.is_cut(x)]
        widest = max(map(size, stored))
        large = {x for x in self.sources if prices.WIDE * size(x) > widest}
        if not all(isinstance(x, nodes.Input) or x in self.flows.cuts.required for x in large):
            return []  # Merging may yet keep such a source out of memory, as it does the scores under a softmax.
        ratio = widest / max(size(x) for x in (*self.sums, *self.sources) if x not in large or x in self.sums)
        if len(self.sums) == 1 and (self._products(self.sums) <= _MERGED_ANYWAY or ratio < _ALONE):
            return []
        products = sum(map(_is_product, self.sums))
        if not products or (not any(map(_is_product, self.members)) and (products < 2 or len(large) > 1)):
            return []  # It is pointwise work on tensors as large, which merging does best.
        inside = [x for x in cone if not self._is_source(x)]
        if sum(not is_plain_view(x) for x in inside) > MAX_OPS or self._pads_what_is_unsafe(inside):
            return []
        kept = sum(prices.keeping(size(x) * x.dtype.itemsize, _WRITE_AND_READ, ratio) for x in stored)
        if not (groups := self._groups()):
            return []
        return groups if sum(map(self._work, groups)) - self._work(self.sums) < kept else []

    def _is_source(self, node: Node) -> bool:
        is_stored = self.flows.is_cut(node) or node in self.sums or isinstance(node, nodes.Input | nodes.Reduce)
        return is_stored and node not in self.members

    def _cone(self, sums: Iterable[Node]) -> list[Node]:
        """What the terms of these sums are computed from, down to the sources."""
        return postorder([x.operands[0] for x in sums], lambda x: () if self._is_source(x) else x.operands)

    def _products(self, sums: Sequence[Node]) -> int:
        return sum(map(_is_product, [*sums, *self.members.intersection(self._cone(sums))]))

    def _pads_what_is_unsafe(self, inside: Sequence[Node]) -> bool:
        """As in `cuts`: a sum, a gather or a division of integers must not be evaluated where padding replaces it."""
        unsafe: set[Node] = set()
        for node in inside:
            raises = isinstance(node, nodes.Binary) and node.fn in DIVISIONS and node.dtype.is_integer
            if raises or isinstance(node, nodes.Reduce | nodes.Gather) or not unsafe.isdisjoint(node.operands):
                unsafe.add(node)
        return any(isinstance(x, nodes.View) and x.valid for x in unsafe)

    def _work(self, sums: Sequence[Node]) -> float:
        """The price of computing the members that these sums need, once."""
        size, total = self.flows.size, 0.0
        for node in self._cone(sums):
            if self._is_source(node):
                total += prices.moving(size(node) * node.dtype.itemsize)
            elif isinstance(node, nodes.Reduce):
                total += size(node.x)
            elif node in self.members and not isinstance(node, nodes.View):
                is_long = isinstance(node, nodes.Unary) and node.fn not in ("neg", "abs", "not")
                total += size(node) * (prices.TRANSCENDENTAL if is_long else 1)
        return total

    def _groups(self) -> list[list[Node]]:
        groups: list[list[Node]] = []
        for total in self.sums:
            if self._folds([total]) is None:
                return []
            if group := next((group for group in groups if self._may_share([*group, total])), None):
                group.append(total)
            else:
                groups.append([total])
        return groups

    def _may_share(self, sums: list[Node]) -> bool:
        if self._products(sums) > _MOST_PRODUCTS or not set(self._cone(sums)).isdisjoint(sums):
            return False
        folds = self._folds(sums)
        return folds is not None and len(folds) == 1

    def _folds(self, sums: Sequence[Node]) -> set[frozenset[Var]] | None:
        """The axes that these sums run over in one region. None if a member would be computed many times in it."""
        sources = filter(self._is_source, self._cone(sums))
        inputs = {x: nodes.Input(at, x.shape, x.dtype, False) for at, x in enumerate(sources)}
        try:
            roots = name_axes(Graph(tuple(inputs.values()), tuple(rewrite(sums, done=dict(inputs)))))
        except RepeatedWorkError:
            return None
        return {_folded_axes(root.operands[-1]) for root in roots}


def _folded_axes(value: values.Value) -> frozenset[Var]:
    """Naming nests one reduction in another if its axes lie in several bands."""
    return _folded_axes(value.x).union(value.band) if isinstance(value, values.Reduction) else frozenset()


def _squared(some: Iterable[Node]) -> set[Symbol]:
    """The symbols that the size of one of these nodes holds twice."""
    products = {factors for x in some if isinstance(x.size, Symbolic) for factors, _ in x.size.terms}
    return {x for factors in products for x in factors if isinstance(x, Symbol) and factors.count(x) > 1}


def _is_sum(node: Node) -> bool:
    return isinstance(node, nodes.Reduce) and node.fn == "add" and node.dtype.is_float


def _factors(total: Node) -> tuple[Node, ...]:
    term = total.operands[0]
    return term.operands if isinstance(term, nodes.Binary) and term.fn == "mul" else (term,)


def _is_product(node: Node) -> bool:
    """Whether it is a sum that uses each element of its factors many times."""
    return _is_sum(node) and all(hint(behind_views(x).size) < hint(x.size) for x in _factors(node))


def _is_window(node: Node) -> bool:
    return is_plain_view(node) and hint(prod(axis.length for axis in vars_in(node.index))) > hint(node.x.size)
