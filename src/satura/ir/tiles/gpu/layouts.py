"""Thread layouts: which thread of a group, and which of its registers, holds each position of a block.

schedule/gpu chooses one for each block. The functions here derive from it what pricing and printing both need.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

from satura.ir.dag import postorder
from satura.ir.index import Index, Var, const
from satura.ir.interned import Interned
from satura.ir.tiles.gpu.instructions import Instruction
from satura.ir.tiles.program import Block, MemoryRef
from satura.ir.values.nodes import Apply, Band, PartialFold, Value, volume, walk

WARP_BITS = 5
WARP = 1 << WARP_BITS
FRAGMENT = 8  # Matrix instructions work on 8 x 8 fragments. A thread holds two adjacent elements of each.
_LONGEST_CHAIN = 16384  # additions to one accumulator over all tiles of a fold, which bounds its rounding error


class Digit(NamedTuple):
    """A digit of a position, with `size` values: bits of the thread's number from `bit` up, or else a register."""

    size: int
    bit: int | None = None


class AxisLayout(Interned):
    """How one axis is distributed over threads and registers, as digits from the least significant."""

    digits: tuple[Digit, ...]

    @cached_property
    def step(self) -> int:
        """The positions that a group covers at once. A longer tile needs a loop with this step."""
        return prod(digit.size for digit in self.digits)

    @cached_property
    def _strides(self) -> list[tuple[Digit, int]]:
        return [(digit, prod(x.size for x in self.digits[:at])) for at, digit in enumerate(self.digits)]

    @cached_property
    def offsets(self) -> list[int]:
        """The position that each register of a thread holds, counted from the thread's first position."""
        found = [0]
        for (size, bit), stride in self._strides:
            found = found if bit is not None else [low + stride * high for high in range(size) for low in found]
        return found

    @cached_property
    def bits(self) -> dict[int, int]:
        """For each bit of the thread's number that this axis uses, what it adds to the thread's first position."""
        return {
            bit + up: stride << up
            for (size, bit), stride in self._strides
            if bit is not None
            for up in range(size.bit_length() - 1)
        }

    @property
    def run(self) -> int:
        """How many adjacent positions a thread holds, and so could move as one vector."""
        return self.digits[0].size if self.digits and self.digits[0].bit is None else 1

    def first(self, thread: Index, from_bit: int = 0) -> Index:
        """A thread's first position, or with `from_bit` that of its warp."""
        fields = ((size, bit, stride) for (size, bit), stride in self._strides if bit is not None and bit >= from_bit)
        return sum((thread // (1 << bit) % size * stride for size, bit, stride in fields), const(0))


def canonical_layout(*digits: Digit) -> AxisLayout:
    """The layout with adjacent digits merged, so that equivalent layouts are the same interned object."""
    merged: list[Digit] = []
    for size, bit in (digit for digit in digits if digit.size > 1):
        low, start = merged[-1] if merged else (0, 0)
        if merged and bit == (None if start is None else start + low.bit_length() - 1) and bit != WARP_BITS:
            merged[-1] = Digit(low * size, start)
        else:
            merged.append(Digit(size, bit))
    return AxisLayout(tuple(merged))


AxisLayouts = tuple[tuple[Var, AxisLayout], ...]


class MatrixOp(NamedTuple):
    """Says that a block's folds run as a matrix instruction. `depths` has one axis of each folded band."""

    instruction: Instruction
    rows: Var
    columns: Var
    depths: tuple[Var, ...]

    @property
    def side(self) -> int:
        return self.instruction.side

    @property
    def is_opaque(self) -> bool:
        return self.instruction.operands == "opaque"

    @property
    def by_warpgroups(self) -> bool:
        return self.instruction.operands == "descriptors"

    def depth(self, band: Band) -> Var:
        return next(axis for axis in self.depths if axis in band)

    def factors(self, fold: Value) -> tuple[Value, Value]:
        """The factor along the rows, and the one along the columns."""
        left, right = fold.operands[0].operands
        return (left, right) if self.rows in left.axes else (right, left)

    def operands(self, block: Block) -> list[tuple[Value, Var, Var]]:
        """Each factor of a block's folds, with its outer axis and its depth."""
        return [
            (factor, outer, self.depth(fold.band))
            for fold in block.folds
            for factor, outer in zip(self.factors(fold), (self.rows, self.columns), strict=True)
        ]


class ThreadLayout(Interned):
    """The layout of each axis of a block, folded axes included, in the order in which their loops nest."""

    axis_layouts: AxisLayouts
    matrix: MatrixOp | None

    @cached_property
    def of(self) -> dict[Var, AxisLayout]:
        return dict(self.axis_layouts)

    @cached_property
    def of_right(self) -> dict[Var, AxisLayout]:
        """The layouts of the right factor: the thread bits that pick a result's row pick its column."""
        assert self.matrix
        columns = self.of[self.matrix.columns]
        warps = [digit for digit in columns.digits if (digit.bit or 0) >= WARP_BITS]
        return self.of | {
            self.matrix.columns: canonical_layout(Digit(FRAGMENT, 2), Digit(len(columns.offsets) // 2), *warps)
        }

    def bits(self, axes: Band) -> list[int]:
        """The bits of the thread's number that these axes use."""
        return [bit for axis in axes for bit in self.of[axis].bits]

    def held(self, axes: Iterable[Var]) -> int:
        """How many positions of these axes one thread holds at once."""
        return prod(len(self.of[axis].offsets) for axis in axes)


class Phase(NamedTuple):
    """Values that are computed together: in each step of the fold over `band`, or after all folds if it is empty."""

    band: Band
    by_axis: dict[Var, AxisLayout]
    values: list[Value]


@lru_cache(maxsize=1 << 13)
def phases(block: Block, layout: ThreadLayout) -> list[Phase]:
    steps, edge = block.phases
    if not layout.matrix:
        return [*(Phase(band, layout.of, values) for band, values in steps.items()), Phase((), layout.of, edge)]
    found = []
    for band in steps:
        left, right = zip(*(layout.matrix.factors(fold) for fold in block.folds if fold.band == band), strict=True)
        found += [Phase(band, layout.of, walk(left)), Phase(band, layout.of_right, walk(right))]
    after = postorder([block.expression], lambda x: () if isinstance(x, PartialFold) else x.operands)
    return [*found, Phase((), layout.of, [*(x for x in after if not isinstance(x, PartialFold)), block.target])]


@lru_cache(maxsize=1 << 13)
def memory_layouts(block: Block, layout: ThreadLayout) -> list[tuple[MemoryRef, AxisLayouts]]:
    """Each memory that the block accesses, once for each phase that does, with the layouts of its axes there."""
    return [
        (x, tuple((axis, phase.by_axis[axis]) for axis in by_name(x.axes)))
        for phase in phases(block, layout)
        for x in phase.values
        if isinstance(x, MemoryRef)
    ]


@lru_cache(maxsize=1 << 12)
def by_name(axes: frozenset[Var]) -> Band:
    return tuple(sorted(axes, key=lambda axis: axis.name))


def initial_accumulator(block: Block, layout: ThreadLayout) -> Value | None:
    """The partial result of earlier tiles, if the block's accumulators can start from it in place of the identity."""
    match block.expression:
        case Apply(fn, (earlier, PartialFold() as fold)) if fold.fn == fn and block.folds == [fold]:
            in_one_thread = layout.matrix or not layout.bits(fold.band)
            if in_one_thread and block.target in walk([earlier]) and volume(fold.band) <= _LONGEST_CHAIN:
                return earlier
    return None
