"""Tile programs: kernels of loops over tiles, around blocks that each run as one register-tiled loop.
`schedule` makes them, and `cost` and `codegen` read them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

from satura.ir.index import Index, Var, const, flatten
from satura.ir.interned import Interned
from satura.ir.sizes import Symbolic, hint
from satura.ir.tiles.inner_loops import Fetches, InnerLoops, Prefetch
from satura.ir.tiles.nests import (
    EARLIER,
    SHARE,
    SHARES,
    Buffer,
    Level,
    Nest,
    Window,
    longest,
    loop_bound,
    rolled_axes,
    tile_count,
)
from satura.ir.values.nodes import Band, Load, Lookup, PartialFold, Predefined, Prefix, Value, is_contraction, walk

MemoryRef = Buffer | Load | Lookup | Window
ROWS_ACROSS = 4  # of a register tile are transposed together, where its target is contiguous along them


class Phases(NamedTuple):
    steps: dict[Band, list[Value]]  # The values that are computed in each step of the folds over a band.
    epilogue: list[Value]  # The others, which are computed once for each result.


class Block(Interned):
    """`target = expression`, at every position of `axes` within the current tile."""

    nest: Nest
    target: MemoryRef
    axes: tuple[Var, ...]
    expression: Value

    @cached_property
    def values(self) -> list[Value]:
        return walk([self.expression, *self.target.operands])

    @cached_property
    def folds(self) -> list[PartialFold | Prefix]:
        return [value for value in self.values if isinstance(value, PartialFold | Prefix)]

    @cached_property
    def fold_axes(self) -> tuple[Var, ...]:
        if isinstance(self.expression, Predefined):
            return tuple(axis for axis in self.expression.site.reduced if axis not in self.axes)
        return tuple(dict.fromkeys(axis for fold in self.folds for axis in fold.band))

    @cached_property
    def memories(self) -> list[MemoryRef]:
        """The memories that it reads, followed by the one that it writes."""
        reads = [value for value in self.values if isinstance(value, MemoryRef) and value is not self.target]
        return [*reads, self.target]

    @cached_property
    def scanned(self) -> Band:
        """The axis of its scan, if it has one. Then it has no other fold, and stores a result in each step."""
        return next((fold.band for fold in self.folds if isinstance(fold, Prefix)), ())

    @cached_property
    def contracted(self) -> Band | None:
        """The band of its first contraction, if it has one."""
        return next((fold.band for fold in self.folds if is_contraction(fold)), None)

    @cached_property
    def phases(self) -> Phases:
        if self.scanned:
            every = [*self.values, self.target]
            varying = [x for x in every if not x.axes.isdisjoint(self.scanned)]
            return Phases({self.scanned: varying}, [x for x in every if x not in varying])
        steps: dict[Band, list[Value]] = {}
        for fold in self.folds:
            varying = [x for x in walk([fold.x]) if not x.axes.isdisjoint(fold.band)]
            steps[fold.band] = list(dict.fromkeys([*steps.get(fold.band, ()), *varying, fold]))
        stepped = {value for values in steps.values() for value in values}
        return Phases(steps, [*(value for value in self.values if value not in stepped), self.target])


@dataclass(frozen=True)
class For:
    """A loop over the tiles of `nest[-1]`."""

    nest: Nest
    body: Body
    independent: bool  # Its iterations may run in any order, or at once.
    needed: tuple[Index, ...] = ()  # An iteration is skipped if one of these is negative all over its tile.

    @property
    def level(self) -> Level:
        return self.nest[-1]


Statement = Block | For
Body = tuple[Statement, ...]


@dataclass(frozen=True)
class Kernel:
    """Top-level statements that are launched together. Each iteration of its outer parallel loops is a task."""

    body: Body
    once: bool  # It reads frozen weights only, and runs when they are bound.

    @cached_property
    def parallel(self) -> list[For]:
        loops: list[For] = []
        body = self.body
        while len(body) == 1 and isinstance(body[0], For) and body[0].independent:
            loops.append(body[0])
            body = body[0].body
        return loops

    @property
    def inside(self) -> Body:
        """What one task does."""
        return self.parallel[-1].body if self.parallel else self.body

    @cached_property
    def written(self) -> set[Buffer | int]:
        return {storage(block.target) for block in blocks(self.body)}


@dataclass(frozen=True)
class RegisterTile:
    """How a block uses registers: `vectors` vectors along `lanes`, for each of `height` positions of `rows`."""

    lanes: Var | None
    vectors: int
    rows: Var | None
    height: int
    order: tuple[Var, ...]  # The block's axes, outermost first. Folds run inside them.
    # If it is held in matrix registers: the folded axis that they lie along, and its positions in each step.
    matrix: tuple[Var, int] | None = None

    def step(self, axis: Var, lanes: int) -> int:
        """How many positions of an axis the tile covers, if a vector has this many lanes."""
        return self.vectors * lanes if axis is self.lanes else self.height if axis is self.rows else 1

    def fold_order(self, band: Band) -> list[Var]:
        """The loops of a fold, outermost first."""
        return sorted(band, key=lambda axis: axis is (self.matrix[0] if self.matrix else self.lanes))


@dataclass(frozen=True)
class Layout:
    """The order of a buffer's axes in memory, outermost first.

    With a `panel`, the last axis is cut into panels of that width, and the axis that counts them lies outside
    the last `strip_depth` other axes. A register tile then reads one panel contiguously.
    """

    order: tuple[Var, ...]
    panel: int = 0
    strip_depth: int = 0
    ring: int = 0  # Along the axis of a rolling loop, a position is taken modulo this.


@dataclass(frozen=True)
class CpuProgram:
    """A region's kernels for a CPU, with every decision that the scheduler has made about them."""

    kernels: tuple[Kernel, ...]
    tilings: dict[Block, RegisterTile]
    layouts: dict[Buffer, Layout]
    lanes: int  # elements in a vector
    row_prefetches: dict[Block, dict[Band, list[Prefetch]]]  # These are issued in each step of the folds over a band.
    # This is filled in only before printing. Two loops can hold the same block, so the key has its body too.
    inner_loops: dict[tuple[Body, Block], InnerLoops] = field(default_factory=dict)
    streamed: frozenset[Block] = frozenset()  # These store past the caches.
    scratch_owners: dict[Buffer, Buffer] = field(default_factory=dict)  # Each uses the memory of an earlier buffer.
    # For some loops, the blocks inside them that prefetch, and what.
    fetches: dict[For, tuple[tuple[Block, ...], Fetches]] = field(default_factory=dict)
    # The share of each tensor that a block prefetches for its kernel.
    fetched: dict[Block, dict[MemoryRef, float]] = field(default_factory=dict)

    def address(self, buffer: Buffer) -> tuple[Index, int]:
        return buffer_address(buffer, self.layouts[buffer], self.lanes)

    def inner_trips(self, block: Block, axis: Var) -> int:
        """The most iterations that a block's own loop over an axis can have."""
        return (loop_bound(block.nest, axis) - 1) // self.tilings[block].step(axis, self.lanes) + 1

    def inner_steps(self, block: Block, axes: Iterable[Var]) -> int:
        """The same for its loops over several axes together, at the symbols' hints."""
        return prod(hint(self.inner_trips(block, axis)) for axis in axes)


