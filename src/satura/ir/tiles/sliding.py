"""Finds windows that slide along the rows of a register tile, as a depthwise convolution's or a pool's do. One load
then serves several rows, each in another step of its fold. A stencil, which has no fold, is the same with its steps
written out. The cost model prices that, and the printer does it."""

from functools import lru_cache

from satura.ir.index import Index, Var
from satura.ir.sizes import hint
from satura.ir.tiles.inner_loops import Slide
from satura.ir.tiles.nests import Window, extent
from satura.ir.tiles.program import Block, storage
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
    return bool(indices := _indices(read)) and all(
        (step := x.stride(axis)) is not None and x.stride(rows) == pace * step for x in indices
    )


def _indices(read: Value) -> tuple[Index, ...]:
    return read.index if isinstance(read, Window) else (read.address,) if isinstance(read, Load) else ()


@lru_cache(maxsize=1 << 12)
def shifted_reads(block: Block, rows: Var | None) -> dict[Value, tuple[Value, int]]:
    """The reads of a stencil that are another one so many rows further on, which comes first among those like it."""
    found: dict[Value, tuple[Value, int]] = {}
    if rows is None or block.folds:
        return found
    reads = [x for x in block.memories[:-1] if rows in x.axes and _indices(x) and storage(x) != storage(block.target)]
    for read in reads:
        shifts = ((x, by) for x in reads if 0 < (by := _shift(read, x, rows)) <= _MOST_TAPS)
        if first := max(shifts, key=lambda shift: shift[1], default=None):
            found[read] = first
    return found


def _shift(read: Value, other: Value, rows: Var) -> int:
    """How many rows further on a read is than another, or else 0."""
    if not (isinstance(read, Load | Window) and isinstance(other, Load | Window)) or storage(read) != storage(other):
        return 0
    if read.dtype is not other.dtype or any(isinstance(x, Load) and x.may_stray for x in (read, other)):
        return 0
    pairs = list(zip(_indices(read), _indices(other), strict=True))
    if any(x.terms != y.terms or y.stride(rows) is None for x, y in pairs):
        return 0
    moves = [(x.offset - y.offset, y.stride(rows) or 0) for x, y in pairs]
    by = next((hint(apart) // hint(step) for apart, step in moves if step), 0)
    return by if all(apart == by * step for apart, step in moves) else 0
