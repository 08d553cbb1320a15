"""Each of JAX's primitives, and its derivatives, against XLA.

The quick run interprets the lowered graph. The slow one compiles it too, and adds the derivatives.
"""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import satura
from satura.frontends.jax.partition import Piece, partition
from satura.frontends.jax.table import Spec
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify

RANDOM = np.random.default_rng(0)
EDGES = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 0.49999997, 3e9, -3e9], "f")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")


def normal(*shape, dtype="float32"):
    return RANDOM.standard_normal(shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int32)


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, limits.max // 2 + 1, 0, 1, -1, 2, 7, -7, limits.bits]).astype(dtype)


def pairs(values):
    return values[:, None].repeat(len(values), 1), values[None].repeat(len(values), 0)


def each(functions):
    return lambda *args: [function(*args) for function in functions]


def of_lax(names):
    return each([getattr(lax, name) for name in names.split()])


def conv(x_shape, w_shape, strides, padding, **more):
    function = partial(lax.conv_general_dilated, window_strides=strides, padding=padding, **more)
    return function, normal(*x_shape), normal(*w_shape)


def pool(start, op, x, sizes=(1, 3, 2), strides=(1, 2, 2), padding="SAME", **more):
    return lambda x: lax.reduce_window(x, start, op, sizes, strides, padding, **more), x


def updates(method, mode):
    return lambda x, i, u: getattr(x.at[i], method)(u, mode=mode)


def windows_at(mode):
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (1, 0))
    return lambda x, i, u: lax.scatter_add(x, i, u, numbers, mode=mode)


@jax.custom_vjp
def clipped_gradient(x):
    return x * 2


clipped_gradient.defvjp(lambda x: (x * 2, x), lambda x, g: (jnp.clip(g * x, -0.5, 0.5),))

ROWS = ints(0, -1, 7, 2, -9, 2)
TIES = RANDOM.integers(0, 3, (2, 7, 6)).astype("f")
HOLES = np.where(RANDOM.random(TIES.shape) < 0.2, np.nan, TIES).astype("f")
NHWC = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
UNARY = "neg abs sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic square erf erfc tanh sinh cosh asinh atan"

