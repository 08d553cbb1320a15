"""Tile programs: loops over tiles, around blocks that each run as one register-tiled loop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod

from satura.ir.index import Index, Var, const, flatten
from satura.ir.interned import Interned
from satura.ir.sizes import Symbolic
from satura.ir.tiles.nests import SHARE, SHARES, Buffer, Level, Nest, longest, tile_count
from satura.ir.values.nodes import Band, Load, Lookup, PartialFold, Predefined, Prefix, Value, is_contraction, walk

MemoryRef = Buffer | Load | Lookup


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
            return tuple(axis for axis in self.expression.site.whole if axis not in self.axes)
        return tuple(dict.fromkeys(axis for fold in self.folds for axis in fold.band))

    @cached_property
    def memories(self) -> list[MemoryRef]:
        """What it reads, and last what it writes."""
        reads = [value for value in self.values if isinstance(value, MemoryRef) and value is not self.target]
        return [*reads, self.target]

    @cached_property
    def scanned(self) -> Band:
        return self.expression.band if isinstance(self.expression, Prefix) else ()

    @cached_property
    def contracted(self) -> Band | None:
        return next((fold.band for fold in self.folds if is_contraction(fold)), None)

    @cached_property
    def phases(self) -> tuple[dict[Band, list[Value]], list[Value]]:
        """The values computed at each step of each folded band, and those computed once for a result."""
        steps: dict[Band, list[Value]] = {}
        for fold in self.folds:
            varying = [x for x in walk([fold.x]) if not x.axes.isdisjoint(fold.band)]
            steps[fold.band] = list(dict.fromkeys([*steps.get(fold.band, ()), *varying, fold]))
        stepped = {value for values in steps.values() for value in values}
        return steps, [*(value for value in self.values if value not in stepped), self.target]


@dataclass(frozen=True)
class For:
    """A loop over the tiles of `nest[-1]`."""

    nest: Nest
    body: tuple[Statement, ...]
    independent: bool  # Its turns may run in any order, or at once.
    needed: tuple[Index, ...] = ()  # A turn is skipped if one of these is negative all over its tile.

    @property
    def level(self) -> Level:
        return self.nest[-1]


Statement = Block | For


@dataclass(frozen=True)
class Kernel:
    """Statements at the top. The turns of its outer independent loops are tasks for the cores."""

    body: tuple[Statement, ...]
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
    def inside(self) -> tuple[Statement, ...]:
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


@dataclass(frozen=True)
class Layout:
    """The order of a buffer's axes in memory, outermost first.

    With a `panel`, the last axis is cut into strips of that width, and the strips lie before the
    last `strip_depth` other axes. A register tile then reads one strip from end to end.
    """

    order: tuple[Var, ...]
    panel: int = 0
    strip_depth: int = 0


@dataclass(frozen=True)
class Program:
    kernels: tuple[Kernel, ...]
    tilings: dict[Block, RegisterTile]
    layouts: dict[Buffer, Layout]
    lanes: int  # numbers in a vector


def base_of(memory: MemoryRef) -> Buffer | Load:
    """The tensor whose element a memory is."""
    if isinstance(memory, Buffer) and memory.role == SHARES:
        return Buffer(memory.nest, memory.value, SHARE)
    return memory.base if isinstance(memory, Lookup) else memory


def storage(memory: MemoryRef) -> Buffer | int:
    """The same for memories that may overlap: a buffer, or the slot of an argument."""
    return base.slot if isinstance(base := base_of(memory), Load) else base


def statements(body: Iterable[Statement]) -> Iterator[Statement]:
    """Every statement, at any depth, in the order of the text."""
    for statement in body:
        yield statement
        if isinstance(statement, For):
            yield from statements(statement.body)


def blocks(body: Iterable[Statement]) -> list[Block]:
    return [statement for statement in statements(body) if isinstance(statement, Block)]


@lru_cache(maxsize=1 << 14)
def buffer_address(buffer: Buffer, layout: Layout, lanes: int) -> tuple[Index, int]:
    """The address of an element, in positions counted from the corner of the tile, and the buffer's length."""
    if not layout.order:
        return const(0), 1
    index = [axis.index for axis in layout.order]
    shape = [longest(buffer.nest, axis) for axis in layout.order]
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


def nbytes(program: Program, buffer: Buffer) -> int:
    copies = tile_count(buffer.nest[0]) if buffer.role == SHARE else 1
    return copies * buffer_address(buffer, program.layouts[buffer], program.lanes)[1] * buffer.stored.itemsize


def is_prefetched(buffer: Buffer, program: Program) -> bool:
    """Panels in far memory are read in a known order, so a fold fetches the next while it works on one."""
    return not buffer.nest and program.layouts[buffer].panel > 0


def copied_slots(kernel: Kernel) -> tuple[int, int] | None:
    """Those of the output and of the input, if the kernel does nothing but copy one to the other."""
    match blocks(kernel.body):
        case [Block(_, Load() as new, _, Load() as old)]:
            if (new.address, new.size, new.stored) == (old.address, old.size, old.stored):
                return new.slot, old.slot
    return None
