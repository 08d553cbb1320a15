"""Running a graph with programs that are drawn at random from its e-graphs, in place of the searched ones."""

import math
from dataclasses import replace
from itertools import islice
from unittest.mock import patch

import numpy as np

from satura.egraph.choices import INLINE, NEAR, Choices
from satura.egraph.extract import DeadEndError, extract
from satura.egraph.saturate import Limits
from satura.egraph.space import SearchSpace
from satura.frontends.tensor.tensor import Tensor, node_of
from satura.frontends.tensor.tracing import tracing
from satura.ir.dag import rewrite
from satura.ir.dtypes import DType
from satura.ir.graph import nodes
from satura.ir.graph.nodes import Graph
from satura.ir.graph.reference import evaluate
from satura.ir.graph.specialise import symbols
from satura.ir.tiles.gpu.program import LaunchConfig
from satura.ir.tiles.program import blocks
from satura.ir.values.bands import bands
from satura.ir.values.halos import rollable
from satura.ir.values.nodes import PartialFold, Running, walk
from satura.partition.naming import name_axes
from satura.partition.regions import partition
from satura.plan.linking import link
from satura.runtime.binding import bind
from satura.schedule.cpu import scratch, tile_fetches
from satura.schedule.cpu.arrange import arrange
from satura.schedule.gpu.lower import lower_for_gpu
from satura.schedule.lower import lower
from satura.schedule.order import pin_key
from satura.search.backends import build_binary, generate_source, schedule_term
from satura.search.modelled.gpu_moves import GpuMoves
from satura.targets.host import host

# Every axis can be tiled, streamed and split, however short.
LIMITS = Limits(shortest_fold=2, shortest_stream=2, few_results=math.inf, tile_nodes=20_000)


def trace(function, *arrays):
    """The graph of a function over Tensor, and all of its inputs: the arrays, and the frozen ones that it uses."""
    with tracing(arrays, freeze=True) as traced:
        results = function(*map(Tensor, tuple(traced.inputs)))
        outputs = tuple(map(node_of, results if isinstance(results, tuple | list) else [results]))
    return Graph(tuple(traced.inputs), outputs), [*arrays, *traced.captured]


def random_choices(form, random):
    groups = bands(form.roots)

    def tiles(band):
        return band, tuple(random.choice([1, 2, 3, 5, 8, 16, 24, random.randint(1, axis.size)]) for axis in band)

    def loops(most):
        return tuple(tiles(random.choice(groups)) for _ in range(random.randint(0, most) if groups else 0))

    def streams(band):
        return (tiles(band), *loops(1), tiles(band)) if random.random() < 0.35 else (tiles(band),)

    values = walk(form.roots)
    chosen = {x: streams(x.band) if isinstance(x, Running) else loops(random.choice([0, 2])) for x in values}
    chosen |= {x: loops(1) for x in form.classes if isinstance(x, PartialFold)}
    places = {x: random.choice([INLINE, NEAR, 0, 1, 2, 3]) for x in values if random.random() < 0.35}
    axes = [axis for band in groups for axis in band]
    choices = Choices(form, chosen | {None: loops(3)}, places, {band: random.choice(axes) for band in groups})
    rolls = [(axis, random.choice([1, 1, 2, 3, 5])) for axis in sorted(rollable(form.roots), key=repr)]
    return replace(choices, roll=random.choice([None, *rolls])) if rolls else choices


def random_term(space, random, forms=None):
    """Choices that lead to a term, and the term."""
    forms = forms or list(islice(space.forms(), 50))
    while True:
        choices = random_choices(random.choice(forms), random)
        try:
            return choices, extract(space, choices)
        except DeadEndError:
            continue


def random_pins(kernels, random):
    return {
        pin_key(block): (random.choice([None, *block.axes, *block.fold_axes]), random.randint(0, 5))
        for kernel in kernels
        for block in blocks(kernel.body)
        if random.random() < 0.4
    }


def random_program(choices, term, random):
    """The term with random register tiles, at a random vector width. Its tiles are fetched ahead and share their
    scratch, however small they are."""
    device = replace(host(), lanes=random.choice([host().lanes] * 4 + [4, 16]))
    kernels = lower(term)
    program, cycles = arrange(kernels, device, choices.lanes, random_pins(kernels, random))
    with patch.object(scratch, "_LARGE_BYTES", 0), patch.multiple(tile_fetches, _SMALL_BYTES=0, _ISSUE_CYCLES=0):
        return tile_fetches.with_fetches(scratch.with_shared_scratch(program), cycles, device)


