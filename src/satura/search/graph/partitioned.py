"""A graph cut into regions. It gives the search a `Problem` for each, and links their outcomes into a plan."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import replace

from satura.ir.dtypes import Array
from satura.ir.graph.loops import typical_turns, without_dead_state
from satura.ir.graph.nodes import Carried, Graph, Node, Scatter, Shape
from satura.ir.graph.specialise import all_guards, hints, shape_at, solve, symbols
from satura.ir.sizes import hint
from satura.ir.values.nodes import Load, Predefined, is_contraction, walk
from satura.partition.naming import name_axes
from satura.partition.regions import Region, copy_region, partition
from satura.plan.linking import link
from satura.plan.plan import Plan, why_unserved
from satura.runtime.binding import AnyExecutable, bind
from satura.runtime.memory import aligned_copy
from satura.search.graph import launch_mode
from satura.search.outcome import Outcome
from satura.search.problem import Problem
from satura.targets.device import Device, with_lossy_matrices

Examples = Callable[[], Sequence[Array]]
Regroup = Callable[[list[Region]], list[Region]]


class PartitionedGraph:
    def __init__(
        self,
        graph: Graph,
        device: Device,
        calls_in: Callable[[Graph], tuple[Predefined, ...]],
        borders: Collection[Node] = (),
        tf32_weights: frozenset[Shape] = frozenset(),
    ) -> None:
        """`calls_in` gives the calls of predefined ops that fit a region. `tf32_weights` is as in `Options`."""
        graph = without_dead_state(graph)
        self.graph, self.device, self.calls_in = graph, device, calls_in
        self.tf32_weights = tf32_weights
        self.symbols, self.guards = symbols(graph), all_guards(graph)
        regions, made = partition(graph, borders, narrow=bool(device.gpu))  # Matrix instructions read 16 bits.
        self.needed = frozenset(made)
        self._state = {made[at]: graph.inputs[position] for at, position in graph.updates}
        self.outputs = [x for x in made if x not in self._state]
        self.copies = [(copy_region(new), old) for new, old in self._state.items() if new.size]
        self.weights = sum(x.size * x.dtype.itemsize for x in graph.inputs if x.frozen)
        self._take(regions)

    def regrouped(self, regroup: Regroup) -> "PartitionedGraph":
        """The same graph, with some of its regions joined."""
        other = copy(self)
        other._take(regroup(self.cut))
        return other

    def _take(self, regions: list[Region]) -> None:
        self.regions = regions + [region for region, _ in self.copies]
        carried = [x for region in regions for loop in region.loops[-1:] for x in loop.following]
        self._in_place = {x for x in (*self._state, *carried) if isinstance(x, Scatter)}
        self.uses: Counter[Graph] = Counter()  # of the regions to tune
        self.runs = Counter(region.body for region, _ in self.copies)
        for region in (x for x in regions if not x.fixed):
            self.uses.update({region.body: turns} if (turns := self.turns(region)) else {})
            self.runs[region.body] += turns or 1
        passed = {x: hint(x.size) * x.dtype.itemsize for x in self.graph.inputs if not x.frozen}
        total = sum(passed.values())
        cold: set[Node] = {x for x, n in passed.items() if n <= total / 4 and total > self.device.caches[-1] / 2}
        self._cold = {x.body: tuple(at for at, read in enumerate(x.inputs) if read in cold) for x in regions}

    def turns(self, region: Region) -> int:
        """How often a call pays for a region. A scatter into state is free, since a plan omits its copy."""
        is_tuned = self._in_place.isdisjoint(region.outputs) and not isinstance(region.outputs[0], Carried)
        return typical_turns(region.loops) if is_tuned else 0

    @property
    def cut(self) -> list[Region]:
        """The regions, without the copies into the graph's state."""
        return self.regions[: len(self.regions) - len(self.copies)]

    @property
    def roots(self) -> list[Node]:
        """The tensors that any partition has to make: the outputs, and what goes into the state of loops."""
        carried = (x for region in self.regions if isinstance(region.outputs[0], Carried) for x in region.inputs)
        return [*self.outputs, *self._state, *carried]

    def problem(self, body: Graph, lossy: bool = False) -> Problem:
        calls = () if lossy or self.device.gpu else self.calls_in(body)
        rounds = lossy or (bool(self.tf32_weights) and _only_multiplies(body, self.tf32_weights))
        device = with_lossy_matrices(self.device) if rounds else self.device
        return Problem(body, device, self.weights, lossy, calls, self._cold.get(body, ()))

    def problems(self) -> list[Problem]:
        return [self.problem(body) for body in dict.fromkeys(region.body for region in self.regions)]

    def problem_uses(self, lossy: bool = False) -> dict[Problem, int]:
        """Every problem, with its count in `uses`. With `lossy`, those to tune are also given in that form."""
        problems = self.problems() + [self.problem(body, lossy=True) for body in self.uses if lossy]
        return {problem: self.uses[problem.body] for problem in problems}

    def plan(self, outcomes: Mapping[Graph, Outcome]) -> Plan:
        binaries = {body: launch_mode.with_seconds(outcome, self.device) for body, outcome in outcomes.items()}
        steps = [(region, binaries[region.body]) for region in self.regions]
        updates = [(region.outputs[0], old) for region, old in self.copies]
        plan = link(self.graph.inputs, self.outputs, steps, self.device.target, updates)
        return replace(plan, symbols=self.symbols, guards=self.guards + plan.guards)

    def bind_examples(
        self, arrays: Sequence[Array], plan: Plan
    ) -> tuple[AnyExecutable, Callable[[AnyExecutable], list[Array]]]:
        """The plan bound to example weights, and a function that runs it on the examples and a copy of the state."""
        frozen = {x.position: arrays[x.position] for x in self.graph.inputs if x.frozen}
        return bind(plan, frozen, self.device.cores), _caller(plan, arrays, hints(self.graph))

    def results(
        self, examples: Examples, outcomes: Mapping[Graph, Outcome], further: Sequence[Mapping[int, Array]] = ()
    ) -> list[Array]:
        """On the examples, and then with each set of further ones in their places, if the plan serves its sizes."""
        bound, call = self.bind_examples(arrays := examples(), plan := self.plan(outcomes))
        found, declared = call(bound), [x.shape for x in self.graph.inputs]
        for others in further:
            own = [others.get(at, x) for at, x in enumerate(arrays)]
            solved = solve(declared, shapes := [x.shape for x in own])
            sizes = [*solved, *hints(self.graph)[len(solved) :]]
            fits = all(x.itemsize == y.itemsize for x, y in zip(own, arrays, strict=True))
            if fits and [shape_at(x, sizes) for x in declared] == shapes and not why_unserved(plan, sizes):
                found += _caller(plan, own, sizes)(bound)
        return found


def _only_multiplies(body: Graph, weights: frozenset[Shape]) -> bool:
    """Whether a region has products, and each of them has a frozen factor of one of these shapes."""
    slots = {x.position for x in body.inputs if x.frozen and x.shape in weights}
    terms = [x.operands[0] for x in walk(name_axes(body)) if is_contraction(x)] if slots else []
    return bool(terms) and all(any(isinstance(x, Load) and x.slot in slots for x in term.operands) for term in terms)


def _caller(plan: Plan, arrays: Sequence[Array], sizes: Sequence[int]) -> Callable[[AnyExecutable], list[Array]]:
    held = {at: aligned_copy(arrays[at]) if at in plan.updated else arrays[at] for at in plan.inputs}
    addresses = [array.ctypes.data for array in held.values()]
    return lambda runnable: [*runnable.run(addresses, sizes), *(held[at] for at in plan.updated)]
