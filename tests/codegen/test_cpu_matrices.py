"""Blocks in a CPU's matrix registers, against NumPy. Without AMX the same source runs on vectors."""

from dataclasses import replace
from random import Random

import ml_dtypes
import numpy as np
import pytest
from extraction import trace
from scipy.signal import correlate

import satura
from satura import Tensor
from satura.ir.graph.nodes import walk
from satura.partition.regions import partition
from satura.plan.linking import link_alone
from satura.rewrites.proposal import MatchContext, rewritten
from satura.rewrites.rounding import round_factors
from satura.runtime import toolchain
from satura.search.backends import build_binary, generate_source
from satura.search.measured.harness import Harness
from satura.search.modelled.evolution import ModelledSearch
from satura.targets.dots import instructions_of
from satura.targets.host import host

NUMBERS = np.random.default_rng(0)
FLAGS = "avx512bw avx512_vnni avx512_bf16 GenuineIntel amx_int8 amx_bf16"
DEVICE = replace(host(), lanes=16, registers=32, instructions=instructions_of(FLAGS.split(), 16))


@pytest.fixture(autouse=True)
def matrices(monkeypatch):
    monkeypatch.setattr("satura.compiler.pipeline.describe", lambda _: DEVICE)


def drawn(dtype, *shape):
    return NUMBERS.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)


def wide(x):
    return x.astype(np.int32)


def compiled(function, *arrays, **options):
    fast = satura.compile(function, *arrays, budget=0, **options)
    assert "in matrix registers" in fast.explain()
    return fast


def test_any_number_of_rows_and_a_ragged_last_panel():
    w = drawn(np.int8, 217, 200)
    fast = compiled(lambda x: wide(x) @ wide(Tensor(w)).T, drawn(np.uint8, 90, 200), shapes=[("n", 200)])
    for rows in (2, 16, 17, 32, 33, 90, 113):
        x = drawn(np.uint8, rows, 200)
        np.testing.assert_array_equal(fast(x), wide(x) @ wide(w).T)


def test_a_result_that_is_stored_transposed_has_its_signed_bytes_on_the_left():
    x, w = drawn(np.uint8, 150, 256), drawn(np.int8, 70, 256)
    fast = compiled(lambda x, w: (wide(x) @ wide(w).T).T, x, w)
    np.testing.assert_array_equal(fast(x, w), wide(w) @ wide(x).T)


def test_a_convolution_with_a_zero_point():
    x, w = drawn(np.uint8, 1, 48, 9, 21), drawn(np.int8, 40, 48, 3, 3)
    padded = np.pad(wide(x[0]) - 9, [(0, 0), (1, 1), (1, 1)])
    fast = compiled(lambda x: (wide(x) - 9).conv(wide(Tensor(w)), padding=1), x)
    np.testing.assert_array_equal(fast(x), np.stack([correlate(padded, wide(y), "valid", "direct") for y in w], 1))


@pytest.mark.parametrize("flags", [(), ("-mno-amx-int8",)])
def test_two_products_of_bfloat16_in_one_block(flags, monkeypatch):
    if flags and "tdpbusd" not in host().instructions:
        pytest.skip("the other case has run on vectors")
    monkeypatch.setattr(toolchain, "target_flags", lambda own=toolchain.target_flags: [*own(), *flags])
    x, a, b = (NUMBERS.standard_normal((n, 190 + 2 * len(flags))).astype(ml_dtypes.bfloat16) for n in (75, 170, 170))

    def gated(x, a, b, dtype=np.float32):
        return (x.astype(dtype) @ a.astype(dtype).T) * (x.astype(dtype) @ b.astype(dtype).T)

    fast = compiled(lambda x: gated(x, Tensor(a), Tensor(b)), x)
    np.testing.assert_allclose(fast(x), gated(x, a, b, np.float64), atol=2e-3)


def random_product(random):
    def normal(*shape):
        return NUMBERS.standard_normal(shape).astype(np.float32)

    rows, columns, depth = random.randint(9, 70), random.randint(9, 110), random.choice([30, 64, 100, 128, 320])
    match random.randrange(3):
        case 0:
            w = normal(columns, depth)
            return lambda x: (x @ Tensor(w).T).gelu().softmax(-1), normal(2, rows, depth)
        case 1:
            return lambda x, w: (x @ w).mT + 1, normal(3, rows, depth), normal(3, depth, columns)
    w, stride = normal(columns, depth // 2, 3, 3), random.randint(1, 2)
    return lambda x: x.conv(Tensor(w), padding=1, stride=stride).relu(), normal(2, depth // 2, 5, rows)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 25))])
def test_random_programs_in_matrix_registers_match_the_reference(seed):
    graph, _ = trace(*random_product(random := Random(seed)))
    proposal = random.choice(list(round_factors(MatchContext(graph, frozenset(), dots=DEVICE.dots))))
    regions = [x for x in partition(rewritten(graph, proposal.replacements))[0] if not x.fixed]
    *_, body = (x.body for x in regions if any("dot" in getattr(y, "fn", "") for y in walk(x.body.outputs)))
    search, harness, checked = ModelledSearch(body, DEVICE), Harness(body, DEVICE, 0), 0
    moves = next(iter(search.moves.values()))
    for _ in range(200):
        candidate = search.evaluate(moves.seed())
        candidate = candidate and search.neighbour(candidate, pins=True)
        if checked < 3 and candidate and any(x.matrix for x in candidate.program.tilings.values()):
            source = generate_source(candidate.program, len(body.inputs + body.outputs), DEVICE)
            assert harness.check(str(checked), link_alone(body, build_binary(source, DEVICE), "cpu"))
            checked += 1
    assert checked
