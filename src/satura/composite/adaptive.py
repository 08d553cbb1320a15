"""Adaptive pools, for the front ends. They cut each of the last dims into a given number of windows, which may
overlap and differ in size."""

from collections.abc import Sequence
from functools import reduce

from satura.composite import convolution, reductions, views
from satura.composite import pointwise as pw
from satura.composite.pointwise import widening
from satura.ir.functions import identity
from satura.ir.graph.nodes import Iota, Node, Shape
from satura.ir.sizes import symbols_in


def _widest(size: int, count: int) -> int:
    """The length of the longest window, or a bound on it if a size is symbolic."""
    if symbols_in(size, count):
        return size // count + 2 * (size % count != 0)
    return max((-(-(n + 1) * size // count) - n * size // count for n in range(count)), default=0)


def _windows(x: Node, counts: Sequence[int], fill: float) -> Node:
    """Shape (leading dims, which window, where in the window). Short windows end in `fill`."""
    lead = len(x.shape) - len(counts)
    sizes = list(zip(x.shape[lead:], counts, strict=True))
    widths = [_widest(size, count) for size, count in sizes]
    shape = (*x.shape[:lead], *counts, *widths)
    here = views.positions(shape)
    index, valid = here[:lead], []
    for which, inside, (size, count) in zip(here[lead:], here[len(x.shape) :], sizes, strict=False):
        count = max(count, 1)  # noqa: PLW2901
        index.append(which * size // count + inside)
        if size % count:
            valid.append(((which + 1) * size - 1) // count - index[-1])
    return views.view(x, shape, index, valid, fill)


def _fold(x: Node, fn: str, counts: Sequence[int]) -> Node:
    return reductions.fold_last(_windows(x, counts, identity(fn, x.dtype)), fn, len(counts))


def _per_element(pooled: Node, plane: Shape) -> Node:
    """`pooled` divided by the number of elements in each of its windows on `plane`."""
    counts = pooled.shape[-len(plane) :]

    def width(dim: int) -> Node:
        size, count = plane[dim], max(counts[dim], 1)
        if size % count == 0:
            return pw.cast(size // count, pooled.dtype)
        start = pw.mul(Iota(counts, dim), size)
        first, end = (pw.binary("floordiv", pw.add(start, more), count) for more in (0, size + count - 1))
        return pw.cast(pw.sub(end, first), pooled.dtype)

    return pw.div(pooled, reduce(pw.mul, map(width, range(len(plane)))))


@widening
def avg_pool(x: Node, counts: Sequence[int]) -> Node:
    return _per_element(_fold(x, "add", counts), x.shape[-len(counts) :])


@widening
def avg_pool_gradient(grad: Node, plane: Shape) -> Node:
    """Pooling the gradient back to the shape `plane` sums, for each element, just the windows that held it."""
    return _fold(_per_element(grad, plane), "add", plane)


def max_pool(x: Node, counts: Sequence[int]) -> tuple[Node, Node]:
    """The maxima, and their row-major positions in the plane."""
    positions = convolution.peak_positions(x, len(counts), lambda x, fill: _windows(x, counts, fill))
    return _fold(x, "max", counts), positions
