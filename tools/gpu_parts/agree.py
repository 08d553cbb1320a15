"""Agreement: the test suite's programs against the reference interpreter, and PyTorch modules against float64."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from random import Random

import numpy as np
import test_gpu_symbolic as symbolic
import test_gpu_warpgroups as warpgroups
import torch
from extraction import assert_matches_reference, trace
from programs import random_function
from test_gpu_programs import CONTRACTIONS, PROGRAMS, drawn, example, searched

from gpu_parts import Case, Row, Setting, workloads
from gpu_parts.networks import networks
from satura.compiler.pipeline import compile_graph
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import walk
from satura.options import Options
from satura.runtime.binding import bind
from satura.runtime.gpu.devices import describe
from satura.search.measured.instructions import fault_of

COLUMNS = ("programs", "error against float64")
TIMES = False
# For each tool of compute-sanitizer, the cases that it watches.
_SANITIZED = {
    "memcheck": "^(matmul|gather|scatter|causal attention, float16|warpgroups: matmul)$",
    "racecheck": "^(attention, float16|scan)$",
}


def cases(setting: Setting) -> dict[str, Case]:
    found: dict[str, Case] = {}
    if setting.on_cuda and shutil.which("compute-sanitizer"):  # These take longest, so they start first.
        found |= {f"compute-sanitizer, {tool}": partial(sanitized, setting, tool) for tool in _SANITIZED}
    gpu = describe(setting.device).gpu
    found |= {f"self-test: {name}": partial(self_test, setting, name) for name in gpu.matrix + gpu.lossy_matrix}
    found |= {name: partial(kernel, setting, name, DType.float32) for name in PROGRAMS}
    for dtype in (DType.float16, DType.bfloat16):
        found |= {f"{name}, {dtype.name}": partial(kernel, setting, name, dtype) for name in CONTRACTIONS}
    found |= {f"module: {name}": partial(module, setting, name) for name in workloads.fusable(setting)}
    found |= {"faults": partial(faults, setting), "MiniLM": partial(minilm, setting)}
    if setting.device.startswith("cuda"):
        found["megakernel"] = partial(megakernel, setting)
        rows = gpu.lossy_matrix
        found |= {"TF32": partial(tf32, setting, "odd matmul", False)} if rows else {}
        if "tf32 by warpgroups" in rows:
            found |= {
                f"warpgroups: {name}": partial(
                    each_seed, setting, partial(warpgroups.check_halves, name), range(setting.size(6, 1))
                )
                for name in warpgroups.PROGRAMS
            }
            found["warpgroups: symbolic"] = partial(
                each_seed, setting, symbolic.check_attention, range(setting.size(6, 1))
            )
            found["warpgroups: TF32"] = partial(tf32, setting, "linear", True)
    if setting.on_cuda:
        found |= {"streams": partial(streams, setting), "capture": partial(capture, setting)}
    batches = [range(start, start + setting.size(10, 3)) for start in range(0, setting.size(200, 20), 10)]
    for seeds in (range(start, start + setting.size(6, 2)) for start in range(0, setting.size(48, 6), 6)):
        found[f"symbolic, from seed {seeds[0]}"] = partial(each_seed, setting, symbolic.check_random_program, seeds)
    return found | {f"random, from seed {seeds[0]}": partial(randoms, setting, seeds) for seeds in batches}


def verdicts(rows: dict[str, Row]) -> list[str]:
    return [f"{sum(row['programs'] for row in rows.values())} programs agreed."]


def kernel(setting: Setting, name: str, dtype: DType) -> Row:
    """The search's pick, and others from anywhere in the space."""
    graph, inputs = example(name, dtype.numpy)
    assert_matches_reference(graph, inputs, searched(graph, inputs, setting.device))
    draws = setting.size(4, 1)
    for seed in range(draws):
        assert_matches_reference(graph, inputs, drawn(graph, inputs, setting.device, Random(f"{name} {seed}")))
    return {"programs": 1 + draws}


def self_test(setting: Setting, name: str) -> Row:
    device = describe(setting.device)
    fault = fault_of(name, replace(device, gpu=replace(device.gpu, matrix=(name,))))
    assert not fault, fault
    return {"programs": 0}


def each_seed(setting: Setting, check: Callable[[int, str], None], seeds: range) -> Row:
    for seed in seeds:
        check(seed, setting.device)
    return {"programs": len(seeds)}


def tf32(setting: Setting, name: str, by_warpgroups: bool) -> Row:
    errors = [warpgroups.check_tf32(name, seed, setting.device, by_warpgroups) for seed in range(setting.size(4, 1))]
    return _row(*errors) | {"programs": len(errors)}


