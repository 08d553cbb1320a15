"""Writes the coverage page from the results of the suites.

python suites/coverage_page.py docs/coverage.md RESULTS.json ...
"""

import argparse
import json
import re
import statistics
import textwrap
from collections import Counter, defaultdict
from pathlib import Path

OUTCOMES = ["pass", "refused", "random", "wrong", "crash"]
SPEED = "\n## Speed beside eager\n"  # The last section, which `speeds.py` writes on its own.
FILES = "\n## ONNX files\n"  # The section before it. Its times are from `satura bench`, and no suite writes it.
SLOW = 0.5
INTRODUCTION = """# Coverage

The frameworks' own test suites, taken from the installed packages. `make suites` runs them and writes this page. It
keeps its results in `build/suites`, and goes on from those if it is stopped. A refusal names its cause. Without
`strict`, the op then runs in PyTorch or in ONNX Runtime.
"""


def cell(text):
    return "`" + " ".join(text.split()).replace("`", "'").replace("|", r"\|") + "`"


def summary(reports):
    yield f"| suite | version | cases | {' | '.join(OUTCOMES)} |"
    yield "| --- | --- |" + " ---: |" * (1 + len(OUTCOMES))
    for report in reports:
        counts = Counter(result["outcome"] for result in report["results"].values())
        passed = f"{counts['pass']} ({counts['pass'] / counts.total():.0%})"
        rest = " | ".join(str(counts[outcome]) for outcome in OUTCOMES[1:])
        yield f"| {report['suite']} | {report['version']} | {counts.total()} | {passed} | {rest} |"


def cause(result):
    """Without the name of a default overload."""
    return re.sub(r"\.default\b", "", result["reason"])[:160]


def section(report, listed):
    """Cases that an earlier section has listed with the same outcome are left out."""
    yield f"\n## {report['suite']}"
    for paragraph in report["method"].split("\n\n"):
        if paragraph not in listed:
            yield "\n" + textwrap.fill(paragraph, 120)
        listed.add(paragraph)
    causes, repeats = defaultdict(list), 0
    for name, result in sorted(report["results"].items()):
        if (name, result["outcome"]) in listed:
            repeats += 1
        elif result["outcome"] != "pass":
            causes[result["outcome"], cause(result)].append(name)
            listed.add((name, result["outcome"]))
    if repeats:
        yield f"\n{repeats} of the cases that do not pass are listed above."
    if causes:
        yield "\n| outcome | cause | cases |\n| --- | --- | --- |"
    for (outcome, reason), names in sorted(causes.items(), key=lambda item: (-OUTCOMES.index(item[0][0]), item[0])):
        yield f"| {outcome} | {cell(reason)} | {', '.join(map(cell, names))} |"


def page(reports):
    listed = set()
    lines = [INTRODUCTION, *summary(reports), *(line for report in reports for line in section(report, listed))]
    return "\n".join(lines) + "\n"


def speedups(results):
    """Of the entries that were timed, the slowest first."""
    timed = {name: result["eager"] / result["satura"] for name, result in results.items() if "satura" in result}
    return dict(sorted(timed.items(), key=lambda item: item[1]))


def speeds(report):
    results, timed = report["results"], speedups(report["results"])
    counts = Counter(result["outcome"] for result in results.values())
    slow = {name: speedup for name, speedup in timed.items() if speedup < SLOW}
    figures = (
        f"With PyTorch {report['version']}, in {report['dtype']}, on {report['machine']}: {len(timed)} entries were "
        f"timed, {counts['refused']} were refused, and {counts['small']} have no sample that could be enlarged. The "
        f"geometric mean of the speed-ups is {statistics.geometric_mean(timed.values()):.2f}x. The table has those "
        f"under {SLOW}x."
    )
    yield from (textwrap.fill(paragraph, 120) + "\n" for paragraph in (report["method"], figures))
    yield "| entry | arguments | Satura, ms | eager, ms | speed-up |\n| --- | --- | ---: | ---: | ---: |"
    for name, result in results.items():
        if result["outcome"] in ("wrong", "crash"):
            yield f"| {cell(name)} | {cell(cause(result))} | | | {result['outcome']} |"
    for name, speedup in slow.items():
        times = " | ".join(f"{1e3 * results[name][side]:.2f}" for side in ("satura", "eager"))
        yield f"| {cell(name)} | {cell(results[name]['sample'][:80])} | {times} | {speedup:.2f}x |"


def write_speeds(path, report):
    before = path.read_text(encoding="utf-8").partition(SPEED)[0]
    path.write_text("\n".join([before + SPEED, *speeds(report), ""]), encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("page", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    args = parser.parse_args()
    kept = args.page.read_text(encoding="utf-8").partition(FILES)[1:] if args.page.exists() else ()
    text = page([json.loads(path.read_bytes()) for path in args.results])
    args.page.write_text("".join([text, *kept]), encoding="utf-8")


if __name__ == "__main__":
    main()
