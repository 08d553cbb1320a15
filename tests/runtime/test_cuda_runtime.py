"""What only the CUDA runtime does, on a mock of its driver."""

import gc
from dataclasses import replace

import mock_cuda
import numpy as np
import pytest
from gpu_plans import BYTES, CHAIN, V, W, X, lists, place, plan, run

from satura.errors import DeviceError
from satura.plan.plan import Library
from satura.runtime.cuda import driver as cuda
from satura.runtime.cuda import nvrtc
from satura.runtime.gpu.devices import describe, open_queue
from satura.runtime.gpu.executable import GpuExecutable
from satura.runtime.gpu.queue import DeviceMemory
from satura.targets.device import described


def test_cuda_devices_are_described_by_their_driver(driver):
    device = describe("cuda:1")
    assert (device.name, device.target, device.cores, device.gigahertz) == ("Mock GPU", "cuda:1", 72, 1.695)
    assert (device.gpu.architecture, device.gpu.group_shared, device.gpu.core_groups) == ("sm_86", 101376, 16)
    assert device.gpu.bandwidth == pytest.approx(0.9 * 600e9, rel=0.01)
    assert describe("cuda").gpu.matrix_rate == described("h100").gpu.matrix_rate


def test_absent_cuda_devices(driver):
    with pytest.raises(DeviceError, match="this machine has 2"):
        describe("cuda:2")
    with pytest.raises(DeviceError, match="runs on sm_80, and this machine has sm_90, sm_86"):
        open_queue("cuda:a100")
    driver.present = False
    with pytest.raises(DeviceError, match="install its driver"):
        describe("cuda")


@pytest.mark.parametrize(
    ("release", "compiler", "bindings", "complaint"),
    [
        (12040, "12.8", "12.9.4", None),
        (13000, "12.6", "12.9.4", None),
        (13000, "13.5", "13.5.1", None),
        (12080, "13.0", "12.9.4", r"supports CUDA 12\.8, which is too old for NVRTC 13\.0\. .*cuda-bindings<13"),
        (12080, "12.8", "13.0.3", r"too old for cuda-bindings 13\.0\.3\."),
        (11080, "12.6", "12.9.4", r"CUDA 11\.8, .* and NVRTC 12\.6\. Update the driver$"),
    ],
)
def test_the_driver_must_be_of_the_same_major_release_or_later(
    driver, monkeypatch, release, compiler, bindings, complaint
):
    driver.release = release
    monkeypatch.setattr(nvrtc, "version", lambda: compiler)
    monkeypatch.setattr(cuda.bindings, "__version__", bindings)
    if complaint:
        with pytest.raises(DeviceError, match=complaint):
            describe("cuda")
    else:
        assert describe("cuda").name == "Mock GPU"


def test_a_cubin_that_the_driver_refuses_is_explained(driver):
    made = plan("cuda:h100", *CHAIN)
    with pytest.raises(DeviceError, match=r"supports CUDA 13\.0, refused a cubin .* compile it again"):
        run(GpuExecutable(replace(made, libraries=(Library("", bytes(64)),)), {}), X)


