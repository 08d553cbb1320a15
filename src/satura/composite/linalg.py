"""Matmul, einsum and attention, for the front ends. Each contraction is a sum over a product of two broadcasts."""

import math
from collections import Counter
from itertools import chain

from satura.composite import pointwise as pw
from satura.composite import reductions, views
from satura.composite.pointwise import widening
from satura.errors import DTypeError, ShapeError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Constant, Iota, Node, Select, Shape, View
from satura.ir.sizes import equal


def contract(x: Node, y: Node, count: int) -> Node:
    """The sum of `x * y` over their last `count` dims."""
    rank = len(x.shape)
    return reductions.fold(pw.mul(x, y), "add", tuple(range(rank - count, rank)))


@widening
def matmul(x: Node, y: Node, shape: Shape | None = None) -> Node:
    """As in NumPy. With `shape`, the result is reshaped, by reshaping the factors and not the sum."""
    if not x.shape or not y.shape or not equal(x.shape[-1], y.shape[-min(len(y.shape), 2)]):
        raise ShapeError(f"matmul cannot multiply shapes {x.shape} and {y.shape}")
    if x.dtype is not y.dtype:
        raise DTypeError(f"matmul needs tensors of one dtype, not {x.dtype.name} and {y.dtype.name}")
    if len(y.shape) > 1:
        y = views.transpose(y, -1, -2)
        if len(x.shape) > 1:
            x, y = views.unsqueeze(x, -2), views.unsqueeze(y, -3)
    full = views.broadcast_shapes(x.shape, y.shape)
    x, y = (views.reshape(views.broadcast(side, full), (*shape, full[-1]) if shape else full) for side in (x, y))
    return contract(x, y, 1)


@widening
def linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    return reductions.affine(matmul(x, views.transpose(weight, 0, -1)), None, bias)


def einsum(equation: str, *operands: Node) -> Node:
    """As in NumPy. Operands are contracted in pairs, from the left."""
    labels, wanted = _parse(equation, operands)
    sizes: dict[str, int] = {}
    for names, operand in zip(labels, operands, strict=True):
        for name, size in zip(names, operand.shape, strict=True):
            [sizes[name]] = views.broadcast_shapes((sizes.get(name, 1),), (size,))

    def laid_out(x: Node, names: list[str], order: list[str]) -> Node:
        return views.place(x, [sizes[name] for name in order], [order.index(name) for name in names])

    result, current = pw.widen(operands[0]), labels[0]
    for n in range(1, len(operands)):
        present = list(dict.fromkeys(current + labels[n]))
        needed = [name for name in dict.fromkeys(chain(wanted, *labels[n + 1 :])) if name in present]
        order = needed + [name for name in present if name not in needed]
        x, y = laid_out(result, current, order), laid_out(pw.widen(operands[n]), labels[n], order)
        result, current = contract(x, y, len(order) - len(needed)), needed
    order = list(dict.fromkeys(wanted + current))
    result = reductions.fold_last(laid_out(result, current, order), "add", len(order) - len(wanted))
    return pw.cast(result, operands[0].dtype)


def _parse(equation: str, operands: tuple[Node, ...]) -> tuple[list[list[str]], list[str]]:
    """The names of each operand's dims and of the result's. An ellipsis becomes "-2", "-1" and so on."""

    def names(term: str, hidden: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(map(str, range(-hidden, 0)) if dots else ()), *after]

    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    hidden = [len(x.shape) - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands, strict=False)]
    labels = [names(term, count) for term, count in zip(terms, hidden, strict=False)]
    if len(terms) != len(operands) or [len(x.shape) for x in operands] != [len(term) for term in labels]:
        raise ShapeError(f"einsum {equation!r} does not fit shapes {[x.shape for x in operands]}")
    if not arrow:
        right = "..." + "".join(sorted(name for name, n in Counter(left).items() if n == 1 and name.isalpha()))
    wanted = names(right, max(hidden))
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set().union(*labels):
        raise ShapeError(f"einsum {equation!r} must name each dim of its result once, from its operands")
    return labels, wanted


