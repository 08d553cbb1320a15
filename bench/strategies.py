"""Tree, beam and random search at equal budgets. Their winners and the model's pick then race in alternating turns.

python bench/strategies.py [--budget 6] [NAME ...]
"""

import argparse
import statistics
import time
from contextlib import closing

from programs import problem

from satura.plan.linking import link_alone
from satura.search.backends import build_binary, generate_source
from satura.search.measured.checker import Checker
from satura.search.measured.harness import Harness
from satura.search.measured.strategies import BeamSearch, RandomSearch, TreeSearch
from satura.search.measured.tuner import Tuner
from satura.search.modelled.evolution import ModelledSearch
from satura.search.outcome import outcome_of
from satura.search.reports import TimingHistory

STRATEGIES = {"tree": TreeSearch, "beam": BeamSearch, "random": RandomSearch}
NAMES = ["ragged matmul", "convolution", "batched matmul", "matvec", "strided convolution", "depthwise convolution"]
NAMES += ["column variance", "transpose and add"]


def speed_ups(name, budget):
    task = problem(name)
    search, body = ModelledSearch(task.body, task.device, task.weights), task.body
    pick = search.run()
    binary = build_binary(generate_source(pick.program, task.arguments, task.device), task.device)
    first, modelled = outcome_of(search, pick, binary, TimingHistory()), search.seen
    winners = {"model": first.binary}
    for label, strategy in STRATEGIES.items():
        search.seen = dict(modelled)  # None learns from those before it.
        end = time.monotonic() + budget
        with closing(Checker()) as checker:
            tuner = Tuner(task, search, first, set(), strategy)
            while not tuner.is_over and (left := end - time.monotonic()) > 0:
                tuner.round(checker.run, 1, left + 1)
        winners[label] = tuner.outcome.binary
    trial = Harness(body, task.device, task.weights)
    for label, binary in winners.items():
        if not trial.check(label, link_alone(body, binary, task.device.target)):
            raise SystemExit(f"the winner of {label} search on {name} gives a wrong answer")
    model, *others = trial.time(list(winners), 25)
    return [model / seconds for seconds in others]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--budget", type=float, default=6)
    given = parser.parse_args()

    def show(label, row):
        print(f"| {label} | " + " | ".join(f"{x:.2f}" for x in row) + " |", flush=True)

    print("| speed-up over the model's pick | " + " | ".join(STRATEGIES) + " |\n" + "| --- " * 4 + "|")
    rows = []
    for name in given.names:
        rows.append(speed_ups(name, given.budget))
        show(name, rows[-1])
    show("geometric mean", map(statistics.geometric_mean, zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
