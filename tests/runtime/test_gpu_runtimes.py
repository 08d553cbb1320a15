"""The GPU runtimes: WebGPU on a real adapter, and CUDA and Metal on mocks of their drivers."""

import ctypes.util
import gc
import re
import sys
import tomllib
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import gpu_plans
import mock_cuda
import mock_metal
import numpy as np
import pytest
import wgpu
from gpu_plans import BYTES, SIZE, call, place, plan
from msgspec import structs
from packaging.requirements import Requirement
from packaging.version import Version

from satura.errors import DeviceError, OptionError, ToolchainError, UnsupportedError
from satura.options import TARGETS
from satura.plan.plan import Library
from satura.runtime import webgpu
from satura.runtime.cuda import driver as cuda
from satura.runtime.cuda import nvrtc
from satura.runtime.emulator import EmulatedQueue
from satura.runtime.gpu import devices, timing, workspace
from satura.runtime.gpu.devices import build, describe, open_queue
from satura.runtime.gpu.executable import GpuExecutable
from satura.runtime.gpu.queue import Copy, DeviceMemory, Dispatch, Range
from satura.targets.device import described

X, W, V = np.random.default_rng(0).integers(0, 100, (3, SIZE), np.int32)
CHAIN = "triple x0 t0", "triple t0 t1", "add t0 t1 t2", "triple t2 y0"  # 36 x


@pytest.fixture
def driver():
    if sys.platform != "linux" or ctypes.util.find_library("cuda"):
        pytest.skip("the mock cannot take the place of a real driver")
    mock = mock_cuda.install()
    mock.present, mock.release, mock.head_start = True, 13000, 0
    mock.libraries[gpu_plans.library("cuda:h100").code] = gpu_plans.library("cuda:emulated")
    mock.calls.clear()
    mock.log.clear()
    yield mock
    mock.captures.clear()
    mock.finish()
    mock.present = False
    cuda.open_queue.cache_clear()
    violations, mock.violations = mock.violations, []
    assert not violations, "\n".join(violations)


@pytest.fixture
def mac(monkeypatch):
    for name in ("Metal", "objc"):
        monkeypatch.setitem(sys.modules, name, mock_metal)
    monkeypatch.delitem(sys.modules, "satura.runtime.metal", raising=False)
    monkeypatch.setattr(mock_metal, "devices", [mock_metal.Device(family=2002), mock_metal.Device()])
    yield mock_metal.devices[1]
    sys.modules.pop("satura.runtime.metal", None)


@pytest.fixture(params=["webgpu", "cuda:emulated", "metal:emulated", "cuda:h100", "metal:m2"])
def target(request):
    if mock := {"cuda:h100": "driver", "metal:m2": "mac"}.get(request.param):
        request.getfixturevalue(mock)
    return request.param


def run(program, *inputs):
    return [output.tolist() for output in program.run([x.ctypes.data for x in inputs])]


def lists(*arrays):
    return [array.tolist() for array in arrays]


def test_kernels_run_in_order_and_outputs_are_the_callers_own(target):
    program = GpuExecutable(plan(target, *CHAIN, "add y0 x0 y1"), {})
    first = program.run([X.ctypes.data])
    assert run(program, W) == lists(36 * W, 37 * W)
    assert lists(*first) == lists(36 * X, 37 * X)


def test_frozen_inputs_are_folded_once(target):
    made = plan(target, "once triple x1 k0", "once add k0 x2 k1", "add x0 k1 t0", "add t0 x2 y0")
    memory = {place("x1"): W, place("x2"): V}
    program = GpuExecutable(made, memory)
    assert run(program, X) == run(program, X) == lists(X + 3 * W + 2 * V)
    assert (program.plan, program.memory) == (made, memory)


def test_what_only_the_folding_reads_is_freed():
    alive = weakref.WeakSet()

    class Watched(EmulatedQueue):
        def allocate(self, nbytes):
            alive.add(buffer := super().allocate(nbytes))
            return buffer

    made = plan("cuda:emulated", "once triple x1 k0", "once triple k0 k1", "add x0 k1 y0")
    program = GpuExecutable(made, {place("x1"): W}, Watched())
    assert run(program, X) == lists(X + 9 * W)
    assert sum(buffer.data.size == BYTES for buffer in alive) == 3  # x0, k1 and y0


