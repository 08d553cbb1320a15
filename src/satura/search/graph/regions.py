"""The best program for each region of a graph: from the memo, else from the model, and then from the clock."""

import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from math import inf

from tqdm import tqdm

from satura.cost.gpu.model import predict
from satura.egraph.saturate import Limits
from satura.errors import UnsupportedError
from satura.ir.graph.nodes import Graph
from satura.ir.tiles.gpu.program import GpuProgram
from satura.plan.plan import Binary
from satura.search.backends import build_binary, can_be_timed, generate_source, register_counts
from satura.search.cache.memo import Memo
from satura.search.measured.checker import Checker
from satura.search.measured.cluster import Cluster
from satura.search.measured.predefined import fault_in_region
from satura.search.measured.tuner import Tuner
from satura.search.modelled.evolution import Candidate, ModelledSearch
from satura.search.outcome import Outcome, outcome_of
from satura.search.problem import Problem
from satura.search.reports import TimingHistory
from satura.targets.device import Device
from satura.targets.host import host

_LEAST_SECONDS = 0.5  # A region's share of the budget has to pay for its inputs and a heat.
_WORTH_TIMING = 1e-5  # seconds in a call
_WORTH_RESUMING = 1.5  # A region is searched further if its share is this many times what it has had.
_GRACE_SECONDS = 1.0
_RETRIES = 6
_UNDERRATED = 1.1  # A pick that is this much slower with its true registers has rivals worth compiling.


class RegionSearch:
    def __init__(self, device: Device) -> None:
        self.device, self.memo = device, Memo(device)
        self.outcomes: dict[Problem, Outcome] = {}
        self._searches: dict[Problem, ModelledSearch] = {}
        self._start = time.monotonic()

    def predict(self, problems: Iterable[Problem]) -> None:
        """Give each problem an outcome without timing anything. A lossy one that has no lossy form gets none."""

        def finish(problem: Problem, best: Candidate) -> None:
            search, history = self._searches[problem], TimingHistory()
            while (ops := best.choices.form.ops) and (fault := fault_in_region(problem, best)):
                history = history.dropping(fault)
                search.forbid(ops)
                best = search.leaders()[0]
            best, binary = _compiled(problem, best, search)
            self.outcomes[problem] = outcome_of(search, best, binary, history)
            self.memo.put(problem, self.outcomes[problem])

        # The C compiler works on one region while the next is searched.
        with ThreadPoolExecutor(max(1, host().cores - 1)) as pool:
            pending = []
            for problem in (x for x in problems if x not in self.outcomes):
                if known := self.memo.get(problem):
                    self.outcomes[problem] = known
                elif best := self._model(problem):
                    pending.append(pool.submit(finish, problem, best))
            for future in pending:
                future.result()

    def programs(self, problems: Iterable[Problem]) -> dict[Graph, Outcome]:
        """The best that is known for each that has any, by its body."""
        return {problem.body: self.outcomes[problem] for problem in problems if problem in self.outcomes}

    def _model(self, problem: Problem) -> Candidate | None:
        search = ModelledSearch(
            problem.body, problem.device, problem.weights, Limits(lossy=problem.lossy), problem.calls
        )
        self._searches[problem] = search
        best = search.run() if search.moves else None
        if best and best.seconds == inf and problem.device.gpu:
            shapes = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in (*problem.body.inputs, *problem.body.outputs))
            limits = "shared memory, registers and loop turns"
            raise UnsupportedError(
                f"no program was found within {problem.device.name}'s limits on {limits}, for {shapes}"
            )
        return best

    def measure(self, uses: Mapping[Problem, int], budget: float, cluster: str | None, kept_back: float = 0) -> None:
        """Spend `budget` seconds on the regions, in proportion to the time that each is predicted to take.

        The modelled search is paid from the budget too, but leaves at least half of it. `kept_back` seconds
        of it are for the caller.
        """
        weights = {x: uses[x] * outcome.report.predicted for x, outcome in self.outcomes.items() if x in uses}
        shares = {
            x: budget * weight / sum(weights.values()) for x, weight in weights.items() if weight >= _WORTH_TIMING
        }
        queue = [
            x for x in shares if not self.outcomes[x].settled and shares[x] > _WORTH_RESUMING * self.outcomes[x].granted
        ]
        if not queue or not can_be_timed(self.device):
            return
        queue.sort(key=lambda x: -shares[x])
        spent = min(time.monotonic() - self._start, budget / 2)
        end = time.monotonic() + budget - spent - kept_back
        layout = "{desc} |{bar}| {n:.0f} of {total:.0f} s{postfix}"
        with (
            closing(Cluster(cluster, self.device.target) if cluster else Checker()) as checker,
            tqdm(total=budget, initial=spent, desc="satura", bar_format=layout, leave=False, disable=None) as bar,
        ):

            def spend(seconds: float) -> None:
                bar.update(min(seconds, budget - bar.n))

            try:
                for at, problem in enumerate(queue):
                    left = end - time.monotonic()
                    bar.set_postfix_str(f"region {at + 1} of {len(queue)}")
                    share = max(_LEAST_SECONDS, left * shares[problem] / sum(shares[x] for x in queue[at:]))
                    if left < min(_LEAST_SECONDS, budget / 4) or self._contest(problem, checker, share, end, spend):
                        self._keep(problem, replace(self.outcomes[problem], granted=shares[problem]))
            except KeyboardInterrupt:
                warnings.warn("the search was interrupted, and keeps the best that it has found", stacklevel=1)

    def _contest(
        self, problem: Problem, checker: Checker | Cluster, share: float, end: float, spend: Callable[[float], object]
    ) -> bool:
        """Search one region for `share` seconds. Says whether its program is one to remember."""
        deadline, longest = min(end, time.monotonic() + share), 0.0
        if problem not in self._searches:
            self._model(problem)
        tuner = Tuner(problem, self._searches.pop(problem), self.outcomes[problem], self.memo.timed(problem))
        while not tuner.is_over and (start := time.monotonic()) + longest / 2 < deadline:
            timings = tuner.round(checker.run, checker.width, end + _GRACE_SECONDS - start)
            if tuner.rejected:
                self.outcomes[problem] = tuner.outcome
                self.memo.forget(problem)
            else:
                self._keep(problem, tuner.outcome, timings)
            longest = time.monotonic() - start
            spend(longest)
        tuner.finish()
        return not tuner.rejected

    def _keep(self, problem: Problem, outcome: Outcome, timings: Mapping[str, float] | None = None) -> None:
        self.outcomes[problem] = outcome
        self.memo.put(problem, outcome, timings)


def _compiled(problem: Problem, pick: Candidate, search: ModelledSearch) -> tuple[Candidate, Binary]:
    """The model's pick, built. A GPU's compiler has the last word on registers, which may make another the best."""
    device, found = problem.device, list[tuple[Candidate, Binary]]()
    for candidate in (pick, *(x for x in search.ranked() if x.program is not pick.program))[: 1 + _RETRIES]:
        if found and min(x.seconds for x, _ in found) <= _UNDERRATED * candidate.seconds:
            break
        binary = build_binary(generate_source(candidate.program, problem.arguments, device), device)
        if not (isinstance(candidate.program, GpuProgram) and (counts := register_counts(binary, device))):
            return candidate, binary
        found.append((replace(candidate, kernel_seconds=predict(candidate.program, device, counts)), binary))
    return min(found, key=lambda pair: pair[0].seconds)
