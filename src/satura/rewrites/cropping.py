"""A pass from graph to graph that takes the zeros of a padding out of the sums that would only add them up.

The gradient of a slice is such a padding. What lies under a padding must be stored, so a wide tensor could not stream.
"""

from collections.abc import Iterator, Sequence

from satura.composite import views
from satura.ir.dag import rewrite
from satura.ir.graph.layers import rebuilt
from satura.ir.graph.nodes import Binary, Cast, Graph, Node, Reduce, View, dims, is_plain_view, substituted
from satura.ir.index import Index, Var
from satura.ir.sizes import at_most, divide, guarding, hint, symbols_in

_WIDE = 2  # It is worth a padded result only if the padded factor is this many times as large.
_LEAST = 1 << 15  # elements of that factor. A smaller one is cheap to store, unless it can grow.


def without_padded_terms(graph: Graph) -> Graph:
    def rule(_: Node, node: Node) -> Node:
        if not (isinstance(node, Reduce) and node.fn == "add" and node.dtype.is_float):
            return node
        with guarding() as guards:
            cropped = _cropped(node)
        return node if cropped is None or guards else cropped

    done: dict[Node, Node] = {}
    outputs = rewrite(graph.outputs, rule, done)
    return graph if outputs == list(graph.outputs) else rebuilt(graph, outputs, done)


def _cropped(total: Reduce) -> Node | None:
    term = total.x
    factors = list(term.operands) if isinstance(term, Binary) and term.fn == "mul" else [term]
    for at, factor in enumerate(factors):
        if not (found := _padding_under(factor)):
            continue
        padded, index = found
        if hint(padded.size) < max(_WIDE * hint(total.size), 0 if symbols_in(padded.size) else _LEAST):
            continue
        # A reshape may have merged the padded dim with others.
        shape, folded = term.shape, [dim in total.dims for dim in range(len(term.shape))]
        place, valid = views.positions(shape), substituted(padded.valid, padded.shape, index)
        while split := next(_even_splits(substituted(valid, term.shape, place)), None):
            dim, inner = dims(shape).index(split[0]), split[1]
            finer = (*shape[:dim], divide(shape[dim], inner)[0], inner, *shape[dim + 1 :])
            here = views.positions(finer)
            place = list(substituted(place, shape, [*here[:dim], here[dim] * inner + here[dim + 1], *here[dim + 2 :]]))
            shape, folded = finer, [*folded[: dim + 1], *folded[dim:]]
        index = substituted(index, term.shape, place)
        if not (widths := _margins(substituted(valid, term.shape, place), shape)):
            continue
        box = tuple(size - before - after for size, (before, after) in zip(shape, widths, strict=True))
        if not all(size >= 1 for size in box):
            continue
        shifted = [here + before for here, (before, _) in zip(views.positions(box), widths, strict=True)]
        sides = [views.view(x, box, substituted(place, shape, shifted)) for x in factors]
        inside = substituted(padded.index, padded.shape, substituted(index, shape, shifted))
        sides[at] = views.view(padded.x if padded.dtype is factor.dtype else Cast(padded.x, factor.dtype), box, inside)
        over = tuple(dim for dim, is_folded in enumerate(folded) if is_folded)
        result = Reduce("add", Binary("mul", *sides) if len(sides) > 1 else sides[0], over)
        return views.reshape(views.pad(result, [x for dim, x in enumerate(widths) if dim not in over]), total.shape)
    return None


def _padding_under(factor: Node) -> tuple[View, Sequence[Index]] | None:
    """The padding with zeros that a factor reads, through views and widening, and the position that it reads."""
    node, index = factor, tuple(views.positions(factor.shape))
    while is_plain_view(node) or (isinstance(node, Cast) and node.x.dtype is not node.dtype is node.x.dtype.widened):
        if isinstance(node, View):
            index = substituted(node.index, node.shape, index)
        node = node.x
    return (node, index) if isinstance(node, View) and node.fill and node.fill.value == 0 else None


def _even_splits(indices: Sequence[Index]) -> Iterator[tuple[Var, int]]:
    """Each dim that one of these indices divides evenly, with the divisor."""
    for atom in (atom for index in indices for atom, _ in index.terms if not isinstance(atom, Var)):
        for axis in atom.x.vars:
            if atom.x is axis.index and atom.by != axis.length and divide(axis.length, atom.by)[1] == 0:
                yield axis, atom.by


def _margins(valid: Sequence[Index], shape: Sequence[int]) -> list[tuple[int, int]] | None:
    """The positions at each end of each dim that the tests refuse. None unless the rest is a box, as for a window."""
    widths = dict.fromkeys(dims(tuple(shape)), (0, 0))
    for test in (test for test in valid if not at_most(0, test.lo)):
        if len(test.terms) != 1 or not isinstance(axis := test.terms[0][0], Var) or test.terms[0][1] not in (1, -1):
            return None
        before, after = widths[axis]
        is_start = test.terms[0][1] == 1
        widths[axis] = (views.larger(before, -test.lo), after) if is_start else (before, views.larger(after, -test.lo))
    return list(widths.values())
