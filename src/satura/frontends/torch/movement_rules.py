"""Rules that lower ATen's ops that make, copy, view, join and index tensors to primitives. See `table.py`."""

from collections.abc import Sequence
from math import prod
from typing import Any

from satura.composite import bits, compaction, indexing, resampling, sorting, views
from satura.composite import pointwise as pw
from satura.composite.pointwise import Operand
from satura.composite.reductions import checked_fold
from satura.errors import UnsupportedError
from satura.frontends.torch.specs import Spec
from satura.frontends.torch.table import lowers
from satura.ir.dtypes import DType
from satura.ir.functions import identity
from satura.ir.graph.decided import is_decided
from satura.ir.graph.nodes import Iota, Node, Scatter, constant
from satura.ir.sizes import at_most

_FOLDS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _filled(out: Spec, value: Operand) -> Node:
    return views.broadcast(pw.cast(value, out.dtype), out.shape)


def _axis(x: Node, dim: int) -> int:
    return views.axis(dim, len(x.shape))


def _vector(x: Node) -> Node:
    """A scalar as a tensor of one element, which is how ops with a dim argument see it."""
    return x if x.shape else views.reshape(x, (1,))


lowers("zeros zeros_like new_zeros zero empty empty_like new_empty")(lambda out, *_, **__: _filled(out, 0))
lowers("empty_strided new_empty_strided empty_permuted")(lambda out, *_, **__: _filled(out, 0))
lowers("ones ones_like new_ones")(lambda out, *_, **__: _filled(out, 1))
lowers("full full_like fill")(lambda out, _, value, **__: _filled(out, value))
lowers("new_full")(lambda out, _, size, value, **__: _filled(out, value))
lowers("scalar_tensor")(lambda out, value, **_: _filled(out, value))
lowers("copy")(lambda out, _, source, non_blocking=False: _filled(out, source))
lowers("eye")(lambda out, *_, **__: pw.eq(Iota(out.shape, 0), Iota(out.shape, 1)))
lowers("arange.default")(lambda out, end, **_: indexing.arange(out.shape[0], 0, 1, out.dtype))
lowers("prims::iota")(lambda out, count, start, step, **_: indexing.arange(count, start, step, out.dtype))


@lowers("arange.start arange.start_step")
def _arange(out: Spec, start: float, end: float, step: float = 1, **_: Any) -> Node:
    if not out.dtype.is_float:
        start, step = (int(x) if isinstance(x, float) else x for x in (start, step))
    return indexing.arange(out.shape[0], start, step, out.dtype)


