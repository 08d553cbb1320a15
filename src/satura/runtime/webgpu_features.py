"""Finds out by experiment which optional features of a WebGPU adapter Satura can rely on. webgpu.py calls it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from satura.codegen.gpu.prelude import wgsl_prelude

Words = NDArray[np.uint32]
Run = Callable[[str, Words, int], Words]  # runs a whole module's `probe` on words, in groups of some threads

# These makers' subgroups always have 32 lanes or more. Others may choose as few as 4 for each kernel anew.
_WIDE_VENDORS = ("nvidia", "apple", "amd", "radv")
_HEAD = """
@group(0) @binding(0) var<storage, read_write> words: array<u32>;
@compute @workgroup_size({threads}) fn probe(@builtin(global_invocation_id) id: vec3<u32>) {{ let x = words[id.x];
"""


def shuffle_bits(run: Run, vendor: str) -> int:
    """WGSL does not promise that a subgroup's lanes are consecutive threads, so that is tried."""
    bits = 5 if any(name in vendor.lower() for name in _WIDE_VENDORS) else 2
    masks = " + ".join(f"(subgroupShuffleXor(x, {1 << bit}u) ^ x)" for bit in range(bits))
    numbers = np.arange(512, dtype=np.uint32)
    found = (run(_HEAD.format(threads=n) + f"words[id.x] = {masks}; }}", numbers, n) for n in (32, 256))
    return bits if all((each == (1 << bits) - 1).all() for each in found) else 0


def converts_halves(run: Run) -> bool:
    """Whether every float16 widens exactly, and the numbers around each tie between two round to the right one."""
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = halves.astype(np.float32)
        ties = ((exact.astype(np.float64) + np.roll(exact, -1)) / 2).astype(np.float32)
        edges = np.resize(np.array([65519, 65520, 1e30, -65520, 1e-30], np.float32), 256)
        singles = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), edges])
        narrow = singles.astype(np.float16)

    def converted(expression: str, words: Words) -> Words:
        return run(wgsl_prelude(True, 0) + _HEAD.format(threads=64) + f"words[id.x] = {expression}; }}", words, 64)

    bits = singles.view(np.uint32)
    widened = converted("bitcast<u32>(unpack_f16(x))", halves.view(np.uint16).astype(np.uint32)).view(np.float32)
    packed = converted("pack_f16(bitcast<f32>(x))", bits).astype(np.uint16).view(np.float16)
    # A compiler may drop a conversion that is undone at once.
    rounded = converted("bitcast<u32>(unpack_f16(pack_f16(bitcast<f32>(x))))", bits).view(np.float32)
    return _same(widened, exact) and _same(packed, narrow) and _same(rounded, narrow)


def _same(found: NDArray[np.floating], wanted: NDArray[np.floating]) -> bool:
    is_equal = (found == wanted) & (np.signbit(found) == np.signbit(wanted))
    return bool(np.where(np.isnan(wanted), np.isnan(found), is_equal).all())
