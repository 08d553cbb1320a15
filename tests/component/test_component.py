"""A compiled function over Tensor, called from PyTorch and from JAX. Gradients are checked against theirs."""

import copy
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from extraction import trace
from torch.nn import functional

import satura
from satura import Tensor
from satura.composite import views
from satura.composite.gradient import gradients
from satura.composite.transposition import transposed
from satura.errors import DTypeError, ShapeError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input, Scatter, View, walk
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify

RANDOM = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return RANDOM.standard_normal(shape).astype(dtype)


SCALE, X, W = normal(5), normal(3, 4), normal(4, 5)


def component(x, w):
    scores = x @ w * SCALE
    return {"soft": scores.softmax(-1), "best": scores.argmax(-1), "log": (x * 0).log()}


def in_torch(x, w):
    scores = x @ w * torch.from_numpy(SCALE)
    return {"soft": scores.softmax(-1), "best": scores.argmax(-1)}


def in_jax(x, w):
    scores = x @ w * SCALE
    return {"soft": jax.nn.softmax(scores), "best": scores.argmax(-1)}


@pytest.fixture(scope="module")
def fast():
    """Its last result is never used. A cotangent of zeros for it would make the gradient NaN."""
    return satura.compile(component, X, W, budget=0)


class Net(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.weight = inner, torch.nn.Parameter(torch.tensor(W))

    def forward(self, x):
        found = self.inner(x.T.sin().T, self.weight)
        return (found["soft"] ** 2).sum(), found["best"] + 1


def compiled_by(backend, **options):
    return lambda net: torch.compile(net, backend=backend, fullgraph=True, options=options or None)


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(lambda net: net, id="eager"),
        pytest.param(compiled_by("aot_eager"), id="aot_eager", marks=pytest.mark.slow),
        pytest.param(compiled_by("satura", budget=0, strict=True), id="satura", marks=pytest.mark.slow),
        pytest.param(compiled_by("inductor"), id="inductor", marks=pytest.mark.slow),
    ],
)
def test_in_a_pytorch_module(fast, wrap):
    torch.compiler.reset()
    ours, theirs, x = copy.deepcopy(Net(fast)), Net(in_torch), torch.tensor(X, requires_grad=True)
    run = wrap(ours)
    with torch.no_grad():
        torch.testing.assert_close(run(x), theirs(x))
    found, expected = (torch.autograd.grad(f(x)[0], [x, net.weight]) for f, net in ((run, ours), (theirs, theirs)))
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_two_components_at_one_place_in_a_compiled_function():
    run = torch.compile(lambda f, x: f(x) + 1, backend="aot_eager", fullgraph=True)
    for factor in (2, 3):
        scaled = satura.compile(lambda x, factor=factor: x * factor, X, budget=0)
        np.testing.assert_allclose(run(scaled, torch.tensor(X)), X * factor + 1, 1e-6)


@pytest.mark.slow
def test_an_exported_module_keeps_its_component():
    compiled = satura.compile(Net(satura.compile(component, X, W, budget=0)), X, budget=0, strict=True)
    gc.collect()
    with torch.no_grad():
        torch.testing.assert_close(compiled(torch.tensor(X)), Net(in_torch)(torch.tensor(X)))


class Twice(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(self.inner(x).sin())


@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, np.flipud, lambda w: np.broadcast_to(w[0], w.shape)])
def test_a_module_is_saved_with_its_component(layout, tmp_path):
    weight = layout(normal(4, 4))
    module = Twice(satura.compile(lambda x: x @ weight, X, budget=0))
    satura.compile(module, X, budget=0, strict=True).save(tmp_path / "plan")
    np.testing.assert_allclose(satura.load(tmp_path / "plan")(X), np.sin(X @ weight) @ weight, atol=1e-5)


def test_a_compiled_module_sees_changes_to_its_components_weights():
    torch.compiler.reset()
    weight, scale = normal(4, 4), np.ones(1, "float32")
    inner = satura.compile(lambda x: x @ weight * scale, X, budget=0, freeze=False)
    run = compiled_by("satura", budget=0, strict=True, freeze=True)(Twice(inner))
    for _ in range(2):
        np.testing.assert_allclose(run(torch.tensor(X)), np.sin(X @ weight * scale) @ weight * scale, atol=1e-4)
        weight[:], scale[:] = normal(4, 4), 2


