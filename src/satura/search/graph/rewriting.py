"""The search over whole graphs: each kind of proposal is tried, and stays if its regions are predicted faster."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

from satura.errors import UnsupportedError
from satura.ir.sizes import guarding
from satura.plan.plan import Plan
from satura.rewrites import borders, layouts, linear, lossy, windows
from satura.rewrites.proposal import MatchContext, Proposal, Rule, rewritten
from satura.search.cache.keys import digest, region_key
from satura.search.graph.end_to_end import EndToEndTimer
from satura.search.graph.partitioned import PartitionedGraph
from satura.search.graph.regions import RegionSearch
from satura.search.reports import RewriteReport
from satura.targets.device import Device
from satura.targets.host import instruction_set

STABLE: tuple[Rule, ...] = (
    linear.add_products,
    linear.reassociate,
    linear.merge_products,
    windows.multiply_first,
    windows.dense_band,
    layouts.fold_innermost,
    borders.store_between,
)

_LEAST_WORK = 1 << 21  # multiply-adds. Less is not worth the search of more regions.
_HOPE = 1.1  # A rival that is predicted this much slower is not timed.
_MOST_TRIES = 12  # for each rule


def lossy_rules(device: Device) -> tuple[Rule, ...]:
    has_pairs = device.gpu is None and device.lanes == 16 and "avx512_bf16" in instruction_set()
    return (lossy.winograd, *[lossy.bfloat16_products] * has_pairs)


def improve(
    whole: PartitionedGraph,
    rules: Sequence[Rule],
    region_search: RegionSearch,
    end_to_end: EndToEndTimer,
    is_accurate: Callable[[PartitionedGraph], bool] | None = None,
) -> tuple[PartitionedGraph, list[RewriteReport]]:
    """The graph after the proposals that pay, largest first. Lossy ones must also pass `is_accurate`."""
    taken = []
    for rule in rules:
        tried: set[Hashable] = set()
        while len(tried) < _MOST_TRIES and (group := _next_group(whole, rule, tried)):
            replacements = {old: new for proposal in group for old, new in proposal.replacements.items()}
            rival = PartitionedGraph(rewritten(whole.graph, replacements), whole.device, whole.calls_in)
            with suppress(UnsupportedError):  # A GPU's limits may leave no program for one of the two.
                times = _compared(whole, rival, region_search, end_to_end)
                rewrite = RewriteReport(group[0].rules, len(replacements), is_accurate is not None, *times)
                if rewrite.wins and (is_accurate is None or is_accurate(rival)):
                    whole = rival
                    taken.append(rewrite)
    return whole, taken


def _compared(
    whole: PartitionedGraph, rival: PartitionedGraph, region_search: RegionSearch, end_to_end: EndToEndTimer
) -> tuple[tuple[float, float], tuple[float, float] | None]:
    """Predicted and measured. Both are remembered, since tuning the winner changes what is predicted of it."""
    both = (whole, rival)
    key = digest(repr([[(region_key(x.problem(body)), n) for body, n in x.uses.items()] for x in both]))
    if known := region_search.memo.pair(f"predicted {key}"):
        return known, end_to_end.seconds(key, None)
    predicted = _seconds(whole, rival, region_search), _seconds(rival, whole, region_search)
    region_search.memo.put_pair(f"predicted {key}", predicted)

    def planned(x: PartitionedGraph) -> tuple[PartitionedGraph, Plan]:
        region_search.predict(x.problems())
        return x, x.plan(region_search.programs(x.problems()))

    is_open = predicted[1] < _HOPE * predicted[0] and end_to_end.has_time and end_to_end.price(planned(whole)[1])
    return predicted, end_to_end.seconds(key, (lambda: list(map(planned, both))) if is_open else None)


def _next_group(whole: PartitionedGraph, rule: Rule, tried: set[Hashable]) -> list[Proposal]:
    context = MatchContext(whole.graph, frozenset(x for region in whole.regions for x in region.outputs))
    groups: dict[Hashable, list[Proposal]] = defaultdict(list)
    with guarding() as guards:
        for proposal in rule(context):
            groups[proposal.rules, proposal.kind].append(proposal)
    work = {key: sum(x.work for x in group) for key, group in groups.items() if key not in tried}
    # A rule that had to ask about a symbolic size would narrow what the plan serves.
    if guards or max(work.values(), default=0) < _LEAST_WORK:
        return []
    tried.add(key := max(work, key=work.__getitem__))
    return groups[key]


def _seconds(whole: PartitionedGraph, other: PartitionedGraph, region_search: RegionSearch) -> float:
    """Of the regions that `other` lacks."""
    own = {whole.problem(body): count for body, count in (whole.uses - other.uses).items()}
    region_search.predict(own)
    return sum(count * region_search.outcomes[problem].report.predicted for problem, count in own.items())
