"""Whole programs on WebGPU and on the emulators, against the reference."""

import math
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from extraction import assert_matches_reference, random_gpu_program, run, trace
from programs import random_function

from satura import Tensor
from satura.compiler.pipeline import compile_graph
from satura.composite.bits import bitcast
from satura.errors import DTypeError
from satura.frontends.tensor.tensor import node_of
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Binary, walk
from satura.ir.graph.reference import evaluate
from satura.ir.tiles.program import blocks
from satura.options import Options
from satura.partition.regions import partition
from satura.rewrites.precision import widened_late, without_float64
from satura.runtime.gpu.devices import describe
from satura.search.modelled.evolution import ModelledSearch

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
    graph = widened_late(graph if device.startswith("cuda") else without_float64(graph, device))
    return run(graph, inputs, lambda space: random_gpu_program(space, random, described), described)


def cases(names, quick):
    """Each name with each device. The quick suite has those that `quick` lists for the device of that position."""
    return [
        pytest.param(name, device, marks=[] if name in own else pytest.mark.slow)
        for name in names
        for device, own in zip(DEVICES, quick, strict=True)
    ]


SEARCHED = (
    ["matmul", "softmax", "strided convolution", "long sum", "scatter", "scan"],
    ["aligned matmul", "layer norm", "gather", "long columns"],
    ["attention", "matvec", "permute", "many inputs", "scan"],
)
DRAWN = (
    ["causal attention", "band", "gather"],
    ["attention", "scatter", "nearest"],
    ["softmax", "low rank", "scatter"],
)


@pytest.mark.parametrize(("name", "device"), cases(PROGRAMS, SEARCHED))
def test_a_searched_kernel_matches_the_reference(name, device):
    graph, inputs = example(name)
    assert_matches_reference(graph, inputs, searched(graph, inputs, device))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 3))])
@pytest.mark.parametrize(("name", "device"), cases(PROGRAMS, DRAWN))
def test_a_drawn_kernel_matches_the_reference(name, device, seed):
    graph, inputs = example(name)
    assert_matches_reference(graph, inputs, drawn(graph, inputs, device, Random(f"{name} {device} {seed}")))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
@pytest.mark.parametrize("name", CONTRACTIONS)
def test_drawn_programs_on_tensor_cores_match_the_reference(name, seed):
    graph, inputs = example(name, [DType.float16, DType.bfloat16][seed % 2].numpy)
    assert_matches_reference(graph, inputs, drawn(graph, inputs, "cuda:emulated", Random(f"{name} {seed}")))


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16])
@pytest.mark.parametrize(
    ("name", "device"),
    cases(["matmul", "attention", "layer norm", "strided convolution"], ([], ["layer norm"], ["layer norm"])),
)
def test_sixteen_bit_floats(name, device, dtype):
    graph, inputs = example(name, dtype.numpy)
    assert_matches_reference(graph, inputs, searched(graph, inputs, device))


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16])
@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_sixteen_bit_floats_add_up_in_float32_and_keep_each_rounding(device, dtype):
    def program(x, y):
        return x.sum(), y.astype(dtype.numpy).astype(np.float32) - y, (y.astype(dtype.numpy) * 3).cumsum(0)[:1]

    ones, thirds = np.ones(8192, dtype.numpy), np.arange(1, 40, dtype=np.float32) / 3
    total, errors, first = searched(*trace(program, ones, thirds), device)
    assert total == 8192  # In 16 bits it would stop at 2048 or at 256.
    np.testing.assert_array_equal(errors, thirds.astype(dtype.numpy).astype(np.float32) - thirds)
    assert first == thirds[0].astype(dtype.numpy) * dtype.numpy.type(3)


@pytest.mark.parametrize("device", DEVICES)
def test_bitcasts_keep_every_bit(device):
    def program(floats, integers):
        casts = (floats, DType.int32), (floats, DType.uint8), (integers, DType.float32)
        return tuple(Tensor(bitcast(node_of(x), dtype)) for x, dtype in casts)

    floats = np.float32([0, -0.0, 1, -2.5, 1e-40, 3e38, np.inf, -np.inf, np.nan])
    integers, octets, back = searched(*trace(program, floats, floats.view(np.int32).copy()), device)
    assert (integers.dtype, octets.shape, back.dtype) == (np.int32, (len(floats), 4), np.float32)
    assert integers.tobytes() == octets.tobytes() == back.tobytes() == floats.tobytes()


