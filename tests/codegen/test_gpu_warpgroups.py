"""A warpgroup's products, bulk copies and TF32, on the emulator against the reference."""

from random import Random

import numpy as np
import pytest
from extraction import assert_matches_reference, random_gpu_program, run, trace
from test_gpu_programs import attention, grouped

from satura.ir.dtypes import DType
from satura.ir.graph.reference import evaluate
from satura.rewrites.precision import widened_late
from satura.runtime.gpu.devices import describe
from satura.targets.device import with_lossy_matrices

# Rows are multiples of 16 bytes, as a tensor map needs, but most tiles are ragged.
PROGRAMS = {
    "matmul": (lambda a, b: a @ b, (139, 328), (328, 88)),
    "linear": (lambda a, b: (a @ b.T).relu(), (70, 256), (152, 256)),
    "turned matmul": (lambda a, b: a.mT @ b.mT, (2, 200, 72), (2, 56, 200)),
    "odd matmul": (lambda a, b: a @ b, (67, 256), (256, 45)),
    "attention": (attention, (2, 75, 32), (2, 261, 32), (2, 261, 48)),
    "window": (lambda q, k, v: attention(q, k, v, 37), *[(203, 64)] * 3),
    "grouped attention": (grouped, (6, 20, 16), (2, 144, 16), (2, 144, 16)),
    "gated layer": (lambda x, a, b: (x @ a).silu() * (x @ b), (21, 272), (272, 80), (272, 80)),
}


def example(name, dtype):
    function, *shapes = PROGRAMS[name]
    numbers = np.random.default_rng(0)
    return trace(function, *(numbers.standard_normal(shape).astype(dtype) for shape in shapes))


def drawn(graph, inputs, device, random, warpgroups=True, wanted=lambda program: True):
    def pick(space):
        while not wanted(program := random_gpu_program(space, random, device, warpgroups=warpgroups)):
            pass
        return program

    return run(widened_late(graph), inputs, pick, device)


def check_halves(name, seed, target):
    graph, inputs = example(name, [DType.float16, DType.bfloat16][seed % 2].numpy)
    wanted = (lambda program: program.bulk) if seed % 3 != 2 else (lambda program: True)
    assert_matches_reference(
        graph, inputs, drawn(graph, inputs, describe(target), Random(f"{name} {seed}"), True, wanted)
    )


def check_tf32(name, seed, target, warpgroups):
    """Gives the relative error. Cutting bits off, in place of rounding, would more than double it."""
    graph, inputs = example(name, np.float32)

    def wanted(program):
        return any(layout.matrix for layout in program.tilings.values())

    device = with_lossy_matrices(describe(target))
    [found], [exact] = drawn(graph, inputs, device, Random(seed), warpgroups, wanted), evaluate(graph, inputs)
    error = float(np.linalg.norm(found - exact) / np.linalg.norm(exact))
    assert 1e-5 < error < 1e-3
    return error


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))])
@pytest.mark.parametrize("name", PROGRAMS)
def test_drawn_programs_match_the_reference(name, seed):
    check_halves(name, seed, "cuda:emulated")


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
@pytest.mark.parametrize(("name", "warpgroups"), [("linear", True), ("odd matmul", False), ("attention", False)])
def test_tf32_is_off_by_its_rounding_and_no_more(name, warpgroups, seed):
    check_tf32(name, seed, "cuda:emulated", warpgroups)
