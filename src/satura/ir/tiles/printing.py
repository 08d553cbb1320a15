"""Prints tile programs as text, for `explain()` and for the comments in generated source."""

from collections import Counter
from collections.abc import Iterable, Iterator

from satura.ir.index import Var
from satura.ir.tiles.gpu.layouts import WARP_BITS
from satura.ir.tiles.gpu.program import GpuProgram
from satura.ir.tiles.nests import Buffer, Window, extent
from satura.ir.tiles.program import Block, CpuProgram, For, Kernel, Statement, all_blocks, base_of, storage
from satura.ir.values.nodes import Load, Predefined, Running, Value, walk
from satura.ir.values.printing import show


class Names:
    """A name for each buffer of a program, in the order in which they are filled."""

    def __init__(self, kernels: Iterable[Kernel]) -> None:
        self.buffers: dict[Buffer, str] = {}
        for block in all_blocks(kernels):
            if isinstance(buffer := base_of(block.target), Buffer) and buffer not in self.buffers:
                kind = "packed" if isinstance(buffer.value, Load) else "tile"
                kind = "running" if isinstance(buffer.value, Running) else kind
                self.buffers[buffer] = f"{buffer.role or kind}{len(self.buffers)}"

    def __call__(self, value: Value) -> str | None:
        if isinstance(value, Window):
            return f"{self.buffers[value.buffer]}[{', '.join(map(str, value.index))}]"
        if not isinstance(value, Buffer | Load):
            return None
        key = storage(value)
        return f"{self.buffers[key] if isinstance(key, Buffer) else f'arg{key}'}[{_axes(value.axes)}]"


def _axes(axes: Iterable[Var]) -> str:
    return ",".join(sorted(axis.name for axis in axes))


def describe_block(block: Block, names: Names) -> str:
    """Reads that their axes do not tell apart, as a stencil's, are printed with their addresses."""
    reads = {x: names(x) for x in walk([block.expression]) if isinstance(x, Load)}
    counts = Counter(reads.values())
    text = show(block.expression, lambda x: None if counts[reads.get(x)] > 1 else names(x))
    return f"{show(block.target, names)} = {text}"


def describe_kernel(kernel: Kernel, program: CpuProgram | GpuProgram, names: Names) -> Iterator[str]:
    """The loop nest of a kernel, with the register tile of each block."""

    def lines(body: Iterable[Statement], indent: str) -> Iterator[str]:
        for x in body:
            if isinstance(x, For):
                yield indent + _head(x, any(x is loop for loop in kernel.parallel))
                yield from lines(x.body, indent + "  ")
            else:
                note = _registers(x, program) if isinstance(program, CpuProgram) else _threads(x, program)
                yield f"{indent}{describe_block(x, names)}{f'    # {note}' if note else ''}"

    return lines(kernel.body, "")


def _head(loop: For, parallel: bool) -> str:
    level = loop.level
    lengths = [(axis, extent(loop.nest[:-1], axis), size) for axis, size in zip(level.band, level.sizes, strict=True)]
    ranges = ", ".join(f"{axis} < {length} by {size}" for axis, length, size in lengths)
    word = "parallel" if parallel else "stream" if level.carried else "roll" if level.rolling else "for"
    skips = " and ".join(f"{index} >= 0" for index in loop.needed)
    return f"{word} {ranges}{f', where some {skips}' if skips else ''}:"


def _registers(block: Block, program: CpuProgram) -> str:
    if isinstance(block.expression, Predefined):
        site = block.expression.site
        return ", ".join(f"its {x} is {axis or 'absent'}" for x, axis in zip(site.op.letters, site.dims, strict=True))
    tiling = program.tilings[block]
    if tiling.lanes is None:
        return ""
    rows = f"{tiling.height} {tiling.rows} x " if tiling.rows else ""
    panel = program.layouts[block.target].panel if isinstance(block.target, Buffer) else 0
    note = f", in panels of {panel}" if panel else ", past the caches" * (block in program.streamed)
    if isinstance(block.target, Buffer) and (ring := program.layouts[block.target].ring):
        note += f", in a ring of {ring}"
    return f"{rows}{tiling.vectors * program.lanes} {tiling.lanes}{note}" + ", in matrix registers" * bool(
        tiling.matrix
    )


def _threads(block: Block, program: GpuProgram) -> str:
    """A block's thread layout: the warps, lanes and registers along each axis, and then where the result goes."""
    layout, notes = program.tilings[block], []
    if block in program.bulk:
        return f"in bulk, to shared, {program.lead(block)} ahead"
    for axis, along in layout.axis_layouts:
        warps = sum(bit >= WARP_BITS for bit in along.bits)
        counts = {"w": 2**warps, "l": 2 ** (len(along.bits) - warps), "r": len(along.offsets)}
        if along.step > 1:
            notes.append(f"{axis} {' '.join(f'{count}{unit}' for unit, count in counts.items() if count > 1)}")
    if matrix := layout.matrix:
        notes.append(f"{matrix.instruction.type} matrices{' by warpgroups' * matrix.by_warpgroups}")
    if isinstance(target := block.target, Buffer) and target.is_local:
        ahead = f", {program.lead(block)} ahead" * (block in program.ahead)
        notes.append("to registers" if target in program.registers else f"to shared{ahead}")
    return ", ".join(notes)
