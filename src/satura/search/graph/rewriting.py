"""Chooses among the rewrites of a graph for `compiler.pipeline`. Each round adds alternatives to the graph's e-graph,
prices their regions, and extracts the cheapest program from all that is there. The next round matches on that one."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from math import inf

from satura.egraph.graphs import Step, Swap, swaps
from satura.errors import UnsupportedError
from satura.rewrites import (
    borders,
    dots,
    gathered_sums,
    grouping,
    layouts,
    linear,
    rounding,
    scans,
    scatters,
    separable,
    windows,
    winograd,
)
from satura.rewrites.proposal import MatchContext, Proposal, Rule
from satura.search.graph import bounds, comparing
from satura.search.graph.alternatives import Alternative, Alternatives, Program
from satura.search.graph.end_to_end import EndToEndTimer
from satura.search.graph.error_budget import ErrorBudget
from satura.search.graph.fusing import fusion_of
from satura.search.graph.partitioned import PartitionedGraph
from satura.search.graph.regions import RegionSearch, Uses
from satura.search.graph.spending import Prices, Spending
from satura.search.problem import Problem
from satura.search.reports import LEAST_GAIN, PrecisionReport, RewriteReport, is_clear

# The rules that need no tolerance. Their order does not matter.
STABLE: tuple[Rule, ...] = (
    grouping.group_rows,
    gathered_sums.gather_first,
    linear.add_products,
    linear.reassociate,
    linear.merge_products,
    windows.multiply_first,
    windows.dense_band,
    layouts.fold_innermost,
    separable.split_window,
    separable.gather_late,
    scans.scan_in_order,
    layouts.gather_rows,
    borders.store_between,
    borders.store_whole,
    scatters.private_copies,
    dots.narrow_products,
)
LOSSY: tuple[Rule, ...] = (winograd.winograd, rounding.round_factors)

_ROUNDS = 3
_MORE_WORK = 1.5  # On a GPU, an alternative whose rough work is this many times as much is not searched.
_DEAR_COPIES = 8  # times their rough price, if changes of layout turn out to cost more than that


class Rewriter:
    def __init__(self, parts: PartitionedGraph, regions: RegionSearch, timer: EndToEndTimer) -> None:
        self._regions, self._timer = regions, timer
        self._alternatives = Alternatives(parts)
        self._current = self._alternatives.first
        self._viable = dict.fromkeys(self._current.steps)  # the steps that have been searched, and may be chosen
        self._programs: dict[frozenset[Step], Program] = {}
        self._measured: dict[tuple[str, ...], comparing.Pair] = {}
        self._discounts: dict[Step, float] = {}  # the share of a step's price that is left of it in a chain
        self._lossy: set[tuple[str, ...]] = set()
        self.precisions: list[PrecisionReport] = []

    def improve(self, rules: Sequence[Rule], errors: ErrorBudget | None = None) -> PartitionedGraph:
        """The best graph that these rules lead to. Lossy rules need `errors`, and get a single round."""
        for _ in range(1 if errors else _ROUNDS):
            if not (
                offered := self._alternatives.grow(
                    self._current, rules, errors.limit if errors else None, self._is_hopeful
                )
            ):
                break
            prices = self._prices(offered)
            offered = [x for x in offered if all(step in prices for step in x.new)]
            # The model errs between regions, so a change has to be predicted clearly faster.
            prices = {x: price / (1 if x in self._current.steps else LEAST_GAIN) for x, price in prices.items()}
            prices = self._corrected(prices, offered)
            if errors:
                self._lossy.update(x.rules for x in offered)
                spending = Spending(errors, self._alternatives, prices, self._cover)
                best = spending.best(self._current, offered, self._regions.budget)
                self.precisions = spending.reports
            else:
                best = self._best(prices, offered)
            if best.steps.keys() == self._current.steps.keys():
                break
            self._current = best
            self._viable |= dict.fromkeys(best.steps)
        return self._current.parts

    def _problem(self, step: Step) -> Problem:
        return self._current.parts.problem(step.region.body)

    def _uses(self, steps: Iterable[Step]) -> Uses:
        uses: Counter[Problem] = Counter()
        for step in steps:
            uses[self._problem(step)] += self._alternatives.turns[step]
        return uses

    def _prices(self, offered: Sequence[Alternative]) -> Prices:
        """The predicted seconds of each step that may be chosen."""
        steps = [*self._viable, *(step for x in offered for step in x.new)]
        every = self._uses(steps)
        seconds, label = comparing.remembered(comparing.key_of(every), self._regions)
        if not seconds:
            searched = self._uses([*self._viable, *(step for x in self._searched(offered) for step in x.new)])
            seconds = [self._regions.sketch({x: 1}) if x in searched else inf for x in every]
            self._regions.memo.put_seconds(label, seconds)
        each = dict(zip(every, seconds, strict=True))
        self._viable = dict.fromkeys(x for x in steps if each[self._problem(x)] < inf)
        prices = {x: each[self._problem(x)] * self._alternatives.turns[x] for x in self._viable}
        for fusion in filter(None, (fusion_of(swap, self._regions.device) for x in offered for swap in x.swaps)):
            if (apart := sum(prices.get(x, inf) for x in fusion.steps)) < inf:
                share = self._regions.sketch({self._current.parts.problem(fusion.body): 1}) / apart
                self._discounts |= dict.fromkeys(fusion.steps, min(share, 1))
        return {x: price * self._discounts.get(x, 1) for x, price in prices.items()}

    def _searched(self, offered: Sequence[Alternative]) -> list[Alternative]:
        """Those that the bounds leave a chance, and that fit the device. Close rivals are searched further."""
        regions, rivals = self._regions, {}
        hopeful = [x for x in offered if any(map(self._may_pay, x.swaps))]
        with suppress(UnsupportedError):  # All at once, for all cores to have work.
            regions.sketch(self._uses(step for x in hopeful for step in x.new))
        for each in hopeful:
            with suppress(UnsupportedError):  # A GPU's limits may leave no program for a region.
                regions.sketch(new := self._uses(each.new))
                rivals[each] = self._uses(each.old), new
        comparing.search_until_clear(list(rivals.values()), regions, regions.sketch(self._uses(self._current.steps)))
        return list(rivals)

    def _is_hopeful(self, proposals: Sequence[Proposal], context: MatchContext, steps: Collection[Step]) -> bool:
        """A first bound, which spares the partitioning of a whole graph."""
        if (device := self._regions.device).gpu:
            return True
        least = bounds.least_seconds(bounds.added_work(proposals, context), device)
        return least < self._regions.sketch(self._uses(steps))

    def _may_pay(self, swap: Swap) -> bool:
        old, new = self._uses(swap.old), self._uses(swap.new)
        before, after = (
            sum(n * bounds.rough_work(x.body, self._regions.device) for x, n in side.items()) for side in (old, new)
        )
        if self._regions.device.gpu:  # Matrix instructions do more than the bound allows for.
            return after < _MORE_WORK * before
        if fusion := fusion_of(swap, self._regions.device):
            spared = sum(bounds.rough_work(x.region.body, self._regions.device) for x in fusion.steps)
            after += min(bounds.rough_work(fusion.body, self._regions.device) - spared, 0)
        return after < before or bounds.least_seconds(after, self._regions.device) < self._regions.sketch(old)

    def _cover(self, prices: Prices, copies: float = 1) -> list[Step]:
        needed, device = self._current.parts.roots, self._regions.device
        cover = self._alternatives.space.cheapest(prices, needed, lambda x: copies * bounds.copying_seconds(x, device))
        return list(self._current.steps) if cover is None else cover

    def _program(self, cover: Sequence[Step]) -> Program:
        if (key := frozenset(cover)) == self._current.steps.keys():
            return self._current
        if key not in self._programs:
            self._programs[key] = self._alternatives.program(cover)
        return self._programs[key]

    def _best(self, prices: Prices, offered: Sequence[Alternative]) -> Program:
        """The cheapest program, if it is still ahead once its changes of layout have regions with real prices."""
        for copies in (1, _DEAR_COPIES):
            program = self._program(cover := self._cover(prices, copies))
            if program.steps.keys() == set(cover) or any(x.rules in self._measured for x in offered):
                return program
            with suppress(UnsupportedError):
                before, after = comparing.predicted(self._current.parts, program.parts, self._regions)
                if after < before:
                    return program
        return self._current

    def _corrected(self, prices: Prices, offered: Sequence[Alternative]) -> Prices:
        """Time the cheapest program with and without each open alternative. Where the clock contradicts the model,
        the prices are changed to agree with it."""
        seconds = {x: (sum(prices[y] for y in x.old), LEAST_GAIN * sum(prices[y] for y in x.new)) for x in offered}
        cover, regions, timer = self._cover(prices), self._regions, self._timer
        for each in sorted(offered, key=lambda x: -seconds[x][0]):
            new = set(each.new)
            is_taken = not new.isdisjoint(cover)
            key = comparing.key_of(*map(self._uses, (self._current.steps, each.old, each.new)))
            flipped = {x: 0.0 if x in new else price for x, price in prices.items() if not (is_taken and x in new)}
            measured = timer.seconds(key, None)
            if not measured and comparing.is_worth_timing(seconds[each], self._current.parts, regions, timer):
                with suppress(UnsupportedError):
                    both = [self._program(x).parts for x in (cover, self._cover(flipped))]
                    if both[0] is not both[1]:
                        measured = comparing.timed(key, both[::-1] if is_taken else both, regions, timer)
            if measured:
                self._measured[each.rules] = measured
                if is_clear(measured) and (measured[1] < measured[0]) != is_taken:
                    prices, cover = flipped, self._cover(flipped)
        return prices

    def reports(self) -> list[RewriteReport]:
        """What differs between the first program and the chosen one, by the rules that led there."""
        first, origins = self._alternatives.first, self._alternatives.origins
        groups: dict[tuple[tuple[str, ...], ...], tuple[list[Step], list[Step], set[int]]]
        groups = defaultdict(lambda: ([], [], set()))
        for swap in swaps(first.steps, self._current.steps):
            if own := sorted({x for step in swap.new for x in origins[step]}):
                old, new, places = groups[tuple(dict.fromkeys(x.rules for x in own))]
                old += swap.old
                new += swap.new
                places.update(x.number for x in own if x.is_place and x.rules == own[-1].rules)
        return [self._report(led, *sides) for led, sides in groups.items()]

    def _report(
        self, led: Sequence[tuple[str, ...]], old: list[Step], new: list[Step], places: set[int]
    ) -> RewriteReport:
        rules = tuple(dict.fromkeys(rule for each in led for rule in each))
        sides = self._uses(old), self._uses(new)
        seconds, label = comparing.remembered(comparing.key_of(*sides), self._regions)
        if not seconds:
            self._regions.memo.put_seconds(label, seconds := list(map(self._regions.sketch, sides)))
        lossy = tuple(rule for each in led if each in self._lossy for rule in each)
        predicted, measured = (seconds[0], seconds[1]), self._measured.get(led[-1])
        return RewriteReport(rules, max(len(places), 1), bool(lossy), predicted, measured, lossy)
