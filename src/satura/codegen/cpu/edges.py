"""Prints the pass that puts the fill of a padding or a mask on the edges of a block's tile, for `blocks.py`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from satura.codegen.cpu.expressions import INNERMOST, Scope
from satura.codegen.loops import max_in_tile
from satura.codegen.writer import c_index
from satura.ir.index import Var
from satura.ir.tiles.interiors import Interior
from satura.ir.tiles.program import Block
from satura.ir.values.nodes import IndexTest, apply


def emit_edges(scope: Scope, block: Block, interior: Interior, emit: Callable[[Scope, Block], None]) -> None:
    """Each bound has loops of its own along its axes, which visit only the vectors that cross it."""
    out, lanes = scope.out, scope.tiling.lanes
    tiling = replace(scope.tiling, vectors=1, rows=None, height=1, matrix=None)
    for bound in interior.bounds:
        spans = dict(scope.spans)
        with ExitStack() as braces:
            braces.enter_context(out.braces(f"if ({max_in_tile(-1 - bound, spans, c_index)} >= 0)"))
            for axis in (x for x in tiling.order if x in bound.vars):
                span, size = spans[axis], scope.program.lanes if axis is lanes else 1
                at, last = Var(out.name("edge"), 0, (span.longest - 1) // size), f"({span.length} - 1) / {size}"
                is_rising = (bound.stride(axis) or 0) > 0
                inwards = f"0; {at} <= {last}; {at}++" if is_rising else f"{last}; {at} >= 0; {at}--"
                braces.enter_context(out.braces(f"for (int64_t {at} = {inwards})"))
                spans[axis] = span.narrowed(INNERMOST, size, at, out.least)
                out.line(f"if ({max_in_tile(-1 - bound, spans, c_index)} < 0) break;")
            mixed = apply("select", IndexTest(bound), block.target, interior.fill)
            own = Block(block.nest, block.target, block.axes, mixed if lanes in bound.vars else interior.fill)
            emit(Scope(out, scope.program, scope.pointer, tiling, spans, {}), own)
