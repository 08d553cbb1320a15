"""The copies into its arguments with which a functional graph ends."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

from satura.frontends.torch.specs import Spec

aten = torch.ops.aten
_WINDOWS = {aten.slice_scatter.default, aten.select_scatter.default}
_SCATTERS = {aten.index_put.default, aten.index_copy.default, aten.index_add.default, aten.scatter.src}


def is_write(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def last_writes(ops: Sequence[fx.Node], specs: Mapping[Any, Any]) -> list[fx.Node]:
    """All of them, if the core can do each as an update and nothing else comes after. Otherwise none."""
    writes = list(dropwhile(lambda node: not is_write(node), ops))
    for node in writes:
        if node.target is not aten.copy_.default or node.all_input_nodes[0].op != "placeholder":
            return []
        old, new = (specs.get(side) for side in node.args[:2])
        if not (isinstance(old, Spec) and isinstance(new, Spec) and old.is_dense and old.shape == new.shape):
            return []
    return writes if len({node.args[0] for node in writes}) == len(writes) else []


def windows(writes: Iterable[fx.Node]) -> set[fx.Node]:
    """The assignments to slices whose results go into the arguments, and those to slices of such slices."""
    found: set[fx.Node] = set()
    waiting: list[Any] = [write.args[1] for write in writes]
    while waiting:
        if (node := waiting.pop()).target in _WINDOWS | _SCATTERS and node not in found:
            found.add(node)
            waiting += node.args[: 1 + (node.target in _WINDOWS)]
    return {node for node in found if node.target in _WINDOWS}
