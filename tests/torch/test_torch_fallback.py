"""Without `strict`, PyTorch runs whatever fails to compile, and the user is told once."""

import copy
import inspect
import warnings
from functools import partial

import pytest
import torch
from torch import nn

from satura.compiler import pipeline
from satura.errors import DeviceError, ToolchainError, UnsupportedError
from satura.frontends.torch.table import RULES
from satura.torch import backend, runner

pytestmark = pytest.mark.filterwarnings("error:Satura failed")


def compiled(fn, **options):
    return torch.compile(fn, backend="satura", options={"budget": 0} | options)


def program(x, state):
    y = x.exp().T
    state.add_(y.sum(0))
    return y.tanh() + 1, y[1:]


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def warning_of(fast):
    """Runs it twice against eager, and gives its only warning."""
    x, ours, theirs = torch.randn(3, 4), torch.zeros(3), torch.zeros(3)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            torch.testing.assert_close([fast(x, ours), ours], [program(x, theirs), theirs])
    [warning] = [x for x in caught if "Satura" in str(x.message)]
    assert warning.filename == __file__
    return warning


def test_a_rule_that_fails_leaves_only_its_op_to_pytorch(monkeypatch):
    monkeypatch.setitem(RULES, "aten::tanh.default", raising(KeyError("lost")))
    warning = warning_of(compiled(program))
    assert "aten.tanh.default (KeyError: 'lost')" in str(warning.message)
    assert warning.lineno == inspect.getsourcelines(program)[1] + 3


@pytest.mark.parametrize(
    ("module", "stage", "error"),
    [
        (backend, "with_substitutes", TypeError("lost")),
        (runner, "partition", AssertionError("lost")),
        (pipeline, "compile_graph", RecursionError("lost")),
        (pipeline, "compile_graph", ToolchainError("lost")),
    ],
)
def test_a_stage_that_fails(monkeypatch, module, stage, error):
    monkeypatch.setattr(module, stage, raising(error))
    assert "lost" in str(warning_of(compiled(program)).message)
    with pytest.raises((type(error), UnsupportedError), match="lost"):
        compiled(program, strict=True)(torch.ones(3, 4), torch.ones(3))


def test_what_the_user_must_mend_is_raised(monkeypatch):
    monkeypatch.setenv("CC", "false")
    for error in (DeviceError, ToolchainError):
        monkeypatch.setattr(pipeline, "compile_graph", raising(error("absent")))
        with pytest.raises(error, match="absent"):
            compiled(torch.exp)(torch.ones(3))


def written_early(x, y):
    x.mul_(2)
    return torch.special.airy_ai(y + 1)


def written_from_a_view(x, y):
    old = y.T
    top = torch.special.airy_ai(old)
    x.copy_(old)
    y.add_(old.flip(0) + top)


@pytest.mark.parametrize("fn", [written_early, written_from_a_view])
@pytest.mark.filterwarnings("ignore:Satura cannot")
def test_writes_around_an_op_that_pytorch_runs(fn):
    ours = [torch.randn(40, 40) for _ in range(2)]
    theirs = copy.deepcopy(ours)
    torch.testing.assert_close([compiled(fn)(*ours), ours], [fn(*theirs), theirs])


OPTIMISERS = "Adadelta Adagrad Adam AdamW Adamax ASGD NAdam RAdam RMSprop Rprop SGD"


@pytest.mark.slow
@pytest.mark.parametrize(("foreach", "rate"), [(False, torch.tensor), (True, float)])
@pytest.mark.parametrize("name", OPTIMISERS.split())
def test_an_optimisers_step(name, foreach, rate):
    def train(wrap):
        weight = nn.Parameter(torch.linspace(-1, 1, 6).reshape(2, 3))
        optimiser = getattr(torch.optim, name)([weight], lr=rate(0.1), foreach=foreach)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimiser, 0.5)
        step = wrap(optimiser.step)
        for _ in range(3):
            weight.grad = weight.detach().cos()
            step()
            schedule.step()
        return weight

    torch.testing.assert_close(train(partial(compiled, strict=True)), train(lambda step: step), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_autograd_that_is_compiled():
    def backward(x):
        (x.sin() * x).sum().backward()

    x = torch.randn(5, requires_grad=True)
    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled(backward)(x)
    torch.testing.assert_close(x.grad, x.cos() * x + x.sin())
