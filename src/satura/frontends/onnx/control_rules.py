"""Lowering rules for ONNX's branches, loops, sequences and optionals. `lowering.py` finds them in the table."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import onnx

from satura.composite import indexing, views
from satura.errors import ShapeError, UnsupportedError
from satura.frontends.onnx.table import Op, Value, element_type, lowers
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node, constant

Tensors = tuple[Node, ...]

# Sequences and optionals exist only while compiling, as tuples and None. The graph sees just their tensors.
lowers("SequenceEmpty SequenceConstruct", ignores="dtype")(lambda *items: items)
lowers("SequenceLength")(lambda items: constant(len(items), DType.int64))
lowers("Optional", ignores="type")(lambda x=None: x)
lowers("OptionalHasElement")(lambda x=None: constant(x is not None, DType.bool))


@lowers("If")
def _if(op: Op, condition: Node, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto) -> list[Value]:
    return op.run(then_branch if op.number(condition) else else_branch, [])


@lowers("Loop")
def _loop(
    op: Op, trips: Node | None = None, condition: Any = None, *state: Value, body: onnx.GraphProto
) -> list[Value]:
    if not trips and not condition:
        raise UnsupportedError("it has neither a trip count nor a condition, so it never ends")
    going, turns = condition or constant(True, DType.bool), []
    for turn in range(op.number(trips)) if trips else count():
        # With no condition given, the one that the body computes is passed on but ends nothing.
        if condition and not op.number(going):
            break
        op.count_ops(1)
        going, *results = op.run(body, [constant(turn, DType.int64), going, *state])
        state, emitted = tuple(results[: len(state)]), results[len(state) :]
        turns.append(emitted)
    return [*state, *(_stacked(turns, n, x) for n, x in enumerate(body.output[1 + len(state) :]))]


@lowers("Scan")
def _scan(
    op: Op,
    *inputs: Any,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    def scan(inputs: Sequence[Node]) -> list[Value]:
        state: Sequence[Value] = inputs[:-num_scan_inputs]
        read = zip(inputs[len(state) :], scan_input_axes or [0] * num_scan_inputs, strict=True)
        steps = [_unstacked(op, x, axis) for x, axis in read]
        backward = directions or scan_input_directions or [0] * num_scan_inputs
        turns = []
        for items in zip(*(x[::-1] if back else x for x, back in zip(steps, backward, strict=True)), strict=True):
            results = op.run(body, [*state, *items])
            state = results[: len(state)]
            turns.append(results[len(state) :])
        emitted = body.output[len(state) :]
        axes, flips = scan_output_axes or [0] * len(emitted), scan_output_directions or [0] * len(emitted)
        written = enumerate(zip(emitted, axes, flips, strict=True))
        return [*state, *(_stacked(turns[::-1] if back else turns, n, x, axis) for n, (x, axis, back) in written)]

    if op.version > 8:
        return scan(inputs)
    if inputs[0]:
        raise UnsupportedError("sequence_lens is not supported")
    # In opset 8, everything has a batch dim in front.
    batch = [scan(each) for each in zip(*(_unstacked(op, x, 0) for x in inputs[1:]), strict=True)]
    return [_stacked(batch, n, x) for n, x in enumerate(body.output)]


def _unstacked(op: Op, x: Node, axis: int) -> Tensors:
    dim = views.axis(axis, len(x.shape))
    op.count_ops(x.shape[dim])
    return tuple(views.take_one(x, dim, position) for position in range(x.shape[dim]))


def _stacked(turns: Sequence[Sequence[Any]], n: int, declared: onnx.ValueInfoProto, axis: int = 0) -> Node:
    """The `n`th result of every turn. With no turns, only the body's declaration can give its shape."""
    if turns:
        return indexing.stack([turn[n] for turn in turns], views.axis(axis, len(turns[0][n].shape) + 1))
    kind = declared.type.tensor_type
    if not kind.HasField("shape") or not all(size.HasField("dim_value") for size in kind.shape.dim):
        raise UnsupportedError(f"it has no turns, and the shape of {declared.name!r} is not declared")
    shape = [size.dim_value for size in kind.shape.dim]
    shape.insert(views.axis(axis, len(shape) + 1), 0)
    return constant(0, element_type(kind.elem_type), tuple(shape))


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
