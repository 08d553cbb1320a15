"""Lowers a `Model` to a graph, for inputs of given shapes. `symbolic_dims.py` and `satura.onnx` call it.

Functions are expanded. Loops stay loops, and branches that are known while compiling are chosen.
"""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import onnx

from satura.errors import FileFormatError, SaturaError, ShapeError, UnsupportedError
from satura.frontends.onnx import coded_rules, definitions, limits
from satura.frontends.onnx.blockers import BlockedError, Blocker, Lacking, inferred_types
from satura.frontends.onnx.constant_folding import ConstantFolder
from satura.frontends.onnx.element_types import CODINGS, Coded, dtype_of, held, outer_name, typed
from satura.frontends.onnx.model import Model, array_of, initializers
from satura.frontends.onnx.precision import keep_precision
from satura.frontends.onnx.table import Op, Rule, Value, numpy_type, parameter_for
from satura.ir.dtypes import Array, numpy_dtype
from satura.ir.graph.decided import Decisions
from satura.ir.graph.layers import label, printable
from satura.ir.graph.nodes import Graph, Layers, Node, Shape
from satura.ir.sizes import Symbolic, hint

T = TypeVar("T")
Feeds = Mapping[str, Array | tuple[Array, ...] | None]
Named = Value | Array | Lacking
Nesting = tuple[int | slice | None, ...]  # where each tensor, sequence or empty optional lies in a flat list

_STANDARD_OPSET = 21  # in which ONNX Runtime's own ops are written


@dataclass(frozen=True)
class Lowered:
    graph: Graph  # Its inputs are the arrays that were fed, and then frozen ones.
    arrays: list[Array]  # the value of each of the graph's inputs
    static: dict[int, str]  # The graph is right only for the values of these inputs, by position and name.
    results: Nesting  # how the graph's outputs make up the model's
    # For each array that was fed and each output, NumPy's name for its type if the graph only holds its bits.
    outer_inputs: tuple[str, ...]
    outer_outputs: tuple[str, ...]
    names: tuple[str, ...] = ()  # the name of each symbol, by number
    unread: frozenset[int] = frozenset()  # the inputs of which no node reads even the shape
    draws: bool = False  # One more input, which is not frozen, has the random generator's state.

    def results_of(self, outputs: Sequence[Array]) -> tuple[Any, ...]:
        """The model's results, given those of the graph."""
        pairs = zip(outputs, self.outer_outputs, strict=False)
        return unflatten([x.view(numpy_dtype(outer)) if outer else x for x, outer in pairs], self.results)


def lower(
    model: Model,
    feeds: Feeds,
    shapes_only: bool = False,
    shapes: Mapping[str, Shape] | None = None,
    decisions: Decisions | None = None,
    by_value: bool = False,
) -> Lowered:
    """With `shapes_only` the feeds' values are not read, and NeedsValuesError is raised where they are needed.

    `shapes` has symbolic shapes to use in place of the feeds' own. The caller collects the guards. With `by_value`, a
    size that follows from small inputs is taken from their values in `feeds`.
    """
    constants, decisions = ConstantFolder(shapes_only, by_value), decisions or Decisions()
    values: dict[str, Named] = dict(model.weights)
    for name, fed in feeds.items():
        try:
            values[name] = _argument(constants, name, fed, (shapes or {}).get(name))
        except UnsupportedError as error:
            values[name] = Lacking(f"input {name!r}: {error}")
    outer = tuple(map(outer_name, flatten(values[name] for name in feeds)[0]))
    scope = _Scope(ChainMap(values), definitions.opsets_of(model.proto), 0)
    lowering = _Lowering(model, constants, decisions)
    with decisions.attempt():
        outputs, nesting = flatten(lowering.nodes(model.proto.graph.node, model.outputs, scope))
    for value in (x for x in map(values.get, feeds) if isinstance(x, Lacking)):  # No node has read it.
        raise UnsupportedError(value.cause)
    static = {position: constants.names[position] for position in sorted(constants.static)}
    graph = decisions.attached(Graph(tuple(constants.inputs), tuple(map(held, outputs)), layers=lowering.layers))
    graph, draws = keep_precision(graph, lowering.casts), constants.generator is not None
    unread = frozenset(at for at, name in enumerate(constants.names) if name not in lowering.names_read)
    return Lowered(graph, constants.arrays, static, nesting, outer, tuple(map(outer_name, outputs)), (), unread, draws)


