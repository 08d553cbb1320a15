"""The format of plan files: safetensors whose tensors are the weights and the native code, with a JSON header.
`runtime.plan_files` writes and reads them through this."""

import hashlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
VERSION = 5
_READABLE = ("1", "2", "3", "4", "5")  # Earlier versions lack only fields that have a default.
_DRIVERS = ("driver.parallel", "driver.serial")  # builds of the CPU's driver, with OpenMP and without


Memory = Mapping[Place, Array]


@dataclass(frozen=True)
class _Stored:
    plan: Plan  # Its libraries have only their source, and their code is in the tensors.
    places: tuple[Place, ...]  # those whose contents are in the tensors


@dataclass(frozen=True)
class _Header(_Stored):
    """It has the first plan itself, as the formats with only one had."""

    processor: str
    instruction_set: tuple[str, ...]
    interface: Any
    others: tuple[_Stored, ...] = ()
    repeats: dict[str, str] = field(default_factory=dict)  # the tensors that are left out, and the equal one of each


@dataclass(frozen=True)
class Contents:
    processor: str
    instruction_set: tuple[str, ...]  # the features of the hardware that the native code relies on
    plans: Sequence[tuple[Plan, Memory]]
    interface: Any  # JSON that says how the plans are called
    drivers: tuple[bytes, ...]


def write(path: Path, contents: Contents, name: str, is_extended: bool = False) -> None:
    """Write straight to `path`. An error calls the file `name`, since `path` may be a temporary one.

    `is_extended` says that the interface has what readers of earlier versions would pass over.
    """
    tensors = {key: np.frombuffer(code, np.uint8) for key, code in zip(_DRIVERS, contents.drivers, strict=False)}
    stored = []
    for at, (plan, memory) in enumerate(contents.plans):
        tensors |= {_name(at, "library", n): np.frombuffer(x.code, np.uint8) for n, x in enumerate(plan.libraries)}
        tensors |= {_name(at, *place): array.reshape(-1).view(np.uint8) for place, array in memory.items()}
        stored.append(_Stored(with_code(plan, [b""] * len(plan.libraries)), tuple(memory)))
    first, *others = stored
    repeats = _repeats(tensors) if others else {}
    tensors = {key: x for key, x in tensors.items() if key not in repeats}
    hardware = contents.processor, contents.instruction_set
    header = _Header(first.plan, first.places, *hardware, contents.interface, tuple(others), repeats)
    text, version = msgspec.json.encode(header).decode(), "5" if is_extended or others else _version(first.plan)
    metadata = {"format": FORMAT, "version": version, "header": text, "checksum": _checksum(text, tensors)}
    try:
        safetensors.numpy.save_file(tensors, path, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {name}: {error}") from error


def _repeats(tensors: Mapping[str, Array]) -> dict[str, str]:
    """Plans of one model often pack the same weights in the same way."""
    firsts: dict[bytes, str] = {}
    found = {key: firsts.setdefault(hashlib.sha256(x.data).digest(), key) for key, x in tensors.items()}
    return {key: first for key, first in found.items() if key != first}


def _version(plan: Plan) -> str:
    """The oldest that can run the plan. A reader of version 3 would run a loop's body once, and one of version 2
    would launch some kernels with too few parameters."""
    if plan.loops:
        return "4"
    return "3" if any(call.launch and (call.launch.maps or call.launch.symbols) for call in plan.calls) else "2"


def read(path: Path, copy: Callable[[Array], Array]) -> Contents:
    """What was written. `copy` moves each tensor to where the caller wants it."""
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
        header = msgspec.json.decode(metadata["header"], type=_Header)
    except (safetensors.SafetensorError, msgspec.DecodeError, TypeError) as error:
        raise FileFormatError(f"{path} is damaged, or is not a Satura plan: {error}") from error
    tensors |= {key: tensors[first] for key, first in header.repeats.items()}
    plans = []
    for at, stored in enumerate((header, *header.others)):
        codes = [tensors[_name(at, "library", n)].tobytes() for n in range(len(stored.plan.libraries))]
        plans.append((with_code(stored.plan, codes), {place: tensors[_name(at, *place)] for place in stored.places}))
    drivers = tuple(tensors[name].tobytes() for name in _DRIVERS if name in tensors)
    return Contents(header.processor, header.instruction_set, plans, header.interface, drivers)


def with_code(plan: Plan, codes: list[bytes]) -> Plan:
    """The plan with other native code for each of its libraries."""
    return replace(plan, libraries=tuple(Library(x.source, y) for x, y in zip(plan.libraries, codes, strict=True)))


def _name(plan: int, kind: str, at: int) -> str:
    return f"{plan}.{kind}.{at}" if plan else f"{kind}.{at}"


def _checksum(header: str, tensors: Mapping[str, Array]) -> str:
    value = zlib.crc32(header.encode())
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].data, zlib.crc32(f"{name} {tensors[name].size}".encode(), value))
    return f"{value:08x}"
