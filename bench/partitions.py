"""Compares predicted with measured times for whole partitions of programs: with other borders, chains and rewrites.

python bench/partitions.py [--partitions 10]
"""

import argparse
import statistics
from contextlib import closing
from functools import partial
from random import Random

import numpy as np
from cost_model import scores
from programs import attention

from satura import Tensor
from satura.compiler.predefined import calls_in
from satura.frontends.tensor.tensor import node_of
from satura.frontends.tensor.tracing import tracing
from satura.ir.graph.layers import computes
from satura.ir.graph.nodes import Graph, Reduce, behind_views, walk
from satura.partition.stages import chain_of, chains_ending, with_chains
from satura.runtime.memory import aligned_copy
from satura.search.graph.alternatives import Alternatives
from satura.search.graph.hand_overs import hand_overs
from satura.search.graph.partitioned import PartitionedGraph
from satura.search.graph.regions import RegionSearch
from satura.search.graph.rewriting import STABLE
from satura.search.measured.timing import median_time, time_in_turns
from satura.targets.host import host

NUMBERS = np.random.default_rng(0)


def normal(*shape):
    return NUMBERS.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)


def blurs(x):
    for _ in range(2):
        x = x[:-2] + x[1:-1] + x[2:]
        x = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 9
    return x


def bottleneck(x):
    wide = x.conv(normal(96, 16, 1, 1)).relu().conv(normal(96, 1, 3, 3), padding=1, groups=96).relu()
    return x + wide.conv(normal(16, 96, 1, 1))


def gated(x):
    y = x.rms_norm(normal(48))
    return x + ((y @ normal(48, 128)).silu() * (y @ normal(48, 128))) @ normal(128, 48)


PROGRAMS = {
    "blurs": (blurs, (1500, 2000)),
    "bottleneck": (bottleneck, (2, 16, 96, 96)),
    "gated layer": (gated, (20000, 48)),
    "attention": (attention, *[(6, 700, 32)] * 3),
    "norm and activation": (lambda x, y: (x + y).layer_norm().gelu().softmax(-1), (3000, 700), (3000, 700)),
}


def drawn(graph, random):
    """Rewrites at random prices, and then either further borders or one chain."""
    space = Alternatives(PartitionedGraph(graph, host(), calls_in))
    space.grow(space.first, STABLE)
    prices = {step: random.random() for step in space.turns}
    parts = space.program(space.space.cheapest(prices, space.first.parts.roots, lambda _: 0.1)).parts
    ends = (chains_ending(parts.regions, at, parts.needed) for at in range(len(parts.regions)))
    chains = [chain for own in ends for members in own if (chain := chain_of(members))]
    if chains and random.random() < 0.5:
        return parts.regrouped(partial(with_chains, chains=[random.choice(chains)]))
    nodes = walk(parts.graph.outputs)
    terms = {behind_views(x.x) for x in nodes if isinstance(x, Reduce)}  # Nobody would store a matmul's products.
    chance = random.random() ** 2
    borders = [x for x in nodes if computes(x) and x not in terms and random.random() < chance]
    return PartitionedGraph(parts.graph, host(), calls_in, borders)


def measure(name, count, regions):
    """The seconds of each partition, with what the model and the bytes of its kernels' tensors predict."""
    function, *shapes = PROGRAMS[name]
    arrays = [normal(*shape) for shape in shapes]
    with tracing(arrays, freeze=True) as trace:
        output = node_of(function(*map(Tensor, tuple(trace.inputs))))
    graph, random, distinct = Graph(tuple(trace.inputs), (output,)), Random(0), {}
    for parts in (drawn(graph, random) for _ in range(4 * count)):
        if len(distinct) < count:
            distinct.setdefault(frozenset(parts.uses.items()), parts)
    arrays, timers, predictions = list(map(aligned_copy, (*arrays, *trace.captured))), [], []
    for parts in distinct.values():
        outcomes = regions.stable_programs(parts)
        bound, call = parts.bind_examples(arrays, parts.plan(outcomes))
        timers.append(partial(median_time, partial(call, bound), 0.02, 3))
        kernels = [x for body, n in parts.uses.items() for x in outcomes[body].report.kernels * n if not x.once]
        predictions.append((sum(x.predicted for x in kernels) + hand_overs(parts), sum(x.far_bytes for x in kernels)))
    return time_in_turns(timers, 7), predictions


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--partitions", type=int, default=10)
    given, rows = parser.parse_args(), []
    print("| program | partitions | rank correlation | by bytes alone | pick over best | by bytes alone |")
    print("| --- " * 6 + "|")
    with closing(RegionSearch(host(), 0)) as regions:
        for name in PROGRAMS:
            measured, predictions = measure(name, given.partitions, regions)
            whole, by_bytes = (scores(measured, each) for each in zip(*predictions, strict=True))
            rows.append(cells := (whole[0], by_bytes[0], whole[1], by_bytes[1]))
            print(f"| {name} | {len(measured)} | " + " | ".join(f"{x:.2f}" for x in cells) + " |", flush=True)
    print("| median | | " + " | ".join(f"{statistics.median(x):.2f}" for x in zip(*rows, strict=True)) + " |")


if __name__ == "__main__":
    main()
