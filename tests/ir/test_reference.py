"""The reference interpreter against NumPy, and sampling against the full result."""

import tracemalloc

import numpy as np
import pytest

from satura.errors import DTypeError, ShapeError
from satura.ir.dtypes import DType
from satura.ir.functions import BINARY, FOLDS, UNARY, identity
from satura.ir.graph.nodes import (
    Binary,
    Cast,
    Gather,
    Graph,
    Input,
    Iota,
    Reduce,
    Scan,
    Scatter,
    Select,
    Unary,
    View,
    constant,
    dims,
)
from satura.ir.graph.reference import evaluate
from satura.ir.graph.sampling import sample
from satura.ir.graph.verify import verify
from satura.ir.index import flatten, unflatten

pytestmark = pytest.mark.filterwarnings("error")


def inputs_for(arrays):
    return tuple(Input(n, array.shape, DType.of(array.dtype), False) for n, array in enumerate(arrays))


def run(build, *arrays):
    """Evaluate in full, and check on the way that a sample agrees."""
    inputs = inputs_for(arrays)
    node = build(*inputs)
    graph = Graph(inputs, (node,))
    verify(graph)
    [result] = evaluate(graph, arrays)
    assert (result.shape, result.dtype) == (node.shape, node.dtype.numpy)
    assert result.flags.c_contiguous
    assert result.flags.writeable
    rng = np.random.default_rng(0)
    positions = [rng.integers(0, max(size, 1), min(size, 3)) for size in node.shape]
    got, want = sample(node, arrays, positions)[0], result[np.ix_(*positions)]
    np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol=1e-6)
    return result


def view(x, shape, index):
    return View(x, shape, tuple(index(*(var.index for var in dims(shape)))), (), None)


def matmul(x, y):
    shape = (x.shape[0], y.shape[1], x.shape[1])
    left, right = view(x, shape, lambda m, n, k: (m, k)), view(y, shape, lambda m, n, k: (k, n))
    return Reduce("add", Binary("mul", left, right), (2,))


def randn(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


@pytest.mark.parametrize("dtype", DType)
def test_every_function_runs_on_every_dtype_that_it_takes(dtype):
    x = np.array([1, 2, 3, 1]).astype(dtype.numpy)
    for fn in (fn for fn in UNARY if dtype in UNARY[fn]):
        run(lambda a, fn=fn: Unary(fn, a), x)
    for fn in (fn for fn in BINARY if dtype in BINARY[fn]):
        run(lambda a, fn=fn: Binary(fn, a, a), x)
    for fn in (fn for fn in FOLDS if dtype in FOLDS[fn]):
        assert run(lambda a, fn=fn: Reduce(fn, a, (0,)), x) == run(lambda a, fn=fn: Scan(fn, a, 0), x)[-1]
        assert run(lambda a, fn=fn: Reduce(fn, a, (0,)), x[:0]) == identity(fn, dtype)


@pytest.mark.parametrize(
    ("fn", "want"),
    [
        ("floordiv", [-4, -4, -128]),
        ("truncdiv", [-3, -3, -128]),
        ("mod", [1, -1, 0]),
        ("fmod", [-1, 1, 0]),
        ("shl", [-28, 0, 0]),
        ("shr", [-2, 0, -1]),
    ],
)
def test_integer_corners(fn, want):
    x, y = np.array([-7, 7, -128], np.int8), np.array([2, -2, -1], np.int8)
    assert run(lambda a, b: Binary(fn, a, b), x, y).tolist() == want


def test_integer_division_by_zero_raises():
    with pytest.raises(ZeroDivisionError):
        run(lambda a: Binary("mod", a, a), np.arange(3))


def test_views():
    x = randn(4, 6)
    assert (run(lambda a: view(a, (6, 4), lambda i, j: (3 - j, i)), x) == x[::-1].T).all()
    reshaped = run(lambda a: view(a, (3, 8), lambda *i: unflatten(flatten(i, (3, 8)), (6, 4))[::-1]), x)
    assert (reshaped == x.T.reshape(3, 8)).all()
    i, j = (var.index for var in dims((4, 9)))
    padded = run(lambda a: View(Unary("exp", a), (4, 9), (i, j - 2), (j - 2, 7 - j), constant(5, a.dtype)), x)
    assert (padded == np.pad(np.exp(x), ((0, 0), (2, 1)), constant_values=5)).all()


def test_sixteen_bit_floats_round_only_at_a_cast():
    big, one = np.array([2048], np.float16), np.array([1], np.float16)
    assert run(lambda a, b: Binary("sub", Binary("add", a, b), a), big, one) == 1
    assert run(lambda a, b: Binary("sub", Cast(Binary("add", a, b), a.dtype), a), big, one) == 0


def test_sums_are_carried_in_float64():
    assert run(lambda a: Reduce("add", a, (0,)), np.array([1e8, 1, -1e8], np.float32)) == 1


@pytest.mark.parametrize(("m", "k", "n"), [(5, 7, 3), (1, 1, 1), (3, 0, 2), (0, 2, 2), (2, 1500, 1500)])
def test_contraction(m, k, n):
    x, y = randn(m, k), randn(k, n)
    np.testing.assert_allclose(run(matmul, x, y), x.astype(np.float64) @ y, rtol=1e-6)


def test_gather_scatter_and_select():
    x, at = randn(3, 5), np.array([[4, 0], [1, 1], [2, 3]])
    rows = Iota((3, 2), 0)
    assert (run(lambda a, i: Gather(Unary("neg", a), (rows, i)), x, at) == -np.take_along_axis(x, at, 1)).all()
    zeros = np.zeros((3, 5), np.int64)
    assert run(lambda a, i: Scatter("add", a, (rows, i), i), zeros, at)[1].tolist() == [0, 2, 0, 0, 0]
    assert run(lambda a, i: Scatter("set", a, (rows, i), Iota((3, 2), 1)), zeros, at)[1, 1] == 1
    assert (run(lambda i: Select(Binary("lt", i, rows), i, rows), at) == np.minimum(at, [[0], [1], [2]])).all()


@pytest.mark.parametrize("bad", [-1, 5])
def test_an_index_out_of_range_raises(bad):
    with pytest.raises(IndexError, match=str(bad)):
        run(lambda a, i: Gather(a, (i,)), randn(5), np.array([0, bad]))
    with pytest.raises(IndexError, match=str(bad)):
        run(lambda a, i: Scatter("set", a, (i,), i), np.arange(5), np.array([0, bad]))


def test_wrong_inputs_are_refused():
    inputs = inputs_for([randn(3)])
    with pytest.raises(ShapeError):
        evaluate(Graph(inputs, inputs), [randn(4)])
    with pytest.raises(DTypeError):
        evaluate(Graph(inputs, inputs), [np.zeros(3)])


def test_sampling_a_long_attention_takes_little_memory():
    arrays = q, k, v = randn(24000, 64) / 8, randn(64, 24000), randn(24000, 32)
    a, b, c = inputs_for(arrays)
    weights = Unary("exp", matmul(a, b))
    total = view(Reduce("add", weights, (1,)), weights.shape, lambda i, j: (i,))
    rows, columns = np.array([23999, 0, 77]), np.array([3, 31])
    tracemalloc.start()
    got, _ = sample(matmul(Binary("div", weights, total), c), arrays, [rows, columns])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    exact = np.exp(q[rows].astype(np.float64) @ k)
    np.testing.assert_allclose(got, (exact / exact.sum(1, keepdims=True) @ v)[:, columns], atol=1e-6)
    assert peak < 50e6