def test_cuda_empties_l2_before_each_timed_call(driver):
    program = GpuExecutable(plan("cuda:h100", *CHAIN), {})
    run(program, X)
    driver.log.clear()
    program.seconds()
    evicted = driver.log[0]
    assert evicted >= mock_cuda.H100["L2_CACHE_SIZE"]
    once = [evicted, "event", "triple", "triple", "add", "triple", "event"]
    assert driver.log == once * max(2, len(driver.log) // len(once))


def test_a_slow_host_is_not_timed(driver):
    program = GpuExecutable(plan("cuda:h100", *CHAIN), {})
    run(program, X)
    driver.head_start = 2
    assert program.seconds() == pytest.approx(4e-5)


def test_executables_share_the_memory_that_empties_l2_and_give_it_back(driver):
    def large():
        gc.collect()
        driver.finish()
        return sum(data.size > 1 << 20 for data in driver.memory.values())

    programs = [GpuExecutable(plan("cuda:h100", *CHAIN), {}) for _ in range(2)]
    assert all(run(program, X) and program.seconds() for program in programs)
    assert large() == 2
    programs.clear()
    assert large() == 0


def test_a_kernel_may_have_more_than_48_kb_of_shared_memory(driver):
    assert run(GpuExecutable(plan("cuda:h100", "roomy x0 y0"), {}), X) == lists(3 * X)


def test_device_memory_is_given_back(driver):
    gc.collect()
    driver.finish()
    before = set(driver.memory)
    run(GpuExecutable(plan("cuda:h100", *CHAIN), {}), X)
    gc.collect()
    driver.finish()
    assert set(driver.memory) == before
    assert driver.calls["cuGraphDestroy"] >= 2


def on_stream(driver, program, x, stream):
    """The output, which is filled when the stream gets to it."""
    address, output = driver.tensor(np.zeros_like(x))
    program.run_on_device([driver.tensor(x)[0]], [address], stream)
    return output


def test_a_graph_follows_the_callers_pointers_without_waiting(driver):
    program = GpuExecutable(plan("cuda:h100", *CHAIN), {})
    outputs = [on_stream(driver, program, X, 0)]
    driver.calls.clear()
    outputs += [on_stream(driver, program, x, 0) for x in (W, V)]
    assert not any(output.any() for output in outputs)
    names = "cuGraphLaunch cuGraphExecKernelNodeSetParams cuLaunchKernel cuStreamSynchronize cuMemAlloc"
    assert [driver.calls[name] for name in names.split()] == [2, 4, 0, 0, 0]
    driver.finish()
    assert lists(*outputs) == lists(36 * X, 36 * W, 36 * V)


@pytest.mark.parametrize(
    ("lines", "factor"), [(CHAIN, 36), (("triple x0 t0", "triple t0 y0"), 9), (("bundled x0 x0 x0 x0 y0",), 10)]
)
def test_calls_on_several_streams_and_from_the_host_do_not_disturb_each_other(driver, lines, factor):
    program = GpuExecutable(plan("cuda:h100", *lines), {})
    run(program, X)
    outputs = [on_stream(driver, program, X + stream, stream) for stream in (11, 12, 13)]
    assert run(program, W) == lists(factor * W)
    driver.finish()
    assert lists(*outputs) == lists(*(factor * (X + stream) for stream in (11, 12, 13)))


def test_calls_can_be_captured_from_the_first_and_replayed_beside_others(driver):
    program = GpuExecutable(plan("cuda:h100", "once triple x1 k0", *CHAIN[:3], "add t2 k0 y0"), {place("x1"): W})
    graphs, outputs = [], []
    for x in (X, V):
        driver.begin_capture(11)
        outputs.append(on_stream(driver, program, x, 11))
        graphs.append(driver.end_capture(11))
    outputs.append(on_stream(driver, program, W, 11))
    gc.collect()
    driver.streams[12] += graphs[0]
    driver.streams[13] += graphs[1]
    driver.finish()
    assert lists(*outputs) == lists(12 * X + 3 * W, 12 * V + 3 * W, 15 * W)


def test_faults_on_a_stream(driver):
    program = GpuExecutable(plan("cuda:h100", "checked x0 y0"), {})
    with pytest.raises(IndexError):
        on_stream(driver, program, X - 1500, 11)
    assert on_stream(driver, program, X, 11).tolist() == (X + 1).tolist()
    driver.begin_capture(11)
    on_stream(driver, program, X - 1500, 11)
    driver.streams[11] += driver.end_capture(11)
    with pytest.raises(IndexError):
        on_stream(driver, program, X, 11)


def test_a_call_waits_only_for_the_kernels_that_can_fault(driver):
    program = GpuExecutable(plan("cuda:h100", "checked x0 t0", *["triple t0 t1"] * 8, "triple t1 y0"), {})
    output = on_stream(driver, program, X, 11)
    assert not output.any()
    driver.finish()
    assert output.tolist() == (9 * (X + 1)).tolist()


def test_frozen_inputs_on_the_device_are_read_in_the_order_of_the_stream(driver):
    address, weight = driver.tensor(np.zeros_like(W))
    driver.streams[11] += [lambda: None] * 20 + [lambda: np.copyto(weight, W)]
    made = plan("cuda:h100", "once triple x1 k0", "add x0 k0 t0", "add t0 x1 y0")
    program = GpuExecutable(made, {place("x1"): DeviceMemory(address, BYTES, weight)})
    output = on_stream(driver, program, X, 11)
    driver.finish()
    assert output.tolist() == (X + 4 * W).tolist()
    assert program.host_memory()[place("x1")].tobytes() == W.tobytes()


def test_device_pointers_are_checked(driver):
    with pytest.raises(ValueError, match="multiple of 16"):
        GpuExecutable(plan("cuda:h100", *CHAIN), {}).run_on_device([1028], [2048], 0)
    with pytest.raises(DeviceError, match="on the host"):
        GpuExecutable(plan("cuda:emulated", *CHAIN), {}).run_on_device([1024], [2048], 0)
