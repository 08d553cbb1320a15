"""Kernels: a group finds its task, and runs its loops and blocks with barriers between them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from math import prod

from satura.codegen.footprints import footprint, grid
from satura.codegen.gpu.blocks import emit_block
from satura.codegen.gpu.cpp import Cuda, Metal
from satura.codegen.gpu.dialect import TRUE, Dialect, Pointer, both
from satura.codegen.gpu.threads import SMALL, Group, spell
from satura.codegen.gpu.wgsl import Wgsl
from satura.codegen.loops import Span, counters, largest
from satura.codegen.source import FAULTS, Footprint, Function, Launch, Source
from satura.cost.gpu.model import cycles_alone, few_resident, resources
from satura.errors import UnsupportedError
from satura.ir.index import Var
from satura.ir.tiles.gpu.program import Allocation, GpuProgram, global_allocation
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.printing import Names, describe_block
from satura.ir.tiles.program import Block, For, Kernel, Statement, blocks, copied_slots, storage
from satura.ir.values.nodes import Apply, Load
from satura.schedule.gpu.barriers import barriers
from satura.schedule.gpu.shared_memory import shared_layout
from satura.targets.device import Gpu

DIALECTS: dict[str, type[Dialect]] = {"cuda": Cuda, "metal": Metal, "wgsl": Wgsl}
_ALIGNMENT = 16

Spans = Mapping[Var, Span]


def generate(program: GpuProgram, arguments: int, gpu: Gpu) -> Source:
    """The source for a program whose region has this many inputs and outputs. It goes after the dialect's prelude."""
    out, names = DIALECTS[gpu.dialect](), Names(program.kernels)
    top = [buffer for buffer in names.buffers if not buffer.is_local]
    slots = {buffer: arguments + number for number, buffer in enumerate(top)}
    functions = [
        _Kernel(out, kernel, program, names, gpu).function(f"kernel{number}", slots)
        for number, kernel in enumerate(program.kernels)
    ]
    buffers = tuple((_nbytes(global_allocation(buffer)), buffer.fixed) for buffer in top)
    return Source("\n".join(out.lines), tuple(functions), buffers, 0)


def _nbytes(home: Allocation) -> int:
    return home.length * home.stored.itemsize


