"""From lowered kernels to a GPU tile program, for search/backends.py: a thread layout for each block, and
registers or shared memory for each local buffer. The busiest block chooses first, and later ones adapt to it.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

from satura.cost.gpu.work import work
from satura.ir.index import Var, flatten
from satura.ir.tiles.gpu.layouts import FRAGMENT, AxisLayouts, ThreadLayout, by_name, memory_layouts
from satura.ir.tiles.gpu.memory import (
    Allocation,
    contiguous_axis,
    global_allocation,
    narrowest,
    word_type,
)
from satura.ir.tiles.gpu.program import GpuProgram, LaunchConfig
from satura.ir.tiles.gpu.warpgroups import swizzled_allocation
from satura.ir.tiles.nests import Buffer, cuts, extent
from satura.ir.tiles.program import Block, Kernel, MemoryRef, blocks
from satura.ir.tiles.terms import Pins
from satura.ir.values.nodes import Band
from satura.schedule.gpu.kernels import schedule_kernel
from satura.schedule.gpu.lower import IN_ROWS, is_stage
from satura.schedule.gpu.pipelines import descriptors_are_safe, reads_its_factors, with_pipelines
from satura.schedule.gpu.thread_layouts import candidate_layouts
from satura.schedule.order import pin_key, priority
from satura.targets.device import Gpu

_HIDDEN = 8  # Other groups run while one waits, so a wait costs about this many times less than it lasts.


class _Placement(NamedTuple):
    """What the blocks so far have decided for a local buffer."""

    registers: AxisLayouts | None  # its layouts, as long as it can stay in registers
    shared: Allocation  # where it goes otherwise


def arrange(
    kernels: tuple[Kernel, ...], gpu: Gpu, lanes: Mapping[Band, Var], pins: Pins, config: LaunchConfig
) -> GpuProgram:
    chosen: dict[Block, ThreadLayout] = {}
    known: dict[Buffer, _Placement] = {}
    for block in sorted(dict.fromkeys(blocks(x for kernel in kernels for x in kernel.body)), key=priority):
        settled = tuple(known.get(x) for x in _locals(block))
        options = _options(block, settled, lanes.get(block.contracted or ()), config, gpu)
        chosen[block], placements = options[min(pins.get(pin_key(block), (None, 0))[1], len(options) - 1)]
        known.update(zip(_locals(block), placements, strict=True))
    registers = {buffer: x.registers for buffer, x in known.items() if x.registers is not None}
    shared = {buffer: x.shared for buffer, x in known.items() if x.registers is None}
    program = with_pipelines(
        GpuProgram(kernels, chosen, registers, shared, frozenset(), config, gpu.shuffle_bits, gpu.vector_bytes), gpu
    )
    if not descriptors_are_safe(program):
        return arrange(kernels, gpu, lanes, pins, replace(config, warpgroups=False))
    return replace(program, schedules=tuple(schedule_kernel(kernel, program, gpu) for kernel in kernels))


def _locals(block: Block) -> list[Buffer]:
    return [x for x in block.memories if isinstance(x, Buffer) and x.is_local]


@lru_cache(maxsize=1 << 13)
def _options(
    block: Block, settled: tuple[_Placement | None, ...], lanes: Var | None, config: LaunchConfig, gpu: Gpu
) -> list[tuple[ThreadLayout, list[_Placement]]]:
    """Each candidate layout, cheapest first, with the placements of the block's local buffers that it leads to."""
    before = dict(zip(_locals(block), settled, strict=True))
    held = sorted((x.registers for x in settled if x and x.registers), key=len, reverse=True)
    given = tuple(pair for by_axis in held for pair in by_axis)
    found = []
    candidates = candidate_layouts(block, given, lanes, config, gpu)
    for layout in candidates:
        after = {x: _place(x, prior, block, layout, gpu) for x, prior in before.items()}
        if not reads_its_factors(block, layout, {x: y.shared for x, y in after.items() if y.registers is None}):
            return _options(block, settled, lanes, replace(config, warpgroups=False), gpu)
        cycles = _cycles(block, layout, before, after, config, gpu) if len(candidates) > 1 else 0
        found.append((cycles, layout, list(after.values())))
    return [(layout, placements) for _, layout, placements in sorted(found, key=lambda option: option[0])]


