"""Checks Satura on a GPU, with no network: agreement with the reference, a race, and the cost model's proof.

    python tools/gpu_check.py [agree] [race] [model] [--device cuda] [--only REGEX] [--json results.json]

It ends within ten minutes, and writes each finding as soon as it has it.
On an emulator or a software adapter it is a rehearsal, at small sizes and with no times. The status is 1 if a case gave
a wrong answer, failed or was not reached. A missed speed is only reported.
"""

import argparse
import importlib
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpu_parts import Setting
from gpu_parts.workers import Result, results

from satura.errors import SaturaError
from satura.runtime.gpu.devices import describe, open_queue
from satura.targets.host import host

PARTS = ("agree", "race", "model")
_MOST_WORKERS = 16  # Each has a context on the GPU, which takes about half a gigabyte.


def run_part(name: str, setting: Setting, only: re.Pattern[str], deadline: float) -> Iterator[Result]:
    """Print a table row by row, so that a run which is cut short still tells what it found."""
    part = importlib.import_module(f"gpu_parts.{name}")
    cases = {key: case for key, case in part.cases(setting).items() if only.search(key)}
    print(f"\n## {name}\n\n| case | {' | '.join(part.COLUMNS)} |\n{'| --- ' * (1 + len(part.COLUMNS))}|", flush=True)
    found = []
    for result in results(cases, min(_MOST_WORKERS, host().cores), part.TIMES, deadline):
        cells = [_cell(result.row.get(column)) for column in part.COLUMNS] if result.row else ["FAILED"]
        print(f"| {result.case} | {' | '.join(cells)} |", flush=True)
        found.append(result)
        yield result
    rows = {result.case: result.row for result in found if result.row}
    print(f"\n{len(rows)} of {len(found)} cases passed.", *(part.verdicts(rows) if setting.real else ()), sep="\n")
    for result in found:
        if result.failure:
            print(f"\n{result.case}: {result.failure}", flush=True)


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
    parser.add_argument("--seconds", type=float, default=570, help="for all parts together")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--profile", action="store_true", help="list each kernel of the race in that file")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)!r}; the parts are {', '.join(PARTS)}")
    try:
        open_queue(given.device)
        device = describe(given.device)
    except SaturaError as error:
        parser.exit(2, f"{error}\n")
    in_software = "on the CPU" in describe("webgpu" if given.device.startswith("webgpu") else given.device).name
    setting = Setting(given.device, not in_software, given.budget, given.profile)
    print(f"# {device.name}" + ("\n\nA rehearsal: no GPU runs this, so it gives no times." if in_software else ""))
    parts, deadline = given.parts or PARTS, time.monotonic() + given.seconds
    report: dict[str, list[Result]] = {}
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"SATURA_CACHE": cache, "HF_HUB_OFFLINE": "1"}  # Nothing is remembered from an earlier run.
        os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "2"}  # The cases take all cores.
        for name in parts:
            for result in run_part(name, setting, given.only, deadline):
                report.setdefault(name, []).append(result)
                if given.json:
                    found = {"device": device.name, "rehearsal": in_software, "parts": report}
                    given.json.write_text(json.dumps(found, indent=1, default=vars))
    return int(any(result.failure for own in report.values() for result in own))


if __name__ == "__main__":
    sys.exit(main())
