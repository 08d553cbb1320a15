"""Fusions that superoptimisers are known for: each is in the space by the general rules, and is right."""

from dataclasses import replace
from random import Random

import numpy as np
from extraction import assert_matches_reference, run, trace

from satura import Tensor
from satura.cost.device import host
from satura.rewrite.regions import partition
from satura.rewrite.values import Horner, Load, Reduction, is_contraction, volume, walk
from satura.schedule.program import blocks
from satura.schedule.terms import SHARE
from satura.search.modelled import Search

NUMBERS = np.random.default_rng(0)


def normal(*shape):
    return NUMBERS.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.25)


def found(function, shapes, wanted, cores=2):
    """The first drawn candidate that `wanted` accepts, after it has matched the reference."""
    graph, inputs = trace(function, *(normal(*shape) for shape in shapes))
    (region,), _ = partition(graph)
    search = Search(region.body, replace(host(), cores=cores))
    drawn = (search.evaluate(Random(n).choice(list(search.moves.values())).seed()) for n in range(3000))
    candidate = next(x for x in drawn if x and wanted(x))
    assert_matches_reference(graph, inputs, run(graph, inputs, lambda _: candidate.program))
    return candidate


def kernels(candidate):
    return [kernel for kernel in candidate.program.kernels if not kernel.once]


def contractions(kernel):
    return [fold for block in blocks(kernel.body) for fold in block.folds if is_contraction(fold)]


def test_an_rms_norm_scales_the_product_that_follows_it():
    gain, w = normal(160), normal(96, 160)

    def has_no_norm_in_its_terms(candidate):
        [product] = filter(is_contraction, walk(candidate.choices.form.roots))
        return len(kernels(candidate)) == 1 and not any(isinstance(x, Reduction) for x in walk([product.x]))

    candidate = found(lambda x: x.rms_norm(Tensor(gain)) @ Tensor(w).T, [(12, 160)], has_no_norm_in_its_terms)
    assert "hoist" in candidate.choices.form.rules


def test_both_products_of_a_gate_share_one_pass_over_their_input():
    gate, up = normal(200, 64), normal(200, 64)

    def is_one_pass(candidate):
        return any(sum(map(is_contraction, block.folds)) == 2 for block in candidate.program.tilings)

    candidate = found(lambda x: (x @ Tensor(gate).T).sigmoid() * (x @ Tensor(up).T), [(24, 64)], is_one_pass)
    assert len(kernels(candidate)) == 1


def grouped(q, k, v):
    return (q @ k.repeat_interleave(8, 0).mT).softmax(-1) @ v.repeat_interleave(8, 0)


def test_grouped_keys_are_never_repeated_and_may_be_split_among_cores():
    def is_split(candidate):
        return any(x.role == SHARE and volume(x.axes) == 16 * 32 for x in candidate.program.layouts)

    candidate = found(grouped, [(16, 1, 32), (2, 700, 32), (2, 700, 32)], is_split, cores=8)
    loads = [x for x in walk(candidate.choices.form.roots) if isinstance(x, Load)]
    assert all(volume(x.axes) == x.size for x in loads)


def test_norms_of_queries_and_keys_go_inside_streamed_attention():
    def attention(q, k, v):
        return (q.rms_norm() @ k.rms_norm().mT / 4).softmax(-1) @ v

    def streams(candidate):
        alone = [len(contractions(kernel)) for kernel in kernels(candidate)] == [2]
        return alone and any(isinstance(x, Horner) for x in walk(candidate.choices.form.roots))

    candidate = found(attention, [(2, 300, 24)] * 3, streams)
    assert {"recentre", "telescope"} <= set(candidate.choices.form.rules)
