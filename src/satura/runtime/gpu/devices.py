"""From the option `device` to a description, a compiler and a queue. A runtime is imported when it is asked for."""

import importlib
import re
import threading
from dataclasses import replace
from types import ModuleType
from typing import Any

from satura.cost.device import Device, described, host
from satura.errors import DeviceError, OptionError
from satura.runtime.gpu.queue import Queue

# The data file of each target that needs no device to be described.
_DESCRIBED = {
    "cuda:h100": "h100",
    "cuda:a100": "a100",
    "cuda:rtx4090": "rtx4090",
    "metal:m2": "m2",
    "webgpu:baseline": "webgpu",
}
_EMULATED = {"cuda:emulated": "h100", "metal:emulated": "m2"}
TARGETS = ("cpu", "cuda", "webgpu", "metal", *_EMULATED, *_DESCRIBED)
"""`cuda:N` is valid too, for the device of that number."""

_INSTALL = {
    "cuda": "on Linux, run `pip install 'satura[cuda]'`",
    "nvrtc": "on Linux, run `pip install 'satura[cuda]'`",
    "webgpu": "run `pip install 'satura[webgpu]'`",
    "metal": "on macOS, run `pip install 'satura[metal]'`",
}


_opening = threading.Lock()  # so that a device has one queue


def check_target(target: object) -> None:
    if not isinstance(target, str) or not (target in TARGETS or re.fullmatch(r"cuda:(0|[1-9][0-9]{0,3})", target)):
        raise OptionError(f"unknown device {target!r}; the devices are {', '.join(TARGETS)}, and cuda:N")


def is_emulated(target: str) -> bool:
    return target in _EMULATED


def is_described(target: str) -> bool:
    return target in _DESCRIBED


def compiler_release(device: Device) -> str:
    """That of the compiler which `build` uses, if it is not the system's."""
    if device.gpu and device.gpu.dialect == "cuda" and not is_emulated(device.target):
        return f"NVRTC {_runtime('nvrtc', device.target).version()}"
    return ""


def describe(target: str) -> Device:
    """For a real target, the nearest data file with all that the driver tells in place of its figures."""
    check_target(target)
    if target == "cpu":
        return host()
    if target in _DESCRIBED:
        return described(_DESCRIBED[target])
    if target in _EMULATED:
        model = described(_EMULATED[target])
        return replace(model, name=f"{model.name}, emulated on the CPU", target=target)
    device: Device = _real_queue(target).describe()
    return replace(device, target=target)


def build(source: str, device: Device, timeout: float | None = None) -> bytes:
    """The code of a library. Metal and WebGPU have none: they compile its source when they load it."""
    assert device.gpu
    if is_emulated(device.target):
        from satura.runtime.gpu import emulator

        return emulator.build(source, device.gpu.dialect, timeout)
    if device.gpu.dialect == "cuda":
        code: bytes = _runtime("nvrtc", device.target).build(source, device.gpu.architecture, timeout)
        return code
    return b""


def open_queue(target: str) -> Queue:
    """A described target runs on a real device of its kind."""
    check_target(target)
    if target == "cpu":
        raise OptionError("the device 'cpu' is not a GPU")
    if is_emulated(target):
        from satura.runtime.gpu.emulator import EmulatedQueue

        return EmulatedQueue()
    queue: Queue = _real_queue(target)
    return queue


def _real_queue(target: str) -> Any:
    kind, _, variant = target.partition(":")
    runtime = _runtime(kind, target)
    with _opening:
        if kind != "cuda":
            return runtime.open_queue()
        if target in _DESCRIBED:
            return runtime.open_queue(runtime.find(described(_DESCRIBED[target])))
        return runtime.open_queue(int(variant or 0))


def _runtime(name: str, target: str) -> ModuleType:
    try:
        return importlib.import_module(f"satura.runtime.gpu.{name}")
    except ImportError as error:
        raise DeviceError(f"device {target!r} needs a package that is missing ({error}): {_INSTALL[name]}") from error
