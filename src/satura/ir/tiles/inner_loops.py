"""How a CPU runs the loops inside a block: their order, unrolling and prefetches.
`schedule/cpu` decides all of it, and `codegen/cpu/blocks.py` prints it.
"""

from typing import NamedTuple

from satura.ir.index import Index, Var
from satura.ir.tiles.cases import Case
from satura.ir.tiles.nests import Buffer
from satura.ir.values.nodes import Band, Load, Lookup, Value


class Prefetch(NamedTuple):
    """Prefetch what lies `distance` elements past each cache line of `memory` in the current register tile."""

    memory: Buffer | Load | Lookup
    distance: int
    # If not 0, the bytes of a block's tile, which has no gaps. Its steps then go evenly through the tile that lies
    # `distance` further on, whichever part of their own they are at.
    whole: int = 0


class PanelPrefetch(NamedTuple):
    """A pointer for each panel of a register tile, which runs ahead of a fold through a packed buffer."""

    buffer: Buffer
    band: Band  # Each step of the fold over this band prefetches `stride` bytes and advances the pointer past them.
    stride: int
    axis: Var  # Each iteration of the block's loop over this axis sets the pointer anew.
    next_tile: bool  # It starts from the next register tile along the lanes, instead of the current one.
    distances: dict[int, int]  # The bytes that are added to that start, by the number of panels in the tile.
    onward: int  # If not 0, what follows the block's last register tile lies so many bytes past its first.


class TileFetch(NamedTuple):
    """Prefetch the tile of `memory` that one iteration of a loop touches, in pieces, while a product computes."""

    memory: Buffer | Load
    is_next: bool  # It is the next iteration's tile, and not the current one's.
    lines: tuple[int, ...]  # the bytes from a piece's start to each of its lines
    steps: tuple[tuple[int, int], ...]  # how many pieces follow each other at how many bytes, innermost first
    pace: int  # how many pieces are fetched at a time


class Fetches(NamedTuple):
    """All that is prefetched in one loop."""

    tiles: list[TileFetch]
    # Pieces are fetched after each so many positions of a folded axis, or else at the start of each register tile.
    period: tuple[Var, int] | None


class Slide(NamedTuple):
    """Reads that several rows of a register tile share, each in another step along one axis of a fold."""

    axis: Var  # All of its steps are taken at once.
    pace: int  # One row further, a read is this many steps further.
    reads: tuple[Value, ...]


class FoldLoops(NamedTuple):
    """The loops of all of a block's folds over one band."""

    band: Band
    unroll: dict[Var, int]  # The axes, outermost first, with their unroll factors.
    flush_axis: Var | None  # Every `flush_period` iterations of this loop, the accumulators are added to totals.
    flush_period: int
    fma_in_place: bool  # In tiles of several rows, a float32 multiply-add keeps its accumulator in one register.
    slide: Slide | None = None  # Its axis comes last.


class InnerLoops(NamedTuple):
    """All that is decided about a block beside its register tile."""

    folds: list[FoldLoops]
    prefetches: list[Prefetch]  # These are issued at the start of each register tile.
    panel_prefetches: list[PanelPrefetch]
    interleaved: int  # Each op is computed for this many vectors before the next op is.
    paces: dict[Prefetch, tuple[int, int]]  # for each of a whole tile: its streams, and their bytes in each step
    unrolled: tuple[Var, ...] = ()  # the block's own axes whose loops are written out in full
    needed: tuple[Index, ...] = ()  # A register tile is skipped if one of these is negative all over it.
    cases: tuple[Case, ...] = ()  # A register tile that lies within one stores its value.
