"""Matches a block's contractions against a CPU's matrix instructions, for `register_tiles.py` and `arrange.py`."""

from collections.abc import Iterator, Mapping
from math import gcd

from satura.ir.index import Var
from satura.ir.tiles.matrices import SIDE, MatrixProduct, matrix_product
from satura.ir.tiles.nests import Buffer, cuts
from satura.ir.tiles.program import Block, Layout, RegisterTile
from satura.ir.values.halos import Follower
from satura.ir.values.nodes import Load, volume
from satura.targets.device import Device
from satura.targets.dots import Instruction

_MOST_WORDS = 1 << 16  # A longer sum of floats has to be blocked, which vectors do.


def products_of(block: Block, lanes: Var | None, rows: Var | None) -> list[MatrixProduct]:
    """One for each fold, or none if any fold is something else."""
    found = [matrix_product(fold, lanes, rows) for fold in block.folds]
    return [x for x in found if x] if all(found) and len(block.phases.steps) == 1 else []


def matrix_tiles(
    block: Block, lanes: Var | None, rows: Var | None, order: tuple[Var, ...], device: Device
) -> Iterator[tuple[Instruction, RegisterTile]]:
    found = products_of(block, lanes, rows)
    instructions = {device.instruction(x.dot, on_matrices=True) for x in found}
    if len(instructions) != 1 or not (instruction := instructions.pop()) or order[-1] is not rows:
        return
    if volume(block.fold_axes) > _MOST_WORDS or any(x.is_symbolic for x in block.fold_axes):
        return
    for along in (x for x in block.fold_axes if not isinstance(x, Follower)):
        if all(_is_strided(x.left, along, rows) and _is_strided(x.right, lanes, along) for x in found):
            # No register is loaded in part, so the depth divides every tile of the axis.
            whole = gcd(along.length, *(size for size in cuts(block.nest, along) if size < along.length))
            depth = next(n for n in range(instruction.lanes, 0, -1) if whole % n == 0)
            yield instruction, RegisterTile(lanes, SIDE, rows, SIDE * instruction.rows, order, (along, depth))


def _is_strided(x: Buffer | Load, inner: Var | None, outer: Var | None) -> bool:
    if not (inner and outer and x.axes >= {inner, outer}):
        return False
    return isinstance(x, Buffer) or (x.address.is_affine and x.address.stride(inner) == 1 and not x.may_stray)


def inner_axes(block: Block, tiling: RegisterTile) -> list[tuple[Buffer, Var | None]]:
    """The buffers that matrices are loaded from, each with the axis that has to be contiguous."""
    found = products_of(block, tiling.lanes, tiling.rows) if tiling.matrix else []
    sides = [side for x in found if tiling.matrix for side in ((x.left, tiling.matrix[0]), (x.right, tiling.lanes))]
    return [(x, axis) for x, axis in sides if isinstance(x, Buffer)]


def fits(block: Block, tiling: RegisterTile, layouts: Mapping[Buffer, Layout]) -> bool:
    """Whether the layouts that other blocks have settled allow this tile."""
    settled = ((layouts[x], axis) for x, axis in inner_axes(block, tiling) if x in layouts)
    return all(layout.order[-1] is axis and not layout.panel for layout, axis in settled)
