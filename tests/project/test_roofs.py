"""The probe of the bandwidth, and the benchmarks' shares of a roof."""

import importlib
import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from satura.runtime.cpu import roofs
from satura.runtime.toolchain import FLAGS, INCLUDE, require_compiler
from satura.targets.host import host


def test_each_reader_reads_every_vector_of_its_piece_and_no_other():
    lanes, piece = host().lanes, 2048
    block = np.zeros((2, piece // 4 // lanes, lanes), np.uint32)
    for number, vector in enumerate(block[1]):
        vector[number // 32] = 1 << number % 32  # Each has a bit of its own.
    for streams, ahead in roofs.READERS:
        seen = np.zeros((2, lanes), np.uint32)
        roofs.least_seconds(f"read_{streams}_{ahead}", 2, block, np.array([piece, 1]), seen)
        np.testing.assert_array_equal(seen, block.sum(1))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 code")
def test_on_avx2_the_probe_keeps_its_vectors_in_registers():
    source = roofs.source(lanes=8)
    command = [*require_compiler(), *FLAGS, "-march=haswell", "-w", f"-I{INCLUDE}", "-S", "-xc", "-", "-o", "-"]
    code = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    assert "%ymm" in code
    assert not re.search(r"%[xy]mm\d+, -?\d*\(%rsp\)", code)


def test_a_share_above_the_roof_is_a_fault(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    shares = importlib.import_module("shares").Shares()
    assert [shares.text("slow", 0.694), shares.text("level", 1)] == ["69%", "100%"]
    shares.check()
    assert shares.text("int8", 2.68) == "fault"
    with pytest.raises(SystemExit, match=r"int8 \(268.0%\)"):
        shares.check()
