"""The reference interpreter, which defines what a graph means: NumPy arrays go in and come out. The measured
search checks kernels against it, and the ONNX front end evaluates constants with it."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from satura.errors import DTypeError, ShapeError
from satura.ir.dag import postorder
from satura.ir.dtypes import Array
from satura.ir.graph import nodes
from satura.ir.graph.arithmetic import accumulator, binary, broadcast_along, contract, fold, scan, ufunc
from satura.ir.graph.nodes import Graph, Node, Shape, View, dims
from satura.ir.index import Var, flatten

# The part of a tensor that is computed: a rising list of positions for each dim. `sampling` asks for small boxes.
Box = tuple[Array, ...]


def evaluate(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The outputs, as fresh arrays, given every input (frozen ones too) by position.

    Sums of floats are carried in float64. 16-bit floats are rounded only by a Cast, as a loop's state and as outputs.
    """
    if len(inputs) != len(graph.inputs):
        raise ShapeError(f"the graph takes {len(graph.inputs)} inputs, not {len(inputs)}")
    return evaluate_boxes(graph.outputs, inputs, {})


def evaluate_boxes(roots: Sequence[Node], inputs: Sequence[Array], boxes: Mapping[Node, Box]) -> list[Array]:
    """Each root on its box. A node that is not in `boxes` is computed in full."""
    return _evaluate(roots, inputs, boxes, {})


def _evaluate(
    roots: Sequence[Node], inputs: Sequence[Array], boxes: Mapping[Node, Box], known: Mapping[Node, "_Value"]
) -> list[Array]:
    read = {node: sources(node) for node in postorder(roots, lambda x: () if x in known else sources(x))}
    read = {node: own for node, own in read.items() if node not in known}
    uses = Counter([*roots, *(source for own in read.values() for source in own)])
    values = dict(known)
    finals: dict[Node, Array] = {}
    with np.errstate(all="ignore"):
        for node, own in read.items():
            box = boxes[node] if node in boxes else full_box(node.shape)
            if isinstance(node, nodes.Loop):
                finals |= _run(node, {x: values[x] for x in own})
                array = np.zeros((), bool)
            elif isinstance(node, nodes.Final):
                array, box = finals[node.state], full_box(node.shape)
            elif isinstance(node, nodes.Input):
                array = _checked(node, inputs[node.position])
            elif 0 in _lengths(box):
                array = np.zeros(_lengths(box), node.dtype.numpy)
            else:
                array = np.asarray(_compute(node, box, [values[source] for source in own]))
            values[node] = _Value(node, box, array)
            for source in own:
                uses[source] -= 1
                if not uses[source]:
                    del values[source]
        return [values[root].dense().astype(root.dtype.numpy, order="C") for root in roots]


def _run(loop: nodes.Loop, outside: Mapping[Node, "_Value"]) -> dict[Node, Array]:
    """The last value of each state."""
    state: dict[Node, Array] = {x: outside[first].dense().astype(x.dtype.numpy) for x, first, _ in loop.slots}
    for _ in itertools.count() if loop.count is None else range(loop.count):
        if loop.condition is not None and not state[loop.carried(loop.condition)]:
            break
        known = {**outside, **{x: _Value(x, full_box(x.shape), array) for x, array in state.items()}}
        state = dict(zip(loop.state, _evaluate(loop.following, [], {}, known), strict=True))
    return state


def sources(node: Node) -> tuple[Node, ...]:
    """The nodes that are read to compute `node`. A sum of a product reads the factors, and a loop its surroundings."""
    match node:
        case nodes.Loop():
            below = postorder(node.following, lambda x: sources(x) if x in node.body else ())
            return (*node.initial, *(x for x in below if x not in node.body))
        case nodes.Reduce("add", nodes.Binary("mul", x, y), _):
            return _factors(x) + _factors(y)
    return node.operands


def full_box(shape: Shape) -> Box:
    return tuple(np.arange(size) for size in shape)


def grid(view: View, box: Box) -> dict[Var, Array]:
    """The values of a view's variables on a box, as arrays that broadcast against each other."""
    return dict(zip(dims(view.shape), np.ix_(*box), strict=True))


def folded_box(node: nodes.Reduce | nodes.Scan, box: Box) -> Box:
    """The part of its operand that a Reduce or a Scan reads."""
    if isinstance(node, nodes.Scan):
        return (*box[: node.dim], np.arange(node.shape[node.dim]), *box[node.dim + 1 :])
    free = iter(box)
    return tuple(np.arange(size) if dim in node.dims else next(free) for dim, size in enumerate(node.x.shape))


def _factors(node: Node) -> tuple[Node, ...]:
    match node:
        case nodes.Binary("mul", View() as x, View() as y):
            return x, y
    return (node,)


def _lengths(box: Box) -> Shape:
    return tuple(map(len, box))


@dataclass(frozen=True)
class _Value:
    """A node's elements on a box. `array` has size 1 along a dim that does not vary, so broadcasts are free."""

    node: Node
    box: Box
    array: Array

    def dense(self) -> Array:
        return np.broadcast_to(self.array, _lengths(self.box))

    def on(self, box: Box) -> Array:
        """The elements on a box inside this one."""
        array = self.array
        for dim in sorted(range(len(box)), key=lambda dim: len(box[dim]) / max(len(self.box[dim]), 1)):
            if array.shape[dim] > 1 and len(box[dim]) < len(self.box[dim]):
                array = array[(slice(None),) * dim + (np.searchsorted(self.box[dim], box[dim]),)]
        return array.astype(self.node.dtype.widened.numpy, copy=False)

    def at(self, index: Sequence[Any]) -> Array:
        """The elements at arrays of positions. A position outside the box gives some other element."""
        ranks = []
        for position, held, size, length in zip(index, self.box, self.node.shape, self.array.shape, strict=True):
            rank = 0 if length == 1 else position if length == size else np.searchsorted(held, position)
            ranks.append(np.clip(rank, 0, length - 1))
        return np.asarray(self.array[tuple(ranks)]).astype(self.node.dtype.widened.numpy, copy=False)


