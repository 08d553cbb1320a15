"""Chooses the chains of regions that `borders` weighs: by a rough price first, and then by the model's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import islice
from math import inf

from satura.cost.arithmetic import least_work
from satura.ir.graph.nodes import Graph, is_materialised, walk
from satura.partition.frames import frame_of
from satura.partition.naming import name_axes
from satura.partition.stages import Chain, chain_of, chains_ending, only_pads, streamed, with_chains
from satura.search.graph import comparing
from satura.search.graph.hand_overs import hand_overs, stored_seconds
from satura.search.graph.partitioned import PartitionedGraph
from satura.search.graph.regions import RegionSearch
from satura.search.modelled.staged_tiles import staged_work
from satura.search.reports import LEAST_GAIN
from satura.targets.device import Device

# These only bound the time of the search.
_LONGEST_CHAIN, _LEAST_TRIES, _TRIES_PER_SECOND = 12, 6, 0.5
_LEAST_GAIN, _LEAST_SHARE = 0.025, 0.004  # of the time of a chain's own regions, and of that of a call
_STREAMING_GAIN = 0.1  # of the time of a softmax and its products, about

Option = tuple[float, Chain]  # with the seconds that it gains


def worth_weighing(graph: PartitionedGraph, regions: RegionSearch) -> list[list[Chain]]:
    """The chains of the best cover, and then the others that were priced, which the clock may prefer. Equal chains, as
    of repeated layers, come together.

    Rough gains are optimistic. So those of the best cover give way to the model's, until it has only such.
    """
    call = regions.sketch(graph.problem_uses())
    options = [list(_promising(graph, at, regions)) for at in range(len(graph.regions))]
    priced: dict[Graph, list[Chain]] = {}
    tries = _LEAST_TRIES + _TRIES_PER_SECOND * regions.budget.seconds
    while True:
        cover, hopes = _cover(graph, options), defaultdict[Graph, float](float)
        for gain, chain in (x for x in cover if x[1].joined.body not in priced):
            hopes[chain.joined.body] += gain
        if not hopes:
            break
        # A padding in place costs no more search than the regions that it replaces.
        least = _LEAST_SHARE * call if sum(not _is_frame(x) for x in priced) < tries else inf
        body = max(hopes, key=lambda x: (not _is_frame(x), hopes[x]))
        if not _is_frame(body) and hopes[body] < least:
            options = [[x for x in own if _is_frame(y := x[1].joined.body) or y not in hopes] for own in options]
            continue
        own = priced[body] = [chain for _, chain in cover if chain.joined.body == body]
        old, new = predicted(graph, graph.regrouped(partial(with_chains, chains=own)), regions)
        gain = (margin(body) * old - new) / len(own)
        options = [[(gain if x.joined.body == body else rough, x) for rough, x in each] for each in options]
    best: dict[Graph, list[Chain]] = {}
    for _, chain in _cover(graph, [[x for x in each if x[1].joined.body in priced] for each in options]):
        best.setdefault(chain.joined.body, []).append(chain)
    return [*best.values(), *(own for body, own in priced.items() if body not in best and regions.budget.seconds)]


def _cover(graph: PartitionedGraph, options: Sequence[Sequence[Option]]) -> list[Option]:
    """The chains that gain the most together, from those that end in each region."""
    ends = {region.outputs: at for at, region in enumerate(graph.regions)}
    # For the regions up to each one: the most that chains among them gain, and those chains.
    best: list[tuple[float, list[Option]]] = [(0.0, [])]
    for own in options:
        found = [best[-1]]
        for gain, chain in own:
            before, chosen = best[ends[chain.members[0].outputs]]
            found.append((before + gain, [*chosen, (gain, chain)]))
        best.append(max(found, key=lambda each: each[0]))
    return best[-1][1]


def _promising(graph: PartitionedGraph, at: int, regions: RegionSearch) -> Iterator[Option]:
    """Chains that end in one region, with the seconds that the tensors in between cost, less those that halos add."""
    device, traffic, saved, seconds = graph.device, 0.0, 0.0, 0.0
    for members in islice(chains_ending(graph.regions, at, graph.needed), _LONGEST_CHAIN):
        stored = sum(stored_seconds(x, device) for x in members[0].outputs)
        seconds += regions.sketch({graph.problem(members[0].body): 1})
        if len(members) > 1:
            # The copy of a padding goes too, once the region that makes its source has joined.
            paddings = (x for x in members[1:] if x.inputs == members[0].outputs and only_pads(x))
            traffic += stored
            saved += max(stored, regions.sketch({graph.problem(x.body): 1 for x in paddings}))
        # A region on its own saves no tensor, but may stop computing one again for each position that reads it.
        # To spare a copy takes only two.
        at_stake = {1: stored, 2: saved}.get(len(members), traffic)
        if chain := streamed(members):
            yield _STREAMING_GAIN * seconds, chain
            continue
        least = 0 if len(members) == 2 and only_pads(members[1]) else _LEAST_GAIN * seconds
        if at_stake > least and (chain := chain_of(members)):
            added = _work(chain.joined.body, device) - sum(_work(x.body, None) for x in members)
            gain = saved - added / (2 * device.lanes * device.cores * device.gigahertz * 1e9)
            if gain > least:
                yield gain, chain
            elif gain < 0 and len(members) > 2:
                return


@lru_cache(maxsize=1024)
def _work(body: Graph, device: Device | None) -> float:
    return staged_work(name_axes(body), device) if device else least_work(name_axes(body))


def predicted(old: PartitionedGraph, new: PartitionedGraph, regions: RegionSearch) -> comparing.Pair:
    """For the regions that differ, with the hand-overs that only the old ones have."""
    before, after = comparing.predicted(old, new, regions)
    return before + hand_overs(old) - hand_overs(new), after


def rule_of(body: Graph) -> str:
    return "halo" if _has_stages(body) else "pad-in-place" if _is_frame(body) else "one-pass"


@lru_cache(maxsize=1024)
def _is_frame(body: Graph) -> bool:
    return bool(frame_of(body)) and not _has_stages(body)


def margin(body: Graph) -> float:
    """A region that only writes elsewhere is the same to the model, which needs no allowance for its errors."""
    return 1 if _is_frame(body) else LEAST_GAIN


def _has_stages(body: Graph) -> bool:
    return any(map(is_materialised, walk(body.outputs)))
