"""Places where the rounding of a file's float32 decides a size, a position or a level, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from test_onnx import parse
from test_onnx_ops import case, floats, interpreted, ints, ort, reals

import satura

SCALES = (0.1, 0.3, 1 / 3, 0.35, 0.6, 0.7, 0.9, 1.05, 1.1, 1.2, 1.3, 1.4, 5 / 3, 1.9, 2, 2.3, 3, 10 / 3, 7)
LENGTHS = (1, 2, 3, 5, 6, 10, 14, 20, 30, 77, 100)
SOURCES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
MODES = [
    *({"nearest_mode": way} for way in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
    {"mode": "linear"},
    {"mode": "linear", "antialias": 1},
    {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    {"mode": "cubic"},
    {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    {"mode": "cubic", "antialias": 1},
]
DRAWS = [6, pytest.param(60, marks=pytest.mark.slow)]


def runtime(model):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options)


def assert_same(found, expected, note=""):
    """The tolerance is far below the difference between two pixels."""
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4, strict=True, err_msg=note)


def check(*node, **attributes):
    model, feeds = case(*node, **attributes).values
    note = f"{[x if x.ndim < 2 else x.shape for x in feeds.values()]} {attributes}"
    assert_same(interpreted(model, feeds), runtime(model).run(None, feeds), note)


def drawn(random, scales=SCALES):
    """An image, and scales that leave something of it."""
    pairs = [(length, scale) for length in LENGTHS for scale in scales if length * scale >= 1]
    (height, down), (width, across) = (pairs[at] for at in random.integers(len(pairs), size=2))
    return floats(1, 1, height, width), reals(1, 1, down, across)


@pytest.mark.parametrize("draws", DRAWS)
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: "-".join(map(str, mode.values())))
@pytest.mark.parametrize("source", SOURCES)
def test_resize(source, mode, draws):
    random = np.random.default_rng([SOURCES.index(source), MODES.index(mode)])
    how = mode | {"coordinate_transformation_mode": source}
    for _, by in zip(range(draws), itertools.cycle(["scales", "stretch", "scales", "not_larger", "not_smaller"])):
        (x, scales), roi = drawn(random), None
        sizes = np.maximum(np.rint(x.shape * scales), 1).astype(np.int64)[2:]
        if source == "tf_crop_and_resize":
            roi = reals(0, 0, *random.integers(-2, 5, 2) / 10, 1, 1, *random.integers(6, 13, 2) / 10)
            # ONNX Runtime ignores the region along a dim that keeps its length, against ONNX's definition.
            if by.startswith("not") or np.any(np.abs(x.shape * (scales - 1))[2:] < 1):
                continue
        if by == "scales":
            check("Resize", 19, x, roi, scales, extrapolation_value=9.0, **how)
        elif by == "stretch":
            check("Resize", 19, x, roi, None, ints(1, 1, *sizes), **how)
        elif min(x.shape[2:]) * min(sizes / x.shape[2:]) >= 1:
            check("Resize", 19, x, roi, None, sizes, axes=[2, 3], keep_aspect_ratio_policy=by, **how)


@pytest.mark.parametrize("draws", DRAWS)
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_older_opsets(mode, draws):
    random = np.random.default_rng(0)
    for _ in range(draws):
        check("Resize", 10, *drawn(random), mode=mode)
        x, scales = drawn(random, [scale for scale in SCALES if scale >= 1])
        check("Upsample", 9, x, scales, mode=mode)
        check("Upsample", 7, x, scales=scales.tolist(), mode=mode)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_a_scale_that_changes_no_size_changes_no_pixel(mode):
    check("Resize", 19, floats(1, 1, 10, 6), None, reals(1, 1, 1.05, 1.1), mode=mode)


def test_a_region_is_cropped_even_if_the_size_stays():
    how = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    model, feeds = case("Resize", 19, reals(0, 4, 8), reals(0.25, 0.75), None, ints(3), **how).values
    assert interpreted(model, feeds)[0].tolist() == [2, 4, 6]


@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_resize_of_integers(dtype, antialias):
    x = (np.arange(12).reshape(1, 1, 1, 12) * 37 % 101 - 50 * (dtype is np.int32)).astype(dtype)
    check("Resize", 19, x, None, reals(1, 1, 1, 2), mode="linear", antialias=antialias)


@pytest.mark.parametrize(
    "body",
    [
        'y = Resize<mode="linear">(x, "", scales)',
        'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", scales)',
        """s = Shape(x) f = Cast<to=1>(s) p = Mul(f, scales) w = Floor(p) n = Cast<to=7>(w)
        y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", "", n)""",
        "s = Shape(x) f = Cast<to=1>(s) p = Div(f, scales) w = Ceil(p) n = Cast<to=7>(w) y = ConstantOfShape(n)",
        "s = Shape(x) f = Cast<to=1>(s) p = Mul(f, scales) y = Cast<to=7>(p)",
    ],
)
def test_open_sizes_that_pass_through_float32(body):
    model = parse(f"g (float[h, w] x) => (y) {{ {body} }}", scales=reals(0.7, 1.2))
    model.ir_version = 10
    fast, session = satura.compile(model, budget=0), runtime(model)
    for shape in [(10, 10), (21, 30)]:
        x = floats(*shape)
        assert_same([fast(x)], session.run(None, {"x": x}))


def test_the_length_of_a_range_of_floats():
    for start, step, steps in itertools.product((0, -0.3, 1.1), (0.1, 0.3, 0.7, -0.05), (3, 7, 10, 30)):
        check("Range", 11, *np.float32([start, round(start + step * steps, 2), step]))


def near_ties():
    """Inputs that lie on the boundary between two integers, or one float32 away from it."""

    def around(x):
        x = np.float32(x)
        return np.concatenate([np.nextafter(x, -np.inf), x, np.nextafter(x, np.inf)])

    halves, scale = np.arange(-128, 128) + 0.5, np.float32(0.07)
    yield case("QuantizeLinear", 13, around(halves * scale), scale, np.int8(3))
    yield case("DynamicQuantizeLinear", 11, around([-8.96, *halves[:-1] * scale, 8.89]), outputs=3)
    whole, zero = np.arange(256, dtype=np.uint8)[:, None], np.uint8(0)
    factors = reals(0.1, 0.7, 0.14)
    yield case("QLinearMatMul", 10, whole, factors[0], zero, np.uint8([[1]]), factors[1], zero, factors[2], zero)
    for corners in (0, 1):
        edges = (np.arange(30) + 0.5) / 29 if corners else np.arange(30) / 30
        grid = np.repeat(around(edges * 2 - 1), 2).reshape(1, 1, -1, 2)
        yield case("GridSample", 20, floats(1, 1, 30, 30), grid, mode="nearest", align_corners=corners)


@pytest.mark.parametrize(("model", "feeds"), list(near_ties()))
def test_compiled_code_rounds_near_a_tie_as_onnx_runtime_does(model, feeds):
    assert_same(satura.onnx.Backend.run_model(model, feeds, budget=0), runtime(model).run(None, feeds))
