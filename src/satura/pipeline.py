"""The way of a graph: into regions, through the search, and out as a plan."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from satura.cost.device import Device
from satura.errors import UnsupportedError
from satura.ir.nodes import Graph, Scatter
from satura.ir.specialise import all_guards, hints, symbols
from satura.ir.verify import verify
from satura.ops import calls_in
from satura.options import Options
from satura.report import Summary, summarise
from satura.rewrite.precision import widened_late, without_float64
from satura.rewrite.regions import copying, partition
from satura.runtime.binding import Runnable, bind
from satura.runtime.executable import Array, Executable
from satura.runtime.gpu.devices import describe
from satura.runtime.linking import link
from satura.runtime.memory import aligned_copy
from satura.runtime.plan import Plan
from satura.search import gpu_launches, launches
from satura.search.account import Timeline
from satura.search.finder import Finder
from satura.search.outcome import Outcome
from satura.search.problem import Problem
from satura.search.targets import can_be_timed
from satura.search.tolerance import admit

Examples = Callable[[], Sequence[Array]]

_FINAL_SHARE = 0.1  # of the budget, at most, for timing the whole plan


@dataclass(frozen=True)
class CompiledGraph:
    """Native code for a graph, for any values of its frozen inputs."""

    plan: Plan
    summary: Summary

    def bind(self, frozen: Mapping[int, Array]) -> Runnable:
        """Fold and pack the frozen inputs, given by position as dense arrays. Some may be read again in each call."""
        return bind(self.plan, frozen, self.summary.device.cores)

    def explain(self) -> str:
        return str(self.summary)


def compile_graph(graph: Graph, options: Options, examples: Examples | None = None) -> CompiledGraph:
    """`examples` gives a dense array for every input, at the symbols' hints.

    A tolerance is held on those, and the whole plan is timed on them. Without them neither happens.
    """
    verify(graph)
    device = describe(options.device or "cpu")
    if device.gpu and device.gpu.dialect != "cuda":
        graph = without_float64(graph, device.target)
    whole = _Whole(widened_late(graph) if device.gpu else graph, device)
    weights = sum(x.size * x.dtype.itemsize for x in graph.inputs if x.frozen)
    problems = [Problem(body, device, weights) for body in dict.fromkeys(region.body for region in whole.regions)]
    if options.tolerance and examples:
        problems += [Problem(body, device, weights, lossy=True) for body in whole.uses]
    if not device.gpu:
        problems = [x if x.lossy else replace(x, calls=calls_in(x.body)) for x in problems]
    finder = Finder(device)
    finder.predict(problems)

    def found(lossy: bool) -> dict[Graph, Outcome]:
        return {x.body: outcome for x, outcome in finder.outcomes.items() if x.lossy == lossy}

    final = launches.race_seconds(whole.plan(found(lossy=False))) if examples and not device.gpu else options.budget
    has_final = final < _FINAL_SHARE * options.budget
    if options.budget:
        uses = {problem: whole.uses[problem.body] for problem in problems}
        finder.measure(uses, options.budget, options.cluster, kept_back=final * has_final)

    def on_examples(outcomes: Mapping[Graph, Outcome]) -> list[Array]:
        bound, call = whole.on(examples() if examples else (), whole.plan(outcomes))
        return call(bound)

    chosen, error = admit(found(lossy=False), found(lossy=True), whole.uses, on_examples, options.tolerance)
    plan = whole.plan(chosen)
    plan, timeline = gpu_launches.forecast(plan, device) if device.gpu else (plan, launches.forecast(plan, device))
    if timeline and examples and (options.budget and can_be_timed(device) if device.gpu else has_final):
        timeline = _timed(timeline, whole, plan, examples, finder)
    plan = replace(plan, megakernel=timeline is not None and timeline.wins)
    if device.gpu and not plan.megakernel:
        timeline = None  # Its kernels are launched apart, and not with barriers between them.
    return CompiledGraph(plan, summarise(device, plan, whole.regions, chosen, error, timeline))


class _Whole:
    """The regions of a graph, and the plan that a program for each makes."""

    def __init__(self, graph: Graph, device: Device) -> None:
        self.graph, self.device = graph, device
        self.symbols, self.guards = symbols(graph), all_guards(graph)
        if device.gpu and self.symbols:
            raise UnsupportedError(f"a plan for {device.target} has concrete sizes; specialise the graph first")
        regions, made = partition(graph)
        state = {made[at]: graph.inputs[position] for at, position in graph.updates}
        self.outputs = [x for x in made if x not in state]
        self.copies = [(copying(new), old) for new, old in state.items() if new.size]
        self.regions = regions + [region for region, _ in self.copies]
        # Timing a scatter into state would time a copy that the plan leaves out.
        scatters = {x for x in state if isinstance(x, Scatter)}
        self.uses = Counter(x.body for x in regions if not x.fixed and scatters.isdisjoint(x.outputs))

    def plan(self, outcomes: Mapping[Graph, Outcome]) -> Plan:
        binaries = {body: launches.with_seconds(outcome, self.device) for body, outcome in outcomes.items()}
        steps = [(region, binaries[region.body]) for region in self.regions]
        updates = [(region.outputs[0], old) for region, old in self.copies]
        plan = link(self.graph.inputs, self.outputs, steps, self.device.target, updates)
        return replace(plan, symbols=self.symbols, guards=self.guards)

    def on(self, arrays: Sequence[Array], plan: Plan) -> tuple[Runnable, Callable[[Runnable], list[Array]]]:
        """The plan bound to example weights, and a function that calls it, or its like, on a copy of the state."""
        frozen, sizes = {x.position: arrays[x.position] for x in self.graph.inputs if x.frozen}, hints(self.graph)
        held = {at: aligned_copy(arrays[at]) if at in plan.updated else arrays[at] for at in plan.inputs}
        addresses = [array.ctypes.data for array in held.values()]
        bound = bind(plan, frozen, self.device.cores)
        return bound, lambda runnable: [*runnable.run(addresses, sizes), *(held[at] for at in plan.updated)]


def _timed(timeline: Timeline, whole: _Whole, plan: Plan, examples: Examples, finder: Finder) -> Timeline:
    """With both ways of launching timed end to end, now or in an earlier search."""
    if (measured := finder.memo.launches(plan)) is None:
        with suppress(IndexError, ZeroDivisionError):  # The examples need not be inputs that the program accepts.
            bound, call = whole.on(examples(), plan)
            if isinstance(bound, Executable):
                measured = launches.race(bound, whole.device.cores, call)
            else:
                measured = gpu_launches.race(bound, call)
            finder.memo.put_launches(plan, measured)
    return replace(timeline, measured=measured)
