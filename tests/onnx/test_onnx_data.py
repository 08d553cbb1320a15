"""Sizes and branches that data decides, against ONNX Runtime. One plan must serve every value."""

import numpy as np
import onnxruntime
import pytest
from interpreting import interpreting  # noqa: F401
from test_onnx import close, floats, parse, rng

import satura
from satura.errors import ShapeError

WEIGHTS = {"zero": np.int64(0), "one": np.int64(1), "half": np.float32(0.5), "w": floats(4, 3)}
WEIGHTS |= {"zeros": np.int64([0]), "ones": np.int64([1]), "r": floats(1, 12, 3) / 2, "u": floats(1, 12, 4) / 2}


def rows(*shifts):
    return [
        {"x": floats(n, 4) + shift} for n, shift in zip((5, 1, 9, 40, 3), (0, 0, -9, 0.5, 9, *shifts), strict=False)
    ]


def given(name, dtype, *values):
    return [{"x": floats(6, 4), name: np.array(value, dtype)} for value in values]


def boxes(count, classes, floor):
    corners = rng.random((2, count, 2), np.float32)
    found = np.concatenate([corners, corners + rng.uniform(-0.5, 0.5, corners.shape).astype(np.float32)], 2)
    limits = {"most": np.int64([4]), "overlap": np.float32([0.2]), "floor": np.float32([floor])}
    return {"b": found, "s": rng.random((2, classes, count), np.float32), **limits}


X = "float[n, 4] x"
FIRST = "first = Gather<axis=1>(x, zero) kept = Greater(first, half)"
CASES = {
    "nonzero": (X, "m = Greater(x, half) y = NonZero(m)", rows()),
    "compress": (X, f"{FIRST} c = Compress<axis=0>(x, kept) y = MatMul(c, w)", rows()),
    "a fold of what is kept": (X, f"{FIRST} c = Compress<axis=0>(x, kept) y = ReduceSum(c, zeros)", rows()),
    "many parts that may each be empty": (
        X,
        " ".join(
            f"""k{n} = Constant<value_float={n / 4}>() m{n} = Greater(x, k{n}) i{n} = NonZero(m{n})
            c{n} = Shape<start=1>(i{n}) t{n} = Min(c{n}, ones) p{n}, at{n} = TopK(i{n}, t{n})"""
            for n in range(8)
        )
        + f" j = Concat<axis=1>({', '.join(f'p{n}' for n in range(8))}) y = Neg(j)",
        rows(),
    ),
    "masked assignment": (
        X,
        "m = Greater(x, half) i = NonZero(m) t = Transpose(i) g = GatherND(x, t) e = Neg(g) y = ScatterND(x, t, e)",
        rows(),
    ),
    "unique": (X, "c = Cast<to=7>(x) y, first, inverse, counts = Unique(c)", rows()),
    "unique rows as they come": (X, "c = Sign(x) y, first, inverse, counts = Unique<axis=0, sorted=0>(c)", rows()),
    "a predicted length": (
        X,
        "a = Relu(x) s = ReduceSum<keepdims=0>(a) c = Cast<to=7>(s) i = Range(zero, c, one) y = Mul(i, i)",
        rows(),
    ),
    "a length that is an input": (
        f"{X}, int64 k",
        "s = Unsqueeze(k, zeros) y = ConstantOfShape(s)",
        given("k", "q", 3, 0, 40),
    ),
    "a range of floats": (f"{X}, float end", "y = Range(half, end, half)", given("end", "f", 3.2, 0, 70)),
    "top k": (f"{X}, int64[1] k", "y, first = TopK<axis=0>(x, k)", given("k", "q", [2], [5], [1], [0])),
    "reshape": (f"{X}, int64[2] s", "y = Reshape(x, s)", given("s", "q", [2, 12], [-1, 3], [0, -1], [24, 1])),
    "slice": (f"{X}, int64[1] at", "y = Slice(x, at, ones, zeros)", given("at", "q", [0], [-6], [3], [-99])),
    "pad": (f"{X}, int64[4] p", "y = Pad(x, p)", given("p", "q", [1, 0, 2, 3], [0] * 4, [-2, 1, 0, -1])),
    "resize and a recurrent layer": (
        X,
        f"""{FIRST} c = Compress<axis=0>(x, kept) j = Concat<axis=0>(c, x) t = Unsqueeze(j, ones)
        s = Constant<value = float[3] {{1.5, 1, 1}}>() z = Resize<mode="linear">(t, "", s)
        y = LSTM<hidden_size=3>(z, u, r)""",
        rows(),
    ),
    "a branch between shapes": (
        X,
        """s = ReduceMean<keepdims=0>(x) c = Greater(s, half)
        y = If(c) <then_branch = a () => (float[?, ?] p) { p = MatMul(x, w) },
                   else_branch = b () => (float[?, ?] q) { q = Concat<axis=0>(x, x) }>""",
        rows(),
    ),
    "regions that are sampled by their size": (
        "float[1, 2, 9, 9] x, float[n, 4] regions, int64[n] batch",
        """y = RoiAlign<output_height=2, output_width=3>(x, regions, batch)
        z = RoiAlign<mode="max">(x, regions, batch) s = Add(y, z)""",
        [
            {"x": floats(1, 2, 9, 9), "regions": np.float32(regions), "batch": np.zeros(len(regions), np.int64)}
            for regions in ([[0, 1, 8, 7], [2, 2, 3, 3], [4, 4, 4, 4]], [[-3, 0, 20, 2.5]])
        ],
    ),
    "suppression": (
        "float[2, n, 4] b, float[2, c, n] s, int64[1] most, float[1] overlap, float[1] floor",
        "y = NonMaxSuppression(b, s, most, overlap, floor)",
        [boxes(30, 3, 0.3), boxes(1, 1, 0), boxes(7, 2, 2), boxes(200, 1, 0.9)],
    ),
}
CASES["suppression by centres"] = (
    CASES["suppression"][0],
    "a = Abs(b) y = NonMaxSuppression<center_point_box=1>(a, s, most, overlap)",
    CASES["suppression"][2],
)


