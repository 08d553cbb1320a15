"""Whole programs on WebGPU and on the emulators, against the reference."""

import math
from random import Random

import numpy as np
import pytest
from extraction import assert_matches_reference, random_gpu_program, run, trace
from programs import random_function

from satura import Tensor
from satura.errors import DTypeError
from satura.ir.dtypes import DType
from satura.ir.nodes import Reduce, walk
from satura.options import Options
from satura.pipeline import compile_graph
from satura.rewrite.precision import without_float64
from satura.runtime.gpu.devices import describe

DEVICES = ["cuda:emulated", "metal:emulated", "webgpu"]


def attention(q, k, v, window=None, cap=None):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    scores = cap * (scores / cap).tanh() if cap else scores
    if window:
        distance = Tensor.arange(q.shape[-2])[:, None] - Tensor.arange(k.shape[-2])
        scores = scores.masked_fill((distance < 0) | (distance >= window), -math.inf)
    return scores.softmax(-1) @ v


def grouped(q, k, v):
    return attention(q, k.repeat_interleave(3, 0), v.repeat_interleave(3, 0))


def indices(x, count):
    return np.random.default_rng(0).integers(x.shape[0], size=count)


PROGRAMS = {
    "matmul": (lambda a, b: a @ b, (67, 141), (141, 45)),
    "aligned matmul": (lambda a, b: a @ b, (72, 160), (160, 88)),
    "turned matmul": (lambda a, b: a.mT @ b.mT, (2, 136, 40), (2, 56, 136)),
    "matvec": (lambda x, w: w @ x, (1027,), (37, 1027)),
    "attention": (attention, (2, 75, 24), (2, 133, 24), (2, 133, 40)),
    "causal attention": (lambda q, k, v: attention(q, k, v, 999), *[(2, 150, 16)] * 3),
    "capped window": (lambda q, k, v: attention(q, k, v, 37, 3), *[(139, 32)] * 3),
    "grouped decode": (grouped, (6, 1, 24), (2, 201, 24), (2, 201, 24)),
    "linear attention": (lambda q, k, v: (q.relu() @ k.relu().mT) @ v, *[(2, 131, 9)] * 3),
    "softmax": (lambda x: (x * 20).softmax(-1), (13, 515)),
    "layer norm": (lambda x, r, g: (x + r).layer_norm(g, g), (19, 300), (19, 300), (300,)),
    "norm and linear": (lambda x, g, w: x.rms_norm(g) @ w.T, (5, 136), (136,), (77, 136)),
    "gated layer": (lambda x, a, b, c: ((x @ a).silu() * (x @ b) / 99) @ c, (21, 144), (144, 50), (144, 50), (50, 23)),
    "low rank": (lambda x, w, a, b: x @ w + (x @ a) @ b, (9, 130), (130, 70), (130, 8), (8, 70)),
    "logsumexp": (lambda x, w: (x @ w.T).logsumexp(-1), (23, 16), (301, 16)),
    "nearest": (lambda x, c: ((x[:, None] - c) ** 2).sum(-1).min(-1), (101, 7), (45, 7)),
    "strided convolution": (lambda x, w: x.conv(w, stride=2, padding=1).relu(), (2, 17, 15, 13), (19, 17, 3, 3)),
    "band": (
        lambda q, k: Tensor.einsum("mk,mkw->mw", q, k.pad([(8, 8), (0, 0)]).unfold(0, 17, 1)[..., ::4]),
        (45, 12),
        (45, 12),
    ),
    "permute": (lambda x: x.permute(0, 2, 3, 1).gelu().exp().cos(), (2, 37, 9, 11)),
    "long sum": (lambda x: (x + 1).mean(), (300_007,)),
    "long columns": (lambda x: x.var(0), (20_011, 3)),
    "gather": (lambda x: x[indices(x, 53)], (29, 21)),
    "scatter": (lambda x, u: x.scatter_add(0, indices(x, u.shape), u), (7, 45), (33, 45)),
    "scan": (lambda x: (x.cumsum(0), x.cumsum(1)), (67, 301)),
    "many inputs": (lambda *xs: sum(x * n for n, x in enumerate(xs)), *[(3, 7)] * 32),
}
CONTRACTIONS = [
    "matmul",
    "aligned matmul",
    "turned matmul",
    "attention",
    "causal attention",
    "gated layer",
    "strided convolution",
]


def example(name, dtype=np.float32):
    function, *shapes = PROGRAMS[name]
    numbers = np.random.default_rng(0)
    return trace(function, *(numbers.standard_normal(shape).astype(dtype) for shape in shapes))


def searched(graph, inputs, device):
    compiled = compile_graph(graph, Options(device=device, budget=0))
    executable = compiled.bind({x.position: inputs[x.position] for x in graph.inputs if x.frozen})
    return executable.run([inputs[x.position].ctypes.data for x in graph.inputs if not x.frozen])


def drawn(graph, inputs, device, random):
    described = describe(device)
    graph = graph if device.startswith("cuda") else without_float64(graph, device)
    return run(graph, inputs, lambda space: random_gpu_program(space, random, described), described)


def cases(names, quick):
    """The quick suite has one in every `quick` pairs of a case and a device."""
    pairs = [
        (name, device, (at + turn) % quick) for at, name in enumerate(names) for turn, device in enumerate(DEVICES)
    ]
    return [pytest.param(name, device, marks=[pytest.mark.slow] * bool(later)) for name, device, later in pairs]


@pytest.mark.parametrize(("name", "device"), cases(PROGRAMS, 3))
def test_a_searched_kernel_matches_the_reference(name, device):
    graph, inputs = example(name)
    assert_matches_reference(graph, inputs, searched(graph, inputs, device))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
@pytest.mark.parametrize(("name", "device"), cases(list(PROGRAMS)[::-1], 3))
def test_a_drawn_kernel_matches_the_reference(name, device, seed):
    graph, inputs = example(name)
    assert_matches_reference(graph, inputs, drawn(graph, inputs, device, Random(f"{name} {device} {seed}")))


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
@pytest.mark.parametrize("name", CONTRACTIONS)
def test_drawn_programs_on_tensor_cores_match_the_reference(name, seed):
    graph, inputs = example(name, [DType.float16, DType.bfloat16][seed % 2].numpy)
    assert_matches_reference(graph, inputs, drawn(graph, inputs, "cuda:emulated", Random(f"{name} {seed}")))


@pytest.mark.parametrize(("name", "device"), cases(["matmul", "attention", "layer norm"], 3))
def test_sixteen_bit_floats(name, device):
    for dtype in (DType.float16, DType.bfloat16):
        graph, inputs = example(name, dtype.numpy)
        assert_matches_reference(graph, inputs, searched(graph, inputs, device))


@pytest.mark.parametrize(("seed", "device"), [*cases(range(20), 3), *cases(range(20, 300), 10**9)[1:]])
def test_a_random_program_matches_the_reference(seed, device):
    random = Random(seed)
    function, arrays = random_function(random)
    graph, inputs = trace(function, *arrays)
    if not device.startswith("cuda") and any(
        isinstance(x, Reduce) and x.dtype is DType.float64 for x in walk(graph.outputs)
    ):
        with pytest.raises(DTypeError, match="has no float64"):
            searched(graph, inputs, device)
    else:
        found = searched(graph, inputs, device) if seed % 5 == 0 else drawn(graph, inputs, device, random)
        assert_matches_reference(graph, inputs, found)
