"""Sizes that data decides. A front end asks for one with the scalar that computes it, and gets a symbol, with which it
goes on as with any other. `partition/segments.py` cuts the graph where such a scalar has to be read.

Such a symbol may turn out to be 0, though a dim's symbol claims to be at least 1, as all later stages need. The graph
at 0 is then made by substitution. So whatever chooses between two sizes must do so here, where 0 is reckoned with.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partialmethod
from typing import Any

from satura.errors import UnsupportedError
from satura.ir.dag import postorder, rewrite
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import (
    Binary,
    Carried,
    Extent,
    Graph,
    Input,
    Loop,
    Node,
    Select,
    constant,
    number,
    symbols_of,
)
from satura.ir.graph.reference import evaluate_boxes
from satura.ir.graph.specialise import specialised
from satura.ir.sizes import (
    FIRST_DECIDED,
    Symbol,
    Symbolic,
    at_most,
    equal,
    evaluate,
    guarding,
    hint,
    symbol,
    symbols_in,
)

TYPICAL = 128  # All get one hint where nothing is known, so that two which the program takes for equal are so there.


def is_decided(*sizes: Any) -> bool:
    return any(isinstance(x, Data) for x in sizes) or any(x.number >= FIRST_DECIDED for x in symbols_in(*sizes))


def surely(gap: int) -> bool:
    """Whether `gap >= 0` can be proved, even if data makes some sizes 0."""
    loose = {
        x.number: symbol(x.number, x.hint, 0 if x.number >= FIRST_DECIDED else x.lo, x.hi) for x in symbols_in(gap)
    }
    with guarding() as guards:
        gap = evaluate(gap, loose)
    return not guards and at_most(0, gap)


@dataclass(frozen=True)
class Data:
    """An int64 scalar that a kernel computes, on the way to a size. It mixes with ints and symbolic sizes."""

    node: Node

    def _apply(self, fn: str, is_left: bool, other: Amount) -> Data:
        if is_left and other == (0 if fn in ("add", "sub") else 1):
            return self
        return Data(Binary(fn, self.node, scalar(other)) if is_left else Binary(fn, scalar(other), self.node))

    def __neg__(self) -> Data:
        return self._apply("sub", False, 0)

    __add__ = __radd__ = partialmethod(_apply, "add", True)
    __mul__ = __rmul__ = partialmethod(_apply, "mul", True)
    __sub__, __rsub__ = partialmethod(_apply, "sub", True), partialmethod(_apply, "sub", False)
    __floordiv__, __rfloordiv__ = partialmethod(_apply, "floordiv", True), partialmethod(_apply, "floordiv", False)


Amount = Any  # an int, a symbolic size or `Data`


class Decisions:
    """The symbols that data decides in one program. They last from one attempt at lowering it to the next."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[str, int], int] = {}  # by the layer that asks, and how many it has asked for before
        self.known: dict[int, int] = {}  # for some numbers, the size that an earlier attempt found them equal to
        self.layer = ""
        self.definitions: dict[Symbol, Node] = {}
        self.expected: int | None = None  # a reserved symbol, which the next size that is asked for will be
        self._sizes: dict[tuple[Node, int], int] = {}
        self._asked: Counter[str] = Counter()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self.definitions, self._sizes, self._asked = {}, {}, Counter()
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def attached(self, graph: Graph) -> Graph:
        """`graph`, with the scalar of each symbol after its own outputs."""
        names = {number: layer for (layer, _), number in self.numbers.items()}
        decided = tuple((x, names[x.number]) for x in self.definitions)
        return replace(graph, outputs=(*graph.outputs, *self.definitions.values()), decided=decided)

    def reserve(self, layer: str, typical: int) -> int:
        """A symbol for a front end that knows its shapes before it lowers the ops that decide them."""
        return symbol(
            self.numbers.setdefault((layer, -1 - len(self.numbers)), FIRST_DECIDED + len(self.numbers)), typical
        )

    def size(self, node: Node, typical: int, least: int) -> int:
        if (reserved := self.expected) is not None:
            self.expected = None
            self.definitions |= dict.fromkeys(symbols_in(reserved), node)
            self._sizes.setdefault((node, least), reserved)
            return reserved
        if (node, least) not in self._sizes:
            if reads_state(node):
                raise UnsupportedError("a shape depends on the state of a loop")
            key = self.layer, self._asked[self.layer]
            self._asked[self.layer] += 1
            at = self.numbers.setdefault(key, FIRST_DECIDED + len(self.numbers))
            known = self.known.get(at)
            known = known if symbols_in(known or 0) <= {*self.definitions, *_given(known or 0)} else None
            typical = self._at_hints(node, typical) if known is None else hint(known)
            size = symbol(at, max(typical, least), least)
            self.definitions |= dict.fromkeys(symbols_in(size), node)
            self._sizes[node, least] = known if known is not None and equal(size, known) else size
        return self._sizes[node, least]

    def _at_hints(self, node: Node, otherwise: int) -> int:
        """The value of a scalar at the hints, if it follows from other sizes alone."""
        done: dict[Node, Node] = {y: constant(x.hint, DType.int64) for x, y in self.definitions.items()}
        order = postorder([node], lambda x: () if x in done else x.operands)
        if any(isinstance(x, Input | Extent) or (x.operands and hint(x.size) > 64) for x in order if x not in done):
            return otherwise
        hints = {x.number: x.hint for each in order for x in symbols_of(each)}
        [value] = evaluate_boxes(specialised(Graph((), tuple(rewrite([node], done=done))), hints).outputs, [], {})
        return int(value)


