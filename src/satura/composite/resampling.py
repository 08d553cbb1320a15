"""Interpolation and border modes, for the front ends' resizing, padding and grid sampling."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod

from satura.composite import indexing, reductions, views
from satura.composite import pointwise as pw
from satura.composite.pointwise import widening
from satura.errors import ShapeError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Cast, Iota, Node, Shape
from satura.ir.sizes import at_most

Border = Callable[[Node, int], Node]  # from any position to one inside a dim of the given size
_FAR = 2**30  # No float32 tells positions apart this far out.


def take(x: Node, dim: int, index: Node) -> Node:
    """NumPy's `take`, except that nothing wraps."""
    return indexing.gather(x, indexing.advanced(x.shape, [*[None] * dim, index]))


def clamped(position: Node, size: int) -> Node:
    return pw.clamp(position, 0, size - 1)


def wrapped(position: Node, size: int) -> Node:
    return pw.binary("mod", position, size)


def reflected(position: Node, size: int) -> Node:
    """Mirrored in the first and the last element."""
    period = pw.maximum(pw.cast(2 * size - 2, position.dtype), 1)
    phase = pw.binary("mod", position, period)
    return pw.minimum(phase, pw.sub(period, phase))


def reflected_once(position: Node, size: int) -> Node:
    """As `reflected`, but with no division, for positions that are less than `size` outside."""
    return clamped(pw.sub(size - 1, pw.absolute(pw.sub(size - 1, pw.absolute(position)))), size)


def mirrored(position: Node, size: int) -> Node:
    """Mirrored in the outer edges of the first and the last element, which so appear twice."""
    phase = wrapped(position, 2 * size)
    return pw.minimum(phase, pw.sub(2 * size - 1, phase))


def padded(x: Node, shape: Shape, before: Sequence[int], border: Border) -> Node:
    """`x` within `shape`, with so many elements before it along each of its last dims. `border` fills the rest."""
    indices: list[Node] = [Iota(shape, dim) for dim in range(len(shape))]
    for dim, width in enumerate(before, len(shape) - len(before)):
        if (width, shape[dim]) != (0, x.shape[dim]):
            indices[dim] = views.place(border(pw.sub(Iota((shape[dim],), 0), width), x.shape[dim]), shape, [dim])
    return indexing.gather(x, tuple(indices))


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


def grid_point(coordinate: Node, size: int, align_corners: bool) -> Node:
    """The position of a coordinate that runs from -1 to 1, between the centres or the edges of the outer elements."""
    unit = pw.add(coordinate, 1)
    return pw.mul(pw.div(unit, 2), size - 1) if align_corners else pw.div(pw.sub(pw.mul(unit, size), 1), 2)


def _taps(point: Node, count: int, dim: int) -> tuple[Node, Node]:
    """The positions and weights of the `count` elements around `point`, which `dim` runs over."""
    # A point that is too large for an integer is still outside after this.
    point = pw.clamp(point, -_FAR, _FAR)
    base, step = pw.unary("round" if count == 1 else "floor", point), pw.sub(Iota(point.shape, dim), (count - 1) // 2)
    # Bounds on the integer let it and its neighbours be computed in 32 bits. NaN gives some position.
    position = pw.add(pw.cast(pw.clamp(pw.cast(base, DType.int32), -_FAR, _FAR), DType.int64), step)
    kernel = linear_kernel if count == 2 else cubic_kernel
    return position, kernel(pw.sub(pw.sub(point, base), pw.cast(step, point.dtype)))


def sampled(x: Node, grid: Node, locate: Callable[[Node, int], Node], count: int, border: Border | None) -> Node:
    """`x`, of shape (batch, channels, ...), at the points of `grid`, of shape (batch, ..., coordinates).

    The last dim's coordinate comes first, and `locate` turns one into a position. The filter is nearest, linear or
    cubic, with a `count` of 1, 2 or 4 taps along each dim. No border means zeros.
    """
    plane, points = x.shape[2:], grid.shape[:-1]
    if grid.shape[-1] != len(plane) or not views.same_shape(points[:1], x.shape[:1]):
        raise ShapeError(f"a grid of shape {grid.shape} does not fit shape {x.shape}")
    taps = (*[count] * len(plane), *points)
    places, inside, weights = [], [], []
    for dim, size in enumerate(plane):
        coordinate = views.broadcast(views.take_one(grid, len(points), len(plane) - 1 - dim), taps)
        wanted, weight = _taps(locate(pw.widen(coordinate), size), count, dim)
        read = (border or clamped)(wanted, size)
        places.append(pw.mul(read, prod(plane[dim + 1 :])))
        inside.append(pw.eq(wanted, read))
        weights.append(pw.cast(weight, x.dtype))
    result = (*x.shape[:2], *points[1:])
    shape = (*result, count ** len(plane))

    def for_all_channels(y: Node) -> Node:
        stored = views.reshape(Cast(y, y.dtype), (shape[-1], *points))
        return views.place(stored, shape, [len(result), 0, *range(2, len(result))])

    place = reduce(pw.add, places)
    place = place if border else pw.where(reduce(pw.both, inside), place, -1)
    narrow = DType.int32 if at_most(prod(plane), 2**31 - 1) else DType.int64
    place = for_all_channels(pw.cast(place, narrow))
    index = clamped(pw.cast(place, DType.int64), prod(plane))
    values = indexing.gather(views.reshape(x, (*x.shape[:2], prod(plane))), (Iota(shape, 0), Iota(shape, 1), index))
    values = values if border else pw.where(pw.le(0, place), values, 0)
    if count == 1:
        return views.reshape(values, result)
    return reductions.fold(pw.mul(values, for_all_channels(reduce(pw.mul, weights))), "add", (len(result),))
