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
from satura.codegen.gpu.warpgroups import settled
from satura.codegen.gpu.wgsl import Wgsl
from satura.codegen.loops import Span, counters, max_in_tile
from satura.codegen.source import FAULTS, Footprint, Function, Launch, Source
from satura.codegen.writer import c_size
from satura.errors import UnsupportedError
from satura.ir.index import Index, Var
from satura.ir.sizes import symbols_in
from satura.ir.tiles.gpu.memory import global_allocation
from satura.ir.tiles.gpu.program import INT32_LIMIT, GpuProgram, KernelSchedule
from satura.ir.tiles.gpu.warpgroups import TensorMap, bulk_copy
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.printing import Names, describe_block
from satura.ir.tiles.program import (
    Block,
    For,
    Kernel,
    MemoryRef,
    Statement,
    blocks,
    copied_slots,
    frozen_tensors,
    storage,
)
from satura.ir.values.nodes import Apply, Load
from satura.targets.device import Gpu

DIALECTS: dict[str, type[Dialect]] = {"cuda": Cuda, "metal": Metal, "wgsl": Wgsl}

Spans = Mapping[Var, Span]


def generate(program: GpuProgram, arguments: int, gpu: Gpu) -> Source:
    """The source for a program whose region has this many inputs and outputs. It goes after the dialect's prelude."""
    if gpu.dialect == "wgsl" and any(schedule.wide for schedule in program.schedules):
        raise UnsupportedError(f"WebGPU counts positions in 32 bits, which is too few for {INT32_LIMIT:,} or more")
    out = DIALECTS[gpu.dialect]()
    if gpu.dialect == "wgsl" and gpu.shuffles:
        out.line(f"const_assert SHUFFLE_BITS >= {gpu.shuffle_bits};  // Otherwise, compile again for this adapter.")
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
        overlaps=schedule.overlaps,
        symbols=tuple(symbol.number for symbol in schedule.symbols),
        guards=schedule.guards,
        warpgroups=program.uses_warpgroups,
        maps=tuple(_tensor_map(copy, program, schedule) for copy in program.arrivals(kernel)),
    )
    args = tuple(slots[key] if isinstance(key, Buffer) else key for key in schedule.arguments)
    copies, digits = copied_slots(kernel) is not None, tuple(counter.length for *_, counter in grid(kernel))
    digits = () if symbols_in(*digits) else digits
    footprints = tuple(dict.fromkeys(_footprints(kernel, schedule)))
    return Function(name, args, _turns(kernel.parallel), kernel.once, launch, copies, digits, footprints)


def _tensor_map(copy: Block, program: GpuProgram, schedule: KernelSchedule) -> tuple[int, TensorMap]:
    assert isinstance(copy.target, Buffer)
    found = bulk_copy(copy, program.shared[copy.target])
    assert found
    return list(schedule.arguments).index(storage(copy.memories[0])), found[0]


