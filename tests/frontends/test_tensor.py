"""Tensor's ops against NumPy, through the reference interpreter."""

import numpy as np
import pytest

from satura import Tensor
from satura.errors import DTypeError, ShapeError, UnsupportedError
from satura.frontends.tensor.tensor import node_of
from satura.frontends.tensor.tracing import tracing
from satura.ir.graph.nodes import Binary, Graph, Reduce, View, walk
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify

rng = np.random.default_rng(0)
X = rng.standard_normal((3, 4, 5), np.float32)
W = rng.standard_normal((5, 2), np.float32)
AT = np.array([[2, -1], [0, 1]])


def trace(fn, *arrays):
    with tracing(arrays, freeze=True) as traced:
        result = node_of(fn(*map(Tensor, tuple(traced.inputs))))
    graph = Graph(tuple(traced.inputs), (result,))
    verify(graph)
    return graph, [*arrays, *traced.captured]


def run(fn, *arrays):
    return evaluate(*trace(fn, *arrays))[0]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


AS_IN_NUMPY = [
    lambda x: (2 - x) * x[0] / 3 + x**2 - abs(-x) ** 0.5,
    lambda x: 2**x + x // 0.3 + x % -0.7,
    lambda x: (x > 0) & ~(x[:, :1] <= 1) | (x == x[0]) ^ (x != 0),
    lambda x: x @ W,
    lambda x: W.T @ x.mT,
    lambda x: x @ x[0, 0],
    lambda x: x[0, :, 0] @ x,
    lambda x: x[:, None] @ x.mT,
    lambda x: x.T.reshape(-1, 6)[::-3, 1:5:2],
    lambda x: x[..., None, -1],
    lambda x: x[AT],
    lambda x: x[:, AT, AT[0]],
    lambda x: x[AT, :, 1],
    lambda x: x[1, :, [0, 3]],
    lambda x: x[:, 2:2].sum(1),
    lambda x: x.sum((0, -1)) + x.mean() + x.prod(0).max(1) - x.min(),
    lambda x: x.var(1) + x.std(1),
    lambda x: x.argmax(1) + x.argmin(),
    lambda x: (x > 1).any(0) & (x > -1).all(0),
    lambda x: (x > 0).sum(1),
    lambda x: x.cumsum(1),
    lambda x: (x * 9).astype(np.int8) << 3,
    lambda x: sum(x).flatten(),
]

SPELLED_OTHERWISE = [
    (lambda x: x.softmax(), softmax),
    (lambda x: x.log_softmax(), lambda x: np.log(softmax(x))),
    (lambda x: x.logsumexp(1, keepdim=True), lambda x: np.log(np.exp(x).sum(1, keepdims=True))),
    (lambda x: x.silu() + x.sigmoid(), lambda x: (x + 1) / (1 + np.exp(-x))),
    (lambda x: x.layer_norm(eps=0), lambda x: (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)),
    (lambda x: x.rms_norm(W[:, 0], 0), lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True)) * W[:, 0]),
    (lambda x: Tensor.where(x > 0, x, -1).clamp(max=1), lambda x: np.where(x > 0, x, -1).clip(max=1)),
    (lambda x: Tensor.cat([x, X[:, :1], x * 2], 1), lambda x: np.concatenate([x, X[:, :1], x * 2], 1)),
    (lambda x: Tensor.stack([x, -x], -1), lambda x: np.stack([x, -x], -1)),
    (lambda x: x.pad([(1, 2)], 7).flip(0).tril(1), lambda x: np.tril(np.pad(x, WIDTHS, constant_values=7)[::-1], 1)),
    (lambda x: x.unfold(2, 3, 2), lambda x: np.lib.stride_tricks.sliding_window_view(x, 3, 2)[:, :, ::2]),
    (lambda x: x.repeat_interleave(2, 1).permute(2, 0, 1), lambda x: x.repeat(2, 1).transpose(2, 0, 1)),
    (lambda x: x.gather(2, x.argmax(2, keepdim=True)), lambda x: x.max(2, keepdims=True)),
    (lambda x: Tensor.zeros(3).scatter_add(0, [2, 2], x[0, 0, :2]), lambda x: np.float32([0, 0, x[0, 0, :2].sum()])),
    (lambda x: Tensor.arange(7, -2, -2), lambda x: np.arange(7, -2, -2)),
    (lambda x: Tensor.arange(0, 1, 0.3) + Tensor.ones(4), lambda x: np.float32([1, 1.3, 1.6, 1.9])),
    (lambda x: x.max_pool(2) + x.avg_pool(2), lambda x: pairs(x).max(-1) + pairs(x).mean(-1)),
    (lambda x: x.conv(x[:2], [1.0, 2.0])[..., 0].astype(x.dtype), lambda x: np.einsum("ncw,ocw", x, x[:2]) + ONE_TWO),
]
WIDTHS = [(0, 0), (0, 0), (1, 2)]
ONE_TWO = np.float32([1, 2])


