"""Ops that only move elements, for the front ends and the rewrites. Each gives a View, and nested views compose."""

from collections.abc import Iterable, Sequence
from math import prod

from satura.errors import ShapeError
from satura.ir.graph import decided
from satura.ir.graph.decided import Amount, greatest, if_negative, least
from satura.ir.graph.nodes import Constant, Iota, Node, Shape, View, constant, dims, number, substituted
from satura.ir.index import Index, const, flatten, unflatten
from satura.ir.sizes import at_most, equal, hint


def positions(shape: Sequence[int]) -> list[Index]:
    """The position of an element of `shape`, for writing an index map."""
    return [var.index for var in dims(tuple(shape))]


def axis(dim: int, rank: int) -> int:
    """`dim` counted from the front. A scalar takes 0 and -1."""
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise ShapeError(f"dim {dim} is out of range: it must be from {-rank} to {rank - 1}")
    return dim % rank


def axes(over: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """Dims in rising order. None stands for all."""
    if over is None:
        return tuple(range(rank))
    found = sorted(axis(dim, rank) for dim in (over if isinstance(over, Iterable) else [over]))
    if len(set(found)) < len(found):
        raise ShapeError(f"a dim appears twice in {over}")
    return tuple(found) if rank else ()


def resized(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def larger(a: int, b: int) -> int:
    """`max`, with no guard where it can be proved that one size is never the smaller."""
    return decided.size(decided.greatest(a, b))


def smaller(a: int, b: int) -> int:
    return decided.size(decided.least(a, b))


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    """Sizes that are written differently may be equal under a guard."""
    return len(a) == len(b) and all(x == y or equal(x, y) for x, y in zip(a, b, strict=True))


def view(x: Node, shape: Sequence[int], index: Sequence[Index], valid: Sequence[Index] = (), fill: float = 0) -> Node:
    """`x[index]`, or `fill` where an entry of `valid` is negative."""
    shape, index = tuple(shape), tuple(index)
    valid = tuple(test for test in valid if not at_most(0, test.lo))
    if 0 in shape or x.size == 0 or any(at_most(test.hi, -1) for test in valid):
        return constant(fill, x.dtype, shape)
    # A padded tensor stays a node of its own, so that it can be stored once and then read without tests.
    if isinstance(x, View) and not x.valid:
        composed = substituted(x.index, x.shape, index)
        if not any(position.is_long for position in composed):
            x, index = x.x, composed
    if valid:
        return View(x, shape, index, valid, constant(fill, x.dtype))
    here = positions(shape)
    match x:
        case Constant(data, _, dtype):
            return Constant(data, shape, dtype)
        case Iota(_, dim) if not index[dim].terms:
            return number(index[dim].offset, x.dtype, shape)
        case Iota(_, dim) if index[dim] in here:
            return Iota(shape, here.index(index[dim]))
    return x if shape == x.shape and list(index) == here else View(x, shape, index, (), None)


def place(x: Node, shape: Sequence[int], at: Sequence[int]) -> Node:
    """`x` repeated to fill `shape`, with its dim `n` running along dim `at[n]`."""
    here = positions(shape)
    repeated = [
        size == 1 or (hint(size) != hint(shape[dim]) and equal(size, 1)) for size, dim in zip(x.shape, at, strict=True)
    ]
    return view(x, shape, [const(0) if repeats else here[dim] for repeats, dim in zip(repeated, at, strict=True)])


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        joined = 1
        for size in sizes:
            if joined == 1 or size in (1, joined):
                joined = size if joined == 1 else joined
            elif hint(size) == hint(joined) and equal(size, joined):
                joined = size if isinstance(size, int) else joined
            elif hint(joined) == 1 and equal(joined, 1):
                joined = size
            elif not equal(size, 1) and not equal(size, joined):
                raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(joined)
    return tuple(result)


def broadcast(x: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    if x.shape == shape:
        return x
    if not same_shape(broadcast_shapes(x.shape, shape), shape):
        raise ShapeError(f"shape {x.shape} does not broadcast to {shape}")
    return place(x, shape, range(len(shape) - len(x.shape), len(shape)))


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """One size may be -1."""
    known = prod(size for size in shape if size != -1)
    sizes = tuple(x.size // known if size == -1 and known else size for size in shape)
    if not equal(prod(sizes), x.size) or min(map(hint, sizes), default=0) < 0 or list(shape).count(-1) > 1:
        raise ShapeError(f"shape {x.shape} cannot be reshaped to {tuple(shape)}")
    if sizes == x.shape:
        return x
    if x.size == 0:
        return constant(0, x.dtype, sizes)
    if list(map(hint, sizes)) == list(map(hint, x.shape)) and prod(sizes) != x.size and same_shape(sizes, x.shape):
        return view(x, sizes, positions(sizes))
    return view(x, sizes, unflatten(flatten(positions(sizes), sizes), x.shape))


def unsqueeze(x: Node, dim: int) -> Node:
    dim = axis(dim, len(x.shape) + 1)
    return reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def permute(x: Node, order: Sequence[int]) -> Node:
    order = [axis(dim, len(x.shape)) for dim in order]
    if sorted(order) != list(range(len(x.shape))):
        raise ShapeError(f"{tuple(order)} is not an order of the dims of shape {x.shape}")
    return place(x, [x.shape[dim] for dim in order], [order.index(dim) for dim in range(len(order))])


def transpose(x: Node, first: int, second: int) -> Node:
    rank = len(x.shape)
    swap = {axis(first, rank): axis(second, rank), axis(second, rank): axis(first, rank)}
    return permute(x, [swap.get(dim, dim) for dim in range(rank)])


def narrow(x: Node, dim: int, start: int, count: int, step: int = 1) -> Node:
    """`count` positions along `dim`, which must all exist."""
    shape = resized(x.shape, dim, count)
    index = positions(shape)
    index[dim] = index[dim] * step + start
    return view(x, shape, index)


def take_range(x: Node, dim: int, taken: range) -> Node:
    return narrow(x, dim, taken.start, len(taken), taken.step)


def from_front(position: int, size: int) -> int:
    return position + size if position < 0 else position


def sliced(size: int, start: Amount | None, end: Amount | None, step: int = 1) -> tuple[int, int, int]:
    """The start, the count and the step of a Python slice, for `narrow`."""
    first, last = (0, size) if step > 0 else (size - 1, -1)
    low, high = (first, last) if step > 0 else (last, first)

    def bound(at: Amount | None, default: int) -> Amount:
        return default if at is None else if_negative(at, lambda: greatest(at + size, low), lambda: least(at, high))

    start, end = bound(start, first), bound(end, last)
    count = (greatest(end - start if step > 0 else start - end, 0) + abs(step) - 1) // abs(step)
    count = decided.size(count, min(decided.TYPICAL, -(-hint(size) // abs(step))))
    if isinstance(start, decided.Data):  # It is -1 only if nothing is taken.
        start = decided.size(greatest(start, 0), hint(first), least=0)
    return start, count, step


def take_one(x: Node, dim: int, position: int) -> Node:
    """`x` at one position along `dim`, which leaves the shape. A negative position counts from the end."""
    size = x.shape[dim]
    if not -size <= position < size:
        raise IndexError(f"index {position} is out of range for dim {dim} of size {size}")
    shape = x.shape[:dim] + x.shape[dim + 1 :]
    index = positions(shape)
    return view(x, shape, [*index[:dim], const(from_front(position, size)), *index[dim:]])


def split(x: Node, dim: int, sizes: Sequence[int]) -> list[Node]:
    if not equal(sum(sizes), x.shape[dim]) or any(size < 0 for size in sizes):
        raise ShapeError(f"sizes {tuple(sizes)} do not add up to {x.shape[dim]}")
    starts = [sum(sizes[:n]) for n in range(len(sizes))]
    return [narrow(x, dim, start, size) for start, size in zip(starts, sizes, strict=True)]


def flip(x: Node, over: Iterable[int]) -> Node:
    for dim in axes(over, len(x.shape)):
        x = narrow(x, dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


def pad(x: Node, widths: Sequence[tuple[int, int]], fill: float = 0) -> Node:
    """`widths` gives what to add before and after each of the last dims. A negative width crops."""
    widths = [(0, 0)] * (len(x.shape) - len(widths)) + list(widths)
    shape = [size + before + after for size, (before, after) in zip(x.shape, widths, strict=False)]
    if len(widths) > len(x.shape) or any(size < 0 for size in shape):
        raise ShapeError(f"shape {x.shape} cannot be padded by {widths}")
    index = [here - before for here, (before, _) in zip(positions(shape), widths, strict=True)]
    valid = [test for here, size in zip(index, x.shape, strict=True) for test in (here, size - 1 - here)]
    return view(x, shape, index, valid, fill)


def unfold(x: Node, dim: int, size: int, step: int) -> Node:
    """Windows along `dim`. The position inside a window becomes the last dim."""
    if not 0 <= size <= x.shape[dim] or step < 1:
        raise ShapeError(f"windows of size {size} and step {step} do not fit a dim of size {x.shape[dim]}")
    shape = (*resized(x.shape, dim, (x.shape[dim] - size) // step + 1), size)
    *index, inside = positions(shape)
    index[dim] = index[dim] * step + inside
    return view(x, shape, index)


def tile(x: Node, counts: Sequence[int]) -> Node:
    """Copies of `x`, side by side."""
    x = reshape(x, (1,) * (len(counts) - len(x.shape)) + x.shape)
    counts = [1] * (len(x.shape) - len(counts)) + list(counts)
    shape = [size * count for size, count in zip(x.shape, counts, strict=True)]
    return view(x, shape, [here % max(size, 1) for here, size in zip(positions(shape), x.shape, strict=True)])


def repeat_each(x: Node, dim: int, count: int) -> Node:
    """Each element `count` times in a row."""
    shape = resized(x.shape, dim, x.shape[dim] * count)
    index = positions(shape)
    index[dim] //= max(count, 1)
    return view(x, shape, index)


def diagonal(x: Node, offset: int, first: int, second: int) -> Node:
    """The diagonal becomes the last dim."""
    starts = {first: max(-offset, 0), second: max(offset, 0)}
    length = max(smaller(x.shape[first] - starts[first], x.shape[second] - starts[second]), 0)
    shape = (*(size for dim, size in enumerate(x.shape) if dim not in starts), length)
    *others, along = positions(shape)
    return view(x, shape, [along + starts[dim] if dim in starts else others.pop(0) for dim in range(len(x.shape))])


def strided(flat: Node, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Node:
    """Elements of a one-dimensional tensor, at the given steps."""
    address = sum((here * step for here, step in zip(positions(shape), strides, strict=True)), const(offset))
    if 0 not in shape and (address.lo < 0 or address.hi >= flat.size):
        raise ShapeError(f"strides {tuple(strides)} reach outside {flat.size} elements")
    return view(flat, shape, [address])
