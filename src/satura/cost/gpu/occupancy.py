"""Occupancy by NVIDIA's rules: from what a group uses, how many groups a multiprocessor holds at once."""

from satura.ir.tiles.gpu.layouts import WARP
from satura.targets.device import Gpu

_PARTITIONS = 4  # A multiprocessor's registers are split this many ways, and a warp lives in one part.
_REGISTER_UNIT = 256  # A warp gets registers in multiples of this.
_SHARED_UNIT = 128  # bytes


def resident(gpu: Gpu, threads: int, registers: int, shared: int) -> int:
    """The count for groups with `registers` in each thread and `shared` bytes, or 0 if they cannot be launched."""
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