# These are checked with their forward and reverse derivatives.
SMOOTH = {
    "unary": (of_lax(f"{UNARY} sin cos tan asin acos atanh"), RANDOM.uniform(0.1, 0.9, 9).astype("f")),
    "binary": (of_lax("add sub mul div rem max min pow atan2"), abs(normal(3, 4)) + 0.1, normal(1, 4)),
    "powers": (lambda x: [x**n for n in (0, 1, 2, 5, -3, 2.0, 0.5)], abs(normal(5)) + 0.5),
    "activations": (each([jax.nn.relu, jax.nn.gelu, jax.nn.silu, jax.nn.elu, jax.nn.softplus]), normal(9)),
    "softmaxes": (each([jax.nn.softmax, jax.nn.log_softmax, partial(jax.nn.logsumexp, axis=0)]), normal(3, 5)),
    "clamp": (lax.clamp, normal(9), normal(9), normal(9)),
    "select": (lax.select_n, ints(0, 2, 1), normal(3), normal(3), normal(3)),
    "views": (lambda x: jnp.tile(x.T[::-1, 1:, ::2].reshape(4, -1), (2, 1, 3)), normal(3, 4, 2)),
    "reshape-in-order": (lambda x: lax.reshape(x, (4, 6), (2, 0, 1)), normal(3, 4, 2)),
    "joins": (lambda x: [jnp.stack(jnp.unstack(x), 1), jnp.concatenate(jnp.split(x, [1, 1])[::-1])], normal(3, 2)),
    "pad": (lambda x, fill: lax.pad(x, fill, [(1, -1, 2), (-2, 3, 1)]), normal(3, 4), normal()),
    "pad-modes": (lambda x: [jnp.pad(x, 2, mode) for mode in ("constant", "reflect", "edge", "wrap")], normal(3, 4)),
    "triangles": (each([jnp.tril, jnp.diag, jnp.trace, partial(jnp.roll, shift=2)]), normal(4, 4)),
    "dynamic-slice": (lambda x, at: [lax.dynamic_slice(x, (i, 1), (2, 3)) for i in at], normal(5, 6), ROWS),
    "dynamic-update": (
        lambda x, u, at: [lax.dynamic_update_slice(x, u, (i, 1)) for i in (*at, 1, 9)],
        *(normal(5, 6), normal(2, 3), ROWS),
    ),
    "take-along": (lambda x, i: jnp.take_along_axis(x, i, 1), normal(2, 4), ints([0, 3, -1], [2, 2, 9])),
    "two-indices": (lambda x, i: x[i[:, None], :, i], normal(4, 2, 3), ROWS),
    "batched-slices": (jax.vmap(lambda x, i: lax.dynamic_slice_in_dim(x, i, 2), (1, 0)), normal(5, 6, 2), ROWS),
    "segments": (lambda x, i: jax.ops.segment_sum(x, i, 4), normal(6, 2), ROWS),
    "folds": (each([partial(f, axis=(2, 0)) for f in (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.var)]), normal(3, 2, 3)),
    "tied-maxima": (partial(jnp.max, axis=1), TIES),
    "sorts": (lambda x: [jnp.sort(x, 1), lax.top_k(x, 2)[0], jnp.median(x)], TIES),
    "cumsum": (lambda x: [lax.cumsum(x, 1, reverse) for reverse in (False, True)], normal(2, 5)),
    "scans": (each([lax.cumprod, lax.cummax, partial(lax.cummin, reverse=True), lax.cumlogsumexp]), normal(3, 2)),
    "einsum": (partial(jnp.einsum, "kbim,mjbk->jbi"), normal(2, 3, 4, 5), normal(5, 6, 3, 2)),
    "outer": (lambda x, y: lax.dot_general(x, y, (((), ()), ((), ()))), normal(3), normal(2, 4)),
    "empty": (lambda x, y: [x @ y, x.sum(1), x * 2, jnp.pad(x, 1)], normal(3, 0), normal(0, 2)),
    "conv": conv((2, 7, 6, 3), (3, 2, 3, 4), (1, 1), "SAME", **NHWC),
    "conv-strided": conv((2, 8, 7, 3), (3, 4, 3, 4), (2, 2), "SAME", **NHWC),
    "conv-patches": conv((2, 3, 9, 8), (4, 3, 2, 2), (2, 2), "VALID"),
    "conv-grouped": conv((2, 6, 9), (4, 3, 3), (2,), [(2, 0)], feature_group_count=2, rhs_dilation=(2,)),
    "conv-batch-groups": conv((4, 3, 7), (6, 3, 2), (1,), [(-1, 2)], batch_group_count=2),
    "conv-dilated-input": conv((2, 4, 5), (6, 2, 3), (1,), [(1, 3)], lhs_dilation=(3,), feature_group_count=2),
    "conv-everything": conv((1, 2, 5), (3, 2, 2), (2,), [(4, -1)], lhs_dilation=(2,), rhs_dilation=(3,)),
    "max-pool": pool(-np.inf, lax.max, TIES),
    "min-pool": pool(np.inf, lax.min, normal(2, 7, 6), padding="VALID"),
    "sum-pool": pool(0.0, lax.add, normal(2, 7, 6), window_dilation=(1, 2, 1)),
    "remat": (jax.checkpoint(lambda x: jnp.sin(jax.jit(jnp.exp)(x))), normal(4)),
    "attention": (partial(jax.nn.dot_product_attention, is_causal=True), normal(2, 5, 4, 3), *normal(2, 2, 5, 2, 3)),
}
for mode in ("fill", "clip"):
    SMOOTH[f"take-{mode}"] = (lambda x, i, mode=mode: x.at[i].get(mode=mode, fill_value=3), normal(4, 3), ROWS)
    SMOOTH[f"windows-{mode}"] = (windows_at(mode), normal(4, 5), ints([0, 1], [4, 0], [-1, 1], [3, 2]), normal(4, 2, 2))
    SMOOTH[f"set-{mode}"] = (updates("set", mode), normal(4, 3), ints(9, 1, -9), normal(3, 3))
    for method in ("add", "subtract", "min", "max"):
        SMOOTH[f"{method}-{mode}"] = (updates(method, mode), normal(4, 3), ROWS, normal(6, 3))