def _argument(
    constants: ConstantFolder, name: str, fed: Array | tuple[Array, ...] | None, shape: Shape | None
) -> Value:
    if not isinstance(fed, tuple):
        return None if fed is None else typed(constants.argument(name, fed, shape or fed.shape), fed.dtype)
    if any(item.dtype.name in CODINGS for item in fed):
        raise UnsupportedError(f"sequences of {fed[0].dtype.name} are not supported")
    return tuple(constants.argument(name, item, item.shape) for item in fed)


def flatten(values: Iterable[T | tuple[T, ...] | None]) -> tuple[list[T], Nesting]:
    """The tensors in tensors, sequences and optionals, and the nesting from which `unflatten` restores those."""
    flat: list[T] = []
    nesting: list[int | slice | None] = []
    for value in values:
        if isinstance(value, tuple):
            nesting.append(slice(len(flat), len(flat) + len(value)))
            flat += value
        else:
            nesting.append(None if value is None else len(flat))
            flat += [] if value is None else [value]
    return flat, tuple(nesting)


def unflatten(flat: list[T], nesting: Nesting) -> tuple[T | list[T] | None, ...]:
    return tuple(None if at is None else flat[at] for at in nesting)


@dataclass(frozen=True)
class _Scope:
    values: ChainMap[str, Named]  # An initializer stays an array until it is read.
    opsets: definitions.Opsets
    depth: int
    caller: str = ""  # In a function's body, the name of the node that calls it.

    def tensors(self) -> list[Node]:
        return [x for x in map(held, flatten(self.values.values())[0]) if isinstance(x, Node)]


def _name_of(node: onnx.NodeProto, scope: _Scope) -> str:
    """A node that has no name goes by that of its caller, or else by its op and its first output."""
    if node.name:
        return f"{scope.caller}/{node.name}" if scope.caller else str(node.name)
    return scope.caller or f"{node.op_type}({next(filter(None, node.output), '')})"


def _within(node: onnx.NodeProto, error: SaturaError) -> SaturaError:
    title = f"{node.op_type} {node.name!r}" if node.name else node.op_type
    return (UnsupportedError if isinstance(error, BlockedError) else type(error))(f"{title}: {error}")