def sanitized(setting: Setting, tool: str) -> Row:
    check = [sys.executable, str(Path(__file__).parents[1] / "gpu_check.py"), "agree", f"--device={setting.device}"]
    watch = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", "--target-processes=all"]
    ended = subprocess.run([*watch, *check, f"--only={_SANITIZED[tool]}"], capture_output=True, text=True, check=False)
    assert ended.returncode == 0, (ended.stdout + ended.stderr)[-1500:]
    return {"programs": 0}  # They are counted where they run unwatched.


def randoms(setting: Setting, seeds: range) -> Row:
    count = 0
    for seed in seeds:
        random = Random(seed)
        function, arrays = random_function(random)
        graph, inputs = trace(function, *arrays)
        if setting.device.startswith("cuda") or all(x.dtype is not DType.float64 for x in walk(graph.outputs)):
            found = (
                drawn(graph, inputs, setting.device, random) if seed % 5 else searched(graph, inputs, setting.device)
            )
            try:
                assert_matches_reference(graph, inputs, found)
            except AssertionError as error:
                raise AssertionError(f"seed {seed}: {error}") from None
            count += 1
    return {"programs": count}


def faults(setting: Setting) -> Row:
    x, bad = np.arange(5, dtype=np.int32), np.int32([1, 0, 5])
    for function, expected in ((lambda x, at: x[at], IndexError), (lambda x, by: x[:3] // by, ZeroDivisionError)):
        try:
            searched(*trace(function, x, bad), setting.device)
        except expected:
            continue
        raise AssertionError(f"there was no {expected.__name__}")
    return {"programs": 2}


def megakernel(setting: Setting) -> Row:
    """Many launches in a row, since a wrong order between workers may show only now and then."""
    numbers, width = np.random.default_rng(0), setting.size(576, 96)
    weights = [numbers.standard_normal((width, width), np.float32) / width**0.5 for _ in range(setting.size(12, 3))]
    graph, inputs = trace(lambda x: reduce(lambda y, w: (y @ w).cumsum(-1).tanh(), weights, x), weights[0][:1])
    compiled = compile_graph(graph, Options(device=setting.device, budget=0))
    assert compiled.plan.megakernel, "the model chose separate kernels"
    frozen = dict(enumerate(inputs[1:], 1))
    fused, apart = (bind(replace(compiled.plan, megakernel=x), frozen, 1) for x in (True, False))
    for _ in range(setting.size(2000, 2)):
        x = numbers.standard_normal((1, width), np.float32)
        np.testing.assert_array_equal(fused.run([x.ctypes.data]), apart.run([x.ctypes.data]))
    return {"programs": 1}


def _small(setting: Setting, name: str) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    return workloads.fusable(replace(setting, real=False))[name].make(setting)


def _row(*errors: float) -> Row:
    return {"programs": 1, "error against float64": max(errors)}


@torch.no_grad()
def module(setting: Setting, name: str) -> Row:
    program, inputs = _small(setting, name)
    return _row(workloads.checked_error(workloads.compiled(program, setting)(*inputs), program, inputs))


@torch.no_grad()
def minilm(setting: Setting) -> Row:
    model, tokens = networks(setting)["MiniLM"].make(setting)
    return _row(workloads.checked_error(workloads.compiled(model, setting)(*tokens), model, tokens))


@torch.no_grad()
def streams(setting: Setting) -> Row:
    """Inputs that are not ready yet, on several streams, with no wait in between."""
    program, (x,) = _small(setting, "gated layer")
    fast, calls = workloads.compiled(program, setting), []
    fast(x)
    torch.cuda.synchronize(x.device)
    for stream in [torch.cuda.Stream(x.device) for _ in range(4)] * 8:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1_000_000)  # cycles
            late = torch.randn_like(x)
            calls.append((fast(late), program, [late]))
    torch.cuda.synchronize(x.device)
    return _row(*(workloads.checked_error(*call) for call in calls))


@torch.no_grad()
def capture(setting: Setting) -> Row:
    """Inside the caller's own CUDA graph."""
    program, (x,) = _small(setting, "gated layer")
    fast, graph, errors = workloads.compiled(program, setting), torch.cuda.CUDAGraph(), []
    fast(x)
    with torch.cuda.device(x.device), torch.cuda.graph(graph):
        y = fast(x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        errors += [workloads.checked_error(found, program, [x]) for found in (y, fast(x))]
    return _row(*errors)
