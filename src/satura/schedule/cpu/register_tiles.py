"""Enumerates the register tiles that a block can run with, in the cost model's order, for `arrange.py`."""

from collections.abc import Iterator
from functools import lru_cache

from satura.cost.cpu import register_tiles as cost
from satura.ir.index import Var
from satura.ir.sizes import hint
from satura.ir.tiles.nests import Buffer, extent, rolled_axes
from satura.ir.tiles.program import Block, MemoryRef, RegisterTile
from satura.ir.tiles.sliding import shifted_reads, slide_of
from satura.ir.values.lookups import distinct_axes
from satura.ir.values.nodes import LinearPrefix, Load, Lookup
from satura.schedule.cpu.matrices import matrix_tiles
from satura.targets.device import Device

_LONGEST_UNROLLED = 200  # instructions. More would only keep the C compiler busy.


@lru_cache(maxsize=1 << 14)
def tilings(
    block: Block, inner: tuple[Var | None, ...], wanted: Var | None, device: Device
) -> list[tuple[float, RegisterTile]]:
    """The tilings of a block with the cycles of all its iterations, best first.

    `inner` is the contiguous axis of each of its buffers, where that is settled. The lanes lie
    along `wanted` if they can.
    """
    known = {memory: axis for memory, axis in zip(block.memories, inner, strict=True) if axis}
    choices = _lane_axes(block)
    found = []
    for lanes in [wanted] if wanted and wanted in choices else choices:
        for rows in _row_axes(block, lanes, known):
            sizes = _priced_sizes(profile := cost.block_profile(block, lanes, rows, known, device), device)
            order = _order(block, lanes, rows)
            for instruction, tile in matrix_tiles(block, lanes, rows, order, device) if rows else ():
                plane = cost.matrix_cycles(profile, tile, instruction)
                found.append((cost.block_cycles(block, lanes, rows, [plane])[0], tile))
            for (height, vectors), cycles in zip(
                sizes, cost.block_cycles(block, lanes, rows, sizes.values()), strict=True
            ):
                found.append((cycles, RegisterTile(lanes, vectors, rows if height > 1 else None, height, order)))
    return sorted(found, key=lambda x: x[0] * (cost.computed_share(block, x[1], device.lanes) if block.folds else 1))


def _lane_axes(block: Block) -> list[Var | None]:
    if isinstance(block.target, Lookup):
        # Along any other axis, two lanes of a scatter could write the same element.
        apart = distinct_axes(block.target.base.address)
        return [None, *(axis for axis in block.axes if axis in apart and extent(block.nest, axis) > 1)]
    shared = [axis for axis in block.fold_axes if all(axis in fold.band for fold in block.folds)]
    # Products of a recurrence's factors could overflow where its results do not, so it takes one step at a time.
    in_order = [axis for fold in block.folds if isinstance(fold, LinearPrefix) for axis in fold.band]
    in_order += rolled_axes(block.nest, block.axes)  # A vector could wrap around a ring.
    axes = [axis for axis in dict.fromkeys((*reversed(block.axes), *shared)) if axis not in in_order]
    return [axis for axis in axes if extent(block.nest, axis) > 1] or [None]


def _stepped_reads(block: Block) -> list[MemoryRef]:
    return [x for values in block.phases.steps.values() for x in values if isinstance(x, MemoryRef)]


def _row_axes(block: Block, lanes: Var | None, known: cost.InnerAxes) -> list[Var | None]:
    """The axes worth unrolling: those that share loads, or that let a strided load be transposed."""
    if isinstance(block.target, Lookup):
        return [None]
    axes = [x for x in block.axes if x is not lanes and extent(block.nest, x) > 1 and x not in block.scanned]
    if block.folds:
        sharing: list[Var | None] = [axis for axis in axes if any(axis not in x.axes for x in _stepped_reads(block))]
        return sharing or [None, *(axis for axis in axes if slide_of(block, lanes, axis))]
    reads = block.memories[:-1]
    # Gathers that check their bounds are long, and a square of them takes the C compiler many seconds.
    for x in reads:
        if lanes and isinstance(x, Load) and x.may_stray and (stride := x.address.stride(lanes)) not in (0, 1):
            axes = [y for y in axes if stride and not lanes.is_symbolic and cost.can_transpose(x, lanes, y, known)]
    across = [axis for axis in axes if any(cost.can_transpose(x, lanes, axis, known) for x in reads)]
    return [None, *(across or (axis for axis in axes if shifted_reads(block, axis)))]


