"""Beam search: from the cost model's ranking and the times so far, the candidates that `Tuner` should time next."""

from collections.abc import Iterator
from itertools import islice, zip_longest
from math import exp, inf

from satura.search.modelled.evolution import Candidate, ModelledSearch

_WIDTH = 2
_FAMILIES = 6
_CUTOFF = 1.3  # A candidate that is predicted this many times slower than the model's best is not timed.
_RESTART_CUTOFF = 1.5  # A random restart may be this many times slower still.
_RANKING_NOISE = 0.04  # The model's order is shuffled by this deviation in the logarithm of time.


class BeamSearch:
    def __init__(self, search: ModelledSearch, start: Candidate) -> None:
        self._search = search
        self._cutoff = _CUTOFF * min(start.seconds, search.leaders()[0].seconds)
        self.times = {start: 1.0}  # The caller adds each measured time, relative to that of `start`.

    def candidates(self) -> Iterator[Candidate]:
        """The best of each family, one random restart, and then the neighbours of the fastest few so far.

        The restart is there because the largest gains lie where the model is wrong. The caller skips repeats.
        """
        yield from [x for x in self._search.leaders() if x.seconds <= self._cutoff][:_FAMILIES]
        beam = sorted(self.times, key=self.times.__getitem__)[:_WIDTH]
        yield from islice(self._restarts(12), 1)
        for rank in zip_longest(*(self._neighbours(parent, 40) for parent in beam)):
            yield from filter(None, rank)

    def _restarts(self, draws: int) -> Iterator[Candidate]:
        for _ in range(draws):
            found = self._search.evaluate(self._search.random.choice(list(self._search.moves.values())).seed())
            if found and found.seconds < inf and found.seconds <= _RESTART_CUTOFF * self._cutoff:
                yield found

    def _neighbours(self, parent: Candidate, draws: int) -> list[Candidate]:
        """Random neighbours that are predicted within the cutoff, roughly fastest first."""
        drawn = (self._search.neighbour(parent, pins=True) for _ in range(draws))
        # A parent may have measured fast though it is predicted slow, and its neighbours will be predicted slow too.
        cutoff = max(self._cutoff, _CUTOFF * parent.seconds)
        kept = {id(x.program): x for x in drawn if x and x.seconds <= cutoff and x.program is not parent.program}
        return sorted(kept.values(), key=lambda x: x.seconds * exp(self._search.random.gauss(0, _RANKING_NOISE)))
