"""PyTorch's CUDA tensors. There may be no GPU, so the host's tensors stand in for them, on the mock of the driver."""

import ctypes.util
import sys
from dataclasses import replace
from functools import partial

import mock_cuda
import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import satura
from satura.compiler.pipeline import compile_graph
from satura.frontends.torch.partition import partition
from satura.frontends.torch.steps import Piece
from satura.options import Options
from satura.plan.plan import Library
from satura.runtime.cuda import driver as cuda
from satura.runtime.cuda import nvrtc
from satura.runtime.emulator import queue
from satura.torch.piece import HOST, Placement, placement
from satura.torch.piece import request as compile_request

STREAM = 11
GPU = torch.device("cuda:1")


@pytest.mark.parametrize(
    ("devices", "asked", "expected"),
    [
        ([HOST], None, Placement("cpu", HOST, False)),
        ([HOST, GPU], None, Placement("cuda:1", GPU, True)),
        ([GPU], "cuda", Placement("cuda:1", GPU, True)),
        ([GPU], "cuda:0", Placement("cuda:0", HOST, False)),
        ([GPU], "cpu", Placement("cpu", HOST, False)),
        ([HOST], "cuda", Placement("cuda", HOST, False)),
    ],
)
def test_the_device_is_where_the_tensors_are_unless_one_is_asked_for(devices, asked, expected):
    assert placement(devices, asked) == expected


def test_a_graph_on_cuda_with_a_scalar_from_the_host_is_one_piece():
    with FakeTensorMode():
        args = torch.empty(3, 4, device=GPU), torch.empty(())
    module = make_fx(lambda x, scale: (torch.ops.aten.mul(x, scale),), tracing_mode="fake")(*args)
    [piece] = partition(module, args, ()).steps
    assert isinstance(piece, Piece)
    assert [spec.device for _, spec in (*piece.inputs, *piece.outputs)] == [GPU, HOST, GPU]


@pytest.fixture
def driver(monkeypatch):
    """It takes each tensor whose address is asked for as the device's memory, and keeps it in `seen`."""
    if sys.platform != "linux" or ctypes.util.find_library("cuda"):
        pytest.skip("the mock cannot take the place of a real driver")
    mock, build, seen = mock_cuda.install(), nvrtc.build, []

    def built(source, *args):
        cubin = build(source, *args)
        mock.libraries[cubin] = Library(source, queue.build(source, "cuda"))
        return cubin

    def address(tensor):
        seen.append(tensor)
        whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        monkeypatch.setitem(mock.memory, whole.data_ptr(), np.from_dlpack(whole))
        return tensor.data_ptr()

    monkeypatch.setattr(nvrtc, "build", built)
    monkeypatch.setattr("satura.torch.piece._address", address)
    monkeypatch.setattr("satura.torch.piece.placement", lambda *_: Placement("cuda:0", HOST, on_stream=True))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM, raising=False)
    monkeypatch.setattr(mock, "present", True)
    monkeypatch.setattr(mock, "seen", seen, raising=False)
    torch.compiler.reset()
    yield mock
    mock.finish()
    cuda.open_queue.cache_clear()
    violations, mock.violations = mock.violations, []
    assert not violations, "\n".join(violations)


@torch.no_grad()
def test_a_call_is_queued_on_the_callers_stream_and_copies_nothing(driver):
    model = nn.Sequential(nn.Linear(8, 4), nn.ReLU())
    fast = torch.compile(model, backend="satura", options={"budget": 0, "strict": True, "freeze": True})
    fast(torch.zeros(2, 8))
    driver.finish()
    driver.calls.clear()

    x, late = torch.zeros(2, 8), torch.randn(2, 8)
    driver.streams[STREAM].append(lambda: np.copyto(x.numpy(), late.numpy()))  # The caller's own kernel.
    result = fast(x)
    assert any(tensor is x for tensor in driver.seen)
    assert not [name for name in driver.calls if "Memcpy" in name or "Synchronize" in name or "Alloc" in name]
    driver.finish()
    torch.testing.assert_close(result, model(late))

    unaligned = torch.randn(17)[1:].view(2, 8)
    result = fast(unaligned)
    driver.finish()
    torch.testing.assert_close(result, model(unaligned))


