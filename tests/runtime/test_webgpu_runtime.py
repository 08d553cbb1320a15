"""What only the WebGPU runtime does, on a real adapter."""

from dataclasses import replace

import numpy as np
import pytest
import wgpu
from gpu_plans import BYTES, CHAIN, X, call, lists, plan, run

from satura.errors import DeviceError, UnsupportedError
from satura.plan.plan import Library
from satura.runtime import webgpu
from satura.runtime.gpu import timing, workspace
from satura.runtime.gpu.devices import describe, open_queue
from satura.runtime.gpu.executable import GpuExecutable
from satura.runtime.gpu.queue import Dispatch, Range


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
    timer, spans = program.queue.timer(program._latest.commands, []), []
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
    assert program.queue.timer(program._latest.commands, [])() > 0
    assert done == ["submit", "on_submitted_work_done_sync"] * 2
