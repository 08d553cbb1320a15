"""A deal for each block, and a home for each buffer. The busiest block chooses first, and others may follow."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from math import prod

from satura.cost.gpu.work import work
from satura.ir.index import Var, flatten
from satura.ir.tiles.gpu.layouts import FRAGMENT, AxisLayouts, ThreadLayout, by_name, views
from satura.ir.tiles.gpu.program import (
    Allocation,
    GpuProgram,
    LaunchConfig,
    contiguous_axis,
    copy_pack,
    global_allocation,
    in_words,
    loads_as_matrix,
    narrowest,
)
from satura.ir.tiles.nests import Buffer, cuts, extent
from satura.ir.tiles.program import Block, Kernel, MemoryRef, blocks
from satura.ir.tiles.terms import Pins
from satura.ir.values.nodes import Band
from satura.schedule.gpu.lower import is_stage, streamed_copies
from satura.schedule.gpu.thread_layouts import candidate_layouts
from satura.schedule.order import pin_key, priority
from satura.targets.device import Gpu

# What is settled of a local buffer: its spreads while it can stay in registers, and its home if it cannot.
_Known = tuple[AxisLayouts | None, Allocation]
_HIDDEN = 8  # A wait costs a multiprocessor about this many times less than it lasts.


def arrange(
    kernels: tuple[Kernel, ...], gpu: Gpu, lanes: Mapping[Band, Var], pins: Pins, config: LaunchConfig
) -> GpuProgram:
    chosen: dict[Block, ThreadLayout] = {}
    known: dict[Buffer, _Known] = {}
    for block in sorted(dict.fromkeys(blocks(x for kernel in kernels for x in kernel.body)), key=priority):
        settled = tuple(known.get(x) for x in _locals(block))
        options = _options(block, settled, lanes.get(block.contracted or ()), config, gpu)
        chosen[block], states = options[min(pins.get(pin_key(block), (None, 0))[1], len(options) - 1)]
        known.update(zip(_locals(block), states, strict=True))
    registers = {buffer: spreads for buffer, (spreads, _) in known.items() if spreads is not None}
    shared = {buffer: home for buffer, (spreads, home) in known.items() if spreads is None}
    copies = (
        [x for kernel in kernels for x in streamed_copies(kernel)] if config.stages > 1 and gpu.copies_async else []
    )
    ahead = frozenset(x for x in copies if isinstance(x.target, Buffer) and copy_pack(x, chosen[x], shared[x.target]))
    return GpuProgram(kernels, chosen, registers, shared, ahead, config, gpu.shuffles)


def _locals(block: Block) -> list[Buffer]:
    return [x for x in block.memories if isinstance(x, Buffer) and x.is_local]


@lru_cache(maxsize=1 << 13)
def _options(
    block: Block, settled: tuple[_Known | None, ...], lanes: Var | None, config: LaunchConfig, gpu: Gpu
) -> list[tuple[ThreadLayout, list[_Known]]]:
    """Each deal, best first, with what it would settle of the block's local buffers."""
    before = dict(zip(_locals(block), settled, strict=True))
    held = sorted((state[0] for state in settled if state and state[0]), key=lambda spreads: -len(spreads))
    given = tuple(pair for spreads in held for pair in spreads)
    found = []
    candidates = candidate_layouts(block, given, lanes, config, gpu)
    for deal in candidates:
        after = {x: _settle(x, state, block, deal, gpu) for x, state in before.items()}
        if deal.matrix and deal.matrix.side == FRAGMENT and not _has_its_factors(block, deal, after):
            return _options(block, settled, lanes, replace(config, matrix=False), gpu)
        cycles = _cycles(block, deal, before, after, config, gpu) if len(candidates) > 1 else 0
        found.append((cycles, deal, list(after.values())))
    return [(deal, states) for _, deal, states in sorted(found, key=lambda option: option[0])]


