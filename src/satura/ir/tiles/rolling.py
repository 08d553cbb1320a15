"""Rolling buffers, or line buffers. A rolling loop computes only what is new in each tile of a stage, and the halo is
still in a ring from the iterations before. Those start early enough to make the halo of the first tile."""

from collections.abc import Iterable

from satura.ir.index import Index, Var, const
from satura.ir.sizes import symbols_in
from satura.ir.tiles.nests import Buffer, Nest, Window, extent, rolled_axes
from satura.ir.tiles.program import Block
from satura.ir.values.halos import overlap


def ring_lengths(blocks: Iterable[Block]) -> dict[Buffer, int]:
    """For each stage that a rolling loop holds, the positions that it keeps along the rolled axis."""
    lengths: dict[Buffer, int] = {}
    for window in (x for block in blocks for x in block.memories if isinstance(x, Window)):
        buffer = window.buffer
        for axis in rolled_axes(buffer.nest, buffer.axes):
            behind = max(overlap(axis) - _first_read(window.positions[axis], buffer.nest), 0)
            lengths[buffer] = max(lengths.get(buffer, 0), extent(buffer.nest, axis) + behind)
    return lengths


def _first_read(index: Index, nest: Nest) -> int:
    """The lowest position of a tile that is read for the new part of its reader's."""
    moving: list[Var] = rolled_axes(nest, index.vars)
    if not all((step := index.stride(x)) and not symbols_in(step) and step > 0 for x in moving):
        return 0
    lowest = index.substitute({x: const(overlap(x)) for x in moving}).lo
    return 0 if symbols_in(lowest) else lowest
