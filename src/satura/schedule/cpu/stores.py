"""Picks the blocks of a CPU program that store past the caches, for `search/backends.py`. That saves reading each line
before it is written, but the result is then in no cache for its reader."""

from dataclasses import replace

from satura.ir.sizes import hint
from satura.ir.tiles.nests import extent
from satura.ir.tiles.program import Block, CpuProgram, MemoryRef, storage
from satura.ir.values.nodes import Load, Predefined
from satura.targets.device import CACHE_LINE, Device

_SHARE_OF_L3 = 1 / 4  # A smaller result may well be there when it is read.
_LINES, _RAGGED_LINES = 4, 16  # in a row, so that most lines are written whole: if it starts with a line, and if not


def is_worth_streaming(target: Load, device: Device) -> bool:
    return target.stored.itemsize == 4 and 4 * hint(target.size) >= _SHARE_OF_L3 * device.caches[2]


def with_streaming_stores(program: CpuProgram, device: Device) -> CpuProgram:
    read = {storage(x) for block in program.tilings for x in block.values if isinstance(x, MemoryRef)}

    def streams(block: Block) -> bool:
        target, lanes = block.target, program.tilings[block].lanes
        if not isinstance(target, Load) or lanes is None or isinstance(block.expression, Predefined):
            return False
        steps = (extent(block.nest, lanes), *(n for axis, n in target.address.terms if axis is not lanes))
        lines = _RAGGED_LINES if any(4 * hint(x) % CACHE_LINE for x in steps) else _LINES
        is_dense = target.address.stride(lanes) == 1 and 4 * extent(block.nest, lanes) >= lines * CACHE_LINE
        # The rows of a register tile take turns, so each has to end with a line.
        tiling = program.tilings[block]
        is_dense &= tiling.height == 1 or 4 * tiling.vectors * program.lanes % CACHE_LINE == 0
        return is_dense and target.slot not in read and is_worth_streaming(target, device)

    return replace(program, streamed=frozenset(filter(streams, program.tilings)))
