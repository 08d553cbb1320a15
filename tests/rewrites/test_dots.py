"""Narrow products by dot-product instructions, against NumPy's products in wider types."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from extraction import trace
from scipy.signal import correlate

import satura
from satura import Tensor
from satura.compiler.pipeline import compile_graph
from satura.ir.functions import DOTS
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify
from satura.options import Options
from satura.rewrites.dots import narrow_products
from satura.rewrites.proposal import MatchContext, rewritten
from satura.targets.host import host

NUMBERS = np.random.default_rng(0)
INTEGER_DOTS = [name for name, (member, _) in DOTS.items() if member.is_integer and name != "dot_u8_i7"]


def drawn(dtype, *shape):
    """Half of them are at an end of the type's range, where a sum that saturates would show."""
    info = np.iinfo(dtype)
    numbers = NUMBERS.integers(info.min, info.max + 1, shape)
    return np.where(NUMBERS.random(shape) < 0.5, NUMBERS.choice([info.min, info.max], shape), numbers).astype(dtype)


def wide(x):
    return x.astype(np.int32)


def proposals(graph, name):
    return list(narrow_products(MatchContext(graph, frozenset(), dots=(name,))))


def results(name, function, *arrays):
    """Of the rewritten graph, from the interpreter and from native code."""
    graph, inputs = trace(function, *arrays)
    [proposal] = proposals(graph, name)
    verify(graph := rewritten(graph, {**proposal.layouts, **proposal.replacements}))
    frozen = {x.position: inputs[x.position] for x in graph.inputs if x.frozen}
    executable = compile_graph(graph, Options(budget=0)).bind(frozen)
    return evaluate(graph, inputs)[0], executable.run([inputs[at].ctypes.data for at in executable.plan.inputs])[0]


@pytest.mark.parametrize("name", INTEGER_DOTS)
@pytest.mark.parametrize(("left", "right"), [(np.int8, np.int8), (np.uint8, np.int8), (np.int8, np.uint8)])
def test_a_product_of_bytes_is_exact(name, left, right):
    x, w = drawn(left, 2, 7, 37), drawn(right, 2, 37, 19)
    for found in results(name, lambda x, w: wide(x) @ wide(w), x, w):
        np.testing.assert_array_equal(found, wide(x) @ wide(w))


@pytest.mark.parametrize("name", INTEGER_DOTS)
def test_zero_points_of_rows_and_columns_leave_the_sum(name):
    def centred(x, x_zero, w, w_zero):
        return (wide(x) - wide(x_zero)) @ (wide(w) - wide(w_zero))

    arrays = drawn(np.uint8, 5, 24), drawn(np.uint8, 5, 1), drawn(np.uint8, 24, 18), drawn(np.uint8, 18)
    for found in results(name, centred, *arrays):
        np.testing.assert_array_equal(found, centred(*arrays))


@pytest.mark.parametrize("name", INTEGER_DOTS)
def test_a_convolution_is_padded_with_its_zero_point(name):
    x, zero, w = drawn(np.uint8, 1, 10, 6, 7), np.uint8([201]), drawn(np.int8, 3, 10, 3, 3)
    padded = np.pad(wide(x[0]) - 201, [(0, 0), (1, 1), (1, 1)])
    wanted = np.stack([correlate(padded, wide(each), "valid", "direct") for each in w], 1)
    for found in results(name, lambda x, zero: (wide(x) - wide(zero)).conv(wide(Tensor(w)), padding=1), x, zero):
        np.testing.assert_array_equal(found, wanted)


def real(x):
    return x.astype(np.float32)


def uniform(*shape):
    return NUMBERS.uniform(0.5, 2, shape).astype(np.float32)


def in_groups(q, scales):
    return (real(q).reshape(-1, 3, 32) * scales[..., None]).reshape(-1, 96)


SCALED = {
    "rows and columns": (
        lambda x, zero, s, w, t: ((real(x) - real(zero)) * s) @ (t * real(wide(w) - 3)),
        lambda: [drawn(np.uint8, 5, 26), drawn(np.uint8, 5, 1), uniform(5, 1), drawn(np.int8, 26, 18), uniform(18)],
    ),
    "groups": (
        lambda x, s, w, t: in_groups(x, s) @ in_groups(w, t).T,
        lambda: [drawn(np.int8, 5, 96), uniform(5, 3), drawn(np.int8, 18, 96), uniform(18, 3)],
    ),
}


