"""What blocks prefetch, to hide far memory behind their arithmetic."""

from collections.abc import Sequence
from functools import lru_cache

from satura.cost.arithmetic import instructions
from satura.ir.sizes import hint
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Block, Program, RegisterTile, Statement, is_prefetched
from satura.ir.values.nodes import Band, Load, volume

_FAR_BYTES = 1 << 20  # A smaller tensor may well be in L2.
_NEAR_BYTES = 64 << 10
_AHEAD_BYTES = 4096
_LEAST_ROWS = 4
_LITTLE_REUSE = 8
_BUSY = 10  # instructions for each vector


def streams(body: Sequence[Statement], program: Program) -> dict[Block, list[tuple[Load, int]]]:
    """For the busiest block, what to prefetch as it goes: the tensors that the other blocks stream through.

    Those of later blocks are fetched for this turn. Those of earlier ones are fetched for the next,
    which is the given number of elements further on.
    """
    own = [statement for statement in body if isinstance(statement, Block)]
    plain = [block for block in own if block.nest and block.axes and not program.tilings[block].rows]
    busiest = max(plain, key=lambda block: (len(block.axes) + len(block.fold_axes), _work(block)), default=None)
    if busiest is None or busiest.folds or _work(busiest) < _BUSY or not (lanes := program.tilings[busiest].lanes):
        return {}
    level = busiest.nest[-1]
    cut = [(axis, size) for axis, size in zip(level.band, level.sizes, strict=True) if size < axis.size]
    if not cut:
        return {}
    axis, size = cut[-1]
    found: dict[Load, int] = {}
    for number, block in enumerate(own):
        for x in block.memories:
            far = isinstance(x, Load) and hint(x.size) * x.stored.itemsize >= _FAR_BYTES
            if far and isinstance(x, Load) and x.axes == set(busiest.axes) and x.address.stride(lanes) == 1:
                found.setdefault(x, size * (x.address.stride(axis) or 0) if number <= own.index(busiest) else 0)
    return {busiest: [(load, distance) for load, distance in found.items() if distance or load is not busiest.target]}


@lru_cache(maxsize=1 << 12)
def row_streams(block: Block, tiling: RegisterTile, band: Band) -> list[tuple[Load, int]]:
    """The unpacked matrices that a fold reads with little reuse, each with the distance to what it reads later.

    Short rows, whether they advance together or one after another, are more than the processor's prefetcher follows.
    """
    along = tiling.rows if tiling.lanes in band else band[-1]
    if along is None or tiling.lanes is None:
        return []
    found = []
    for x in block.phases[0][band]:
        if not isinstance(x, Load) or x.address.stride(tiling.lanes) != 1 or not (step := x.address.stride(along)):
            continue
        reuse = volume({*block.axes, *band} - x.axes)
        if reuse <= _LITTLE_REUSE and hint(x.size) * x.stored.itemsize > _NEAR_BYTES:
            rows = max(_AHEAD_BYTES // (abs(hint(step)) * x.stored.itemsize), _LEAST_ROWS)
            found.append((x, step * (max(rows, tiling.height) if along is tiling.rows else rows)))
    return found


def late_reads(block: Block, program: Program) -> list[Buffer]:
    """Packed weights that a register tile needs once its folds are done. They can arrive while those run."""
    stepped = {x for values in block.phases[0].values() for x in values}
    buffers = [x for x in block.memories if isinstance(x, Buffer) and x.fixed and x not in stepped]
    return [x for x in buffers if stepped and x.axes == set(block.axes) and is_prefetched(x, program)]


def _work(block: Block) -> float:
    return sum(map(instructions, block.values))
