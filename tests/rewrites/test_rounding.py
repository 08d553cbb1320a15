"""The lossy forms of a product, against PyTorch in float64."""

import numpy as np
import pytest
import torch
from extraction import trace
from torch.nn import functional

from satura import Tensor
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify
from satura.rewrites.proposal import MatchContext, rewritten
from satura.rewrites.rounding import round_factors

NUMBERS = np.random.default_rng(0)
DEVICES = [("dot_u8_i8", "dot_bf16"), ("dot_i16", "dot_u8_i7"), ("dot_i8",)]
LIMITS = {"split-bfloat16": 1e-5, "bfloat16": 4e-3, "int16": 2e-3, "int8": 3e-2, "grouped-int8": 3e-2}


def normal(*shape):
    return NUMBERS.standard_normal(shape).astype(np.float32)


def forms(dots, function, *arrays):
    graph, inputs = trace(function, *arrays)
    found = {}
    for proposal in round_factors(MatchContext(graph, frozenset(), dots=dots)):
        verify(new := rewritten(graph, proposal.replacements))
        with np.errstate(invalid="ignore"):
            [found[proposal.rules[0].removesuffix("-products")]] = evaluate(new, inputs)
    return found


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("dots", DEVICES)
def test_rows_of_any_size_keep_their_digits(dots):
    x, w = normal(2, 4, 128) * np.logspace(-20, 20, 4, dtype="f")[:, None], normal(19, 128)
    found = forms(dots, lambda x: x @ Tensor(w).T, x)
    assert {"int8", "grouped-int8"} < set(found) or dots == ("dot_i8",)
    for name, result in found.items():
        for row in range(4):
            assert 0 < error(result[:, row], x[:, row].astype(float) @ w.T) < LIMITS[name]


@pytest.mark.parametrize("dots", DEVICES)
@pytest.mark.parametrize(("side", "stride", "padding"), [(3, 1, 1), (1, 2, 0), (1, 1, 1), (5, 2, 2)])
def test_convolutions(dots, side, stride, padding):
    x, w = normal(2, 7, 6, 5) + 1, normal(5, 7, side, side)
    exact = functional.conv2d(torch.tensor(x).double(), torch.tensor(w).double(), None, stride, padding).numpy()
    found = forms(dots, lambda x: x.conv(Tensor(w), stride=stride, padding=padding), x)
    assert "int8" in found
    assert all(0 < error(result, exact) < LIMITS[name] for name, result in found.items())


@pytest.mark.parametrize("dots", DEVICES)
def test_zeros_stay_zeros_and_nothing_that_is_not_finite_is_lost(dots):
    x, w = normal(5, 128), normal(128, 9)
    x[0], x[1, 3], x[2, 70], x[3, 5] = 0, np.nan, np.inf, -np.inf
    for result in forms(dots, lambda x: x @ Tensor(w), x).values():
        assert not result[0].any()
        assert not np.isfinite(result[1:4]).any()
        assert np.isfinite(result[4]).all()


def test_the_longest_sum_of_shorts_stays_in_range():
    ones = np.ones((2, 4096), np.float32)
    np.testing.assert_allclose(forms(("dot_i16",), lambda x: x @ Tensor(-ones).T, ones)["int16"], -4096, 1e-5)


def test_an_outlier_harms_only_its_group():
    x, w = normal(6, 1024), normal(1024, 20)
    x[:, 5], w[5] = 300, 0
    errors = {name: error(y, x.astype(float) @ w) for name, y in forms(DEVICES[0], lambda x: x @ Tensor(w), x).items()}
    assert errors["bfloat16"] < 4e-3
    assert errors["grouped-int8"] < 0.6 * errors["int8"]


def test_quantised_weights_keep_their_integers_and_their_groups():
    """These activations lose nothing in rounding, so any error would be the weights'."""
    x = NUMBERS.integers(0, 255, (4, 96)).astype(np.float32)
    x[:, ::32], x[:, 1::32] = 0, 254
    q, scales = NUMBERS.integers(-8, 8, (10, 3, 32)).astype(np.int8), normal(10, 3, 1)
    found = forms(DEVICES[0], lambda x: x @ (Tensor(q).astype(np.float32) * Tensor(scales)).reshape(10, 96).T, x)
    assert error(found["int8"], x.astype(float) @ (q * scales).reshape(10, 96).T) < 1e-6


def test_a_processor_with_no_dot_products_is_offered_none():
    assert not forms((), lambda x: x @ x.T, normal(8, 64))
