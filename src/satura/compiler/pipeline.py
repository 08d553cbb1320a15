"""Compiles a graph to a plan and its summary: rewrite, partition, search each region, link, and choose how to
launch. Every front end ends here.
"""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace

from satura.compiler.predefined import calls_in
from satura.explain.summary import Summary, summarise
from satura.ir.dtypes import Array
from satura.ir.graph.nodes import Graph
from satura.ir.graph.verify import verify
from satura.options import Options
from satura.plan.plan import Plan
from satura.rewrites.cropping import without_padded_terms
from satura.rewrites.precision import widened_late, without_float64
from satura.rewrites.recurrences import reading_scans
from satura.rewrites.sorts import fitted_sorts
from satura.runtime.binding import AnyExecutable, bind
from satura.runtime.forks import compiling
from satura.runtime.gpu.devices import describe
from satura.search.cache.keys import plan_key
from satura.search.garbage import without_full_collection
from satura.search.graph import borders, comparing, gpu_launch_mode, launch_mode, rewriting
from satura.search.graph.end_to_end import EndToEndTimer
from satura.search.graph.error_budget import ErrorBudget
from satura.search.graph.partitioned import Examples, PartitionedGraph
from satura.search.graph.regions import RegionSearch
from satura.search.measured.instructions import with_proven_instructions
from satura.targets.device import with_lossy_matrices


@dataclass(frozen=True)
class CompiledGraph:
    """Native code for a graph, for any values of its frozen inputs."""

    plan: Plan
    summary: Summary

    def bind(self, frozen: Mapping[int, Array]) -> AnyExecutable:
        """Fold and pack the frozen inputs, given by position as dense arrays. Some may be read again in each call."""
        return bind(self.plan, frozen, self.summary.device.cores)

    def explain(self) -> str:
        return str(self.summary)


@compiling()
@without_full_collection()
def compile_graph(
    graph: Graph, options: Options, examples: Examples | None = None, stake: float = 1.0
) -> CompiledGraph:
    """Compile a graph. `examples` gives a dense array for every input, at the symbols' hints.

    A tolerance is checked on those, and the plan is timed end to end on them. Without them neither happens.
    `stake` is the graph's share of a call, if it is a segment of a larger program.
    """
    verify(graph)
    graph = without_padded_terms(graph)
    is_lossy = options.tolerance > 0
    may_round = options.tf32 or bool(options.tf32_weights) or is_lossy
    device = with_proven_instructions(describe(options.device or "cpu"), graph, may_round, is_lossy)
    device = with_lossy_matrices(device) if options.tf32 else device
    if device.gpu and device.gpu.dialect != "cuda":
        graph = without_float64(graph, device.target)
    graph = fitted_sorts(reading_scans(graph), device)
    with closing(RegionSearch(device, options.budget, stake)) as region_search:
        return _compile(graph, options, examples, region_search)


def _compile(graph: Graph, options: Options, examples: Examples | None, region_search: RegionSearch) -> CompiledGraph:
    device, progress = region_search.device, region_search.progress
    with region_search.budget.paused():
        graph = widened_late(graph) if device.gpu else graph
        parts = PartitionedGraph(graph, device, calls_in, tf32_weights=options.tf32_weights)
        progress.phase("making first plans", "regions", len(parts.problems()))
        region_search.sketch(parts.problem_uses())
        if not options.tolerance:  # Lossy forms have another peak.
            region_search.limit_budget(parts.problem_uses())
    progress.phase("trying rewrites", "regions searched")
    key = comparing.key_of(parts.problem_uses())
    end_to_end = EndToEndTimer(key, examples, region_search.budget, device, region_search.memo)
    rewriter = rewriting.Rewriter(parts, region_search, end_to_end)
    parts = rewriter.improve(rewriting.STABLE)
    error_budget = None
    if options.tolerance and examples:
        error_budget = ErrorBudget(options.tolerance, parts, region_search, examples, options.further)
        parts = rewriter.improve(rewriting.LOSSY, error_budget)
    parts, joined = borders.improve(parts, region_search, end_to_end)
    rewrites = [*rewriter.reports(), *joined]
    uses = parts.problem_uses(lossy=error_budget is not None)
    region_search.sketch(uses)
    progress.phase("searching", "regions", sum(map(region_search.lacks, uses)))
    region_search.predict(parts, paid=True, lossy=error_budget is not None)
    # Some seconds of the budget are kept for timing the plan end to end.
    reserved = end_to_end.price(region_search.sketch(parts.problem_uses()), parts.weights)
    if options.budget:
        region_search.measure(uses, options.cluster, kept_back=reserved)
    chosen = error_budget.programs(parts) if error_budget else region_search.programs(parts.problems())
    plan = parts.plan(chosen)
    if device.gpu:
        fused, timeline = gpu_launch_mode.forecast(plan, chosen.values(), device)
    else:
        fused, timeline = launch_mode.forecast(plan, device)
    fused = replace(fused, megakernel=True)
    if timeline:
        rivals = [(parts, plan), (parts, fused)]
        measured = end_to_end.seconds(plan_key(plan), (lambda: rivals) if reserved and timeline.is_open else None)
        timeline = replace(timeline, measured=measured)
    end_to_end.finish()
    plan = replace(fused if timeline and timeline.wins else plan, tenants=())
    if device.gpu and not plan.megakernel:
        timeline = None  # Each kernel has a launch of its own, so there is no timeline to show.
    error = error_budget.error if error_budget else None
    summary = summarise(device, plan, parts.regions, chosen, error, timeline, rewrites, rewriter.precisions)
    return CompiledGraph(plan, summary)
