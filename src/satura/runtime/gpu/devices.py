"""Takes a target, the value of the option `device`, and gives its description, its compiler or its queue.
The pipeline, the search and GPU executables call it. A new back end is a row of `_BACK_ENDS`."""

import importlib
import threading
from dataclasses import replace
from typing import Any, NamedTuple

from satura.errors import DeviceError, OptionError
from satura.options import DESCRIBED, EMULATED, check_target
from satura.runtime import emulator
from satura.runtime.gpu.queue import DeviceQueue, Queue
from satura.targets.device import Device, described
from satura.targets.host import host


class _BackEnd(NamedTuple):
    """Modules of `satura.runtime`. Each needs an optional package, so it is imported only when it is used."""

    driver: str  # has `open_queue`, and `find` if it offers a choice of devices
    compiler: str | None  # has `NAME`, `version` and `build`. It is None if the driver compiles source itself.
    install: str  # the advice if an import fails


_BACK_ENDS = {  # by what comes before the colon in a target
    "cuda": _BackEnd("cuda.driver", "cuda.nvrtc", "on Linux, run `pip install 'satura[cuda]'`"),
    "webgpu": _BackEnd("webgpu", None, "run `pip install 'satura[webgpu]'`"),
    "metal": _BackEnd("metal", None, "on macOS, run `pip install 'satura[metal]'`"),
}
_opening = threading.Lock()  # so that a device has one queue


def is_emulated(target: str) -> bool:
    return target in EMULATED


def is_described(target: str) -> bool:
    """Whether a data file describes the target, so that it can be compiled for on a machine that lacks it."""
    return target in DESCRIBED


def compiler_release(device: Device) -> str:
    """The name and release of the compiler that `build` uses. It is empty for the system's compiler, or for none."""
    if device.gpu and not is_emulated(device.target) and (compiler := _back_end(device.target).compiler):
        module = _import(compiler, device.target)
        return f"{module.NAME} {module.version()}"
    return ""


def describe(target: str) -> Device:
    """The target's limits and rates. For a real GPU, the driver's figures override those of the nearest data file."""
    check_target(target)
    if target == "cpu":
        return host()
    if target in DESCRIBED:
        return described(DESCRIBED[target])
    if target in EMULATED:
        model = described(EMULATED[target])
        return replace(model, name=f"{model.name}, emulated on the CPU", target=target)
    return replace(_real_queue(target).describe(), target=target)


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
    return found | {target: probe(target) for target in (*_BACK_ENDS, *EMULATED, *DESCRIBED) if target not in found}


def build(source: str, device: Device, timeout: float | None = None) -> bytes:
    """The code of a library. It is empty if the back end compiles source when it loads it."""
    assert device.gpu
    if is_emulated(device.target):
        return emulator.build(source, device.gpu.dialect, timeout)
    compiler = _back_end(device.target).compiler
    return _import(compiler, device.target).build(source, device.gpu.architecture, timeout) if compiler else b""


def open_queue(target: str) -> Queue:
    """The queue that runs plans for a target. A described target runs on a real device of its kind."""
    check_target(target)
    if target == "cpu":
        raise OptionError("the device 'cpu' is not a GPU")
    return emulator.EmulatedQueue() if is_emulated(target) else _real_queue(target)


def _real_queue(target: str) -> DeviceQueue:
    driver = _import(_back_end(target).driver, target)
    with _opening:
        queue: DeviceQueue = driver.open_queue(driver.find(target)) if hasattr(driver, "find") else driver.open_queue()
    return queue


def _back_end(target: str) -> _BackEnd:
    return _BACK_ENDS[target.partition(":")[0]]


def _import(module: str, target: str) -> Any:
    try:
        return importlib.import_module(f"satura.runtime.{module}")
    except ImportError as error:
        advice = _back_end(target).install
        raise DeviceError(f"device {target!r} needs a package that is missing ({error}): {advice}") from error
