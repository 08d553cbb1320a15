"""A graph with its weights, which can be run and differentiated."""

import secrets
import weakref
from collections.abc import Sequence
from itertools import compress
from typing import Any

from satura import arrays, pipeline
from satura.errors import UnsupportedError
from satura.frontends import pointwise as pw
from satura.frontends.gradient import gradients
from satura.ir.arithmetic import Array
from satura.ir.dtypes import DType
from satura.ir.nodes import Graph, Input, Node, walk, with_operands
from satura.options import Options

_by_key: weakref.WeakValueDictionary[str, "Component"] = weakref.WeakValueDictionary()


def find(key: str) -> "Component":
    if (component := _by_key.get(key)) is None:
        raise UnsupportedError("this program calls a function from satura.compile that is not in this process")
    return component


class Component:
    """The graph's inputs are the arguments, and then the weights. Weights that are not frozen are read in each call."""

    def __init__(
        self, graph: Graph, weights: Sequence[Array], options: Options, examples: Sequence[Array] = ()
    ) -> None:
        self.graph, self.weights, self.options = graph, weights, options
        self.arguments = graph.inputs[: len(graph.inputs) - len(weights)]
        self.key = secrets.token_hex(8)  # Its name in PyTorch's graphs, which hold only plain values.
        every = (lambda: list(map(dense, (*examples, *weights)))) if len(examples) == len(self.arguments) else None
        self.compiled = pipeline.compile_graph(graph, options, every)
        held = dict(enumerate(weights, len(self.arguments)))
        self.frozen = {position: array for position, array in held.items() if graph.inputs[position].frozen}
        self.live = {position: array for position, array in held.items() if position not in self.frozen}
        self.executable = self.compiled.bind(self.frozen)
        self._expected = [(x.shape, x.dtype.numpy) for x in graph.inputs if not x.frozen]
        self._derived: dict[Graph, Component] = {}
        self._gradients: dict[tuple[bool, ...], Component] = {}
        _by_key[self.key] = self

    def __repr__(self) -> str:
        return f"Component({', '.join(map(repr, self.arguments))})"

    def check(self, inputs: Sequence[Any]) -> None:
        """For inputs that have no data, but a shape and a NumPy dtype."""
        for position, (value, expected) in enumerate(zip(inputs, self._expected, strict=False)):
            arrays.check(value if hasattr(value, "dtype") else arrays.to_numpy(value, position), position, *expected)

    def run(self, inputs: Sequence[Any]) -> list[Array]:
        held = []
        for position, (value, (shape, dtype)) in enumerate(
            zip((*inputs, *self.live.values()), self._expected, strict=True)
        ):
            array = arrays.to_numpy(value, position)
            arrays.check(array, position, shape, dtype)
            held.append(arrays.dense(array, dtype))
        return self.executable.run([array.ctypes.data for array in held])

    def apply(self, inputs: Sequence[Node]) -> list[Node]:
        """The outputs, with other nodes in place of the arguments and the weights."""
        new: dict[Node, Node] = {}
        for node in walk(self.graph.outputs):
            operands = tuple(new[x] for x in node.operands)
            new[node] = inputs[node.position] if isinstance(node, Input) else with_operands(node, operands)
        return [new[output] for output in self.graph.outputs]

    def gradient(self, wanted: Sequence[bool], given: Sequence[bool]) -> "Component":
        """From the arguments and the cotangents of the `given` outputs, to the cotangents of the `wanted` arguments.

        It computes again what it needs of the forward pass, so that nothing but the arguments has to be kept.
        """
        key = (*wanted, *given)
        if key not in self._gradients:
            count, outputs = len(self.arguments), list(compress(self.graph.outputs, given))
            cotangents = [Input(position, y.shape, y.dtype, False) for position, y in enumerate(outputs, count)]
            weights = [Input(x.position + len(outputs), x.shape, x.dtype, x.frozen) for x in self.graph.inputs[count:]]
            pairs = zip(compress(self.apply([*self.arguments, *weights]), given), cotangents, strict=True)
            results = gradients(list(pairs), list(compress(self.arguments, wanted)))
            self._gradients[key] = self._derive(Graph((*self.arguments, *cotangents, *weights), tuple(results)))
        return self._gradients[key]

    def giving(self, dtypes: Sequence[DType]) -> "Component":
        """The same with its outputs cast."""
        return self._derive(Graph(self.graph.inputs, tuple(map(pw.cast, self.graph.outputs, dtypes))))

    def _derive(self, graph: Graph) -> "Component":
        if graph == self.graph:
            return self
        return self._derived.get(graph) or self._derived.setdefault(graph, Component(graph, self.weights, self.options))


def dense(array: Array) -> Array:
    return arrays.dense(array, DType.of(array.dtype).numpy)
