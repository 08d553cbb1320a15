"""Finds an outcome for each `Problem`: in the memo, or else by the modelled search, and then by the measured one.
`compiler.pipeline` makes one `RegionSearch` for each compilation."""

import time
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from math import inf

from msgspec import structs

from satura.cost.gpu.model import predict
from satura.egraph.saturate import Limits
from satura.errors import UnsupportedError
from satura.ir.graph.nodes import Graph
from satura.ir.tiles.gpu.program import GpuProgram
from satura.plan.plan import Binary
from satura.search.backends import build_binary, can_be_timed, generate_source, register_counts
from satura.search.cache.memo import Memo
from satura.search.graph.partitioned import PartitionedGraph
from satura.search.measured.checker import Checker
from satura.search.measured.cluster import Cluster
from satura.search.measured.predefined import fault_in_region
from satura.search.measured.tuner import Tuner
from satura.search.modelled.evolution import Candidate, ModelledSearch
from satura.search.modelled.saved_choices import restore_choices
from satura.search.outcome import Outcome, outcome_of
from satura.search.problem import Problem
from satura.search.progress import Progress
from satura.search.reports import TimingHistory
from satura.targets.device import Device
from satura.targets.host import host

_LEAST_SECONDS = 0.5  # A region's share of the budget has to pay for its inputs and one batch.
_WORTH_TIMING = 1e-5  # seconds in a call
_WORTH_RESUMING = 1.5  # A region is searched further if its share is this many times what it has had.
_GRACE_SECONDS = 1.0
_RETRIES = 6
_UNDERRATED = 1.1  # If the true register counts make a program this much slower than the next, that is built too.
_UNCONFIRMED = (
    "no program for one region passed its check against the reference on random inputs, so the cost model's is kept; "
    "the region may be too ill-conditioned to check, but compare the results with your own"
)


