"""What is known of a graph's tensors while it is compiled.

Shape arithmetic is lowered like any other. When a rule needs the numbers, the reference interpreter computes them, or
`sizes.py` does if they depend on symbols. A number that depends on the caller's data reaches an output only as a shape
or by a branch: it is never folded.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from satura.errors import UnsupportedError
from satura.frontends.onnx import limits
from satura.frontends.onnx.sizes import Elements, PinnedError
from satura.ir.dag import postorder, rewrite
from satura.ir.dtypes import Array, DType
from satura.ir.graph.nodes import Constant, Input, Node, Shape, constant, number, symbols_of
from satura.ir.graph.reference import evaluate_boxes
from satura.ir.sizes import Symbol, at_most, guarding, hint, symbols_in

_CHEAP = 1 << 12  # A single number is folded unasked if no tensor on the way to it is larger.


class NeedsValuesError(Exception):
    """A shape or a branch depends on an input that has no example."""


@dataclass(frozen=True)
class _Origin:
    arguments: frozenset[int]  # the positions of those that a node depends on
    symbols: frozenset[Symbol]
    largest: int  # of the tensors that must be computed to get it


def dtype_of(dtype: Any) -> DType:
    name = np.dtype(dtype).name
    if name not in DType.__members__:
        raise UnsupportedError(f"tensors of {'strings' if name == 'object' else name} are not supported")
    return DType[name]


class Known:
    """The graph's inputs with their values: first the caller's arguments, then weights and tables."""

    def __init__(self, blank: bool) -> None:
        self._blank = blank  # The arguments' arrays give only shapes and dtypes.
        self.inputs: list[Input] = []
        self.arrays: list[Array] = []
        self.deciding: set[int] = set()  # The graph is right only for the values that these arguments have now.
        self.names: list[str] = []
        self._tables: dict[Hashable, Node] = {}
        self._origins: dict[Node, _Origin] = {}
        self._values: dict[Node, Array] = {}  # of inputs and small tensors, so that a loop's turn computes only itself

    def argument(self, name: str, example: Array, shape: Shape) -> Node:
        self.names.append(name)
        return self._input(example, shape, frozen=False)

    def table(self, array: Array, key: Hashable = None) -> Node:
        """A constant tensor. Equal ones are one node; a `key` that tells them apart saves comparing them."""
        dtype = dtype_of(array.dtype)
        if array.size <= 1:
            return Constant(array.tobytes() or bytes(dtype.itemsize), array.shape, dtype)
        key = key or (dtype, array.shape, array.tobytes())
        if key not in self._tables:
            self._tables[key] = self._input(np.require(array, requirements=("C", "A")), array.shape, frozen=True)
        return self._tables[key]

    def values(self, x: Node) -> Array:
        """The elements of `x`. The arguments that it depends on become deciding."""
        origin = self._affordable(x)
        if origin.symbols:
            raise PinnedError(origin.symbols)
        self.deciding |= origin.arguments
        if x in self._values:
            return self._values[x]
        order = postorder([x], lambda node: () if node in self._values else node.operands)
        given = [node for node in order if node in self._values]
        inputs: list[Node] = [Input(at, node.shape, node.dtype, True) for at, node in enumerate(given)]
        # A 16-bit float would be rounded by being kept.
        kept = [y for y in order if y not in self._values and y.size <= _CHEAP and y.dtype.widened is y.dtype]
        wanted = rewrite([*kept, x], done=dict(zip(given, inputs, strict=True)))
        *found, result = evaluate_boxes(wanted, [self._values[y] for y in given], {})
        self._values.update(zip(kept, found, strict=True))
        return result

    def sizes(self, x: Node) -> list[Any]:
        """The elements of `x` in row-major order. Those that depend on symbols are symbolic."""
        if not self._affordable(x).symbols:
            return list(self.values(x).ravel().tolist())
        if symbols_in(x.size) or x.size > _CHEAP:
            raise PinnedError(self._origin(x).symbols)
        elements = Elements(lambda node: self._origin(node).symbols, self.values)
        return [elements.at(x, position) for position in product(*map(range, x.shape))]

    def is_constant(self, x: Node) -> bool:
        return not self._origin(x).arguments

    def folded(self, x: Node) -> Node:
        """A Constant or a plain size in place of one number that is known, so that composites and rules can see it."""
        if x.size == 0:
            return constant(0, x.dtype, x.shape)
        if x.size != 1 or isinstance(x, Constant) or (origin := self._origin(x)).arguments or origin.largest > _CHEAP:
            return x
        if not origin.symbols:
            return self.table(self.values(x))
        # Where knowing it would take a guard, the kernels compute it instead.
        with guarding() as guards:
            try:
                [value] = self.sizes(x)
            except PinnedError:
                return x
        return x if guards or (symbols_in(value) and not at_most(0, value)) else number(value, x.dtype, x.shape)

    def _affordable(self, x: Node) -> _Origin:
        origin = self._origin(x)
        for position in sorted(origin.arguments):
            if self.arrays[position].size > limits.DECIDING_ELEMENTS:
                name, limit = self.names[position], limits.DECIDING_ELEMENTS
                raise UnsupportedError(
                    f"a shape or a branch depends on the data in input {name!r}, which has more than {limit} elements"
                )
        if self._blank and origin.arguments:
            raise NeedsValuesError
        limits.check(origin.largest, limits.KNOWN_ELEMENTS, "elements computed while compiling")
        return origin

    def _input(self, array: Array, shape: Shape, frozen: bool) -> Node:
        self.inputs.append(node := Input(len(self.inputs), shape, dtype_of(array.dtype), frozen))
        self.arrays.append(array)
        self._values[node] = array
        self._origins[node] = _Origin(frozenset(() if frozen else [node.position]), symbols_of(node), 0)
        return node

    def _origin(self, x: Node) -> _Origin:
        origins = self._origins
        for node in postorder([x], lambda node: () if node in origins else node.operands):
            if node not in origins:
                below = [origins[operand] for operand in node.operands]
                arguments = frozenset[int]().union(*(origin.arguments for origin in below))
                symbols = symbols_of(node).union(*(origin.symbols for origin in below))
                # A size as a number is an element of an Iota, which is never built.
                own = hint(node.size) if node.operands or not symbols else 0
                origins[node] = _Origin(arguments, symbols, max([own, *(origin.largest for origin in below)]))
        return origins[x]
