"""The ways worth trying to deal a block to the threads of a group."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from math import prod

from satura.ir.dtypes import DType
from satura.ir.index import Var
from satura.ir.tiles.gpu.layouts import (
    FRAGMENT,
    WARP_BITS,
    AxisLayout,
    AxisLayouts,
    Digit,
    MatrixOp,
    ThreadLayout,
    axis_layout,
    by_name,
)
from satura.ir.tiles.gpu.program import LaunchConfig, contiguous_axis, narrowest
from satura.ir.tiles.nests import Buffer, cuts, extent
from satura.ir.tiles.program import Block, MemoryRef, base_of
from satura.ir.values.nodes import Apply, Lookup, PartialFold, Value
from satura.schedule.gpu.lower import independent_axes
from satura.targets.device import Gpu

_SLOTS = 32  # positions that one thread holds of a block with no contraction
_SUMS = 64  # accumulators of one thread
_MATRIX_SUMS = 128
_UNROLLED_DEPTH = 128
_LONGEST_UNROLLED = 1500  # values, over all of a thread's positions


class _Dealer:
    """A deal as it is put together, digit by digit."""

    def __init__(self, block: Block, threads: int) -> None:
        self.block = block
        self.digits: dict[Var, list[Digit]] = {axis: [] for axis in (*block.axes, *block.fold_axes)}
        self.free = list(range(threads.bit_length() - 1))
        # Updates that may collide run in order on one thread, and a scan has no use for registers.
        self.serial = set(block.axes).difference(independent_axes(block), block.scanned)
        self.closed = set(self.serial)

    def left(self, axis: Var) -> int:
        """The turns that a loop would still need."""
        return -(-extent(self.block.nest, axis) // prod(digit.size for digit in self.digits[axis]))

    def adopt(self, axis: Var, given: AxisLayout) -> None:
        fits = set(given.bits) <= set(self.free) and (axis not in self.block.scanned or len(given.offsets) == 1)
        if fits and axis not in self.closed and not self.serial:
            self.digits[axis] = list(given.digits)
            self.free = [bit for bit in self.free if bit not in given.bits]
            self.closed.add(axis)

    def threads(self, axis: Var, most: int = 99) -> None:
        while axis not in self.closed and self.free and most > 0 and self.left(axis) > 1:
            self.digits[axis].append(Digit(2, self.free.pop(0)))
            most -= 1

    def registers(self, axis: Var, most: int) -> None:
        if axis not in self.closed and axis not in self.block.scanned and not isinstance(self.block.target, Lookup):
            left = self.left(axis)
            self.digits[axis].append(Digit(-(-left // -(-left // max(most, 1)))))

    def run(self, axis: Var, length: int) -> None:
        """Neighbours, for a vector load."""
        while length > self.left(axis):
            length //= 2
        if axis not in self.closed and axis not in self.block.scanned and not isinstance(self.block.target, Lookup):
            self.digits[axis].append(Digit(length))

    def fill(self, axes: Iterable[Var], most: int) -> None:
        """Registers in place of loops, up to `most` positions in all."""
        axes = list(axes)
        for axis in axes:
            self.registers(axis, most // prod(x.size for y in axes for x in self.digits[y] if x.bit is None))

    def deal(self, matrix: MatrixOp | None = None) -> ThreadLayout:
        return ThreadLayout(tuple((axis, axis_layout(*digits)) for axis, digits in self.digits.items()), matrix)


@lru_cache(maxsize=1 << 13)
def candidate_layouts(
    block: Block, given: AxisLayouts, lanes: Var | None, config: LaunchConfig, gpu: Gpu
) -> list[ThreadLayout]:
    """`given` are the spreads of the buffers that others keep in registers. A contraction's lanes lie along `lanes`."""
    runs = _runs(block, gpu)
    if lanes in (*block.axes, *block.fold_axes):
        assert lanes is not None
        return [(config.matrix and _on_matrices(block, lanes, config, gpu)) or _contraction(block, lanes, runs, config)]
    return list(dict.fromkeys(_others(block, given, runs, config.threads)))


def _runs(block: Block, gpu: Gpu) -> dict[Var, int]:
    """The axes along which a memory is contiguous, those of the largest first, with the elements of a vector."""
    runs: dict[Var, int] = {}
    for memory in sorted(block.memories, key=lambda x: -prod(extent(block.nest, axis) for axis in x.axes)):
        if axis := contiguous_axis(memory, block.nest):
            count = gpu.vector_bytes // max(narrowest(base_of(memory)).itemsize, 2)
            while count > 1 and any(length % count for length in (axis.size, *cuts(block.nest, axis))):
                count //= 2
            runs[axis] = max(runs.get(axis, 1), count)
    return runs


