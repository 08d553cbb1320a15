"""Places the barriers of a kernel: before each block that would otherwise race with an earlier one."""

from collections.abc import Mapping, Sequence

from satura.ir.tiles.gpu.program import GpuProgram, SharedArray
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Block, For, Kernel, Statement, storage

_Accesses = frozenset[tuple[Buffer | int, bool]]  # each memory used since the last barrier, and whether it was written


def place_barriers(kernel: Kernel, program: GpuProgram, shared: Mapping[Buffer | str, SharedArray]) -> set[Block]:
    """The blocks that a barrier precedes. A pipelined loop has one more of its own, at the top of each turn."""
    found: set[Block] = set()

    def meet(one: Buffer | int, other: Buffer | int) -> bool:
        return one == other or (one in shared and other in shared and shared[one].overlaps(shared[other]))  # type: ignore[index]

    def follow(body: Sequence[Statement], pending: _Accesses) -> _Accesses:
        for x in body:
            if isinstance(x, For):
                pipelined, before = not program.ahead.isdisjoint(x.body), None
                # A turn may follow another or be skipped, so the accesses are grown to a fixed point.
                while before != (before := pending):
                    pending |= follow(x.body, frozenset() if pipelined else pending)
            elif x not in program.ahead:
                own = frozenset((storage(y), y is x.target) for y in x.memories if y not in program.registers)
                if any((writes or wrote) and meet(now, then) for now, writes in own for then, wrote in pending):
                    found.add(x)
                pending = own if x in found else pending | own
        return pending

    follow(kernel.inside, frozenset())
    return found
