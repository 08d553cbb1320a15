"""The register tiles that a block can run with, and the cycles that each takes with its data in L1."""

from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import NamedTuple

from satura.cost.arithmetic import instructions
from satura.ir.dtypes import DType
from satura.ir.index import Var
from satura.ir.tiles.nests import Buffer, cuts, extent, tile_lengths, trip_count
from satura.ir.tiles.program import Block, MemoryRef, RegisterTile
from satura.ir.values.nodes import Apply, Load, Lookup, PartialFold, Prefix, Value, volume
from satura.targets.device import Device

_LATENCY = 4.4  # cycles from one step of an accumulator to the next
_TILE_CYCLES = 14  # to enter and leave the loops of a fold
_HORIZONTAL_CYCLES = 5
_GATHER_CYCLES = 1.2  # for an element that is loaded on its own
_FREE_LOADS = 0.45  # for each instruction. More loads of whole lines keep L1 from being filled meanwhile.
_LINE_LANES = 16
_LONGEST_UNROLLED = 200  # instructions. More would only keep the C compiler busy.

Counts = tuple[float, float, float, float]  # for values along neither axis, the lanes, the rows, and both
Pieces = tuple[tuple[int, int], ...]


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


class _Shape(NamedTuple):
    """All that the choice of a register tile's height and width depends on."""

    steps: tuple[tuple[int, _Work], ...]  # for each band that is folded: its length, and one step
    edge: _Work  # what is done once for each result
    accumulators: int
    spare: int  # registers that a step needs beside accumulators and vector operands
    rows: Pieces
    lanes: Pieces
    fold_tiles: int
    horizontal: bool  # The lanes lie along a folded axis.
    transposes: bool


@lru_cache(maxsize=1 << 14)
def tilings(
    block: Block, inner: tuple[Var | None, ...], wanted: Var | None, device: Device
) -> list[tuple[float, RegisterTile]]:
    """The tilings of a block with their cycles over all turns, best first.

    `inner` is the contiguous axis of each of its buffers, where that is settled. The lanes lie
    along `wanted` if they can.
    """
    known = {memory: axis for memory, axis in zip(block.memories, inner, strict=True) if axis}
    choices = _lane_axes(block)
    found = []
    for lanes in [wanted] if wanted in choices else choices:
        for rows in _row_axes(block, lanes, known):
            shape = _shape(block, lanes, rows, known, device)
            untiled = volume(axis for axis in block.axes if axis not in (lanes, rows) and axis not in block.scanned)
            repeats = untiled * _repeats(block)
            order = _order(block, lanes, rows)
            for cycles, height, vectors in _tiles(shape, device):
                tiling = RegisterTile(lanes, vectors, rows if height > 1 else None, height, order)
                found.append((cycles * repeats + 6 * trip_count(block.nest), tiling))
    return sorted(found, key=lambda pair: pair[0])


def stride(memory: MemoryRef, axis: Var | None, known: dict[MemoryRef, Var]) -> int | None:
    """0 or 1 if a step along `axis` stays at an element or goes to the next one."""
    if axis is None or axis not in memory.axes:
        return 0
    match memory:
        case Load(_, address):
            return address.stride(axis)
        case Lookup(base, offset):
            return None if axis in offset.axes else base.address.stride(axis)
    return 1 if known.get(memory, axis) is axis else None


def _repeats(block: Block) -> int:
    """How often loops that the block does not depend on make it do the same again."""
    others = {axis for level in block.nest for axis in level.band}.difference(block.axes, block.fold_axes)
    return prod(_count(block, axis) for axis in others)


def _pieces(block: Block, axis: Var | None) -> Pieces:
    return tile_lengths(axis.size, cuts(block.nest, axis)) if axis else ((1, 1),)


def _count(block: Block, axis: Var) -> int:
    return sum(count for _, count in _pieces(block, axis))


def _lane_axes(block: Block) -> list[Var | None]:
    if isinstance(block.target, Lookup):
        return [None]  # Lanes of an update could collide.
    shared = [axis for axis in block.fold_axes if all(axis in fold.band for fold in block.folds)]
    axes = [axis for axis in (*reversed(block.axes), *shared) if axis not in block.scanned]
    return [axis for axis in axes if extent(block.nest, axis) > 1] or [None]


def _stepped_reads(block: Block) -> list[MemoryRef]:
    return [x for values in block.phases[0].values() for x in values if isinstance(x, MemoryRef)]


def _row_axes(block: Block, lanes: Var | None, known: dict[MemoryRef, Var]) -> list[Var | None]:
    """The axes worth unrolling: those that share a fold's loads, or that let a strided load be transposed."""
    if isinstance(block.target, Lookup):
        return [None]
    axes = [x for x in block.axes if x is not lanes and extent(block.nest, x) > 1 and x not in block.scanned]
    if block.folds:
        return [axis for axis in axes if any(axis not in x.axes for x in _stepped_reads(block))] or [None]
    return [None, *(x for x in axes if any(_transposes(memory, lanes, x, known) for memory in block.memories[:-1]))]


def _transposes(memory: MemoryRef, lanes: Var | None, rows: Var | None, known: dict[MemoryRef, Var]) -> bool:
    plain = not isinstance(memory, Lookup) and memory.dtype is DType.float32
    return plain and stride(memory, lanes, known) not in (0, 1) and stride(memory, rows, known) == 1


