"""One GPU plan at many sizes, on WebGPU and on the emulators."""

import math
from random import Random

import numpy as np
import pytest
from extraction import assert_matches_reference, bound, random_gpu_program
from safetensors import safe_open
from symbolic_programs import decode_step, random_graph
from test_gpu_programs import DEVICES, cases

import satura
from satura.compiler.pipeline import compile_graph
from satura.composite import linalg, reductions, views
from satura.errors import ShapeError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input, walk
from satura.ir.graph.specialise import shape_at, specialised
from satura.ir.sizes import symbol
from satura.options import Options
from satura.rewrites.precision import widened_late
from satura.runtime.gpu.devices import describe


def assert_right(graph, frozen, executable, every):
    numbers = np.random.default_rng(0)
    for sizes in every:
        varying = [x for x in graph.inputs if not x.frozen]
        given = [numbers.standard_normal(shape_at(x.shape, sizes)).astype(x.dtype.numpy) for x in varying]
        executable.poison(0x7F)
        found = executable.run([array.ctypes.data for array in given], sizes)
        assert_matches_reference(specialised(graph, sizes), [*given, *frozen], found)


def check_random_program(seed, target):
    random, device = Random(f"{seed} {target}"), describe(target)
    graph, frozen = random_graph(random)
    while not target.startswith("cuda") and any(x.dtype is DType.float64 for x in walk(graph.outputs)):
        graph, frozen = random_graph(random)
    if seed % 4:
        executable = bound(
            graph, [None, None, *frozen], lambda space: random_gpu_program(space, random, device), device
        )
    else:
        executable = compile_graph(graph, Options(device=target, budget=0)).bind(dict(enumerate(frozen, 2)))
    assert_right(graph, frozen, executable, [(1, 1), (2, 37), (16, 16), (70, 3), [random.randint(1, 40) for _ in "ab"]])


def check_attention(seed, target):
    """On matrix instructions, with bulk copies in every other program."""
    random, device = Random(seed), describe(target)
    rows, keys = symbol(0, 130), symbol(1, 200)
    inputs = tuple(Input(at, (2, n, 32), DType.float16, False) for at, n in enumerate((rows, keys, keys)))
    graph = Graph(inputs, (linalg.attention(*inputs),))

    def pick(space):
        while True:
            program = random_gpu_program(space, random, device, warpgroups=seed % 2 == 0)
            if program.bulk or (seed % 2 and any(layout.matrix for layout in program.tilings.values())):
                return program

    assert_right(graph, [], bound(widened_late(graph), [], pick, device), [(1, 1), (64, 128), (7, 333), (150, 9)])


@pytest.mark.parametrize(("seed", "device"), cases(range(100), (range(3), range(3, 5), range(5, 9))))
def test_a_random_program_is_right_at_other_sizes(seed, device):
    check_random_program(seed, device)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_matrix_instructions_are_right_at_other_sizes(seed):
    check_attention(seed, "cuda:emulated")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_a_cache_stays_on_the_device_and_is_written_in_place(device):
    compiled = compile_graph(decode_step(), Options(device=device, budget=0))
    step, numbers = compiled.bind({}), np.random.default_rng(0)
    keys, values = numbers.standard_normal((2, 2, 300, 32), np.float32)
    assert step.scratch_bytes([299]) < keys.nbytes
    caches = [x.copy() for x in (keys, values)]
    addresses = [x.ctypes.data for x in caches]
    for past in (0, 1, 2, 64, 200, 299):
        q, k, v = (numbers.standard_normal((heads, 1, 32), np.float32) for heads in (6, 2, 2))
        [found] = step.run([*addresses, *(x.ctypes.data for x in (q, k, v))], [past])
        keys[:, past], values[:, past], addresses = k[:, 0], v[:, 0], [0, 0]
        weights = np.exp(q @ keys[:, : past + 1].repeat(3, 0).mT / math.sqrt(32))
        wanted = weights / weights.sum(-1, keepdims=True) @ values[:, : past + 1].repeat(3, 0)
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    with pytest.raises(ShapeError, match="does not serve these sizes"):
        step.run([0] * 5, [300])


def test_sizes_that_a_kernel_cannot_count_are_refused_before_memory_is_taken():
    x = Input(0, (symbol(0, 8), symbol(1, 8)), DType.float32, False)
    program = compile_graph(Graph((x,), (views.transpose(x, 0, 1),)), Options(device="cuda:emulated", budget=0)).bind(
        {}
    )
    with pytest.raises(ShapeError, match="does not serve these sizes"):
        program.run([0], (2**20, 2**20))


def test_a_loop_that_a_software_adapter_would_cut_short_is_refused():
    if not describe("webgpu").gpu.loop_turns:
        pytest.skip("this adapter does not limit loops")
    x = Input(0, (symbol(0, 8),), DType.float32, False)
    program = compile_graph(Graph((x,), (reductions.fold(x, "add", (0,)),)), Options(device="webgpu", budget=0)).bind(
        {}
    )
    with pytest.raises(ShapeError, match="does not serve these sizes"):
        program.run([0], [2**24])


@pytest.mark.parametrize("device", DEVICES)
def test_one_saved_plan_serves_every_length(device, tmp_path):
    example = np.ones((9, 8), np.float32)
    satura.compile(lambda x: x.softmax(0), example, shapes=[("rows", 8)], device=device, budget=0).save(
        tmp_path / "plan"
    )
    with safe_open(tmp_path / "plan", "numpy") as file:
        assert file.metadata()["version"] == "3"
    for rows in (1, 700):
        x = np.random.default_rng(0).standard_normal((rows, 8), np.float32)
        np.testing.assert_allclose(satura.load(tmp_path / "plan")(x), np.exp(x) / np.exp(x).sum(0), rtol=1e-4)
