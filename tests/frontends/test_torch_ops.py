"""ATen lowerings against eager PyTorch, through the reference interpreter."""

import itertools
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from satura.compiler.arrays import to_numpy, to_torch
from satura.frontends.torch.partition import partition
from satura.frontends.torch.steps import Fallback, Piece
from satura.ir.graph.nodes import Binary, Gather, View, walk
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify

aten = torch.ops.aten
generator = torch.Generator().manual_seed(0)


def randn(*shape):
    return torch.randn(shape, generator=generator)


X, Y = randn(2, 4, 6), randn(2, 4, 6)
IMAGE = randn(2, 4, 7, 8)
ODD = torch.tensor([[math.nan, math.inf, -math.inf, 0.0], [-0.0, 1, -2.5, 1], [-math.inf] * 4, [3, math.nan, 3, 2]])
N = torch.arange(-12, 12, dtype=torch.int32).reshape(4, 6)
AT = torch.tensor([[3, 0, 1], [1, 1, 2]])


def steps_of(fn, *args):
    def fresh(*args):
        return [result.clone() for result in tree_leaves(fn(*args))]

    module = make_fx(dispatch_functionalize(fresh, FunctionalTensorMode()), tracing_mode="fake")(*args)
    module.graph.eliminate_dead_code()
    return module, partition(module, args, ())


def check(fn, *args, **tolerance):
    module, parts = steps_of(fn, *args)
    assert [type(step) for step in parts.steps] == [Piece]
    [piece] = parts.steps
    verify(piece.graph)
    values = parts.known | dict(zip(module.graph.find_nodes(op="placeholder"), args, strict=True))
    memory = [to_numpy(values[node].permute(spec.order), 0) for node, spec in piece.inputs]
    for (node, spec), array in zip(piece.outputs, evaluate(piece.graph, memory), strict=True):
        values[node] = to_torch(array).as_strided(spec.shape, spec.strides)
    got = [values[node] for node in module.graph.output_node().args[0]]
    torch.testing.assert_close(got, tree_leaves(fn(*args)), equal_nan=True, **tolerance)
    return piece.graph


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


UNARY = """neg abs sqrt rsqrt reciprocal floor ceil trunc round frac exp exp2 expm1 log log2 log10 log1p erf erfc
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh sign signbit sigmoid relu isnan isinf isfinite
    nan_to_num logical_not square"""
BINARY = """add sub mul div maximum minimum fmax fmin remainder fmod floor_divide pow atan2 copysign logaddexp
    lt le gt ge eq ne logical_and logical_or logical_xor"""
ACTIVATIONS = "silu mish elu selu celu relu6 leaky_relu hardtanh hardswish hardsigmoid softplus softsign logsigmoid glu"


@pytest.mark.parametrize("name", UNARY.split())
def test_unary(name):
    check(lambda *xs: [getattr(torch, name)(x) for x in xs], X, ODD)


