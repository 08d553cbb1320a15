"""The way of a graph: into regions, through the search, and out as a plan."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from satura.ir.nodes import Graph
from satura.ir.verify import verify
from satura.ops import calls_in
from satura.options import Options
from satura.report import Summary, summarise
from satura.rewrite.precision import widened_late, without_float64
from satura.runtime.binding import Runnable, bind
from satura.runtime.executable import Array
from satura.runtime.forks import compiling
from satura.runtime.gpu.devices import describe
from satura.runtime.plan import Plan
from satura.search import gpu_launches, launches, rewriting
from satura.search.finals import Finals
from satura.search.finder import Finder
from satura.search.keys import plan_key
from satura.search.tolerance import Allowance
from satura.search.whole import Examples, Whole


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
    finder = Finder(device)
    finals = Finals(examples, options.budget, device, finder.memo)
    whole = Whole(widened_late(graph) if device.gpu else graph, device, calls_in)
    whole, rewrites = rewriting.improve(whole, rewriting.STABLE, finder, finals)
    allowance = Allowance(options.tolerance, whole, finder, examples) if options.tolerance and examples else None
    if allowance:
        whole, lossy = rewriting.improve(whole, rewriting.lossy_rules(device), finder, finals, allowance.admits)
        rewrites += lossy
    problems = whole.problems() + [whole.problem(body, lossy=True) for body in whole.uses if allowance]
    finder.predict(problems)
    final = finals.price(whole.plan(finder.programs(whole.problems()))) if options.budget else 0
    if options.budget:
        uses = {problem: whole.uses[problem.body] for problem in problems}
        finder.measure(uses, options.budget, options.cluster, kept_back=final)
    chosen = allowance.programs(whole) if allowance else finder.programs(whole.problems())
    plan = whole.plan(chosen)
    plan, timeline = gpu_launches.forecast(plan, device) if device.gpu else (plan, launches.forecast(plan, device))
    if timeline:
        rivals = [(whole, replace(plan, megakernel=fused)) for fused in (False, True)]
        timeline = replace(timeline, measured=finals.seconds(plan_key(plan), (lambda: rivals) if final else None))
    plan = replace(plan, megakernel=timeline is not None and timeline.wins)
    if device.gpu and not plan.megakernel:
        timeline = None  # Its kernels are launched apart, and not with barriers between them.
    error = allowance.error if allowance else None
    return CompiledGraph(plan, summarise(device, plan, whole.regions, chosen, error, timeline, rewrites))
