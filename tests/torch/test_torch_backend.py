"""`torch.compile(backend="satura")` from end to end: it must behave as eager PyTorch does."""

import gc
import logging
import warnings

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from satura.compiler import pipeline
from satura.errors import OptionError, UnsupportedError
from satura.torch.ceding import BUDGET_SHARE

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def compilations(monkeypatch):
    """The graph and options of each call of the core."""
    calls, compile_graph = [], pipeline.compile_graph
    monkeypatch.setattr(pipeline, "compile_graph", lambda *args: calls.append(args[:2]) or compile_graph(*args))
    return calls


def compiled(fn, dynamic=False, **options):
    options = {"budget": 0, "strict": True} | options
    return torch.compile(fn, backend="satura", fullgraph=True, dynamic=dynamic, options=options)


def observed(fn, make_args):
    torch.manual_seed(1)
    args = make_args()
    tensors = [x for x in tree_leaves([fn(*args), args]) if isinstance(x, torch.Tensor)]
    return tensors, [[x.untyped_storage()._cdata == y.untyped_storage()._cdata for y in tensors] for x in tensors]


def agree(fn, make_args, fast=None):
    """Values, dtypes, strides and shared storage, of the results and of the arguments afterwards."""
    (got, got_sharing), (want, want_sharing) = observed(fast or compiled(fn), make_args), observed(fn, make_args)
    torch.testing.assert_close(got, want, check_stride=True, rtol=1e-4, atol=1e-5)
    assert got_sharing == want_sharing


def recorded(fn):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fn()
    return [str(warning.message) for warning in caught if "Satura" in str(warning.message)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(5, 3, 4).permute(2, 0, 1),
        lambda: torch.randn(4, 7, 9)[1:, ::2, 2:5],
        lambda: torch.randn(5, 1).expand(2, 5, 3),
        lambda: torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        lambda: torch.randn(3, 4).bfloat16().T,
        lambda: torch.randn(0, 3),
    ],
)
def test_strides(make):
    agree(lambda x: (x * 2, x.clone(), x.flatten() + 1), lambda: [make()])


def test_results_alias_each_other_and_the_arguments_as_in_eager():
    def fn(x):
        y = x + 1
        return y, y.T, y[1:, ::2], x[1], x * 1, x * 1, (x - 1)[:, ::2], (x * 3).T, x, 7

    agree(fn, lambda: [torch.randn(5, 4)[1:]])


def test_writes_to_arguments():
    def fn(x, y):
        y[1:] = y[:-1] + x[0]
        x.mul_(2)
        return x.T, y.sum(0)

    agree(fn, lambda: [torch.randn(3, 8)[:, ::2], torch.randn(5, 4)])


def test_written_arguments_may_overlap_differently_in_each_call():
    def fn(x, y):
        x.add_(1)
        return x * y

    def windows(shift):
        pool = torch.randn(12)
        return [pool[:6], torch.randn(6) if shift is None else pool[shift : shift + 6]]

    for order in ([None, 2, 3], [2, 3, None]):
        torch.compiler.reset()
        fast = compiled(fn)
        for shift in order:
            agree(fn, lambda shift=shift: windows(shift), fast)


def test_as_strided_counts_its_offset_from_the_start_of_the_storage():
    def fn(x):
        return x.as_strided((2,), (1,), 3) + 1

    fast = compiled(fn, strict=False)
    for start in (0, 2):
        recorded(lambda start=start: agree(fn, lambda: [torch.randn(9)[start : start + 6]], fast))


def test_a_held_result_is_not_overwritten():
    fast = compiled(lambda x: x + 1)
    results = [fast(torch.full((64,), float(n))) for n in range(3)]
    assert [result[0].item() for result in results] == [1, 2, 3]


def airy(x):
    y = x.exp().T
    return torch.special.airy_ai(y).sum(0) + torch.special.airy_ai(y.T)[:, 0], y


def test_an_unsupported_op_runs_in_pytorch_with_one_warning(compilations):
    fast = compiled(airy, strict=False, dynamic=True, budget=0.01)
    [warning] = recorded(lambda: [agree(airy, lambda n=n: [torch.randn(n, 5)], fast) for n in (3, 3, 4)])
    assert "aten.special_airy_ai" in warning
    assert sum(options.budget for _, options in compilations) == pytest.approx(0.01 * (1 - BUDGET_SHARE))


@pytest.mark.parametrize(
    ("fn", "x", "cause"),
    [
        (airy, torch.ones(2, 2), "aten.special_airy_ai"),
        (lambda x: x * 2, torch.ones(2, dtype=torch.complex64), "complex64"),
        (lambda x: x * 2, torch.ones(2, device="meta"), "device meta"),
        (lambda x: x + torch.rand(2), torch.ones(2), "aten.rand"),
    ],
)
def test_strict_names_what_is_unsupported(fn, x, cause):
    with pytest.raises(UnsupportedError, match=cause):
        compiled(fn)(x)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x * 2).round().unique_consecutive().sum() + x,
        lambda x: F.dropout(x + 1, 0.5) + torch.rand_like(x),
        lambda x: torch.fft.rfft(x + 1).abs() * 2,
        lambda x: (x + 1).tensor_split((x[:1] > 0).long()),
        lambda x: torch.ones((x > 0).sum().item()) * 2,
        lambda x: torch.cond(x.sum() > 0, lambda y: torch.fft.fft(y).abs(), torch.cos, (x + 1,)) * 2,
    ],
)
def test_what_only_pytorch_can_run(fn):
    assert recorded(lambda: agree(fn, lambda: [torch.randn(6)], compiled(fn, strict=False)))


