"""Prints one block for kernels.py: a group's threads go over the tile, run its folds or scan, and store results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from satura.codegen.gpu.dialect import TRUE, all_of
from satura.codegen.gpu.matrices import Sums, multiply
from satura.codegen.gpu.threads import Group, Point, Thread, spell
from satura.codegen.gpu.warpgroups import start_bulk_copy
from satura.codegen.gpu.warps import combined, fold_across, neutral, scan_across
from satura.codegen.loops import Span, max_in_tile
from satura.ir.dtypes import DType
from satura.ir.functions import DOTS
from satura.ir.index import Var
from satura.ir.tiles.gpu.layouts import initial_accumulator, phases
from satura.ir.tiles.gpu.memory import async_copy_access, global_allocation
from satura.ir.tiles.gpu.program import INT32_LIMIT
from satura.ir.tiles.nests import Buffer, extent
from satura.ir.tiles.program import Block
from satura.ir.values.nodes import Apply, Band, IndexTest, LinearPrefix, Load, PartialFold, Prefix


def emit_block(group: Group, block: Block, spans: Mapping[Var, Span]) -> None:
    layout = group.program.tilings[block]
    spans = {**{axis: Span.whole(axis) for axis in layout.of}, **spans}
    start = Thread(group, block, spans, {}, {})
    if block in group.program.bulk:
        start_bulk_copy(start, *group.bulk[block])
        return
    start = start.with_layouts(layout.of)
    free = [axis for axis in block.axes if axis not in block.scanned]
    with start.loops(free) as thread:
        if block.scanned:
            _scan(thread, block.folds[0], free)
            return
        if block in group.program.ahead:
            _copy(thread)
            return
        points = thread.points(free)
        folds = [fold for fold in block.folds if isinstance(fold, PartialFold)]
        if block in group.program.lagging:  # Its sums are in use until its loop has waited, so they cannot be copied.
            assert isinstance(block.target, Buffer)
            sums: Sums = {(folds[0], tuple(x.values())): thread.register(block.target, x) for x in points}
            multiply(thread, folds[0].band, folds, sums)
            return
        for band in dict.fromkeys(fold.band for fold in folds):
            _fold(thread, band, [fold for fold in folds if fold.band == band], points)
        # The compiler cannot move a load past a store that may alias it, so all loads are printed first.
        for x in phases(block, layout)[-1].values[:-1] if not initial_accumulator(block, layout) else ():
            for point in points if isinstance(x, Buffer | Load) else ():
                thread.value(x, point)
        for each in _by_masks(thread, points):
            for point in points:
                each.store(block.expression, point)


def _by_masks(thread: Thread, points: Sequence[Point]) -> Iterator[Thread]:
    """The branches in which to store a product's results. A tile that lies wholly inside its masks tests nothing."""
    block, out = thread.block, thread.out
    tests = [x for x in phases(block, thread.layout)[-1].values if isinstance(x, IndexTest) and x.index.is_affine]
    tests = [x for x in tests if x.index.symbols or max(x.index.hi, -x.index.lo) < INT32_LIMIT // 2]
    if not (tests and thread.layout.matrix):
        yield thread
        return
    inside = out.let(DType.bool, all_of(*(f"{max_in_tile(-x.index, thread.spans, spell)} <= 0" for x in tests)))
    with out.when(inside):
        unmasked = replace(thread, known=thread.known.new_child())
        for test, point in product(tests, points):
            unmasked.define(test, point, TRUE)
        yield unmasked
    with out.braces("else"):
        yield replace(thread, known=thread.known.new_child())


def _fold(thread: Thread, band: Band, folds: Sequence[PartialFold], points: Sequence[Point]) -> None:
    """Run the folds over one band together, and make their results known to `thread`."""
    block, out, earlier = thread.block, thread.out, initial_accumulator(thread.block, thread.layout)
    sums: Sums = {}
    for fold in folds:
        for point in points:
            start = thread.value(earlier, point) if earlier else neutral(thread, fold)
            sums[fold, tuple(point.values())] = out.let(fold.dtype, start, "sum", mutable=True)
    if thread.layout.matrix:
        multiply(thread, band, folds, sums)
    else:
        _accumulate(thread, band, folds, points, sums)
    for fold in folds:
        parts = [sums[fold, tuple(point.values())] for point in points]
        results = parts if thread.layout.matrix else fold_across(thread, fold, parts)
        for point, name in zip(points, results, strict=True):
            thread.define(block.expression if earlier else fold, point, name)


def _accumulate(thread: Thread, band: Band, folds: Sequence[PartialFold], points: Sequence[Point], sums: Sums) -> None:
    """Each thread folds its own positions. A long sum moves its subtotal to a second accumulator now and then."""
    out = thread.out
    _hoist(thread, band, points)
    along = thread.points(band)
    period = thread.group.schedule.subtotals.get((thread.block, band))
    slots = [(fold, point, sums[fold, tuple(point.values())]) for fold in folds for point in points]
    totals = [out.let(fold.dtype, neutral(thread, fold), "aside", mutable=True) for fold, *_ in slots if period]
    steps = out.let(DType.int32, "0", "steps", mutable=True) if period else ""
    with thread.loops(band) as inner:
        for step in along:
            updates = [f"{name} = {_updated(inner, fold, {**point, **step}, name)};" for fold, point, name in slots]
            with out.when(inner.inside(band, step)):
                for update in updates:
                    out.line(update)
        if period:
            out.line(f"{steps} = ({steps} + 1) % {period};")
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


def _updated(thread: Thread, fold: PartialFold, point: Point, total: str) -> str:
    match fold:
        case PartialFold("add", _, Apply("mul", (x, y))) if fold.dtype.is_float:
            return f"fma_{fold.dtype.value}({thread.value(x, point)}, {thread.value(y, point)}, {total})"
        case PartialFold("add", _, Apply(fn, (x, y))) if fn in DOTS:
            return f"add_{fn}_{fold.dtype.value}({thread.value(x, point)}, {thread.value(y, point)}, {total})"
    return f"{fold.fn}_{fold.dtype.value}({total}, {thread.value(fold.x, point)})"


def _scan(thread: Thread, scan: PartialFold | Prefix, free: Sequence[Var]) -> None:
    out, points = thread.out, [{**point, scan.band[0]: 0} for point in thread.points(free)]
    _hoist(thread, scan.band, points)
    start = thread.number(0, scan.dtype) if isinstance(scan, LinearPrefix) else neutral(thread, scan)
    carries = [out.let(scan.dtype, start, "carry", mutable=True) for _ in points]
    with thread.loops(scan.band) as inner:
        if isinstance(scan, LinearPrefix):  # One thread has the whole line.
            for point, carry in zip(points, carries, strict=True):
                factor, x, suffix = inner.value(scan.factor, point), inner.value(scan.x, point), scan.dtype.value
                out.line(f"{carry} = add_{suffix}(mul_{suffix}({factor}, {carry}), {x});")
                inner.define(scan, point, carry)
            for point in points:
                inner.store(thread.block.expression, point)
            return
        # Overhanging positions come last in the scan, so their values do not matter.
        prefixes, totals = scan_across(inner, scan, [inner.value(scan.x, point) for point in points])
        for point, carry, prefix in zip(points, carries, prefixes, strict=True):
            inner.define(scan, point, combined(inner, scan, carry, prefix))
        for point, carry, total in zip(points, carries, totals, strict=True):
            inner.store(thread.block.expression, point)
            out.line(f"{carry} = {combined(inner, scan, carry, total)};")


def _copy(thread: Thread) -> None:
    """Start the asynchronous copies that fill a stage."""
    block, group = thread.block, thread.group
    source, target = block.memories
    assert isinstance(target, Buffer)
    alloc = group.program.shared[target]
    pack = async_copy_access(block, thread.layout, alloc)
    # A masked copy still writes zeros, so one that overhangs the stage must not be started at all.
    overhangs = [axis for axis in block.axes if extent(block.nest, axis) % thread.by_axis[axis].step]
    for point in thread.points(block.axes):
        if (together := thread.pack(point, pack))[0] == point:
            pointer, at, ok = thread.place(source, global_allocation(source), point)
            where = f"{group.pointers[target].name}, {spell(thread.address(target, alloc, point))}"
            with thread.out.when(all_of(thread.inside(overhangs, point), thread.owns)):
                size = len(together) * alloc.stored.itemsize
                thread.out.line(f"copy_async<{size}>({where}, {pointer.name}, {at}, {ok});")
