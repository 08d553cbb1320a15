"""ONNX."""

from satura.onnx.backend import Backend
from satura.onnx.compiled import CompiledModel

__all__ = ["Backend", "CompiledModel"]
