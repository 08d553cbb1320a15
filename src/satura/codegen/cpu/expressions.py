"""Prints the C for values at the points of one register tile, for `blocks.py`. Shared values are computed once."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import TypeGuard

from satura.codegen.cpu import access, offsets
from satura.codegen.cpu.access import Access
from satura.codegen.loops import Span, iteration_number, span_of
from satura.codegen.source import FAULTS
from satura.codegen.writer import Writer, c_index, c_number
from satura.ir.dag import postorder
from satura.ir.dtypes import DType
from satura.ir.index import Index, Var, const
from satura.ir.sizes import at_most
from satura.ir.tiles.nests import SHARE, Buffer, Window, rolled_axes
from satura.ir.tiles.program import CpuProgram, MemoryRef, RegisterTile, fills_a_square
from satura.ir.values.nodes import CASTS, Apply, IndexTest, Literal, Load, Lookup, Position, Value

# Where in its register tile a vector lies: the row, the first lane, and how many lanes are in use.
Point = tuple[int, int, int]
INNERMOST = 99  # The depth of the loops inside a block, which is past every nest.
_MOST_SIDE_BY_SIDE = 4


def is_side_by_side(value: Value) -> TypeGuard[Apply]:
    """Whether vector_math.h computes it for several vectors at once."""
    names = ("exp", "exp_nonpositive", "exp_weight", "exp_beside_one", "tanh", "erf")
    return isinstance(value, Apply) and value.fn in names and value.dtype is DType.float32


@dataclass(frozen=True)
class Scope:
    """A C scope inside a block: the current tile of each axis, and the variables that are already defined."""

    out: Writer
    program: CpuProgram
    pointer: Callable[..., str]
    tiling: RegisterTile
    spans: Mapping[Var, Span]
    shifted: Mapping[Value, tuple[Value, int]]  # the reads that are another one so many rows further on
    height: int = 1  # of the register tile
    width: int = 1  # in elements
    used: str = ""  # a variable that says how much of that width is in use, on a symbolic axis
    known: ChainMap[tuple[Value, Point], str] = field(default_factory=ChainMap)

    def inside(self, axis: Var, span: Span, length: int, used: str = "") -> Scope:
        """The scope of a loop's body, which covers `length` positions of `axis`."""
        return replace(
            self,
            spans={**self.spans, axis: span},
            height=length if axis is self.tiling.rows else self.height,
            width=length if axis is self.tiling.lanes else self.width,
            used=used if axis is self.tiling.lanes else self.used,
            known=self.known.new_child(),
        )

    def points(self) -> list[Point]:
        lanes = self.program.lanes
        vectors = [(first, min(lanes, self.width - first)) for first in range(0, self.width, lanes)]
        return [(row, first, count) for row in range(self.height) for first, count in vectors]

    def _within(self, value: Value, point: Point) -> Point:
        """The first point at which `value` is the same as at `point`, so that both share a variable."""
        row, first, count = point
        row = row if self.tiling.rows in value.axes else 0
        return (row, first, count) if self.tiling.lanes in value.axes else (row, 0, 1)

    def define(self, value: Value, point: Point, name: str) -> None:
        self.known[value, self._within(value, point)] = name

    def value(self, value: Value, point: Point) -> str:
        point = self._within(value, point)
        first, rows = self.shifted.get(value, (value, 0))
        if (key := (first, (point[0] + rows, *point[1:]))) not in self.known:
            self.known[key] = self._emit(value, point)
        return self.known[key]

    def interleave(self, root: Value, points: Sequence[Point], by_steps: bool = True) -> None:
        """Compute `root` one op at a time, each at all of `points` before the next, or `by_steps` of a long one."""
        for value in postorder([root], lambda x: x.operands if isinstance(x, Apply) else ()):
            if by_steps and is_side_by_side(value):
                self._side_by_side(value, points)
            for point in points:
                self.value(value, point)

    def _side_by_side(self, value: Apply, points: Sequence[Point]) -> None:
        own = list(dict.fromkeys(self._within(value, x) for x in points if self.tiling.lanes in value.axes))
        own = [x for x in own if (value, x) not in self.known]
        for some in (own[first : first + _MOST_SIDE_BY_SIDE] for first in range(0, len(own), _MOST_SIDE_BY_SIDE)):
            vectors, name = ", ".join(self.value(value.operands[0], x) for x in some), self.out.name("each")
            self.out.line(f"vf32 {name}[] = {{{vectors}}};")
            self.out.line(f"{value.fn}_each_f32({name}, {len(some)});")
            for at, point in enumerate(some):
                self.define(value, point, f"{name}[{at}]")

    def active(self, point: Point) -> str | None:
        """The mask of the lanes in use, unless all are."""
        count = self._used(point) or point[2]
        return None if count == self.program.lanes else f"lt_i32(lane_i32(), splat_i32({count}))"

    def _used(self, point: Point) -> str:
        return self.used if point[2] > 1 else ""

    def store(self, target: MemoryRef, point: Point, vector: str, is_streamed: bool) -> None:
        where = self.access(target, self._within(target, point))
        # A bad index has been replaced by 0. The target may be the caller's state, so nothing may be written there.
        with self.out.braces("if (!faults)") if isinstance(target, Lookup) else nullcontext():
            access.store(self.out, where, self.program.lanes, vector, is_streamed)

    def stores_across(self, target: MemoryRef) -> bool:
        """Whether a target is strided along the lanes of this tile, and contiguous along its rows."""
        if isinstance(target, Lookup) or self.height == 1 or self.used or self.tiling.lanes not in target.axes:
            return False
        columns = [
            [self.access(target, (row, *x[1:])) for row in range(self.height)] for x in self.points() if not x[0]
        ]
        is_strided = all(x[0].dtype is DType.float32 and x[0].stride not in (None, 1) for x in columns)
        return is_strided and all(map(access.are_side_by_side, columns))

    def store_across(self, target: MemoryRef, first: Point, rows: Sequence[str]) -> None:
        if len(rows) == 1:
            self.store(target, first, rows[0], is_streamed=False)
        else:
            access.store_across(self.out, self.access(target, first), rows)

    def locate(self, index: Index, point: Point, depth: int = 0) -> tuple[Index, Var]:
        """Rewrite an index over axes as an index over loop counters and the lane, whose variable is also returned."""
        row, first, count = point
        lane = Var("lane", 0, count - 1)
        extra = {self.tiling.rows: const(row), self.tiling.lanes: lane.index + first}
        return index.substitute({x: self.spans[x].start(depth) + extra.get(x, 0) for x in index.vars}), lane

    def access(self, memory: MemoryRef, point: Point) -> Access:
        match memory:
            case Buffer() if (layout := self.program.layouts[memory]).ring:
                return self.access(Window(memory, layout.order, tuple(axis.index for axis in layout.order)), point)
            case Buffer(nest):
                address, length = self.program.address(memory)
                address, lane = self.locate(address, point, len(nest))
                if memory.role == SHARE:
                    address += iteration_number(nest[0], self.spans) * length
                return Access(self.pointer(memory), memory.stored, address, lane, used=self._used(point))
            case Window(buffer, over, index):
                places, rolled = {}, rolled_axes(buffer.nest, over)
                for axis, at in zip(over, index, strict=True):
                    held = span_of(axis, self.spans)  # The loops around the buffer have moved its corner.
                    place = self.locate(at, point)[0] - held.start() + held.start(len(buffer.nest) - (axis in rolled))
                    places[axis] = place % self.program.layouts[buffer].ring if axis in rolled else place
                address, lane = self.program.address(buffer)[0].substitute(places), self.locate(const(0), point)[1]
                return Access(self.pointer(buffer), buffer.stored, address, lane, used=self._used(point))
            case Load(slot, address, size, stored):
                bound, used = size if memory.may_stray else None, self._used(point)
                return Access(self.pointer(slot, stored), stored, *self.locate(address, point), bound=bound, used=used)
            case Lookup(base, offset):
                return replace(self.access(base, point), offset=offsets.offset(self, offset, point), size=base.size)

    def _emit(self, value: Value, point: Point) -> str:
        out, suffix = self.out, value.dtype.value
        match value:
            case Literal(number):
                return f"splat_{suffix}({c_number(number)})"
            case Buffer() | Load() | Lookup() | Window():
                return self._transposed(value, point) or access.load(out, self.access(value, point), self.program.lanes)
            case Position(index, dtype):
                return access.positions(out, *self.locate(index, point), dtype)
            case IndexTest(index):
                located, lane = self.locate(index, point)
                if lane not in located.vars:
                    return out.let(DType.bool, f"splat_bool({c_index(located)} >= 0)")
                narrow = at_most(1 - 2**31, index.lo) and at_most(index.hi, 2**31 - 1)
                dtype = DType.int32 if narrow else DType.int64
                numbers = access.positions(out, located, lane, dtype)
                return out.let(DType.bool, f"lt_{dtype.value}(splat_{dtype.value}(-1), {numbers})")
            case Apply("i32" | "i16" | "i8" | "u8" as to, (Apply("round", (x,)),)) if x.dtype is DType.float32:
                return out.let(value.dtype, f"cast_i32_{to}(nearest_f32({self.value(x, point)}))")
            case Apply(fn, operands):
                names = [self.value(x, point) for x in operands]
                if fn in FAULTS:
                    return self._checked(value, names, point)
                source = operands[-1].dtype.value
                function = f"cast_{source}_{fn}" if fn in CASTS else f"{fn}_{source}"
                return out.let(value.dtype, f"{function}({', '.join(names)})")
        raise AssertionError(f"{value} is not computed before it is used")

    def _checked(self, check: Apply, names: list[str], point: Point) -> str:
        """Record a fault for an index out of range or a zero divisor, and go on with a harmless value."""
        suffix, x = check.dtype.value, names[0]
        zero = f"splat_{suffix}(0)"
        below = check.fn == "below"
        test = f"lt_{suffix}({x}, {zero}) | le_{suffix}({names[-1]}, {x})" if below else f"eq_{suffix}({x}, {zero})"
        bad = self.out.let(DType.bool, test)
        mask = self.active(point)
        self.out.line(f"if (any_bool({f'{bad} & {mask}' if mask else bad})) faults |= {FAULTS[check.fn]};")
        return self.out.let(check.dtype, f"select_{suffix}({bad}, splat_{suffix}({int(not below)}), {x})")

    def _transposed(self, memory: MemoryRef, point: Point) -> str | None:
        """If memory is contiguous along the rows of a tile, load it that way and transpose it in registers."""
        lanes, (row, first, count) = self.program.lanes, point
        if isinstance(memory, Lookup) or memory.dtype is not DType.float32 or self._used(point):
            return None
        if not fills_a_square(self.height, count, lanes) or (corner := self.access(memory, point)).stride in (0, 1):
            return None
        rows = [self.access(memory, (each, first, count)) for each in range(self.height)]
        if not access.are_side_by_side(rows) or (corner.bound is not None and corner.stride is None):
            return None
        square = access.load_square(self.out, rows[0], self.height, lanes)
        for each in range(self.height):
            self.known[memory, (each, first, count)] = f"{square}[{each}]"
        return f"{square}[{row}]"
