"""Cuts a graph in which data decides sizes into segments: plain graphs, whose sizes are all known as they begin.

A segment takes all that can be computed so far. Then the sizes that it has decided are read, and the next one can go
on. What works on tensors that may be empty is kept apart, since it is compiled again for the case that they are.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count

from satura.errors import ShapeError, UnsupportedError
from satura.ir.dag import postorder, rewrite
from satura.ir.dtypes import DType
from satura.ir.graph.decided import is_decided
from satura.ir.graph.nodes import (
    Branch,
    Cast,
    Chosen,
    Extent,
    Final,
    Graph,
    Input,
    Joined,
    Loop,
    Node,
    View,
    constant,
    symbols_of,
    walk,
)
from satura.ir.graph.specialise import all_guards, symbols
from satura.ir.graph.vanishing import EmptyReadError, emptying, substituted
from satura.ir.graph.verify import verify
from satura.ir.sizes import FIRST_DECIDED, Symbol, symbol, symbols_in
from satura.ir.steps import Check, Empty, Fail, Join, Move, Read, Run, Step, Steps, Switch

_TOGETHER = 2  # Ops are put in one segment while at most so many sizes can empty it, since each doubles its cases.
MOST_CASES = 64  # of one segment

Symbols = frozenset[Symbol]


@dataclass(frozen=True)
class Segment:
    graph: Graph  # Its symbols are numbered from 0, so that equal parts of a program are equal graphs.
    frozen: Mapping[int, int]  # for each of its frozen inputs, the position in the whole graph
    is_rare: bool  # It runs only if some size is 0.


def split(graph: Graph, draws: bool = False) -> tuple[Steps, list[Segment]]:
    """The steps of a graph, and the segments that they run. With `draws`, its last input is a generator's state."""
    splitter, results = _Splitter(graph), graph.outputs[: len(graph.outputs) - len(graph.decided)]
    given = frozenset(x for x in symbols(graph) if x.number < FIRST_DECIDED)
    scope = _Scope(splitter, splitter.inputs, given, results, [x for x in graph.guards if is_decided(x)])
    steps = tuple(scope.steps())
    guards = tuple(x for x in all_guards(graph) if not is_decided(x))
    ordered, shapes = tuple(sorted(given, key=lambda x: x.number)), tuple(x.shape for x in results)
    fed = [x.position for x in graph.inputs if not x.frozen]
    ends = tuple(fed[: len(fed) - draws]), tuple(scope.held[x] for x in scope.roots)
    # A program whose results are all empty still needs a plan, which says what device it is for.
    idle = Segment(Graph((), (constant(0, DType.int64),)), {}, is_rare=True)
    return Steps(steps, *ends, shapes, ordered, guards, draws), splitter.segments or [idle]


def _copied(node: Node) -> Node:
    """Steps read and return only what a segment has written, and never the caller's own memory."""
    return Cast(node, node.dtype) if type(node) is Input else node


def _reads(node: Node) -> tuple[Node, ...]:
    """The operands, but a loop counts as one op that reads its surroundings."""
    if not isinstance(node, Loop):
        return node.operands
    inside = postorder(node.following, lambda x: _reads(x) if x in node.body else ())
    return (*node.initial, *(x for x in inside if x not in node.body))


