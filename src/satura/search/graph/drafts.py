"""The best known draft of each region, in this compilation or in the memo, and who is whose relative."""

from satura.search.cache.keys import region_key, structure_key
from satura.search.cache.memo import Memo
from satura.search.modelled.draft import Draft, axis_sizes, nearest
from satura.search.outcome import Outcome, draft_behind
from satura.search.problem import Problem


class Drafts:
    def __init__(self, memo: Memo) -> None:
        self._memo = memo
        self._known: dict[str, dict[str, Draft]] = {}  # by structure, and then by region
        self._unsaved: dict[Problem, Draft] = {}

    def get(self, problem: Problem) -> Draft | None:
        return self._alike(problem).get(region_key(problem))

    def put(self, problem: Problem, draft: Draft) -> None:
        if draft != self.get(problem):
            self._alike(problem)[region_key(problem)] = self._unsaved[problem] = draft

    def recover(self, problem: Problem, outcome: Outcome) -> None:
        """A process that was killed has stored its outcomes, but not its drafts."""
        if (draft := self.get(problem)) is None or draft.effort < outcome.effort:
            self.put(problem, draft_behind(outcome))

    def relative(self, problem: Problem, effort: float) -> Draft | None:
        """The nearest region of the same structure that has had about this effort, or else any search at all."""
        others = [x for key, x in self._alike(problem).items() if x.effort and key != region_key(problem)]
        return nearest([x for x in others if x.covers(effort)] or others, axis_sizes(problem))

    def save(self) -> None:
        """All at once, since a transaction takes longer than a first plan."""
        if self._unsaved:
            self._memo.put_drafts(self._unsaved)
            self._unsaved = {}

    def _alike(self, problem: Problem) -> dict[str, Draft]:
        if (structure := structure_key(problem)) not in self._known:
            self._known[structure] = self._memo.drafts(structure)
        return self._known[structure]
