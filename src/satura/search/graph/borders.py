"""Prices the borders between a graph's regions for `compiler.pipeline`, and drops those that do not pay."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import islice

from satura.cost.arithmetic import least_work
from satura.cost.common import miss_rate
from satura.ir.graph.nodes import Graph, walk
from satura.ir.sizes import hint
from satura.partition.joining import joinable, joined
from satura.partition.naming import name_axes
from satura.partition.stages import Chain, chain_of, chains_ending, with_chains
from satura.search.graph import comparing
from satura.search.graph.alternatives import LEAST_WORK
from satura.search.graph.end_to_end import EndToEndTimer
from satura.search.graph.partitioned import PartitionedGraph, Regroup
from satura.search.graph.regions import RegionSearch
from satura.search.modelled.staged_tiles import staged_work
from satura.search.reports import RewriteReport
from satura.targets.device import Device

# These only bound the time of the search.
_LONGEST_CHAIN, _MOST_TRIES = 12, 8
_LEAST_GAIN, _LEAST_SHARE = 0.08, 0.004  # of the time of a chain's own regions, and of that of a call
_PASSES = 2.5  # over a stored tensor: its lines are fetched, written back, and read


def improve(
    current: PartitionedGraph, regions: RegionSearch, timer: EndToEndTimer
) -> tuple[PartitionedGraph, list[RewriteReport]]:
    """It comes after the rewrites, since each of those partitions the graph anew. A GPU keeps its borders: it has too
    many cores for a task to each batch, and too little memory in a group for stages."""
    taken = []
    for rule, proposals in (("one-pass", _joins), ("halo", _chains)) if not current.device.gpu else ():
        for body, regroup in proposals(current, regions):
            proposed = current.regrouped(regroup)
            predicted = comparing.predicted(current, proposed, regions)
            measured = timer.seconds(key := comparing.key_of(current.problem_uses(), proposed.problem_uses()), None)
            if not measured and comparing.is_worth_timing(predicted, current, regions, timer):
                measured = comparing.timed(key, (current, proposed), regions, timer)
            report = RewriteReport((rule,), proposed.uses[body], False, predicted, measured)
            if report.wins:
                current = proposed
                taken.append(report)
    return current, taken


def _joins(graph: PartitionedGraph, _: RegionSearch) -> Iterator[tuple[Graph, Regroup]]:
    for body in joinable(graph.regions, graph.device.cores):
        if max(hint(x.size) for x in walk(body.outputs)) >= LEAST_WORK:
            yield body, partial(joined, bodies={body})


def _chains(graph: PartitionedGraph, regions: RegionSearch) -> Iterator[tuple[Graph, Regroup]]:
    """The cover by chains with the largest rough gain. Equal chains, as of repeated layers, are decided together."""
    call = regions.sketch(graph.problem_uses())
    ends = {region.outputs: at for at, region in enumerate(graph.regions)}
    # For the regions up to each one: the most that chains among them gain, and those chains.
    best: list[tuple[float, list[tuple[float, Chain]]]] = [(0.0, [])]
    for at in range(len(graph.regions)):
        options = [best[-1]]
        for gain, chain in _promising(graph, at, regions):
            before, chosen = best[ends[chain.members[0].outputs]]
            options.append((before + gain, [*chosen, (gain, chain)]))
        best.append(max(options, key=lambda option: option[0]))
    gains: dict[Graph, float] = {}
    for gain, chain in best[-1][1]:
        gains[chain.joined.body] = gains.get(chain.joined.body, 0) + gain
    for body in sorted(gains, key=gains.__getitem__, reverse=True)[:_MOST_TRIES]:
        if gains[body] > _LEAST_SHARE * call:
            yield body, partial(with_chains, chains=[chain for _, chain in best[-1][1] if chain.joined.body == body])


def _promising(graph: PartitionedGraph, at: int, regions: RegionSearch) -> Iterator[tuple[float, Chain]]:
    """Chains that end in one region, with the seconds that the tensors in between cost, less those that halos add."""
    device, saved, seconds = graph.device, 0.0, 0.0
    for members in islice(chains_ending(graph.regions, at, graph.needed), _LONGEST_CHAIN):
        stored = sum(_stored_seconds(hint(x.size) * x.dtype.itemsize, device) for x in members[0].outputs)
        saved += stored * (len(members) > 1)
        seconds += regions.sketch({graph.problem(members[0].body): 1})
        # A region on its own saves no tensor, but may stop computing one again for each position that reads it.
        if (saved if len(members) > 1 else stored) > _LEAST_GAIN * seconds and (chain := chain_of(members)):
            added = _work(chain.joined.body, device) - sum(_work(x.body, None) for x in members)
            gain = saved - added / (2 * device.lanes * device.cores * device.gigahertz * 1e9)
            if gain > _LEAST_GAIN * seconds:
                yield gain, chain
            elif gain < 0 and len(members) > 2:
                return


@lru_cache(maxsize=1024)
def _work(body: Graph, device: Device | None) -> float:
    return staged_work(name_axes(body), device) if device else least_work(name_axes(body))


def _stored_seconds(nbytes: int, device: Device) -> float:
    """What it takes to write a tensor and to read it again, beyond the time that it would take within L2."""
    _, from_l3, from_memory = device.rates.per_byte
    per_byte = from_l3 * miss_rate(4 * nbytes, device.cores * device.caches[1])
    per_byte += from_memory * miss_rate(3 * nbytes, device.caches[2])
    return _PASSES * nbytes * per_byte / (device.cores * device.gigahertz * 1e9)
