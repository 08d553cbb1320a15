"""Concatenation, gathers and scatters, for the front ends: joining tensors, and indexing them by other tensors."""

from collections.abc import Callable, Sequence
from itertools import accumulate

from satura.composite import pointwise as pw
from satura.composite import rolling, views
from satura.composite.reductions import checked_fold
from satura.errors import DTypeError, ShapeError
from satura.ir.dtypes import DType
from satura.ir.graph import decided
from satura.ir.graph.nodes import Cast, Constant, Gather, Iota, Joined, Node, Scatter, Shape, constant
from satura.ir.index import Index, const
from satura.ir.sizes import Symbolic, at_most, hint

Indices = tuple[Node, ...]


def arange(count: int, start: float, step: float, dtype: DType) -> Node:
    """Integers are counted in int64, and others in float64."""
    first, each = (float(hint(x) if isinstance(x, Symbolic) else x) for x in (start, step))
    exact = first.is_integer() and each.is_integer() and abs(first) + abs(each) * hint(count) < 2**63
    counter = pw.cast(Iota((count,), 0), DType.int64 if exact else DType.float64)
    return pw.cast(pw.add(pw.mul(counter, step), start), dtype)


def triangle(x: Node, offset: pw.Operand, lower: bool) -> Node:
    """Zeros above, or below, a diagonal of the last two dims."""
    rank = len(x.shape)
    if rank < 2:
        raise ShapeError(f"a triangle needs two dims, which shape {x.shape} lacks")
    edge, column = pw.add(Iota(x.shape, rank - 2), offset), Iota(x.shape, rank - 1)
    return pw.where(pw.le(column, edge) if lower else pw.le(edge, column), x, 0)


def concatenate(parts: Sequence[Node], dim: int) -> Node:
    rest = [views.resized(part.shape, dim, 0) for part in parts]
    ranks = {len(part.shape) for part in parts}
    if len(ranks) != 1 or 0 in ranks or not all(views.same_shape(x, rest[0]) for x in rest):
        raise ShapeError(f"shapes {[part.shape for part in parts]} cannot be joined along dim {dim}")
    parts = [part for part in parts if part.shape[dim]] or parts[:1]
    if sum(decided.is_decided(x.shape[dim]) for x in parts) > 1 and not any(map(decided.reads_state, parts)):
        length = decided.size(decided.Data(decided.scalar(total := sum(x.shape[dim] for x in parts))), hint(total))
        return Joined(tuple(Cast(x, x.dtype) for x in parts), dim, views.resized(parts[0].shape, dim, length))
    if whole := rolling.concatenated(parts, dim):
        return whole
    starts = [0, *accumulate(part.shape[dim] for part in parts)]
    shape = views.resized(parts[0].shape, dim, starts[-1])

    def join(first: int, end: int) -> Node:
        if end - first == 1:
            widths = [(starts[first], starts[-1] - starts[end])] + [(0, 0)] * (len(shape) - dim - 1)
            return views.reshape(views.pad(parts[first], widths), shape)
        middle = (first + end) // 2
        return pw.where(pw.lt(Iota(shape, dim), starts[middle]), join(first, middle), join(middle, end))

    return join(0, len(parts))


def stack(parts: Sequence[Node], dim: int) -> Node:
    return concatenate([views.unsqueeze(part, dim) for part in parts], dim)


def replace_range(x: Node, dim: int, start: int, step: int, part: Node) -> Node:
    """`x` with `part` at rising positions along `dim`."""
    count = part.shape[dim]
    if count in (0, x.shape[dim]):
        return views.reshape(part, x.shape) if count else x
    index, last = views.positions(x.shape), start + (count - 1) * step
    offset = index[dim] - start
    index[dim] = offset // step
    result = views.view(part, x.shape, index, [offset, last - start - offset])
    position = Iota(x.shape, dim)
    if step != 1:
        result = pw.where(pw.eq(pw.binary("mod", position, step), start % step), result, x)
    if start != 0:
        result = pw.where(pw.lt(position, start), x, result)
    return result if last == x.shape[dim] - 1 else pw.where(pw.le(position, last), result, x)


