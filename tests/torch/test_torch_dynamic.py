"""One plan for every size, and state that is updated in place, against eager PyTorch."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.export import Dim

import satura
from satura.compiler import pipeline
from satura.errors import ShapeError, UnsupportedError
from satura.ir.graph.nodes import Scatter

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def graphs(monkeypatch):
    """Each that the core is asked to compile."""
    found, compile_graph = [], pipeline.compile_graph
    monkeypatch.setattr(pipeline, "compile_graph", lambda *args: found.append(args[0]) or compile_graph(*args))
    return found


def compiled(fn, dynamic=True, **options):
    options = {"budget": 0, "strict": True} | options
    return torch.compile(fn, backend="satura", fullgraph=True, dynamic=dynamic, options=options)


def agree(fast, fn, *args):
    theirs = copy.deepcopy(args)
    torch.testing.assert_close([fast(*args), args], [fn(*theirs), theirs], rtol=1e-4, atol=1e-5)


class Function(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.qkv = nn.Embedding(64, 8), nn.Linear(8, 24)

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = self.qkv(x + self.places(torch.arange(length))).view(batch, length, 3, 2, 4).permute(2, 0, 3, 1, 4)
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(batch, length, 8)
        return seen.mean(1), seen[:, -1]


def test_one_plan_serves_every_batch_and_length(graphs):
    model = Attention()
    fast = compiled(model, freeze=True)
    for batch, length in [(3, 20), (2, 2), (5, 64), (3, 20), (4, 7)]:
        agree(fast, model, torch.randn(batch, length, 8))
    assert len(graphs) == 1


def test_sizes_that_dynamo_finds_to_vary_compile_once_more(graphs):
    def fn(x):
        return F.mish(x[1:]) / x.shape[0], x.shape[0] * 2

    fast = compiled(fn, dynamic=None)
    for rows in (4, 5, 9, 30):
        agree(fast, fn, torch.randn(rows, 3))
    assert len(graphs) == 2


def test_another_plan_is_compiled_only_when_a_guard_fails(graphs):
    def fn(x):
        return x.exp()[:6] * 2

    fast = compiled(fn)
    for rows in (9, 7, 3, 20, 4):
        agree(fast, fn, torch.randn(rows))
    assert len(graphs) == 2


def test_a_size_that_enters_as_a_float_is_pinned(graphs):
    def fn(x):
        return F.scaled_dot_product_attention(x, x, x)

    fast = compiled(fn)
    for shape in [(5, 4), (7, 4), (7, 6), (3, 4)]:
        agree(fast, fn, torch.randn(shape))
    assert [graph.inputs[0].shape[1] for graph in graphs] == [4, 6]


def test_strided_inputs_and_results_that_are_views():
    def fn(x):
        y = x * 2
        return y.T, y[1:, -1], x[1]

    fast = compiled(fn)
    for rows, start in [(5, 2), (8, 3)]:
        agree(fast, fn, torch.randn(rows, 3 * rows)[:, start::2])


def test_an_exported_program_keeps_its_dynamic_dims_through_a_file(graphs, tmp_path):
    model, dims = Attention(), [{0: Dim("batch"), 1: Dim("length", max=64)}]
    fast = satura.compile(torch.export.export(model, (torch.randn(3, 20, 8),), dynamic_shapes=dims), budget=0)
    fast.save(tmp_path / "plan")
    for run in (fast, satura.load(tmp_path / "plan")):
        for batch, length in [(1, 1), (1, 64), (6, 9)]:
            agree(run, model, torch.randn(batch, length, 8))
        with pytest.raises(ShapeError, match="64"):
            run(torch.randn(2, 65, 8))
    assert len(graphs) == 1
    agree(fast, model, torch.randn(0, 3, 8))


def test_what_an_export_assumed_of_its_sizes_is_checked(tmp_path):
    model = Function(lambda x: x + 1 if x.shape[0] % 3 else x - 1)
    fast = satura.compile(torch.export.export(model, (torch.randn(4),), dynamic_shapes=[{0: Dim.AUTO}]), budget=0)
    fast.save(tmp_path / "plan")
    for run in (fast, satura.load(tmp_path / "plan")):
        agree(run, model, torch.randn(8))
        with pytest.raises(ShapeError):
            run(torch.randn(9))


def test_a_size_may_be_derived_from_a_symbol(graphs, tmp_path):
    model, dims = Function(lambda x: x[1:].view(-1, 2).sum(1)), [{0: 2 * Dim("pairs", min=2, max=99) + 1}]
    fast = satura.compile(torch.export.export(model, (torch.randn(9),), dynamic_shapes=dims), budget=0)
    fast.save(tmp_path / "plan")
    for run in (fast, satura.load(tmp_path / "plan")):
        agree(run, model, torch.randn(15))
        with pytest.raises(ShapeError):
            run(torch.randn(14))
    assert len(graphs) == 1


def by_index_copy(cache, new, at, _):
    cache.index_copy_(2, at, new.expand(2, -1, -1, -1))


def by_index_put(cache, new, at, _):
    cache[1][:, at] = new


def by_slice(cache, new, _, start):
    cache[0, :, start : start + new.shape[1]] = new
    cache[1, 1:][:, -1] = 7


@pytest.mark.parametrize("write", [by_index_copy, by_index_put, by_slice])
def test_a_cache_is_updated_in_place(write, graphs):
    def step(cache, *args):
        write(cache, *args)
        return cache.sum((0, 1, 3))

    fast, cache = compiled(step), torch.randn(2, 4, 50, 6)
    for start, count in [(7, 3), (10, 5), (20, 2)]:
        version = cache._version
        agree(fast, step, cache, torch.randn(4, count, 6), torch.arange(start, start + count), start)
        assert cache._version > version
    [graph] = graphs
    [(output, position)] = graph.updates
    written = graph.outputs[output]
    while isinstance(written, Scatter):
        written = written.x
    assert written is graph.inputs[position]


def test_an_index_outside_a_slice_raises_though_it_is_inside_the_tensor():
    def fn(x, at):
        x[:3].index_fill_(0, at, 1.0)

    fast = compiled(fn, dynamic=False)
    agree(fast, fn, torch.zeros(20), torch.tensor([-1]))
    with pytest.raises(IndexError):
        fast(torch.zeros(20), torch.tensor([3]))


def test_a_buffer_of_an_exported_module_is_updated_in_place(graphs):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(9, 4))

        def forward(self, x, at):
            self.rows.index_copy_(0, at, x)
            return self.rows.sum(0)

    model, twin, count = Cache(), Cache(), Dim("count", max=9)
    exported = torch.export.export(model, (torch.randn(2, 4), torch.arange(2)), dynamic_shapes=[{0: count}] * 2)
    fast = satura.compile(exported, budget=0, strict=True)
    for at in ([3], [0, 8, 2]):
        x = torch.randn(len(at), 4)
        np.testing.assert_allclose(fast(x.numpy(), np.array(at)), twin(x, torch.tensor(at)), rtol=1e-5)
    torch.testing.assert_close(model.rows, twin.rows)
    assert [len(graph.updates) for graph in graphs] == [1]
    with pytest.raises(UnsupportedError, match="overlaps"):
        fast(model.rows[:2], torch.arange(2))
