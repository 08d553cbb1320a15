"""Prices the block of a predefined op in cycles, for `schedule/cpu/arrange.py`."""

from math import prod

from satura.cost.arithmetic import scalar_work
from satura.cost.cpu.register_tiles import recomputations
from satura.ir.tiles.nests import tiles_along
from satura.ir.tiles.program import Block
from satura.ir.values.nodes import Predefined, volume
from satura.targets.device import Device

_CALL_CYCLES = 20
_PORTS = 2


def predefined_cycles(block: Block, call: Predefined, device: Device) -> float:
    """The cycles of all iterations. With no estimate from its author, an op is as fast as the vector units allow."""
    site = call.site
    if site.op.cycles is None:
        cycles = sum(map(scalar_work, site.covered)) / (_PORTS * device.lanes)
    else:
        cycles = site.op.cycles * volume({*block.axes, *block.fold_axes})
    cycles += _CALL_CYCLES * prod(tiles_along(block.nest, axis, site.step(axis) or axis.size) for axis in block.axes)
    return cycles * recomputations(block)
