"""The GPU cost model against the emulator and NVIDIA's rules, and what it picks for real cards."""

import ctypes
import itertools
import re
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from extraction import trace
from test_gpu_programs import attention

import satura
from satura.cost.gpu.model import predict
from satura.cost.gpu.occupancy import resident
from satura.cost.gpu.resources import kernel_work
from satura.ir.tiles.nests import SHARES, Buffer
from satura.ir.tiles.program import blocks
from satura.partition.regions import partition
from satura.plan.linking import link_alone
from satura.runtime import toolchain
from satura.runtime.cuda import nvrtc
from satura.runtime.emulator.queue import EmulatedQueue
from satura.runtime.gpu.devices import describe
from satura.runtime.gpu.executable import GpuExecutable
from satura.search.backends import build_binary, generate_source, register_counts
from satura.search.modelled.evolution import ModelledSearch

slow = pytest.mark.slow
CARDS = ["cuda:a100", "cuda:rtx4090", "cuda:h100"]
ACCESSES = {
    "coalesced": (lambda x, y: x + y, (96, 512), (96, 512)),
    "ragged": (lambda x, y: x + y[0], (37, 1001), (2, 1001)),
    "every second": (lambda x: x[:, ::2] + 1, (64, 1024)),
    "every ninth": (lambda x: x[:, 3::9] + 1, (64, 2000)),
    "transposed": (lambda x, y: x.T + y, (200, 136), (136, 200)),
    "rows": (lambda x: x.softmax(-1), (50, 777)),
    "columns": (lambda x: x.sum(0), (1000, 75)),
    "matmul": (lambda a, b: a @ b, (72, 160), (160, 88)),
}


def search_for(target, dtype, function, *shapes):
    graph, _ = trace(function, *(np.broadcast_to(dtype(0), shape) for shape in shapes))
    [region] = partition(graph)[0]
    return ModelledSearch(region.body, describe(target))


def binary_of(search, candidate):
    arguments = len(search.region.inputs + search.region.outputs)
    return build_binary(generate_source(candidate.program, arguments, search.device), search.device)


@pytest.mark.parametrize(
    ("target", "dtype", "others"),
    [
        ("cuda:emulated", np.float32, 0),
        pytest.param("cuda:emulated", np.float32, 8, marks=slow),
        pytest.param("cuda:emulated", np.float16, 8, marks=slow),
        pytest.param("metal:emulated", np.float32, 8, marks=slow),
    ],
)
@pytest.mark.parametrize("name", ACCESSES)
def test_the_model_counts_transactions_as_the_emulator_does(name, target, dtype, others):
    search = search_for(target, dtype, *ACCESSES[name])
    pick, inputs = search.run(), [np.ones(x.shape, dtype) for x in search.region.inputs]
    rest = [
        x for x in search.ranked() if x.seconds < np.inf and not x.program.bulk
    ]  # It counts only threads' accesses.
    for candidate in (rest[0] if pick.program.bulk else pick, *Random(name).sample(rest, min(others, len(rest)))):
        queue, program = EmulatedQueue(), candidate.program
        queue.transactions = {}
        plan = link_alone(search.region, binary_of(search, candidate), target)
        GpuExecutable(plan, {}, queue).run([x.ctypes.data for x in inputs])
        kernels = zip(program.kernels, program.schedules, strict=True)
        modelled = sum(kernel_work(x, program, own.barriers, search.device.gpu).sectors for x, own in kernels)
        assert modelled == pytest.approx(sum(queue.transactions.values()), rel=0.1)


@pytest.mark.parametrize(
    ("target", "threads", "registers", "shared", "groups"),
    [
        ("cuda:a100", 128, 37, 0, 12),  # The CUDA best practices guide works these two out: 75% and 63% of 2048.
        ("cuda:a100", 320, 37, 0, 4),
        ("cuda:a100", 512, 64, 0, 2),  # And the programming guide these: one register more halves the groups.
        ("cuda:a100", 512, 65, 0, 1),
        ("cuda:h100", 1024, 65, 0, 0),
        ("cuda:h100", 32, 16, 0, 32),
        ("cuda:rtx4090", 32, 16, 0, 24),
        ("cuda:rtx4090", 1024, 16, 0, 1),
        ("cuda:h100", 128, 32, 227 << 10, 1),
        ("cuda:h100", 128, 32, (227 << 10) + 1, 0),
        ("cuda:h100", 128, 32, 113 << 10, 2),
        ("cuda:h100", 128, 32, 114 << 10, 1),  # The driver takes 1 KiB for each group.
    ],
)
def test_occupancy_at_the_edges(target, threads, registers, shared, groups):
    assert resident(describe(target).gpu, threads, registers, shared) == groups


