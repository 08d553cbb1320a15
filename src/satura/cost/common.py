"""What the models of the CPU and the GPU share: cache misses, masked work, and a kernel's operations and bytes."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from satura.ir.index import Index, Var, vars_in
from satura.ir.sizes import hint
from satura.ir.tiles.nests import Buffer, Nest, extent, trip_count
from satura.ir.tiles.program import Block, For, Kernel, Statement, base_of, blocks
from satura.ir.values.nodes import Apply, Load, PartialFold, Prefix, volume

_ALWAYS_ALLOWED_BYTES = 32 << 20
# What runs once costs nothing in a call. A little is charged, so that it is not slow for no reason.
SETUP_WEIGHT = 1e-4


def miss_rate(size: float, capacity: float) -> float:
    """The share of a working set that a cache loses between passes: none up to 60% of its capacity, all from 140%."""
    return min(1.0, max(0.0, (size / capacity - 0.6) / 0.8))


def takes_too_much_memory(buffers: Iterable[int], arguments: Iterable[int]) -> bool:
    """Whether a buffer is much larger than every argument, which rules a program out however fast it is."""
    return max(buffers, default=0) > max(_ALWAYS_ALLOWED_BYTES, 4 * max(arguments, default=0))


def operation_count(kernel: Kernel) -> float:
    """How many scalar functions a kernel evaluates. A multiply and an add count as two."""
    total = 0.0
    for block, share in unmasked_blocks(kernel.body, 1.0):
        for value in block.values:
            if isinstance(value, Apply | PartialFold | Prefix):
                total += share * volume(value.axes.union(getattr(value, "band", ())))
    return total


def compulsory_bytes(kernel: Kernel) -> dict[Buffer | int, int]:
    """For each tensor that is not local to a task, the bytes that a kernel moves if it moves each element once."""
    sizes: dict[Buffer | int, int] = {}
    for memory in (memory for block in blocks(kernel.body) for memory in block.memories):
        base = base_of(memory)
        if isinstance(base, Load):
            touched = sizes.get(base.slot, 0) + volume(memory.axes) * base.stored.itemsize
            sizes[base.slot] = min(touched, hint(base.size) * base.stored.itemsize)
        elif not base.is_local:
            sizes[base] = trip_count(base.nest) * volume(base.axes) * base.stored.itemsize
    return sizes


def unmasked_blocks(body: Iterable[Statement], share: float) -> Iterable[tuple[Block, float]]:
    """Each block, with the share of its iterations that no mask skips."""
    for statement in body:
        if isinstance(statement, For):
            kept = _unmasked_share(statement.nest, statement.needed) if statement.needed else 1.0
            yield from unmasked_blocks(statement.body, min(share, kept))
        else:
            yield statement, share


def _unmasked_share(nest: Nest, needed: tuple[Index, ...]) -> float:
    return share_needed(needed, tuple((x, extent(nest, x)) for x in sorted(vars_in(needed), key=lambda x: x.name)))


@lru_cache(maxsize=1 << 10)
def share_needed(needed: tuple[Index, ...], tile: tuple[tuple[Var, int], ...]) -> float:
    """The share of tiles of these sizes in which all of `needed` can hold, from a fixed sample of positions."""
    generator, sizes = np.random.default_rng(0), dict(tile)
    corners = {x: generator.integers(x.size, size=1024) // size * size for x, size in tile}
    kept = np.ones(1024, bool)
    for index in needed:
        top = {x: corners[x] + (sizes[x] - 1) * (hint(index.stride(x) or 0) > 0) for x in index.vars}
        kept &= sum((hint(index.stride(x) or 0) * top[x] for x in top), hint(index.offset)) >= 0
    return max(float(kept.mean()), 0.01)
