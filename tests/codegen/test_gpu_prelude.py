"""The scalar functions of the CUDA and Metal preludes, emulated, against NumPy and SciPy; and CUDA's under NVRTC."""

import re

import numpy as np
import pytest
from gpu_kernels import DIALECTS, cuda_copy, cuda_product, kernel, library, run
from test_vector_header import INEXACT, SIGN_OF_ZERO_IS_FREE, assert_close, assert_same, cast, held, values

from satura.codegen.gpu.prelude import prelude
from satura.ir.dtypes import DType
from satura.ir.functions import BINARY, COMPARISONS, DIVISIONS, REINTERPRETED, UNARY
from satura.ir.graph import arithmetic

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the special values.

REGISTER_TYPES = [dtype for dtype in DType if dtype.widened is dtype]
F32 = DType.float32
THREADS = 64


def signatures():
    """The result and the operands of every function, by name."""
    found = {"exp_nonpositive_f32": (F32, F32)}
    for dtype in REGISTER_TYPES:
        t = dtype.value
        found |= {f"{fn}_{t}": (dtype, dtype) for fn, types in UNARY.items() if dtype in types}
        binary = [fn for fn, types in BINARY.items() if dtype in types]
        found |= {f"{fn}_{t}": (DType.bool if fn in COMPARISONS else dtype, dtype, dtype) for fn in binary}
        found |= {f"cast_{t}_{target.value}": (target, dtype) for target in DType}
        found[f"select_{t}"] = (dtype, DType.bool, dtype, dtype)
        found[f"shuffle_xor_{t}"] = (dtype, dtype, DType.int32)
        if dtype.is_float:
            found[f"fma_{t}"] = (dtype,) * 4
    return found | {f"reinterpret_{source.value}": (target, source) for source, target in REINTERPRETED.items()}


def mapping(name, result, *operands):
    """A kernel that applies a function. It stores the whole register, so the store cannot wrap or round for it."""
    stored = DType.of(held(result)).value
    parameters = [f"const {dtype.value}_t *x{n}" for n, dtype in enumerate(operands)] + [f"{stored}_t *out"]
    loads = ", ".join(f"unpack_{dtype.value}(load_global(x{n}, i))" for n, dtype in enumerate(operands))
    body = f"const int i = task * {THREADS} + tid; store_global(out, i, pack_{stored}({name}({loads})));"
    return ", ".join(parameters), body


def kernels(dialect):
    types = [dtype for dtype in DType if dialect == "cuda" or dtype is not DType.float64]
    found = {f"map_{name}": mapping(name, *each) for name, each in signatures().items() if set(each) <= set(types)}
    for dtype in types:
        t, wide = dtype.value, DType.of(held(dtype)).value
        i = f"task * {THREADS} + tid"
        found[f"map_unpack_{t}"] = mapping("", dtype, dtype)
        found[f"map_pack_{t}"] = (
            f"const {wide}_t *x, {t}_t *out",
            f"store_global(out, {i}, pack_{t}(unpack_{wide}(load_global(x, {i}))));",
        )
    return found


