"""Lets a task's large buffers take turns in the same memory, so that a chain of stages keeps less in the cache."""

from collections.abc import Iterator
from dataclasses import replace

from satura.ir.sizes import symbols_in
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.program import Block, Body, CpuProgram, For, Kernel, base_of, blocks, nbytes
from satura.ir.values.nodes import Running

_LARGE_BYTES = 16 << 10


def with_shared_scratch(program: CpuProgram) -> CpuProgram:
    """A buffer follows the one that was last in use, whose lines are the likeliest to be still there."""
    owners: dict[Buffer, Buffer] = {}
    lives = [_lifetimes(kernel, program) for kernel in program.kernels]
    for own in lives:
        ends: dict[Buffer, int] = {}
        for buffer, (start, end) in sorted(own.items(), key=lambda item: item[1]):
            if sum(buffer in each for each in lives) == 1:
                owners[buffer] = max((x for x in ends if ends[x] < start), key=ends.__getitem__, default=buffer)
                ends[owners[buffer]] = end
    return replace(program, scratch_owners={x: owner for x, owner in owners.items() if owner is not x})


def _lifetimes(kernel: Kernel, program: CpuProgram) -> dict[Buffer, tuple[int, int]]:
    """The first and the last block in the text between which a buffer holds something. States and rings are left out,
    since they last from one iteration of their own loop to the next."""
    large = {
        x
        for x in kernel.written
        if isinstance(x, Buffer) and x.is_local and not (x.role or isinstance(x.value, Running))
        if not program.layouts[x].ring
        if not symbols_in(size := nbytes(program, x)) and size >= _LARGE_BYTES
    }
    found: dict[Buffer, tuple[int, int]] = {}
    for block, at, loops in _numbered(kernel.body, 0, ()) if len(large) > 2 else ():
        for x in (x for x in map(base_of, block.memories) if isinstance(x, Buffer) and x in large):
            # All iterations of a loop inside the buffer's own nest share it.
            start, end = loops[len(x.nest)] if len(loops) > len(x.nest) else (at, at)
            before = found.get(x, (start, end))
            found[x] = min(start, before[0]), max(end, before[1])
    return found


def _numbered(
    body: Body, at: int, loops: tuple[tuple[int, int], ...]
) -> Iterator[tuple[Block, int, tuple[tuple[int, int], ...]]]:
    """Each block with its number, and with the first and last numbers in each loop around it."""
    for statement in body:
        count = len(blocks([statement]))
        if isinstance(statement, For):
            yield from _numbered(statement.body, at, (*loops, (at, at + count - 1)))
        else:
            yield statement, at, loops
        at += count
