"""Tells `lowering.py` what defines a node: a rule, a function of the model, or the function body in ONNX's schema."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import onnx
from onnx.defs import OpSchema

from satura.errors import FileFormatError, UnsupportedError
from satura.frontends.onnx import (  # noqa: F401 (importing them fills RULES)
    compaction_rules,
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
from satura.frontends.onnx.element_types import Coded
from satura.frontends.onnx.model import Model, all_nodes
from satura.frontends.onnx.table import NEWEST_OPSET, RULES, Rule, Value
from satura.ir.dtypes import numpy_dtype
from satura.ir.graph.nodes import Node

Opsets = Mapping[str, int]


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def schema_of(node: onnx.NodeProto, opsets: Opsets) -> OpSchema | None:
    domain = _domain(node.domain)
    return _schema(node.op_type, opsets[domain], domain) if domain in opsets else None


def rule_for(schema: OpSchema) -> Rule | None:
    return RULES.get(schema.name) if not schema.domain and schema.since_version <= NEWEST_OPSET else None


def check_ops(model: Model) -> None:
    """Refuse a model that has ops with no lowering, and name them all at once. It needs no shapes."""
    proto, lacking = model.proto, set()
    for owner, nodes in [(proto, proto.graph.node), *((function, function.node) for function in proto.functions)]:
        opsets, newest = opsets_of(owner), onnx.defs.onnx_opset_version()
        if opsets.get("", 0) > newest:
            raise UnsupportedError(f"the model has opset {opsets['']}, and the installed onnx knows up to {newest}")
        for node in all_nodes(nodes):
            schema = schema_of(node, opsets)
            if not model.function_for(node) and not (schema and (rule_for(schema) or _has_body(schema))):
                name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
                lacking.add(f"{name!r}" + ("" if schema else " (unknown in the model's opsets)"))
    if lacking:
        raise UnsupportedError(f"the model has ops that are not supported: {', '.join(sorted(lacking))}")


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
        raise UnsupportedError("it is not supported")
    if schema.has_function:
        text = schema.get_function_with_opset_version(max(schema.function_opset_versions))
    else:
        version = max(schema.context_dependent_function_opset_versions)
        types = [_type_of(value).SerializeToString() for value in inputs]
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


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


@cache
def _schema(name: str, version: int, domain: str) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(name, version, domain)
    except (onnx.defs.SchemaError, TypeError):  # A name that is not text, or a huge version, gives TypeError.
        return None


def _has_body(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def _type_of(value: Value) -> onnx.TypeProto:
    match value:
        case Node():
            shape = [size if isinstance(size, int) else repr(size) for size in value.shape]
            return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype.numpy), shape)
        case Coded(bits, coding):
            kind = _type_of(bits)
            kind.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(numpy_dtype(coding.name))
            return kind
        case (first, *_):
            element = _type_of(first)
            element.tensor_type.ClearField("shape")
            return onnx.helper.make_sequence_type_proto(element)
    return onnx.TypeProto()
