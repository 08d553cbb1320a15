"""The reference on a few elements of a tensor that is too costly to compute whole."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from satura.errors import ShapeError
from satura.ir.dag import postorder
from satura.ir.dtypes import Array
from satura.ir.graph.nodes import Gather, Input, Iota, Node, Reduce, Scan, Scatter, View
from satura.ir.graph.reference import Box, evaluate_boxes, folded_box, grid, sources, whole


def sample(node: Node, inputs: Sequence[Array], positions: Sequence[Array]) -> Array:
    """`result[np.ix_(*positions)]`, where `result` is the whole of `node`."""
    return sample_with(node, inputs, positions, ())[0]


def sample_with(
    node: Node, inputs: Sequence[Array], positions: Sequence[Array], inner: Sequence[Node]
) -> tuple[Array, list[Array]]:
    """As `sample`, and also those elements of some nodes inside `node` that went into it.

    The positions are pulled back through the graph, dim by dim, and every node is then computed
    once, on the smallest box that holds what its readers need.
    """
    wanted = [np.asarray(along, np.int64) for along in positions]
    if len(wanted) != len(node.shape):
        raise ShapeError(f"{node} needs positions for {len(node.shape)} dims, not for {len(wanted)}")
    for dim, (along, size) in enumerate(zip(wanted, node.shape, strict=True)):
        if ((along < 0) | (along >= size)).any():
            raise IndexError(f"a position is out of range for dim {dim} of size {size}")
    boxes = _boxes(node, wanted)
    array, *others = evaluate_boxes([node, *inner], inputs, boxes)
    ranks = [np.searchsorted(held, along) for held, along in zip(boxes[node], wanted, strict=True)]
    return np.asarray(array[np.ix_(*ranks)]), others


def _boxes(root: Node, positions: Sequence[Array]) -> dict[Node, Box]:
    needed: dict[Node, list[Array]] = {}

    def need(node: Node, index: Sequence[Any]) -> None:
        if node not in needed:
            needed[node] = [np.zeros(size, bool) for size in node.shape]
        for marks, along in zip(needed[node], index, strict=True):
            if marks.size:
                marks[np.clip(along, 0, len(marks) - 1)] = True  # Padding reaches outside.

    need(root, positions)
    boxes = {}
    for node in reversed(postorder([root], sources)):
        marked = needed.pop(node)
        boxes[node] = box = whole(node.shape) if isinstance(node, Input) else tuple(map(np.flatnonzero, marked))
        for source, index in _reads(node, box):
            need(source, index)
    return boxes


def _reads(node: Node, box: Box) -> Iterator[tuple[Node, Sequence[Any]]]:
    """Each source of `node`, with the positions along each of its dims that the box depends on."""
    match node:
        case View(x, _, index):
            values = grid(node, box)
            yield x, [along.evaluate(values) for along in index]
        case Reduce():
            yield from ((source, folded_box(node, box)) for source in sources(node))
        case Scan(_, x, dim):
            yield x, (*box[:dim], np.arange(x.shape[dim]), *box[dim + 1 :])
        case Gather(x, indices):
            pairs = zip(indices, x.shape, strict=True)
            yield x, [box[index.dim] if isinstance(index, Iota) else np.arange(size) for index, size in pairs]
            yield from ((index, box) for index in indices)
        case Scatter():
            yield from ((operand, whole(operand.shape)) for operand in node.operands)
        case _:
            yield from ((operand, box) for operand in node.operands)
