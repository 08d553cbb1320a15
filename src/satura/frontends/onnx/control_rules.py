"""Lowering rules for ONNX's branches and loops. `lowering.py` finds them in the table.

Each becomes a loop of the graph if it can. One whose shapes change by turn, or that carries a sequence, is written out.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

import onnx

from satura.composite import indexing, loops, views
from satura.composite import pointwise as pw
from satura.errors import SaturaError, ShapeError, UnsupportedError
from satura.frontends.onnx.limits import LimitError
from satura.frontends.onnx.table import Op, Value, element_type, lowers
from satura.ir.dtypes import DType
from satura.ir.graph import decided
from satura.ir.graph.decided import Data, is_decided
from satura.ir.graph.nodes import Branch, Cast, Chosen, Constant, Extent, Node, constant, walk
from satura.ir.sizes import equal, guarding, hint

Nodes = Sequence[Node]
Run = Callable[[onnx.GraphProto, Nodes], list[Node]]

_TRUE = constant(True, DType.bool)


def _as_loop(op: Op, build: Callable[[Run], Nodes]) -> list[Value] | None:
    """What `build` makes with a function that lowers subgraphs, or None if the op has to be written out."""
    traced: list[Node] = []

    def run(graph: onnx.GraphProto, inputs: Nodes) -> list[Node]:
        traced.extend(results := _tensors(op.run(graph, inputs)))
        return results

    with suppress(SaturaError):  # An error that is the model's comes again.
        results = build(run)
        known = set(walk([*traced, *op.visible()]))
        # Closing a loop may rebuild its body, and a rounding that the model asks for must stay one.
        op.explicit_casts.update(x for x in set(walk(results)) - known if isinstance(x, Cast))
        return list(results)
    return None


@contextmanager
def _turning(op: Op, turn: Node) -> Iterator[None]:
    op.turns.append(turn)
    try:
        yield
    finally:
        op.turns.pop()


def _tensors(values: Sequence[Value]) -> list[Node]:
    if not all(isinstance(x, Node) for x in values):
        raise UnsupportedError("it takes only tensors")
    return [x for x in values if isinstance(x, Node)]


def _is_true(x: Node) -> bool:
    return isinstance(x, Constant) and x.size == 1 and bool(x.value)


@lowers("If")
def _if(op: Op, condition: Node, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto) -> list[Value]:
    [holds] = op.constants.elements(condition, by_value=op.constants.is_flagged(condition))
    if isinstance(holds, Node):
        try:
            return _branch(op, holds, (then_branch, else_branch))
        except SaturaError as error:
            try:
                holds = op.number(condition)
            except UnsupportedError:
                raise error from error.__cause__
    return op.run(then_branch if holds else else_branch, [])


def _branch(op: Op, holds: Node, graphs: Sequence[onnx.GraphProto]) -> list[Value]:
    """A branch on data. It is two loops of at most one turn, or if its sizes vary a `Branch` between segments."""
    sides, guards = [], []
    for graph in graphs:
        with guarding() as own:
            sides.append(tuple(_tensors(op.run(graph, []))))
        guards.append(tuple(filter(is_decided, own)))
        if not all(
            guard >= 0 for guard in own if guard not in guards[-1]
        ):  # This passes those on the inputs' sizes on.
            raise ShapeError("its sides do not fit the same inputs")
    kinds = [[(x.dtype, len(x.shape)) for x in side] for side in sides]
    if kinds[0] != kinds[1]:
        raise UnsupportedError("data decides between results that differ in rank or type")
    computed = walk([*sides[0], *sides[1]])
    is_plain = all(x.shape == y.shape for x, y in zip(*sides, strict=True))
    is_plain &= not any(guards) and not any(isinstance(x, Branch) or is_decided(*x.shape) for x in computed)
    if is_plain or any(map(op.constants.is_in_loop, [holds, *sides[0], *sides[1]])):
        results = loops.branch(holds, lambda: sides[0], lambda: sides[1], op.visible())
        op.explicit_casts.update(
            x for x in set(walk(results)).difference(computed, walk(op.visible())) if isinstance(x, Cast)
        )
        return list(results)
    branch = Branch(
        decided.size(Data(pw.cast(holds, DType.int64)), 1, least=0), sides[0], sides[1], (guards[0], guards[1])
    )

    def size(at: int, dim: int, a: int, b: int) -> int:
        return a if a == b else decided.size(Data(Extent(branch, at, dim)), max(hint(a), hint(b)))

    return [
        Chosen(branch, at, tuple(size(at, dim, *pair) for dim, pair in enumerate(zip(x.shape, y.shape, strict=True))))
        for at, (x, y) in enumerate(zip(*sides, strict=True))
    ]


@lowers("Loop")
def _loop(
    op: Op, trips: Node | None = None, condition: Any = None, *state: Value, body: onnx.GraphProto
) -> list[Value]:
    if not trips and not condition:
        raise LimitError("it has neither a trip count nor a condition, so it never ends")
    # With no condition given, the one that the body computes is passed on but ends nothing.
    stacked, going = body.output[1 + len(state) :], condition or _TRUE

    def counted(run: Run) -> Nodes:
        def step(turn: Node, carried: Nodes) -> tuple[Nodes, Nodes]:
            with _turning(op, turn):
                again, *results = run(body, [turn, going if condition else carried[0], *carried[1:]])
            if condition and not _is_true(again):
                raise UnsupportedError("it may end early")
            return [views.reshape(again, ()), *results[: len(state)]], results[len(state) :]

        [most] = op.amounts(trips or 0)
        last, stacks = loops.scan(step, [_TRUE, *_tensors(state)], decided.size(decided.greatest(most, 0)))
        return [*last[1:], *stacks]

    def conditional(run: Run) -> Nodes:
        def goes_on(turn: Node, again: Node) -> Node:
            holds = views.reshape(again, ()) if condition else _TRUE
            if not trips and _is_true(holds):
                raise UnsupportedError("it may never end")
            return pw.both(holds, pw.lt(turn, views.reshape(trips, ()))) if trips else holds

        def step(carried: Nodes) -> tuple[Node, Nodes]:
            passed = constant(True, DType.bool, going.shape) if condition else carried[1]
            with _turning(op, carried[0]):
                again, *results = run(body, [carried[0], passed, *carried[2:]])
            turn = pw.add(carried[0], 1)
            return goes_on(turn, again), [turn, views.reshape(again, going.shape), *results]

        first = constant(0, DType.int64)
        start = going if not trips else goes_on(first, going)
        return loops.while_loop(step, start, [first, going, *_tensors(state)], op.visible())[2:]

    has_count = trips and _is_true(going) and (stacked or not op.constants.depends_on_data(trips))
    for build in [counted] * bool(has_count) + [conditional] * (not stacked):
        if (found := _as_loop(op, build)) is not None:
            return found
    turns = []
    for turn in range(op.number(trips)) if trips else count():
        if condition and not op.number(going):
            break
        op.count_ops(1)
        going, *results = op.run(body, [constant(turn, DType.int64), going, *state])
        state, emitted = tuple(results[: len(state)]), results[len(state) :]
        turns.append(emitted)
    return [*state, *(_stacked(turns, n, x) for n, x in enumerate(stacked))]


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
    def scan(inputs: Nodes) -> list[Node]:
        state, zeros = inputs[:-num_scan_inputs], [0] * num_scan_inputs
        read = zip(
            inputs[len(state) :], scan_input_axes or zeros, directions or scan_input_directions or zeros, strict=True
        )
        xs = [views.flip(_moved(x, axis, 0), [0] * back) for x, axis, back in read]
        results = _over_rows(op, lambda given: _tensors(op.run(body, given)), state, xs, body.output)
        zeros = [0] * (len(results) - len(state))
        written = zip(results[len(state) :], scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
        return [*results[: len(state)], *(_moved(views.flip(x, [0] * back), 0, axis) for x, axis, back in written)]

    if op.version > 8:
        return list(scan(inputs))
    if inputs[0]:
        raise UnsupportedError("sequence_lens is not supported")
    return list(_over_rows(op, scan, [], inputs[1:], body.output))  # In opset 8, everything has a batch dim in front.


def _over_rows(
    op: Op, body: Callable[[Nodes], list[Node]], state: Nodes, xs: Nodes, declared: Sequence[onnx.ValueInfoProto]
) -> list[Node]:
    """The last state and the stacked results of a body that takes the state and a row of each of `xs`."""
    if not all(equal(x.shape[0], xs[0].shape[0]) for x in xs):
        raise ShapeError(f"the inputs that it scans differ in length: {[x.shape[0] for x in xs]}")

    def step(turn: Node, carried: Nodes) -> tuple[Nodes, Nodes]:
        with _turning(op, turn):
            results = body([*carried, *(loops.at_turn(x, 0, turn) for x in xs)])
        return results[: len(state)], results[len(state) :]

    with suppress(SaturaError):
        last, stacks = loops.scan(step, state, xs[0].shape[0])
        return [*last, *stacks]
    op.count_ops(xs[0].shape[0])
    turns = []
    for turn in range(xs[0].shape[0]):
        state, emitted = step(constant(turn, DType.int64), state)
        turns.append(emitted)
    return [*state, *(_stacked(turns, n, x) for n, x in enumerate(declared[len(state) :]))]


def _moved(x: Node, source: int, target: int) -> Node:
    order = list(range(len(x.shape)))
    order.insert(views.axis(target, len(order)), order.pop(views.axis(source, len(order))))
    return views.permute(x, order)


def _stacked(turns: Sequence[Sequence[Any]], n: int, declared: onnx.ValueInfoProto) -> Node:
    """The `n`th result of every turn. With no turns, only the body's declaration can give its shape."""
    if turns:
        return indexing.stack([turn[n] for turn in turns], 0)
    kind = declared.type.tensor_type
    if not kind.HasField("shape") or not all(size.HasField("dim_value") for size in kind.shape.dim):
        raise UnsupportedError(f"it has no turns, and the shape of {declared.name!r} is not declared")
    return constant(0, element_type(kind.elem_type), (0, *(size.dim_value for size in kind.shape.dim)))
