"""The way of a graph: into regions, through the search, and out as a plan."""

from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from satura.cost.device import Device, host
from satura.ir.nodes import Graph
from satura.ir.verify import verify
from satura.options import Options
from satura.report import report
from satura.rewrite.regions import Region, partition
from satura.runtime.executable import Executable
from satura.runtime.plan import Plan, compile_program, link
from satura.runtime.toolchain import require_compiler
from satura.search.measured import improve
from satura.search.modelled import Search
from satura.search.outcome import Outcome


@dataclass(frozen=True)
class CompiledGraph:
    """Native code for a graph, for any values of its frozen inputs."""

    plan: Plan
    device: Device
    regions: list[Region]
    outcomes: dict[Graph, Outcome]  # for each distinct body

    def bind(self, frozen: Mapping[int, NDArray[Any]]) -> Executable:
        """Fold and pack the frozen inputs, given by position as dense arrays. Some may be read again in each call."""
        return Executable(self.plan, frozen, self.device.cores)

    def explain(self) -> str:
        return report(self.plan, self.device, self.regions, self.outcomes)


def compile_graph(graph: Graph, options: Options) -> CompiledGraph:
    verify(graph)
    require_compiler()
    device = host()
    regions, outputs = partition(graph)
    weights = sum(x.size * x.dtype.itemsize for x in graph.inputs if x.frozen)
    uses = Counter(region.body for region in regions if not region.fixed)
    # The C compiler works on one region while the next is searched.
    with ThreadPoolExecutor(max(1, device.cores - 1)) as pool:
        pending = []
        for body in dict.fromkeys(region.body for region in regions):
            search = Search(body, device, weights)
            best = search.run()
            pending.append((search, best, pool.submit(compile_program, best.program, len(body.inputs + body.outputs))))
        searches = {
            search: Outcome(best, binary.result(), uses[search.region], search.space.growth, len(search.seen))
            for search, best, binary in pending
        }
    if options.budget:
        improve(searches, options.budget)
    outcomes = {search.region: outcome for search, outcome in searches.items()}
    plan = link(graph.inputs, outputs, [(region, outcomes[region.body].binary) for region in regions])
    return CompiledGraph(plan, device, regions, outcomes)
