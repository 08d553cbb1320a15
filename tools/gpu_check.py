"""Checks Satura on a GPU, with no network: agreement with the reference, a race, and the cost model's proof.

    python tools/gpu_check.py [agree] [race] [model] [--device cuda] [--only REGEX] [--json results.json]

Each part stops within ten minutes, and a failure ends its process, since a CUDA error spoils one for good.
On an emulator or a software adapter it is a rehearsal, at small sizes and with no times. The status is 1 if a case gave
a wrong answer, failed or was not reached. A missed speed is only reported.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from gpu_parts import Row, Setting

from satura.errors import SaturaError
from satura.runtime.gpu.devices import describe, open_queue

PARTS = ("agree", "race", "model")
CASE_SECONDS = 240  # A kernel that hangs must not take the whole part with it.
_MOST_WORKERS = 8


@dataclass(frozen=True)
class Result:
    case: str
    row: Row | None = None
    failure: str = ""


def _serve(pipe: Connection) -> None:
    while True:
        try:
            case = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((case(), ""))
        except Exception:
            pipe.send((None, traceback.format_exc(limit=-4)[-2000:]))


class Worker:
    """A process that runs cases until one fails. Then a new one takes its place."""

    def __init__(self) -> None:
        self._process: Any = None

    def run(self, name: str, case: Callable[[], Row], deadline: float) -> Result:
        seconds = min(CASE_SECONDS, deadline - time.monotonic())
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
            self.stop()
        return result

    def stop(self) -> None:
        if self._process is not None:
            self._pipe.close()
            self._process.join(2)  # for it to stop its own workers
            self._process.kill()
            self._process.join()
            self._process = None


def run_part(name: str, setting: Setting, only: re.Pattern[str], seconds: float) -> list[Result]:
    """Print a table row by row, so that a run which is cut short still tells what it found."""
    deadline, part = time.monotonic() + seconds, importlib.import_module(f"gpu_parts.{name}")
    cases = {key: case for key, case in part.cases(setting).items() if only.search(key)}
    print(f"\n## {name}\n\n| case | {' | '.join(part.COLUMNS)} |\n{'| --- ' * (1 + len(part.COLUMNS))}|", flush=True)
    results = []
    count = 1 if part.TIMES else max(1, min(_MOST_WORKERS, (os.cpu_count() or 1) // 2))
    idle: SimpleQueue[Worker] = SimpleQueue()

    def run(key: str) -> Result:
        worker = idle.get()
        try:
            return worker.run(key, cases[key], deadline)
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        for worker in (Worker() for _ in range(count)):
            stack.callback(worker.stop)
            idle.put(worker)
        for result in stack.enter_context(ThreadPoolExecutor(count)).map(run, cases):
            cells = [_cell(result.row.get(column)) for column in part.COLUMNS] if result.row else ["FAILED"]
            print(f"| {result.case} | {' | '.join(cells)} |", flush=True)
            results.append(result)
    rows = {result.case: result.row for result in results if result.row}
    print(f"\n{len(rows)} of {len(results)} cases passed.", *(part.verdicts(rows) if setting.real else ()), sep="\n")
    for result in results:
        if result.failure:
            print(f"\n{result.case}: {result.failure}")
    return results


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 1000 else f"{value:.3g}"
    return "-" if value is None else str(value)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", default="", type=re.compile, help="the cases whose names hold this pattern")
    parser.add_argument("--budget", type=float, default=8, help="of each program in the race")
    parser.add_argument("--seconds", type=float, default=540, help="for each part")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)!r}; the parts are {', '.join(PARTS)}")
    try:
        open_queue(given.device)
        device = describe(given.device)
    except SaturaError as error:
        parser.exit(2, f"{error}\n")
    in_software = "on the CPU" in describe("webgpu" if given.device.startswith("webgpu") else given.device).name
    setting = Setting(given.device, not in_software, given.budget)
    print(f"# {device.name}" + ("\n\nA rehearsal: no GPU runs this, so it gives no times." if in_software else ""))
    parts = given.parts or PARTS
    report: dict[str, list[Result]] = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"SATURA_CACHE": cache, "HF_HUB_OFFLINE": "1"}  # Nothing is remembered from an earlier run.
        for name in parts:
            report[name] = run_part(name, setting, given.only, given.seconds)
            if given.json:
                found = {"device": device.name, "rehearsal": in_software, "parts": report}
                given.json.write_text(json.dumps(found, indent=1, default=vars))
    return int(any(result.failure for results in report.values() for result in results))


if __name__ == "__main__":
    sys.exit(main())
