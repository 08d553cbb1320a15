"""ONNX's loops, branches and recurrent layers, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from test_onnx import close, floats, parse

import satura
from satura.frontends.onnx.lowering import lower
from satura.frontends.onnx.model import read
from satura.ir.graph.nodes import Loop, walk
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify

WEIGHTS = {"w": floats(2, 12, 4) / 2, "r": floats(2, 12, 3) / 2}
COUNTED = """g (float[n, 4] x) => (float[4] y, float[n, 4] every) <int64 zero = {0}, bool go = {1}> {
    shape = Shape(x)  n = Gather(shape, zero)  first = Gather(x, zero)
    y, every = Loop(n, go, first) <body = t (int64 i, bool c, float[4] h) => (bool d, float[4] next, float[4] seen) {
        d = Identity(c)  row = Gather(x, i)  sum = Add(h, row)  next = Tanh(sum)  seen = Neg(next)
    }>
}"""
CONDITIONAL = """g (float[n, 4] x, int64 most) => (float[n, 4] y) <float one = {1}, int64 two = {2}, bool go = {1}> {
    y = Loop(most, go, x) <body = t (int64 i, bool c, float[n, 4] h) => (bool d, float[n, 4] next) {
        parity = Mod(i, two)  odd = Cast<to = 9>(parity)
        next = If(odd) <
            then_branch = a () => (float[n, 4] p) { f = Cast<to = 10>(h)  back = Cast<to = 1>(f)  p = Add(back, x) },
            else_branch = b () => (float[n, 4] q) { q = Softsign(h) }
        >
        top = ReduceMax<keepdims = 0>(next)  d = Greater(top, one)
    }>
}"""
SCAN = """g (float[4, n] x, float[4] h0) => (float[4] y, float[4, n] every) {
    y, every = Scan(h0, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [-1], body = t (float[4] h, float[4] row) => (float[4] next, float[4] seen) {
            sum = Add(h, row)  next = Tanh(sum)  seen = Neg(next)
        }>
}"""
LSTM = """g (float[n, 2, 4] x, int32[2] lengths) => (float[n, 2, 2, 3] y, float[2, 2, 3] h) {
    y, h = LSTM<hidden_size = 3, direction = "bidirectional">(x, w, r, "", lengths)
}"""
GROWING = """g (float[1] x) => (float[?] y) <int64 n = {5}> {
    y = Loop(n, "", x) <body = t (int64 i, bool c, float[?] h) => (bool d, float[?] next) {
        d = Identity(c)  next = Concat<axis = 0>(h, h)
    }>
}"""
SHAPING = """g (float[64] x) => (float[?, ?] y) <int64 n = {4}, int64[2] start = {1, -1}, int64[2] by = {2, 1}> {
    shape = Loop(n, "", start) <body = t (int64 i, bool c, int64[2] h) => (bool d, int64[2] next) {
        d = Identity(c)  next = Mul(h, by)
    }>
    y = Reshape(x, shape)
}"""
# Each model, its inputs at a size, and how many loops its graph has.
MODELS = {
    "counted": (COUNTED, lambda n: {"x": floats(n, 4)}, 1),
    "conditional": (CONDITIONAL, lambda n: {"x": floats(n, 4) * 3, "most": np.array(n - 1)}, 3),
    "scan": (SCAN, lambda n: {"x": floats(4, n), "h0": floats(4)}, 1),
    "lstm": (LSTM, lambda n: {"x": floats(n, 2, 4), "lengths": np.int32([n, (n + 1) // 2])}, 2),
    "growing": (GROWING, lambda n: {"x": floats(1)}, 0),
    "shaping": (SHAPING, lambda n: {"x": floats(64)}, 0),
}


def model_of(text):
    return parse(text, **(WEIGHTS if "LSTM" in text else {}))


def assert_agrees(found, model, feeds):
    wanted = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for x, y in zip(found if isinstance(found, list | tuple) else [found], wanted, strict=True):
        close(x, y)


@pytest.mark.parametrize("name", MODELS)
def test_a_loop_is_lowered_as_one_unless_its_shapes_change(name):
    text, feeds_at, loops = MODELS[name]
    lowered = lower(read(model := model_of(text)), feeds := feeds_at(7))
    verify(lowered.graph)
    assert sum(isinstance(x, Loop) for x in walk(lowered.graph.outputs)) == loops
    assert_agrees(evaluate(lowered.graph, lowered.arrays), model, feeds)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "webgpu"])
@pytest.mark.parametrize("name", ["counted", "conditional", "scan", "lstm"])
def test_one_saved_plan_serves_every_length(name, device, tmp_path):
    text, feeds_at, _ = MODELS[name]
    satura.compile(model := model_of(text), budget=0, device=device).save(tmp_path / "plan")
    loaded = satura.load(tmp_path / "plan")
    for feeds in map(feeds_at, (1, 6, 300)):
        assert_agrees(loaded(**feeds), model, feeds)
