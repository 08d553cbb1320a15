"""Lowerings against ONNX Runtime, in the opsets and with the attributes that ONNX's node tests leave out."""

import itertools
import os

import numpy as np
import onnx
import pytest
from onnx import helper

import satura
from satura.errors import UnsupportedError
from satura.frontends.onnx.lowering import lower
from satura.frontends.onnx.model import read
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
ort = pytest.importorskip("onnxruntime")
rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def reals(*values):
    return np.array(values, np.float32)


def small(dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape).astype(dtype)


def case(op, opset, /, *inputs, outputs=1, **attributes):
    names = [f"x{n}" if x is not None else "" for n, x in enumerate(inputs)]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    node = helper.make_node(op, names, [f"y{n}" for n in range(outputs)], **attributes)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    graph = helper.make_graph([node], op, declared, list(map(helper.make_empty_tensor_value_info, node.output)))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return pytest.param(model, feeds, id=f"{op}-{opset}")


def older_opsets():
    x = floats(2, 3, 4)
    for op in ("Softmax", "LogSoftmax", "Hardmax"):
        yield case(op, 11, x)
        yield case(op, 13, x, axis=1)
    yield case("Clip", 7, x, min=-0.5)
    yield case("Clip", 11, x, None, np.float32(0.25))
    yield case("Slice", 9, x, starts=[1, -3], ends=[1000, -1], axes=[1, 2])
    yield case("Pad", 10, x, pads=[0, 1, -1, 0, 2, 1], value=1.5)
    yield case("Squeeze", 11, floats(1, 3, 1), axes=[-1])
    yield case("Squeeze", 11, floats(1, 3, 1))
    yield case("Unsqueeze", 11, x, axes=[-1, 1])
    yield case("Split", 11, x, outputs=2, axis=2, split=[1, 3])
    yield case("ReduceSum", 11, x, axes=[0, -1], keepdims=0)
    yield case("TopK", 9, x, outputs=2, k=2)
    yield case("Dropout", 7, x)
    yield case("Scatter", 9, floats(3, 2), ints([2, 0]), floats(1, 2))
    yield case("BatchNormalization", 7, x, floats(3), floats(3), floats(3), abs(floats(3)))
    for mode, scale in itertools.product(("nearest", "linear"), (1.5, 2.0, 3.0)):
        yield case("Upsample", 7, floats(1, 2, 3, 4), mode=mode, scales=[1.0, 1.0, scale, 2.0])
        yield case("Upsample", 9, floats(1, 2, 3, 4), reals(1, 1, scale, 2), mode=mode)
        yield case("Resize", 10, floats(1, 2, 7, 4), reals(1, 1, 0.9 / scale, scale), mode=mode)


def edges():
    x, big = floats(5, 4), np.iinfo(np.int64).max
    for start, end, step in [(-9, -9, -1), (9, -big, -2), (-9, 9, big), (3, 1, 1), (-1, 0, -1)]:
        yield case("Slice", 13, x, ints(start), ints(end), ints(0), ints(step))
    for mode in ("edge", "reflect", "wrap"):
        yield case("Pad", 19, x, ints(2, 0, 1, 3), mode=mode)
    yield case("Pad", 19, x, ints(1, -1), np.float32(7), ints(-1))
    yield case("Reshape", 13, x, ints(0, 2, -1))
    yield case("Expand", 13, floats(3, 1), ints(2, 1, 4))
    yield case("Gather", 13, x, np.int32([[-1, 0], [2, -4]]), axis=1)
    yield case("GatherND", 13, floats(2, 3, 4), ints([[-1], [0]], [[1], [1]]), batch_dims=1)
    yield case("Div", 14, ints(-7, 7, -8), ints(2, -2, 2))
    yield case("Pow", 15, ints(3, -2, 1, -1, 7), ints(30, 5, -3, -3, 0))
    yield case("Pow", 15, reals(-2, 3), ints(3, -2))
    yield case("ReduceMean", 13, np.int32([[-7, 2], [3, 4]]), axes=[1])
    yield case("Softplus", 13, reals(-200, -20, 0, 200))
    yield case("Range", 11, np.int64(2**60), np.int64(2**60 + 7), np.int64(3))
    yield case("CumSum", 14, x, np.int64(-1), exclusive=1, reverse=1)
    yield case("LayerNormalization", 17, floats(2, 3, 4) + 5, floats(3, 4), outputs=3, axis=1)
    yield case("LRN", 13, floats(1, 6, 2, 2), size=3, alpha=0.5)
    yield case("OneHot", 11, ints([0, -1], [7, 2]), np.int64(3), reals(2, 5), axis=1)
    yield case("STFT", 17, floats(2, 40, 1), np.int64(6), floats(16))
    yield case("DFT", 17, floats(2, 6, 3, 2), np.int64(8))