def _footprints(kernel: Kernel, schedule: KernelSchedule) -> Iterator[Footprint]:
    numbers = {key: number for number, key in enumerate(schedule.arguments)}
    for block in blocks(kernel.body):
        for memory in (x for x in block.memories if storage(x) in numbers):
            stored, address, length, *_ = global_allocation(memory)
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
            written, offset = key in kernel.written, schedule.bundle.get(key)
            pointers[key] = Pointer(name, x.stored, False, written, offset=offset, fixed=key in frozen_tensors(kernel))
        for array, (stored, length, offset) in schedule.shared.items():
            name = names.buffers[array] if isinstance(array, Buffer) else array
            pointers[array] = Pointer(name, stored, True, True, length, offset)
        memories = (x for block in blocks(kernel.body) for x in block.memories)
        registers = {x: names.buffers[x] for x in memories if isinstance(x, Buffer) and x in program.registers}
        self.group, self.arrivals = Group(out, program, schedule, pointers, registers), program.arrivals(kernel)

    def emit(self, name: str) -> None:
        out, kernel, pointers = self.out, self.kernel, list(self.group.pointers.values())
        out.wide = self.schedule.wide
        config, maps = self.program.config, len(self.arrivals) if self.program.uses_warpgroups else None
        overlaps = self.schedule.overlaps and out.launches_alone
        shape = LaunchShape(
            _turns(kernel.parallel), config.threads, self.schedule.least_resident, maps, overlaps, self.schedule.symbols
        )
        with out.kernel(name, pointers, shape):
            for buffer, array in self.group.registers.items():
                out.array(array, buffer.dtype, self.held(buffer))
            for array in dict.fromkeys(self.arrivals.values()):
                out.line(f"unsigned {array}_phases = 0;")
                out.line(f"if (tid == 0) open_barriers({array}, {config.stages});")
            for number in range(len(self.arrivals)):
                out.line(f"if (tid == 0) prefetch_map(map{number});")
            if overlaps:
                self.await_earlier_kernel()
            with self.turn(kernel.parallel, self.task_in_order(), {}) as spans:
                self.body(kernel.inside, spans)
        out.line("")

    def task_in_order(self) -> str:
        """The task of this group. A megakernel's waits rest on the plain order."""
        if not (heavy := self.schedule.heavy_first) or not self.out.launches_alone:
            return "task"
        digits = [(axis, counter.length) for loop in self.kernel.parallel for axis, _, counter in counters(loop.nest)]
        at, last = (
            [axis for axis, _ in digits].index(heavy.axis),
            f"({c_size(_turns(self.kernel.parallel) - 1)} - task)",
        )
        outer, own, inner = (
            c_size(prod(n for _, n in x)) for x in (digits[:at], digits[at : at + 1], digits[at + 1 :])
        )
        moved = f"({last} / {inner} % {outer} * {own} + {last} / {inner} / {outer}) * {inner} + {last} % {inner}"
        self.out.declare("ordered", None, moved if heavy.outermost else last)
        return "ordered"

    def await_earlier_kernel(self) -> None:
        """Weights do not depend on that kernel, so each group has its share of their bytes brought to L2 meanwhile."""
        groups = c_size(_turns(self.kernel.parallel))
        for key, nbytes in self.schedule.early_weights.items():
            self.out.line(f"if (tid == 0) prefetch_share({self.group.pointers[key].name}, {nbytes}, task, {groups});")
        self.out.line("await_earlier_kernel();")

    @contextmanager
    def turn(self, loops: Sequence[For], number: str, outer: Spans, masks: bool = True) -> Iterator[Spans]:
        """Give the tiles of turn `number` of some loops, flattened into one. An empty or masked tile is skipped."""
        out, spans = self.out, dict(outer)
        digits = [(loop, *each) for loop in loops for each in counters(loop.nest)]

        def least(name: str, left: str, size: int) -> None:
            out.declare(name, None, f"min_{'i64' if out.wide else 'i32'}({left}, {size})")

        with ExitStack() as braces:
            for at, (loop, axis, size, counter) in enumerate(digits):
                later, span = prod(x.length for *_, x in digits[at + 1 :]), spans.get(axis) or Span.whole(axis)
                digit = number if later == 1 else f"{number} / {c_size(later)}"
                out.declare(counter.name, None, f"{digit} % {c_size(counter.length)}" if at else digit)
                braces.enter_context(
                    out.when(f"{size} * {counter} < {span.length}" if len(span.lengths) != 1 else TRUE)
                )
                spans[axis] = span.narrowed(len(loop.nest) - 1, size, counter, least)
            needed = [x for loop in loops if masks for x in _needed(loop)]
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
                    self.out.loop(counter, f"{counter} < {c_size(_turns([statement]))}"),
                    self.turn([statement], counter, spans) as inner,
                ):
                    self.body(statement.body, inner)

    def pipeline(self, loop: For, copies: Sequence[Block], spans: Spans) -> None:
        """A software-pipelined loop: its stages are filled some turns ahead, and a prologue starts the first copies."""
        out, program, turns = self.out, self.program, _turns([loop])
        ahead, stages = program.lead(copies[0]), program.config.stages
        first, current = Var(out.name("turn"), 0, ahead), Var(out.name("turn"), 0, turns)
        later = Var(out.name("turn"), 0, turns + ahead)
        skipped, end = self.unmasked_turns(loop, spans)
        bulk, plain = ([x for x in copies if (x in program.bulk) == wanted] for wanted in (True, False))
        arrivals, rest = self.arrivals[bulk[0]] if bulk else "", [x for x in loop.body if x not in copies]
        lagging = [x.target for x in rest if isinstance(x, Block) and x in program.lagging]

        def run(statements: Sequence[Statement], number: Var) -> None:
            targets = [x.target for x in copies if isinstance(x.target, Buffer)]
            self.group.stage_in_use.update(dict.fromkeys(targets, number.index % stages))
            each = f"({skipped} + {number})" if skipped else number.name
            with self.turn([loop], each, spans, masks=not skipped) as inner:
                self.body(statements, inner)

        def start(number: Var) -> None:
            if bulk:
                barrier = f"{arrivals} + {number} % {stages}"
                self.group.bulk.update({x: (list(self.arrivals).index(x), barrier) for x in bulk})
                with out.when(f"tid == 0 && {number} < {end}"):
                    run(bulk, number)
                    out.line(f"commit_bulk_copies({barrier});")
            if plain:
                with out.when(f"{number} < {end}"):
                    run(plain, number)
                out.line("commit_copies();")

        if bulk:
            out.line("publish_shared();")  # The copy engine is to write after whatever threads have written there.
        out.barrier()  # An earlier loop, or this one in an outer loop's last turn, may still be reading the stages.
        with out.loop(first.name, f"{first} < {ahead}"):
            start(first)
        self.settle(lagging)
        if lagging:
            out.line("#pragma unroll 1")  # Unrolling gains nothing here, and hides a misplaced read from the assembler.
        with out.loop(current.name, f"{current} < {end}"):
            # After these waits the oldest copies have arrived for all threads, and none reads what is filled next.
            if plain:
                out.line(f"wait_copies<{ahead - 1}>();")
                self.publish(plain)
            out.barrier()
            out.declare(later.name, None, f"{current} + {ahead}")
            start(later)
            if bulk:
                out.line(f"wait_bulk_copies({arrivals}, {current} % {stages}, {arrivals}_phases);")
            run(rest, current)
            if lagging:
                out.line("commit_products();")
                out.line("await_products<1>();")
        if lagging:
            out.line("await_last_products();")
            self.settle(lagging)

    def unmasked_turns(self, loop: For, spans: Spans) -> tuple[str, str]:
        """The first turn that no mask skips, and how many follow. The first is empty if each turn has to be tested."""
        out, digits, needed = self.out, counters(loop.nest), _needed(loop)
        if len(digits) != 1 or not needed or any(symbols_in(x.stride(digits[0][0]) or 0) for x in needed):
            return "", c_size(_turns([loop]))
        [(axis, size, counter)] = digits
        whole = Span((spans.get(axis) or Span.whole(axis)).offsets, str(size), frozenset([size]))
        first, end, kind = "0", c_size(counter.length), "i64" if out.wide else "i32"
        for index in needed:
            top, step = max_in_tile(index, {**spans, axis: whole}, spell), (index.stride(axis) or 0) * size
            if step > 0:
                first = f"max_{kind}({first}, -floor_div({top}, {step}))"
            else:
                end = f"min_{kind}({end}, {f'floor_div({top}, {-step}) + 1' if step else f'{top} < 0 ? 0 : {end}'})"
        names = out.name("first"), out.name("count")
        out.declare(names[0], None, first)
        out.declare(names[1], None, f"{end} - {names[0]}")
        return names

    def settle(self, buffers: Sequence[MemoryRef]) -> None:
        for buffer in buffers:
            assert isinstance(buffer, Buffer)
            self.out.line(settled([f"{self.group.registers[buffer]}[{at}]" for at in range(self.held(buffer))]))

    def held(self, buffer: Buffer) -> int:
        return prod(len(along.offsets) for _, along in self.program.registers[buffer])

    def publish(self, writers: Sequence[Block]) -> None:
        """A warpgroup's instructions read shared memory by another path, which sees no store before a fence."""
        if any((alloc := self.program.allocation(x.target)) and alloc.swizzle for x in writers):
            self.out.line("publish_shared();")

    def block(self, block: Block, spans: Spans) -> None:
        if block in self.schedule.barriers:
            self.out.barrier()
        self.out.line(f"// {describe_block(block, self.names)}")
        with self.out.braces():
            emit_block(self.group, block, spans)
        self.publish([] if block in self.program.ahead else [block])


def _needed(loop: For) -> list[Index]:
    """The conditions of a loop's masks, but for those that a position's type may not hold."""
    return [x for x in loop.needed if x.symbols or max(x.hi, -x.lo, abs(x.offset)) < INT32_LIMIT // 2]


def _turns(loops: Sequence[For]) -> int:
    return prod(counter.length for loop in loops for *_, counter in counters(loop.nest))
