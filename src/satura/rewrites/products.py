"""Sums of products, as the rules read them: which dims each factor varies along."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from satura.composite import views
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Binary, Node, Reduce, Shape, View, dims, is_plain_view
from satura.ir.index import Index, Var, const
from satura.ir.sizes import hint
from satura.rewrites.proposal import MatchContext


@dataclass(frozen=True)
class Factor:
    """`source[index]`, where the index is written in the variables of the product's dims."""

    node: Node
    source: Node
    index: tuple[Index, ...]

    @property
    def axes(self) -> frozenset[Var]:
        return frozenset[Var]().union(*(position.vars for position in self.index))

    def laid_out(self, order: Sequence[Var]) -> Node:
        """The factor as a tensor with one dim for each of these axes, which are all that it varies along."""
        shape = [axis.length for axis in order]
        moved = dict(zip(order, views.positions(shape), strict=True))
        return views.view(self.source, shape, [position.substitute(moved) for position in self.index])


@dataclass(frozen=True)
class Product:
    """`node` is the sum of `x * w` over `folded`. If only one of the two is frozen, it is `w`."""

    node: Reduce
    x: Factor
    w: Factor
    results: tuple[Var, ...]  # the axis of each dim of the node
    folded: tuple[Var, ...]

    @property
    def rows(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.results if axis in self.x.axes - self.w.axes)

    @property
    def columns(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.results if axis in self.w.axes - self.x.axes)

    @property
    def batch(self) -> tuple[Var, ...]:
        return tuple(axis for axis in self.results if axis in self.x.axes & self.w.axes)

    @property
    def work(self) -> int:
        return hint(self.node.x.size)

    def read(self, tensor: Node, index: Sequence[Index]) -> Node:
        """`tensor[index]` in the node's shape, where the index is written in the axes of the results."""
        moved = dict(zip(self.results, views.positions(self.node.shape), strict=True))
        return views.view(tensor, self.node.shape, [position.substitute(moved) for position in index])


def product(node: Node, context: MatchContext) -> Product | None:
    match node:
        case Reduce("add", Binary("mul", a, b), over) if node.dtype is DType.float32 and node.x.size:
            x, w = map(_factor, (b, a) if a in context.fixed and b not in context.fixed else (a, b))
            axes = dims(a.shape)
            folded = tuple(axes[dim] for dim in over if a.shape[dim] != 1)
            if folded and (x.axes & w.axes).issuperset(folded) and node not in context.fixed:
                return Product(node, x, w, tuple(axis for dim, axis in enumerate(axes) if dim not in over), folded)
    return None


def products(context: MatchContext) -> Iterator[Product]:
    return filter(None, (product(node, context) for node in context.order))


def _factor(node: Node) -> Factor:
    if isinstance(node, View) and is_plain_view(node):
        return Factor(node, node.x, node.index)
    return Factor(node, node, tuple(views.positions(node.shape)))


def lengths(axes: Sequence[Var]) -> Shape:
    return tuple(axis.length for axis in axes)


def count(axes: Sequence[Var]) -> int:
    return prod(lengths(axes))


def flat(axes: Sequence[Var]) -> Index:
    """The row-major position along several axes."""
    position = const(0)
    for axis in axes:
        position = position * axis.length + axis.index
    return position


def contract(x: Node, x_axes: str, w: Node, w_axes: str, results: str, fn: str = "mul") -> Node:
    """As `einsum` with one letter for each dim, and with `fn` for the product."""
    sizes = dict(zip(x_axes + w_axes, x.shape + w.shape, strict=True))
    order = [*results, *(name for name in sizes if name not in results)]
    shape = [sizes[name] for name in order]
    x, w = (views.place(side, shape, [order.index(name) for name in own]) for side, own in ((x, x_axes), (w, w_axes)))
    return Reduce("add", Binary(fn, x, w), tuple(range(len(results), len(order))))