def _sizes(profile: cost.BlockProfile, device: Device) -> Iterator[tuple[int, int]]:
    """The heights and the widths in vectors that fit the registers, and are worth pricing."""
    longest, widest = profile.rows[0][0], -(-profile.lanes[0][0] // device.lanes)
    if profile.transposes:
        yield min(longest, device.lanes), 1
        return
    if not profile.steps:
        # Short expressions are unrolled to hide the loop, and long ones to overlap their dependency chains.
        most = min(widest, 4 if sum(profile.epilogue.instructions) < _LONGEST_UNROLLED else 1)
        yield from {(1, min(most, vectors)) for vectors in (4, 2, 1)}
        yield from {(min(longest, height), min(most, 2)) for height in (2, 4) if most > 1}
        return
    for vectors in (1, 2, 3, 4, 6, 8):
        free = device.registers - profile.spare - profile.held * vectors
        most = min(int(free // (vectors * profile.accumulators)), longest, 14 if vectors > 1 else 12)
        if vectors == 1 or (vectors <= widest and most > 0):
            most = max(most, 1)
            # Beside the tallest tile, try the one that splits the rows most evenly, and one with no remainder.
            even = -(-longest // -(-longest // most))
            exact = next(height for height in range(most, 0, -1) if longest % height == 0)
            yield from ((height, vectors) for height in {most, even, exact})


@lru_cache(maxsize=1 << 14)
def _priced_sizes(profile: cost.BlockProfile, device: Device) -> dict[tuple[int, int], float]:
    return {size: cost.plane_cycles(profile, *size, device) for size in _sizes(profile, device)}


def _order(block: Block, lanes: Var | None, rows: Var | None) -> tuple[Var, ...]:
    """Order a block's loops so that all rows reuse one panel of a fold's vector operand. Else lanes go innermost."""
    axes = [axis for axis in block.axes if axis not in block.scanned]
    vector_reads = [x for x in _stepped_reads(block) if lanes in x.axes and lanes in block.axes]
    if shifted_reads(block, rows):
        return tuple(sorted(axes, key=lambda axis: (axis is lanes, axis is rows)))
    if not block.folds and rows:
        return tuple(sorted(axes, key=lambda axis: (axis is rows, axis is lanes)))
    reusing = {axis for axis in axes if any(axis not in x.axes for x in vector_reads)}
    # Packed weights lie in this order. It follows the loops around the block, so a task reads them contiguously.
    packed = {axis for x in vector_reads if x.fixed and isinstance(x, Buffer) for axis in x.axes}
    inner = {axis for axis in packed if _first_cut(block, axis) > _first_cut(block, lanes)}
    if isinstance(target := block.target, Load) and lanes and rows and cost.can_transpose(target, lanes, rows, {}):
        # Each tile writes a part of many lines, and the next one should go on with those.
        strides = {axis: abs(hint(target.address.stride(axis) or 0)) for axis in axes}
        return tuple(sorted(axes, key=lambda axis: (axis in reusing, axis in inner, -strides[axis])))
    return tuple(sorted(axes, key=lambda axis: (axis in reusing, axis in inner, axis is lanes, axis is rows)))


def _first_cut(block: Block, axis: Var | None) -> int:
    """The depth of the outermost loop over tiles of an axis."""
    return next((depth for depth, level in enumerate(block.nest) if axis in level.band), len(block.nest))
