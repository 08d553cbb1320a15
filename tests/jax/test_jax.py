"""`satura.jax.jit` among JAX's transformations, against the same function without it."""

import gc
import subprocess
import sys
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable
from test_attention import AVX2, streams

import satura
from satura.errors import OptionError, UnsupportedError
from satura.frontends.jax.partition import Piece, partition
from satura.ir.tiles.program import For, statements
from satura.jax import ffi
from satura.partition import regions
from satura.search.modelled.evolution import ModelledSearch

RANDOM = np.random.default_rng(0)
jit = partial(satura.jax.jit, budget=0, strict=True)
lenient = partial(jit, strict=False)


def normal(*shape):
    return jnp.asarray(RANDOM.standard_normal(shape, np.float32))


def assert_close(found, expected, error=2e-5):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert jax.typeof(x) == jax.typeof(y)
        np.testing.assert_allclose(x, y, rtol=error, atol=error)


def in_new_process(script, *args):
    result = subprocess.run(
        [sys.executable, "-c", f"if True:\n{script}", *args], capture_output=True, text=True, timeout=170, check=False
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def layer(w, x):
    return jnp.tanh(x @ w)


def loss(f):
    return lambda *args: (f(*args) ** 2).sum()


W, X = normal(4, 4), normal(3, 4)
FAST_LAYER = jit(layer)
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "use",
    [
        pytest.param(lambda f: f(W, X), id="eager"),
        pytest.param(lambda f: jax.jit(lambda x: f(W.T, f(W, x).T.T + 1))(X), id="jit"),
        pytest.param(lambda f: jax.value_and_grad(loss(f), (0, 1))(W, X), id="grad"),
        pytest.param(lambda f: jax.jvp(f, (W, X), (W.T, X)), id="jvp"),
        pytest.param(lambda f: jax.vmap(f, (None, 1), 1)(W, X.T), id="vmap"),
        pytest.param(lambda f: jax.jit(jax.vmap(jax.grad(loss(f)), (None, 0)))(W, X), id="vmap-of-grad"),
        pytest.param(
            lambda f: jax.grad(lambda w: lax.scan(lambda x, _: (f(w, x), ()), X, length=3)[0].sum())(W), id="scan"
        ),
        slow(lambda f: jax.grad(loss(jax.vmap(f, (None, 0))))(W, X), id="grad-of-vmap"),
        slow(lambda f: jax.hessian(loss(f), 1)(W, X[0]), id="hessian"),
        slow(lambda f: jax.grad(loss(jax.grad(loss(f))))(W, X), id="grad-of-grad"),
        slow(lambda f: jax.grad(loss(jax.checkpoint(f)))(W, X), id="checkpoint"),
        slow(lambda f: jax.grad(lambda x: lax.cond(x[0, 0] < 9, f, lambda w, x: x, W, x).sum())(X), id="cond"),
        slow(lambda f: jax.vmap(jax.vmap(f, (None, 0)), (0, None))(jnp.stack([W, -W]), X), id="vmap-of-vmap"),
        slow(lambda f: jax.grad(loss(jit(lambda w, x: f(w, x) * 2)))(W, X), id="nested"),
    ],
)
def test_transformations(use):
    assert_close(use(FAST_LAYER), use(layer), 1e-4)


def test_both_passes_of_a_gradient_are_native_calls_and_weights_are_not_copied():
    gradient = jax.jit(jax.grad(lambda w, x: FAST_LAYER(w, x).sum(), (0, 1)))
    text = gradient.lower(W, X).as_text()
    assert text.count("custom_call @satura") == 2
    assert not any(word in text for word in ("dot_general", "tanh", "callback"))
    forward = next(line for line in text.splitlines() if "custom_call @satura" in line)
    assert "4x4" not in forward.rpartition("->")[2]


def test_pytrees_keywords_static_arguments_and_weak_types():
    def function(tree, mode, scale=1, *, shift):
        y = tree["a"][0] * scale if mode == "scale" else tree["a"][0]
        return {"y": y + shift, "again": y + shift, "same": tree["b"], "weak": scale * 2, "fixed": (None, 1.5)}

    tree = {"a": [X, None], "b": np.arange(3, dtype=np.int8)}
    fast, plain = (wrap(function, static_argnames="mode") for wrap in (jit, jax.jit))
    for args in ((tree, "scale", 2.0), (tree, "other")):
        assert_close(fast(*args, shift=1), plain(*args, shift=1))


