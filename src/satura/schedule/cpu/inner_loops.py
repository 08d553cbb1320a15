"""Decides the loops inside each block of a CPU program: order, unrolling, blocked sums and prefetches.
The cost model reads none of this, so `search/backends.py` calls it only for programs that it prints.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from satura.cost.arithmetic import instructions
from satura.cost.cpu.register_tiles import computed_share
from satura.ir.functions import DOTS
from satura.ir.index import Index, Var
from satura.ir.sizes import at_most, hint
from satura.ir.tiles.cases import Case, cases_of
from satura.ir.tiles.inner_loops import FoldLoops, InnerLoops
from satura.ir.tiles.interiors import interior_of
from satura.ir.tiles.nests import cuts, loop_bound, tile_lengths
from satura.ir.tiles.program import Block, CpuProgram, For, statements
from satura.ir.tiles.sliding import slide_of
from satura.ir.values.nodes import Apply, Band, Lookup, PartialFold, Position, Value, walk
from satura.schedule.cpu import prefetch
from satura.targets.device import Device

_LONGEST_CHAIN = 4096  # steps of one accumulator. A longer sum is blocked, to bound its rounding error.
_CHAIN = 512  # steps in each block of such a sum
_INTERLEAVED = 4  # vectors, whose independent dependency chains the processor can overlap
_LONG_CHAIN, _SHORT_STEP = 40, 10  # instructions
_WIDE = 2  # instructions for each one on the longest path
_WINDOW = 9  # steps. Innermost axes of a fold that have no more, as a 3 x 3 window does, are fully unrolled.
_UNROLL, _MOST_FIELDS = 4, 32
_SMALL_STEP = 6  # values for each fold. A larger step hides the loop's overhead without unrolling.


def with_inner_loops(program: CpuProgram, device: Device) -> CpuProgram:
    """The program, ready to be printed."""
    bodies = [kernel.body for kernel in program.kernels]
    bodies += [x.body for kernel in program.kernels for x in statements(kernel.body) if isinstance(x, For)]
    decided = {}
    for body in bodies:
        streams = prefetch.sibling_streams(body, program)
        for block in (x for x in body if isinstance(x, Block)):
            folds = [_fold_loops(block, band, program, device) for band in block.phases.steps]
            prefetches = [*streams.get(block, ()), *prefetch.epilogue_reads(block, program)]
            prefetches += prefetch.later_factors(body, block, program)
            unrolled = tuple(x for x in block.axes if not block.folds and _takes_fields(block.values, x))
            decided[body, block] = InnerLoops(
                folds,
                prefetches,
                prefetch.panels(block, program),
                _interleaved(block),
                prefetch.paces(block, program),
                unrolled,
                _needed(block, program),
                _cases(block),
            )
    return replace(program, inner_loops=decided)


def _needed(block: Block, program: CpuProgram) -> tuple[Index, ...]:
    interior = interior_of(block)
    return interior.bounds if interior and computed_share(block, program.tilings[block], program.lanes) < 1 else ()


def _cases(block: Block) -> tuple[Case, ...]:
    if block.folds or isinstance(block.target, Lookup):
        return ()
    return cases_of(interior.value if (interior := interior_of(block)) else block.expression)


def _interleaved(block: Block) -> int:
    """A longer chain needs more others to overlap with. Those wait on the stack, which costs little beside it.

    A wide expression of short steps, as a stencil's is, has its own chains, and more would only outgrow the registers.
    """
    steps = {x: instructions(x) for x in block.phases.epilogue}
    total, depths = sum(steps.values()), dict[Value, float]()
    for value, own in steps.items():
        depths[value] = own + max((depths.get(x, 0) for x in value.operands), default=0)
    if not block.folds and max(steps.values()) <= _SHORT_STEP and total >= _WIDE * max(depths.values()) > 0:
        return 1
    return _INTERLEAVED * (2 if total > _LONG_CHAIN else 1)


def _fold_loops(block: Block, band: Band, program: CpuProgram, device: Device) -> FoldLoops:
    tiling, folds = program.tilings[block], [fold for fold in block.folds if fold.band == band]
    lanes, axes = tiling.lanes, tiling.fold_order(band)
    if not tiling.matrix and (slide := slide_of(block, lanes, tiling.rows)):
        return FoldLoops(band, dict.fromkeys(sorted(axes, key=lambda x: x is slide.axis), 1), None, 0, True, slide)
    trips = [program.inner_trips(block, axis) for axis in axes]
    unroll = dict.fromkeys(axes, 1)
    rounds = any(isinstance(fold, PartialFold) and fold.fn == "add" and fold.dtype.is_float for fold in folds)
    if rounds and not at_most(prod(trips), _LONGEST_CHAIN):
        at = next(n for n in range(len(axes)) if at_most(prod(trips[n + 1 :]), _CHAIN))
        return FoldLoops(band, unroll, axes[at], _CHAIN // hint(prod(trips[at + 1 :])), False)
    window: list[Var] = []
    # gcc keeps the sums of dot-product instructions on the stack if it unrolls them.
    has_dots = any(isinstance(fold.x, Apply) and fold.x.fn in DOTS for fold in folds)
    if lanes not in band and not has_dots and len(walk(folds)) <= _SMALL_STEP * len(folds):
        for at in reversed(range(len(axes))):
            if not _has_one_length(block, axes[at]) or prod(trips[at:]) > _WINDOW:
                break
            window.append(axes[at])
        # In the remainder of an unrolled loop, gcc spills sums if the tile leaves no register free.
        is_full = (tiling.height * len(folds) + 1) * tiling.vectors + 1 >= device.registers
        unroll |= dict.fromkeys(axes[-1:], 1 if is_full else _UNROLL) | dict.fromkeys(window, _WINDOW)
    elif has_dots and len(axes) == 1 and _takes_fields(walk(folds), axes[0]):
        unroll[axes[0]] = _MOST_FIELDS
    # Across fully unrolled steps, gcc would move accumulators from register to register and run out of them.
    return FoldLoops(band, unroll, None, 0, fma_in_place=bool(window))


def _takes_fields(values: Sequence[Value], axis: Var) -> bool:
    """Whether the few steps along an axis unpack words. Written out, they shift by constants, and some by nothing."""
    counts = (x.operands[1] for x in values if isinstance(x, Apply) and x.fn == "shr")
    is_short = at_most(axis.length, _MOST_FIELDS) and not axis.is_symbolic
    return is_short and any(isinstance(x, Position) and x.index.stride(axis) is None for x in counts)


def _has_one_length(block: Block, axis: Var) -> bool:
    """Whether all tiles of an axis have the same length, which is known at compile time."""
    if axis.is_symbolic:
        return loop_bound(block.nest, axis) == 1
    return len(tile_lengths(axis.size, cuts(block.nest, axis))) == 1
