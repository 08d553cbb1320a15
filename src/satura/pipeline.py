"""The way of a graph: into regions, through the search, and out as a plan."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from satura.errors import UnsupportedError
from satura.ir.nodes import Graph
from satura.ir.specialise import all_guards, hints, symbols
from satura.ir.verify import verify
from satura.options import Options
from satura.report import Summary, summarise
from satura.rewrite.precision import without_float64
from satura.rewrite.regions import copying, partition
from satura.runtime.binding import Runnable, bind
from satura.runtime.executable import Array
from satura.runtime.gpu.devices import describe
from satura.runtime.linking import link
from satura.runtime.memory import aligned_copy
from satura.runtime.plan import Plan
from satura.search.finder import Finder
from satura.search.outcome import Outcome
from satura.search.problem import Problem
from satura.search.tolerance import admit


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


def compile_graph(
    graph: Graph, options: Options, examples: Callable[[], Sequence[Array]] | None = None
) -> CompiledGraph:
    """`examples` gives a dense array for every input, at the symbols' hints.

    A tolerance is held on those, and admits nothing without them.
    """
    verify(graph)
    device = describe(options.device or "cpu")
    if device.gpu and device.gpu.dialect != "cuda":
        graph = without_float64(graph, device.target)
    sizes, guards = symbols(graph), all_guards(graph)
    if device.gpu and sizes:
        raise UnsupportedError(f"a plan for {device.target} has concrete sizes; specialise the graph first")
    regions, made = partition(graph)
    outputs = [x for at, x in enumerate(made) if at not in dict(graph.updates)]
    copies = [(copying(made[at]), graph.inputs[position]) for at, position in graph.updates if made[at].size]
    regions += [region for region, _ in copies]
    weights = sum(x.size * x.dtype.itemsize for x in graph.inputs if x.frozen)
    uses = Counter(region.body for region in regions if not region.fixed)
    problems = [Problem(body, device, weights) for body in dict.fromkeys(region.body for region in regions)]
    if options.tolerance and examples:
        problems += [Problem(body, device, weights, lossy=True) for body in uses]
    finder = Finder(device)
    finder.predict(problems)
    if options.budget:
        finder.measure({problem: uses[problem.body] for problem in problems}, options.budget, options.cluster)

    def linked(outcomes: Mapping[Graph, Outcome]) -> Plan:
        steps = [(region, outcomes[region.body].binary) for region in regions]
        plan = link(graph.inputs, outputs, steps, device.target, [(x.outputs[0], old) for x, old in copies])
        return replace(plan, symbols=sizes, guards=guards)

    def on_examples(outcomes: Mapping[Graph, Outcome]) -> list[Array]:
        arrays, plan = examples() if examples else (), linked(outcomes)
        frozen = {x.position: arrays[x.position] for x in graph.inputs if x.frozen}
        held = {at: aligned_copy(arrays[at]) if at in plan.updated else arrays[at] for at in plan.inputs}
        results = bind(plan, frozen, device.cores).run([array.ctypes.data for array in held.values()], hints(graph))
        return [*results, *(held[at] for at in plan.updated)]

    stable, lossy = (
        {x.body: found for x, found in finder.outcomes.items() if x.lossy == kind} for kind in (False, True)
    )
    chosen, error = admit(stable, lossy, uses, on_examples, options.tolerance)
    plan = linked(chosen)
    return CompiledGraph(plan, summarise(device, plan, regions, chosen, error))
