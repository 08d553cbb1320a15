"""What is known of a graph's tensors while it is compiled.

Shape arithmetic is lowered like any other. When a rule needs the numbers, the reference interpreter computes them.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from satura.errors import UnsupportedError
from satura.frontends.onnx import limits
from satura.ir.arithmetic import Array
from satura.ir.dtypes import DType
from satura.ir.interned import postorder
from satura.ir.nodes import Constant, Input, Node, constant
from satura.ir.reference import evaluate_boxes

_CHEAP = 1 << 12  # A single number is folded unasked if no tensor on the way to it is larger.


class NeedsValuesError(Exception):
    """A shape or a branch depends on an input that has no example."""


@dataclass(frozen=True)
class _Origin:
    arguments: frozenset[int]  # the positions of those that a node depends on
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

    def argument(self, name: str, example: Array) -> Node:
        self.names.append(name)
        return self._input(example, frozen=False)

    def table(self, array: Array, key: Hashable = None) -> Node:
        """A constant tensor. Equal ones are one node; a `key` that tells them apart saves comparing them."""
        dtype = dtype_of(array.dtype)
        if array.size <= 1:
            return Constant(array.tobytes() or bytes(dtype.itemsize), array.shape, dtype)
        key = key or (dtype, array.shape, array.tobytes())
        if key not in self._tables:
            self._tables[key] = self._input(np.require(array, requirements=("C", "A")), frozen=True)
        return self._tables[key]

    def values(self, x: Node) -> Array:
        """The elements of `x`. The arguments that it depends on become deciding."""
        origin = self._origin(x)
        for position in sorted(origin.arguments):
            if self.inputs[position].size > limits.DECIDING_ELEMENTS:
                name, limit = self.names[position], limits.DECIDING_ELEMENTS
                raise UnsupportedError(
                    f"a shape or a branch depends on the data in input {name!r}, which has more than {limit} elements"
                )
        if self._blank and origin.arguments:
            raise NeedsValuesError
        limits.check(origin.largest, limits.KNOWN_ELEMENTS, "elements computed while compiling")
        self.deciding |= origin.arguments
        return evaluate_boxes([x], self.arrays, {})[0]

    def is_constant(self, x: Node) -> bool:
        return not self._origin(x).arguments

    def folded(self, x: Node) -> Node:
        """A Constant in place of one number that is known, so that composites and rules can see it."""
        if not x.size:
            return constant(0, x.dtype, x.shape)
        if x.size > 1 or isinstance(x, Constant):
            return x
        origin = self._origin(x)
        return self.table(self.values(x)) if origin.arguments <= self.deciding and origin.largest <= _CHEAP else x

    def _input(self, array: Array, frozen: bool) -> Node:
        self.inputs.append(node := Input(len(self.inputs), array.shape, dtype_of(array.dtype), frozen))
        self.arrays.append(array)
        self._origins[node] = _Origin(frozenset(() if frozen else [node.position]), 0)
        return node

    def _origin(self, x: Node) -> _Origin:
        origins = self._origins
        for node in postorder([x], lambda node: () if node in origins else node.operands):
            if node not in origins:
                below = [origins[operand] for operand in node.operands]
                arguments = frozenset[int]().union(*(origin.arguments for origin in below))
                origins[node] = _Origin(arguments, max([node.size, *(origin.largest for origin in below)]))
        return origins[x]
