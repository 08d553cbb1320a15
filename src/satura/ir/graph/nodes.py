"""The twelve primitives, the loop and `Graph`, which front ends build and every pass up to partitioning reads. Each
node but a loop is a tensor, and nothing broadcasts or promotes implicitly."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from satura.ir.dag import postorder
from satura.ir.dtypes import DType
from satura.ir.functions import COMPARISONS, REINTERPRETED
from satura.ir.index import Index, Var, const
from satura.ir.interned import Interned
from satura.ir.sizes import Size, Symbol, Symbolic, hint, symbols_in

Shape = tuple[Size, ...]


class Node(Interned):
    """A tensor, as a function of the tensors in `operands`."""

    if TYPE_CHECKING:

        @property
        def shape(self) -> Shape: ...
        @property
        def dtype(self) -> DType: ...
        @property
        def operands(self) -> tuple[Node, ...]: ...

    @property
    def size(self) -> int:
        return prod(self.shape)

    def with_operands(self, operands: tuple[Node, ...]) -> Node:
        """The same op on other operands."""
        if operands == self.operands:
            return self
        remaining = iter(operands)  # They follow the order of the fields. A View's `fill` comes after them, and stays.

        def replaced(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(replaced, value))
            return next(remaining, value) if isinstance(value, Node) else value

        return type(self)(*replaced(self.__reduce__()[1]))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.dtype.value}{list(self.shape)}>"


class Input(Node):
    """The graph's argument at `position`, dense and row-major. A frozen one is the same in every call."""

    position: int
    shape: Shape
    dtype: DType
    frozen: bool

    operands = ()


class Constant(Node):
    """One number everywhere. It is stored as bytes, so that -0.0 is not 0.0 and NaN is itself."""

    data: bytes
    shape: Shape
    dtype: DType

    operands = ()

    @property
    def value(self) -> Any:
        return np.frombuffer(self.data, self.dtype.numpy)[0].item()


class Iota(Node):
    """Each element's position along `dim`."""

    shape: Shape
    dim: int

    dtype = DType.int64
    operands = ()


class View(Node):
    """`x[index]`, where `index` is written in the variables `dims(shape)`.

    Where an entry of `valid` is negative the element is the scalar `fill`, and `x` is not read.
    `fill` is None exactly if `valid` is empty.
    """

    x: Node
    shape: Shape
    index: tuple[Index, ...]
    valid: tuple[Index, ...]
    fill: Constant | None

    def __post_init__(self) -> None:
        self.derive(dtype=self.x.dtype, operands=(self.x,))


class Cast(Node):
    """`x` in another type. A float truncates to an integer, and anything but zero is true."""

    x: Node
    dtype: DType

    def __post_init__(self) -> None:
        self.derive(shape=self.x.shape, operands=(self.x,))


class Unary(Node):
    fn: str
    x: Node

    def __post_init__(self) -> None:
        dtype = REINTERPRETED.get(self.x.dtype, self.x.dtype) if self.fn == "reinterpret" else self.x.dtype
        self.derive(shape=self.x.shape, dtype=dtype, operands=(self.x,))


class Binary(Node):
    fn: str
    x: Node
    y: Node

    def __post_init__(self) -> None:
        dtype = DType.bool if self.fn in COMPARISONS else self.x.dtype
        self.derive(shape=self.x.shape, dtype=dtype, operands=(self.x, self.y))


class Select(Node):
    """`x` where `condition` holds, and `y` elsewhere."""

    condition: Node
    x: Node
    y: Node

    def __post_init__(self) -> None:
        self.derive(shape=self.x.shape, dtype=self.x.dtype, operands=(self.condition, self.x, self.y))


class Reduce(Node):
    """`x` folded over `dims`, which are in rising order and leave the shape."""

    fn: str
    x: Node
    dims: tuple[int, ...]

    def __post_init__(self) -> None:
        shape = tuple(size for dim, size in enumerate(self.x.shape) if dim not in self.dims)
        self.derive(shape=shape, dtype=self.x.dtype, operands=(self.x,))


