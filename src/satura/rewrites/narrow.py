"""Recognises a factor of a product as narrow numbers, perhaps with a zero point and scales. `dots.py` multiplies such
factors, and `rounding.py` makes them out of wide ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from satura.composite import pointwise as pw
from satura.composite import views
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Binary, Cast, Constant, Node, View, behind_views, constant, is_plain_view, substituted
from satura.ir.index import Index, Var, vars_in
from satura.ir.sizes import hint
from satura.rewrites.products import Factor

BYTES = (DType.int8, DType.uint8)


@dataclass(frozen=True)
class Narrow:
    """`(members - zero) * scales`, of tensors with one shape. That is padded with zeros, and then read at `index`."""

    members: Node
    index: tuple[Index, ...]  # in the product's axes
    paddings: tuple[View, ...] = ()  # Only their indices count. The innermost is first.
    zero: Node | None = None
    scales: tuple[Node, ...] = ()
    reach: float = np.inf  # a bound on the size of the members, if one is known beside their type's

    @property
    def axes(self) -> frozenset[Var]:
        return vars_in(self.index)

    @property
    def parameters(self) -> list[Node]:
        return [*([self.zero] if self.zero else ()), *self.scales]

    def substituted(self, change: Mapping[Var, Index]) -> "Narrow":
        return replace(self, index=tuple(at.substitute(change) for at in self.index))

    def padded(self, x: Node) -> Node:
        for padding in self.paddings:
            x = views.view(x, padding.shape, padding.index, padding.valid)
        return x

    def locate(self, parameter: Node | None, index: Sequence[Index] | None = None) -> tuple[Node, Sequence[Index]]:
        """The tensor that a zero point or a scale is broadcast from, and where it is read. With None, the members."""
        index = self.index if index is None else index
        for padding in reversed(self.paddings):
            index = substituted(padding.index, padding.shape, index)
        return unviewed(parameter, index) if parameter else (self.members, index)

    def leaves_sum(self, folded: Sequence[Var]) -> bool:
        """Whether no term of a sum has other parameters than the rest, and the padding has some too."""
        located = list(map(self.locate, self.parameters))
        is_inside = all(at.is_within(0, n - 1) for x, index in located for at, n in zip(index, x.shape, strict=True))
        return is_inside and all(vars_in(index).isdisjoint(folded) for _, index in located)


def unviewed(x: Node, index: Sequence[Index]) -> tuple[Node, Sequence[Index]]:
    """`x[index]`, as an element of the tensor behind its views."""
    if isinstance(x, Constant):
        return constant(x.value, x.dtype), ()
    if isinstance(x, Cast) and x.dtype is not x.x.dtype and hint(behind_views(x.x).size) < hint(x.size):
        inner, index = unviewed(x.x, index)
        return pw.cast(inner, x.dtype), index
    return unviewed(x.x, substituted(x.index, x.shape, index)) if is_plain_view(x) else (x, index)


def under_padding(factor: Factor) -> Narrow:
    """A factor as it is, in its own type."""
    x, paddings = factor.source, list[View]()
    while isinstance(x, View) and not (x.fill and x.fill.value):
        paddings.insert(0, x)
        x = x.x
    return Narrow(x, factor.index, tuple(paddings))


def as_narrow(factor: Factor) -> Narrow | None:
    """The factor, if it is narrow with no rounding."""
    whole = under_padding(factor)
    match whole.members:
        case Cast(x) if x.dtype in (DType.bfloat16, DType.int16) and x.dtype.is_float == whole.members.dtype.is_float:
            return replace(whole, members=x)
    return _scaled(whole.members, whole)


def _scaled(x: Node, whole: Narrow) -> Narrow | None:
    match x:
        case Binary("mul", a, b) if x.dtype.is_float:
            found = ((_scaled(one, whole), other) for one, other in ((a, b), (b, a)))
            return next((replace(side, scales=(*side.scales, other)) for side, other in found if side), None)
        case View(inner, shape, index, ()) if side := _scaled(inner, whole):
            members, *scales = (views.view(y, shape, index) for y in (side.members, *side.scales))
            moved = views.view(side.zero, shape, index) if side.zero else None
            return replace(side, members=members, zero=moved, scales=tuple(scales))
        case Cast(inner) if inner.dtype is DType.int32 and x.dtype is DType.float32:
            return _scaled(inner, whole)
        case Binary("sub", a, zero) if (own := _widened_bytes(a)) and _is_of_type(zero, own.dtype):
            return replace(whole, members=own, zero=pw.cast(zero, DType.int32), reach=_reach(own))
    return replace(whole, members=own, reach=_reach(own)) if (own := _widened_bytes(x)) else None


def _widened_bytes(x: Node) -> Node | None:
    return x.x if isinstance(x, Cast) and x.x.dtype in BYTES and x.dtype in (DType.int32, DType.float32) else None


def _is_of_type(zero: Node, dtype: DType) -> bool:
    bounds, source = np.iinfo(dtype.numpy), behind_views(zero)
    if isinstance(source, Constant):
        return bool(bounds.min <= source.value <= bounds.max and source.value % 1 == 0)
    return isinstance(source, Cast) and source.x.dtype is dtype


def _reach(members: Node) -> float:
    match behind_views(members):
        case Binary("min", Binary("max", _, Constant() as low), Constant() as high):
            return float(max(abs(low.value), abs(high.value)))
    return np.inf
