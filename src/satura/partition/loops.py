"""Finds what can be done before a loop, for `regions.py`: the tensors to store, and the factors to pack."""

from collections.abc import Collection, Mapping, Sequence

from satura.ir.dag import postorder
from satura.ir.graph.loops import Nest
from satura.ir.graph.nodes import (
    Binary,
    Cast,
    Graph,
    Input,
    Loop,
    Node,
    Reduce,
    Select,
    Unary,
    View,
    is_materialised,
    walk,
)
from satura.ir.sizes import hint


def hoisted(order: Sequence[Node], nests: Mapping[Node, Nest], fixed: Collection[Node]) -> list[Node]:
    """What is stored so that no turn computes it again. Constants are left to `find_cuts`."""
    inline = _cheaper_inline(order).difference(fixed)
    inside = (node for node in order if node in nests and not isinstance(node, Loop))
    borders = [x for node in inside for x in node.operands if nests.get(x) != nests[node]]
    reached = postorder(borders, lambda node: node.operands if node in inline else ())
    return [x for x in reached if x.size and not (x in inline or x in fixed or isinstance(x, Input))]


def factors(body: Graph) -> list[Input]:
    """The inputs that a region's products of floats read as they are, or as views or in another type."""
    products = [x.x for x in walk(body.outputs) if isinstance(x, Reduce) and x.fn == "add" and x.dtype.is_float]
    operands = [x for term in products if isinstance(term, Binary) and term.fn == "mul" for x in term.operands]
    under = postorder(operands, lambda node: node.operands if isinstance(node, View | Cast) else ())
    return [x for x in under if isinstance(x, Input) and x.dtype.is_float]


def _cheaper_inline(order: Sequence[Node]) -> set[Node]:
    """The views, the widening casts, and the pointwise ops that are larger than all that they are computed from."""
    inline: set[Node] = set()
    read: dict[Node, int] = {}  # the elements of the largest tensor that a reader of the node would load
    for node in order:
        below = max((read[x] for x in node.operands), default=0)
        is_pointwise = isinstance(node, Unary | Binary | Select | Cast) and not is_materialised(node)
        widens = isinstance(node, Cast) and node.dtype.itemsize > node.x.dtype.itemsize
        is_leaf = not node.operands and not isinstance(node, Input)
        if is_leaf or widens or isinstance(node, View) or (is_pointwise and below < hint(node.size)):
            inline.add(node)
        read[node] = below if node in inline else hint(node.size)
    return inline