def test_dropout_has_the_masks_of_eager():
    def fn(x):
        y = F.dropout(x.exp().mT, 0.3)
        return F.dropout(y, 0.5) - F.dropout(y, 0.5), F.dropout1d(x), F.dropout(x, 1.0), F.dropout(x, training=False)

    agree(fn, lambda: [torch.randn(3, 4, 5)])


def test_decompositions_serve_a_graph_that_writes_to_its_argument():
    agree(lambda x: x.mul_(F.mish(x)).unsafe_split(2), lambda: [torch.randn(5)])


def test_an_op_with_an_effect():
    fast = compiled(lambda x: torch.linalg.inv(x + 1) * 2, strict=False)
    assert recorded(lambda: agree(lambda x: torch.linalg.inv(x + 1) * 2, lambda: [torch.eye(3)], fast))
    with pytest.raises(torch.linalg.LinAlgError):
        fast(-torch.ones(3, 3))


@pytest.mark.parametrize(("options", "cause"), [({"buget": 1}, "buget"), ({"budget": -1}, "budget")])
def test_bad_options(options, cause):
    with pytest.raises(OptionError, match=cause):
        compiled(lambda x: x + 1, **options)(torch.ones(2))


def test_an_index_out_of_range_raises():
    fast = compiled(lambda x, i: x[i])
    assert fast(torch.arange(4.0), torch.tensor([-1])).item() == 3
    with pytest.raises(IndexError):
        fast(torch.arange(4.0), torch.tensor([4]))


def test_assertions_are_kept(compilations):
    fast = compiled(lambda i: F.one_hot(i + 1, 3) * 2)
    assert fast(torch.tensor([1])).tolist() == [[0, 0, 2]]
    assert len(compilations) == 1
    with pytest.raises(RuntimeError, match="one_hot"):
        fast(torch.tensor([2]))


def test_sizes_and_floats_may_change_without_a_compile(compilations):
    def fn(x, scale):
        return x.reshape(-1)[1:] * scale + x.shape[0], x.shape[1] * 2

    fast = compiled(fn, dynamic=True)
    for rows, scale in [(3, 0.5), (5, 0.5), (3, 0.7)]:
        agree(fn, lambda rows=rows, scale=scale: [torch.randn(rows, 4), scale], fast)
    assert len(compilations) == 1


def test_frozen_weights_follow_the_module(compilations):
    first, second, x = (*(nn.Sequential(nn.Linear(4, 3)) for _ in range(2)), torch.randn(2, 4))
    fast = [compiled(module, freeze=True) for module in (first, second)]
    changes = [
        lambda: None,
        lambda: first[0].weight.mul_(2),
        lambda: second.load_state_dict(first.state_dict()),
        lambda: setattr(first[0].bias, "data", torch.randn(3)),
        lambda: setattr(first[0], "weight", nn.Parameter(torch.randn(3, 4))),
    ]
    for change in changes:
        change()
        torch.testing.assert_close([run(x) for run in fast], [first(x), second(x)])
    [(graph, _)] = compilations
    assert sorted(node.frozen for node in graph.inputs) == [False, True, True]


def test_a_dead_module_is_not_kept_alive():
    modules = [nn.Sequential(nn.Linear(4, 3)) for _ in range(2)]
    for n in range(2):
        compiled(modules[n], freeze=True)(torch.randn(2, 4))
    storage = StorageWeakRef(modules.pop()[0].weight.untyped_storage())
    gc.collect()
    assert storage.expired()


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x
        return self.total * torch.tensor([1.0, 2, 3])


def test_a_buffer_that_is_written_is_not_frozen():
    fast = compiled(Counter(), freeze=True)
    assert [fast(torch.ones(3)).tolist() for _ in range(2)] == [[1, 2, 3], [2, 4, 6]]


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        module, x = nn.Sequential(nn.Linear(4, 3)), torch.randn(2, 4)
        fast = compiled(module, freeze=True)
        for _ in range(2):
            torch.testing.assert_close(fast(x), module(x))
            module[0].weight.mul_(2)


def test_autocast():
    def fn(x):
        return F.scaled_dot_product_attention(x, x, x) @ x.mT

    x = torch.randn(1, 2, 3, 4)
    with torch.autocast("cpu"):
        torch.testing.assert_close(compiled(fn)(x), fn(x), rtol=3e-2, atol=3e-2)


def test_a_transformer_layer():
    layer = nn.TransformerEncoderLayer(16, 2, 24, activation="gelu", batch_first=True).eval()
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    agree(lambda x: layer(x, mask).contiguous(), lambda: [torch.randn(2, 5, 16)])


def test_the_explanation_is_logged(caplog):
    with caplog.at_level(logging.INFO, "satura"):
        compiled(lambda x: x.exp())(torch.ones(4))
    assert "exp" in caplog.text


def test_only_frames_of_other_back_ends_keep_dynamos_profiler_range():
    def ranges(fn):
        fn(torch.ones(3))
        with torch.profiler.profile() as profile:
            fn(torch.ones(3))
        return {event.name for event in profile.events()}

    assert "Pregraph bytecode" not in ranges(compiled(lambda x: x + 1))
    assert "Pregraph bytecode" in ranges(torch.compile(lambda x: x + 2, backend="eager"))
