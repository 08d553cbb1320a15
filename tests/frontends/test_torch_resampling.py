"""Padding modes and grid sampling against eager PyTorch, through the reference interpreter."""

import itertools

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from test_torch_ops import check, randn


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_modes(mode):
    def fn(x):
        widths = [(3, 0), (2, 4, -1, 3), (0, 0, 1, 1), (1, 2, 3, -2, 2, 0)]
        return [F.pad(x[(0,) * (3 - len(each) // 2)], each, mode=mode) for each in widths]

    check(fn, randn(1, 2, 3, 6, 5))


@pytest.mark.parametrize(("padding", "corners"), [*itertools.product(["zeros", "border", "reflection"], [False, True])])
def test_grid_sample(padding, corners):
    def fn(x, grid):
        flat = [(x[:, :, 0], grid[:, 0, ..., :2], mode) for mode in ("nearest", "bilinear", "bicubic")]
        cases = [*flat, (x, grid, "nearest"), (x, grid, "bilinear"), (x[:, :, 0, :1], grid[:, 0, ..., :2], "bilinear")]
        return [F.grid_sample(*case, padding, corners) for case in cases]

    check(fn, randn(2, 3, 4, 5, 6), 2 * randn(2, 2, 7, 9, 3), rtol=1e-4, atol=1e-4)


def test_an_infinite_edge_does_not_reach_points_outside():
    x = torch.full((1, 1, 3, 3), torch.inf)
    check(lambda x, grid: F.grid_sample(x, grid, align_corners=True), x, torch.tensor([[[[5.0, 0], [0, -1e20]]]]))