def test_unread_inputs_and_empty_tensors(target):
    made = plan(target, call("first x0 x2 y0", (BYTES, 0, BYTES)), structs.replace(call("triple x0 y0"), tasks=0))
    made = replace(made, inputs=(0, 1, 2), outputs=(*made.outputs, ((0, 3), made.outputs[0][1])))
    full, empty = GpuExecutable(made, {}).run([X.ctypes.data, 0, 0])
    assert (full.tolist(), empty.shape) == (X.tolist(), (0, 3))


def test_poison_shows_what_a_plan_fails_to_write(target):
    lazy = structs.replace(call("triple x0 t0"), tasks=1), structs.replace(call("first t0 x0 y0"), tasks=2)
    program = GpuExecutable(plan(target, *lazy), {})
    program.poison(0x7F)
    assert run(program, X) == [(3 * X[:32]).tolist() + [0x7F7F7F7F] * (SIZE - 32)]


def test_poison_shows_what_the_folding_fails_to_write(target):
    lazy = structs.replace(call("once triple x1 t0"), tasks=1), structs.replace(call("once first t0 x1 k0"), tasks=2)
    program = GpuExecutable(plan(target, *lazy, "first k0 x0 y0"), {place("x1"): W})
    program.poison(0x7F)
    assert run(program, X) == [(3 * W[:32]).tolist() + [0x7F7F7F7F] * (SIZE - 32)]


def test_bundled_arguments(target):
    made = plan(target, "triple x0 t0", "bundled x0 x1 t0 x2 t1", "bundled t1 x0 x1 x2 y0", inputs=(0, 1, 2))
    assert run(GpuExecutable(made, {}), X, W, V) == lists(12 * X + 5 * W + 8 * V)


def test_faults_are_raised_once(target):
    program = GpuExecutable(plan(target, "checked x0 t0", "triple t0 y0"), {})
    for bad, error in ((-1000, IndexError), (-2000, ZeroDivisionError)):
        with pytest.raises(error):
            run(program, np.where(np.arange(SIZE) == 70, bad, X).astype(np.int32))
        assert run(program, X) == lists(3 * X + 3)


def test_a_fault_in_the_folding_is_raised_by_every_call(target):
    program = GpuExecutable(plan(target, "once checked x1 k0", "add x0 k0 y0"), {place("x1"): W - 1500})
    for _ in range(2):
        with pytest.raises(IndexError):
            run(program, X)


def test_threads_take_turns(target):
    program = GpuExecutable(plan(target, *CHAIN), {})
    inputs = [X + n for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: run(program, x), inputs)) == [lists(36 * x) for x in inputs]


def test_timing_is_of_one_call_and_changes_no_result(target):
    program = GpuExecutable(plan(target, *CHAIN), {})
    run(program, X)
    if target in ("cuda:h100", "metal:m2"):  # The mocks' clocks count 10 microseconds a kernel, and evictions too.
        assert program.seconds() == pytest.approx(4e-5)
    assert program.seconds() > 0
    assert run(program, W) == lists(36 * W)


@pytest.mark.parametrize("nbytes", [1, 6, 8, 1027])
def test_transfers_of_any_length(target, nbytes):
    queue, data, back = open_queue(target), np.arange(1, nbytes + 1).astype(np.uint8), np.zeros(nbytes, np.uint8)
    span = Range(queue.allocate(256 + nbytes), 256, nbytes)
    queue.upload(span, data)
    queue.download(span, back)
    assert back.tolist() == data.tolist()


@pytest.mark.parametrize("target", ["webgpu", "cuda:h100", "metal:m2"], indirect=True)
def test_too_much_memory_is_an_error(target):
    with pytest.raises(DeviceError):
        open_queue(target).allocate(1 << 50)


def test_a_missing_kernel_is_an_error(target):
    with pytest.raises(DeviceError):
        run(GpuExecutable(plan(target, structs.replace(call("triple x0 y0"), name="absent")), {}), X)


# Targets.


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "cuda:01", "webgpu:0", "CUDA", None])
def test_unknown_targets(name):
    with pytest.raises(OptionError, match="cuda:emulated"):
        describe(name)


@pytest.mark.parametrize("name", [name for name in TARGETS if ":" in name])
def test_described_targets_need_no_device(name, monkeypatch):
    monkeypatch.setattr(devices, "_real_queue", None)
    device = describe(name)
    assert device.target == name
    assert ("emulated" in device.name) == ("emulated" in name)
    made = GpuExecutable(plan(name, *CHAIN), {}).plan
    assert bool(made.libraries[0].code) == (name not in ("metal:m2", "webgpu:baseline"))


