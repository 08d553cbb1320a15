"""The e-graph of a whole graph: any cover of it is right, and the search picks a rewrite only where it pays."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from extraction import trace
from torch.nn import functional

from satura import Tensor
from satura.compiler.pipeline import compile_graph
from satura.compiler.predefined import calls_in
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify
from satura.options import Options
from satura.rewrites import layouts, linear, separable, windows, winograd
from satura.search.graph import alternatives, borders, rewriting
from satura.search.graph.partitioned import PartitionedGraph
from satura.search.graph.regions import RegionSearch
from satura.targets.device import described

NUMBERS = np.random.default_rng(0)
# The model's verdicts depend on the processor, so these tests name one.
DEVICE = replace(described("cpu"), cores=2, lanes=8)


def normal(*shape, dtype=np.float32):
    return NUMBERS.standard_normal(shape).astype(dtype)


def weight(*shape, dtype=np.float32):
    return (normal(*shape) / np.prod(shape[1:]) ** 0.5).astype(dtype)


def picked(function, *inputs):
    """The places that each rule has changed."""
    parts, regions = PartitionedGraph(trace(function, *inputs)[0], DEVICE, calls_in), RegionSearch(DEVICE, 0)
    rewriter = rewriting.Rewriter(
        parts, regions, rewriting.EndToEndTimer("", None, regions.budget, DEVICE, regions.memo)
    )
    try:
        rewriter.improve(rewriting.STABLE)
        return {rule: report.places for report in rewriter.reports() for rule in report.rules}
    finally:
        regions.close()


def projections(rows, width, count, dtype=np.float32):
    weights = [weight(width, 640, dtype=dtype) for _ in range(count)]
    return lambda x: tuple(x @ Tensor(w).T for w in weights), normal(rows, 640, dtype=dtype)


def convolution(channels, side, padding):
    w = weight(channels, channels, 3, 3)
    return lambda x: x.conv(Tensor(w), padding=padding), normal(3, channels, side, side)


def band(reach, dilation, depth):
    def function(q, k):
        keys = k.pad([(reach * dilation,) * 2, (0, 0)]).unfold(1, 2 * reach * dilation + 1, 1)[..., ::dilation]
        return (q[..., None] * keys).sum(2)

    return function, normal(3, 1000, depth), normal(3, 1000, depth)


def adapter(rows):
    """With weights that are not frozen, and so are added up in each call."""
    shapes = (rows, 160), (200, 160), (40, 160), (200, 40)
    return lambda x, w, a, b: x @ w.T + x @ a.T @ b.T, *(normal(*x) for x in shapes)


def pool(size):
    return lambda x: x.avg_pool(size, 1), normal(2, 5, 300, 400)


# For each rule: a program where it pays, and one where it applies and does not pay.
PICKS = {
    "merge-products": (linear.merge_products, lambda: projections(700, 4, 6), lambda: projections(700, 384, 2)),
    "multiply-first": (windows.multiply_first, lambda: convolution(96, 3, 2), lambda: convolution(24, 44, 1)),
    "dense-band": (windows.dense_band, lambda: band(40, 3, 48), lambda: band(1, 1, 400)),
    "split-window": (separable.split_window, lambda: pool(9), lambda: pool((2, 3))),
    "add-weights": (linear.add_products, lambda: adapter(3000), lambda: adapter(12)),
}


@pytest.mark.parametrize("name", PICKS)
def test_a_rewrite_is_picked_where_it_pays_and_only_by_its_rule(name, monkeypatch):
    rule, pays, loses = PICKS[name]
    monkeypatch.setattr(alternatives, "LEAST_WORK", 1)
    assert name in picked(*pays())
    start = alternatives.Alternatives(PartitionedGraph(trace(*loses())[0], DEVICE, calls_in))
    assert start.grow(start.first, [rule])
    assert name not in picked(*loses())
    monkeypatch.setattr(rewriting, "STABLE", tuple(x for x in rewriting.STABLE if x is not rule))
    assert name not in picked(*pays())


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_products_of_other_float_types_are_merged(dtype):
    function, x = projections(700, 2, 16, dtype)
    graph, inputs = trace(function, x)
    compiled = compile_graph(graph, Options(budget=0))
    assert "rewritten by merge-products in 16 places" in compiled.explain()
    for found, w in zip(run(compiled, graph, inputs), inputs[1:], strict=True):
        np.testing.assert_allclose(found, x.astype(float) @ w.astype(float).T, atol=20 * np.finfo(dtype).eps)


def test_each_tensor_gets_a_layout_of_its_own(monkeypatch):
    """Many channels on a small plane fill vectors only channels-last. The long filters are better along their rows."""
    small = weight(200, 64, 1, 1), weight(200, 1, 3, 3), weight(200, 1, 3, 3)
    large = weight(17, 1, 1, 9), weight(17, 1, 1, 9)

    def function(x, y):
        x = x.conv(Tensor(small[0])).conv(Tensor(small[1]), padding=1, groups=200)
        y = y.conv(Tensor(large[0]), padding=(0, 4)).conv(Tensor(large[1]), padding=(0, 4), groups=17)
        return x.conv(Tensor(small[2]), padding=1, groups=200).mean((2, 3)), y

    monkeypatch.setattr(rewriting, "STABLE", (layouts.fold_innermost,))
    inputs = normal(12, 64, 5, 5), normal(1, 1, 40, 1000)
    start = alternatives.Alternatives(PartitionedGraph(trace(function, *inputs)[0], DEVICE, calls_in))
    [offered] = start.grow(start.first, [layouts.fold_innermost])
    assert 0 < picked(function, *inputs)["fold-innermost"] < sum(any(x.order for x in y.writes) for y in offered.new)


def test_winograd_is_priced_as_the_chain_that_it_becomes(monkeypatch, tmp_path):
    """With few channels on a large image, its transforms would take longer in memory than the plain convolution."""
    w = weight(40, 40, 3, 3)
    graph, _ = trace(lambda x: x.conv(Tensor(w), padding=1), np.zeros((1, 40, 400, 288), np.float32))

    def taken():
        regions = RegionSearch(DEVICE, 0)
        timer = rewriting.EndToEndTimer("", None, regions.budget, DEVICE, regions.memo)
        rewriter = rewriting.Rewriter(PartitionedGraph(graph, DEVICE, calls_in), regions, timer)
        parts, _ = borders.improve(rewriter.improve([only_4x4]), regions, timer)
        regions.close()
        return [x.rules for x in rewriter.reports()], sum(not x.fixed for x in parts.regions)

    def only_4x4(context):
        return (x for x in winograd.winograd(context) if x.rules == ("winograd-4x4",))

    assert taken() == ([("winograd-4x4",)], 1)
    monkeypatch.setenv("SATURA_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(rewriting, "fusion_of", lambda *_: None)
    assert not taken()[0]


def run(compiled, graph, inputs):
    executable = compiled.bind({x.position: inputs[x.position] for x in graph.inputs if x.frozen})
    return executable.run([inputs[at].ctypes.data for at in executable.plan.inputs])


def random_network(random):
    """The same layers on Tensors and on PyTorch's, in which many rules apply to neighbours."""
    kinds = random.choices(["window", "window", "branches", "chain", "norm", "pool"], k=random.randint(3, 5))
    shapes = {"window": [(16, 16, 3, 3)], "branches": [(16, 16, 1, 1)] * 2, "chain": [(40, 16), (16, 40)]}
    weights = [[normal(*x) / np.float32(np.prod(x[1:]) ** 0.5) for x in shapes.get(kind, ())] for kind in kinds]
    skips = [random.random() < 0.5 for _ in kinds]

    def function(x, wrap=Tensor, conv=Tensor.conv):
        for kind, arrays, skip in zip(kinds, weights, skips, strict=True):
            own = list(map(wrap, arrays))
            if kind == "window":
                y = conv(x, own[0], padding=1).relu()
            elif kind == "branches":
                y = conv(x, own[0]).tanh() * conv(x, own[1])
            elif kind == "chain":
                y = (x.permute((0, 2, 3, 1)) @ own[0].T @ own[1].T).permute((0, 3, 1, 2))
            else:
                y = x.softmax(1) if kind == "norm" else x - x.mean(-1)[..., None]
            x = x + y if skip else y
        return x

    x = normal(random.randint(1, 2), 16, random.randint(1, 7), random.randint(3, 7))
    exact = function(torch.from_numpy(x).double(), lambda w: torch.from_numpy(w).double(), functional.conv2d)
    return *trace(function, x), exact.numpy()


