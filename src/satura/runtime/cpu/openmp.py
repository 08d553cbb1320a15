"""Builds and loads C that uses OpenMP, for launch.py. It also serves Apple's clang, which has no OpenMP runtime."""

import ctypes
import os
import platform
import sys
from importlib.util import find_spec
from pathlib import Path

from satura.errors import ToolchainError
from satura.runtime import toolchain


def build(source: str) -> bytes | None:
    """A shared library, or None if the compiler has no OpenMP."""
    # Apple's clang refuses -fopenmp, but its front end takes it. No runtime is linked then: the library uses the one
    # in the process that loads it, since libomp aborts if a second copy of it starts.
    unlinked = ["-Wl,-undefined,dynamic_lookup"] if platform.system() == "Darwin" else []
    for flags in (["-fopenmp"], ["-Xpreprocessor", "-fopenmp", *unlinked]):
        try:
            return toolchain.build(source, flags=flags).read_bytes()
        except ToolchainError:
            continue
    return None


def load(code: bytes) -> ctypes.CDLL:
    """Raises OSError if neither the library, the process nor the machine has a runtime."""
    try:
        return toolchain.load(code)
    except OSError:
        if (runtime := next((path for path in _runtimes() if path.exists()), None)) is None:
            raise
    ctypes.CDLL(str(runtime), ctypes.RTLD_GLOBAL)
    return toolchain.load(code)


def _runtimes() -> list[Path]:
    """Where libomp may be. PyTorch's comes first, since an import of it may follow; then conda's and Homebrew's."""
    torch = find_spec("torch")
    brews = filter(None, (os.environ.get("HOMEBREW_PREFIX"), "/opt/homebrew", "/usr/local"))
    prefixes = [*((torch and torch.submodule_search_locations) or ()), sys.prefix, *(f"{x}/opt/libomp" for x in brews)]
    return [Path(prefix, "lib", "libomp.dylib") for prefix in prefixes]