@pytest.mark.parametrize("name", BINARY.split())
def test_binary(name):
    op = getattr(torch, name)
    check(lambda x, y, odd: (op(x, y[0]), op(odd, odd.T)), X, Y, ODD)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: (torch._foreach_add(x, y, alpha=2), torch._foreach_mul(x, [2, 3]), torch._foreach_pow(0.5, x)),
        lambda x, y: (torch._foreach_addcdiv(x, x, y, [2, 3]), torch._foreach_addcmul(x, y, y, 0.5)),
        lambda x, y: (torch._foreach_maximum(x, 0.5), torch._foreach_minimum(x, y), torch._foreach_norm(x, 1)),
        lambda x, y: (torch._foreach_lerp(x, y, 0.3), torch._foreach_div(x, y[1][0]), torch._foreach_sign(x)),
        lambda x, y: torch._foreach_copy_([part.double() for part in x], y),
    ],
)
def test_ops_on_lists(fn):
    check(lambda x, y: fn([x, x[0, 0]], [y, y[1, 1]]), X, Y)


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_activation(name):
    check(getattr(F, name), X * 4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: (F.gelu(x), F.gelu(x, approximate="tanh"), F.prelu(x, y[0, :, 0]), x.lerp(y, 0.3)),
        lambda x, y: [x**n for n in (0, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 1.7)] + [2**x, 1 - x, x.sub(y, alpha=2)],
        lambda x, y: (x.clamp(max=y), x.clamp(-1, 0.5), torch.where(x > y, x, 0), x.masked_fill(y[0] > 0, -3)),
        lambda x, y: (x.sum(), x.mean((0, 2), keepdim=True), x.prod(1), x.amax((1, 2)), x.max(), (x > y).sum(1)),
        lambda x, y: (x.var(1), x.std((0, 1), correction=0), torch.var_mean(x), (x > 1).any(1), (x > y).all()),
        lambda x, y: [x.norm(p, 1) for p in (0, 1, 2, 3, math.inf)] + [F.normalize(x), F.cosine_similarity(x, y)],
        lambda x, y: (x.softmax(1), x.log_softmax(-1), x.logsumexp((0, 2)), x.logcumsumexp(2), x.cumprod(1)),
        lambda x, y: (x @ y.mT, x @ y[0].T, x @ y[0, 0], x[0, 0] @ y[0, 0], F.linear(x, y[0], y[0, :, 0])),
        lambda x, y: (torch.baddbmm(x[..., :1], x, y.mT, beta=2, alpha=3), torch.einsum("abc,adc->dba", x, y)),
        lambda x, y: (torch.addmm(x[0, :, :4] / 0, x[0], y[0].T, beta=0), torch.cdist(x, y), torch.cdist(x, y, 1)),
        lambda x, y: (F.layer_norm(x, (4, 6), y[0], y[1]), F.rms_norm(x, (6,), y[0, 0]), F.instance_norm(x)),
        lambda x, y: (F.group_norm(x, 2, *y[:, :, 0]), F.batch_norm(x, y[0, :, 0], y[1, :, 0].exp(), *y[:, :, 1])),
        lambda x, y: (x.permute(2, 0, 1).reshape(4, -1), x[:, 1:, ::4], x[1, -1], x.flip(0, 2), x.unfold(2, 3, 2)),
        lambda x, y: (x.split(4, 2), x.chunk(3, 1), x.unbind(), x.diagonal(1, 1, 2), x.roll((1, -2), (1, 2))),
        lambda x, y: (x.repeat(2, 1, 2, 1), x.repeat_interleave(3, 1), x[:, :1].expand(3, 2, 5, 6), x.roll(5)),
        lambda x, y: (torch.cat([x, y[:, :1], x[:, :0], y.double()], 1), torch.stack([x, y, x], -1), x.tril(-1)),
        lambda x, y: [F.pad(x, (2, -1, 0, 1), value=3)] + [F.pad(x, (2, 1), m) for m in ("reflect", "replicate")],
        lambda x, y: (assigned(x, (..., slice(1, 5, 3)), y[..., :2]), assigned(x, 1, 7), assigned(x, y > 0, 2.0)),
        lambda x, y: (torch.diagonal_scatter(x[0], y[0, 0, :4], 1), torch.diag_embed(x), x.triu(2)),
        lambda x, y: (x.as_strided((3, 3), (5, 2), 4), x.mT[1].as_strided((2, 2), (1, 7))),
        lambda x, y: (torch.arange(1, 4, 0.5) + x, torch.eye(4, 6) * x, torch.linspace(0, 1, 6), x.new_full((2,), 3)),
        lambda x, y: (F.mse_loss(x, y), F.smooth_l1_loss(x, y), F.binary_cross_entropy_with_logits(x, y.sigmoid())),
        lambda x, y: (x[:, :0].sum(1), x[..., :0] @ y[..., :0].mT, x[:0].softmax(0), x[0, 0, 0].softmax(0)),
    ],
)
def test_floats(fn):
    check(fn, X, Y)


def test_extremes_treat_nan_and_ties_as_eager_does():
    check(lambda x: (x.argmax(1), x.argmin(), x.max(1), x.min(0, keepdim=True), x.cummax(1), x.cummin(0)), ODD)
    check(lambda x: (x.softmax(1), x.logsumexp(1), x.logcumsumexp(1), aten._safe_softmax(x, 1), x * 0), ODD)
    check(lambda x: F.max_pool2d(x[None], 2, 1, 1, return_indices=True), ODD)


