"""Rewrites of whole graphs: each is right, is proposed where it applies, and is taken where it pays."""

from random import Random

import numpy as np
import pytest
import torch
from extraction import assert_matches_reference, trace
from torch.nn import functional

import satura
from satura import Tensor
from satura.compiler.pipeline import compile_graph
from satura.composite import convolution, linalg
from satura.frontends.tensor.tensor import node_of
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify
from satura.options import Options
from satura.partition.regions import partition
from satura.rewrites.proposal import MatchContext, rewritten
from satura.search.graph import rewriting
from satura.search.graph.end_to_end import EndToEndTimer
from satura.targets.host import host

NUMBERS = np.random.default_rng(0)
RULES = (*rewriting.STABLE, *rewriting.LOSSY)


def normal(*shape):
    return NUMBERS.standard_normal(shape, np.float32)


def weight(*shape):
    return Tensor(normal(*shape) / np.float32(np.prod(shape[1:]) ** 0.5))


def projections(x):
    q, k, v = ((x @ weight(n, 24).T).reshape(2, 5, -1, 4) for n in (16, 8, 8))
    return q.tanh(), k + 1, v


def branches(x):
    return x.conv(weight(6, 4, 3, 3), padding=1).relu(), x.conv(weight(5, 4, 3, 3), padding=1)


def lora(x):
    return (x @ weight(20, 24).T + weight(1, 20)) + (x @ weight(3, 24).T) @ weight(20, 3).T * 0.5


def adapter(x):
    return x @ weight(20, 24).T + (x @ weight(3, 24).T).relu() @ weight(20, 3).T


def band(q, k):
    windows = k.pad([(128, 128), (0, 0)]).unfold(1, 257, 1)[..., ::4]
    return (q[..., None] * windows).sum(2)


def convolutions(x):
    y = x.conv(weight(16, 16, 3, 3), padding=1).relu()
    return (y.conv(weight(16, 16, 3, 3), padding=1) + y).conv(weight(4, 16, 1, 1))


def binned(x, updates):
    return x.scatter_add(1, NUMBERS.integers(x.shape[1], size=updates.shape), updates)


def resized(x):
    rows, columns = ((Tensor.arange(13) * size // 13).clamp(0, size - 2) for size in x.shape[1:])
    top, bottom = (x[:, at[:, None], columns] * 0.25 + x[:, at[:, None], columns + 1] for at in (rows, rows + 1))
    return top + (bottom - top) * Tensor.arange(13)[:, None]


CASES = {
    "private-copies": (binned, [(2, 5), (2, 96)]),
    "private-copies with a short last run": (binned, [(2, 5), (2, 101)]),
    "split-window": (lambda x: x.max_pool(5, 1, 2), [(2, 3, 9, 11)]),
    "split-window with strides": (lambda x: x.avg_pool((7, 6), (2, 1), (3, 0)), [(1, 2, 12, 19)]),
    "gather-late": (resized, [(2, 6, 9)]),
    "gather-rows": (lambda x, at: x[:, (at.abs() * 3).astype(np.int64).clamp(0, 6)], [(17, 7), (30,)]),
    "merge-products": (projections, [(2, 5, 24)]),
    "merge-products of convolutions": (branches, [(2, 4, 6, 7)]),
    "reassociate": (lambda x: x @ weight(40, 24).T @ weight(10, 40).T, [(2, 5, 24)]),
    "add-weights": (lora, [(2, 5, 24)]),
    "join-folds": (adapter, [(2, 5, 24)]),
    "multiply-first": (lambda x: x.conv(weight(6, 8, 3, 3), padding=1), [(2, 8, 3, 4)]),
    "dense-band": (band, [(2, 64, 8), (2, 64, 8)]),
    "dense-band with a short last block": (band, [(2, 70, 8), (2, 70, 8)]),
    "fold-innermost": (convolutions, [(1, 16, 6, 7)]),
    "store-between": (lambda x: (x @ weight(90, 8).T).relu() @ weight(8, 90).T, [(30, 8)]),
    "store-whole": (lambda x: x.conv(weight(8, 3, 3, 3)).reshape(2, 4, -1).std(2), [(2, 3, 6, 7)]),
    "winograd-4x4": (lambda x: x.conv(weight(17, 16, 3, 3), padding=1), [(2, 16, 13, 10)]),
    "winograd-4x4 padded on one axis": (lambda x: x.conv(weight(16, 16, 3, 3), padding=(2, 0)), [(3, 16, 9, 11)]),
    "winograd-2x2": (lambda x: x.conv(weight(16, 18, 3, 3)), [(1, 18, 9, 11)]),
    "bfloat16-products": (lambda x: (x @ weight(19, 26).T).reshape(2, 5, 19), [(10, 26)]),
    "bfloat16-products of a convolution": (lambda x: x.conv(weight(5, 7, 3, 3), padding=1), [(2, 7, 4, 5)]),
}


def proposals(graph):
    stored = frozenset(x for region in partition(graph)[0] for x in region.outputs)
    context = MatchContext(graph, stored, workers=3, dots=("dot_bf16",))
    return [proposal for rule in RULES for proposal in rule(context)]


def assert_close(proposal, found, wanted):
    for got, exact in zip(found, wanted, strict=True):
        tolerance = 3e-2 if proposal.rules[0].endswith("bfloat16-products") else 1e-5
        assert got.shape == exact.shape
        assert np.linalg.norm(got - exact) <= tolerance * np.linalg.norm(exact)


def compiled_results(graph, inputs):
    """Too small for any proposal to be tried, so the graph runs as it stands."""
    executable = compile_graph(graph, Options(budget=0)).bind(
        {x.position: inputs[x.position] for x in graph.inputs if x.frozen}
    )
    return executable.run([inputs[at].ctypes.data for at in executable.plan.inputs])


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x == "winograd-2x2")) for x in CASES])
def test_a_rule_applies_and_keeps_the_results(name):
    function, shapes = CASES[name]
    graph, inputs = trace(function, *(normal(*shape) for shape in shapes))
    proposal = next(x for x in proposals(graph) if name.split()[0] in x.rules)
    new = rewritten(graph, proposal.replacements)
    verify(new)
    assert new.outputs != graph.outputs
    assert_close(proposal, evaluate(new, inputs), evaluate(graph, inputs))
    assert_matches_reference(new, inputs, compiled_results(new, inputs))