def _shape(block: Block, lanes: Var | None, rows: Var | None, known: dict[MemoryRef, Var], device: Device) -> _Shape:
    def work(values: list[Value]) -> _Work:
        ops, loads = [0.0] * 4, [0.0] * 4
        for value in values:
            axes = value.axes.union(value.band) if isinstance(value, PartialFold | Prefix) else value.axes
            kind = (lanes in axes) + 2 * (rows in axes)
            ops[kind] += instructions(value)
            if not isinstance(value, MemoryRef):
                continue
            if stride(value, lanes, known) in (0, 1):
                loads[kind] += 1
            elif not block.folds and value is not block.target and _transposes(value, lanes, rows, known):
                ops[kind] += 4
                loads[kind] += 1
            else:
                ops[kind] += device.lanes * 1.5
                loads[kind] += device.lanes * 2
        return _Work((ops[0], ops[1], ops[2], ops[3]), (loads[0], loads[1], loads[2], loads[3]))

    steps, edge = block.phases
    wide = 2 if any(fold.dtype.itemsize == 8 for fold in block.folds) else 1
    busy = any(sum(isinstance(x, Apply) for x in values) > len(block.folds) for values in steps.values())
    return _Shape(
        tuple((volume(axis for axis in band if axis is not lanes), work(values)) for band, values in steps.items()),
        work(edge),
        len(block.folds) * wide,
        1 + busy,
        _pieces(block, rows),
        _pieces(block, lanes),
        prod(_count(block, axis) for axis in block.fold_axes if axis is not lanes),
        lanes in block.fold_axes,
        rows is not None and not block.folds,
    )


def _spans(lengths: Pieces, step: int, unit: int) -> list[tuple[int, int]]:
    """The sizes of register tiles along an axis, in units, with their counts."""
    whole = sum(length // step * count for length, count in lengths)
    rest = [(-(-(length % step) // unit), count) for length, count in lengths if length % step]
    return [(step // unit, whole), *rest]


def _candidates(shape: _Shape, device: Device) -> Iterator[tuple[int, int]]:
    longest, widest = shape.rows[0][0], -(-shape.lanes[0][0] // device.lanes)
    if not shape.steps:
        # Short expressions are unrolled to hide the loop, and long ones to overlap their chains.
        most = min(widest, 4 if sum(shape.edge.instructions) < _LONGEST_UNROLLED else 1)
        yield from [(device.lanes, 1)] if shape.transposes else {(1, min(most, vectors)) for vectors in (4, 2, 1)}
        return
    held = max(step.loads[1] for _, step in shape.steps)
    for vectors in (1, 2, 3, 4, 6, 8):
        free = device.registers - shape.spare - min(held, shape.accumulators) * vectors
        most = min(int(free // (vectors * shape.accumulators)), longest, 14 if vectors > 1 else 12)
        if vectors == 1 or (vectors <= widest and most > 0):
            most = max(most, 1)
            even = -(-longest // -(-longest // most))
            exact = next(height for height in range(most, 0, -1) if longest % height == 0)
            yield from ((height, vectors) for height in {most, even, exact})


@lru_cache(maxsize=1 << 14)
def _tiles(shape: _Shape, device: Device) -> list[tuple[float, int, int]]:
    found = []
    for height, vectors in _candidates(shape, device):
        if shape.transposes and shape.rows[0][0] < height:
            continue
        total = 0.0
        for rows, row_tiles in _spans(shape.rows, height, 1):
            for width, lane_tiles in _spans(shape.lanes, vectors * device.lanes, device.lanes):
                cycles = sum(n * max(step.cycles(rows, width, device.lanes), _LATENCY) for n, step in shape.steps)
                if not shape.horizontal:
                    edge = shape.edge.cycles(rows, width) + (_TILE_CYCLES if shape.steps else 1)
                    cycles += shape.fold_tiles * edge
                total += row_tiles * lane_tiles * cycles
            if shape.horizontal:
                edge = shape.edge.cycles(rows, 1) + rows * shape.accumulators * (_HORIZONTAL_CYCLES + vectors)
                total += row_tiles * shape.fold_tiles * sum(n for _, n in shape.lanes) * (edge + _TILE_CYCLES)
        found.append((total + shape.transposes * _ragged(shape, device.lanes) * _GATHER_CYCLES, height, vectors))
    return found


def _ragged(shape: _Shape, lanes: int) -> int:
    """The elements outside whole squares, which cannot be turned in registers."""
    sides = (shape.rows, shape.lanes)
    every = prod(sum(length * count for length, count in side) for side in sides)
    return every - prod(sum(length // lanes * lanes * count for length, count in side) for side in sides)


def _order(block: Block, lanes: Var | None, rows: Var | None) -> tuple[Var, ...]:
    """A strip of the vector operand serves all rows before the next is touched. Otherwise lanes run innermost."""
    axes = [axis for axis in block.axes if axis not in block.scanned]
    strips = [x for x in _stepped_reads(block) if lanes in x.axes and lanes in block.axes]
    if not block.folds and rows:
        return tuple(sorted(axes, key=lambda axis: (axis is rows, axis is lanes)))
    reusing = {axis for axis in axes if any(axis not in x.axes for x in strips)}
    # Packed weights lie in this order. It follows the loops around the block, so that a task reads one stretch.
    packed = {axis for x in strips if x.fixed and isinstance(x, Buffer) for axis in x.axes}
    inner = {axis for axis in packed if _first_cut(block, axis) > _first_cut(block, lanes)}
    return tuple(sorted(axes, key=lambda axis: (axis in reusing, axis in inner, axis is lanes, axis is rows)))


def _first_cut(block: Block, axis: Var | None) -> int:
    """The depth of the outermost loop over tiles of an axis."""
    return next((depth for depth, level in enumerate(block.nest) if axis in level.band), len(block.nest))
