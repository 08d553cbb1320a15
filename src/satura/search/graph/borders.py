"""Prices the borders between a graph's regions for `compiler.pipeline`, and drops those that do not pay."""

from functools import partial

from satura.ir.graph.nodes import Graph, walk
from satura.ir.sizes import hint
from satura.partition.joining import joinable, joined
from satura.partition.stages import Chain, with_chains
from satura.search.graph import comparing
from satura.search.graph.alternatives import LEAST_WORK
from satura.search.graph.chains import margin, predicted, rule_of, worth_weighing
from satura.search.graph.end_to_end import EndToEndTimer
from satura.search.graph.partitioned import PartitionedGraph
from satura.search.graph.regions import RegionSearch
from satura.search.reports import RewriteReport, is_faster


def improve(
    current: PartitionedGraph, regions: RegionSearch, timer: EndToEndTimer
) -> tuple[PartitionedGraph, list[RewriteReport]]:
    """It comes after the rewrites, since each of those partitions the graph anew. A GPU keeps its borders: it has too
    many cores for a task to each batch, and too little memory in a group for stages."""
    if current.device.gpu:
        return current, []
    joins: list[RewriteReport] = []
    for body in joinable(current.regions, current.device.cores):
        if max(hint(x.size) for x in walk(body.outputs)) >= LEAST_WORK:
            proposed = current.regrouped(partial(joined, bodies={body}))
            if report := _weighed(body, current, proposed, regions, timer):
                current, joins = proposed, [*joins, report]
    apart, taken = current, dict[Chain, RewriteReport]()
    for chains in worth_weighing(apart, regions):
        members = {x.outputs for chain in chains for x in chain.members}
        kept = {chain: x for chain, x in taken.items() if members.isdisjoint(y.outputs for y in chain.members)}
        proposed, body = apart.regrouped(partial(with_chains, chains=[*kept, *chains])), chains[0].joined.body
        if report := _weighed(body, current, proposed, regions, timer):
            current, taken = proposed, kept | dict.fromkeys(chains, report)
    return current, [*joins, *{x.joined.body: report for x, report in taken.items()}.values()]


def _weighed(
    body: Graph, old: PartitionedGraph, new: PartitionedGraph, regions: RegionSearch, timer: EndToEndTimer
) -> RewriteReport | None:
    """None unless the new graph, which has regions of this body, is the faster."""
    seconds = predicted(old, new, regions)
    measured = timer.seconds(key := comparing.key_of(old.problem_uses(), new.problem_uses()), None)
    if not measured and comparing.is_worth_timing(seconds, old, regions, timer):
        measured = comparing.timed(key, (old, new), regions, timer)
    wins = is_faster(seconds, measured, margin(body))
    return RewriteReport((rule_of(body),), new.uses[body], False, seconds, measured) if wins else None