_current: ContextVar[Decisions | None] = ContextVar("decisions", default=None)


def _given(size: int) -> list[Symbol]:
    return [x for x in symbols_in(size) if x.number < FIRST_DECIDED]


def reads_state(node: Node) -> bool:
    order = postorder([node], lambda x: x.operands)
    closed = {state for x in order if isinstance(x, Loop) for state in x.state}
    return any(isinstance(x, Carried) and x not in closed for x in order)


def size(amount: Amount, typical: int = TYPICAL, least: int = 1) -> int:
    """`amount` as a size. A dim has a `least` of 1, though it may still be 0. A position has one of 0."""
    if not isinstance(amount, Data) and (not is_decided(amount) or at_most(least, amount)):
        return amount  # type: ignore[no-any-return]
    if (decisions := _current.get()) is None:
        raise UnsupportedError("a size that depends on data")
    return decisions.size(scalar(amount), typical, least)


def scalar(amount: Amount) -> Node:
    """An int64 node. A symbol is replaced by what computes it, so that the result need not wait for it to be read."""
    if not isinstance(amount, Symbolic):
        return amount.node if isinstance(amount, Data) else constant(amount, DType.int64)
    definitions = decisions.definitions if (decisions := _current.get()) else {}

    def factor(x: Any) -> Data:
        if not isinstance(x, Symbol):
            return Data(Binary("floordiv", scalar(x.x), scalar(x.by)))
        own = number(symbol(x.number, x.hint, x.lo, x.hi), DType.int64)
        return Data(own if isinstance(found := definitions.get(x, own), Extent) else found)

    return scalar(sum(math.prod(map(factor, product), start=n) for product, n in amount.terms))


def if_negative(test: Amount, then: Callable[[], Amount], otherwise: Callable[[], Amount]) -> Amount:
    """One of two amounts. If the inputs' shapes decide which, there is a guard. If data does, a kernel chooses."""
    if not is_decided(test):
        return then() if test < 0 else otherwise()
    if not isinstance(test, Data) and (surely(test) or surely(-1 - test)):
        return otherwise() if surely(test) else then()
    return Data(Select(Binary("lt", scalar(test), scalar(0)), scalar(then()), scalar(otherwise())))


def _extreme(fn: str, a: Amount, b: Amount) -> Amount:
    if not isinstance(a, Data) and not isinstance(b, Data):
        proves = surely if is_decided(a - b) else lambda gap: at_most(0, gap)
        for low, high in ((a, b), (b, a)):
            if proves(high - low):
                return high if fn == "max" else low
        if not is_decided(a - b):
            return max(a, b) if fn == "max" else min(a, b)
    return Data(Binary(fn, scalar(a), scalar(b)))


def greatest(a: Amount, b: Amount) -> Amount:
    return _extreme("max", a, b)


def least(a: Amount, b: Amount) -> Amount:
    return _extreme("min", a, b)


def reshaped(wanted: Sequence[Amount], count: int) -> list[int]:
    """The sizes of a shape for `count` elements. Those that data decides get hints which have that product."""
    known = math.prod(hint(x) for x in wanted if not isinstance(x, Data))
    left, open_dims, sizes = max(hint(count) // max(abs(known), 1), 1), sum(isinstance(x, Data) for x in wanted), []
    for amount in wanted:
        if isinstance(amount, Data):
            shares = open_dims + (known < 0)  # A size of -1 takes a share too.
            typical = max(n for n in range(1, round(left ** (1 / shares)) + 1) if left % n == 0) if shares > 1 else left
            sizes.append(size(amount, typical))
            left, open_dims = max(left // hint(sizes[-1]), 1), open_dims - 1
        else:
            sizes.append(amount)
    return sizes
