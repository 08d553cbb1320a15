"""The way of a graph: into regions, through the search, and out as a plan."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from satura.compiler.predefined import calls_in
from satura.explain.summary import Summary, summarise
from satura.ir.dtypes import Array
from satura.ir.graph.nodes import Graph
from satura.ir.graph.verify import verify
from satura.options import Options
from satura.plan.plan import Plan
from satura.rewrites.precision import widened_late, without_float64
from satura.runtime.binding import Runnable, bind
from satura.runtime.forks import compiling
from satura.runtime.gpu.devices import describe
from satura.search.cache.keys import plan_key
from satura.search.graph import gpu_launch_mode, launch_mode, rewriting
from satura.search.graph.end_to_end import EndToEndTimer
from satura.search.graph.error_budget import ErrorBudget
from satura.search.graph.partitioned import Examples, PartitionedGraph
from satura.search.graph.regions import RegionSearch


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


@compiling()
def compile_graph(graph: Graph, options: Options, examples: Examples | None = None) -> CompiledGraph:
    """`examples` gives a dense array for every input, at the symbols' hints.

    A tolerance is held on those, and the whole plan is timed on them. Without them neither happens.
    """
    verify(graph)
    device = describe(options.device or "cpu")
    if device.gpu and device.gpu.dialect != "cuda":
        graph = without_float64(graph, device.target)
    region_search = RegionSearch(device)
    end_to_end = EndToEndTimer(examples, options.budget, device, region_search.memo)
    whole = PartitionedGraph(widened_late(graph) if device.gpu else graph, device, calls_in)
    whole, rewrites = rewriting.improve(whole, rewriting.STABLE, region_search, end_to_end)
    error_budget = (
        ErrorBudget(options.tolerance, whole, region_search, examples) if options.tolerance and examples else None
    )
    if error_budget:
        whole, lossy = rewriting.improve(
            whole, rewriting.lossy_rules(device), region_search, end_to_end, error_budget.admits
        )
        rewrites += lossy
    problems = whole.problems() + [whole.problem(body, lossy=True) for body in whole.uses if error_budget]
    region_search.predict(problems)
    final = end_to_end.price(whole.plan(region_search.programs(whole.problems()))) if options.budget else 0
    if options.budget:
        uses = {problem: whole.uses[problem.body] for problem in problems}
        region_search.measure(uses, options.budget, options.cluster, kept_back=final)
    chosen = error_budget.programs(whole) if error_budget else region_search.programs(whole.problems())
    plan = whole.plan(chosen)
    plan, timeline = (
        gpu_launch_mode.forecast(plan, device) if device.gpu else (plan, launch_mode.forecast(plan, device))
    )
    if timeline:
        rivals = [(whole, replace(plan, megakernel=fused)) for fused in (False, True)]
        timeline = replace(timeline, measured=end_to_end.seconds(plan_key(plan), (lambda: rivals) if final else None))
    plan = replace(plan, megakernel=timeline is not None and timeline.wins)
    if device.gpu and not plan.megakernel:
        timeline = None  # Its kernels are launched apart, and not with barriers between them.
    error = error_budget.error if error_budget else None
    return CompiledGraph(plan, summarise(device, plan, whole.regions, chosen, error, timeline, rewrites))
