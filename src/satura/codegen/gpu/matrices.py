"""Prints a contraction as matrix instructions, for blocks.py: `mma.sync`, `wgmma`, or Metal's SIMD-group ones."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from satura.codegen.gpu import warpgroups
from satura.codegen.gpu.dialect import TRUE
from satura.codegen.gpu.threads import Point, Thread, spell
from satura.ir.index import Index, Var
from satura.ir.tiles.gpu.layouts import FRAGMENT, WARP_BITS
from satura.ir.tiles.gpu.memory import loads_as_matrix
from satura.ir.tiles.gpu.warpgroups import by_descriptor, columns_at_once
from satura.ir.tiles.nests import Buffer
from satura.ir.values.nodes import Band, PartialFold, Value

Sums = dict[tuple[Value, tuple[int, ...]], str]  # an accumulator for each fold and each point of the block's axes


def multiply(thread: Thread, band: Band, folds: Sequence[PartialFold], sums: Sums) -> None:
    """Add the products over the current tile of `band` to `sums`."""
    matrix, out, axes = thread.layout.matrix, thread.out, thread.block.axes
    assert matrix
    rows, columns, depth = matrix.rows, matrix.columns, matrix.depth(band)
    width = columns_at_once(thread.layout) if matrix.by_warpgroups else FRAGMENT
    corners = [x for x in thread.points(axes) if x[rows] % matrix.side == 0 and x[columns] % width == 0]

    def results(fold: PartialFold, corner: Point) -> list[str]:
        downs = range(0, matrix.side, FRAGMENT)
        steps = [(down, left + right) for left in range(0, width, FRAGMENT) for down in downs for right in (0, 1)]
        points = [{**corner, rows: corner[rows] + down, columns: corner[columns] + right} for down, right in steps]
        return [sums[fold, tuple(point[axis] for axis in axes)] for point in points]

    with thread.loops(band) as inner:
        left = _FactorLoader(inner, rows, depth)
        right = _FactorLoader(inner.with_layouts(thread.layout.of_right), columns, depth)
        products = []
        for step in range(0, inner.by_axis[depth].step, matrix.instruction.depth):
            for fold, corner in product(folds, corners):
                (a, b), at = matrix.factors(fold), {**dict.fromkeys(band, 0), **corner, depth: step}
                if matrix.by_warpgroups:
                    first, second = left.descriptor(a, at) or left.registers(a, at), right.descriptor(b, at)
                    assert second
                    products.append(warpgroups.product(matrix.instruction, results(fold, corner), first, second))
                else:
                    parts = [*results(fold, corner), *left.registers(a, at), *right.registers(b, at)]
                    is_swapped = matrix.instruction.term != "mul" and a is not fold.x.operands[0]
                    out.line(f"mma_{'swapped_' * is_swapped}{matrix.instruction.type}({', '.join(parts)});")
        if products:
            _run_in_background(inner, products, list(sums.values()))


def _run_in_background(thread: Thread, products: Sequence[str], sums: Sequence[str]) -> None:
    """All registers are ready before the first product starts. If they lag, their loop waits for them."""
    lines, settle = ["begin_products();", *products], warpgroups.settled(sums)
    if thread.block not in thread.group.program.lagging:
        lines = [settle, *lines, "commit_products();", "await_products<0>();", settle]
    for line in lines:
        thread.out.line(line)


class _FactorLoader:
    """Loads the left or the right factors of the products, each fragment once. Their axes are `outer` and `depth`."""

    def __init__(self, thread: Thread, outer: Var, depth: Var) -> None:
        self.thread, self.outer, self.depth = thread, outer, depth
        self.made: dict[tuple[object, ...], str] = {}

    def _key(self, factor: Value, point: Point) -> tuple[object, ...]:
        return factor, *(offset for axis, offset in point.items() if axis in factor.axes)

    def _moved(self, point: Point, down: int, along: int) -> Point:
        return {**point, self.outer: point[self.outer] + down, self.depth: point[self.depth] + along}

    def _address(self, factor: Buffer, point: Point, down: Index, along: Index) -> str:
        """The address of the element at (`down`, `along`) from where the warp's first thread has `point`."""
        thread = self.thread
        warp = thread.by_axis[self.outer].first(thread.group.tid, WARP_BITS)
        moved = replace(thread, firsts={**thread.firsts, self.outer: warp + down, self.depth: along})
        return spell(moved.address(factor, thread.group.program.shared[factor], point))

    def descriptor(self, factor: Value, point: Point) -> warpgroups.Descriptor | None:
        thread = self.thread
        alloc = thread.group.program.allocation(factor) if isinstance(factor, Buffer) else None
        if not by_descriptor(factor, alloc, self.outer, self.depth, thread.layout, thread.block.nest):
            return None
        assert isinstance(factor, Buffer)
        return warpgroups.descriptor(thread, factor, self.depth, point)

    def registers(self, factor: Value, corner: Point) -> list[str]:
        """This thread's part of a factor of one instruction, in the order of that instruction's operands."""
        matrix = self.thread.layout.matrix
        assert matrix
        row, is_left = matrix.instruction, self.outer is matrix.rows
        downs = range(0, row.side if is_left else FRAGMENT, FRAGMENT)
        if row.takes_pairs:
            return [self._fragment(factor, corner, down, along) for along in (0, FRAGMENT) for down in downs]
        # For TF32, a lane's two elements count as depths q and q + 4. Any order will do if both factors share it.
        steps = list(product(downs, (0, 1))) if is_left or row.fragment.turns_right else [(0, 0), (1, 0)]
        return [self._element(factor, self._moved(corner, *x), row.type) for x in sorted(steps, key=lambda x: x[1])]

    def _element(self, factor: Value, point: Point, kind: str) -> str:
        """It is zero where it overhangs the depth, as a pair is."""
        if (key := self._key(factor, point)) not in self.made:
            thread, self.made[key] = self.thread, self.thread.out.name("factor")
            value, ok = thread.value(factor, point), thread.inside([self.depth], point)
            masked = value if ok == TRUE else f"{ok} ? {value} : {'0.0f' if factor.dtype.is_float else 0}"
            thread.out.line(f"const auto {self.made[key]} = factor_{kind}({masked});")
        return self.made[key]

    def _fragment(self, factor: Value, corner: Point, down: int, along: int) -> str:
        """A register with this thread's two adjacent elements of one fragment."""
        thread, point = self.thread, self._moved(corner, down, along)
        if self._key(factor, point) not in self.made:
            alloc = thread.group.program.allocation(factor) if isinstance(factor, Buffer) else None
            if loads_as_matrix(factor, alloc, self.outer, self.depth, thread.layout, thread.block.nest):
                self._load_four(factor, self._moved(point, -(point[self.outer] % (2 * FRAGMENT)), -along))
            else:
                self._gather(factor, point)
        return self.made[self._key(factor, point)]

    def _keep(self, factor: Value, point: Point, pair: str) -> None:
        """Name a pair, zeroed where it overhangs the depth. Both factors need that, since 0 times NaN is NaN."""
        oks = [self.thread.inside([self.depth], self._moved(point, 0, step)) for step in (0, 1)]
        if oks != [TRUE, TRUE]:
            pair = f"{pair} & (({oks[0]} ? 0xffffu : 0u) | ({oks[1]} ? 0xffff0000u : 0u))"
        self.made[self._key(factor, point)] = name = self.thread.out.name("pair")
        self.thread.out.line(f"const unsigned {name} = {pair};")

    def _gather(self, factor: Value, point: Point) -> None:
        matrix = self.thread.layout.matrix
        assert matrix
        stored = matrix.instruction.stored
        halves = [self.thread.unrounded(factor, self._moved(point, 0, step), stored) for step in (0, 1)]
        self._keep(factor, point, f"pair_{stored.value}({', '.join(halves)})")

    def _load_four(self, factor: Value, corner: Point) -> None:
        """One `ldmatrix`: each thread points to a row of one of four fragments, and gets a pair from each fragment."""
        group, matrix = self.thread.group, self.thread.layout.matrix
        assert isinstance(factor, Buffer)
        assert matrix
        # The registers of one operand must be consecutive, or the compiler has to move them.
        order = 1 if self.outer is matrix.rows else -1
        row = group.tid % FRAGMENT
        down, along = (group.tid // 8 % 2 * FRAGMENT, group.tid // 16 % 2 * FRAGMENT)[::order]
        turned = group.program.shared[factor].address.stride(self.depth) != 1
        at = self._address(factor, corner, *((down, along + row) if turned else (down + row, along)))
        name = group.out.name("fragments")
        group.out.line(
            f"const auto {name} = load_matrices<4, {str(turned).lower()}>({group.pointers[factor].name}, {at});"
        )
        for number in range(4):
            point = self._moved(corner, *(number % 2 * FRAGMENT, number // 2 * FRAGMENT)[::order])
            self._keep(factor, point, f"{name}.at[{number}]")
