"""How the positions of a block are dealt to the threads of a group, and to the registers of each."""

from __future__ import annotations

from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

from satura.ir.dag import postorder
from satura.ir.dtypes import DType
from satura.ir.index import Index, Var, const
from satura.ir.interned import Interned
from satura.ir.tiles.program import Block, MemoryRef
from satura.ir.values.nodes import Apply, Band, PartialFold, Value, volume, walk

WARP_BITS = 5
WARP = 1 << WARP_BITS
FRAGMENT = 8  # A matrix instruction works on squares of this side. In each, a thread holds two neighbours of one row.
_LONGEST_CHAIN = 16384  # steps of one accumulator over all turns of a fold's loops


class Digit(NamedTuple):
    """One digit of a position. It is taken from a thread's number, from `bit` up, or else it counts registers."""

    size: int
    bit: int | None = None


class AxisLayout(Interned):
    """The positions of one axis, as digits from the least significant. A loop goes on in steps of all of them."""

    digits: tuple[Digit, ...]

    @cached_property
    def step(self) -> int:
        return prod(digit.size for digit in self.digits)

    @cached_property
    def _strides(self) -> list[tuple[Digit, int]]:
        return [(digit, prod(x.size for x in self.digits[:at])) for at, digit in enumerate(self.digits)]

    @cached_property
    def offsets(self) -> list[int]:
        """The positions that a thread holds, from its first."""
        found = [0]
        for (size, bit), stride in self._strides:
            found = found if bit is not None else [low + stride * high for high in range(size) for low in found]
        return found

    @cached_property
    def bits(self) -> dict[int, int]:
        """What each bit of a thread's number adds to its first position, least first."""
        return {
            bit + up: stride << up
            for (size, bit), stride in self._strides
            if bit is not None
            for up in range(size.bit_length() - 1)
        }

    @property
    def run(self) -> int:
        """How many neighbours a thread holds."""
        return self.digits[0].size if self.digits and self.digits[0].bit is None else 1

    def first(self, thread: Index, from_bit: int = 0) -> Index:
        """A thread's first position, or with `from_bit` that of its warp."""
        fields = ((size, bit, stride) for (size, bit), stride in self._strides if bit is not None and bit >= from_bit)
        return sum((thread // (1 << bit) % size * stride for size, bit, stride in fields), const(0))


def axis_layout(*digits: Digit) -> AxisLayout:
    """Two spreads that deal alike are one object."""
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
    """The folds of a block as matrix instructions on `dtype`. Each band has one axis in `depths`."""

    dtype: DType
    rows: Var
    columns: Var
    depths: tuple[Var, ...]

    @property
    def side(self) -> int:
        """The rows of one instruction, and its depth."""
        return 2 * FRAGMENT if self.dtype.itemsize == 2 else FRAGMENT

    def factors(self, fold: Value) -> tuple[Value, Value]:
        """The factor along the rows, and the one along the columns."""
        left, right = fold.operands[0].operands
        return (left, right) if self.rows in left.axes else (right, left)


class ThreadLayout(Interned):
    """A spread for each axis of a block and of its folds. Their loops nest in this order."""

    spreads: AxisLayouts
    matrix: MatrixOp | None

    @cached_property
    def of(self) -> dict[Var, AxisLayout]:
        return dict(self.spreads)

    @cached_property
    def of_right(self) -> dict[Var, AxisLayout]:
        """The right factor of a matrix instruction has its columns dealt as the result has its rows."""
        assert self.matrix
        columns = self.of[self.matrix.columns]
        warps = [digit for digit in columns.digits if (digit.bit or 0) >= WARP_BITS]
        return self.of | {
            self.matrix.columns: axis_layout(Digit(FRAGMENT, 2), Digit(len(columns.offsets) // 2), *warps)
        }

    def bits(self, axes: Band) -> list[int]:
        return [bit for axis in axes for bit in self.of[axis].bits]


class Phase(NamedTuple):
    """Values that are computed together: at each step of `band`, or once for a result."""

    band: Band
    spreads: dict[Var, AxisLayout]
    values: list[Value]


@lru_cache(maxsize=1 << 13)
def phases(block: Block, deal: ThreadLayout) -> list[Phase]:
    steps, edge = block.phases
    if not deal.matrix:
        return [*(Phase(band, deal.of, values) for band, values in steps.items()), Phase((), deal.of, edge)]
    found = []
    for band in steps:
        left, right = zip(*(deal.matrix.factors(fold) for fold in block.folds if fold.band == band), strict=True)
        found += [Phase(band, deal.of, walk(left)), Phase(band, deal.of_right, walk(right))]
    after = postorder([block.expression], lambda x: () if isinstance(x, PartialFold) else x.operands)
    return [*found, Phase((), deal.of, [*(x for x in after if not isinstance(x, PartialFold)), block.target])]


@lru_cache(maxsize=1 << 13)
def views(block: Block, deal: ThreadLayout) -> list[tuple[MemoryRef, AxisLayouts]]:
    """Each memory, with each way in which the block deals its elements."""
    return [
        (x, tuple((axis, phase.spreads[axis]) for axis in by_name(x.axes)))
        for phase in phases(block, deal)
        for x in phase.values
        if isinstance(x, MemoryRef)
    ]


@lru_cache(maxsize=1 << 12)
def by_name(axes: frozenset[Var]) -> Band:
    return tuple(sorted(axes, key=lambda axis: axis.name))


def carried(block: Block, deal: ThreadLayout) -> Value | None:
    """What earlier turns have folded, if the block's accumulators can go on from it."""
    match block.expression:
        case Apply(fn, (earlier, PartialFold() as fold)) if fold.fn == fn and block.folds == [fold]:
            alone = deal.matrix or not deal.bits(fold.band)
            if alone and block.target in walk([earlier]) and volume(fold.band) <= _LONGEST_CHAIN:
                return earlier
    return None
