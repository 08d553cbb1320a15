"""The ops that Satura puts into a trace, under PyTorch's transforms, against eager PyTorch's own ops."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import func
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import satura
from satura.errors import UnsupportedError

pytestmark = pytest.mark.filterwarnings("error:Satura failed")

X = torch.linspace(-1, 2, 12).cos().reshape(1, 3, 4)
W = np.sin(np.arange(16, dtype="float32")).reshape(4, 4)


@pytest.fixture(autouse=True)
def unfused_attention():
    with sdpa_kernel(SDPBackend.MATH):  # The CPU's fused kernel has no forward or second derivative.
        yield


def compiled(fn, **options):
    return torch.compile(fn, backend="satura", options={"budget": 0} | options)


def attention(x):
    return F.scaled_dot_product_attention(x, x.sin(), x * x, is_causal=True)


def layer(x):
    return (x @ torch.from_numpy(W)).tanh() * x


@pytest.fixture(scope="module")
def component():
    return satura.compile(lambda x: (x @ W).tanh() * x, X, budget=0)


def total(f):
    return lambda x: f(x).sin().sum()


def batched(f):
    return lambda x: func.vmap(f)(torch.stack([x, x * x]))


def pushed(f):
    return lambda x: func.jvp(f, (x,), (x.cos(),))[1]


def dual(f):
    def run(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent

    return run


TRANSFORMS = {
    "vmap": batched,
    "jvp": pushed,
    "dual": dual,
    "grad": lambda f: func.grad(total(f)),
    "vjp": lambda f: lambda x: func.vjp(f, x)[1](x)[0],
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": lambda f: func.hessian(total(f)),
    "grad of vmap": lambda f: func.grad(total(batched(f))),
    "vmap of grad": lambda f: batched(func.grad(total(f))),
    "jvp of jvp": lambda f: pushed(pushed(f)),
    "grad of jvp": lambda f: func.grad(total(pushed(f))),
    "functionalize": func.functionalize,
    "grad of functionalize": lambda f: func.grad(total(func.functionalize(f))),
    "checkpoint of vmap": lambda f: lambda x: checkpoint(batched(f), x, use_reentrant=False),
}


def transforms(*quick):
    return [pytest.param(t, id=name, marks=[] if name in quick else pytest.mark.slow) for name, t in TRANSFORMS.items()]


def observed(fn):
    """The result without autograd, and its gradient with it."""
    leaf = X.clone().requires_grad_()
    return fn(X), torch.autograd.grad(total(fn)(leaf), leaf)


def close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("transform", transforms("vmap", "dual"))
def test_attention_in_a_compiled_transform(transform):
    if transform is dual:  # PyTorch itself cannot take a gradient through the tangent of its softmax there.
        close(compiled(dual(attention))(X), dual(attention)(X))
    else:
        close(observed(compiled(transform(attention))), observed(transform(attention)))


@pytest.mark.parametrize("transform", transforms("dual"))
@pytest.mark.filterwarnings("ignore:Satura cannot")
def test_a_transform_of_compiled_attention(transform):
    fast = compiled(attention)
    fast(X)
    close(transform(fast)(X), transform(attention)(X))


@pytest.mark.parametrize("transform", transforms("grad of vmap", "jvp of jvp"))
def test_a_transform_of_a_component(component, transform):
    close(observed(transform(component)), observed(transform(layer)))


@pytest.mark.parametrize("transform", transforms())
def test_a_component_in_a_compiled_transform(component, transform):
    close(observed(compiled(transform(component))), observed(transform(layer)))


def test_tangents_of_arguments_are_refused_under_strict():
    fast = compiled(torch.exp, strict=True)
    with forward_ad.dual_level(), warnings.catch_warnings(action="error", category=UserWarning):
        close(fast(X), X.exp())
        with pytest.raises(UnsupportedError, match="tangents"):
            fast(forward_ad.make_dual(X, X))
