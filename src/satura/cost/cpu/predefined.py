"""What the block of a predefined op costs, and the layouts that it needs."""

from math import prod

from satura.cost.arithmetic import instructions
from satura.ir.index import Var
from satura.ir.tiles.nests import Buffer, Nest, cuts, extent, tile_lengths
from satura.ir.tiles.program import Block, Layout, RegisterTile
from satura.ir.values.nodes import Predefined, volume
from satura.targets.device import Device

_CALL_CYCLES = 20
_PORTS = 2


def priced(block: Block, call: Predefined, device: Device) -> tuple[float, RegisterTile]:
    """Its cycles over all turns, and its footprint as the register tile that the traffic is counted by.

    With no estimate from its author, an op is taken to be as fast as the vector units allow.
    """
    site, nest, own = call.site, block.nest, {*block.axes, *block.fold_axes}
    if site.op.cycles is None:
        work = sum(instructions(x) * volume(x.axes.union(*(y.axes for y in x.operands))) for x in site.covered)
        cycles = work / (_PORTS * device.lanes)
    else:
        cycles = site.op.cycles * volume(own)
    cycles += _CALL_CYCLES * prod(_calls(nest, axis, site.step(axis)) for axis in block.axes)
    repeats = prod(_calls(nest, axis, None) for axis in {axis for level in nest for axis in level.band} - own)
    rows, lanes = (None, None, *site.axes_of(-1))[-2:]
    height, width = (min(site.step(axis) or axis.size, extent(nest, axis)) if axis else 1 for axis in (rows, lanes))
    return cycles * repeats, RegisterTile(lanes, -(-width // device.lanes), rows, height, site.order(-1, call))


def required_layouts(block: Block, call: Predefined) -> dict[Buffer, Layout]:
    tensors = enumerate((*call.operands, block.target))
    return {x: Layout(call.site.order(number, x)) for number, x in tensors if isinstance(x, Buffer) and x.axes}


def _calls(nest: Nest, axis: Var, step: int | None) -> int:
    return sum(count for _, count in tile_lengths(axis.size, (*cuts(nest, axis), step or axis.size)))
