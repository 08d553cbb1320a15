"""A graph at sizes of which some are 0. Kernels take every symbolic size to be at least 1, so `partition/segments.py`
gives each case of a size that data makes 0 a graph of its own."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from satura.ir.dag import rewrite
from satura.ir.functions import identity
from satura.ir.graph.decided import is_decided, surely
from satura.ir.graph.nodes import Carried, Final, Gather, Loop, Node, Reduce, Scatter, View, constant
from satura.ir.graph.specialise import node_at, shape_at
from satura.ir.sizes import FIRST_DECIDED, Symbol, evaluate, guarding, hint, symbols_in


class EmptyReadError(Exception):
    """An element is read of a tensor that has none. The argument is the node that reads it."""


@lru_cache(maxsize=1 << 12)
def _emptying(size: int) -> frozenset[Symbol]:
    if not is_decided(size) or surely(size - 1):
        return frozenset()
    return frozenset(x for x in symbols_in(size) if x.number >= FIRST_DECIDED)


def emptying(node: Node) -> frozenset[Symbol]:
    """The symbols that leave a node without elements, or a loop without turns, if data makes them 0."""
    return frozenset[Symbol]().union(*map(_emptying, (node.count or 1,) if isinstance(node, Loop) else node.shape))


def substituted(roots: Sequence[Node], values: Mapping[int, int], done: dict[Node, Node]) -> list[Node]:
    """`roots` with a size for each symbol, and without what is computed from tensors that are then empty."""

    def is_empty(node: Node) -> bool:
        return 0 in shape_at(node.shape, values)

    def rule(old: Node, new: Node) -> Node:
        shape = shape_at(old.shape, values)
        if min(map(hint, shape), default=0) < 0:
            raise EmptyReadError(old)
        match new:
            case _ if 0 in shape:
                return constant(0, old.dtype, shape)
            case Reduce(fn, x) if not x.size:
                return constant(identity(fn, x.dtype), x.dtype, shape)
            case Scatter(_, x, _, updates) if not updates.size:
                return x
            case View(x, fill=fill) if fill and not x.size:
                return constant(fill.value, x.dtype, shape)
            case View(x) | Gather(x) if not x.size:
                raise EmptyReadError(old)
            case Loop(count=count, condition=condition):
                slots = [slot for slot in new.slots if isinstance(slot[0], Carried)]
                state, initial, following = zip(*slots, strict=True)
                return Loop(state, initial, following, count and evaluate(count, values), condition)
            case Final(loop) if loop.count == 0:
                return loop.initial[loop.state.index(new.state)]
        return node_at(new, values)

    with guarding():  # A divisor is the size of a tensor that is being read, so it needs no guard.
        return rewrite(roots, rule, done, is_leaf=is_empty)
