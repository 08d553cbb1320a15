"""Compiles graphs in a process of low priority. `AtenRunner` submits a graph, and polls the `Job` that it gets.

A thread would do no good: the search is Python, and would hold the interpreter's lock against the user's calls.
"""

import os
import pickle
import threading
import time
import warnings
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from queue import PriorityQueue

from satura.compiler.pipeline import CompiledGraph, compile_graph
from satura.compiler.predefined import any_registered
from satura.ir.dtypes import Array
from satura.ir.graph.nodes import Graph, walk
from satura.options import Options
from satura.runtime.cpu.launch import build_driver
from satura.search.graph.partitioned import Examples
from satura.search.measured.load import BusyError, undisturbed, watch
from satura.search.measured.worker import Worker

_LOWEST_PRIORITY = 19
_QUIET_SECONDS = 0.5  # The user's program must be idle for this long before a measured search starts.
_MOST_SPOILT = 8  # measured searches of one graph, after which it keeps the plan that it has


@dataclass(eq=False)
class Job:
    """`compiled` is first the cost model's plan, and is replaced once more if a measured search ends."""

    request: bytes
    budget: float
    compiled: CompiledGraph | None = None
    error: Exception | None = None
    warnings: list[tuple[str, type[Warning]]] = field(default_factory=list)
    done: bool = False
    spoilt: int = 0
    process: int = 0  # whose scheduler has it

    def ensure_queued(self) -> None:
        """A forked child inherits its parent's jobs, but not the thread that serves them."""
        if not self.done and self.process != os.getpid():
            self.process = os.getpid()
            _scheduler(self.process).put(self)


def submit(graph: Graph, options: Options, examples: Examples | None) -> Job:
    """The examples hold every weight, so they are copied only if a tolerance needs them."""
    if any_registered():
        warnings.warn("predefined ops are not offered to a background compilation", RuntimeWarning, stacklevel=1)
    arrays = examples() if examples and options.tolerance else None
    # With the nodes listed first, leaves before their users, pickling a deep graph needs no deep recursion.
    request = pickle.dumps((walk(graph.outputs), graph, options, arrays))
    # Only the load on the CPU can be seen, so no timing on a GPU is trusted.
    job = Job(request, options.budget if options.device == "cpu" else 0)
    job.ensure_queued()
    return job


class _Scheduler:
    """A daemon thread that hands jobs to the process in turn. Every first plan comes before any measured search."""

    def __init__(self) -> None:
        self._jobs: PriorityQueue[tuple[bool, int, Job]] = PriorityQueue()
        self._tickets, self._worker = count(), Worker(_Compiler)
        threading.Thread(target=self._serve, name="satura", daemon=True).start()

    def put(self, job: Job) -> None:
        self._jobs.put((job.compiled is not None, next(self._tickets), job))

    def _serve(self) -> None:
        while True:
            *_, job = self._jobs.get()
            try:
                goes_on = self._advance(job)
            except Exception as error:
                job.error, goes_on = error, False
            if goes_on:
                self.put(job)
            else:
                job.request, job.done = b"", True
            if self._jobs.empty():
                self._worker.close()  # An idle process would only hold memory.

    def _advance(self, job: Job) -> bool:
        """Take the job's next step, and say whether it has another."""
        self._worker.call("begin", os.getpid(), timeout=None)
        budget = job.budget if job.compiled else 0
        if budget and not self._worker.call("is_quiet", timeout=None):
            return True
        compiled, said = self._worker.call("compile", job.request, budget, timeout=None)
        job.warnings.extend(said)
        if compiled is None:
            job.spoilt += 1
            return job.spoilt < _MOST_SPOILT
        build_driver(openmp=True)  # Otherwise the first call of the plan would wait for the C compiler.
        job.compiled = compiled
        return budget < job.budget


@cache
def _scheduler(pid: int) -> _Scheduler:
    """One for each process, since a forked child lacks its parent's thread."""
    return _Scheduler()


class _Compiler:
    """What the background process runs."""

    def __init__(self, user: int) -> None:
        os.setpriority(os.PRIO_PROCESS, 0, _LOWEST_PRIORITY)
        watch(user)

    def is_quiet(self) -> bool:
        with suppress(BusyError):
            with undisturbed():
                time.sleep(_QUIET_SECONDS)
            return True
        return False

    def compile(self, request: bytes, budget: float) -> tuple[CompiledGraph | None, list[tuple[str, type[Warning]]]]:
        """The result is None if a timing was spoilt. The memo has kept all that came before it."""
        arrays: list[Array] | None
        _, graph, options, arrays = pickle.loads(request)
        compiled = None
        with warnings.catch_warnings(record=True) as said, suppress(BusyError):
            compiled = compile_graph(graph, replace(options, budget=budget), (lambda: arrays) if arrays else None)
        return compiled, [(str(x.message), x.category) for x in said]
