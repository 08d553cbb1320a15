"""The self-test of matrix instructions. An emulator stands in for the user's GPU."""

from dataclasses import replace

import numpy as np
import pytest
from extraction import trace

import satura
from satura.compiler.pipeline import compile_graph
from satura.ir.tiles.gpu.instructions import APPLE, INSTRUCTIONS
from satura.options import Options
from satura.runtime.gpu.devices import describe
from satura.search import backends
from satura.search.measured import instructions
from satura.search.measured.instructions import fault_of, with_proven_instructions


def with_only(*names):
    device = describe("metal:emulated" if INSTRUCTIONS[names[0]].fragment is APPLE else "cuda:emulated")
    return replace(device, gpu=replace(device.gpu, matrix=names))


@pytest.mark.slow
@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_each_row_passes(name):
    assert fault_of(name, with_only(name)) == ""


@pytest.mark.slow
def test_a_row_that_computes_something_else_is_dropped_and_a_pass_is_remembered(monkeypatch, tmp_path):
    build, built = backends.build_for, []

    def with_swapped_rows(device, source, timeout):
        built.append(source)
        return build(device, source.replace("describe_matrix<128", "describe_matrix<64"), timeout)

    monkeypatch.setenv("SATURA_CACHE", str(tmp_path))
    monkeypatch.setattr(backends, "build_for", with_swapped_rows)
    monkeypatch.setattr(instructions, "can_be_timed", lambda _: True)
    monkeypatch.setattr(instructions, "_verdicts", {})
    graph, _ = trace(lambda x: x @ x, np.ones((4, 4), np.float32))
    with pytest.warns(RuntimeWarning, match="'tf32 by warpgroups' failed its test"):
        device = with_proven_instructions(with_only("bf16", "tf32", "tf32 by warpgroups"), graph, lossy=False)
    assert device.gpu.matrix == ("bf16", "tf32")
    instructions._verdicts.clear()
    built.clear()
    assert with_proven_instructions(device, graph, lossy=False) == device
    assert not built


def test_a_compilation_tests_the_rows_that_it_could_use_and_takes_only_those_that_pass(monkeypatch):
    tested = []
    monkeypatch.setattr(instructions, "can_be_timed", lambda _: True)
    monkeypatch.setattr(instructions, "_passes", lambda name, _: tested.append(name) or name == "tf32")
    graph, _ = trace(lambda x: x @ x.T, np.empty((2048, 2048), np.float32))
    assert "tf32" not in compile_graph(graph, Options(device="cuda:h100", budget=0)).explain()
    assert not tested
    text = compile_graph(graph, Options(device="cuda:h100", budget=0, tf32=True)).explain()
    assert ("tf32 matrices," in text, tested) == (True, ["tf32", "tf32 by warpgroups"])


@pytest.mark.parametrize(("tolerance", "rounds"), [(2e-3, True), pytest.param(1e-4, False, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_tolerance_admits_tf32_if_its_error_fits(tolerance, rounds, monkeypatch):
    small = replace(describe("cuda:emulated"), cores=1)  # A small product then takes as long as a large one would.
    monkeypatch.setattr("satura.compiler.pipeline.describe", lambda _: small)
    x = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    fast = satura.compile(lambda x, y: x @ y, x, x, device="cuda:emulated", budget=0, tolerance=tolerance)
    exact = x.astype(np.float64) @ x
    error = np.linalg.norm(fast(x, x) - exact) / np.linalg.norm(exact)
    assert ("tf32 matrices" in fast.explain(), error > 1e-5, error < tolerance) == (rounds, rounds, True)
