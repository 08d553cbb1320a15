"""The bytes that each block of a kernel moves between the levels of memory, in whole lines."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

from satura.cost.device import Device
from satura.ir.index import Index, Var
from satura.rewrite.values import Load, Lookup
from satura.schedule.program import Block, Kernel, Layout, Memory, Program, Tiling, blocks, place
from satura.schedule.terms import Buffer, Nest, extent, shared_depth

_LINE = 64
_PAGE = 4096
_RESTART = 96  # A new run of lines costs this many bytes' time before the prefetcher follows it.


class _Footprint(NamedTuple):
    size: float  # bytes, in whole lines
    pressure: float  # the cache that it takes, given that strides of a power of two share sets
    runs: float


class _Walk(NamedTuple):
    """A block's loops from the innermost outward, and what each memory covers before and after each."""

    trips: list[float]
    depths: list[int]  # The depth of the nest around each loop's body. A block's own loops have none: -1.
    footprints: list[list[_Footprint]]


def missed(size: float, capacity: float) -> float:
    """The share of a working set that a cache does not keep from one pass to the next."""
    return min(1.0, max(0.0, (size / capacity - 0.6) / 0.8))


def traffic(
    kernel: Kernel, program: Program, device: Device, cold: tuple[float, float]
) -> Iterator[tuple[Block, list[float]]]:
    """For each block, the bytes that come into L1, L2 and L3.

    `cold` is the share of ordinary tensors, and of frozen ones, that is not in L3 at the start.
    """
    walks = []
    working: dict[Nest, dict[object, float]] = defaultdict(dict)
    for block in blocks(kernel.body):
        layouts = tuple(program.layouts.get(x) if isinstance(x, Buffer) else None for x in block.memories)
        walk = _walk(block, program.tilings[block], layouts, device.lanes)
        walks.append((block, walk))
        for step, depth in enumerate([*walk.depths, 0]):
            if depth >= 0:
                held = working[block.nest[:depth]]
                for memory, footprints in zip(block.memories, walk.footprints, strict=True):
                    held[_key(memory)] = max(held.get(_key(memory), 0), footprints[step].size)
    totals = {nest: sum(held.values()) for nest, held in working.items()}
    touched: dict[object, Nest] = {}
    for block, walk in walks:
        sets = [
            totals[block.nest[:depth]] if depth >= 0 else sum(each[step].size for each in walk.footprints)
            for step, depth in enumerate(walk.depths)
        ]
        moved = [0.0, 0.0, 0.0]
        for memory, footprints in zip(block.memories, walk.footprints, strict=True):
            earlier = touched.get(_key(memory))
            touched[_key(memory)] = block.nest
            weight = 1.5 if memory is block.target else 1.0  # A line that is written also goes back.
            for level, capacity in enumerate(device.caches):
                amount = _reloaded(walk, footprints, sets, capacity, level > 0)
                if earlier is not None:
                    amount *= missed(totals[earlier[: shared_depth(earlier, block.nest)]], capacity)
                elif level == 2:
                    amount -= (1 - cold[memory.fixed]) * _charged(footprints[-1], True)
                moved[level] += weight * amount
        yield block, moved


def _charged(footprint: _Footprint, far: bool) -> float:
    return footprint.size + (_RESTART * footprint.runs if far else 0)


def _reloaded(walk: _Walk, footprints: list[_Footprint], sets: list[float], capacity: int, far: bool) -> float:
    amount = _charged(footprints[0], far)
    for trips, working, before, after in zip(walk.trips, sets, footprints, footprints[1:], strict=False):
        miss = missed(max(working, before.pressure), capacity)
        amount *= miss * trips + (1 - miss) * _charged(after, far) / _charged(before, far)
    return amount


def _key(memory: Memory) -> object:
    return memory if isinstance(memory, Buffer) else (memory.base if isinstance(memory, Lookup) else memory).slot


@lru_cache(maxsize=1 << 13)
def _walk(block: Block, tiling: Tiling, layouts: tuple[Layout | None, ...], lanes: int) -> _Walk:
    lengths = dict.fromkeys(block.axes, 1) | {axis: extent(block.nest, axis) for axis in block.fold_axes}
    for axis, length in ((tiling.lanes, tiling.vectors * lanes), (tiling.rows, tiling.height)):
        if axis in tiling.order:
            lengths[axis] = min(length, extent(block.nest, axis))
    stages, trips, depths = [dict(lengths)], [], []
    for axis in reversed(tiling.order):
        if (length := extent(block.nest, axis)) > lengths[axis]:
            trips.append(length / lengths[axis])
            depths.append(-1)
            lengths[axis] = length
            stages.append(dict(lengths))
    for depth in range(len(block.nest), 0, -1):
        outer, inner, band = block.nest[: depth - 1], block.nest[:depth], block.nest[depth - 1].band
        ratios = [extent(outer, axis) / extent(inner, axis) for axis in band]
        trips.append(
            prod(ratio if axis in lengths else -(-ratio // 1) for axis, ratio in zip(band, ratios, strict=True))
        )
        depths.append(depth)
        lengths |= {axis: extent(outer, axis) for axis in band if axis in lengths}
        stages.append(dict(lengths))
    footprints = []
    for memory, layout in zip(block.memories, layouts, strict=True):
        strides = _strides(memory, layout, lanes)
        # Outside its own nest a buffer is the same memory at every turn.
        last = len(stages) - 1 - (min(len(memory.nest), len(block.nest)) if isinstance(memory, Buffer) else 0)
        spans = (tuple((step, stages[min(n, last)][axis]) for step, axis in strides) for n in range(len(stages)))
        footprints.append([_footprint(span, _itemsize(memory)) for span in spans])
    return _Walk(trips, depths, footprints)


def _itemsize(memory: Memory) -> int:
    if isinstance(memory, Buffer):
        return memory.dtype.itemsize
    return (memory.base if isinstance(memory, Lookup) else memory).stored.itemsize


@lru_cache(maxsize=1 << 13)
def _strides(memory: Memory, layout: Layout | None, lanes: int) -> list[tuple[int, Var]]:
    """Each axis with its stride in elements, smallest first. Zero stands for whatever keeps a tile dense."""
    address: Index
    match memory:
        case Buffer():
            assert layout is not None
            if layout.panel:
                return [(0, axis) for axis in layout.order]
            address = place(memory, layout, lanes)[0]
        case Lookup(base, offset):
            scattered = [(base.size + 1, axis) for axis in offset.axes - base.axes]
            return [*_strides(base, None, lanes), *scattered]
        case Load():
            address = memory.address
    steps = [(abs(address.stride(axis) or 0), axis) for axis in address.vars]
    return sorted(steps, key=lambda step: (step[0], step[1].name))


@lru_cache(maxsize=1 << 14)
def _footprint(span: tuple[tuple[int, int], ...], itemsize: int) -> _Footprint:
    run, runs, gap, reach = 1.0, 1.0, 0, 0.0
    for step, length in span:
        if length == 1:
            continue
        if not step:
            run *= length
        elif not gap and step * itemsize <= max(run * itemsize, _LINE):
            run += step * (length - 1)
        elif gap and step <= reach:  # A window: these runs are mostly those already counted.
            runs *= (reach + step * (length - 1)) / reach
            reach += step * (length - 1)
        else:
            gap = gap or step * itemsize
            runs, reach = runs * length, step * length
    size = -(-run * itemsize // _LINE) * _LINE
    return _Footprint(runs * size, runs * max(size, min(gap & -gap, _PAGE)), runs)
