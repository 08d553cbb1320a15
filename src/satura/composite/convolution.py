"""Convolutions and pools in any number of dims, for the front ends. Each is a padding, a window and one fold."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from satura.composite import indexing, reductions, views
from satura.composite import pointwise as pw
from satura.composite.linalg import contract
from satura.composite.pointwise import widening
from satura.errors import ShapeError
from satura.ir.functions import identity
from satura.ir.graph.nodes import Iota, Node, Shape, constant
from satura.ir.sizes import Symbolic, at_most, equal, symbols_in


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one dim."""

    size: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    def __post_init__(self) -> None:
        if any(x < 1 for x in (self.size, self.stride, self.dilation)) or self.padding < 0:
            raise ShapeError(f"{self} needs a positive size, stride and dilation, and a padding of 0 or more")

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def count(self, length: int, ceil: bool = False) -> int:
        """The number of windows. With `ceil` the last may stick out, if it starts before the end's padding."""
        count = (length + 2 * self.padding - self.span + (self.stride - 1) * ceil) // self.stride + 1
        if ceil and (count - 1) * self.stride >= length + self.padding:
            count -= 1
        if count < 1:
            raise ShapeError(f"{self} does not fit a dim of size {length}")
        return count


def per_dim(value: int | Sequence[int], rank: int) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    if len(values) not in (1, rank):
        raise ShapeError(f"{value} must be one number, or one for each of {rank} dims")
    return values * (rank // len(values))


def windows(rank: int, *fields: int | Sequence[int]) -> list[Window]:
    """The fields of Window, each given once or for every dim."""
    return [Window(*values) for values in zip(*(per_dim(field, rank) for field in fields), strict=True)]


def _slide(x: Node, along: Sequence[Window], fill: float, ceil: bool = False) -> Node:
    """The windows of `x`, in the shape (leading dims, which window, where in the window)."""
    lead = len(x.shape) - len(along)
    if lead < 0:
        raise ShapeError(f"shape {x.shape} has no {len(along)} dims to slide over")
    counts = [window.count(length, ceil) for window, length in zip(along, x.shape[lead:], strict=True)]
    widths = [
        (w.padding, _overhang((count - 1) * w.stride + w.span - w.padding - length, w.padding + (w.stride - 1) * ceil))
        for w, count, length in zip(along, counts, x.shape[lead:], strict=True)
    ]
    shape = (*x.shape[:lead], *counts, *(window.size for window in along))
    here = views.positions(shape)
    index = [here[lead + n] * w.stride + here[len(x.shape) + n] * w.dilation for n, w in enumerate(along)]
    return views.view(views.pad(x, widths, fill), shape, here[:lead] + index)


def _overhang(needed: int, most: int) -> int:
    """The padding at the end. If `needed` is symbolic it depends on a remainder, so its upper bound is used."""
    return 0 if at_most(needed, 0) else most if isinstance(needed, Symbolic) else needed


def _biased(x: Node, bias: Node | None) -> Node:
    if bias is not None and not views.same_shape(bias.shape, x.shape[1:2]):
        raise ShapeError(f"a bias of shape {bias.shape} does not fit {x.shape[1]} channels")
    return x if bias is None else pw.add(x, views.place(bias, x.shape, [1]))


def _check(x: Node, weight: Node, groups: int, channels: int) -> None:
    has_channels = len(x.shape) == len(weight.shape) and equal(x.shape[1], channels)
    if not has_channels or groups < 1 or not equal(weight.shape[0] % groups, 0):
        raise ShapeError(f"weights of shape {weight.shape} in {groups} groups do not fit an input of shape {x.shape}")


@widening
def conv(x: Node, weight: Node, bias: Node | None, along: Sequence[Window], groups: int = 1) -> Node:
    """`x` is (batch, channels, ...) and `weight` is (outputs, channels in a group, ...)."""
    outputs, channels, *kernel = weight.shape
    _check(x, weight, groups, channels * groups)
    rank = len(along)
    patches = _slide(x, along, 0)
    shape = (x.shape[0], outputs, *patches.shape[2 : 2 + rank], channels, *kernel)
    batch, output, *rest = views.positions(shape)
    channel = output // max(outputs // groups, 1) * channels + rest[rank]
    patches = views.view(patches, shape, [batch, channel, *rest[:rank], *rest[rank + 1 :]])
    return _biased(contract(patches, views.view(weight, shape, [output, *rest[rank:]]), rank + 1), bias)


@widening
def weight_gradient(x: Node, grad: Node, along: Sequence[Window], groups: int = 1) -> Node:
    """The gradient of a convolution's weight, given that of its result or of that result's first windows."""
    batch, outputs, *counts = grad.shape
    rank, channels = len(along), x.shape[1] // groups
    shape = (outputs, channels, *(window.size for window in along), batch, *counts)
    output, channel, *rest = views.positions(shape)
    inside, sample, which = rest[:rank], rest[rank], rest[rank + 1 :]
    channel += output // max(outputs // groups, 1) * channels
    patches = views.view(_slide(x, along, 0), shape, [sample, channel, *which, *inside])
    return contract(patches, views.view(grad, shape, [sample, output, *which]), rank + 1)


@widening
def conv_transpose(
    x: Node, weight: Node, bias: Node | None, along: Sequence[Window], extra: Sequence[int], groups: int = 1
) -> Node:
    """`weight` is (channels, outputs in a group, ...), and `extra` lengthens the result at the end of each dim."""
    _check(x, weight, groups, weight.shape[0])
    lengths = tuple(
        (length - 1) * w.stride - 2 * w.padding + w.span + more
        for length, w, more in zip(x.shape[2:], along, extra, strict=True)
    )
    if any(length < 1 for length in lengths):
        raise ShapeError(f"a transposed convolution of shape {x.shape} would have sizes {lengths}")
    even = all(w.stride == 1 or (w.dilation == 1 and w.size % w.stride == 0) for w in along)
    result = (_polyphase if even else _phase_by_phase)(x, weight, along, lengths, groups)
    for dim, length in enumerate(lengths, 2):
        result = views.narrow(result, dim, 0, length)
    return _biased(result, bias)


def _phase_by_phase(x: Node, weight: Node, along: Sequence[Window], lengths: Shape, groups: int) -> Node:
    """Where outputs differ in their number of taps: one contraction for each `y % stride`, interleaved."""
    counts = [-(-length // w.stride) for length, w in zip(lengths, along, strict=True)]

    def phase(remainders: list[int]) -> Node:
        dim = len(remainders)
        if dim < len(along):
            parts = [phase([*remainders, r]) for r in range(along[dim].stride)]
            interleaved = views.resized(parts[0].shape, dim + 2, counts[dim] * len(parts))
            return views.reshape(indexing.stack(parts, dim + 3), interleaved)
        taps, plain = weight, []
        for dim, (r, w) in enumerate(zip(remainders, along, strict=True), 2):
            common = math.gcd(w.stride, w.dilation)
            first = next((t for t in range(w.size) if (r + w.padding - t * w.dilation) % w.stride == 0), None)
            if first is None:
                return constant(0, x.dtype, (x.shape[0], weight.shape[1] * groups, *counts))
            taps = views.take_range(taps, dim, range(first, w.size, w.stride // common))
            shift = (r + w.padding - first * w.dilation) // w.stride
            plain.append((taps.shape[dim], 1, shift, w.dilation // common))
        return _gathered(x, taps, counts, plain, groups)

    return phase([])


def _polyphase(x: Node, weight: Node, along: Sequence[Window], lengths: Shape, groups: int) -> Node:
    """Where all outputs have equally many taps: one contraction, with lengths rounded up to the stride."""
    padded = [-(-length // w.stride) * w.stride for length, w in zip(lengths, along, strict=True)]
    return _gathered(x, weight, padded, [(w.size // w.stride, w.stride, w.padding, w.dilation) for w in along], groups)


def _gathered(
    x: Node, weight: Node, lengths: Sequence[int], along: Sequence[tuple[int, int, int, int]], groups: int
) -> Node:
    """With `y + shift = stride * q + r`, output `y` is the sum over `t` of `x[q - step * t] * weight[r + stride * t]`.

    `along` gives, for each dim, the number of taps, the stride, the shift and the step.
    """
    rank, channels, outputs = len(along), weight.shape[0] // groups, weight.shape[1]
    shape = (x.shape[0], outputs * groups, *lengths, channels, *(taps for taps, *_ in along))
    batch, output, *rest = views.positions(shape)
    channel = output // max(outputs, 1) * channels + rest[rank]
    sliding = list(zip(rest[:rank], rest[rank + 1 :], along, strict=True))
    read = [(y + shift) // stride - t * step for y, t, (_, stride, shift, step) in sliding]
    tap = [(y + shift) % stride + t * stride for y, t, (_, stride, shift, _) in sliding]
    widths = [(max(-at.lo, 0), max(at.hi + 1 - size, 0)) for at, size in zip(read, x.shape[2:], strict=True)]
    read = [at + before for at, (before, _) in zip(read, widths, strict=True)]
    x = views.view(views.pad(x, widths), shape, [batch, channel, *read])
    return contract(x, views.view(weight, shape, [channel, output % max(outputs, 1), *tap]), rank + 1)


@widening
def max_pool(x: Node, along: Sequence[Window], ceil: bool = False) -> Node:
    return reductions.fold_last(_slide(x, along, identity("max", x.dtype), ceil), "max", len(along))


def max_pool_positions(x: Node, along: Sequence[Window], ceil: bool = False) -> Node:
    return peak_positions(x, len(along), lambda x, fill: _slide(x, along, fill, ceil))


def peak_positions(x: Node, rank: int, slide: Callable[[Node, float], Node]) -> Node:
    """The row-major position in its plane of each window's first maximum, or of its last NaN.

    `slide` gives the windows of a tensor over its last `rank` dims, padded with a number.
    """
    x, over, plane = pw.widen(x), tuple(range(len(x.shape), len(x.shape) + rank)), x.shape[-rank:]
    size = math.prod(plane)
    values = slide(x, identity("max", x.dtype))
    beyond = 2**62 if symbols_in(size) else size  # A fill is a constant, and a small one keeps positions in 32 bits.
    peak, position = reductions.fold(values, "max", over), slide(views.reshape(Iota((size,), 0), plane), beyond)
    first = reductions.fold(
        pw.where(pw.eq(values, reductions.broadcast_back(peak, values, over)), position, size), "min", over
    )
    return pw.where(pw.isnan(peak), reductions.fold(pw.where(pw.isnan(values), position, 0), "max", over), first)


@widening
def avg_pool(
    x: Node, along: Sequence[Window], ceil: bool = False, count_padding: bool = True, divisor: int | None = None
) -> Node:
    total = reductions.fold_last(_slide(x, along, 0, ceil), "add", len(along))
    return per_element(total, x.shape[-len(along) :], along, count_padding, divisor)


def per_element(total: Node, lengths: Shape, along: Sequence[Window], count_padding: bool, divisor: int | None) -> Node:
    """`total` divided by the number of elements in each of its windows on a plane of `lengths`."""
    if divisor is not None:
        return pw.div(total, divisor)
    plane = total.shape[-len(along) :]
    fixed_count, partial = 1, []
    for dim, (w, length) in enumerate(zip(along, lengths, strict=True)):
        low, high = (-w.padding, length + w.padding) if count_padding else (0, length)
        if at_most(low, -w.padding) and at_most((plane[dim] - 1) * w.stride - w.padding + w.size, high):
            fixed_count *= w.size
        else:
            start = pw.sub(pw.mul(Iota(plane, dim), w.stride), w.padding)
            partial.append(pw.sub(pw.minimum(pw.add(start, w.size), high), pw.maximum(start, low)))
    return pw.div(total, pw.cast(pw.mul(reduce(pw.mul, partial), fixed_count), total.dtype) if partial else fixed_count)
