"""Prints what CUDA's warpgroups need: descriptors and `wgmma` for matrices.py, and bulk copies for pipelines."""

from collections.abc import Sequence
from dataclasses import replace

from satura.codegen.gpu.threads import Point, Thread, spell
from satura.ir.index import Index, Var, const
from satura.ir.tiles.gpu.instructions import WARPGROUP, Instruction
from satura.ir.tiles.gpu.warpgroups import bulk_copy
from satura.ir.tiles.nests import Buffer

Descriptor = tuple[str, bool]  # its variable, and whether the factor is read transposed


def descriptor(thread: Thread, factor: Buffer, depth: Var, point: Point) -> Descriptor:
    """Describe the part of a factor that starts where the warpgroup's first thread has `point`."""
    group, alloc = thread.group, thread.group.program.shared[factor]
    assert alloc.swizzle
    first = Var("warpgroup", 0, group.program.config.threads // WARPGROUP - 1).index * WARPGROUP
    leader = replace(thread, firsts={axis: along.first(first) for axis, along in thread.by_axis.items()})
    at = alloc.in_panels(leader.locate(alloc.address, point, len(factor.nest))) + group.stage_start(factor)
    row = alloc.swizzle.width * alloc.stored.itemsize
    panel, name = alloc.length // alloc.swizzle.pitch * row, group.out.name("descriptor")
    group.out.line(f"const u64 {name} = describe_matrix<{row}, {panel}>({group.pointers[factor].name}, {spell(at)});")
    return name, alloc.address.stride(depth) != 1


def product(instruction: Instruction, sums: Sequence[str], left: Descriptor | list[str], right: Descriptor) -> str:
    """The statement that starts one product. The left factor is a descriptor or four registers."""
    factors = [f"PAIR({x})" for x in left] if isinstance(left, list) else [f"DESCRIPTOR({left[0]})"]
    factors.append(f"DESCRIPTOR({right[0]})")
    *numbers, last = (f"%{number}" for number in range(len(sums) + len(factors)))
    results, own = ", ".join(numbers[: len(sums)]), ", ".join(numbers[len(sums) :])
    # The sums are kept, and neither factor is negated. Only 16-bit factors in memory have a flag for transposing.
    flags = [1, 1, 1, *(int(x[1]) for x in (left, right) if isinstance(x, tuple) and instruction.stored.itemsize == 2)]
    operands = [f"{{{results}}}", f"{{{own}}}" if isinstance(left, list) else own, last, *map(str, flags)]
    shape, kind = f"m64n{2 * len(sums)}k{instruction.depth}", instruction.type
    text = f"wgmma.mma_async.sync.aligned.{shape}.f32.{kind}.{kind} {', '.join(operands)};"
    return f'WARPGROUP_PRODUCT("{text}", ({", ".join(f"SUM({x})" for x in sums)}), ({", ".join(factors)}));'


def settled(sums: Sequence[str]) -> str:
    """The statement that keeps the compiler from moving a use of these sums across the fence or wait beside it."""
    return f"SETTLE({', '.join(f'SUM({x})' for x in sums)});"


def start_bulk_copy(thread: Thread, number: int, barrier: str) -> None:
    """Have the copy engine fill a stage from the tensor map with this number, panel by panel."""
    block, group = thread.block, thread.group
    assert isinstance(block.target, Buffer)
    alloc, stage = group.program.shared[block.target], group.pointers[block.target].name
    found = bulk_copy(block, alloc)
    assert found
    assert alloc.swizzle
    corner = {axis: thread.spans[axis].start() for axis in block.axes}
    starts = [Index(((atom, 1),), 0).substitute(corner) for atom in found[1]]
    group.out.line(f"expect_bytes({barrier}, {alloc.nbytes});")
    for column in range(0, alloc.swizzle.pitch, alloc.swizzle.width):
        at = alloc.in_panels(const(column)) + group.stage_start(block.target)
        positions = ", ".join(f"int({spell(x)})" for x in (starts[0] + column, *starts[1:]))
        group.out.line(f"copy_in_bulk({stage}, {spell(at)}, map{number}, {barrier}, {{{positions}}});")