CASES = {
    "unary-edges": (of_lax(f"{UNARY} acosh sign floor ceil round is_finite"), EDGES),
    "order-of-edges": (
        lambda x: [jnp.argsort(x), lax.top_k(x, 20), jnp.sort(x, descending=True)],
        np.append(-EDGES, EDGES),
    ),
    "two-keys": (lambda *keys: lax.sort(keys, 1, num_keys=2), TIES, HOLES[::-1], normal(*TIES.shape)),
    "round-to-even": (jnp.round, EDGES),
    "binary-edges": (of_lax("add sub mul div rem max min pow atan2 eq ne lt le gt ge"), *pairs(EDGES)),
    "float-floor-division": (each([jnp.floor_divide, jnp.remainder, jnp.logaddexp]), *pairs(EDGES)),
    "casts-saturate": (lambda x: [x.astype(t) for t in (*INTEGERS, bool, "float16", "bfloat16")], EDGES * 100),
    "casts-at-limits": (lambda x: [x.astype(t) for t in INTEGERS], np.array([2**31, 2**31 - 128, 255.9, -129], "f")),
    "bools": (each([*(jnp.maximum, jnp.less, jnp.logical_xor, jnp.add), jnp.matmul]), *pairs(np.array([True, False]))),
    "folds-of-bools": (each([partial(f, axis=1) for f in (jnp.any, jnp.all, jnp.sum, jnp.max, jnp.argmax)]), TIES > 0),
    "folds-of-nan": (each([partial(f, axis=1) for f in (jnp.max, jnp.argmax, jnp.argmin, lax.cummax)]), HOLES),
    "logsumexp-edges": (lambda x, y: jax.nn.logsumexp(jnp.stack([x, y]), 0), *pairs(EDGES)),
    "softmax-edges": (lambda x, y: jax.nn.softmax(jnp.stack([x, y]), 0), *pairs(EDGES)),
    "pool-of-nan": (jax.grad(lambda x: pool(-np.inf, lax.max, x)[0](x).sum()), HOLES),
    "dilated-pool": pool(-np.inf, lax.max, TIES, padding=[(0, 0), (2, -1), (1, 1)], base_dilation=(1, 2, 3)),
    "multiply-at": (updates("multiply", "drop"), normal(4, 3), ROWS, normal(6, 3)),
    "dropped-nan": (updates("add", "drop"), -np.zeros(3, "f"), ints(5, 1), np.array([np.nan, 1], "f")),
    "default-fills": (
        lambda i, *xs: [jnp.take(x, i) for x in xs],
        ROWS,
        EDGES[:4],
        EDGES[:4] > 0,
        extremes("uint32")[:4],
    ),
    "narrow-indices": (lambda x, i: x[i], normal(300), extremes("uint8")),
    "integer-product": (
        partial(jnp.matmul, preferred_element_type=jnp.int32),
        *(extremes("int8").reshape(shape) for shape in ((2, 5), (5, 2))),
    ),
    "bfloat16-product": (
        lambda x, y: [x @ y, jnp.matmul(x, y, preferred_element_type=jnp.float32)],
        *(normal(*shape, dtype=jnp.bfloat16) for shape in ((3, 40), (40, 2))),
    ),
    "half-floats": (each([jnp.tanh, jnp.sum, jax.nn.softmax, jnp.round]), normal(7, dtype="float16")),
    "iotas": (lambda: [jnp.arange(5), jnp.eye(3), jnp.linspace(0, 1, 4), jax.nn.one_hot(jnp.arange(3), 4)],),
    "custom-vjp": (jax.grad(lambda x: clipped_gradient(x).sum()), normal(9)),
}
ON_INTEGERS = "add sub mul div rem max lt shift_left shift_right_logical shift_right_arithmetic bitwise_xor"
for dtype in INTEGERS:
    CASES[f"{dtype}-binary"] = (each([of_lax(ON_INTEGERS), jnp.floor_divide, jnp.remainder]), *pairs(extremes(dtype)))
    CASES[f"{dtype}-unary"] = (
        each([of_lax("neg sign bitwise_not square cumsum"), jnp.sum, jnp.min, jnp.argmax, lambda x: x**3]),
        extremes(dtype),
    )
    CASES[f"{dtype}-casts"] = (lambda x: [x.astype(t) for t in (*INTEGERS, bool, "float32")], extremes(dtype))


def bitcasts(*dtypes):
    return each([partial(lax.bitcast_convert_type, new_dtype=dtype) for dtype in dtypes])