def random_program(graph, random):
    """A cover at random prices, after two rounds of all rules."""
    space = alternatives.Alternatives(PartitionedGraph(graph, DEVICE, calls_in))
    current = space.first
    for _ in range(2):
        space.grow(current, (*rewriting.STABLE, winograd.winograd))
        prices = {step: random.random() ** 4 for step in space.turns}
        current = space.program(space.space.cheapest(prices, current.parts.roots, lambda _: 0.01))
    return current.parts.graph


SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("device", "seeds"),
    [
        (None, range(8)),
        ("cpu", range(8, 9)),
        ("cuda:emulated", range(30, 31)),  # Its largest product is of weights alone.
        pytest.param(None, range(100, 250), marks=SLOW),
        pytest.param("cpu", range(10, 30), marks=SLOW),
        pytest.param("cuda:emulated", range(31, 36), marks=SLOW),
    ],
)
def test_any_cover_gives_the_same_results(device, seeds, monkeypatch):
    changed = 0
    for seed in seeds:
        graph, inputs, exact = random_network(random := Random(seed))
        with monkeypatch.context() as patch:
            patch.setattr(alternatives, "LEAST_WORK", 1)
            new = random_program(graph, random)
        verify(new)
        changed += new.outputs != graph.outputs
        [found] = run(compile_graph(new, Options(device, 0)), new, inputs) if device else evaluate(new, inputs)
        assert np.linalg.norm(found - exact) <= 1e-4 * np.linalg.norm(exact), seed
    assert changed > len(seeds) / 2