class _Kernel:
    def __init__(self, out: Dialect, kernel: Kernel, program: GpuProgram, names: Names, gpu: Gpu) -> None:
        self.out, self.kernel, self.program, self.names = out, kernel, program, names
        self.waits, self.blocks = barriers(kernel, program), blocks(kernel.body)
        memories = list(dict.fromkeys(x for block in self.blocks for x in block.memories))
        self.far = {storage(x): home for x in memories if (home := program.home(x)) and not home.shared}
        self.shared, self.needs = shared_layout(kernel, program), resources(kernel, program, gpu)
        self.cycles = round(cycles_alone(self.needs, program.config.threads, gpu))
        self.bundle = _bundle(self.far, gpu.bindings)
        pointers: dict[Buffer | str | int, Pointer] = {
            key: Pointer(self.name(key), home.stored, False, key in kernel.written, offset=self.bundle.get(key))
            for key, home in self.far.items()
        }
        for key, array in self.shared.arrays.items():
            pointers[key] = Pointer(self.name(key), array.stored, True, True, array.length, array.offset)
        registers = {x: self.name(x) for x in memories if isinstance(x, Buffer) and x in program.registers}
        self.group = Group(out, program, pointers, registers, gpu.vector_bytes)
        sizes = [
            *(home.length for home in self.far.values()),
            *(x.size for y in self.blocks for x in y.axes + y.fold_axes),
        ]
        out.wide, out.resident = max(sizes) >= SMALL, few_resident(self.needs, program.config.threads, gpu)
        if out.wide and gpu.dialect == "wgsl":
            raise UnsupportedError(f"WebGPU counts positions in 32 bits, which is too few for {max(sizes):,}")

    def name(self, key: Buffer | str | int) -> str:
        if isinstance(key, Buffer):
            return self.names.buffers[key]
        return f"arg{key}" if isinstance(key, int) else key

    def function(self, name: str, slots: Mapping[Buffer, int]) -> Function:
        out, kernel, threads = self.out, self.kernel, self.program.config.threads
        groups = _turns(kernel.parallel)
        with out.kernel(name, list(self.group.pointers.values()), threads, groups):
            for buffer, array in self.group.registers.items():
                out.array(array, buffer.dtype, prod(len(x.offsets) for _, x in self.program.registers[buffer]))
            with self.turn(kernel.parallel, "task", {}) as spans:
                self.body(kernel.inside, spans)
        out.line("")
        launch = Launch(
            threads,
            self.shared.nbytes,
            tuple(map(_nbytes, self.far.values())),
            tuple(key in kernel.written for key in self.far),
            any(isinstance(x, Apply) and x.fn in FAULTS for block in self.blocks for x in block.values),
            tuple(self.bundle.values()),
            self.needs.registers,
            self.cycles,
        )
        args = tuple(slots[key] if isinstance(key, Buffer) else key for key in self.far)
        copies, digits = copied_slots(kernel) is not None, tuple(counter.size for *_, counter in grid(kernel))
        return Function(
            name, args, groups, kernel.once, launch, copies, digits, tuple(dict.fromkeys(self.footprints()))
        )

    def footprints(self) -> Iterator[Footprint]:
        numbers = {key: number for number, key in enumerate(self.far)}
        for block in self.blocks:
            for memory in (x for x in block.memories if storage(x) in numbers):
                home, known = (
                    global_allocation(memory),
                    isinstance(memory, Load) or (isinstance(memory, Buffer) and not memory.nest),
                )
                address, writes = home.address if known else None, memory is block.target
                yield footprint(
                    self.kernel, numbers[storage(memory)], writes, address, home.length, home.stored.itemsize
                )

    @contextmanager
    def turn(self, loops: Sequence[For], number: str, outer: Spans) -> Iterator[Spans]:
        """The tiles of one turn of some loops, which are counted as one. An empty or masked tile is skipped."""
        out, spans, later = self.out, dict(outer), _turns(loops)

        def least(name: str, left: str, size: int) -> None:
            out.declare(name, None, f"min_{'i64' if out.wide else 'i32'}({left}, {size})")

        with ExitStack() as braces:
            for loop, axis, size, counter in [(x, *each) for x in loops for each in counters(x.nest)]:
                first, later, span = later == _turns(loops), later // counter.size, spans.get(axis) or Span.whole(axis)
                digit = number if later == 1 else f"{number} / {later}"
                out.declare(counter.name, None, digit if first else f"{digit} % {counter.size}")
                braces.enter_context(out.when(f"{size} * {counter} < {span.length}" if len(span.lengths) > 1 else TRUE))
                spans[axis] = span.narrowed(len(loop.nest) - 1, size, counter, least)
            needed = [x for loop in loops for x in loop.needed if max(x.hi, -x.lo, abs(x.offset)) < SMALL // 2]
            braces.enter_context(out.when(both(*(f"{largest(index, spans, spell)} >= 0" for index in needed))))
            yield spans

    def body(self, body: Sequence[Statement], spans: Spans) -> None:
        for statement in body:
            if isinstance(statement, Block):
                self.block(statement, spans)
            elif copies := [x for x in statement.body if isinstance(x, Block) and x in self.program.ahead]:
                self.pipeline(statement, copies, spans)
            else:
                counter = self.out.name("turn")
                with (
                    self.out.loop(counter, f"{counter} < {_turns([statement])}"),
                    self.turn([statement], counter, spans) as inner,
                ):
                    self.body(statement.body, inner)

    def pipeline(self, loop: For, copies: Sequence[Block], spans: Spans) -> None:
        """A loop whose stages are filled some turns ahead. A loop before it starts the first copies."""
        out, ahead, turns = self.out, self.program.config.stages - 1, _turns([loop])
        first, current = Var(out.name("turn"), 0, ahead), Var(out.name("turn"), 0, turns)
        later = Var(out.name("turn"), 0, turns + ahead)

        def run(statements: Sequence[Statement], number: Var) -> None:
            stages = [x.target for x in copies if isinstance(x.target, Buffer)]
            self.group.copy.update(dict.fromkeys(stages, number.index % (ahead + 1)))
            with self.turn([loop], number.name, spans) as inner:
                self.body(statements, inner)

        def start(number: Var) -> None:
            with out.when(f"{number} < {turns}"):
                run(copies, number)
            out.line("commit_copies();")

        out.barrier()  # An earlier loop, or this one in an outer loop's last turn, may still be reading the stages.
        with out.loop(first.name, f"{first} < {ahead}"):
            start(first)
        with out.loop(current.name, f"{current} < {turns}"):
            # After this, the oldest copy has arrived for all, and nobody reads the one that is filled next.
            out.line(f"wait_copies<{ahead - 1}>();")
            out.barrier()
            out.declare(later.name, None, f"{current} + {ahead}")
            start(later)
            run([x for x in loop.body if x not in copies], current)

    def block(self, block: Block, spans: Spans) -> None:
        if block in self.waits:
            self.out.barrier()
        self.out.line(f"// {describe_block(block, self.names)}")
        with self.out.braces():
            emit_block(self.group, block, spans)


def _turns(loops: Sequence[For]) -> int:
    return prod(counter.size for loop in loops for *_, counter in counters(loop.nest))


def _bundle(far: dict[Buffer | int, Allocation], bindings: int) -> dict[Buffer | int, int]:
    """The offsets of the smallest tensors in one binding, if there are too many for one each. They move to the end."""
    offsets: dict[Buffer | int, int] = {}
    if len(far) >= bindings:
        end = 0
        for key in sorted(far, key=lambda key: _nbytes(far[key]))[: len(far) - bindings + 2]:
            far[key], offsets[key] = far.pop(key), end
            end += -(-_nbytes(far[key]) // _ALIGNMENT) * _ALIGNMENT
    return offsets
