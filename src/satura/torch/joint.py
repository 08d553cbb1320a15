"""Reads and edits the joint graph, in which AOTAutograd has traced a forward pass and its backward pass together.
`recomputing` and `softmax_parts` work with these."""

from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._prims_common import is_contiguous_or_false
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten

# For each product, the positions of its two factors among its arguments.
PRODUCTS = {aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1, aten.baddbmm.default: 1}
COPIES = {aten._to_copy.default, aten.clone.default}
_ALIASES = {aten.detach.default, aten.alias.default}
_OWN_META = ("val", "tensor_meta", "original_aten", "unbacked_bindings")


def value(node: Any) -> Any:
    """The fake tensor or the number that an argument stands for."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def is_tensor(node: fx.Node) -> bool:
    found = value(node)
    return isinstance(found, torch.Tensor) and found.layout is torch.strided


def is_view(node: fx.Node) -> bool:
    target = node.target
    return isinstance(target, OpOverload) and (target.is_view or target is aten._unsafe_view.default)


def first(node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0]


def factors(product: fx.Node) -> tuple[fx.Node, fx.Node]:
    x, y = product.args[PRODUCTS[product.target] :][:2]  # type: ignore[index]
    assert isinstance(x, fx.Node)
    assert isinstance(y, fx.Node)
    return x, y


def unaliased(node: fx.Node) -> fx.Node:
    while node.target in _ALIASES:
        node = first(node)
    return node


def original(node: fx.Node) -> fx.Node:
    """The earliest tensor that has the elements of `node` in their order and in rows as long, if in another type."""
    while True:
        base = first(node) if node.target in COPIES else node
        while is_view(base) and base.target is not aten.view.dtype and is_tensor(first(base)):
            base = first(base)
        if base is node or not _is_reshape(value(node), value(base)):
            return node
        node = base


def _is_reshape(new: torch.Tensor, old: torch.Tensor) -> bool:
    if not (new.dim() and old.dim() and is_contiguous_or_false(new) and is_contiguous_or_false(old)):
        return False
    same = statically_known_true(new.numel() == old.numel()) and statically_known_true(new.size(-1) == old.size(-1))
    return same and new.is_floating_point() and old.is_floating_point()


class Writer:
    """Adds ops in front of a node. They belong to that node's layer, and to its side of the graph."""

    def __init__(self, before: fx.Node) -> None:
        self.before = before
        self.written: list[fx.Node] = []

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        with self.before.graph.inserting_before(self.before):
            node = self.before.graph.call_function(op, args, kwargs)
        node.meta = {key: x for key, x in self.before.meta.items() if key not in _OWN_META}
        mode = detect_fake_mode([value(self.before), *map(value, self.before.all_input_nodes)])
        assert mode
        with mode, torch.no_grad(), torch._C._DisableAutocast():
            node.meta["val"] = op(*fx.node.map_arg(args, value), **kwargs)
        self.written.append(node)
        return node

    def cast(self, x: fx.Node, dtype: torch.dtype) -> fx.Node:
        return x if value(x).dtype is dtype else self(aten._to_copy.default, x, dtype=dtype)

    def widen(self, x: fx.Node) -> fx.Node:
        return self.cast(x, torch.promote_types(value(x).dtype, torch.float32))

    def sizes(self, x: fx.Node) -> list[Any]:
        """The shape of `x`, as arguments for an op."""
        return [n if isinstance(n, int) else self(aten.sym_size.int, x, dim) for dim, n in enumerate(value(x).shape)]

    def finish(self, new: fx.Node) -> None:
        """Have `new` take the place of the node."""
        self.before.replace_all_uses_with(new)
        self.before.graph.erase_node(self.before)
