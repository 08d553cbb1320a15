"""An ONNX graph to primitives, for inputs of given shapes. Functions are expanded, and branches and loops unrolled."""

import re
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import onnx

from satura.errors import FileFormatError, SaturaError, ShapeError, UnsupportedError
from satura.frontends.onnx import definitions, limits
from satura.frontends.onnx.known import Known
from satura.frontends.onnx.model import Model, array_of, initializers
from satura.frontends.onnx.precision import refined
from satura.frontends.onnx.table import Op, Rule, Value
from satura.ir.dtypes import Array
from satura.ir.graph.nodes import Graph, Node, Shape
from satura.ir.sizes import Symbolic, hint

T = TypeVar("T")
Feeds = Mapping[str, Array | tuple[Array, ...] | None]
Layout = tuple[int | slice | None, ...]  # where each tensor, sequence or empty optional lies in a flat list


@dataclass(frozen=True)
class Lowered:
    graph: Graph  # Its inputs are the arrays that were fed, and then frozen ones.
    arrays: list[Array]  # for each of its inputs
    deciding: dict[int, str]  # The graph is right only for the values that these inputs were fed.
    results: Layout
    names: tuple[str, ...] = ()  # of its symbols, by number


def lower(model: Model, feeds: Feeds, blank: bool = False, shapes: Mapping[str, Shape] | None = None) -> Lowered:
    """If the feeds are `blank` they give only shapes, and NeedsValuesError is raised where that is not enough.

    `shapes` has symbolic ones to use in place of the feeds' own. The caller then collects the guards.
    """
    known = Known(blank)
    values: dict[str, Value | Array] = dict(model.weights)
    for name, fed in feeds.items():
        if isinstance(fed, tuple):
            values[name] = tuple(known.argument(name, item, item.shape) for item in fed)
        else:
            values[name] = None if fed is None else known.argument(name, fed, (shapes or {}).get(name, fed.shape))
    scope = _Scope(ChainMap(values), definitions.opsets_of(model.proto), 0)
    lowering = _Lowering(model, known)
    outputs, layout = flattened(lowering.nodes(model.proto.graph.node, model.outputs, scope))
    deciding = {position: known.names[position] for position in sorted(known.deciding)}
    return Lowered(Graph(tuple(known.inputs), tuple(refined(outputs, lowering.casts))), known.arrays, deciding, layout)


def flattened(values: Iterable[T | tuple[T, ...] | None]) -> tuple[list[T], Layout]:
    flat: list[T] = []
    layout: list[int | slice | None] = []
    for value in values:
        if isinstance(value, tuple):
            layout.append(slice(len(flat), len(flat) + len(value)))
            flat += value
        else:
            layout.append(None if value is None else len(flat))
            flat += [] if value is None else [value]
    return flat, tuple(layout)


def arranged(flat: list[T], layout: Layout) -> tuple[T | list[T] | None, ...]:
    return tuple(None if at is None else flat[at] for at in layout)


@dataclass(frozen=True)
class _Scope:
    values: ChainMap[str, Value | Array]  # An initializer stays an array until it is read.
    opsets: definitions.Opsets
    depth: int


