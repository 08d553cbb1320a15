"""Rules that put the factors of narrow products into words, for the dot-product instructions of `targets/dots.py`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from satura.composite import pointwise as pw
from satura.composite import reductions, views
from satura.ir.dtypes import DType
from satura.ir.functions import DOTS
from satura.ir.graph.nodes import (
    Binary,
    Cast,
    Constant,
    Node,
    Unary,
    View,
    behind_views,
    constant,
    is_plain_view,
    substituted,
)
from satura.ir.index import Var, const, vars_in
from satura.ir.sizes import symbols_in
from satura.rewrites.products import Factor, Product, count, products, view_along
from satura.rewrites.proposal import MatchContext, Proposal, materialised

_BYTES = (DType.int8, DType.uint8)


def narrow_products(context: MatchContext) -> Iterator[Proposal]:
    """Products whose factors are narrow as they are. Integer sums stay exact."""
    for name in context.dots:
        left, right = DOTS[name]
        for found in filter(can_pack, products(context, DType.float32 if left.is_float else DType.int32)):
            if left in _BYTES:
                result = _of_bytes(found, name, context)
            elif _fits(found.x.source, left) and _fits(found.w.source, right):
                result = in_words(found, name, context)
            else:
                continue
            if result:
                yield Proposal((name.replace("_", "-"),), {found.node: result}, found.node.x.shape, found.work)


def can_pack(found: Product) -> bool:
    """Whether some words would be used many times, along an axis of a known length."""
    return bool(found.rows or found.columns) and not all(symbols_in(axis.length) for axis in found.folded)


def in_words(found: Product, name: str, context: MatchContext, pack: Callable[..., Node] | None = None) -> Node:
    """The product by one instruction."""
    x, w = (_words(factor, found, name, context, pack) for factor in (found.x, found.w))
    return reductions.fold_last(Binary(name, x, w), "add", len(found.folded))


def _words(
    factor: Factor, found: Product, name: str, context: MatchContext, pack: Callable[..., Node] | None = None
) -> Node:
    """A factor's words, along the product's results and then its folds. A word takes one member from each of the equal
    parts of the longest folded axis, so that packing reads whole vectors."""
    parts, axes = 4 // DOTS[name][0].itemsize, [*found.results, *found.folded]
    along = max((axis for axis in found.folded if not symbols_in(axis.length)), key=lambda axis: axis.length)
    short = Var("word", 0, -(-along.length // parts) - 1)
    if [at for at in factor.index if along in at.vars] != [along.index]:
        own = [axis for axis in axes if axis in factor.axes]
        factor = Factor(factor.node, factor.laid_out(own), tuple(axis.index for axis in own))
    dim = factor.index.index(along.index)
    source = views.narrow(factor.source, dim, 0, along.length)
    widths = [(0, (short.length * parts - along.length) * (at == dim)) for at in range(len(source.shape))]
    members = views.split(views.pad(source, widths), dim, [short.length] * parts)
    packed = pack(*members) if pack else _word(members)
    packed = materialised(packed) if factor.node in context.fixed else packed
    index = [short.index if at == dim else x for at, x in enumerate(factor.index)]
    return view_along(packed, [short if axis is along else axis for axis in axes], index)


def _word(members: Sequence[Node]) -> Node:
    """Numbers that fit their share of a word, side by side. A bfloat16 is the upper half of its float32."""
    if members[0].dtype.is_float:
        low, high = (Unary("reinterpret", x) for x in members)
        return Unary("reinterpret", pw.binary("or", pw.binary("and", pw.binary("shr", low, 16), 0xFFFF), high))
    bits = 32 // len(members)
    word = members[-1]
    for member in members[-2::-1]:
        word = pw.binary("or", pw.binary("shl", word, bits), pw.binary("and", member, (1 << bits) - 1))
    return word


def _under_zeros(node: Node) -> Node:
    """What lies behind views that pad with nothing but zeros."""
    while isinstance(node, View) and not (node.fill and node.fill.value):
        node = node.x
    return node


def _narrow_type(node: Node) -> DType:
    """The type that a tensor was widened from."""
    return source.x.dtype if isinstance(source := _under_zeros(node), Cast) else node.dtype


def _fits(node: Node, dtype: DType) -> bool:
    if dtype.is_float:
        return _narrow_type(node) is dtype
    return _narrow_type(node) in (*_BYTES, dtype) or _centred(node) is not None


def _centred(node: Node) -> tuple[DType, Node] | None:
    """For bytes less a zero point of their own type: that type, and the zero point."""
    match _under_zeros(node):
        case Binary("sub", x, zero) if (dtype := _narrow_type(x)) in _BYTES:
            bounds, number = np.iinfo(dtype.numpy), behind_views(zero)
            is_small = isinstance(number, Constant) and bounds.min <= number.value <= bounds.max
            return (dtype, zero) if is_small or _narrow_type(zero) is dtype else None
    return None


def _of_bytes(found: Product, name: str, context: MatchContext) -> Node | None:
    """Each factor is moved into its member's range by a number that the sum does not vary: `x = x' - a`, `w = w' - b`.
    Over `n` terms, the sum of `x w` is then `Σx'w' - a Σw' - b Σx' + n a b`."""
    left, right = (_moved(x, member, found) for x, member in zip((found.x, found.w), DOTS[name], strict=True))
    if not (left and right):
        return None
    (x, a), (w, b) = left, right

    def total(factor: Factor) -> Node:
        """By the same instruction, with ones for the other factor."""
        words = _words(factor, found, name, context)
        for dim, axis in enumerate(found.results):
            words = words if axis in factor.axes else views.narrow(words, dim, 0, 1)
        ones = constant(0x01010101, DType.int32, words.shape)
        term = Binary(name, words, ones) if factor is x else Binary(name, ones, words)
        return reductions.fold_last(term, "add", len(found.folded))

    result = in_words(replace(found, x=x, w=w), name, context)
    shifts = [(by, other) for by, other in ((a, w), (b, x)) if not (isinstance(by, Constant) and by.value == 0)]
    for by, other in shifts:
        result = pw.sub(result, pw.mul(by, total(other)))
    return pw.add(result, pw.mul(pw.mul(a, b), count(found.folded))) if len(shifts) == 2 else result


def _moved(factor: Factor, member: DType, found: Product) -> tuple[Factor, Node] | None:
    """A factor in the range of `member`, and what was added to it, in the shape of the product's result."""
    source = factor.source
    dtype, zero = _centred(source) or (_narrow_type(source), None)
    if dtype not in _BYTES:
        return None
    shift = pw.cast(int(np.iinfo(member.numpy).min - np.iinfo(dtype.numpy).min), DType.int32)
    if zero is None:
        return replace(factor, source=pw.add(source, shift)), views.broadcast(shift, found.node.shape)
    # The zero point goes where the bytes have gone. Under a padding it must be one number, which every position has.
    chain = [source]
    while isinstance(chain[-1], View):
        chain.append(chain[-1].x)
    for view in reversed(chain[:-1]):
        assert isinstance(view, View)
        if view.valid and behind_views(zero).size > 1 and not isinstance(zero, Constant):
            return None
        zero = views.view(zero, view.shape, view.index)
    index = substituted(zero.index, zero.shape, factor.index) if is_plain_view(zero) else factor.index
    if not isinstance(zero, Constant) and not vars_in(index).isdisjoint(found.folded):
        return None
    first = [at.substitute(dict.fromkeys(found.folded, const(0))) for at in factor.index]
    added = pw.add(view_along(zero, found.results, first), shift)
    return replace(factor, source=pw.add(pw.add(source, zero), shift)), added
