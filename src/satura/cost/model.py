"""The predicted time of a tile program: data movement, overlapped with arithmetic, shared among cores."""

from collections.abc import Iterable
from functools import lru_cache
from math import inf, prod

import numpy as np

from satura.cost.device import Device, Rates
from satura.cost.prefetch import row_streams
from satura.cost.traffic import Flow, missed, traffic
from satura.ir.index import Index
from satura.ir.sizes import hint
from satura.rewrite.values import Apply, Load, Part, Prefix, volume, widens
from satura.schedule.program import Block, For, Kernel, Program, Statement, behind, blocks, is_prefetched, nbytes
from satura.schedule.terms import Buffer, Nest, extent, turns

_WRITE_BACK = 1.5  # A line that is written comes in and goes back.
_ROOMY_BYTES = 32 << 20
ONCE = 1e-4  # What runs once costs nothing in a call. A little is charged, so that it is not slow for no reason.


def predict(program: Program, cycles: dict[Block, float], device: Device, weights: int) -> list[float]:
    """The seconds that each kernel takes in a call, in a graph whose frozen tensors have `weights` bytes."""
    memories = {memory for block in program.tilings for memory in block.memories}
    arguments = {x.slot: hint(x.size) * x.stored.itemsize for x in memories if isinstance(x, Load)}
    buffers = {buffer: hint(nbytes(program, buffer)) for buffer in program.layouts}
    if is_greedy(buffers.values(), arguments.values()) or any(x.fixed and widens(x.value) for x in buffers):
        return [inf]
    ordinary = sum(arguments.values()) + sum(size for x, size in buffers.items() if not x.nest and not x.fixed)
    cold = (missed(ordinary, device.caches[2]), missed(max(ordinary, weights), device.caches[2]))
    seconds = []
    for kernel in program.kernels:
        shares = dict(active(kernel.body, 1.0))
        flows = traffic(kernel, program, device, cold)
        total = sum(
            shares[block] * _overlapped(block, cycles[block], own, program, device.rates) for block, own in flows
        )
        seconds.append(_elapsed(kernel, total, device) / (device.gigahertz * 1e9) * (ONCE if kernel.once else 1))
    kernels = sum(not kernel.once for kernel in program.kernels)
    return [each * (1 + device.rates.hand_over * (kernels - 1)) for each in seconds]


def is_greedy(buffers: Iterable[int], arguments: Iterable[int]) -> bool:
    """Time is not all: a program may not take much more memory than its own arguments do."""
    return max(buffers, default=0) > max(_ROOMY_BYTES, 4 * max(arguments, default=0))


def operations(kernel: Kernel) -> float:
    """The scalar functions that a kernel evaluates. A multiply and an add count as two."""
    total = 0.0
    for block, share in active(kernel.body, 1.0):
        for value in block.values:
            if isinstance(value, Apply | Part | Prefix):
                total += share * volume(value.axes.union(getattr(value, "band", ())))
    return total


def far_bytes(kernel: Kernel) -> dict[Buffer | int, int]:
    """The least that a kernel can move of each tensor outside its own tiles: each element that it touches, once."""
    sizes: dict[Buffer | int, int] = {}
    for memory in (memory for block in blocks(kernel.body) for memory in block.memories):
        base = behind(memory)
        if isinstance(base, Load):
            touched = sizes.get(base.slot, 0) + volume(memory.axes) * base.stored.itemsize
            sizes[base.slot] = min(touched, hint(base.size) * base.stored.itemsize)
        elif not base.is_local:
            sizes[base] = turns(base.nest) * volume(base.axes) * base.stored.itemsize
    return sizes


def _overlapped(block: Block, arithmetic: float, flows: list[Flow], program: Program, rates: Rates) -> float:
    movement = exposed = 0.0
    streamed = {load for band in block.phases[0] for load, _ in row_streams(block, program.tilings[block], band)}
    for memory, moved, run in flows:
        packed = isinstance(memory, Buffer) and bool(block.folds) and is_prefetched(memory, program)
        prefetched = packed or memory in streamed
        shares = rates.exposed_if_prefetched if prefetched else rates.exposed
        for amount, rate, share, wait in zip(moved, rates.per_byte, shares, rates.per_run, strict=True):
            cycles = amount * rate * (_WRITE_BACK if memory is block.target else 1)
            movement += cycles + amount / run * wait
            exposed += cycles * share + amount / run * wait
    return max(arithmetic + exposed, movement + 0.2 * arithmetic)


def _elapsed(kernel: Kernel, cycles: float, device: Device) -> float:
    if not kernel.parallel:
        return cycles + device.rates.per_barrier / 2
    nest = kernel.parallel[-1].nest
    tasks = turns(nest)
    largest = prod(extent(nest, axis) / axis.size for axis in {axis for level in nest for axis in level.band})
    busiest = min(-(-tasks // device.cores) * largest, (1 - largest) / device.cores + largest)
    # Smaller tasks also even out cores that run at different speeds.
    return (cycles + tasks * device.rates.per_task) * (busiest + 0.04 * largest) + device.rates.per_barrier


def active(body: Iterable[Statement], share: float) -> Iterable[tuple[Block, float]]:
    """Each block, with the share of its turns that no mask skips."""
    for statement in body:
        if isinstance(statement, For):
            kept = _kept(statement.nest, statement.needed) if statement.needed else 1.0
            yield from active(statement.body, min(share, kept))
        else:
            yield statement, share


@lru_cache(maxsize=1 << 10)
def _kept(nest: Nest, needed: tuple[Index, ...]) -> float:
    """Estimated from a fixed sample of positions."""
    generator = np.random.default_rng(0)
    axes = sorted({axis for index in needed for axis in index.vars}, key=lambda axis: axis.name)
    corners = {x: generator.integers(x.size, size=1024) // extent(nest, x) * extent(nest, x) for x in axes}
    kept = np.ones(1024, bool)
    for index in needed:
        far = {x: corners[x] + (extent(nest, x) - 1) * (hint(index.stride(x) or 0) > 0) for x in index.vars}
        kept &= sum((hint(index.stride(x) or 0) * far[x] for x in far), hint(index.offset)) >= 0
    return max(float(kept.mean()), 0.01)
