"""NVIDIA's assembler and disassembler judge the CUDA kernels: which instructions do they become?"""

import re
import subprocess
from importlib.metadata import PackageNotFoundError, files

import numpy as np
import pytest
from extraction import trace
from test_gpu_programs import PROGRAMS, attention, example

from satura.compiler.pipeline import compile_graph
from satura.options import Options

TARGETS = ["cuda:a100", "cuda:h100"]  # sm_80 and sm_90
slow = pytest.mark.slow


def instructions(graph, target, folder):
    """The opcodes of a plan's kernels, in order."""
    try:
        [tool] = (x.locate() for x in files("nvidia-cuda-nvdisasm") if x.name == "nvdisasm")
    except PackageNotFoundError:
        pytest.skip("NVIDIA has no disassembler for this system")
    plan, text = compile_graph(graph, Options(device=target, budget=0)).plan, ""
    for library in plan.libraries:
        (folder / "cubin").write_bytes(library.code)
        text += subprocess.run(
            [tool, "--print-code", folder / "cubin"], check=True, capture_output=True, text=True
        ).stdout
    found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z][\w.]*)", text)
    assert "EXIT" in found
    assert not [x for x in found if x.startswith(("LDL", "STL"))], "it uses local memory"
    return found


def large(function, dtype, *shapes):
    return trace(function, *(np.empty(shape, dtype) for shape in shapes))[0]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in PROGRAMS])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_no_test_program_uses_local_memory(name, dtype, target, tmp_path):
    assert instructions(example(name, dtype)[0], target, tmp_path)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [(lambda x, w: x @ w.T, [(4096, 1024)] * 2), pytest.param(attention, [(32, 2048, 64)] * 3, marks=slow)],
)
def test_products_of_halves_run_on_tensor_cores_that_background_copies_feed(function, shapes, target, tmp_path):
    found = instructions(large(function, np.float16, *shapes), target, tmp_path)
    product, copy = ("HGMMA", "UTMALDG") if target == "cuda:h100" else ("HMMA.16816", "LDGSTS.E.BYPASS.128")
    products = [x for x in found if x.startswith(product)]
    assert products
    assert any(x.startswith(copy) for x in found)
    # Where the assembler doubts that a warpgroup's products may overlap, it waits after each.
    assert sum(x.startswith("WARPGROUP.DEPBAR") for x in found) < len(products)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", [lambda x: x * 2 + 1, pytest.param(lambda x: x.softmax(-1), marks=slow)])
def test_streams_move_sixteen_bytes_at_a_time(function, target, tmp_path):
    moves = [
        x for x in instructions(large(function, np.float32, (8192, 2048)), target, tmp_path) if re.match("LDG|STG", x)
    ]
    assert moves
    assert all(".128" in x for x in moves)


@slow
@pytest.mark.parametrize("target", TARGETS)
def test_products_of_bytes_run_on_tensor_cores(target, tmp_path):
    graph = large(lambda x, w: x.astype(np.int32) @ w.astype(np.int32).T, np.int8, *[(4096, 1024)] * 2)
    assert any(x.startswith("IMMA.16832") for x in instructions(graph, target, tmp_path))
