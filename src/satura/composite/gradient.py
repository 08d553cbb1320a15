"""Reverse-mode differentiation: takes nodes and their cotangents, and returns the gradients as more nodes.
`satura.component` calls it, for programs that no framework differentiates."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce

from satura.composite import indexing, reductions, views
from satura.composite import pointwise as pw
from satura.composite.transposition import transposed
from satura.errors import UnsupportedError
from satura.ir.graph import nodes
from satura.ir.graph.nodes import Binary, Cast, Constant, Node, Unary, View, constant


def _one_minus_square(x: Node) -> Node:
    return pw.mul(pw.sub(1, x), pw.add(1, x))


def _bell(x: Node) -> Node:
    return pw.mul(pw.exp(pw.neg(pw.mul(x, x))), 2 / math.sqrt(math.pi))


# The slope of each function, from its operand and its result. Those that round have none.
_SLOPES: dict[str, Callable[[Node, Node], pw.Operand]] = {
    "neg": lambda x, y: -1,
    "abs": lambda x, y: pw.sign(x),
    "recip": lambda x, y: pw.neg(pw.mul(y, y)),
    "sqrt": lambda x, y: pw.div(0.5, y),
    "exp": lambda x, y: y,
    "expm1": lambda x, y: pw.add(y, 1),
    "log": lambda x, y: pw.recip(x),
    "log1p": lambda x, y: pw.recip(pw.add(x, 1)),
    "erf": lambda x, y: _bell(x),
    "erfc": lambda x, y: pw.neg(_bell(x)),
    "sin": lambda x, y: pw.unary("cos", x),
    "cos": lambda x, y: pw.neg(pw.unary("sin", x)),
    "tan": lambda x, y: pw.add(pw.mul(y, y), 1),
    "asin": lambda x, y: pw.rsqrt(_one_minus_square(x)),
    "acos": lambda x, y: pw.neg(pw.rsqrt(_one_minus_square(x))),
    "atan": lambda x, y: pw.recip(pw.add(pw.mul(x, x), 1)),
    "sinh": lambda x, y: pw.unary("cosh", x),
    "cosh": lambda x, y: pw.unary("sinh", x),
    "tanh": lambda x, y: _one_minus_square(y),
    "asinh": lambda x, y: pw.rsqrt(pw.add(pw.mul(x, x), 1)),
    "acosh": lambda x, y: pw.rsqrt(pw.neg(_one_minus_square(x))),
    "atanh": lambda x, y: pw.recip(_one_minus_square(x)),
}
_STEPS = ("floor", "ceil", "trunc", "round", "floordiv")


def gradients(cotangents: Sequence[tuple[Node, Node]], wanted: Sequence[Node]) -> list[Node]:
    """The gradient of each of `wanted`, given pairs of a node and its cotangent."""
    order = nodes.walk(node for node, _ in cotangents)
    varied = set(wanted)
    for node in order:
        if node.dtype.is_float and node.size and not varied.isdisjoint(node.operands):
            varied.add(node)
    terms: dict[Node, list[Node]] = defaultdict(list)

    def add(node: Node, term: Node) -> None:
        # A broadcast's terms are summed one by one, so that each of them is a plain contraction.
        while isinstance(node, View) and node in varied and node.size > node.x.size:
            term, node = transposed(node, term), node.x
        if node in varied:
            terms[node].append(term)

    for node, cotangent in cotangents:
        add(node, cotangent)
    for node in reversed(order):
        if node in terms and node.operands:
            for operand, term in _pulled_back(node, reduce(pw.add, terms.pop(node))):
                if operand in varied:
                    add(operand, term())
    return [reduce(pw.add, terms[x]) if x in terms else constant(0, x.dtype, x.shape) for x in wanted]


def _pulled_back(node: Node, g: Node) -> Iterator[tuple[Node, Callable[[], Node]]]:
    """Each operand of a node whose cotangent is `g`, with a function that builds that operand's term."""
    match node:
        case Unary(fn) | Binary(fn) if fn in _STEPS:
            return
        # Through a sigmoid, the chain rule would multiply 0 by an exponential that has overflowed.
        case Unary("recip", Binary("add", Unary("exp", z), Constant(value=1))):
            yield z, lambda: pw.mul(g, pw.mul(node, pw.sub(node, 1)))
        case Binary("div", x, Binary("add", Unary("exp", z), Constant(value=1)) as y):
            yield x, lambda: pw.div(g, y)
            yield z, lambda: pw.mul(g, pw.mul(node, pw.sub(pw.recip(y), 1)))
        case Unary(fn, x) if fn in _SLOPES:
            yield x, lambda: pw.mul(g, _SLOPES[fn](x, node))
        case Binary(fn, x, y) if fn in _PARTIALS:
            yield x, lambda: _PARTIALS[fn][0](g, x, y, node)
            yield y, lambda: _PARTIALS[fn][1](g, x, y, node)
        case View(x):
            yield x, lambda: transposed(node, g)
        case Cast(x):
            yield x, lambda: pw.cast(g, x.dtype)
        case nodes.Select(condition, x, y):
            yield x, lambda: pw.where(condition, g, 0)
            yield y, lambda: pw.where(condition, 0, g)
        case nodes.Reduce("add", x, over):
            yield x, lambda: reductions.broadcast_back(g, x, over)
        case nodes.Reduce("mul", x, over):
            yield x, lambda: pw.mul(reductions.broadcast_back(g, x, over), _product_of_others(x, over))
        case nodes.Reduce("max" | "min", x, over):
            hit = pw.cast(pw.eq(x, reductions.broadcast_back(node, x, over)), x.dtype)
            yield (
                x,
                lambda: pw.mul(hit, reductions.broadcast_back(pw.div(g, reductions.fold(hit, "add", over)), x, over)),
            )
        case nodes.Scan("add", x, dim):
            yield x, lambda: views.flip(reductions.scan(views.flip(g, [dim]), "add", dim), [dim])
        case nodes.Gather(x, indices):
            yield x, lambda: indexing.scatter(constant(0, x.dtype, x.shape), "add", indices, g)
        case nodes.Scatter("add", x, indices, updates):
            yield x, lambda: g
            yield updates, lambda: indexing.gather(g, indices)
        case _:
            raise UnsupportedError(f"there is no derivative of {type(node).__name__} {getattr(node, 'fn', '')}")


