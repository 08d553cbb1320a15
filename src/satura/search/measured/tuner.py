"""The measured search of one region, which `RegionSearch` steps. The best known outcome goes in, and its program is
only ever replaced by one that measures faster."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import chain

from msgspec import structs

from satura.plan.plan import Binary
from satura.search.backends import generate_source
from satura.search.cache.keys import program_key
from satura.search.measured.beam import BeamSearch
from satura.search.measured.checker import INCUMBENT, Batch, BatchResult
from satura.search.modelled.evolution import Candidate, ModelledSearch
from satura.search.outcome import Outcome, outcome_of
from satura.search.problem import Problem

_BATCH_SIZE = 4
_IDLE_CANDIDATES = 40  # The search ends after this many in a row without a gain.


class Tuner:
    """`outcome` is valid after each step, so the search may be stopped between any two."""

    def __init__(self, problem: Problem, search: ModelledSearch, outcome: Outcome, timed: set[str]) -> None:
        """`timed` has the keys of the programs that earlier searches have timed."""
        self._problem, self._search, self.outcome = problem, search, outcome
        self._incumbent = search.restore(outcome.saved_choices) or search.run()
        self._beam = BeamSearch(search, self._incumbent)
        self._tried = timed | {program_key(outcome.binary)}
        self._relative_time = 1.0  # the incumbent's time over that of the first incumbent
        self._idle = 0
        # An incumbent that has just been replaced is timed once more, since on a busy machine one batch can mislead.
        self._replaced: list[tuple[Candidate, Binary]] = []
        self.rejected = False  # whether the first incumbent failed its check, and nothing has replaced it
        self._failed = False

    @property
    def is_over(self) -> bool:
        return self._failed or self.outcome.settled

    def step(self, run: Callable[[list[Batch]], list[BatchResult]], count: int, timeout: float) -> Mapping[str, float]:
        """Have `run` time up to `count` batches. Returns the new timings, by `program_key`."""
        start, history, binary = time.monotonic(), self.outcome.report.history, self.outcome.binary
        retimed, self._replaced = self._replaced, []
        candidates = retimed + self._untried(count * _BATCH_SIZE)
        groups = [candidates[first::count] for first in range(max(1, min(count, len(candidates))))]
        incumbent, expected = None if self.rejected else binary, history.seconds or self._incumbent.seconds
        timeout -= time.monotonic() - start
        batches = [Batch(self._problem, incumbent, tuple(x for _, x in group), expected, timeout) for group in groups]

        timings: dict[str, float] = {}
        winners: list[tuple[float, float, Candidate, Binary]] = []
        seconds = history.seconds
        for group, result in zip(groups, run(batches), strict=True):
            for why in result.faults.values():
                history = history.dropping(why)
            self.rejected |= INCUMBENT in result.faults
            self._failed |= bool(result.error)
            # Times from different batches compare only through the incumbent, which is in each.
            unit = result.seconds.get(INCUMBENT) or min(result.seconds.values(), default=1)
            for number, (candidate, unbuilt) in enumerate(group):
                if number in result.seconds and (candidate, unbuilt) not in retimed:
                    self._beam.times[candidate] = self._relative_time * result.seconds[number] / unit
                    timings[program_key(unbuilt)] = result.seconds[number]
            if seconds is None and INCUMBENT in result.seconds:
                timings[program_key(binary)] = seconds = result.seconds[INCUMBENT]
            if result.winner:
                number, built = result.winner
                winners.append((result.seconds[number] / unit, result.seconds[number], group[number][0], built))

        self._idle = 0 if winners else self._idle + len(candidates)
        if winners:
            previous = self._incumbent, binary
            ratio, measured, self._incumbent, binary = min(winners, key=lambda winner: winner[0])
            if not self.rejected and all(self._incumbent is not candidate for candidate, _ in retimed):
                self._replaced = [previous]
            seconds = seconds * ratio if seconds and not self.rejected else measured
            self._relative_time, self.rejected = self._relative_time * ratio, False
        spent = history.searched + time.monotonic() - start
        progress = (*history.progress, (spent, seconds)) if seconds else history.progress
        history = replace(history, timed=history.timed + len(timings), progress=progress)
        settled = not self._failed and (not candidates or self._idle >= _IDLE_CANDIDATES)
        outcome = outcome_of(self._search, self._incumbent, binary, history, self.outcome.effort)
        self.outcome = structs.replace(outcome, settled=settled)
        return timings

    def _untried(self, count: int) -> list[tuple[Candidate, Binary]]:
        found = []
        for candidate in chain(self._search.best_per_op_set(), self._beam.candidates()):
            binary = generate_source(candidate.program, self._problem.arguments, self._problem.device)
            if (key := program_key(binary)) not in self._tried:
                self._tried.add(key)
                found.append((candidate, binary))
                if len(found) == count:
                    break
        return found
