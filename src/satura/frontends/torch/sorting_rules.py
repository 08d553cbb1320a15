"""Rules that lower ATen's ops that sort, search, count and group to primitives. See `table.py`."""

import math
from functools import partial
from typing import Any

from satura.composite import grouped, indexing, keys, linalg, reductions, selection, sorting, views
from satura.composite import pointwise as pw
from satura.composite.pointwise import Operand
from satura.errors import ShapeError, UnsupportedError
from satura.frontends.torch.pointwise_rules import promoted
from satura.frontends.torch.specs import Spec
from satura.frontends.torch.table import lowers
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Iota, Node, constant
from satura.ir.sizes import at_most, symbols_in


def _flat(x: Node) -> Node:
    return views.reshape(x, (x.size,))


def _line(x: Node, dim: int) -> tuple[Node, int]:
    """To an op with a dim argument, a scalar is a tensor of one element."""
    return x if x.shape else _flat(x), views.axis(dim, len(x.shape))


@lowers("sort.default sort.stable")
def _sort(out: list[Spec], x: Node, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Node]:
    return list(sorting.sort(x, views.axis(dim, len(x.shape)), descending, bool(stable)))


@lowers("topk")
def _top_k(out: list[Spec], x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Node]:
    if not sorted and k > 1:
        raise UnsupportedError("sorted=False, whose order is its kernel's own")
    return list(selection.top_k(x, k, views.axis(dim, len(x.shape)), largest))


def _shaped(out: list[Spec], results: tuple[Node, Node]) -> list[Node]:
    return [views.reshape(node, out[0].shape) for node in results]


@lowers("kthvalue")
def _kth_value(out: list[Spec], x: Node, k: int, dim: int = -1, keepdim: bool = False) -> list[Node]:
    x, dim = _line(x, dim)
    if not 1 <= k <= x.shape[dim]:
        raise ShapeError(f"k must be from 1 to {x.shape[dim]}, not {k}")
    return _shaped(out, selection.select(x, k - 1, dim))


def _median(skips_nan: bool, out: list[Spec], x: Node, dim: int, keepdim: bool = False) -> list[Node]:
    """The lower of two middle elements. Where a NaN counts, the first NaN."""
    x, dim = _line(x, dim)
    rank: Operand = (x.shape[dim] - 1) // 2
    if x.dtype.is_float:
        x = keys.stored(x)
        numbers = reductions.keep_dims(reductions.fold(pw.cast(pw.eq(x, x), DType.int32), "add", (dim,)), x, (dim,))
        if skips_nan:
            rank = pw.where(pw.eq(numbers, 0), rank, pw.binary("shr", pw.sub(numbers, 1), 1))
        else:
            rank = pw.where(pw.lt(numbers, x.shape[dim]), numbers, rank)
    return _shaped(out, selection.select(x, rank, dim))


def _median_of_all(skips_nan: bool, out: Spec, x: Node) -> Node:
    if not x.size:
        raise UnsupportedError("an empty tensor")
    return _median(skips_nan, [out], _flat(x), 0)[0]


for _name in ("median", "nanmedian"):
    lowers(f"{_name}.dim")(partial(_median, _name == "nanmedian"))
    lowers(f"{_name}.default")(partial(_median_of_all, _name == "nanmedian"))


@lowers("mode")
def _mode(out: list[Spec], x: Node, dim: int = -1, keepdim: bool = False) -> list[Node]:
    """The smallest of the commonest elements, and its last position."""
    x, dim = _line(x, dim)
    values, positions = sorting.sort(x, dim, stable=False)
    at = views.unsqueeze(sorting.longest_run(values, dim), dim)
    return _shaped(out, (sorting.take_along(values, dim, at), sorting.take_along(positions, dim, at)))