@torch.no_grad()
@pytest.mark.slow
def test_tensor_maps_and_scratch_memory_follow_the_callers_tensors(driver, monkeypatch):
    monkeypatch.setitem(mock_cuda.H100, "MULTIPROCESSOR_COUNT", 1)  # Small layers then get the tiles of large ones.
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.Softmax(0)) for _ in range(4))).half()
    fast = torch.compile(model, backend="satura", options={"budget": 0, "strict": True, "freeze": True})
    inputs = [torch.randn(256, 256).half() for _ in range(2)]
    results = [fast(inputs[0])]
    driver.calls.clear()
    results.append(fast(inputs[1]))
    assert driver.calls["cuTensorMapReplaceAddress"]
    assert [driver.calls[name] for name in ("cuGraphLaunch", "cuMemAlloc", "cuStreamWaitEvent")] == [1, 0, 0]
    driver.finish()
    torch.testing.assert_close(results, list(map(model, inputs)), rtol=1e-2, atol=1e-5)


@pytest.mark.slow
def test_a_profile_times_kernels_through_the_drivers_timer(driver, no_grad, monkeypatch):
    monkeypatch.setattr("satura.torch.watcher.synchronise", driver.finish)
    model, x = nn.Sequential(nn.Linear(16, 8), nn.Softmax(-1)), torch.randn(4, 16)
    fast = torch.compile(model, backend="satura", options={"budget": 0, "freeze": True})
    profile = satura.profile(fast, x, seconds=0)
    assert {name for kernel in profile.kernels for name in kernel.layers} == {"0", "1"}
    assert all(kernel.device == "cuda:0" and kernel.roofline_share > 0 for kernel in profile.kernels)
    assert profile.original.relative_error < 1e-5


@pytest.mark.parametrize(
    ("matmul", "conv", "allowed"), [("ieee", "tf32", [0, 0]), ("tf32", "ieee", [1, 0]), ("tf32", "tf32", [1, 1])]
)
def test_tf32_follows_pytorchs_own_settings(matmul, conv, allowed, request):
    for setting, value in ((torch.backends.cuda.matmul, matmul), (torch.backends.cudnn.conv, conv)):
        request.addfinalizer(partial(setattr, setting, "fp32_precision", setting.fp32_precision))
        setting.fp32_precision = value
    found = []
    for device in (GPU, HOST):
        for op, shape in ((torch.ops.aten.mm, (4, 4)), (torch.ops.aten.conv1d, (4, 4, 4))):
            with FakeTensorMode():
                args = [torch.empty(shape, device=device) for _ in range(2)]
            [piece] = partition(make_fx(lambda x, w: (op(x, w),), tracing_mode="fake")(*args), args, ()).steps  # noqa: B023
            found.append(compile_request(piece, Options(), {}, ())[1].tf32)
    assert found == [*allowed, 0, 0]


@torch.no_grad()
def test_one_plan_serves_every_length_and_writes_a_cache_in_place(driver):
    def step(cache, x):
        cache[: len(x)] = x
        return cache.softmax(0)[: len(x)] * x

    fast = torch.compile(step, backend="satura", dynamic=True, options={"budget": 0, "strict": True})
    cache, expected, modules = torch.zeros(50, 8), torch.zeros(50, 8), set()
    for length in (20, 3, 47):
        x = torch.randn(length, 8)
        result = fast(cache, x)
        driver.finish()
        torch.testing.assert_close([result, cache], [step(expected, x), expected])
        modules.add(driver.calls["cuModuleLoadData"])
    assert len(modules) == 1


@torch.no_grad()
def test_a_write_to_an_unaligned_tensor_reaches_it(driver, monkeypatch):
    copy = torch.Tensor.copy_  # On a GPU the copy back follows the kernels on their stream.
    monkeypatch.setattr(torch.Tensor, "copy_", lambda x, y: (driver.finish(), copy(x, y))[1])
    x = torch.zeros(9)[1:]
    torch.compile(lambda x: x.add_(1).sum(), backend="satura", options={"budget": 0, "strict": True})(x)
    driver.finish()
    assert x.tolist() == [1] * 8


def test_by_default_only_convolutions_round_to_tf32():
    def network(x, first, second, head):
        return torch.conv2d(torch.conv2d(x, first).relu(), second).flatten(2).mT @ head

    with FakeTensorMode():
        args = [torch.empty(x, device=GPU) for x in ((8, 64, 34, 34), (64, 64, 3, 3), (64, 64, 1, 1), (64, 256))]
    [piece] = partition(make_fx(lambda *x: (network(*x),), tracing_mode="fake")(*args), args, (1, 2, 3)).steps
    graph, options, _ = compile_request(piece, Options(budget=0), {}, ())
    assert options.tf32_weights == {(64, 64, 3, 3), (64, 64, 1, 1)}
    regions = compile_graph(graph, replace(options, device="cuda:h100")).explain().split("\nregion ")[1:]
    assert all("tf32 matrices" in x for x in regions if "[64, 64, 3, 3]" in x)
    assert {"tf32 matrices" in x for x in regions if "[64, 256]" in x} == {False}
