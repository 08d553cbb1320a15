"""Bounds the box of each argument that one task may touch. Each back end records that for the task planner."""

from collections.abc import Sequence

from satura.codegen.loops import counters
from satura.codegen.source import UNBOUNDED, Extent, Footprint
from satura.ir.index import Index, Var, const
from satura.ir.sizes import hint, symbols_in
from satura.ir.tiles.nests import longest
from satura.ir.tiles.program import Kernel


def grid(kernel: Kernel) -> list[tuple[Var, int, Var]]:
    """The digits of a task's number, most significant first: an axis, the size of its tiles, and their counter."""
    return [digit for loop in kernel.parallel for digit in counters(loop.nest)]


def footprint(kernel: Kernel, arg: int, writes: bool, address: Index | None, size: int, itemsize: int) -> Footprint:
    """The footprint of `address` in an argument of `size` elements. With no address, it is the whole argument."""
    limit, digits = UNBOUNDED if symbols_in(size) else size * itemsize, grid(kernel)
    if address is None:
        return Footprint(arg, writes, 0, limit, (), limit, is_lookup=True)
    nest = kernel.parallel[-1].nest if kernel.parallel else ()
    tiles = {axis: Var(axis.name, 0, longest(nest, axis) - 1).index for axis, *_ in digits}
    for axis, tile, counter in digits:
        tiles[axis] += counter.index * tile
    own = [counter for *_, counter in digits]
    span, box = _extent(address.substitute(tiles), own, size, itemsize), []
    # Each stride of the address is the length of a row in the tensor's own axes. A tile may cover part of each row.
    for row in sorted({n if hint(n) > 0 else -n for _, n in address.terms} - {1}, key=lambda n: (hint(n), repr(n))):
        inside = _extent((address % row).substitute(tiles), own, row, itemsize)
        box += [inside] if any(x != 0 for x in inside.steps) or (inside.start, inside.end) != (0, inside.row) else []
    counts = tuple(counter.length for counter in own)
    if address.symbols or symbols_in(*counts):
        return Footprint(arg, writes, 0, limit, (), limit, box=(span, *box), grid=counts)
    return Footprint(arg, writes, span.start, span.end, span.steps, limit, box=tuple(box))


def _extent(index: Index, digits: Sequence[Var], row: int, itemsize: int) -> Extent:
    # A counter inside a division has no stride, so it stays in `rest`, whose bounds then cover its whole range.
    steps = [index.stride(counter) or 0 for counter in digits]
    rest = index - sum((counter.index * step for counter, step in zip(digits, steps, strict=True)), const(0))
    return Extent(row * itemsize, rest.lo * itemsize, (rest.hi + 1) * itemsize, tuple(x * itemsize for x in steps))
