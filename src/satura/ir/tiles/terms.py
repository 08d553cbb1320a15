"""Terms: loops around values, with tile sizes but no order yet. `egraph` extracts them, and `schedule` lowers them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from satura.ir.index import Var
from satura.ir.interned import Interned
from satura.ir.tiles.nests import Buffer, Level
from satura.ir.values.nodes import Value


class Tile(Interned):
    """A way to make one tile of a value."""


class Compute(Tile):
    """Compute it in one block. Operands are inlined or read from buffers, and folds cover the current tile."""

    expression: Value


class Loop(Tile):
    """Each iteration makes its own part of the tile."""

    level: Level
    body: Tile


class FoldLoop(Tile):
    """Each iteration makes a partial result, and `fn` combines them."""

    level: Level
    fn: str
    body: Tile


class StreamLoop(Tile):
    """Each iteration updates the leader `running`, rebases what has been folded, and folds `body` in.

    Without a body, the result is the leader's own fold.
    """

    level: Level
    running: Buffer
    body: Tile | None


class MergeLoop(Tile):
    """Each iteration streams its own share of a fold over a tuple of state, and the states are then merged."""

    level: Level
    body: Tile


class CarryLoop(Tile):
    """Each iteration makes the total of its own share of a scan, and gets the fold by `fn` of the totals before it."""

    level: Level
    fn: str
    body: Tile


@dataclass(frozen=True)
class Term:
    roots: tuple[tuple[Value, Tile], ...]
    stores: dict[Buffer, Tile]
    rules: tuple[str, ...]  # the rules that put its nodes in the e-graph


# Overrides of the scheduler, by the value that a block makes: the axis of its lanes, and the rank of its tiling
# in the cost model's order, where 0 is the best.
Pins = Mapping[Value, tuple[Var | None, int]]
