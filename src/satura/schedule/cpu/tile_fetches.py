"""Pipelines a kernel's memory behind its arithmetic: its busiest block prefetches the tiles that will be read or
written next. Without that, a block that packs or stores short rows waits for one line after another."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import gcd, prod

from satura.cost.cpu.model import wait_for_line
from satura.ir.index import Index, Var
from satura.ir.sizes import hint
from satura.ir.tiles.inner_loops import Fetches, TileFetch
from satura.ir.tiles.nests import Buffer, Nest, Window, extent, trip_count
from satura.ir.tiles.program import Block, Body, CpuProgram, For, Kernel, MemoryRef, blocks, storage
from satura.ir.values.halos import leaders
from satura.ir.values.nodes import Load, Predefined
from satura.schedule.cpu.boxes import Box, box_of, cut_axes
from satura.schedule.cpu.prefetch import sibling_streams
from satura.targets.device import CACHE_LINE, Device

_SMALL_BYTES = 32 << 10  # A smaller tensor takes no time to wait for.
_SHARE_OF_L2 = 1 / 3  # for all that is fetched in one iteration
_WAY_BYTES = 64 << 10  # of L2
_LINES = 8  # in a piece, at most
_BURST = 10  # lines. More at once would fill the buffers for misses, and hold up the product's own loads.
_ISSUE_CYCLES = 2.5  # for each line, with its address
_PERIODS = (64, 32, 16)  # steps of a fold
_HASTE = 1.25  # The last piece is asked for well before the product ends.


def with_fetches(program: CpuProgram, cycles: Mapping[Block, float], device: Device) -> CpuProgram:
    fetches: dict[For, tuple[tuple[Block, ...], Fetches]] = {}
    fetched: dict[Block, dict[MemoryRef, float]] = {}
    for kernel in (x for x in program.kernels if not x.once):
        host = max(blocks(kernel.body), key=cycles.__getitem__)
        loops = list(_loops_around(host, kernel.body))
        for block, streams in sibling_streams(loops[-1].body, program).items() if loops else ():
            fetched[block] = {x.memory: 1.0 for x in streams}
        is_busy = host.contracted or program.tilings[host].rows or any(isinstance(x, Window) for x in host.memories)
        if is_busy and not isinstance(host.expression, Predefined):
            for loop, own in _fetches(kernel, host, loops, fetched, program, device):
                fetches[loop] = _hosts(kernel, host), own
                later = 1 - 1 / _turns(loop, kernel, device)
                fetched.setdefault(host, {}).update((x.memory, later if x.is_next else 1.0) for x in own.tiles)
    return replace(program, fetches=fetches, fetched=fetched)


def _hosts(kernel: Kernel, busiest: Block) -> tuple[Block, ...]:
    """One stencil is over too soon for the memory to keep up, so all that share its loop take part."""
    is_stencil = not busiest.folds and any(isinstance(x, Window) for x in busiest.memories)
    return tuple(x for x in blocks(kernel.body) if x is busiest or (is_stencil and x.nest == busiest.nest))


def _loops_around(block: Block, body: Body) -> Iterator[For]:
    if loop := next((x for x in body if isinstance(x, For) and block in blocks(x.body)), None):
        yield loop
        yield from _loops_around(block, loop.body)


def _turns(loop: For, kernel: Kernel, device: Device) -> float:
    """How many of a loop's iterations follow each other on one core."""
    is_shared = any(loop is x for x in kernel.parallel)
    return max(1, trip_count(loop.nest) / (device.cores if is_shared else trip_count(loop.nest[:-1])))


