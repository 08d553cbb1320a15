"""Chooses the register tiles and buffer layouts of lowered kernels, the busiest block first.
`search/backends.py` calls it for each candidate, and prices the program that it returns.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from satura.cost.cpu.predefined import predefined_cycles
from satura.ir.index import Var
from satura.ir.sizes import at_most
from satura.ir.tiles.nests import Buffer, Window, cuts, extent
from satura.ir.tiles.program import Block, CpuProgram, Kernel, Layout, RegisterTile, all_blocks
from satura.ir.tiles.rolling import ring_lengths
from satura.ir.tiles.terms import Pins
from satura.ir.values.nodes import Band, Predefined
from satura.schedule.cpu import matrices
from satura.schedule.cpu.prefetch import row_streams
from satura.schedule.cpu.register_tiles import tilings
from satura.schedule.order import pin_key, priority
from satura.targets.device import CACHE_LINE, Device


def arrange(
    kernels: tuple[Kernel, ...], device: Device, lanes: Mapping[Band, Var], pins: Pins
) -> tuple[CpuProgram, dict[Block, float]]:
    """A program, and the arithmetic cycles of each block. Contractions over a band put their lanes along `lanes`."""
    chosen: dict[Block, RegisterTile] = {}
    cycles: dict[Block, float] = {}
    layouts: dict[Buffer, Layout] = {}
    every = all_blocks(kernels)
    for block in every:
        if isinstance(call := block.expression, Predefined):
            cycles[block], chosen[block] = predefined_cycles(block, call, device), _call_tile(block, call, device)
            tensors = enumerate((*call.operands, block.target))
            layouts |= {x: Layout(call.site.order(n, x)) for n, x in tensors if isinstance(x, Buffer) and x.axes}
    for block in sorted(dict.fromkeys(x for x in every if x not in chosen), key=priority):
        pinned, skip = pins.get(pin_key(block), (None, 0))
        band = block.contracted
        held = (x.buffer if isinstance(x, Window) else x for x in block.memories)
        inner = tuple(layouts[x].order[-1] if x in layouts else None for x in held)
        options = tilings(block, inner, lanes.get(band) if band else pinned, device)
        options = [x for x in options if matrices.fits(block, x[1], layouts)] if block.folds else options
        cycles[block], tiling = options[min(skip, len(options) - 1)]
        chosen[block] = tiling
        for buffer, axis in matrices.inner_axes(block, tiling):
            if axis is not tiling.lanes:
                order = (x for x in (*tiling.order, *block.fold_axes) if x in buffer.axes)
                layouts.setdefault(buffer, Layout(tuple(sorted(order, key=lambda x: x is axis))))
        for memory in block.memories:
            if isinstance(memory, Buffer) and memory not in layouts and tiling.lanes in memory.axes:
                layouts[memory] = _layout(memory, block, tiling, every, device)
            elif isinstance(memory, Window) and memory.buffer not in layouts and tiling.lanes in memory.axes:
                over = sorted(memory.over, key=lambda axis: tiling.lanes in memory.positions[axis].vars)
                layouts[memory.buffer] = Layout(tuple(over))
    for block in every:
        if isinstance(block.target, Buffer) and block.target not in layouts:
            layouts[block.target] = Layout(block.axes)
    layouts |= {x: replace(layouts[x], ring=length) for x, length in ring_lengths(every).items()}
    prefetches = {block: row_streams(block, tiling) for block, tiling in chosen.items()}
    return CpuProgram(kernels, chosen, layouts, device.lanes, prefetches), cycles


def _call_tile(block: Block, call: Predefined, device: Device) -> RegisterTile:
    """What one call of a predefined op covers, as a register tile, so that its traffic is counted like any block's."""
    site = call.site
    rows, lanes = (None, None, *site.axes_of(-1))[-2:]
    height, width = (min(site.step(x) or x.size, extent(block.nest, x)) if x else 1 for x in (rows, lanes))
    return RegisterTile(lanes, -(-width // device.lanes), rows, height, site.order(-1, call))


def _layout(buffer: Buffer, block: Block, tiling: RegisterTile, every: Sequence[Block], device: Device) -> Layout:
    """Lay a buffer out in the order in which `block` walks it, in panels where a fold gains by them."""
    lanes = tiling.lanes
    assert lanes is not None
    folded = [axis for axis in tiling.fold_order(block.fold_axes) if axis in buffer.axes and axis is not lanes]
    outer = [axis for axis in tiling.order if axis in buffer.axes and axis is not lanes and axis not in folded]
    order = (*outer, *folded, lanes)
    width = tiling.vectors * device.lanes
    if lanes not in tiling.order or buffer is block.target:
        return Layout(order)
    # Weights are packed for this block alone, so they get panels even if there is only one, or no fold reads them.
    length = extent(buffer.nest, lanes)
    in_panels = length >= width and bool(block.folds) and len(order) > 1 if buffer.fixed else folded and length > width
    within = [axis for axis in tiling.order[tiling.order.index(lanes) + 1 :] if axis in outer and buffer.fixed]

    def is_cut_at(unit: int, user: Block) -> bool:
        return all(x % unit == 0 or at_most(lanes.length, x) for x in cuts(user.nest[len(buffer.nest) :], lanes))

    # A vector that lay in two panels would be moved element by element.
    others = (x for x in every if buffer in x.memories and not buffer.fixed)
    if in_panels and is_cut_at(width, block) and all(is_cut_at(device.lanes, x) for x in others):
        return Layout(order, _panel(buffer, block, width, device), len(within) + len(folded))
    return Layout(order)


def _panel(buffer: Buffer, block: Block, width: int, device: Device) -> int:
    """A panel's width. Weights without reuse get narrow ones, since several streams draw more bandwidth than one."""
    line = max(CACHE_LINE // buffer.stored.itemsize, device.lanes)
    is_streamed = buffer.fixed and buffer.axes.issuperset((*block.axes, *block.fold_axes))
    return line if is_streamed and width % line == 0 else width
