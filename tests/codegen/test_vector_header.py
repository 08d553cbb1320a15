"""Every function of vector.h against NumPy and SciPy."""

import ctypes
import functools
import platform
import shutil
import subprocess

import mpmath
import numpy as np
import pytest
from scipy import special
from vector_harness import GATHERED, REGISTER_TYPES, STRIDES, Harness, compile_harness, part_sizes

from satura.codegen.cpu.prelude import prelude
from satura.ir.dtypes import DType
from satura.ir.functions import BINARY, COMPARISONS, FOLDS, UNARY
from satura.runtime.toolchain import build, require_compiler, target_flags

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the special values.

CROSS = "aarch64-linux-gnu-gcc"
SLOW_TARGETS = ["clang-4", "clang-8", "clang-16", "baseline-4", "emulated_neon-4"]
ULPS = {"exp": 3, "expm1": 3, "log": 2, "log1p": 3, "tanh": 3, "erf": 3.5, "sin": 3, "cos": 3}
ULPS |= {"tan": 3.5, "asin": 3, "acos": 2, "atan": 3.5, "sinh": 3, "cosh": 2, "asinh": 3, "acosh": 3, "atanh": 3}
ULPS |= {"erfc": 5}
FLOATS = [DType.float32, DType.float64]
LIBM_ULPS = 6
NUMPY_NAMES = {"neg": "negative", "not": "invert", "recip": "reciprocal", "round": "rint", "sub": "subtract"}
NUMPY_NAMES |= {"mul": "multiply", "div": "divide", "max": "maximum", "min": "minimum", "floordiv": "floor_divide"}
NUMPY_NAMES |= {"lt": "less", "le": "less_equal", "eq": "equal", "ne": "not_equal"}
NUMPY_NAMES |= {"shl": "left_shift", "shr": "right_shift"} | {fn: f"bitwise_{fn}" for fn in ("and", "or", "xor")}
INEXACT = {*ULPS, "pow", "atan2"}
SIGN_OF_ZERO_IS_FREE = {"max", "min", "mod"}


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