class _Lowering:
    def __init__(self, model: Model, constants: ConstantFolder, decisions: Decisions) -> None:
        self.model, self.constants, self.decisions = model, constants, decisions
        self.ops = 0
        self.turns: list[Node] = []
        self.serials = itertools.count()
        self.casts: set[Node] = set()
        self.layers: Layers = {}
        self.names_read: set[str] = set()

    def nodes(self, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], scope: _Scope) -> list[Value]:
        limits.check_depth(scope.depth)
        self.count_ops(len(nodes))
        blockers: dict[int, list[Blocker]] = {}
        for at, node in enumerate(nodes):
            try:
                self.define(node, scope)
            except SaturaError as error:
                # An op's own definition is not the user's graph, and the stand-ins after a blocker need not fit.
                is_blocker = isinstance(error, UnsupportedError) and not scope.caller
                if isinstance(error, limits.LimitError) or not (is_blocker or blockers):
                    raise _within(node, error) from error.__cause__
                if isinstance(error, BlockedError):
                    blockers[at] = [x for found in error.blockers.values() for x in found]
                elif is_blocker:
                    blockers[at] = [Blocker(f"{definitions.op_of(node)}: {error}", node.name)]
                scope.values.update(self.stand_ins(node, scope))
        if blockers:
            raise BlockedError(blockers)
        return [self.read(name, scope) for name in outputs]

    def define(self, node: onnx.NodeProto, scope: _Scope) -> None:
        """Lower a node, and give its outputs their values."""
        if not self.model.function_for(node) and (why := definitions.why_lacking(node, scope.opsets)):
            raise UnsupportedError(why)
        try:
            inputs = [self.read(name, scope) if name else None for name in node.input]
            self.decisions.layer = printable(_name_of(node, scope))
            results = self.node(node, inputs, scope)
            for position, name in enumerate(node.output):
                if name and position >= len(results):
                    raise UnsupportedError(f"its output {position} is not supported")
                if name:
                    scope.values[name] = self.checked(results[position])
            made = flatten(scope.values[name] for name in node.output if name)[0]
            label(self.layers, map(held, made), _name_of(node, scope))
        except SaturaError:
            raise
        except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError) as error:
            # Ranks, lengths and values that break an op's contract surface in its rule, in many ways.
            raise ShapeError(f"it does not fit its inputs: {error}") from error

    def stand_ins(self, node: onnx.NodeProto, scope: _Scope) -> dict[str, Any]:
        """Values in place of the outputs of a node that failed, with which the blockers after it can be found."""
        given = {name: x for name in node.input if isinstance(x := scope.values.get(name), Node | Coded | np.ndarray)}
        types = {name: definitions.type_of(x) for name, x in given.items()}
        inferred = inferred_types(node, definitions.schema_of(node, scope.opsets), types)
        sizes = {repr(size): size for x in given.values() for size in held(x).shape}
        like = next((x for x in given.values() if isinstance(x, Node)), None)

        def stand_in(name: str) -> Value | Lacking:
            kind = inferred[name].tensor_type if name in inferred else onnx.TypeProto.Tensor()
            try:
                dtype = dtype_of(numpy_type(kind.elem_type)) if kind.elem_type else like and like.dtype
            except UnsupportedError as error:
                return Lacking(str(error))
            shape = tuple(x.dim_value or sizes.get(x.dim_param, 1) for x in kind.shape.dim)
            shape = like.shape if like and not kind.HasField("shape") else shape
            return self.constants.unknown(shape, dtype) if dtype else Lacking()

        return {name: stand_in(name) for name in node.output if name}

    def node(self, node: onnx.NodeProto, inputs: list[Value], scope: _Scope) -> list[Value]:
        if function := self.model.function_for(node):
            return self.call(function, node.attribute, inputs, replace(scope, caller=_name_of(node, scope)))
        attributes = list(node.attribute)
        if schema := definitions.schema_of(node, scope.opsets):
            definitions.check_node(node, schema)
            attributes[:0] = [x.default_value for x in schema.attributes.values() if x.default_value.type]
        if rule := definitions.rule_for(node, schema):
            wanted = max((position for position, name in enumerate(node.output, 1) if name), default=0)
            is_optional = not schema or schema.outputs[-1].option == schema.FormalParameterOption.Optional
            about = node.op_type, schema.since_version if schema else 1, wanted if is_optional else len(node.output)
            scoped = partial(self.subgraph, scope), self.count_ops, scope.tensors
            standard = partial(self.standard, scope, node)
            op = Op(*about, self.constants, self.casts, *scoped, standard, self.turns, next(self.serials))
            lower = partial(rule.lower, op) if "op" in rule.parameters else rule.lower
            given = self.keywords(attributes, rule)
            lower = partial(lower, **{name: x for name, x in given.items() if name in rule.parameters})
            if schema and coded_rules.applies(schema.name, inputs, given):
                result = coded_rules.apply(op, schema, lower, inputs, given)
            else:
                result = lower(*inputs)
            if result is not NotImplemented:
                return result if isinstance(result, list) else [result]
        body = definitions.body_of(schema, node, inputs)
        return self.call(body, attributes, inputs, replace(scope, caller=_name_of(node, scope)))

    def standard(
        self, scope: _Scope, caller: onnx.NodeProto, name: str, *inputs: Value, outputs: int = 1, **attributes: Any
    ) -> list[Value]:
        names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)], [f"y{at}" for at in range(outputs)]
        node = onnx.helper.make_node(name, *names, **attributes)
        inner = replace(scope, opsets={"": _STANDARD_OPSET}, caller=_name_of(caller, scope))
        return self.node(node, list(inputs), inner)[:outputs]

    def call(
        self, function: onnx.FunctionProto, given: Iterable[onnx.AttributeProto], inputs: list[Value], scope: _Scope
    ) -> list[Value]:
        body = definitions.bind_attributes(function, given)
        values: dict[str, Named] = dict.fromkeys(body.input) | dict(zip(body.input, inputs, strict=False))
        inner = _Scope(ChainMap(values), {**scope.opsets, **definitions.opsets_of(body)}, scope.depth + 1, scope.caller)
        # The body of an op defines only the optional outputs that its node asks for.
        defined = {*body.input, *(name for node in body.node for name in node.output)}
        values |= dict.fromkeys(set(body.output) - defined)
        return self.nodes(body.node, body.output, inner)

    def subgraph(self, scope: _Scope, graph: onnx.GraphProto, inputs: Sequence[Value]) -> list[Value]:
        if len(inputs) != len(graph.input):
            raise FileFormatError(f"its subgraph takes {len(graph.input)} inputs, and is given {len(inputs)}")
        weights = initializers(graph, self.model.path)
        values: dict[str, Named] = {name: self.constant(array) for name, array in weights.items()}
        values |= {x.name: value for x, value in zip(graph.input, inputs, strict=True)}
        inner = replace(scope, values=scope.values.new_child(values), depth=scope.depth + 1)
        return self.nodes(graph.node, [x.name for x in graph.output], inner)

    def read(self, name: str, scope: _Scope) -> Value:
        if name not in scope.values:
            raise FileFormatError(f"nothing defines {name!r} before it is read")
        self.names_read.add(name)
        if isinstance(value := scope.values[name], Lacking):
            raise UnsupportedError(value.cause) if value.cause else ShapeError(f"the type of {name!r} is unknown")
        return self.checked(self.constant(value, key=name)) if isinstance(value, np.ndarray) else value

    def constant(self, array: Array, key: str | None = None) -> Value:
        return typed(self.constants.add(array, key), array.dtype)

    def count_ops(self, ops: int) -> None:
        self.ops += int(ops)
        limits.check_ops(self.ops, things="ops or more once its functions and loops are unrolled")

    def checked(self, value: Value) -> Value:
        if isinstance(value, Coded):
            return Coded(held(self.checked(value.bits)), value.coding)
        if not isinstance(value, Node):
            return value
        if any(size < isinstance(size, Symbolic) for size in value.shape):  # Only a concrete size may be zero.
            raise ShapeError(f"a size is negative in {value.shape}")
        limits.check_rank(len(value.shape))
        limits.check_elements(hint(value.size))
        return self.constants.folded(value)

    def keywords(self, attributes: Iterable[onnx.AttributeProto], rule: Rule) -> dict[str, Any]:
        found = {}
        for attribute in attributes:
            if (name := parameter_for(attribute.name)) not in rule.parameters | rule.ignored:
                raise UnsupportedError(f"the attribute {attribute.name!r} is not supported")
            found[name] = self.attribute_value(onnx.helper.get_attribute_value(attribute))
        return found

    def attribute_value(self, value: Any) -> Any:
        match value:
            case bytes():
                return value.decode(errors="replace")
            case list():
                return list(map(self.attribute_value, value))
            case onnx.TensorProto():
                return self.constant(array_of(value, self.model.path))
        return value
