"""`Device`, which describes a CPU or a GPU to the later stages, and the reader of those in `devices/*.toml`."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import msgspec

from satura.ir.tiles.gpu.instructions import INSTRUCTIONS as MATRICES
from satura.targets.dots import INSTRUCTIONS, Instruction

CACHE_LINE = 64  # bytes
PAGE = 4096  # bytes. Addresses this far apart also share a set of L1.


@dataclass(frozen=True)
class Rates:
    """The cost model's constants. `devices/cpu.toml` explains each."""

    per_byte: tuple[float, float, float]
    per_run: tuple[float, float, float]
    exposed: tuple[float, float, float]
    exposed_if_prefetched: tuple[float, float, float]
    per_task: float
    per_barrier: float
    hand_over: float
    per_page: tuple[float, float, float] = (0, 0, 0)
    write_back: float = 1.5
    crowded: float = 0.5


@dataclass(frozen=True)
class Gpu:
    """The limits and rates that only a GPU has. `devices/h100.toml` explains each."""

    dialect: Literal["cuda", "metal", "wgsl"]
    architecture: str
    shuffles: bool
    matrix: tuple[str, ...]
    copies_async: bool
    vector_bytes: int
    group_threads: int
    group_shared: int
    bindings: int
    tensor_bytes: int
    loop_turns: int
    core_threads: int
    core_groups: int
    core_registers: int
    core_shared: int
    shared_reserve: int
    issue_rate: float
    matrix_rate: float
    l2_rate: float
    bandwidth: float
    latency: float
    launch: float
    lossy_matrix: tuple[str, ...] = ()
    overlaps_launches: bool = False
    lane_bits: int = 5  # of a thread's number, across which it can shuffle if it can at all

    @property
    def shuffle_bits(self) -> int:
        return self.lane_bits if self.shuffles else 0


@dataclass(frozen=True)
class Device:
    """What the cost model and the code generator need to know about a processor.

    On a GPU a core is a multiprocessor, the lanes are the threads of a warp, and the registers are a thread's.
    """

    name: str
    cores: int
    lanes: int  # float32 lanes in a vector register
    registers: int  # the number of vector registers
    caches: tuple[int, int, int]  # bytes of L1 data cache and of L2 for each core, and of the shared L3
    gigahertz: float
    rates: Rates = field(default_factory=lambda: described("cpu").rates)  # type: ignore[has-type]
    gpu: Gpu | None = None
    target: str = "cpu"  # the value of the option `device` that selects it
    instructions: tuple[str, ...] = ()  # a CPU's rows of the table in `dots.py`

    @property
    def dots(self) -> tuple[str, ...]:
        """The meanings of its dot-product instructions. A GPU has those that its matrix instructions have."""
        if self.gpu:
            return tuple(term for name in self.gpu.matrix if (term := MATRICES[name].term) != "mul")
        return tuple(dict.fromkeys(INSTRUCTIONS[name].dot for name in self.instructions))

    def instruction(self, dot: str, on_matrices: bool = False) -> Instruction | None:
        rows = (INSTRUCTIONS[name] for name in self.instructions)
        return next((row for row in rows if row.dot == dot and (row.rows > 1) == on_matrices), None)


def with_lossy_matrices(device: Device) -> Device:
    """The device as the search sees it where products of float32 may round their factors, as TF32 does."""
    gpu = device.gpu
    return (
        replace(device, gpu=replace(gpu, matrix=tuple(dict.fromkeys(gpu.matrix + gpu.lossy_matrix)))) if gpu else device
    )


def has_lossy_matrices(device: Device) -> bool:
    return device.gpu is not None and not set(device.gpu.lossy_matrix).isdisjoint(device.gpu.matrix)


@functools.cache
def described(name: str) -> Device:
    """The device in the data file of this name."""
    return msgspec.toml.decode((Path(__file__).parent / "devices" / f"{name}.toml").read_bytes(), type=Device)
