"""Satura: a tensor compiler that finds its kernels by search. This module exports the public names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from satura import moved  # noqa: F401

if TYPE_CHECKING:
    from satura.api import compile
    from satura.compiler.predefined import register_op
    from satura.compiler.saved import load
    from satura.frontends.tensor.tensor import Tensor
    from satura.llm.language_model import LanguageModel
    from satura.profiling.measure import profile

__version__ = "0.1.0"
__all__ = ["LanguageModel", "Tensor", "__version__", "compile", "load", "profile", "register_op"]

_HOMES = {
    "compile": "satura.api",
    "Tensor": "satura.frontends.tensor.tensor",
    "LanguageModel": "satura.llm.language_model",
    "load": "satura.compiler.saved",
    "profile": "satura.profiling.measure",
    "register_op": "satura.compiler.predefined",
}
_EXTRAS = ("jax", "onnx")  # Each is a module here, an extra, and the package that the extra installs.


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that a process which needs one part of the package starts quickly.
    if name in _EXTRAS:
        try:
            import_module(name)
        except ModuleNotFoundError as error:
            message = f"satura.{name} needs the package {name}: pip install 'satura[{name}]'"
            raise ModuleNotFoundError(message, name=name) from error
        return import_module(f"satura.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'satura' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