@pytest.mark.slow
def test_torch_func(fast):
    def per_sample(f):
        gradient = torch.func.grad(lambda w, x: (f(x, w)["soft"] ** 2).sum())
        return torch.func.vmap(gradient, (None, 1))(torch.tensor(W), torch.tensor(np.stack([X, -X], 1)))

    torch.testing.assert_close(per_sample(fast), per_sample(in_torch))


@pytest.mark.slow
def test_second_derivatives():
    x = torch.tensor(normal(3, dtype="float64"), requires_grad=True)
    assert torch.autograd.gradgradcheck(satura.compile(lambda x: (x * x.sum()).tanh(), x, budget=0), x)


def used(f):
    return lambda x, w: [f(x, w)[name] for name in ("soft", "best")]


@pytest.mark.parametrize(
    "use",
    [
        pytest.param(lambda f: jax.jit(used(f))(X, W), id="jit"),
        pytest.param(lambda f: jax.grad(lambda w: (f(X, w)["soft"] ** 2).sum())(W), id="grad", marks=pytest.mark.slow),
        pytest.param(lambda f: jax.jit(jax.grad(lambda *a: f(*a)["soft"][0, 0], (0, 1)))(X, W), id="jit-of-grad"),
        pytest.param(lambda f: jax.vmap(used(f), (1, None))(np.stack([X, -X], 1), W), id="vmap"),
        pytest.param(lambda f: satura.jax.jit(lambda x: f(x * 2, W)["soft"], budget=0, strict=True)(X), id="satura"),
    ],
)
def test_in_a_jax_function(fast, use):
    for found, expected in zip(jax.tree.leaves(use(fast)), jax.tree.leaves(use(in_jax)), strict=True):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_bad_inputs_under_jax_are_named(fast):
    with pytest.raises(ShapeError, match="input 1 has shape"):
        jax.jit(fast)(X, X)
    with pytest.raises(DTypeError, match="input 0 has dtype"):
        jax.jit(fast)(X.astype("int32"), W)
    table = np.arange(4) << 32
    lookup = jax.jit(satura.compile(lambda i: Tensor(table)[i] >> 32, np.int32(0), budget=0, freeze=False))
    assert lookup(3) == 3
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="index out of range"):
        lookup(jnp.int32(4)).block_until_ready()


def test_in_another_function_over_tensor(fast):
    outer = satura.compile(lambda x: fast(x * 2, W)["soft"] + 1, X, budget=0)
    np.testing.assert_allclose(outer(X), in_jax(X * 2, W)["soft"] + 1, 1e-5)


ROWS = np.array([[2, 0, 2, 1], [0, 0, 1, 1]])
UNARY = "exp expm1 log log1p sqrt rsqrt reciprocal erf erfc sin cos tan asin acos atan sinh cosh tanh asinh atanh"

