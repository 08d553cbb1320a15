"""Prints the prefetches of a block's register tiles and of its folds' steps, for `blocks.py`."""

from collections.abc import Sequence

from satura.codegen.cpu.expressions import INNERMOST, Scope
from satura.codegen.writer import c_index, c_size
from satura.ir.index import Var
from satura.ir.tiles.inner_loops import InnerLoops, PanelPrefetch, Prefetch
from satura.ir.tiles.program import Block, base_of
from satura.ir.values.nodes import Band
from satura.targets.device import CACHE_LINE


class Prefetcher:
    """The pointers that run ahead of one block. It declares those that last as long as the block does."""

    def __init__(self, scope: Scope, block: Block, inner_loops: InnerLoops) -> None:
        self._block, self._inner_loops = block, inner_loops
        self._tiles = {x: _next_tile(scope, x) for x in inner_loops.paces}
        self._panels: dict[int, list[str]] = {}  # by the place of their prefetch in the list

    def enter(self, scope: Scope, axis: Var) -> None:
        """At the start of an iteration of the block's loop over `axis`."""
        for number, prefetch in enumerate(self._inner_loops.panel_prefetches):
            if prefetch.axis is axis:
                self._panels[number] = _panel_pointers(scope, prefetch)

    def tile(self, scope: Scope) -> None:
        _prefetch(scope, self._inner_loops.prefetches)

    def step(self, scope: Scope, band: Band, steps: int = 1) -> None:
        for number, prefetch in enumerate(self._inner_loops.panel_prefetches):
            for pointer in self._panels[number] if prefetch.band == band else ():
                _advance(scope, pointer, range(0, steps * prefetch.stride, CACHE_LINE), steps * prefetch.stride)
        for each in scope.program.row_prefetches[self._block][band]:
            if each.whole:
                streams, stride = self._inner_loops.paces[each]
                starts = (stream * each.whole // streams for stream in range(streams))
                offsets = [start + at for start in starts for at in range(0, steps * stride, CACHE_LINE)]
                _advance(scope, self._tiles[each], offsets, steps * stride)
            else:
                _prefetch(scope, [each])


def _advance(scope: Scope, pointer: str, offsets: Sequence[int], stride: int) -> None:
    for at in offsets:
        scope.out.line(f"PREFETCH((char *){pointer}, {at});")
    scope.out.line(f"{pointer} += {stride};")


def _panel_pointers(scope: Scope, prefetch: PanelPrefetch) -> list[str]:
    """Declare a pointer for each panel that the current register tile spans."""
    panel = scope.program.layouts[prefetch.buffer].panel
    pointers = [scope.out.name("ahead") for _ in range(0, scope.width, panel)]

    def address(within: Scope, number: int, distance: int) -> str:
        start = within.access(prefetch.buffer, (0, number * panel, 1))
        return f"(uintptr_t)&{start.pointer}[{start.at(0)}] + {distance}"

    for number, pointer in enumerate(pointers):
        ahead = address(scope, number + len(pointers) * prefetch.next_tile, prefetch.distances[len(pointers)])
        if prefetch.onward:
            span = scope.spans[prefetch.axis]
            first = scope.inside(prefetch.axis, span.shifted(INNERMOST, -span.start(INNERMOST)), scope.width)
            is_last = f"{c_index(span.start(INNERMOST))} + {scope.width} >= {span.length}"
            ahead = f"{is_last} ? {address(first, number, prefetch.onward)} : {ahead}"
        scope.out.line(f"uintptr_t {pointer} = {ahead};")
    return pointers


def _next_tile(scope: Scope, prefetch: Prefetch) -> str:
    """Declare a pointer to the start of what is prefetched."""
    start, name = scope.access(prefetch.memory, (0, 0, 1)), scope.out.name("ahead")
    offset = f"({start.at(0)} + {c_size(prefetch.distance)}) * sizeof *{start.pointer}"
    scope.out.line(f"uintptr_t {name} = (uintptr_t){start.pointer} + {offset};")
    return name


def _prefetch(scope: Scope, prefetches: Sequence[Prefetch]) -> None:
    for memory, distance, _ in prefetches:
        for row in range(scope.height if scope.tiling.rows in memory.axes else 1):
            width = scope.width if scope.tiling.lanes in memory.axes else 1
            for first in range(0, width, CACHE_LINE // base_of(memory).stored.itemsize):
                start = scope.access(memory, (row, first, 1))
                scope.out.line(f"PREFETCH({start.pointer}, {start.at(0)} + {c_size(distance)});")
