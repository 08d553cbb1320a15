"""The search by the clock. It starts from the best known program, and only ever replaces it by a faster one."""

import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain

from satura.plan.plan import Binary
from satura.search.backends import generate_source
from satura.search.cache.keys import digest
from satura.search.measured.checker import INCUMBENT, Batch, BatchResult
from satura.search.measured.strategies import DEFAULT, Strategy
from satura.search.modelled.evolution import Candidate, ModelledSearch
from satura.search.modelled.saved_choices import restore_choices
from satura.search.outcome import Outcome, outcome_of
from satura.search.problem import Problem

_HEAT_SIZE = 4
_IDLE_CANDIDATES = 40  # in a row without a gain, before the search gives up
_UNCONFIRMED = (
    "no program for one region passed its check against the reference on random inputs, so the cost model's is kept; "
    "the region may be too ill-conditioned to check, but compare the results with your own"
)


class Tuner:
    """The measured search of one region, a round at a time. `outcome` is whole after each."""

    def __init__(
        self,
        problem: Problem,
        search: ModelledSearch,
        outcome: Outcome,
        timed: set[str],
        strategy: type[Strategy] = DEFAULT,
    ) -> None:
        self.problem, self.search, self.outcome = problem, search, outcome
        choices = restore_choices(outcome.saved_choices, search.moves, search.space.roots)
        self.best = (choices and search.evaluate(choices)) or search.leaders()[0]
        self.strategy = strategy(search, self.best)
        self.tried = timed | {digest(outcome.binary.source.text)}
        self.gain = 1.0  # the best's time over that of the first
        self.idle = 0
        # The program that last lost its place runs in the next heat too: on a busy machine a heat can mislead.
        self.rematch: list[tuple[Candidate, Binary]] = []
        self.rejected = False  # whether the best, which is then still the first, failed its check
        self.broken = False

    @property
    def is_over(self) -> bool:
        return self.broken or self.outcome.settled

    def round(
        self, run: Callable[[list[Batch]], list[BatchResult]], width: int, patience: float
    ) -> Mapping[str, float]:
        """Time a heat on each of `width` machines. Gives the new timings, by the digest of the source."""
        start, history = time.monotonic(), self.outcome.report.history
        returning, self.rematch = self.rematch, []
        entrants = returning + self._entrants(width * _HEAT_SIZE)
        groups = [entrants[first::width] for first in range(max(1, min(width, len(entrants))))]
        incumbent, expected = None if self.rejected else self.outcome.binary, history.seconds or self.best.seconds
        patience -= time.monotonic() - start
        results = run(
            [Batch(self.problem, incumbent, tuple(x for _, x in group), expected, patience) for group in groups]
        )

        timings: dict[str, float] = {}
        winners: list[tuple[float, float, Candidate, Binary]] = []
        seconds = history.seconds
        for group, result in zip(groups, results, strict=True):
            for why in result.faults.values():
                history = history.dropping(why)
            self.rejected |= INCUMBENT in result.faults
            self.broken |= bool(result.broken)
            # Times from different heats compare only through the holder, which is in each.
            unit = result.seconds.get(INCUMBENT) or min(result.seconds.values(), default=1)
            for number, (candidate, binary) in enumerate(group):
                if number in result.seconds and (candidate, binary) not in returning:
                    self.strategy.observe(candidate, self.gain * result.seconds[number] / unit)
                    timings[digest(binary.source.text)] = result.seconds[number]
            if seconds is None and INCUMBENT in result.seconds:
                timings[digest(self.outcome.binary.source.text)] = seconds = result.seconds[INCUMBENT]
            if result.winner:
                number, binary = result.winner
                winners.append((result.seconds[number] / unit, result.seconds[number], group[number][0], binary))

        binary = self.outcome.binary
        self.idle = 0 if winners else self.idle + len(entrants)
        if winners:
            loser = self.best, binary
            ratio, measured, self.best, binary = min(winners, key=lambda winner: winner[0])
            if not self.rejected and all(self.best is not candidate for candidate, _ in returning):
                self.rematch = [loser]
            seconds = seconds * ratio if seconds and not self.rejected else measured
            self.gain, self.rejected = self.gain * ratio, False
        spent = time.monotonic() - start + (history.progress[-1][0] if history.progress else 0)
        progress = (*history.progress, (spent, seconds)) if seconds else history.progress
        history = replace(history, timed=history.timed + len(timings), progress=progress)
        settled = not self.broken and (not entrants or self.idle >= _IDLE_CANDIDATES)
        self.outcome = replace(outcome_of(self.search, self.best, binary, history), settled=settled)
        return timings

    def finish(self) -> None:
        if self.rejected:
            warnings.warn(_UNCONFIRMED, RuntimeWarning, stacklevel=1)

    def _entrants(self, count: int) -> list[tuple[Candidate, Binary]]:
        entrants = []
        for candidate in chain(self.search.rivals(), self.strategy.proposals()):
            binary = generate_source(candidate.program, self.problem.arguments, self.problem.device)
            if digest(binary.source.text) not in self.tried:
                self.tried.add(digest(binary.source.text))
                entrants.append((candidate, binary))
                if len(entrants) == count:
                    break
        return entrants
