"""Reads and checks a path or a `ModelProto`, and gives `satura.onnx` a `Model`: its nodes, weights and input types."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx.external_data_helper import uses_external_data

from satura.errors import FileFormatError, UnsupportedError
from satura.frontends.onnx import external_data, limits
from satura.frontends.onnx.table import numpy_type
from satura.ir.dtypes import Array

Source = str | os.PathLike[str] | onnx.ModelProto
_LFS = b"version https://git-lfs."


@dataclass(frozen=True)
class InputType:
    """The type that the model declares for one of its inputs."""

    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None  # A size that may vary has a name, or "". None leaves the rank open too.
    sequence: bool = False
    optional: bool = False

    @property
    def is_concrete(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def allows(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(not isinstance(own, int) or own == size for own, size in pairs)

    def __str__(self) -> str:
        shape = "" if self.shape is None else ["?" if size == "" else size for size in self.shape]
        return f"{self.dtype.name}{shape}"


@dataclass(frozen=True)
class Model:
    proto: onnx.ModelProto  # without the main graph's initializers
    weights: Mapping[str, Array]
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]  # by domain, name and overload
    inputs: Mapping[str, InputType]  # They are in order. An input that is also a weight has the weight as its default.
    path: Path | None  # The file that it was read from, which locates its external data.

    @property
    def required(self) -> list[str]:
        return [name for name in self.inputs if name not in self.weights]

    @property
    def outputs(self) -> list[str]:
        return [output.name for output in self.proto.graph.output]

    def function_for(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self.functions.get((node.domain, node.op_type, node.overload))


def read(source: Source) -> Model:
    if isinstance(source, onnx.ModelProto):
        title, path, proto = "the model", None, source
    else:
        title, path = os.fspath(source), Path(source).absolute()
        try:
            proto = onnx.load(source, format="protobuf", load_external_data=False)
        except DecodeError as error:
            with path.open("rb") as file:
                if file.read(len(_LFS)) == _LFS:
                    raise FileFormatError(f"{title} is a Git LFS pointer, not the model: run `git lfs pull`") from None
            raise FileFormatError(f"{title} is truncated or damaged, or is not an ONNX model: {error}") from error
    # A file that is cut between two fields still parses. The opsets come after the graph.
    if not proto.graph.output or not proto.opset_import:
        lacking = "opset" if proto.graph.output else "graph with outputs"
        raise FileFormatError(f"{title} is truncated or damaged, or is not an ONNX model: it has no {lacking}")
    limits.check_ops(sum(1 for body in (proto.graph, *proto.functions) for _ in all_nodes(body.node)))
    graph = proto.graph
    weights = initializers(graph, path)
    inputs = {x.name: _input_type(x.name, x.type) for x in graph.input}
    bare = onnx.GraphProto(node=graph.node, input=graph.input, output=graph.output)
    kept = onnx.ModelProto(graph=bare, opset_import=proto.opset_import, functions=proto.functions)
    kept.ir_version = proto.ir_version
    return Model(kept, weights, {(x.domain, x.name, x.overload): x for x in kept.functions}, inputs, path)


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g.node)


def reads_of(node: onnx.NodeProto) -> list[str]:
    """The names that a node reads, with those that its subgraphs take from outside."""
    names = list(node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {x.name for x in (*graph.input, *graph.initializer)} | {name for x in graph.node for name in x.output}
        read = [*(name for x in graph.node for name in reads_of(x)), *(x.name for x in graph.output)]
        names += [name for name in read if name not in own]
    return list(dict.fromkeys(filter(None, names)))


def initializers(graph: onnx.GraphProto, path: Path | None) -> dict[str, Array]:
    if graph.sparse_initializer:
        name = graph.sparse_initializer[0].values.name
        raise UnsupportedError(f"sparse tensors, such as {name!r}, are not supported")
    return {tensor.name: array_of(tensor, path) for tensor in graph.initializer}


def array_of(tensor: onnx.TensorProto, path: Path | None) -> Array:
    """The tensor's data, which may be external. `path` is the model's file."""
    subject, folder = f"tensor {tensor.name!r}", ""
    try:
        if uses_external_data(tensor):
            location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
            subject = f"the external data {location!r} of {subject}"
            tensor, folder = _resolve_links(tensor, location, path)
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {list(tensor.dims)}")
        return onnx.numpy_helper.to_array(tensor, folder)
    except (onnx.checker.ValidationError, ValueError, TypeError, KeyError, OSError, RuntimeError) as error:
        raise FileFormatError(f"cannot read {subject}: {error}") from error


def _resolve_links(tensor: onnx.TensorProto, location: str, path: Path | None) -> tuple[onnx.TensorProto, str]:
    """A copy that names its data's real file, and that file's folder, since ONNX's own reader follows no link."""
    if path is None:
        raise ValueError("it is not loaded: give the model's path, or load its data first")
    data = external_data.locate(path, location)
    located = onnx.TensorProto()
    located.CopyFrom(tensor)
    for entry in located.external_data:
        entry.value = data.name if entry.key == "location" else entry.value
    return located, str(data.parent)


def _input_type(name: str, kind: onnx.TypeProto) -> InputType:
    if optional := kind.HasField("optional_type"):
        kind = kind.optional_type.elem_type
    if sequence := kind.HasField("sequence_type"):
        kind = kind.sequence_type.elem_type
    try:
        if not kind.HasField("tensor_type"):
            raise UnsupportedError(f"{kind.WhichOneof('value') or 'an undeclared type'} is not supported")
        dtype = numpy_type(kind.tensor_type.elem_type)
    except UnsupportedError as error:
        raise UnsupportedError(f"input {name!r}: {error}") from None
    # For a size that may vary, some exporters write -1, and some write "?" for every one.
    dims = kind.tensor_type.shape.dim
    limits.check_rank(len(dims))
    shape = tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param.strip("?") for d in dims)
    limits.check_elements(prod(size for size in shape if isinstance(size, int)))
    return InputType(dtype, shape if kind.tensor_type.HasField("shape") else None, sequence, optional)
