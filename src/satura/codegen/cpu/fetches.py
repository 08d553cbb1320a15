"""Prints the prefetches of whole tiles: where each starts, for `kernels.py`, and its next pieces, for `blocks.py`."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from satura.codegen.loops import Span, span_of
from satura.codegen.writer import Writer, c_index
from satura.ir.index import Index, Var, const
from satura.ir.tiles.inner_loops import TileFetch


class Cursor(NamedTuple):
    fetch: TileFetch
    start: str  # the variable with the tile's first address
    piece: Var  # and that with the number of the next piece
    period: tuple[Var, int] | None = None


def open_cursor(
    out: Writer, fetch: TileFetch, pointer: str, address: Index, spans: Mapping[Var, Span], later: Mapping[Var, Index]
) -> Cursor:
    """`later` gives the values that loop counters have in the next iteration."""
    corner = address.substitute({axis: span_of(axis, spans).start() for axis in address.vars})
    offset = c_index(corner.substitute(later) if fetch.is_next else corner)
    start, piece = out.name("fetch"), Var(out.name("piece"), 0, prod(count for count, _ in fetch.steps) - 1)
    out.line(f"const uintptr_t {start} = (uintptr_t){pointer} + ({offset}) * sizeof *{pointer};")
    out.line(f"int64_t {piece} = 0;")
    return Cursor(fetch, start, piece)


def advance(out: Writer, cursor: Cursor) -> None:
    fetch, start, piece, _ = cursor
    offset, inner = const(0), 1
    for count, step in fetch.steps:
        offset, inner = offset + piece.index // inner % count * step, inner * count
    with out.braces(f"for (int left = {fetch.pace}; left && {piece} < {inner}; left--, {piece}++)"):
        out.line(f"const char *const line = (const char *)({start} + {c_index(offset)});")
        for at in fetch.lines:
            out.line(f"PREFETCH(line, {at});")
