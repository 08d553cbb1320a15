"""Runs a model in ONNX Runtime: whole, to compare its time and its results with Satura's, or a part of it."""

import os
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import onnx

from satura.errors import ShapeError, UnsupportedError, first_line
from satura.frontends.onnx.lowering import Feeds
from satura.frontends.onnx.model import Model
from satura.ir.dtypes import Array

_ONLY_FATAL = 4  # Its errors are raised too, so it need not log them.
_LARGE = 1 << 20


def is_installed() -> bool:
    return find_spec("onnxruntime") is not None


def _runtime() -> Any:
    """Satura starts it unasked, so it is not to send telemetry unless the user has said so."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_module("onnxruntime")


@cache
def known_ops() -> dict[tuple[str, str], int]:
    """The first opset of each op that it has, by domain and name."""
    schemas = _runtime().capi.onnxruntime_pybind11_state.get_all_operator_schema()
    return {(x.domain, x.name): x.since_version for x in sorted(schemas, key=lambda x: -x.since_version)}


def session_of(model: Model) -> Callable[[Feeds], list[Any]]:
    if not is_installed():
        raise UnsupportedError("the package onnxruntime is not installed")
    runtime, proto = _runtime(), onnx.ModelProto()
    proto.CopyFrom(model.proto)
    proto.graph.name = "model"
    # A proto holds at most 2 GB, so the large weights go beside it.
    large = {name: x for name, x in model.weights.items() if x.nbytes > _LARGE and x.dtype.isbuiltin == 1}
    for name, x in model.weights.items():
        proto.graph.initializer.append(
            _placeholder(name, x) if name in large else onnx.numpy_helper.from_array(x, name)
        )
    options, values = runtime.SessionOptions(), list(map(runtime.OrtValue.ortvalue_from_numpy, large.values()))
    options.add_external_initializers(list(large), values)
    options.log_severity_level = _ONLY_FATAL
    # Its threads would go on spinning after a call, on the cores where Satura runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        session = runtime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no base class.
        raise UnsupportedError(f"ONNX Runtime cannot load it: {first_line(error)}") from error

    def run(feeds: Feeds) -> list[Any]:
        given = {name: list(x) if isinstance(x, tuple) else x for name, x in feeds.items() if x is not None}
        try:
            return session.run(None, given)  # type: ignore[no-any-return]
        except Exception as error:
            raise ShapeError(f"ONNX Runtime cannot run it on these inputs: {first_line(error)}") from error

    return run


def _placeholder(name: str, x: Array) -> onnx.TensorProto:
    tensor = onnx.TensorProto(name=name, dims=x.shape, data_type=onnx.helper.np_dtype_to_tensor_dtype(x.dtype))
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value="unused")
    return tensor


def in_onnxruntime(model: Model, feeds: Feeds) -> Callable[[], Any]:
    return partial(session_of(model), feeds)
