"""Sums that leave out the zeros of a padding give what the whole sums give, by the reference evaluator."""

from random import Random

import numpy as np
import pytest

from satura.composite import linalg, reductions, views
from satura.composite import pointwise as pw
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input, View, walk
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify
from satura.rewrites import cropping


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(cropping, "_LEAST", 0)


def inputs(*shapes, dtype=DType.float32):
    return [Input(at, shape, dtype, False) for at, shape in enumerate(shapes)]


def pads(graph, source):
    return any(isinstance(x, View) and x.valid and x.x is source for x in walk(graph.outputs))


@pytest.mark.parametrize("seed", range(20))
def test_sums_over_a_padded_and_reshaped_tensor(seed):
    random, numbers = Random(seed), np.random.default_rng(seed)
    widths = [(random.randint(-1, 2), random.randint(0, 2)) for _ in range(2)] + [(1, random.randint(0, 1))]
    shape = [size + sum(pair) for size, pair in zip((4, 5, 9), widths, strict=True)]
    rows, dtype = shape[0] * shape[1], random.choice([DType.float32, DType.float16])
    x, w, y = given = inputs((4, 5, 9), (shape[2], 2), (2, rows), dtype=dtype)
    flat = views.reshape(views.pad(x, widths), (rows, shape[2]))
    graph = Graph(tuple(given), (linalg.matmul(flat, w), linalg.matmul(y, flat), reductions.fold(flat, "add", (0,))))
    cropped = cropping.without_padded_terms(graph)
    verify(cropped)
    assert pads(graph, x)
    assert not pads(cropped, x)
    arrays = [numbers.integers(-4, 5, each.shape).astype(dtype.numpy) for each in given]
    for got, want in zip(evaluate(cropped, arrays), evaluate(graph, arrays), strict=True):
        np.testing.assert_array_equal(got, want)


def test_windows_and_other_fills_stay():
    (x,) = given = inputs((6, 40))
    windows = views.unfold(views.pad(x, [(2, 2)]), 1, 20, 20)
    for term in (windows, views.pad(x, [(2, 2)], 1), pw.exp(views.pad(x, [(2, 2)]))):
        graph = Graph(tuple(given), (reductions.fold_last(term, "add", 1),))
        assert cropping.without_padded_terms(graph) is graph
