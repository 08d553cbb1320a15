"""Runs the cases of a part in processes, since a CUDA error spoils one for good."""

import inspect
import multiprocessing
import time
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from gpu_parts import Case, Row

CASE_SECONDS = 240  # A kernel that hangs must not take the whole part with it.


@dataclass(frozen=True)
class Result:
    case: str
    row: Row | None = None  # It is None after a failure, and while the case waits to be timed.
    failure: str = ""


def _serve(pipe: Connection) -> None:
    """Start each case that is sent. `None` asks for the rest of one that has yielded."""
    steps: Any = None
    while True:
        try:
            case = pipe.recv()
        except EOFError:
            return
        try:
            steps = case() if case else steps
            pipe.send((next(steps) if inspect.isgenerator(steps) else steps, ""))
        except StopIteration as end:
            pipe.send((end.value, ""))
        except Exception:
            pipe.send((None, traceback.format_exc(limit=-4)[-2000:]))


class Worker:
    """A process that runs cases until one fails. Then a new one takes its place."""

    def __init__(self, deadline: float) -> None:
        self._process: Any = None
        self._deadline = deadline

    def run(self, name: str, case: Case | None) -> Result:
        seconds = min(CASE_SECONDS, self._deadline - time.monotonic())
        if seconds <= 0:
            return Result(name, failure="not reached; name it with --only")
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # A fork would inherit locks that threads hold.
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,))
            self._process.start()
            theirs.close()
        try:
            self._pipe.send(case)
            answer = self._pipe.recv() if self._pipe.poll(seconds) else (None, f"stopped after {seconds:.0f} s")
        except (EOFError, ConnectionError):
            answer = None, "its process died"
        result = Result(name, *answer)
        if result.failure:
            self.close()
        return result

    def close(self) -> None:
        if self._process is not None:
            self._pipe.close()
            self._process.join(2)  # for it to stop its own workers
            self._process.kill()
            self._process.join()
            self._process = None


def results(cases: Mapping[str, Case], count: int, timed: bool, deadline: float) -> Iterator[Result]:
    """Run the cases on `count` processes. Timed ones prepare side by side, and then have the machine in turn."""
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(count))
        workers = [Worker(deadline) for _ in range(count)]
        stack.callback(lambda: list(threads.map(Worker.close, workers)))
        if not timed:
            yield from _on_any(cases, workers, threads)
            return
        names = list(cases)
        for batch in (names[first : first + count] for first in range(0, len(names), count)):
            prepared = list(threads.map(Worker.run, workers, batch, map(cases.get, batch)))
            for worker, result in zip(workers, prepared, strict=False):
                yield result if result.row or result.failure else worker.run(result.case, None)


def _on_any(cases: Mapping[str, Case], workers: list[Worker], threads: ThreadPoolExecutor) -> Iterator[Result]:
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)

    def run(name: str) -> Result:
        worker = idle.get()
        try:
            return worker.run(name, cases[name])
        finally:
            idle.put(worker)

    return threads.map(run, cases)
