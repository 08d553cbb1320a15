"""A tile program for a GPU. Each task is a group of threads, which share the work of every block."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from satura.ir.dtypes import DType
from satura.ir.index import Index, Var, flatten
from satura.ir.tiles.gpu.layouts import FRAGMENT, AxisLayout, AxisLayouts, ThreadLayout, by_name
from satura.ir.tiles.nests import SHARES, Buffer, Nest, cuts, extent, trip_count, turn_axis
from satura.ir.tiles.program import Block, Kernel, MemoryRef, base_of
from satura.ir.values.nodes import CASTS, Apply, Literal, Load, Lookup, Value, volume, walk


@dataclass(frozen=True)
class LaunchConfig:
    """The parameters of a search that only a GPU has."""

    threads: int = 128  # in a group
    across: int = 2  # bits of a thread's number that a contraction gives to the axis of its lanes
    stages: int = 1  # copies of a stage that is filled in the background
    matrix: bool = True  # whether to use matrix instructions where they fit


class Allocation(NamedTuple):
    """Where the elements of a memory lie. A local buffer's positions count from the corner of its tile."""

    stored: DType
    address: Index
    length: int
    shared: bool


@dataclass(frozen=True)
class GpuProgram:
    kernels: tuple[Kernel, ...]
    tilings: dict[Block, ThreadLayout]
    registers: dict[Buffer, AxisLayouts]  # the local buffers of which each thread keeps its own elements
    shared: dict[Buffer, Allocation]  # the other local buffers
    ahead: frozenset[Block]  # copies that run in the background, some turns before they are needed
    config: LaunchConfig
    shuffles: bool  # whether the threads of a warp pass values without shared memory

    def home(self, memory: MemoryRef) -> Allocation | None:
        if isinstance(memory, Buffer) and memory.is_local:
            return self.shared.get(memory)
        return global_allocation(memory)

    def copies(self, buffer: Buffer) -> int:
        return self.config.stages if any(block.target is buffer for block in self.ahead) else 1


@lru_cache(maxsize=1 << 12)
def narrowest(value: Value) -> DType:
    """The smallest type that is known to hold a value exactly."""
    match value:
        case Load() | Lookup():
            return (value if isinstance(value, Load) else value.base).stored
        case Buffer(_, inner):
            return narrowest(inner)
        case Apply(fn) if fn in CASTS:
            return CASTS[fn]
        case Apply("select", (_, x, Literal() as zero)) | Apply("select", (_, Literal() as zero, x)):
            return narrowest(x) if zero.number.value == 0 else value.dtype
        case Apply("max", (x, Literal() as zero)) if zero.number.value == 0:
            return narrowest(x)
    return value.dtype


def in_words(dtype: DType) -> DType:
    """How shared memory holds a register. Not every device can address less than a word of it."""
    return dtype if dtype.itemsize >= 4 else DType.int32


@lru_cache(maxsize=1 << 12)
def global_allocation(memory: MemoryRef) -> Allocation:
    """In global memory. A buffer there is dense, with the shares of a split fold one after the other."""
    base = base_of(memory)
    if isinstance(base, Load):
        return Allocation(base.stored, base.address, base.size, False)
    axes = by_name(base.axes)
    address, length = flatten([axis.index for axis in axes], [axis.size for axis in axes]), volume(axes)
    if isinstance(memory, Buffer) and memory.role == SHARES:
        address += turn_axis(base.nest).index * length
    return Allocation(narrowest(base), address, length * trip_count(base.nest), False)


def packed(
    memory: MemoryRef, home: Allocation, spreads: Mapping[Var, AxisLayout], block: Block, widest: int
) -> tuple[Var, int] | None:
    """The axis along which a thread moves several elements with one instruction of `widest` bytes, and how many."""
    axis = next((x for x in by_name(memory.axes) if home.address.stride(x) == 1 and spreads[x].run > 1), None)
    if axis is None or isinstance(memory, Lookup):
        return None
    others = [factor for atom, factor in home.address.terms if atom is not axis]
    # Reading past the end of a row of shared memory does no harm. Elsewhere a pack is all inside or all outside.
    ends = [] if home.shared and memory is not block.target else [axis.size, home.length, *cuts(block.nest, axis)]
    inner = cuts(block.nest[len(memory.nest) :] if home.shared and isinstance(memory, Buffer) else block.nest, axis)
    if isinstance(memory, Buffer) and memory.nest and not home.shared:
        others.append(volume(base_of(memory).axes))
    count = widest // home.stored.itemsize
    while count > 1 and any(x % count for x in (spreads[axis].run, home.address.offset, *others, *ends, *inner)):
        count //= 2
    return (axis, count) if count > 1 else None


def loads_as_matrix(
    factor: Value, home: Allocation | None, outer: Var, depth: Var, deal: ThreadLayout, nest: Nest
) -> bool:
    """Whether a factor of a matrix instruction lies in shared memory so that a warp can load whole squares of it."""
    assert deal.matrix
    if not (isinstance(factor, Buffer) and home and home.shared and home.stored is deal.matrix.dtype):
        return False
    unit = FRAGMENT if home.stored.itemsize == 2 else 1
    strides = sorted(factor for _, factor in home.address.terms)
    aligned = 1 in (home.address.stride(outer), home.address.stride(depth)) and all(x % unit == 0 for x in strides[1:])
    # A register tile that overhangs a part of the buffer could overhang the buffer's padding too.
    whole = all(cut % deal.of[x].step == 0 for x in (outer, depth) for cut in cuts(nest[len(factor.nest) :], x))
    return aligned and whole


@lru_cache(maxsize=1 << 13)
def contiguous_axis(memory: MemoryRef, nest: Nest) -> Var | None:
    """The axis along which a global memory is contiguous. A stage keeps that of its source, so a copy is straight."""
    if isinstance(memory, Buffer) and memory.is_local:
        sources = (x for x in walk([memory.value]) if isinstance(x, Load | Buffer) and x.axes == memory.axes)
        is_pointwise = not any(hasattr(x, "band") for x in walk([memory.value]))
        return next((contiguous_axis(x, memory.nest) for x in sources if is_pointwise), None)
    address = global_allocation(memory).address
    scattered = memory.offset.axes if isinstance(memory, Lookup) else frozenset()
    axes = [x for x in by_name(address.vars - scattered) if address.stride(x) in (1, -1) and extent(nest, x) > 1]
    return max(axes, key=lambda axis: extent(nest, axis), default=None)


def copy_pack(block: Block, deal: ThreadLayout, home: Allocation) -> tuple[Var | None, int] | None:
    """The elements that one instruction can copy to a stage, if they make up a word."""
    source, target = block.memories
    packs = [packed(x, place, deal.of, block, 16) for x, place in ((source, global_allocation(source)), (target, home))]
    same = packs[0] and packs[1] and packs[0][0] is packs[1][0]
    axis, count = min(filter(None, packs), key=lambda pack: pack[1]) if same else (None, 1)
    return (
        (axis, count) if count * home.stored.itemsize >= 4 and home.stored is global_allocation(source).stored else None
    )


LEAST_REUSE = 4  # of an element within a group, for a stage to pay
