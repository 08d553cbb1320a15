"""Gives the runtimes the text that goes before every GPU kernel: scalar functions, accessors and warp operations."""

import functools
from pathlib import Path
from typing import Literal

DialectName = Literal["cuda", "metal", "wgsl"]

_INCLUDE = Path(__file__).with_name("include")
_COMMON = ("arithmetic.h", "casts.h", "memory.h", "shuffles.h")
_CPU_TABLES = "../../cpu/include/vector_coefficients.h"


@functools.cache
def prelude(dialect: DialectName) -> str:
    """One self-contained text, since these compilers are given no files."""
    match dialect:
        case "cuda":
            parts = _read("cuda.h", *_COMMON, "cuda_tiles.h", "cuda_warpgroups.h", "cuda_queues.h")
        case "metal":
            # Metal shares the CPU's polynomial tables, but needs an address space on global data.
            tables = _read(_CPU_TABLES)[0].replace("static const ", "static constant ")
            parts = [*_read("metal.h"), tables, *_read("metal_math.h", *_COMMON, "metal_tiles.h")]
        case "wgsl":
            return wgsl_prelude(native_halves=False, shuffle_bits=0)
    return "\n".join([*parts, ""])


@functools.cache
def wgsl_prelude(native_halves: bool, shuffle_bits: int) -> str:
    """For an adapter with these features. A kernel that shuffles asserts that there are enough `SHUFFLE_BITS`."""
    features = ["native_halves" if native_halves else "soft_halves", *["shuffles"] * bool(shuffle_bits)]
    parts = _read(*sorted(path.name for path in _INCLUDE.glob("*.wgsl")), *(f"features/{x}.wgsl" for x in features))
    return "\n".join([f"const SHUFFLE_BITS = {shuffle_bits};", *parts, ""])


def _read(*names: str) -> list[str]:
    return [(_INCLUDE / name).read_text(encoding="utf-8") for name in names]