def attention(
    q: Node, k: Node, v: Node, mask: Node | None = None, causal: bool = False, scale: float | None = None
) -> Node:
    """`softmax(q @ k.T * scale + mask) @ v`. A bool mask is true where a key is seen.

    Keys and values may have fewer heads than the queries. A row that sees no key gives zeros.
    """
    scores = attention_scores(q, k, mask, causal, scale)
    over = (len(scores.shape) - 1,)
    # The probabilities are rounded to the dtype of `v`, as in PyTorch's kernels and as matrix instructions need.
    result = matmul(pw.cast(reductions.softmax(scores, over), v.dtype), _for_each_head(v, q))
    if mask is None:
        return result
    return pw.where(views.unsqueeze(pw.eq(reductions.fold(scores, "max", over), -math.inf), -1), 0, result)


def _scale(q: Node, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale


def attention_scores(q: Node, k: Node, mask: Node | None, causal: bool, scale: float | None) -> Node:
    """What the softmax of `attention` takes, in at least 32 bits."""
    scores = pw.mul(matmul(pw.widen(q), views.transpose(_for_each_head(pw.widen(k), q), -1, -2)), _scale(q, scale))
    last = len(scores.shape) - 1
    if causal:
        scores = pw.where(pw.le(Iota(scores.shape, last), Iota(scores.shape, last - 1)), scores, -math.inf)
    if mask is not None:
        seen = _seen(mask)
        scores = pw.add(scores, pw.cast(mask, scores.dtype)) if seen is None else pw.where(seen, scores, -math.inf)
    return scores


def attention_gradients(
    grad: Node,
    q: Node,
    k: Node,
    v: Node,
    result: Node,
    logsumexp: Node,
    mask: Node | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> list[Node]:
    """The gradients of `q`, `k` and `v`, in 32 bits or more. `logsumexp` must be finite even for a masked row."""
    grad, q, k, v, result = map(pw.widen, (grad, q, k, v, result))
    scores = attention_scores(q, k, mask, causal, scale)
    # These scores may round otherwise than those behind `logsumexp` did, and large ones would then overflow.
    probabilities = pw.exp(pw.minimum(pw.sub(scores, views.unsqueeze(logsumexp, -1)), 0))
    d_probabilities = matmul(grad, views.transpose(_for_each_head(v, q), -1, -2))
    d_scores = pw.mul(probabilities, pw.sub(d_probabilities, views.unsqueeze(contract(grad, result, 1), -1)))
    d_scores = pw.mul(d_scores, _scale(q, scale))

    def over_queries(x: Node, y: Node, like: Node) -> Node:
        """The queries of all heads that share a key count as one long row."""
        x, y = (views.reshape(side, (*like.shape[:-2], -1, side.shape[-1])) for side in (x, y))
        return matmul(views.transpose(x, -1, -2), y)

    return [matmul(d_scores, _for_each_head(k, q)), over_queries(d_scores, q, k), over_queries(probabilities, grad, v)]


def _for_each_head(x: Node, q: Node) -> Node:
    """Keys or values, repeated to as many heads as the queries have."""
    if min(len(x.shape), len(q.shape)) < 3 or x.shape[-3] in (1, q.shape[-3]) or not 1 < x.shape[-3] < q.shape[-3]:
        return x
    return views.repeat_each(x, len(x.shape) - 3, q.shape[-3] // x.shape[-3])


def _seen(mask: Node) -> Node | None:
    """The bool form of a mask, if it is bool or only chooses between adding 0 and -inf."""
    match mask:
        case _ if mask.dtype is DType.bool:
            return mask
        case Select(condition, Constant() as x, Constant() as y) if {x.value, y.value} == {0, -math.inf}:
            return condition if x.value == 0 else pw.unary("not", condition)
        case View(inner, shape, index, (), _) if (seen := _seen(inner)) is not None:
            return views.view(seen, shape, index)
    return None


@widening
def distances(x: Node, y: Node, order: float = 2) -> Node:
    """The distance between each row of `x` and each row of `y`, from their differences."""
    difference = pw.sub(views.unsqueeze(x, -2), views.unsqueeze(y, -3))
    return reductions.norm(difference, (len(difference.shape) - 1,), order)
