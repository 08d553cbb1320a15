"""Lowering rules for ONNX's ops whose results have a size that data decides. `lowering.py` finds them in the table."""

import numpy as np

from satura.composite import compaction, indexing, resampling, views
from satura.composite import pointwise as pw
from satura.errors import ShapeError
from satura.frontends.onnx.table import Op, lowers
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node


@lowers("NonZero")
def _nonzero(op: Op, x: Node) -> Node:
    x = x if x.shape else views.unsqueeze(x, 0)  # As in ONNX Runtime.
    if not op.constants.varies(x):
        return op.constants.add(np.argwhere(op.constants.evaluate(x)).T)
    return indexing.stack(compaction.nonzero(x), 0)


@lowers("Compress")
def _compress(op: Op, x: Node, condition: Node, *, axis: int | None = None) -> Node:
    x, dim = (views.reshape(x, [-1]), 0) if axis is None else (x, views.axis(axis, len(x.shape)))
    return resampling.take(x, dim, views.take_one(_nonzero(op, views.reshape(condition, [-1])), 0, 0))


@lowers("Unique")
def _unique(x: Node, *, sorted: int, axis: int | None = None) -> list[Node]:
    x, dim = (views.reshape(x, [-1]), 0) if axis is None else (x, views.axis(axis, len(x.shape)))
    return list(compaction.unique(x, dim, bool(sorted)))


@lowers("NonMaxSuppression")
def _suppress(
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    overlap: Node | None = None,
    floor: Node | None = None,
    *,
    center_point_box: int,
) -> Node:
    if len(scores.shape) != 3 or not views.same_shape(boxes.shape, (scores.shape[0], scores.shape[2], 4)):
        raise ShapeError(f"boxes of shape {boxes.shape} do not fit scores of shape {scores.shape}")
    corners = []
    for axis in (0, 1):
        a, b = (views.take_one(boxes, 2, at) for at in (axis, axis + 2))
        half = pw.div(b, 2)
        corners += [pw.sub(a, half), pw.add(a, half)] if center_point_box else [pw.minimum(a, b), pw.maximum(a, b)]
    most, overlap, floor = (x and views.reshape(x, ()) for x in (most, overlap, floor))
    return indexing.stack(compaction.suppress(corners, scores, most or pw.cast(0, DType.int64), overlap or 0, floor), 1)
