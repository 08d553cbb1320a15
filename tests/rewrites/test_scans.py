"""The tree of an associative scan becomes one scan, and nothing else does."""

from random import Random

import jax
import numpy as np
import pytest
import torch
from extraction import trace
from torch._higher_order_ops import associative_scan

import satura
from satura import Tensor
from satura.composite import indexing
from satura.frontends.jax.movement_rules import padded
from satura.frontends.tensor.tensor import node_of
from satura.ir.graph.nodes import Scan, walk
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify
from satura.rewrites import scans
from satura.rewrites.proposal import MatchContext, rewritten

NUMBERS = np.random.default_rng(0)


def linear(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


COMBINES = {
    "linear": linear,
    "linear, commuted": lambda left, right: (right[0] * left[0], right[1] + left[1] * right[0]),
    "add": lambda left, right: (left[0], left[1] + right[1]),
    "mul": lambda left, right: (left[0], right[1] * left[1]),
}


def joined(parts, dim):
    return Tensor(indexing.concatenate([node_of(x) for x in parts], dim))


def by_stacking(even, odd):
    count = even.shape[0] + odd.shape[0]
    odd = odd.pad([(0, count % 2), (0, 0)])
    return joined([even[:, None], odd[:, None]], 1).reshape(-1, even.shape[1])[:count]


def by_padding(even, odd):
    is_odd = even.shape[0] - odd.shape[0]
    spread = (
        padded(node_of(x), [(*ends, 1), (0, 0, 0)], 0) for x, ends in ((even, (0, 1 - is_odd)), (odd, (1, is_odd)))
    )
    return Tensor(next(spread)) + Tensor(next(spread))


def tree(combine, interleave, xs):
    if (count := xs[0].shape[0]) < 2:
        return xs
    odd = tree(combine, interleave, combine([x[:-1:2] for x in xs], [x[1::2] for x in xs]))
    even = combine([x[: (count - 1) // 2] for x in odd], [x[2::2] for x in xs])
    return [interleave(joined([x[:1], rest], 0), y) for x, rest, y in zip(xs, even, odd, strict=True)]


def proposed(function, *inputs):
    graph, inputs = trace(function, *inputs)
    replacements = {}
    for proposal in scans.scan_in_order(MatchContext(graph, frozenset())):
        replacements |= proposal.replacements
    verify(new := rewritten(graph, replacements))
    for found, wanted in zip(evaluate(new, inputs), evaluate(graph, inputs), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9)
    return [x for x in walk(new.outputs) if isinstance(x, Scan)]


@pytest.mark.parametrize("interleave", [by_stacking, by_padding])
@pytest.mark.parametrize("name", COMBINES)
def test_a_tree_of_any_length_is_one_scan(name, interleave):
    for length in (8, 9, 11, 14, 16, 23, 37, 64):
        a, b = NUMBERS.uniform(0.5, 1.5, (2, length, 3))
        [scan] = proposed(lambda a, b: tree(COMBINES[name], interleave, [a, b])[1], a, b)
        assert (scan.fn, scan.shape) == (name.split(",")[0], (length, 3))


def test_factors_may_be_reversed_or_constant_along_the_scan_and_the_first_is_never_used():
    a, b = NUMBERS.uniform(0.5, 1.5, (2, 20, 3))
    assert proposed(lambda a, b: tree(linear, by_stacking, [a.flip(0), b.flip(0)])[1], a, b)
    assert proposed(lambda a, b: tree(linear, by_padding, [a[:1].repeat_interleave(20, 0), b])[1], a, b)
    assert proposed(lambda a, b: tree(linear, by_padding, [a, joined([a[:1] * b[:1], b[1:]], 0)])[1], a, b)
    a[0] = np.inf
    assert proposed(lambda a, b: tree(linear, by_stacking, [a, b])[1], a, b)


FLAWS = [
    lambda left, right: (left[0] * right[0], left[0] * left[1] + right[1]),
    lambda left, right: (left[0] * left[0], right[0] * left[1] + right[1]),
    lambda left, right: (left[0] * right[0], right[0] * right[1] + left[1]),
    lambda left, right: (left[0] * right[0], left[1] + right[1]),
    lambda left, right: linear(left, [right[0].flip(1), right[1]]),
]


@pytest.mark.parametrize("seed", range(60))
def test_a_tree_with_one_other_step_keeps_its_results(seed):
    random = Random(seed)
    length, calls = random.randint(8, 40), iter(range(99))
    flawed, flaw = random.randrange(2 * length.bit_length() - 2), random.choice(FLAWS)

    def combine(left, right):
        return (flaw if next(calls) == flawed else linear)(left, right)

    interleave = random.choice([by_stacking, by_padding])
    proposed(lambda a, b: tree(combine, interleave, [a, b])[1], *NUMBERS.uniform(0.5, 1.5, (2, length, 3)))


def in_order(a, b):
    states = b.astype(float)
    for at in range(1, a.shape[1]):
        states[:, at] += a[:, at] * states[:, at - 1]
    return states


def test_the_scans_of_pytorch_and_of_jax_are_found_and_taken(caplog):
    a, b = NUMBERS.uniform(0, 1, (2, 3, 21, 2000)).astype(np.float32)
    caplog.set_level("INFO", "satura")

    def in_torch(a, b):
        return associative_scan(linear, (a, b), 1, combine_mode="generic")[1]

    found = torch.compile(in_torch, backend="satura", options={"budget": 0})(torch.tensor(a), torch.tensor(b))
    np.testing.assert_allclose(found, in_order(a, b), rtol=1e-5)
    assert caplog.text.count("rewritten by scan-in-order") == 1
    found = satura.jax.jit(lambda a, b: jax.lax.associative_scan(linear, (a, b), axis=1)[1], budget=0)(a, b)
    np.testing.assert_allclose(found, in_order(a, b), rtol=1e-5)
    assert caplog.text.count("rewritten by scan-in-order") == 2
