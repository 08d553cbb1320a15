"""Runs the modelled search of many regions on all cores. `RegionSearch` gives problems, and gets their outcomes.

Each search is seeded, so its outcome does not depend on which process ran it.
"""

import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from math import inf

from satura.cost.gpu.model import predict
from satura.errors import UnsupportedError
from satura.ir.tiles.gpu.program import GpuProgram
from satura.plan.plan import Binary
from satura.search.backends import build_binary, generate_source, register_counts
from satura.search.garbage import without_collection
from satura.search.measured.predefined import fault_in_region
from satura.search.measured.worker import Worker, WorkerError
from satura.search.modelled.evolution import Candidate, ModelledSearch
from satura.search.modelled.saved_choices import SavedChoices
from satura.search.outcome import Outcome, outcome_of, start_search
from satura.search.problem import Problem
from satura.search.reports import TimingHistory
from satura.targets.host import host

# The winner of another version, compiler or machine, and whether it was timed on this hardware.
Seed = tuple[SavedChoices, bool] | None

_START_SECONDS = 30.0
_MOST_WORKERS = 7  # Each takes about 100 MB.
_ALONE_SECONDS = 1.0  # A worker takes half of this to start, so a shorter search gets none.
_RETRIES = 6
_UNDERRATED = 1.1  # If the true register counts make a program this much slower than the next, that is built too.


class Searchers:
    """This process takes problems from the front of the list, and workers take them from the back."""

    def __init__(self) -> None:
        self._count = min(host().cores - 1, _MOST_WORKERS)
        self._threads = ThreadPoolExecutor(max(self._count, 1))
        self._workers: dict[int, Worker] = {}  # by the thread that waits for each
        self._searched = 0.0  # seconds, in this process

    def search(self, seeds: Mapping[Problem, Seed]) -> Iterator[tuple[Problem, Outcome | None]]:
        problems, given = list(seeds), dict[Problem, Future[Outcome | None]]()
        for at, problem in enumerate(problems):
            if self._count and not given and self._searched > _ALONE_SECONDS:
                # The check of a predefined op may warn, which only this process can do.
                later = (x for x in reversed(problems[at + 1 :]) if not x.calls)
                given = {x: self._threads.submit(self._search_in_worker, x, seeds[x]) for x in later}
            start, future = time.monotonic(), given.get(problem)
            found = future.result() if future and not future.cancel() else None
            # If a worker failed, searching again here raises the error itself.
            yield problem, found or first_outcome(problem, seeds[problem])
            self._searched += time.monotonic() - start

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._workers.values()):
            worker.interrupt()
        self._threads.shutdown()
        for worker in self._workers.values():
            worker.close()

    def _search_in_worker(self, problem: Problem, seed: Seed) -> Outcome | None:
        worker = self._workers.setdefault(threading.get_ident(), Worker(_Searcher))
        try:
            worker.call("begin", timeout=_START_SECONDS)
            found: Outcome | None = worker.call("search", problem, seed, timeout=None)
        except (WorkerError, OSError):
            return None
        return found


class _Searcher:
    """What a worker runs."""

    def search(self, problem: Problem, seed: Seed) -> Outcome | None:
        return first_outcome(problem, seed)


@without_collection()
def first_outcome(problem: Problem, seed: Seed) -> Outcome | None:
    """The cost model's pick. For a CPU its source is not built yet. A lossy problem with no lossy form has none."""
    if seed:
        with suppress(Exception):  # The memo only saves time, whatever another version has put in it.
            return _search(problem, seed)
    return _search(problem, None)


def _search(problem: Problem, seed: Seed) -> Outcome | None:
    search, device, history = start_search(problem), problem.device, TimingHistory()
    if not search.moves:
        return None
    saved, was_timed = seed or (None, False)
    known = saved and search.restore(saved)
    # A program that won by timing on this hardware is better than any that the model could find.
    best = known if known and was_timed and known.seconds < inf else search.run()
    while (ops := best.choices.form.ops) and (fault := fault_in_region(problem, best)):
        history = history.dropping(fault)
        search.forbid(ops)
        best = search.leaders()[0]
    if not device.gpu:
        return outcome_of(search, best, generate_source(best.program, problem.arguments, device), history)
    if best.seconds == inf:
        shapes = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in (*problem.body.inputs, *problem.body.outputs))
        limits = "shared memory, registers and loop turns"
        raise UnsupportedError(f"no program was found within {device.name}'s limits on {limits}, for {shapes}")
    return outcome_of(search, *_build_best(problem, best, search), history)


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
