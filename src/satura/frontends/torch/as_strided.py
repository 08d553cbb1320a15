"""Lowers `as_strided` and its kin for the partitioner. They address the storage under a tensor, in eager's layout."""

from math import prod
from typing import Any

import torch
from torch import fx

from satura.composite import indexing, views
from satura.errors import ShapeError, UnsupportedError
from satura.frontends.torch.specs import Foreign, Spec
from satura.ir.graph.nodes import Iota, Node

aten = torch.ops.aten
AS_STRIDED_OPS = {aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default}


def uses_as_strided(graph: fx.Graph) -> bool:
    """Whether an op depends on where in its storage a tensor starts."""
    return any(node.target in AS_STRIDED_OPS for node in graph.nodes)


def lower_as_strided(
    op: Any, out: Spec, args: tuple[Any, ...], source: Spec, base: Spec, value: Node, moved: bool
) -> Node:
    """`source` describes the first argument, which is a view of `base`, whose elements are `value`.

    If the graph's arguments have `moved` in their storage since the trace, an explicit offset is stale.
    """
    if isinstance(base, Spec) and base.dtype is not args[0].dtype:
        raise UnsupportedError("of a view as another dtype")
    scatters = op is aten.as_strided_scatter.default
    shape, strides, *rest = args[1 + scatters :]
    offset = rest[0] if rest else None
    if any(isinstance(x, Foreign) for x in (*args, *shape, *strides, base, out)):
        raise UnsupportedError("")
    if not base.is_dense or (moved and offset is not None) or (scatters and source != base):
        raise UnsupportedError("a tensor that is only a part of its storage")
    start = (source.offset if offset is None else offset) - base.offset
    flat = views.reshape(base.write(value), (prod(base.shape),))
    try:
        if not scatters:
            return views.strided(flat, shape, strides, start)
        addresses = views.strided(Iota(flat.shape, 0), shape, strides, start)
    except ShapeError as error:
        raise UnsupportedError("memory outside its argument") from error
    flat = indexing.scatter(flat, "set", (addresses,), args[1])
    return views.place(views.reshape(flat, base.memory_shape), base.shape, base.order)
