"""From the option `device` to a description, a compiler and a queue. A runtime is imported when it is asked for."""

import importlib
import threading
from dataclasses import replace
from types import ModuleType
from typing import Any

from satura.errors import DeviceError, OptionError
from satura.options import DESCRIBED, EMULATED, check_target
from satura.runtime.gpu.queue import Queue
from satura.targets.device import Device, described
from satura.targets.host import host

_INSTALL = {
    "cuda": "on Linux, run `pip install 'satura[cuda]'`",
    "nvrtc": "on Linux, run `pip install 'satura[cuda]'`",
    "webgpu": "run `pip install 'satura[webgpu]'`",
    "metal": "on macOS, run `pip install 'satura[metal]'`",
}

_MODULES = {"cuda": "cuda.driver", "nvrtc": "cuda.nvrtc"}
_opening = threading.Lock()  # so that a device has one queue


def is_emulated(target: str) -> bool:
    return target in EMULATED


def is_described(target: str) -> bool:
    return target in DESCRIBED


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
    if target in DESCRIBED:
        return described(DESCRIBED[target])
    if target in EMULATED:
        model = described(EMULATED[target])
        return replace(model, name=f"{model.name}, emulated on the CPU", target=target)
    device: Device = _real_queue(target).describe()
    return replace(device, target=target)


def survey() -> dict[str, Device | str]:
    """Each GPU target with its description, or with the reason why this machine cannot offer it."""

    def probe(target: str) -> Device | str:
        try:
            return describe(target)
        except DeviceError as error:
            return str(error)

    found = {"cuda": probe("cuda")}
    while isinstance(found["cuda"], Device) and isinstance(more := probe(f"cuda:{len(found)}"), Device):
        found[more.target] = more
    return found | {target: probe(target) for target in ("webgpu", "metal", *EMULATED, *DESCRIBED)}


def build(source: str, device: Device, timeout: float | None = None) -> bytes:
    """The code of a library. Metal and WebGPU have none: they compile its source when they load it."""
    assert device.gpu
    if is_emulated(device.target):
        from satura.runtime.emulator import queue as emulator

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
        from satura.runtime.emulator.queue import EmulatedQueue

        return EmulatedQueue()
    queue: Queue = _real_queue(target)
    return queue


def _real_queue(target: str) -> Any:
    kind, _, variant = target.partition(":")
    runtime = _runtime(kind, target)
    with _opening:
        if kind != "cuda":
            return runtime.open_queue()
        if target in DESCRIBED:
            return runtime.open_queue(runtime.find(described(DESCRIBED[target])))
        return runtime.open_queue(int(variant or 0))


def _runtime(name: str, target: str) -> ModuleType:
    try:
        return importlib.import_module(f"satura.runtime.{_MODULES.get(name, name)}")
    except ImportError as error:
        raise DeviceError(f"device {target!r} needs a package that is missing ({error}): {_INSTALL[name]}") from error
