"""The kernels of a term on a GPU, where a group works in shared memory and registers, and the grid in parallel."""

from math import prod

from satura.ir.dag import rewrite
from satura.ir.index import Var
from satura.ir.tiles.gpu.program import LEAST_REUSE
from satura.ir.tiles.nests import Buffer, Level, Nest, extent, tile_sizes
from satura.ir.tiles.program import Block, For, Kernel, Statement, storage
from satura.ir.tiles.terms import Compute, FoldLoop, HornerLoop, Loop, Term, Tile
from satura.ir.values.nodes import Load, Lookup, PartialFold, Value, is_contraction, volume, walk
from satura.schedule.lower import lower

_LARGEST_STAGE = 8192  # elements, of one that no search asked for
_GROUP_WORK = 4096  # positions, in a kernel that has no loops of its own


def lower_for_gpu(term: Term) -> tuple[Kernel, ...]:
    stores = dict(term.stores)
    for buffer, tile in term.stores.items():
        stores[buffer] = _nearer(tile, buffer.nest, buffer.value, stores)
    roots = tuple((root, _nearer(tile, (), root, stores)) for root, tile in term.roots)
    return tuple(map(_on_grid, lower(Term(roots, stores, term.rules), many_threads=True)))


def _nearer(tile: Tile, nest: Nest, value: Value, stores: dict[Buffer, Tile]) -> Tile:
    """The same tile, with sums kept in the nest of their loop, and with stages for what an earlier kernel made."""
    match tile:
        case Loop(level, body):
            inner = _nearer(body, (*nest, level), value, stores)
            if isinstance(inner, FoldLoop | HornerLoop):
                total = Buffer((*nest, level), value, "total")
                stores[total], inner = inner, Compute(total)
            return Loop(level, inner)
        case FoldLoop(level, fn, body):
            return FoldLoop(level, fn, _nearer(body, (*nest, level), value, stores))
        case HornerLoop(level, running, body):
            return HornerLoop(level, running, _nearer(body, (*nest, level), value, stores))
        case Compute(expression) if nest:
            return Compute(_staged(expression, nest, stores))
    return tile


def _staged(expression: Value, nest: Nest, stores: dict[Buffer, Tile]) -> Value:
    def size(axes: frozenset[Var]) -> int:
        return prod(extent(nest, axis) for axis in axes)

    values, made = walk([expression]), dict[Value, Value]()
    for fold in (x for x in values if isinstance(x, PartialFold) and is_contraction(x)):
        for x in walk([fold.x]):
            far = isinstance(x, Buffer) and not x.nest and not x.axes.isdisjoint(fold.band)
            if far and size(fold.x.axes - x.axes) >= LEAST_REUSE and size(x.axes) <= _LARGEST_STAGE:
                made[x] = stage = Buffer(nest, x, "stage")
                stores[stage] = Compute(x)
    return rewrite([expression], done=made)[0] if made else expression


def _on_grid(kernel: Kernel) -> Kernel:
    """A block at the top would have one group to itself, so it gets a loop."""
    match kernel.body:
        case (Block() as block,) if axes := independent_axes(block):
            positions = max(1, _GROUP_WORK // volume({*block.fold_axes, *block.axes}.difference(axes)))
            nest = (Level(axes, tile_sizes(axes, positions), False),)
            return Kernel((For(nest, (Block(nest, block.target, block.axes, block.expression),), True),), kernel.once)
    return kernel


def independent_axes(block: Block) -> tuple[Var, ...]:
    """The axes along which no position of a block waits for another."""
    if not isinstance(block.target, Lookup):
        return tuple(axis for axis in block.axes if axis not in block.scanned)
    # Updates cannot collide if the part of their address that is known differs.
    address, reach = block.target.base.address, 0
    for atom, factor in sorted(address.terms, key=lambda term: abs(term[1])):
        if not isinstance(atom, Var) or abs(factor) <= reach:
            return ()
        reach += abs(factor) * atom.hi
    return tuple(axis for axis in block.axes if axis in address.vars)


def is_stage(buffer: Buffer) -> bool:
    return isinstance(buffer.value, Load | Buffer)


def streamed_copies(kernel: Kernel) -> list[Block]:
    """The blocks that only copy from global memory to a stage, anew in each turn of a loop that a group runs."""

    def search(body: tuple[Statement, ...], looping: bool) -> list[Block]:
        found = []
        for x in body:
            if isinstance(x, For):
                found += search(x.body, True)
            elif looping and isinstance(x.target, Buffer) and is_stage(x.target) and x.target.nest == x.nest:
                found += [x] * (x.expression is x.target.value and storage(x.memories[0]) not in kernel.written)
        return found

    return search(kernel.inside, False)
