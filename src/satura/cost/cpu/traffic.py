"""Estimates the bytes that each block of a kernel moves between the levels of memory, in whole cache lines.
`cost/cpu/model.py` turns them into cycles.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from math import inf, prod
from typing import NamedTuple

from satura.cost.common import miss_rate
from satura.ir.index import Index, Var
from satura.ir.sizes import hint
from satura.ir.tiles.nests import Buffer, Nest, Window, extent, shared_depth, trip_count
from satura.ir.tiles.offsets import is_regular
from satura.ir.tiles.program import (
    Block,
    CpuProgram,
    Kernel,
    Layout,
    MemoryRef,
    RegisterTile,
    base_of,
    blocks,
    buffer_address,
    nbytes,
    storage,
)
from satura.ir.values.halos import leader_of
from satura.ir.values.nodes import Load, Lookup, volume
from satura.targets.device import CACHE_LINE, PAGE, Device

Place = Buffer | int  # the memory of a buffer, or the slot of an argument

_WAYS = 8
_TRACKED = 32  # pages, in which the hardware prefetcher follows streams at once
_USABLE = 0.6  # of L2 and L3. Pages fall into their sets at random, and what streams through pushes out what is kept.
_STAYS, _TENSORS = 0.75, 3  # So much of a tensor stays in L2 between kernels, if that holds so many of its size.
_SHIFT = 8  # positions
_STREAM = 1024  # bytes. Run lengths are judged at the first loop that covers this much of a memory.


class Flow(NamedTuple):
    """The traffic between one block and one memory."""

    memory: MemoryRef
    moved: list[float]  # bytes into L1, L2 and L3
    run: float  # the bytes that the hardware prefetcher follows before it has to start anew
    page: float  # the bytes between two visits to pages that it has lost track of


class _Footprint(NamedTuple):
    size: float  # bytes, in whole lines
    pressure: float  # The cache capacity that it needs, which is more if its stride maps it to few sets.
    run: float
    page: float


class _Walk(NamedTuple):
    """A block's loops from the innermost outward, and each memory's footprint before and after each loop."""

    trips: list[float]
    depths: list[int]  # The depth of the nest around each loop's body. A block's own loops have none: -1.
    footprints: list[list[_Footprint]]


def traffic(
    kernel: Kernel, program: CpuProgram, device: Device, cold: tuple[float, float]
) -> Iterator[tuple[Block, list[Flow]]]:
    """Each block of a kernel, with its flows.

    `cold` is the share of ordinary tensors, and of frozen ones, that is not in L3 at the start.
    """
    # The other cores' scratch takes its part of L3.
    scratch = local_bytes(kernel, program)
    shared = max(device.caches[2] - (device.cores - 1) * scratch / _USABLE, device.caches[2] / device.cores)
    walks, caches = [], (device.caches[0], _USABLE * device.caches[1], _USABLE * shared)
    held: list[dict[Nest, dict[Place, float]]] = []  # for each block, the bytes that it touches in each of its nests
    for block in blocks(kernel.body):
        layouts = tuple(program.layouts.get(x) if isinstance(x, Buffer) else None for x in map(_held, block.memories))
        walk = _walk(block, program.tilings[block], layouts, device.lanes)
        walks.append((block, walk))
        places = [_place(memory, program) for memory in block.memories]
        held.append(
            {
                block.nest[:depth]: _largest(
                    {x: max(own[step].size, _ring_bytes(x, program, depth))}
                    for x, own in zip(places, walk.footprints, strict=True)
                )
                for step, depth in enumerate([*walk.depths, 0])
                if depth >= 0
            }
        )

    def touched_in(nest: Nest, first: int = 0, last: int = len(held)) -> float:
        return sum(_largest(x[nest] for x in held[first : last + 1] if nest in x).values())

    totals = {nest: touched_in(nest) for nest in {nest for each in held for nest in each}}
    latest: dict[Place, int] = {}
    for at, (block, walk) in enumerate(walks):
        sets = [
            totals[block.nest[:depth]] if depth >= 0 else sum(each[step].size for each in walk.footprints)
            for step, depth in enumerate(walk.depths)
        ]
        misses = [[miss_rate(size, capacity) for size in sets] for capacity in caches]
        flows = []
        for memory, footprints in zip(block.memories, walk.footprints, strict=True):
            if memory in _echoes(block):
                continue
            earlier = latest.get(place := _place(memory, program))
            latest[place] = at
            moved = [_reloaded(walk, footprints, *each) for each in zip(misses, caches, strict=True)]
            if earlier is None:
                moved[-1] -= (1 - cold[memory.fixed]) * (whole := footprints[-1].size)
                if isinstance(memory, Load) and not memory.frozen and _is_dealt_out(memory, kernel):
                    moved[1] -= whole * _STAYS * (1 - miss_rate(_TENSORS * whole, device.cores * device.caches[1]))
            else:
                between = touched_in(block.nest[: shared_depth(walks[earlier][0].nest, block.nest)], earlier, at)
                moved = [amount * miss_rate(between, size) for amount, size in zip(moved, caches, strict=True)]
            if isinstance(place, Buffer) and isinstance(memory, Window) and (ring := _ring_bytes(place, program, 0)):
                # Its older lines have waited for a whole iteration.
                older = (ring * trip_count(place.nest) * miss_rate(totals[place.nest], size) for size in caches)
                moved = list(map(max, moved, older))
            run = next((x for x in footprints if x.size >= _STREAM), footprints[-1]).run
            flows.append(Flow(memory, moved, run, next((x.page for x in footprints if x.page < inf), inf)))
        yield block, flows


def local_bytes(kernel: Kernel, program: CpuProgram) -> int:
    """Of all the buffers of one task."""
    return sum(hint(nbytes(program, x)) for x in kernel.written if isinstance(x, Buffer) and x.is_local)


def _ring_bytes(place: Place, program: CpuProgram, depth: int) -> int:
    """All of a ring is in use in each iteration of its own loop, and of those around it."""
    if isinstance(place, Buffer) and program.layouts[place].ring and depth <= len(place.nest):
        return hint(nbytes(program, place))
    return 0


def shared_out(kernel: Kernel) -> tuple[Var, int] | None:
    """The axis along which the cores share a kernel's tasks, and the size of its tiles."""
    cut = (pair for loop in kernel.parallel for pair in zip(loop.level.band, loop.level.sizes, strict=True))
    return next(((axis, size) for axis, size in cut if size < axis.size), None)