@pytest.fixture(
    scope="module",
    params=["host-4", "host-8", "host-16", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_TARGETS)],
)
def harness(request, tmp_path_factory):
    target, lanes = request.param.split("-")
    compiler, runner = {
        "host": ([*require_compiler(), *target_flags()], []),
        "clang": (["clang", *target_flags()], []),
        "baseline": (require_compiler(), []),
        "emulated_neon": ([CROSS, "-static", "-march=armv8.2-a+dotprod"], ["qemu-aarch64"]),
    }[target]
    require(compiler[0], *runner)
    program = tmp_path_factory.mktemp("vector") / "harness"
    built = compile_harness(compiler, int(lanes), program)
    assert built.returncode == 0, built.stderr
    with subprocess.Popen([*runner, program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Harness(process, int(lanes))


def values(dtype, count=40):
    """The values of a type at which things go wrong, and some random ones."""
    rng = np.random.default_rng(0)
    if dtype is DType.bool:
        return rng.random(count) < 0.5
    if dtype.is_integer:
        info = np.iinfo(dtype.numpy)
        edges = np.array([info.min, info.min + 1, info.max, info.bits - 1, info.bits, 33, 65, *range(-3, 8)])
        return np.concatenate([edges.astype(dtype.numpy), rng.integers(info.min, info.max, count, dtype.numpy)])
    info = np.finfo(dtype.widened.numpy)
    sizes = [0, info.smallest_subnormal, info.tiny, 1e-20, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 88.7, 89, 100, 104, 300.7]
    sizes += [65504, 65520, 70000, 2**31, 2**31 + 2**10, 2**40 + 3, 2**63, 1e30, info.max, np.inf, np.nan]
    return np.array([*sizes, *np.negative(sizes), *rng.normal(0, 3, count)]).astype(dtype.numpy)


def held(dtype):
    """The type in which the harness reports a register."""
    return np.int32 if dtype.is_integer and dtype.itemsize < 4 else dtype.widened.numpy


def reference(fn):
    if fn == "truncdiv":
        return lambda a, b: (a - np.fmod(a, b)) // b
    return getattr(special if fn.startswith("erf") else np, NUMPY_NAMES.get(fn, fn))


def assert_same(found, expected, name, *, signs=True):
    if found.dtype.kind not in "biu":
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        assert not signs or (np.signbit(found) == np.signbit(expected))[expected == 0].all(), name
    np.testing.assert_array_equal(found, expected, err_msg=name)


def assert_close(found, exact, ulps, name):
    rounded = exact.astype(found.dtype)
    ordinary = np.isfinite(rounded) & (exact != 0)
    assert_same(found[~ordinary], rounded[~ordinary], name)
    errors = np.abs(found - exact)[ordinary] / np.spacing(np.nextafter(np.abs(rounded[ordinary]), 0))
    assert errors.max() <= ulps, name


@pytest.mark.parametrize("dtype", REGISTER_TYPES, ids=repr)
def test_every_scalar_function(harness, dtype):
    x = values(dtype)
    for table, operands in ((UNARY, [x]), (BINARY, [np.repeat(x, len(x)), np.tile(x, len(x))])):
        for fn in (fn for fn, types in table.items() if dtype in types):
            name = f"{fn}_{dtype.value}"
            found = harness.map(name, bool if fn in COMPARISONS else held(dtype), *operands)
            if fn in INEXACT:
                exact = reference(fn)(*(operand.astype(np.float64) for operand in operands))
                assert_close(found, exact, LIBM_ULPS if fn != "erfc" else 64, name)  # SciPy's erfc is the looser one.
            else:
                assert_same(found, reference(fn)(*operands), name, signs=fn not in SIGN_OF_ZERO_IS_FREE)


@pytest.mark.parametrize("fn", ULPS)
def test_polynomials_over_the_whole_range(harness, fn):
    every_size = np.arange(0, 2**32, 30011).astype(np.uint32).view(np.float32)
    near_zeros_of_sine = np.arange(100_000) * (np.pi / 2)
    x = np.concatenate([every_size, np.linspace(-4, 4, 50001), np.linspace(-110, 90, 50001), near_zeros_of_sine])
    x = x.astype(np.float32)
    found = harness.map(f"{fn}_f32", np.float32, x)
    assert_close(found, reference(fn)(x.astype(np.float64)), ULPS[fn], fn)
    if fn in ("tanh", "erf", "sin", "cos"):
        assert np.nanmax(np.abs(found)) == 1


def of_every_size(dtype, count, seed=0):
    rng, info = np.random.default_rng(seed), np.finfo(dtype.numpy)
    exponents = [rng.integers(info.minexp - info.nmant, info.maxexp, count), rng.integers(-4, 11, count)]
    return np.ldexp(rng.uniform(-1, 1, 2 * count), np.concatenate(exponents)).astype(dtype.numpy)


@functools.cache
def exact_in_float64(fn):
    # The last is the double that lies nearest to a multiple of pi / 2.
    x = np.append(of_every_size(DType.float64, 100), [np.pi, 1e22, np.ldexp(6381956970095103, 797)])
    limit = np.inf if fn in ("sin", "cos", "tan") or fn.startswith(("a", "log")) else 700 if "erf" not in fn else 26
    x = x[(np.abs(x) < limit) & np.isfinite(reference(fn)(x))]
    with mpmath.workprec(100):
        return x, np.array([getattr(mpmath, fn)(mpmath.mpf(each)) for each in x])


@pytest.mark.parametrize("fn", ULPS)
def test_float64_polynomials_against_long_arithmetic(harness, request, fn):
    x, exact = exact_in_float64(fn)
    if "baseline" in request.node.name:  # There the C library reduces angles, and it misses the hardest one.
        x, exact = x[:-1], exact[:-1]
    found = harness.map(f"{fn}_f64", np.float64, x)
    assert (np.abs(exact - found) / np.spacing(np.abs(exact.astype(float)))).max() <= ULPS[fn]


@pytest.mark.parametrize("dtype", FLOATS, ids=repr)
def test_a_power_is_exact_where_it_can_be_and_close_up_to_overflow(harness, dtype):
    info, name = np.finfo(dtype.numpy), f"pow_{dtype.value}"
    whole = [(x, y, x**y) for x in range(-100, 101) for y in range(54) if abs(x**y) < 2 << info.nmant]
    whole += [(2, y, 2.0**y) for y in range(info.minexp - info.nmant, info.maxexp)]
    whole += [(x * x, 1.5, x**3) for x in range(200)]
    x, y, exact = np.array(whole, dtype.numpy).T
    assert_same(harness.map(name, dtype.numpy, x, y), exact, name)
    x = np.abs(of_every_size(dtype, 2000))
    y = (np.random.default_rng(1).uniform(-1.1, 1.1, len(x)) * info.maxexp / np.log2(x)).astype(dtype.numpy)
    assert_close(harness.map(name, dtype.numpy, x, y), x.astype(np.longdouble) ** y, 1, name)


@pytest.mark.parametrize("dtype", [DType.int32, DType.int64, *FLOATS], ids=repr)
def test_divisions_are_exact_beside_multiples_of_the_divisor(harness, dtype):
    """Sorted by size, so that whole vectors take the quick way for small numbers."""
    rng, bits = np.random.default_rng(0), 8 * dtype.itemsize - 1
    total = np.sort(rng.integers(1, bits + 1, 20_000))
    part = rng.integers(0, total + 1)
    b, quotient = (rng.integers(-(2**62), 2**62, len(total)) * 2 >> 63 - size for size in (part, total - part))
    b = b.astype(dtype.numpy) / 10 if dtype.is_float else b.astype(dtype.numpy)
    a = b * quotient.astype(dtype.numpy) + rng.integers(-1, 2, len(b)).astype(dtype.numpy)
    for fn in ("fmod", "mod", "floordiv", *["truncdiv"] * dtype.is_integer):
        assert_same(harness.map(f"{fn}_{dtype.value}", dtype.numpy, a, b), reference(fn)(a, b), fn, signs=fn != "mod")
    if dtype.is_integer:
        assert_same(harness.map(f"mod_by_7_{dtype.value}", dtype.numpy, a), a % -7, "by a constant")


def test_long_integers_round_once_and_come_back(harness):
    ties = (2**24 + np.arange(1, 9)[:, None] << np.arange(39)).ravel()
    x = np.concatenate([sign * (ties + step) for sign in (1, -1) for step in (-1, 0, 1)])
    for dtype in FLOATS:
        rounded = x.astype(dtype.numpy)
        assert_same(harness.map(f"cast_i64_{dtype.value}", dtype.numpy, x), rounded, "there")
        assert_same(harness.map(f"cast_{dtype.value}_i64", np.int64, rounded), rounded.astype(np.int64), "back")


def test_the_prelude_leaves_out_only_what_is_not_called():
    tables = (UNARY, BINARY)
    calls = [f"{fn}_{x.value}" for table in tables for fn, types in table.items() for x in REGISTER_TYPES if x in types]
    lean = [name for name in calls if "NO_ELEMENTARY" in prelude(8, f"{name}(x)", has_users_code=False)]
    assert "exp_f32" in lean
    assert "exp_f64" not in lean
    build(prelude(8, "", has_users_code=False) + "".join(f"typedef __typeof__({x}) type_of_{x};" for x in lean))


def test_a_users_code_has_operators_for_every_vector():
    code = "double second(double *p) { return (cos_f64(load_f64(p)) * 2)[1]; }"
    second = ctypes.CDLL(str(build(prelude(8, code, has_users_code=True) + code))).second
    second.restype = ctypes.c_double
    assert second((ctypes.c_double * 8)()) == 2


@pytest.mark.parametrize(
    ("fn", "x", "expected"),
    [
        ("exp", [0, -0.0, -np.inf, -1e30, -105, 88.73], [1, 1, 0, 0, 0, np.inf]),
        ("tanh", [np.inf, -np.inf, 9.1, -9.1], [1, -1, 1, -1]),
        ("erf", [np.inf, -np.inf, 3.93, -3.93], [1, -1, 1, -1]),
        ("expm1", [-np.inf, -18], [-1, -1]),
        ("log", [1], [0]),
        ("cos", [0], [1]),
        ("cosh", [0], [1]),
        ("erfc", [0, -np.inf, np.inf], [1, 2, 0]),
    ],
)
def test_values_that_must_be_exact(harness, fn, x, expected):
    assert harness.map(f"{fn}_f32", np.float32, np.float32(x)).tolist() == expected
    assert harness.map(f"{fn}_f64", np.float64, np.float64(x) ** 3).tolist() == expected


@pytest.mark.parametrize(("name", "least"), [("exp_nonpositive_f32", -110), ("exp_weight_f32", -86.9)])
def test_the_exp_of_a_difference_errs_no_more_than_the_rounding_of_that(harness, name, least):
    assert_same(
        harness.map(name, np.float32, np.float32([0, -0.0, -np.inf, np.nan])), np.float32([1, 1, 0, np.nan]), name
    )
    x = np.float32([-1e30, -1e-40, *np.linspace(least, 0, 20_000)])
    exact = np.exp(np.float64(x))
    allowed = ULPS["exp"] * np.spacing(np.float32(exact)) + exact * np.spacing(-x)
    assert (np.abs(harness.map(name, np.float32, x) - exact) <= allowed).all()


def test_the_exp_of_a_sigmoid_gives_the_same_bits_beside_one(harness):
    x = np.float32([*values(DType.float32), *np.linspace(-110, 110, 40_000), *np.linspace(88, 89.5, 2000)])
    short, full = (harness.map(name, np.float32, x) + 1 for name in ("exp_beside_one_f32", "exp_f32"))
    assert_same(short, full, "exp_beside_one")


def test_the_exp_of_a_tiny_weight_is_zero(harness):
    assert not harness.map("exp_weight_f32", np.float32, np.float32([-88, -100, -1e30, -np.inf])).any()


@pytest.mark.parametrize("fn", ["max", "min"])
def test_extremes_with_a_constant_keep_nan(harness, fn):
    x = values(DType.float32)
    for name, constant in (("zero", 0), ("nan", np.nan)):
        for side in ("first", "second"):
            found = harness.map(f"{fn}_{name}_{side}", np.float32, x)
            assert_same(found, reference(fn)(x, constant), f"{name} {side}", signs=False)


def cast(x, target):
    if x.dtype.kind == "f" and target.is_integer:
        through = np.iinfo(np.int64 if target in (DType.int64, DType.uint8) else np.int32)
        x = np.where(np.abs(x) < -float(through.min), x, float(through.min)).astype(through.dtype)
    return x.astype(target.widened.numpy).astype(target.numpy)


@pytest.mark.parametrize("dtype", REGISTER_TYPES, ids=repr)
def test_casts(harness, dtype):
    x = values(dtype)
    for target in DType:
        name = f"cast_{dtype.value}_{target.value}"
        assert_same(harness.map(name, held(target), x), cast(x, target), name)


@pytest.mark.parametrize("dtype", [DType.float16, DType.bfloat16], ids=repr)
def test_every_16_bit_float_and_every_tie(harness, dtype):
    every = np.arange(2**16).astype(np.uint16).view(dtype.numpy)
    wide = every.astype(np.float32)
    assert_same(harness.map(f"load_{dtype.value}", np.float32, every), wide, "load")
    ties = ((wide[:-1].astype(np.float64) + wide[1:]) / 2).astype(np.float32)
    odd_nans = np.uint32([0x7F800001, 0xFFFFFFFF, 0x7FFFFFFF]).view(np.float32)
    x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), odd_nans, values(DType.float32)])
    assert_same(harness.map(f"store_{dtype.value}", dtype.numpy, x), x.astype(dtype.numpy), "store")


