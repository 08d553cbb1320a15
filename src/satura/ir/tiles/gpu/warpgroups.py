"""What a warpgroup's matrix instructions ask of their factors, and the bulk copies that bring those to shared memory.

Scheduling, pricing and printing all ask here, so that they agree.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from math import prod

from satura.ir.dtypes import DType
from satura.ir.index import Atom, Var, flatten
from satura.ir.sizes import Size, hint
from satura.ir.tiles.gpu.layouts import ThreadLayout, by_name
from satura.ir.tiles.gpu.memory import Allocation, Swizzle, contiguous_axis, global_allocation, narrowest
from satura.ir.tiles.nests import Buffer, Nest, cuts, extent
from satura.ir.tiles.program import Block
from satura.ir.values.nodes import Lookup, Value

ROWS = 64  # of one instruction
SWIZZLE_ALIGNMENT = 1024  # bytes, after which the widest swizzle repeats
_PANEL_BYTES = (128, 64, 32)
MOST_DIMS, _LONGEST_BOX, _MAP_ALIGNMENT = 5, 256, 16  # the limits of a tensor map


@dataclass(frozen=True)
class TensorMap:
    """A tensor as the copy engine sees it. Its dims go from the contiguous one outwards."""

    stored: DType
    offset: Size  # bytes
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]  # bytes, from the second dim on
    box: tuple[int, ...]  # what one copy moves, which is a panel. Whatever lies past `sizes` arrives as zeros.

    @property
    def rounds(self) -> bool:
        """Whether it rounds to TF32 on the way. The instruction would only cut the other bits off."""
        return self.stored is DType.float32


def columns_at_once(layout: ThreadLayout) -> int:
    """The columns of one instruction."""
    assert layout.matrix
    return 4 * layout.held([layout.matrix.columns])


@lru_cache(maxsize=1 << 13)
def swizzled_allocation(factor: Value, outer: Var, depth: Var, layout: ThreadLayout, nest: Nest) -> Allocation | None:
    """The place in which a warpgroup could read a factor through a descriptor, if there is one."""
    matrix = layout.matrix
    if not (matrix and matrix.by_warpgroups and isinstance(factor, Buffer) and factor.is_local):
        return None
    stored, inner = matrix.instruction.stored, outer if contiguous_axis(factor, factor.nest) is outer else depth
    aligned = all(cut % layout.of[x].step == 0 for x in factor.axes for cut in cuts(nest[len(factor.nest) :], x))
    if narrowest(factor) is not stored or not aligned or (inner is outer and stored.itemsize != 2):
        return None  # Only 16-bit factors can be read transposed.
    order = [*by_name(factor.axes - {outer, depth}), depth if inner is outer else outer, inner]
    shape = [-(-extent(factor.nest, axis) // layout.of[axis].step) * layout.of[axis].step for axis in order]
    # An instruction starts at the edge of a panel, unless it moves along the depth.
    span = shape[-1] if inner is depth else ROWS if outer is matrix.rows else columns_at_once(layout)
    width = next(nbytes // stored.itemsize for nbytes in _PANEL_BYTES if span * stored.itemsize % nbytes == 0)
    address = flatten([axis.index for axis in order], shape)
    return Allocation(stored, address, prod(shape), True, Swizzle(shape[-1], width))


def by_descriptor(
    factor: Value, alloc: Allocation | None, outer: Var, depth: Var, layout: ThreadLayout, nest: Nest
) -> bool:
    return bool(alloc and alloc.swizzle) and alloc == swizzled_allocation(factor, outer, depth, layout, nest)


def only_multiplied(buffer: Value, tilings: Mapping[Block, ThreadLayout]) -> bool:
    """Whether nothing but matrix instructions reads a buffer."""
    users = [(x, block, layout) for block, layout in tilings.items() for x in block.values if buffer in x.operands]
    copied = any(block.expression is buffer for block in tilings)
    return not copied and all(layout.matrix and any(x is fold.x for fold in block.folds) for x, block, layout in users)


def overhangs_only_its_end(nest: Nest, axis: Var, layout: ThreadLayout) -> bool:
    """Whether all positions that overhang a tile lie past the end of the axis, where a bulk copy gives zeros."""
    sizes = [size for size in cuts(nest, axis) if size < axis.size or axis.is_symbolic]
    return all(outer % inner == 0 for outer, inner in pairwise([*sizes, layout.of[axis].step]))


@lru_cache(maxsize=1 << 12)
def bulk_copy(block: Block, alloc: Allocation) -> tuple[TensorMap, tuple[Atom, ...]] | None:
    """How the copy engine can fill a swizzled stage: the source's map, and what gives the position along each dim."""
    source = block.memories[0]
    origin, itemsize = global_allocation(source), alloc.stored.itemsize
    if not alloc.swizzle or isinstance(source, Lookup) or origin.stored is not alloc.stored:
        return None
    # The engine writes a box densely, so the dims must come in the order of the stage.
    terms = sorted(alloc.address.terms, key=lambda term: (term[1], -extent(block.nest, term[0])))
    ends = [*(stride for _, stride in terms[1:]), alloc.length]
    box = {axis: end // stride for (axis, stride), end in zip(terms, ends, strict=True) if end > stride}
    strides = dict(origin.address.terms)
    others = [atom for atom in strides if atom not in box]
    varying = any(box.keys() & atom.x.vars for atom in others if not isinstance(atom, Var))
    dims = (*box, *others)
    if varying or not box.keys() <= strides.keys() or strides[dims[0]] != 1 or any(x.lo for x in dims):
        return None
    steps = tuple(strides[atom] * itemsize for atom in dims[1:])
    lengths = (alloc.swizzle.width, *(box.get(atom, 1) for atom in dims[1:]))
    offset = origin.address.offset * itemsize
    aligned = all(hint(x) > 0 and x % _MAP_ALIGNMENT == 0 for x in steps) and offset % _MAP_ALIGNMENT == 0
    within = origin.address.is_within(0, origin.length - 1) and len(dims) <= MOST_DIMS and max(lengths) <= _LONGEST_BOX
    found = TensorMap(alloc.stored, offset, tuple(atom.hi + 1 for atom in dims), steps, lengths)
    return (found, dims) if aligned and within and max(map(hint, found.sizes)) < 2**31 else None
