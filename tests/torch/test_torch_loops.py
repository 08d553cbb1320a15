"""Recurrent layers, loops and branches under `torch.compile` and `satura.compile`, against eager PyTorch."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

import satura
from satura.compiler import pipeline

slow = pytest.mark.slow
LAYERS = [
    pytest.param(lambda: nn.LSTM(5, 8, batch_first=True), id="lstm"),
    pytest.param(lambda: nn.LSTM(5, 8, 2, bidirectional=True, proj_size=3), id="projected", marks=slow),
    pytest.param(lambda: nn.GRU(5, 8, 2, bidirectional=True, dropout=0.3), id="gru", marks=slow),
    pytest.param(lambda: nn.RNN(5, 8, bias=False), id="tanh", marks=slow),
    pytest.param(lambda: nn.RNN(5, 8, nonlinearity="relu"), id="relu", marks=slow),
]


@pytest.fixture
def plans(monkeypatch):
    made, compile_graph = [], pipeline.compile_graph
    monkeypatch.setattr(pipeline, "compile_graph", lambda *args: made.append(compile_graph(*args)) or made[-1])
    return made


def compiled(fn, dynamic=False, fullgraph=True, **options):
    options = {"budget": 0, "strict": True} | options
    return torch.compile(fn, backend="satura", fullgraph=fullgraph, dynamic=dynamic, options=options)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("make", LAYERS)
def test_one_plan_serves_a_recurrent_layer_at_every_length(make, plans):
    layer = make().eval()
    fast = compiled(layer, dynamic=True)
    for length in (7, 2, 300):
        x = torch.randn((4, length, 5) if layer.batch_first else (length, 4, 5))
        torch.testing.assert_close(fast(x), layer(x), rtol=1e-4, atol=1e-5, check_stride=True)
    [made] = plans
    assert len(made.plan.loops) == layer.num_layers * (1 + layer.bidirectional)


def with_gradients(fn, layer, *inputs):
    torch.manual_seed(1)
    results = tree_leaves(fn(*inputs))
    loss = sum((x * torch.randn(x.shape)).sum() for x in results)
    return results, torch.autograd.grad(loss, [*tree_leaves(inputs), *layer.parameters()])


@slow
@pytest.mark.parametrize("length", [1, 9])
@pytest.mark.parametrize("make", LAYERS)
def test_training_through_a_recurrent_layer(make, length):
    layer = make()
    x = torch.randn((4, length, 5) if layer.batch_first else (length, 4, 5), requires_grad=True)
    state = torch.utils._pytree.tree_map(lambda y: torch.randn_like(y).requires_grad_(), layer(x)[1])
    assert_close(with_gradients(compiled(layer), layer, x, state), with_gradients(layer, layer, x, state))


@pytest.mark.parametrize("make", LAYERS)
def test_pytorch_can_run_the_ops_of_a_recurrent_layer(make, monkeypatch):
    monkeypatch.setattr(pipeline, "compile_graph", lambda *_: 1 / 0)
    layer, x = make(), torch.randn(6, 4, 5, requires_grad=True)
    with pytest.warns(Warning, match="Satura"):
        found = with_gradients(compiled(layer, strict=False), layer, x)
    assert_close(found, with_gradients(layer, layer, x))


@pytest.mark.usefixtures("no_grad")
def test_other_back_ends_still_leave_recurrent_layers_alone():
    compiled(torch.neg)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN"):
        torch.compile(nn.GRU(5, 8), backend="eager", fullgraph=True)(torch.randn(6, 4, 5))


@slow
@pytest.mark.usefixtures("no_grad")
def test_packed_unbatched_and_autocast_sequences():
    layer, x = nn.LSTM(5, 8), torch.randn(6, 3, 5)
    packed = pack_padded_sequence(x, [6, 4, 2])
    assert_close(compiled(lambda y: layer(y)[0].data * 2, fullgraph=False)(packed), layer(packed)[0].data * 2)
    assert_close(compiled(layer)(x[:, 0]), layer(x[:, 0]))
    gru = nn.GRU(5, 8)
    with torch.autocast("cpu"):
        assert_close(compiled(lambda y: gru(y)[0] * 2, fullgraph=False)(x), gru(x)[0] * 2)


@slow
@pytest.mark.usefixtures("no_grad")
@pytest.mark.parametrize("device", ["cpu", "cuda:emulated", "webgpu"])
def test_an_exported_recurrent_layer_is_saved_with_its_loop(device, tmp_path):
    layer, x = nn.GRU(5, 8).eval(), torch.randn(9, 2, 5)
    fast = satura.compile(layer, x, budget=0, strict=True, device=device)
    assert "loop 1: 9 turns" in fast.explain()
    fast.save(tmp_path / "plan")
    assert_close(tuple(satura.load(tmp_path / "plan")(x)), layer(x))
    assert 9 in {row.calls for row in satura.profile(fast, x, seconds=0).kernels}


def newton(x, most):
    def step(root, turns):
        return torch.cond(turns % 2 == 0, lambda r: (r + x / r) / 2, lambda r: r.clone(), (root,)), turns + 1

    def going(root, turns):
        return ((root * root - x).abs().max() > 1e-3) & (turns < most)

    return torch.while_loop(going, step, (x.clone(), torch.tensor(0)))


@pytest.mark.usefixtures("no_grad")
def test_a_while_loop_with_a_branch_in_it(plans):
    fast, x = compiled(newton), torch.rand(20) * 50
    for most in map(torch.tensor, (0, 3, 100)):
        root, turns = x, torch.tensor(0)
        while (root * root - x).abs().max() > 1e-3 and turns < most:
            root, turns = root if turns % 2 else (root + x / root) / 2, turns + 1
        assert_close(fast(x, most), (root, turns))
    assert len(plans) == 1


@slow
@pytest.mark.usefixtures("no_grad")
def test_a_scan_of_symbolic_length(plans):
    fast = compiled(lambda x, w: scan(lambda h, y: (h @ w + y, h * 2), x[0] * 0, x, reverse=True), dynamic=True)
    for length in (7, 40):
        x, w, h, every = torch.randn(length, 3, 4), torch.randn(4, 4) / 4, torch.zeros(3, 4), []
        for y in x.flip(0):
            h, every = h @ w + y, [h * 2, *every]
        assert_close(fast(x, w), (h, torch.stack(every)))
    assert len(plans) == 1
