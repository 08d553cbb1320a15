"""The C around a predefined op: its declaration, the loops that call it, and its source."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack

from satura.codegen.loops import Span
from satura.codegen.writer import Writer, c_index, c_size
from satura.ir.dtypes import DType
from satura.ir.index import Index, Var
from satura.ir.sizes import at_most
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Block, Program, buffer_address
from satura.ir.values.nodes import Load, Predefined
from satura.ir.values.predefined import OpSpec

ENTRY = "block"  # the function that an op's source defines
_INNERMOST = 99  # A depth past every nest.
_TYPES = {DType.float32: "float", DType.float64: "double", DType.bool: "uint8_t"}
_TYPES |= {DType.float16: "uint16_t", DType.bfloat16: "uint16_t"}


def prototype(op: OpSpec, name: str = ENTRY) -> str:
    """Each tensor is a pointer and a stride for each letter but its last. The letters' lengths follow."""
    parameters = []
    for number, (letters, dtype) in enumerate(op.tensors):
        is_result, kind = number == len(op.tensors) - 1, _TYPES.get(dtype, f"{dtype.name}_t")
        tensor = "out" if is_result else f"in{number}"
        parameters.append(f"{kind} *{tensor}" if is_result else f"const {kind} *{tensor}")
        parameters += [f"int64_t {tensor}_{letter}" for letter in letters[:-1]]
    return f"void {name}({', '.join([*parameters, *(f'int64_t n_{letter}' for letter in op.letters)])})"


class Ops:
    """The ops of one C file. Their sources come last, where no macro of theirs can reach the generated code."""

    def __init__(self, ops: list[OpSpec]) -> None:
        self.functions = {op: f"predefined{number}" for number, op in enumerate(dict.fromkeys(ops))}

    def declarations(self) -> list[str]:
        return [f"static {prototype(op, name)};" for op, name in self.functions.items()]

    def definitions(self) -> list[str]:
        # The empty line ends a source whose last line is continued.
        return [
            line
            for op, name in self.functions.items()
            for line in ("", f"#define {ENTRY} {name}", f'#line 1 "{name}"', op.source, "", f"#undef {ENTRY}")
        ]

    def emit(
        self,
        out: Writer,
        program: Program,
        block: Block,
        spans: Mapping[Var, Span],
        pointer: Callable[[Buffer | int], str],
    ) -> None:
        """Cut the block's tile into the op's footprint, and call it on each piece."""
        call, spans = block.expression, dict(spans)
        assert isinstance(call, Predefined)
        site = call.site

        def least(name: str, left: str, size: int) -> None:
            out.line(f"const int64_t {name} = {left} < {size} ? {left} : {size};")

        with ExitStack() as braces:
            for axis in program.tilings[block].order:
                span, step = spans[axis], site.step(axis)
                if step and not at_most(span.longest, step):
                    counter = Var(out.name(f"{axis}_"), 0, (span.longest - 1) // step)
                    head = f"for (int64_t {counter} = 0; {step} * {counter} < {span.length}; {counter}++)"
                    braces.enter_context(out.braces(head))
                    spans[axis] = span.narrowed(_INNERMOST, step, counter, least)
            arguments = []
            for number, memory in enumerate((*call.operands, block.target)):
                assert isinstance(memory, Buffer | Load)
                address, depth = _address(memory, program)
                corner = address.substitute({axis: spans[axis].start(depth) for axis in address.vars})
                arguments.append(f"&{pointer(memory.slot if isinstance(memory, Load) else memory)}[{c_index(corner)}]")
                arguments += [c_size((axis and address.stride(axis)) or 0) for axis in site.axes_of(number)[:-1]]
            arguments += [spans[axis].length if axis else "1" for axis in site.dims]
            out.line(f"{self.functions[site.op]}({', '.join(arguments)});")


def _address(memory: Buffer | Load, program: Program) -> tuple[Index, int]:
    """Of an element, and the depth of the tile from whose corner its positions are counted."""
    if isinstance(memory, Load):
        return memory.address, 0
    return buffer_address(memory, program.layouts[memory], program.lanes)[0], len(memory.nest)
