"""The rule that gives products of narrow factors to the dot-product instructions of `targets/dots.py`.

Scales and zero points leave the sum. Each factor is stored with a folded axis innermost, so that the members of a word
lie side by side, and one load reads them.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from satura.composite import pointwise as pw
from satura.composite import reductions, views
from satura.ir.dtypes import DType
from satura.ir.functions import DOTS, PAIRS, SEVEN_BITS
from satura.ir.graph.nodes import Binary, Input, Node, constant
from satura.ir.index import Index, Var, const, vars_in
from satura.ir.sizes import at_most, hint, symbols_in
from satura.rewrites.layouts import innermost
from satura.rewrites.narrow import BYTES, Narrow, as_narrow, unviewed
from satura.rewrites.products import Product, count, products, view_along
from satura.rewrites.proposal import MatchContext, Proposal

FASTEST_FIRST = ("dot_u8_i8", "dot_i8", "dot_u8_i7", "dot_i16", "dot_bf16")
MOST_TERMS = 2**31 // 255**2  # A float's sum of so many products of centred bytes fits an int32.
_GROUPS = (256, 128, 64, 32, 16)  # the numbers of terms that may share a scale


class Sum(NamedTuple):
    """A product of narrow factors. With groups, the last of its results is summed too, after it has been scaled."""

    x: Narrow
    w: Narrow
    results: tuple[Var, ...]
    folded: tuple[Var, ...]


def narrow_products(context: MatchContext) -> Iterator[Proposal]:
    """Products whose factors are narrow as they are. Integer sums stay exact."""
    for found in (x for dtype in (DType.int32, DType.float32) if context.dots for x in products(context, dtype)):
        x, w = as_narrow(found.x), as_narrow(found.w)
        if not (x and w and (found.rows or found.columns)):
            continue
        total = Sum(x, w, found.results, found.folded)
        for dot in (name for name in FASTEST_FIRST if name in context.dots):
            if result := by_instruction(total, dot, found):
                layouts = _layouts(total, dot, context)
                yield Proposal((dot.replace("_", "-"),), {found.node: result}, dot, found.work, layouts)
                break


def _layouts(total: Sum, dot: str, context: MatchContext) -> dict[Node, Node]:
    """The other readers of a factor take it from the same memory as the product does."""
    found, along = {}, _word_axis(total, dot)
    for side in (total.x, total.w) if along else ():
        source, index = unviewed(*side.locate(None))
        dims = [dim for dim, at in enumerate(index) if along in at.vars]
        if len(dims) == 1 and source not in context.fixed and not isinstance(source, Input):
            found[source] = innermost(source, dims[0])
    return found


def in_groups(total: Sum, size: int) -> Sum | None:
    """The same, with its longest folded axis cut into groups of this size."""
    along = max(total.folded, key=lambda axis: axis.size)
    if along.is_symbolic or along.length % size or along.length == size:
        return None
    group, within = Var("group", 0, along.length // size - 1), Var("within", 0, size - 1)
    x, w = (side.substituted({along: group.index * size + within.index}) for side in (total.x, total.w))
    return Sum(x, w, (*total.results, group), tuple(within if axis is along else axis for axis in total.folded))


def by_instruction(whole: Sum, dot: str, found: Product) -> Node | None:
    """What equals the product `found`, if the instruction takes these factors."""
    forms = filter(None, (in_groups(whole, size) if size else whole for size in (0, *_GROUPS)))
    total = next((x for x in forms if x.x.leaves_sum(x.folded) and x.w.leaves_sum(x.folded)), None)
    if not (total and _takes(dot, total) and (along := _word_axis(total, dot))):
        return None
    has_bytes = any(side.members.dtype in BYTES for side in (total.x, total.w))
    if found.node.dtype.is_float and has_bytes and not at_most(count(total.folded), MOST_TERMS):
        return None
    result = pw.cast(_centred_sum(total, dot, along), found.node.dtype)
    # Those of the weights come first, and are multiplied ahead of time with any others that never change.
    if scales := [_compact(*side.locate(x), total.results) for side in (total.w, total.x) for x in side.scales]:
        varying = [x for x in scales if hint(x.size) > 1]
        is_outer = len({x.shape for x in varying}) > 1
        result = reduce(pw.mul, scales if is_outer else [reduce(pw.mul, scales)], result)
    return reductions.fold_last(result, "add", 1) if len(total.results) > len(found.results) else result


def _takes(dot: str, total: Sum) -> bool:
    if dot == "dot_u8_i7" and not (total.w.members.dtype is DType.int8 and total.w.reach <= SEVEN_BITS):
        return False
    sides = zip((total.x.members.dtype, total.w.members.dtype), DOTS[dot], strict=True)
    return all(own is member or (own in BYTES and member.is_integer) for own, member in sides)


def _word_axis(total: Sum, dot: str) -> Var | None:
    """The folded axis that words lie along. A factor is copied to suit it only if that repeats no element."""
    parts, ranks = 4 // DOTS[dot][0].itemsize, {}
    for axis in (x for x in total.folded if not x.is_symbolic):
        shapes = ((x, x.paddings[-1].shape if x.paddings else x.members.shape) for x in (total.x, total.w))
        copied = [(x, shape) for x, shape in shapes if _word_dim(shape, x.index, axis, parts) is None]
        if all(hint(count(list(x.axes))) <= np.prod(list(map(hint, shape))) for x, shape in copied):
            ranks[axis] = (axis.length >= parts, -len(copied), axis.length)
    return max(ranks, key=ranks.__getitem__, default=None)


def _word_dim(shape: Sequence[int], index: Sequence[Index], along: Var, parts: int) -> int | None:
    """The dim of a tensor in which the steps of an axis are neighbours, and start at a whole word."""
    dims = [dim for dim, at in enumerate(index) if along in at.vars]
    if len(dims) != 1 or symbols_in(shape[dims[0]]) or (at := index[dims[0]]).stride(along) != 1:
        return None
    is_whole = at is along.index and shape[dims[0]] == along.length
    return dims[0] if is_whole or (along.length % parts == 0 and (at - along.index) % parts is const(0)) else None


def _centred_sum(total: Sum, dot: str, along: Var) -> Node:
    """Each factor is moved into its member's range by a number that the sum does not vary: `x = x' - a`, `w = w' - b`.
    Over `n` terms, the sum of `x w` is then `Σx'w' - a Σw' - b (Σx' - n a)`."""
    (x, a), (w, b) = (_moved(side, member, total) for side, member in zip((total.x, total.w), DOTS[dot], strict=True))

    def summed(*sides: Narrow | None) -> Node:
        """A side that is left out is all ones."""
        used = frozenset[Var]().union(*(side.axes for side in sides if side))
        results = [axis if axis in used else Var(axis.name, 0, 0) for axis in total.results]
        words = [_words(side, [*results, *total.folded], along) if side else None for side in sides]
        ones = constant(0x01010101, DType.int32, next(filter(None, words)).shape)
        return reductions.fold_last(Binary(dot, words[0] or ones, words[1] or ones), "add", len(total.folded))

    result = summed(x, w)
    if a:
        result = pw.sub(result, pw.mul(a, summed(None, w)))
    if b:
        centred = pw.sub(summed(x, None), pw.mul(a, count(total.folded))) if a else summed(x, None)
        result = pw.sub(result, pw.mul(b, centred))
    return result


def _moved(side: Narrow, member: DType, total: Sum) -> tuple[Narrow, Node | None]:
    """A factor as members of this type with no padding left to do, and what was added to each."""
    own, wide = side.members.dtype, DType.float32 if member.is_float else DType.int32
    centred = pw.cast(side.members, wide)
    centred = side.padded(pw.sub(centred, side.zero) if side.zero else centred)
    if member not in BYTES:
        return Narrow(side.padded(side.members) if own is member else pw.cast(centred, member), side.index), None
    shift = int(np.iinfo(member.numpy).min - np.iinfo(own.numpy).min)
    added = pw.add(_compact(*side.locate(side.zero), total.results), shift) if side.zero else None
    if not shift and not (side.zero and any(x.valid for x in side.paddings)):
        return Narrow(side.padded(side.members), side.index), added
    if side.zero:
        source, index = side.locate(side.zero, views.positions(centred.shape))
        centred = pw.add(centred, views.view(source, centred.shape, index))
    return Narrow(pw.cast(pw.add(centred, shift), member), side.index), added or pw.cast(shift, DType.int32)


def _compact(x: Node, index: Sequence[Index], axes: Sequence[Var]) -> Node:
    """`x[index]` along these axes, with a length of one along those that it does not vary with."""
    return view_along(x, [axis if axis in vars_in(index) else Var(axis.name, 0, 0) for axis in axes], index)


def _words(side: Narrow, axes: Sequence[Var], along: Var) -> Node:
    """A factor along these axes, of which `along` counts words. The last one is filled up with zeros."""
    parts = 4 // side.members.dtype.itemsize
    x, index = unviewed(side.members, side.index)
    if (dim := _word_dim(x.shape, index, along, parts)) is None:
        own = [*(axis for axis in axes if axis in side.axes and axis is not along), along]
        x, index, dim = view_along(x, own, index), [axis.index for axis in own], len(own) - 1
    x = innermost(views.pad(x, [(0, -n % parts if at == dim else 0) for at, n in enumerate(x.shape)]), dim)
    word = Var("word", 0, -(-along.length // parts) - 1)
    axes = [word if axis is along else axis for axis in axes]
    places = ([at.substitute({along: word.index * parts + n}) for at in index] for n in range(parts))
    members = [view_along(x, axes, at) for at in places]
    while len(members) > 1:
        fn, wide = PAIRS[members[0].dtype]
        pairs = zip(members[::2], members[1::2], strict=True)
        members = [Binary(fn, pw.cast(low, wide), pw.cast(high, wide)) for low, high in pairs]
    return members[0]
