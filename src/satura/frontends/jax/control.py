"""Lowers `scan`, `while` and `cond` to loops. `partition.py` calls it, with a function for each of their jaxprs."""

from collections.abc import Callable, Sequence

from satura.composite import loops, reductions, views
from satura.composite import pointwise as pw
from satura.ir.graph.nodes import Node

Nodes = Sequence[Node]
Body = Callable[[Nodes], list[Node]]


def _scan(
    operands: Nodes, body: Body, *, length: int, reverse: bool, num_consts: int, num_carry: int, unroll: object
) -> Nodes:
    others, initial, xs = operands[:num_consts], operands[num_consts:][:num_carry], operands[num_consts + num_carry :]

    def step(turn: Node, state: Nodes) -> tuple[Nodes, Nodes]:
        results = body([*others, *state, *(loops.at_turn(x, 0, turn) for x in xs)])
        return results[:num_carry], results[num_carry:]

    last, stacks = loops.scan(step, initial, int(length), reverse)
    return [*last, *stacks]


def _while(operands: Nodes, test: Body, body: Body, *, cond_nconsts: int, body_nconsts: int) -> Nodes:
    others, initial = operands[: cond_nconsts + body_nconsts], operands[cond_nconsts + body_nconsts :]

    def tested(state: Nodes) -> tuple[Node, Nodes]:
        """Under `vmap` there is a condition for each member of the batch, and the loop goes on while any holds."""
        [each] = test([*others[:cond_nconsts], *state])
        return reductions.fold(each, "or", tuple(range(len(each.shape)))) if each.shape else each, [each, *state]

    def step(carried: Nodes) -> tuple[Node, Nodes]:
        each, *state = carried
        following = body([*others[cond_nconsts:], *state])
        if each.shape:
            pairs = zip(following, state, strict=True)
            following = [pw.where(views.place(each, x.shape, range(len(each.shape))), x, old) for x, old in pairs]
        return tested(following)

    return loops.while_loop(step, *tested(initial), others)[1:]


def _cond(operands: Nodes, *sides: Body) -> Nodes:
    def among(first: int, end: int) -> Nodes:
        if end - first == 1:
            return sides[first](operands[1:])
        middle = (first + end) // 2
        halves = (lambda: among(first, middle)), (lambda: among(middle, end))
        return loops.branch(pw.lt(operands[0], middle), *halves, operands)

    return among(0, len(sides))


# For each primitive, its rule and the parameters that hold its jaxprs.
CONTROL: dict[str, tuple[Callable[..., Nodes], tuple[str, ...]]] = {
    "scan": (_scan, ("jaxpr",)),
    "while": (_while, ("cond_jaxpr", "body_jaxpr")),
    "cond": (_cond, ("branches",)),
}