# A function that both kinds of tensor can run, or one for each; then its inputs.
DIFFERENTIABLE = {
    "unary": (lambda x: [getattr(x, name)() for name in UNARY.split()] + [(x + 1).acosh()], RANDOM.random(6)),
    "kinks": (
        lambda x: [x.abs(), x.relu(), x.floor() * x, -x, x.maximum(x.flip(0))],
        np.array([-1.5, 0, 2, 0.5, 2, 0, 3]),
    ),
    "binary": (
        lambda x, y: [x * y, x / y, x - y, x % y, x**y, x**3, x**2.5, x.minimum(y)],
        RANDOM.random((3, 1)),
        RANDOM.random(4),
    ),
    "saturated": (
        (lambda x: [x.sigmoid(), x.silu(), x.gelu("tanh")]),
        (lambda x: [x.sigmoid(), functional.silu(x), functional.gelu(x, approximate="tanh")]),
        np.array([-1000, -1, 0, 1000.0]),
    ),
    "folds": (
        lambda x: [x.sum(1), x.mean(), x.prod(0), x.cumsum(1), x.logsumexp(1)],
        np.array([[0, 2, 3.0], [4, 0, 5], [1, 0, 2]]),
    ),
    "ties": (lambda x: [x.max(1), x.min()], lambda x: [x.amax(1), x.amin()], np.array([[1, 3, 3.0], [1, 0, 2]])),
    "attention": (
        lambda q, k: [(q @ k.mT).masked_fill(Tensor.ones((4, 4)).triu(1) > 0, -np.inf).softmax(-1) @ k],
        lambda q, k: [functional.scaled_dot_product_attention(q, k, k, is_causal=True, scale=1)],
        *normal(2, 2, 4, 3),
    ),
    "norm": (lambda x, w: [x.layer_norm(w)], lambda x, w: [functional.layer_norm(x, [4], w)], X, normal(4)),
    "conv": (
        lambda x, w: [x.conv(w, stride=(2, 1), padding=1, dilation=(1, 2), groups=2).max_pool(2)],
        lambda x, w: [functional.max_pool2d(functional.conv2d(x, w, None, (2, 1), 1, (1, 2), 2), 2)],
        *(normal(2, 4, 7, 6), normal(6, 2, 3, 2)),
    ),
    "indices": (
        lambda x: [x[ROWS], x.gather(0, ROWS), x.scatter_add(0, ROWS, x[:2] ** 2), Tensor.cat([x, x[1:]])],
        lambda x: [
            x[ROWS],
            x.gather(0, (i := torch.tensor(ROWS))),
            x.scatter_add(0, i, x[:2] ** 2),
            torch.cat([x, x[1:]]),
        ],
        X,
    ),
}


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_are_pytorchs(name):
    functions = list(filter(callable, DIFFERENTIABLE[name]))
    inputs = [x.astype(float) for x in DIFFERENTIABLE[name][len(functions) :]]
    graph, every = trace(functions[0], *inputs)
    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    for ours, theirs in zip(graph.outputs, functions[-1](*tensors), strict=True):
        cotangent, g = normal(*ours.shape, dtype=float), Input(len(every), ours.shape, ours.dtype, False)
        backward = Graph((*graph.inputs, g), tuple(gradients([(ours, g)], graph.inputs[: len(inputs)])))
        verify(backward)
        expected = torch.autograd.grad(theirs, tensors, torch.tensor(cotangent), materialize_grads=True)
        for x, y in zip(evaluate(backward, [*every, cotangent]), expected, strict=True):
            np.testing.assert_allclose(x, y, 1e-9, 1e-12, equal_nan=False)


def random_view(x, random):
    dim, other = map(int, random.integers(len(x.shape), size=2))
    size = x.shape[dim]
    return random.choice(
        [
            lambda: views.transpose(x, dim, other),
            lambda: views.take_range(x, dim, range(size)[:: int(random.choice([-2, -1, 2, 3]))]),
            lambda: views.reshape(x, (int(random.choice([n for n in range(1, 13) if x.size % n == 0])), -1)),
            lambda: views.pad(x, [(int(random.integers(3)), int(random.integers(3)))] * (dim + 1)),
            lambda: views.unfold(x, dim, min(size, 3), int(random.integers(1, 5))),
            lambda: views.repeat_each(x, dim, 2),
            lambda: views.tile(x, [2]),
            lambda: views.broadcast(x, (2, *x.shape)),
            lambda: views.diagonal(x, 0, dim, other) if dim != other else x,
        ]
    )()


def test_the_transpose_of_any_view_counts_where_each_element_is_shown():
    random, source = np.random.default_rng(1), Input(0, (4, 3, 6), DType.float64, False)
    for _ in range(300):
        shown = source
        for _ in range(random.integers(1, 5)):
            shown = random_view(shown, random)
        g, cotangent = Input(0, shown.shape, shown.dtype, False), random.random(shown.shape)
        (numbers,) = evaluate(Graph((source,), (shown,)), [np.arange(1.0, 73).reshape(source.shape)])
        node, term = shown, g
        while isinstance(node, View):
            node, term = node.x, transposed(node, term)
        if node is source:
            verify(Graph((g,), (term,)))
            expected = np.bincount(numbers.astype(int).ravel(), cotangent.ravel(), 73)[1:]
            np.testing.assert_allclose(evaluate(Graph((g,), (term,)), [cotangent])[0].ravel(), expected)


@pytest.mark.parametrize("name", ["attention", "conv"])
def test_the_gradients_of_layers_need_no_scatter(name):
    function, _, *inputs = DIFFERENTIABLE[name]
    graph, _ = trace(function, *inputs)
    found = gradients([(y, y) for y in graph.outputs], graph.inputs)
    assert not any(isinstance(node, Scatter) for node in walk(found))
