"""Nodes that Satura cannot compile: ONNX Runtime runs them, or one error names them all."""

import json
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from interpreting import interpreting  # noqa: F401
from test_onnx import close, floats, linear, parse

import satura
from satura.cli import main
from satura.errors import ShapeError, UnsupportedError

BLOCKED = """g (float[n, 3, 3] x) => (float[] y, float[] first, float[] x) {
    a = Tanh(x)  first = Det(a)  b = Neg(first)  shape = Shape(x)  c = Transpose(x)
    e = Reshape(c, shape)  h = LSTM<hidden_size=2, input_forget=1>(e, w, r)  m = ReduceSum<keepdims=0>(h)
    d = Det(e)  s = Add(b, d)  y = Mul(s, m)
}"""
WEIGHTS = {"w": floats(1, 8, 3), "r": floats(1, 8, 2)}


def agrees(fast, model, feeds):
    wanted = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for found, expected in zip(fast.run((), feeds), wanted, strict=True):
        if isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
            close(found, expected)
        else:
            assert np.array_equal(found, expected)


def test_onnx_runtime_runs_only_the_blockers_with_one_warning(interpreting):  # noqa: F811
    model = parse(BLOCKED, **WEIGHTS)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fast = satura.compile(model)
        for n in (4, 2, 7, 1):
            agrees(fast, model, {"x": floats(n, 3, 3)})
    [warning] = caught
    assert warning.filename == __file__
    assert "Det: Satura has no lowering for it (2 nodes)\n  LSTM: input_forget" in str(warning.message)
    assert len(interpreting) == 4  # two parts, at the first size and then at any
    with pytest.raises(UnsupportedError, match=r"(?s)cannot be saved.*Det"):
        fast.save("never")


def test_a_divided_model_is_compiled_and_explained():
    model = parse("g (float[2, 2] x) => (float y) { a = Exp(x) d = Det(a) y = Neg(d) }")
    with pytest.warns(UserWarning, match="Det"):
        fast = satura.compile(model, budget=0)
    agrees(fast, model, {"x": floats(2, 2)})
    assert "part 2 of 3: 1 nodes in ONNX Runtime\n\npart 3 of 3: compiled" in fast.explain()


@pytest.mark.parametrize("installed", [True, False])
def test_the_error_lists_every_blocker_with_its_own_cause(monkeypatch, installed):
    monkeypatch.setattr("satura.onnx.original.is_installed", lambda: installed)
    model = parse(BLOCKED, **WEIGHTS)
    model.graph.node[1].name = "volume"
    with pytest.raises(UnsupportedError) as caught:
        satura.compile(model, strict=installed)
    *lines, advice = str(caught.value).splitlines()
    assert lines == [
        "Satura cannot compile 3 of the model's nodes:",
        "  Det: Satura has no lowering for it ('volume' and 1 more)",
        "  LSTM: input_forget is not supported",
    ]
    assert ("installed" in advice) != installed


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (  # Strings pass between its nodes, and a number comes back.
            """g (string[n] s) => (string[] t, float[] y) {
                t = StringConcat(s, s)  x = Cast<to=1>(t)  y = Sqrt(x) }""",
            {"s": np.array(["1", "25"], object)},
        ),
        (  # The blocker lies in a branch, which reads from outside.
            """g (float[2, 2] x) => (float y) { a = Exp(x)  s = ReduceSum<keepdims=0>(x)  c = Cast<to=9>(s)
                z = If(c) <then_branch = p () => (float u) { u = Det(a) },
                           else_branch = q () => (float v) { v = Neg(s) }>
                y = Add(z, s) }""",
            {"x": floats(2, 2)},
        ),
        (  # A sequence and a size cross the border.
            """g (float[n, 2, 2] x) => (float[] y, int64[] s) { parts = SplitToSequence(x)  d = Det(x)  s = Shape(d)
                more = SequenceInsert(parts, x)  j = ConcatFromSequence<axis=0>(more)
                m = ReduceMax(d)  y = Add(j, m) }""",
            {"x": floats(3, 2, 2)},
        ),
        (  # Data ends a loop that stacks its results.
            """g (float[99] x) => (float[] y) <float big = {9}, bool go = {1}> {
                last, every = Loop("", go, x)
                <body = t (int64 i, bool c, float[99] h) => (bool d, float[99] n, float[99] o) {
                    n = Add(h, h)  o = Neg(h)  top = ReduceMax<keepdims=0>(n)  d = Less(top, big) }>
                y = Abs(every) }""",
            {"x": floats(99) / 9},
        ),
    ],
    ids=["strings", "branch", "sequence", "loop"],
)
def test_any_kind_of_value_or_node_is_ceded(text, feeds, interpreting):  # noqa: F811
    with pytest.warns(UserWarning, match="ONNX Runtime runs"):
        fast = satura.compile(model := parse(text, opset=20), feeds)
    agrees(fast, model, feeds)


def test_large_weights_reach_onnx_runtime(interpreting):  # noqa: F811
    model = parse("g (float x) => (float[] y) { d = Det(w) y = Mul(d, x) }", w=floats(70_000, 2, 2))
    with pytest.warns(UserWarning, match="Det"):
        agrees(satura.compile(model, budget=0), model, {"x": np.array(2, np.float32)})


def test_a_fault_in_a_ceded_node_is_one_of_saturas_errors():
    with pytest.warns(UserWarning, match="Det"):
        fast = satura.compile(parse("g (float[n, m] x) => (float y) { y = Det(x) }"))
    with pytest.raises(ShapeError, match=r"ONNX Runtime cannot run.*Det"):
        fast(floats(2, 3))


def test_bench_gives_both_times_and_the_difference_of_the_answers(tmp_path, capsys):
    onnx.save(linear(), path := tmp_path / "model.onnx")
    command = ["bench", str(path), "--against", "onnxruntime", "--budget", "0", "--seconds", "0"]
    assert main([*command, "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    against = data["against"]
    assert (data["shapes"], against["draws"]) == ([[32, 4], [3]], False)
    assert against["speedup"] == against["seconds"] / against["satura_seconds"]
    assert against["relative_error"] < 1e-6
    assert main(command) == 0
    assert "its speed\nthe answers differ by" in capsys.readouterr().out
    assert main(["bench", str(tmp_path / "model.satura"), "--against", "onnxruntime"]) == 1
    assert "takes the .onnx file" in capsys.readouterr().err
