"""`Component`: a compiled graph with its weights, which can be run, inlined into another graph and differentiated.
`function.py` makes one from a trace, and `in_torch.py` and `in_jax.py` ask it for derivatives.
"""

import secrets
import weakref
from collections.abc import Sequence
from itertools import compress
from typing import Any

from satura.compiler import arrays, pipeline, recording
from satura.composite import pointwise as pw
from satura.composite.gradient import gradients
from satura.errors import UnsupportedError
from satura.ir.dag import rewrite
from satura.ir.dtypes import Array, DType
from satura.ir.graph.nodes import Graph, Input, Node, Shape
from satura.ir.graph.specialise import shape_at, specialised
from satura.options import Options

_by_key: weakref.WeakValueDictionary[str, "Component"] = weakref.WeakValueDictionary()


def find(key: str) -> "Component":
    if (component := _by_key.get(key)) is None:
        raise UnsupportedError("this program calls a function from satura.compile that is not in this process")
    return component


class Component:
    """The graph's inputs are the arguments, and then the weights. Weights that are not frozen are read in each call.

    `names` are the user's names for its symbols. A derived component, such as a gradient, is for fixed sizes.
    """

    def __init__(
        self,
        graph: Graph,
        weights: Sequence[Array],
        options: Options,
        examples: Sequence[Array] = (),
        names: Sequence[str] = (),
    ) -> None:
        self.graph, self.weights, self.options, self.names = graph, weights, options, tuple(names)
        self.arguments = graph.inputs[: len(graph.inputs) - len(weights)]
        self.key = secrets.token_hex(8)  # Its name in PyTorch's graphs, which hold only plain values.
        samples = (lambda: list(map(dense, (*examples, *weights)))) if len(examples) == len(self.arguments) else None
        self.compiled = pipeline.compile_graph(graph, options, samples)
        held = dict(enumerate(weights, len(self.arguments)))
        self.frozen = {position: array for position, array in held.items() if graph.inputs[position].frozen}
        self.live = {position: array for position, array in held.items() if position not in self.frozen}
        self.executable = self.compiled.bind(self.frozen)
        self._expected = [(x.shape, x.dtype.numpy) for x in graph.inputs if not x.frozen]
        self._derived: dict[Graph, Component] = {}
        self._gradients: dict[tuple[int, ...], Component] = {}
        self._tangents: dict[tuple[int, ...], Component] = {}
        _by_key[self.key] = self

    def __repr__(self) -> str:
        return f"Component({', '.join(map(repr, self.arguments))})"

    def sizes(self, shapes: Sequence[Shape]) -> list[int]:
        """The values of its symbols for arguments of these shapes."""
        if not self.names:
            return []
        return arrays.sizes_of(self.executable.plan, [x.shape for x in self.arguments], shapes, self.names)

    def check(self, inputs: Sequence[Any]) -> list[int]:
        """Check the inputs' shapes and NumPy dtypes, and give the values of the symbols. The inputs need no data."""
        given = [x if hasattr(x, "dtype") else arrays.to_numpy(x, position) for position, x in enumerate(inputs)]
        sizes = self.sizes([x.shape for x in given[: len(self.arguments)]])
        for position, (x, (shape, dtype)) in enumerate(zip(given, self._expected, strict=False)):
            arrays.check(x, position, shape_at(shape, sizes) if sizes else shape, dtype)
        return sizes

    def run(self, inputs: Sequence[Any]) -> list[Array]:
        given = [arrays.to_numpy(x, position) for position, x in enumerate((*inputs, *self.live.values()))]
        sizes = self.check(given)
        held = [arrays.dense(array, dtype) for array, (_, dtype) in zip(given, self._expected, strict=True)]
        return recording.run(self.executable, self.compiled.summary, [array.ctypes.data for array in held], sizes)

    def apply(self, inputs: Sequence[Node]) -> list[Node]:
        """The outputs, with other nodes in place of the arguments and the weights."""
        graph = self._at(self.sizes([x.shape for x in inputs[: len(self.arguments)]]))
        return rewrite(graph.outputs, done=dict(zip(graph.inputs, inputs, strict=True)))

    def gradient(self, wanted: Sequence[bool], given: Sequence[bool], sizes: Sequence[int] = ()) -> "Component":
        """The VJP: from the arguments and the cotangents of the `given` outputs, to those of the `wanted` arguments.

        It computes again what it needs of the forward pass, so that nothing but the arguments has to be kept.
        """
        key = (*wanted, *given, *sizes)
        if key not in self._gradients:
            graph, count = self._at(sizes), len(self.arguments)
            arguments, outputs = graph.inputs[:count], list(compress(graph.outputs, given))
            cotangents = [Input(position, y.shape, y.dtype, False) for position, y in enumerate(outputs, count)]
            weights = [Input(x.position + len(outputs), x.shape, x.dtype, x.frozen) for x in graph.inputs[count:]]
            pairs = zip(compress(self.apply([*arguments, *weights]), given), cotangents, strict=True)
            results = gradients(list(pairs), list(compress(arguments, wanted)))
            self._gradients[key] = self._derive(Graph((*arguments, *cotangents, *weights), tuple(results)))
        return self._gradients[key]

    def tangent(self, given: Sequence[bool], sizes: Sequence[int] = ()) -> "Component":
        """The JVP: from the arguments and the tangents of the `given` ones, to those of the outputs that are floats.

        A gradient is linear in its cotangents, so its own gradient with respect to them is the forward derivative.
        """
        key = (*given, *sizes)
        if key not in self._tangents:
            graph, count = self._at(sizes), len(self.arguments)
            arguments = graph.inputs[:count]
            varied = list(compress(arguments, given))
            tangents = [Input(position, x.shape, x.dtype, False) for position, x in enumerate(varied, count)]
            weights = [Input(x.position + len(varied), x.shape, x.dtype, x.frozen) for x in graph.inputs[count:]]
            inputs = (*arguments, *tangents, *weights)
            outputs = [y for y in self.apply([*arguments, *weights]) if y.dtype.is_float]
            cotangents = [Input(position, y.shape, y.dtype, False) for position, y in enumerate(outputs, len(inputs))]
            pulled = gradients(list(zip(outputs, cotangents, strict=True)), varied)
            results = gradients(list(zip(pulled, tangents, strict=True)), cotangents)
            self._tangents[key] = self._derive(Graph(inputs, tuple(results)))
        return self._tangents[key]

    def with_output_dtypes(self, dtypes: Sequence[DType], sizes: Sequence[int]) -> "Component":
        """This component at these sizes, with its outputs cast."""
        graph = self._at(sizes)
        return self._derive(Graph(graph.inputs, tuple(map(pw.cast, graph.outputs, dtypes))))

    def _at(self, sizes: Sequence[int]) -> Graph:
        return specialised(self.graph, sizes) if self.names else self.graph

    def _derive(self, graph: Graph) -> "Component":
        if graph == self.graph:
            return self
        return self._derived.get(graph) or self._derived.setdefault(graph, Component(graph, self.weights, self.options))


def dense(array: Array) -> Array:
    return arrays.dense(array, DType.of(array.dtype).numpy)
