"""Chains of regions that compute their stages tile by tile: they are right, and are taken where they pay."""

from dataclasses import replace
from functools import reduce
from random import Random

import numpy as np
import pytest
from extraction import LIMITS, assert_matches_reference, random_program, random_term, trace
from seeds import seeds

from satura import Tensor
from satura.compiler.predefined import calls_in
from satura.composite import loops, views
from satura.composite import pointwise as pw
from satura.egraph.saturate import Limits
from satura.egraph.space import SearchSpace
from satura.frontends.tensor.tensor import node_of
from satura.frontends.tensor.tracing import tracing
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Carried, Graph, Input
from satura.ir.graph.reference import evaluate
from satura.ir.graph.specialise import specialised, symbols
from satura.ir.sizes import guarding, hint, symbol
from satura.ir.tiles.program import nbytes
from satura.ir.values.halos import Follower, rollable, stages_of
from satura.partition.naming import name_axes
from satura.partition.regions import partition
from satura.partition.stages import chain_of, chains_ending, streamed, with_chains
from satura.plan.linking import link
from satura.rewrites.proposal import MatchContext, rewritten
from satura.rewrites.winograd import winograd
from satura.runtime.binding import bind
from satura.search import outcome
from satura.search.backends import build_binary, generate_source
from satura.search.graph import borders
from satura.search.graph.end_to_end import EndToEndTimer
from satura.search.graph.partitioned import PartitionedGraph
from satura.search.graph.regions import RegionSearch
from satura.search.modelled.evolution import ModelledSearch
from satura.targets.device import Device
from satura.targets.host import host

LAPTOP = Device("a laptop", cores=4, lanes=8, registers=16, caches=(32 << 10, 512 << 10, 8 << 20), gigahertz=3)
NUMBERS = np.random.default_rng(0)


def weight(*shape):
    return Tensor(NUMBERS.standard_normal(shape, np.float32) / np.float32(np.prod(shape[1:]) ** 0.5))


def random_layer(x, random):
    """One that makes or reads a window of an image. It keeps at least three rows and columns."""
    channels, is_large = x.shape[1], min(map(hint, node_of(x).shape[2:])) >= 10
    stride, outputs = random.choice([1, 2]) if is_large else 1, random.choice([2, 3, 17])
    layers = [
        lambda: x.conv(weight(outputs, channels, 3, 3), stride=stride, padding=random.randint(1 - is_large, 2)).relu(),
        lambda: x.conv(weight(outputs, channels, 1, 1), stride=stride).tanh(),
        lambda: x + x.conv(weight(channels, 1, 3, 3), padding=2, dilation=2, groups=channels),
        lambda: x.max_pool(3, stride, 1),
        lambda: (p := x.pad([(1, 1), (2, 0)], 0.5))[..., 2:, 1:-1] * p[..., :-2, 2:] - x,
        lambda: (
            x.repeat_interleave(2, 2)[:, :, 1:]
            if hint(node_of(x).shape[2]) < 12
            else x[:, :, 1:] + x[:, :, :-1].flip(3)
        ),
        lambda: x.softmax(1),
    ]
    return random.choice(layers)()


def whole_chain(graph):
    """The regions with the longest chain that ends in the last, and the graph's outputs."""
    regions, outputs = partition(graph)
    found = [chain_of(members) for members in chains_ending(regions, len(regions) - 1, frozenset(outputs))]
    return with_chains(regions, [chain for chain in found if chain][-1:]), outputs


def staged_example(random, symbolic):
    """A graph whose last regions form a chain, with those regions, its outputs and its weights."""
    for _ in range(100):
        shape = [random.randint(2, 3), random.randint(1, 4), random.randint(5, 23), random.randint(5, 40)]
        sizes = [shape[0], shape[2], shape[3]]
        if symbolic:
            shape[0], shape[2], shape[3] = (symbol(at, size, lo=size - 1, hi=1000) for at, size in enumerate(sizes))
        with tracing([], freeze=True) as traced, guarding() as guards:
            traced.inputs.append(Input(0, tuple(shape), DType.float32, False))
            x = Tensor(traced.inputs[0])
            for _ in range(random.randint(2, 4)):
                x = random_layer(x, random)
            graph = Graph(tuple(traced.inputs), (node_of(x),))
        regions, outputs = whole_chain(graph)
        if not guards and any(stages_of(name_axes(region.body)) for region in regions):
            return graph, regions, outputs, traced.captured, sizes
    raise AssertionError("no example had a stage")


def rolling_term(space, random):
    """A term with a rolling loop, if a few hundred draws find one."""
    drawn = (random_term(space, random) for _ in range(300 * bool(rollable(space.roots))))
    return next((x for x in drawn if "roll" in x[1].rules), None) or random_term(space, random)


