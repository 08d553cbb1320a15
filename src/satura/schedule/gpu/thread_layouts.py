"""Proposes the thread layouts that are worth trying for a block. arrange.py prices them and picks one."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from math import gcd, prod

from satura.ir.dtypes import DType
from satura.ir.index import Var
from satura.ir.tiles.gpu.instructions import INSTRUCTIONS, WARPGROUP, WARPGROUP_BITS
from satura.ir.tiles.gpu.layouts import (
    FRAGMENT,
    WARP,
    WARP_BITS,
    AxisLayout,
    AxisLayouts,
    Digit,
    MatrixOp,
    ThreadLayout,
    by_name,
    canonical_layout,
)
from satura.ir.tiles.gpu.memory import contiguous_axis, narrowest
from satura.ir.tiles.gpu.program import LaunchConfig
from satura.ir.tiles.nests import divides_tiles, extent
from satura.ir.tiles.program import Block, MemoryRef, base_of
from satura.ir.values.nodes import Apply, LinearPrefix, Lookup, PartialFold, Value
from satura.schedule.gpu.lower import independent_axes
from satura.targets.device import Gpu

_SLOTS = 32  # positions that one thread holds of a block with no contraction
_SUMS = 64  # accumulators of one thread
_MATRIX_SUMS = 128  # accumulators of one thread, with matrix instructions
_UNROLLED_STEPS = 8  # the most matrix instructions that cover a fold with no loop, or twice as many of a warpgroup's
_LONGEST_UNROLLED = 1500  # values times positions in one thread, which bounds the size of the code


class _LayoutBuilder:
    """Builds a thread layout digit by digit, from the least significant of each axis."""

    def __init__(self, block: Block, threads: int) -> None:
        self.block = block
        self.digits: dict[Var, list[Digit]] = {axis: [] for axis in (*block.axes, *block.fold_axes)}
        self.free = list(range(threads.bit_length() - 1))  # the bits of the thread's number not yet used
        # Scattered updates that may collide run in order on one thread.
        self.serial = set(block.axes).difference(independent_axes(block), block.scanned)
        self.closed = set(self.serial)  # the axes that take no more digits
        # Products of a recurrence's factors could overflow where its results do not, so it runs in order too.
        self.closed.update(axis for fold in block.folds if isinstance(fold, LinearPrefix) for axis in fold.band)

    def left(self, axis: Var) -> int:
        """The turns that a loop over the axis would need, with the digits so far."""
        return -(-extent(self.block.nest, axis) // prod(digit.size for digit in self.digits[axis]))

    def adopt(self, axis: Var, given: AxisLayout) -> None:
        """Take over the layout of an axis from a buffer in registers, if its bits are still free."""
        fits = set(given.bits) <= set(self.free) and (axis not in self.block.scanned or len(given.offsets) == 1)
        if fits and axis not in self.closed and not self.serial:
            self.digits[axis] = list(given.digits)
            self.free = [bit for bit in self.free if bit not in given.bits]
            self.closed.add(axis)

    def threads(self, axis: Var, most: int = 99) -> None:
        """Give the axis up to `most` bits of the thread's number."""
        while axis not in self.closed and self.free and most > 0 and self.left(axis) > 1:
            self.digits[axis].append(Digit(2, self.free.pop(0)))
            most -= 1

    def _takes_registers(self, axis: Var) -> bool:
        return axis not in self.closed and axis not in self.block.scanned and not isinstance(self.block.target, Lookup)

    def run(self, axis: Var, length: int) -> None:
        """Give each thread up to `length` adjacent positions, so that it can load them as a vector."""
        while length > self.left(axis):
            length //= 2
        if self._takes_registers(axis):
            self.digits[axis].append(Digit(length))

    def fill(self, axes: Iterable[Var], most: int) -> None:
        """Unroll the loops over `axes` into registers, up to `most` positions for each thread."""
        axes = list(axes)
        for axis in axes:
            if self._takes_registers(axis):
                left, held = self.left(axis), prod(x.size for y in axes for x in self.digits[y] if x.bit is None)
                turns = -(-left // max(most // held, 1))
                self.digits[axis].append(Digit(-(-left // turns)))

    def build(self, matrix: MatrixOp | None = None) -> ThreadLayout:
        return ThreadLayout(tuple((axis, canonical_layout(*digits)) for axis, digits in self.digits.items()), matrix)


@lru_cache(maxsize=1 << 13)
def candidate_layouts(
    block: Block, given: AxisLayouts, lanes: Var | None, config: LaunchConfig, gpu: Gpu
) -> list[ThreadLayout]:
    """`given` are the layouts of the block's buffers in registers. The search chose `lanes`, if it is a contraction."""
    runs = _runs(block, gpu)
    if lanes in (*block.axes, *block.fold_axes):
        assert lanes is not None
        return [(config.matrix and _on_matrices(block, lanes, config, gpu)) or _contraction(block, lanes, runs, config)]
    return list(dict.fromkeys(_general(block, given, runs, config.threads)))


def _runs(block: Block, gpu: Gpu) -> dict[Var, int]:
    """The vector length for each axis along which a memory is contiguous. The axes of the largest tiles come first."""
    runs: dict[Var, int] = {}
    for memory in sorted(block.memories, key=lambda x: -prod(extent(block.nest, axis) for axis in x.axes)):
        if axis := contiguous_axis(memory, block.nest):
            count = gpu.vector_bytes // max(narrowest(base_of(memory)).itemsize, 2)
            while count > 1 and not divides_tiles(count, block.nest, axis):
                count //= 2
            runs[axis] = max(runs.get(axis, 1), count)
    return runs


def _general(block: Block, given: AxisLayouts, runs: Mapping[Var, int], threads: int) -> Iterator[ThreadLayout]:
    """For a block with no contraction: with and without the given layouts, vectors, and a cap on the leading axis."""
    every = list(dict.fromkeys([*runs, *reversed((*block.axes, *block.fold_axes))]))
    slots = max(1, min(_SLOTS, _LONGEST_UNROLLED // len(block.values)))
    for inherited in dict.fromkeys([given, ()]):
        for lead in [*every, None][: max(1, min(2, len(runs)))]:
            order = sorted(every, key=lambda axis: axis is not lead)
            for most, vectors in ((99, True), (99, False), (WARP_BITS, True), (3, True))[: 4 if len(order) > 1 else 2]:
                builder = _LayoutBuilder(block, threads)
                for axis, known in inherited:
                    builder.adopt(axis, known)
                for axis in order[:2] if vectors else ():
                    builder.run(axis, min(runs.get(axis, 1), 8 if axis is lead else 4))
                for axis in order:
                    builder.threads(axis, most if axis is lead else 99)
                for axis in order:
                    builder.threads(axis)
                builder.fill(order, slots)
                yield builder.build()


def _rows(block: Block, lanes: Var) -> list[Var]:
    """The result's axes other than `lanes`. Those that reuse what is loaded along `lanes` come first, longest first."""
    reads = [x for values in block.phases[0].values() for x in values if isinstance(x, MemoryRef) and lanes in x.axes]
    others = [axis for axis in reversed(block.axes) if axis is not lanes]
    return sorted(others, key=lambda axis: (all(axis in x.axes for x in reads), -extent(block.nest, axis)))


def _contraction(block: Block, lanes: Var, runs: Mapping[Var, int], config: LaunchConfig) -> ThreadLayout:
    builder, rows = _LayoutBuilder(block, config.threads), _rows(block, lanes)
    results = [axis for axis in (lanes, *rows) if axis in block.axes]
    folded = sorted(block.fold_axes, key=lambda axis: (axis not in runs, -extent(block.nest, axis)))
    per_thread = prod(extent(block.nest, axis) for axis in results) // config.threads
    if lanes in block.fold_axes:
        builder.run(lanes, runs.get(lanes, 1))
    else:
        builder.run(lanes, min(runs.get(lanes, 1), 4, 1 << max(per_thread, 1).bit_length() - 1))
        for axis in (x for x in rows[:1] if per_thread >= 16):
            builder.run(axis, min(runs.get(axis, 1), 4))
        for axis in folded[:1]:
            builder.run(axis, min(runs.get(axis, 1), 4))
    builder.threads(lanes, config.across)
    for axis in (*rows, lanes, *folded):
        builder.threads(axis)
    stepped = sum(map(len, block.phases[0].values()))
    builder.fill(results, min(_SUMS // len(block.folds), _LONGEST_UNROLLED // max(stepped, len(block.values) // 2)))
    return builder.build()


def _on_matrices(block: Block, columns: Var, config: LaunchConfig, gpu: Gpu) -> ThreadLayout | None:
    others = _rows(block, columns)
    if columns not in block.axes or not others or not (matrix := _matrix_op(block, columns, config, gpu)):
        return None
    rows, side, builder = matrix.rows, matrix.side, _LayoutBuilder(block, config.threads)
    # The warps of a warpgroup take consecutive rows of one instruction.
    together = [Digit(WARPGROUP // WARP, WARP_BITS)] * matrix.by_warpgroups
    builder.free = builder.free[WARPGROUP_BITS if together else WARP_BITS :]
    # The warps are shared out first, over placeholder digits. The real digits then go below those of the warps.
    builder.digits |= {rows: [Digit(side), *together], columns: [Digit(side)]}
    builder.threads(columns, config.across - 2)
    for axis in (rows, *others, columns):
        builder.threads(axis)
    warps = {rows: builder.digits[rows][1 + len(together) :], columns: builder.digits[columns][1:]}
    fragments = _MATRIX_SUMS * 32 // side**2 // len(block.folds)
    wide = min(builder.left(columns), fragments, (256 if together else 128) // side)
    high = min(builder.left(rows), fragments // wide)
    builder.digits[rows] = [*matrix.down, Digit(side // FRAGMENT), *together, Digit(high), *warps[rows]]
    builder.digits[columns] = [*matrix.across, Digit(wide * side // FRAGMENT), *warps[columns]]
    builder.fill([axis for axis in others if axis is not rows], fragments // (wide * high))
    for depth in matrix.depths:
        unit = matrix.instruction.depth
        steps = -(-extent(block.nest, depth) // unit)
        if steps > (2 * _UNROLLED_STEPS if together else _UNROLLED_STEPS * side // 16):
            steps = gcd(steps, _UNROLLED_STEPS) if together else 1
        builder.digits[depth] = [*matrix.across, Digit(steps * unit // FRAGMENT)]
    return builder.build(matrix)


def _matrix_op(block: Block, columns: Var, config: LaunchConfig, gpu: Gpu) -> MatrixOp | None:
    """The first of the device's matrix instructions that can do every fold of a block, if any."""
    rows, factors, terms = _rows(block, columns)[0], list[Value](), set[str]()
    depths = {
        fold.band: max(by_name(frozenset(fold.band)), key=lambda x: extent(block.nest, x)) for fold in block.folds
    }
    for fold in block.folds:
        match fold:
            case PartialFold("add", band, Apply(fn, (x, y))) if fn != "mul" or fold.dtype is DType.float32:
                sides = {(rows in z.axes, columns in z.axes, depths[band] in z.axes) for z in (x, y)}
                if sides != {(True, False, True), (False, True, True)}:
                    return None
                factors += [x, y]
                terms.add(fn)
            case _:
                return None
    if min(extent(block.nest, axis) for axis in depths.values()) <= FRAGMENT // 2:
        return None
    kinds = set(map(narrowest, factors))
    warpgroups = config.warpgroups and config.threads >= WARPGROUP
    for name, row in INSTRUCTIONS.items():
        fits = terms == {row.term} and (row.stored.itemsize == 4 or kinds == {row.stored})
        if name in gpu.matrix and fits and (warpgroups or not row.by_warpgroups):
            return MatrixOp(row, rows, columns, tuple(depths.values()))
    return None
