"""Tells `lowering.py` what defines a node: a rule, a function of the model, or the function body in ONNX's schema."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from satura.errors import FileFormatError, UnsupportedError
from satura.frontends.onnx import (  # noqa: F401 (importing them fills RULES)
    compaction_rules,
    contrib,
    control_rules,
    indexing_rules,
    layer_rules,
    movement_rules,
    pointwise_rules,
    quantised_rules,
    random_rules,
    recurrent_rules,
    reduction_rules,
    resize_rules,
    sampling_rules,
    sequence_rules,
    window_rules,
)
from satura.frontends.onnx.blockers import Blocker, Blockers
from satura.frontends.onnx.element_types import Coded
from satura.frontends.onnx.model import Model, all_nodes
from satura.frontends.onnx.table import NEWEST_OPSET, RULES, Rule, Value
from satura.ir.dtypes import Array, numpy_dtype
from satura.ir.graph.layers import printable
from satura.ir.graph.nodes import Node

Opsets = Mapping[str, int]

_LACKING = "Satura has no lowering for it"


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in owner.opset_import}


def schema_of(node: onnx.NodeProto, opsets: Opsets) -> OpSchema | None:
    domain = domain_of(node.domain)
    return _schema(node.op_type, opsets[domain], domain) if domain in opsets else None


def rule_for(node: onnx.NodeProto, schema: OpSchema | None) -> Rule | None:
    if schema is None:
        return RULES.get(f"{node.domain or 'ai.onnx'}.{node.op_type}")
    return RULES.get(schema.name) if not schema.domain and schema.since_version <= NEWEST_OPSET else None


def op_of(node: onnx.NodeProto) -> str:
    return printable(f"{node.domain}.{node.op_type}" if domain_of(node.domain) else str(node.op_type))


def lacking_ops(model: Model) -> Blockers:
    """The nodes that have no lowering, or that hold or call one that has none. It needs no shapes."""
    opsets, newest = opsets_of(model.proto), onnx.defs.onnx_opset_version()
    for own in (opsets, *map(opsets_of, model.functions.values())):
        if (version := own.get("", 0)) > newest:
            raise UnsupportedError(f"the model has opset {version}, and the installed onnx knows up to {newest}")
    found = {
        at: [
            Blocker(f"{op_of(x)}: {why}", x.name)
            for x, own in reached(model, node, opsets)
            if (why := why_lacking(x, own))
        ]
        for at, node in enumerate(model.proto.graph.node)
    }
    return {at: blockers for at, blockers in found.items() if blockers}


def reached(model: Model, root: onnx.NodeProto, opsets: Opsets) -> Iterator[tuple[onnx.NodeProto, Opsets]]:
    """The node and those of its subgraphs, with a function's nodes in place of its first call."""
    pending, seen = [([root], opsets)], set[int]()
    for nodes, own in pending:
        for node in all_nodes(nodes):
            if (function := model.function_for(node)) is None:
                yield node, own
            elif id(function) not in seen:
                seen.add(id(function))
                pending.append((list(function.node), {**own, **opsets_of(function)}))


def why_lacking(node: onnx.NodeProto, opsets: Opsets) -> str:
    schema = schema_of(node, opsets)
    if rule_for(node, schema) or (schema and _has_body(schema)):
        return ""
    return _LACKING if schema or domain_of(node.domain) else "it is unknown in the model's opsets"


def check_node(node: onnx.NodeProto, schema: OpSchema) -> None:
    """Check the node's numbers of inputs and outputs, and the names and types of its attributes."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {node.domain: schema.since_version}
    # The checker would look into a subgraph without its scope, and for external data without its folder.
    if not any(attribute.type in (attribute.GRAPH, attribute.TENSOR) for attribute in node.attribute):
        try:
            onnx.checker.check_node(node, context)
        except onnx.checker.ValidationError as error:
            raise FileFormatError(str(error).splitlines()[0]) from error


def body_of(schema: Any, node: onnx.NodeProto, inputs: Sequence[Value]) -> onnx.FunctionProto:
    """An op in terms of others, as ONNX defines it."""
    if not _has_body(schema):
        raise UnsupportedError(_LACKING)
    if schema.has_function:
        text = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    else:
        version = max(schema.context_dependent_function_opset_versions)
        types = [type_of(value).SerializeToString() for value in inputs]
        text = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(text)
    if not body.node:
        raise UnsupportedError("ONNX gives no definition for these inputs and attributes")
    return body


def bind_attributes(function: onnx.FunctionProto, given: Iterable[onnx.AttributeProto]) -> onnx.FunctionProto:
    """A copy in which references to the caller's attributes are filled in. Later ones in `given` win."""
    values = {attribute.name: attribute for attribute in (*function.attribute_proto, *given)}
    bound = onnx.FunctionProto()
    bound.CopyFrom(function)
    for node in list(all_nodes(bound.node)):
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            if (value := values.get(attribute.ref_attr_name)) is None:
                node.attribute.remove(attribute)
            else:
                name = attribute.name
                attribute.CopyFrom(value)
                attribute.name = name
    return bound


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


@cache
def _schema(name: str, version: int, domain: str) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(name, version, domain)
    except (onnx.defs.SchemaError, TypeError):  # A name that is not text, or a huge version, gives TypeError.
        return None


def _has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def type_of(value: Value | Array) -> onnx.TypeProto:
    match value:
        case np.ndarray():
            return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        case Node():
            shape = [size if isinstance(size, int) else repr(size) for size in value.shape]
            return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype.numpy), shape)
        case Coded(bits, coding):
            kind = type_of(bits)
            kind.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype(coding.name))
            return kind
        case (first, *_):
            element = type_of(first)
            element.tensor_type.ClearField("shape")
            return onnx.helper.make_sequence_type_proto(element)
    return onnx.TypeProto()
