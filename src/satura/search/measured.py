"""The search by the clock. It starts from the model's plan, and only ever replaces it by a faster one."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from math import exp

from satura.codegen.c import generate
from satura.errors import ToolchainError
from satura.rewrite.regions import Region
from satura.runtime.plan import Binary, Plan, compile_program, link
from satura.search.modelled import Candidate, Search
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


@dataclass
class Outcome:
    """A region's best known program."""

    search: Search
    best: Candidate
    binary: Binary
    uses: int  # how often a call of the graph runs it
    seconds: float | None = None  # measured
    timed: int = 0
    dropped: list[str] = field(default_factory=list)  # why


def improve(outcomes: Sequence[Outcome], budget: float) -> None:
    """Spend `budget` seconds on the regions, in proportion to the time that each is predicted to take."""
    end = time.monotonic() + budget
    weights = {id(x): x.uses * x.best.seconds for x in outcomes}
    queue = sorted((x for x in outcomes if weights[id(x)] >= _WORTH_TIMING), key=lambda x: -weights[id(x)])
    worker = Worker()
    try:
        for at, outcome in enumerate(queue):
            left = end - time.monotonic()
            share = left * weights[id(outcome)] / sum(weights[id(x)] for x in queue[at:])
            if left >= min(_LEAST_SECONDS, budget / 2):
                _Contest(outcome, worker, end).run(time.monotonic() + max(share, min(left, _LEAST_SECONDS)))
    finally:
        worker.close()


class _Contest:
    def __init__(self, outcome: Outcome, worker: Worker, end: float) -> None:
        self.outcome, self.search, self.worker, self.end = outcome, outcome.search, worker, end
        body = self.search.region
        self.region = Region(body, body.inputs, body.outputs, fixed=False)
        self.arguments = len(body.inputs) + len(body.outputs)
        self.bar = _HOPE * outcome.best.seconds
        self.tried = {outcome.binary.source.text}
        self.considered = {outcome.best}
        self.leaders = [x for x in self.search.leaders() if x.seconds <= self.bar][: 2 * _BATCH]
        self.ready = False  # whether the worker holds the trial
        self.trusted = False  # whether the best has passed its check

    def run(self, deadline: float) -> None:
        self.worker.start()
        idle, longest = 0, 0.0
        while idle < _IDLE_BATCHES and time.monotonic() + longest / 2 < deadline:
            start, before = time.monotonic(), self.outcome.best
            try:
                self.prepare()
            except WorkerError as error:
                _log.debug("a region is not timed: its trial %s", error)
                return
            batch = self.propose()
            self.race(batch)
            if not batch:
                return
            idle = idle + 1 if self.outcome.best is before else 0
            longest = time.monotonic() - start

    def patience(self, seconds: float) -> float:
        return max(0.0, min(seconds, self.end + 1 - time.monotonic()))

    def prepare(self) -> None:
        if not self.ready:
            search = self.search
            self.worker.call("begin", search.region, search.device, search.weights, timeout=self.patience(60))
            self.ready = True
            self.trusted = self.worker.call(
                "check", id(self.outcome.best), self.plan(self.outcome.binary), timeout=self.patience(600)
            )

    def plan(self, binary: Binary) -> Plan:
        return link(self.region.body.inputs, self.region.outputs, [(self.region, binary)])

    def propose(self) -> list[Candidate]:
        """The leaders of other families first, and then the most promising neighbours of the best so far."""
        search = self.search
        near = dict.fromkeys(search.neighbour(self.outcome.best, pins=True) for _ in range(_PROPOSALS))
        hopeful = [x for x in near if x and x.seconds <= self.bar]
        hopeful.sort(key=lambda x: x.seconds * exp(search.random.gauss(0, _NOISE)))
        batch: list[Candidate] = []
        for candidate in (*self.leaders, *hopeful):
            if len(batch) < _BATCH and candidate not in self.considered:
                self.considered.add(candidate)
                text = generate(candidate.program, self.arguments).text
                if text not in self.tried:
                    self.tried.add(text)
                    batch.append(candidate)
        return batch

    def build(self, candidate: Candidate) -> Binary | None:
        try:
            return compile_program(candidate.program, self.arguments, self.patience(20))
        except ToolchainError as error:
            self.outcome.dropped.append(f"did not compile: {str(error).splitlines()[0]}")
            return None

    def admit(self, candidate: Candidate, binary: Binary) -> bool:
        patience = self.patience(5 + 50 * (self.outcome.seconds or self.outcome.best.seconds))
        if self.worker.call("check", id(candidate), self.plan(binary), timeout=patience):
            return True
        self.outcome.dropped.append("gave a wrong answer")
        return False

    def race(self, batch: Sequence[Candidate]) -> None:
        outcome = self.outcome
        with ThreadPoolExecutor(self.search.device.cores) as pool:
            built = {x: binary for x, binary in zip(batch, pool.map(self.build, batch), strict=True) if binary}
        field = [outcome.best] * self.trusted
        try:
            for candidate, binary in built.items():
                field += [candidate] * self.admit(candidate, binary)
            if not field:
                return
            seconds = self.time(field, 5)
            outcome.timed += len(set(field) - {outcome.best}) + (outcome.seconds is None and self.trusted)
            winner = min(field, key=seconds.__getitem__)
            if self.trusted and winner is not outcome.best and seconds[winner] < _MARGIN * seconds[outcome.best]:
                seconds = self.time([outcome.best, winner], 7)
        except WorkerError as error:
            self.ready = False
            outcome.dropped.append(str(error))
            return
        if not self.trusted or seconds[winner] < _MARGIN * seconds[outcome.best]:
            outcome.best, outcome.binary, self.trusted = winner, built[winner], True
        outcome.seconds = seconds[outcome.best]

    def time(self, field: Sequence[Candidate], turns: int) -> dict[Candidate, float]:
        seconds = self.worker.call("time", [id(x) for x in field], turns, timeout=self.patience(600))
        return dict(zip(field, seconds, strict=True))