def model_of(name):
    inputs, body, _ = CASES[name]
    model = parse(f"g ({inputs}) => (float[] y) {{ {body} }}", **WEIGHTS)
    del model.graph.output[:]
    for output in model.graph.node[-1].output:
        model.graph.output.add().name = output
    return model


def assert_serves(fast, name):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    peer = onnxruntime.InferenceSession(model_of(name).SerializeToString(), options)
    for feeds in CASES[name][2]:
        found = fast(feeds)
        for ours, theirs in zip(found if isinstance(found, tuple) else [found], peer.run(None, feeds), strict=True):
            close(ours, theirs)


@pytest.mark.parametrize("name", CASES)
def test_the_segments_of_one_lowering_serve_every_value(name, interpreting):  # noqa: F811
    fast = satura.compile(model_of(name), strict=True)
    count = len(interpreting)
    assert_serves(fast, name)
    assert len(interpreting) == count > 0


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("compress", "cpu"),
        *(pytest.param(name, "cpu", marks=pytest.mark.slow) for name in CASES if name != "compress"),
        *(pytest.param(name, "webgpu", marks=pytest.mark.slow) for name in ("compress", "suppression")),
        pytest.param("a branch between shapes", "cuda:emulated", marks=pytest.mark.slow),
    ],
)
def test_one_saved_plan_serves_every_value_with_no_compiler(name, device, tmp_path, monkeypatch):
    satura.compile(model_of(name), budget=0, strict=True, device=device).save(tmp_path / "plan")
    monkeypatch.setenv("CC", "no-such-cc")
    assert_serves(satura.load(tmp_path / "plan"), name)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("a range of floats", 1e12, "Range.*outside 0 to 536,870,912"),
        ("a range of floats", np.inf, "Range.*outside"),
        ("a range of floats", np.nan, "Range.*outside"),
        ("reshape", [5, 5], "do not fit.*5 in Reshape"),
        ("top k", [7], "do not fit.*7 in TopK"),
        ("top k", [-1], "TopK.*-1"),
    ],
)
def test_a_size_that_cannot_be_is_refused(name, value, cause, interpreting):  # noqa: F811
    [(_, x), (_, example)] = CASES[name][2][0].items()
    with pytest.raises(ShapeError, match=cause):
        satura.compile(model_of(name), strict=True)(x, np.array(value, example.dtype))


def test_a_result_larger_than_the_machine_is_refused_before_memory_is_taken():
    fast = satura.compile(parse("g (int64[2] s) => (float[?, ?] y) { y = ConstantOfShape(s) }"), budget=0)
    with pytest.raises(ShapeError, match="GiB"):
        fast(np.int64([2**24, 2**24]))
    assert fast(np.int64([2, 3])).tolist() == [[0] * 3] * 2
