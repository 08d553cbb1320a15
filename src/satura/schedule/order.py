"""Which block of a program chooses its registers first."""

from functools import lru_cache

from satura.cost.arithmetic import instructions
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Block
from satura.ir.values.nodes import Value, volume


def pin_key(block: Block) -> Value:
    return block.target.value if isinstance(block.target, Buffer) else block.target


@lru_cache(maxsize=1 << 12)
def priority(block: Block) -> tuple[bool, float]:
    work = volume({*block.axes, *block.fold_axes}) * (len(block.memories) + sum(map(instructions, block.values)))
    return block.contracted is None, -work
