"""Prints a GPU tile program as source, and describes each kernel's launch. search/backends.py calls `generate`.

The loops over tiles and the barriers are printed here, and the blocks by blocks.py.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from math import prod

from satura.codegen.footprints import footprint, grid
from satura.codegen.gpu.blocks import emit_block
from satura.codegen.gpu.cpp import Cuda, Metal
from satura.codegen.gpu.dialect import TRUE, Dialect, LaunchShape, Pointer, all_of
from satura.codegen.gpu.threads import Group, spell
from satura.codegen.gpu.wgsl import Wgsl
from satura.codegen.loops import Span, counters, max_in_tile
from satura.codegen.source import FAULTS, Footprint, Function, Launch, Source
from satura.errors import UnsupportedError
from satura.ir.index import Var
from satura.ir.tiles.gpu.memory import global_allocation
from satura.ir.tiles.gpu.program import INT32_LIMIT, GpuProgram, KernelSchedule
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.printing import Names, describe_block
from satura.ir.tiles.program import Block, For, Kernel, Statement, blocks, copied_slots, storage
from satura.ir.values.nodes import Apply, Load
from satura.targets.device import Gpu

DIALECTS: dict[str, type[Dialect]] = {"cuda": Cuda, "metal": Metal, "wgsl": Wgsl}

Spans = Mapping[Var, Span]


def generate(program: GpuProgram, arguments: int, gpu: Gpu) -> Source:
    """The source for a program whose region has this many inputs and outputs. It goes after the dialect's prelude."""
    longest = max((schedule.longest for schedule in program.schedules), default=0)
    if longest >= INT32_LIMIT and gpu.dialect == "wgsl":
        raise UnsupportedError(f"WebGPU counts positions in 32 bits, which is too few for {longest:,}")
    out = DIALECTS[gpu.dialect]()
    names = emit_kernels(out, program)
    top = [buffer for buffer in Names(program.kernels).buffers if not buffer.is_local]
    slots = {buffer: arguments + number for number, buffer in enumerate(top)}
    functions = tuple(_function(program, number, name, slots) for number, name in enumerate(names))
    return Source("\n".join(out.lines), functions, tuple((global_allocation(x).nbytes, x.fixed) for x in top), 0)


def emit_kernels(out: Dialect, program: GpuProgram) -> list[str]:
    """Print every kernel through a dialect, and return their names."""
    buffers, names = Names(program.kernels), [f"kernel{number}" for number in range(len(program.kernels))]
    for number, name in enumerate(names):
        _Kernel(out, program, number, buffers).emit(name)
    return names


def _function(program: GpuProgram, number: int, name: str, slots: Mapping[Buffer, int]) -> Function:
    """What the plan and the runtime need to know of a kernel."""
    kernel, schedule = program.kernels[number], program.schedules[number]
    launch = Launch(
        program.config.threads,
        schedule.shared_bytes,
        tuple(x.nbytes for x in schedule.arguments.values()),
        tuple(key in kernel.written for key in schedule.arguments),
        any(isinstance(x, Apply) and x.fn in FAULTS for block in blocks(kernel.body) for x in block.values),
        tuple(schedule.bundle.values()),
        schedule.resources.registers,
        round(schedule.resources.lone_cycles),
    )
    args = tuple(slots[key] if isinstance(key, Buffer) else key for key in schedule.arguments)
    copies, digits = copied_slots(kernel) is not None, tuple(counter.size for *_, counter in grid(kernel))
    footprints = tuple(dict.fromkeys(_footprints(kernel, schedule)))
    return Function(name, args, _turns(kernel.parallel), kernel.once, launch, copies, digits, footprints)


def _footprints(kernel: Kernel, schedule: KernelSchedule) -> Iterator[Footprint]:
    numbers = {key: number for number, key in enumerate(schedule.arguments)}
    for block in blocks(kernel.body):
        for memory in (x for x in block.memories if storage(x) in numbers):
            stored, address, length, _ = global_allocation(memory)
            known = isinstance(memory, Load) or (isinstance(memory, Buffer) and not memory.nest)
            arg, writes = numbers[storage(memory)], memory is block.target
            yield footprint(kernel, arg, writes, address if known else None, length, stored.itemsize)


class _Kernel:
    def __init__(self, out: Dialect, program: GpuProgram, number: int, names: Names) -> None:
        kernel, schedule = program.kernels[number], program.schedules[number]
        self.out, self.program, self.kernel, self.schedule, self.names = out, program, kernel, schedule, names
        pointers: dict[Buffer | str | int, Pointer] = {}
        for key, x in schedule.arguments.items():
            name = names.buffers[key] if isinstance(key, Buffer) else f"arg{key}"
            pointers[key] = Pointer(name, x.stored, False, key in kernel.written, offset=schedule.bundle.get(key))
        for array, (stored, length, offset) in schedule.shared.items():
            name = names.buffers[array] if isinstance(array, Buffer) else array
            pointers[array] = Pointer(name, stored, True, True, length, offset)
        memories = (x for block in blocks(kernel.body) for x in block.memories)
        registers = {x: names.buffers[x] for x in memories if isinstance(x, Buffer) and x in program.registers}
        self.group = Group(out, program, schedule, pointers, registers)

    def emit(self, name: str) -> None:
        out, kernel, pointers = self.out, self.kernel, list(self.group.pointers.values())
        out.wide = self.schedule.longest >= INT32_LIMIT
        shape = LaunchShape(_turns(kernel.parallel), self.program.config.threads, self.schedule.least_resident)
        with out.kernel(name, pointers, shape):
            for buffer, array in self.group.registers.items():
                out.array(array, buffer.dtype, prod(len(x.offsets) for _, x in self.program.registers[buffer]))
            with self.turn(kernel.parallel, "task", {}) as spans:
                self.body(kernel.inside, spans)
        out.line("")

    @contextmanager
    def turn(self, loops: Sequence[For], number: str, outer: Spans) -> Iterator[Spans]:
        """Give the tiles of turn `number` of some loops, flattened into one. An empty or masked tile is skipped."""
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
            needed = [x for loop in loops for x in loop.needed if max(x.hi, -x.lo, abs(x.offset)) < INT32_LIMIT // 2]
            braces.enter_context(out.when(all_of(*(f"{max_in_tile(index, spans, spell)} >= 0" for index in needed))))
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
        """A software-pipelined loop: its stages are filled some turns ahead, and a prologue starts the first copies."""
        out, ahead, turns = self.out, self.program.config.stages - 1, _turns([loop])
        first, current = Var(out.name("turn"), 0, ahead), Var(out.name("turn"), 0, turns)
        later = Var(out.name("turn"), 0, turns + ahead)

        def run(statements: Sequence[Statement], number: Var) -> None:
            stages = [x.target for x in copies if isinstance(x.target, Buffer)]
            self.group.stage_in_use.update(dict.fromkeys(stages, number.index % (ahead + 1)))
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
            # After this wait the oldest copy has arrived for all threads, and none reads the stage that is filled next.
            out.line(f"wait_copies<{ahead - 1}>();")
            out.barrier()
            out.declare(later.name, None, f"{current} + {ahead}")
            start(later)
            run([x for x in loop.body if x not in copies], current)

    def block(self, block: Block, spans: Spans) -> None:
        if block in self.schedule.barriers:
            self.out.barrier()
        self.out.line(f"// {describe_block(block, self.names)}")
        with self.out.braces():
            emit_block(self.group, block, spans)


def _turns(loops: Sequence[For]) -> int:
    return prod(counter.size for loop in loops for *_, counter in counters(loop.nest))
