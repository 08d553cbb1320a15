"""Loops and branches, for the front ends. Each traces a Python function once, on nodes that stand for the state."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from uuid import uuid4

from satura.composite import indexing, views
from satura.composite import pointwise as pw
from satura.errors import DTypeError, ShapeError
from satura.ir.dag import postorder, rewrite
from satura.ir.dtypes import DType
from satura.ir.functions import DIVISIONS
from satura.ir.graph.constants import constant_nodes
from satura.ir.graph.nodes import (
    Binary,
    Carried,
    Constant,
    Final,
    Gather,
    Iota,
    Loop,
    Node,
    Scatter,
    View,
    constant,
    walk,
)
from satura.ir.sizes import Symbolic

Nodes = Sequence[Node]

_MOST_UNROLLED = 3  # So few turns cost little to compile, and written out they fuse with each other.


def scan(
    step: Callable[[Node, Nodes], tuple[Nodes, Nodes]], initial: Nodes, count: int, reverse: bool = False
) -> tuple[list[Node], list[Node]]:
    """The last state, and each turn's results stacked along a new first dim.

    `step(turn, state)` gives the next state and the results. With `reverse`, the turn's number counts down to 0.
    """
    if count > 0 and not isinstance(count, Symbolic) and count <= _MOST_UNROLLED:
        state, results = list(initial), {}
        for number in range(count)[:: -1 if reverse else 1]:
            following, results[number] = step(constant(number, DType.int64), state)
            state = [_fitted(new, old) for new, old in zip(following, state, strict=True)]
        return state, [indexing.stack(parts, 0) for parts in zip(*map(results.get, range(count)), strict=True)]
    body = _Body()
    turn, state = body.carry(pw.cast(count - 1 if reverse else 0, DType.int64)), list(map(body.carry, initial))
    following, emitted = step(turn, state)
    empty = [constant(0, x.dtype, (views.larger(count, 0), *x.shape)) for x in emitted]
    if count <= 0:
        return list(initial), list(empty)
    stacks = {x: body.carry(zeros) for x, zeros in dict(zip(emitted, empty, strict=True)).items()}
    filled = [_put(stack, turn, x) for x, stack in stacks.items()]
    finals = body.close([pw.add(turn, -1 if reverse else 1), *following, *filled], count, is_conditional=False)
    stacked = dict(zip(stacks, finals[len(state) :], strict=True))
    return finals[: len(state)], [stacked[x] for x in emitted]


def while_loop(step: Callable[[Nodes], tuple[Node, Nodes]], going: Node, initial: Nodes, outside: Nodes) -> list[Node]:
    """The last state. `going` says whether there is a first turn, and `step(state)` gives the same for the next one,
    and the next state. `outside` has the other tensors that `step` may read."""
    body = _Body()
    _, *state = map(body.carry, [_truth(going), *initial])
    again, following = step(state)
    results = [_truth(again), *following]
    # There may be no turn, so what can raise or never end must not be moved in front of the loop.
    risky = [x for node in _invariant(results, state, [*outside, *initial]) for x in _risks(node)]
    return body.close(body.holding(results, risky, [*outside, *initial]), None, is_conditional=True)


def branch(going: Node, then: Callable[[], Nodes], otherwise: Callable[[], Nodes], outside: Nodes) -> list[Node]:
    """The results of one of two functions, each a loop of at most one turn. `outside` has all that they may read."""
    if isinstance(going := _truth(going), Constant):
        return list((then if going.value else otherwise)())
    sides = then(), otherwise()
    results: list[Node] = [constant(0, x.dtype, x.shape) for x in sides[0]]
    for side, taken in zip(sides, (going, pw.eq(going, False)), strict=True):
        body = _Body()
        condition = body.carry(taken)
        for x in results:
            body.carry(x)
        results = body.close([condition, *body.holding(side, side, outside)], 1, is_conditional=True)
    return results


def at_turn(x: Node, dim: int, turn: Node) -> Node:
    """`x` at the position `turn` along `dim`, which leaves the shape."""
    shape = x.shape[:dim] + x.shape[dim + 1 :]
    if isinstance(x, Constant) or not x.size:
        return constant(x.value if isinstance(x, Constant) else 0, x.dtype, shape)
    return indexing.gather(x, _row(shape, dim, turn))


def _row(shape: tuple[int, ...], dim: int, turn: Node) -> tuple[Node, ...]:
    own = [Iota(shape, n) for n in range(len(shape))]
    return (*own[:dim], views.broadcast(turn, shape), *own[dim:])


def _put(stack: Node, turn: Node, x: Node) -> Node:
    return indexing.scatter(stack, "set", _row(x.shape, 0, turn), x)


def _truth(x: Node) -> Node:
    if x.size != 1:
        raise ShapeError(f"a condition must have one element, not shape {x.shape}")
    return pw.cast(views.reshape(x, ()), DType.bool)


def _fitted(new: Node, old: Node) -> Node:
    if new.dtype is not old.dtype:
        raise DTypeError(f"a loop or a branch gives {new.dtype.name} in place of {old.dtype.name}")
    if not views.same_shape(new.shape, old.shape):
        raise ShapeError(f"a loop or a branch gives shape {new.shape} in place of {old.shape}")
    return new if new.shape == old.shape else views.view(new, old.shape, views.positions(old.shape))


def _invariant(results: Nodes, state: Nodes, outside: Nodes) -> Iterator[Node]:
    """The nodes that a body has added, and that do not depend on its state."""
    old, varying = set(walk(outside)), set(state)
    for node in postorder(results, lambda node: () if node in old else node.operands):
        if not varying.isdisjoint(node.operands):
            varying.add(node)
        elif node not in old:
            yield node


def _risks(node: Node) -> Iterable[Node]:
    """The operands whose values may make a node raise, or run for ever."""
    match node:
        case Gather(_, indices) | Scatter(_, _, indices):
            return indices
        case Binary(fn, _, y) if fn in DIVISIONS and y.dtype.is_integer:
            return [y]
        case Loop(count=None):
            return node.operands
    return ()


class _Body:
    """Collects the state of one loop. The first is its counter or its condition."""

    def __init__(self) -> None:
        self._name = uuid4().int  # Graphs travel between processes, so a counter would not do.
        self._slots: list[tuple[Node, Node]] = []  # each state, and its first value
        self._held: list[Node] = []

    def carry(self, initial: Node) -> Node:
        """An empty tensor needs no memory, so it becomes no state."""
        state = Carried(len(self._slots), initial.shape, initial.dtype, False, self._name)
        self._slots.append((state if initial.size else initial, initial))
        return self._slots[-1][0]

    def holding(self, results: Nodes, kept: Nodes, outside: Nodes) -> list[Node]:
        """`results`, with `kept` held inside the loop: the data under those becomes state that no turn changes."""
        old = set(order := walk(outside))
        data = {x for x in old - constant_nodes(order) if not isinstance(x, View | Constant | Iota | Loop)}
        under = postorder(kept, lambda node: () if node in data else node.operands)
        held = {x: self.carry(x) for x in under if x in data}
        self._held += held.values()
        # A tensor from outside is not computed again in the loop just because one under it is held.
        return rewrite(results, done=held, is_leaf=data.__contains__)

    def close(self, following: Nodes, count: int | None, is_conditional: bool) -> list[Node]:
        """The final value of each state but the first, given the next value of each."""
        pairs = zip(self._slots, [*following, *self._held], strict=True)
        slots = [(x, first, _fitted(new, x)) for (x, first), new in pairs]
        # The first state goes last, when nothing needs it any more, so that it is replaced in place.
        state, initial, ends = zip(*(slot for slot in (*slots[1:], slots[0]) if slot[0].size), strict=True)
        loop = Loop(state, initial, ends, count, 0 if is_conditional else None)
        finals = [first if new is x or not x.size else Final(loop, at) for at, (x, first, new) in enumerate(slots)]
        return finals[1 : len(following)]