def random_gpu_program(space, random, device, forms=None, warpgroups=False):
    """A program within the device's limits, from random choices or from those that a search might start with."""
    forms = forms or list(islice(space.forms(), 50))
    while True:
        form = random.choice(forms)
        choices = random_choices(form, random) if random.random() < 0.5 else GpuMoves(form, device, random).seed()
        config = LaunchConfig(
            random.choice([32, 64, 128]), random.randint(0, 5), random.randint(1, 3), random.random() < 0.8
        )
        if warpgroups:
            config = LaunchConfig(random.choice([128, 256]), random.randint(2, 3), random.randint(1, 4), True, True)
        config = replace(config, in_rows=random.random() < 0.3)
        try:
            term = extract(space, replace(choices, config=config))
        except DeadEndError:
            continue
        pins = random_pins(lower_for_gpu(term, config.in_rows), random)
        program, seconds = schedule_term(term, replace(choices, config=config, pins=pins), device, 0)
        if sum(seconds) < math.inf and program.uses_warpgroups == warpgroups:
            return program


def bound(graph, inputs, pick, device=None):
    """The executable of a graph, where `pick(space)` gives the program of each region."""
    device = device or host()
    regions, outputs = partition(graph, narrow=bool(device.gpu))
    binaries = {
        body: build_binary(
            generate_source(pick(SearchSpace(name_axes(body), LIMITS)), len(body.inputs + body.outputs), device), device
        )
        for body in dict.fromkeys(region.body for region in regions)
    }
    plan = link(graph.inputs, outputs, [(region, binaries[region.body]) for region in regions], device.target)
    frozen = {x.position: inputs[x.position] for x in graph.inputs if x.frozen}
    return bind(replace(plan, symbols=symbols(graph)), frozen, threads=2)


def run(graph, inputs, pick, device=None):
    executable = bound(graph, inputs, pick, device)
    addresses = [inputs[x.position].ctypes.data for x in graph.inputs if not x.frozen]
    # The second call finds the arena, the scratch and the outputs as the first one left them.
    for output in executable.run(addresses):
        output.fill(77)
    return executable.run(addresses)


def rounding_noise(graph, inputs, seed):
    """How far each output moves if every float on the way is off by a rounding error.

    Where terms cancel, as in `x - x.mean()` of equal elements, that is large beside the output itself.
    """
    numbers, given, errors = np.random.default_rng(seed), list(inputs), []

    def noisy(_, node):
        rounds = isinstance(node, nodes.Reduce | nodes.Scan | nodes.Unary | nodes.Binary)
        if not rounds or node.dtype not in (DType.float32, DType.float64):
            return node
        errors.append(nodes.Input(len(given), node.shape, node.dtype, False))
        given.append((1 + numbers.choice([-1, 1], node.shape) * 2.0**-23).astype(node.dtype.numpy))
        return nodes.Binary("mul", node, errors[-1])

    outputs = tuple(rewrite(graph.outputs, noisy))
    moved = evaluate(Graph((*graph.inputs, *errors), outputs), given)
    with np.errstate(invalid="ignore"):
        return [largest(a.astype(np.float64) - b) for a, b in zip(moved, evaluate(graph, inputs), strict=True)]


def largest(array):
    return np.abs(array).max(where=np.isfinite(array), initial=0)


def assert_matches_reference(graph, inputs, found):
    """The error is relative to each output's own largest element, however small that is."""
    for at, (got, wanted) in enumerate(zip(found, evaluate(graph, inputs), strict=True)):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        got, exact = got.astype(np.float64), wanted.astype(np.float64)  # noqa: PLW2901
        tolerance = 0 if wanted.dtype.kind in "biu" else 2e-4 if wanted.dtype.itemsize >= 4 else 2e-2
        allowed = tolerance * largest(exact)
        if tolerance and not np.allclose(got, exact, rtol=0, atol=allowed, equal_nan=True):
            allowed += 8 * max(rounding_noise(graph, inputs, seed)[at] for seed in range(4))
        np.testing.assert_allclose(got, exact, rtol=0, atol=allowed)
