"""Builds GPU source as C++ for this machine, and runs commands on the engine in include/. `gpu.devices` calls it.
docs/emulators.md says which errors it catches."""

import ctypes
import functools
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from satura.codegen.gpu.prelude import DialectName, prelude
from satura.errors import DeviceError
from satura.ir.tiles.gpu.warpgroups import MOST_DIMS, TensorMap
from satura.runtime import toolchain
from satura.runtime.gpu.queue import Bytes, Command, Copy, Dispatch, Range, whole_words
from satura.runtime.memory import aligned

_INCLUDE = Path(__file__).with_name("include")
_FLAGS = ("-std=gnu++14", "-fno-exceptions", "-fno-rtti", f"-I{_INCLUDE}")
# Most kernels run once, so the time to compile counts as much as the time to run.
_KERNEL_FLAGS = (*_FLAGS, "-Og", "-fvisibility=hidden", "-Wno-attributes", "-Wno-unknown-pragmas")
_POISON = 0xFF  # A NaN of every float type.
_BINDING_ALIGNMENT = 256

_KERNEL = re.compile(
    r"\b(?:__global__|kernel)\s+void\s+(?:__launch_bounds__\((?P<threads>\d+)[^)]*\)\s*)?"
    r"(?P<name>\w+)\s*\((?P<parameters>[^{;]*)\)\s*\{"
)
_METAL_ARGUMENTS = {
    "[[threadgroup(0)]]": "Argument{shared}",
    "[[threadgroup_position_in_grid]]": "engine.group()",
    "[[thread_position_in_threadgroup]]": "engine.member()",
}

_lock = threading.Lock()  # The engine keeps a launch in global variables, which are the fastest to access.


def build(source: str, dialect: DialectName, timeout: float | None = None) -> bytes:
    """Compile the prelude of a dialect and the kernels in `source`, as C++, to a library that the engine can run."""
    if dialect not in ("cuda", "metal"):
        raise DeviceError(f"the emulator runs cuda and metal, not {dialect!r}")
    head = ('#include "cuda_builtins.h"\n' if dialect == "cuda" else "") + prelude(dialect)
    exports = map(_export, _KERNEL.finditer(re.sub(r"//.*", "", source)))
    text = "\n".join([head, '#line 1 "kernels"', source, *exports, ""])
    return toolchain.build(text, timeout=timeout, flags=_KERNEL_FLAGS, language="C++").read_bytes()


def _export(kernel: re.Match[str]) -> str:
    """The line that tells the engine how to call a kernel."""
    arguments: list[str] = []
    access: dict[int, str] = {}
    parameters = kernel["parameters"].split(",")
    if places := re.search(r"Places<(\d+), (\d+)>", kernel["parameters"]):
        arguments, parameters = [f"*(const {places[0]} *)binding"], []
        access = dict(enumerate("r" * int(places[1]) + "w" * int(places[2])))
    for position, parameter in enumerate(parameters):
        if builtin := next((value for key, value in _METAL_ARGUMENTS.items() if key in parameter), None):
            arguments.append(builtin)
            continue
        buffer = re.search(r"\[\[buffer\((\d+)\)\]\]", parameter)
        number = int(buffer[1]) if buffer else position
        kind = "TensorMap" if " TensorMap " in parameter else "Argument"
        access[number] = "r" if re.search(r"\bconst\b.*(\*|TensorMap)", parameter) else "w"
        arguments.append(f"{kind}{{binding[{number}]}}")
    modes = "".join(access.get(number, "r") for number in range(max(access, default=-1) + 1))
    return f'EXPORT_KERNEL({kernel["name"]}, "{modes}", {kernel["threads"] or "MOST_THREADS"}, {", ".join(arguments)})'


@functools.cache
def _engine() -> Callable[..., bytes | None]:
    source = (_INCLUDE / "engine.cpp").read_text(encoding="utf-8")
    emulate = toolchain.load(toolchain.build(source, flags=_FLAGS, language="C++").read_bytes()).satura_emulate
    emulate.argtypes = [ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 5, ctypes.c_void_p]
    emulate.restype = ctypes.c_char_p
    return emulate


