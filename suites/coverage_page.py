"""Writes the coverage page from the results of the suites.

python suites/coverage_page.py docs/coverage.md RESULTS.json ...
"""

import argparse
import json
import re
import textwrap
from collections import Counter, defaultdict
from pathlib import Path

OUTCOMES = ["pass", "refused", "wrong", "crash"]
INTRODUCTION = """# Coverage

The frameworks' own test suites, taken from the installed packages. `make suites` runs them and writes this page. It
keeps its results in `build/suites`, and goes on from those if it is stopped. A refusal names its cause; from PyTorch,
and without `strict`, the op then runs in PyTorch.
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("page", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    args = parser.parse_args()
    args.page.write_text(page([json.loads(path.read_bytes()) for path in args.results]), encoding="utf-8")


if __name__ == "__main__":
    main()
