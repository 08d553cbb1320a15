"""Compares predicted with measured times for many candidates of each program, with and without each term of the model.

python bench/cost_model.py [--candidates 50] [--plot docs/cost-model.png]
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from random import Random

import matplotlib.pyplot as plt
from programs import HELD_OUT, SEEN, problem
from scipy.stats import spearmanr

from satura.cost.cpu.model import predict
from satura.cost.cpu.traffic import traffic
from satura.plan.linking import link_alone
from satura.schedule.cpu.arrange import arrange
from satura.search.backends import build_binary, generate_source
from satura.search.measured.harness import Harness
from satura.search.modelled.evolution import ModelledSearch

SLOWEST = 5  # Candidates predicted this many times slower than the pick are left out, to bound the run.
NONE, ALL = (0, 0, 0), (1, 1, 1)


def variants(candidate, task):
    """The candidate's predicted time under the whole model, and under the model less one term."""
    device, program = task.device, candidate.program
    cycles = arrange(program.kernels, device, candidate.choices.lanes, candidate.choices.pins)[1]

    def time(cycles=cycles, cores=device.cores, caches=device.caches, **rates):
        other = replace(device, cores=cores, caches=caches, rates=replace(device.rates, **rates))
        return sum(predict(program, cycles, other, task.weights))

    kernels = [kernel for kernel in program.kernels if not kernel.once]
    flows = [flow for kernel in kernels for _, own in traffic(kernel, program, device, (0, 0)) for flow in own]
    return {
        "the whole model": time(),
        "no launches and waits": time(per_task=0, per_barrier=0, hand_over=0),
        "no stalls for short runs": time(per_run=NONE, per_page=NONE),
        "no overlap": time(exposed=ALL, exposed_if_prefetched=ALL),
        "no occupancy": time(cores=1),
        "no data movement": time(per_byte=NONE, per_run=NONE, per_page=NONE),
        "no arithmetic": time(cycles=dict.fromkeys(cycles, 0.0)),
        "plain bytes moved": sum(sum(flow.moved) for flow in flows),
    }


def measure(name, count):
    """The model's pick first, then a random sample of the distinct programs that the search came across."""
    task = problem(name)
    search, body = ModelledSearch(task.body, task.device, task.weights), task.body
    pick = search.run()
    for _ in range(2 * count):  # Small searches see too few.
        search.neighbour(search.random.choice(list(search.seen.values())), pins=True)
    pool = [x for x in search.seen.values() if x.seconds <= SLOWEST * pick.seconds]
    Random(0).shuffle(pool)
    chosen = {}
    for candidate in (pick, *pool):
        if len(chosen) < count:
            chosen.setdefault(generate_source(candidate.program, task.arguments, task.device), candidate)
    with ThreadPoolExecutor(task.device.cores) as threads:
        binaries = list(threads.map(lambda binary: build_binary(binary, task.device), chosen))
    harness = Harness(body, task.device, task.weights)
    names = [str(number) for number in range(len(binaries))]
    for key, binary in zip(names, binaries, strict=True):
        if not harness.check(key, link_alone(body, binary, task.device.target)):
            raise SystemExit(f"a candidate of {name} gives a wrong answer")
    return harness.time(names, 7), [variants(candidate, task) for candidate in chosen.values()]


def scores(measured, predicted):
    """The rank correlation, and the time of the first pick over that of the best candidate."""
    first = min(range(len(measured)), key=predicted.__getitem__)
    correlation = spearmanr(measured, predicted)[0] if len(set(predicted)) > 1 else 0
    return correlation, measured[first] / min(measured)


def plot(results, path):
    figure, grid = plt.subplots(4, 6, figsize=(15, 10), layout="constrained")
    for axes in grid.flat[len(results) :]:
        axes.set_visible(False)
    for axes, (name, (measured, predictions)) in zip(grid.flat, results.items(), strict=False):
        across, up = [1e3 * x["the whole model"] for x in predictions], [1e3 * x for x in measured]
        axes.axline((0, 0), slope=1, color="0.7", linewidth=1)
        axes.scatter(across, up, s=12, color="C0" if name in SEEN else "C1")
        axes.scatter(across[0], up[0], s=70, facecolors="none", edgecolors="black")
        axes.set_title(name, fontsize=10)
    figure.supxlabel("predicted, ms (blue: kinds seen while tuning; orange: held out; ring: the model's pick)")
    figure.supylabel("measured, ms")
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, default=50)
    parser.add_argument("--plot", help="write the plot to this file")
    given = parser.parse_args()
    results = {}
    print("| program | held out | candidates | rank correlation | pick over best |\n" + "| --- " * 5 + "|")
    for name in SEEN | HELD_OUT:
        measured, predictions = results[name] = measure(name, given.candidates)
        correlation, loss = scores(measured, [x["the whole model"] for x in predictions])
        held = "yes" if name in HELD_OUT else "no"
        print(f"| {name} | {held} | {len(measured)} | {correlation:.2f} | {loss:.2f} |", flush=True)
    print("\n| model | median rank correlation | held out | pick over best | held out |\n" + "| --- " * 5 + "|")
    for term in predictions[0]:
        found = {name: scores(measured, [x[term] for x in each]) for name, (measured, each) in results.items()}
        groups = [list(found.values()), [found[name] for name in HELD_OUT]]
        cells = [statistics.median(x for x, _ in group) for group in groups]
        cells += [statistics.geometric_mean(x for _, x in group) for group in groups]
        print(f"| {term} | " + " | ".join(f"{cell:.2f}" for cell in cells) + " |")
    if given.plot:
        plot(results, given.plot)


if __name__ == "__main__":
    main()
