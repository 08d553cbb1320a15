"""Spends a tolerance on the lossy alternatives that buy the most time with it.

Errors of different products are about independent, so their squares add. Each step's price is raised by its share of
that sum, times a rate, and the rate is the least at which the cheapest cover is expected within the tolerance.
"""

from collections.abc import Callable, Mapping, Sequence
from math import inf, isfinite

from satura.egraph.graphs import Step
from satura.search.graph.alternatives import Alternative, Program
from satura.search.graph.error_budget import ErrorBudget

Prices = Mapping[Step, float]

_ATTEMPTS = 6
_BISECTIONS = 24
_AIM = 0.9  # of the squared error that is left


def spend(
    budget: ErrorBudget,
    current: Program,
    offered: Sequence[Alternative],
    prices: Prices,
    cheapest: Callable[[Prices], list[Step]],
    program_of: Callable[[Sequence[Step]], Program],
) -> Program:
    """The fastest program that has been run on the examples and has kept the tolerance."""
    lossy = {step for each in offered for step in each.new}
    exact = {step: price for step, price in prices.items() if step not in lossy}
    squares: dict[Step, float] = {}

    def measure(each: Alternative) -> None:
        alone = program_of(cheapest(exact | dict.fromkeys(each.new, 0.0)))
        square = budget.error_of(alone.parts) ** 2 / len(each.new)
        squares.update({step: max(square, squares.get(step, 0.0)) for step in each.new})

    cover, room = cheapest(prices), _AIM * budget.limit**2
    for _ in range(_ATTEMPTS):
        if (program := program_of(cover)) is current or budget.admits(program.parts):
            return program
        expected = _total(cover, squares) if squares else inf
        if expected <= room:  # These errors have added up to more than their squares do.
            room = _AIM * expected * min(budget.limit / budget.error_of(program.parts), 0.95) ** 2 or room / 4
        while True:
            cover = _within(room, prices, squares, cheapest)
            unknown = set(cover) - squares.keys()
            if not (new := [x for x in offered if not unknown.isdisjoint(x.new)]):
                break
            for each in new:
                measure(each)
    return current


def _total(cover: Sequence[Step], squares: Prices) -> float:
    return sum(squares.get(step, 0.0) for step in cover)


def _within(room: float, prices: Prices, squares: Prices, cheapest: Callable[[Prices], list[Step]]) -> list[Step]:
    """The cheapest cover whose squared errors add up to at most `room`, by bisection of the rate's logarithm."""
    prices = {step: price for step, price in prices.items() if isfinite(squares.get(step, 0.0))}
    if _total(best := cheapest(prices), squares) <= room:
        return best
    best = cheapest({step: price for step, price in prices.items() if not squares.get(step)})
    unit, low, high = sum(prices.values()) / (room or 1.0), -30.0, 30.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        cover = cheapest({step: price + unit * 2**middle * squares.get(step, 0.0) for step, price in prices.items()})
        if _total(cover, squares) <= room:
            best, high = cover, middle
        else:
            low = middle
    return best