@lowers("histc")
def _histogram(out: Spec, x: Node, bins: int = 100, min: float = 0, max: float = 0) -> Node:
    """Equal bounds stand for those of the elements. Elements outside the bounds, and NaN, are in no bin."""
    if x.dtype not in (DType.float32, DType.float64) or not -math.inf < min <= max < math.inf:
        raise UnsupportedError(f"{x.dtype.name} from {min} to {max}")
    if not x.size:
        return constant(0, out.dtype, out.shape)
    x = _flat(x)
    low, high = pw.cast(min, x.dtype), pw.cast(max, x.dtype)
    if min == max:
        low, high = (reductions.fold(x, fn, (0,)) for fn in ("min", "max"))
        low, high = (pw.where(pw.eq(low, high), pw.add(end, way), end) for end, way in ((low, -1), (high, 1)))
    is_inside = pw.both(pw.le(low, x), pw.le(x, high))
    place = pw.where(is_inside, pw.div(pw.mul(pw.sub(x, low), bins), pw.sub(high, low)), 0)
    place = pw.clamp(pw.cast(place, DType.int32), 0, bins - 1)
    if min == max:  # Bounds that are not finite are an error, which a bin that does not exist raises.
        place = pw.where(pw.either(pw.isnan(low), pw.either(pw.isinf(low), pw.isinf(high))), -1, place)
    return _counted(place, is_inside, bins, DType.int32 if at_most(x.size, 2**31 - 1) else DType.int64)


@lowers("bincount")
def _bin_count(out: Spec, x: Node, weights: Node | None = None, minlength: int = 0) -> Node:
    """The size of its result depends on data, so it gets here only where the program has told PyTorch that size."""
    return _counted(x, weights or constant(1, out.dtype), out.shape[0], out.dtype)


def _counted(bins: Node, weights: Node, count: int, dtype: DType) -> Node:
    return indexing.scatter(constant(0, dtype, (count,)), "add", (pw.cast(bins, DType.int64),), weights)


@lowers("_grouped_mm transformers::grouped_mm_fallback")
def _grouped_product(
    out: Spec, x: Node, y: Node, offs: Node | None = None, bias: Node | None = None, out_dtype: Any = None
) -> Node:
    """`offs` cuts the rows of `x`, the columns of `y`, or the dim that they share: that of the side with no batch.

    The second op is what the transformers library calls in its place for types other than bfloat16.
    """
    if bias is not None or x.dtype is not y.dtype or out.dtype is not x.dtype:
        raise UnsupportedError("a bias, or several dtypes")
    if offs is None:
        return linalg.matmul(x, y)
    if len(y.shape) == 3:
        return grouped.rows_product(x, y, offs)
    if len(x.shape) == 3:
        return _transposed(grouped.rows_product(_transposed(y), _transposed(x), offs))
    return grouped.terms_product(x, y, offs)


@lowers("transformers::grouped_mm_fallback_backward")
def _grouped_gradients(out: list[Spec], x: Node, matrices: Node, offs: Node, gradient: Node) -> list[Node]:
    return [
        grouped.rows_product(gradient, _transposed(matrices), offs),
        grouped.terms_product(_transposed(x), gradient, offs),
    ]


def _transposed(x: Node) -> Node:
    return views.transpose(x, -1, -2)


@lowers("searchsorted")
def _search_sorted(
    out: Spec,
    sequence: Node,
    x: Operand,
    right: bool = False,
    side: str | None = None,
    sorter: Node | None = None,
    **_: Any,
) -> Node:
    sequence, x = promoted(sequence, x)
    if sorter is not None:
        sequence = sorting.take_along(sequence, len(sequence.shape) - 1, sorter)
    found = sorting.search_sorted(sequence, x, right or side == "right")
    return pw.where(pw.isnan(x), sequence.shape[-1], found)


lowers("bucketize")(lambda out, x, boundaries, **kwargs: _search_sorted(out, boundaries, x, **kwargs))


@lowers("isin")
def _is_in(out: Spec, x: Operand, others: Operand, assume_unique: bool = False, invert: bool = False) -> Node:
    x, others = promoted(x, others)
    found = sorting.is_in(x, _flat(others))
    return pw.unary("not", found) if invert else found