def test_logarithms_are_exact_at_powers_of_their_base():
    powers = torch.arange(-20.0, 20, dtype=torch.float64)
    check(lambda x, y: (x.log2().floor(), y.log10().round()), 2**powers, 10**powers, rtol=0, atol=0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda n: (n // 5, n % -5, n.fmod(5), n.div(-5, rounding_mode="trunc"), n / 4, n**3, n.abs(), n.sign()),
        lambda n: (n & 6, n | n[0], n ^ 3, ~n, n << 2, n >> 1, n.floor(), n.clamp(-1.5, 3), n.exp(), n > 0.5),
        lambda n: (n.byte() * 40, n.char() + n.byte(), n + torch.tensor(2**40), n * torch.tensor(0.5).double()),
        lambda n: ((n > 0) + (n < 3), (n > 0) * (n < 3), (n > 0) < (n < 3), (n > 0).amax(0), (n > 0).cumsum(1)),
        lambda n: (torch.linspace(4.3, -9, 6, dtype=torch.int32) + n, n.aminmax(dim=1), n.take(n.long())),
        lambda n: (n.sum(), n.sum(0, dtype=torch.int8), n.prod(1), n.argmin(0), n.cumsum(1), n @ n.T),
    ],
)
def test_integers(fn):
    check(fn, N)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_floats(dtype):
    def fn(x, y):
        return x * 0.1 + y, x > 0.1, x.softmax(-1), F.gelu(x), x.mean(1), x @ y.mT, F.layer_norm(x, (6,)), x.cumsum(2)

    check(fn, X.to(dtype), Y.to(dtype), rtol=2e-2, atol=1e-2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: (
            F.embedding(i, x[0]),
            x.index_select(1, i[0]),
            x[0].gather(1, i),
            x.take_along_dim(i[..., None], 1),
        ),
        lambda x, i: (x[:, i - 4], x[:, i, i[0]], x[i // 2, :, i], x[i[0] // 2, i[1], -1]),
        lambda x, i: (x[0].scatter(1, i[:1], x[1]), x[0].scatter(0, i, 2.0), x[0].scatter_add(1, i, x[1])),
        lambda x, i: [x[0].scatter_reduce(1, i, x[1], how, include_self=False) for how in ("amax", "mean", "prod")],
        lambda x, i: (assigned(x, (slice(None), i[0] - 4), x[:, :3]), x[0].index_put((i,), x[1, 0], accumulate=True)),
        lambda x, i: (
            x.index_add(1, i[1], x[:, :3], alpha=2),
            x.index_copy(1, i[0], x[:, :3]),
            x.index_fill(2, -i[0], 1),
        ),
        lambda x, i: (
            F.cross_entropy(x[0, :3], i[0], ignore_index=0),
            F.cross_entropy(x[..., :3], i, x[0, :, 0].exp()),
        ),
    ],
)
def test_indexing(fn):
    check(fn, X, AT)


def test_only_indexing_wraps_negative_positions():
    with pytest.raises(IndexError):
        check(lambda x, i: F.embedding(i - 1, x[0]), X, AT)


@pytest.mark.parametrize(
    ("stride", "padding", "dilation", "groups"), [*itertools.product((1, 2, 3), (0, 2), (1, 2), (1, 4))]
)
def test_convolutions(stride, padding, dilation, groups):
    def fn(x, w, t, b):
        return (
            F.conv2d(x, w, b, (stride, 1), (padding, 1), dilation, groups),
            F.conv1d(x[..., 0], w[..., 0], None, stride, padding, dilation, groups),
            F.conv_transpose2d(x, t, b, stride, (padding, 0), (stride - 1, 0), groups, dilation),
        )

    check(fn, IMAGE, randn(8, 4 // groups, 3, 2), randn(4, 8 // groups, 3, 4), randn(8), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("stride", "padding", "ceil"), [*itertools.product((1, 2, 3), (0, 1), (False, True))])
def test_pools(stride, padding, ceil):
    def fn(x):
        return (
            F.max_pool2d(x, (3, 2), stride, padding, 2, ceil, return_indices=True),
            F.avg_pool2d(x, (2, 3), stride, padding, ceil, count_include_pad=True),
            F.avg_pool3d(x, 3, stride, padding, ceil, count_include_pad=False),
        )

    check(fn, IMAGE)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (7, 4), (3, 5))] + [F.adaptive_max_pool2d(x, (1, 2))],
        lambda x: [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")],
        lambda x: (F.interpolate(x, (5, 11)), F.pixel_shuffle(x, 2), F.unfold(x, 2, padding=1)),
        lambda x: F.conv3d(x[None], x[None, :, :2, :2, :2], padding="same"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_images(fn):
    check(fn, IMAGE, rtol=1e-4, atol=1e-5)


def test_attention():
    seen = torch.rand(7, 7, generator=generator) > 0.5
    seen[2] = False

    def fn(q, seen, bias):
        attend = F.scaled_dot_product_attention
        grouped = attend(q, q[:, :2], q[:, 2:], enable_gqa=True, scale=0.2)
        return grouped, attend(q, q, q, is_causal=True), attend(q, q, q, seen), attend(q[0], q[1], q[1, ..., :3], bias)

    check(fn, IMAGE, seen, randn(7, 7))


@pytest.mark.parametrize(("mask_type", "shape"), [(None, ()), (0, (4, 4)), (1, (2, 4)), (2, (2, 3, 4, 4))])
@pytest.mark.parametrize("variant", [False, True])
def test_fused_transformer_layers(mask_type, shape, variant):
    def fn(x, hidden, attention, rest):
        hidden = None if mask_type is None else hidden
        layer = aten._transformer_encoder_layer_fwd(
            x, 6, 3, *attention, variant, variant, 0.1, *rest, hidden, mask_type
        )
        return layer, aten._native_multi_head_attention(
            x, x + 1, x * 2, 6, 3, *attention, hidden, True, variant, mask_type
        )

    weights = [randn(*size) / 2 for size in [(18, 6), (18,), (6, 6), *[(6,)] * 5, (5, 6), (5,), (6, 5), (6,)]]
    hidden = torch.rand(shape, generator=generator) > 0.6
    check(lambda x, hidden, *w: fn(x, hidden, w[:4], w[4:]), X, hidden, *weights, rtol=1e-4, atol=1e-5)


def test_order():
    def fn(x):
        line = x[0].sort(descending=True, stable=True)
        both = [torch.searchsorted(x[1].sort().values, x[1], right=right) for right in (False, True)]
        return line, x.sort(0), x.median(1), x.nanmedian(1), x.median(), x.kthvalue(2).values, x.topk(3).values, both

    check(fn, ODD)
    check(lambda x, y: (x.masked_scatter(y > 0, y), torch.isin(x.round(), y[0].round()), F.pdist(x[0], 3)), X, Y)


@pytest.mark.parametrize("name", ["gammaln", "digamma", "erfinv", "ndtri", "erfcx", "i0", "i0e", "i1", "i1e"])
def test_special_functions(name):
    sizes = torch.cat([torch.logspace(-30, 2.5, 200, dtype=torch.float64), torch.linspace(0, 30, 241).double()])
    x = torch.cat([sizes, -sizes, 1 - sizes[:200], torch.tensor([math.nan, 1e300, math.inf]).double()])
    check(getattr(torch.special, name), x, rtol=1e-11, atol=1e-13)


def test_powers_of_integers():
    check(lambda n: (n ** n.flip(0), n.char() ** (n.char() * 9), 3 ** n.abs()), N)


def gradients(fn):
    def run(*args):
        args = [x.detach().requires_grad_() for x in args]
        results = tree_leaves(fn(*args))
        return torch.autograd.grad(results, args, [x.detach().cos() for x in results])

    return run


@pytest.mark.parametrize(("stride", "padding", "dilation", "groups"), [(1, 1, 1, 1), (2, 0, 2, 2), (3, 2, 1, 4)])
def test_gradients_of_convolutions(stride, padding, dilation, groups):
    def fn(x, w, t, b):
        return (
            F.conv2d(x, w, b, (stride, 1), (padding, 1), dilation, groups),
            F.conv_transpose2d(x, t, b, stride, (padding, 0), (max(stride, dilation) - 1, 0), groups, dilation),
        )

    args = IMAGE, randn(8, 4 // groups, 3, 2), randn(4, 8 // groups, 3, 4), randn(8)
    check(gradients(fn), *args, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool3d(x, 2, divisor_override=3)),
        lambda x: (F.max_pool2d(x, 3, 2, 1), F.adaptive_max_pool2d(x, 3), F.adaptive_avg_pool2d(x, (3, 11))),
        lambda x: F.scaled_dot_product_attention(x, x[:, :2, 1:], x[:, 2:, 1:], is_causal=True, enable_gqa=True),
        lambda x: F.scaled_dot_product_attention(x, x, x, (torch.arange(7)[:, None] > torch.arange(7))),
        lambda x: F.embedding(torch.arange(6).reshape(2, 3) % 4, x[0, 0], padding_idx=1, scale_grad_by_freq=True),
        lambda x: F.cross_entropy(
            x[0], torch.arange(32).reshape(4, 8) % 7, x[1, 0, :, 0].detach().exp(), ignore_index=2
        ),
    ],
)
def test_gradients(fn):
    check(gradients(fn), IMAGE, rtol=1e-4, atol=1e-5)


def test_a_batched_product_keeps_its_batch_dims_apart():
    graph = check(lambda x: (x @ x.mT).softmax(-1) @ x, IMAGE)
    assert all(index.is_affine for node in walk(graph.outputs) if isinstance(node, View) for index in node.index)


def test_cheap_forms():
    graph = check(lambda x: (x[:, torch.arange(3)] / 8) ** 2, X)
    assert [node.fn for node in walk(graph.outputs) if isinstance(node, Binary)] == ["mul", "mul"]
    assert not any(isinstance(node, Gather) for node in walk(graph.outputs))


def test_an_op_that_needs_nothing_computed_does_not_cut_a_piece():
    _, parts = steps_of(lambda x, y: x.exp() + y.frexp().mantissa, X, Y)
    assert [type(step) for step in parts.steps].count(Piece) == 1
    assert [step.complaint for step in parts.steps if isinstance(step, Fallback)] == ["aten.frexp.Tensor", ""]


@pytest.mark.slow
def test_the_opinfo_suite_interprets_what_the_back_end_lowers(tmp_path):
    suite = Path(__file__).parents[2] / "suites" / "opinfo.py"
    command = [sys.executable, suite, tmp_path / "results.json", "softmax", "index_add", "--samples", "2"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "entries: 2 pass" in done.stdout, done.stdout + done.stderr
