"""Where the threads of a group must wait for each other."""

from collections.abc import Sequence

from satura.ir.tiles.gpu.program import GpuProgram
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Block, For, Kernel, Statement, storage

Touches = frozenset[tuple[Buffer | int, bool]]  # since the last barrier: each memory, and whether it was written


def barriers(kernel: Kernel, program: GpuProgram) -> set[Block]:
    """The blocks before which one stands. A loop with copies in the background has its own, at the top of a turn."""
    found: set[Block] = set()

    def follow(body: Sequence[Statement], touches: Touches) -> Touches:
        for x in body:
            if isinstance(x, For):
                waits, before = not program.ahead.isdisjoint(x.body), None
                # A turn may follow another, or be skipped.
                while before != (before := touches):
                    touches |= follow(x.body, frozenset() if waits else touches)
            elif x not in program.ahead:
                own = frozenset((storage(y), y is x.target) for y in x.memories if y not in program.registers)
                if any((memory, True) in touches or (writes and (memory, False) in touches) for memory, writes in own):
                    found.add(x)
                touches = own if x in found else touches | own
        return touches

    follow(kernel.inside, frozenset())
    return found
