"""Register tiles and buffer layouts for the kernels of a term. The busiest block chooses first."""

from collections.abc import Mapping

from satura.cost.cpu.predefined import priced, required_layouts
from satura.ir.index import Var
from satura.ir.sizes import at_most
from satura.ir.tiles.nests import Buffer, cuts, extent
from satura.ir.tiles.program import Block, Kernel, Layout, Program, RegisterTile, blocks
from satura.ir.tiles.terms import Pins
from satura.ir.values.nodes import Band, Predefined
from satura.schedule.cpu.register_tiles import tilings
from satura.schedule.order import pin_key, priority
from satura.targets.device import CACHE_LINE, Device


def arrange(
    kernels: tuple[Kernel, ...], device: Device, lanes: Mapping[Band, Var], pins: Pins
) -> tuple[Program, dict[Block, float]]:
    """A program, and the arithmetic cycles of each block. Contractions over a band put their lanes along `lanes`."""
    chosen: dict[Block, RegisterTile] = {}
    cycles: dict[Block, float] = {}
    layouts: dict[Buffer, Layout] = {}
    every = blocks(statement for kernel in kernels for statement in kernel.body)
    for block in every:
        if isinstance(block.expression, Predefined):
            cycles[block], chosen[block] = priced(block, block.expression, device)
            layouts |= required_layouts(block, block.expression)
    for block in sorted(dict.fromkeys(x for x in every if x not in chosen), key=priority):
        pinned, skip = pins.get(pin_key(block), (None, 0))
        band = block.contracted
        inner = tuple(layouts[x].order[-1] if x in layouts else None for x in block.memories)
        options = tilings(block, inner, lanes.get(band) if band else pinned, device)
        cycles[block], tiling = options[min(skip, len(options) - 1)]
        chosen[block] = tiling
        for memory in block.memories:
            if isinstance(memory, Buffer) and memory not in layouts and tiling.lanes in memory.axes:
                layouts[memory] = _layout(memory, block, tiling, device)
    for block in every:
        if isinstance(block.target, Buffer) and block.target not in layouts:
            layouts[block.target] = Layout(block.axes)
    return Program(kernels, chosen, layouts, device.lanes), cycles


def _layout(buffer: Buffer, block: Block, tiling: RegisterTile, device: Device) -> Layout:
    """The order in which `block` walks a buffer."""
    lanes = tiling.lanes
    assert lanes is not None
    folded = [axis for axis in block.fold_axes if axis in buffer.axes and axis is not lanes]
    outer = [axis for axis in tiling.order if axis in buffer.axes and axis is not lanes and axis not in folded]
    order = (*outer, *folded, lanes)
    width = tiling.vectors * device.lanes
    if lanes not in tiling.order or buffer is block.target:
        return Layout(order)
    # Weights are laid out for this reader alone, so a single strip is one too, and so is one of its results' operands.
    length = extent(buffer.nest, lanes)
    is_strip = length >= width and bool(block.folds) and len(order) > 1 if buffer.fixed else folded and length > width
    within = [axis for axis in tiling.order[tiling.order.index(lanes) + 1 :] if axis in outer and buffer.fixed]
    inside = cuts(block.nest[len(buffer.nest) :], lanes)
    if is_strip and all(cut % width == 0 or at_most(lanes.length, cut) for cut in inside):
        return Layout(order, _panel(buffer, block, width, device), len(within) + len(folded))
    return Layout(order)


def _panel(buffer: Buffer, block: Block, width: int, device: Device) -> int:
    """Weights that are used once only wait for memory, and a core draws more from several streams than from one."""
    line = max(CACHE_LINE // buffer.stored.itemsize, device.lanes)
    is_streamed = buffer.fixed and buffer.axes.issuperset((*block.axes, *block.fold_axes))
    return line if is_streamed and width % line == 0 else width
