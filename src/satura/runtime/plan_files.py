"""Saves a plan with all that it needs to run, and loads one as an executable, rebuilt if this hardware differs.
`compiler.saved` calls it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from satura.errors import FileFormatError, ToolchainError
from satura.ir.dtypes import Array
from satura.plan import file
from satura.plan.plan import Place, Plan
from satura.runtime.binding import AnyExecutable, build_for
from satura.runtime.cpu.executable import CpuExecutable
from satura.runtime.cpu.launch import build_driver
from satura.runtime.files import replacing
from satura.runtime.gpu.devices import describe, is_emulated
from satura.runtime.gpu.executable import GpuExecutable
from satura.runtime.memory import aligned_copy
from satura.targets.device import Device
from satura.targets.host import instruction_set


def save(path: str | os.PathLike[str], plan: Plan, memory: Mapping[Place, Array], interface: Any) -> None:
    """Replace the file at `path` whole, or leave it as it was. `interface` is any JSON that a reader needs."""
    device = describe(plan.target)
    drivers = () if device.gpu else tuple(build_driver(openmp=x) or b"" for x in (True, False))
    header = file.Header(device.name, _features(device), plan, tuple(memory), interface)
    with replacing(Path(path)) as draft:
        file.write(draft, header, memory, drivers, str(path))


def load(path: str | os.PathLike[str]) -> tuple[AnyExecutable, Any]:
    """The executable in a plan file, and the interface that was saved with it."""
    header, memory, drivers = file.read(Path(path), aligned_copy)
    plan, device = header.plan, describe(header.plan.target)
    if missing := [feature for feature in header.instruction_set if feature not in _features(device)]:
        try:
            plan, drivers = file.with_code(plan, [build_for(device, x.source) for x in plan.libraries]), ()
        except ToolchainError as error:
            cause = f"{path} was built for {header.processor}, and this machine lacks {', '.join(missing)}"
            raise FileFormatError(f"{cause}. It cannot be built again here: {error}") from error
    executable = GpuExecutable(plan, memory) if device.gpu else CpuExecutable(plan, memory, device.cores, drivers)
    return executable, header.interface


def _features(device: Device) -> tuple[str, ...]:
    """What code that is built for a device may rely on."""
    return (device.gpu.architecture,) if device.gpu and not is_emulated(device.target) else instruction_set()
