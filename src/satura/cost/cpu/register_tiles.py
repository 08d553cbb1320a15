"""Prices a block under a given register tile, in cycles with its data in L1.
`schedule/cpu/register_tiles.py` ranks the possible tiles by it.
"""

from collections.abc import Iterable, Set
from functools import partial
from math import gcd, prod
from typing import NamedTuple

from satura.cost.arithmetic import instructions
from satura.cost.common import share_needed
from satura.ir.dtypes import DType
from satura.ir.functions import DOTS
from satura.ir.index import Var, vars_in
from satura.ir.sizes import hint
from satura.ir.tiles.inner_loops import Slide
from satura.ir.tiles.interiors import interior_of
from satura.ir.tiles.nests import Window, extent, lengths_in, tiled_axes, tiles_along, trip_count
from satura.ir.tiles.offsets import is_regular
from satura.ir.tiles.program import ROWS_ACROSS, Block, MemoryRef, RegisterTile, fills_a_square
from satura.ir.tiles.sliding import shifted_reads, slide_of
from satura.ir.values.halos import leaders
from satura.ir.values.lookups import index_arithmetic, is_scalar_step
from satura.ir.values.nodes import Apply, Load, Lookup, PartialFold, Prefix, Value, volume, walk
from satura.targets.device import PAGE, Device
from satura.targets.dots import Instruction

_LATENCY = 4.1  # cycles from one step of an accumulator to the next
_LONG_LATENCY = 1.3  # cycles for each instruction of a function such as exp, unless others run beside it
_TILE_CYCLES = 10  # to enter and leave the loops of a fold
_HORIZONTAL_CYCLES = 3
_GATHER_CYCLES = 1.2  # for an element that is loaded on its own
_FREE_LOADS = 0.45  # loads per instruction. More than that, of whole cache lines, delay the refilling of L1.
_LINE_LANES = 16  # A vector of this many lanes is a whole cache line.
_FREE_WAYS = 7  # of a set of L1, beside those that the other factor streams through
_EVICTED_CYCLES = 0.3  # in each step, for each row beyond them
_STRADDLE = 1.5  # further loads for a vector that lies in two lines
_LANE_LOADS = 1.25  # for each lane of a gather
_SHUFFLES = 6  # instructions for each row of a transposed square. Only one port runs them.
_SCALAR_OP = 0.5  # vector instructions. What all lanes of an offset share is computed in other units.
_AT_EDGES = 0.2  # of its instructions are left to a select that is made only on the edges
_MOSTLY_NEEDED = 0.9
_ENTRY_CYCLES = 6  # to enter a block
_MATRIX_CYCLES = 100  # from the last product of matrices until their rows can be read
_SHAPE_CYCLES = 600  # to give the matrix registers another shape, and then the first one again

# Counts for the values that vary with neither axis of a register tile, with its lanes, with its rows, and with both.
Counts = tuple[float, ...]
TileLengths = tuple[tuple[int, int], ...]
InnerAxes = dict[MemoryRef, Var]  # The contiguous axis of each buffer whose layout is already chosen.


class _Work(NamedTuple):
    instructions: Counts
    loads: Counts

    def cycles(self, height: int, vectors: int, lanes: int = 0) -> float:
        a, b = self
        ops = a[0] + a[1] * vectors + (a[2] + a[3] * vectors) * height
        loads = b[0] + b[1] * vectors + (b[2] + b[3] * vectors) * height
        is_outer_product = b[1] and b[2] and not b[3]
        crowding = max(0, loads - _FREE_LOADS * ops) / 3 if is_outer_product and lanes >= _LINE_LANES else 0
        # Two arithmetic and two load ports, four instructions a cycle, and never quite all at once.
        return max(ops / 2, loads / 1.55, (ops + loads + 2) / 4) + loads / 40 + crowding


