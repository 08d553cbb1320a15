"""Every function of the WGSL prelude against NumPy and SciPy, on whichever WebGPU adapter is present."""

import numpy as np
import pytest
from test_vector_header import INEXACT, SIGN_OF_ZERO_IS_FREE, assert_close, assert_same, cast, held, values

from satura.errors import DeviceError
from satura.ir.dtypes import DType
from satura.ir.functions import BINARY, COMPARISONS, DIVISIONS, UNARY
from satura.ir.graph import arithmetic
from satura.plan.plan import Library
from satura.runtime import webgpu_features as features
from satura.runtime.gpu.devices import describe, open_queue
from satura.runtime.gpu.queue import Dispatch, Range

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the special values.

F32 = DType.float32
TYPES = [DType.bool, DType.uint8, DType.int8, DType.int16, DType.int32, DType.int64, F32]
ULPS = dict.fromkeys(INEXACT, 4) | {"exp": 2, "expm1": 2, "log": 2, "sin": 2, "cos": 2, "erfc": 6, "pow": 6}
# Every value is held in two words. These read one from there, and write one.
READ = {"bool": "({}.x != 0u)", "i64": "{}", "f32": "bitcast<f32>({}.x)"}
WRITE = {"bool": "vec2(u32({}), 0u)", "int64": "{}"}