for dtype in INTEGERS:
    # The last dim holds the parts of one element of the wider type.
    CASES[f"{dtype}-bitcasts"] = (
        lambda x: [
            lax.bitcast_convert_type(x.reshape(-1, n) if (n := np.dtype(t).itemsize // x.itemsize) > 1 else x, t)
            for t in INTEGERS
        ],
        np.tile(extremes(dtype), 2),
    )
for dtype in ("float32", "float16", "bfloat16"):
    with np.errstate(over="ignore"):
        numbers = np.append(EDGES[1:], 2.0**-20).astype(dtype)
    CASES[f"{dtype}-bitcasts"] = (bitcasts("uint8", "int16", "uint16"), numbers)
    words = ("int32", "uint32") if dtype == "float32" else ("int16", "uint16")
    CASES[f"bitcasts-to-{dtype}"] = (
        lambda *xs, dtype=dtype: [lax.bitcast_convert_type(x, dtype) for x in xs],
        *map(numbers.view, words),
    )
CASES["signs-and-exponents"] = (each([jnp.signbit, jnp.frexp, bitcasts("int32", "uint32")]), EDGES[1:])


def with_derivatives(function):
    def run(*args):
        floats = [n for n, arg in enumerate(args) if arg.dtype.kind == "f"]

        def of_floats(*varied):
            return function(*(dict(zip(floats, varied, strict=True)).get(n, arg) for n, arg in enumerate(args)))

        def ramp(x):
            return jnp.cos(jnp.arange(x.size, dtype=x.dtype)).reshape(x.shape)

        primals = [args[n] for n in floats]
        results, backward = jax.vjp(of_floats, *primals)
        return results, backward(jax.tree.map(ramp, results)), jax.jvp(of_floats, primals, list(map(ramp, primals)))[1]

    return run


def interpreted(function, *args):
    parts = partition(jax.make_jaxpr(function)(*args), freeze=True)
    assert [step.unsupported for step in parts.steps if not isinstance(step, Piece)] == []
    values = dict(zip(parts.inputs, args, strict=True))
    for piece in parts.steps:
        verify(piece.graph)
        given = (np.asarray(values[x]).view(Spec.of(x.aval).stored.numpy) for x in piece.inputs)
        inputs = [piece.frozen[x.position] if x.frozen else next(given) for x in piece.graph.inputs]
        values |= {x: y.view(x.aval.dtype) for x, y in zip(piece.outputs, evaluate(piece.graph, inputs), strict=True)}
    return [np.asarray(values.get(x, x.data), x.aval.dtype) for x in parts.outputs]


def compiled(function, *args):
    return satura.jax.jit(function, budget=0, strict=True)(*args)


def assert_same(found, expected):
    for number, (x, y) in enumerate(zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        if jnp.issubdtype(y.dtype, jnp.floating):
            error = max(2e-5, 2 * float(jnp.finfo(y.dtype).eps))
            np.testing.assert_allclose(*(np.asarray(z, float) for z in (x, y)), error, error, err_msg=f"at {number}")
        else:
            np.testing.assert_array_equal(x, y, err_msg=f"at {number}")


WAYS = [interpreted, pytest.param(compiled, marks=pytest.mark.slow)]


def by_xla(function, *args):
    """Unoptimised, since compiling is nearly all of its time."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})(*args)


@pytest.mark.parametrize("name", CASES | SMOOTH)
@pytest.mark.parametrize("run", WAYS)
def test_as_xla_computes_it(run, name):
    function, *args = (CASES | SMOOTH)[name]
    assert_same(run(function, *args), by_xla(function, *args))


@pytest.mark.slow
@pytest.mark.parametrize("name", SMOOTH)
@pytest.mark.parametrize("run", [interpreted, compiled])
def test_derivatives_as_xla_computes_them(run, name):
    function, *args = SMOOTH[name]
    assert_same(run(with_derivatives(function), *args), by_xla(with_derivatives(function), *args))


@pytest.mark.parametrize("run", WAYS)
def test_64_bit_types(run):
    def function(x, i, j):
        return x.astype("int64"), jnp.exp(x), lax.div(i, j), lax.rem(i, j), lax.shift_right_logical(i, j), x[i]

    args = np.append(EDGES, [2.0**63, -1e300]), *pairs(extremes("int64"))
    with jax.enable_x64():
        assert_same(run(function, *args), jax.jit(function)(*args))


@pytest.mark.parametrize("run", WAYS)
def test_bitcasts_tell_int64_from_the_unsigned_types_that_it_stands_for(run):
    def function(wide, pair, real):
        return bitcasts("uint16", "uint32")(wide), bitcasts("int64", "int32")(pair), bitcasts("int64")(real)

    args = extremes("int64"), extremes("uint32").reshape(5, 2), EDGES[1:].astype("d")
    with jax.enable_x64():
        assert_same(run(function, *args), jax.jit(function)(*args))


@pytest.mark.slow
def test_convolutions_of_every_geometry():
    for stride, gap, step, padding, size in itertools.product(
        (1, 2), (1, 3), (1, 2), [(0, 0), (3, -1), (1, 4)], (1, 3)
    ):
        more = {"lhs_dilation": (gap,), "rhs_dilation": (step,), "feature_group_count": 2}
        function, *args = conv((2, 4, 7), (6, 2, size), (stride,), [padding], **more)
        assert_same(interpreted(with_derivatives(function), *args), jax.jit(with_derivatives(function))(*args))