@pytest.mark.parametrize(("name", "package"), [("cuda", "cuda.bindings"), ("webgpu", "wgpu"), ("metal", "Metal")])
def test_a_missing_package_is_named(name, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"satura.runtime.{name.replace('cuda', 'cuda.driver')}", raising=False)
    with pytest.raises(DeviceError, match=re.escape(f"pip install 'satura[{name}]'")):
        describe(name)


# WebGPU.


def test_a_software_adapter_says_so():
    adapter, device = wgpu.gpu.request_adapter_sync(), describe("webgpu")
    assert ("on the CPU" in device.name) == (adapter.info["adapter_type"] == "CPU")
    assert device.gpu.group_shared == adapter.limits["max-compute-workgroup-storage-size"]


def test_no_adapter(monkeypatch):
    monkeypatch.setenv("WGPUPY_WGPU_ADAPTER_NAME", "none of this name")
    with pytest.raises(DeviceError, match="mesa-vulkan-drivers"):
        webgpu.open_queue.__wrapped__()


def test_an_arena_may_exceed_the_largest_buffer_and_a_tensor_may_not(monkeypatch):
    limits = {"max-buffer-size": 1024, "max-storage-buffer-binding-size": 1024}
    queue = webgpu.WebGpuQueue(wgpu.gpu.request_adapter_sync(), limits)
    made = plan("webgpu", *CHAIN)
    monkeypatch.setattr(workspace, "describe", lambda _: queue.describe())
    assert run(GpuExecutable(made, {}, queue), X) == lists(36 * X)
    with pytest.raises(UnsupportedError, match=r"1028 bytes .* at most 1024"):
        run(GpuExecutable(replace(made, calls=(call("triple x0 y0", (1028, BYTES)),)), {}, queue), X)


def test_a_grid_wider_than_webgpu_allows():
    source = """
        @group(0) @binding(0) var<storage, read_write> seen: array<u32>;
        @compute @workgroup_size(1) fn kernel0(@builtin(workgroup_id) id: vec3<u32>) {
            let task = id.x + 65535u * id.y;
            if task < 70000u { seen[task] += task; }
        }"""
    queue, seen = open_queue("webgpu"), np.zeros(70_000, np.uint32)
    span = Range(queue.allocate(seen.nbytes), 0, seen.nbytes)
    queue.record([Dispatch(Library(source, b""), "kernel0", (span,), len(seen), 1, 0)])()
    queue.download(span, seen.view(np.uint8))
    assert (seen == np.arange(len(seen))).all()


@pytest.mark.parametrize("lines", [CHAIN, ("bundled x0 x0 x0 x0 y0",)])
def test_webgpu_is_timed_by_the_devices_clock(lines, monkeypatch):
    if not webgpu._tick_seconds(open_queue("webgpu")._device):
        pytest.skip("there are no timestamps")
    monkeypatch.setattr(webgpu, "host_seconds", None)
    program = GpuExecutable(plan("webgpu", *lines), {})
    run(program, X)
    timer, spans = program.queue.timer(program._commands, []), []
    whole = timing.host_seconds(lambda: spans.append(timer()))
    assert 0 < spans[0] < whole  # A span in another unit, or from a stamp that was never written, would not fit.


def test_without_timestamps_webgpu_reads_nothing_back_while_it_is_timed(monkeypatch):
    program, done = GpuExecutable(plan("webgpu", *CHAIN), {}), []
    run(program, X)
    queue = program.queue._device.queue
    for name in ("submit", "on_submitted_work_done_sync", "read_buffer"):
        real = getattr(queue, name)
        monkeypatch.setattr(queue, name, lambda *x, name=name, real=real: done.append(name) or real(*x))
    monkeypatch.setattr(webgpu, "_tick_seconds", lambda device: 0)
    assert program.queue.timer(program._commands, [])() > 0
    assert done == ["submit", "on_submitted_work_done_sync"] * 2


# NVRTC.

