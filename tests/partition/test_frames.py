"""A padded result is written in place, with its margins filled apart."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from extraction import LIMITS, assert_matches_reference, random_program, random_term, trace
from seeds import seeds

from satura import Tensor
from satura.compiler import pipeline
from satura.egraph.space import SearchSpace
from satura.frontends.tensor.tensor import node_of
from satura.frontends.tensor.tracing import tracing
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input
from satura.ir.graph.specialise import specialised, symbols
from satura.ir.sizes import symbol
from satura.options import Options
from satura.partition.frames import frame_of
from satura.partition.naming import name_axes
from satura.partition.regions import partition
from satura.partition.stages import chain_of, chains_ending
from satura.plan.linking import link
from satura.runtime.binding import bind
from satura.search.backends import build_binary, generate_source
from satura.targets.device import described
from satura.targets.host import host

NUMBERS = np.random.default_rng(0)


def weight(*shape):
    return Tensor(NUMBERS.standard_normal(shape, np.float32))


def joined(graph):
    """The last two regions as one, if they make a chain."""
    regions, outputs = partition(graph)
    chain = chain_of(list(chains_ending(regions, len(regions) - 1, frozenset(outputs)))[1])
    return chain and chain.joined, outputs


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("seed", seeds(5, 150))
def test_random_paddings_of_a_product_match_the_reference(seed, symbolic):
    random = Random(seed)
    sizes = [random.randint(2, most) for most in (3, 9, 70)]
    shape = [symbol(at, size, lo=2, hi=1000) for at, size in enumerate(sizes)] if symbolic else sizes
    margins = [(random.randint(0, 2), random.randint(0, 2)) for _ in range(3)] + [(1, random.randint(0, 1))]
    with tracing([], freeze=True) as traced:
        traced.inputs.append(Input(0, (*shape, 5), DType.float32, False))
        x = (Tensor(traced.inputs[0]) @ weight(5, random.choice([1, 3, 8, 16, 21]))).relu()
        x = x.permute(*random.sample(range(4), 4)).pad(margins, random.choice([0, -np.inf]))
        graph = Graph(tuple(traced.inputs), (node_of(x),))
    region, outputs = joined(graph)
    assert frame_of(region.body) or 1 in region.body.outputs[0].x.shape
    program = random_program(*random_term(SearchSpace(name_axes(region.body), LIMITS), random), random)
    binary = build_binary(generate_source(program, 3, host()), host())
    plan = replace(link(graph.inputs, outputs, [(region, binary)], "cpu"), symbols=symbols(graph))
    executable = bind(plan, {1: traced.captured[0]}, threads=2)
    for own in [sizes, [x + random.randint(1, 30) for x in sizes]] if symbolic else [()]:
        concrete = specialised(graph, own)
        x = NUMBERS.standard_normal(concrete.inputs[0].shape, np.float32)
        executable.run([x.ctypes.data], own)[0].fill(77)  # The next call gets this memory.
        assert_matches_reference(concrete, [x, *traced.captured], executable.run([x.ctypes.data], own))


def test_a_padding_that_also_crops_is_no_frame():
    graph, _ = trace(lambda x: (x @ weight(5, 9))[1:].pad([(1, 1), (1, 1)]), np.zeros((7, 5), np.float32))
    region, _ = joined(graph)
    assert not (region and frame_of(region.body))


@pytest.mark.parametrize("shape", [(40, 40, 16), (1600, 16), (40, 40, 512)])
def test_a_padded_product_is_not_copied_even_if_it_is_reshaped_or_takes_far_longer(shape, monkeypatch):
    monkeypatch.setattr(pipeline, "describe", lambda _: replace(described("cpu"), lanes=8))
    x = NUMBERS.standard_normal(shape, np.float32)
    graph, inputs = trace(lambda x: (x @ weight(shape[-1], 128)).reshape(40, 40, -1).pad([(1, 1), (1, 1), (0, 0)]), x)
    compiled = pipeline.compile_graph(graph, Options(budget=0))
    assert "pad-in-place" in compiled.explain()
    assert_matches_reference(graph, inputs, compiled.bind({1: inputs[1]}).run([x.ctypes.data]))
