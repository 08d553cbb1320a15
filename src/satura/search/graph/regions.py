"""`RegionSearch` finds an outcome for each `Problem` of one compilation: in the memo, or else from a first plan, which
the modelled search and then the measured one improve as far as its share of a call warrants."""

import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from math import inf

from msgspec import structs

from satura.ir.graph.nodes import Graph
from satura.search.backends import build_binary, can_be_timed
from satura.search.cache.keys import structure_key
from satura.search.cache.memo import Memo
from satura.search.graph.bounds import room_for_gain
from satura.search.graph.budget import WORTH_RESUMING, Budget
from satura.search.graph.drafts import Drafts
from satura.search.graph.job import Job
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
_LEAST_SHARE = 0.01  # of a call, for a region to be timed
_GRACE_SECONDS = 1.0
_UNCONFIRMED = (
    "no program for one region passed its check against the reference on random inputs, so the cost model's is kept; "
    "the region may be too ill-conditioned to check, but compare the results with your own"
)


Uses = Mapping[Problem, int]  # how often each region runs in a call
Efforts = Mapping[Problem, tuple[float, float]]  # what each is to have had, and the least of that if time runs out


class RegionSearch:
    def __init__(self, device: Device, budget: float, stake: float = 1.0) -> None:
        self.device, self.memo, self.progress = device, Memo(device), Progress()
        self.budget = Budget(budget, device, stake)
        self.outcomes: dict[Problem, Outcome] = {}
        self._drafts, self._searchers = Drafts(self.memo), Searchers()
        self._asked: set[Problem] = set()  # Those among them with no draft have no lossy form.

    def close(self) -> None:
        self._searchers.close()
        self.progress.close()
        self._drafts.save()
        self.memo.close()

    def sketch(self, uses: Uses) -> float:
        """Give each problem that is new a first plan. Returns the predicted seconds of them all, with what is known."""
        new = [x for x in uses if x not in self._asked]
        for problem in new:
            if known := self.memo.get(problem):
                self.outcomes[problem] = known
                self._drafts.recover(problem, known)
        self._draft({x: (0.0, 0.0) for x in new if not self._drafts.get(x)})
        self._asked.update(new)
        return sum(count * draft.seconds for x, count in uses.items() if (draft := self._drafts.get(x)))

    def stake(self, uses: Uses) -> float:
        """The part of those seconds that is worth a budget. With less room, a gain is both smaller and less likely."""
        drafts = ((count, self._drafts.get(x)) for x, count in uses.items())
        return sum(n * x.seconds * room_for_gain(x, self.device) ** 2 for n, x in drafts if x)

    def limit_budget(self, uses: Uses) -> None:
        """Keep only as much of the budget as these sketched regions have of their time at stake, unless they are few.

        Near the peak, timing still finds a tenth in how a product packs, but only with seconds for the one region.
        """
        if 0 < (call := self.sketch(uses)) < inf:
            focus = sum((self.sketch({x: n}) / call) ** 2 for x, n in uses.items())
            self.budget.seconds *= max(self.stake(uses) / call, focus)

    def improve(self, uses: Uses, call: float, paid: bool) -> None:
        """Give sketched problems the effort that their shares of a call of these seconds earn. Nothing is built."""
        paid = paid and time.monotonic() < self.budget.deadline(is_pricing=True)
        self._draft(self._due(uses, call, paid))

    def predict(self, graph: PartitionedGraph, paid: bool = False, lossy: bool = False) -> None:
        """Give each region a built outcome without timing anything. With `lossy`, a lossy one too if it has one."""
        stable, uses = graph.problem_uses(), {x: graph.runs[x.body] for x in graph.problem_uses(lossy)}
        self.sketch(uses)
        with ExitStack() as stack:
            pool = ThreadPoolExecutor(host().cores)
            stack.callback(pool.shutdown, cancel_futures=True)
            # Each gain raises the others' shares. Going on until none is due leaves nothing for the next run to change.
            while (due := self._due(uses, self.sketch(stable), paid)) or any(map(self.lacks, uses)):
                due |= {x: (0.0, 0.0) for x in uses if x not in due and self.lacks(x)}
                # The C compiler works on one region while the next is searched, unless that search is short of time.
                found = self._search(due, finish=True)
                builds = [
                    pool.submit(self._build, *x) for x in (list(found) if paid and self.budget.seconds else found)
                ]
                with self.budget.paused():
                    for future in builds:
                        future.result()

    def lacks(self, problem: Problem) -> bool:
        """Whether a sketched problem's best program is still to be built."""
        outcome, draft = self.outcomes.get(problem), self._drafts.get(problem)
        return draft is not None and (not outcome or (outcome.effort < draft.effort and not self._was_timed(problem)))

    def _was_timed(self, problem: Problem) -> bool:
        """If so, only timing may replace its program."""
        return problem in self.outcomes and self.outcomes[problem].report.history.seconds is not None

    def _due(self, uses: Uses, call: float, paid: bool) -> dict[Problem, tuple[float, float]]:
        """The problems that have earned more effort, largest first, each with that and the least that it must get."""
        due, drafts = {}, {x: draft for x in uses if (draft := self._drafts.get(x)) and not self._was_timed(x)}
        for problem, draft in sorted(drafts.items(), key=lambda item: -uses[item[0]] * item[1].seconds):
            share = uses[problem] * draft.seconds / call if 0 < call < inf else uses[problem]
            share *= room_for_gain(draft, self.device)
            effort = self.budget.effort(share, paid)
            if effort and not draft.covers(effort):
                due[problem] = effort, self.budget.effort(share, paid=False)
        return due

    def _draft(self, efforts: Efforts) -> None:
        for _ in self._search(efforts, finish=False):
            pass

    def _search(self, efforts: Efforts, finish: bool) -> Iterator[tuple[Problem, Outcome]]:
        """Run a job for each problem, and yield the outcomes of those that `finish`.

        The first region of each structure goes before the others, so that they can start from its winner.
        """
        searched = {structure_key(x): x for x in reversed(list(efforts)) if efforts[x][0]}
        heirs = [x for x in efforts if efforts[x][0] and searched[structure_key(x)] is not x]
        # Those that are only to be printed come first, so that the C compiler has work.
        for wave in (sorted((x for x in efforts if x not in heirs), key=lambda x: efforts[x][0] > 0), heirs):
            jobs = [self._job(x, *efforts[x], finish) for x in wave]
            for problem, (draft, outcome) in zip(wave, self._searchers.search(jobs), strict=True):
                if draft:
                    self._drafts.put(problem, draft)
                if outcome:
                    yield problem, outcome
                self.progress.advance()

    def _job(self, problem: Problem, effort: float, least: float, finish: bool) -> Job:
        draft, relative = self._drafts.get(problem), self._drafts.relative(problem, effort)
        seed = None if draft or problem.calls else self.memo.seed(problem)
        return Job(problem, effort, least, self.budget.deadline(is_pricing=not finish), finish, draft, relative, seed)

    def _build(self, problem: Problem, outcome: Outcome) -> None:
        binary = outcome.binary if self.device.gpu else build_binary(outcome.binary, self.device)
        self._keep(problem, structs.replace(outcome, binary=binary))

    def programs(self, problems: Iterable[Problem]) -> dict[Graph, Outcome]:
        """The best known outcome for each problem that has one, by the body of its region."""
        return {problem.body: self.outcomes[problem] for problem in problems if problem in self.outcomes}

    def stable_programs(self, graph: PartitionedGraph) -> dict[Graph, Outcome]:
        """For every region its stable outcome, from the modelled search where none is known yet."""
        self.predict(graph)
        return self.programs(graph.problems())

    def measure(self, uses: Uses, cluster: str | None, kept_back: float = 0) -> None:
        """Spend what is left of the budget on the regions, in proportion to the time at stake in each.

        `kept_back` seconds of it are for the caller.
        """
        costs = {x: uses[x] * outcome.report.predicted for x, outcome in self.outcomes.items() if x in uses}
        least = max(_WORTH_TIMING, _LEAST_SHARE * sum(costs.values()))
        whole = self.stake({x: uses[x] for x in costs})
        # Of the budget as it was asked for: the stake falls as programs improve, which would hide that it has grown.
        shares = {x: self.budget.asked * self.stake({x: uses[x]}) / whole for x in costs if costs[x] >= least}
        unsettled = (x for x in shares if not self.outcomes[x].settled)
        queue = [x for x in unsettled if shares[x] > WORTH_RESUMING * self.outcomes[x].granted]
        if not queue or not can_be_timed(self.device):
            return
        queue.sort(key=lambda x: -shares[x])
        end = time.monotonic() + self.budget.left - kept_back
        self.progress.phase("timing candidates", "s", self.budget.left)
        with closing(Cluster(cluster, self.device.target) if cluster else Checker()) as checker:
            try:
                for at, problem in enumerate(queue):
                    left = end - time.monotonic()
                    share = left * shares[problem] / sum(shares[x] for x in queue[at:])
                    share = max(_LEAST_SECONDS, min(share, self.budget.worth(costs[problem])))
                    if left < min(_LEAST_SECONDS, self.budget.seconds / 4) or self._tune(problem, checker, share, end):
                        self._keep(problem, structs.replace(self.outcomes[problem], granted=shares[problem]))
            except KeyboardInterrupt:
                warnings.warn("the search was interrupted, and keeps the best that it has found", stacklevel=1)

    def _tune(self, problem: Problem, checker: Checker | Cluster, share: float, end: float) -> bool:
        """Search one region for `share` seconds, but not past `end`. False if its best program fails the check."""
        deadline, last_step = min(end, time.monotonic() + share), 0.0
        outcome = self.outcomes[problem]
        tuner = Tuner(problem, resumed(problem, outcome), outcome, self.memo.timed(problem))
        # A program that has failed its check is worth replacing, however little time is at stake.
        while not tuner.is_over and (start := time.monotonic()) + last_step / 2 < (end if tuner.rejected else deadline):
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
        elif (draft := self._drafts.get(problem)) and (winner := tuner.outcome.saved_choices) != draft.choices[0]:
            self._drafts.put(problem, structs.replace(draft, choices=(winner, *draft.choices)))  # for its relatives
        return not tuner.rejected

    def _keep(self, problem: Problem, outcome: Outcome, timings: Mapping[str, float] | None = None) -> None:
        self.outcomes[problem] = outcome
        self.memo.put(problem, outcome, timings)