HUNGRY = """
extern "C" __global__ void __launch_bounds__(1024) spills(float *p, int n) {
    float a[70];
    _Pragma("unroll") for (int i = 0; i < 70; i++) a[i] = p[i * n];
    for (int j = 0; j < n; j++) _Pragma("unroll") for (int i = 0; i < 70; i++) a[i] = a[i] * a[(i + 7) % 70] + p[j];
    _Pragma("unroll") for (int i = 0; i < 70; i++) p[i * n] = a[i];
}
extern "C" __global__ void fixed(float *p) { __shared__ float s[100]; s[threadIdx.x] = *p; __syncthreads(); *p = s[4]; }
extern "C" __global__ void dynamic(float *p) { extern __shared__ float d[]; d[threadIdx.x] = 1 / *p; *p = d[4]; }
"""


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90", "sm_120"])
def test_usage_is_what_ptxas_reports(architecture):
    if architecture == "sm_120" and Version(nvrtc.version()) < Version("12.8"):
        pytest.skip("this NVRTC is older than the architecture")
    cubin, log = nvrtc.compile_text(HUNGRY, architecture, ["--ptxas-options=-v"])
    reported = {}
    for part in log.split("Compiling entry function '")[1:]:
        numbers = (re.search(rf"(\d+) {what}", part) for what in ("registers", "bytes stack frame", "bytes smem"))
        reported[part.partition("'")[0]] = nvrtc.Usage(*(int(found[1]) if found else 0 for found in numbers))
    assert nvrtc.usage(cubin) == reported
    assert (reported["spills"].spilled_bytes > 0, reported["fixed"].shared) == (True, 400)


def test_nvrtc_reports_errors_and_timeouts():
    with pytest.raises(ToolchainError, match='"nonsense" is undefined'):
        build("__global__ void kernel0() { nonsense; }", described("h100"), timeout=60)
    with pytest.raises(ToolchainError, match="timed out"):
        build(HUNGRY, described("a100"), timeout=1e-6)


# CUDA.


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


# Metal.


def test_metal_is_described_by_its_device_and_needs_apple_silicon(mac):
    mac.family = 2002
    with pytest.raises(DeviceError, match="Apple silicon"):
        describe("metal")
    mac.family = 1007
    device = describe("metal")
    assert (device.name, device.target, device.gpu.tensor_bytes) == ("Apple M9", "metal", 1 << 28)


def test_a_call_is_one_command_buffer(mac):
    run(GpuExecutable(plan("metal:m2", *CHAIN, "bundled y0 x0 x0 x0 y1"), {}), X)
    assert len(mac.committed) == 1


def test_metal_empties_its_caches_before_each_timed_call(mac):
    program = GpuExecutable(plan("metal:m2", *CHAIN), {})
    run(program, X)
    program.seconds()
    evictions, calls = mac.committed[1::2], mac.committed[2::2]
    assert {tuple(map(type, x.commands)) for x in evictions} == {(Copy,)}
    assert all(x.commands[0].source.nbytes >= described("m2").caches[-1] for x in evictions)
    assert [len(x.commands) for x in calls] == [len(CHAIN)] * len(evictions)


def test_metals_buffers_go_with_their_plan(mac, monkeypatch):
    alive, make = weakref.WeakSet(), mac.newBufferWithLength_options_
    monkeypatch.setattr(mac, "newBufferWithLength_options_", lambda *x: alive.add(made := make(*x)) or made)
    program = GpuExecutable(plan("metal:m2", *CHAIN), {})
    run(program, X)
    program.seconds()
    assert alive
    del program
    gc.collect()
    assert not alive


def test_a_pyobjc_that_leaks_buffers_is_named(mac, monkeypatch):
    monkeypatch.setattr(mock_metal, "__version__", "12.2.2")
    with pytest.warns(RuntimeWarning, match=r"PyObjC 12\.2\.2 never frees"):
        describe("metal")


@pytest.mark.parametrize(
    ("extra", "package", "release", "accepted"),
    [
        ("metal", "pyobjc-framework-Metal", "12.2.2", False),
        ("metal", "pyobjc-framework-Metal", "13.0", True),
        # What PyTorch's builds for CUDA 12.6 and 13.0 pin.
        ("cuda", "cuda-bindings", "12.9.4", True),
        ("cuda", "cuda-toolkit", "12.6.3", True),
        ("cuda", "cuda-bindings", "13.0.3", True),
        ("cuda", "cuda-toolkit", "13.0.2", True),
    ],
)
def test_the_releases_that_an_extra_accepts(extra, package, release, accepted):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    [wanted] = (x for x in map(Requirement, project["optional-dependencies"][extra]) if x.name == package)
    assert (release in wanted.specifier) == accepted


def test_metals_errors_are_reported(mac):
    made = plan("metal:m2", *CHAIN)
    with pytest.raises(DeviceError, match=r"(?s)could not make a library.*nonsense"):
        run(GpuExecutable(replace(made, libraries=(Library("nonsense", b""),)), {}), X)
    with pytest.raises(DeviceError, match="Metal failed to run"):
        run(GpuExecutable(replace(made, calls=(call("triple x0 y0", (8, BYTES)),)), {}), X)