class BlockProfile(NamedTuple):
    """All that a block's cycles depend on, beside the height and width of its register tile."""

    steps: tuple[tuple[int, _Work], ...]  # for each band that is folded: its length, and one step
    epilogue: _Work  # what is done once for each result
    accumulators: int
    spare: float  # registers that a step needs beside accumulators and vector operands
    held: float  # those operands, for each vector of the tile's width
    chain: float  # the least cycles of a step, however few vectors it has
    rows: TileLengths
    lanes: TileLengths
    fold_tiles: int  # How often each result is finished, because loops around the block cut its folds.
    horizontal: bool  # The lanes lie along a folded axis.
    transposes: bool  # The tile is a square that is transposed in registers.
    kept_rows: int  # as many as L1 keeps


def _stride(memory: MemoryRef, axis: Var | None, known: InnerAxes) -> int | None:
    """The stride in elements, if it is known. A buffer with no layout yet is taken to be contiguous along `axis`."""
    if axis is None or axis not in memory.axes:
        return 0
    match memory:
        case Load(_, address):
            return address.stride(axis)
        case Lookup(base, offset):
            return None if axis in offset.axes else base.address.stride(axis)
        case Window():
            moving = [x for x in memory.over if axis in memory.positions[x].vars]
            is_inner = moving == [known.get(memory, moving[0])]
            return memory.positions[moving[0]].stride(axis) if is_inner else None
    return 1 if known.get(memory, axis) is axis else None


def _straddles(memory: MemoryRef, lanes: Var | None, device: Device) -> bool:
    """Whether most of its vectors are unaligned, so that some lie in two cache lines."""
    if isinstance(memory, Window):
        return any(lanes in at.vars and (len(at.terms) > 1 or hint(at.offset) % device.lanes) for at in memory.index)
    if not isinstance(memory, Load) or memory.stored.itemsize < 4:
        return False
    return any(
        hint(x) % device.lanes for x in (memory.address.offset, *(n for x, n in memory.address.terms if x is not lanes))
    )


def _is_shuffled(memory: MemoryRef, stride: int | None) -> bool:
    """Whether a read's lanes lie so close together that whole vectors are loaded and then shuffled."""
    is_near = stride in (-1, 2) or (stride is None and isinstance(memory, Lookup) and is_regular(memory.offset))
    return is_near and memory.dtype.itemsize <= 4


def recomputations(block: Block) -> int:
    """How often a block computes the same elements, because it is inside loops over axes that it lacks."""
    others = tiled_axes(block.nest).difference(leaders(block.axes), block.fold_axes)
    return prod(tiles_along(block.nest, axis) for axis in others)


def block_cycles(block: Block, lanes: Var | None, rows: Var | None, planes: Iterable[float]) -> list[float]:
    """Scale each result of `plane_cycles` up to all of the block's other axes and all iterations of its nest."""
    others = (axis for axis in block.axes if axis not in (lanes, rows) and axis not in block.scanned)
    untiled = prod(sum(length * count for length, count in lengths_in(block.nest, axis)) for axis in others)
    repeats, entries = untiled * recomputations(block), _ENTRY_CYCLES * trip_count(block.nest)
    return [cycles * repeats + entries for cycles in planes]


def computed_share(block: Block, tiling: RegisterTile, lanes: int) -> float:
    """The share of a block's register tiles that its own mask does not skip. To skip few is not worth the tests."""
    if tiling.matrix or not (interior := interior_of(block)):
        return 1.0
    axes = sorted(vars_in(interior.bounds), key=repr)
    share = share_needed(interior.bounds, tuple((x, min(tiling.step(x, lanes), extent(block.nest, x))) for x in axes))
    return share if share < _MOSTLY_NEEDED else 1.0


def _lengths(block: Block, axis: Var | None) -> TileLengths:
    return lengths_in(block.nest, axis) if axis else ((1, 1),)


def can_transpose(memory: MemoryRef, lanes: Var | None, rows: Var | None, known: InnerAxes) -> bool:
    """Whether a read that is strided along the lanes can be loaded along the rows and transposed in registers."""
    plain = not isinstance(memory, Lookup) and memory.dtype is DType.float32
    return plain and _stride(memory, lanes, known) not in (0, 1) and _stride(memory, rows, known) == 1


def _is_stored_across(target: MemoryRef, lanes: Var | None, rows: Var | None, known: InnerAxes) -> bool:
    is_single = not isinstance(target, Load) or target.stored is DType.float32
    return is_single and can_transpose(target, lanes, rows, known)