class Scan(Node):
    """The fold of each prefix of `x` along `dim`, the element itself included. Or one of `ORDERINGS` of each line."""

    fn: str
    x: Node
    dim: int

    def __post_init__(self) -> None:
        self.derive(shape=self.x.shape, dtype=self.x.dtype, operands=(self.x,))


class LinearScan(Scan):
    """A scan over pairs: each result is `factor` times the one before it, plus `x`. It starts from zero.

    `fn` is "linear", and `factor` has the shape and the type of `x`.
    """

    factor: Node

    def __post_init__(self) -> None:
        self.derive(shape=self.x.shape, dtype=self.x.dtype, operands=(self.x, self.factor))


class Gather(Node):
    """`x[indices]`, with one int64 tensor of the result's shape for each dimension of `x`.

    An index that is negative or too large raises IndexError.
    """

    x: Node
    indices: tuple[Node, ...]

    def __post_init__(self) -> None:
        self.derive(shape=self.indices[0].shape, dtype=self.x.dtype, operands=(self.x, *self.indices))


class Scatter(Node):
    """A copy of `x` with `updates` folded in at `indices`, one by one in row-major order.

    `fn` is a fold or "set". The indices are as for `Gather`, and have the shape of `updates`.
    """

    fn: str
    x: Node
    indices: tuple[Node, ...]
    updates: Node

    def __post_init__(self) -> None:
        self.derive(shape=self.x.shape, dtype=self.x.dtype, operands=(self.x, *self.indices, self.updates))


class Carried(Input):
    """An input of a loop's body: its state at `position`, as a turn begins. `loop` tells one loop's from another's."""

    loop: int


class Loop(Node):
    """The `state` starts as `initial`, and each turn replaces all of it at once by `following`. `Final` reads its end.

    There are at most `count` turns, which is not zero. With a `condition`, the position of a scalar bool state, there
    is a turn only while that is true. The body is no graph of its own: it is the nodes that depend on the state. So
    every pass sees it, and all else is computed before the loop.
    """

    state: tuple[Carried, ...]
    initial: tuple[Node, ...]
    following: tuple[Node, ...]
    count: int | None
    condition: int | None

    shape = ()
    dtype = DType.bool

    def __post_init__(self) -> None:
        self.derive(operands=(*self.state, *self.initial, *self.following))

    @property
    def slots(self) -> list[tuple[Carried, Node, Node]]:
        return list(zip(self.state, self.initial, self.following, strict=True))

    def carried(self, position: int) -> Carried:
        return next(x for x in self.state if x.position == position)

    @cached_property
    def body(self) -> frozenset[Node]:
        """The nodes that each turn computes, with those of the loops among them."""
        found: set[Node] = set(self.state)
        for node in walk(self.following):
            if not found.isdisjoint(node.operands):
                found.add(node)
        return frozenset(found).union(*(node.body for node in found if isinstance(node, Loop)))


class Final(Node):
    """A loop's state at `position`, after the last turn."""

    loop: Loop
    position: int

    def __post_init__(self) -> None:
        state = next((x for x in self.loop.state if x.position == self.position), self.loop)
        self.derive(shape=state.shape, dtype=state.dtype, operands=(self.loop,))

    @property
    def state(self) -> Carried:
        return self.loop.carried(self.position)


class Branch(Node):
    """One of two lists of results, whose shapes may differ: `then` unless the size `test` is 0. `Chosen` reads them.

    Only the side that is taken is computed, and only its `guards` need hold. No stage after `partition/segments.py`
    sees a branch.
    """

    test: Size
    then: tuple[Node, ...]
    otherwise: tuple[Node, ...]
    guards: tuple[tuple[Size, ...], tuple[Size, ...]]

    shape = ()
    dtype = DType.bool

    def __post_init__(self) -> None:
        self.derive(operands=(*self.then, *self.otherwise))


class Chosen(Node):
    """A branch's result at `position`. A dim in which the sides differ is a symbol, which an `Extent` decides."""

    branch: Branch
    position: int
    shape: Shape

    def __post_init__(self) -> None:
        self.derive(dtype=self.branch.then[self.position].dtype, operands=(self.branch,))


