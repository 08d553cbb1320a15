"""Follows one element of a tensor back through views and pointwise ops, for the rules that match elements."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from satura.composite import indexing, views
from satura.ir.dag import postorder
from satura.ir.graph.nodes import (
    Binary,
    Cast,
    Constant,
    Gather,
    Iota,
    Node,
    Select,
    Unary,
    View,
    is_materialised,
    is_plain_view,
    substituted,
)
from satura.ir.index import Index, Var
from satura.ir.sizes import at_most
from satura.rewrites.products import view_along

Element = tuple[Node, tuple[Index, ...]]  # a tensor, and a position in it


def any_element(node: Node) -> Element:
    return node, tuple(views.positions(node.shape))


def is_elementwise(node: Node) -> bool:
    return is_plain_view(node) or (isinstance(node, Cast | Unary | Binary | Select) and not is_materialised(node))


def _operands(element: Element) -> list[Element]:
    node, at = element
    inner = substituted(node.index, node.shape, at) if is_plain_view(node) else at
    return [(x, inner) for x in node.operands]


def settled(element: Element) -> Element:
    """The element that it is a copy of, as far as the bounds of its position decide each padding and each join."""
    node, at = element
    match node:
        case Constant(data, _, dtype):
            return Constant(data, (), dtype), ()
        case View(x, shape, index, valid, fill):
            tests = substituted(valid, shape, at)
            if fill and any(at_most(test.hi, -1) for test in tests):
                return fill, ()
            if all(at_most(0, test.lo) for test in tests):
                return settled((x, substituted(index, shape, at)))
        case Select(Binary("lt", Iota(_, dim), Constant() as edge), first, second):
            if (is_first := at_most(at[dim].hi, edge.value - 1)) or at_most(edge.value, at[dim].lo):
                return settled((first if is_first else second, at))
        case Binary("add", View() as x, View() as y) if x.valid and y.valid:
            one, other = settled((x, at)), settled((y, at))
            return one if is_zero(other) else other if is_zero(one) else element
    return element


def is_zero(element: Element) -> bool:
    return isinstance(node := element[0], Constant) and not any(node.data)


class Expression:
    """An element, as a function of the elements of tensors that are not elementwise, or are among `ends`."""

    def __init__(self, root: Element, ends: Collection[Node] = ()) -> None:
        def is_leaf(element: Element) -> bool:
            return element[0] in ends or not is_elementwise(element[0])

        self.elements = postorder([root], lambda element: () if is_leaf(element) else _operands(element))
        self.leaves = list(filter(is_leaf, self.elements))

    def on(self, leaf: Callable[[Element], Node]) -> Node:
        """The same function of the tensors, all of one shape, that `leaf` gives."""
        made = {element: leaf(element) for element in self.leaves}
        for element in (x for x in self.elements if x not in made):
            operands = tuple(made[x] for x in _operands(element))
            made[element] = operands[0] if is_plain_view(element[0]) else element[0].with_operands(operands)
        return made[self.elements[-1]]


@dataclass(frozen=True)
class TableRead:
    """An element of a gather in which data decides one index: `table[at]`, where `picked` stands for `index`."""

    table: Node
    at: tuple[Index, ...]
    picked: Var
    index: Element


def table_read(element: Element) -> TableRead | None:
    node, at = element
    if not isinstance(node, Gather):
        return None
    indices = [_behind_views((x, at)) for x in node.indices]
    decided = [dim for dim, (x, _) in enumerate(indices) if not isinstance(x, Iota)]
    if len(decided) != 1:
        return None
    picked = Var("picked", 0, node.x.shape[decided[0]] - 1)
    inner = tuple(at[x.dim] if isinstance(x, Iota) else picked.index for x, at in indices)
    fits = all(position.is_within(0, size - 1) for position, size in zip(inner, node.x.shape, strict=True))
    return TableRead(node.x, inner, picked, indices[decided[0]]) if fits else None


def _behind_views(element: Element) -> Element:
    while is_plain_view(element[0]):
        [element] = _operands(element)
    return element


def read(table: Node, at: Sequence[Index | Node], axes: Sequence[Var]) -> Node:
    """`table[at]` with one dim for each of `axes`. A position is written in those, or is a tensor of that shape."""
    if len(known := [x for x in at if isinstance(x, Index)]) == len(at):
        return view_along(table, axes, known)
    pairs = zip(at, table.shape, strict=True)
    indices = (x if isinstance(x, Node) else view_along(Iota((size,), 0), axes, [x]) for x, size in pairs)
    return indexing.gather(table, tuple(indices))