class Functions:
    def __init__(self, dialect):
        self._kernels = kernels(dialect)
        self._library = library(dialect, self._kernels)

    def has(self, dtype):
        return f"map_pack_{dtype.value}" in self._kernels

    def __call__(self, name, dtype, *operands):
        count = len(operands[0])
        groups = -(-count // THREADS)
        arrays = [np.resize(x, groups * THREADS) for x in (*operands, np.zeros(1, dtype))]
        return run(self._library, f"map_{name}", *arrays, groups=groups, threads=THREADS, shared=0)[:count]


@pytest.fixture(scope="module")
def built():
    return {dialect: Functions(dialect) for dialect in DIALECTS}


@pytest.fixture(params=DIALECTS)
def apply(request, built):
    return built[request.param]


def each_type(types):
    pairs = [(dialect, dtype) for dialect in DIALECTS for dtype in types if (dialect, dtype.value) != ("metal", "f64")]
    return pytest.mark.parametrize(("apply", "dtype"), pairs, indirect=["apply"], ids=str)


def reference(fn, *operands):
    return arithmetic.binary(fn, *operands) if len(operands) == 2 else arithmetic.ufunc(fn)(*operands)


@each_type(REGISTER_TYPES)
def test_every_scalar_function(apply, dtype):
    x = values(dtype)
    pairs = np.stack([np.repeat(x, len(x)), np.tile(x, len(x))])
    for table in (UNARY, BINARY):
        for fn in (fn for fn, types in table.items() if dtype in types):
            operands = [x] if table is UNARY else pairs
            if fn in DIVISIONS and dtype.is_integer:
                operands = pairs[:, pairs[1] != 0]
            name = f"{fn}_{dtype.value}"
            found = apply(name, bool if fn in COMPARISONS else held(dtype), *operands)
            if fn in INEXACT:
                exact = reference(fn, *(operand.astype(np.float64) for operand in operands))
                assert_close(found, exact, 64 if name == "erfc_f64" else 6, name)  # SciPy's erfc is the looser one.
            else:
                assert_same(found, reference(fn, *operands), name, signs=fn not in SIGN_OF_ZERO_IS_FREE)


def every_size(step):
    return np.arange(0, 2**32, step).astype(np.uint32).view(np.float32)


@pytest.mark.parametrize(("fn", "ulps"), {"expm1": 2, "log1p": 2, "tanh": 3, "erf": 3.5, "erfc": 6}.items())
def test_what_metals_library_lacks_over_the_whole_range(built, fn, ulps):
    x = np.concatenate([every_size(30011), np.linspace(-11, 11, 100_001), np.linspace(-110, 90, 20_001)])
    x = x.astype(np.float32)
    assert_close(built["metal"](f"{fn}_f32", np.float32, x), reference(fn, x.astype(np.float64)), ulps, fn)


def test_the_remainder_is_exact_at_every_scale(apply):
    x, y = np.random.default_rng(0).choice(every_size(3001), (2, 50_000))
    assert_same(apply("fmod_f32", np.float32, x, y), np.fmod(x, y), "fmod")


def test_the_short_exp_errs_by_under_an_ulp_of_one(apply):
    special = apply("exp_nonpositive_f32", np.float32, np.float32([0, -0.0, -1e-40, -np.inf, -3e38, -105, np.nan]))
    np.testing.assert_array_equal(special, [1, 1, 1, 0, 0, 0, np.nan])
    x = np.linspace(-87, 0, 20_000, dtype=np.float32)
    exact = np.exp(x.astype(np.float64))
    errors = np.abs(apply("exp_nonpositive_f32", np.float32, x) - exact) / np.finfo(np.float32).eps
    assert errors.max() < 1
    assert (errors / exact < 1 - x).all()


@each_type(REGISTER_TYPES)
def test_casts(apply, dtype):
    x = values(dtype)
    for target in filter(apply.has, DType):
        name = f"cast_{dtype.value}_{target.value}"
        assert_same(apply(name, held(target), x), cast(x, target), name)


@each_type([F32, DType.float64])
def test_reinterpreting_keeps_every_bit(apply, dtype):
    x, word = values(dtype), REINTERPRETED[dtype]
    assert apply(f"reinterpret_{dtype.value}", word.numpy, x).tobytes() == x.tobytes()
    assert apply(f"reinterpret_{word.value}", dtype.numpy, x.view(word.numpy)).tobytes() == x.tobytes()


@each_type(REGISTER_TYPES)
def test_select_shuffle_and_memory(apply, dtype):
    x, t = np.resize(values(dtype), 128), dtype.value
    mask = values(DType.bool, len(x))[::-1]
    assert_same(apply(f"select_{t}", held(dtype), mask, x, x[::-1]), np.where(mask, x, x[::-1]), "select")
    for by in (1, 16, 21):
        found = apply(f"shuffle_xor_{t}", held(dtype), x, np.full(len(x), by, np.int32))
        assert_same(found, x[np.arange(len(x)) ^ by], "shuffle")
    assert_same(apply(f"unpack_{t}", held(dtype), x), x, "unpack")
    assert_same(apply(f"pack_{t}", dtype.numpy, x.astype(held(dtype))), x, "pack")


@each_type([DType.float16, DType.bfloat16])
def test_every_16_bit_float_and_every_tie(apply, dtype):
    every = np.arange(2**16).astype(np.uint16).view(dtype.numpy)
    wide = every.astype(np.float32)
    assert_same(apply(f"unpack_{dtype.value}", np.float32, every), wide, "unpack")
    ties = ((wide[:-1].astype(np.float64) + wide[1:]) / 2).astype(np.float32)
    odd_nans = np.uint32([0x7F800001, 0xFFFFFFFF, 0x7FFFFFFF]).view(np.float32)
    x = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), odd_nans, values(F32)])
    assert_same(apply(f"pack_{dtype.value}", dtype.numpy, x), x.astype(dtype.numpy), "pack")