def _is_dealt_out(tensor: Load, kernel: Kernel) -> bool:
    """Whether the cores share a tensor by its outermost dim. The neighbours of a kernel are taken to do so, and since
    that is favoured they do: each core then finds in its own cache what it needs."""
    first, _ = shared_out(kernel) or (None, 0)
    own = (x for x in tensor.address.vars if leader_of(x) is first)
    return any(2 * abs(hint(tensor.address.stride(x) or 0)) * x.size > hint(tensor.size) for x in own)


def _place(memory: MemoryRef, program: CpuProgram) -> Place:
    return program.scratch_owners.get(own, own) if isinstance(own := storage(memory), Buffer) else own


def _largest(sizes: Iterable[Mapping[Place, float]]) -> dict[Place, float]:
    found: dict[Place, float] = {}
    for each in sizes:
        for place, size in each.items():
            found[place] = max(found.get(place, 0), size)
    return found


@lru_cache(maxsize=1 << 13)
def _echoes(block: Block) -> frozenset[MemoryRef]:
    """The reads that are an earlier one shifted by a few positions, as in a stencil. Its lines serve them too."""
    firsts: list[MemoryRef] = []
    for memory in block.memories[:-1]:
        if not any(_is_near(memory, first) for first in firsts):
            firsts.append(memory)
    return frozenset(block.memories[:-1]).difference(firsts)


def _is_near(a: MemoryRef, b: MemoryRef) -> bool:
    if isinstance(a, Window) and isinstance(b, Window) and a.buffer is b.buffer:
        shifts = (x - y for x, y in zip(a.index, b.index, strict=True))
        return all(not x.terms and abs(hint(x.offset)) <= _SHIFT for x in shifts)
    if not (isinstance(a, Load) and isinstance(b, Load) and a.slot == b.slot and a.address.terms == b.address.terms):
        return False
    left = hint(a.address.offset - b.address.offset)
    for stride in sorted((abs(hint(n)) for _, n in a.address.terms), reverse=True):
        left -= max(-_SHIFT, min(_SHIFT, round(left / (stride or 1)))) * stride
    return left == 0


def _held(memory: MemoryRef) -> MemoryRef:
    return memory.buffer if isinstance(memory, Window) else memory


def _reloaded(walk: _Walk, footprints: list[_Footprint], misses: list[float], capacity: float) -> float:
    """The bytes brought into one cache: all of a loop's first iteration, and then what is new or was evicted."""
    amount = footprints[0].size
    for trips, usual, before, after in zip(walk.trips, misses, footprints, footprints[1:], strict=False):
        miss = max(usual, miss_rate(before.pressure, capacity)) if before.pressure > before.size else usual
        amount *= miss * trips + (1 - miss) * after.size / before.size
    return amount


