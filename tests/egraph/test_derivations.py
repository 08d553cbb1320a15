"""Fusions that superoptimisers are known for: the general rules derive each, the model picks it, and it is right."""

from dataclasses import replace

import numpy as np
import pytest
from extraction import assert_matches_reference, run, trace

from satura import Tensor
from satura.ir.tiles.nests import SHARE
from satura.ir.tiles.program import blocks
from satura.ir.values.nodes import Load, Rebased, Reduction, is_contraction, volume, walk
from satura.partition.regions import partition
from satura.search.modelled.evolution import ModelledSearch
from satura.targets.device import described

NUMBERS = np.random.default_rng(0)
# A pick depends on the device, so it is made for this one whatever the machine is.
DEVICE = replace(described("cpu"), lanes=8, registers=16, cores=2)


def normal(*shape):
    return NUMBERS.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.25)


def picked(function, shapes, cores=2):
    """What the modelled search picks, after it has matched the reference."""
    graph, inputs = trace(function, *(normal(*shape) for shape in shapes))
    (region,), _ = partition(graph)
    candidate = ModelledSearch(region.body, replace(DEVICE, cores=cores)).run()
    assert_matches_reference(graph, inputs, run(graph, inputs, lambda _: candidate.program))
    return candidate


def kernels(candidate):
    return [kernel for kernel in candidate.program.kernels if not kernel.once]


def contractions(kernel):
    return [fold for block in blocks(kernel.body) for fold in block.folds if is_contraction(fold)]


def test_an_rms_norm_scales_a_narrow_product_that_follows_it():
    gain, w = normal(2048), normal(32, 2048)
    candidate = picked(lambda x: x.rms_norm(Tensor(gain)) @ Tensor(w).T, [(256, 2048)])
    [product] = filter(is_contraction, walk(candidate.choices.form.roots))
    assert not any(isinstance(x, Reduction) for x in walk([product.x]))
    assert "hoist" in candidate.choices.form.rules
    assert len(kernels(candidate)) == 1


def test_both_products_of_a_gate_share_one_pass_over_their_input():
    gate, up = normal(200, 64), normal(200, 64)
    candidate = picked(lambda x: (x @ Tensor(gate).T).sigmoid() * (x @ Tensor(up).T), [(24, 64)])
    assert any(sum(map(is_contraction, block.folds)) == 2 for block in candidate.program.tilings)
    assert len(kernels(candidate)) == 1


def test_grouped_keys_are_never_repeated_and_are_split_among_cores():
    def grouped(q, k, v):
        return (q @ k.repeat_interleave(8, 0).mT).softmax(-1) @ v.repeat_interleave(8, 0)

    candidate = picked(grouped, [(8, 1, 16), (1, 30_000, 16), (1, 30_000, 16)], cores=16)
    assert any(x.role == SHARE and volume(x.axes) == 8 * 16 for x in candidate.program.layouts)
    loads = [x for x in walk(candidate.choices.form.roots) if isinstance(x, Load)]
    assert all(volume(x.axes) == x.size for x in loads)


@pytest.mark.slow
def test_norms_of_queries_and_keys_go_inside_streamed_attention():
    def attention(q, k, v):
        return (q.rms_norm() @ k.rms_norm().mT / 4).softmax(-1) @ v

    candidate = picked(attention, [(2, 96, 24), (2, 8000, 24), (2, 8000, 24)])
    assert [len(contractions(kernel)) for kernel in kernels(candidate)] == [2]
    assert any(isinstance(x, Rebased) for x in walk(candidate.choices.form.roots))
    assert {"recentre", "telescope"} <= set(candidate.choices.form.rules)


def test_transposes_and_reshapes_around_a_product_are_only_addresses():
    candidate = picked(lambda x, y: (x.permute([1, 0, 2]).reshape((6, 40)) @ y.T).T, [(5, 6, 8), (24, 40)])
    [product] = (x for x in walk(candidate.choices.form.roots) if isinstance(x, Reduction))
    assert all(isinstance(x, Load) for x in product.x.operands)


def test_linear_attention_multiplies_keys_and_values_first():
    candidate = picked(lambda q, k, v: (q @ k.T) @ v, [(600, 16)] * 3)
    assert "exchange" in candidate.choices.form.rules
    assert max(volume(x.axes) for x in walk(candidate.choices.form.roots)) == 600 * 16 * 16
