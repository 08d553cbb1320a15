"""The error budget: which regions may use their lossy programs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from satura.ir.nodes import Graph
from satura.search.outcome import Outcome


def admit(
    stable: Mapping[Graph, Outcome],
    lossy: Mapping[Graph, Outcome],
    uses: Mapping[Graph, int],
    run: Callable[[Mapping[Graph, Outcome]], Sequence[Any]],
    tolerance: float,
) -> tuple[dict[Graph, Outcome], float | None]:
    """A program for each region, and the error of the whole graph if any is lossy. `run` gives the example's outputs.

    The stable programs stand in for the exact result. Half of the tolerance is left for their own rounding.
    """
    gains = {body: uses[body] * _gain(stable[body], outcome) for body, outcome in lossy.items()}
    hopeful = sorted((body for body in gains if gains[body] > 0), key=lambda body: -gains[body])
    chosen, error = dict(stable), None
    exact = run(stable) if hopeful else ()
    for body in hopeful:
        trial = chosen | {body: lossy[body]}
        found = max(map(_relative_error, run(trial), exact))
        if found <= tolerance / 2:
            chosen, error = trial, found
    return chosen, error


def _gain(stable: Outcome, lossy: Outcome) -> float:
    before, after = stable.account.history.seconds, lossy.account.history.seconds
    return before - after if before and after else stable.account.predicted - lossy.account.predicted


def _relative_error(found: Any, exact: Any) -> float:
    """Infinite if an element that is not finite has changed at all."""
    found, exact = np.asarray(found, np.float64), np.asarray(exact, np.float64)
    finite = np.isfinite(exact)
    if not np.array_equal(found[~finite], exact[~finite], equal_nan=True) or not np.isfinite(found[finite]).all():
        return np.inf
    distance, size = np.linalg.norm(found[finite] - exact[finite]), np.linalg.norm(exact[finite])
    return float(distance / size) if size else np.inf if distance else 0.0