def evaluate(expressions, *operands, before=""):
    """Each pair of an expression over a, b and c and the NumPy type of its result, for every element."""
    count = len(operands[0])
    words = np.zeros((len(operands) + len(expressions), count, 2), np.uint32)
    lines = [before]
    for row, (name, x) in enumerate(zip("abc", operands, strict=False)):
        dtype = DType.of(x.dtype)
        wide = x.astype(np.int32 if dtype.itemsize < 4 else x.dtype).view(np.uint32).reshape(count, -1)
        words[row, :, : wide.shape[1]] = wide
        lines.append(f"let {name} = {READ.get(dtype.value, 'i32({}.x)').format(f'data[{row * count}u + id.x]')};")
    for row, (text, kind) in enumerate(expressions, len(operands)):
        stored = WRITE.get(np.dtype(kind).name, "vec2(bitcast<u32>({}), 0u)").format(text)
        lines.append(f"data[{row * count}u + id.x] = {stored};")
    source = f"""
        @group(0) @binding(0) var<storage, read_write> data: array<vec2<u32>>;
        @compute @workgroup_size(64) fn kernel0(@builtin(global_invocation_id) id: vec3<u32>) {{
            if id.x >= {count}u {{ return; }}
            {" ".join(lines)}
        }}"""
    queue = open_queue("webgpu")
    memory, data = Range(queue.allocate(words.nbytes), 0, words.nbytes), words.reshape(-1).view(np.uint8)
    queue.upload(memory, data)
    queue.record([Dispatch(Library(source, b""), "kernel0", (memory,), -(-count // 64), 64, 0)])()
    queue.download(memory, data)
    rows = zip(words[len(operands) :], expressions, strict=True)
    return [row[:, 0] != 0 if kind is bool else row.view(kind)[:, 0] for row, (_, kind) in rows]


def check(fn, found, *operands):
    reference = arithmetic.ufunc(fn) if len(operands) == 1 else lambda a, b: arithmetic.binary(fn, a, b)
    if fn in INEXACT:
        assert_close(found, reference(*(x.astype(np.float64) for x in operands)), ULPS[fn], fn)
    else:
        assert_same(found, reference(*operands), fn, signs=fn not in SIGN_OF_ZERO_IS_FREE)


def check_binary(names, dtype, a, b):
    calls = [(f"{fn}_{dtype.value}(a, b)", bool if fn in COMPARISONS else held(dtype)) for fn in names]
    for fn, found in zip(names, evaluate(calls, a, b), strict=True):
        kept = b != 0 if fn in DIVISIONS and dtype.is_integer else slice(None)
        check(fn, found[kept], a[kept], b[kept])


def of_every_size(dtype, seed, count=20_000):
    rng = np.random.default_rng(seed)
    bits = rng.integers(-(2**63), 2**63, count)
    return bits.astype(np.int32).view(np.float32) if dtype is F32 else bits >> rng.integers(0, 64, count)


@pytest.mark.parametrize("dtype", TYPES, ids=repr)
def test_binary_functions_on_edge_values(dtype):
    x = values(dtype)
    check_binary([fn for fn in BINARY if dtype in BINARY[fn]], dtype, np.repeat(x, len(x)), np.tile(x, len(x)))


@pytest.mark.parametrize("dtype", TYPES, ids=repr)
def test_unary_functions_over_the_whole_range(dtype):
    x = values(dtype)
    if dtype is F32:
        ranges = [np.linspace(-4, 4, 20001), np.linspace(-110, 90, 20001), np.arange(20_000) * (np.pi / 2)]
        x = np.concatenate([x, of_every_size(F32, 0), *ranges], dtype=np.float32)
    names = [fn for fn in UNARY if dtype in UNARY[fn]]
    kind = bool if dtype is DType.bool else held(dtype)
    for fn, found in zip(names, evaluate([(f"{fn}_{dtype.value}(a)", kind) for fn in names], x), strict=True):
        check(fn, found, x)
        if fn in ("tanh", "erf", "sin", "cos"):
            assert np.nanmax(np.abs(found)) == 1


def test_wide_integers_of_every_size():
    a, b = (of_every_size(DType.int64, seed) for seed in (1, 2))
    near_multiples = b * (a >> 40) + np.arange(len(a)) % 3 - 1
    check_binary([*DIVISIONS, "mul", "add", "sub", "lt"], DType.int64, np.append(a, near_multiples), np.tile(b, 2))
    check_binary(["shl", "shr"], DType.int64, a, b % 66)


def test_floats_of_every_size():
    check_binary(["fmod", "mod", "floordiv", "div", "atan2"], F32, of_every_size(F32, 1), of_every_size(F32, 2))


def test_powers_that_span_the_whole_range():
    rng = np.random.default_rng(0)
    x = np.append(np.abs(of_every_size(F32, 3)), rng.uniform(0.5, 2, 20_000).astype(np.float32))
    check_binary(["pow"], F32, x, (rng.uniform(-104, 89, len(x)) / np.log(x)).astype(np.float32))


@pytest.mark.parametrize("dtype", TYPES, ids=repr)
def test_casts_and_select(dtype):
    x = values(dtype)
    if dtype in (DType.int64, F32):
        x = np.append(x, of_every_size(dtype, 4))
    targets = [target for target in DType if target is not DType.float64]
    calls = [(f"cast_{dtype.value}_{t.value}(a)", bool if t is DType.bool else held(t)) for t in targets]
    calls.append((f"select_{dtype.value}(c, a, b)", calls[targets.index(dtype)][1]))
    mask = values(DType.bool, len(x))
    *casts, selected = evaluate(calls, x, x[::-1], mask)
    for target, found in zip(targets, casts, strict=True):
        assert_same(found, cast(x, target), target.name)
    assert_same(selected, np.where(mask, x, x[::-1]), "select")


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16], ids=repr)
def test_every_16_bit_float_and_every_tie(dtype):
    bits = np.arange(2**16, dtype=np.int32)
    wide = bits.astype(np.uint16).view(dtype.numpy).astype(np.float32)
    (found,) = evaluate([(f"unpack_{dtype.value}(u32(a))", np.float32)], bits | 0x5A5A0000)
    assert_same(found, wide, "unpack")
    ties = ((wide[:-1].astype(np.float64) + wide[1:]) / 2).astype(np.float32)
    odd_nans = np.uint32([0x7F800001, 0xFFFFFFFF, 0x7FFFFFFF]).view(np.float32)
    x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), odd_nans, values(F32)])
    (found,) = evaluate([(f"pack_{dtype.value}(a)", np.uint32)], x)
    assert found.max() < 2**16
    assert_same(found.astype(np.uint16).view(dtype.numpy), x.astype(dtype.numpy), "pack")


