"""The element types that kernels hold only as bits, against NumPy and ml_dtypes."""

import operator

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from test_onnx_ops import WAYS, case, rng

import satura

UNSIGNED = [np.uint16, np.uint32, np.uint64]
FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]
BINARY = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": operator.floordiv, "Mod": operator.mod}
BINARY |= {"Less": operator.lt, "GreaterOrEqual": operator.ge, "Max": np.maximum, "BitwiseXor": operator.xor}


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def spread(dtype):
    """The ends of the range and its middle, and numbers of every magnitude."""
    most = np.iinfo(dtype).max
    drawn = rng.integers(1, most, 60, dtype) >> rng.integers(0, np.iinfo(dtype).bits, 60, dtype)
    return np.maximum(np.concatenate([np.array([1, most // 2, most // 2 + 1, most], dtype), drawn]), 1)


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("run", WAYS)
@pytest.mark.parametrize("dtype", UNSIGNED)
def test_unsigned_integers_use_their_top_bit(run, dtype):
    x, y = spread(dtype)[:, None], spread(dtype)
    for name, function in BINARY.items():
        same(*run(*case(name, 18, x, y).values), function(x, y))
    shifts = np.arange(np.iinfo(dtype).bits, dtype=dtype)
    same(*run(*case("BitShift", 18, x, shifts, direction="RIGHT").values), x >> shifts)
    same(*run(*case("ArgMax", 18, y, keepdims=0).values), np.array(y.argmax()))
    same(*run(*case("Cast", 18, y, to=code(np.float32)).values), y.astype(np.float32))
    same(*run(*case("Cast", 18, y * 0.75, to=code(dtype)).values), (y * 0.75).astype(dtype))


@pytest.mark.parametrize("run", WAYS)
@pytest.mark.parametrize("name", FLOATS)
def test_every_small_float_is_decoded_and_every_tie_is_rounded(run, name):
    dtype = getattr(ml_dtypes, name)
    codes = np.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    with np.errstate(invalid="ignore"):
        values = codes.astype(np.float32)
    same(*run(*case("Cast", 23, codes, to=code(np.float32)).values), values)
    same(*run(*case("DequantizeLinear", 23, codes, np.float32(3)).values), values * 3)
    finite = np.unique(values[np.isfinite(values)])
    ties = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate([finite, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), finite[[0, -1]] * 9])
    [found] = run(*case("Cast", 23, x, to=code(dtype)).values)
    same(found.view(np.uint8), x.clip(finite[0], finite[-1]).astype(dtype).view(np.uint8))


def test_a_saved_plan_takes_and_gives_such_types(tmp_path):
    model = onnx.parser.parse_model("""<opset_import: ["": 21]>
        g (int4[n] x, uint16[n] y) => (uint16[n] z) { wide = Cast<to=4>(x)  z = Add(wide, y) }""")
    satura.compile(model, budget=0).save(tmp_path / "plan")
    found = satura.load(tmp_path / "plan")(np.array([-8, 7], ml_dtypes.int4), np.uint16([50000, 65535]))
    same(found, np.uint16([49992, 6]))