@pytest.mark.parametrize("draw", [random_term, rolling_term])
@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("seed", seeds(4, 200))
def test_random_programs_with_stages_match_the_reference(seed, symbolic, draw):
    random, steps = Random(seed + 1000 * (draw is rolling_term)), []
    graph, regions, outputs, weights, hints = staged_example(random, symbolic)
    for region in regions:
        program = random_program(*draw(SearchSpace(name_axes(region.body), LIMITS), random), random)
        source = generate_source(program, len(region.inputs + region.outputs), host())
        steps.append((region, build_binary(source, host())))
    plan = replace(link(graph.inputs, outputs, steps, "cpu"), symbols=symbols(graph))
    executable = bind(plan, dict(enumerate(weights, 1)), threads=2)
    for sizes in [hints, [x - 1 for x in hints], [x + random.randint(1, 20) for x in hints]] if symbolic else [()]:
        concrete = specialised(graph, sizes)
        x = np.random.default_rng(seed).standard_normal(concrete.inputs[0].shape, np.float32)
        assert_matches_reference(concrete, [x, *weights], executable.run([x.ctypes.data], sizes))


def random_stencil(x, random):
    """With a padding before it, and a slanted mask after it, now and then."""
    if random.random() < 0.6:
        x = x.pad([(random.randint(0, 2), random.randint(0, 2)), (random.randint(0, 9), 1)], random.choice([0, 1.5]))
    (height, width), down, across = x.shape, random.randint(1, 3), random.randint(0, 2)
    stride = random.choice([1, 1, 1, 2]) if height > 20 else 1
    shifts = [(random.randint(0, down), random.randint(0, across)) for _ in range(random.randint(2, 6))]
    y, *others = (x[i : height - down + i : stride, j : width - across + j] for i, j in shifts)
    for other in others:
        y = random.choice([y + other * 0.3, y - other, y - other, (y * other).tanh(), y + other.flip(0)])
    rows, columns = map(Tensor.arange, y.shape)
    distance, limit = (
        rows[:, None] * random.choice([1, 2, -1]) + columns * random.choice([1, -1, 3]),
        random.randint(0, 30),
    )
    return random.choice(
        [y, y, y, (distance < limit).where(y, 2.0), ((distance < -3) | (distance >= limit)).where(-1.0, y)]
    )


@pytest.mark.parametrize("seed", seeds(4, 120))
def test_random_chains_of_stencils_match_the_reference(seed):
    random, steps = Random(seed), []
    x = np.random.default_rng(seed).standard_normal((random.randint(14, 40), random.randint(14, 90)), np.float32)
    graph, inputs = trace(lambda x: reduce(random_stencil, [random] * random.randint(1, 4), x), x)
    regions, outputs = whole_chain(graph)
    for region in regions:
        draw = random.choice([rolling_term, rolling_term, random_term])
        program = random_program(*draw(SearchSpace(name_axes(region.body), LIMITS), random), random)
        source = generate_source(program, len(region.inputs + region.outputs), host())
        steps.append((region, build_binary(source, host())))
    found = bind(link(graph.inputs, outputs, steps, "cpu"), {}, threads=2).run([x.ctypes.data])
    assert_matches_reference(graph, inputs, found)


def test_halos_add_up_along_a_chain():
    def layers(x):
        return x.conv(weight(4, 3, 5, 5)).relu().conv(weight(4, 4, 3, 3), stride=2).relu().max_pool(3, 2)

    [region], _ = whole_chain(trace(layers, np.zeros((1, 3, 45, 61), np.float32))[0])
    first, second = stages_of(name_axes(region.body))
    # A tile of 3 results pools 7 positions, whose windows of 3 at a stride of 2 span 15.
    for stage, scale, length in ((second, 2, 7), (first, 4, 15)):
        spatial = [axis for axis in stage.axes if isinstance(axis, Follower) and axis.scale > 1]
        assert [(axis.scale, axis.reach(3)) for axis in spatial] == [(scale, length)] * 2


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=pytest.mark.slow) for seed in range(4)])
def test_winograds_transforms_and_its_product_run_in_one_region(seed):
    random, x = Random(seed), np.random.default_rng(seed).standard_normal((1, 16, 8, 12), np.float32)
    graph, inputs = trace(lambda x: x.conv(weight(16, 16, 3, 3), padding=1), x)
    proposal = list(winograd(MatchContext(graph, frozenset())))[seed % 2]
    regions, outputs = whole_chain(rewritten(graph, proposal.replacements))
    assert sum(not region.fixed for region in regions) == 1
    steps = []
    for region in regions:
        program = random_program(*random_term(SearchSpace(name_axes(region.body), LIMITS), random), random)
        source = generate_source(program, len(region.inputs + region.outputs), host())
        steps.append((region, build_binary(source, host())))
    [found] = bind(link(graph.inputs, outputs, steps, "cpu"), {1: inputs[1]}, threads=2).run([x.ctypes.data])
    [exact] = evaluate(graph, inputs)
    assert np.linalg.norm(found - exact) < 1e-5 * np.linalg.norm(exact)


