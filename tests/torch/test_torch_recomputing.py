"""What a forward pass saves, and that the backward pass of a wide tensor stores nothing as large. Against eager."""

import math

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.utils.checkpoint import checkpoint

from satura.compiler import pipeline
from satura.ir.sizes import evaluate
from satura.partition import prices

HEADS, LENGTH, WIDTH = 2, 192, 8
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def stored(monkeypatch):
    """The sizes of all floats that a region writes. Nothing counts as cached, so that small tensors will do."""
    sizes, summarise = [], pipeline.summarise

    def noting(device, plan, regions, *rest):
        sizes.extend(x.size for region in regions for x in region.outputs if x.dtype.is_float)
        return summarise(device, plan, regions, *rest)

    monkeypatch.setattr(pipeline, "summarise", noting)
    monkeypatch.setattr(prices, "CACHED_BYTES", 0)
    return sizes


def compiled(fn, dynamic=False, **options):
    options = {"budget": 0, "strict": True} | options
    return torch.compile(fn, backend="satura", fullgraph=True, dynamic=dynamic, options=options)


def gradients(fn, inputs):
    torch.manual_seed(1)
    args = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    result = fn(*args)
    result.backward(torch.arange(result.numel()).cos().view(result.shape).to(result.dtype))
    return [result.detach(), *(x.grad for x in args if x.is_floating_point())]


def assert_agrees(fn, fast, inputs, tolerance=1e-5):
    for got, want in zip(gradients(fast, inputs), gradients(fn, inputs), strict=True):
        assert (got - want).double().norm() <= tolerance * want.double().norm()


def random(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def heads(length=LENGTH):
    return random(*[(1, HEADS, length, WIDTH)] * 3)


def scores(q, k):
    hidden = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
    return (q @ k.mT / 3).masked_fill(hidden, -math.inf)


def by_hand(q, k, v):
    return scores(q, k).softmax(-1) @ v


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def grouped(q, k, v):
    return F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True)


def without_a_batch(q, k, v):
    return F.scaled_dot_product_attention(q[0], k[0], v[0, ..., :4], is_causal=True)


def with_dropout(q, k, v):
    return torch.einsum("bhij,bhjd->bihd", F.dropout(torch.einsum("bhid,bhjd->bhij", q, k).softmax(-1), 0.2), v)


def down_the_columns(q, k, v):
    return (k @ q.mT).softmax(-2).mT @ v


def with_its_own_softmax(q, k, v):
    x = scores(q, k)
    weights = (x - x.amax(-1, keepdim=True).detach()).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def with_no_softmax(q, k, v):
    return (q @ k.mT).sigmoid() @ v


OTHERS = [fused, grouped, without_a_batch, with_dropout, down_the_columns, with_its_own_softmax, with_no_softmax]


@pytest.mark.parametrize("fn", [by_hand, *(pytest.param(fn, marks=slow) for fn in OTHERS)])
def test_attention_stores_nothing_of_length_by_length(fn, stored):
    assert_agrees(fn, compiled(fn), heads())
    assert max(stored) < LENGTH**2


@slow
@pytest.mark.parametrize("fn", [by_hand, fused])
def test_it_streams_under_autocast(fn, stored):
    narrow = torch.autocast("cpu")(fn)
    assert_agrees(narrow, compiled(narrow), heads(), 2e-2)
    assert max(stored) < LENGTH**2


@slow
@pytest.mark.parametrize("fn", [by_hand, fused])
def test_a_symbolic_length_streams_however_short_it_is_at_first(fn, stored):
    fast = compiled(fn, dynamic=True)
    for length in (11, 300):
        inputs = heads(length)
        for x in inputs:
            torch._dynamo.mark_static(x, (0, 1, 3))
        assert_agrees(fn, fast, inputs)
    at = [{x.number: 10_000 if x.hint == 11 else x.hint for x in getattr(size, "symbols", ())} for size in stored]
    assert max(map(evaluate, stored, at)) < 10_000**2


@slow
@pytest.mark.parametrize("device", ["cuda:emulated", "metal:emulated"])
def test_it_streams_on_a_gpu(device, stored):
    assert_agrees(by_hand, compiled(by_hand, device=device), heads())
    assert max(stored) < LENGTH**2


@slow
@pytest.mark.parametrize("fn", [by_hand, fused])
def test_huge_scores_give_finite_gradients(fn):
    q, k, v = heads()
    assert all(x.isfinite().all() for x in gradients(compiled(fn), [q * 1e6, k * 1e6, v]))


@slow
def test_a_row_that_a_finite_mask_hides_is_an_even_mean():
    """The logarithm of the row's sum is lost in adding it to such a maximum, so the two must be saved apart."""

    def fn(q, k, v):
        return (q @ k.mT + (torch.arange(LENGTH) < 5)[:, None] * torch.finfo(q.dtype).min).softmax(-1) @ v

    assert_agrees(fn, compiled(fn), heads())


def compared_with_its_maximum(q, k, v):
    x = q @ k.mT
    return x.tanh() @ v + x.amax(-1, keepdim=True)


def checkpointed(q, k, v):
    return checkpoint(by_hand, q, k, v, use_reentrant=False)


@slow
@pytest.mark.parametrize("fn", [compared_with_its_maximum, checkpointed])
def test_what_cannot_stream_is_stored(fn, stored):
    assert_agrees(fn, compiled(fn), heads())
    assert max(stored) >= LENGTH**2


def plain_loss(x, w, targets):
    return F.cross_entropy(x @ w.T, targets)


def weighted_loss(x, w, targets):
    logits = F.linear(x, w, w[:, 0]).tanh() * 5
    return F.cross_entropy(logits, targets, torch.linspace(1, 2, len(w)), ignore_index=3, reduction="none")


def smoothed_loss(x, w, targets):
    return F.cross_entropy(x @ w.T, targets, label_smoothing=0.1)


def shifted_loss(x, w, targets):
    return F.cross_entropy((x.view(4, -1, WIDTH) @ w.T)[:, :-1].flatten(0, 1), targets.view(4, -1)[:, 1:].flatten())


def batch(width=WIDTH):
    return [*random((LENGTH, width), (300, width)), torch.arange(LENGTH) * 7 % 300]


@pytest.mark.parametrize("fn", [plain_loss, *(pytest.param(fn, marks=slow) for fn in (weighted_loss, shifted_loss))])
def test_a_wide_loss_stores_no_logits(fn, stored):
    assert_agrees(fn, compiled(fn), batch())
    assert max(stored) < LENGTH * 300 / 2


@slow
def test_logits_that_cost_more_to_compute_are_stored_once(stored):
    assert_agrees(plain_loss, compiled(plain_loss), batch(width=48))
    assert stored.count(LENGTH * 300) == 1


@slow
def test_a_wide_loss_checks_its_targets():
    x, w, targets = batch()
    with pytest.raises(IndexError):
        gradients(compiled(plain_loss), [x, w, targets + 200])
