"""What every GPU runtime promises: WebGPU on a real adapter, the emulators, and CUDA and Metal on mocks."""

import re
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from gpu_plans import BYTES, CHAIN, SIZE, V, W, X, call, lists, place, plan, run
from msgspec import structs

from satura.errors import DeviceError, OptionError
from satura.options import TARGETS
from satura.runtime.emulator import EmulatedQueue
from satura.runtime.gpu import devices
from satura.runtime.gpu.devices import describe, open_queue
from satura.runtime.gpu.executable import GpuExecutable
from satura.runtime.gpu.queue import Range


@pytest.fixture(params=["webgpu", "cuda:emulated", "metal:emulated", "cuda:h100", "metal:m2"])
def target(request):
    if mock := {"cuda:h100": "driver", "metal:m2": "mac"}.get(request.param):
        request.getfixturevalue(mock)
    return request.param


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