def pairs(x):
    return x[..., :4].reshape(3, 4, 2, 2)


@pytest.mark.parametrize(("ours", "theirs"), [(fn, fn) for fn in AS_IN_NUMPY] + SPELLED_OTHERWISE)
def test_ops(ours, theirs):
    np.testing.assert_allclose(run(ours, X), theirs(X), rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("equation", ["abc,abc->b", "...i,...j->...ji", "abc,dbc", "abc->ca", "abc,dbe,fge->fa"])
def test_einsum(equation):
    operands = [X] * (equation.count(",") + 1)
    got = run(lambda *xs: Tensor.einsum(equation, *xs), *operands)
    np.testing.assert_allclose(got, np.einsum(equation, *operands), rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    ("fn", "first", "second", "want"),
    [
        (lambda x, y: x + y, "int8", "uint8", "int16"),
        (lambda x, y: x * y, "int64", "float16", "float16"),
        (lambda x, y: x - y, "float16", "bfloat16", "float32"),
        (lambda x, y: x / y, "int32", "int32", "float32"),
        (lambda x, y: x + 1, "bool", "bool", "int64"),
        (lambda x, y: x * 0.5, "int8", "bool", "float32"),
        (lambda x, y: x * np.float64(0.5), "float16", "bool", "float16"),
        (lambda x, y: x.exp(), "int16", "bool", "float32"),
    ],
)
def test_promotion(fn, first, second, want):
    assert run(fn, np.ones(2, first), np.ones(2, second)).dtype == want


@pytest.mark.parametrize(
    ("fn", "error", "cause"),
    [
        (lambda x: x + x.T, ShapeError, "do not broadcast"),
        (lambda x: x @ x, ShapeError, "matmul"),
        (lambda x: x.reshape(7, -1), ShapeError, "reshaped"),
        (lambda x: x.sum(3), ShapeError, "out of range"),
        (lambda x: x[:0].max(0), ShapeError, "empty"),
        (lambda x: x.conv(x[:, :3]), ShapeError, "do not fit"),
        (lambda x: x & x, DTypeError, "and does not take float32"),
        (lambda x: x + "one", DTypeError, "str"),
        (lambda x: x.astype(np.complex64), DTypeError, "complex64"),
        (lambda x: x[x], DTypeError, "integer"),
        (lambda x: x[3], IndexError, "out of range"),
        (lambda x: x[[0, 3]], IndexError, "out of range"),
        (lambda x: x[x > 0], UnsupportedError, "mask"),
        (lambda x: x if x.sum() > 0 else -x, UnsupportedError, "no values"),
    ],
)
def test_errors(fn, error, cause):
    with pytest.raises(error, match=cause):
        run(fn, X)


def test_a_tensor_does_not_outlive_its_trace():
    kept = []
    run(lambda x: kept.append(x) or x, X)
    with pytest.raises(UnsupportedError, match="another call"):
        run(lambda x: x + kept[0], X)


def test_a_closed_over_array_is_one_frozen_input_until_it_changes():
    def fn(x):
        scratch = np.ones(5, np.float32)
        x = x * scratch + scratch
        scratch += 1
        return x * scratch

    graph, arrays = trace(fn, X)
    assert [node.frozen for node in graph.inputs] == [False, True, True]
    np.testing.assert_allclose(evaluate(graph, arrays)[0], (X + 1) * 2)


def test_views_compose_and_cancel():
    graph, _ = trace(lambda x: x.reshape(12, 5).T.reshape(5, 3, 4).permute(1, 2, 0), X)
    assert graph.outputs == graph.inputs


def test_a_convolution_is_one_sum_over_a_window_on_a_padding():
    graph, _ = trace(lambda x, w: x.conv(w, padding=1), X, X[:2, :, :3])
    kinds = [(type(node), bool(getattr(node, "valid", ()))) for node in walk(graph.outputs) if node.operands]
    assert kinds == [(View, True), (View, False), (View, False), (Binary, False), (Reduce, False)]
