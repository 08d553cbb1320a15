"""Lowers `torch.while_loop`, `torch.cond` and the scan op to loops. The partitioner calls it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch.utils._pytree import tree_leaves

from satura.composite import loops
from satura.composite import pointwise as pw
from satura.errors import SaturaError, UnsupportedError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node

Nodes = Sequence[Node]
Run = Callable[[fx.GraphModule, Sequence[Any]], Any]  # lowers a subgraph on its arguments


def _while_loop(run: Run, test: fx.GraphModule, body: fx.GraphModule, initial: Nodes, others: Sequence[Any]) -> Nodes:
    def holds(state: Nodes) -> Node:
        return pw.cast(tree_leaves(run(test, [*state, *others]))[0], DType.bool)

    def step(state: Nodes) -> tuple[Node, Nodes]:
        following = _tensors(run(body, [*state, *others]))
        return holds(following), following

    return loops.while_loop(step, holds(_tensors(initial)), initial, [x for x in others if isinstance(x, Node)])


def _scan(run: Run, body: fx.GraphModule, initial: Nodes, xs: Nodes, others: Sequence[Any]) -> Nodes:
    def step(turn: Node, state: Nodes) -> tuple[Nodes, Nodes]:
        results = _tensors(run(body, [*state, *(loops.at_turn(x, 0, turn) for x in xs), *others]))
        return results[: len(state)], results[len(state) :]

    if not xs:
        raise UnsupportedError("a scan over nothing")
    last, stacks = loops.scan(step, _tensors(initial), xs[0].shape[0])
    return [*last, *stacks]


def _cond(run: Run, going: Any, then: fx.GraphModule, otherwise: fx.GraphModule, operands: Sequence[Any]) -> Nodes:
    sides = (lambda: _tensors(run(then, operands))), (lambda: _tensors(run(otherwise, operands)))
    return loops.branch(pw.cast(going, DType.bool), *sides, [x for x in operands if isinstance(x, Node)])


def _tensors(values: Any) -> list[Node]:
    if not all(isinstance(x, Node) for x in tree_leaves(values)):
        raise UnsupportedError("a loop or a branch over something other than tensors")
    return list(tree_leaves(values))


CONTROL: dict[str, Callable[..., Nodes]] = {"while_loop": _while_loop, "scan": _scan, "cond": _cond}


def lower_control(name: str, run: Run, args: Sequence[Any]) -> list[Node]:
    try:
        return list(CONTROL[name](run, *args))
    except SaturaError as error:
        raise UnsupportedError(str(error)) from error
