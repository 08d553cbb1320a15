"""Lowering rules for ONNX's sequences and optionals. `lowering.py` finds them in the table."""

from satura.composite import indexing, views
from satura.errors import ShapeError
from satura.frontends.onnx.table import Op, Value, lowers
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node, constant

Tensors = tuple[Node, ...]

# Sequences and optionals exist only while compiling, as tuples and None. The graph sees just their tensors.
lowers("SequenceEmpty SequenceConstruct", ignores="dtype")(lambda *items: items)
lowers("SequenceLength")(lambda items: constant(len(items), DType.int64))
lowers("Optional", ignores="type")(lambda x=None: x)
lowers("OptionalHasElement")(lambda x=None: constant(x is not None, DType.bool))


def _unstacked(op: Op, x: Node, axis: int) -> Tensors:
    dim = views.axis(axis, len(x.shape))
    op.count_ops(x.shape[dim])
    return tuple(views.take_one(x, dim, position) for position in range(x.shape[dim]))


def _position(op: Op, position: Node | None, length: int, last: int) -> int:
    """A position in a sequence, counted from the front. `last` is the largest allowed, and the default."""
    at: int = op.number(position or last)
    if not -length <= at <= last:
        raise ShapeError(f"position {at} is out of range for a sequence of {length}")
    return at + length if at < 0 else at


@lowers("SequenceAt")
def _item(op: Op, items: Tensors, position: Node) -> Node:
    return items[_position(op, position, len(items), len(items) - 1)]


@lowers("SequenceInsert")
def _insert(op: Op, items: Tensors, item: Node, position: Node | None = None) -> Tensors:
    at = _position(op, position, len(items), len(items))
    return (*items[:at], item, *items[at:])


@lowers("SequenceErase")
def _erase(op: Op, items: Tensors, position: Node | None = None) -> Tensors:
    at = _position(op, position, len(items), len(items) - 1)
    return items[:at] + items[at + 1 :]


@lowers("SplitToSequence")
def _split(op: Op, x: Node, split: Node | None = None, *, axis: int, keepdims: int) -> Tensors:
    if not split and not keepdims:
        return _unstacked(op, x, axis)
    length = x.shape[dim := views.axis(axis, len(x.shape))]
    if split and split.shape:
        op.count_ops(split.size)
        return tuple(views.split(x, dim, op.numbers(split)))
    each = op.number(split or 1)
    op.count_ops(len(starts := range(0, length, each)))
    return tuple(views.take_range(x, dim, range(start, min(start + each, length))) for start in starts)


@lowers("ConcatFromSequence")
def _join(op: Op, items: Tensors, *, axis: int, new_axis: int) -> Node:
    op.count_ops(len(items))
    dim = views.axis(axis, len(items[0].shape) + new_axis)
    return indexing.stack(items, dim) if new_axis else indexing.concatenate(items, dim)


@lowers("OptionalGetElement")
def _content(x: Value) -> Value:
    if x is None:
        raise ShapeError("the optional is empty")
    return x
