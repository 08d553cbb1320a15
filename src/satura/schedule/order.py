"""The order in which blocks choose their tilings, and the key by which the search overrides one, on any device."""

from functools import lru_cache

from satura.cost.arithmetic import instructions
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Block
from satura.ir.values.nodes import Value, volume


def pin_key(block: Block) -> Value:
    """The value that a block makes, which is its key in `Pins`."""
    return block.target.value if isinstance(block.target, Buffer) else block.target


@lru_cache(maxsize=1 << 12)
def priority(block: Block) -> tuple[bool, float]:
    """A sort key that puts contractions first, and then the blocks with the most work."""
    work = volume({*block.axes, *block.fold_axes}) * (len(block.memories) + sum(map(instructions, block.values)))
    return block.contracted is None, -work
