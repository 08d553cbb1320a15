"""Finds windows that slide along the rows of a register tile, as a depthwise convolution's or a pool's do. One load
then serves several rows, each in another step of its fold. The cost model prices that, and the printer does it."""

from satura.ir.index import Var
from satura.ir.tiles.inner_loops import Slide
from satura.ir.tiles.nests import Window, extent
from satura.ir.tiles.program import Block
from satura.ir.values.nodes import Load, Value, volume

_MOST_TAPS, _MOST_STEPS = 9, 100


def slide_of(block: Block, lanes: Var | None, rows: Var | None) -> Slide | None:
    band = block.fold_axes
    if rows is None or len(block.phases.steps) != 1 or block.scanned or lanes in band or volume(band) > _MOST_STEPS:
        return None
    if any(axis.is_symbolic or extent(block.nest, axis) < axis.size for axis in band):
        return None
    [values] = block.phases.steps.values()
    for axis in (x for x in reversed(band) if x.size <= _MOST_TAPS):
        for pace in range(1, min(axis.size, 3)):
            if reads := tuple(x for x in values if {lanes, rows} <= x.axes and _slides(x, rows, axis, pace)):
                return Slide(axis, pace, reads)
    return None


def _slides(read: Value, rows: Var, axis: Var, pace: int) -> bool:
    indices = read.index if isinstance(read, Window) else [read.address] if isinstance(read, Load) else []
    return bool(indices) and all(
        (step := x.stride(axis)) is not None and x.stride(rows) == pace * step for x in indices
    )