def _rows_in_l1(block: Block, rows: Var | None) -> int:
    """How many rows of a register tile L1 keeps from one step of a fold to the next. If they lie a large power of two
    apart, they all fall into a few sets."""
    reads = (x for values in block.phases.steps.values() for x in values if isinstance(x, Load))
    apart = (abs(hint(x.address.stride(rows) or 0)) * x.stored.itemsize for x in reads if rows in x.axes and rows)
    return _FREE_WAYS * min((PAGE // gcd(PAGE, x) for x in apart if x), default=PAGE)


def _slots(value: Value, device: Device) -> float:
    row = device.instruction(value.fn) if isinstance(value, Apply) and value.fn in DOTS else None
    return row.slots if row else instructions(value)


def block_profile(block: Block, lanes: Var | None, rows: Var | None, known: InnerAxes, device: Device) -> BlockProfile:
    offsets = set(filter(is_scalar_step, index_arithmetic(block.memories)))

    def work(values: list[Value], rare: Set[Value] = frozenset()) -> _Work:
        ops, loads = [0.0] * 4, [0.0] * 4
        for value in values:
            axes = value.axes.union(value.band) if isinstance(value, PartialFold | Prefix) else value.axes
            kind = (lanes in axes) + 2 * (rows in axes)
            # A scan along the lanes takes a round of two folds, an exchange and a select for each bit of a lane.
            rounds = device.lanes.bit_length() - 1 if isinstance(value, Prefix) and lanes in value.band else 0
            is_scalar = value in offsets and lanes not in axes
            slots = _SCALAR_OP if is_scalar else _slots(value, device) * (1 + 4 * rounds)
            ops[kind] += slots * (_AT_EDGES if value in rare else 1)
            if not isinstance(value, MemoryRef):
                continue
            if (stride := _stride(value, lanes, known)) in (0, 1):
                loads[kind] += 2 if value.dtype.itemsize == 8 and lanes in value.axes else 1
                loads[kind] += (
                    _STRADDLE * device.lanes / _LINE_LANES * bool(stride and _straddles(value, lanes, device))
                )
            elif not block.folds and value is not block.target and can_transpose(value, lanes, rows, known):
                ops[kind] += _SHUFFLES
                loads[kind] += 1
            elif value is block.target and block.folds and _is_stored_across(value, lanes, rows, known):
                ops[kind] += 2 + device.lanes / ROWS_ACROSS
                loads[kind] += 2 * device.lanes / ROWS_ACROSS
            elif value is not block.target and _is_shuffled(value, stride):
                ops[kind] += 6 if stride is None else 3
                loads[kind] += 2
            else:
                ops[kind] += device.lanes * 1.5
                loads[kind] += device.lanes * _LANE_LOADS
        return _Work(tuple(ops), tuple(loads))

    steps, epilogue = block.phases
    wide = 2 if any(fold.dtype.itemsize == 8 for fold in block.folds) else 1
    busy = any(sum(isinstance(x, Apply) for x in values) > len(block.folds) for values in steps.values())
    busy |= any(instructions(fold) > 1 for fold in block.folds)  # A maximum takes further steps to keep a NaN.
    each = [(volume(axis for axis in band if axis is not lanes), work(values)) for band, values in steps.items()]
    spare, held, taps = 1.0 + busy, min(max((x.loads[1] for _, x in each), default=0), len(block.folds) * wide), 1
    if slide := slide_of(block, lanes, rows):
        [(length, step)], taps = each, slide.axis.size
        spare, held = spare + 1 + taps * step.loads[0], taps * held
        each = [(length // taps, _Work(*map(partial(_slid, slide), step, work(list(slide.reads)))))]
    last = work(epilogue, {block.expression, *walk(block.expression.operands[:1])} if interior_of(block) else set())
    transposes = not block.folds and any(can_transpose(x, lanes, rows, known) for x in block.memories[:-1])
    if shifted := [] if transposes else list(shifted_reads(block, rows)):  # Only the last row loads those.
        last = _Work(*(_once(x, y) for x, y in zip(last, work(shifted), strict=True)))
    return BlockProfile(
        tuple(each),
        last,
        len(block.folds) * wide,
        spare,
        held,
        max(_LATENCY * taps, _LONG_LATENCY * max((instructions(x) for own in steps.values() for x in own), default=0)),
        _lengths(block, rows),
        _lengths(block, lanes),
        prod(tiles_along(block.nest, axis) for axis in block.fold_axes if axis is not lanes),
        lanes in block.fold_axes,
        transposes,
        min(_rows_in_l1(block, rows), device.registers),
    )


def _slid(slide: Slide, step: Counts, reads: Counts) -> Counts:
    """All steps along a window at once. Each row adds only as many reads as its pace."""
    shared = (slide.axis.size - slide.pace) * reads[3]
    return tuple(slide.axis.size * x + change for x, change in zip(step, (0, shared, 0, -shared), strict=True))


def _once(counts: Counts, reads: Counts) -> Counts:
    """With `reads` made in one row of a register tile, and not in each."""
    return tuple(x + change for x, change in zip(counts, (*reads[2:], -reads[2], -reads[3]), strict=True))


def _register_tiles(lengths: TileLengths, step: int, unit: int) -> list[tuple[int, int]]:
    """The sizes of the whole and the partial register tiles along an axis, in units, with their counts."""
    whole = sum(length // step * count for length, count in lengths)
    rest = [(-(-(length % step) // unit), count) for length, count in lengths if length % step]
    return [(step // unit, whole), *rest]


def plane_cycles(profile: BlockProfile, height: int, vectors: int, device: Device) -> float:
    """The cycles that register tiles of this size take to cover the axes of the rows and the lanes once."""
    total = 0.0
    for rows, row_tiles in _register_tiles(profile.rows, height, 1):
        for width, lane_tiles in _register_tiles(profile.lanes, vectors * device.lanes, device.lanes):
            evicted = _EVICTED_CYCLES * max(0, rows - profile.kept_rows)
            cycles = sum(
                n * max(x.cycles(rows, width, device.lanes) + evicted, profile.chain) for n, x in profile.steps
            )
            if not profile.horizontal:
                epilogue = profile.epilogue.cycles(rows, width) + (_TILE_CYCLES if profile.steps else 1)
                cycles += profile.fold_tiles * epilogue
            total += row_tiles * lane_tiles * cycles
        if profile.horizontal:
            epilogue = profile.epilogue.cycles(rows, 1) + rows * profile.accumulators * (_HORIZONTAL_CYCLES + vectors)
            total += row_tiles * profile.fold_tiles * sum(n for _, n in profile.lanes) * (epilogue + _TILE_CYCLES)
    return total + (_ragged_cycles(profile, device.lanes) if profile.transposes else 0)


def matrix_cycles(profile: BlockProfile, tile: RegisterTile, instruction: Instruction) -> float:
    """The same for a tile in matrix registers. They take as long to load a row as to multiply one."""
    assert tile.matrix
    depth, [(length, _)], per_row = tile.matrix[1], profile.steps, instruction.slots / 2 / instruction.rows
    heights, total = _register_tiles(profile.rows, tile.height, 1), 0.0
    for rows, row_tiles in heights:
        for width, lane_tiles in _register_tiles(profile.lanes, tile.vectors * instruction.lanes, instruction.lanes):
            steps = length / depth * per_row * max(rows * width, rows + depth * width, instruction.rows)
            ends = _MATRIX_CYCLES + 2 * rows * width + _SHAPE_CYCLES * (rows < tile.height and heights[0][1] > 0)
            cycles = profile.accumulators * (steps + profile.fold_tiles * ends)
            total += row_tiles * lane_tiles * (cycles + profile.fold_tiles * rows * profile.epilogue.cycles(1, width))
    return total


def _ragged_cycles(profile: BlockProfile, lanes: int) -> float:
    """What partial squares add: most of the shuffles of their missing rows, or a load for each element."""
    rows, columns = (_register_tiles(side, lanes, 1) for side in (profile.rows, profile.lanes))
    return sum(
        (1.5 * (lanes - height) if fills_a_square(height, count, lanes) else height * count * _GATHER_CYCLES) * m * n
        for height, m in rows
        for count, n in columns
    )