@lowers("linspace.default")
def _linspace(out: Spec, start: float, end: float, count: int, **_: Any) -> Node:
    """Each half is counted from its own end, so that both ends are exact."""
    first, last = (pw.cast(pw.cast(side, out.dtype), DType.float64) for side in (start, end))
    step, position = pw.div(pw.sub(last, first), max(count - 1, 1)), Iota(out.shape, 0)
    rising = pw.add(first, pw.mul(step, pw.cast(position, DType.float64)))
    falling = pw.sub(last, pw.mul(step, pw.cast(pw.sub(count - 1, position), DType.float64)))
    return pw.where(pw.lt(position, max(count // 2, 1)), rising, falling)


@lowers("view.dtype view_copy.dtype")
def _view_as_type(out: Spec, x: Node, _: Any) -> Node:
    if (count := out.dtype.itemsize // x.dtype.itemsize) > 1:
        x = views.reshape(x, (*out.shape, count))
    return views.reshape(bits.bitcast(x, out.dtype), out.shape)


lowers("clone alias alias_copy detach detach_copy lift_fresh lift_fresh_copy")(lambda out, x, *_, **__: x)
lowers("_to_copy prims::convert_element_type")(lambda out, x, *_, **__: x)  # Every result is cast to its dtype.
lowers("view.default _unsafe_view view_copy.default")(lambda out, x, *_: views.reshape(x, out.shape))
lowers("squeeze squeeze_copy unsqueeze unsqueeze_copy")(lambda out, x, *_: views.reshape(x, out.shape))
lowers("expand expand_copy")(lambda out, x, *_, **__: views.broadcast(x, out.shape))
lowers("prims::broadcast_in_dim")(lambda out, x, shape, at: views.place(x, shape, at))
lowers("permute permute_copy")(lambda out, x, order: views.permute(x, order))
lowers("transpose.int transpose_copy.int")(lambda out, x, first, second: views.transpose(x, first, second))
lowers("t t_copy")(lambda out, x: views.transpose(x, 0, -1))
lowers("flip")(lambda out, x, over: views.flip(x, over))
lowers("repeat")(lambda out, x, counts: views.tile(x, counts))
lowers("select.int select_copy.int")(lambda out, x, dim, position: views.take_one(x, _axis(x, dim), position))
lowers("unbind.int")(lambda out, x, dim=0: [views.take_one(x, _axis(x, dim), n) for n in range(len(out))])
lowers("tril")(lambda out, x, diagonal=0: indexing.triangle(x, diagonal, lower=True))
lowers("triu")(lambda out, x, diagonal=0: indexing.triangle(x, diagonal, lower=False))


@lowers("slice.Tensor slice_copy.Tensor")
def _slice(out: Spec, x: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Node:
    return views.narrow(x, _axis(x, dim), _start(start, x.shape[dim]), out.shape[dim], step)


def _start(start: int | None, size: int) -> int:
    """The first position of a slice that is not empty."""
    return 0 if start is None else views.larger(views.from_front(start, size), 0)


@lowers("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes split_with_sizes_copy")
def _split(out: list[Spec], x: Node, _: Any, dim: int = 0) -> list[Node]:
    return views.split(x, _axis(x, dim), [part.shape[dim] for part in out])


@lowers("unfold unfold_copy")
def _unfold(out: Spec, x: Node, dim: int, size: int, step: int) -> Node:
    return views.reshape(views.unfold(_vector(x), _axis(x, dim), size, step), out.shape)


@lowers("diagonal.default diagonal_copy")
def _diagonal(out: Spec, x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    return views.diagonal(x, offset, _axis(x, dim1), _axis(x, dim2))


@lowers("constant_pad_nd")
def _pad(out: Spec, x: Node, widths: Sequence[int], value: float = 0) -> Node:
    return views.pad(x, list(zip(widths[::2], widths[1::2], strict=True))[::-1], value)


@lowers("roll")
def _roll(out: Spec, x: Node, shifts: Sequence[int], over: Sequence[int] = ()) -> Node:
    x = x if over else views.reshape(x, (x.size,))
    index = views.positions(x.shape)
    for shift, dim in zip(shifts, over or [0], strict=True):
        index[dim] = (index[dim] - shift) % max(x.shape[dim], 1)
    return views.reshape(views.view(x, x.shape, index), out.shape)


@lowers("cat")
def _cat(out: Spec, parts: Sequence[Node], dim: int = 0) -> Node:
    # An empty vector may be joined to anything.
    parts = [pw.cast(part, out.dtype) for part in parts if part.size]
    return indexing.concatenate(parts, views.axis(dim, len(out.shape))) if parts else _filled(out, 0)


@lowers("stack")
def _stack(out: Spec, parts: Sequence[Node], dim: int = 0) -> Node:
    return indexing.stack([pw.cast(part, out.dtype) for part in parts], views.axis(dim, len(out.shape)))


@lowers("slice_scatter")
def _slice_scatter(
    out: Spec,
    x: Node,
    part: Node,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
    in_place: bool = False,
) -> Node:
    """The partitioner sets `in_place` if the result will be copied into the memory of `x`."""
    dim, first, part = _axis(x, dim), _start(start, x.shape[dim]), pw.cast(part, out.dtype)
    count = part.shape[dim]
    # A scatter costs more for each element than a pass over all of them.
    if not in_place or count == x.shape[dim] or (at_most(x.shape[dim], 2 * count) and not isinstance(part, Scatter)):
        return indexing.replace_range(x, dim, first, step, part)

    def located(at: indexing.Indices) -> indexing.Indices:
        own, moved = at[dim], pw.add(pw.mul(at[dim], step), first)
        if not isinstance(own, Iota) or not at_most(own.shape[own.dim], count):  # Out of range, it must raise.
            moved = pw.where(pw.both(pw.le(0, own), pw.lt(own, count)), moved, -1)
        return (*at[:dim], moved, *at[dim + 1 :])

    return indexing.write_through(x, views.narrow(x, dim, first, count, step), part, located)


@lowers("select_scatter")
def _select_scatter(out: Spec, x: Node, part: Node, dim: int, position: int, in_place: bool = False) -> Node:
    dim, position, part = _axis(x, dim), views.from_front(position, x.shape[dim]), pw.cast(part, out.dtype)
    if not in_place:
        return pw.where(pw.eq(Iota(x.shape, dim), position), views.unsqueeze(part, dim), x)

    def located(at: indexing.Indices) -> indexing.Indices:
        return (*at[:dim], views.broadcast(pw.cast(position, DType.int64), at[0].shape if at else ()), *at[dim:])

    return indexing.write_through(x, views.take_one(x, dim, position), part, located)


@lowers("diagonal_scatter")
def _diagonal_scatter(out: Spec, x: Node, part: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    indices = tuple(_diagonal(out, Iota(x.shape, dim), offset, dim1, dim2) for dim in range(len(x.shape)))
    return indexing.scatter(x, "set", indices, part)


def _rows(x: Node, dim: int, index: Node) -> indexing.Indices:
    return indexing.advanced(_vector(x).shape, [*[None] * _axis(x, dim), _vector(index)])


@lowers("index_select")
def _index_select(out: Spec, x: Node, dim: int, index: Node) -> Node:
    return views.reshape(indexing.gather(_vector(x), _rows(x, dim, index)), out.shape)


def _update_rows(fn: str, x: Node, dim: int, index: Node, source: Node) -> Node:
    indices = _rows(x, dim, index)
    source = views.reshape(source, indices[0].shape) if source.shape else source
    return views.reshape(indexing.scatter(_vector(x), fn, indices, source), x.shape)


lowers("embedding")(lambda out, table, index, *_: indexing.gather(table, indexing.advanced(table.shape, [index])))
lowers("index_add")(lambda out, x, dim, at, source, alpha=1: _update_rows("add", x, dim, at, pw.mul(source, alpha)))
lowers("index_copy")(lambda out, x, dim, at, source: _update_rows("set", x, dim, at, source))


@lowers("index_reduce")
def _index_reduce(
    out: Spec, x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool = True
) -> Node:
    index = views.place(_vector(index), _vector(source).shape, [_axis(x, dim)])
    return _scatter_reduce(out, x, dim, index, source, reduce, include_self)


@lowers("index_fill")
def _index_fill(out: Spec, x: Node, dim: int, index: Node, value: Operand) -> Node:
    return _update_rows("set", x, dim, indexing.wrap(index, _vector(x).shape[dim]), pw.cast(value, out.dtype))


def _advanced(x: Node, chosen: Sequence[Node | None]) -> indexing.Indices:
    wrapped: list[Node | None] = []
    for index in chosen:
        if index is None or index.dtype not in (DType.bool, DType.uint8):
            wrapped.append(index and indexing.wrap(index, x.shape[len(wrapped)]))
        elif index.shape and views.same_shape(index.shape, x.shape[len(wrapped) :][: len(index.shape)]):
            wrapped += compaction.nonzero(index)
        else:
            raise UnsupportedError(f"a mask of shape {index.shape}")
    return indexing.advanced(x.shape, wrapped)


@lowers("index.Tensor _unsafe_index.Tensor")
def _index(out: Spec, x: Node, chosen: Sequence[Node | None]) -> Node:
    return indexing.gather(x, _advanced(x, chosen))


lowers("take")(lambda out, x, index: _index(out, views.reshape(x, (x.size,)), [index]))


@lowers("put")
def _put(out: Spec, x: Node, index: Node, source: Node, accumulate: bool = False) -> Node:
    flat, index, source = (views.reshape(side, (side.size,)) for side in (x, index, source))
    return views.reshape(_index_put(out, flat, [index], source, accumulate), x.shape)


def _clamped(x: Node, chosen: Sequence[Node | None]) -> list[Node | None]:
    pairs = zip(chosen, x.shape, strict=False)
    return [index and pw.clamp(pw.cast(index, DType.int64), -size, size - 1) for index, size in pairs]


@lowers("_unsafe_masked_index")
def _masked_index(out: Spec, x: Node, mask: Node, chosen: Sequence[Node | None], fill: float) -> Node:
    return pw.where(mask, _index(out, x, _clamped(x, chosen)), fill) if x.size else _filled(out, fill)


@lowers("_unsafe_masked_index_put_accumulate")
def _masked_index_add(out: Spec, x: Node, mask: Node, chosen: Sequence[Node | None], values: Node) -> Node:
    return _index_put(out, x, _clamped(x, chosen), pw.where(mask, values, 0), True) if x.size else x


@lowers("index_put _unsafe_index_put")
def _index_put(out: Spec, x: Node, chosen: Sequence[Node | None], values: Node, accumulate: bool = False) -> Node:
    given = [(dim, index) for dim, index in enumerate(chosen) if index is not None]
    if len(given) == 1 and given[0][1].dtype is DType.bool:
        [(dim, mask)] = given
        after = len(x.shape) - dim - len(mask.shape)
        # Values that do not vary with the mask need no count of its elements.
        row = values.shape[max(len(values.shape) - after, 0) :]
        value: Node | None
        if prod(row) == values.size:
            value = pw.cast(views.reshape(values, row), x.dtype)
        elif values.size and not is_decided(count := values.shape[-after - 1]):
            rows = views.broadcast(pw.cast(values, x.dtype), (*x.shape[:dim], count, *x.shape[len(x.shape) - after :]))
            value = resampling.take(rows, dim, compaction.ranks(mask, count))
        else:
            value = None
        if value:
            mask = views.place(mask, x.shape, range(dim, dim + len(mask.shape)))
            return pw.where(mask, pw.add(x, value) if accumulate else value, x)
    return indexing.scatter(x, "add" if accumulate else "set", _advanced(x, chosen), values)


@lowers("gather")
def _gather(out: Spec, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    if not index.size:
        return _filled(out, 0)
    return views.reshape(sorting.take_along(_vector(x), _axis(x, dim), _vector(index)), out.shape)


@lowers("scatter")
def _scatter(out: Spec, x: Node, dim: int, index: Node, source: Operand, reduce: str | None = None) -> Node:
    if not index.size:
        return x
    x, index = _vector(x), _vector(index)
    source = pw.cast(source, out.dtype)
    if source.shape:
        source = views.view(source, index.shape, views.positions(index.shape))
    indices = indexing.along(x.shape, _axis(x, dim), index)
    return views.reshape(indexing.scatter(x, _FOLDS[reduce] if reduce else "set", indices, source), out.shape)


lowers("scatter_add")(lambda out, x, dim, index, source: _scatter(out, x, dim, index, source, "sum"))


@lowers("scatter_reduce.two")
def _scatter_reduce(
    out: Spec, x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool = True
) -> Node:
    if reduce not in _FOLDS and not out.dtype.is_float:
        raise UnsupportedError("a mean of integers")
    if not include_self:
        fn = checked_fold(_FOLDS.get(reduce, "add"), out.dtype)
        x = _scatter(out, x, dim, index, identity(fn, out.dtype))
    if reduce in _FOLDS:
        return _scatter(out, x, dim, index, source, reduce)
    counts = _scatter(out, constant(include_self, out.dtype, out.shape), dim, index, 1, "sum")
    return pw.div(_scatter(out, x, dim, index, source, "sum"), pw.maximum(counts, 1))