class Extent(Node):
    """The size of one dim of a branch's result."""

    branch: Branch
    position: int
    dim: int

    shape = ()
    dtype = DType.int64

    def __post_init__(self) -> None:
        self.derive(operands=(self.branch,))


class Joined(Node):
    """`parts` one after the other along `dim`, where data may leave several of them empty. A kernel would need a case
    for each set of those, so this is a step between segments. No stage after `partition/segments.py` sees it."""

    parts: tuple[Node, ...]
    dim: int
    shape: Shape

    def __post_init__(self) -> None:
        self.derive(dtype=self.parts[0].dtype, operands=self.parts)


Layers = dict[Node, tuple[str, ...]]  # for a node, the user's names for the layers that it comes from


@dataclass(frozen=True)
class Graph:
    """A program. `inputs[n].position` is `n`."""

    inputs: tuple[Input, ...]
    outputs: tuple[Node, ...]
    guards: tuple[Size, ...] = ()  # The graph is valid only for symbol values at which none of these is negative.
    # In-place state, as (output, input) positions: the output overwrites that input, and is not returned.
    updates: tuple[tuple[int, int], ...] = ()
    layers: Layers = field(default_factory=dict, compare=False, repr=False)
    # The symbols that data decides, each with its layer's name. The last outputs are their values, and not returned.
    decided: tuple[tuple[Symbol, str], ...] = field(default=(), repr=False)


def constant(value: float, dtype: DType, shape: Shape = ()) -> Constant:
    """`value` rounded to `dtype`. An integer that does not fit wraps around."""
    value = int(value) if isinstance(value, Symbolic) else value
    with np.errstate(over="ignore"):
        return Constant(np.array(value).astype(dtype.numpy).tobytes(), shape, dtype)


def number(value: float, dtype: DType, shape: Shape = ()) -> Node:
    """As `constant`, but a symbolic size stays symbolic: it is the last element of an Iota."""
    if not isinstance(value, Symbolic):
        return constant(value, dtype, shape)
    if hint(value) < 0:
        size: Node = Unary("neg", number(-value, DType.int64, shape))
    else:
        size = View(Iota((value + 1,), 0), shape, (const(value),), (), None)
    return size if dtype is DType.int64 else Cast(size, dtype)


def symbols_of(node: Node) -> frozenset[Symbol]:
    """The symbols in a node's own shape and indices. Its operands are not searched."""
    if isinstance(node, Loop):
        return symbols_in(node.count or 0)
    if isinstance(node, Branch):
        return symbols_in(node.test)
    indices = (*node.index, *node.valid) if isinstance(node, View) else ()
    return symbols_in(*node.shape).union(*(index.symbols for index in indices))


def dims(shape: Shape) -> tuple[Var, ...]:
    """The variables in which a view of this shape writes its index."""
    return tuple(Var(f"d{dim}", 0, size - 1 if size else 0) for dim, size in enumerate(shape))


def substituted(indices: Iterable[Index], shape: Shape, at: Iterable[Index]) -> tuple[Index, ...]:
    """`indices`, which are written in `dims(shape)`, at the position `at`. This is how views compose."""
    values = dict(zip(dims(shape), at, strict=True))
    return tuple(index.substitute(values) for index in indices)


def walk(roots: Iterable[Node]) -> list[Node]:
    """Every node that `roots` need, operands first."""
    return postorder(roots, lambda node: node.operands)


def is_plain_view(node: Node) -> TypeGuard[View]:
    """Whether it is a view without padding."""
    return isinstance(node, View) and not node.valid


def is_materialised(node: Node) -> bool:
    """Whether it is a cast to a tensor's own type, which is how a graph asks for that tensor to be stored."""
    return isinstance(node, Cast) and node.dtype is node.x.dtype


def behind_views(node: Node) -> Node:
    while is_plain_view(node):
        node = node.x
    return node


def narrow_source(node: Node) -> Node:
    """What lies behind a node's views, and behind a widening of 16-bit floats."""
    source = behind_views(node)
    is_widening = isinstance(source, Cast) and source.x.dtype.widened is source.dtype is not source.x.dtype
    return behind_views(source.operands[0]) if is_widening else source