def _share(g: Node, own: Node, other: Node, result: Node) -> Node:
    """One operand's gradient of max or min. A tie is split evenly, but one with a constant gives 0, as `relu` needs."""
    tied = 0 if isinstance(other, Constant) else pw.mul(g, 0.5)
    return pw.where(pw.eq(own, other), tied, pw.where(pw.eq(other, result), 0, g))


# Each binary function's terms for its two operands, from the cotangent, the operands and the result.
_Partial = Callable[[Node, Node, Node, Node], Node]
_EXTREME: tuple[_Partial, _Partial] = (_share, lambda g, x, y, z: _share(g, y, x, z))
_PARTIALS: Mapping[str, tuple[_Partial, _Partial]] = {
    "add": (lambda g, x, y, z: g, lambda g, x, y, z: g),
    "sub": (lambda g, x, y, z: g, lambda g, x, y, z: pw.neg(g)),
    "mul": (lambda g, x, y, z: pw.mul(g, y), lambda g, x, y, z: pw.mul(g, x)),
    "div": (lambda g, x, y, z: pw.div(g, y), lambda g, x, y, z: pw.neg(pw.mul(g, pw.div(z, y)))),
    "mod": (lambda g, x, y, z: g, lambda g, x, y, z: pw.neg(pw.mul(g, pw.binary("floordiv", x, y)))),
    "max": _EXTREME,
    "min": _EXTREME,
    "pow": (
        lambda g, x, y, z: pw.where(pw.eq(y, 0), 0, pw.mul(g, pw.mul(y, pw.binary("pow", x, pw.sub(y, 1))))),
        lambda g, x, y, z: pw.where(pw.eq(x, 0), 0, pw.mul(g, pw.mul(z, pw.log(x)))),
    ),
}


def _product_of_others(x: Node, over: reductions.Dims) -> Node:
    """For each element, the product of those before and after it. Dividing the total would fail at a zero."""
    order = [*(dim for dim in range(len(x.shape)) if dim not in over), *over]
    moved, last = views.permute(x, order), len(x.shape) - len(over)
    rows = views.reshape(moved, (*moved.shape[:last], -1))
    before, after = (reductions.scan(views.pad(r, [(1, -1)], 1), "mul", last) for r in (rows, views.flip(rows, [last])))
    return views.place(views.reshape(pw.mul(before, views.flip(after, [last])), moved.shape), x.shape, order)