class RegionSearch:
    def __init__(self, device: Device) -> None:
        self.device, self.memo, self.progress = device, Memo(device), Progress()
        self.outcomes: dict[Problem, Outcome] = {}
        self._searches: dict[Problem, ModelledSearch] = {}
        self._start = time.monotonic()

    def close(self) -> None:
        self.progress.close()
        self.memo.close()

    def predict(self, problems: Iterable[Problem]) -> None:
        """Give each problem an outcome without timing anything. A lossy one that has no lossy form gets none."""

        def finish(problem: Problem, best: Candidate) -> None:
            search, history = self._searches[problem], TimingHistory()
            while (ops := best.choices.form.ops) and (fault := fault_in_region(problem, best)):
                history = history.dropping(fault)
                search.forbid(ops)
                best = search.leaders()[0]
            best, binary = _build_best(problem, best, search)
            self.outcomes[problem] = outcome_of(search, best, binary, history)
            self.memo.put(problem, self.outcomes[problem])

        # The C compiler works on one region while the next is searched.
        with ThreadPoolExecutor(max(1, host().cores - 1)) as pool:
            pending = []
            for problem in (x for x in problems if x not in self.outcomes):
                if known := self.memo.get(problem):
                    self.outcomes[problem] = known
                elif best := self._search_by_model(problem):
                    pending.append(pool.submit(finish, problem, best))
                self.progress.advance()
            for future in pending:
                future.result()

    def programs(self, problems: Iterable[Problem]) -> dict[Graph, Outcome]:
        """The best known outcome for each problem that has one, by the body of its region."""
        return {problem.body: self.outcomes[problem] for problem in problems if problem in self.outcomes}

    def stable_programs(self, graph: PartitionedGraph) -> dict[Graph, Outcome]:
        """For every region its stable outcome, from the modelled search where none is known yet."""
        self.predict(graph.problems())
        return self.programs(graph.problems())

    def _search_by_model(self, problem: Problem) -> Candidate | None:
        search = ModelledSearch(problem.body, self.device, problem.weights, Limits(lossy=problem.lossy), problem.calls)
        self._searches[problem] = search
        seed, was_timed = self._seed(problem, search)
        # A program that won by timing on this hardware is better than any that the model could find.
        best = seed if seed and was_timed else search.run() if search.moves else None
        if best and best.seconds == inf and self.device.gpu:
            shapes = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in (*problem.body.inputs, *problem.body.outputs))
            limits = "shared memory, registers and loop turns"
            raise UnsupportedError(f"no program was found within {self.device.name}'s limits on {limits}, for {shapes}")
        return best

    def _seed(self, problem: Problem, search: ModelledSearch) -> tuple[Candidate | None, bool]:
        """Add to a search the winner from another version, compiler or machine. Says if it was timed on this one."""
        saved, was_timed = self.memo.seed(problem) or (None, False)
        if saved is None or problem.calls or (saved.config is None) != (self.device.gpu is None):
            return None, False
        choices = restore_choices(saved, search.moves, search.space.roots)
        seed = choices and search.evaluate(choices)
        return (seed, was_timed) if seed and seed.seconds < inf else (None, False)

    def measure(self, uses: Mapping[Problem, int], budget: float, cluster: str | None, kept_back: float = 0) -> None:
        """Spend `budget` seconds on the regions, in proportion to the time that each is predicted to take.

        The modelled search is paid from the budget too, but leaves at least half of it. `kept_back` seconds
        of it are for the caller.
        """
        costs = {x: uses[x] * outcome.report.predicted for x, outcome in self.outcomes.items() if x in uses}
        shares = {x: budget * cost / sum(costs.values()) for x, cost in costs.items() if cost >= _WORTH_TIMING}
        unsettled = (x for x in shares if not self.outcomes[x].settled)
        queue = [x for x in unsettled if shares[x] > _WORTH_RESUMING * self.outcomes[x].granted]
        if not queue or not can_be_timed(self.device):
            return
        queue.sort(key=lambda x: -shares[x])
        spent = min(time.monotonic() - self._start, budget / 2)
        end = time.monotonic() + budget - spent - kept_back
        self.progress.phase("timing candidates", "s", budget - spent)
        with closing(Cluster(cluster, self.device.target) if cluster else Checker()) as checker:
            try:
                for at, problem in enumerate(queue):
                    left = end - time.monotonic()
                    share = max(_LEAST_SECONDS, left * shares[problem] / sum(shares[x] for x in queue[at:]))
                    if left < min(_LEAST_SECONDS, budget / 4) or self._tune(problem, checker, share, end):
                        self._keep(problem, structs.replace(self.outcomes[problem], granted=shares[problem]))
            except KeyboardInterrupt:
                warnings.warn("the search was interrupted, and keeps the best that it has found", stacklevel=1)

    def _tune(self, problem: Problem, checker: Checker | Cluster, share: float, end: float) -> bool:
        """Search one region for `share` seconds, but not past `end`. False if its best program fails the check."""
        deadline, last_step = min(end, time.monotonic() + share), 0.0
        if problem not in self._searches:
            self._search_by_model(problem)
        tuner = Tuner(problem, self._searches.pop(problem), self.outcomes[problem], self.memo.timed(problem))
        while not tuner.is_over and (start := time.monotonic()) + last_step / 2 < deadline:
            timings = tuner.step(checker.run, checker.parallelism, end + _GRACE_SECONDS - start)
            if tuner.rejected:
                self.outcomes[problem] = tuner.outcome
                self.memo.forget(problem)
            else:
                self._keep(problem, tuner.outcome, timings)
            last_step = time.monotonic() - start
            self.progress.advance(last_step)
        if tuner.rejected:
            warnings.warn(_UNCONFIRMED, RuntimeWarning, stacklevel=1)
        return not tuner.rejected

    def _keep(self, problem: Problem, outcome: Outcome, timings: Mapping[str, float] | None = None) -> None:
        self.outcomes[problem] = outcome
        self.memo.put(problem, outcome, timings)


def _build_best(problem: Problem, best: Candidate, search: ModelledSearch) -> tuple[Candidate, Binary]:
    """Build the model's choice. On a GPU it is priced again with its true register counts, and may lose to another."""
    device, found = problem.device, list[tuple[Candidate, Binary]]()
    for candidate in (best, *(x for x in search.ranked() if x.program is not best.program))[: 1 + _RETRIES]:
        if found and min(x.seconds for x, _ in found) <= _UNDERRATED * candidate.seconds:
            break
        binary = build_binary(generate_source(candidate.program, problem.arguments, device), device)
        if not (isinstance(candidate.program, GpuProgram) and (counts := register_counts(binary, device))):
            return candidate, binary
        found.append((replace(candidate, kernel_seconds=predict(candidate.program, device, counts)), binary))
    return min(found, key=lambda pair: pair[0].seconds)
