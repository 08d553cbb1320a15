"""Decides for `compiler.pipeline` which lossy proposals and lossy programs keep a graph within the user's tolerance, by
running it on the example inputs."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from satura.ir.dtypes import Array
from satura.ir.graph.nodes import Graph, walk
from satura.search.graph.partitioned import Examples, PartitionedGraph
from satura.search.graph.regions import RegionSearch
from satura.search.outcome import Outcome

_ROUNDINGS = 64  # units in the last place of the narrowest type, which a stable program is taken to stay within


class ErrorBudget:
    """Measures error against the graph with no lossy rule. Part of the tolerance is left for that one's rounding."""

    def __init__(
        self,
        tolerance: float,
        stable: PartitionedGraph,
        regions: RegionSearch,
        examples: Examples,
        further: Sequence[Mapping[int, Array]] = (),
    ) -> None:
        self._stable, self._regions, self._examples, self._further = stable, regions, examples, further
        floats = {node.dtype for node in walk(stable.graph.outputs) if node.dtype.is_float}
        rounding = _ROUNDINGS * max((float(np.spacing(dtype.numpy.type(1))) for dtype in floats), default=0)
        self._errors: dict[PartitionedGraph, float] = {}
        self.limit = tolerance - min(max(rounding, tolerance / 10), tolerance / 2)
        self.error: float | None = None  # of the last graph that was within the limit

    def error_of(self, graph: PartitionedGraph, programs: Mapping[Graph, Outcome] | None = None) -> float:
        if programs is not None:
            return max(map(_relative_error, graph.results(self._examples, programs, self._further), self._exact))
        if graph not in self._errors:
            self._errors[graph] = self.error_of(graph, self._regions.stable_programs(graph))
        return self._errors[graph]

    def admits(self, graph: PartitionedGraph, programs: Mapping[Graph, Outcome] | None = None) -> bool:
        error = self.error_of(graph, programs)
        self.error = error if error <= self.limit else self.error
        return error <= self.limit

    def programs(self, graph: PartitionedGraph) -> dict[Graph, Outcome]:
        """An outcome for each region: lossy while the budget lasts, starting with the regions that gain the most."""
        chosen = self._regions.stable_programs(graph)
        lossy = self._regions.programs(graph.problem(body, lossy=True) for body in graph.uses)
        gains = {body: graph.uses[body] * _gain(chosen[body], outcome) for body, outcome in lossy.items()}
        for body in sorted((body for body in gains if gains[body] > 0), key=lambda body: -gains[body]):
            if self.admits(graph, attempt := chosen | {body: lossy[body]}):
                chosen = attempt
        return chosen

    @cached_property
    def _exact(self) -> list[Array]:
        return self._stable.results(self._examples, self._regions.stable_programs(self._stable), self._further)


def _gain(stable: Outcome, lossy: Outcome) -> float:
    before, after = stable.report.history.seconds, lossy.report.history.seconds
    return before - after if before and after else stable.report.predicted - lossy.report.predicted


def _relative_error(found: Any, exact: Any) -> float:
    """Infinite if an element that is not finite has changed at all."""
    found, exact = np.asarray(found, np.float64), np.asarray(exact, np.float64)
    finite = np.isfinite(exact)
    if not np.array_equal(found[~finite], exact[~finite], equal_nan=True) or not np.isfinite(found[finite]).all():
        return np.inf
    distance, size = np.linalg.norm(found[finite] - exact[finite]), np.linalg.norm(exact[finite])
    return float(distance / size) if size else np.inf if distance else 0.0