class _Lowering:
    def __init__(self, model: Model, known: Known) -> None:
        self.model, self.known = model, known
        self.functions = definitions.functions_of(model.proto)
        self.ops = 0
        self.casts: set[Node] = set()

    def nodes(self, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], scope: _Scope) -> list[Value]:
        limits.check(scope.depth, limits.NESTING, "levels of functions and subgraphs")
        self.afford(len(nodes))
        for node in nodes:
            try:
                inputs = [self.read(name, scope) if name else None for name in node.input]
                results = self.node(node, inputs, scope)
                for position, name in enumerate(node.output):
                    if name and position >= len(results):
                        raise UnsupportedError(f"its output {position} is not supported")
                    if name:
                        scope.values[name] = self.checked(results[position])
            except SaturaError as error:
                raise type(error)(f"{_title(node)}: {error}") from error.__cause__
            except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError) as error:
                # Ranks, lengths and values that break an op's contract surface in its rule, in many ways.
                raise ShapeError(f"{_title(node)} does not fit its inputs: {error}") from error
        return [self.read(name, scope) for name in outputs]

    def node(self, node: onnx.NodeProto, inputs: list[Value], scope: _Scope) -> list[Value]:
        if function := definitions.called(node, self.functions):
            return self.call(function, node.attribute, inputs, scope)
        if not (schema := definitions.schema_of(node, scope.opsets)):
            raise UnsupportedError("it is unknown in the model's opsets")
        definitions.check_node(node, schema)
        attributes = [*definitions.defaults(schema), *node.attribute]
        if rule := definitions.rule_for(schema):
            wanted = max((position for position, name in enumerate(node.output, 1) if name), default=0)
            count = wanted if schema.outputs[-1].option == schema.FormalParameterOption.Optional else len(node.output)
            op = Op(schema.name, schema.since_version, count, self.known, partial(self.subgraph, scope), self.afford)
            result = rule.lower(op, *inputs, **self.keywords(rule, attributes))
            if schema.name in ("Cast", "CastLike") and result is not inputs[0]:
                self.casts.add(result)
            if result is not NotImplemented:
                return result if isinstance(result, list) else [result]
        return self.call(definitions.body_of(schema, node, inputs), attributes, inputs, scope)

    def call(
        self, function: onnx.FunctionProto, given: Iterable[onnx.AttributeProto], inputs: list[Value], scope: _Scope
    ) -> list[Value]:
        body = definitions.with_attributes(function, given)
        values: dict[str, Value | Array] = dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))
        inner = _Scope(ChainMap(values), {**scope.opsets, **definitions.opsets_of(body)}, scope.depth + 1)
        # The body of an op defines only the optional outputs that its node asks for.
        defined = {*body.input, *(name for node in body.node for name in node.output)}
        values |= dict.fromkeys(set(body.output) - defined)
        return self.nodes(body.node, body.output, inner)

    def subgraph(self, scope: _Scope, graph: onnx.GraphProto, inputs: Sequence[Value]) -> list[Value]:
        if len(inputs) != len(graph.input):
            raise FileFormatError(f"its subgraph takes {len(graph.input)} inputs, and is given {len(inputs)}")
        weights = initializers(graph, self.model.path)
        values: dict[str, Value | Array] = {name: self.known.table(array) for name, array in weights.items()}
        values |= {x.name: value for x, value in zip(graph.input, inputs, strict=True)}
        inner = replace(scope, values=scope.values.new_child(values), depth=scope.depth + 1)
        return self.nodes(graph.node, [x.name for x in graph.output], inner)

    def read(self, name: str, scope: _Scope) -> Value:
        if name not in scope.values:
            raise FileFormatError(f"nothing defines {name!r} before it is read")
        value = scope.values[name]
        return value if isinstance(value, Node | tuple | None) else self.checked(self.known.table(value, key=name))

    def afford(self, ops: int) -> None:
        self.ops += int(ops)
        limits.check(self.ops, limits.OPS, "ops or more once its functions and loops are unrolled")

    def checked(self, value: Value) -> Value:
        if not isinstance(value, Node):
            return value
        if any(size < isinstance(size, Symbolic) for size in value.shape):  # Only a concrete size may be zero.
            raise ShapeError(f"a size is negative in {value.shape}")
        limits.check(len(value.shape), limits.RANK, "dims in a tensor")
        limits.check(hint(value.size), limits.ELEMENTS, "elements in a tensor")
        return self.known.folded(value)

    def keywords(self, rule: Rule, attributes: Iterable[onnx.AttributeProto]) -> dict[str, Any]:
        found = {}
        for attribute in attributes:
            name = re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), attribute.name)
            if name in rule.attributes:
                found[name] = self.plain(onnx.helper.get_attribute_value(attribute))
            elif name != "consumed_inputs":  # Before opset 6, a hint about reusing memory.
                raise UnsupportedError(f"the attribute {attribute.name!r} is not supported")
        return found

    def plain(self, value: Any) -> Any:
        match value:
            case bytes():
                return value.decode(errors="replace")
            case list():
                return list(map(self.plain, value))
            case onnx.TensorProto():
                return self.known.table(array_of(value, self.model.path))
        return value


def _title(node: onnx.NodeProto) -> str:
    return f"{node.op_type} {node.name!r}" if node.name else node.op_type