def _cycles(
    block: Block,
    layout: ThreadLayout,
    before: Mapping[Buffer, _Placement | None],
    after: Mapping[Buffer, _Placement],
    config: LaunchConfig,
    gpu: Gpu,
) -> float:
    def allocation(x: MemoryRef) -> Allocation | None:
        if isinstance(x, Buffer) and x in after:
            return after[x].shared if after[x].registers is None else None
        return global_allocation(x)

    own = work(block, layout, tuple(map(allocation, block.memories)), config.threads, gpu)
    # A buffer that leaves the registers costs its other users as well.
    evicted = any(prior and prior.registers is not None and after[x].registers is None for x, prior in before.items())
    waits = (own.trips * gpu.latency + own.stalls) / _HIDDEN
    return (own.issues / gpu.issue_rate + own.passes + own.fetched / gpu.l2_rate + waits) * (2 if evicted else 1)


def _place(buffer: Buffer, prior: _Placement | None, block: Block, layout: ThreadLayout, gpu: Gpu) -> _Placement:
    """A buffer stays in registers while all blocks give it the same layout, and cover its tile with no loop."""
    ways = {by_axis for x, by_axis in memory_layouts(block, layout) if x is buffer}
    by_axis = min(ways, key=repr) if len(ways) > 1 else next(iter(ways))
    covered = all(
        min(along.step, *cuts(block.nest[len(buffer.nest) :], axis), axis.size) >= extent(buffer.nest, axis)
        for axis, along in by_axis
    )
    factor = layout.matrix is not None and any(buffer in layout.matrix.factors(fold) for fold in block.folds)
    # Several warps need the same right factor, so each would compute it again.
    repeated = factor and layout.matrix and layout.matrix.columns in buffer.axes
    agrees = len(ways) == 1 and (not prior or prior.registers == by_axis)
    keeps = covered and agrees and not is_stage(buffer) and buffer.role != IN_ROWS and not repeated
    alloc = prior.shared if prior else None
    if alloc is None and layout.matrix and factor:
        outer, depth = next(axes for x, *axes in layout.matrix.operands(block) if x is buffer)
        if swizzled := swizzled_allocation(buffer, outer, depth, layout, block.nest):
            return _Placement(by_axis if keeps else None, swizzled)
    if alloc is None or (factor and layout.matrix):
        alloc = _allocate_shared(buffer, by_axis, block, layout, gpu, alloc)
    return _Placement(by_axis if keeps else None, alloc)


def _allocate_shared(
    buffer: Buffer, by_axis: AxisLayouts, block: Block, layout: ThreadLayout, gpu: Gpu, earlier: Allocation | None
) -> Allocation:
    """A place in shared memory. Rows lie an odd number of vectors apart, so that a column has no bank conflicts."""
    stored = word_type(buffer.dtype) if gpu.dialect == "wgsl" else narrowest(buffer)
    if not by_axis:
        return Allocation(stored, flatten((), ()), 1, True)
    # Matrix loads are not masked, so the array is padded to a multiple of their step. An earlier one only grows.
    steps = {axis: along.step if layout.matrix else 1 for axis, along in by_axis}
    if earlier is not None:
        last = {axis: -(-extent(buffer.nest, axis) // step) * step - 1 for axis, step in steps.items()}
        unit = earlier.swizzle.pitch * FRAGMENT if earlier.swizzle else 16
        length = -(-(int(earlier.address.evaluate(last)) + 1) // unit) * unit
        return earlier._replace(length=max(earlier.length, length))
    lead = min(by_axis, key=lambda pair: (-pair[1].run, min(pair[1].bits, default=99)))[0]
    inner = contiguous_axis(buffer, buffer.nest) or lead
    order = sorted(by_name(buffer.axes), key=lambda axis: axis is inner)
    shape = [-(-extent(buffer.nest, axis) // steps[axis]) * steps[axis] for axis in order]
    unit = gpu.vector_bytes // max(stored.itemsize, 2) or 1
    if shape[-1] > unit // 2:
        shape[-1] = (-(-shape[-1] // unit) | (len(shape) > 1)) * unit
    return Allocation(stored, flatten([axis.index for axis in order], shape), -(-prod(shape) // 16) * 16, True)