@pytest.mark.parametrize("dtype", REGISTER_TYPES, ids=repr)
def test_folds(harness, dtype):
    rows = np.random.default_rng(1).choice(values(dtype), (64, harness.lanes))
    if dtype.is_float:  # Powers of two, so that the order makes no difference.
        rows = np.where(np.isfinite(rows), np.copysign(2.0 ** (np.round(rows) % 4), rows), rows)
    rows[:4] = np.array([[0], [1], [0], [1]])
    rows[2:4, -1] = [1, 0]
    for fn in (fn for fn, types in FOLDS.items() if dtype in types):
        found = harness.map(f"fold_{fn}_{dtype.value}", held(dtype), rows.ravel())
        assert_same(found, reference(fn).reduce(rows, axis=1, dtype=dtype.numpy).repeat(harness.lanes), fn)


@pytest.mark.parametrize("dtype", REGISTER_TYPES, ids=repr)
def test_select_and_splat(harness, dtype):
    a = values(dtype)
    mask = values(DType.bool, len(a))[::-1]
    assert_same(harness.map(f"select_{dtype.value}", held(dtype), mask, a, a[::-1]), np.where(mask, a, a[::-1]), "")
    repeated = a.repeat(harness.lanes)
    assert_same(harness.map(f"splat_{dtype.value}", dtype.numpy, repeated), repeated, "splat")


