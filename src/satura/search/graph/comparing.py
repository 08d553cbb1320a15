"""Weighs two partitions of one program against each other, by the model and by the clock."""

from collections.abc import Sequence
from math import inf

from satura.search.cache.keys import digest, region_key
from satura.search.graph.end_to_end import EndToEndTimer
from satura.search.graph.partitioned import PartitionedGraph
from satura.search.graph.regions import RegionSearch, Uses

Pair = tuple[float, float]

_CUTOFF = 1.1  # A change that is predicted this many times slower is not timed.
_VISIBLE = 0.05  # A change to a smaller share of a call would be lost in the noise of timing it.
# More search seldom overturns a lead of this factor. On a GPU, first plans are too far from the best to tell.
_CLEAR_AT_FIRST, _CLEAR_ONCE_SEARCHED = 1.25, 1.08


def key_of(*sides: Uses) -> str:
    return digest(repr([[(region_key(problem), count) for problem, count in side.items()] for side in sides]))


def remembered(key: str, regions: RegionSearch) -> tuple[list[float] | None, str]:
    """Predictions that an earlier compilation decided by, and the label under which to keep new ones.

    The memo keeps them since tuning changes a region's prediction. Those that no budget has paid for do not bind a
    compilation that has one.
    """
    labels = [f"predicted {key}", *([] if regions.budget.seconds else [f"sketched {key}"])]
    return next(filter(None, map(regions.memo.seconds, labels)), None), labels[-1]


def search_until_clear(rivals: Sequence[tuple[Uses, Uses]], regions: RegionSearch, call: float) -> None:
    """Search both sides of each pair until one of them is clearly ahead, or has had the effort that it earns."""
    for paid, lead in ((False, inf if regions.device.gpu else _CLEAR_AT_FIRST), (True, _CLEAR_ONCE_SEARCHED)):
        seconds = [sorted(map(regions.sketch, pair)) for pair in rivals]
        rivals = [pair for pair, (less, more) in zip(rivals, seconds, strict=True) if more <= lead * less]
        regions.improve({x: count for pair in rivals for side in pair for x, count in side.items()}, call, paid)


def predicted(current: PartitionedGraph, proposed: PartitionedGraph, regions: RegionSearch) -> Pair:
    """For each graph, the seconds of the regions that the other lacks."""
    known, label = remembered(key_of(current.problem_uses(), proposed.problem_uses()), regions)
    if known:
        return known[0], known[1]
    old, new = _lacking(current, proposed), _lacking(proposed, current)
    search_until_clear([(old, new)], regions, regions.sketch(current.problem_uses()))
    seconds = regions.sketch(old), regions.sketch(new)
    regions.memo.put_seconds(label, seconds)
    return seconds


def _lacking(graph: PartitionedGraph, other: PartitionedGraph) -> Uses:
    return {graph.problem(body): count for body, count in (graph.uses - other.uses).items()}


def is_worth_timing(seconds: Pair, current: PartitionedGraph, regions: RegionSearch, timer: EndToEndTimer) -> bool:
    """Whether the clock might overrule a prediction, and some of the budget is left for that."""
    call = regions.sketch(current.problem_uses())
    is_open = seconds[1] < _CUTOFF * seconds[0] and seconds[0] > _VISIBLE * call
    return is_open and bool(timer.price(call, current.weights))


def timed(key: str, both: Sequence[PartitionedGraph], regions: RegionSearch, timer: EndToEndTimer) -> Pair | None:
    """The measured seconds of two graphs, unless building them would outlast the budget."""
    call = min(regions.sketch(x.problem_uses()) for x in both)
    builds = sum(map(regions.lacks, {problem for x in both for problem in x.problems()}))
    if not timer.price(call, both[0].weights, builds):
        return timer.seconds(key, None)
    return timer.seconds(key, lambda: [(x, x.plan(regions.stable_programs(x))) for x in both])
