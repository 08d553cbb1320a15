"""Spends a tolerance on the lossy alternatives that buy the most time with it.

Errors of different products are about independent, so their squares add. Each step's price is raised by its share of
that sum, times a rate, and the rate is the least at which the cheapest cover is expected within the tolerance.
"""

from collections.abc import Callable, Mapping, Sequence
from math import isfinite

from satura.egraph.graphs import Step, Swap
from satura.search.graph.alternatives import Alternative, Alternatives, Program
from satura.search.graph.budget import Budget
from satura.search.graph.error_budget import ErrorBudget
from satura.search.reports import PrecisionReport

Prices = Mapping[Step, float]
Group = tuple[Swap, ...]  # Their error is measured together, and shared evenly.

_ATTEMPTS = 6
_BISECTIONS = 20
_AIM = 0.9  # of the squared error that is left
_FREE_SPLITS, _PAID_SPLITS = 2, 12  # of groups: with any budget, and while enough of it is left
_LEAST_TIME_LEFT = 0.4


class Spending:
    def __init__(
        self, errors: ErrorBudget, alternatives: Alternatives, prices: Prices, cheapest: Callable[[Prices], list[Step]]
    ) -> None:
        self._errors, self._alternatives, self._prices, self._cheapest = errors, alternatives, prices, cheapest
        self._measured: dict[Group, float] = {}  # squared errors
        self._lossy: set[Step] = set()
        self._first = alternatives.round_start
        self.reports: list[PrecisionReport] = []

    def best(self, current: Program, offered: Sequence[Alternative], budget: Budget) -> Program:
        """The fastest program that has been run on the examples and has kept the tolerance."""
        self._lossy = {step for each in offered for step in each.new if step not in current.steps}
        origins = self._alternatives.origins
        exact = (x for x in self._prices if all(y.number < self._first for y in origins.get(x, ())))
        self._prices = {x: self._prices[x] for x in (*exact, *(x for x in self._prices if x in self._lossy))}
        room, splits = _AIM * self._errors.limit**2, 0
        for _ in range(_ATTEMPTS):
            cover = self._measured_cover(room, offered)
            while splits < _most_splits(budget) and self._split(cover, room):
                cover, splits = self._measured_cover(room, offered), splits + 1
            if self._lossy.isdisjoint(cover):
                break
            if self._errors.admits((program := self._alternatives.program(cover)).parts):
                self.reports = self._reports(cover)
                return program
            # These errors have added up to more than their squares do.
            excess = min(self._errors.limit / self._errors.error_of(program.parts), 0.95) ** 2
            room = _AIM * _total(cover, self._squares()) * excess or room / 4
        return current

    def _measured_cover(self, room: float, offered: Sequence[Alternative]) -> list[Step]:
        """An alternative is taken to be exact until a cover has it."""
        while True:
            cover = _within(room, self._prices, squares := self._squares(), self._cheapest)
            unknown = self._lossy.intersection(cover).difference(squares)
            if not (new := [x for x in offered if not unknown.isdisjoint(x.new)]):
                return cover
            for each in new:
                self._measure(tuple(each.swaps))

    def _measure(self, group: Group) -> None:
        exact = {step: price for step, price in self._prices.items() if step not in self._lossy}
        cover = self._cheapest(exact | {step: 0.0 for swap in group for step in swap.new})
        self._measured[group] = self._errors.error_of(self._alternatives.program(cover, as_it_is=True).parts) ** 2

    def _split(self, cover: Sequence[Step], room: float) -> bool:
        """Outliers are the fault of a few layers. Halve the group that would gain the most if its error were less."""
        taken = set(cover)

        def gain(group: Group) -> float:
            left_out = (swap for swap in group if not taken.issuperset(swap.new))
            return sum(
                sum(self._prices[x] for x in swap.old) - sum(self._prices[x] for x in swap.new) for swap in left_out
            )

        dear = [group for group, square in self._measured.items() if len(group) > 1 and square > room / 2]
        if not dear or gain(group := max(dear, key=gain)) <= 0:
            return False
        del self._measured[group]
        self._measure(group[: len(group) // 2])
        self._measure(group[len(group) // 2 :])
        return True

    def _squares(self) -> Prices:
        squares: dict[Step, float] = {}
        for group, square in self._measured.items():
            steps = [step for swap in group for step in swap.new if step in self._lossy]
            squares |= {step: max(square / len(steps), squares.get(step, 0.0)) for step in steps}
        return squares

    def _reports(self, cover: Sequence[Step]) -> list[PrecisionReport]:
        found, taken = {}, self._lossy.intersection(cover)
        for group, square in self._measured.items():
            steps = [step for swap in group for step in swap.new if step in self._lossy]
            latest = {
                x for step in steps for x in self._alternatives.origins[step] if x.is_place and x.number >= self._first
            }
            for origin in latest.intersection(
                x for step in taken.intersection(steps) for x in self._alternatives.origins[step]
            ):
                found[origin] = PrecisionReport(
                    origin.layers, origin.rules[-1], (square / len(latest)) ** 0.5, len(latest)
                )
        return [found[origin] for origin in sorted(found, key=lambda x: x.position)]


def _most_splits(budget: Budget) -> int:
    return _PAID_SPLITS if budget.left > _LEAST_TIME_LEFT * budget.seconds else _FREE_SPLITS


def _total(cover: Sequence[Step], squares: Prices) -> float:
    return sum(squares.get(step, 0.0) for step in cover)


def _within(room: float, prices: Prices, squares: Prices, cheapest: Callable[[Prices], list[Step]]) -> list[Step]:
    """The cheapest cover whose squared errors add up to at most `room`, by bisection of the rate's logarithm."""
    prices = {step: price for step, price in prices.items() if isfinite(squares.get(step, 0.0))}
    if _total(best := cheapest(prices), squares) <= room:
        return best
    best = cheapest({step: price for step, price in prices.items() if not squares.get(step)})
    # Equal layers would all change at one rate. These nudges let them go one by one.
    shares = {step: square * (1 + 0.05 * at / len(squares)) for at, (step, square) in enumerate(squares.items())}
    unit, low, high = sum(prices.values()) / (room or 1.0), -30.0, 30.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        cover = cheapest({step: price + unit * 2**middle * shares.get(step, 0.0) for step, price in prices.items()})
        if _total(cover, squares) <= room:
            best, high = cover, middle
        else:
            low = middle
    return best
