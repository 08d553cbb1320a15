"""Prints one block as C, for `kernels.py`: the loops over register tiles, the folds inside them, and the stores."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from satura.codegen.cpu.edges import emit_edges
from satura.codegen.cpu.expressions import INNERMOST, Point, Scope, is_side_by_side
from satura.codegen.cpu.fetches import Cursor, advance
from satura.codegen.cpu.matrices import emit_rows
from satura.codegen.cpu.prefetches import Prefetcher
from satura.codegen.loops import Span, max_in_tile
from satura.codegen.writer import c_index, c_number
from satura.ir.dtypes import DType
from satura.ir.functions import DOTS, identity
from satura.ir.graph.nodes import constant
from satura.ir.index import Index, Var, const
from satura.ir.sizes import at_most
from satura.ir.tiles.inner_loops import FoldLoops, InnerLoops, Slide
from satura.ir.tiles.interiors import interior_of
from satura.ir.tiles.program import ROWS_ACROSS, Block
from satura.ir.values.nodes import Apply, LinearPrefix, PartialFold, Prefix, Value, walk

PrintBody = Callable[[Scope], None]
Fold = PartialFold | Prefix


def emit_block(scope: Scope, block: Block, inner_loops: InnerLoops, cursors: Sequence[Cursor]) -> None:
    interior = interior_of(block)
    result = interior.value if interior else block.expression
    _BlockPrinter(scope, block, inner_loops, cursors, result).loops(scope, scope.tiling.order)
    if interior:
        emit_edges(scope, block, interior, _emit_plainly)


def _emit_plainly(scope: Scope, block: Block) -> None:
    _BlockPrinter(scope, block, InnerLoops([], [], [], 1, {}), (), block.expression).loops(scope, scope.tiling.order)


def _loop(scope: Scope, axis: Var, body: PrintBody, unroll: int = 1) -> None:
    """Print a loop of whole register tiles along an axis, and then a copy of its body for each possible remainder."""
    out, span, step = scope.out, scope.spans[axis], scope.tiling.step(axis, scope.program.lanes)
    if len(span.lengths) == 1 and max(span.lengths) <= step:
        body(scope.inside(axis, span, max(span.lengths)))
        return
    counter = Var(out.name(f"{axis.name}_"), 0, (span.longest - 1) // step)
    stepped = span.shifted(INNERMOST, counter.index * step)
    whole = span.length if step == 1 else f"{span.length} / {step}"
    if not at_most(span.longest, step - 1):
        if unroll > 1:
            out.line(f"#pragma GCC unroll {unroll}")
        with out.braces(f"for (int64_t {counter} = 0; {counter} < {whole}; {counter}++)"):
            body(scope.inside(axis, stepped, step))
    if not span.lengths and step > 1:
        with out.braces(f"if ({span.length} % {step})"):
            out.line(f"const int64_t {counter} = {whole};")
            _any_remainder(scope, axis, stepped, body)
    for rest in sorted({length % step for length in span.lengths} - {0}):
        with out.braces(f"if ({span.length} % {step} == {rest})" if len(span.lengths) > 1 else ""):
            if counter.size > 1:
                out.line(f"const int64_t {counter} = {whole};")
            body(scope.inside(axis, stepped, rest))


def _any_remainder(scope: Scope, axis: Var, span: Span, body: PrintBody) -> None:
    """Print a symbolic axis's remainder: lanes as single masked vectors, and rows as tiles of powers of two."""
    out, step, lanes = scope.out, scope.tiling.step(axis, scope.program.lanes), scope.program.lanes
    rest = f"{span.length} % {step}"
    if axis is scope.tiling.lanes:
        vector, used = Var(out.name("vector"), 0, step // lanes - 1), out.name("used")
        with out.braces(f"for (int64_t {vector} = 0; {lanes} * {vector} < {rest}; {vector}++)"):
            out.line(f"const int {used} = {rest} - {lanes} * {vector} < {lanes} ? {rest} % {lanes} : {lanes};")
            body(scope.inside(axis, span.shifted(INNERMOST, vector.index * lanes), lanes, used))
        return
    for rows in (2**bit for bit in reversed(range((step - 1).bit_length()))):
        if at_most(span.longest, rows - 1):
            continue
        done = Var(out.name("done"), 0, step - 1 - rows)
        with out.braces(f"if ({rest} & {rows})"):
            out.line(f"const int64_t {done} = {rest} & -{2 * rows};")
            body(scope.inside(axis, span.shifted(INNERMOST, done.index), rows))


class _BlockPrinter:
    def __init__(
        self, scope: Scope, block: Block, inner_loops: InnerLoops, cursors: Sequence[Cursor], result: Value
    ) -> None:
        self.block, self.inner_loops, self.cursors = block, inner_loops, cursors
        self.result = result  # what is stored
        self.prefetcher = Prefetcher(scope, block, inner_loops)

    def loops(self, scope: Scope, axes: Sequence[Var]) -> None:
        if not axes:
            self.tile(scope)
            return
        if (matrix := scope.tiling.matrix) and axes[0] is scope.tiling.rows:
            [loops] = self.inner_loops.folds
            step = partial(self.prefetcher.step, band=loops.band, steps=matrix[1])
            emit_rows(scope, self.block, self.fetch, step, self.store)
            return

        def body(inner: Scope) -> None:
            self.prefetcher.enter(inner, axes[0])
            self.loops(inner, axes[1:])

        _loop(scope, axes[0], body, axes[0].size if axes[0] in self.inner_loops.unrolled else 1)

    def fetch(self, scope: Scope, period: tuple[Var, int] | None = None) -> None:
        for cursor in (x for x in self.cursors if x.period == period):
            advance(scope.out, cursor)

    def fold_loop(self, scope: Scope, axis: Var, body: PrintBody, unroll: int) -> None:
        """A fold's loop along one axis. It runs in stretches if tiles are fetched between those."""
        if not (period := next((x.period for x in self.cursors if x.period and x.period[0] is axis), None)):
            _loop(scope, axis, body, unroll)
            return
        out, span, size = scope.out, scope.spans[axis], period[1]
        counter = Var(out.name("stretch"), 0, (span.longest - 1) // size)
        with out.braces(f"for (int64_t {counter} = 0; {size} * {counter} < {span.length}; {counter}++)"):
            self.fetch(scope, period)
            _loop(scope.inside(axis, span.narrowed(INNERMOST, size, counter, out.least), 1), axis, body, unroll)

    def tile(self, scope: Scope) -> None:
        block = self.block
        self.fetch(scope)
        self.prefetcher.tile(scope)
        if block.scanned:
            self.scan(scope, *self.inner_loops.folds)
            return
        tests = " && ".join(f"{_highest(scope, x)} >= 0" for x in self.inner_loops.needed)
        with scope.out.braces(f"if ({tests})") if tests else nullcontext():
            for loops in self.inner_loops.folds:
                self.fold(scope, loops)
            self.store(scope)

    def store(self, scope: Scope) -> None:
        cases, tiling = self.inner_loops.cases, scope.tiling
        for at, (bounds, value) in enumerate(cases):
            tests = " && ".join(f"{_highest(scope, -1 - x)} < 0" for x in bounds)
            with scope.out.braces(f"{'else ' * bool(at)}if ({tests})"):
                self.store_value(replace(scope, known=scope.known.new_child()), value)
        if not cases or any(x.vars & {tiling.lanes, tiling.rows} for case in cases for x in case.bounds):
            with scope.out.braces("else") if cases else nullcontext():
                self.store_value(scope, self.result)

    def store_value(self, scope: Scope, value: Value) -> None:
        block, points, group = self.block, scope.points(), self.inner_loops.interleaved
        is_streamed, by_steps = block in scope.program.streamed, not block.contracted  # Its sums fill the registers.
        if scope.stores_across(block.target):
            for rows in _columns(points):
                scope.interleave(value, rows, by_steps)
                scope.store_across(block.target, rows[0], [scope.value(value, x) for x in rows])
            return
        for first in range(0, len(points), group):
            scope.interleave(value, points[first : first + group], by_steps)
            for point in points[first : first + group]:
                scope.store(block.target, point, scope.value(value, point), is_streamed)

    def scan(self, scope: Scope, loops: FoldLoops) -> None:
        """Print a scan's loop. If the lanes lie along it, each vector is scanned apart and then joins the carry."""
        (scan,), (axis,), out = self.block.folds, loops.band, scope.out
        along, suffix = scope.tiling.lanes is axis, scan.dtype.value
        start = f"splat_{suffix}(0)" if isinstance(scan, LinearPrefix) else _identity(scan)
        carries = {(row, first): out.let(scan.dtype, start, "carry") for row, first, _ in scope.points()}

        def step(inner: Scope) -> None:
            self.prefetcher.step(inner, loops.band)
            for value in filter(is_side_by_side, walk(scan.operands)):
                inner.interleave(value, inner.points())
            for point in inner.points():
                carry, x = carries[point[0], 0 if along else point[1]], inner.value(scan.x, point)
                if isinstance(scan, LinearPrefix):
                    result = total = f"add_{suffix}(mul_{suffix}({inner.value(scan.factor, point)}, {carry}), {x})"
                elif along:  # Lanes that are not in use come last, so their values do not matter.
                    own, whole = _scan_lanes(inner, scan, x)
                    result, total = _combine(scan, carry, own), _combine(scan, carry, whole)
                else:
                    result = total = _combine(scan, carry, x)
                inner.define(scan, point, name := out.let(scan.dtype, result))
                out.line(f"{carry} = {name if total == result else total};")
            self.store(inner)

        _loop(scope, axis, step)

    def fold(self, scope: Scope, loops: FoldLoops) -> None:
        """Print the folds over one band in the same loops, and define their results in `scope`."""
        folds = [fold for fold in self.block.folds if fold.band == loops.band]
        out, lanes = scope.out, scope.tiling.lanes
        horizontal = lanes is not None and lanes in loops.band
        wide = scope
        if horizontal and lanes:
            step = scope.tiling.step(lanes, scope.program.lanes)
            wide = replace(scope, width=min(step, max(scope.spans[lanes].lengths, default=step)))
        slots = [(fold, row, first) for row, first, _ in wide.points() for fold in folds]
        sums = {slot: out.let(slot[0].dtype, _identity(slot[0]), "sum") for slot in slots}
        totals = {slot: out.let(slot[0].dtype, _identity(slot[0]), "total") for slot in slots if loops.flush_axis}
        steps = out.name("steps")
        if loops.flush_axis:
            out.line(f"int64_t {steps} = 0;")

        def descend(inner: Scope, rest: Sequence[Var]) -> None:
            if len(rest) == bool(slide := loops.slide):
                self.prefetcher.step(inner, loops.band, slide.axis.size if slide else 1)
                for value in () if slide else filter(is_side_by_side, self.block.phases.steps[loops.band]):
                    inner.interleave(value, inner.points())
                for step, point in _slid(inner, slide) if slide else ((inner, x) for x in inner.points()):
                    for fold in folds:
                        self.accumulate(step, loops, fold, point, sums[fold, point[0], point[1]])
                if scope.height > 1:
                    out.line("END_OF_STEP;")
                return

            def body(deeper: Scope) -> None:
                descend(deeper, rest[1:])
                if rest[0] is loops.flush_axis:
                    with out.braces(f"if (++{steps} % {loops.flush_period} == 0)"):
                        for slot, total in totals.items():
                            out.line(f"{total} = {_combine(slot[0], total, sums[slot])};")
                            out.line(f"{sums[slot]} = {_identity(slot[0])};")

            self.fold_loop(inner, rest[0], body, loops.unroll[rest[0]])

        descend(scope, list(loops.unroll))
        for point in scope.points():
            for fold in folds:
                own = [s for s in slots if s[0] is fold and s[1] == point[0] and (horizontal or s[2] == point[1])]
                names = [table[slot] for table in (totals, sums) for slot in own if slot in table]
                while len(names) > 1:
                    names = [*names[2:], out.let(fold.dtype, _combine(fold, *names[:2]))]
                result = f"fold_{fold.fn}_{fold.dtype.value}({names[0]})"
                scope.define(fold, point, out.let(fold.dtype, result) if horizontal else names[0])

    def accumulate(self, scope: Scope, loops: FoldLoops, fold: Fold, point: Point, total: str) -> None:
        suffix = fold.dtype.value
        match fold:
            case PartialFold("add", _, Apply("mul", (x, y))) if fold.dtype.is_float:
                fma = "fma_in_place" if loops.fma_in_place and scope.height > 1 else "fma"
                new = f"{fma}_{suffix}({scope.value(x, point)}, {scope.value(y, point)}, {total})"
            case PartialFold("add", _, Apply(fn, (x, y))) if fn in DOTS:
                new = f"add_{fn}_{suffix}({scope.value(x, point)}, {scope.value(y, point)}, {total})"
            case _:
                new = _combine(fold, total, scope.value(fold.x, point))
        if scope.tiling.lanes in loops.band and (mask := scope.active(point)):
            new = f"select_{suffix}({mask}, {new}, {total})"
        scope.out.line(f"{total} = {new};")


def _highest(scope: Scope, index: Index) -> str:
    """The largest value of an affine index in the current register tile."""
    lengths = {scope.tiling.lanes: scope.width, scope.tiling.rows: scope.height}
    return max_in_tile(index, {x: replace(scope.spans[x], length=str(lengths.get(x, 1))) for x in index.vars}, c_index)


def _slid(scope: Scope, slide: Slide) -> Iterator[tuple[Scope, Point]]:
    """Each point in the scope of each step along a window. Those that read the same vector follow each other."""
    span, groups = scope.spans[slide.axis], dict[tuple[int, int], list[tuple[Scope, Point]]]()
    for tap in range(slide.axis.size):
        step = scope.inside(slide.axis, span.shifted(INNERMOST, const(tap)), 1)
        for point in scope.points():
            groups.setdefault((slide.pace * point[0] + tap, point[1]), []).append((step, point))
    for _, group in sorted(groups.items(), key=lambda item: item[0]):
        loaded = {x: group[0][0].value(x, group[0][1]) for x in slide.reads}
        for step, point in group:
            for x, name in loaded.items():
                step.define(x, point, name)
            yield step, point


def _columns(points: Sequence[Point]) -> list[list[Point]]:
    """The points in groups of the same lanes, each with as many rows as are stored side by side."""
    groups: dict[tuple[int, int], list[Point]] = {}
    for point in points:
        groups.setdefault((point[1], point[0] // ROWS_ACROSS), []).append(point)
    return [groups[key] for key in sorted(groups)]


def _scan_lanes(scope: Scope, scan: Fold, x: str) -> tuple[str, str]:
    """The fold of each lane with those before it, and the fold of all. Each round joins runs of twice the length."""
    out, dtype, prefix, total = scope.out, scan.dtype, x, x
    for distance in (1 << bit for bit in range(scope.program.lanes.bit_length() - 1)):
        other = out.let(dtype, _exchanged(total, dtype, distance))
        is_later = f"(lane_i32() & {distance}) != 0"
        prefix = out.let(dtype, f"select_{dtype.value}({is_later}, {_combine(scan, other, prefix)}, {prefix})")
        total = out.let(dtype, _combine(scan, other, total))
    return prefix, total


def _exchanged(x: str, dtype: DType, distance: int) -> str:
    if dtype is DType.float64:
        return f"reinterpret_i64(exchange_64(reinterpret_f64({x}), {distance}))"
    if dtype is DType.int64:
        return f"exchange_64({x}, {distance})"
    return f"(v{dtype.value})exchange_32((vi32){x}, {distance})"


def _identity(fold: Fold) -> str:
    return f"splat_{fold.dtype.value}({c_number(constant(identity(fold.fn, fold.dtype), fold.dtype))})"


def _combine(fold: Fold, x: str, y: str) -> str:
    return f"{fold.fn}_{fold.dtype.value}({x}, {y})"
