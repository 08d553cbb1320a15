"""Finds an outcome for each `Problem`: in the memo, or else by the modelled search, and then by the measured one.
`compiler.pipeline` makes one `RegionSearch` for each compilation."""

import time
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from msgspec import structs

from satura.ir.graph.nodes import Graph
from satura.search.backends import build_binary, can_be_timed
from satura.search.cache.memo import Memo
from satura.search.graph.partitioned import PartitionedGraph
from satura.search.graph.searchers import Searchers
from satura.search.measured.checker import Checker
from satura.search.measured.cluster import Cluster
from satura.search.measured.tuner import Tuner
from satura.search.outcome import Outcome, resumed
from satura.search.problem import Problem
from satura.search.progress import Progress
from satura.targets.device import Device
from satura.targets.host import host

_LEAST_SECONDS = 0.5  # A region's share of the budget has to pay for its inputs and one batch.
_WORTH_TIMING = 1e-5  # seconds in a call
_WORTH_RESUMING = 1.5  # A region is searched further if its share is this many times what it has had.
_GRACE_SECONDS = 1.0
_UNCONFIRMED = (
    "no program for one region passed its check against the reference on random inputs, so the cost model's is kept; "
    "the region may be too ill-conditioned to check, but compare the results with your own"
)


class RegionSearch:
    def __init__(self, device: Device) -> None:
        self.device, self.memo, self.progress = device, Memo(device), Progress()
        self.outcomes: dict[Problem, Outcome] = {}
        self._unbuilt: set[Problem] = set()
        self._searchers = Searchers()
        self._start = time.monotonic()

    def close(self) -> None:
        self._searchers.close()
        self.progress.close()
        self.memo.close()

    def predict(self, problems: Iterable[Problem], build: bool = True) -> None:
        """Give each problem an outcome without timing anything. A lossy one that has no lossy form gets none.

        Without `build`, an outcome may lack its native code: most regions that a rewrite prices are never run.
        """
        problems, seeds = list(dict.fromkeys(problems)), {}
        for problem in (x for x in problems if x not in self.outcomes):
            if known := self.memo.get(problem):
                self.outcomes[problem] = known
                self.progress.advance()
            else:
                seeds[problem] = None if problem.calls else self.memo.seed(problem)
        # The C compiler works on one region while the next is searched.
        with ExitStack() as stack:
            pool = ThreadPoolExecutor(host().cores)
            stack.callback(pool.shutdown, cancel_futures=True)
            earlier = [pool.submit(self._build, x) for x in problems if build and x in self._unbuilt]
            pending = []
            for problem, outcome in self._searchers.search(seeds):
                if outcome:
                    self.outcomes[problem] = outcome
                    self._unbuilt.add(problem)
                    pending += [pool.submit(self._build, problem)] if build or self.device.gpu else []
                self.progress.advance()
            for future in earlier:
                future.result()
                self.progress.advance()
            for future in pending:
                future.result()

    def lacks(self, problem: Problem) -> bool:
        """Whether `predict` still has to search or to build its program."""
        return problem not in self.outcomes or problem in self._unbuilt

    def _build(self, problem: Problem) -> None:
        outcome = self.outcomes[problem]
        binary = outcome.binary if self.device.gpu else build_binary(outcome.binary, self.device)
        self._keep(problem, structs.replace(outcome, binary=binary))
        self._unbuilt.discard(problem)

    def programs(self, problems: Iterable[Problem]) -> dict[Graph, Outcome]:
        """The best known outcome for each problem that has one, by the body of its region."""
        return {problem.body: self.outcomes[problem] for problem in problems if problem in self.outcomes}

    def stable_programs(self, graph: PartitionedGraph) -> dict[Graph, Outcome]:
        """For every region its stable outcome, from the modelled search where none is known yet."""
        self.predict(graph.problems())
        return self.programs(graph.problems())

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
        outcome = self.outcomes[problem]
        tuner = Tuner(problem, resumed(problem, outcome), outcome, self.memo.timed(problem))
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