def _others(block: Block, given: AxisLayouts, runs: Mapping[Var, int], threads: int) -> Iterator[ThreadLayout]:
    every = [*runs, *(axis for axis in reversed((*block.axes, *block.fold_axes)) if axis not in runs)]
    every = list(dict.fromkeys(every))
    slots = max(1, min(_SLOTS, _LONGEST_UNROLLED // len(block.values)))
    for inherited in dict.fromkeys([given, ()]):
        for lead in [*every, None][: max(1, min(2, len(runs)))]:
            order = sorted(every, key=lambda axis: axis is not lead)
            for most, vectors in ((99, True), (99, False), (WARP_BITS, True), (3, True))[: 4 if len(order) > 1 else 2]:
                dealer = _Dealer(block, threads)
                for axis, known in inherited:
                    dealer.adopt(axis, known)
                for axis in order[:2] if vectors else ():
                    dealer.run(axis, min(runs.get(axis, 1), 8 if axis is lead else 4))
                for axis in order:
                    dealer.threads(axis, most if axis is lead else 99)
                for axis in order:
                    dealer.threads(axis)
                dealer.fill(order, slots)
                yield dealer.deal()


def _rows(block: Block, lanes: Var) -> list[Var]:
    """The other axes of a contraction's results. First come the longest of those that share the loads of the lanes."""
    reads = [x for values in block.phases[0].values() for x in values if isinstance(x, MemoryRef) and lanes in x.axes]
    others = [axis for axis in reversed(block.axes) if axis is not lanes]
    return sorted(others, key=lambda axis: (all(axis in x.axes for x in reads), -extent(block.nest, axis)))


def _contraction(block: Block, lanes: Var, runs: Mapping[Var, int], config: LaunchConfig) -> ThreadLayout:
    dealer, rows = _Dealer(block, config.threads), _rows(block, lanes)
    results = [axis for axis in (lanes, *rows) if axis in block.axes]
    folded = sorted(block.fold_axes, key=lambda axis: (axis not in runs, -extent(block.nest, axis)))
    plenty = prod(extent(block.nest, axis) for axis in results) // config.threads
    if lanes in block.fold_axes:
        dealer.run(lanes, runs.get(lanes, 1))
    else:
        dealer.run(lanes, min(runs.get(lanes, 1), 4, 1 << max(plenty, 1).bit_length() - 1))
        for axis in (x for x in rows[:1] if plenty >= 16):
            dealer.run(axis, min(runs.get(axis, 1), 4))
        for axis in folded[:1]:
            dealer.run(axis, min(runs.get(axis, 1), 4))
    dealer.threads(lanes, config.across)
    for axis in (*rows, lanes, *folded):
        dealer.threads(axis)
    stepped = sum(map(len, block.phases[0].values()))
    dealer.fill(results, min(_SUMS // len(block.folds), _LONGEST_UNROLLED // max(stepped, len(block.values) // 2)))
    return dealer.deal()


def _on_matrices(block: Block, columns: Var, config: LaunchConfig, gpu: Gpu) -> ThreadLayout | None:
    if columns not in block.axes or not (others := _rows(block, columns)) or not (matrix := _fit(block, columns, gpu)):
        return None
    rows, side, dealer = matrix.rows, matrix.side, _Dealer(block, config.threads)
    dealer.free = dealer.free[WARP_BITS:]
    # Warps are the top digits, so that a thread's squares are neighbours. They are counted first.
    dealer.digits |= {rows: [Digit(side)], columns: [Digit(side)]}
    dealer.threads(columns, config.across - 2)
    for axis in (rows, *others, columns):
        dealer.threads(axis)
    warps = {axis: dealer.digits[axis][1:] for axis in (rows, columns)}
    squares = _MATRIX_SUMS * 32 // side**2 // len(block.folds)
    wide = min(dealer.left(columns), squares, 128 // side)
    high = min(dealer.left(rows), squares // wide)
    dealer.digits[rows] = [Digit(FRAGMENT, 2), Digit(high * side // FRAGMENT), *warps[rows]]
    dealer.digits[columns] = [Digit(2), Digit(4, 0), Digit(wide * side // FRAGMENT), *warps[columns]]
    dealer.fill([axis for axis in others if axis is not rows], squares // (wide * high))
    for depth in matrix.depths:
        steps = -(-extent(block.nest, depth) // side)
        steps = steps if steps * side <= _UNROLLED_DEPTH and side > FRAGMENT else 1
        dealer.digits[depth] = [Digit(2), Digit(4, 0), Digit(steps * side // FRAGMENT)]
    return dealer.deal(matrix)


def _fit(block: Block, columns: Var, gpu: Gpu) -> MatrixOp | None:
    """The matrix instruction that can do every fold of a block, if any."""
    rows, factors = _rows(block, columns)[0], list[Value]()
    depths = {
        fold.band: max(by_name(frozenset(fold.band)), key=lambda x: extent(block.nest, x)) for fold in block.folds
    }
    for fold in block.folds:
        match fold:
            case PartialFold("add", band, Apply("mul", (x, y))) if fold.dtype is DType.float32:
                sides = {(rows in z.axes, columns in z.axes, depths[band] in z.axes) for z in (x, y)}
                if sides != {(True, False, True), (False, True, True)}:
                    return None
                factors += [x, y]
            case _:
                return None
    if min(extent(block.nest, axis) for axis in depths.values()) < FRAGMENT:
        return None
    kinds = set(map(narrowest, factors))
    if len(kinds) == 1 and (dtype := kinds.pop()).itemsize == 2 and dtype.value in gpu.matrix:
        return MatrixOp(dtype, rows, columns, tuple(depths.values()))
    # These matrices are opaque. They come from shared memory only, and no ragged edge can be masked out of them.
    whole = all(x % FRAGMENT == 0 for depth in depths.values() for x in (depth.size, *cuts(block.nest, depth)))
    if "f32" in gpu.matrix and whole and all(isinstance(x, Buffer) and x.is_local for x in factors):
        return MatrixOp(DType.float32, rows, columns, tuple(depths.values()))
    return None