def _cycles(
    block: Block,
    deal: ThreadLayout,
    before: Mapping[Buffer, _Known | None],
    after: Mapping[Buffer, _Known],
    config: LaunchConfig,
    gpu: Gpu,
) -> float:
    def home(x: MemoryRef) -> Allocation | None:
        if isinstance(x, Buffer) and x in after:
            return after[x][1] if after[x][0] is None else None
        return global_allocation(x)

    own = work(block, deal, tuple(map(home, block.memories)), config.threads, gpu)
    # A buffer that leaves the registers costs its other users as well.
    evicted = any(state and state[0] is not None and after[x][0] is None for x, state in before.items())
    waits = (own.trips * gpu.latency + own.stalls) / _HIDDEN
    return (own.issues / gpu.issue_rate + own.passes + own.fetched / gpu.l2_rate + waits) * (2 if evicted else 1)


def _has_its_factors(block: Block, deal: ThreadLayout, known: Mapping[Buffer, _Known]) -> bool:
    assert deal.matrix
    for fold in block.folds:
        depth = next(axis for axis in deal.matrix.depths if axis in fold.band)
        for x, outer in zip(deal.matrix.factors(fold), (deal.matrix.rows, deal.matrix.columns), strict=True):
            if not (isinstance(x, Buffer) and loads_as_matrix(x, known[x][1], outer, depth, deal, block.nest)):
                return False
    return True


def _settle(buffer: Buffer, state: _Known | None, block: Block, deal: ThreadLayout, gpu: Gpu) -> _Known:
    """A buffer stays in registers while every block deals it alike, and sees all of it with no loop."""
    ways = {spreads for x, spreads in views(block, deal) if x is buffer}
    spreads = min(ways, key=repr) if len(ways) > 1 else next(iter(ways))
    whole = all(
        min(dealt.step, *cuts(block.nest[len(buffer.nest) :], axis), axis.size) >= extent(buffer.nest, axis)
        for axis, dealt in spreads
    )
    factor = deal.matrix is not None and any(buffer in deal.matrix.factors(fold) for fold in block.folds)
    # The right factor of a product is dealt to several warps at once, so each would compute it again.
    repeated = factor and deal.matrix and (deal.matrix.side == FRAGMENT or deal.matrix.columns in buffer.axes)
    keeps = whole and len(ways) == 1 and not is_stage(buffer) and not repeated and (not state or state[0] == spreads)
    home = state[1] if state else None
    if home is None or (factor and deal.matrix):
        home = _home(buffer, spreads, block, deal, gpu, home)
    return (spreads if keeps else None), home


def _home(
    buffer: Buffer, spreads: AxisLayouts, block: Block, deal: ThreadLayout, gpu: Gpu, earlier: Allocation | None
) -> Allocation:
    """A place in shared memory. Rows lie an odd number of vectors apart, so that a column meets every bank."""
    stored = narrowest(buffer) if gpu.copies_async else in_words(buffer.dtype)
    if not spreads:
        return Allocation(stored, flatten((), ()), 1, True)
    lead = min(spreads, key=lambda pair: (-pair[1].run, min(pair[1].bits, default=99)))[0]
    inner = contiguous_axis(buffer, buffer.nest) or lead
    order = sorted(by_name(buffer.axes), key=lambda axis: axis is inner)
    # A matrix instruction reads its whole register tile, whatever the edge.
    steps = {axis: dealt.step if deal.matrix else 1 for axis, dealt in spreads}
    shape = [-(-extent(buffer.nest, axis) // steps[axis]) * steps[axis] for axis in order]
    unit = gpu.vector_bytes // max(stored.itemsize, 2) or 1
    if shape[-1] > unit // 2:
        shape[-1] = (-(-shape[-1] // unit) | (len(shape) > 1)) * unit
    home = Allocation(stored, flatten([axis.index for axis in order], shape), -(-prod(shape) // 16) * 16, True)
    return home if earlier is None else earlier._replace(length=max(earlier.length, _reach(earlier, steps, buffer)))


def _reach(home: Allocation, steps: Mapping[Var, int], buffer: Buffer) -> int:
    """The length that a home needs for tiles of these steps to overhang its edges."""
    last = {axis: -(-extent(buffer.nest, axis) // step) * step - 1 for axis, step in steps.items()}
    return -(-(int(home.address.evaluate(last)) + 1) // 16) * 16
