"""Lossy forms, and the error budget that admits them."""

import re

import numpy as np
import pytest
import torch

import satura
from satura.errors import OptionError

NUMBERS = np.random.default_rng(0)
POINTS, CENTRES = NUMBERS.standard_normal((2, 400, 96), np.float32)


def distances(x, centres):
    return ((x[:, None] - centres[None]) ** 2).sum(-1)


def error(fast, x, centres):
    exact = distances(x.astype(np.float64), centres)
    return np.linalg.norm(np.asarray(fast(x, centres)) - exact) / np.linalg.norm(exact)


def test_a_tolerance_admits_a_lossy_form_and_gives_its_error():
    fast = satura.compile(distances, POINTS, CENTRES, budget=0, tolerance=1e-4)
    assert float(re.search(r"lossy forms: expand-square; relative error (\S+)", fast.explain())[1]) < 1e-4
    assert error(fast, POINTS, CENTRES) < 1e-4
    assert "expand-square" not in satura.compile(distances, POINTS, CENTRES, budget=0).explain()


@pytest.mark.parametrize("shift", [1e3, np.float32([np.inf] + [0] * 95)], ids=["cancels", "infinite"])
def test_it_is_refused_where_the_examples_suffer(shift):
    x, centres = POINTS + shift, CENTRES + 1e3 * np.isscalar(shift)
    fast = satura.compile(distances, x, centres, budget=0, tolerance=1e-4)
    assert "expand-square" not in fast.explain()
    np.testing.assert_allclose(fast(x, centres), distances(x, centres), rtol=1e-5)


def test_it_applies_under_torch_compile(caplog):
    caplog.set_level("INFO", "satura")
    fast = torch.compile(distances, backend="satura", options={"budget": 0, "tolerance": 1e-4})
    assert error(lambda *arrays: fast(*map(torch.from_numpy, arrays)), POINTS, CENTRES) < 1e-4
    assert "lossy forms: expand-square" in caplog.text


@pytest.mark.parametrize("tolerance", [-1e-3, 1, float("nan"), "1e-3", True])
def test_a_bad_tolerance(tolerance):
    with pytest.raises(OptionError, match="tolerance"):
        satura.compile(distances, POINTS, CENTRES, tolerance=tolerance)