@pytest.mark.parametrize("dtype", FLOATS, ids=repr)
@pytest.mark.parametrize("fn", ["fma", "fma_in_place"])
def test_fma_rounds_once(harness, request, fn, dtype):
    eps = np.finfo(dtype.numpy).eps
    a, b, c = np.array([[1 + eps, 2], [1 - eps, 3], [-1, 4]], dtype.numpy)
    allowed = [[-(eps**2), 10]]
    if "baseline" in request.node.name:  # It may have no such instruction.
        allowed.append([0, 10])
    assert harness.map(f"{fn}_{dtype.value}", dtype.numpy, a, b, c).tolist() in allowed


@pytest.mark.parametrize(
    ("name", "left", "right"), [("u8_i8", np.uint8, np.int8), ("i8", np.int8, np.int8), ("i16", np.int16, np.int16)]
)
def test_integer_dot_products_wrap_and_never_saturate(harness, name, left, right):
    edges = np.uint32([0x80808080, 0x7F7F7F7F, 0xFFFFFFFF, 0x80008000, 0x7FFF7FFF]).view(np.int32)
    words = np.concatenate([edges, values(DType.int32, 10)])
    a, b, total = (np.ascontiguousarray(x.ravel()) for x in np.meshgrid(words, words, edges))
    products = a.view(left).astype(np.int64) * b.view(right)
    wanted = (products.reshape(len(a), -1).sum(1) + total).astype(np.int32)
    np.testing.assert_array_equal(harness.map(f"add_dot_{name}_i32", np.int32, a, b, total), wanted)


