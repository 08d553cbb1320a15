"""Sorting, selection and searches in primitives, against NumPy's."""

import numpy as np
import pytest

from satura.composite import selection, sorting
from satura.errors import ShapeError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify


def run(fn, *arrays):
    inputs = tuple(Input(n, x.shape, DType.of(x.dtype), False) for n, x in enumerate(arrays))
    graph = Graph(inputs, tuple(fn(*inputs)))
    verify(graph)
    return evaluate(graph, arrays)


def with_ties(*shape, dtype=DType.float32):
    """Few different elements, with the ends of the type among them."""
    if dtype.is_float:
        pool = [np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1e-40, -1e-40, 1 + 2.0**-40, *range(-20, 20)]
    elif dtype is DType.bool:
        pool = [False, True]
    else:
        low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
        pool = [low, low + 1, high, *(x for x in (2**31, 2**32, -(2**31), *range(-20, 20)) if low < x < high)]
    return np.array(pool, dtype.numpy)[np.random.default_rng(0).integers(len(pool), size=shape)]


def comparable(x):
    return x.astype(DType.of(x.dtype).widened.numpy)


def stable_order(x, dim, descending=False):
    keys = np.unique(comparable(x), return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-keys if descending else keys, dim, kind="stable")


def assert_taken(results, x, positions, dim):
    np.testing.assert_array_equal(results[1], positions)
    np.testing.assert_array_equal(comparable(results[0]), comparable(np.take_along_axis(x, positions, dim)))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", DType)
def test_sort(dtype, descending):
    for shape, dim in [((170,), 0), ((3, 50, 2), 1), ((1, 4), 0), ((0, 3), 1)]:
        x = with_ties(*shape, dtype=dtype)
        for stable in (False, True):
            results = run(lambda x: sorting.sort(x, dim, descending, stable), x)  # noqa: B023
            assert_taken(results, x, stable_order(x, dim, descending), dim)


def test_a_sort_keeps_every_bit_and_a_stable_one_the_order_of_zeros_and_nans():
    x = with_ties(300)
    stable, loose = (run(lambda x: sorting.sort(x, 0, stable=each)[:1], x)[0] for each in (True, False))  # noqa: B023
    assert stable.tobytes() == np.sort(x, kind="stable").tobytes()
    assert sorted(loose.view(np.int32)) == sorted(x.view(np.int32))


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("dtype", [DType.float32, DType.float64, DType.bfloat16, DType.int64, DType.uint8, DType.bool])
def test_top_k(dtype, largest):
    for length, k in [(9, 9), (9, 0), (65, 1), (1024, 3), (1030, 50), (3001, 9), (3001, 900), (70_001, 1)]:
        x = with_ties(length, 3, dtype=dtype)
        x[:, 1] = np.sort(comparable(x[:, 1]))[:: 1 if largest else -1]  # The best are after the last whole block.
        x[3:, 2] = x[0, 1]  # Nearly all tie for last.
        assert_taken(run(lambda x: selection.top_k(x, k, 0, largest), x), x, stable_order(x, 0, largest)[:k], 0)  # noqa: B023


def test_the_smallest_of_blocks_that_hold_only_nan_and_infinity():
    x = np.full(4000, np.nan, np.float32)
    x[[1500, 3000]] = np.inf
    assert run(lambda x: selection.top_k(x, 3, 0, largest=False), x)[1].tolist() == [1500, 3000, 0]


def test_k_must_fit():
    with pytest.raises(ShapeError, match="from 0 to 5, not 6"):
        run(lambda x: selection.top_k(x, 6, 0), with_ties(5))


@pytest.mark.parametrize("dtype", [DType.float32, DType.float64, DType.float16, DType.int64, DType.int8])
def test_select(dtype):
    for length, rank in [(1, 0), (90, 0), (90, 41), (90, 89)]:
        x = with_ties(3, length, 2, dtype=dtype)
        assert_taken(run(lambda x: selection.select(x, rank, 1), x), x, stable_order(x, 1)[:, rank : rank + 1], 1)  # noqa: B023


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [0, 1, 2, 8, 9, 77])
def test_search_sorted(length, side):
    sequence, x = np.sort(with_ties(length)), with_ties(5, 40)
    [found] = run(lambda sequence, x: [sorting.search_sorted(sequence, x, side == "right")], sequence, x)
    np.testing.assert_array_equal(found, np.searchsorted(sequence, x, side))


@pytest.mark.parametrize("length", [5, 100])
def test_is_in(length):
    x, others = with_ties(7, 30) / 2, with_ties(length)
    np.testing.assert_array_equal(run(lambda x, others: [sorting.is_in(x, others)], x, others)[0], np.isin(x, others))
