"""The verifier of tile programs. `search/backends.py` runs it before printing one; a failure is a bug in Satura."""

from collections.abc import Sequence

from satura.errors import ScheduleError
from satura.ir.tiles.nests import Buffer, Window
from satura.ir.tiles.program import Kernel, all_blocks, storage
from satura.ir.values.nodes import Running


def verify(kernels: Sequence[Kernel]) -> None:
    """Raise ScheduleError if a block reads a buffer that no block has filled yet, or uses one outside its loops."""
    filled: set[Buffer | int] = set()
    for block in all_blocks(kernels):
        for memory in block.memories:
            if not isinstance(buffer := memory.buffer if isinstance(memory, Window) else memory, Buffer):
                continue
            # The leader of a state is initialised before the loop that carries it, and read after it.
            nest = buffer.nest[:-1] if isinstance(buffer.value, Running) else buffer.nest
            if buffer.is_local and block.nest[: len(nest)] != nest:
                raise ScheduleError(f"the buffer of {buffer.value} is used outside the loops that hold it")
            if memory in block.values and storage(buffer) not in filled:
                raise ScheduleError(f"the buffer of {buffer.value} is read before it is filled")
        filled.add(storage(block.target))
