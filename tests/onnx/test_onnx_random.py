"""ONNX's random ops, and the generator behind them."""

import numpy as np
import pytest
from interpreting import interpreting  # noqa: F401
from scipy import stats
from test_onnx import parse

import satura
from satura.composite import random
from satura.errors import OptionError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input
from satura.ir.graph.reference import evaluate

COUNT = 20_000


def drawing(body, outputs="float[] y", **options):
    return satura.compile(parse(f"g (float[n] x) => ({outputs}) {{ {body} }}"), strict=True, **options)


@pytest.mark.slow
def test_the_generator_is_threefry_as_jax_has_it():
    threefry = pytest.importorskip("jax.extend.random").threefry_2x32
    words = np.random.default_rng(0).integers(0, 2**32, (4, 8), np.uint32)
    inputs = tuple(Input(at, (8,), DType.int32, False) for at in range(4))
    found = evaluate(Graph(inputs, random.threefry(inputs[:2], inputs[2:])), list(words.view(np.int32)))
    wanted = np.stack([threefry(each[:2], each[2:]) for each in words.T], 1)
    np.testing.assert_array_equal(np.stack(found).view(np.uint32), wanted)


@pytest.mark.parametrize(
    ("body", "law"),
    [
        ("y = RandomNormalLike<mean=2.0, scale=3.0>(x)", stats.norm(2, 3)),
        ("y = RandomUniformLike<low=-1.0, high=3.0, dtype=11>(x)", stats.uniform(-1, 4)),
        (f"y = RandomUniform<shape=[{COUNT}]>()", stats.uniform()),
        ("a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)", stats.norm(0, 2**0.5)),
    ],
)
def test_draws_follow_their_law_and_are_independent(body, law, interpreting):  # noqa: F811
    fast, x = drawing(body, seed=0), np.zeros(COUNT, np.float32)
    first, second = fast(x), fast(x)
    assert stats.kstest(first, law.cdf).pvalue > 1e-3
    assert max(abs(np.corrcoef(first[1:], other)[0, 1]) for other in (first[:-1], second[1:])) < 0.03


def test_chances_are_kept(interpreting):  # noqa: F811
    x = np.full(COUNT, 0.2, np.float32)
    assert drawing("y = Bernoulli(x)", seed=0)(x).mean() == pytest.approx(0.2, abs=0.01)
    body = "r = Constant<value_float=0.75>() t = Constant<value = bool {1}>() y, m = Dropout(x, r, t)"
    y, kept = drawing(body, "float[] y, bool[] m", seed=0)(x)
    assert kept.mean() == pytest.approx(0.25, abs=0.01)
    np.testing.assert_allclose(y, kept * 0.8)
    body = f"a = Constant<value_ints=[0]>() u = Unsqueeze(x, a) l = Log(u) y = Multinomial<sample_size={COUNT}>(l)"
    drawn = drawing(body, seed=0)(np.float32([1, 0, 3]))
    np.testing.assert_allclose(np.bincount(drawn[0]) / COUNT, [0.25, 0, 0.75], atol=0.01)


def test_each_turn_of_a_loop_draws_anew(interpreting):  # noqa: F811
    body = """n = Constant<value_int=9>() y = Loop(n, "") <body = t (int64 i, bool c) => (bool d, float[2] e) {
        d = Identity(c) e = RandomUniform<shape=[2]>() }>"""
    assert len(np.unique(drawing(body, seed=0)(np.zeros(1, np.float32)))) == 18


@pytest.mark.slow
def test_a_seed_repeats_the_calls_of_a_compiled_and_of_a_loaded_plan(tmp_path):
    fast, x = drawing("y = RandomNormalLike(x)", seed=7, budget=0), np.zeros(50, np.float32)
    wanted = [fast(x), fast(x)]
    fast.save(tmp_path / "plan")
    again, other, unseeded = (satura.load(tmp_path / "plan", seed=seed) for seed in (7, 8, None))
    np.testing.assert_array_equal([again(x), again(x)], wanted)
    assert len(np.unique([*wanted, other(x), unseeded(x)])) == 200
    with pytest.raises(OptionError, match="seed"):
        satura.load(tmp_path / "plan", seed=-1)
