"""PyTorch runs the layers that it is timed as faster at. The clocks here are rigged, so no real speed decides."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import satura
from satura.compiler import pipeline
from satura.torch import ceding

pytestmark = pytest.mark.filterwarnings("error")
CEDED = "PyTorch runs aten.cumsum, since it is faster"


@pytest.fixture
def rig(monkeypatch, caplog):
    """Each kernel takes a second. PyTorch takes no time for a cumsum, and long for all else."""
    state = SimpleNamespace(call=[2.0, 1.0], budgets=[], timed=[])
    compile_graph, step, eager_seconds = pipeline.compile_graph, ceding._LayerClock.step, ceding._eager_seconds

    def unsearched(graph, options, examples):
        state.budgets.append(options.budget)
        return compile_graph(graph, replace(options, budget=0), examples)

    def slow_step(clock, *args):
        result = step(clock, *args)
        clock.seconds.update(dict.fromkeys(clock.seconds, 1))
        return result

    def rigged(nodes, specs, limit):
        state.timed.append(eager_seconds(nodes, specs, limit))
        return 0 if "cumsum" in str(nodes[0].target) else 100

    def in_turns(rivals, _):
        state.timed += [rival() for rival in rivals]
        return state.call

    monkeypatch.setattr(pipeline, "compile_graph", unsearched)
    monkeypatch.setattr(ceding._LayerClock, "step", slow_step)
    monkeypatch.setattr(ceding, "_eager_seconds", rigged)
    monkeypatch.setattr(ceding, "time_in_turns", in_turns)
    monkeypatch.setattr(ceding, "_CALL_MARGIN", 0.999)
    caplog.set_level(logging.DEBUG, "satura")
    yield state
    assert "could not time" not in caplog.text


class Program(nn.Module):
    def forward(self, x):
        return x.exp().cumsum(1).sum(0)


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        self.ops.add(str(op))
        return op(*args, **kwargs or {})


def cedes(**options):
    x = torch.randn(4, 64)
    fast = satura.compile(Program(), x, **{"budget": 1000} | options)
    with Seen() as seen:
        found = fast(x)
    torch.testing.assert_close(found, Program()(x))
    assert ("aten.cumsum.default" in seen.ops) == (CEDED in fast.explain())
    assert "aten.exp.default" not in seen.ops
    return CEDED in fast.explain()


def test_a_faster_op_is_ceded_within_the_budget_and_the_memo_remembers(rig):
    assert cedes()
    assert rig.budgets == [900, 0, 0]
    assert max(rig.timed) < float("inf")
    rig.timed.clear()
    assert cedes()
    assert cedes(budget=0)
    assert not cedes(strict=True)
    assert rig.budgets[-1] == 1000
    assert not rig.timed


def test_nothing_is_timed_without_a_budget(rig):
    assert not cedes(budget=0)
    assert not rig.timed


def test_the_whole_call_decides(rig):
    rig.call = [1.0, 2.0]
    assert not cedes()
    rig.timed.clear()
    assert not cedes()
    assert not rig.timed


def test_a_file_holds_saturas_own_code(rig, tmp_path):
    x = torch.randn(4, 64)
    fast = satura.compile(Program(), x, budget=1000)
    assert CEDED in fast.explain()
    fast.save(tmp_path / "program.satura")
    torch.testing.assert_close(satura.load(tmp_path / "program.satura")(x), Program()(x))


def test_a_trial_leaves_state_and_random_numbers_alone(rig, caplog):
    def program(x, state):
        state.add_(nn.functional.dropout(x.cumsum(1)[:, ::2], 0.5).sum(0))
        return state * 2

    x, results = torch.randn(4, 64), []
    for fn in (program, torch.compile(program, backend="satura", options={"budget": 1000})):
        torch.manual_seed(1)
        results.append((fn(x, state := torch.zeros(32)), state, torch.rand(3)))
    torch.testing.assert_close(*results)
    assert CEDED in caplog.text


def test_an_op_of_the_user_is_not_run_for_a_trial(rig):
    calls = []

    @torch.library.custom_op("ceding::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x.clone()

    counted.register_fake(torch.empty_like)
    fast = torch.compile(lambda x: counted(x.cumsum(1)), backend="satura", options={"budget": 1000})
    with pytest.warns(UserWarning, match="ceding.counted"):
        fast(torch.randn(4, 64))
    assert len(calls) == 1
