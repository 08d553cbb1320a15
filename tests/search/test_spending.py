"""A tolerance chooses the precision of each product, and is checked on every example."""

import re

import numpy as np
import onnx
import pytest
import torch

import satura
from satura import Tensor
from satura.errors import OptionError, ShapeError
from satura.targets.host import host

pytestmark = pytest.mark.skipif(len(host().dots) < 2, reason="no bytes and 16-bit products here")

NUMBERS = np.random.default_rng(0)
WIDTH = 384


def normal(*shape):
    return NUMBERS.standard_normal(shape).astype(np.float32)


def error(found, exact):
    return np.linalg.norm(np.asarray(found) - np.asarray(exact)) / np.linalg.norm(exact)


def spiked(rows):
    """The weights ignore the spikes, but a row of bytes keeps nothing else."""
    x = normal(rows, WIDTH)
    x[:, ::32] = 300
    return x


WEIGHTS = normal(WIDTH, WIDTH) * (np.arange(WIDTH) % 32 > 0)[:, None]


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.calm, self.wild = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.calm.weight.data, self.wild.weight.data = (torch.tensor(WEIGHTS.T.copy()) for _ in range(2))

    def forward(self, x, y):
        return self.calm(x), self.wild(y)


def choices(fast):
    return dict(re.findall(r"^  (\w+): ([\w-]+), error \d", fast.explain(), re.MULTILINE))


def test_of_two_equal_layers_the_one_with_outliers_keeps_more_bits():
    model, x, y = Branches(), torch.tensor(normal(96, WIDTH)), torch.tensor(spiked(96))
    fast = satura.compile(model, x, x + 1, examples=[(x, y)], budget=0, tolerance=5e-2)
    assert choices(fast)["calm"] == "int8"
    assert choices(fast)["wild"] in ("bfloat16", "int16")
    assert all(error(a, b.detach()) < 5e-2 for a, b in zip(fast(x, y), model(x, y), strict=True))


def test_further_examples_of_other_sizes_count():
    def compiled(*examples):
        options = {"shapes": [("n", WIDTH)], "examples": examples, "budget": 0, "tolerance": 5e-2}
        return satura.compile(lambda x: x @ Tensor(WEIGHTS), normal(96, WIDTH), **options)

    x = spiked(7)
    assert error(compiled()(x), x @ WEIGHTS) > 5e-2 > error(compiled((normal(3, WIDTH),), (x,))(x), x @ WEIGHTS)


def test_further_examples_of_an_onnx_model_count():
    kind = f"float[96, {WIDTH}]"
    text = f'<ir_version: 10, opset_import: ["": 21]> g ({kind} x) => ({kind} y) {{ y = MatMul(x, w) }}'
    model, x = onnx.parser.parse_model(text), spiked(96)
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "w"))
    fast = satura.compile(model, examples=[(normal(96, WIDTH),), (x,)], budget=0, tolerance=5e-2)
    assert 1e-5 < error(fast(x), x @ WEIGHTS) < 5e-2


def test_examples_that_do_not_fit_are_refused():
    x = normal(2, 3)
    with pytest.raises(OptionError, match="a tuple of inputs for each"):
        satura.compile(lambda x: x, x, examples=[x])
    with pytest.raises(ShapeError, match=r"shape \(3, 2\)"):
        satura.compile(lambda x: x, x, examples=[(x.T,)])


def test_weights_of_bytes_reach_the_instructions_with_only_the_activations_rounded():
    class Quantised(torch.nn.Module):
        weight, scales = torch.tensor((20 * normal(256, WIDTH)).astype(np.int8)), torch.tensor(normal(256))

        def forward(self, x):
            return torch._weight_int8pack_mm(x, self.weight, self.scales)

    x = torch.tensor(normal(64, WIDTH))
    fast = satura.compile(Quantised(), x, budget=0, strict=True, tolerance=2e-2)
    # AVX2 has no instruction for whole bytes, and takes pairs of 16 bits.
    assert ("int8-products" if "dot_u8_i8" in host().dots else "int16-products") in fast.explain()
    assert error(fast(x), Quantised()(x)) < 8e-3