def windows():
    for _ in range(12):
        kernel, strides, dilations = (rng.integers(1, top, 2).tolist() for top in (4, 4, 3))
        pads = [int(rng.integers(size)) for size in kernel * 2]
        x, sliding = floats(2, 4, 9, 8), {"kernel_shape": kernel, "strides": strides}
        padded, ceil = sliding | {"pads": pads, "dilations": dilations}, int(rng.integers(2))
        same = sliding | {"auto_pad": str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))}
        yield case("Conv", 11, x, floats(6, 2, *kernel), floats(6), group=2, **padded)
        yield case("Conv", 11, x, floats(3, 4, *kernel), **same)
        extra = [int(rng.integers(stride)) for stride in strides]
        yield case("ConvTranspose", 11, x, floats(4, 3, *kernel), floats(6), group=2, output_padding=extra, **padded)
        yield case("MaxPool", 12, x, outputs=2, ceil_mode=ceil, storage_order=int(rng.integers(2)), **padded)
        yield case("AveragePool", 19, x, ceil_mode=ceil, **padded)
        yield case("AveragePool", 11, x, ceil_mode=ceil, count_include_pad=1, pads=pads, **sliding)
        yield case("LpPool", 18, x, p=3, **padded)
        if all(size >= stride for size, stride in zip(kernel, strides, strict=True)):
            yield case("ConvTranspose", 11, x, floats(4, 3, *kernel), **same)
            yield case("AveragePool", 11, x, **same)


def sampling():
    x = floats(1, 2, 5, 7)
    sources = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric")
    for source, mode in itertools.product(sources, ("nearest", "linear", "cubic")):
        how = {"mode": mode, "coordinate_transformation_mode": source}
        yield case("Resize", 19, x, None, None, ints(1, 2, 11, 3), **how)
        yield case("Resize", 19, x, None, reals(1, 1, 0.75, 2), **how)
    for mode, padding, corners in itertools.product(
        ("nearest", "linear", "cubic"), ("zeros", "border", "reflection"), (0, 1)
    ):
        yield case("GridSample", 20, x, floats(1, 4, 3, 2), mode=mode, padding_mode=padding, align_corners=corners)

    regions = reals([1, 2, 14, 9], [-9, 3, 4.5, 30], [5, 5, 5.2, 5], [40, 40, 50, 50])
    for mode, corner in itertools.product(("avg", "max"), ("half_pixel", "output_half_pixel")):
        sizes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": 2}
        given = floats(2, 3, 6, 8), regions, ints(1, 0, 0, 1)
        yield case("RoiAlign", 16, *given, mode=mode, coordinate_transformation_mode=corner, **sizes)
    yield case("DFT", 17, floats(2, 6, 3, 2), np.int64(11), inverse=1, onesided=1)


def recurrent():
    for (op, gates), direction in itertools.product(
        {"RNN": 1, "GRU": 3, "LSTM": 4}.items(), ("forward", "reverse", "bidirectional")
    ):
        ways = 1 + (direction == "bidirectional")
        inputs = [floats(4, 2, 5), floats(ways, gates * 3, 5), floats(ways, gates * 3, 3), floats(ways, gates * 6)]
        inputs += [np.int32([4, 2]), floats(ways, 2, 3)] + [floats(ways, 2, 3), floats(ways, 9)] * (op == "LSTM")
        common = {"outputs": 2 + (op == "LSTM"), "hidden_size": 3, "direction": direction}
        yield case(op, 14, *inputs, **common)
        yield case(op, 14, *inputs, clip=0.7, **common, **({"linear_before_reset": 1} if op == "GRU" else {}))
    chosen = {"activations": ["HardSigmoid", "LeakyRelu"], "activation_alpha": [0.3, 0.2], "activation_beta": [0.4]}
    yield case("GRU", 14, floats(3, 2, 5), floats(1, 9, 5), floats(1, 9, 3), hidden_size=3, **chosen)


def quantised():
    u8, i8, scale = np.uint8, np.int8, np.float32(0.0371)
    yield case("QuantizeLinear", 13, floats(2, 3, 4) * 9, reals(0.1, 0.02, 1), i8([0, -5, 9]))
    yield case("DequantizeLinear", 21, small(i8, 2, 5), abs(floats(2, 3)), small(i8, 2, 3), block_size=2)
    yield case("DynamicQuantizeLinear", 11, floats(3, 7), outputs=3)
    yield case("MatMulInteger", 10, small(u8, 2, 3, 8), small(u8, 8, 4), u8(3), small(u8, 4))
    yield case("ConvInteger", 10, small(u8, 1, 2, 5, 5), small(u8, 3, 2, 3, 3), u8(100), u8(7), pads=[1, 1, 1, 1])
    weights = small(u8, 3, 2, 3, 3), reals(0.01, 0.02, 0.005), u8([128] * 3)
    yield case(
        "QLinearConv",
        10,
        small(u8, 1, 2, 5, 5),
        scale,
        u8(120),
        *weights,
        np.float32(0.2),
        u8(99),
        np.int32([5, -900, 70]),
    )


