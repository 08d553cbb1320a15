"""Builds source into code, and binds a plan into an executable, on any device. The pipeline and the search call it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from satura.ir.dtypes import Array
from satura.plan.plan import Place, Plan
from satura.runtime import toolchain
from satura.runtime.cpu import executable
from satura.runtime.cpu.executable import CpuExecutable
from satura.runtime.gpu import devices
from satura.runtime.gpu.executable import GpuExecutable
from satura.targets.device import Device

AnyExecutable = CpuExecutable | GpuExecutable


def build_for(device: Device, source: str, timeout: float | None = None) -> bytes:
    """The native code of a library."""
    if device.gpu:
        return devices.build(source, device, timeout)
    return toolchain.build(source, timeout=timeout).read_bytes()


def bind(plan: Plan, frozen: Mapping[int, Any], threads: int) -> AnyExecutable:
    """`frozen` has dense arrays by position. A GPU folds and packs them when it first runs, from a copy made now."""
    if plan.target == "cpu":
        return executable.bind(plan, frozen, threads)
    memory = {Place("input", at): x.copy() if isinstance(x, np.ndarray) else x for at, x in frozen.items()}
    return GpuExecutable(plan, memory)


def host_memory(runnable: AnyExecutable) -> dict[Place, Array]:
    """What a plan file keeps beside the plan: a CPU's packed weights, or a GPU's as they were given."""
    return runnable.host_memory() if isinstance(runnable, GpuExecutable) else runnable.memory
