"""The format of plan files: safetensors whose tensors are the weights and the native code, with a JSON header.
`runtime.plan_files` writes and reads them through this."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from satura.errors import FileFormatError
from satura.ir.dtypes import Array
from satura.plan.plan import Library, Place, Plan

FORMAT = "satura-plan"
VERSION = 4
_READABLE = ("1", "2", "3", "4")  # Earlier versions lack only fields that have a default.
_DRIVERS = ("driver.parallel", "driver.serial")  # builds of the CPU's driver, with OpenMP and without


@dataclass(frozen=True)
class Header:
    processor: str
    instruction_set: tuple[str, ...]  # the features of the hardware that the native code relies on
    plan: Plan  # On disk its libraries have only their source, and their code is in the tensors.
    places: tuple[Place, ...]  # those whose contents are in the tensors
    interface: Any  # JSON that says how the plan is called


def write(path: Path, header: Header, memory: Mapping[Place, Array], drivers: tuple[bytes, ...], name: str) -> None:
    """Write straight to `path`. An error calls the file `name`, since `path` may be a temporary one."""
    libraries = header.plan.libraries
    blobs = {f"library.{number}": library.code for number, library in enumerate(libraries)}
    blobs |= zip(_DRIVERS, drivers, strict=False)
    tensors = {key: np.frombuffer(code, np.uint8) for key, code in blobs.items()}
    tensors |= {_name(place): array.reshape(-1).view(np.uint8) for place, array in memory.items()}
    bare = with_code(header.plan, [b""] * len(libraries))
    text = msgspec.json.encode(replace(header, plan=bare)).decode()
    metadata = {
        "format": FORMAT,
        "version": _version(header.plan),
        "header": text,
        "checksum": _checksum(text, tensors),
    }
    try:
        safetensors.numpy.save_file(tensors, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {name}: {error}") from error


def _version(plan: Plan) -> str:
    """The oldest that can run the plan. A reader of version 3 would run a loop's body once, and one of version 2
    would launch some kernels with too few parameters."""
    if plan.loops:
        return "4"
    return "3" if any(call.launch and (call.launch.maps or call.launch.symbols) for call in plan.calls) else "2"


def read(path: Path, copy: Callable[[Array], Array]) -> tuple[Header, dict[Place, Array], tuple[bytes, ...]]:
    """The header, memory and drivers that were written. `copy` moves each tensor to where the caller wants it."""
    path.open("rb").close()  # The system's own error names a missing file or a folder best.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise FileFormatError(f"{path} is a safetensors file, but not a Satura plan")
            if (found := metadata.get("version")) not in _READABLE:
                raise FileFormatError(f"{path} has format version {found}, and this Satura reads {VERSION}; upgrade it")
            tensors = {name: copy(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
        if metadata.get("checksum") != _checksum(metadata.get("header", ""), tensors):
            raise FileFormatError(f"{path} is damaged: its checksum does not match")
        header = msgspec.json.decode(metadata["header"], type=Header)
    except (safetensors.SafetensorError, msgspec.DecodeError, TypeError) as error:
        raise FileFormatError(f"{path} is damaged, or is not a Satura plan: {error}") from error
    plan = with_code(header.plan, [tensors[f"library.{n}"].tobytes() for n in range(len(header.plan.libraries))])
    drivers = tuple(tensors[name].tobytes() for name in _DRIVERS if name in tensors)
    return replace(header, plan=plan), {place: tensors[_name(place)] for place in header.places}, drivers


def with_code(plan: Plan, codes: list[bytes]) -> Plan:
    """The plan with other native code for each of its libraries."""
    return replace(plan, libraries=tuple(Library(x.source, y) for x, y in zip(plan.libraries, codes, strict=True)))


def _name(place: Place) -> str:
    return f"{place.kind}.{place.at}"


def _checksum(header: str, tensors: Mapping[str, Array]) -> str:
    value = zlib.crc32(header.encode())
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].data, zlib.crc32(f"{name} {tensors[name].size}".encode(), value))
    return f"{value:08x}"