def test_a_broadcast_is_no_stage():
    graph, _ = trace(lambda x: x.expand(2, 3, 9, 9).relu().avg_pool(3, 1), np.zeros((2, 3, 9, 1), np.float32))
    assert not any(stages_of(name_axes(region.body)) for region in whole_chain(graph)[0])


def test_no_chain_ends_in_the_state_of_a_loop():
    x = Input(0, (8, 8), DType.float32, False)
    [last], _ = loops.scan(lambda _, state: ([pw.exp(state[0])], []), [views.transpose(pw.neg(x), 0, 1)], 5)
    regions, outputs = partition(Graph((x,), (last,)))
    copies = [at for at, region in enumerate(regions) if isinstance(region.outputs[0], Carried)]
    assert [list(chains_ending(regions, at, frozenset(outputs))) for at in copies] == [[]] * 4  # two for the counter


def separable_blur(x):
    for _ in range(2):
        x = (
            x.conv(weight(6, 1, 1, 5), padding=(0, 2), groups=6)
            .conv(weight(6, 1, 5, 1), padding=(2, 0), groups=6)
            .relu()
        )
    return x


def three_products(x):
    return ((x @ weight(40, 24).T).relu() @ weight(40, 40).T).relu() @ weight(8, 40).T


def kernels_in_a_call(function, *shape):
    graph, _ = trace(function, np.zeros(shape, np.float32))
    search = RegionSearch(LAPTOP, 0)
    timer = EndToEndTimer("", None, search.budget, LAPTOP, search.memo)
    parts, taken = borders.improve(PartitionedGraph(graph, LAPTOP, calls_in), search, timer)
    chosen = search.stable_programs(parts)
    search.close()
    assert {report.rules for report in taken} <= {("halo",), ("pad-in-place",), ("one-pass",)}
    kernels = [kernel for region in parts.regions for kernel in chosen[region.body].report.kernels]
    return sum(kernel.operations > 0 and not kernel.once for kernel in kernels)


@pytest.mark.parametrize(
    ("function", "large", "small"),
    [(separable_blur, (1, 6, 700, 900), (1, 6, 20, 30)), (three_products, (90_000, 24), (60, 24))],
)
def test_stages_are_taken_where_they_pay_and_need_their_rule(function, large, small, monkeypatch, tmp_path):
    assert kernels_in_a_call(function, *large) == 1
    assert kernels_in_a_call(function, *small) > 1
    monkeypatch.setenv("SATURA_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(outcome, "Limits", lambda lossy: replace(Limits(), without=frozenset({"halo"})))
    assert kernels_in_a_call(function, *large) > 1


def test_a_softmax_between_two_products_of_few_rows_is_offered_as_one_region():
    shapes = (4, 32), (3000, 32), (3000, 32)
    graph, inputs = trace(lambda q, k, v: (q @ k.T).softmax(-1) @ v, *(NUMBERS.random(x, np.float32) for x in shapes))
    regions, outputs = partition(graph)
    assert len(regions) == 2
    joined = streamed(tuple(regions)).joined
    assert not stages_of(name_axes(joined.body))
    program = ModelledSearch(joined.body, host()).run(0).program
    plan = link(graph.inputs, outputs, [(joined, build_binary(generate_source(program, 4, host()), host()))], "cpu")
    assert_matches_reference(graph, inputs, bind(plan, {}, threads=2).run([x.ctypes.data for x in inputs]))
    assert not streamed(tuple(partition(trace(lambda q, k, v: (q @ k.T).relu() @ v, *inputs)[0])[0]))


def blurs(x):
    for _ in range(6):
        x = x[:-2, 2:] + x[1:-1, 1:-1] + x[2:, :-2]
    return x


def blurring_program(*without):
    [region], _ = whole_chain(trace(blurs, np.zeros((1500, 1500), np.float32))[0])
    return ModelledSearch(region.body, LAPTOP, limits=Limits(without=frozenset(without))).run(0).program


def test_a_chain_of_stencils_keeps_only_the_rows_that_its_windows_read():
    assert [x.ring for x in blurring_program().layouts.values()] == [3] * 5


def test_with_no_rolling_the_stages_of_a_long_chain_take_turns_in_the_scratch():
    program = blurring_program("roll")
    assert not any(x.ring for x in program.layouts.values())
    held = sum(nbytes(program, x) for x in program.layouts if x.is_local)
    assert generate_source(program, 2, LAPTOP).source.scratch < 0.5 * held
