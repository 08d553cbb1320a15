"""The sizes and indices that a kernel's code computes with, for whoever must declare its symbols or bound them."""

from collections.abc import Iterator

from satura.ir.index import Index, Var
from satura.ir.sizes import Symbol, hint, symbols_in
from satura.ir.tiles.nests import Window, tiled_axes
from satura.ir.tiles.program import For, Kernel, base_of, blocks, statements
from satura.ir.values.nodes import IndexTest, Load, Lookup, Position


def sizes_and_indices(kernel: Kernel) -> tuple[list[int], list[Index]]:
    sizes, indices = [], [x for loop in statements(kernel.body) if isinstance(loop, For) for x in loop.needed]
    for block in blocks(kernel.body):
        sizes += [axis.length for axis in (*block.axes, *block.fold_axes, *tiled_axes(block.nest))]
        sizes += [axis.length for memory in block.memories for axis in memory.axes]
        loads = [x for x in map(base_of, block.memories) if isinstance(x, Load)]
        sizes += [x.size for x in loads if x.may_stray]
        sizes += [x.base.size for x in block.memories if isinstance(x, Lookup)]
        indices += [x.address for x in loads] + [x.index for x in block.values if isinstance(x, Position | IndexTest)]
        indices += [index for x in block.memories if isinstance(x, Window) for index in x.index]
    return sizes, indices


def symbols_used(kernel: Kernel) -> frozenset[Symbol]:
    sizes, indices = sizes_and_indices(kernel)
    return symbols_in(*sizes).union(*(index.symbols for index in indices))


def magnitudes(index: Index) -> Iterator[int]:
    """Sizes such that no step of computing an index is further from zero than a few times the largest of them."""
    terms = (factor * atom.hi for atom, factor in index.terms)
    yield from (index.offset, sum(-x if hint(x) < 0 else x for x in terms))
    for atom, factor in index.terms:
        yield factor * atom.lo
        yield from () if isinstance(atom, Var) else magnitudes(atom.x)
