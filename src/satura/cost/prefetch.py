"""Hiding the far memory of a loop's body behind the arithmetic of its busiest block."""

from collections.abc import Sequence

from satura.cost.arithmetic import instructions
from satura.ir.sizes import hint
from satura.rewrite.values import Load
from satura.schedule.program import Block, Program, Statement

_FAR_BYTES = 1 << 20  # A smaller tensor may well be in L2.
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


def _work(block: Block) -> float:
    return sum(map(instructions, block.values))