@dataclass(frozen=True, eq=False)
class _Buffer:
    data: Bytes


def _bytes(span: Range) -> Bytes:
    data: Bytes = span.buffer.data
    if not 0 <= span.offset <= span.offset + span.nbytes <= len(data):
        raise DeviceError(f"{span.nbytes} bytes at offset {span.offset} do not fit a buffer of {len(data)} bytes")
    return data[span.offset :][: span.nbytes]


def _packed(binding: int, described: TensorMap) -> Bytes:
    """A tensor map as the engine's `MappedTensor`."""
    itemsize, dims = described.stored.itemsize, len(described.sizes)
    rows = (np.pad(x, (0, MOST_DIMS - dims)) for x in (described.sizes, (itemsize, *described.strides), described.box))
    head = binding, described.offset, itemsize, described.rounds, dims
    return np.concatenate([head, *rows], dtype=np.int64).view(np.uint8)


def _copy(source: Bytes, target: Bytes) -> None:
    if source.size != target.size:
        raise DeviceError(f"{source.size} bytes cannot be copied to {target.size} bytes")
    np.copyto(target, source.reshape(target.shape), casting="no")


class EmulatedQueue:
    """A `Queue` whose device is this machine. It is synchronous: work is done when `submit` returns."""

    def __init__(self) -> None:
        self.transactions: dict[str, int] | None = None
        """If a dict, each launch adds to its kernel's entry the 32-byte sectors of global memory that warps touch."""

    def allocate(self, nbytes: int) -> _Buffer:
        data = aligned(whole_words(nbytes))
        data.fill(_POISON)
        return _Buffer(data)

    def upload(self, target: Range, data: Bytes) -> None:
        _copy(data, _bytes(target))

    def download(self, source: Range, data: Bytes) -> None:
        _copy(_bytes(source), data)

    def record(self, commands: Sequence[Command]) -> Callable[[], None]:
        steps = [self._prepare(command) for command in commands]

        def submit() -> None:
            for step in steps:
                step()

        return submit

    def _prepare(self, command: Command) -> Callable[[], None]:
        if isinstance(command, Copy):
            return functools.partial(_copy, _bytes(command.source), _bytes(command.target))
        try:
            kernel = ctypes.c_char.in_dll(toolchain.load(command.library.code), f"emulated_{command.name}")
        except ValueError:
            raise DeviceError(f"the library has no kernel named {command.name}") from None
        for number, span in enumerate(command.bindings):
            if span.offset % _BINDING_ALIGNMENT:
                raise DeviceError(f"{command.name}: binding {number} is misaligned, at offset {span.offset}")
        memory = [*map(_bytes, command.bindings), *(_packed(*each) for each in command.maps)]
        return functools.partial(self._launch, command, ctypes.addressof(kernel), memory)

    def _launch(self, command: Dispatch, kernel: int, memory: Sequence[Bytes]) -> None:
        ranges = np.array([(data.ctypes.data, data.size) for data in memory], np.int64)
        counts, count = self.transactions, ctypes.c_int64()
        sizes = len(ranges), command.groups, command.threads, command.shared, command.cooperative
        with _lock:
            if fault := _engine()(kernel, ranges.ctypes.data, *sizes, None if counts is None else ctypes.byref(count)):
                raise DeviceError(f"{command.name}: {fault.decode()}{_quotation(fault, command.library.source)}")
            if counts is not None:
                counts[command.name] = counts.get(command.name, 0) + count.value


def _quotation(fault: bytes, source: str) -> str:
    """The lines of the source that a fault names."""
    named = {int(number) for number in re.findall(rb"\bline (\d+)", fault)}
    return "".join(f"\n{at:5} | {line.strip()}" for at, line in enumerate(source.split("\n"), 1) if at in named)
