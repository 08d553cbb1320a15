"""The verifier of tile programs. Each is checked before it is printed as source; a fault is a bug in Satura."""

from collections.abc import Sequence

from satura.errors import ScheduleError
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Kernel, blocks, storage


def verify(kernels: Sequence[Kernel]) -> None:
    """Raise ScheduleError if a block reads a buffer that no block has filled yet, or uses one outside its loops."""
    filled: set[Buffer | int] = set()
    for block in blocks(statement for kernel in kernels for statement in kernel.body):
        for buffer in (x for x in block.memories if isinstance(x, Buffer)):
            if buffer.is_local and block.nest[: len(buffer.nest)] != buffer.nest:
                raise ScheduleError(f"the buffer of {buffer.value} is used outside the loops that hold it")
            if buffer in block.values and storage(buffer) not in filled:
                raise ScheduleError(f"the buffer of {buffer.value} is read before it is filled")
        filled.add(storage(block.target))
