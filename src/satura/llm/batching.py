"""Turns the step of one sequence into that of many, node by node. So a batch needs no second trace and no padding."""

from collections.abc import Mapping, Sequence

from satura.composite import views
from satura.errors import UnsupportedError
from satura.ir.graph.nodes import (
    Gather,
    Iota,
    LinearScan,
    Loop,
    Node,
    Reduce,
    Scan,
    Scatter,
    View,
    substituted,
    walk,
)


def batched(outputs: Sequence[Node], inputs: Mapping[Node, Node], count: int) -> list[Node]:
    """The outputs with a new first dim of `count`. `inputs` gives the inputs that have one, and the rest are shared."""
    done = dict(inputs)

    def each(node: Node) -> Node:
        return done.get(node) or views.broadcast(node, (count, *node.shape))

    for node in walk(outputs):
        if node in done or not any(x in done for x in node.operands):
            continue
        match node:
            case View(x, shape, index, valid, fill):
                row, *at = views.positions((count, *shape))
                index, valid = (substituted(each, shape, at) for each in (index, valid))
                new = views.view(done[x], (count, *shape), [row, *index], valid, fill.value if fill else 0)
            case Reduce(fn, x, over):
                new = Reduce(fn, done[x], tuple(dim + 1 for dim in over))
            case LinearScan(fn, x, dim, factor):
                new = LinearScan(fn, each(x), dim + 1, each(factor))
            case Scan(fn, x, dim):
                new = Scan(fn, done[x], dim + 1)
            case Gather(x, indices):
                rows = (Iota((count, *node.shape), 0),) if x in done else ()
                new = Gather(done.get(x, x), (*rows, *map(each, indices)))
            case Scatter(fn, x, indices, updates):
                new = Scatter(fn, each(x), (Iota((count, *updates.shape), 0), *map(each, indices)), each(updates))
            case Loop():
                raise UnsupportedError("its step has a loop, which a batch cannot share")
            case _:
                new = node.with_operands(tuple(map(each, node.operands)))
        done[node] = new
    return list(map(each, outputs))