def _fetches(
    kernel: Kernel,
    host: Block,
    loops: Sequence[For],
    fetched: Mapping[Block, Mapping[MemoryRef, float]],
    program: CpuProgram,
    device: Device,
) -> Iterator[tuple[For, Fetches]]:
    """Each tensor is fetched in the innermost loop that moves its tile."""
    taken = {storage(x.memory) for each in program.row_prefetches[host].values() for x in each}
    streams = (each for block in blocks(kernel.body) for each in program.row_prefetches[block].values())
    taken |= {storage(x.memory) for each in streams for x in each if x.whole}
    taken |= {storage(x) for block in blocks(kernel.body) for x in fetched.get(block, ())}
    taken |= {storage(block.target) for block in blocks(kernel.body) if block in program.streamed}
    hosts = _hosts(kernel, host)
    registers = sum(program.inner_steps(x, program.tilings[x].order) for x in hosts)
    for loop in reversed(loops[max(len(kernel.parallel) - 1, 0) :]):
        inside, room, found = blocks(loop.body), _SHARE_OF_L2 * device.caches[1], []
        tiles = registers * trip_count(host.nest) / trip_count(loop.nest)
        for at, block in enumerate(inside):
            for memory in block.memories:
                if not isinstance(memory, Load | Buffer) or storage(memory) in taken:
                    continue
                if not (box := _far_box(memory, loop.nest, program, device)):
                    continue
                taken.add(storage(memory))
                is_next = at <= inside.index(hosts[-1])
                if _crowding(box) <= room and (not is_next or _turns(loop, kernel, device) > 1):
                    room -= _crowding(box)
                    found.append((memory, box, is_next))
        if found:
            lines = sum(_nbytes(box) for _, box, _ in found) / CACHE_LINE
            bursts = lines / (_BURST * tiles)
            period, turns = _period(host, program, bursts) if bursts > 1 and host.folds else (None, 1)
            yield loop, Fetches([_paced(*each, tiles * turns) for each in found], period)


def _period(host: Block, program: CpuProgram, bursts: float) -> tuple[tuple[Var, int] | None, int]:
    """Where a fold pauses to fetch, and how often it does, if a register tile has lines for so many bursts."""
    tiling, inner = program.tilings[host], 1
    axes = tiling.fold_order(host.contracted or ())
    steps = prod(extent(host.nest, x) for x in axes)
    period = next((x for x in _PERIODS if x * bursts <= _HASTE * steps), _PERIODS[-1])
    if tiling.matrix or tiling.lanes in axes or any(x.is_symbolic for x in axes):
        return None, 1
    for at in reversed(range(len(axes))):
        if inner * (length := extent(host.nest, axes[at])) >= 2 * period:
            size = -(-period // inner)
            return (axes[at], size), -(-length // size) * prod(extent(host.nest, x) for x in axes[:at])
        inner *= length
    return None, 1


def _far_box(memory: Load | Buffer, nest: Nest, program: CpuProgram, device: Device) -> Box | None:
    """A tensor's tile, if each iteration has a new one, which no earlier iteration has left in L2, and which the
    hardware would not bring soon enough."""
    if isinstance(memory, Buffer) and (memory.nest or memory.fixed or memory.role):
        return None
    address, size = (memory.address, memory.size) if isinstance(memory, Load) else program.address(memory)
    if hint(size) * memory.stored.itemsize < _SMALL_BYTES:
        return None
    box = _new_box(address, memory.stored.itemsize, nest, device.caches[1] // 2)
    return box if box and wait_for_line(hint(size) * memory.stored.itemsize, box[0], device) > _ISSUE_CYCLES else None


@lru_cache(maxsize=1 << 12)
def _new_box(address: Index, itemsize: int, nest: Nest, kept: int) -> Box | None:
    moves = None
    for depth, axis, _ in cut_axes(nest):
        moves = axis in leaders(address.vars)
        if not moves and (not (again := box_of(address, itemsize, nest[: depth + 1])) or _nbytes(again) <= kept):
            return None
    return box_of(address, itemsize, nest) if moves else None


def _nbytes(box: Box) -> int:
    return -(-box[0] // CACHE_LINE) * CACHE_LINE * prod(count for count, _ in box[1])


def _crowding(box: Box) -> int:
    """The room that it takes in L2, where runs that lie a power of two apart leave the sets between them unused."""
    run, outer = box
    return _nbytes((max(run, gcd(outer[0][1], _WAY_BYTES) // 2), outer) if outer else box)


def _paced(memory: Load | Buffer, box: Box, is_next: bool, tiles: float) -> TileFetch:
    run, outer = box
    is_aligned = all(x % CACHE_LINE == 0 for x in (run, *(step for _, step in outer)))
    lines = -(-run // CACHE_LINE) + (not is_aligned)
    wanted = _HASTE * lines * prod(count for count, _ in outer) / tiles
    pieces = max(int(lines / max(wanted, 1)), -(-lines // _LINES))
    each = -(-lines // pieces)
    offsets = tuple(min(line * CACHE_LINE, run - 1) for line in range(each))
    steps = tuple(x for x in ((pieces, each * CACHE_LINE), *outer) if x[0] > 1)
    return TileFetch(memory, is_next, offsets, steps, -int(-_HASTE * prod(count for count, _ in steps) // tiles))
