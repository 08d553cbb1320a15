"""Compiles CUDA source to cubins for `gpu.devices`, and tells the search what registers and shared memory they use.
NVRTC needs neither a toolkit nor a driver."""

import io
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from cuda.bindings import nvrtc
from elftools.elf.elffile import ELFFile

from satura.codegen.gpu.prelude import prelude
from satura.errors import DeviceError, ToolchainError
from satura.ir.tiles.gpu.instructions import WARPGROUP_ARCHITECTURE

NAME = "NVRTC"
# Never fast-math, and no multiply-add that the source does not spell out: the numerics rest on both.
FLAGS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")

# A record of the section .nv.info has a format, an attribute and two more bytes. In one format, those are a length.
_HEADER = struct.Struct("<BBH")
_WITH_LENGTH = 4
_REGISTERS, _STACK = 0x2F, 0x12  # attributes whose payload is the number of a symbol, and a value
_RESERVED_SHARED = 1024


@dataclass(frozen=True)
class Usage:
    """The resources that a compiled kernel needs."""

    registers: int  # of one thread
    spilled_bytes: int  # of one thread's stack, which also holds any array that could not be kept in registers
    shared: int  # bytes that are declared with a size, beside those that a launch asks for


def build(source: str, architecture: str, timeout: float | None = None) -> bytes:
    """The cubin of the prelude and this source."""
    text = prelude("cuda") + source
    if "WARPGROUP_PRODUCT" in source:
        if architecture != WARPGROUP_ARCHITECTURE:
            raise ToolchainError(f"its kernels use instructions that only {WARPGROUP_ARCHITECTURE} has")
        architecture += "a"
    if timeout is None:
        return compile_text(text, architecture)[0]
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(compile_text, text, architecture).result(timeout)[0]
    except TimeoutError:
        raise ToolchainError(f"NVRTC timed out after {timeout:g} s") from None
    finally:
        pool.shutdown(wait=False)  # NVRTC cannot be stopped, so a build that takes too long is left to end by itself.


def compile_text(text: str, architecture: str, flags: Sequence[str] = ()) -> tuple[bytes, str]:
    """A cubin, and the compiler's log."""
    version()
    program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"kernels.cu", 0, [], []))
    try:
        options = [flag.encode() for flag in (f"--gpu-architecture={architecture}", *FLAGS, *flags)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace")
        if status:
            raise ToolchainError(f"NVRTC {version()} failed for {architecture}:\n{log[:4000].rstrip(chr(0)).strip()}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:  # The bindings load the library at their first call.
        raise DeviceError(f"NVRTC is missing: run `pip install 'satura[cuda]'` ({error})") from error
    return f"{major}.{minor}"


def usage(cubin: bytes) -> dict[str, Usage]:
    """What each kernel of a cubin takes from a multiprocessor."""
    elf: Any = ELFFile(io.BytesIO(cubin))
    sections = {section.name: section for section in elf.iter_sections()}
    facts: dict[str, dict[int, int]] = {}
    for attribute, payload in _records(sections[".nv.info"].data() if ".nv.info" in sections else b""):
        if attribute in (_REGISTERS, _STACK):
            symbol, value = struct.unpack("<II", payload)
            facts.setdefault(sections[".symtab"].get_symbol(symbol).name, {})[attribute] = value
    # From sm_90 on, a kernel's section starts with the bytes that the driver reserves.
    reserved = _RESERVED_SHARED if _capability(elf) >= 90 else 0

    def shared(name: str) -> int:
        section = sections.get(f".nv.shared.{name}")
        return max(0, int(section["sh_size"]) - reserved) if section else 0

    kernels = {name: found for name, found in facts.items() if _REGISTERS in found}
    return {name: Usage(found[_REGISTERS], found.get(_STACK, 0), shared(name)) for name, found in kernels.items()}


def _capability(elf: Any) -> int:
    """The number of a cubin's architecture. It is the first byte of the header's flags, and from ABI 8 the second."""
    return int(elf["e_flags"]) >> (8 if elf["e_ident"]["EI_ABIVERSION"] >= 8 else 0) & 0xFF


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        form, attribute, length = _HEADER.unpack_from(data, at)
        at += _HEADER.size
        if form == _WITH_LENGTH:
            yield attribute, data[at : at + length]
            at += length


def _fetch(program: Any, size: Any, get: Any) -> bytes:
    data = bytearray(_checked(size(program)))
    _checked(get(program, data))
    return bytes(data)


def _checked(answer: tuple[Any, ...]) -> Any:
    if answer[0]:
        raise ToolchainError(f"NVRTC failed with {answer[0].name}")
    return answer[-1]
