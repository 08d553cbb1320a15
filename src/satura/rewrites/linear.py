"""Rules that propose to merge products with weights: those that share an input, are chained, or are added."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from satura.composite import indexing, views
from satura.composite import pointwise as pw
from satura.ir.dag import rewrite
from satura.ir.graph.nodes import Binary, Cast, Constant, Input, Node, View, is_materialised, narrow_source
from satura.ir.sizes import hint, symbols_in
from satura.rewrites.products import contract, count, factor_of, product
from satura.rewrites.proposal import MatchContext, Proposal, materialised, tidied

_SLENDER = 8  # Two products are joined along their folds if one fold is this many times as long as the other.


@dataclass(frozen=True)
class Linear:
    """A node as `x @ w.T` of two matrices. A convolution is one too, with its windows for rows."""

    x: Node
    w: Node
    placing: Node  # the node, as a view of `hole`, which is a placeholder for `x @ w.T`
    rules: tuple[str, ...] = ()  # the rules that derive it from the node as it was written

    @property
    def hole(self) -> Node:
        return _hole(self.x, self.w)

    @property
    def work(self) -> int:
        return hint(self.x.size * self.w.shape[0])

    def placed(self, result: Node) -> Node:
        """The node, given a tensor that equals `x @ w.T`."""
        return rewrite([self.placing], tidied, {self.hole: result})[0]


def _hole(x: Node, w: Node) -> Node:
    return Input(-1, (x.shape[0], w.shape[0]), x.dtype, False)


def _times(x: Node, w: Node) -> Node:
    return contract(x, "rk", w if is_materialised(narrow_source(w)) else materialised(w), "nk", "rn")


def _joined(weights: Sequence[Node], dim: int) -> Node:
    """They stay in 16 bits if they all came so."""
    joined, types = indexing.concatenate(weights, dim), {narrow_source(w).dtype for w in weights}
    return pw.cast(materialised(pw.cast(joined, types.pop() if len(types) == 1 else joined.dtype)), joined.dtype)


def as_written(node: Node, context: MatchContext) -> Linear | None:
    found = product(node, context)
    if not found or found.batch or not found.columns or not context.is_weight(found.w.node):
        return None
    if symbols_in(count(found.columns), count(found.folded)):
        return None
    x, w = found.matrices()
    return Linear(x, w, found.from_matrix(_hole(x, w)))


def linear_forms(node: Node, context: MatchContext, depth: int = 4) -> Iterator[Linear]:
    """The ways to write a node as one product with weights."""
    if depth == 0:
        return
    match node:
        case View(x, shape, index, valid=()):
            for inner in linear_forms(x, context, depth - 1):
                yield replace(inner, placing=views.view(inner.placing, shape, index))
        case Binary("mul", x, Constant() as scale) | Binary("mul", Constant() as scale, x):
            for inner in linear_forms(x, context, depth - 1):
                yield replace(inner, w=pw.mul(inner.w, scale.value), rules=(*inner.rules, "fold-scale"))
        case _ if outer := as_written(node, context):
            yield outer
            # (x @ A.T) @ B.T is x @ (B @ A).T.
            for inner in linear_forms(outer.x, context, depth - 1):
                if inner.placing is inner.hole:
                    w = contract(outer.w, "nm", inner.w, "mk", "nk")
                    yield Linear(inner.x, w, outer.placing, (*inner.rules, "reassociate"))


def merge_products(context: MatchContext) -> Iterator[Proposal]:
    """`x @ A, x @ B` are two slices of `x @ [A B]`. If all are rounded to 16 bits, that comes before it is stored."""
    sharing: dict[Node, dict[Node, Linear]] = defaultdict(dict)
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in context.order:
        for operand in node.operands:
            users[operand].append(node)
        if found := as_written(node, context):
            sharing[found.x][node] = found
    for x, group in sharing.items():
        if len(group) > 1:
            widths = [each.w.shape[0] for each in group.values()]
            merged, replaced = _times(x, _joined([each.w for each in group.values()], 0)), list(group)
            ends = [end for node in group if (end := _rounding(node, users, context))]
            if len(ends) == len(group) and len({(cast.dtype, bias is None) for cast, bias in ends}) == 1:
                if biases := [bias for _, bias in ends if bias is not None]:
                    merged = pw.add(merged, _joined(biases, 0))
                merged, replaced = pw.cast(merged, ends[0][0].dtype), [cast for cast, _ in ends]
            parts = zip(replaced, group.values(), views.split(materialised(merged), 1, widths), strict=True)
            replacements = {node: each.placed(part) for node, each, part in parts}
            yield Proposal(("merge-products",), replacements, (x.shape, *widths), hint(x.size) * sum(widths))


def _rounding(node: Node, users: Mapping[Node, list[Node]], context: MatchContext) -> tuple[Node, Node | None] | None:
    """The narrowing cast that is all that reads a product, and the bias of its columns if one is added before that."""
    found, bias = product(node, context), None
    assert found
    match users[node]:
        case [Binary("add", a, b) as total] if context.is_weight(other := b if a is node else a):
            if (added := factor_of(other)).axes != set(found.columns):
                return None
            node, bias = total, views.reshape(added.laid_out(found.columns), (count(found.columns),))
    match users[node]:
        case [Cast(_, dtype) as cast] if dtype.widened is node.dtype is not dtype:
            return cast, bias
    return None


def reassociate(context: MatchContext) -> Iterator[Proposal]:
    """Multiply a chain of weights into one, if that is smaller than the chain."""
    for node in context.order:
        if not (written := as_written(node, context)):
            continue
        for found in linear_forms(node, context):
            if found.rules and found.w.size < written.w.shape[1] * sum(found.w.shape):
                yield Proposal(found.rules, {node: found.placed(_times(found.x, found.w))}, found.w.shape, found.work)


def add_products(context: MatchContext) -> Iterator[Proposal]:
    """`x @ A + x @ B` is `x @ (A + B)`, and `x @ A + y @ B` is `[x y] @ [A; B]`. A third term stays as it is."""
    for node in context.order:
        for first, second, rest in _terms(node):
            for a in linear_forms(first, context):
                for b in (b for b in linear_forms(second, context) if b.placing is a.placing and a.hole is b.hole):
                    depths = sorted([a.x.shape[1], b.x.shape[1]])
                    if a.x is b.x:
                        rule, total = "add-weights", _times(a.x, pw.add(a.w, b.w))
                    elif not a.rules and "reassociate" not in b.rules and _SLENDER * depths[0] <= depths[1]:
                        x = materialised(indexing.concatenate([a.x, b.x], 1))
                        rule, total = "join-folds", _times(x, _joined([a.w, b.w], 1))
                    else:
                        continue
                    result = a.placed(total) if rest is None else pw.add(a.placed(total), rest)
                    yield Proposal((*a.rules, *b.rules, rule), {node: result}, (a.x.shape, b.w.shape), a.work + b.work)


def _terms(node: Node) -> Iterator[tuple[Node, Node, Node | None]]:
    """Two terms of a sum of two or three, and the third if there is one."""
    if isinstance(node, Binary) and node.fn == "add":
        yield node.x, node.y, None
        for inner, other in ((node.x, node.y), (node.y, node.x)):
            if isinstance(inner, Binary) and inner.fn == "add":
                yield inner.x, other, inner.y
