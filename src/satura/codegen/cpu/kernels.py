"""Prints a CPU program as a C file with one function for each kernel. `search/backends.py` calls it."""

from collections.abc import Mapping
from contextlib import ExitStack
from math import prod

from satura.codegen.cpu.blocks import emit_block
from satura.codegen.cpu.expressions import INNERMOST, Scope
from satura.codegen.cpu.fetches import Cursor, open_cursor
from satura.codegen.cpu.matrices import SHAPE
from satura.codegen.cpu.predefined import Ops
from satura.codegen.cpu.prelude import prelude
from satura.codegen.cpu.rolling import open_rolling_loop
from satura.codegen.footprints import footprint
from satura.codegen.loops import Span, counters, max_in_tile, span_of
from satura.codegen.source import SIZES, Footprint, Function, Source
from satura.codegen.writer import Writer, c_index, c_size
from satura.ir.dtypes import DType
from satura.ir.functions import ORDERINGS
from satura.ir.index import Index, Var
from satura.ir.sizes import at_most, symbols_in
from satura.ir.tiles.extents import symbols_used
from satura.ir.tiles.nests import Buffer, rolled_axes
from satura.ir.tiles.printing import Names, describe_block
from satura.ir.tiles.program import (
    Block,
    Body,
    CpuProgram,
    For,
    Kernel,
    base_of,
    blocks,
    copied_slots,
    nbytes,
)
from satura.ir.tiles.sliding import shifted_reads
from satura.ir.values.nodes import Load, Predefined

_ALIGNMENT = 64


def generate(program: CpuProgram, arguments: int) -> Source:
    """The C for a program whose inner loops are decided. Its region has `arguments` inputs and outputs."""
    out, names = Writer(), Names(program.kernels)
    sites = [x.expression.site for x in program.tilings if isinstance(x.expression, Predefined)]
    ops = Ops([site.op for site in sites])
    out.lines += ops.declarations()
    top = [buffer for buffer in names.buffers if not buffer.is_local]
    slots = {buffer: arguments + number for number, buffer in enumerate(top)}
    functions, scratches = [], []
    for number, kernel in enumerate(program.kernels):
        printer = _KernelPrinter(out, program, names, ops)
        functions.append(printer.function(f"kernel{number}", kernel, slots))
        scratches.append(printer.scratch)
    scratch = sum(scratches) if symbols_in(*scratches) else max(scratches)
    buffers = tuple((nbytes(program, buffer), buffer.fixed) for buffer in top)
    has_users_code = any(getattr(site.covered[-1], "fn", None) not in ORDERINGS for site in sites)
    code = "\n".join([*out.lines, *ops.definitions()]) + "\n"
    return Source(prelude(program.lanes, code, has_users_code) + code, tuple(functions), buffers, scratch)


