"""The search by the clock. It starts from the model's plan, and only ever replaces it by a faster one."""

import logging
import time
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import exp

from satura.codegen.c import generate
from satura.errors import ToolchainError
from satura.rewrite.regions import Region
from satura.runtime.plan import Binary, compile_program, link
from satura.search.modelled import Candidate, Search
from satura.search.outcome import Outcome
from satura.search.worker import Worker, WorkerError

_log = logging.getLogger("satura")

_BATCH = 4
_PROPOSALS = 60  # neighbours that the model ranks for each batch
_HOPE = 1.3  # A candidate predicted this much slower than the model's best is not tried.
_NOISE = 0.04  # How far the model's ranking is doubted.
_MARGIN = 0.985  # A challenger must win by this, twice.
_IDLE_BATCHES = 12  # in a row without a gain, before the search gives up
_LEAST_SECONDS = 0.5  # A region's share of the budget has to pay for its inputs and a batch.
_WORTH_TIMING = 1e-5  # seconds
_HANG_SECONDS = 5.0
_GRACE_SECONDS = 1.0
_UNCONFIRMED = (
    "no program for one region passed its check against the reference on random inputs, so the cost model's is kept; "
    "the region may be too ill-conditioned to check, but compare the results with your own"
)


def improve(searches: Mapping[Search, Outcome], budget: float) -> None:
    """Spend `budget` seconds on the regions, in proportion to the time that each is predicted to take."""
    end = time.monotonic() + budget
    weights = {search: outcome.uses * outcome.best.seconds for search, outcome in searches.items()}
    queue = sorted((x for x in searches if weights[x] >= _WORTH_TIMING), key=lambda x: -weights[x])
    worker = Worker()
    try:
        for at, search in enumerate(queue):
            left = end - time.monotonic()
            share = left * weights[search] / sum(weights[x] for x in queue[at:])
            if left >= min(_LEAST_SECONDS, budget / 2):
                contest = _Contest(search, searches[search], worker, end)
                contest.run(time.monotonic() + max(share, min(left, _LEAST_SECONDS)))
    finally:
        worker.close()


class _Contest:
    """The measured search of one region, in batches that are timed beside the best so far."""

    def __init__(self, search: Search, outcome: Outcome, worker: Worker, end: float) -> None:
        self.search, self.outcome, self.worker, self.end = search, outcome, worker, end
        self.arguments = len(search.region.inputs) + len(search.region.outputs)
        self.bar = _HOPE * outcome.best.seconds
        self.tried = {outcome.binary.source.text}
        self.leaders = [x for x in search.leaders() if x.seconds <= self.bar][: 2 * _BATCH]
        self.ready = False  # whether the worker holds the trial
        self.rejected = False  # whether the best, which is then still the model's, failed its check

    def run(self, deadline: float) -> None:
        self.worker.start()
        idle, longest = 0, 0.0
        while idle < _IDLE_BATCHES and time.monotonic() + longest / 2 < deadline:
            start, before = time.monotonic(), self.outcome.best
            batch = self.propose()
            with ThreadPoolExecutor(self.search.device.cores) as pool:
                built = {x: binary for x, binary in zip(batch, pool.map(self.build, batch), strict=True) if binary}
            try:
                self.race(built)
            except WorkerError as error:
                _log.debug("the timing of a region ends early: its worker %s", error)
                break
            if not batch:
                break
            idle = idle + 1 if self.outcome.best is before else 0
            longest = time.monotonic() - start
        self.outcome.ranked = len(self.search.seen)
        if self.rejected:
            warnings.warn(_UNCONFIRMED, RuntimeWarning, stacklevel=1)

    def patience(self, seconds: float) -> float:
        """How long to wait for one step, so that the search ends soon after its budget whatever happens."""
        return max(0.0, min(seconds, self.end + _GRACE_SECONDS - time.monotonic()))

    def drop(self, why: str) -> None:
        if self.patience(1):  # Otherwise the budget ran out, through no fault of the candidate.
            self.outcome.dropped.append(why)

    def propose(self) -> list[Candidate]:
        """The leaders of other families first, and then the most promising neighbours of the best so far."""
        search = self.search
        near = [search.neighbour(self.outcome.best, pins=True) for _ in range(_PROPOSALS)]
        hopeful = [x for x in near if x and x.seconds <= self.bar]
        hopeful.sort(key=lambda x: x.seconds * exp(search.random.gauss(0, _NOISE)))
        batch: list[Candidate] = []
        while len(batch) < _BATCH and (self.leaders or hopeful):
            candidate = (self.leaders or hopeful).pop(0)
            text = generate(candidate.program, self.arguments).text
            if text not in self.tried:
                self.tried.add(text)
                batch.append(candidate)
        return batch

    def build(self, candidate: Candidate) -> Binary | None:
        try:
            return compile_program(candidate.program, self.arguments, self.patience(20))
        except ToolchainError:
            self.drop("did not compile")
            return None

    def check(self, candidate: Candidate, binary: Binary) -> bool:
        """Whether a candidate runs and is right. If it takes the worker with it, the next check starts another."""
        search, body = self.search, self.search.region
        if not self.ready:
            self.worker.call("begin", body, search.device, search.weights, timeout=self.patience(60))
            self.ready = True
        plan = link(body.inputs, body.outputs, [(Region(body, body.inputs, body.outputs, fixed=False), binary)])
        patience = self.patience(_HANG_SECONDS + 50 * (self.outcome.seconds or candidate.seconds))
        try:
            if self.worker.call("check", id(candidate), plan, timeout=patience):
                return True
            self.drop("gave a wrong answer")
        except WorkerError as error:
            self.ready = False
            self.drop(str(error))
        return False

    def admitted(self, built: Mapping[Candidate, Binary]) -> list[Candidate]:
        """The best so far and the candidates that pass their checks, all loaded in one worker."""
        best, dropped = self.outcome.best, self.outcome.dropped
        binaries = {best: self.outcome.binary, **built}
        loaded = [best] if self.ready and not self.rejected else []
        pending = [x for x in binaries if x not in loaded and not (x is best and self.rejected)]
        while pending:
            candidate, faults = pending.pop(0), len(dropped)
            if self.check(candidate, binaries[candidate]):
                loaded.append(candidate)
                continue
            self.rejected |= candidate is best and len(dropped) > faults
            if not self.ready:
                loaded, pending = [], loaded + pending
        return loaded

    def race(self, built: Mapping[Candidate, Binary]) -> None:
        outcome = self.outcome
        field = self.admitted(built)
        if not field or not (self.rejected or outcome.best in field):
            return
        seconds = self.time(field, 3)
        outcome.timed += len(field) - (outcome.seconds is not None and outcome.best in field)
        winner = min(field, key=seconds.__getitem__)
        if not self.rejected and seconds[winner] < _MARGIN * seconds[outcome.best]:
            seconds = self.time([outcome.best, winner], 6)
        if self.rejected or seconds[winner] < _MARGIN * seconds[outcome.best]:
            outcome.best, outcome.binary, self.rejected = winner, built[winner], False
        outcome.seconds = seconds[outcome.best]

    def time(self, field: Sequence[Candidate], turns: int) -> dict[Candidate, float]:
        seconds = self.worker.call("time", [id(x) for x in field], turns, timeout=self.patience(600))
        return dict(zip(field, seconds, strict=True))
