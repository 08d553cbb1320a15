"""Lowers an exported step to two graphs for `building`: one for the prompt, and one for each token after it."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from satura.compiler import arrays
from satura.composite import indexing, views
from satura.errors import UnsupportedError
from satura.frontends.torch.partition import partition
from satura.frontends.torch.specs import Spec
from satura.frontends.torch.steps import Fallback, Piece
from satura.ir.dag import rewrite
from satura.ir.dtypes import Array, DType
from satura.ir.graph.nodes import Gather, Graph, Input, Node, Shape, View, constant, number
from satura.ir.sizes import hint, symbol

# The lengths that programs are tuned for.
_TYPICAL_PROMPT = 128
_TYPICAL_CACHE = 512


class Graphs:
    """Both graphs take the weights, the tokens and the position of the last token, and give its logits first.

    The cache has two tensors for each layer, each `[head, position, feature]`, so that a head's keys are one stream.
    """

    def __init__(self, exported: ExportedProgram, context: int) -> None:
        self._module, self._context = exported.graph_module, context
        stored: Mapping[Any, torch.Tensor] = {**exported.state_dict, **exported.constants}
        placeholders = exported.graph.find_nodes(op="placeholder")
        targets = (spec.target for spec in exported.graph_signature.input_specs)
        self._stored = {node: stored[name] for node, name in zip(placeholders, targets, strict=True) if name in stored}
        self._given, self._seen = placeholders[len(self._stored) :][:3], placeholders[len(self._stored) + 3 :]
        self.entries: list[Shape] = [tuple(x.meta["val"].shape[1:]) for x in self._seen]
        self.weights: dict[int, Array] = {}
        self._frozen: dict[tuple[Any, ...], Input] = {}  # Tied weights are one input.

    def prompt(self, length: int | None) -> Graph:
        """Its further outputs are the prompt's keys and values. With no `length`, that is symbol 0."""
        size = length or self._symbol(_TYPICAL_PROMPT)
        piece = self._lower(size, size)
        inputs, position = self._inputs(piece, size, None if length else size - 1)
        given = [inputs[-2], constant(0, DType.int64), views.reshape(position, (1,))]
        logits, *entries = self._outputs(piece, given, lambda _, new: new)
        return Graph(inputs, (logits, *(views.transpose(x, 0, 1) for x in entries)), piece.graph.guards)

    def step(self, capacity: int | None) -> Graph:
        """It takes the cache too, and writes the token's entries there.

        With no `capacity`, symbol 0 counts the positions up to the token's, which are all that attention reads, and
        symbol 1 counts those after it. The position is then not read.
        """
        size = capacity or self._symbol(_TYPICAL_CACHE)
        piece = self._lower(1, size)
        inputs, position = self._inputs(piece, 1, None if capacity else size - 1)
        room = capacity or size + symbol(1, 1, lo=0, hi=self._context)
        shapes = ((heads, room, features) for heads, features in self.entries)
        cache = [Input(at, shape, DType.float32, False) for at, shape in enumerate(shapes, len(inputs))]

        def written(at: int, new: Node) -> Node:
            row = indexing.advanced(cache[at].shape, [None, views.reshape(position, (1,))])
            return indexing.scatter(cache[at], "set", row, views.transpose(new, 0, 1))

        def seen(at: int, new: Node) -> Node:
            return views.transpose(views.narrow(written(at, new), 1, 0, size), 0, 1)

        logits, *entries = self._outputs(piece, [inputs[-2], position, constant(0, DType.int64, (1,))], seen)
        outputs = (logits, *(written(at, new) for at, new in enumerate(entries)))
        return Graph((*inputs, *cache), outputs, piece.graph.guards, tuple(enumerate((x.position for x in cache), 1)))

    def _symbol(self, typical: int) -> int:
        return symbol(0, min(typical, self._context), hi=self._context)

    def _lower(self, new: int, total: int) -> Piece:
        numbers = [torch.empty(shape, dtype=torch.int64) for shape in ((hint(new),), (), (1,))]
        args = [*self._stored.values(), *numbers, *(torch.empty(hint(total), *entry) for entry in self.entries)]
        match partition(self._module, args, range(len(self._stored)), at=(new, total)).steps:
            case [Piece() as piece]:
                return piece
            case steps:
                ops = [x.complaint or str(x.node.target) for x in steps if isinstance(x, Fallback)]
                raise UnsupportedError(f"Satura cannot compile {', '.join(list(dict.fromkeys(ops))[:3])}")

    def _inputs(self, piece: Piece, length: int, known: int | None) -> tuple[tuple[Input, ...], Node]:
        """The weights, tokens and position as inputs, and a node for the position: `known` if given, else the input."""
        for node, spec in piece.inputs:
            if node in self._stored:
                self._weight(node, spec)
        first = len(self._frozen)
        tokens, position = Input(first, (length,), DType.int64, False), Input(first + 1, (), DType.int64, False)
        return (*self._frozen.values(), tokens, position), position if known is None else number(known, DType.int64)

    def _weight(self, node: fx.Node, spec: Spec) -> Input:
        tensor, shape, at = self._stored[node].detach(), spec.memory_shape, len(self._frozen)
        memory = self._frozen.setdefault((tensor.data_ptr(), shape, spec.dtype), Input(at, shape, spec.dtype, True))
        self.weights[memory.position] = arrays.to_numpy(tensor.as_strided((prod(shape),), (1,)), at).reshape(shape)
        return memory

    def _outputs(self, piece: Piece, given: Sequence[Node], seen: Callable[[int, Node], Node]) -> list[Node]:
        """The logits and the new entries. `seen` maps a cache tensor's new entries to what attention reads."""
        read = {node: x for (node, _), x in zip(piece.inputs, piece.graph.inputs, strict=True)}
        new: dict[Node, Node] = {read[x]: self._weight(x, spec) for x, spec in piece.inputs if x in self._stored}
        new |= {read[node]: x for node, x in zip(self._given, given, strict=True) if node in read}
        written = {node: x for (node, _), x in zip(piece.outputs, piece.graph.outputs, strict=True)}
        results: Any = self._module.graph.output_node().args[0]
        logits, *entries = (written[node] for node in results)
        # A layer's entries depend only on what the layers before it have seen.
        for at, (node, entry) in enumerate(zip(self._seen, entries, strict=True)):
            cached = seen(at, rewrite([entry], _simplified, new)[0])
            if node in read:
                new[read[node]] = cached
        return rewrite([logits, *entries], _simplified, new)


def _simplified(_: Node, node: Node) -> Node:
    """Views merge and gathers fold once the symbolic inputs under them are replaced."""
    match node:
        case Input():
            raise UnsupportedError("it reads its cache before it has written it")
        case View(x, shape, index, ()):
            return views.view(x, shape, index)
        case Gather(x, indices):
            return indexing.gather(x, indices)
    return node
