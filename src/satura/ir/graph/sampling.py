"""The reference interpreter on a few elements of a node. The measured search checks large kernels with it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from satura.errors import ShapeError
from satura.ir.dag import postorder
from satura.ir.dtypes import Array
from satura.ir.graph.nodes import Gather, Input, Iota, Node, Reduce, Scan, Scatter, View
from satura.ir.graph.reference import Box, evaluate_boxes, folded_box, full_box, grid, sources


def sample(
    node: Node, inputs: Sequence[Array], positions: Sequence[Array], inner: Sequence[Node] = ()
) -> tuple[Array, list[Array]]:
    """The elements `np.ix_(*positions)` of `node`, and the elements of each of `inner` that went into them.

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
                marks[np.clip(along, 0, len(marks) - 1)] = True  # A padded view has positions out of range.

    need(root, positions)
    boxes = {}
    for node in reversed(postorder([root], sources)):
        marked = needed.pop(node)
        boxes[node] = box = full_box(node.shape) if isinstance(node, Input) else tuple(map(np.flatnonzero, marked))
        for source, index in _reads(node, box):
            need(source, index)
    return boxes


def _reads(node: Node, box: Box) -> Iterator[tuple[Node, Sequence[Any]]]:
    """Each source of `node`, with the positions along each of its dims that the box depends on."""
    match node:
        case View(x, _, index):
            values = grid(node, box)
            yield x, [along.evaluate(values) for along in index]
        case Reduce() | Scan():
            yield from ((source, folded_box(node, box)) for source in sources(node))
        case Gather(x, indices):
            pairs = zip(indices, x.shape, strict=True)
            yield x, [box[index.dim] if isinstance(index, Iota) else np.arange(size) for index, size in pairs]
            yield from ((index, box) for index in indices)
        case Scatter():
            yield from ((operand, full_box(operand.shape)) for operand in node.operands)
        case _:
            yield from ((operand, box) for operand in node.operands)
