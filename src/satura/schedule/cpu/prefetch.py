"""Decides what the blocks of a CPU program prefetch and how far ahead, to hide main memory behind arithmetic.
`arrange.py` asks for what the cost model prices, and `inner_loops.py` for the rest.
"""

from functools import lru_cache
from math import prod

from satura.cost.arithmetic import instructions
from satura.ir.index import Var, const
from satura.ir.sizes import hint
from satura.ir.tiles.inner_loops import PanelPrefetch, Prefetch
from satura.ir.tiles.nests import Buffer, extent, loop_bound, tiled_axes, tiles_along
from satura.ir.tiles.program import Block, Body, CpuProgram, RegisterTile, is_prefetched, nbytes
from satura.ir.values.halos import leaders
from satura.ir.values.nodes import Band, Load, Lookup, volume, walk
from satura.schedule.cpu.boxes import box_of, cut_axes
from satura.targets.device import CACHE_LINE

_L2_BYTES = 1 << 20  # A smaller tensor may well be in L2.
_SMALL_BYTES = 64 << 10  # A smaller matrix is not worth prefetching.
_AHEAD_BYTES, _AHEAD_STEPS = 4096, 24
_PANEL_BYTES = 256 << 10  # More than this, prefetched a whole panel early, would be evicted from L2 before its use.
_LEAST_ROWS = 4
_LITTLE_REUSE, _MUCH_REUSE, _MANY_PASSES = 8, 192, 48
_BUSY = 10  # instructions per vector. A block with fewer has no time to hide a prefetch in.


def sibling_streams(body: Body, program: CpuProgram) -> dict[Block, list[Prefetch]]:
    """The busiest pointwise block of a loop's body prefetches the large tensors that the body accesses contiguously.

    Those of later blocks are fetched for this iteration, and those of earlier blocks for the next.
    """
    own = [statement for statement in body if isinstance(statement, Block)]
    plain = [block for block in own if block.nest and block.axes and not program.tilings[block].rows]
    busiest = max(plain, key=lambda block: (len(block.axes) + len(block.fold_axes), _work(block)), default=None)
    if busiest is None or busiest.folds or _work(busiest) < _BUSY or not (lanes := program.tilings[busiest].lanes):
        return {}
    level = busiest.nest[-1]
    cut = [(axis, size) for axis, size in zip(level.band, level.sizes, strict=True) if size < axis.size]
    if not cut or leaders(busiest.axes) != set(busiest.axes):  # The tiles of stages are fetched as boxes.
        return {}
    axis, size = cut[-1]
    found: dict[Load, int] = {}
    for number, block in enumerate(own):
        for x in block.memories:
            if x is block.target and block in program.streamed:
                continue
            large = isinstance(x, Load) and hint(x.size) * x.stored.itemsize >= _L2_BYTES
            if large and isinstance(x, Load) and x.axes == set(busiest.axes) and x.address.stride(lanes) == 1:
                if any(_shares_lines(x, other) for other in found):
                    continue
                found.setdefault(x, size * (x.address.stride(axis) or 0) if number <= own.index(busiest) else 0)
    return {busiest: [Prefetch(x, distance) for x, distance in found.items() if distance or x is not busiest.target]}


def _shares_lines(a: Load, b: Load) -> bool:
    """Whether two reads lie within a line of each other, as a stencil's do along a row."""
    apart = a.address - b.address
    return a.slot == b.slot and not apart.terms and abs(hint(apart.offset)) * a.stored.itemsize < CACHE_LINE


