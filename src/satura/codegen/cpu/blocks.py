"""The C for one block: loops over register tiles, the folds inside them, and the stores."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod

from satura.codegen.cpu.expressions import Point, Scope
from satura.codegen.loops import Span
from satura.codegen.writer import c_number, c_size
from satura.ir.dtypes import DType
from satura.ir.functions import identity
from satura.ir.graph.nodes import constant
from satura.ir.index import Var
from satura.ir.sizes import at_most, hint
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Block, is_prefetched
from satura.ir.values.nodes import Apply, Band, Load, PartialFold, Prefix, walk
from satura.schedule.cpu.prefetch import late_reads, row_streams
from satura.targets.device import CACHE_LINE

_INNERMOST = 99  # A depth past every nest.
_LONGEST_CHAIN = 4096  # steps of one accumulator. A longer sum is made of shorter ones.
_CHAIN = 512
_INTERLEAVED = 4
_WINDOW = 9  # steps of a fold's innermost axes that are written out in full
_STRIP_BYTES = 256 << 10  # More of a strip, fetched a whole strip early, would be gone from L2 when its turn came.
_STREAM_AHEAD = 4096  # bytes

Body = Callable[[Scope], None]
Fold = PartialFold | Prefix


def emit_block(scope: Scope, block: Block, streams: Sequence[tuple[Load, int]]) -> None:
    """`streams` are loads to prefetch along the way, each with a distance in elements."""
    _Block(block, streams).loops(scope, scope.tiling.order)


def _step(scope: Scope, axis: Var) -> int:
    tiling = scope.tiling
    return tiling.vectors * scope.program.lanes if axis is tiling.lanes else tiling.height if axis is tiling.rows else 1


def _trips(scope: Scope, axis: Var) -> int:
    return (scope.spans[axis].longest - 1) // _step(scope, axis) + 1


def _loop(scope: Scope, axis: Var, body: Body, unroll: int = 1) -> None:
    """Whole steps along an axis, and then a shorter one for each remainder that its tiles can have."""
    out, span, step = scope.out, scope.spans[axis], _step(scope, axis)
    if len(span.lengths) == 1 and max(span.lengths) <= step:
        body(scope.inside(axis, span, max(span.lengths)))
        return
    counter = Var(out.name(f"{axis.name}_"), 0, _trips(scope, axis) - 1)
    stepped = span.shifted(_INNERMOST, counter.index * step)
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


def _any_remainder(scope: Scope, axis: Var, span: Span, body: Body) -> None:
    """Less than a step of a symbolic axis: lanes in single masked vectors, and rows in powers of two."""
    out, step, lanes = scope.out, _step(scope, axis), scope.program.lanes
    rest = f"{span.length} % {step}"
    if axis is scope.tiling.lanes:
        vector, used = Var(out.name("vector"), 0, step // lanes - 1), out.name("used")
        with out.braces(f"for (int64_t {vector} = 0; {lanes} * {vector} < {rest}; {vector}++)"):
            out.line(f"const int {used} = {rest} - {lanes} * {vector} < {lanes} ? {rest} % {lanes} : {lanes};")
            body(scope.inside(axis, span.shifted(_INNERMOST, vector.index * lanes), lanes, used))
        return
    for rows in (2**bit for bit in reversed(range((step - 1).bit_length()))):
        if at_most(span.longest, rows - 1):
            continue
        done = Var(out.name("done"), 0, step - 1 - rows)
        with out.braces(f"if ({rest} & {rows})"):
            out.line(f"const int64_t {done} = {rest} & -{2 * rows};")
            body(scope.inside(axis, span.shifted(_INNERMOST, done.index), rows))


class _Block:
    def __init__(self, block: Block, streams: Sequence[tuple[Load, int]]) -> None:
        self.block, self.streams = block, streams
        self.prefetches: dict[tuple[Band, Buffer], list[str]] = {}

    def loops(self, scope: Scope, axes: Sequence[Var]) -> None:
        if not axes:
            self.tile(scope)
            return

        def body(inner: Scope) -> None:
            if scope.tiling.lanes not in axes[1:] and scope.tiling.lanes in scope.tiling.order:
                self.plan_prefetches(inner, axes[0], axes[1:])
            self.loops(inner, axes[1:])

        _loop(scope, axes[0], body)

    def tile(self, scope: Scope) -> None:
        block = self.block
        for load, distance in self.streams:
            _prefetch(scope, load, distance)
        for buffer in late_reads(block, scope.program):
            _prefetch(scope, buffer)
        for band in dict.fromkeys(fold.band for fold in block.folds):
            self.fold(scope, band, [fold for fold in block.folds if fold.band == band])
        if not isinstance(block.expression, Prefix):
            for points in _in_groups(scope.points()):
                scope.together([block.expression], points)
                for point in points:
                    scope.store(block.target, point, scope.value(block.expression, point))

    def fold(self, scope: Scope, band: Band, folds: list[Fold]) -> None:
        """Run the folds over one band together, and make their results known to `scope`."""
        out, lanes = scope.out, scope.tiling.lanes
        across = lanes is not None and lanes in band
        wide = scope
        if across and lanes:
            step = _step(scope, lanes)
            wide = replace(scope, width=min(step, max(scope.spans[lanes].lengths, default=step)))
        slots = [(fold, row, first) for row, first, _ in wide.points() for fold in folds]
        sums = {slot: out.let(slot[0].dtype, _identity(slot[0]), "sum") for slot in slots}
        axes = sorted(band, key=lambda axis: axis is lanes)
        flushed, period = self.blocking(scope, axes, folds)
        totals = {slot: out.let(slot[0].dtype, _identity(slot[0]), "total") for slot in slots if flushed}
        steps = out.name("steps")
        small = not across and len(walk(folds)) <= 6 * len(folds)
        window = _window(scope, axes) if small and not flushed else []
        if flushed:
            out.line(f"int64_t {steps} = 0;")

        def descend(inner: Scope, rest: Sequence[Var]) -> None:
            if not rest:
                for line in (x for (over, _), lines in self.prefetches.items() if over == band for x in lines):
                    out.line(line)
                for load, distance in row_streams(self.block, scope.tiling, band):
                    _prefetch(inner, load, distance)
                for point in inner.points():
                    for fold in folds:
                        self.accumulate(inner, fold, point, sums[fold, point[0], point[1]], across, bool(window))
                if scope.height > 1:
                    out.line("END_OF_STEP;")
                return

            def body(deeper: Scope) -> None:
                descend(deeper, rest[1:])
                if rest[0] is flushed:
                    with out.braces(f"if (++{steps} % {period} == 0)"):
                        for slot, total in totals.items():
                            out.line(f"{total} = {_combine(slot[0], total, sums[slot])};")
                            out.line(f"{sums[slot]} = {_identity(slot[0])};")

            unroll = _WINDOW if rest[0] in window else 4 if small and len(rest) == 1 and not flushed else 1
            _loop(inner, rest[0], body, unroll)

        descend(scope, axes)
        for point in scope.points():
            for fold in folds:
                own = [s for s in slots if s[0] is fold and s[1] == point[0] and (across or s[2] == point[1])]
                names = [table[slot] for table in (totals, sums) for slot in own if slot in table]
                while len(names) > 1:
                    names = [*names[2:], out.let(fold.dtype, _combine(fold, *names[:2]))]
                result = f"fold_{fold.fn}_{fold.dtype.value}({names[0]})"
                scope.define(fold, point, out.let(fold.dtype, result) if across else names[0])

    def blocking(self, scope: Scope, axes: Sequence[Var], folds: list[Fold]) -> tuple[Var | None, int]:
        """For a long sum of floats: the loop at which partial sums are set aside, and after how many turns."""
        trips = [_trips(scope, axis) for axis in axes]
        rounds = any(isinstance(fold, PartialFold) and fold.fn == "add" and fold.dtype.is_float for fold in folds)
        if not rounds or at_most(prod(trips), _LONGEST_CHAIN):
            return None, 0
        at = next(n for n in range(len(axes)) if at_most(prod(trips[n + 1 :]), _CHAIN))
        return axes[at], _CHAIN // hint(prod(trips[at + 1 :]))

    def accumulate(self, scope: Scope, fold: Fold, point: Point, total: str, across: bool, unrolled: bool) -> None:
        suffix = fold.dtype.value
        match fold:
            case PartialFold("add", _, Apply("mul", (x, y))) if fold.dtype.is_float:
                fma = "fma_in_place" if unrolled and scope.height > 1 and fold.dtype is DType.float32 else "fma"
                new = f"{fma}_{suffix}({scope.value(x, point)}, {scope.value(y, point)}, {total})"
            case PartialFold("add", _, Apply("dot_bf16", (x, y))):
                new = f"add_dot_bf16_f32({scope.value(x, point)}, {scope.value(y, point)}, {total})"
            case _:
                new = _combine(fold, total, scope.value(fold.x, point))
        if across and (mask := scope.active(point)):
            new = f"select_{suffix}({mask}, {new}, {total})"
        scope.out.line(f"{total} = {new};")
        if isinstance(fold, Prefix):
            scope.store(self.block.target, point, total)

    def plan_prefetches(self, scope: Scope, axis: Var, later: Sequence[Var]) -> None:
        """Fetch the next strip of each packed operand from far memory, spread over the work on this one.

        That is for those which move with the loop over `axis`, and stand still in the `later` loops inside it.
        """
        tiles = prod(hint(_trips(scope, each)) for each in later)
        for band, memory in dict.fromkeys((fold.band, x) for fold in self.block.folds for x in walk([fold.x])):
            if not isinstance(memory, Buffer) or not is_prefetched(memory, scope.program):
                continue
            if not memory.axes.issuperset([axis, *band]) or not memory.axes.isdisjoint(later):
                continue
            panel = scope.program.layouts[memory].panel
            row = panel * memory.stored.itemsize
            strip = row * prod(hint(scope.spans[each].longest) for each in band)
            firsts = range(0, scope.width, panel)  # A register tile may span several panels.
            stride, skipped, distance = row, 0, _STREAM_AHEAD // len(firsts)
            if tiles > 1:
                stride = -(-row * min(strip, _STRIP_BYTES) // (strip * tiles))
                skipped, distance = (panel * len(firsts), 0) if axis is scope.tiling.lanes else (0, strip)
            lines = self.prefetches[band, memory] = []
            for first in firsts:
                start, ahead = scope.access(memory, (0, first + skipped, 1)), scope.out.name("ahead")
                scope.out.line(f"uintptr_t {ahead} = (uintptr_t)&{start.pointer}[{start.at(0)}] + {distance};")
                lines += [f"PREFETCH((char *){ahead}, {at});" for at in range(0, stride, CACHE_LINE)]
                lines.append(f"{ahead} += {stride};")


def _window(scope: Scope, axes: Sequence[Var]) -> list[Var]:
    """The innermost axes of a fold that are so short that counting their loops would take from the arithmetic."""
    found: list[Var] = []
    for axis in reversed(axes):
        if len(scope.spans[axis].lengths) != 1 or prod(_trips(scope, x) for x in (axis, *found)) > _WINDOW:
            break
        found.append(axis)
    return found


def _prefetch(scope: Scope, memory: Buffer | Load, distance: int = 0) -> None:
    """Each line of the current register tile, `distance` elements further on."""
    for row in range(scope.height if scope.tiling.rows in memory.axes else 1):
        for first in range(0, scope.width, CACHE_LINE // memory.stored.itemsize):
            start = scope.access(memory, (row, first, 1))
            scope.out.line(f"PREFETCH({start.pointer}, {start.at(0)} + {c_size(distance)});")


def _in_groups(points: list[Point]) -> list[list[Point]]:
    return [points[first : first + _INTERLEAVED] for first in range(0, len(points), _INTERLEAVED)]


def _identity(fold: Fold) -> str:
    return f"splat_{fold.dtype.value}({c_number(constant(identity(fold.fn, fold.dtype), fold.dtype))})"


def _combine(fold: Fold, x: str, y: str) -> str:
    return f"{fold.fn}_{fold.dtype.value}({x}, {y})"
