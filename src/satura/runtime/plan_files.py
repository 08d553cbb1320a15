"""Saves a plan with all that it needs to run, and loads one as an executable, rebuilt if this hardware differs.
`compiler.saved` calls it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from satura.errors import FileFormatError, ToolchainError
from satura.plan import file
from satura.plan.plan import Plan
from satura.runtime.binding import AnyExecutable, build_for
from satura.runtime.cpu.executable import CpuExecutable
from satura.runtime.cpu.launch import build_driver
from satura.runtime.files import replacing
from satura.runtime.gpu.devices import describe, is_emulated
from satura.runtime.gpu.executable import GpuExecutable
from satura.runtime.memory import aligned_copy
from satura.targets.device import Device
from satura.targets.host import instruction_set


def save(
    path: str | os.PathLike[str], plans: Sequence[tuple[Plan, file.Memory]], interface: Any, is_extended: bool = False
) -> None:
    """Replace the file at `path` whole, or leave it as it was. `interface` is any JSON that a reader needs."""
    device = describe(plans[0][0].target)
    drivers = () if device.gpu else tuple(build_driver(openmp=x) or b"" for x in (True, False))
    with replacing(Path(path)) as draft:
        file.write(
            draft, file.Contents(device.name, _features(device), plans, interface, drivers), str(path), is_extended
        )


def load(path: str | os.PathLike[str]) -> tuple[list[AnyExecutable], Any]:
    """The executables in a plan file, and the interface that was saved with them."""
    contents = file.read(Path(path), aligned_copy)
    plans, drivers, device = contents.plans, contents.drivers, describe(contents.plans[0][0].target)
    if missing := [feature for feature in contents.instruction_set if feature not in _features(device)]:
        try:
            plans = [(file.with_code(x, [build_for(device, y.source) for y in x.libraries]), kept) for x, kept in plans]
            drivers = ()
        except ToolchainError as error:
            cause = f"{path} was built for {contents.processor}, and this machine lacks {', '.join(missing)}"
            raise FileFormatError(f"{cause}. It cannot be built again here: {error}") from error
    executables = [GpuExecutable(*x) if device.gpu else CpuExecutable(*x, device.cores, drivers) for x in plans]
    return executables, contents.interface


def _features(device: Device) -> tuple[str, ...]:
    """What code that is built for a device may rely on."""
    return (device.gpu.architecture,) if device.gpu and not is_emulated(device.target) else instruction_set()
