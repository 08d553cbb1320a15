"""Recognises a node as a sum of products, and tells its rows, columns and folded axes. All the rules start here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from satura.composite import views
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Binary, Node, Reduce, Shape, dims, is_plain_view
from satura.ir.index import Index, Var, flatten, vars_in
from satura.ir.sizes import hint
from satura.rewrites.proposal import MatchContext

WIDE = 16  # A shorter dim would not fill a vector.


@dataclass(frozen=True)
class Factor:
    """`source[index]`, where the index is written in the variables of the product's dims."""

    node: Node
    source: Node
    index: tuple[Index, ...]

    @property
    def axes(self) -> frozenset[Var]:
        return vars_in(self.index)

    def laid_out(self, order: Sequence[Var]) -> Node:
        """The factor as a tensor with one dim for each of these axes, which are all that it varies along."""
        return view_along(self.source, order, self.index)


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

    def matrices(self) -> tuple[Node, Node]:
        """`x` and `w` as matrices whose product `x @ w.T` is the node. There must be no batch axes."""
        x, w = (
            views.reshape(factor.laid_out([*own, *self.folded]), (count(own), count(self.folded)))
            for factor, own in ((self.x, self.rows), (self.w, self.columns))
        )
        return x, w

    def from_matrix(self, matrix: Node) -> Node:
        """The product of `matrices`, in the node's shape."""
        return view_along(matrix, self.results, [flat(self.rows), flat(self.columns)])


def product(node: Node, context: MatchContext, dtype: DType | None = None) -> Product | None:
    """With no `dtype`, a product of any float type."""
    has_type = node.dtype is dtype if dtype else node.dtype.is_float
    match node:
        case Reduce("add", Binary("mul", a, b), over) if has_type and node.x.size:
            x, w = map(factor_of, (b, a) if a in context.fixed and b not in context.fixed else (a, b))
            axes = dims(a.shape)
            folded = tuple(axes[dim] for dim in over if a.shape[dim] != 1)
            if folded and (x.axes & w.axes).issuperset(folded) and node not in context.fixed:
                return Product(node, x, w, tuple(axis for dim, axis in enumerate(axes) if dim not in over), folded)
    return None


def products(context: MatchContext, dtype: DType | None = None) -> Iterator[Product]:
    return filter(None, (product(node, context, dtype) for node in context.order))


def factor_of(node: Node) -> Factor:
    if is_plain_view(node):
        return Factor(node, node.x, node.index)
    return Factor(node, node, tuple(views.positions(node.shape)))


def lengths(axes: Sequence[Var]) -> Shape:
    return tuple(axis.length for axis in axes)


def count(axes: Sequence[Var]) -> int:
    return prod(lengths(axes))


def flat(axes: Sequence[Var]) -> Index:
    """The row-major position along several axes."""
    return flatten([axis.index for axis in axes], lengths(axes))


def view_along(x: Node, axes: Sequence[Var], index: Sequence[Index], valid: Sequence[Index] = ()) -> Node:
    """`x[index]` with one dim for each of `axes`, in which `index` and `valid` are written."""
    moved = dict(zip(axes, views.positions(lengths(axes)), strict=True))
    return views.view(x, lengths(axes), [at.substitute(moved) for at in index], [at.substitute(moved) for at in valid])


def contract(x: Node, x_axes: str, w: Node, w_axes: str, results: str) -> Node:
    """As `einsum` with one letter for each dim."""
    sizes = dict(zip(x_axes + w_axes, x.shape + w.shape, strict=True))
    order = [*results, *(name for name in sizes if name not in results)]
    shape = [sizes[name] for name in order]
    x, w = (views.place(side, shape, [order.index(name) for name in own]) for side, own in ((x, x_axes), (w, w_axes)))
    return Reduce("add", Binary("mul", x, w), tuple(range(len(results), len(order))))
