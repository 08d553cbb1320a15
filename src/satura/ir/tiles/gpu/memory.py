"""Where a block's memories lie on a GPU, and the widest instructions that can access them there.

Scheduling, pricing and printing all ask here, so that they agree.
"""

from collections.abc import Mapping
from functools import lru_cache
from math import prod
from typing import NamedTuple

from satura.ir.dtypes import DType
from satura.ir.index import Index, Var, flatten
from satura.ir.tiles.gpu.layouts import FRAGMENT, AxisLayout, ThreadLayout, by_name
from satura.ir.tiles.nests import EARLIER, SHARES, Buffer, Nest, cuts, extent, iteration_axis, tile_count
from satura.ir.tiles.program import Block, MemoryRef, base_of
from satura.ir.values.nodes import CASTS, Apply, Literal, Load, Lookup, Value, walk


class Swizzle(NamedTuple):
    """Rows of `pitch` elements are cut into panels of `width`, and each panel holds its part of all rows.

    Within a panel, the 16-byte pieces of a row are permuted by the row's number, so a column has no bank conflicts.
    """

    pitch: int
    width: int


class Allocation(NamedTuple):
    """Where the elements of a memory lie. A local buffer's address counts from the corner of its tile."""

    stored: DType
    address: Index
    length: int
    shared: bool  # whether it is in shared memory, and not in global memory
    swizzle: Swizzle | None = None  # If set, `address` is where an element would lie without it.

    @property
    def nbytes(self) -> int:
        return self.length * self.stored.itemsize

    def in_panels(self, address: Index) -> Index:
        """Where an element of a swizzled array lies, before the pieces of its row are permuted."""
        assert self.swizzle
        pitch, width = self.swizzle
        column = address % pitch
        return (column // width * (self.length // pitch) + address // pitch) * width + column % width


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


def word_type(dtype: DType) -> DType:
    """`dtype`, or int32 if it is narrower than a word, since some devices address shared memory only by words."""
    return dtype if dtype.itemsize >= 4 else DType.int32


@lru_cache(maxsize=1 << 12)
def global_allocation(memory: MemoryRef) -> Allocation:
    """A memory's place in global memory. A buffer is dense there, with the shares of a split fold end to end."""
    base = base_of(memory)
    if isinstance(base, Load):
        return Allocation(base.stored, base.address, base.size, False)
    axes = by_name(base.axes)
    address, length = flatten([axis.index for axis in axes], [axis.length for axis in axes]), _elements(base)
    if isinstance(memory, Buffer) and memory.role in (SHARES, EARLIER):
        turn = iteration_axis(base.nest)
        address += (turn.index if memory.role == SHARES else (turn.index + turn.hi) % turn.length) * length
    return Allocation(narrowest(base), address, length * (tile_count(base.nest[0]) if base.nest else 1), False)


def _elements(memory: MemoryRef) -> int:
    return prod(axis.length for axis in memory.axes)


def vector_access(
    memory: MemoryRef, alloc: Allocation, by_axis: Mapping[Var, AxisLayout], block: Block, widest: int
) -> tuple[Var, int] | None:
    """The axis along which a thread can access several elements as one vector of up to `widest` bytes, and how many."""
    axis = next((x for x in by_name(memory.axes) if alloc.address.stride(x) == 1 and by_axis[x].run > 1), None)
    if axis is None or isinstance(memory, Lookup):
        return None
    others = [factor for atom, factor in alloc.address.terms if atom is not axis]
    # A read may overrun a row of shared memory. Any other vector must be all inside the tile or all outside.
    ends = [] if alloc.shared and memory is not block.target else [axis.length, alloc.length, *cuts(block.nest, axis)]
    inner = cuts(block.nest[len(memory.nest) :] if alloc.shared and isinstance(memory, Buffer) else block.nest, axis)
    if isinstance(memory, Buffer) and memory.nest and not alloc.shared:
        others.append(_elements(base_of(memory)))
    count = widest // alloc.stored.itemsize
    while count > 1 and any(x % count for x in (by_axis[axis].run, alloc.address.offset, *others, *ends, *inner)):
        count //= 2
    return (axis, count) if count > 1 else None


def loads_as_matrix(
    factor: Value, alloc: Allocation | None, outer: Var, depth: Var, layout: ThreadLayout, nest: Nest
) -> bool:
    """Whether a factor of a matrix instruction lies in shared memory so that a warp can load it with `ldmatrix`."""
    assert layout.matrix
    stored = layout.matrix.instruction.stored
    if not (isinstance(factor, Buffer) and alloc and alloc.shared and alloc.stored is stored):
        return False
    if not layout.matrix.instruction.takes_pairs:
        return False
    strides = sorted(factor for _, factor in alloc.address.terms)
    contiguous = 1 in (alloc.address.stride(outer), alloc.address.stride(depth))
    # A register tile that overhangs a part of the buffer could overhang the buffer's padding too.
    even = all(cut % layout.of[x].step == 0 for x in (outer, depth) for cut in cuts(nest[len(factor.nest) :], x))
    return contiguous and even and all(x % FRAGMENT == 0 for x in strides[1:])


@lru_cache(maxsize=1 << 13)
def contiguous_axis(memory: MemoryRef, nest: Nest) -> Var | None:
    """The axis along which a global memory is contiguous. A stage takes its source's, so a copy needs no transpose."""
    if isinstance(memory, Buffer) and memory.is_local:
        sources = (x for x in walk([memory.value]) if isinstance(x, Load | Buffer) and x.axes == memory.axes)
        is_pointwise = not any(hasattr(x, "band") for x in walk([memory.value]))
        return next((contiguous_axis(x, memory.nest) for x in sources if is_pointwise), None)
    address = global_allocation(memory).address
    scattered = memory.offset.axes if isinstance(memory, Lookup) else frozenset()
    axes = [x for x in by_name(address.vars - scattered) if address.stride(x) in (1, -1) and extent(nest, x) > 1]
    return max(axes, key=lambda axis: extent(nest, axis), default=None)


def async_copy_access(block: Block, layout: ThreadLayout, alloc: Allocation) -> tuple[Var | None, int] | None:
    """As `vector_access`, for an asynchronous copy to a stage. Such a copy cannot convert, or move less than a word."""
    source, target = block.memories
    origin = global_allocation(source)
    packs = [vector_access(x, place, layout.of, block, 16) for x, place in ((source, origin), (target, alloc))]
    same = packs[0] and packs[1] and packs[0][0] is packs[1][0]
    axis, count = min(filter(None, packs), key=lambda pack: pack[1]) if same else (None, 1)
    return (axis, count) if count * alloc.stored.itemsize >= 4 and alloc.stored is origin.stored else None
