"""A GPU's first plans, which are computed and not searched for."""

import numpy as np
import pytest
from extraction import assert_matches_reference, run, trace

from satura import Tensor
from satura.ir.tiles.program import blocks
from satura.partition.regions import partition
from satura.runtime.gpu.devices import describe
from satura.search.modelled.evolution import ModelledSearch

H100 = describe("cuda:h100")


def masked_attention(q, k, v, mask):
    """Batches, heads and the queries of a head each have a band, since the mask and the keys lack one of them."""
    return (mask > 0).where(q @ k.mT, -np.inf).softmax(-1) @ v


def convolution(x):
    return x.permute(0, 3, 1, 2).conv(Tensor(np.zeros((96, 128, 3, 3), np.float16))).permute(0, 2, 3, 1)


PROGRAMS = {
    "linear layer": (lambda x, w: (x @ w.T).relu(), (1536, 640), (2560, 640)),
    "few rows": (lambda x, w: x @ w.T, (8, 3072), (5120, 3072)),
    "deep": (lambda x, w: x @ w.T, (128, 20000), (256, 20000)),
    "norm and linear": (lambda x, w: x.layer_norm() @ w.T, (3000, 512), (1024, 512)),
    "convolution": (convolution, (8, 22, 22, 128)),
    "masked attention": (masked_attention, (3, 4, 2, 640, 64), *[(3, 4, 1, 640, 64)] * 2, (3, 1, 1, 640, 640)),
    "softmax": (lambda x: x.softmax(-1), (9000, 700)),
}


def search_for(name):
    function, *shapes = PROGRAMS[name]
    graph, _ = trace(function, *(np.broadcast_to(np.float16(0), shape) for shape in shapes))
    return ModelledSearch(partition(graph, narrow=True)[0][-1].body, H100)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_first_plan_is_near_that_of_a_full_search(name):
    search = search_for(name)
    first = search.run(0).seconds
    assert first < 1.4 * search.run().seconds


@pytest.mark.parametrize("name", ["linear layer", "convolution", "masked attention"])
def test_a_first_plan_multiplies_on_matrices_and_fills_the_device(name):
    program = search_for(name).run(0).program
    kernel, schedule = next(pair for pair in zip(program.kernels, program.schedules, strict=True) if not pair[0].once)
    assert any(program.tilings[x].matrix for x in blocks(kernel.body))
    assert program.ahead
    assert schedule.resources.groups >= H100.cores // 2


def test_a_stream_inside_a_grid_of_four_bands_is_right():
    numbers, device = np.random.default_rng(0), describe("cuda:emulated")
    shapes = (2, 2, 2, 80, 16), *[(2, 2, 1, 272, 16)] * 2, (2, 1, 1, 80, 272)
    graph, inputs = trace(masked_attention, *(numbers.standard_normal(x).astype(np.float16) for x in shapes))
    search = ModelledSearch(partition(graph, narrow=True)[0][0].body, device)
    search.run(0)
    deep = (x.program for x in search.ranked() if any(len(y.nest) > 4 for y in x.program.tilings))
    assert_matches_reference(graph, inputs, run(graph, inputs, lambda _: next(deep), device))