@lru_cache(maxsize=1 << 12)
def row_streams(block: Block, tiling: RegisterTile) -> dict[Band, list[Prefetch]]:
    """The folds over each band prefetch later rows of the unpacked matrices that they read with little reuse.

    The hardware prefetcher does not follow short rows, whether they advance together or one after another.
    """
    found: dict[Band, list[Prefetch]] = {}
    for band, values in block.phases.steps.items():
        along, found[band] = tiling.rows if tiling.lanes in band else band[-1], []
        if along is None or tiling.lanes is None or tiling.matrix:
            continue
        for x in values:
            if isinstance(x, Buffer) and x.nest and x.axes > {along, tiling.lanes}:
                found[band] += _next_sources(x, block, along, tiling.lanes)
            if isinstance(x, Lookup):
                found[band] += _next_panel(x, block, tiling.lanes)
            if not isinstance(x, Load):
                continue
            reuse = volume({*block.axes, *band} - x.axes)
            if reuse > 1 and (whole := _next_tile(x, block)):
                found[band].append(whole)
            elif reuse > _LITTLE_REUSE or x.address.stride(tiling.lanes) != 1:
                continue
            elif (step := x.address.stride(along)) is None:
                found[band] += _fields(x, along, tiling.lanes)
            elif step and hint(x.size) * x.stored.itemsize > _SMALL_BYTES:
                # The panels of a register tile are streams of their own, which divide the lookahead between them.
                streams = tiling.height if along is not tiling.rows and tiling.rows in x.axes else 1
                rows = max(_AHEAD_BYTES // streams // (abs(hint(step)) * x.stored.itemsize), _LEAST_ROWS)
                found[band].append(Prefetch(x, step * (max(rows, tiling.height) if along is tiling.rows else rows)))
    return found


def _next_panel(picked: Lookup, block: Block, lanes: Var) -> list[Prefetch]:
    """Which matrix data picks next is not known, but the next panel of this one will be needed."""
    address = picked.base.address
    steps = [address.stride(x) or 0 for x in block.axes if x is not lanes and x in address.vars]
    is_panel = block.contracted and address.stride(lanes) == 1 and lanes not in picked.offset.axes and steps
    is_large = hint(picked.base.size) * picked.base.stored.itemsize >= _L2_BYTES
    return [Prefetch(picked, min(steps, key=hint))] if is_panel and is_large else []


def _next_tile(matrix: Load, block: Block) -> Prefetch | None:
    """A block that makes several passes over its tile would ask for all later rows in the first, and then for none."""
    if not block.contracted or hint(matrix.size) * matrix.stored.itemsize < _L2_BYTES:
        return None
    if prod(extent(block.nest, x) for x in block.axes if x not in matrix.axes) > _MUCH_REUSE:
        return None  # The wait for its lines is then less than a prefetch in each step.
    box, moves = box_of(matrix.address, matrix.stored.itemsize, block.nest), cut_axes(block.nest)
    if not box or box[1] or box[0] > _PANEL_BYTES // 2 or not moves or moves[-1][1] not in matrix.axes:
        return None
    _, axis, size = moves[-1]
    return Prefetch(matrix, size * (matrix.address.stride(axis) or 0) * max(_AHEAD_BYTES // box[0], 1), box[0])


def paces(block: Block, program: CpuProgram) -> dict[Prefetch, tuple[int, int]]:
    """A step asks for at most a line of each stream. Two streams draw more from memory than one."""
    tiles, found = program.inner_steps(block, program.tilings[block].order), {}
    for band, own in program.row_prefetches[block].items():
        for x in (x for x in own if x.whole):
            pace = -(-x.whole // (tiles * program.inner_steps(block, band)))
            streams = max(-(-pace // CACHE_LINE), 2 if pace > CACHE_LINE // 2 else 1)
            found[x] = streams, -(-pace // streams)
    return found


def _fields(words: Load, along: Var, lanes: Var, distance: int | None = None) -> list[Prefetch]:
    """Words that several steps each take a field of are prefetched at an even pace, a share of a row in each step."""
    rest = words.address.substitute({along: const(0), lanes: const(0)})
    last = words.address.substitute({along: const(along.hi), lanes: const(0)}) - rest
    if along.is_symbolic or last.terms or last.symbols or words.may_stray or words.address.stride(lanes) != 1:
        return []
    pace = (last.offset + lanes.size) // along.size
    if not 0 < pace * words.stored.itemsize <= CACHE_LINE:
        return []
    return [Prefetch(words.at(rest + along.index * pace), distance or pace * _AHEAD_STEPS)]


def _next_sources(unpacked: Buffer, block: Block, along: Var, lanes: Var) -> list[Prefetch]:
    """While a few rows are multiplied by a tile of unpacked weights, the words of the next tile can arrive."""
    if volume({*block.axes, *block.fold_axes} - unpacked.axes) > _LITTLE_REUSE:
        return []
    found = []
    loops = [(x, size) for level in unpacked.nest for x, size in zip(level.band, level.sizes, strict=True)]
    for words in (x for x in walk([unpacked.value]) if isinstance(x, Load) and x.address.stride(along) is None):
        moves = [size * step for x, size in loops if size < x.size and (step := words.address.stride(x))]
        found += _fields(words, along, lanes, moves[-1]) if moves and words.axes == unpacked.axes else []
    return found


def epilogue_reads(block: Block, program: CpuProgram) -> list[Prefetch]:
    """Packed weights that a register tile needs once its folds are done can arrive while those run."""
    stepped = {x for values in block.phases.steps.values() for x in values}
    buffers = [x for x in block.memories if isinstance(x, Buffer) and x.fixed and x not in stepped]
    return [Prefetch(x, 0) for x in buffers if stepped and x.axes == set(block.axes) and is_prefetched(x, program)]


def later_factors(body: Body, block: Block, program: CpuProgram) -> list[Prefetch]:
    """A contraction prefetches what its results will be multiplied by, such as their scales."""
    if not block.contracted or program.tilings[block].matrix:
        return []
    later = (
        x
        for each in body[body.index(block) + 1 :]
        if isinstance(each, Block) and each.folds
        for x in each.memories[:-1]
    )
    alike = (x for x in later if isinstance(x, Load) and x.axes == set(block.axes))
    return [Prefetch(x, 0) for x in alike if (lanes := program.tilings[block].lanes) and x.address.stride(lanes) == 1]


def panels(block: Block, program: CpuProgram) -> list[PanelPrefetch]:
    """A fold prefetches the next panel of each packed operand, at an even pace over the work on the current one."""
    tiling, found = program.tilings[block], []
    if tiling.lanes is None or tiling.lanes not in tiling.order:
        return []
    operands = dict.fromkeys((fold.band, x) for fold in block.folds for x in walk([fold.x]) if isinstance(x, Buffer))
    for at in range(tiling.order.index(tiling.lanes), len(tiling.order)):
        axis, inside = tiling.order[at], tiling.order[at + 1 :]
        reuse = program.inner_steps(block, inside)
        for band, x in operands:
            # The loop over `axis` must be the innermost that moves on to another panel.
            if not (is_prefetched(x, program) and x.axes.issuperset([axis, *band]) and x.axes.isdisjoint(inside)):
                continue
            if _is_resident(x, block, program):
                continue
            width = program.layouts[x].panel
            row = width * x.stored.itemsize
            size = row * prod(hint(loop_bound(block.nest, each)) for each in band)
            counts = range(1, -(-tiling.vectors * program.lanes // width) + 1)
            if reuse > 1:
                stride, next_tile = -(-row * min(size, _PANEL_BYTES) // (size * reuse)), axis is tiling.lanes
                distances = dict.fromkeys(counts, 0 if next_tile else size)
            else:  # Panels that are read once are plain streams, which divide the lookahead between them.
                stride, next_tile, distances = row, False, {count: _AHEAD_BYTES // count for count in counts}
            onward = size if next_tile and _folds_on(block, x, band) else 0
            found.append(PanelPrefetch(x, band, stride, axis, next_tile, distances, onward))
    return found


def _folds_on(block: Block, buffer: Buffer, band: Band) -> bool:
    """Whether the innermost loop around a block that moves through a buffer is one along the fold."""
    moving = (level.band for level in reversed(block.nest) if not buffer.axes.isdisjoint(level.band))
    return next(moving, None) == band


def _is_resident(buffer: Buffer, block: Block, program: CpuProgram) -> bool:
    """Whether L2 keeps it over so many iterations that the first of them does not count."""
    passes = prod(tiles_along(block.nest, x) for x in tiled_axes(block.nest) - leaders(buffer.axes))
    return passes >= _MANY_PASSES and hint(nbytes(program, buffer)) <= _PANEL_BYTES // 2


def _work(block: Block) -> float:
    return sum(map(instructions, block.values))
