"""Finds the blocks whose last select changes only the edges of a tensor, as a padding or a causal mask does. They are
computed without it, and the edges are filled afterwards. The cost model prices that, and the printer does it."""

from functools import lru_cache
from typing import NamedTuple

from satura.ir.index import Index
from satura.ir.sizes import symbols_in
from satura.ir.tiles.program import Block
from satura.ir.values.nodes import Apply, IndexTest, Literal, Lookup, Value


class Interior(NamedTuple):
    value: Value  # what the select gives there
    bounds: tuple[Index, ...]  # none of which is negative there
    fill: Literal  # what it gives elsewhere


@lru_cache(maxsize=1 << 12)
def interior_of(block: Block) -> Interior | None:
    return None if block.scanned or isinstance(block.target, Lookup) else masked(block.expression)


def masked(value: Value) -> Interior | None:
    match value:
        case Apply("select", (condition, kept, Literal() as fill)):
            bounds = _bounds(condition, True)
        case Apply("select", (condition, Literal() as fill, kept)):
            bounds = _bounds(condition, False)
        case _:
            return None
    return Interior(kept, bounds, fill) if bounds and not isinstance(kept, Literal) else None


def _bounds(condition: Value, holds: bool) -> tuple[Index, ...] | None:
    match condition:
        case IndexTest(index) if index.is_affine and not symbols_in(*(step for _, step in index.terms)):
            return (index if holds else -1 - index,)
        case Apply("not", (x,)):
            return _bounds(x, not holds)
        case Apply("and" | "or" as fn, (x, y)) if (fn == "and") == holds:
            first, second = _bounds(x, holds), _bounds(y, holds)
            return first and second and first + second
    return None
