"""What only the Metal runtime does, on a mock of PyObjC."""

import gc
import tomllib
import weakref
from dataclasses import replace
from pathlib import Path

import mock_metal
import pytest
from gpu_plans import BYTES, CHAIN, X, call, plan, run
from packaging.requirements import Requirement

from satura.errors import DeviceError
from satura.plan.plan import Library
from satura.runtime.gpu.devices import describe
from satura.runtime.gpu.executable import GpuExecutable
from satura.runtime.gpu.queue import Copy
from satura.targets.device import described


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