@lru_cache(maxsize=1 << 13)
def _walk(block: Block, tiling: RegisterTile, layouts: tuple[Layout | None, ...], lanes: int) -> _Walk:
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
        lengths |= {axis: extent(outer, axis) for axis in lengths if leader_of(axis) in band}
        stages.append(dict(lengths))
    footprints = []
    for memory, layout in zip(block.memories, layouts, strict=True):
        strides = _strides(memory, layout, lanes)
        # Outside its own nest a buffer is the same memory in every iteration.
        last = (
            len(stages) - 1 - (min(len(held.nest), len(block.nest)) if isinstance(held := _held(memory), Buffer) else 0)
        )
        spans = (_span(memory, strides, stages[min(n, last)]) for n in range(len(stages)))
        footprints.append([_footprint(span, base_of(memory).stored.itemsize) for span in spans])
    return _Walk(trips, depths, footprints)


def _span(memory: MemoryRef, strides: list[tuple[int, Var]], lengths: dict[Var, int]) -> tuple[tuple[int, int], ...]:
    """The strides and lengths of the box that a tile touches. Lookups are taken to spread evenly over their table."""
    span = [(step, lengths[axis]) for step, axis in strides]
    if isinstance(memory, Lookup):
        unit = 1
        for step, axis in strides:
            unit *= axis.size if step == unit else 1
        rows = max(1, hint(memory.base.size) // volume(memory.base.axes))
        reads = prod(lengths[axis] for axis in memory.offset.axes - memory.base.axes)
        # Regular offsets move through the table as their axes go on.
        spread = volume(memory.offset.axes - memory.base.axes) if is_regular(memory.offset) else reads
        span = sorted([*span, (unit * max(1, rows // spread), max(1, reads * min(rows, spread) // spread))])
    return tuple(span)


@lru_cache(maxsize=1 << 13)
def _strides(memory: MemoryRef, layout: Layout | None, lanes: int) -> list[tuple[int, Var]]:
    """Each axis with its stride in elements, smallest first. A stride of zero means that the tile is dense."""
    address: Index
    match memory:
        case Buffer():
            assert layout is not None
            if layout.panel:
                return [(0, axis) for axis in layout.order]
            address = buffer_address(memory, layout, lanes)[0]
        case Window(buffer):
            assert layout is not None
            address = buffer_address(buffer, layout, lanes)[0].substitute(memory.positions)
        case Lookup(base):
            address = base.address
        case Load():
            address = memory.address
    steps = [(abs(hint(address.stride(axis) or 0)), axis) for axis in address.vars]
    return sorted(steps, key=lambda step: (step[0], step[1].name))


@lru_cache(maxsize=1 << 14)
def _footprint(span: tuple[tuple[int, int], ...], itemsize: int) -> _Footprint:
    """The footprint of a box with these strides and lengths, smallest stride first."""
    run, runs, gap, covered = 1.0, 1.0, 0, 0.0
    for step, length in span:
        if length == 1:
            continue
        if not step:
            run *= length
        elif not gap and step * itemsize <= max(run * itemsize, CACHE_LINE):
            run += step * (length - 1)
        elif gap and step <= covered:  # The runs overlap those already counted, as in a sliding window.
            runs *= (covered + step * (length - 1)) / covered
            covered += step * (length - 1)
        else:
            gap = gap or step * itemsize
            runs, covered = runs * length, step * length
    size = -(-run * itemsize // CACHE_LINE) * CACHE_LINE
    if gap % CACHE_LINE and run > 1:  # Such runs start anywhere in a line, and may reach into one more.
        size = (run - 1) * itemsize + CACHE_LINE
    followed = size * min(runs, max(1, PAGE // gap) if gap else 1)  # Within a page, strides are prefetched too.
    page = followed if runs * size > _TRACKED * followed and followed < PAGE else inf
    if runs <= _WAYS:
        return _Footprint(runs * size, runs * size, followed, page)
    starts = {number * gap % PAGE // CACHE_LINE for number in range(min(int(runs), 128))}
    sets = {
        (start + line) % (PAGE // CACHE_LINE) for start in starts for line in range(int(min(size, PAGE)) // CACHE_LINE)
    }
    return _Footprint(runs * size, runs * size * PAGE / CACHE_LINE / len(sets), followed, page)