def test_a_transposed_convolution_multiplies_each_input_once():
    def function(x):
        along = convolution.windows(2, 4, 2, 1)
        return Tensor(convolution.conv_transpose(node_of(x), node_of(weight(8, 6, 4, 4)), None, along, (0, 0)))

    graph, inputs = trace(function, normal(3, 8, 2, 2))
    whole, masked = (x for x in proposals(graph) if x.rules == ("multiply-first",))
    wanted = functional.conv_transpose2d(*map(torch.from_numpy, inputs), stride=2, padding=1)
    for proposal in (whole, masked):
        assert_close(proposal, compiled_results(rewritten(graph, proposal.replacements), inputs), [wanted.numpy()])


def random_layers(random):
    """Convolutions of every kind and products with weights, which share inputs and are added up."""

    def fitting(length, transposed):
        """The size, stride, padding and dilation of a window that leaves at least one element along a dim."""
        while True:
            options = [1, 2, 3, 3, 3, 4], [1, 1, 1, 2], [0, 1, 1, 2], [1, 1, 1, 2]
            size, stride, padding, dilation = map(random.choice, options)
            room = dilation * (size - 1) - 2 * padding
            if (stride * (length - 1) + room >= 0) if transposed else room < length:
                return size, stride, padding, dilation

    def window(x):
        transposed = random.random() < 0.2
        along = [fitting(length, transposed) for length in x.shape[2:]]
        sizes, *fields = [[3, 3], 1, 1, 1] if random.random() < 0.4 else map(list, zip(*along, strict=True))
        along, groups = convolution.windows(2, sizes, *fields), random.choice([1, 1, 1, 2])
        kernel = [w.size for w in along]
        if transposed:
            w = weight(16, 16 // groups, *kernel)
            return lambda: Tensor(convolution.conv_transpose(node_of(x), node_of(w), None, along, (0, 0), groups))
        return lambda: Tensor(
            convolution.conv(node_of(x), node_of(weight(16, 16 // groups, *kernel)), None, along, groups)
        )

    def linear(x):
        dims, size, rank = random.sample(range(4), 4), random.randint(1, 9), random.choice([0, 1, 5])
        x = x.permute(dims)
        direct = lambda: x @ weight(size, x.shape[-1]).T  # noqa: E731
        chained = lambda: x @ weight(rank, x.shape[-1]).T @ weight(size, rank).T * 2  # noqa: E731
        return lambda: chained() if rank and random.random() < 0.5 else direct()

    def function(x):
        layer = random.choice([window, window, linear])(x)
        first, second = layer(), layer()
        return random.choice([first + second, (first + 1) + second, first * second.tanh()]), second

    return function, normal(random.choice([1, 2]), 16, random.randint(2, 15), random.randint(2, 15))


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 600), marks=pytest.mark.slow)])
def test_every_proposal_on_random_layers_keeps_the_results(seeds):
    seen = set()
    for seed in seeds:
        graph, inputs = trace(*random_layers(Random(seed)))
        for proposal in proposals(graph):
            seen.add(proposal.rules[-1])
            assert_close(proposal, evaluate(rewritten(graph, proposal.replacements), inputs), evaluate(graph, inputs))
    assert len(seen) >= 5