def _checked(node: nodes.Input, given: Array) -> Array:
    array = np.asarray(given)
    if array.shape != node.shape:
        raise ShapeError(f"input {node.position} must have shape {node.shape}, not {array.shape}")
    if array.dtype != node.dtype.numpy:
        raise DTypeError(f"input {node.position} must be {node.dtype.name}, not {array.dtype}")
    return array


def _compute(node: Node, box: Box, read: list[_Value]) -> Any:
    wide = node.dtype.widened.numpy
    match node:
        case nodes.Constant(data):
            return np.frombuffer(data, node.dtype.numpy).reshape((1,) * len(box))
        case nodes.Iota(_, dim):
            return np.ix_(*box)[dim].astype(np.int64)
        case View():
            return _view(node, box, read[0])
        case nodes.Cast(_, dtype):
            return read[0].on(box).astype(dtype.numpy)
        case nodes.Unary("reinterpret", x):
            return read[0].on(box).astype(x.dtype.numpy).view(node.dtype.numpy)
        case nodes.Unary(fn):
            return ufunc(fn)(read[0].on(box))
        case nodes.Binary(fn):
            return binary(fn, read[0].on(box), read[1].on(box))
        case nodes.Select():
            return np.where(read[0].on(box), read[1].on(box), read[2].on(box))
        case nodes.Reduce(fn, x, over):
            inner = folded_box(node, box)
            extents = {dim: x.shape[dim] for dim in over}
            if x.size == 0:
                return fold(fn, np.zeros(_lengths(inner), wide), over, node.dtype).astype(wide)
            if len(read) > 1:
                return contract([factor.on(inner) for factor in read], extents, node.dtype).astype(wide)
            return fold(fn, broadcast_along(read[0].on(inner), extents), over, node.dtype).astype(wide)
        case nodes.LinearScan(_, _, dim):
            inner = folded_box(node, box)
            terms, factors = (np.moveaxis(np.broadcast_to(x.on(inner), _lengths(inner)), dim, 0) for x in read)
            states = accumulate(zip(terms, factors, strict=True), lambda h, x: x[1] * h + x[0], initial=wide.type(0))
            return _Value(node, inner, np.stack(list(states)[1:], dim)).on(box)
        case nodes.Scan(fn, _, dim):
            inner = folded_box(node, box)
            line = broadcast_along(read[0].on(inner), {dim: node.shape[dim]})
            return _Value(node, inner, scan(fn, line, dim, node.dtype)).on(box)
        case nodes.Gather(x):
            return _with_rank(read[0].at(_in_range([index.on(box) for index in read[1:]], x.shape)), len(box))
        case nodes.Scatter(fn):
            result = read[0].dense().astype(accumulator(fn, node.dtype), order="C")
            index = tuple(_in_range([index.dense().ravel() for index in read[1:-1]], node.shape))
            updates = read[-1].dense().ravel().astype(result.dtype)
            if fn == "set":
                result[index] = updates
            else:
                ufunc(fn).at(result, index, updates)
            return _Value(node, full_box(node.shape), result).on(box)
    raise TypeError(f"{node!r} is not a primitive")


def _with_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + array.shape)


def _in_range(indices: list[Array], shape: Shape) -> list[Array]:
    for dim, (index, size) in enumerate(zip(indices, shape, strict=True)):
        outside = index[(index < 0) | (index >= size)]
        if outside.size:
            raise IndexError(f"index {outside[0]} is out of range for dim {dim} of size {size}")
    return indices


def _view(view: View, box: Box, source: _Value) -> Array:
    if (strided := _strided(view, source)) is not None:
        return _Value(view, full_box(view.shape), strided).on(box)
    wide = view.dtype.widened.numpy
    values = grid(view, box)
    array = source.at([index.evaluate(values) for index in view.index]) if source.array.size else np.zeros((), wide)
    if view.fill is not None:
        for test in view.valid:
            array = np.where(test.evaluate(values) >= 0, array, wide.type(view.fill.value))
    return _with_rank(array, len(box))


def _strided(view: View, source: _Value) -> Array | None:
    """The entire view without a copy, if strides can express it."""
    if view.valid or not view.x.shape or _lengths(source.box) != view.x.shape:
        return None
    array, index = source.dense(), view.index
    if array.flags.c_contiguous:
        array, index = array.reshape(-1), (flatten(index, array.shape),)
    if not all(i.is_affine and i.lo >= 0 and i.hi < size for i, size in zip(index, array.shape, strict=True)):
        return None
    strides = [
        sum((i.stride(var) or 0) * step for i, step in zip(index, array.strides, strict=True))
        for var in dims(view.shape)
    ]
    shape = [size if stride else 1 for size, stride in zip(view.shape, strides, strict=True)]
    first = array[tuple(slice(i.offset, i.offset + 1) for i in index)]
    # as_strided loses a dtype that NumPy does not define, so it is handed plain bits.
    return as_strided(first.view(f"u{array.itemsize}"), shape, strides, writeable=False).view(array.dtype)
