"""Training through `torch.compile(backend="satura")`, against eager PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.utils.checkpoint import checkpoint

import satura
from satura.errors import UnsupportedError


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """These tests share a memo, since most of them train one model."""
    monkeypatch.setenv("SATURA_CACHE", str(tmp_path_factory.getbasetemp() / "training"))


def compiled(fn, dynamic=False, **options):
    options = {"budget": 0, "strict": True} | options
    return torch.compile(fn, backend="satura", fullgraph=True, dynamic=dynamic, options=options)


class Transformer(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.words, self.head = nn.Embedding(19, 16), nn.Linear(16, 19)
        self.head.weight = self.words.weight
        layer = nn.TransformerEncoderLayer(16, 2, 24, dropout, "gelu", batch_first=True, norm_first=True)
        self.layers = nn.ModuleList(copy.deepcopy(layer) for _ in range(2))
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(9))

    def forward(self, text):
        x = self.words(text[:, :-1])
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        return F.cross_entropy(self.head(x / 4).flatten(0, 1), text[:, 1:].flatten())


def losses(model, run, batches):
    torch.manual_seed(1)
    optimiser, found = torch.optim.AdamW(model.parameters(), 3e-3), []
    for batch in batches:
        optimiser.zero_grad()
        found.append(run(batch))
        found[-1].backward()
        optimiser.step()
    return torch.stack(found).detach()


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_a_transformer_has_the_losses_of_eager_for_fifty_steps(dropout):
    model = Transformer(dropout)
    twin, batches = copy.deepcopy(model), (torch.randint(19, (50, 4, 1)) + torch.arange(10)) % 19
    want = losses(twin, twin, batches)
    assert want[-1] < want[0] / 2
    torch.testing.assert_close(losses(model, compiled(model, freeze=True), batches), want, rtol=1e-4, atol=1e-5)


def agree(fn, fast, *shapes):
    def observed(run):
        torch.manual_seed(1)
        args = [torch.randn(shape, requires_grad=True) for shape in shapes]
        result = run(*args)
        for weight in (result.detach().cos(), torch.ones(()).expand(result.shape)):
            result.backward(weight, retain_graph=True)
        return result, [arg.grad for arg in args]

    torch.testing.assert_close(observed(fast), observed(fn), rtol=1e-4, atol=1e-5)


def test_gradients_at_several_shapes():
    def fn(x, w, unused):
        return F.dropout(x @ w, 0.4).tanh().T

    fast = compiled(fn, dynamic=True)
    for rows in (3, 6):
        agree(fn, fast, (rows, 4), (4, 5), (2,))


BACKWARD_OPS = {
    "layer norm": (lambda x, w, b: F.layer_norm(x, (4, 5), w, b), (3, 2, 4, 5), (4, 5), (4, 5)),
    "layer norm of one row": (lambda x: F.layer_norm(x, (7,)), (7,)),
    "group norm": (lambda x, w, b: F.group_norm(x + 3, 2, w, b), (3, 6, 4, 5), (6,), (6,)),
    "group norm with no plane": (lambda x: F.group_norm(x, 3), (4, 12)),
    "activations": (lambda x: F.gelu(x) + F.gelu(2 * x, approximate="tanh") + F.silu(3 * x), (5, 9)),
    "slices": (lambda x: x[1:-1, -4:].sin() + x[:3, 1:9:2] + x[2:, 5:99] + x[9:].sum(), (5, 9)),
    "softmaxes": (lambda x: x.softmax(0) + x.log_softmax(-1) + x[0, 0].softmax(0), (5, 9)),
}


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", BACKWARD_OPS)
def test_backward_ops_that_have_rules(name, dynamic):
    fn, *shapes = BACKWARD_OPS[name]
    agree(fn, compiled(fn, dynamic), *shapes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Satura cannot compile")
def test_a_checkpoint_draws_its_mask_again():
    def fn(x):
        return checkpoint(lambda x: F.dropout(x.sin(), 0.5).exp(), x * 2, use_reentrant=False).square()

    agree(fn, compiled(fn, strict=False), (40,))


def test_a_backward_op_that_only_pytorch_can_run_is_named():
    def fn(x):
        return x.polygamma(1) * 2

    with pytest.raises(UnsupportedError, match="polygamma"):
        agree(fn, compiled(fn), (3,))
    with pytest.warns(UserWarning, match="polygamma"):
        agree(fn, compiled(fn, strict=False), (3,))


class ByHand:
    def __init__(self, weights):
        self.weights = list(weights)

    def step(self):
        for weight in self.weights:
            weight.data -= 0.1 * weight.grad


@pytest.mark.parametrize(
    ("make_optimiser", "trains_compiled"),
    [
        (lambda weights: torch.optim.Adam(weights, 0.1, fused=True), False),
        (lambda weights: torch.optim.SGD(weights, 0.1, foreach=True), False),
        (ByHand, True),
    ],
)
def test_trained_weights_are_not_frozen(make_optimiser, trains_compiled):
    model, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).eval(), torch.randn(5, 4)
    twin, fast, exported = copy.deepcopy(model), compiled(model, freeze=True), satura.compile(model, x, budget=0)
    pairs = [(fast if trains_compiled else model, model), (twin, twin)]
    pairs = [(run, make_optimiser(module.parameters())) for run, module in pairs]
    for _ in range(3):
        with torch.no_grad():
            torch.testing.assert_close([fast.eval()(x), exported(x)], [twin.eval()(x)] * 2, rtol=1e-4, atol=1e-5)
        for run, optimiser in pairs:
            (run.train()(x) - x[:, :3]).square().mean().backward()
            optimiser.step()
