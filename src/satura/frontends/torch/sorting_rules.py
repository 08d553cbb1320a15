"""Rules that lower ATen's ops that sort, search and count to primitives. See `table.py`."""

from functools import partial
from typing import Any

from satura.composite import indexing, reductions, sorting, views
from satura.composite import pointwise as pw
from satura.composite.pointwise import Operand
from satura.errors import UnsupportedError
from satura.frontends.torch.pointwise_rules import promoted
from satura.frontends.torch.specs import Spec
from satura.frontends.torch.table import lowers
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Iota, Node, constant


def _flat(x: Node) -> Node:
    return views.reshape(x, (x.size,))


def _line(x: Node, dim: int) -> tuple[Node, int]:
    """To an op with a dim argument, a scalar is a tensor of one element."""
    return x if x.shape else _flat(x), views.axis(dim, len(x.shape))


@lowers("sort.default sort.stable")
def _sort(out: list[Spec], x: Node, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Node]:
    return list(sorting.sort(x, views.axis(dim, len(x.shape)), descending))


@lowers("topk")
def _top_k(out: list[Spec], x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Node]:
    if not sorted and k > 1:
        raise UnsupportedError("sorted=False, whose order is its kernel's own")
    return list(sorting.top_k(x, k, views.axis(dim, len(x.shape)), largest))


def _chosen(out: list[Spec], x: Node, dim: int, found: Node) -> list[Node]:
    """The first element along `dim` at which `found` holds, and its position."""
    at = views.unsqueeze(reductions.fold(pw.where(found, Iota(x.shape, dim), x.shape[dim] - 1), "min", (dim,)), dim)
    return [views.reshape(node, out[0].shape) for node in (sorting.take_along(x, dim, at), at)]


@lowers("kthvalue")
def _kth_value(out: list[Spec], x: Node, k: int, dim: int = -1, keepdim: bool = False) -> list[Node]:
    x, dim = _line(x, dim)
    return _chosen(out, x, dim, pw.eq(sorting.ranks(x, dim), k - 1))


def _median(skips_nan: bool, out: list[Spec], x: Node, dim: int, keepdim: bool = False) -> list[Node]:
    """The lower of two middle elements. Where a NaN counts, the first NaN."""
    x, dim = _line(x, dim)
    numbers = reductions.broadcast_back(reductions.fold(pw.cast(pw.eq(x, x), DType.int64), "add", (dim,)), x, (dim,))
    middle = pw.binary("shr", pw.sub(pw.where(pw.eq(numbers, 0), x.shape[dim], numbers), 1), 1)
    wanted = middle if skips_nan else pw.where(pw.lt(numbers, x.shape[dim]), numbers, middle)
    return _chosen(out, x, dim, pw.eq(sorting.ranks(x, dim), wanted))


def _median_of_all(skips_nan: bool, out: Spec, x: Node) -> Node:
    if not x.size:
        raise UnsupportedError("an empty tensor")
    return _median(skips_nan, [out], _flat(x), 0)[0]


for _name in ("median", "nanmedian"):
    lowers(f"{_name}.dim")(partial(_median, _name == "nanmedian"))
    lowers(f"{_name}.default")(partial(_median_of_all, _name == "nanmedian"))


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
    if min(x.size, others.size) > sorting.LONGEST:
        raise UnsupportedError(f"two tensors of more than {sorting.LONGEST} elements")
    found = reductions.fold(pw.eq(views.unsqueeze(x, -1), _flat(others)), "or", (len(x.shape),))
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
    rows = pw.widen(indexing.gather(table, indexing.advanced(table.shape, [index])))
    rows = rows if weights is None else pw.mul(rows, views.unsqueeze(pw.widen(weights), 1))
    bag = pw.sub(sorting.search_sorted(pw.cast(offsets, DType.int64), Iota(index.shape, 0), right=True), 1)
    bag = pw.where(pw.eq(index, padding), count, bag)  # Padding goes into an extra bag, which is dropped.

    def folded(fn: str, start: float, rows: Node) -> Node:
        bags = constant(start, rows.dtype, (count + 1, rows.shape[1]))
        return views.take_range(indexing.scatter(bags, fn, indexing.advanced(bags.shape, [bag]), rows), 0, range(count))

    sizes = folded("add", 0, constant(1, rows.dtype, (index.size, 1)))
    if mode == 2:
        return [pw.where(pw.eq(sizes, 0), 0, folded("max", float("-inf"), rows)), None, None, None]
    total = folded("add", 0, rows)
    return [pw.div(total, pw.maximum(sizes, 1)) if mode else total, None, None, None]
