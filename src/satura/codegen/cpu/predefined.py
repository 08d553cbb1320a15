"""Prints the C around a predefined op, for `kernels.py`: its prototype, the call on one tile, and its source."""

from collections.abc import Callable, Mapping

from satura.codegen.loops import Span
from satura.codegen.writer import c_index, c_size
from satura.ir.dtypes import DType
from satura.ir.index import Var
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Block, CpuProgram
from satura.ir.values.nodes import Load, Predefined
from satura.ir.values.predefined import OpSpec

ENTRY = "block"  # the function that an op's source defines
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
    """The ops of one C file. Their sources come last, where no macro of theirs can affect the generated code."""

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

    def call(
        self, program: CpuProgram, block: Block, spans: Mapping[Var, Span], pointer: Callable[[Buffer | int], str]
    ) -> str:
        """The statement that calls a block's op on the tile `spans`."""
        assert isinstance(block.expression, Predefined)
        site, arguments = block.expression.site, []
        for number, x in enumerate((*block.expression.operands, block.target)):
            assert isinstance(x, Buffer | Load)
            address, depth = (x.address, 0) if isinstance(x, Load) else (program.address(x)[0], len(x.nest))
            corner = address.substitute({axis: spans[axis].start(depth) for axis in address.vars})
            arguments.append(f"&{pointer(x.slot if isinstance(x, Load) else x)}[{c_index(corner)}]")
            arguments += [c_size((axis and address.stride(axis)) or 0) for axis in site.axes_of(number)[:-1]]
        arguments += [spans[axis].length if axis else "1" for axis in site.dims]
        return f"{self.functions[site.op]}({', '.join(arguments)});"