@each_type([F32, DType.float64])
def test_fma_rounds_once(apply, dtype):
    eps = np.finfo(dtype.numpy).eps
    a, b, c = np.array([[1 + eps, 2], [1 - eps, 3], [-1, 4]], dtype.numpy)
    assert apply(f"fma_{dtype.value}", dtype.numpy, a, b, c).tolist() == [-(eps**2), 10]


def compile_cuda(named, architecture):
    """The PTX of the kernels, once the assembler has made a cubin of it."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    source = prelude("cuda") + "".join(kernel("cuda", name, *parts) for name, parts in named.items())
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 2, [b"--fmad=false", f"-arch={architecture}".encode()])
    log, ptx = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]), bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert (int(status), log.strip(b"\0").decode()) == (0, "")  # No warnings either.
    assert nvrtc.nvrtcGetCUBINSize(program)[1] > 0
    nvrtc.nvrtcGetPTX(program, ptx)
    nvrtc.nvrtcDestroyProgram(program)
    return ptx.decode()


@pytest.mark.parametrize("architecture", ["sm_80", pytest.param("sm_90", marks=pytest.mark.slow)])
def test_nvrtc_compiles_every_scalar_function(architecture):
    named = kernels("cuda")
    assert compile_cuda(named, architecture).count(".entry") == len(named)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_nvrtc_compiles_tensor_cores_and_copies(architecture):
    named = {f"product_{t}_{n}": cuda_product(t, transposed=bool(n)) for t in ("f16", "bf16") for n in (0, 1)}
    ptx = compile_cuda(named | {f"copy{size}": cuda_copy(size) for size in (4, 8, 16)}, architecture)
    for instruction in ("f32.f16.f16.f32", "f32.bf16.bf16.f32", "x4.trans", "x2.shared", "async.ca", "async.cg"):
        assert instruction in ptx


def test_a_pack_moves_in_one_instruction():
    named = {}
    for dtype in DType:
        for n in (n for n in (2, 4, 8, 16) if n * dtype.itemsize <= 16):
            t = dtype.value
            named[f"move_{t}_{n}"] = (
                f"const {t}_t *x, {t}_t *out",
                f"""{t}_t *const tile = ({t}_t *)shared;
                auto first = load_global_pack<{n}>(x, tid * {n}, tid < task);
                first.at[1] += first.at[0];
                store_shared_pack<{n}>(tile, tid * {n}, first);
                barrier();
                auto second = load_shared_pack<{n}>(tile, (tid ^ 1) * {n});
                second.at[0] += second.at[{n - 1}];
                store_global_pack<{n}>(out, tid * {n}, second, tid < task);""",
            )
    for entry in compile_cuda(named, "sm_90").split(".entry")[1:]:
        moves = re.findall(r"\b(?:ld|st)\.(?:global|shared|local)", entry)
        assert moves == ["ld.global", "st.shared", "ld.shared", "st.global"], entry
