"""Constant folding during lowering: a node in, its numbers out. Rules call it for shapes, axes and branches."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import product
from typing import Any, NoReturn

import numpy as np

from satura.errors import UnsupportedError
from satura.frontends.onnx import limits
from satura.frontends.onnx.element_types import dtype_of
from satura.frontends.onnx.shape_arithmetic import NeedsSizesError, SymbolicEvaluator
from satura.ir.dag import postorder, rewrite
from satura.ir.dtypes import Array, DType
from satura.ir.graph.decided import surely
from satura.ir.graph.nodes import Branch, Carried, Constant, Input, Loop, Node, Shape, constant, number, symbols_of
from satura.ir.graph.reference import evaluate_boxes
from satura.ir.sizes import FIRST_DECIDED, Symbol, guarding, hint, symbols_in

_SMALL = 1 << 12  # A scalar is always folded if no tensor that it is computed from has more elements than this.
_UNKNOWABLE = -1  # It stands among a node's arguments for what no example tells: a branch on data, or a random draw.


class NeedsValuesError(Exception):
    """A shape or a branch depends on an input that has no example."""


@dataclass(frozen=True)
class _Dependencies:
    """Unlike `constant_nodes`, this says which inputs and symbols must be specialised to make a node constant."""

    arguments: frozenset[int]  # the positions of the caller's inputs that the node depends on
    symbols: frozenset[Symbol]
    largest: int  # the number of elements in the largest tensor that must be computed to get the node
    state: frozenset[Node] = frozenset()  # what it reads of the loops that it is in


class ConstantFolder:
    """Creates the graph's inputs, first the caller's and then the frozen ones, and evaluates nodes on their arrays.

    A number that depends on the caller's data is never folded into the graph. If it gives a size, a kernel computes
    it. Anything else, such as an axis, ties the graph to the values of the small inputs that it comes from. With
    `by_value`, sizes do that too.
    """

    def __init__(self, shapes_only: bool, by_value: bool = False) -> None:
        self._by_value = by_value
        self._shapes_only = shapes_only  # The arguments' arrays are placeholders, whose values must not be read.
        self.inputs: list[Input] = []
        self.arrays: list[Array] = []
        self.static: set[int] = set()  # The graph is right only for the values that these arguments have now.
        self.names: list[str] = []
        self.generator: Node | None = None  # the input that has the random generator's state, once it is needed
        self._constants: dict[Hashable, Node] = {}
        self._analysed: dict[Node, _Dependencies] = {}
        self._values: dict[Node, Array] = {}  # Caching small tensors keeps a loop from recomputing earlier turns.

    def argument(self, name: str, example: Array, shape: Shape) -> Node:
        node = self._input(example, shape, frozen=False)
        self.names.append(name)
        return node

    def unknown(self, shape: Shape, dtype: DType) -> Node:
        """An input that the caller does not give, and whose values cannot be read while compiling."""
        node = self._input(np.broadcast_to(np.zeros((), dtype.numpy), tuple(map(hint, shape))), shape, frozen=False)
        self._analysed[node] = _Dependencies(frozenset([_UNKNOWABLE]), symbols_of(node), 0)
        return node

    def add(self, array: Array, key: Hashable = None) -> Node:
        """A node for a constant array. Equal arrays share a node, and a unique `key` saves comparing their bytes."""
        dtype = dtype_of(array.dtype)
        if array.size <= 1:
            return Constant(array.tobytes() or bytes(dtype.itemsize), array.shape, dtype)
        key = key or (dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self._input(np.require(array, requirements=("C", "A")), array.shape, frozen=True)
        return self._constants[key]

    def as_weight(self, x: Node) -> Node:
        """A single number as a frozen input, so that layers which differ only in it share their kernels."""
        if not isinstance(x, Constant) or x.size != 1:
            return x
        if x not in self._constants:
            self._constants[x] = self._input(self.evaluate(x).copy(), x.shape, frozen=True)
        return self._constants[x]

    def stored(self, x: Node) -> Array | None:
        """The elements of a tensor that the file holds."""
        return self.evaluate(x) if isinstance(x, Constant) or (isinstance(x, Input) and x.frozen) else None

    def evaluate(self, x: Node) -> Array:
        """The elements of `x`. The arguments that it depends on become static: the graph is tied to their values."""
        if (needs := self._check_evaluable(x)).symbols:
            self._refuse(x)
        self.static |= needs.arguments
        if x in self._values:
            return self._values[x]
        order = postorder([x], lambda node: () if node in self._values else node.operands)
        given = [node for node in order if node in self._values]
        inputs: list[Node] = [Input(at, node.shape, node.dtype, True) for at, node in enumerate(given)]
        # 16-bit floats are not cached, because that would round them earlier than the kernels do.
        kept = [y for y in order if y not in self._values and y.size <= _SMALL and y.dtype.widened is y.dtype]
        kept = [y for y in kept if not (isinstance(y, Loop) or self._dependencies(y).state)]
        wanted = rewrite([*kept, x], done=dict(zip(given, inputs, strict=True)))
        *found, result = evaluate_boxes(wanted, [self._values[y] for y in given], {})
        self._values.update(zip(kept, found, strict=True))
        return result

    def elements(self, x: Node, by_value: bool = False) -> list[Any]:
        """The elements of `x` in row-major order: numbers, symbolic sizes, or scalar nodes for a kernel to compute.

        With `by_value`, small inputs are read.
        """

        def is_known(node: Node) -> bool:
            needs = self._dependencies(node)
            allowed = self._small(needs.arguments) if by_value or self._by_value else self.static
            return (
                not (needs.symbols or needs.state) and needs.arguments <= allowed and needs.largest <= limits.EVALUATED
            )

        if is_known(x):
            return list(self.evaluate(x).ravel().tolist())
        if symbols_in(x.size) or x.size > _SMALL:
            self._refuse(x)
        evaluator = SymbolicEvaluator(is_known, self.evaluate)
        return [evaluator.element(x, position) for position in product(*map(range, x.shape))]

    def known(self, x: Node) -> list[Any]:
        """Like `elements`, for what no kernel may compute."""
        found = self.elements(x, by_value=True)
        for element in found:
            if isinstance(element, Node):
                self._refuse(element)
        return found

    def is_flagged(self, x: Node) -> bool:
        """Whether it follows from inputs that are single bools, which are so few that each case gets a plan."""
        needs, flags = self._dependencies(x), self._flags()
        return bool(needs.arguments) and needs.arguments <= flags and not (needs.symbols or needs.state)

    def varies(self, x: Node) -> bool:
        """Whether it may differ from one call to the next."""
        return self.depends_on_data(x) or bool(self._dependencies(x).symbols)

    def is_in_loop(self, x: Node) -> bool:
        return bool(self._dependencies(x).state)

    def generator_state(self) -> Node:
        if self.generator is None:
            self.generator = self.unknown((2,), DType.int64)
        return self.generator

    def _flags(self) -> set[int]:
        found = {x.position for x in self.inputs[: len(self.names)] if x.dtype is DType.bool and x.size == 1}
        return found if len(found) <= limits.FLAGS else set()

    def _small(self, arguments: frozenset[int]) -> set[int]:
        return {at for at in arguments if at != _UNKNOWABLE and self.arrays[at].size <= limits.STATIC_ELEMENTS}

    def _refuse(self, x: Node) -> NoReturn:
        if any(each.number >= FIRST_DECIDED for each in self._check_evaluable(x).symbols):
            raise UnsupportedError("it needs a size while compiling that data decides")
        raise NeedsSizesError(self._dependencies(x).symbols)

    def depends_on_data(self, x: Node) -> bool:
        needs = self._dependencies(x)
        return bool(needs.arguments or needs.state)

    def folded(self, x: Node) -> Node:
        """`x`, or if it is one known number, a Constant or a symbolic size that later rules can match."""
        if x.size == 0:
            return constant(0, x.dtype, x.shape)
        if x.size != 1 or isinstance(x, Constant):
            return x
        if (needs := self._dependencies(x)).arguments or needs.state or needs.largest > _SMALL:
            return x
        if not needs.symbols:
            return self.add(self.evaluate(x))
        # If folding would add a guard, the kernels compute the number, so that the plan serves more sizes.
        with guarding() as guards:
            try:
                [value] = self.elements(x)
            except NeedsSizesError:
                return x
        is_size = not isinstance(value, Node) and not guards and (not symbols_in(value) or surely(value))
        return number(value, x.dtype, x.shape) if is_size else x

    def _check_evaluable(self, x: Node) -> _Dependencies:
        needs = self._dependencies(x)
        if needs.state:
            raise UnsupportedError("a shape depends on the state of a loop")  # Its rule then writes the turns out.
        for position in sorted(needs.arguments - self._small(needs.arguments)):
            source = "a branch, a random draw or a node that is not compiled"
            if position != _UNKNOWABLE:
                source = f"input {self.names[position]!r}, which has more than {limits.STATIC_ELEMENTS} elements"
            raise UnsupportedError(f"it needs a number while compiling that depends on the data in {source}")
        if self._shapes_only and not needs.arguments <= self._flags():
            raise NeedsValuesError
        limits.check_evaluated(needs.largest)
        return needs

    def _input(self, array: Array, shape: Shape, frozen: bool) -> Node:
        self.inputs.append(node := Input(len(self.inputs), shape, dtype_of(array.dtype), frozen))
        self.arrays.append(array := array.view(node.dtype.numpy))
        self._values[node] = array
        self._analysed[node] = _Dependencies(frozenset(() if frozen else [node.position]), symbols_of(node), 0)
        return node

    def _dependencies(self, x: Node) -> _Dependencies:
        analysed = self._analysed
        for node in postorder([x], lambda node: () if node in analysed else node.operands):
            if node not in analysed:
                below = [analysed[operand] for operand in node.operands]
                arguments = frozenset[int]().union(*(needs.arguments for needs in below))
                arguments |= {_UNKNOWABLE} if isinstance(node, Branch) else set()
                symbols = symbols_of(node).union(*(needs.symbols for needs in below))
                # A symbolic size is written as one element of a long Iota, which is never built and so is free.
                own = hint(node.size) if node.operands or not symbols else 0
                state = frozenset([node] if isinstance(node, Carried) else ()).union(*(needs.state for needs in below))
                if isinstance(node, Loop):  # A turn of the interpreter takes as long as a small tensor does.
                    own, state = _SMALL * (1 + hint(node.count or 1)), state.difference(node.state)
                largest = max([own, *(needs.largest for needs in below)])
                analysed[node] = _Dependencies(arguments, symbols, largest, state)
        return analysed[x]
