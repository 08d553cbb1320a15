"""Finds the copies into arguments that end a functional graph, which the partitioner turns into in-place updates."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from satura.frontends.torch.specs import Spec

aten = torch.ops.aten
_SLICE_SCATTERS = {aten.slice_scatter.default, aten.select_scatter.default}
_SCATTERS = {aten.index_put.default, aten.index_copy.default, aten.index_add.default, aten.scatter.src}


def is_write(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def trailing_writes(ops: Sequence[fx.Node], specs: Mapping[Any, Any]) -> list[fx.Node]:
    """All the writes in `ops`, if each can become an update and no other op follows the first. Otherwise none."""
    writes = list(dropwhile(lambda node: not is_write(node), ops))
    for node in writes:
        if node.target is not aten.copy_.default or node.all_input_nodes[0].op != "placeholder":
            return []
        old, new = (specs.get(side) for side in node.args[:2])
        if not (isinstance(old, Spec) and isinstance(new, Spec) and old.is_dense and old.shape == new.shape):
            return []
    return writes if len({node.args[0] for node in writes}) == len(writes) else []


def in_place_slices(writes: Iterable[fx.Node]) -> set[fx.Node]:
    """The slice assignments, nested ones too, whose results `writes` copy into arguments. They can work in place."""
    found: set[fx.Node] = set()
    waiting: list[Any] = [write.args[1] for write in writes]
    while waiting:
        if (node := waiting.pop()).target in _SLICE_SCATTERS | _SCATTERS and node not in found:
            found.add(node)
            waiting += node.args[: 1 + (node.target in _SLICE_SCATTERS)]
    return {node for node in found if node.target in _SLICE_SCATTERS}
