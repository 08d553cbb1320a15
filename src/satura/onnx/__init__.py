"""The way in for ONNX models: `CompiledModel`, which `satura.compile` returns, and ONNX's `Backend` interface."""

from satura.onnx.backend import Backend
from satura.onnx.compiled import CompiledModel

__all__ = ["Backend", "CompiledModel"]