class _KernelPrinter:
    def __init__(self, out: Writer, program: CpuProgram, names: Names, ops: Ops) -> None:
        self.out, self.program, self.names, self.ops = out, program, names, ops
        self.scratch = 0
        self.offsets: dict[Buffer, int] = {}
        self.types: dict[Buffer | int, DType] = {}
        self.cursors: dict[Block, list[Cursor]] = {}  # those that the loops around each block have opened
        self.started: dict[Var, str] = {}  # for each axis that a loop rolls, the test whether its tiles have begun

    def pointer(self, memory: Buffer | int, dtype: DType | None = None) -> str:
        """An argument of bytes may be read as words too."""
        name = f"arg{memory}" if isinstance(memory, int) else self.names.buffers[memory]
        return f"(({dtype.value}_t *){name})" if dtype and dtype is not self.types[memory] else name

    def function(self, name: str, kernel: Kernel, slots: dict[Buffer, int]) -> Function:
        out = self.out
        out.line("")
        with out.braces(f"int {name}(void *const *args, char *scratch, int64_t task)"):
            args = self.declare(kernel, slots)
            out.line("int faults = 0;")
            has_matrices = any(self.program.tilings[block].matrix for block in blocks(kernel.body))
            if has_matrices:
                out.line(f"int {SHAPE} = 0;")
            spans: dict[Var, Span] = {}
            digits = [(loop, *each) for loop in kernel.parallel for each in counters(loop.nest)]
            counts = [counter.length for *_, counter in digits]
            for at, (loop, axis, size, counter) in enumerate(digits):
                span = spans.get(axis) or Span.whole(axis)
                out.line(f"const int64_t {counter} = task / {c_size(prod(counts[at + 1 :]))} % {c_size(counts[at])};")
                if len(span.lengths) != 1:
                    out.line(f"if ({size} * {counter} >= {span.length}) return 0;")
                spans[axis] = span.narrowed(len(loop.nest) - 1, size, counter, self.out.least)
            if kernel.parallel and kernel.parallel[-1] in self.program.fetches:
                self.fetch(kernel.parallel[-1], spans, self.next_task([counter for *_, counter in digits]))
            self.body(kernel.inside, spans)
            if not self.program.streamed.isdisjoint(blocks(kernel.body)):
                out.line("END_OF_STREAMS;")
            if has_matrices:
                out.line(f"release_matrices({SHAPE});")
            out.line("return faults;")
        grid, footprints = () if symbols_in(*counts) else tuple(counts), self.footprints(kernel, slots, args)
        return Function(name, args, prod(counts), kernel.once, None, copied_slots(kernel) is not None, grid, footprints)

    def next_task(self, digits: list[Var]) -> dict[Var, Index]:
        later = {x: Var(f"next_{x}", 0, x.hi) for x in digits}
        for at, digit in enumerate(digits):
            inner = c_size(prod(x.length for x in digits[at + 1 :]))
            self.out.line(f"const int64_t {later[digit]} = (task + 1) / {inner} % {c_size(digit.length)};")
        return {digit: x.index for digit, x in later.items()}

    def fetch(self, loop: For, spans: dict[Var, Span], later: Mapping[Var, Index]) -> None:
        hosts, fetches = self.program.fetches[loop]
        for each in fetches.tiles:
            if isinstance(x := each.memory, Load):
                pointer, address = self.pointer(x.slot, x.stored), x.address
            else:
                pointer, address = self.pointer(x), self.program.address(x)[0]
            cursor = open_cursor(self.out, each, pointer, address, spans, later)._replace(period=fetches.period)
            self.cursors = self.cursors | {host: [*self.cursors.get(host, ()), cursor] for host in hosts}

    def footprints(self, kernel: Kernel, slots: dict[Buffer, int], args: tuple[int, ...]) -> tuple[Footprint, ...]:
        found = []
        for block in blocks(kernel.body):
            for memory in block.memories:
                base, writes = base_of(memory), memory is block.target
                if isinstance(base, Load):
                    slot, size, address = base.slot, base.size, base.address if memory is base else None
                elif base.is_local:
                    continue
                else:
                    slot, size = slots[base], nbytes(self.program, base) // base.stored.itemsize
                    address = None if base.nest else self.program.address(base)[0]
                found.append(footprint(kernel, args.index(slot), writes, address, size, base.stored.itemsize))
        return tuple(dict.fromkeys(found))

    def declare(self, kernel: Kernel, slots: dict[Buffer, int]) -> tuple[int, ...]:
        """A pointer for each memory that the kernel touches. Buffers inside loops live in the thread's scratch."""
        types = self.types
        for memory in (memory for block in blocks(kernel.body) for memory in block.memories):
            base = base_of(memory)
            types[base.slot if isinstance(base, Load) else base] = base.stored
        args: list[int] = []
        symbols, tensors = symbols_used(kernel), sum(not (isinstance(key, Buffer) and key.is_local) for key in types)
        for symbol in sorted(symbols, key=repr):
            self.out.line(f"const int64_t {symbol} = ((const int64_t *)args[{tensors}])[{symbol.number}];")
        for key, dtype in types.items():
            if isinstance(key, Buffer) and key.is_local:
                where = f"(void *)(scratch + {c_size(self.place(key))})"
            else:
                where = f"args[{len(args)}]"
                args.append(slots[key] if isinstance(key, Buffer) else key)
            self.out.line(f"{dtype.value}_t *const {self.pointer(key)} = {where};")
        return (*args, SIZES) if symbols else tuple(args)

    def place(self, buffer: Buffer) -> int:
        """Its offset in the scratch, with room for the largest buffer that shares its memory."""
        owners = self.program.scratch_owners
        if (owner := owners.get(buffer, buffer)) not in self.offsets:
            size = max(nbytes(self.program, x) for x in (owner, *(x for x in owners if owners[x] is owner)))
            self.offsets[owner] = self.scratch
            self.scratch += (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
        return self.offsets[owner]

    def body(self, body: Body, spans: dict[Var, Span]) -> None:
        for x in body:
            if isinstance(x, For):
                self.loop(x, dict(spans))
                continue
            self.out.line(f"// {describe_block(x, self.names)}")
            started = " && ".join(self.started[axis] for axis in rolled_axes(x.nest, x.axes))
            own = {axis: span_of(axis, spans) for axis in (*x.axes, *x.fold_axes)} | spans
            with self.out.braces(started and f"if ({started})"):
                if isinstance(x.expression, Predefined):
                    self.predefined(x, x.expression, own)
                    continue
                tiling = self.program.tilings[x]
                scope = Scope(self.out, self.program, self.pointer, tiling, own, shifted_reads(x, tiling.rows))
                emit_block(scope, x, self.program.inner_loops[body, x], self.cursors.get(x, ()))

    def open_loop(self, braces: ExitStack, span: Span, depth: int, size: int, counter: Var) -> Span:
        """Start a loop over the tiles of `span`, which ends with `braces`, and return its current tile."""
        head = f"for (int64_t {counter} = 0; {size} * {counter} < {span.length}; {counter}++)"
        braces.enter_context(self.out.braces(head))
        return span.narrowed(depth, size, counter, self.out.least)

    def loop(self, loop: For, spans: dict[Var, Span]) -> None:
        with ExitStack() as braces:
            if loop.level.rolling:
                rolled = open_rolling_loop(self.out, braces, loop, spans)
                spans, self.started, last = spans | rolled.spans, rolled.started, [rolled.counter]
            else:
                own = counters(loop.nest)
                last = [counter for *_, counter in own[-1:]]
                for axis, size, counter in own:
                    span = spans.get(axis) or Span.whole(axis)
                    spans[axis] = self.open_loop(braces, span, len(loop.nest) - 1, size, counter)
            if loop.needed:
                tests = " && ".join(f"{max_in_tile(index, spans, c_index)} >= 0" for index in loop.needed)
                braces.enter_context(self.out.braces(f"if ({tests})"))
            outer = self.cursors
            if loop in self.program.fetches:
                self.fetch(loop, spans, {counter: counter.index + 1 for counter in last})
            self.body(loop.body, spans)
            self.cursors = outer

    def predefined(self, block: Block, call: Predefined, spans: dict[Var, Span]) -> None:
        """Cut a block's tile into pieces of the size that its op takes, and call the op on each."""
        with ExitStack() as braces:
            for axis in self.program.tilings[block].order:
                span, step = spans[axis], call.site.step(axis)
                if step and not at_most(span.longest, step):
                    counter = Var(self.out.name(f"{axis}_"), 0, (span.longest - 1) // step)
                    spans[axis] = self.open_loop(braces, span, INNERMOST, step, counter)
            self.out.line(self.ops.call(self.program, block, spans, self.pointer))