@pytest.mark.parametrize("name", INTEGER_DOTS)
@pytest.mark.parametrize("case", SCALED)
def test_scales_leave_the_sum(name, case):
    function, arrays = SCALED[case][0], SCALED[case][1]()
    graph, inputs = trace(function, *arrays)
    [wanted] = evaluate(graph, inputs)
    for found in results(name, function, *arrays):
        np.testing.assert_allclose(found, wanted, atol=1e-5 * abs(wanted).max())


def test_a_saturating_instruction_needs_a_proof_of_range():
    x, w = drawn(np.uint8, 6, 40), drawn(np.int8, 40, 20)
    assert not proposals(trace(lambda x, w: wide(x) @ wide(w.clamp(-65, 3)), x, w)[0], "dot_u8_i7")
    for found in results("dot_u8_i7", lambda x, w: wide(x) @ wide(w.clamp(-64, 64)), x, w):
        np.testing.assert_array_equal(found, wide(x) @ wide(w.clip(-64, 64)))


def test_a_sum_of_floats_that_could_leave_an_int32_stays_a_sum_of_floats():
    for depth, count in ((33_024, 1), (33_028, 0)):
        x = np.zeros((2, depth), np.uint8)
        assert len(proposals(trace(lambda x: real(x) @ real(x).T, x)[0], "dot_u8_i8")) == count


def test_sums_of_shorts_wrap_around():
    x = np.full((3, 7), -32768, np.int16)
    for found in results("dot_i16", lambda x: wide(x) @ wide(x).T, x):
        np.testing.assert_array_equal(found, wide(x) @ wide(x).T)


def test_bfloat16_factors_keep_infinities_and_nan():
    x, w = (NUMBERS.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in ((6, 21), (21, 17)))
    x[0, 3], x[1, 20] = np.inf, np.nan
    wanted = x.astype(np.float64) @ w.astype(np.float64)
    for found in results("dot_bf16", lambda x, w: x.astype(np.float32) @ w.astype(np.float32), x, w):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("dot_u8_i8", lambda x, w: (wide(x) - wide(x[0])) @ wide(w)),  # The zero point varies along the sum.
        ("dot_u8_i8", lambda x, w: (wide(x) - wide(x[:, :1]).expand(4, 6).pad([(1, 1)])) @ wide(w)),
        ("dot_u8_i8", lambda x, w: (wide(x) - 200) @ wide(w)),
        ("dot_u8_i8", lambda x, w: (real(x) * real(x[0])) @ real(w)),  # So does the scale.
        ("dot_u8_i8", lambda x, w: (real(x) - 0.5) @ real(w)),
        ("dot_i16", lambda x, w: (wide(x) * 300) @ wide(w)),
        ("dot_i16", lambda x, w: wide(x)[:, 1:].pad([(0, 0), (1, 0)], 40000) @ wide(w)),
        ("dot_bf16", lambda x, w: x.astype(np.float16).astype(np.float32) @ w.astype(np.float32)),
    ],
)
def test_a_factor_that_may_not_fit_is_left_alone(name, function):
    assert not proposals(trace(function, drawn(np.int8, 4, 8), drawn(np.int8, 8, 4))[0], name)


@pytest.mark.skipif(set(INTEGER_DOTS).isdisjoint(host().dots), reason="no dot products here")
def test_the_search_takes_them_where_the_device_has_them(monkeypatch):
    x, w = drawn(np.int8, 70, 300), drawn(np.int8, 300, 200)
    fast = satura.compile(lambda x: wide(x) @ wide(Tensor(w)), x, budget=1)
    assert "rewritten by dot-" in fast.explain()
    assert "wrong answer" not in fast.explain()
    np.testing.assert_array_equal(fast(x), wide(x) @ wide(w))
    monkeypatch.setattr("satura.compiler.pipeline.describe", lambda _: replace(host(), instructions=()))
    assert "dot" not in satura.compile(lambda x: wide(x) @ wide(Tensor(w)), x, budget=0).explain()


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 40])
def test_bytes_are_exact_on_cuda(rows):
    def centred(x, w):
        return (wide(x) - 7) @ wide(w).T + wide(x[:, :1])

    x, w = drawn(np.uint8, rows, 512), drawn(np.int8, 72, 512)
    graph, inputs = trace(centred, x, w)
    graph = rewritten(graph, proposals(graph, "dot_u8_i8")[0].replacements)
    executable = compile_graph(graph, Options(device="cuda:emulated", budget=0)).bind({})
    np.testing.assert_array_equal(executable.run([x.ctypes.data for x in inputs])[0], centred(x, w))
