"""Bounds the bytes of each argument that one task may touch. Each back end records that for the task planner."""

from satura.codegen.loops import counters
from satura.codegen.source import UNBOUNDED, Footprint
from satura.ir.index import Index, Var, const
from satura.ir.sizes import Symbolic
from satura.ir.tiles.nests import longest
from satura.ir.tiles.program import Kernel


def grid(kernel: Kernel) -> list[tuple[Var, int, Var]]:
    """The digits of a task's number, most significant first: an axis, the size of its tiles, and their counter."""
    return [digit for loop in kernel.parallel for digit in counters(loop.nest)]


def footprint(kernel: Kernel, arg: int, writes: bool, address: Index | None, size: int, itemsize: int) -> Footprint:
    """The footprint of `address` in an argument of `size` elements. With no address, it is the whole argument."""
    limit = UNBOUNDED if isinstance(size, Symbolic) else size * itemsize
    digits = grid(kernel)
    if address is None or address.symbols or any(counter.is_symbolic for *_, counter in digits):
        return Footprint(arg, writes, 0, limit, (), limit, is_lookup=address is None)
    nest = kernel.parallel[-1].nest if kernel.parallel else ()
    tiles = {axis: Var(axis.name, 0, longest(nest, axis) - 1).index for axis, *_ in digits}
    for axis, tile, counter in digits:
        tiles[axis] += counter.index * tile
    address = address.substitute(tiles)
    # A counter inside a division has no stride, so it stays in `rest`, whose bounds then cover its whole range.
    steps = [address.stride(counter) or 0 for *_, counter in digits]
    rest = address - sum((counter.index * step for (*_, counter), step in zip(digits, steps, strict=True)), const(0))
    return Footprint(
        arg, writes, rest.lo * itemsize, (rest.hi + 1) * itemsize, tuple(x * itemsize for x in steps), limit
    )