def test_pairs_of_products_saturate_in_the_one_instruction_that_needs_a_proof(harness):
    words = np.concatenate(
        [np.uint32([0x80808080, 0x7F7F7F7F, 0xFFFFFFFF, 0xC0C04040]).view("i"), values(DType.int32, 10)]
    )
    a, b = (np.ascontiguousarray(x.ravel()) for x in np.meshgrid(words, words))
    pairs = (a.view(np.uint8).astype(int) * b.view(np.int8)).reshape(-1, 2, 2).sum(2)
    wanted = pairs.clip(-(2**15), 2**15 - 1).sum(1).astype(np.int32)
    np.testing.assert_array_equal(harness.map("add_dot_u8_i7_i32", np.int32, a, b, np.zeros_like(a)), wanted)


@pytest.mark.parametrize("dtype", DType, ids=repr)
def test_partial_access_touches_only_its_elements(harness, dtype):
    t, lanes = dtype.value, harness.lanes
    x = (np.arange(1, 3 * lanes + 1) % (3 if dtype is DType.bool else 100)).astype(dtype.numpy)
    zeros, ones = np.zeros(lanes, dtype.numpy), np.ones(lanes, dtype.numpy)
    found = harness.call(f"unaligned_{t}", np.zeros_like(x), x)
    assert_same(found, np.concatenate([zeros[:1], x[1 : lanes + 1], zeros[1:], zeros]), "unaligned")
    assert_same(harness.call(f"load_splat_{t}", zeros, x[-2:-1]), x[-2:-1].repeat(lanes), "splat")
    for n in part_sizes(dtype, lanes):
        assert_same(harness.call(f"load_part_{t}_{n}", ones, x[:n]), np.append(x[:n], zeros[n:]), f"load {n}")
        assert_same(harness.call(f"store_part_{t}_{n}", zeros[: n + 1], x), np.append(zeros[0], x[:n]), f"store {n}")
    for n in (1, lanes - 1, lanes):
        for stride in STRIDES:
            size = (n - 1) * abs(stride) + 1
            walk = np.int64([0 if stride > 0 else size - 1, stride])
            found = harness.call(f"load_strided_{t}_{n}", ones, x[:size], walk)
            assert_same(found, np.append(x[:size][::stride], zeros[n:]), f"load {n} by {stride}")
            expected = np.zeros(size, dtype.numpy)
            expected[::stride] = x[:n]
            found = harness.call(f"store_strided_{t}_{n}", np.zeros_like(expected), x, walk)
            assert_same(found, expected, f"store {n} by {stride}")


