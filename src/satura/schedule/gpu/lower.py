"""From a term to the kernels of a GPU, for search/backends.py. It adds stages in shared memory, accumulators
that stay within a group, and a grid of tasks to what schedule/lower.py does for every device.
"""

from dataclasses import replace
from itertools import chain
from math import prod

from satura.ir.dag import rewrite
from satura.ir.index import Var
from satura.ir.tiles.gpu.program import LEAST_REUSE
from satura.ir.tiles.nests import SHARES, Buffer, Level, Nest, extent, tile_sizes, tiled_axes
from satura.ir.tiles.program import Block, Body, For, Kernel, all_blocks, blocks
from satura.ir.tiles.terms import CarryLoop, Compute, FoldLoop, Loop, MergeLoop, StreamLoop, Term, Tile
from satura.ir.values.lookups import distinct_axes
from satura.ir.values.nodes import Load, Lookup, PartialFold, Value, is_contraction, volume, walk
from satura.schedule.lower import lower

IN_ROWS = "rows"  # the role of a buffer from which results are stored
_LARGEST_STAGE = 8192  # elements in a stage that is added here, and not by the search
_GROUP_WORK = 4096  # positions for each group, in a kernel that has no loops of its own


def lower_for_gpu(term: Term, in_rows: bool = False) -> tuple[Kernel, ...]:
    """`in_rows` is as in `LaunchConfig`."""
    stores = dict(term.stores)
    for buffer, tile in term.stores.items():
        if isinstance(tile, CarryLoop):
            assert isinstance(buffer.value, Buffer)
            stores[buffer] = _localise(tile, (), buffer.value.value, stores)
        else:
            stores[buffer] = _localise(tile, buffer.nest, buffer.value, stores)
    roots = tuple((root, _localise(tile, (), root, stores)) for root, tile in term.roots)
    kernels = tuple(map(_on_grid, _with_shares_inlined(lower(Term(roots, stores, term.rules), many_threads=True))))
    return tuple(map(_stored_in_rows, kernels)) if in_rows else kernels


def _stored_in_rows(kernel: Kernel) -> Kernel:
    """A product's results lie scattered over the threads. A block of its own can store them with another layout."""
    body = kernel.body
    if any(is_contraction(fold) for block in blocks(body) for fold in block.folds):
        for x in (x for x in kernel.inside if isinstance(x, Block) and x.nest and not x.scanned):
            is_global = isinstance(x.target, Load) or (isinstance(x.target, Buffer) and not x.target.is_local)
            if is_global and len(x.axes) > 1 and x.expression.axes == set(x.axes):
                rows = Buffer(x.nest, x.expression, IN_ROWS)
                body = _replaced(
                    body, x, Block(x.nest, rows, x.axes, x.expression), Block(x.nest, x.target, x.axes, rows)
                )
    return Kernel(body, kernel.once)


def _with_shares_inlined(kernels: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
    """A split fold's shares are combined by the one block that reads the total, if that reads each element once."""
    for at, kernel in enumerate(kernels):
        match kernel.body:
            case (Block(_, Buffer() as total, _, PartialFold(_, _, Buffer() as shares) as fold),) if (
                shares.role == SHARES
            ):
                rest = kernels[:at] + kernels[at + 1 :]
                users = [block for block in all_blocks(rest) if total in block.memories]
                if len(users) == 1 and _is_pointwise(users[0], total.axes):
                    old, done = users[0], dict[Value, Value]({total: fold})
                    new = Block(old.nest, old.target, old.axes, rewrite([old.expression], done=done)[0])
                    return _with_shares_inlined(tuple(Kernel(_replaced(x.body, old, new), x.once) for x in rest))
    return kernels


def _is_pointwise(block: Block, axes: frozenset[Var]) -> bool:
    covers = axes == set(block.axes) and axes >= tiled_axes(block.nest)
    return covers and not block.folds and not isinstance(block.target, Lookup)


def _replaced(body: Body, old: Block, *new: Block) -> Body:
    each = (
        [replace(x, body=_replaced(x.body, old, *new))] if isinstance(x, For) else new if x is old else [x]
        for x in body
    )
    return tuple(chain.from_iterable(each))


def _localise(tile: Tile, nest: Nest, value: Value, stores: dict[Buffer, Tile]) -> Tile:
    """The same tile, but a fold accumulates in a local buffer, and reused results of earlier kernels are staged."""
    match tile:
        case Loop(level, body) | MergeLoop(level, body) | CarryLoop(level, _, body):
            inner = _localise(body, (*nest, level), value, stores)
            if isinstance(inner, FoldLoop | StreamLoop):
                total = Buffer((*nest, level), value, "total")
                stores[total], inner = inner, Compute(total)
            return CarryLoop(level, tile.fn, inner) if isinstance(tile, CarryLoop) else type(tile)(level, inner)
        case FoldLoop(level, fn, body):
            return FoldLoop(level, fn, _localise(body, (*nest, level), value, stores))
        case StreamLoop(level, running, Tile() as body):
            return StreamLoop(level, running, _localise(body, (*nest, level), value, stores))
        case Compute(expression) if nest:
            return Compute(_staged(expression, nest, stores))
    return tile


def _staged(expression: Value, nest: Nest, stores: dict[Buffer, Tile]) -> Value:
    def size(axes: frozenset[Var]) -> int:
        return prod(extent(nest, axis) for axis in axes)

    values, made = walk([expression]), dict[Value, Value]()
    for fold in (x for x in values if isinstance(x, PartialFold) and is_contraction(x)):
        for x in walk([fold.x]):
            is_global = isinstance(x, Buffer) and not x.nest and not x.axes.isdisjoint(fold.band)
            if is_global and size(fold.x.axes - x.axes) >= LEAST_REUSE and size(x.axes) <= _LARGEST_STAGE:
                made[x] = stage = Buffer(nest, x, "stage")
                stores[stage] = Compute(x)
    return rewrite([expression], done=made)[0] if made else expression


def _on_grid(kernel: Kernel) -> Kernel:
    """A block outside every loop would run in a single group, so it is given a parallel loop."""
    match kernel.body:
        case (Block() as block,) if axes := independent_axes(block):
            positions = max(1, _GROUP_WORK // volume({*block.fold_axes, *block.axes}.difference(axes)))
            nest = (Level(axes, tile_sizes(axes, positions), False, False),)
            return Kernel((For(nest, (Block(nest, block.target, block.axes, block.expression),), True),), kernel.once)
    return kernel


def independent_axes(block: Block) -> tuple[Var, ...]:
    """The axes along which the positions of a block may be computed in parallel."""
    if not isinstance(block.target, Lookup):
        return tuple(axis for axis in block.axes if axis not in block.scanned)
    return tuple(axis for axis in block.axes if axis in distinct_axes(block.target.base.address))


def is_stage(buffer: Buffer) -> bool:
    """Whether a local buffer is a plain copy of another memory."""
    return isinstance(buffer.value, Load | Buffer)
