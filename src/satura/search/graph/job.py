"""One stretch of a region's modelled search, from plain data to plain data, so that any process can run it."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from satura.cost.common import operation_count
from satura.cost.gpu.model import predict
from satura.errors import UnsupportedError
from satura.ir.tiles.gpu.program import GpuProgram
from satura.plan.plan import Binary
from satura.search.backends import build_binary, generate_source, register_counts
from satura.search.garbage import without_collection
from satura.search.measured.predefined import fault_in_region
from satura.search.modelled.draft import Draft, axis_sizes
from satura.search.modelled.evolution import Candidate, ModelledSearch
from satura.search.modelled.saved_choices import SavedChoices, resized, save_choices
from satura.search.outcome import Outcome, outcome_of, runners_up, start_search
from satura.search.problem import Problem
from satura.search.reports import TimingHistory

# The winner of another version, compiler or machine, and whether it was timed on this hardware.
Seed = tuple[SavedChoices, bool] | None

_INHERITED = 3  # programs of a relative that a search starts from
_TRUSTED = 1.03  # If the best of those is this much slower than the region's own, the relative is too far to help.
_ADAPTING = 0.25  # the share of its effort that a search spends if a relative has done the exploring
_RETRIES = 6
_UNDERRATED = 1.1  # If the true register counts make a program this much slower than the next, that is built too.


@dataclass(frozen=True)
class Job:
    problem: Problem
    effort: float  # that the region is to have had in all
    least: float  # the part of it that is given whatever the time
    deadline: float  # for the rest, on the monotonic clock
    finish: bool  # whether to print the winner too
    draft: Draft | None = None  # from an earlier job
    relative: Draft | None = None  # of the nearest region of the same structure
    seed: Seed = None


class Result(NamedTuple):
    """A lossy problem with no lossy form has neither. For a CPU, the outcome's source is not built yet."""

    draft: Draft | None
    outcome: Outcome | None


@without_collection()
def run(job: Job) -> Result:
    if job.seed:
        with suppress(Exception):  # The memo only saves time, whatever another version has put in it.
            return _run(job)
    return _run(replace(job, seed=None))


def _run(job: Job) -> Result:
    problem, search, history = job.problem, start_search(job.problem), TimingHistory()
    if not search.moves:
        return Result(None, None)
    best, effort = _best(job, search)
    while job.finish and (ops := best.choices.form.ops) and (fault := fault_in_region(problem, best)):
        history = history.dropping(fault)
        search.forbid(ops)
        best = search.leaders()[0]
    if problem.device.gpu and best.seconds == inf:
        shapes = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in (*problem.body.inputs, *problem.body.outputs))
        limits = f"{problem.device.name}'s limits on shared memory, registers and loop turns"
        raise UnsupportedError(f"no program was found within {limits}, for {shapes}")
    kept = [best, *runners_up(search), *(search.ranked()[: 1 + _RETRIES] if problem.device.gpu else ())]
    choices = [
        save_choices(x.choices) for at, x in enumerate(kept) if all(x.program is not y.program for y in kept[:at])
    ]
    ranked = search.ranked_before + len(search.seen)
    operations = sum(operation_count(kernel) for kernel in best.program.kernels if not kernel.once)
    draft = Draft(axis_sizes(problem), tuple(choices), best.seconds, effort, ranked, operations)
    if not job.finish:
        return Result(draft, None)
    if problem.device.gpu:
        best, binary = _build_best(problem, best, search)
    else:
        binary = generate_source(best.program, problem.arguments, problem.device)
    return Result(draft, outcome_of(search, best, binary, history, effort))


def _best(job: Job, search: ModelledSearch) -> tuple[Candidate, float]:
    """The winner, and the effort that it counts as having had."""
    saved, was_timed = job.seed or (None, False)
    known = saved and search.restore(saved)
    if known and was_timed and known.seconds < inf:
        return known, 1.0  # A program that won by timing on this hardware is better than any that the model could find.
    own, had = (search.resume(job.draft.choices, job.draft.ranked), job.draft.effort) if job.draft else (None, 0.0)
    effort = job.effort if job.effort == job.least or time.monotonic() < job.deadline else job.least
    # A finished region counts in full even if time ran out. Otherwise each later run would wait for more of it.
    granted = max(had, job.effort if job.finish else effort)
    if own and effort <= had:
        return own, granted
    if had:
        search.random.seed(search.ranked_before)  # Otherwise it would draw the same programs again.
    inherited = _inherit(job.relative, axis_sizes(job.problem), search, _INHERITED if effort else 1)
    is_trusted = own is not None and inherited < _TRUSTED * own.seconds
    adapts = is_trusted and job.relative is not None and job.relative.covers(effort)
    share = _ADAPTING if adapts else 1.0
    return search.run(share * max(0, effort - had), not adapts, job.deadline, share * (job.least - had)), granted


def _inherit(relative: Draft | None, sizes: dict[str, int], search: ModelledSearch, count: int) -> float:
    """Price a relative's best programs at this region's sizes. Gives the least of their seconds."""
    if relative is None:
        return inf
    found = (search.restore(x) for saved in relative.choices[:count] for x in resized(saved, relative.sizes, sizes))
    return min((x.seconds for x in found if x), default=inf)


def _build_best(problem: Problem, best: Candidate, search: ModelledSearch) -> tuple[Candidate, Binary]:
    """Build the model's choice for a GPU. It is priced again with its true register counts, and may lose to another."""
    device, found = problem.device, list[tuple[Candidate, Binary]]()
    for candidate in (best, *(x for x in search.ranked() if x.program is not best.program))[: 1 + _RETRIES]:
        if found and min(x.seconds for x, _ in found) <= _UNDERRATED * candidate.seconds:
            break
        binary = build_binary(generate_source(candidate.program, problem.arguments, device), device)
        if not (isinstance(candidate.program, GpuProgram) and (counts := register_counts(binary, device))):
            return candidate, binary
        found.append((replace(candidate, kernel_seconds=predict(candidate.program, device, counts)), binary))
    return min(found, key=lambda pair: pair[0].seconds)