def test_a_method():
    class Model:
        @partial(jit, static_argnums=0)
        def apply(self, x):
            return x * 3

    assert_close(Model().apply(X), X * 3)


@pytest.mark.parametrize("freeze", [True, False])
def test_closed_over_arrays_and_tracers(freeze):
    weight = np.array(W)

    def outer(wrap, bias):
        return wrap(lambda x: layer(weight, x + bias))(X).sum()

    found = jax.value_and_grad(partial(outer, partial(jit, freeze=freeze)))(X)
    assert_close(found, jax.value_and_grad(partial(outer, jax.jit))(X))
    arguments = jit(partial(layer, weight), freeze=freeze).lower(X).as_text().partition("@satura(")[2].partition(")")[0]
    assert arguments.count("%") == (1 if freeze else 2)


def test_results_that_do_not_vary_stay_so():
    """A tangent of zeros in place of none would meet the infinite slope of the root, and give NaN."""
    fast = jit(lambda x, y: (x * 2, y * 0, x.argmax()))
    assert_close(jax.jvp(lambda x: jnp.sqrt(fast(x, W)[1]), (X,), (X,))[1], jnp.zeros((4, 4)))
    assert_close(jax.vmap(fast, (0, None), (0, None, 0))(X, W), (X * 2, W * 0, X.argmax(1)))


def test_loops_and_branches_are_part_of_one_program():
    def function(w, x):
        x, sums = lax.scan(lambda x, row: (layer(w, x + row), x.sum()), x, w, reverse=True)
        _, x = lax.while_loop(lambda state: state[0] < 2, lambda state: (state[0] + 1, layer(w, state[1])), (0, x))
        return lax.switch(1, [jnp.negative, partial(layer, w)], x), sums

    fast = jit(function)
    assert_close(fast(W, X), function(W, X))
    text = fast.lower(W, X).as_text()
    assert (text.count("@satura("), "while" in text) == (1, False)


def collatz(n):
    def step(state):
        return lax.switch(state[0] % 3, [lambda m: m // 3, lambda m: m - 1, lambda m: m * 2 - 1], state[0]), state[
            1
        ] + 1

    return lax.while_loop(lambda state: state[0] > 1, step, (n, np.uint32(0)))[1]


def filled(x, count):
    return lax.fori_loop(0, count, lambda at, y: y.at[at % 4].add(jnp.sin(y[(at + 1) % 4]) + np.arange(4.0)), x)


def scanned(w, x):
    inner = partial(lax.fori_loop, 0, 5, lambda at, y: layer(w, y) + at / 9)
    last, every = lax.scan(lambda h, row: (inner(h + row), h.sum(0)), x, jnp.tile(x, (2, 1)))
    return last.sum() + (every**2).sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "args"),
    [
        (jax.vmap(collatz), [jnp.array([1, 27, 5, 1000])]),
        (lambda n: lax.map(collatz, n), [jnp.array([1, 27, 5, 1000, 0])]),
        (filled, [X, 11]),
        (filled, [X, 0]),
        (jax.grad(scanned, (0, 1)), [W / 4, X]),
        (lambda x: lax.scan(lambda h, y: (h + y.sum(), y), 1.0, x[:0]), [X]),
    ],
)
def test_loops_agree_with_xla(function, args):
    assert_close(jit(function)(*args), jax.jit(function)(*args), error=1e-4)


def test_a_loop_that_cannot_be_lowered_whole_has_its_body_compiled():
    def function(w, x):
        return lax.scan(lambda x, row: (layer(w, lax.lgamma(jnp.abs(x + row))), ()), x, w)[0]

    fast = lenient(function)
    with pytest.warns(UserWarning, match="lgamma"):
        assert_close(fast(W, X), function(W, X), error=1e-3)
    assert "dot_general" not in fast.lower(W, X).as_text()


def test_what_cannot_be_lowered_is_named_once_or_refused():
    def function(x):
        return lax.lgamma(jnp.exp(x)) * x + jnp.fft.fft(x).real

    fast = lenient(function)
    with pytest.warns(UserWarning, match=r"cannot compile .*lgamma.*, so JAX runs it") as caught:
        found = [fast(x) for x in (X, X, X[0])]
    assert len(caught) == 1
    assert "fft" in str(caught[0].message)
    assert "on complex64" in fast.explain()
    assert_close(found, [function(x) for x in (X, X, X[0])])
    with pytest.raises(UnsupportedError, match="lgamma"):
        jit(function)(X)


