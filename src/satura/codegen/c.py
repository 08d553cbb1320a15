"""A tile program as a C file, with one function for each kernel."""

from collections.abc import Sequence
from contextlib import ExitStack
from math import prod

from satura.codegen.blocks import emit_block
from satura.codegen.expressions import Scope
from satura.codegen.source import Function, Source
from satura.codegen.tiles import Span, counters, largest
from satura.codegen.writer import Writer, c_index
from satura.cost.prefetch import streams
from satura.ir.dtypes import DType
from satura.ir.index import Var
from satura.rewrite.values import Load
from satura.schedule.printing import Names, describe_block
from satura.schedule.program import Block, For, Kernel, Program, Statement, behind, blocks, nbytes
from satura.schedule.terms import Buffer

_ALIGNMENT = 64


def generate(program: Program, arguments: int) -> Source:
    """The C for a program whose region has this many inputs and outputs."""
    out, names = Writer(), Names(program.kernels)
    out.line(f"#define LANES {program.lanes}")
    out.line('#include "vector.h"')
    top = [buffer for buffer in names.buffers if not buffer.is_local]
    slots = {buffer: arguments + number for number, buffer in enumerate(top)}
    functions, scratch = [], 0
    for number, kernel in enumerate(program.kernels):
        writer = _Kernel(out, program, names)
        functions.append(writer.function(f"kernel{number}", kernel, slots))
        scratch = max(scratch, writer.scratch)
    buffers = tuple((nbytes(program, buffer), buffer.fixed) for buffer in top)
    return Source("\n".join(out.lines) + "\n", tuple(functions), buffers, scratch)


class _Kernel:
    def __init__(self, out: Writer, program: Program, names: Names) -> None:
        self.out, self.program, self.names = out, program, names
        self.scratch = 0

    def pointer(self, memory: Buffer | int) -> str:
        return f"arg{memory}" if isinstance(memory, int) else self.names.buffers[memory]

    def function(self, name: str, kernel: Kernel, slots: dict[Buffer, int]) -> Function:
        out = self.out
        out.line("")
        with out.braces(f"int {name}(void *const *args, char *scratch, int64_t task)"):
            args = self.declare(kernel, slots)
            out.line("int faults = 0;")
            spans: dict[Var, Span] = {}
            digits = [(loop, *each) for loop in kernel.parallel for each in counters(loop.nest)]
            tasks = later = prod(counter.size for *_, counter in digits)
            for loop, axis, size, counter in digits:
                later //= counter.size
                span = spans.get(axis) or Span.whole(axis)
                out.line(f"const int64_t {counter} = task / {later} % {counter.size};")
                if len(span.lengths) > 1:
                    out.line(f"if ({size} * {counter} >= {span.length}) return 0;")
                spans[axis] = span.narrowed(len(loop.nest) - 1, size, counter, self.least)
            self.body(kernel.inside, spans)
            out.line("return faults;")
        return Function(name, args, tasks, kernel.once)

    def declare(self, kernel: Kernel, slots: dict[Buffer, int]) -> tuple[int, ...]:
        """A pointer for each memory that the kernel touches. Buffers inside loops live in the thread's scratch."""
        types: dict[Buffer | int, DType] = {}
        for memory in (memory for block in blocks(kernel.body) for memory in block.memories):
            base = behind(memory)
            types |= {base.slot: base.stored} if isinstance(base, Load) else {base: base.dtype}
        args: list[int] = []
        for key, dtype in types.items():
            if isinstance(key, Buffer) and key.is_local:
                where = f"(void *)(scratch + {self.scratch})"
                self.scratch += -(-nbytes(self.program, key) // _ALIGNMENT) * _ALIGNMENT
            else:
                where = f"args[{len(args)}]"
                args.append(slots[key] if isinstance(key, Buffer) else key)
            self.out.line(f"{dtype.value}_t *const {self.pointer(key)} = {where};")
        return tuple(args)

    def least(self, name: str, left: str, size: int) -> None:
        self.out.line(f"const int64_t {name} = {left} < {size} ? {left} : {size};")

    def body(self, body: Sequence[Statement], spans: dict[Var, Span]) -> None:
        ahead = streams(body, self.program)
        for statement in body:
            if isinstance(statement, For):
                self.loop(statement, dict(spans))
            else:
                self.block(statement, spans, ahead.get(statement, ()))

    def loop(self, loop: For, spans: dict[Var, Span]) -> None:
        with ExitStack() as braces:
            for axis, size, counter in counters(loop.nest):
                span = spans.get(axis) or Span.whole(axis)
                head = f"for (int64_t {counter} = 0; {size} * {counter} < {span.length}; {counter}++)"
                braces.enter_context(self.out.braces(head))
                spans[axis] = span.narrowed(len(loop.nest) - 1, size, counter, self.least)
            if loop.needed:
                tests = " && ".join(f"{largest(index, spans, c_index)} >= 0" for index in loop.needed)
                braces.enter_context(self.out.braces(f"if ({tests})"))
            self.body(loop.body, spans)

    def block(self, block: Block, spans: dict[Var, Span], ahead: Sequence[tuple[Load, int]]) -> None:
        whole = {axis: Span.whole(axis) for axis in (*block.axes, *block.fold_axes)}
        self.out.line(f"// {describe_block(block, self.names)}")
        with self.out.braces():
            emit_block(
                Scope(self.out, self.program, self.pointer, self.program.tilings[block], whole | spans), block, ahead
            )
