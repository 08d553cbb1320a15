"""NVIDIA's assembler and disassembler judge the CUDA kernels: which instructions do they become?"""

import re
import subprocess
from importlib.metadata import PackageNotFoundError, files
from random import Random

import numpy as np
import pytest
from extraction import random_gpu_program, trace
from test_gpu_programs import PROGRAMS, attention, example

from satura.compiler.pipeline import compile_graph
from satura.egraph.space import SearchSpace
from satura.ir.dtypes import DType
from satura.options import Options
from satura.partition.naming import name_axes
from satura.runtime.gpu.devices import describe
from satura.search.backends import build_binary, generate_source

TARGETS = ["cuda:a100", "cuda:h100"]  # sm_80 and sm_90
slow = pytest.mark.slow


def disassembled(cubin, folder):
    try:
        [tool] = (x.locate() for x in files("nvidia-cuda-nvdisasm") if x.name == "nvdisasm")
    except PackageNotFoundError:
        pytest.skip("NVIDIA has no disassembler for this system")
    (folder / "cubin").write_bytes(cubin)
    return subprocess.run([tool, "--print-code", folder / "cubin"], check=True, capture_output=True, text=True).stdout


def instructions(graph, target, folder):
    """The opcodes of a plan's kernels, in order."""
    plan = compile_graph(graph, Options(device=target, budget=0)).plan
    text = "".join(disassembled(library.code, folder) for library in plan.libraries)
    assert not early_uses(text)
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


def early_uses(text):
    """The instructions that touch a warpgroup's sums after one of its products, and before the wait for them all."""
    pending, found = set(), []
    for line in re.findall(r"/\*[0-9a-f]{4,}\*/\s+([^;]*);", text):
        if product := re.search(r"HGMMA\.64x(\d+)x\S+ R(\d+)", line):
            pending.update(range(int(product[2]), int(product[2]) + int(product[1]) // 2))
        elif "WARPGROUP.DEPBAR.LE gsb0, 0x0" in line:
            pending.clear()
        elif pending.intersection(map(int, re.findall(r"\bR(\d+)", line))):
            found.append(line)
    return found


@pytest.mark.parametrize("depth", [1024, *(pytest.param(x, marks=slow) for x in (128, 192, 256, 384, 1000, 2048))])
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(x, marks=slow) for x in range(2, 8))])
def test_no_sum_is_read_before_its_last_product_has_ended(depth, seed, tmp_path):
    device, random = describe("cuda:h100"), Random(f"{depth} {seed}")
    space = SearchSpace(name_axes(large(lambda a, b: a @ b, np.float16, (512, depth), (depth, 512))))
    while not (program := random_gpu_program(space, random, device, warpgroups=True)).lagging:
        pass
    text = disassembled(build_binary(generate_source(program, 3, device), device).code, tmp_path)
    assert not early_uses(text)
    assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in text or depth < 256, "no products overlap"
    assert text.count("WARPGROUP.DEPBAR.LE gsb0, 0x0") == 1


def test_a_quotient_that_is_rounded_to_16_bits_needs_no_branch(tmp_path):
    found = instructions(large(lambda x: (x * 3 + 1) / x, DType.bfloat16.numpy, (1 << 22,)), "cuda:h100", tmp_path)
    assert "MUFU.RCP" in found
    assert not [x for x in found if x.startswith("CALL")]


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
