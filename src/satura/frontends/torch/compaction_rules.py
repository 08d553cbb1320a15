"""Rules that lower ATen's ops whose results have a size that data decides. See `table.py` and `unbacked.py`."""

from satura.composite import compaction, indexing, resampling, views
from satura.errors import UnsupportedError
from satura.frontends.torch.specs import Spec
from satura.frontends.torch.table import lowers
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node, constant


@lowers("nonzero.default")
def _nonzero(out: Spec, x: Node) -> Node:
    if not x.shape:
        return constant(0, DType.int64, (compaction.kept_positions(x).size, 0))
    return indexing.stack(compaction.nonzero(x), 1)


@lowers("masked_select.default")
def _masked_select(out: Spec, x: Node, mask: Node) -> Node:
    shape = views.broadcast_shapes(x.shape, mask.shape)
    return resampling.take(
        views.reshape(views.broadcast(x, shape), [-1]), 0, compaction.kept_positions(views.broadcast(mask, shape))
    )


@lowers("_unique2.default")
def _unique(
    out: list[Spec], x: Node, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> list[Node]:
    if x.dtype is DType.bool or not x.size:
        raise UnsupportedError("bools or no elements")
    found, none = compaction.unique(views.reshape(x, [-1]), 0), constant(0, DType.int64, (0,))
    inverse = views.reshape(found.inverse, x.shape) if out[1].shape != (0,) else none
    return [found.values, inverse, found.counts if out[2].shape != (0,) else none]
