"""The search over whole graphs: each kind of proposal is tried, and stays if its regions are predicted faster."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

from satura.cost.device import Device, instruction_set
from satura.errors import UnsupportedError
from satura.ir.sizes import guarding
from satura.rewrite.proposals import borders, layouts, linear, lossy, windows
from satura.rewrite.proposals.proposal import Proposal, Rule, Scene, rewritten
from satura.runtime.plan import Plan
from satura.search.account import Rewrite
from satura.search.finals import Finals
from satura.search.finder import Finder
from satura.search.keys import digest, region_key
from satura.search.whole import Whole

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
    whole: Whole,
    rules: Sequence[Rule],
    finder: Finder,
    finals: Finals,
    is_accurate: Callable[[Whole], bool] | None = None,
) -> tuple[Whole, list[Rewrite]]:
    """The graph after the proposals that pay, largest first. Lossy ones must also pass `is_accurate`."""
    taken = []
    for rule in rules:
        tried: set[Hashable] = set()
        while len(tried) < _MOST_TRIES and (group := _next_group(whole, rule, tried)):
            replacements = {old: new for proposal in group for old, new in proposal.replacements.items()}
            rival = Whole(rewritten(whole.graph, replacements), whole.device, whole.calls_in)
            with suppress(UnsupportedError):  # A GPU's limits may leave no program for one of the two.
                times = _compared(whole, rival, finder, finals)
                rewrite = Rewrite(group[0].rules, len(replacements), is_accurate is not None, *times)
                if rewrite.wins and (is_accurate is None or is_accurate(rival)):
                    whole = rival
                    taken.append(rewrite)
    return whole, taken


def _compared(
    whole: Whole, rival: Whole, finder: Finder, finals: Finals
) -> tuple[tuple[float, float], tuple[float, float] | None]:
    """Predicted and measured. Both are remembered, since tuning the winner changes what is predicted of it."""
    both = (whole, rival)
    key = digest(repr([[(region_key(x.problem(body)), n) for body, n in x.uses.items()] for x in both]))
    if known := finder.memo.pair(f"predicted {key}"):
        return known, finals.seconds(key, None)
    predicted = _seconds(whole, rival, finder), _seconds(rival, whole, finder)
    finder.memo.put_pair(f"predicted {key}", predicted)

    def planned(x: Whole) -> tuple[Whole, Plan]:
        finder.predict(x.problems())
        return x, x.plan(finder.programs(x.problems()))

    is_open = predicted[1] < _HOPE * predicted[0] and finals.has_time and finals.price(planned(whole)[1])
    return predicted, finals.seconds(key, (lambda: list(map(planned, both))) if is_open else None)


def _next_group(whole: Whole, rule: Rule, tried: set[Hashable]) -> list[Proposal]:
    scene = Scene(whole.graph, frozenset(x for region in whole.regions for x in region.outputs))
    groups: dict[Hashable, list[Proposal]] = defaultdict(list)
    with guarding() as guards:
        for proposal in rule(scene):
            groups[proposal.rules, proposal.kind].append(proposal)
    work = {key: sum(x.work for x in group) for key, group in groups.items() if key not in tried}
    # A rule that had to ask about a symbolic size would narrow what the plan serves.
    if guards or max(work.values(), default=0) < _LEAST_WORK:
        return []
    tried.add(key := max(work, key=work.__getitem__))
    return groups[key]


def _seconds(whole: Whole, other: Whole, finder: Finder) -> float:
    """Of the regions that `other` lacks."""
    own = {whole.problem(body): count for body, count in (whole.uses - other.uses).items()}
    finder.predict(own)
    return sum(count * finder.outcomes[problem].account.predicted for problem, count in own.items())
