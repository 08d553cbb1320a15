"""Runs a model in ONNX Runtime, so that a profile can show its time and its results beside Satura's."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import onnx

from satura.errors import UnsupportedError
from satura.frontends.onnx.lowering import Feeds
from satura.frontends.onnx.model import Model

_ONLY_FATAL = 4  # Its errors are raised too, so it need not log them.


def in_onnxruntime(model: Model, feeds: Feeds) -> Callable[[], Any]:
    if not find_spec("onnxruntime"):
        raise UnsupportedError("the package onnxruntime is not installed")
    runtime, proto = import_module("onnxruntime"), onnx.ModelProto()
    proto.CopyFrom(model.proto)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in model.weights.items())
    options = runtime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL
    # Its threads would go on spinning after a call, on the cores where Satura is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    given = {name: list(x) if isinstance(x, tuple) else x for name, x in feeds.items() if x is not None}
    return lambda: session.run(None, given)