def fills_a_square(height: int, count: int, lanes: int) -> bool:
    """Whether so many rows of so many lanes come sooner from a transpose in registers than element by element."""
    return height <= lanes and height * count >= 3 * lanes


def base_of(memory: MemoryRef) -> Buffer | Load:
    """The buffer or argument that a reference points into."""
    if isinstance(memory, Buffer) and memory.role in (SHARES, EARLIER):
        return Buffer(memory.nest, memory.value, SHARE)
    if isinstance(memory, Window):
        return memory.buffer
    return memory.base if isinstance(memory, Lookup) else memory


def storage(memory: MemoryRef) -> Buffer | int:
    """A key that is equal for references that may alias: a buffer, or the slot of an argument."""
    return base.slot if isinstance(base := base_of(memory), Load) else base


def frozen_tensors(kernel: Kernel) -> set[Buffer | int]:
    """The tensors that a kernel reads and that hold the same values in every call."""
    memories = (base_of(x) for block in blocks(kernel.body) for x in block.memories)
    return set() if kernel.once else {storage(x) for x in memories if x.fixed} - kernel.written


def statements(body: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, at any depth, in the order of the text."""
    for statement in body:
        yield statement
        if isinstance(statement, For):
            yield from statements(statement.body)


def blocks(body: Iterable[Statement]) -> list[Block]:
    return [statement for statement in statements(body) if isinstance(statement, Block)]


def all_blocks(kernels: Iterable[Kernel]) -> list[Block]:
    return blocks(statement for kernel in kernels for statement in kernel.body)


@lru_cache(maxsize=1 << 14)
def buffer_address(buffer: Buffer, layout: Layout, lanes: int) -> tuple[Index, int]:
    """The address of an element, in positions counted from the corner of the tile, and the buffer's length."""
    if not layout.order:
        return const(0), 1
    index = [axis.index for axis in layout.order]
    rolled = rolled_axes(buffer.nest, layout.order) if layout.ring else ()
    shape = [layout.ring if axis in rolled else longest(buffer.nest, axis) for axis in layout.order]
    if layout.panel:
        where = len(index) - 1 - layout.strip_depth
        index.insert(where, index[-1] // layout.panel)
        shape.insert(where, -(-shape[-1] // layout.panel))
        index[-1], shape[-1] = index[-1] % layout.panel, layout.panel
    elif len(shape) > 1 and isinstance(shape[-1], Symbolic):
        shape[-1] = (shape[-1] + 15) // 32 * 32 + 16  # an odd multiple of 16, for the reasons below
    elif len(shape) > 1 and shape[-1] > lanes:
        # Rows start on a vector, and not a large power of two apart, where they would share cache sets.
        shape[-1] += -shape[-1] % lanes
        shape[-1] += 0 if shape[-1] % 256 else 16
    return flatten(index, shape), prod(shape)


def nbytes(program: CpuProgram, buffer: Buffer) -> int:
    copies = tile_count(buffer.nest[0]) if buffer.role == SHARE else 1
    return copies * program.address(buffer)[1] * buffer.stored.itemsize


def is_prefetched(buffer: Buffer, program: CpuProgram) -> bool:
    """Top-level buffers in panels are read in a known order, so a fold prefetches one while it works on another."""
    return not buffer.nest and program.layouts[buffer].panel > 0


def same_elements(a: Load, b: Load) -> bool:
    """Whether two references, to tensors of one size in bytes, are at the same offset at every position."""
    return (a.address, a.size, a.stored.itemsize) == (b.address, b.size, b.stored.itemsize)


def copied_slots(kernel: Kernel) -> tuple[int, int] | None:
    """The slots of the output and of the input, if the kernel does nothing but copy one to the other."""
    match blocks(kernel.body):
        case [Block(_, Load() as new, _, Load() as old)] if same_elements(new, old) and new.stored is old.stored:
            return new.slot, old.slot
    return None
