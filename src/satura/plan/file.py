"""Plan files: a safetensors file whose tensors are the weights and the native code, and whose header is JSON."""

import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from satura.errors import FileFormatError, ToolchainError
from satura.ir.dtypes import Array
from satura.plan.plan import Library, Place, Plan
from satura.runtime.binding import Runnable, build_for
from satura.runtime.cpu.executable import Executable
from satura.runtime.cpu.launch import build_driver
from satura.runtime.files import replacing
from satura.runtime.gpu.devices import describe, is_emulated
from satura.runtime.gpu.executable import GpuExecutable
from satura.runtime.memory import aligned_copy
from satura.targets.device import Device
from satura.targets.host import instruction_set

FORMAT = "satura-plan"
VERSION = 2
_READABLE = ("1", "2")  # Version 1 lacks only what has a default: the fields for GPUs.


@dataclass(frozen=True)
class _Header:
    processor: str
    instruction_set: tuple[str, ...]
    plan: Plan  # with no native code, which is in the tensors
    places: tuple[Place, ...]
    interface: Any


def write(path: str | os.PathLike[str], plan: Plan, memory: Mapping[Place, Array], interface: Any) -> None:
    """Replace the file at `path` whole, or leave it as it was. `interface` is any JSON that a reader needs."""
    blobs = {f"library.{number}": library.code for number, library in enumerate(plan.libraries)}
    if plan.target == "cpu":
        blobs |= {
            "driver.parallel": build_driver(openmp=True) or b"",
            "driver.serial": build_driver(openmp=False) or b"",
        }
    device = describe(plan.target)
    tensors = {name: np.frombuffer(code, np.uint8) for name, code in blobs.items()}
    tensors |= {_name(place): array.reshape(-1).view(np.uint8) for place, array in memory.items()}
    bare = replace(plan, libraries=tuple(Library(library.source, b"") for library in plan.libraries))
    header = msgspec.json.encode(_Header(device.name, _features(device), bare, tuple(memory), interface)).decode()
    metadata = {"format": FORMAT, "version": str(VERSION), "header": header, "checksum": _checksum(header, tensors)}
    with replacing(Path(path)) as draft:
        try:
            safetensors.numpy.save_file(tensors, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error


def read(path: str | os.PathLike[str]) -> tuple[Runnable, Any]:
    """The executable in a plan file, and the interface that was written with it."""
    header, tensors = _parse(Path(path))
    plan, device = header.plan, describe(header.plan.target)
    if missing := [feature for feature in header.instruction_set if feature not in _features(device)]:
        try:
            codes = [build_for(device, library.source) for library in plan.libraries]
        except ToolchainError as error:
            cause = f"{path} was built for {header.processor}, and this machine lacks {', '.join(missing)}"
            raise FileFormatError(f"{cause}. It cannot be built again here: {error}") from error
    else:
        codes = [tensors[f"library.{number}"].tobytes() for number in range(len(plan.libraries))]
    libraries = tuple(Library(library.source, code) for library, code in zip(plan.libraries, codes, strict=True))
    plan, memory = replace(plan, libraries=libraries), {place: tensors[_name(place)] for place in header.places}
    if device.gpu:
        return GpuExecutable(plan, memory), header.interface
    drivers = () if missing else (tensors["driver.parallel"].tobytes(), tensors["driver.serial"].tobytes())
    return Executable(plan, memory, device.cores, drivers), header.interface


def _features(device: Device) -> tuple[str, ...]:
    """What code that is built for a device may rely on."""
    return (device.gpu.architecture,) if device.gpu and not is_emulated(device.target) else instruction_set()


def _parse(path: Path) -> tuple[_Header, dict[str, Array]]:
    path.open("rb").close()  # The system's own error names a missing file or a folder best.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise FileFormatError(f"{path} is a safetensors file, but not a Satura plan")
            if metadata.get("version") not in _READABLE:
                found = metadata.get("version")
                raise FileFormatError(f"{path} has format version {found}, and this Satura reads {VERSION}; upgrade it")
            tensors = {name: aligned_copy(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
        if metadata.get("checksum") != _checksum(metadata.get("header", ""), tensors):
            raise FileFormatError(f"{path} is damaged: its checksum does not match")
        return msgspec.json.decode(metadata["header"], type=_Header), tensors
    except (safetensors.SafetensorError, msgspec.DecodeError, TypeError) as error:
        raise FileFormatError(f"{path} is damaged, or is not a Satura plan: {error}") from error


def _name(place: Place) -> str:
    return f"{place.kind}.{place.at}"


def _checksum(header: str, tensors: Mapping[str, Array]) -> str:
    value = zlib.crc32(header.encode())
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].data, zlib.crc32(f"{name} {tensors[name].size}".encode(), value))
    return f"{value:08x}"
