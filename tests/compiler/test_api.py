"""`satura.compile` from end to end."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import special
from torch import nn

import satura
from satura.errors import DTypeError, OptionError, ShapeError, UnsupportedError

rng = np.random.default_rng(0)
X = rng.standard_normal((3, 4), np.float32)


def test_a_function_needs_no_pytorch():
    script = """
import sys, numpy as np, satura
x = np.ones((2, 3), np.float32)
assert satura.compile(lambda a: (a @ x.T).softmax(), x, budget=0)(x).tolist() == [[0.5, 0.5]] * 2
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_results_keep_their_structure_and_are_fresh():
    result = satura.compile(lambda x: {"same": x, "rest": (x.sum(), [x + 1, None])}, X, budget=0)(X)
    np.testing.assert_equal(result["same"], X)
    assert not np.shares_memory(result["same"], X)
    np.testing.assert_allclose(result["rest"][0], X.sum(), rtol=1e-5)
    np.testing.assert_equal(result["rest"][1], [X + 1, None])


@pytest.mark.parametrize("freeze", [True, False])
def test_only_frozen_arrays_are_snapshots(freeze):
    weight = np.ones(4, np.float32)
    fast = satura.compile(lambda x: x * weight, X, budget=0, freeze=freeze)
    weight += 1
    np.testing.assert_equal(fast(X), X if freeze else 2 * X)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 5), nn.BatchNorm1d(5).eval()

    def forward(self, x):
        y = self.norm(self.linear(x))
        return {"y": y.softmax(-1), "more": (y.argmax(1), y.T)}


@pytest.fixture(scope="module", params=["function", "module"])
def doubling(request):
    class Doubling(nn.Module):
        def forward(self, x):
            return x * 2

    return satura.compile(Doubling() if request.param == "module" else lambda x: x * 2, X, budget=0)


def test_any_layout_and_kind_of_array(doubling):
    for x in (X, np.asfortranarray(X), X[::-1], np.broadcast_to(X[0], X.shape), X.astype(">f4")):
        np.testing.assert_array_equal(doubling(x), x * 2, strict=True)
    tensor = torch.randn(4, 3, requires_grad=True).T
    torch.testing.assert_close(doubling(tensor), tensor * 2)
    assert doubling.explain()


@pytest.mark.parametrize(
    ("inputs", "error", "cause"),
    [
        ((), ShapeError, "1 inputs"),
        ((X, X), ShapeError, "given 2"),
        ((X.T,), ShapeError, r"shape \(4, 3\)"),
        ((X.astype(np.float64),), DTypeError, "float64"),
        ((1.0,), DTypeError, "array"),
        ((torch.ones(3, 4, device="meta"),), UnsupportedError, "CPU"),
    ],
)
def test_wrong_inputs(doubling, inputs, error, cause):
    with pytest.raises(error, match=cause):
        doubling(*inputs)


def test_wrong_programs_and_options():
    with pytest.raises(OptionError, match="speed"):
        satura.compile(lambda x: x, X, speed=11)
    with pytest.raises(UnsupportedError, match="int"):
        satura.compile(3, X)
    with pytest.raises(DTypeError, match="must return"):
        satura.compile(lambda x: "x", X)
    with pytest.raises(DTypeError, match="complex64"):
        satura.compile(lambda x: x, X.astype(np.complex64))


def test_bfloat16_tensors():
    x = torch.randn(5).bfloat16()
    torch.testing.assert_close(satura.compile(lambda x: x + x, x, budget=0)(x), x + x)


def test_bfloat16_arrays_of_jax():
    x = jnp.asarray(X)
    narrow = satura.compile(lambda x: x.astype(jnp.bfloat16.dtype), x, budget=0)(x)
    assert isinstance(narrow, jax.Array)
    np.testing.assert_array_equal(narrow, x.astype(jnp.bfloat16), strict=True)
    np.testing.assert_array_equal(satura.compile(lambda x: x + x, narrow, budget=0)(narrow), narrow * 2, strict=True)


def test_a_result_with_gaps_comes_back_as_an_array_of_jax():
    class Strided(nn.Module):
        def forward(self, x):
            return (x * 2)[:, ::2][1:, 1:]

    x = jnp.arange(24.0).reshape(4, 6)
    result = satura.compile(Strided(), x, budget=0)(x)
    assert isinstance(result, jax.Array)
    np.testing.assert_array_equal(result, (x * 2)[1:, 2::2])


def test_a_module_follows_its_weights():
    net, x = Net(), torch.randn(3, 4)
    fast = satura.compile(net, x, budget=0, strict=True)
    for _ in range(2):
        torch.testing.assert_close(fast(x), net(x))
        net.load_state_dict(Net().state_dict())


def test_an_exported_program_is_specialised_to_the_examples():
    net, x = Net(), torch.randn(6, 4)
    exported = torch.export.export(net, (torch.randn(3, 4),), dynamic_shapes=[{0: torch.export.Dim("rows", max=8)}])
    torch.testing.assert_close(satura.compile(exported, x, budget=0, strict=True)(x), net(x))
    torch.testing.assert_close(satura.compile(exported, budget=0)(x[:3]), net(x[:3]))
    for wrong in (torch.randn(9, 4), torch.randn(3, 5)):
        with pytest.raises(ShapeError, match="exported"):
            satura.compile(exported, wrong, budget=0)


def test_an_exported_program_takes_no_shapes():
    x = torch.randn(3, 4)
    with pytest.raises(OptionError, match="shapes is for a function"):
        satura.compile(torch.export.export(Net(), (x,)), x, shapes=[("rows", 4)], budget=0)


@pytest.mark.parametrize("exported", [False, True])
def test_a_module_finds_the_entries_of_a_dict_by_their_keys(exported):
    class Difference(nn.Module):
        def forward(self, given):
            return given["a"] - given["b"]

    a, b = torch.randn(2, 4), torch.randn(2, 4)
    program = torch.export.export(Difference(), ({"b": b, "a": a},)) if exported else Difference()
    fast = satura.compile(program, {"a": a, "b": b}, budget=0, strict=True)
    for given in ({"a": a, "b": b}, {"b": b, "a": a}):
        torch.testing.assert_close(fast(given), a - b)
    with pytest.raises(ShapeError, match=r"\['b'\].* but was given .*\['c'\]"):
        fast({"a": a, "c": b})


def test_a_module_may_write_to_its_buffers_and_inputs():
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total += x.sum(0)
            x.neg_()
            return self.total * 2

    module, x = Accumulator(), np.ones((4, 3), np.float32).T
    fast = satura.compile(module, x, budget=0, strict=True)
    assert fast(x).tolist() == [6] * 4
    assert (x == -1).all()
    assert module.total.tolist() == [3] * 4
    assert fast(x).tolist() == [0] * 4


def test_an_unsupported_op_in_a_module():
    class Modes(nn.Module):
        def forward(self, x):
            return torch.special.airy_ai(x * 2) + 1

    with pytest.warns(UserWarning, match="aten.special_airy_ai"):
        fast = satura.compile(Modes(), X, budget=0)
    np.testing.assert_allclose(fast(X), special.airy(X * 2)[0] + 1, rtol=1e-5)
    assert "PyTorch runs aten.special_airy_ai" in fast.explain()
    with pytest.raises(UnsupportedError, match=r"aten\.special_airy_ai"):
        satura.compile(Modes(), X, budget=0, strict=True)
