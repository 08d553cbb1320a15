"""A term extracted from the e-graph, with a size for each of its loops."""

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
    """In one register-tiled loop. Operands are inlined or read from buffers; folds cover the current tile."""

    expression: Value


class Loop(Tile):
    level: Level
    body: Tile


class FoldLoop(Tile):
    level: Level
    fn: str
    body: Tile


class HornerLoop(Tile):
    level: Level
    running: Buffer
    body: Tile


class FinalMaxLoop(Tile):
    level: Level
    running: Buffer


@dataclass(frozen=True)
class Term:
    roots: tuple[tuple[Value, Tile], ...]
    stores: dict[Buffer, Tile]
    rules: tuple[str, ...]  # the rules that put its nodes in the e-graph


# For the block that makes a value: the axis of its lanes, and how many better tilings to pass over.
Pins = Mapping[Value, tuple[Var | None, int]]
