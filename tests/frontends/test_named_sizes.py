"""Functions over Tensor whose sizes have names."""

import numpy as np
import pytest

import satura
from satura import Tensor
from satura.compiler import pipeline
from satura.component.function import _trace
from satura.errors import OptionError, ShapeError
from satura.ir.graph.reference import evaluate
from satura.ir.graph.specialise import specialised
from satura.ir.sizes import symbol

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((4, 3), np.float32)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def layer():
    return satura.compile(lambda x: (x @ W).tanh(), floats(1, 4), shapes=[("rows", 4)], budget=0)


def test_one_plan_serves_every_size_and_is_saved_so(tmp_path, monkeypatch):
    def function(x, bias):
        batch, length = x.shape
        return (x[:, ::-1] + Tensor.arange(length)).reshape(batch * length) / length, x[:, -1] + bias[:, None].mean()

    fast = satura.compile(function, floats(1, 3), floats(3), shapes=[("batch", "length"), ["length"]], budget=0)
    fast.save(tmp_path / "plan")
    monkeypatch.delattr(pipeline, "compile_graph")
    for run in (fast, satura.load(tmp_path / "plan")):
        for batch, length in [(1, 1), (3, 3), (2, 100)]:
            x, bias = floats(batch, length), floats(length)
            flat, last = run(x, bias)
            close(flat, (x[:, ::-1] + np.arange(length)).ravel() / length)
            close(last, x[:, -1] + bias.mean())
    with pytest.raises(ShapeError, match=r"input 1 has shape \(4,\).*\(length,\), which is \(5,\) here"):
        fast(floats(2, 5), floats(4))


@pytest.mark.parametrize(
    ("test", "served", "refused"),
    [(lambda n: n == 1, 7, 1), (lambda n: n % 2 != 0, 8, 7), (lambda n: bool(n - 3), 5, 3), (lambda n: n < 9, 8, 9)],
)
def test_a_branch_on_a_size_refuses_the_sizes_of_its_other_side(test, served, refused):
    fast = satura.compile(lambda x: -x if test(x.shape[0]) else x * 2, floats(4), shapes=[["n"]], budget=0)
    x = floats(served)
    close(fast(x), -x if test(served) else x * 2)
    with pytest.raises(ShapeError, match=f"n = {refused}"):
        fast(floats(refused))


@pytest.mark.parametrize(
    ("function", "shapes", "error", "cause"),
    [
        (lambda x: x * len(x), [("n", 4)], ShapeError, "only where.*n.*2"),
        (lambda x: x @ W, [(2, "k")], ShapeError, "only where.*k.*4"),
        (lambda x: x + W, [("n", 4)], ShapeError, r"\(n, 4\) and \(4, 3\)"),
        (lambda x: x, [("n", "n")], ShapeError, "does not fit.*n = 2"),
        (lambda x: x, [("n",)], ShapeError, "does not fit"),
        (lambda x: x, ("n", 4), OptionError, "a tuple or None for each input"),
        (lambda x: x, [None, None], OptionError, "2 entries for 1 inputs"),
        ("model.onnx", [None], OptionError, "for a function"),
    ],
)
def test_shapes_that_do_not_fit_are_named(function, shapes, error, cause):
    with pytest.raises(error, match=cause):
        satura.compile(function, floats(2, 4), shapes=shapes, budget=0)


OPS = {
    "views": lambda x, n: [x.T, x.flatten(), x.flip(1), x.unsqueeze(0).squeeze(0), x[:1].expand(n, n, 4)],
    "slices": lambda x, n: [x[:, -1], x[:, ::2], x[:, n - 1], x[:, :n], x[:, n // 2 :], x[..., [0, -1]], x[:, [0, -1]]],
    "joins": lambda x, n: [Tensor.stack([x, -x], 1), Tensor.cat([x, x[:, :1]], 1), x.pad([(n, 1), (0, 0)])],
    "repeats": lambda x, n: [x.repeat_interleave(n, 0), x.unfold(1, n), x.tril(1 - n), x.triu()],
    "made": lambda x, n: [Tensor.ones(n), Tensor.full((2, n), n), Tensor.arange(n, 0, -2), Tensor.arange(n, 2 * n)],
    "numbers": lambda x, n: [n * x, x - (3 - n), x.argmax(1) % n, x * Tensor(n).rsqrt(), x.clamp(max=n)],
    "folds": lambda x, n: [f(x, 1) for f in (Tensor.mean, Tensor.var, Tensor.max, Tensor.logsumexp, Tensor.cumsum)],
    "whole": lambda x, n: [x.argmin(), x.std(), x.softmax((0, 1)), x.mT.layer_norm(), x.gather(1, x.argmax(1, True))],
    "products": lambda x, n: [x @ x.mT, Tensor.einsum("bnd,bmd->nm", x, x), x.mT.conv(W.T[..., None], stride=2)],
    "pools": lambda x, n: [x.mT.max_pool(3, 2, 1), x.mT.avg_pool(3, 2, 1)],
}


@pytest.mark.parametrize("name", OPS)
def test_a_method_gives_at_any_size_what_it_gives_when_traced_for_that_size(name):
    for batch, length in [(1, 1), (3, 3), (2, 6)]:
        x, actual, results = floats(batch, length, 4), {"batch": batch, "length": length}, []
        for shape in (x.shape, (symbol(0, 2), symbol(1, 64), 4)):
            graph, weights, _ = _trace(lambda x: OPS[name](x, x.shape[1]), [x], [shape], actual, freeze=True)
            results.append(evaluate(specialised(graph, [batch, length]), [x, *weights]))
        for expected, found in zip(*results, strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


def test_in_another_function_it_takes_the_callers_sizes(layer):
    outer = satura.compile(lambda x: layer(Tensor.cat([x, -x])), floats(3, 4), shapes=[("n", 4)], budget=0)
    x = floats(5, 4)
    close(outer(x), np.tanh(np.concatenate([x, -x]) @ W))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 5])
def test_pytorch_and_jax_differentiate_it_at_any_size(layer, rows):
    import jax
    import torch

    x = floats(rows, 4)
    expected = (1 - np.tanh(x @ W) ** 2) @ W.T
    close(jax.jit(jax.grad(lambda x: layer(x).sum()))(x), expected)
    for run in (layer, torch.compile(lambda x: layer(x) + 1, backend="aot_eager", fullgraph=True)):
        leaf = torch.tensor(x, requires_grad=True)
        close(torch.autograd.grad(run(leaf).sum(), leaf)[0], expected)