def test_reinterpreting_keeps_every_bit():
    x = values(F32)
    calls = [("reinterpret_f32(a)", np.int32), ("reinterpret_i32(b)", np.float32)]
    assert [found.tobytes() for found in evaluate(calls, x, x.view(np.int32))] == [x.tobytes()] * 2


def test_the_shader_compiler_cannot_simplify_arithmetic():
    x = values(F32)
    a, b = np.repeat(x, len(x)), np.tile(x, len(x))
    zero = np.float32(0)
    cases = {
        "mul_f32(a, 0.0)": a * zero,
        "add_f32(a, 0.0)": a + zero,
        "sub_f32(a, a)": a - a,
        "div_f32(a, a)": a / a,
        "sub_f32(add_f32(a, b), b)": (a + b) - b,
        "add_f32(mul_f32(a, b), mul_f32(a, 3.0))": a * b + a * 3,
        "mul_f32(sqrt_f32(a), sqrt_f32(a))": np.sqrt(a) * np.sqrt(a),
        "cast_bool_f32(ne_f32(a, a))": np.float32(a != a),
        "cast_bool_f32(le_f32(0.0, mul_f32(a, a)))": np.float32(a * a >= 0),
        "add_f32(max_f32(a, from_bits_f32(0xff800000u)), 0.0)": a + zero,
        "min_f32(max_f32(a, 0.0), 1.0) + from_bits_f32(0u)": np.clip(a, 0, 1) + zero,
        "fma_f32(a, from_bits_f32(0u), b)": a * zero + b,
        "exp_nonpositive_f32(sub_f32(a, a))": np.exp(a - a),
    }
    results = evaluate([(text, np.float32) for text in cases], a, b)
    for (text, expected), found in zip(cases.items(), results, strict=True):
        assert_same(found, expected, text)


@pytest.mark.parametrize(("each", "cut"), [(30_000, False), (35_000, True)])
def test_the_limit_on_turns_is_for_all_loops_together(each, cut):
    limit = describe("webgpu").gpu.loop_turns
    if not limit:
        pytest.skip("this adapter runs loops of any length")
    loop = "for (var i = 0; i < i32(data[0].x); i++) { turns++; }"
    [turns] = evaluate([("turns", np.int32)], np.int32([each]), before=f"var turns = 0; {loop} {loop}")
    assert turns[0] == (limit - 1 if cut else 2 * each)  # The test that ends the first loop takes a turn.


def test_an_adapter_that_converts_or_shuffles_in_another_way_is_not_relied_on():
    def converting(narrow):
        def run(module, words, _):
            expression = module.rpartition("=")[2]
            with np.errstate(all="ignore"):
                halves = narrow(words.view(np.float32)) if "bitcast<f32>" in expression else np.uint16(words).view("f2")
                return halves.astype("f4").view("u4") if "unpack" in expression else halves.view("u2").astype("u4")

        return run

    assert features.converts_halves(converting(np.float16))
    assert not features.converts_halves(converting(lambda x: np.float16(np.where(abs(x) < 2**-14, 0 * x, x))))
    assert not features.converts_halves(converting(lambda x: np.float16(np.clip(x, -65504, 65504))))
    assert features.shuffle_bits(lambda _, words, __: 0 * words + 31, "NVIDIA") == 5
    assert features.shuffle_bits(lambda _, words, __: 0 * words + 15, "NVIDIA") == 0


def test_a_plan_that_shuffles_further_than_the_adapter_can_is_refused():
    with pytest.raises(DeviceError, match="compile again for this adapter"):
        evaluate(
            [("1", np.int32)],
            np.int32([0]),
            before="const_assert SHUFFLE_BITS >= 9; // compile again for this adapter\n",
        )
