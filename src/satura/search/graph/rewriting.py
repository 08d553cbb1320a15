"""Tries the proposals of `satura.rewrites` on a graph for `compiler.pipeline`, and keeps those that make it faster."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from math import inf

from satura.errors import UnsupportedError
from satura.ir.sizes import guarding
from satura.rewrites import borders, dots, gathered_sums, grouping, layouts, linear, lossy, scatters, separable, windows
from satura.rewrites.proposal import MatchContext, Proposal, Rule, rewritten
from satura.search.cache.keys import digest, region_key
from satura.search.graph.end_to_end import EndToEndTimer
from satura.search.graph.partitioned import PartitionedGraph
from satura.search.graph.regions import RegionSearch
from satura.search.reports import RewriteReport

# The rules that need no tolerance, in the order in which they are tried.
STABLE: tuple[Rule, ...] = (
    grouping.group_rows,
    gathered_sums.gather_first,
    linear.add_products,
    linear.reassociate,
    linear.merge_products,
    windows.multiply_first,
    windows.dense_band,
    layouts.fold_innermost,
    separable.gather_late,
    layouts.gather_rows,
    borders.store_between,
    borders.store_whole,
    scatters.private_copies,
    dots.narrow_products,
)
LOSSY: tuple[Rule, ...] = (lossy.winograd, lossy.bfloat16_products)

LEAST_WORK = 1 << 21  # multiply-adds. A smaller proposal is not worth the search of its new regions.
_CUTOFF = 1.1  # A proposal that is predicted this many times slower is not timed.
_VISIBLE = 0.05  # A change to a smaller share of a call would be lost in the noise of timing it.
# More search seldom overturns a lead of this factor. On a GPU, first plans are too far from the best to tell.
_CLEAR_AT_FIRST, _CLEAR_ONCE_SEARCHED = 1.25, 1.08
_CORE_THREADS = 128  # that keep one core of a GPU busy
_MOST_TRIES = 12  # for each rule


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
                times = compare(current, proposed, regions, timer)
                rewrite = RewriteReport(group[0].rules, len(replacements), is_accurate is not None, *times)
                if rewrite.wins and (is_accurate is None or is_accurate(proposed)):
                    current = proposed
                    taken.append(rewrite)
    return current, taken


def compare(
    current: PartitionedGraph, proposed: PartitionedGraph, regions: RegionSearch, timer: EndToEndTimer
) -> tuple[tuple[float, float], tuple[float, float] | None]:
    """Both graphs' predicted and measured times. The memo keeps both, as tuning would change the prediction."""
    both = (current, proposed)
    key = digest(repr([[(region_key(x.problem(body)), n) for body, n in x.uses.items()] for x in both]))
    # A verdict that no budget has paid for does not bind a compilation that has one.
    labels = [f"predicted {key}", *([] if regions.budget.seconds else [f"sketched {key}"])]
    if known := next(filter(None, map(regions.memo.pair, labels)), None):
        return known, timer.seconds(key, None)
    call = regions.sketch(current.problem_uses())
    predicted = _predicted(current, proposed, regions, call)
    regions.memo.put_pair(labels[-1], predicted)
    if not (regions.budget.seconds and predicted[1] < _CUTOFF * predicted[0] and predicted[0] > _VISIBLE * call):
        return predicted, timer.seconds(key, None)
    regions.sketch(proposed.problem_uses())
    builds = sum(map(regions.lacks, {problem for x in both for problem in x.problems()}))
    if not timer.price(call, current.weights, builds):
        return predicted, timer.seconds(key, None)
    return predicted, timer.seconds(key, lambda: [(x, x.plan(regions.stable_programs(x))) for x in both])


def _next_group(current: PartitionedGraph, rule: Rule, tried: set[Hashable]) -> list[Proposal]:
    """The rule's proposals of one kind, which are tried together: the untried kind with the most work."""
    stored = frozenset(x for region in current.regions for x in region.outputs)
    read = frozenset(x for region in current.regions for x in region.inputs)
    workers = current.device.cores * (_CORE_THREADS if current.device.gpu else 1)
    context = MatchContext(current.graph, stored, workers, current.device.lanes, current.device.dots, read)
    groups: dict[Hashable, list[Proposal]] = defaultdict(list)
    with guarding() as guards:
        for proposal in rule(context):
            groups[proposal.rules, proposal.kind].append(proposal)
    work = {key: sum(x.work for x in group) for key, group in groups.items() if key not in tried}
    # A rule that added a guard would narrow the sizes that the plan serves.
    if guards or max(work.values(), default=0) < LEAST_WORK:
        return []
    tried.add(key := max(work, key=work.__getitem__))
    return groups[key]


def _predicted(
    current: PartitionedGraph, proposed: PartitionedGraph, regions: RegionSearch, call: float
) -> tuple[float, float]:
    """For each graph, the seconds of the regions that the other lacks. They are searched until one is clearly ahead."""
    old, new = (
        {graph.problem(body): count for body, count in (graph.uses - other.uses).items()}
        for graph, other in ((current, proposed), (proposed, current))
    )
    before, after = regions.sketch(old), regions.sketch(new)
    for paid, lead in ((False, inf if current.device.gpu else _CLEAR_AT_FIRST), (True, _CLEAR_ONCE_SEARCHED)):
        if max(before, after) > lead * min(before, after):
            break
        regions.improve(old | new, call, paid)
        before, after = regions.sketch(old), regions.sketch(new)
    return before, after
