"""Compiles C and C++ source to shared libraries with the system's compiler, and loads them.
CPU kernels, the driver and the emulator are all built here."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from satura.errors import ToolchainError
from satura.runtime.files import process_folder
from satura.targets.host import host

INCLUDE = Path(__file__).parent.parent / "codegen" / "cpu" / "include"
# Never fast-math, and no multiply-add that the source does not spell out: the numerics rest on both.
FLAGS = ("-O2", "-ffp-contract=off", "-fno-math-errno", "-fwrapv", "-fno-strict-aliasing")
_LIBRARY_FLAGS = ("-shared", "-fPIC", "-pipe", "-Wno-psabi")

Language = Literal["C", "C++"]


@dataclass(frozen=True)
class _Compilers:
    variable: str  # the environment variable that chooses a compiler
    names: tuple[str, str, str]  # the system's, GNU's and LLVM's
    fedora_package: str
    suffix: str
    flags: tuple[str, ...] = ()

    @property
    def advice(self) -> str:
        return (
            f"Install {self.names[1]} or {self.names[2]} (Debian, Ubuntu: `apt install build-essential`; "
            f"Fedora: `dnf install {self.fedora_package}`; macOS: `xcode-select --install`), "
            f"or set {self.variable} to one."
        )


_COMPILERS: dict[Language, _Compilers] = {
    "C": _Compilers("CC", ("cc", "gcc", "clang"), "gcc", "c", ("-Werror=implicit-function-declaration",)),
    "C++": _Compilers("CXX", ("c++", "g++", "clang++"), "gcc-c++", "cpp"),
}


def require_compiler(language: Language = "C") -> list[str]:
    """The command that runs the compiler: that in `CC` or `CXX`, or else the first of the usual ones on the path."""
    known = _COMPILERS[language]
    setting = os.environ.get(known.variable, "")
    try:
        chosen = shlex.split(setting)
    except ValueError as error:
        raise ToolchainError(f"{known.variable}={setting!r} is not a command: {error}") from None
    for name, *arguments in [chosen] if chosen else [[name] for name in known.names]:
        if found := shutil.which(name):
            return [found, *arguments]
    absent = "none of {}, {} and {} is on the PATH".format(*known.names)
    cause = f"{known.variable}={setting!r} was not found" if chosen else absent
    raise ToolchainError(f"Satura needs a {language} compiler, and {cause}. {known.advice}")


def target_flags() -> list[str]:
    """The flags that let the compiler use every instruction of this machine."""
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        # Native tuning is a guess on a processor newer than the compiler, and the guess is often slower.
        return ["-march=native", "-mtune=generic", *(["-mprefer-vector-width=512"] if host().lanes == 16 else [])]
    return ["-mcpu=native"] if machine == "aarch64" and sys.platform == "linux" else []


def _quicker_flags(compiler: str) -> list[str]:
    """gcc tracks each token through the macros, for its messages. That is a fifth of its time on vector.h."""
    return ["-ftrack-macro-expansion=0"] * ("Free Software Foundation" in _banner((compiler,)))


def build(source: str, *, timeout: float | None = None, flags: Sequence[str] = (), language: Language = "C") -> Path:
    """Compile `source` to a shared library that lasts as long as this process. The same source is compiled once."""
    known = _COMPILERS[language]
    command = [*require_compiler(language), *FLAGS, *target_flags(), *_LIBRARY_FLAGS, *known.flags]
    command += [*_quicker_flags(command[0]), f"-I{INCLUDE}", *flags]
    library = process_folder() / f"{hashlib.sha256(repr((command, source)).encode()).hexdigest()[:32]}.so"
    if not library.exists():
        # Built aside and then renamed, so that no other thread sees half a library.
        with tempfile.TemporaryDirectory(dir=library.parent, ignore_cleanup_errors=True) as work:
            source_file, output = Path(work, f"source.{known.suffix}"), Path(work, library.name)
            source_file.write_text(source, encoding="utf-8")
            _run([*command, str(source_file), "-o", str(output), "-lm"], work, timeout, language)
            if not output.exists():
                raise ToolchainError(
                    f"{command[0]} wrote no library, so it is not a {language} compiler. {known.advice}"
                )
            output.replace(library)
    return library


def compiler_version() -> str:
    command = require_compiler()
    return " ".join([_banner(tuple(command)).partition("\n")[0], *command[1:]])


@functools.cache
def _banner(command: tuple[str, ...]) -> str:
    try:
        asked = [*command, "--version"]
        return subprocess.run(
            asked, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False
        ).stdout
    except OSError as error:
        raise _not_started(command[0], "C", error) from error


@functools.cache
def load(code: bytes) -> ctypes.CDLL:
    """A shared library from its bytes. It stays loaded as long as the process lasts."""
    # The loader takes two files of one name for one library, so the name comes from the content.
    with tempfile.TemporaryDirectory(prefix="satura-") as work:
        path = Path(work, f"{hashlib.sha256(code).hexdigest()[:32]}.so")
        path.write_bytes(code)
        return ctypes.CDLL(str(path))


def _not_started(compiler: str, language: Language, error: OSError) -> ToolchainError:
    advice = _COMPILERS[language].advice
    return ToolchainError(f"the {language} compiler {compiler} could not be started: {error}. {advice}")


def _run(command: list[str], work: str, timeout: float | None, language: Language) -> None:
    try:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=os.environ | {"TMPDIR": work},  # A compiler that is killed leaves its temporary files behind.
            start_new_session=True,
        )
    except OSError as error:
        raise _not_started(command[0], language, error) from error
    with process:
        try:
            messages, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise ToolchainError(f"the {language} compiler {command[0]} timed out after {timeout:g} s") from None
        finally:
            if process.returncode is None:
                # The whole process group is killed, because the compiler's children do the work.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise ToolchainError(
            f"the {language} compiler {command[0]} failed with status {process.returncode}:\n"
            f"{messages[:4000].strip()}\n"
            f"If the compiler or its headers are at fault: {_COMPILERS[language].advice}"
        )
