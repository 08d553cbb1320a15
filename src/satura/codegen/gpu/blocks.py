"""Block ops: all threads of a group go over one tile, fold what it folds, and store its results."""

from collections.abc import Mapping, Sequence
from math import prod

from satura.codegen.gpu.dialect import both
from satura.codegen.gpu.matrices import Sums, multiply
from satura.codegen.gpu.threads import Group, Point, Thread, spell
from satura.codegen.gpu.warps import combined, fold_across, neutral, scan_across
from satura.codegen.loops import Span
from satura.ir.dtypes import DType
from satura.ir.index import Var
from satura.ir.tiles.gpu.layouts import carried, phases
from satura.ir.tiles.gpu.program import copy_pack, global_allocation
from satura.ir.tiles.nests import Buffer, extent
from satura.ir.tiles.program import Block
from satura.ir.values.nodes import Apply, Band, Load, PartialFold, Prefix

_LONGEST_CHAIN = 4096  # steps of one accumulator. A longer sum is made of shorter ones.
_CHAIN = 512


def emit_block(group: Group, block: Block, spans: Mapping[Var, Span]) -> None:
    deal = group.program.tilings[block]
    start = Thread(group, block, {**{axis: Span.whole(axis) for axis in deal.of}, **spans}, {}, {}).dealt(deal.of)
    free = [axis for axis in block.axes if axis not in block.scanned]
    with start.loops(free) as thread:
        if isinstance(block.expression, Prefix):
            _scan(thread, block.expression, free)
            return
        if block in group.program.ahead:
            _copy(thread)
            return
        points = thread.points(free)
        folds = [fold for fold in block.folds if isinstance(fold, PartialFold)]
        for band in dict.fromkeys(fold.band for fold in folds):
            _fold(thread, band, [fold for fold in folds if fold.band == band], points)
        # All loads come before the first store, which the compiler could not move them past.
        for x in phases(block, deal)[-1].values[:-1] if not carried(block, deal) else ():
            for point in points if isinstance(x, Buffer | Load) else ():
                thread.value(x, point)
        for point in points:
            thread.store(block.expression, point)


def _fold(thread: Thread, band: Band, folds: Sequence[PartialFold], points: Sequence[Point]) -> None:
    """Run the folds over one band together, and make their results known to `thread`."""
    block, out, earlier = thread.block, thread.out, carried(thread.block, thread.deal)
    sums: Sums = {}
    for fold in folds:
        for point in points:
            start = thread.value(earlier, point) if earlier else neutral(thread, fold)
            sums[fold, tuple(point.values())] = out.let(fold.dtype, start, "sum", mutable=True)
    if thread.deal.matrix:
        multiply(thread, band, folds, sums)
    else:
        _step(thread, band, folds, points, sums)
    for fold in folds:
        parts = [sums[fold, tuple(point.values())] for point in points]
        for point, name in zip(points, parts if thread.deal.matrix else fold_across(thread, fold, parts), strict=True):
            thread.define(block.expression if earlier else fold, point, name)


def _step(thread: Thread, band: Band, folds: Sequence[PartialFold], points: Sequence[Point], sums: Sums) -> None:
    """Each thread folds its own positions."""
    out = thread.out
    _hoist(thread, band, points)
    along = thread.points(band)
    rounds = any(fold.fn == "add" and fold.dtype.is_float for fold in folds)
    blocked = rounds and prod(map(thread.trips, band)) * len(along) > _LONGEST_CHAIN
    slots = [(fold, point, sums[fold, tuple(point.values())]) for fold in folds for point in points]
    totals = [out.let(fold.dtype, neutral(thread, fold), "aside", mutable=True) for fold, *_ in slots if blocked]
    steps = out.let(DType.int32, "0", "steps", mutable=True) if blocked else ""
    with thread.loops(band) as inner:
        for step in along:
            updates = [f"{name} = {_accumulated(inner, fold, {**point, **step}, name)};" for fold, point, name in slots]
            with out.when(inner.inside(band, step)):
                for update in updates:
                    out.line(update)
        if blocked:
            out.line(f"{steps} = ({steps} + 1) % {max(1, _CHAIN // len(along))};")
            with out.when(f"{steps} == 0"):
                for (fold, _, name), total in zip(slots, totals, strict=True):
                    out.line(f"{total} = {combined(inner, fold, total, name)};")
                    out.line(f"{name} = {neutral(inner, fold)};")
    for (fold, _, name), total in zip(slots, totals, strict=False):
        out.line(f"{name} = {combined(thread, fold, total, name)};")


def _hoist(thread: Thread, band: Band, points: Sequence[Point]) -> None:
    """What does not vary along a fold is computed before its loop."""
    steps = thread.block.phases[0][band]
    for x in dict.fromkeys(x for value in steps for x in value.operands if x not in steps):
        for point in points:
            thread.value(x, point)


def _accumulated(thread: Thread, fold: PartialFold, point: Point, total: str) -> str:
    match fold:
        case PartialFold("add", _, Apply("mul", (x, y))) if fold.dtype.is_float:
            return f"fma_{fold.dtype.value}({thread.value(x, point)}, {thread.value(y, point)}, {total})"
    return f"{fold.fn}_{fold.dtype.value}({total}, {thread.value(fold.x, point)})"


def _scan(thread: Thread, scan: Prefix, free: Sequence[Var]) -> None:
    out, points = thread.out, [{**point, scan.band[0]: 0} for point in thread.points(free)]
    _hoist(thread, scan.band, points)
    carries = [out.let(scan.dtype, neutral(thread, scan), "carry", mutable=True) for _ in points]
    with thread.loops(scan.band) as inner:
        # What overhangs comes after everything that is stored, so it can be anything.
        prefixes, totals = scan_across(inner, scan, [inner.value(scan.x, point) for point in points])
        for point, carry, prefix in zip(points, carries, prefixes, strict=True):
            inner.define(scan, point, combined(inner, scan, carry, prefix))
        for point, carry, total in zip(points, carries, totals, strict=True):
            inner.store(scan, point)
            out.line(f"{carry} = {combined(inner, scan, carry, total)};")


def _copy(thread: Thread) -> None:
    """Start filling a stage in the background."""
    block, group = thread.block, thread.group
    source, target = block.memories
    assert isinstance(target, Buffer)
    home = group.program.shared[target]
    pack = copy_pack(block, thread.deal, home)
    # A copy that is not made writes zeros, so one that overhangs the stage must not be started at all.
    overhangs = [axis for axis in block.axes if extent(block.nest, axis) % thread.spreads[axis].step]
    for point in thread.points(block.axes):
        if (together := thread.pack(point, pack))[0] == point:
            pointer, at, ok = thread.place(source, global_allocation(source), point)
            where = f"{group.pointers[target].name}, {spell(thread.address(target, home, point))}"
            with thread.out.when(both(thread.inside(overhangs, point), thread.owns)):
                size = len(together) * home.stored.itemsize
                thread.out.line(f"copy_async<{size}>({where}, {pointer.name}, {at}, {ok});")
