"""Prints what one thread does in a block: its loops, addresses, loads, scalar ops and stores. blocks.py drives it.

A thread's positions are unrolled, and a value that several of them share is computed once.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import product

from satura.codegen.gpu.dialect import TRUE, Dialect, Pointer, all_of
from satura.codegen.loops import Span, iteration_number
from satura.codegen.source import FAULTS
from satura.codegen.writer import c_index, c_size
from satura.ir.dtypes import DType
from satura.ir.functions import DIVISIONS
from satura.ir.graph.nodes import constant
from satura.ir.index import Index, Quotient, Var, const
from satura.ir.sizes import at_most
from satura.ir.tiles.gpu.layouts import AxisLayout, ThreadLayout, by_name
from satura.ir.tiles.gpu.memory import Allocation, vector_access
from satura.ir.tiles.gpu.program import INT32_LIMIT, GpuProgram, KernelSchedule
from satura.ir.tiles.gpu.quotients import rounded_quotients
from satura.ir.tiles.nests import SHARE, Buffer
from satura.ir.tiles.program import Block, MemoryRef, base_of, storage
from satura.ir.values.nodes import CASTS, Apply, IndexTest, Literal, Load, Lookup, Position, Value

Point = Mapping[Var, int]  # One of a thread's positions: along each axis, its offset from the thread's first.


@dataclass(frozen=True)
class Group:
    """What all blocks of a kernel have in common."""

    out: Dialect
    program: GpuProgram
    schedule: KernelSchedule
    pointers: Mapping[Buffer | str | int, Pointer]  # for buffers, scratch arrays and arguments
    registers: Mapping[Buffer, str]
    stage_in_use: dict[Buffer, Index] = field(default_factory=dict)  # which copy of each pipelined stage
    bulk: dict[Block, tuple[int, str]] = field(default_factory=dict)  # each bulk copy's tensor map, and its barrier now

    @property
    def tid(self) -> Index:
        return Var("tid", 0, self.program.config.threads - 1).index

    def stage_start(self, buffer: Buffer) -> Index:
        return self.stage_in_use.get(buffer, const(0)) * self.program.shared[buffer].length


def spell(index: Index) -> str:
    return c_index(index, unsigned=False)


@dataclass(frozen=True)
class Thread:
    """A thread within one scope of the printed code: where its loops stand, and the variables that it can see."""

    group: Group
    block: Block
    spans: Mapping[Var, Span]
    by_axis: Mapping[Var, AxisLayout]
    firsts: Mapping[Var, Index]  # the thread's first position along each axis, within one step
    steps: Mapping[Var, Index] = field(default_factory=dict)  # where in the tile that step starts
    known: ChainMap[object, str] = field(default_factory=ChainMap)  # the variable of each computed value

    @property
    def out(self) -> Dialect:
        return self.group.out

    @property
    def layout(self) -> ThreadLayout:
        return self.group.program.tilings[self.block]

    def with_layouts(self, by_axis: Mapping[Var, AxisLayout]) -> Thread:
        """The same thread under other layouts of its axes. It declares the first positions that change."""
        firsts = dict(self.firsts)
        for axis, along in by_axis.items():
            if axis not in firsts or along is not self.by_axis[axis]:
                firsts[axis] = first = along.first(self.group.tid)
                if first.terms:
                    named = Var(self.out.name(f"{axis}_first"), 0, first.hi)
                    self.out.declare(named.name, None, spell(first))
                    firsts[axis] = named.index
        return replace(self, by_axis=by_axis, firsts=firsts, known=ChainMap())

    @contextmanager
    def loops(self, axes: Iterable[Var]) -> Iterator[Thread]:
        """Open the loops over some axes. All threads of a group take the same turns, so barriers may stand inside."""
        steps = dict(self.steps)
        with ExitStack() as braces:
            for axis in axes:
                if (last := (self.spans[axis].longest - 1) // self.by_axis[axis].step) != 0:
                    counter = Var(self.out.name(f"{axis}_"), 0, last)
                    steps[axis] = counter.index * self.by_axis[axis].step
                    braces.enter_context(
                        self.out.loop(counter.name, f"{spell(steps[axis])} < {self.spans[axis].length}")
                    )
            yield replace(self, steps=steps, known=self.known.new_child())

    def points(self, axes: Iterable[Var]) -> list[Point]:
        axes = list(axes)
        return [dict(zip(axes, x, strict=True)) for x in product(*(self.by_axis[axis].offsets for axis in axes))]

    def position(self, axis: Var, point: Point) -> Index:
        """The position of a point within the tile."""
        return self.firsts[axis] + self.steps.get(axis, 0) + point[axis]

    def locate(self, index: Index, point: Point, depth: int = 0) -> Index:
        """Rewrite an index of axes in terms of loop counters, relative to the corner of the tile `depth` loops deep."""
        return index.substitute({x: self.spans[x].start(depth) + self.position(x, point) for x in index.vars})

    def inside(self, axes: Iterable[Var], point: Point) -> str:
        """The condition that a point does not overhang the tile."""
        tests = []
        for axis in by_name(frozenset(axes)):
            span, position = self.spans[axis], self.position(axis, point)
            ragged = any(length % self.by_axis[axis].step for length in span.lengths or [1])
            if ragged and not at_most(position.hi + 1, min(span.lengths, default=1)):
                if (axis, position) not in self.known:
                    self.known[axis, position] = self.out.let(DType.bool, f"{spell(position)} < {span.length}", "ok")
                tests.append(self.known[axis, position])
        return all_of(*tests)

    @property
    def owns(self) -> str:
        """The condition that this thread is the one to store a result that several threads hold."""
        mask = self.group.program.config.threads - 1 - sum(1 << bit for bit in self.layout.bits(self.block.axes))
        return f"(tid & {mask}) == 0" if mask else TRUE

    def define(self, value: Value, point: Point, name: str) -> None:
        self.known[_key(value, point)] = name

    def value(self, value: Value, point: Point) -> str:
        key = _key(value, point)
        if key not in self.known:
            self.known[key] = self._emit(value, point)
        return self.known[key]

    def unrounded(self, value: Value, point: Point, dtype: DType) -> str:
        """A value without its rounding to `dtype`, for a user that rounds too. A compiler would keep both."""
        if isinstance(value, Buffer) and value in self.group.registers and _rounding(value.value) is dtype:
            return self.register(value, point)
        return self.value(value.operands[0] if _rounding(value) is dtype else value, point)

    def number(self, value: float, dtype: DType) -> str:
        return self.out.number(constant(value, dtype))

    def _emit(self, value: Value, point: Point) -> str:
        out = self.out
        match value:
            case Literal(number):
                return out.number(number)
            case Buffer() | Load() | Lookup():
                return self._load(value, point)
            case Position(index, dtype):
                located = self.locate(index, point)
                if out.wide and (index.symbols or located.symbols):
                    return out.let(dtype, f"cast_i64_{dtype.value}({spell(located)})")
                if _is_small(index, located) and not out.wide:
                    return out.let(dtype, spell(located) if dtype is DType.int32 else f"cast_i32_i64({spell(located)})")
                return out.let(dtype, f"cast_i64_{dtype.value}({self._long(located)})")
            case IndexTest(index):
                located = self.locate(index, point)
                small = _is_small(index, located)
                return out.let(
                    DType.bool, f"{spell(located)} >= 0" if small else f"le_i64({out.long(0)}, {self._long(located)})"
                )
            case Apply(fn, operands):
                names, source = [self.value(x, point) for x in operands], operands[-1].dtype
                if fn in FAULTS:
                    return self._checked(value, names, point)
                if fn in DIVISIONS and source.is_integer and not isinstance(operands[1], Literal | Apply):
                    # A stored divisor has been checked, but where the tile overhangs it may still be zero.
                    names[1] = self._unless(
                        f"eq_{source.value}({names[1]}, {self.number(0, source)})", 1, names[1], source
                    )
                function = f"cast_{source.value}_{fn}" if fn in CASTS else f"{fn}_{source.value}"
                if out.divides_quickly and value in rounded_quotients(self.block):
                    function = f"quick_{function}"
                return out.let(value.dtype, f"{function}({', '.join(names)})")
        raise AssertionError(f"{value} is not computed before it is used")

    def _unless(self, condition: str, number: int, x: str, dtype: DType) -> str:
        return self.out.let(dtype, f"select_{dtype.value}({condition}, {self.number(number, dtype)}, {x})")

    def _checked(self, check: Apply, names: list[str], point: Point) -> str:
        """Raise a fault for an index out of range or a divisor of zero, and go on with a harmless value."""
        suffix, x, zero, below = check.dtype.value, names[0], self.number(0, check.dtype), check.fn == "below"
        test = f"lt_{suffix}({x}, {zero}) || le_{suffix}({names[-1]}, {x})" if below else f"eq_{suffix}({x}, {zero})"
        bad = self.out.let(DType.bool, test)
        with self.out.when(all_of(bad, self.inside(check.axes, point))):
            self.out.fault(FAULTS[check.fn])
        return self._unless(bad, int(not below), x, check.dtype)

    def _long(self, index: Index) -> str:
        """An index in 64-bit arithmetic."""
        total = self.out.long(index.offset)
        for atom, factor in index.terms:
            if isinstance(atom, Var):
                term = atom.name if self.out.wide else f"cast_i32_i64({atom})"
            else:
                fn = "floordiv" if isinstance(atom, Quotient) else "mod"
                term = f"{fn}_i64({self._long(atom.x)}, {self.out.long(atom.by)})"
            total = f"add_i64({total}, mul_i64({term}, {self.out.long(factor)}))"
        return total

    def register(self, buffer: Buffer, point: Point) -> str:
        number = 0
        for axis, along in self.group.program.registers[buffer]:
            number = number * len(along.offsets) + along.offsets.index(point[axis])
        return f"{self.group.registers[buffer]}[{number}]"

    def address(self, memory: MemoryRef, alloc: Allocation, point: Point) -> Index:
        if not isinstance(memory, Buffer):
            return self.locate(alloc.address, point)
        address = self.locate(alloc.address, point, len(memory.nest) if alloc.shared else 0)
        if memory.role == SHARE:
            address += iteration_number(memory.nest[0], self.spans) * (alloc.address.hi + 1)
        if alloc.swizzle:
            name, itemsize = self.out.name("at"), alloc.stored.itemsize
            permuted = f"swizzled<{alloc.swizzle.width * itemsize}, {itemsize}>({spell(alloc.in_panels(address))})"
            self.out.declare(name, None, permuted)
            address = Var(name, 0, alloc.length - 1).index
        return address + self.group.stage_start(memory) if alloc.shared else address

    def place(self, memory: MemoryRef, alloc: Allocation, point: Point) -> tuple[Pointer, str, str]:
        """The pointer and index of an element, and the condition under which it may be accessed."""
        address = self.address(memory, alloc, point)
        pointer, at, base = self.group.pointers[storage(memory)], spell(address), base_of(memory)
        if isinstance(base, Load) and base.stored is not pointer.stored:  # It is read both as bytes and as words.
            pointer = pointer._replace(name=f"((const {base.stored.value}_t *){pointer.name})", stored=base.stored)
        if (
            alloc.shared
            and isinstance(memory, Buffer)
            and memory is not self.block.target
            and at_most(self.locate(alloc.address, point, len(memory.nest)).hi + 1, alloc.length)
        ):
            return pointer, at, TRUE  # An overhanging read stays within the array, and its value is never used.
        ok = self.inside(memory.axes, point)
        if isinstance(memory, Lookup):
            offset = self.value(memory.offset, point)
            fits = self.out.wide or memory.offset.dtype is DType.int32
            at = f"{at} + {offset if fits else f'cast_i64_i32({offset})'}"
        if isinstance(base, Load) and base.may_stray:
            self.out.declare(name := self.out.name("at"), None, at)
            at, ok = name, all_of(ok, f"{name} >= 0", f"{name} < {c_size(base.size)}")
        return pointer, at, all_of(ok, self.owns) if memory is self.block.target else ok

    def pack(self, point: Point, pack: tuple[Var | None, int] | None) -> list[Point]:
        """All points of the vector access that `point` belongs to."""
        axis, count = pack or (None, 1)
        if axis is None:
            return [point]
        return [{**point, axis: point[axis] // count * count + number} for number in range(count)]

    def _vector(self, memory: MemoryRef, alloc: Allocation, point: Point) -> list[Point]:
        return self.pack(point, vector_access(memory, alloc, self.by_axis, self.block, self.group.program.vector_bytes))

    def _load(self, memory: MemoryRef, point: Point) -> str:
        if (alloc := self.group.program.allocation(memory)) is None:
            assert isinstance(memory, Buffer)
            held, dtype = self.register(memory, point), _rounding(memory.value)
            return self.out.let(memory.dtype, f"cast_f32_{dtype.value}({held})") if dtype else held
        points = self._vector(memory, alloc, point)
        pointer, at, ok = self.place(memory, alloc, points[0])
        for each, name in zip(points, self.out.load(pointer, at, len(points), ok), strict=True):
            self.define(memory, each, from_words(name, memory.dtype, pointer))
        return self.known[_key(memory, point)]

    def store(self, value: Value, point: Point) -> None:
        """Store a value in the block's target. The first point of a vector stores all of it, and the others nothing."""
        target = self.block.target
        if (alloc := self.group.program.allocation(target)) is None:
            assert isinstance(target, Buffer)
            # Registers hold a 16-bit result as it was before its rounding, which is left to each reader.
            name = self.unrounded(value, point, _rounding(target.value) or target.dtype)
            self.out.line(f"{self.register(target, point)} = {name};")
        elif (points := self._vector(target, alloc, point))[0] == point:
            names = [self.unrounded(value, each, alloc.stored) for each in points]
            pointer, at, ok = self.place(target, alloc, point)
            self.out.store(pointer, at, [to_words(name, target.dtype, pointer) for name in names], ok)


def _rounding(value: Value) -> DType | None:
    """The 16-bit type to which a value rounds a float32, if that is what it does."""
    match value:
        case Apply("f16" | "bf16" as fn, (x,)) if x.dtype is DType.float32:
            return CASTS[fn]
    return None


def to_words(x: str, dtype: DType, pointer: Pointer) -> str:
    return f"cast_bool_i32({x})" if dtype is DType.bool and pointer.stored is not dtype else x


def from_words(x: str, dtype: DType, pointer: Pointer) -> str:
    return f"cast_i32_bool({x})" if dtype is DType.bool and pointer.stored is not dtype else x


def _key(value: Value, point: Point) -> object:
    return value, *(point[axis] for axis in by_name(value.axes))


def _is_small(index: Index, located: Index) -> bool:
    """Whether a position's type holds every step of computing an index. For a symbolic one, each call checks that."""
    return bool(index.symbols or located.symbols) or _fits(located)


def _fits(index: Index) -> bool:
    size = abs(index.offset) + sum(abs(factor) * max(atom.hi, -atom.lo, 1) for atom, factor in index.terms)
    return size < INT32_LIMIT and all(isinstance(atom, Var) or _fits(atom.x) for atom, _ in index.terms)
