"""How many groups of a kernel a multiprocessor holds at once, by NVIDIA's rules."""

from satura.ir.tiles.gpu.layouts import WARP
from satura.targets.device import Gpu

_PARTITIONS = 4  # Each has its own registers, and a warp lives in one.
_REGISTER_UNIT = 256  # for a warp
_SHARED_UNIT = 128  # bytes


def resident(gpu: Gpu, threads: int, registers: int, shared: int) -> int:
    """For groups with `registers` in each thread and `shared` bytes. It is 0 if the kernel cannot be launched."""
    if threads > gpu.group_threads or shared > gpu.group_shared:
        return 0
    warps = -(-threads // WARP)
    limits = [gpu.core_groups, gpu.core_threads // WARP // warps]
    if registers:
        limits.append(gpu.core_registers // _PARTITIONS // _up(registers * WARP, _REGISTER_UNIT) * _PARTITIONS // warps)
    if shared + gpu.shared_reserve:
        limits.append(gpu.core_shared // _up(shared + gpu.shared_reserve, _SHARED_UNIT))
    return min(limits)


def _up(amount: int, unit: int) -> int:
    return -(-amount // unit) * unit
