"""Interpolation and border modes, for the front ends' resizing, padding and grid sampling."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product

from satura.composite import indexing, reductions, views
from satura.composite import pointwise as pw
from satura.composite.pointwise import widening
from satura.errors import ShapeError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Iota, Node, constant

Border = Callable[[Node, int], Node]  # from any position to one inside a dim of the given size
Taps = list[tuple[Node, Node]]  # positions and their weights


def take(x: Node, dim: int, index: Node) -> Node:
    """NumPy's `take`, except that nothing wraps."""
    return indexing.gather(x, indexing.advanced(x.shape, [*[None] * dim, index]))


def clamped(position: Node, size: int) -> Node:
    return pw.clamp(position, 0, size - 1)


def wrapped(position: Node, size: int) -> Node:
    return pw.binary("mod", position, size)


def reflected(position: Node, size: int) -> Node:
    """Mirrored in the first and the last element."""
    period = max(2 * size - 2, 1)
    phase = wrapped(position, period)
    return pw.minimum(phase, pw.sub(period, phase))


def mirrored(position: Node, size: int) -> Node:
    """Mirrored in the outer edges of the first and the last element, which so appear twice."""
    phase = wrapped(position, 2 * size)
    return pw.minimum(phase, pw.sub(2 * size - 1, phase))


def linear_kernel(distance: Node) -> Node:
    return pw.relu(pw.sub(1, pw.absolute(distance)))


def cubic_kernel(distance: Node, a: float = -0.75) -> Node:
    """Keys's kernel, in factors, so that it is exactly 0 at integer distances."""
    d = pw.absolute(distance)
    inner = pw.mul(pw.sub(d, 1), pw.sub(pw.mul(pw.sub(pw.mul(d, a + 2), 1), d), 1))
    outer = pw.mul(pw.mul(pw.sub(d, 1), a), pw.power(pw.sub(d, 2), 2))
    return pw.where(pw.le(2, d), 0, pw.where(pw.le(d, 1), inner, outer))


@widening
def filtered(x: Node, dim: int, index: Node, weights: Node) -> Node:
    """Along `dim`, element `n` is the sum over `t` of `x[index[n, t]] * weights[n, t]`."""
    taps = take(x, dim, index)
    weighted = pw.mul(taps, views.place(pw.cast(weights, x.dtype), taps.shape, [dim, dim + 1]))
    return reductions.fold(weighted, "add", (dim + 1,))


def taps_at(point: Node, count: int) -> Taps:
    """The 1, 2 or 4 elements around `point`, for nearest, linear or cubic interpolation."""
    # A point that is too large for an integer is still outside after this.
    point = pw.clamp(point, -(2.0**40), 2.0**40)
    if count == 1:
        return [(pw.cast(pw.unary("round", point), DType.int64), constant(1, point.dtype))]
    base, kernel = pw.unary("floor", point), linear_kernel if count == 2 else cubic_kernel
    first, fraction = pw.cast(base, DType.int64), pw.sub(point, base)
    return [(pw.add(first, n), kernel(pw.sub(fraction, n))) for n in range(1 - count // 2, 1 + count // 2)]


def sampled(x: Node, taps: Sequence[Taps], border: Border | None) -> Node:
    """`x` is (batch, channels, ...), and has taps of shape (batch, ...) for each further dim. No border means zeros."""
    if len(taps) != len(x.shape) - 2 or taps[0][0][0].shape[0] != x.shape[0]:
        raise ShapeError(f"points of shape {taps[0][0][0].shape} in {len(taps)} dims do not fit shape {x.shape}")
    shape = (*x.shape[:2], *taps[0][0][0].shape[1:])

    def over_channels(y: Node) -> Node:
        return views.place(y, shape, [0, *range(2, len(shape))]) if y.shape else y

    terms = []
    for corner in product(*taps):
        wanted = [position for position, _ in corner]
        read = [(border or clamped)(position, size) for position, size in zip(wanted, x.shape[2:], strict=True)]
        value = indexing.gather(x, (Iota(shape, 0), Iota(shape, 1), *map(over_channels, read)))
        if border is None:
            value = pw.where(over_channels(reduce(pw.both, map(pw.eq, wanted, read))), value, 0)
        weight = reduce(pw.mul, (weight for _, weight in corner))
        terms.append(pw.mul(value, over_channels(pw.cast(weight, x.dtype))))
    return reduce(pw.add, terms)