def test_unsupported_ops_that_do_not_wait_for_each_other_make_one_cut():
    def function(x):
        lax.digamma(x)  # Dead code needs no lowering.
        return sum(lax.lgamma(x * n) + n for n in (2, 3, 4))

    steps = partition(jax.make_jaxpr(function)(X), freeze=True).steps
    assert ["piece" if isinstance(step, Piece) else step.unsupported for step in steps] == [
        *("piece", "lgamma", "lgamma", "lgamma", "piece")
    ]


@pytest.mark.filterwarnings("ignore:Satura cannot compile")
@pytest.mark.slow
def test_random_numbers_effects_references_and_collectives():
    def dropout(key, x):
        return jnp.where(jax.random.bernoulli(key, 0.5, x.shape), x * 2, 0)

    key, seen = jax.random.key(0), []
    assert_close(lenient(dropout)(key, X), dropout(key, X))

    def noisy(x):
        jax.debug.callback(lambda _: seen.append("first"), x * 2, ordered=True)
        jax.debug.callback(lambda: seen.append("second"), ordered=True)
        return (x * 2).sum()

    jax.jit(jax.grad(lenient(noisy)))(X)
    jax.effects_barrier()
    assert seen == ["first", "second"]

    reference = jax.new_ref(jnp.zeros(2))
    lenient(lambda: jax.ref.addupdate(reference, ..., jnp.ones(2)))()
    assert_close(reference[...], jnp.ones(2))

    share = jit(lambda x: x / lax.psum(x, "rows") + lax.axis_index("rows"))
    assert_close(jax.vmap(share, axis_name="rows")(X), X / X.sum(0) + jnp.arange(3)[:, None])


def test_bad_arguments():
    with pytest.raises(OptionError, match="bugdet"):
        satura.jax.jit(layer, bugdet=0)
    with pytest.raises(UnsupportedError, match="takes a function"):
        satura.jax.jit(X)
    with pytest.raises(OptionError, match=r"'donate'.*budget.*donate_argnums"):
        satura.jax.jit(donate=0)
    for elsewhere in ({"backend": "tpu"}, {"device": "cuda:h100"}):
        with pytest.raises(OptionError, match="must be 'cpu'"):
            satura.jax.jit(layer, **elsewhere)


def update(state, x, unused, rate=0.5):
    return {"w": state["w"] - rate * x.T @ layer(state["w"], x), "before": state["w"]}


CPU = jax.devices("cpu")[0]
ON_CPU = jax.sharding.SingleDeviceSharding(CPU)


@pytest.mark.filterwarnings("ignore:backend and device argument", "ignore:Some donated buffers")
@pytest.mark.parametrize(
    "arguments",
    [
        {"donate_argnums": 0},
        {"donate_argnames": ["state", "unused"], "static_argnames": "rate", "keep_unused": True},
        {"inline": True, "compiler_options": {"xla_cpu_enable_fast_math": False}},
        {"in_shardings": ON_CPU, "out_shardings": {"w": ON_CPU, "before": None}},
        {"device": CPU},
        {"backend": "cpu", "device": None},
    ],
    ids="-".join,
)
def test_the_arguments_of_jax_jit(arguments):
    def observed(function):
        args = [{"w": W + 0, "before": W + 1}, X + 0, W + 2]
        result = function(*args)
        deleted = [x.is_deleted() for x in jax.tree.leaves(args)]
        return function(result, X, W + 2), deleted, result["w"].committed

    fast = jit(**arguments)(update)
    (found, *facts), (expected, *wanted) = observed(fast), observed(jax.jit(update, **arguments))
    assert_close(found, expected)
    assert facts == wanted
    assert "Nothing has been compiled" not in fast.explain()


def test_the_methods_of_a_jitted_function():
    traces = []

    @satura.jax.jit(static_argnames="times", budget=0)
    def repeated(x, times):
        traces.append(times)
        return jnp.tile(x, times)

    assert repeated.eval_shape(X, 2).shape == (3, 8)
    assert_close(repeated.trace(X, times=2).lower().compile()(X), jnp.tile(X, 2))
    repeated(X, 3), repeated(X, 3)
    repeated.clear_cache()
    repeated(X, 3)
    assert traces.count(3) == 2


def test_explain():
    fast = jit(layer)
    assert "Nothing" in fast.explain()
    fast(W, X)
    assert "tanh" in fast.explain()