OCCUPANCY_HEADER = Path("/usr/local/cuda/include/cuda_occupancy.h")
# Compute capability, threads of a multiprocessor and KiB of its shared memory, from the programming guide's table.
PUBLISHED = {"cuda:a100": (8, 0, 2048, 164), "cuda:rtx4090": (8, 9, 1536, 100), "cuda:h100": (9, 0, 2048, 228)}
CALCULATOR = """
extern "C" int groups(int major, int minor, int most, int kib, int threads, int registers, int shared) {
    cudaOccDeviceProp device;
    device.computeMajor = major, device.computeMinor = minor, device.numSms = 1, device.warpSize = 32;
    device.maxThreadsPerBlock = 1024, device.maxThreadsPerMultiprocessor = most;
    device.regsPerBlock = device.regsPerMultiprocessor = 65536;
    device.sharedMemPerBlock = 48 << 10, device.reservedSharedMemPerBlock = 1024;
    device.sharedMemPerMultiprocessor = kib << 10, device.sharedMemPerBlockOptin = (kib - 1) << 10;
    cudaOccFuncAttributes kernel;
    kernel.maxThreadsPerBlock = 1024, kernel.numRegs = registers, kernel.numBlockBarriers = 1;
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN, kernel.maxDynamicSharedSizeBytes = (kib - 1) << 10;
    cudaOccDeviceState state;
    cudaOccResult result;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &kernel, &state, threads, shared)) return -1;
    return result.activeBlocksPerMultiprocessor;
}
"""


@pytest.fixture(scope="module")
def calculator():
    if not OCCUPANCY_HEADER.exists():
        pytest.skip("needs the CUDA toolkit's cuda_occupancy.h")
    library = toolchain.build(f'#include "{OCCUPANCY_HEADER}"\n{CALCULATOR}', flags=(), language="C++")
    return ctypes.CDLL(library).groups


@pytest.mark.parametrize("target", CARDS)
def test_occupancy_is_that_of_nvidias_calculator(target, calculator):
    gpu, sizes = describe(target).gpu, [0, 1, *Random(0).sample(range(240 << 10), 12), *range(6000, 7000, 120)]
    for case in itertools.product((32, 64, 96, 128, 256, 320, 512, 1024), range(16, 256, 3), sizes):
        assert resident(gpu, *case) == calculator(*PUBLISHED[target], *case), case


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def matmul(a, b):
    return a @ b


def sdpa(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def causal(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def textbook(q, k, v):
    return torch.softmax(q @ k.transpose(-2, -1) / q.shape[-1] ** 0.5, -1) @ v


HEADS = [(2, 16, 2048, 64)] * 3


@pytest.mark.parametrize(
    ("function", "shapes", "dtype", "target"),
    [
        (matmul, [(4096, 4096)] * 2, torch.float16, "cuda:h100"),
        (matmul, [(2003, 1000), (1000, 2016)], torch.bfloat16, "cuda:a100"),
        (sdpa, HEADS, torch.float16, "cuda:h100"),
        pytest.param(textbook, HEADS, torch.float16, "cuda:h100", marks=slow),
        pytest.param(causal, HEADS, torch.float16, "cuda:h100", marks=slow),
        pytest.param(sdpa, [(1, 32, 4096, 128)] * 3, torch.bfloat16, "cuda:h100", marks=slow),
        pytest.param(sdpa, HEADS, torch.float16, "cuda:a100", marks=slow),
        pytest.param(sdpa, HEADS, torch.float16, "cuda:rtx4090", marks=slow),
    ],
)
def test_sixteen_bit_products_use_tensor_cores_and_do_not_spill(function, shapes, dtype, target, tmp_path):
    inputs = [torch.empty(shape, dtype=dtype) for shape in shapes]
    satura.compile(Call(function), *inputs, device=target, budget=0, strict=True).save(tmp_path / "plan")
    loaded = satura.load(tmp_path / "plan")
    [library], text, gpu = loaded._programs[0].runnable.plan.libraries, loaded.explain(), describe(target).gpu
    [call], [used] = loaded._programs[0].runnable.plan.calls, nvrtc.usage(library.code).values()
    products = [line for line in text.splitlines() if "sum<" in line and "packed" in line]
    assert [f"{'b' * (dtype is torch.bfloat16)}f16 matrices" in line for line in products] == [True] * (len(shapes) - 1)
    assert f"-arch {gpu.architecture}".encode() in library.code
    words = ("wgmma", "copy_in_bulk") if target == "cuda:h100" else ("mma_", "load_matrices<", "copy_async<16>")
    assert all(word in library.source for word in words)
    assert used.spilled_bytes == 0
    groups = resident(gpu, call.launch.threads, used.registers, call.launch.shared + used.shared)
    assert f"{call.launch.shared:,} shared bytes, {used.registers} registers; {groups} resident" in text
    if len(shapes) == 3:
        assert "stream " in text
        assert re.search(r"exp_nonpositive.*to registers", text)  # The scores never reach memory.


def test_a_kernel_that_spills_is_slower_but_has_a_time():
    search = search_for("cuda:h100", np.float32, lambda x: x.softmax(-1), (4096, 512))
    pick = search.run()
    [fitting], [spilling] = (predict(pick.program, search.device, [count]) for count in (255, 271))
    assert register_counts(binary_of(search, pick), search.device)[0] < 255
    assert fitting < spilling < np.inf


@slow
def test_webgpus_baseline_limits_hold_for_a_large_attention():
    search = search_for("webgpu:baseline", np.float32, attention, *[(8, 1024, 64)] * 3)
    for function in binary_of(search, search.run()).source.functions:
        assert function.launch.threads <= 256
        assert function.launch.shared <= 16384


def test_a_product_with_too_few_tiles_for_a_wave_is_split_along_its_depth():
    search = search_for("cuda:h100", np.float16, lambda x, w: (x @ w.T).relu(), (512, 16384), (768, 16384))
    shares, total = search.run().program.kernels
    assert len(shares.parallel) == 3
    assert [x.role for x in blocks(total.body)[0].memories if isinstance(x, Buffer)][:1] == [SHARES]