@pytest.mark.parametrize(
    "name", ["attention", *(pytest.param(x, marks=pytest.mark.slow) for x in PROGRAMS if x.endswith(("window", "mul")))]
)
def test_the_tiles_that_a_large_problem_gets_are_right_on_a_small_one(name):
    """With one multiprocessor, the search gives a small problem the large tiles and deep stages of a large one."""
    device = replace(describe("cuda:emulated"), cores=1)
    graph, inputs = example(name, np.float16)
    picks = []

    def pick(space):
        picks.append(ModelledSearch(partition(graph)[0][0].body, device).run().program)
        return picks[-1]

    assert_matches_reference(graph, inputs, run(graph, inputs, pick, device))
    assert any(layout.matrix for layout in picks[0].tilings.values())


@pytest.mark.parametrize(("fill", "stored"), [(0.5, DType.float16), (0.1, DType.float32)])
def test_what_a_window_reads_stays_narrow_if_that_loses_nothing(fill, stored):
    graph, inputs = trace(lambda x: x.astype(np.float32).pad([(1, 1)], fill).unfold(0, 3, 1).sum(1), np.float16([1, 2]))
    late = widened_late(graph)
    assert partition(late, narrow=True)[0][0].outputs[0].dtype is stored
    np.testing.assert_array_equal(evaluate(late, inputs), evaluate(graph, inputs))


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16])
def test_products_that_share_a_narrow_factor_store_nothing_wide(dtype):
    def layer(x, a, b, c):
        y = x.layer_norm()
        return ((y @ a) @ (y @ b).mT).softmax(-1) @ (y @ c)

    graph, _ = trace(layer, *(np.ones(shape, dtype.numpy) for shape in [(48, 64), *[(64, 64)] * 3]))
    regions, _ = partition(widened_late(graph), narrow=True)
    assert all(x.dtype is dtype and x.size <= 48 * 64 for region in regions for x in region.outputs)


@pytest.mark.parametrize("device", DEVICES)
def test_state_is_updated_in_place_and_can_stay_on_the_device(device):
    cache, rows = np.zeros((50, 8), np.float32), np.random.default_rng(0).standard_normal((3, 1, 8), np.float32)

    def step(cache, at, row):
        new = cache.scatter_add(0, at.expand(1, 8), row)
        return new.sum(0), new

    graph, _ = trace(step, cache, np.int64([[0]]), rows[0])
    compiled = compile_graph(replace(graph, updates=((1, 0),)), Options(device=device, budget=0))
    assert compiled.plan.arena < cache.nbytes
    assert all(len(set(call.args)) == len(call.args) for call in compiled.plan.calls)
    program = compiled.bind({})
    for count, (address, at) in enumerate([(cache.ctypes.data, 7), (0, 49), (0, 7)], 1):
        position = np.int64([[at]])
        [total] = program.run([address, position.ctypes.data, rows[count - 1].ctypes.data])
        np.testing.assert_allclose(total, rows[:count].sum((0, 1)), atol=1e-6)
    np.testing.assert_array_equal(cache, np.eye(50, dtype=np.float32)[7, :, None] * rows[0])


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_minilm(device):
    import torch
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        model, tokenizer = (x.from_pretrained(name) for x in (transformers.AutoModel, transformers.AutoTokenizer))
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    sentences = tokenizer(["A compiler finds its kernels by search.", "So?"], padding=True, return_tensors="pt")
    options = {"device": device, "budget": 0, "strict": True, "freeze": True}
    torch.compiler.reset()
    with torch.no_grad():
        found = torch.compile(model, backend="satura", fullgraph=True, options=options)(**sentences)
        torch.testing.assert_close(found.to_tuple(), model(**sentences).to_tuple(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("seed", "device"), cases(range(120), (range(4), range(4, 8), range(8, 12))))
def test_a_random_program_matches_the_reference(seed, device):
    random = Random(f"{seed} {device}")
    function, arrays = random_function(random)
    graph, inputs = trace(function, *arrays)
    if not device.startswith("cuda") and any(
        isinstance(x, Binary) and x.dtype is DType.float64 for x in walk(graph.outputs)
    ):
        with pytest.raises(DTypeError, match="has no float64"):
            searched(graph, inputs, device)
    else:
        found = searched(graph, inputs, device) if seed % 5 == 0 else drawn(graph, inputs, device, random)
        assert_matches_reference(graph, inputs, found)


def test_a_copy_that_two_kernels_share_is_in_the_background_only_if_both_wait_for_it():
    graph, inputs = example("gated layer", np.float16)
    device, random, programs = describe("cuda:emulated"), Random("gated layer 4"), []

    def pick(space):
        programs.append(random_gpu_program(space, random, device))
        return programs[-1]

    assert_matches_reference(graph, inputs, run(widened_late(graph), inputs, pick, device))
    every = [x for kernel in programs[0].kernels for x in blocks(kernel.body)]
    assert programs[0].ahead
    assert len(set(every)) < len(every), "this seed no longer draws such a program"
