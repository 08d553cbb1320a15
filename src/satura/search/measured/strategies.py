"""Which programs to time next. `bench/strategies.py` compares these at equal budgets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from math import exp, inf, log, sqrt

from satura.search.modelled.evolution import Candidate, ModelledSearch

_HOPE = 1.3  # A candidate predicted this much slower than the model's best is not worth timing.
_OUTSIDE = 1.5  # An outsider may be this much slower again.
_DOUBT = 0.04  # noise on the model's ranking, in the logarithm of time
_LEADERS = 6


class Strategy:
    """Its times are relative to that of the program that it started from."""

    def __init__(self, search: ModelledSearch, start: Candidate) -> None:
        self.search, self.start = search, start
        self.bar = _HOPE * min(start.seconds, search.leaders()[0].seconds)
        self.times = {start: 1.0}

    def proposals(self) -> Iterator[Candidate]:
        """For one round, most wanted first. The caller passes over those that it has timed, and takes a few."""
        raise NotImplementedError

    def observe(self, candidate: Candidate, time: float) -> None:
        self.times[candidate] = time

    def leaders(self) -> list[Candidate]:
        return [x for x in self.search.leaders() if x.seconds <= self.bar][:_LEADERS]

    def fresh(self, draws: int) -> Iterator[Candidate]:
        """New starting points."""
        for _ in range(draws):
            found = self.search.evaluate(self.search.random.choice(list(self.search.moves.values())).seed())
            if found and found.seconds < inf:
                yield found

    def promising(self, parent: Candidate, draws: int) -> list[Candidate]:
        """Neighbours that the model has hopes of, in about its order."""
        near = (self.search.neighbour(parent, pins=True) for _ in range(draws))
        bar = max(self.bar, _HOPE * parent.seconds)  # The clock may have raised a parent that the model doubted.
        hopeful = {id(x.program): x for x in near if x and x.seconds <= bar and x.program is not parent.program}
        return sorted(hopeful.values(), key=lambda x: x.seconds * exp(self.search.random.gauss(0, _DOUBT)))


class RandomSearch(Strategy):
    """Fresh starting points, with no advice from the model or the clock."""

    def proposals(self) -> Iterator[Candidate]:
        return self.fresh(100)


class BeamSearch(Strategy):
    """The leaders of the model's families, and then the neighbours of the fastest few.

    Each round has one outsider too, since the largest gains lie where the model is wrong.
    """

    width = 2

    def proposals(self) -> Iterator[Candidate]:
        yield from self.leaders()
        beam = sorted(self.times, key=self.times.__getitem__)[: self.width]
        yield from islice((x for x in self.fresh(12) if x.seconds <= _OUTSIDE * self.bar), 1)
        for rank in zip_longest(*(self.promising(parent, 40) for parent in beam)):
            yield from filter(None, rank)


@dataclass(eq=False)
class _Node:
    candidate: Candidate
    parent: _Node | None
    waiting: list[Candidate] | None = None  # children that have not been proposed, in the model's order
    children: list[_Node] = field(default_factory=list)
    visits: int = 0
    best: float = inf  # the least time at or under it


class TreeSearch(Strategy):
    """Monte Carlo tree search. A node's children are its neighbours, and the model says in which order they open.

    A node is worth the best time under it, since one fast program is all that is wanted. It has
    about the square root of its visits as children, so the tree grows deep where that pays.
    """

    exploration = 0.03

    def __init__(self, search: ModelledSearch, start: Candidate) -> None:
        super().__init__(search, start)
        self.root = _Node(start, None, [*self.leaders(), *self.promising(start, 40)], visits=_LEADERS, best=1.0)
        self.nodes: dict[Candidate, _Node] = {}

    def proposals(self) -> Iterator[Candidate]:
        for _ in range(60):
            node = self.root
            while node.children and (len(node.children) ** 2 > 2 * node.visits or node.waiting == []):
                node.visits += 1
                node = min(node.children, key=self._bound)
            node.visits += 1
            if node.waiting is None:
                node.waiting = self.promising(node.candidate, 24)
            if node.waiting:
                child = node.waiting.pop(0)
                self.nodes[child] = _Node(child, node)
                yield child

    def observe(self, candidate: Candidate, time: float) -> None:
        node: _Node | None = self.nodes.pop(candidate)
        if node and node.parent:
            node.parent.children.append(node)
        while node:
            node.best, node = min(node.best, time), node.parent

    def _bound(self, node: _Node) -> float:
        """How fast a program under this node might be."""
        visits = node.parent.visits if node.parent else 1
        return log(node.best) - self.exploration * sqrt(log(visits + 1) / (node.visits + 1))


DEFAULT: type[Strategy] = BeamSearch
