"""Lowers an exported step to the graphs that `building` compiles: for a prompt's chunk, a token and a batch."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import fx

from satura.compiler import arrays
from satura.composite import indexing, views
from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.frontends.torch.partition import partition
from satura.frontends.torch.steps import Fallback, Piece
from satura.ir.dag import rewrite
from satura.ir.dtypes import Array, DType
from satura.ir.graph.nodes import Cast, Gather, Graph, Input, Iota, Node, View, constant, walk
from satura.ir.sizes import hint, symbol
from satura.llm.batching import batched
from satura.llm.compiled import BLOCK, CHUNK, NEAR, NEAR_SPARE, READ, ROWS, SPARE, Kept, Task
from satura.llm.formats import FLOATS
from satura.llm.tracing import Trace, Where

# The sizes that programs are tuned for.
_TYPICAL_LENGTH = {"prompt": 1024, "step": 1024, "batch": 256}
_TYPICAL_BATCH = 8


class Lowered(NamedTuple):
    """A graph without its weights, which are named and still in float32."""

    graph: Graph
    named: dict[Node, str]


class _Extent(NamedTuple):
    """The blocks that attention reads of a layer's keys, and all that there is room for."""

    read: int
    room: int


class Graphs:
    """Each graph is as `Phase` describes it, and writes the kept tensors in place.

    Values are `[head, position, feature]` and keys `[head, block, feature, position]`. So each head is one stream, and
    neither product of attention needs a sum across a vector's lanes.
    """

    def __init__(self, trace: Trace, context: int) -> None:
        exported, self.kept, self._context = trace.program, trace.kept, context
        self._module = exported.graph_module
        self._tensors: Mapping[Any, torch.Tensor] = {**exported.state_dict, **exported.constants}
        placeholders = exported.graph.find_nodes(op="placeholder")
        targets = (spec.target for spec in exported.graph_signature.input_specs)
        self._names = {x: str(name) for x, name in zip(placeholders, targets, strict=True) if name in self._tensors}
        given = placeholders[len(self._names) :]
        self._given, self._held = given[: 1 + len(Where._fields)], given[1 + len(Where._fields) :]

    def value(self, name: str) -> Array:
        """The memory of a tensor that the model's code has computed."""
        tensor = self._tensors[f"model.{name}" if f"model.{name}" in self._tensors else name].detach()
        count = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        return arrays.to_numpy(tensor.as_strided((count if prod(tensor.shape) else 0,), (1,)), 0)

    def lowered(self, task: Task) -> Lowered:
        new = 1
        if task.name == "prompt":
            new = task.sizes[0] if task.sizes else symbol(ROWS, min(CHUNK, self._context), hi=min(CHUNK, self._context))
        extents = [self._extent(task, x.window) for x in self.kept]
        inputs = [Input(0, (new,), DType.int64, False), Input(1, (len(Where._fields),), DType.int64, False)]
        for at, (kept, extent) in enumerate(zip(self.kept, extents, strict=True)):
            dtype = DType.float32 if kept.is_state else FLOATS[task.cache]
            inputs.append(Input(len(inputs), _shape(kept, at, extent.room), dtype, False))
        piece = self._piece(new, extents)
        read = {node: x for (node, _), x in zip(piece.inputs, piece.graph.inputs, strict=True)}
        weights = {
            node: Input(len(inputs) + at, x.shape, x.dtype, True)
            for at, (node, x) in enumerate(read.items())
            if node in self._names
        }
        outputs = self._outputs(piece, read, inputs, weights, extents)
        if task.name == "batch":
            count = symbol(ROWS, _TYPICAL_BATCH)
            wide = [Input(x.position, (count, *x.shape), x.dtype, False) for x in inputs]
            inputs, outputs = wide, batched(outputs, dict(zip(inputs, wide, strict=True)), count)
        updates = tuple((at - 1, at) for at in range(2, len(inputs)))
        used = set(walk(outputs))
        named: dict[Node, str] = {
            x: self._names[node].removeprefix("model.") for node, x in weights.items() if x in used
        }
        return Lowered(Graph(tuple(inputs), tuple(outputs), piece.graph.guards, updates), named)

    def _extent(self, task: Task, window: int) -> _Extent:
        if task.sizes:
            return _Extent(-(-task.sizes[1] // BLOCK), -(-task.sizes[1] // BLOCK))
        most, typical = -(-self._context // BLOCK), _TYPICAL_LENGTH[task.name]
        if window:
            typical = min(typical, max(x.window for x in self.kept) + 2 * BLOCK)
        read = symbol(NEAR if window else READ, min(typical // BLOCK, most), hi=most)
        return _Extent(read, read + symbol(NEAR_SPARE if window else SPARE, 1, lo=0, hi=most))

    def _piece(self, new: int, extents: Sequence[_Extent]) -> Piece:
        shapes = [(new,), *[()] * len(Where._fields)]
        shapes += [
            x.shape if x.is_state else (n * BLOCK, *x.shape) for x, (n, _) in zip(self.kept, extents, strict=True)
        ]
        examples = [node.meta["val"] for node in (*self._given, *self._held)]
        pairs = list(zip(examples, shapes, strict=True))
        sizes = {x.shape[0].node.expr: shape[0] for x, shape in pairs if x.ndim and not isinstance(x.shape[0], int)}
        args = [self._tensors[name] for name in self._names.values()]
        args += [torch.empty(list(map(hint, shape)), dtype=x.dtype) for x, shape in pairs]
        match partition(self._module, args, range(len(self._names)), at=list(sizes.values())).steps:
            case [Piece() as piece]:
                return piece
            case steps:
                ops = [x.complaint or str(x.node.target) for x in steps if isinstance(x, Fallback)]
                raise UnsupportedError(f"Satura cannot compile {', '.join(list(dict.fromkeys(ops))[:3])}")

    def _outputs(
        self,
        piece: Piece,
        read: Mapping[fx.Node, Input],
        inputs: Sequence[Input],
        weights: Mapping[fx.Node, Input],
        extents: Sequence[_Extent],
    ) -> list[Node]:
        """The logits, and each kept tensor after the step."""
        tokens, where, *held = inputs
        past, dropped, extent, last = (views.take_one(where, 0, at) for at in range(len(Where._fields)))
        given = (tokens, past, dropped, extent, constant(0, DType.int64) if tokens.size == 1 else last)
        known: dict[fx.Node, Node] = {**weights, **dict(zip(self._given, given, strict=True))}
        known |= {node: x for node, x, kept in zip(self._held, held, self.kept, strict=True) if kept.is_state}
        new: dict[Node, Node] = {read[node]: x for node, x in known.items() if node in read}
        written = {node: x for (node, _), x in zip(piece.outputs, piece.graph.outputs, strict=True)}
        results: Any = self._module.graph.output_node().args[0]
        logits, *entries = (written[node] for node in results)
        after = []
        # A layer's entries depend only on what the layers before it have seen.
        for at, (node, kept, entry) in enumerate(zip(self._held, self.kept, entries, strict=True)):
            [entry] = rewrite([entry], _simplified, new)  # noqa: PLW2901
            if not kept.is_state:
                entry = _written(held[at], entry, pw.sub(past, dropped) if kept.window else past)  # noqa: PLW2901
                new |= {read[node]: _seen(entry, extents[at].read)} if node in read else {}
            after.append(entry)
        return [*rewrite([logits], _simplified, new), *after]


def _shape(kept: Kept, at: int, blocks: int) -> tuple[int, ...]:
    """Each layer has its keys, and then its values."""
    if kept.is_state:
        return kept.shape
    heads, features = kept.shape
    return (heads, blocks * BLOCK, features) if at % 2 else (heads, blocks, features, BLOCK)


def _written(held: Node, new: Node, first: Node) -> Node:
    """`new` is `[position, head, feature]`, and goes to the positions from `first` on."""
    positions = pw.add(Iota(new.shape[:1], 0), first)
    head, feature = Iota(new.shape, 1), Iota(new.shape, 2)

    def along(x: Node) -> Node:
        return views.place(x, new.shape, [0])

    if len(held.shape) == 3:
        return indexing.scatter(held, "set", (head, along(positions), feature), new)
    block, inside = pw.binary("shr", positions, BLOCK.bit_length() - 1), pw.binary("and", positions, BLOCK - 1)
    return indexing.scatter(held, "set", (head, along(block), feature, along(inside)), new)


def _seen(held: Node, blocks: int) -> Node:
    """The first blocks, as `[position, head, feature]` in float32."""
    shape = (blocks * BLOCK, held.shape[0], held.shape[2])
    position, head, feature = views.positions(shape)
    index = [head, position, feature] if len(held.shape) == 3 else [head, position // BLOCK, feature, position % BLOCK]
    return pw.cast(views.view(held, shape, index), DType.float32)


def _simplified(_: Node, node: Node) -> Node:
    """Views merge and gathers fold once the symbolic inputs under them are replaced."""
    match node:
        case Input():
            raise UnsupportedError("it reads its cache before it has written it")
        case View(x, shape, index, ()):
            return _viewed(x, shape, index)
        case Gather(x, indices):
            return indexing.gather(x, indices)
    return node


def _viewed(x: Node, shape: Any, index: Any) -> Node:
    """Narrow keys are widened after they are repeated for each head, since what is repeated has to be stored."""
    if isinstance(x, Cast) and x.x.dtype.widened is x.dtype is not x.x.dtype and isinstance(x.x, View):
        return Cast(views.view(x.x, shape, index), x.dtype)
    return views.view(x, shape, index)
