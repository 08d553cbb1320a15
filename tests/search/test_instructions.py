"""The self-test of matrix instructions. An emulator stands in for the user's GPU."""

from dataclasses import replace

import numpy as np
import pytest
from extraction import trace

from satura.ir.tiles.gpu.instructions import APPLE, INSTRUCTIONS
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
        device = with_proven_instructions(with_only("bf16", "tf32", "tf32 by warpgroups"), graph)
    assert device.gpu.matrix == ("bf16", "tf32")
    instructions._verdicts.clear()
    built.clear()
    assert with_proven_instructions(device, graph) == device
    assert not built
