"""Fixtures that put mocks in the place of CUDA's driver and of Metal."""

import ctypes.util
import sys

import gpu_plans
import mock_cuda
import mock_metal
import pytest

from satura.runtime.cuda import driver as cuda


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