def test_code_lives_as_long_as_xla_can_call_it():
    before = set(ffi._executables)
    compiled = jit(partial(layer, np.array(W))).lower(X).compile()
    (key,) = set(ffi._executables) - before
    bare = compiled.runtime_executable()
    del compiled
    jax.clear_caches()
    gc.collect()
    assert key in ffi._released
    assert_close(bare.execute_sharded([X]).disassemble_into_single_device_arrays()[0][0], layer(W, X))
    del bare
    FAST_LAYER.lower(W, X)
    assert key not in ffi._executables


@pytest.mark.slow
def test_a_program_from_another_process_is_refused(tmp_path):
    (tmp_path / "program").write_bytes(serialize_executable.serialize(FAST_LAYER.lower(W, X).compile())[0])
    script = """
        import sys, jax, numpy as np, satura
        from jax.experimental.serialize_executable import deserialize_and_load
        args = np.ones((4, 4), "f"), np.ones((3, 4), "f")
        own = satura.jax.jit(lambda w, x: x * 2, budget=0).lower(*args).compile()
        try:
            deserialize_and_load(open(sys.argv[1], "rb").read(), own.in_tree, own.out_tree)(*args).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            print(error)
    """
    assert "not in this process" in in_new_process(script, tmp_path / "program")


@pytest.mark.slow
def test_on_several_devices_and_with_a_persistent_cache(tmp_path):
    script = """
        import sys, jax, jax.numpy as jnp, numpy as np, satura
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        mesh, rows = jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows")
        x, w = np.arange(24, dtype="f").reshape(6, 4) / 24, np.eye(4, dtype="f")[::-1]
        plain = lambda w, x: jnp.tanh(x @ w)
        fast = satura.jax.jit(plain, budget=0)
        np.testing.assert_allclose(fast(w, jax.device_put(x, jax.NamedSharding(mesh, rows))), plain(w, x), 1e-5)
        mapped = jax.shard_map(fast, mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows)
        np.testing.assert_allclose(jax.jit(mapped)(w, x), plain(w, x), 1e-5)
        found, expected = (jax.jit(jax.grad(lambda w: f(w, x).sum()))(w) for f in (mapped, plain))
        np.testing.assert_allclose(found, expected, 1e-5)
    """
    in_new_process(script, tmp_path)


def textbook(q, k, v):
    return jax.nn.softmax(q @ k.T / jnp.sqrt(q.shape[-1])) @ v


def causal(q, k, v):
    return jax.nn.softmax(jnp.where(jnp.tril(jnp.ones((len(q), len(k)), bool)), q @ k.T, -jnp.inf)) @ v


def with_heads(q, k, v):
    q, k, v = (x.reshape(-1, 2, 32) for x in (q, k, v))
    return jnp.einsum("hts,shd->thd", jax.nn.softmax(jnp.einsum("thd,shd->hts", q, k)), v)


def library(q, k, v):
    return jax.nn.dot_product_attention(*(x.reshape(1, -1, 2, 32) for x in (q, k, v)), is_causal=True)


def with_logsumexp(q, k, v):
    return jax.nn.logsumexp(q @ k.T, -1)


@pytest.mark.parametrize("function", [causal, *map(slow, (textbook, with_heads, library, with_logsumexp))])
def test_attention_streams(function):
    (piece,) = partition(jax.make_jaxpr(function)(*[jax.ShapeDtypeStruct((8192, 64), "f")] * 3), freeze=True).steps
    (region,), _ = regions.partition(piece.graph)
    program = ModelledSearch(region.body, AVX2).run().program
    assert streams(program)
    if function is causal:
        assert any(loop.needed for loop in statements(program.kernels[0].body) if isinstance(loop, For))


def block(p, x):
    def norm(x, scale):
        return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * scale

    q, k, v = (part.reshape(*x.shape[:2], 4, -1) for part in jnp.split(norm(x, p["first"]) @ p["qkv"], 3, -1))
    x = x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p["out"]
    return x + jax.nn.gelu(norm(x, p["second"]) @ p["up"] + p["bias"]) @ p["down"]


def block_parameters(width):
    shapes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    vectors = {"first": normal(width), "second": normal(width), "bias": normal(4 * width)}
    return vectors | {name: normal(*shape) / shape[0] ** 0.5 for name, shape in shapes.items()}


@pytest.mark.slow
def test_a_transformer_block_and_its_gradient():
    p, x = block_parameters(32), normal(2, 19, 32)
    fast = jit(block)
    with warnings.catch_warnings(action="error"):
        assert_close(fast(p, x), block(p, x), 1e-4)
        found, expected = (jax.grad(lambda *args, f=f: jnp.sin(f(*args)).sum(), (0, 1))(p, x) for f in (fast, block))
    assert_close(found, expected, 1e-3)
