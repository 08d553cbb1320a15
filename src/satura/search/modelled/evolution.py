"""Hill climbing over a region's choices, ranked by the cost model. A `Job` runs it with some effort, and the measured
search draws further candidates from it."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from math import ceil, inf
from random import Random
from typing import Any

from satura.cost.arithmetic import least_work
from satura.egraph.choices import Choices, simplifications
from satura.egraph.extract import DeadEndError, extract
from satura.egraph.forms import Form
from satura.egraph.saturate import Limits, lossy_rules
from satura.egraph.space import SearchSpace
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph
from satura.ir.tiles.gpu.memory import narrowest
from satura.ir.tiles.gpu.program import GpuProgram
from satura.ir.tiles.program import CpuProgram
from satura.ir.values.nodes import Predefined, Rebased, Reduction, Running, Value, Write, is_contraction, walk
from satura.ir.values.predefined import OpSpec
from satura.partition.naming import name_axes
from satura.schedule.cpu.stores import is_worth_streaming
from satura.search.backends import schedule_term
from satura.search.modelled.computed_tiles import ComputedTiles, Outline
from satura.search.modelled.crossed_tiles import crossed_choices
from satura.search.modelled.gpu_moves import GpuMoves
from satura.search.modelled.gpu_tiles import GpuTiles
from satura.search.modelled.moves import Moves
from satura.search.modelled.saved_choices import SavedChoices, restore_choices
from satura.search.modelled.staged_tiles import staged_choices
from satura.targets.device import Device, has_lossy_matrices

_FORMS_RANKED = 200
_FORMS_SEARCHED = 4
_FORMS_WITH_OPS = 2  # for each set of predefined ops
_WORK_SLACK = 1.5  # A form with this much more arithmetic than the leanest is not searched.
_FAMILIES = 6  # The first stage climbs from this many, and each later one from the better half.
_FIRST_DRAWS = 8  # starting points for a first plan on a GPU, if no computed tiles fit its limits
_EVALUATIONS = 6  # that a whole search makes for each of its `_steps`, about
_TIE = 1.0005  # A simpler program may be this many times slower.
_GAIN = 1.003  # A climb ends once half of its steps in a row have gained less.
_NEGLIGIBLE = 3e-6  # seconds. A shorter region is not searched.
_BRIEF = 3e-4  # seconds of one core. A shorter region has less to gain, and is climbed half as far.


@dataclass(frozen=True, eq=False)
class Candidate:
    """The tile program that some choices lead to, with its predicted time."""

    choices: Choices
    program: CpuProgram | GpuProgram
    rules: tuple[str, ...]  # the loop rules behind it. The algebraic ones are in `choices.form`.
    kernel_seconds: list[float]  # predicted

    @property
    def seconds(self) -> float:
        return sum(self.kernel_seconds)

    @property
    def family(self) -> object:
        """Programs that differ in this are far apart: moves seldom lead from a good one to the other."""
        kernels = sum(not kernel.once for kernel in self.program.kernels)
        return (
            self.choices.form,
            frozenset(self.choices.lanes.items()),
            kernels,
            self.choices.streams,
            "roll" in self.rules,
        )


def _multiplies_singles(value: Value) -> bool:
    return is_contraction(value) and any(narrowest(x) is DType.float32 for x in value.operands[0].operands)


def _uses_its_leaders(form: Form) -> bool:
    """A leader that leads nothing is only a slower fold, and one with a fold of its own beside it is wasted."""
    values = walk(form.roots)
    leading = {x.running for x in values if isinstance(x, Rebased)}
    plain = {(x.band, x.x) for x in values if isinstance(x, Reduction)}
    return all(x in leading and (x.band, x.x) not in plain for x in values if isinstance(x, Running))


def _carried_over(choices: Choices, form: Form) -> Choices:
    """The same choices in another form, so that a predefined op is first tried in the best loops without it."""
    own = {form.classes[x]: x for x in walk(form.roots)}
    new: dict[Any, Any] = {x: own[owner] for x, owner in choices.form.classes.items() if owner in own} | {None: None}

    def moved(table: Mapping[Any, Any]) -> dict[Any, Any]:
        return {new[x]: each for x, each in table.items() if x in new}

    return Choices(form, moved(choices.loops), moved(choices.places), choices.lanes, moved(choices.pins))


class ModelledSearch:
    """The candidates of one region. It is seeded, so the same region on the same device gives the same ones."""

    def __init__(
        self,
        region: Graph,
        device: Device,
        weights: int = 0,
        limits: Limits = Limits(),  # noqa: B008
        calls: Sequence[Predefined] = (),
    ) -> None:
        self.region, self.device, self.weights = region, device, weights
        self.lossy = limits.lossy
        self.space = SearchSpace(name_axes(region), limits, calls)
        self.random = Random(0)
        alone, forms = [frozenset([call.site.op]) for call in calls], self._promising_forms()
        # The form with all ops on offer may call only some, where one op covers what another would compute.
        together = [next(self.space.forms([call.site.op for call in calls])).ops] if calls else []
        for some in dict.fromkeys([*alone, *together]):
            forms += self._promising_forms(some)[:_FORMS_WITH_OPS]
        self.moves = {form: (GpuMoves if device.gpu else Moves)(form, device, self.random) for form in forms}
        self.seen: dict[object, Candidate] = {}
        self.ranked_before = 0  # other candidates, which an earlier search of the region priced
        self._is_resumed = False
        self._deadline, self._owed = inf, 0.0  # The deadline waits until no more evaluations are owed.

    def _promising_forms(self, ops: frozenset[OpSpec] = frozenset()) -> list[Form]:
        """The form as written, and for each set of rules the one with least work. A lossy search takes lossy ones."""
        written, *others = islice(self.space.forms(ops), _FORMS_RANKED)
        others = [form for form in others if not ops or form.ops == ops]
        # With TF32 on offer, any form of a product of float32 is a lossy one.
        rounds = has_lossy_matrices(self.device) and any(map(_multiplies_singles, walk(self.space.roots)))
        needs_rule = self.lossy and not rounds
        others = [form for form in others if not needs_rule or not lossy_rules().isdisjoint(form.rules)]
        work = {form: least_work(form.roots) for form in (written, *others)}
        lean: dict[frozenset[str], Form] = {}
        for form in sorted(others, key=work.__getitem__):
            if work[form] <= _WORK_SLACK * min(work.values()) and _uses_its_leaders(form):
                lean.setdefault(frozenset(form.rules), form)
        return [*([] if needs_rule else [written]), *lean.values()][:_FORMS_SEARCHED]

    def evaluate(self, choices: Choices) -> Candidate | None:
        """None if no term can be extracted for these choices."""
        self._owed -= 1
        try:
            term = extract(self.space, choices)
        except DeadEndError:
            return None
        tables = (term.stores, choices.lanes, choices.pins)
        key = (term.roots, *(frozenset(table.items()) for table in tables), choices.config, choices.streams)
        if key not in self.seen:
            program, seconds = schedule_term(term, choices, self.device, self.weights)
            self.seen[key] = Candidate(choices, program, term.rules, seconds)
        return replace(self.seen[key], choices=choices)

    def restore(self, saved: SavedChoices) -> Candidate | None:
        """The candidate for choices that an earlier search saved, if they still lead to a program."""
        choices = restore_choices(saved, self.moves, self.space.roots)
        return self.evaluate(choices) if choices else None

    def resume(self, saved: Sequence[SavedChoices], ranked: int) -> Candidate | None:
        """Restore the best candidates of an earlier search, which priced `ranked` in all. Gives the first."""
        first, *_ = map(self.restore, saved)
        self.ranked_before, self._is_resumed = ranked - len(self.seen), first is not None
        return first

    def neighbour(self, candidate: Candidate, pins: bool = False) -> Candidate | None:
        return self.evaluate(self.moves[candidate.choices.form].neighbour(candidate.choices, candidate.program, pins))

    def ranked(self) -> list[Candidate]:
        return sorted(self.seen.values(), key=lambda candidate: candidate.seconds)

    def leaders(self, ops: frozenset[OpSpec] | None = None) -> list[Candidate]:
        """The best candidate of each family, best first. With `ops`, of those that call just these."""
        best: dict[object, Candidate] = {}
        for candidate in self.ranked():
            if ops is None or candidate.choices.form.ops == ops:
                best.setdefault(candidate.family, candidate)
        return list(best.values())

    def best_per_op_set(self) -> list[Candidate]:
        """The best candidate for each set of predefined ops. Their costs are guesses, so all should be timed."""
        sets = dict.fromkeys(form.ops for form in self.moves)
        return [x for ops in sets for x in self.leaders(ops)[:1] if x.seconds < inf] if len(sets) > 1 else []

    def forbid(self, ops: Collection[OpSpec]) -> None:
        """Forget every program that calls one of `ops`."""
        self.moves = {form: moves for form, moves in self.moves.items() if form.ops.isdisjoint(ops)}
        self.seen = {key: x for key, x in self.seen.items() if x.choices.form in self.moves}

    def run(self, effort: float = 1.0, explores: bool = True, deadline: float = inf, least: float = 0.0) -> Candidate:
        """The best program. Generated code is searched first, and then each set of predefined ops on its own.

        `effort` is the share of a full search to make, and 0 gives a first plan. Unless it `explores`, the search only
        climbs from the candidates that it has. It ends at `deadline` on the monotonic clock, but not before it has
        made the effort `least`.
        """
        self._deadline, self._owed = deadline if least < effort else inf, _EVALUATIONS * least * self._steps
        found = [self._run(ops, effort, explores) for ops in dict.fromkeys(form.ops for form in self.moves)]
        found += [self._with_other_stores(x) for x in found if x]
        best = min(filter(None, found), key=lambda candidate: candidate.seconds, default=None)
        if (best is None or best.seconds == inf) and (effort, explores, deadline) != (1, True, inf):
            return self.run()  # Few programs are within the device's limits, and one must be found at any price.
        assert best
        return best

    def _run(self, ops: frozenset[OpSpec], effort: float, explores: bool) -> Candidate | None:
        """Find starting points, then climb from the best of several families, and from fewer as it goes on."""
        steps = ceil(effort * self._steps)
        own = [moves for form, moves in self.moves.items() if form.ops == ops]
        for leader in self.leaders(frozenset())[:_FAMILIES] if ops else ():
            for moves in own:
                self.evaluate(_carried_over(leader.choices, moves.form))
        if not self._is_resumed:
            (self._compute_gpu_tiles if self.device.gpu else self._compute_tiles)(own)
        if explores and (effort or not self.leaders(ops) or self.leaders(ops)[0].seconds < 2 * _NEGLIGIBLE):
            self.evaluate(own[0].plainest())
        if self.leaders(ops) and self.leaders(ops)[0].seconds < _NEGLIGIBLE:
            return self.leaders(ops)[0]
        is_lost = self.device.gpu and not any(x.seconds < inf for x in self.leaders(ops))
        draws = max(2 * steps, _FIRST_DRAWS if is_lost else 0)
        for _ in range(draws // len(own) + 1 if draws and explores else 0):
            for moves in own if self._has_time else ():
                self.evaluate(moves.seed())
        if not (self.leaders(ops) and steps):
            return next(iter(self.leaders(ops)), None)
        if self.leaders(ops)[0].seconds * self.device.cores < _BRIEF:
            steps //= 2
        width = ceil(_FAMILIES * effort)
        while width:
            leaders = self.leaders(ops)[:width]
            for leader in leaders:
                if leader.seconds <= (1 + width / 4) * leaders[0].seconds:
                    self._climb(leader, 2 * steps // width)
            width //= 2
        return self._simplify(self.leaders(ops)[0])

    def _with_other_stores(self, candidate: Candidate) -> Candidate | None:
        """It is of another family, so that the measured search tries it too."""
        targets = (x.target for x in self.space.roots if isinstance(x, Write))
        if self.device.gpu or not any(is_worth_streaming(x, self.device) for x in targets):
            return None
        return self.evaluate(replace(candidate.choices, streams=not candidate.choices.streams))

    def _compute_gpu_tiles(self, own: Sequence[Moves]) -> None:
        best = inf
        for moves in sorted(own, key=lambda moves: least_work(moves.form.roots)):
            assert isinstance(moves, GpuMoves)
            best = GpuTiles(moves, lambda x: found.seconds if (found := self.evaluate(x)) else inf).settle(best)

    def _compute_tiles(self, own: Sequence[Moves]) -> None:
        """Settle one decision after another, and then price the other forms with the same ones."""
        if [choices for moves in own for choices in staged_choices(moves) if self.evaluate(choices)]:
            return
        first, *others = map(ComputedTiles, sorted(own, key=lambda moves: least_work(moves.form.roots)))
        prices: dict[object, float] = {}

        def seconds(tiles: ComputedTiles, outline: Outline) -> float:
            choices = tiles.choices(outline)
            key = (tiles, *(frozenset(table.items()) for table in (choices.loops, choices.places, choices.lanes)))
            if key not in prices:
                prices[key] = found.seconds if (found := self.evaluate(choices)) else inf
            return prices[key]

        def settled(tiles: ComputedTiles, outline: Outline, decisions: Sequence[str]) -> Outline:
            for decision in decisions:
                outline = min(tiles.alternatives(outline, decision), key=partial(seconds, tiles))
            return outline

        best = settled(first, Outline(), ("apart", "lanes", "band", "grain", "folds"))
        best = min(best, best._replace(grain=1 - best.grain, folds=1), key=partial(seconds, first))
        for choices in crossed_choices(min(own, key=lambda moves: least_work(moves.form.roots))):
            self.evaluate(choices)
        for tiles in others:
            settled(tiles, best, ["folds"])
        for tiles in (x for x in (first, *others) if x.may_split):
            settled(tiles, Outline(shares=1), ("lanes", "folds"))

    @cached_property
    def _steps(self) -> int:
        """Half the evaluations of each stage of a full search."""
        values = walk(self.space.roots)
        folds = sum(isinstance(x, Reduction) for x in values)
        return 12 + 6 * min(folds, 3) + 36 * min(sum(map(is_contraction, values)), 2)

    @property
    def _has_time(self) -> bool:
        return self._deadline == inf or self._owed > 0 or time.monotonic() < self._deadline

    def _climb(self, current: Candidate, steps: int) -> None:
        start, stale = current, 0
        for _ in range(steps):
            found = self.neighbour(current)
            stale = 0 if found and found.seconds * _GAIN < current.seconds else stale + 1
            # Sideways steps cross the plateaus between one gain and the next.
            if found and found.seconds <= current.seconds:
                current = found
            if stale > steps // 2 or not self._has_time:
                break
        if current is not start:
            self._simplify(current)

    def _simplify(self, current: Candidate) -> Candidate:
        """Undo each choice that does not lower the predicted time."""
        for edit in simplifications(current.choices):
            found = self.evaluate(edit(current.choices))
            if found and found.seconds <= current.seconds * _TIE:
                current = found
        return current