def test_weights_that_may_change_are_folded_in_each_call():
    shapes = [(5, 24), (20, 24), (3, 24), (20, 3)]
    graph, inputs = trace(lambda x, w, a, b: x @ w.T + x @ a.T @ b.T, *(normal(*x) for x in shapes))
    assert not any(x.frozen for x in graph.inputs)
    [proposal] = (x for x in proposals(graph) if "add-weights" in x.rules)
    x, w, a, b = inputs
    assert_close(proposal, compiled_results(rewritten(graph, proposal.replacements), inputs), [x @ (w + b @ a).T])


def test_lora_becomes_one_product_and_explain_says_how():
    w, a, b, x = normal(512, 512), normal(64, 512), normal(512, 64), normal(32, 512)
    fast = satura.compile(lambda x: x @ Tensor(w).T + x @ Tensor(a).T @ Tensor(b).T, x, budget=0)
    assert "rewritten by reassociate, add-weights in 1 place" in fast.explain()
    assert "1 kernel in a call" in fast.explain()
    np.testing.assert_allclose(fast(x), x @ w.T + x @ a.T @ b.T, atol=1e-2)


def test_the_clock_overrules_the_model(monkeypatch):
    w, a, b, x = normal(512, 512), normal(32, 512), normal(512, 32), normal(32, 512)
    monkeypatch.setattr(EndToEndTimer, "seconds", lambda self, key, rivals: (1.0, 2.0))
    fast = satura.compile(lambda x: x @ Tensor(w).T + x @ Tensor(a).T @ Tensor(b).T, x, budget=0)
    assert "rewritten" not in fast.explain()


@pytest.mark.slow
def test_a_change_of_layout_that_led_to_a_lossy_form_is_not_named_as_one():
    a, w, b = (normal(256, 256, n, n) / (16 * n) for n in (1, 3, 1))

    def layers(x):
        return x.conv(Tensor(a)).relu().conv(Tensor(w), padding=1).relu().conv(Tensor(b))

    text = satura.compile(layers, normal(1, 256, 14, 14), budget=0, tolerance=1e-5).explain()
    assert "rewritten by fold-innermost, " in text
    assert "fold-innermost" not in text.split("lossy forms:")[1].splitlines()[0]


@pytest.mark.slow
@pytest.mark.parametrize(("tolerance", "taken"), [(1e-5, True), (1e-8, False)])
def test_winograd_needs_a_tolerance_that_covers_its_error(tolerance, taken):
    w, x = normal(64, 64, 3, 3), normal(1, 64, 32, 32)
    fast = satura.compile(lambda x: x.conv(Tensor(w), padding=1), x, budget=0, tolerance=tolerance)
    assert ("lossy forms: winograd-4x4" in fast.explain()) == taken
    exact = functional.conv2d(torch.from_numpy(x).double(), torch.from_numpy(w).double(), padding=1).numpy()
    assert np.linalg.norm(fast(x) - exact) < 1e-5 * np.linalg.norm(exact)


@pytest.mark.skipif(not host().dots, reason="no dot products here")
def test_narrow_products_are_taken_and_pass_a_measured_search(monkeypatch):
    monkeypatch.setattr(EndToEndTimer, "seconds", lambda self, key, rivals: None)  # so that no noise decides
    w, x = normal(256, 256), normal(128, 256)
    fast = satura.compile(lambda x: x @ Tensor(w), x, budget=2, tolerance=3e-2)
    assert "-products; relative error" in fast.explain()
    assert "wrong answer" not in fast.explain()
    assert np.linalg.norm(fast(x) - x @ w) < 3e-2 * np.linalg.norm(x @ w)


@pytest.mark.parametrize("biased", [False, True])
def test_merged_products_of_halves_are_stored_rounded(biased):
    layers = [(normal(n, 24).astype(np.float16), normal(n).astype(np.float16)) for n in (16, 8, 8)]

    def function(x):
        parts = [linalg.linear(node_of(x), *(node_of(Tensor(y)) for y in layer[: 1 + biased])) for layer in layers]
        return (Tensor(parts[0]).sum(-1, keepdim=True) * Tensor(parts[1])).tanh() + Tensor(parts[2])

    graph, inputs = trace(function, normal(2, 5, 24).astype(np.float16))
    new = rewritten(graph, next(x for x in proposals(graph) if x.rules == ("merge-products",)).replacements)
    verify(new)
    [merged] = (x for region in partition(new, narrow=True)[0] for x in region.outputs if x.shape == (10, 32))
    assert merged.dtype.numpy == np.float16
    np.testing.assert_allclose(evaluate(new, inputs), evaluate(graph, inputs), atol=1e-2)
