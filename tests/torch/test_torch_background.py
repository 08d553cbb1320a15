"""`background=True`: PyTorch answers until the plan is ready, and nothing that happens to the search reaches a call."""

import copy
import logging
import threading
import time

import psutil
import pytest
import torch
from processes import in_new_process
from torch import nn

import satura
from satura.compiler import background, pipeline
from satura.errors import OptionError
from satura.torch import variants
from satura.torch.piece import CompiledPiece


@pytest.fixture
def jobs(monkeypatch):
    """The jobs that are submitted. Each test has a scheduler of its own, whose process sees the test's cache."""
    made, submit = [], background.submit
    background._scheduler.cache_clear()
    monkeypatch.setattr(background, "submit", lambda *request: made.append(submit(*request)) or made[-1])
    monkeypatch.delattr(pipeline, "compile_graph")  # Nothing may be searched in this process.
    return made


@pytest.fixture
def runs(monkeypatch):
    """The compiled pieces that have been run."""
    ran, run = [], CompiledPiece.run
    monkeypatch.setattr(CompiledPiece, "run", lambda self, *args: ran.append(self) or run(self, *args))
    monkeypatch.setattr(variants, "direct_call", lambda *args: args[-1])  # A direct call would go round `run`.
    return ran


def compiled(function, dynamic=None, **options):
    return torch.compile(
        function, backend="satura", dynamic=dynamic, options={"background": True, "budget": 0} | options
    )


def wait(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def finish(jobs):
    wait(lambda: all(job.done for job in jobs))


def network():
    return nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 4))


def test_pytorch_answers_first_and_then_one_plan_serves_all_sizes(jobs, runs, no_grad, caplog):
    caplog.set_level(logging.INFO, "satura")
    model = network()
    fast, x, y = compiled(model, dynamic=True, freeze=True), torch.randn(5, 16), torch.randn(9, 16)
    torch.testing.assert_close(fast(x), model(x))
    assert (runs, caplog.text) == ([], "")
    torch.testing.assert_close(fast(y), model(y))
    finish(jobs)
    runs.clear()
    for given in (x, y, torch.randn(33, 16)):
        torch.testing.assert_close(fast(given), model(given))
    assert (len(jobs), len(runs)) == (1, 3)
    assert "kernel 0" in caplog.text


@pytest.mark.slow
def test_training_and_state_go_on_across_the_change(jobs, runs):
    model = nn.Sequential(network(), nn.BatchNorm1d(4))
    reference, fast = copy.deepcopy(model), compiled(model)
    for _ in range(2):
        x = torch.randn(6, 16)
        for each in (fast, reference):
            each(x).sin().sum().backward()
        finish(jobs)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    grads = [[p.grad for p in each.parameters()] for each in (model, reference)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
    assert len({id(piece.compiled) for piece in runs}) == len(jobs) >= 2


def test_a_failure_is_one_warning_even_under_strict(jobs, runs, monkeypatch):
    monkeypatch.setenv("CC", "false")
    fast, x = compiled(lambda x: x.exp() + 1, strict=True), torch.randn(7)
    fast(x)
    finish(jobs)
    with pytest.warns(UserWarning, match="a graph in the background.*ToolchainError") as said:
        results = [fast(x), fast(x)]
    torch.testing.assert_close(results, [x.exp() + 1] * 2)
    assert ([warning.filename for warning in said], runs) == ([__file__], [])


@pytest.mark.slow
def test_nothing_is_timed_while_the_program_is_busy(jobs, runs, no_grad):
    stop = threading.Event()

    def spin():
        while not stop.is_set():
            sum(range(1000))

    def timed():
        torch.testing.assert_close(fast(x), model(x))
        return runs[-1].compiled.summary.reports[0].history.timed

    model, x = nn.Linear(200, 200), torch.randn(200, 200)
    fast, busy = compiled(model, budget=20, freeze=True), threading.Thread(target=spin)
    fast(x)
    busy.start()
    try:
        wait(lambda: jobs[0].compiled)
        time.sleep(2)
        assert timed() == 0
        assert not jobs[0].done
        assert 19 in {child.nice() for child in psutil.Process().children()}
    finally:
        stop.set()
        busy.join()
    finish(jobs)
    assert timed() > 0


@pytest.mark.slow
def test_the_program_ends_without_waiting_and_leaves_nothing(tmp_path):
    script = """import psutil, time, torch
 fast = torch.compile(lambda x: (x @ x).softmax(-1) @ x, backend="satura", options={"background": True, "budget": 900})
 fast(torch.randn(300, 300))
 while not (workers := [x.pid for x in psutil.Process().children() if x.nice() == 19]):
     time.sleep(0.05)
 print(*workers)"""
    workers = in_new_process(script, TMPDIR=str(tmp_path)).stdout.split()

    def is_gone(pid):
        return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

    wait(lambda: all(is_gone(int(pid)) for pid in workers) and not list(tmp_path.glob("satura-*")))
    assert workers


def test_only_torch_compile_takes_the_option():
    with pytest.raises(OptionError, match=r"only for torch\.compile"):
        satura.compile(network(), torch.ones(1, 16), background=True)


@pytest.mark.slow
def test_a_forked_child_gets_the_plan_that_its_parent_was_waiting_for():
    script = """import logging, os, time, torch
 said, x = [], torch.randn(9)
 logging.getLogger("satura").setLevel(logging.INFO)
 logging.getLogger("satura").addFilter(said.append)
 fast = torch.compile(lambda x: x.exp() + 1, backend="satura", options={"background": True, "budget": 0})
 fast(x)
 if (child := os.fork()) == 0:
     deadline = time.monotonic() + 120
     while not said and time.monotonic() < deadline:
         fast(x)
         time.sleep(0.05)
     os._exit(not (said and torch.allclose(fast(x), x.exp() + 1)))
 assert os.waitpid(child, 0)[1] == 0"""
    in_new_process(script)
