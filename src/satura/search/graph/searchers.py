"""Runs the modelled search of many regions on all cores. `RegionSearch` gives jobs, and gets their results.

Each search is seeded, so its result does not depend on which process ran it.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from satura.search.graph.job import Job, Result, run
from satura.search.measured.worker import Worker, WorkerError
from satura.targets.host import host

_START_SECONDS = 30.0
_MOST_WORKERS = 7  # Each takes about 100 MB.
_ALONE_SECONDS = 1.0  # A worker takes half of this to start, so a shorter search gets none.


class Searchers:
    """This process takes jobs from the front of the list, and workers take them from the back."""

    def __init__(self) -> None:
        self._count = min(host().cores - 1, _MOST_WORKERS)
        self._threads = ThreadPoolExecutor(max(self._count, 1))
        self._workers: dict[int, Worker] = {}  # by the thread that waits for each
        self._searched = 0.0  # seconds, in this process

    def search(self, jobs: Sequence[Job]) -> Iterator[Result]:
        given: dict[int, Future[Result | None]] = {}
        for at, job in enumerate(jobs):
            if self._count and not given and self._searched > _ALONE_SECONDS:
                # The check of a predefined op may warn, which only this process can do.
                later = (n for n in range(len(jobs) - 1, at, -1) if not jobs[n].problem.calls)
                given = {n: self._threads.submit(self._search_in_worker, jobs[n]) for n in later}
            start, future = time.monotonic(), given.get(at)
            found = future.result() if future and not future.cancel() else None
            # If a worker failed, searching again here raises the error itself.
            yield found or run(job)
            self._searched += time.monotonic() - start

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._workers.values()):
            worker.interrupt()
        self._threads.shutdown()
        for worker in self._workers.values():
            worker.close()

    def _search_in_worker(self, job: Job) -> Result | None:
        worker = self._workers.setdefault(threading.get_ident(), Worker(_Searcher))
        try:
            worker.call("begin", timeout=_START_SECONDS)
            found: Result = worker.call("search", job, timeout=None)
        except (WorkerError, OSError):
            return None
        return found


class _Searcher:
    """What a worker runs."""

    def search(self, job: Job) -> Result:
        return run(job)
