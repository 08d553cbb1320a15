"""Tries the proposals of `satura.rewrites` on a graph for `compiler.pipeline`, and keeps those that make it faster."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

from satura.errors import UnsupportedError
from satura.ir.sizes import guarding
from satura.rewrites import borders, layouts, linear, lossy, windows
from satura.rewrites.proposal import MatchContext, Proposal, Rule, rewritten
from satura.search.cache.keys import digest, region_key
from satura.search.graph.end_to_end import EndToEndTimer
from satura.search.graph.partitioned import PartitionedGraph
from satura.search.graph.regions import RegionSearch
from satura.search.reports import RewriteReport
from satura.targets.device import Device
from satura.targets.host import instruction_set

# The rules that need no tolerance, in the order in which they are tried.
STABLE: tuple[Rule, ...] = (
    linear.add_products,
    linear.reassociate,
    linear.merge_products,
    windows.multiply_first,
    windows.dense_band,
    layouts.fold_innermost,
    borders.store_between,
)

_LEAST_WORK = 1 << 21  # multiply-adds. A smaller proposal is not worth the search of its new regions.
_CUTOFF = 1.1  # A proposal that is predicted this many times slower is not timed.
_MOST_TRIES = 12  # for each rule


def lossy_rules(device: Device) -> tuple[Rule, ...]:
    has_pairs = device.gpu is None and device.lanes == 16 and "avx512_bf16" in instruction_set()
    return (lossy.winograd, *[lossy.bfloat16_products] * has_pairs)


def improve(
    current: PartitionedGraph,
    rules: Sequence[Rule],
    regions: RegionSearch,
    timer: EndToEndTimer,
    is_accurate: Callable[[PartitionedGraph], bool] | None = None,
) -> tuple[PartitionedGraph, list[RewriteReport]]:
    """The graph after the proposals that pay, largest first. Lossy ones must also pass `is_accurate`."""
    taken = []
    for rule in rules:
        tried: set[Hashable] = set()
        while len(tried) < _MOST_TRIES and (group := _next_group(current, rule, tried)):
            replacements = {old: new for proposal in group for old, new in proposal.replacements.items()}
            proposed = PartitionedGraph(rewritten(current.graph, replacements), current.device, current.calls_in)
            with suppress(UnsupportedError):  # A GPU's limits may leave no program for one of the two.
                times = _compare(current, proposed, regions, timer)
                rewrite = RewriteReport(group[0].rules, len(replacements), is_accurate is not None, *times)
                if rewrite.wins and (is_accurate is None or is_accurate(proposed)):
                    current = proposed
                    taken.append(rewrite)
    return current, taken


def _compare(
    current: PartitionedGraph, proposed: PartitionedGraph, regions: RegionSearch, timer: EndToEndTimer
) -> tuple[tuple[float, float], tuple[float, float] | None]:
    """Both graphs' predicted and measured times. The memo keeps both, as tuning would change the prediction."""
    both = (current, proposed)
    key = digest(repr([[(region_key(x.problem(body)), n) for body, n in x.uses.items()] for x in both]))
    if known := regions.memo.pair(f"predicted {key}"):
        return known, timer.seconds(key, None)
    predicted = _predicted(current, proposed, regions), _predicted(proposed, current, regions)
    regions.memo.put_pair(f"predicted {key}", predicted)
    is_close = predicted[1] < _CUTOFF * predicted[0]
    if not (is_close and timer.has_time and timer.price(current.plan(regions.stable_programs(current)))):
        return predicted, timer.seconds(key, None)
    return predicted, timer.seconds(key, lambda: [(x, x.plan(regions.stable_programs(x))) for x in both])


def _next_group(current: PartitionedGraph, rule: Rule, tried: set[Hashable]) -> list[Proposal]:
    """The rule's proposals of one kind, which are tried together: the untried kind with the most work."""
    context = MatchContext(current.graph, frozenset(x for region in current.regions for x in region.outputs))
    groups: dict[Hashable, list[Proposal]] = defaultdict(list)
    with guarding() as guards:
        for proposal in rule(context):
            groups[proposal.rules, proposal.kind].append(proposal)
    work = {key: sum(x.work for x in group) for key, group in groups.items() if key not in tried}
    # A rule that added a guard would narrow the sizes that the plan serves.
    if guards or max(work.values(), default=0) < _LEAST_WORK:
        return []
    tried.add(key := max(work, key=work.__getitem__))
    return groups[key]


def _predicted(graph: PartitionedGraph, other: PartitionedGraph, regions: RegionSearch) -> float:
    """The predicted seconds of the regions that `other` lacks."""
    own = {graph.problem(body): count for body, count in (graph.uses - other.uses).items()}
    regions.predict(own, build=False)
    return sum(count * regions.outcomes[problem].report.predicted for problem, count in own.items())
