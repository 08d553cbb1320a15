"""Sorting in primitives, against NumPy's."""

import numpy as np
import pytest

from satura.composite import sorting
from satura.errors import UnsupportedError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify


def run(fn, *arrays):
    inputs = tuple(Input(n, x.shape, DType.of(x.dtype), False) for n, x in enumerate(arrays))
    graph = Graph(inputs, tuple(fn(*inputs)))
    verify(graph)
    return evaluate(graph, arrays)


def with_ties(*shape):
    return np.random.default_rng(0).choice(np.float32([np.nan, np.inf, -np.inf, 0, -0.0, *range(40)]), shape)


def stable_order(x, dim, descending):
    keys = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-keys if descending else keys, dim, kind="stable")


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("shape", "dim"), [((70,), 0), ((3, 50, 2), 1), ((1, 4), 0), ((0, 3), 1)])
def test_sort(shape, dim, descending):
    for x in (with_ties(*shape), with_ties(*shape) > 20):
        values, positions = run(lambda x: sorting.sort(x, dim, descending), x)
        np.testing.assert_array_equal(positions, stable_order(x, dim, descending))
        np.testing.assert_array_equal(values, np.take_along_axis(x, positions, dim))


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize(("length", "k"), [(9, 9), (9, 0), (65, 1), (128, 3), (3001, 90)])
def test_top_k(length, k, largest):
    x = with_ties(length, 2)
    values, positions = run(lambda x: sorting.top_k(x, k, 0, largest), x)
    np.testing.assert_array_equal(positions, stable_order(x, 0, largest)[:k])
    np.testing.assert_array_equal(values, np.take_along_axis(x, positions, 0))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [0, 1, 8, 77])
def test_search_sorted(length, side):
    sequence, x = np.sort(with_ties(length)), with_ties(5, 40)
    [found] = run(lambda sequence, x: [sorting.search_sorted(sequence, x, side == "right")], sequence, x)
    np.testing.assert_array_equal(found, np.searchsorted(sequence, x, side))


def test_a_long_sort_is_refused():
    with pytest.raises(UnsupportedError, match="2049"):
        run(lambda x: sorting.sort(x, 0), with_ties(2049))
