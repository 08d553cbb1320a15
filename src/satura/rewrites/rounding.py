"""The rule that rounds the factors of float32 products to narrow types. The search tries it under a tolerance."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from math import isqrt
from typing import NamedTuple

import numpy as np

from satura.composite import pointwise as pw
from satura.composite import reductions, views
from satura.ir.dtypes import DType
from satura.ir.functions import DOTS, SEVEN_BITS
from satura.ir.graph.nodes import Node
from satura.ir.sizes import hint, symbols_in
from satura.rewrites.dots import FASTEST_FIRST, Sum, by_instruction, in_groups
from satura.rewrites.narrow import BYTES, Narrow, as_narrow, under_padding
from satura.rewrites.products import Product, count, products, view_along
from satura.rewrites.proposal import MatchContext, Proposal

_GROUP = 64
_MOST_DAMPING, _MOST_GROWTH = 20, 2000  # of a product's error, on its way to a model's results
_LEAST_SPAN = 1e-30  # Its reciprocal, times the number of levels, is still finite.


class _Form(NamedTuple):
    name: str
    dot: str
    error: float  # of one product of normal numbers
    group: int = 0  # the terms that share a scale, if not all do
    is_split: bool = False  # Each factor is the sum of two narrow numbers.


def round_factors(context: MatchContext) -> Iterator[Proposal]:
    """An outlier costs the rest of its row their digits. So it harms floats least, and bytes with no groups most."""
    forms = _forms(context)
    for found in (x for x in products(context, DType.float32) if x.columns):
        for form in forms:
            if form.is_split:
                result = _in_halves(found, form.dot)
            else:
                total = _rounded(found, form.dot, form.group)
                result = by_instruction(total, form.dot, found) if total else None
            if result:
                rules = (f"{form.name}-products",)
                yield Proposal(rules, {found.node: result}, found.node.x.shape, found.work, is_apart=True)


def _forms(context: MatchContext) -> list[_Form]:
    """Those that the device has, and whose errors are near enough to the tolerance to be worth a run."""
    dots = [name for name in FASTEST_FIRST if name in context.dots]
    forms = [_Form("int16", "dot_i16", 8e-4)] * ("dot_i16" in dots)
    if "dot_bf16" in dots:
        forms = [_Form("split-bfloat16", "dot_bf16", 4e-6, is_split=True), _Form("bfloat16", "dot_bf16", 2e-3)]
    if dots and DOTS[dots[0]][0] in BYTES:
        forms += [_Form("int8", dots[0], 1e-2), _Form("grouped-int8", dots[0], 8e-3, _GROUP)]
    tolerance = context.tolerance
    return [x for x in forms if tolerance is None or x.error / _MOST_DAMPING < tolerance < x.error * _MOST_GROWTH]


def _in_halves(found: Product, dot: str) -> Node | None:
    """Three products of the upper and lower halves of the digits. That of the two lower ones is too small to matter."""
    whole = Sum(under_padding(found.x), under_padding(found.w), found.results, found.folded)

    def halves(side: Narrow) -> list[Narrow]:
        upper = pw.cast(side.members, DType.bfloat16)
        lower = pw.cast(pw.sub(side.members, pw.widen(upper)), DType.bfloat16)
        return [replace(side, members=x) for x in (upper, lower)]

    x, w = (halves(_laid_out(side, whole)) for side in (whole.x, whole.w))
    terms = [by_instruction(whole._replace(x=x[a], w=w[b]), dot, found) for a, b in ((1, 0), (0, 1), (0, 0))]
    return reduce(pw.add, filter(None, terms)) if all(terms) else None


def _rounded(found: Product, dot: str, group: int) -> Sum | None:
    """Weights that are quantised already keep their integers."""
    (left, right), exact = DOTS[dot], as_narrow(found.w)
    exact = exact if exact and exact.members.dtype in BYTES else None
    total: Sum | None = Sum(under_padding(found.x), exact or under_padding(found.w), found.results, found.folded)
    if total and group:
        total = in_groups(total, group) if len(found.folded) == 1 else None
    if not total or (exact and left.is_float) or (symbols_in(count(found.folded)) and not left.is_float):
        return None
    x, w = (_laid_out(side, total) for side in (total.x, total.w))
    if left.is_float:
        x, w = (replace(side, members=pw.cast(side.members, left)) for side in (x, w))
        return total._replace(x=x, w=w)
    # No sum may leave the range of an int32.
    levels = min(np.iinfo(right.numpy).max, isqrt((2**31 - 1) // count(total.folded)))
    x = _spanning(x, total) if left is DType.uint8 and not group else _symmetric(x, total, right, levels)
    w = total.w if exact else _symmetric(w, total, right, min(levels, SEVEN_BITS) if dot == "dot_u8_i7" else levels)
    return total._replace(x=x, w=w)


def _laid_out(side: Narrow, total: Sum) -> Narrow:
    """Only what the product reads is rounded, unless windows would repeat it."""
    own, source = [axis for axis in (*total.results, *total.folded) if axis in side.axes], side.padded(side.members)
    if hint(count(own)) > hint(source.size):
        return side
    return Narrow(view_along(source, own, side.index), tuple(axis.index for axis in own))


def _extreme(side: Narrow, x: Node, fn: str, total: Sum) -> Node:
    """Over all that one sum may read, with the dims kept."""
    places = zip(side.locate(None)[1], x.shape, strict=True)
    varies = (not (at.vars.isdisjoint(total.folded) and at.is_within(0, n - 1)) for at, n in places)
    over = tuple(dim for dim, is_read in enumerate(varies) if is_read)
    return reductions.keep_dims(reductions.fold(x, fn, over), x, over)


def _symmetric(side: Narrow, total: Sum, dtype: DType, levels: int) -> Narrow:
    """A NaN or an infinity goes into the scale, and so into each result that it has a part in."""
    x = side.members
    span = pw.binary("max", _extreme(side, pw.unary("abs", x), "max", total), _LEAST_SPAN)
    members = pw.cast(pw.unary("round", pw.mul(x, pw.div(levels, span))), dtype)
    return replace(side, members=members, scales=(views.broadcast(pw.mul(span, 1 / levels), x.shape),), reach=levels)


def _spanning(side: Narrow, total: Sum) -> Narrow:
    """From the least to the greatest, which after a rectifier gains a bit. The last level is kept for rounding."""
    x, levels = side.members, 254
    low = pw.binary("min", _extreme(side, x, "min", total), 0)
    span = pw.sub(pw.binary("max", _extreme(side, x, "max", total), _LEAST_SPAN), low)
    inverse = pw.div(levels, span)
    zero = pw.cast(pw.unary("round", pw.mul(pw.unary("neg", low), inverse)), DType.int32)
    members = pw.cast(pw.add(pw.cast(pw.unary("round", pw.mul(x, inverse)), DType.int32), zero), DType.uint8)
    scale = views.broadcast(pw.mul(span, 1 / levels), x.shape)
    return replace(side, members=members, zero=views.broadcast(zero, x.shape), scales=(scale,))