@lowers("repeat_interleave.Tensor")
def _repeat_interleave(out: Spec, counts: Node, output_size: int | None = None) -> Node:
    ends = reductions.scan(pw.cast(_flat(counts), DType.int64), "add", 0)
    return sorting.search_sorted(ends, Iota(out.shape, 0), right=True)


@lowers("masked_scatter")
def _masked_scatter(out: Spec, x: Node, mask: Node, source: Node) -> Node:
    if not source.size:
        raise UnsupportedError("an empty source")
    mask = _flat(views.broadcast(mask, out.shape))
    taken = pw.where(mask, pw.sub(reductions.scan(pw.cast(mask, DType.int64), "add", 0), 1), 0)
    values = views.reshape(indexing.gather(_flat(source), (taken,)), out.shape)
    return pw.where(views.reshape(mask, out.shape), values, x)


@lowers("nonzero_static")
def _nonzero_static(out: Spec, x: Node, size: int, fill_value: int = -1) -> Node:
    if not x.size or not x.shape:
        return constant(fill_value, out.dtype, out.shape)
    seen = reductions.scan(pw.cast(pw.cast(_flat(x), DType.bool), DType.int64), "add", 0)
    rest = address = sorting.search_sorted(seen, Iota((size,), 0), right=True)
    columns: list[Node] = []
    for length in reversed(x.shape):
        columns.insert(0, pw.where(pw.lt(address, x.size), pw.binary("mod", rest, length), fill_value))
        rest = pw.binary("floordiv", rest, length)
    return indexing.stack(columns, 1)


@lowers("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(out: list[Spec], table: Node, index: Node, offsets: Node, *rest: Any) -> list[Node | None]:
    """`mode` is 0 for the sum, 1 for the mean and 2 for the maximum. An empty bag gives zeros."""
    defaults: tuple[Any, ...] = (False, 0, False, None, False, -1)
    _, mode, _, weights, _, padding = rest + defaults[len(rest) :]
    count = out[0].shape[0]
    if count == 0:
        return [constant(0, out[0].dtype, out[0].shape), None, None, None]
    rows = pw.widen(indexing.gather(table, indexing.advanced(table.shape, [index])))
    rows = rows if weights is None else pw.mul(rows, views.unsqueeze(pw.widen(weights), 1))
    length = index.size // count if count and not symbols_in(index.size, count) else 0
    is_regular = length * count == index.size and offsets is indexing.arange(count, 0, length, offsets.dtype)
    starts: Node = constant(0, DType.int32, (index.size + 1,))
    starts = indexing.scatter(
        starts, "add", indexing.advanced(starts.shape, [offsets]), constant(1, DType.int32, offsets.shape)
    )
    bag = pw.sub(reductions.scan(views.narrow(starts, 0, 0, index.size), "add", 0), 1)

    def folded(fn: str, start: float, rows: Node) -> Node:
        if padding >= 0:
            rows = pw.where(views.unsqueeze(pw.eq(index, padding), 1), start, rows)
        if is_regular:
            return reductions.fold(views.reshape(rows, (count, length, rows.shape[1])), fn, (1,))
        # With `include_last_offset`, what follows the last offset goes into an extra bag, which is dropped.
        bags = constant(start, rows.dtype, (offsets.size, rows.shape[1]))
        return views.narrow(indexing.scatter(bags, fn, indexing.advanced(bags.shape, [bag]), rows), 0, 0, count)

    sizes = folded("add", 0, constant(1, rows.dtype, (index.size, 1)))
    if mode == 2:
        return [pw.where(pw.eq(sizes, 0), 0, folded("max", float("-inf"), rows)), None, None, None]
    total = folded("add", 0, rows)
    return [pw.div(total, pw.maximum(sizes, 1)) if mode else total, None, None, None]