@pytest.mark.parametrize("dtype", GATHERED, ids=repr)
def test_gathers_stay_within_their_tensor(harness, dtype):
    t, lanes = dtype.value, harness.lanes
    x, out, lane = np.arange(3 * lanes).astype(dtype.numpy), np.zeros(lanes, dtype.numpy), np.arange(lanes)
    assert_same(harness.call(f"load_alternate_{t}", out, x[: 2 * lanes - 1]), x[: 2 * lanes : 2], "alternate")
    assert_same(harness.call(f"load_reversed_{t}", out, x[:lanes]), x[:lanes][::-1], "reversed")
    for name in ["gathered", "nearby"][: 1 + (dtype.itemsize <= 4)]:
        for at in (lane // 2, lane + 3, lane[::-1], lane * 2, 3 * lanes - 2 - lane[::-1] // 3):
            for n in (lanes - 1, lanes):
                given = np.int32(np.where(lane < n, at, 2**30))
                found = harness.call(f"load_{name}_{t}_{n}", out, x, given, np.int32([len(x)]))
                assert_same(found[:n], x[1 + at[:n]], name)


def test_moving_lanes(harness):
    lanes = harness.lanes
    for name, dtype in (("lane_i32", np.int32), ("lane_i64", np.int64)):
        assert harness.call(name, np.zeros(lanes, dtype)).tolist() == list(range(lanes))
    masks = np.eye(lanes + 1, lanes, dtype=bool)
    assert harness.map("any_bool", bool, masks.ravel())[::lanes].tolist() == [True] * lanes + [False]
    square = np.arange(lanes**2, dtype=np.float32).reshape(lanes, lanes)
    np.testing.assert_array_equal(harness.call("transpose", square, square), square.T)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_compiles_for_avx512(compiler, tmp_path):
    require(compiler)
    built = compile_harness([compiler, "-c", "-march=skylake-avx512", "-mprefer-vector-width=512"], 16, tmp_path / "o")
    assert built.returncode == 0, built.stderr
