"""Tile programs as text."""

from collections.abc import Iterable, Iterator

from satura.ir.index import Var
from satura.rewrite.values import Load, Running, Value, show
from satura.schedule.program import Block, For, Kernel, Program, Statement, blocks
from satura.schedule.terms import Buffer, extent


class Names:
    """A name for each buffer of a program, in the order in which they are filled."""

    def __init__(self, program: Program) -> None:
        self.buffers: dict[Buffer, str] = {}
        for block in blocks(statement for kernel in program.kernels for statement in kernel.body):
            if isinstance(buffer := block.target, Buffer) and buffer not in self.buffers:
                kind = (
                    "packed"
                    if isinstance(buffer.value, Load)
                    else "running"
                    if isinstance(buffer.value, Running)
                    else "tile"
                )
                self.buffers[buffer] = f"{buffer.role or kind}{len(self.buffers)}"

    def __call__(self, value: Value) -> str | None:
        match value:
            case Buffer():
                return f"{self.buffers[value]}[{_axes(value.axes)}]"
            case Load(slot):
                return f"arg{slot}[{_axes(value.axes)}]"
        return None


def _axes(axes: Iterable[Var]) -> str:
    return ",".join(sorted(axis.name for axis in axes))


def describe_block(block: Block, names: Names) -> str:
    return f"{show(block.target, names)} = {show(block.expression, names)}"


def describe_kernel(kernel: Kernel, program: Program, names: Names) -> Iterator[str]:
    """The loop nest of a kernel, with the register tile of each block."""

    def lines(body: Iterable[Statement], indent: str) -> Iterator[str]:
        for statement in body:
            if isinstance(statement, For):
                yield indent + _head(statement, any(statement is loop for loop in kernel.parallel))
                yield from lines(statement.body, indent + "  ")
            else:
                yield f"{indent}{describe_block(statement, names)}{_registers(statement, program)}"

    return lines(kernel.body, "")


def _head(loop: For, parallel: bool) -> str:
    level = loop.level
    lengths = [(axis, extent(loop.nest[:-1], axis), size) for axis, size in zip(level.band, level.sizes, strict=True)]
    ranges = ", ".join(f"{axis} < {length} by {size}" for axis, length, size in lengths)
    word = "parallel" if parallel else "stream" if level.carried else "for"
    skips = " and ".join(f"{index} >= 0" for index in loop.needed)
    return f"{word} {ranges}{f', where some {skips}' if skips else ''}:"


def _registers(block: Block, program: Program) -> str:
    tiling = program.tilings[block]
    if tiling.lanes is None:
        return ""
    rows = f"{tiling.height} {tiling.rows} x " if tiling.rows else ""
    panel = program.layouts[block.target].panel if isinstance(block.target, Buffer) else 0
    return f"    # {rows}{tiling.vectors * program.lanes} {tiling.lanes}{f', in panels of {panel}' if panel else ''}"