def attention():
    q, k, v, past = floats(2, 4, 3, 8), floats(2, 2, 3, 8), floats(2, 2, 3, 8), floats(2, 2, 5, 8)
    yield case("Attention", 23, q, k, v, is_causal=1)
    yield case("Attention", 23, q, k, v, floats(3, 8), past, past + 1, outputs=3, scale=0.2)
    yield case("Attention", 23, q, k, v, softcap=2.0)
    yield case("Attention", 23, q, k, v, floats(3, 8), past, past + 1, outputs=3, is_causal=1)


CASES = [each for kind in (older_opsets, edges, windows, sampling, recurrent, quantised, attention) for each in kind()]


def assert_agrees(found, model, feeds):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    expected = ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    for ours, theirs in zip(found, expected, strict=True):
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def interpreted(model, feeds):
    lowered = lower(read(model), feeds, by_value=True)
    verify(lowered.graph)
    return lowered.results_of(evaluate(lowered.graph, lowered.arrays))


@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_a_lowering_agrees_with_onnx_runtime(model, feeds):
    assert_agrees(interpreted(model, feeds), model, feeds)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_a_compiled_op_agrees_with_onnx_runtime(model, feeds):
    assert_agrees(satura.onnx.Backend.run_model(model, feeds, budget=0), model, feeds)


def test_before_opset_7_broadcasting_starts_at_an_axis():
    x, y = floats(2, 3, 3), floats(3)
    [found] = interpreted(*case("Add", 6, x, y, broadcast=1, axis=1).values)
    np.testing.assert_array_equal(found, x + y[:, None])
    [found] = interpreted(*case("PRelu", 6, x, y).values)
    np.testing.assert_array_equal(found, np.where(x > 0, x, x * y[:, None]))


@pytest.mark.parametrize(
    "body",
    [
        "y = LogSoftmax(x)",
        """m = ReduceMax<axes=[1]>(x) c = Sub(x, m) e = Exp(c) a = Constant<value_ints=[1]>() s = ReduceSum(e, a)
        l = Log(s) y = Sub(c, l)""",
    ],
)
def test_a_log_probability_near_zero_keeps_its_digits(body):
    model = onnx.parser.parse_model(f'<opset_import: ["": 13]> g (float[2, 3] x) => (float[2, 3] y) {{ {body} }}')
    x = reals([0, -20, -30], [1, 1, -np.inf])
    expected = [[-np.exp(-20) - np.exp(-30), -20, -30], [-np.log(2), -np.log(2), -np.inf]]
    np.testing.assert_allclose(interpreted(model, {"x": x})[0], expected, rtol=1e-6)


def test_float16_is_rounded_only_by_a_cast_and_as_an_output():
    model = onnx.parser.parse_model("""<opset_import: ["": 13]>
        g (float16[2] x, float[2] z) => (float16[2] kept, float[2] rounded) {
            square = Mul(x, x)  kept = Div(square, x)
            narrow = Cast<to=10>(z)  rounded = Cast<to=1>(narrow)
        }""")
    x, z = np.float16([1000, 3]), reals(1.0001, 1e6)
    kept, rounded = interpreted(model, {"x": x, "z": z})
    assert (kept.tolist(), rounded.tolist()) == ([1000, 3], [1, np.inf])


def compiled(model, feeds):
    return satura.onnx.Backend.run_model(model, feeds, budget=0)


WAYS = [interpreted, pytest.param(compiled, marks=pytest.mark.slow)]


@pytest.mark.parametrize("run", WAYS)
@pytest.mark.parametrize(
    "pair", [("float64", "int64"), ("float32", "int32"), ("float16", "int16"), ("int8", "uint8")], ids="-".join
)
def test_a_bit_cast_keeps_the_bytes(run, pair):
    numbers = [0.0, -0.0, 1.5, -3, 2.0**-20, np.inf] if "float" in pair[0] else [0, -1, 127, -128]
    x = np.array(numbers, pair[0])
    for given, expected in itertools.permutations([x, x.view(pair[1])]):
        [found] = run(*case("BitCast", 26, given, to=helper.np_dtype_to_tensor_dtype(expected.dtype)).values)
        assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize("run", WAYS)
def test_a_bit_cast_sees_a_rounded_float16(run):
    model = onnx.parser.parse_model("""<opset_import: ["": 26]>
        g (float16[4] x) => (int16[4] y) { square = Mul(x, x)  y = BitCast<to=5>(square) }""")
    x = np.float16([1.1, 3.3, 0.7, 1000])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(run(model, {"x": x})[0], (x * x).view(np.int16), strict=True)


@pytest.mark.parametrize(
    ("refused", "cause"),
    [
        (case("Cast", 19, floats(3), to=onnx.TensorProto.STRING), "Cast.*strings"),
        (case("BitCast", 26, floats(3), to=onnx.TensorProto.INT16), "BitCast.*float32.*int16"),
        (case("Constant", 13, value_string="a"), "Constant.*value_string"),
        (case("Pad", 19, floats(3), ints(1, 1), mode="spiral"), "Pad.*spiral"),
    ],
)
def test_what_cannot_be_lowered_is_refused_by_name(refused, cause):
    with pytest.raises(UnsupportedError, match=cause):
        interpreted(*refused.values)