class _Splitter:
    """What all scopes of a graph share."""

    def __init__(self, graph: Graph) -> None:
        self.layers, self.names = graph.layers, dict(graph.decided)
        scalars = map(_copied, graph.outputs[len(graph.outputs) - len(self.names) :])
        self.definitions = dict(zip(self.names, scalars, strict=True))
        self.inputs: dict[Node, int] = {x: at for at, x in enumerate(x for x in graph.inputs if not x.frozen)}
        self.numbers = count(len(self.inputs))
        self.segments: list[Segment] = []
        self.reads, self.symbols, self.emptying = cache(_reads), cache(self._symbols), cache(self._emptying)

    def _symbols(self, node: Node) -> Symbols:
        return symbols_of(node).union(*map(symbols_of, node.body if isinstance(node, Loop) else ()))

    def _emptying(self, node: Node) -> Symbols:
        """The symbols that can empty what the op reads or writes."""
        if isinstance(node, Final):
            return self.emptying(node.loop)
        return emptying(node).union(*map(emptying, [*self.reads(node), *(node.body if isinstance(node, Loop) else ())]))

    def cases(self, outputs: Mapping[Node, int], held: Mapping[Node, int]) -> list[Step]:
        """The steps that compute `outputs` from `held`, for each set of sizes that may be 0."""
        order = postorder(outputs, lambda x: () if x in held else x.operands)
        leaves = [x for x in order if x in held or type(x) is Input]
        done: dict[Node, Node] = {x: Input(at, x.shape, x.dtype, x not in held) for at, x in enumerate(leaves)}
        roots = rewrite(list(outputs), done=done)
        places = [held.get(x, getattr(x, "position", 0)) for x in leaves]
        layers = {new: self.layers[old] for old, new in done.items() if old in self.layers and old not in held}
        values = {x.number: symbol(x.number, x.hint, x.lo, x.hi) for y in walk(roots) for x in symbols_of(y)}
        tried = count()

        def case(empty: tuple[Symbol, ...], filled: Symbols) -> list[Step]:
            """Where the symbols in `empty` are 0, and those in `filled` are not."""
            if next(tried) == 2 * MOST_CASES:
                raise UnsupportedError("one op has too many operands that data can leave empty")
            done, own = dict[Node, Node](), roots
            try:
                own = substituted(roots, values | {x.number: 0 for x in empty}, done) if empty else roots
                verify(Graph((), tuple(own)), is_part=True)
                is_possible = True
            except (EmptyReadError, ShapeError):  # It may yet be, if what reads the empty tensor is empty too.
                own, is_possible = roots, not empty
            unsettled = (
                x for node in walk(x for x in own if x.size) for x in sorted(emptying(node), key=lambda x: x.number)
            )
            if (asked := next((x for x in unsettled if x not in filled and x not in empty), None)) is not None:
                then, otherwise = case(empty, filled | {asked}), case((*empty, asked), filled)
                return then if then == otherwise else [Switch(asked.number, tuple(then), tuple(otherwise))]
            if not is_possible:
                return [Fail(self.names[empty[0]])]
            named = {done[x]: name for x, name in layers.items() if x in done} if empty else layers
            return self._run(list(zip(own, outputs.values(), strict=True)), places, named, filled, bool(empty))

        return case((), frozenset())

    def _run(
        self,
        outputs: Sequence[tuple[Node, int]],
        places: Sequence[int],
        layers: Mapping[Node, tuple[str, ...]],
        filled: Symbols,
        is_rare: bool,
    ) -> list[Step]:
        """`places` has a tensor's number for each input, or a position if it is frozen. `filled` are at least 1."""
        steps: list[Step] = []
        computed: dict[int, Node] = {}
        for node, number in outputs:
            if not node.size:
                steps.append(Empty(number, node.shape, node.dtype))
            elif type(node) is Input and not node.frozen and places[node.position] >= len(self.inputs):
                steps.append(Move(number, places[node.position]))
            else:
                computed[number] = node
        if not computed:
            return steps
        order = walk(computed.values())
        used = list(dict.fromkeys(x for node in order for x in sorted(symbols_of(node), key=lambda x: x.number)))
        least = {x: x.lo if x.number < FIRST_DECIDED else int(x in filled) for x in used}
        values = {x.number: symbol(at, max(x.hint, least[x]), least[x], x.hi) for at, x in enumerate(used)}
        leaves = [x for x in order if type(x) is Input]
        inputs = [Input(at, x.shape, x.dtype, x.frozen) for at, x in enumerate(leaves)]
        done: dict[Node, Node] = dict(zip(leaves, substituted(inputs, values, {}), strict=True))
        results = tuple(substituted(list(computed.values()), values, done))
        named = {done[x]: name for x, name in layers.items() if x in done}
        graph = Graph(tuple(done[x] for x in leaves), results, layers=named)  # type: ignore[misc]
        self.segments.append(
            Segment(graph, {at: places[x.position] for at, x in enumerate(leaves) if x.frozen}, is_rare)
        )
        fed = tuple(places[x.position] for x in leaves if not x.frozen)
        return [*steps, Run(len(self.segments) - 1, fed, tuple(computed), tuple(x.number for x in used))]


