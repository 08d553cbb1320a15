"""Decides what runs in the background of a loop: copies to stages, and a warpgroup's products. arrange.py calls it."""

from collections.abc import Mapping
from dataclasses import replace

from satura.ir.sizes import at_most
from satura.ir.tiles.gpu.layouts import ThreadLayout, initial_accumulator
from satura.ir.tiles.gpu.memory import Allocation, async_copy_access
from satura.ir.tiles.gpu.program import GpuProgram
from satura.ir.tiles.gpu.warpgroups import bulk_copy, by_descriptor, only_multiplied, overhangs_only_its_end
from satura.ir.tiles.nests import Buffer, divides_tiles, longest
from satura.ir.tiles.program import Block, For, Kernel, Statement, blocks, statements, storage
from satura.ir.values.nodes import Value
from satura.schedule.gpu.lower import is_stage
from satura.targets.device import Gpu

_Shared = Mapping[Buffer, Allocation]
_MOST_TENSORS = 100  # A kernel with more may have to bundle them, and then a tensor has no address of its own to map.


def with_pipelines(program: GpuProgram, gpu: Gpu) -> GpuProgram:
    if program.config.stages < 2 or not gpu.copies_async:
        return program
    ahead, bulk, lagging = set[Block](), set[Block](), set[Block]()
    streamed = [dict(_streamed_copies(kernel)) for kernel in program.kernels]
    for copy, stage in {x: y for own in streamed for x, y in own.items()}.items():
        # Two kernels can hold the same block, and it is printed alike in both. So both have to wait for it.
        holders = [(x, own) for x, own in zip(program.kernels, streamed, strict=True) if copy in blocks(x.body)]
        if any(copy not in own for _, own in holders):
            continue
        if bulk_copy(copy, program.shared[stage]) and all(_tensor_count(x) <= _MOST_TENSORS for x, _ in holders):
            bulk.add(copy)
        if copy in bulk or async_copy_access(copy, program.tilings[copy], program.shared[stage]):
            ahead.add(copy)
    loops = [x for kernel in program.kernels for x in statements(kernel.inside) if isinstance(x, For)]
    lags = [x for x in loops if not ahead.isdisjoint(x.body) and program.config.stages > 2]
    lags = [x for x in lags if all(y in ahead or _can_lag(y, program) for y in x.body)]
    lagging.update(blocks(lags))
    if any(not lagging.isdisjoint(x.body) for x in loops if x not in lags):  # Two loops can hold the same block.
        lagging.clear()
    return replace(program, ahead=frozenset(ahead), bulk=frozenset(bulk), lagging=frozenset(lagging))


def _streamed_copies(kernel: Kernel) -> list[tuple[Block, Buffer]]:
    """The blocks that can be pipelined, with their stages: each copies from global memory in every turn of a loop."""
    found = []
    for x in blocks(loop for loop in kernel.inside if isinstance(loop, For)):
        if isinstance(stage := x.target, Buffer) and is_stage(stage) and stage.nest == x.nest:
            found += [(x, stage)] * (x.expression is stage.value and storage(x.memories[0]) not in kernel.written)
    return found


def _tensor_count(kernel: Kernel) -> int:
    return len({storage(x) for block in blocks(kernel.body) for x in block.memories})


def _can_lag(block: Statement, program: GpuProgram) -> bool:
    """Whether a block does nothing but add products of shared factors to its registers, so no thread need wait."""
    if isinstance(block, For) or not (matrix := (layout := program.tilings[block]).matrix):
        return False
    in_place = initial_accumulator(block, layout) is block.target and block.target in program.registers
    unrolled = all(at_most(longest(block.nest, axis), along.step) for axis, along in layout.axis_layouts)
    return (
        in_place and unrolled and all(_described(x, block, layout, program.shared) for x, *_ in matrix.operands(block))
    )


def _described(factor: Value, block: Block, layout: ThreadLayout, shared: _Shared) -> bool:
    assert layout.matrix
    alloc = shared.get(factor) if isinstance(factor, Buffer) else None
    own = (axes for x, *axes in layout.matrix.operands(block) if x is factor)
    return all(by_descriptor(factor, alloc, outer, depth, layout, block.nest) for outer, depth in own)


def reads_its_factors(block: Block, layout: ThreadLayout, shared: _Shared) -> bool:
    """Whether a warpgroup's instruction, if the block has one, finds its factors where it can read them.

    The left factor may come from registers if it has 16 bits, since only then its layout there is that of a result.
    """
    if not (matrix := layout.matrix) or not matrix.by_warpgroups:
        return True
    in_memory = [matrix.columns, *[matrix.rows] * (matrix.instruction.stored.itemsize != 2)]
    return all(_described(x, block, layout, shared) for x, outer, _ in matrix.operands(block) if outer in in_memory)


def descriptors_are_safe(program: GpuProgram) -> bool:
    """Nothing masks what a descriptor reads. So where its depth overhangs, a bulk copy must have put zeros.

    Such a copy must also round a float32 factor to TF32, which no other reader of that stage may then see.
    """
    zeroed = {copy.target for copy in program.bulk}
    for block, layout in program.tilings.items():
        if not (layout.matrix and layout.matrix.by_warpgroups):
            continue
        if not reads_its_factors(block, layout, program.shared):
            return False
        for x, _, depth in layout.matrix.operands(block):
            is_even = divides_tiles(layout.of[depth].step, block.nest, depth)
            is_zeroed = x in zeroed and overhangs_only_its_end(block.nest, depth, layout)
            is_rounded = layout.matrix.instruction.takes_pairs or (x in zeroed and only_multiplied(x, program.tilings))
            if not (is_rounded and (is_even or is_zeroed)) and _described(x, block, layout, program.shared):
                return False
    return True
