"""A tile program for a GPU, with every decision of schedule/gpu as data. One group of threads runs each task."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from satura.ir.dtypes import DType
from satura.ir.index import Var
from satura.ir.sizes import Symbol
from satura.ir.tiles.gpu.layouts import AxisLayouts, ThreadLayout
from satura.ir.tiles.gpu.memory import Allocation, global_allocation
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Block, For, Kernel, MemoryRef, statements
from satura.ir.values.nodes import Band

LEAST_REUSE = 4  # A stage, which is a copy in shared memory, pays if a group reads each element this often.
INT32_LIMIT = 2**30  # Positions under this fit a 32-bit integer, even where a tile overhangs.


@dataclass(frozen=True)
class LaunchConfig:
    """The parameters that all kernels of a region share. The search chooses them."""

    threads: int = 128  # in a group
    across: int = 2  # A contraction first lays 2**across threads along the axis of its lanes.
    stages: int = 1  # the depth of the software pipeline: how many copies an asynchronously filled stage has
    matrix: bool = True  # whether to use matrix instructions where they fit
    warpgroups: bool = False  # whether those may be a warpgroup's
    in_rows: bool = False  # whether a product's results pass through shared memory, to be stored in rows


class SharedArray(NamedTuple):
    stored: DType
    length: int
    offset: int  # in bytes

    @property
    def end(self) -> int:
        return self.offset + self.length * self.stored.itemsize

    def overlaps(self, other: "SharedArray") -> bool:
        return self.offset < other.end and other.offset < self.end


class Resources(NamedTuple):
    """The cost model's estimate of what one kernel uses."""

    groups: int
    registers: int  # of each thread
    busy_cycles: float  # for which one group keeps a multiprocessor busy, if other groups hide its waits
    lone_cycles: float  # that one group takes if it has a multiprocessor to itself
    l2_bytes: float  # that all groups together move between L2 and the multiprocessors


class HeavyFirst(NamedTuple):
    """A mask leaves more work to later tiles of an axis. They start first, so that light ones fill the last wave."""

    axis: Var
    outermost: bool  # whether all of its last tiles go before any other. That pays if L2 holds what they share.


class KernelSchedule(NamedTuple):
    """The decisions that concern one kernel. A tensor goes by its buffer, or by its slot in the region."""

    arguments: dict[Buffer | int, Allocation]  # the tensors in global memory, in the order of the parameters
    bundle: dict[Buffer | int, int]  # the byte offsets of the last arguments, if they share one binding
    shared: dict[Buffer | str, SharedArray]  # Scratch arrays go by name.
    shared_bytes: int
    barriers: set[Block]  # A barrier precedes each of these.
    subtotals: dict[tuple[Block, Band], int]  # for a long sum: the turns after which it starts a new subtotal
    wide: bool  # Its positions take 64 bits.
    symbols: tuple[Symbol, ...]  # that its code mentions
    guards: tuple[int, ...]  # It is right only at sizes where none of these is negative.
    loop_turns: int  # of all loops of one thread, at most, on a device that limits them
    resources: Resources
    least_resident: int  # the launch bound on groups for each multiprocessor, or 0 for none
    overlaps: bool  # It may start while the kernel before it runs.
    early_weights: dict[Buffer | int, int]  # the first bytes of tensors, which it has fetched to L2 meanwhile
    heavy_first: HeavyFirst | None


@dataclass(frozen=True)
class GpuProgram:
    kernels: tuple[Kernel, ...]
    tilings: dict[Block, ThreadLayout]
    registers: dict[Buffer, AxisLayouts]  # the local buffers of which each thread keeps its own elements
    shared: dict[Buffer, Allocation]  # the other local buffers
    ahead: frozenset[Block]  # asynchronous copies to stages, which start some turns before they are needed
    config: LaunchConfig
    shuffle_bits: int  # Threads whose numbers differ only in so many low bits exchange values without shared memory
    vector_bytes: int  # of the widest load or store
    bulk: frozenset[Block] = frozenset()  # those of `ahead` that one thread hands to the copy engine
    # A warpgroup's products that go on into the next turn of their loop, with the copies that feed them.
    lagging: frozenset[Block] = frozenset()
    schedules: tuple[KernelSchedule, ...] = ()  # one for each kernel

    @cached_property
    def uses_warpgroups(self) -> bool:
        return any(layout.matrix and layout.matrix.by_warpgroups for layout in self.tilings.values())

    def lead(self, copy: Block) -> int:
        """How many turns before its use a copy starts. A stage that a product still reads cannot be filled."""
        return self.config.stages - 1 - (copy in self.lagging)

    def arrivals(self, kernel: Kernel) -> dict[Block, str]:
        """For each bulk copy, the array of barriers on which all those of its loop report that they have arrived."""
        loops = (x for x in statements(kernel.inside) if isinstance(x, For) and not self.bulk.isdisjoint(x.body))
        return {x: f"arrivals{n}" for n, loop in enumerate(loops) for x in loop.body if x in self.bulk}

    def allocation(self, memory: MemoryRef) -> Allocation | None:
        """Where a memory lies, or None if it is in registers."""
        if isinstance(memory, Buffer) and memory.is_local:
            return self.shared.get(memory)
        return global_allocation(memory)