class _Scope:
    """The whole program, or one side of a branch."""

    def __init__(
        self,
        splitter: _Splitter,
        held: Mapping[Node, int],
        known: Symbols,
        roots: Iterable[Node],
        guards: Iterable[int],
    ) -> None:
        self.splitter, self.held, self.known, self.guards = splitter, dict(held), set(known), list(guards)
        self.roots = list(map(_copied, roots))

    def steps(self) -> Iterator[Step]:
        while True:
            yield from self._read()
            wanted = [*self.roots, *self._undecided(symbols_in(*self.guards))]
            order = [x for x in postorder(wanted, self._needs) if x not in self.held]
            if not order:
                return
            # The sides of a branch count as readers, but are computed only once it is known which of them is taken.
            own = set(postorder(wanted, lambda x: self._needs(x, sides=False)))
            yield from self._next(order, [x for x in order if x in own])

    def _undecided(self, found: Collection[Symbol]) -> list[Node]:
        return [self.splitter.definitions[x] for x in sorted(found, key=lambda x: x.number) if x not in self.known]

    def _needs(self, node: Node, sides: bool = True) -> Sequence[Node]:
        reads = () if node in self.held or (isinstance(node, Branch) and not sides) else self.splitter.reads(node)
        return [*self._undecided(self.splitter.symbols(node)), *reads]

    def _read(self) -> Iterator[Step]:
        """Read the sizes that have been computed, and check the guards on them."""
        for x, node in self.splitter.definitions.items():
            if x not in self.known and node in self.held:
                self.known.add(x)
                yield Read(
                    x.number, self.held[node], node.dim if isinstance(node, Extent) else None, self.splitter.names[x]
                )
        if ready := [x for x in self.guards if symbols_in(x) <= self.known]:
            self.guards = [x for x in self.guards if x not in ready]
            yield Check(tuple(ready))

    def _next(self, order: list[Node], own: list[Node]) -> Iterator[Step]:
        """Joins, a segment or a branch. `order` has all that is still needed, and `own` what is so in any case."""
        if ready := [x for x in own if isinstance(x, Joined) and self._is_ready(x)]:
            for x in ready:
                self.held[x] = next(self.splitter.numbers)
                yield Join(self.held[x], tuple(self.held[part] for part in x.parts), x.dim)
            return
        kinds = [x for x in dict.fromkeys(map(self.splitter.emptying, own)) if x and x <= self.known]
        tried = [frozenset[Symbol]()]
        for kind in kinds:
            tried.append(kind)
            for other in kinds:
                tried[-1] |= other if len(tried[-1] | other) <= _TOGETHER else frozenset()
        for allowed in [*dict.fromkeys(tried), frozenset(self.known)]:
            if stored := self._stored(self._takes(own, allowed), order):
                outputs = {x: next(self.splitter.numbers) for x in stored}
                yield from self.splitter.cases(outputs, self.held)
                self.held |= outputs
                return
        branch = next(x for x in own if isinstance(x, Branch) and symbols_in(x.test) <= self.known)
        yield self._branch(branch, order)

    def _is_ready(self, node: Node) -> bool:
        return self.splitter.symbols(node) <= self.known and all(x in self.held for x in node.operands)

    def _takes(self, own: Sequence[Node], allowed: Symbols) -> set[Node]:
        """What can be computed now, by ops that no symbols but the `allowed` ones can empty."""
        splitter, taken = self.splitter, set[Node]()
        for node in own:
            fits = splitter.symbols(node) <= self.known and splitter.emptying(node) <= allowed
            is_ready = all(x in taken or x in self.held for x in splitter.reads(node))
            if fits and is_ready and not isinstance(node, Branch | Chosen | Extent | Joined):
                taken.add(node)
        if not allowed:
            return taken
        # What only follows those ops is the same in all cases, so it is left to the next segment.
        needed = postorder(filter(splitter.emptying, taken), lambda x: splitter.reads(x) if x in taken else ())
        loops = taken.intersection(needed)
        return loops.union(x for x in taken if isinstance(x, Final) and x.loop in loops)

    def _stored(self, taken: set[Node], order: Sequence[Node]) -> list[Node]:
        """Those of `taken` that later steps need. Views, and what follows from no data, they compute again."""
        reads, varying = self.splitter.reads, set(self.held)
        for node in order:
            if not varying.isdisjoint(reads(node)) or isinstance(node, Branch):
                varying.add(node)
        inline = {x for x in taken if isinstance(x, View) or x not in varying}
        inline.difference_update(*(x.parts for x in order if isinstance(x, Joined)))
        # Where a tensor that may be empty goes into one that is not, its cases end.
        inline = {x for x in inline if self.splitter.emptying(x) <= emptying(x) or isinstance(x, Loop)}
        borders = [x for node in order if node not in taken for x in reads(node) if x in taken]
        reached = set(postorder(borders, lambda x: reads(x) if x in inline else ())) - inline
        reached.update(self.roots, (y for x, y in self.splitter.definitions.items() if x not in self.known))
        return [x for x in order if x in taken and x in reached and not isinstance(x, Loop)]

    def _branch(self, branch: Branch, order: Sequence[Node]) -> Step:
        readers = [x for x in order if isinstance(x, Chosen | Extent) and x.branch is branch]
        numbers = {x.position: next(self.splitter.numbers) for x in readers}
        sides = []
        for results, guards in zip((branch.then, branch.otherwise), branch.guards, strict=True):
            side = _Scope(self.splitter, self.held, frozenset(self.known), [results[at] for at in numbers], guards)
            steps = list(side.steps())
            sides.append((*steps, *map(Move, numbers.values(), (side.held[x] for x in side.roots))))
        self.held |= {x: numbers[x.position] for x in readers}
        [test] = symbols_in(branch.test)
        return Switch(test.number, *sides)
