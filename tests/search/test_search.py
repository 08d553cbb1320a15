"""The search from end to end: what it shares, what it reports, and what it does with candidates that fail."""

import gc
import itertools
import logging
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from extraction import trace
from processes import in_new_process

import satura
from satura.cli import main
from satura.compiler import pipeline
from satura.egraph import saturate
from satura.errors import ToolchainError
from satura.options import Options
from satura.runtime.toolchain import build
from satura.search import backends
from satura.search.cache import store
from satura.search.graph import regions, rewriting, searchers
from satura.search.measured import checker, tuner
from satura.targets.host import host

NUMBERS = np.random.default_rng(0)
X, Y = NUMBERS.standard_normal((2, 200, 200), np.float32)
FAULTS = {
    "crashed": "__builtin_trap();",
    "ran out of time": "for (volatile int spin = 1; spin;);",
    "gave a wrong answer": "return 0;",
}


def compiled(function, *arrays):
    graph, _ = trace(function, *arrays)
    return pipeline.compile_graph(graph, Options(budget=0))


def sabotaged(builder, faults):
    """A stand-in for a function that builds a binary, whose kernels begin with each of `faults` in turn."""
    faults = iter(faults)

    def building(*args):
        binary = builder(*args)
        source = binary.source.text.replace("int faults = 0;", f"int faults = 0; {next(faults)}")
        return replace(binary, code=build(source).read_bytes())

    return building


@pytest.mark.parametrize("why", FAULTS)
def test_a_candidate_that_fails_is_dropped_and_the_search_goes_on(monkeypatch, why):
    monkeypatch.setattr(
        checker, "build_binary", sabotaged(backends.build_binary, itertools.chain([FAULTS[why]], itertools.repeat("")))
    )
    monkeypatch.setattr(checker, "_HANG_SECONDS", 2.0)
    monkeypatch.setattr(tuner, "_IDLE_CANDIDATES", 4)
    fast = satura.compile(lambda x, y: x @ y, X, Y, budget=60)
    np.testing.assert_allclose(fast(X, Y), X @ Y, atol=1e-3)
    assert int(re.search(rf"(\d+) timed, 1 {why}", fast.explain())[1]) >= 2


@pytest.mark.parametrize("why", ["crashed", "gave a wrong answer"])
def test_the_models_own_pick_is_replaced_if_it_fails(monkeypatch, why):
    monkeypatch.setattr(regions, "build_binary", sabotaged(backends.build_binary, [FAULTS[why]]))
    monkeypatch.setattr(tuner, "_IDLE_CANDIDATES", 4)
    fast = satura.compile(lambda x, y: x @ y, X, Y, budget=60)
    np.testing.assert_allclose(fast(X, Y), X @ Y, atol=1e-3)
    assert f"1 {why}" in fast.explain()


def test_a_warning_tells_if_no_candidate_passes(monkeypatch):
    for module in (regions, checker):
        monkeypatch.setattr(module, "build_binary", sabotaged(backends.build_binary, itertools.repeat("return 0;")))
    monkeypatch.setattr(tuner, "_IDLE_CANDIDATES", 4)
    with pytest.warns(RuntimeWarning, match="passed its check"):
        satura.compile(lambda x, y: x @ y, X, Y, budget=60)


def test_no_budget_starts_no_worker(monkeypatch):
    monkeypatch.delattr(checker, "Worker")
    explanation = satura.compile(lambda x, y: x @ y, X, Y, budget=0).explain()
    assert "0 timed" in explanation
    assert "not measured" in explanation


def test_explain_gives_the_loops_the_rules_and_both_times(monkeypatch):
    monkeypatch.setattr(tuner, "_IDLE_CANDIDATES", 4)
    thin, wide = np.tile(X[:, :4], (8, 1)), np.tile(Y, (8, 1))
    text = satura.compile(lambda a, b, c: (a @ b.T) @ c, thin, thin, wide, budget=60).explain()
    assert re.search(r"algebra: +exchange, hoist", text)
    assert re.search(r"predicted [\d.]+ .s, measured [\d.]+ .s", text)
    assert re.search(r"= sum<\w>\(.* \* .*\) +# ", text)


def test_compiling_does_not_flood_the_log(caplog):
    caplog.set_level(logging.INFO)
    satura.compile(lambda x: x.sum(0), X, budget=0)
    assert not [record for record in caplog.records if record.name.startswith("egglog")]


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(ToolchainError, match=r"C compiler.*no-such-cc"):
        satura.compile(lambda x: x + 1, X)


def test_views_and_pointwise_chains_are_one_kernel():
    result = compiled(lambda x: x.reshape(4, 50, 200).permute(2, 0, 1).gelu().exp().cos(), X)
    assert (len(result.plan.calls), result.plan.arena) == (1, 0)


def layers(count):
    weights = NUMBERS.standard_normal((count, 2, 200, 200), np.float32) / 15

    def function(x):
        for first, second in weights:
            x = x + (x.layer_norm() @ first).relu() @ second
        return x

    return function


