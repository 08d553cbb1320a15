"""Checks and converts the arrays that compiled programs take and return: NumPy's, PyTorch's, or any with DLPack."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from satura.errors import DTypeError, ShapeError, UnsupportedError
from satura.frontends.tensor.named_sizes import with_names
from satura.ir.dtypes import Array, DType
from satura.ir.graph.nodes import Shape
from satura.ir.graph.specialise import shape_at, solve
from satura.ir.steps import Steps
from satura.plan.plan import Plan, why_unserved

_DLPACK_CPU = 1


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) or hasattr(value, "__dlpack__")


def _is_torch(value: Any) -> bool:
    """PyTorch is not imported for this: if it is not loaded, nothing can be one of its tensors."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(value: Any, position: int) -> Array:
    """The same memory, as a NumPy array."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not is_array(value):
        raise DTypeError(f"input {position} must be a NumPy or DLPack array, not {type(value).__name__}")
    if not (value.is_cpu if _is_torch(value) else value.__dlpack_device__()[0] == _DLPACK_CPU):
        raise UnsupportedError(f"input {position} is not on the CPU, and this program takes only arrays that are")
    try:
        if not _is_torch(value):
            return _from_dlpack(value)
        torch = sys.modules["torch"]
        if value.requires_grad or value.is_neg():
            value = value.detach().resolve_neg()
        if value.dtype is torch.bfloat16:  # NumPy's DLPack does not know it.
            return np.from_dlpack(value.view(torch.int16)).view(DType.bfloat16.numpy)
        return np.from_dlpack(value)
    except (BufferError, RuntimeError) as error:
        raise DTypeError(f"input {position} cannot be read as an array: {error}") from error


def _from_dlpack(value: Any) -> Array:
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        if str(getattr(value, "dtype", "")) != "bfloat16":
            raise
        return np.asarray(value)  # JAX has the same bfloat16 as Satura.


def check(array: Array, position: int, shape: Shape, dtype: np.dtype[Any]) -> None:
    if array.shape != shape:
        raise ShapeError(f"input {position} has shape {array.shape}, but the program was compiled for {shape}")
    if array.dtype != dtype and array.dtype.name != dtype.name:  # The byte order may differ.
        raise DTypeError(f"input {position} has dtype {array.dtype}, but the program was compiled for {dtype}")


def sizes_of(plan: Plan | Steps, shapes: Sequence[Shape], given: Sequence[Shape], names: Sequence[str]) -> list[int]:
    """The values of a plan's symbols for inputs of the given shapes, which it must serve. `names` are the symbols'."""
    sizes = solve(shapes, given)
    for position, (shape, found) in enumerate(zip(shapes, given, strict=True)):
        if (expected := shape_at(shape, sizes)) != found:
            wanted = with_names(str(shape), names)
            wanted += f", which is {expected} here" if shape != expected and len(shape) == len(found) else ""
            raise ShapeError(f"input {position} has shape {found}, but the program was compiled for {wanted}")
    if why := why_unserved(plan, sizes):
        raise ShapeError(f"the program was not compiled for these sizes: {with_names(why, names)}")
    return sizes


def check_count(given: int, compiled: int) -> None:
    if given != compiled:
        raise ShapeError(f"the program was compiled for {compiled} inputs, but was given {given}")


def by_name(
    order: Sequence[str], known: Collection[str], inputs: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Any]:
    """Inputs that were given by position, by keyword, or in one dict. `known` has every name that is allowed."""
    if len(inputs) == 1 and isinstance(inputs[0], Mapping):
        return by_name(order, known, (), {**inputs[0], **named})
    if len(inputs) > len(order):
        raise ShapeError(f"the model takes {len(order)} inputs, {list(order)}, but was given {len(inputs)}")
    given = dict(zip(order, inputs, strict=False))
    for name in named:
        if name in given or name not in known:
            fault = "was given twice" if name in given else f"is not one of the model's, which are {list(order)}"
            raise ShapeError(f"input {name!r} {fault}")
    return {**given, **named}


def in_order(names: Sequence[str], inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """The inputs in the order of `names`, however they were given. None may be missing."""
    if not names:
        raise ShapeError(f"the program takes its inputs by position, and was given {list(named)} by name")
    given = by_name(names, names, inputs, named)
    if missing := [name for name in names if name not in given]:
        raise ShapeError(f"the model was not given its inputs {missing}")
    return tuple(given[name] for name in names)


def dense(array: Array, dtype: np.dtype[Any]) -> Array:
    """Row-major, aligned and in this machine's byte order. Copied only if need be."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned and array.dtype == dtype else array.astype(dtype, order="C")


def to_torch(array: Array) -> Any:
    """Like `torch.from_numpy`, but it knows bfloat16. The tensor cannot be resized, so results do not use it."""
    torch = sys.modules["torch"]
    if array.dtype.type.__name__ == "bfloat16":  # By name, so that other types need no ml_dtypes.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@cache
def _torch_converter() -> Callable[[Array], Any]:
    convert: Callable[[Array], Any] = import_module("satura.torch.results").adopted
    return convert


def converter_like(value: Any) -> Callable[[Array], Any]:
    """A function from NumPy to the kind of array that `value` is, or to NumPy if that has no array API namespace."""
    if _is_torch(value):
        return _torch_converter()
    if isinstance(value, np.ndarray | np.generic) or not hasattr(value, "__array_namespace__"):
        return np.asarray
    namespace = value.__array_namespace__()

    def convert(array: Array) -> Any:
        try:
            return namespace.from_dlpack(array)
        except (BufferError, RuntimeError):  # NumPy exports no bfloat16, and JAX takes no view that has gaps.
            return namespace.asarray(array, device=value.device)

    return convert