def write_through(x: Node, seen: Node, part: Node, located: Callable[[Indices], Indices]) -> Node:
    """`x` with `part` in place of its view `seen`, as scatters into `x` itself, so that it can be done in place.

    `located` turns positions in the view into positions in `x`.
    """
    writes = []
    while isinstance(part, Scatter) and part is not seen:
        writes.append(part)
        part = part.x
    if part is not seen:
        new = writes[0] if writes else part
        return scatter(x, "set", located(tuple(Iota(new.shape, dim) for dim in range(len(new.shape)))), new)
    for write in reversed(writes):
        x = Scatter(write.fn, x, located(write.indices), write.updates)
    return x


def wrap(index: Node, size: int) -> Node:
    """Negative positions count from the end."""
    index = _as_index(index)
    return index if isinstance(index, Iota) else pw.where(pw.lt(index, 0), pw.add(index, size), index)


def _as_index(index: Node) -> Node:
    if not index.dtype.is_integer:
        raise DTypeError(f"an index must be of an integer dtype, not {index.dtype.name}")
    return pw.cast(index, DType.int64)


def advanced(shape: Shape, chosen: Sequence[Node | None]) -> Indices:
    """The positions that NumPy's `x[chosen]` reads, where None stands for `:`. Nothing wraps."""
    given = {dim: _as_index(index) for dim, index in enumerate(chosen) if index is not None}
    if len(chosen) > len(shape) or not given:
        raise ShapeError(f"shape {shape} cannot take {len(chosen)} indices")
    block = views.broadcast_shapes(*(index.shape for index in given.values()))
    # The indices' own dims stand where the indexed dims stood if those are neighbours, and else in front.
    start = min(given) if max(given) - min(given) < len(given) else 0
    sliced = [dim for dim in range(len(shape)) if dim not in given]
    result = (*(shape[dim] for dim in sliced[:start]), *block, *(shape[dim] for dim in sliced[start:]))
    end = start + len(block)
    indices: dict[int, Node] = {dim: Iota(result, n if n < start else n + len(block)) for n, dim in enumerate(sliced)}
    indices |= {dim: views.place(index, result, range(end - len(index.shape), end)) for dim, index in given.items()}
    return tuple(indices[dim] for dim in range(len(shape)))


def along(shape: Shape, dim: int, index: Node) -> Indices:
    """Positions that follow `index` along `dim`, and are each element's own along the other dims."""
    if len(index.shape) != len(shape) or any(n != dim and size > shape[n] for n, size in enumerate(index.shape)):
        raise ShapeError(f"an index of shape {index.shape} does not fit shape {shape} outside dim {dim}")
    return tuple(_as_index(index) if n == dim else Iota(index.shape, n) for n in range(len(shape)))


def gather(x: Node, indices: Indices) -> Node:
    shape = indices[0].shape
    if not _has_indices(x, indices):
        return constant(0, x.dtype, shape)
    known = [_static(index, size) for index, size in zip(indices, x.shape, strict=True)]
    return views.view(x, shape, [index for index in known if index]) if all(known) else Gather(x, indices)


def _static(index: Node, size: int) -> Index | None:
    """An index tensor as index arithmetic, if it is that simple and stays in range."""
    match index:
        case Iota(shape, dim) if at_most(shape[dim], size):
            return views.positions(shape)[dim]
        case Constant() if index.value >= 0 and at_most(index.value + 1, size):
            return const(index.value)
    return None


def scatter(x: Node, fn: str, indices: Indices, updates: Node) -> Node:
    """`fn` is a fold or "set"."""
    if not _has_indices(x, indices):
        return x
    updates = views.broadcast(pw.cast(updates, x.dtype), indices[0].shape)
    if fn == "set":
        return Scatter(fn, x, indices, updates)
    return pw.cast(Scatter(checked_fold(fn, x.dtype), pw.widen(x), indices, pw.widen(updates)), x.dtype)


def _has_indices(x: Node, indices: Indices) -> bool:
    if indices[0].size and not x.size:
        raise IndexError(f"every index is out of range for shape {x.shape}")
    return indices[0].size > 0