def test_a_repeated_layer_is_searched_once_and_reuses_its_memory():
    shallow, deep = compiled(layers(3), X), compiled(layers(12), X)
    assert len(deep.summary.uses) == 4 * len(shallow.summary.uses)
    assert deep.summary.sources == shallow.summary.sources
    assert deep.plan.arena == shallow.plan.arena


def test_a_tensor_that_dies_is_overwritten_in_place():
    def function(x):
        for _ in range(200):  # Too long for one expression, so it is cut several times.
            x = x.sin()
        return x

    result = compiled(function, X)
    assert len(result.plan.calls) > 2
    assert result.plan.arena == X.nbytes
    (found,) = result.bind({}).run([X.ctypes.data])
    expected = X
    for _ in range(200):
        expected = np.sin(expected)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_long_sum_is_split_among_cores_and_stays_accurate():
    x = np.full(10_000_019, 0.1, np.float32)
    result = compiled(lambda x: x.sum(), x)
    assert result.plan.calls[0].tasks > 1 or result.summary.device.cores == 1
    np.testing.assert_allclose(result.bind({}).run([x.ctypes.data])[0], x.sum(dtype=np.float64), rtol=1e-5)


def test_the_command_line_names_a_bad_option(capsys):
    assert main(["demo", "--budget", "-1"]) == 1
    assert "budget must be" in capsys.readouterr().err


@pytest.mark.slow
def test_the_demo(capsys):
    assert main(["demo", "--budget", "0"]) == 0
    printed = capsys.readouterr().out
    assert "stream " in printed
    assert "eager PyTorch" in printed


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_timing_is_spoilt_by_the_watched_program_and_not_by_its_own_work(is_busy):
    script = """if True:
        import os, time
        from satura.search.measured import load
        load.watch(os.getppid())
        with load.undisturbed():
            end = time.process_time() + 0.5
            while time.process_time() < end:
                pass
    """
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as timing:
        while is_busy and timing.poll() is None:
            pass
        errors = timing.communicate()[1]
    assert (timing.returncode, "BusyError" in errors) == (int(is_busy), is_busy)


def several_regions(x):
    for width in (24, 40, 56):
        x = (x @ np.ones((x.shape[1], width), np.float32)).tanh().cumsum(0)
    return x


@pytest.mark.parametrize("dies", [False, True])
def test_workers_find_the_programs_that_one_process_would(dies, monkeypatch):
    x, called, call = np.ones((48, 32), np.float32), [], searchers.Worker.call
    alone = satura.compile(several_regions, x, budget=0).explain()
    store.clear()

    def counted(self, method, *args, **options):
        called.append(method)
        return call(self, "absent" if dies and method == "search" else method, *args, **options)

    monkeypatch.setattr(searchers, "_ALONE_SECONDS", -1)
    monkeypatch.setattr(searchers, "host", lambda: replace(host(), cores=3))
    monkeypatch.setattr(searchers.Worker, "call", counted)
    assert satura.compile(several_regions, x, budget=0).explain() == alone
    assert "search" in called


def test_regions_that_differ_only_in_size_share_an_e_graph(monkeypatch):
    def compiled(rows, depth, columns):
        a, b = np.random.default_rng(0).standard_normal((2, 300, 300), np.float32)
        a, b = a[:rows, :depth].copy(), b[:depth, :columns].copy()
        np.testing.assert_allclose(satura.compile(lambda a, b: a @ b, a, b, budget=0)(a, b), a @ b, atol=1e-3)

    compiled(40, 200, 30)
    monkeypatch.delattr(saturate, "_egraph")
    compiled(17, 300, 90)


def test_the_regions_of_a_rejected_rewrite_are_not_built(monkeypatch):
    built, build = [], regions.build_binary
    monkeypatch.setattr(regions, "build_binary", lambda *args: built.append(args) or build(*args))
    monkeypatch.setattr(rewriting, "LEAST_GAIN", 1e-3)
    priced = []
    monkeypatch.setattr(rewriting.Rewriter, "_is_hopeful", lambda *_: True)
    monkeypatch.setattr(rewriting.Rewriter, "_may_pay", lambda *args: priced.append(args) or True)
    x, a, b = np.random.default_rng(0).standard_normal((3, 160, 160), np.float32)
    distinct = re.search(r"(\d+) distinct", satura.compile(lambda x: (x @ a, x @ b), x, budget=0).explain())[1]
    assert priced
    assert len(built) == int(distinct)


def test_a_worker_starts_without_the_slow_import_of_bfloat16():
    in_new_process("import sys, satura.search.graph.searchers; assert 'ml_dtypes' not in sys.modules")


def test_the_collector_is_left_as_it_was():
    before = gc.get_threshold(), gc.isenabled()
    satura.compile(lambda x: x + 1, np.ones(3, np.float32), budget=0)
    assert (gc.get_threshold(), gc.isenabled()) == before
