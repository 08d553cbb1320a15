"""Finds the original of a compiled program, and measures how far their results are apart."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np

from satura.compiler import arrays
from satura.errors import ShapeError
from satura.ir.dtypes import Array

Call = Callable[..., Any]


def original_of(
    fast: Call, inputs: Sequence[Any], named: Mapping[str, Any], under_dynamo: bool
) -> tuple[str, Callable[[], Call]] | None:
    """The name of what runs the original, and a function that gives the original as a function of the inputs."""
    if _is(fast, "satura.onnx.compiled", "CompiledModel"):
        return "ONNX Runtime", lambda: _prepared(fast.original(inputs, named))  # type: ignore[attr-defined]
    if _is(fast, "satura.torch.export", "CompiledModule"):
        return "eager PyTorch", lambda: _prepared(fast.original(inputs))  # type: ignore[attr-defined]
    if under_dynamo:
        return "eager PyTorch", lambda: partial(_uncompiled, fast)
    return None


def _is(value: Any, module: str, name: str) -> bool:
    """The module is not imported for this, since its framework may be absent."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _prepared(call: Callable[[], Any]) -> Call:
    return lambda *_, **__: call()


def _uncompiled(fast: Call, /, *inputs: Any, **named: Any) -> Any:
    with sys.modules["torch"].compiler.set_stance("force_eager"):
        return fast(*inputs, **named)


def numbers_in(result: Any) -> Iterator[Array]:
    """A copy of each array and number in a result, which may share its memory with state that is put back."""
    if isinstance(result, Mapping):
        result = list(result.values())
    elif is_dataclass(result) and not isinstance(result, type):
        result = [getattr(result, field.name) for field in fields(result)]
    if isinstance(result, list | tuple):
        for part in result:
            yield from numbers_in(part)
    elif isinstance(result, int | float):
        yield np.array(result)
    elif arrays.is_array(result):
        on_host = result.detach().cpu().to_dense().resolve_conj() if hasattr(result, "to_dense") else result
        yield arrays.to_numpy(on_host, 0).copy()


def errors(found: Sequence[Array], wanted: Sequence[Array]) -> tuple[float, float] | tuple[None, None]:
    """The largest `norm(found - wanted) / norm(wanted)` of any result, and the largest difference of any element."""
    if [x.shape for x in found] != [x.shape for x in wanted]:
        raise ShapeError(f"its results have the shapes {[x.shape for x in wanted]}, not {[x.shape for x in found]}")
    pairs = [_error(x, y) for x, y in zip(found, wanted, strict=True)]
    return (max(x for x, _ in pairs), max(x for _, x in pairs)) if pairs else (None, None)


def _error(found: Array, wanted: Array) -> tuple[float, float]:
    """A NaN or an infinity is no error where both have it, and an infinite one elsewhere."""
    x, y = (z.astype(np.complex128 if z.dtype.kind == "c" else np.float64).reshape(-1) for z in (found, wanted))
    differs = (x != y) & ~(np.isnan(x) & np.isnan(y))
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(x[differs] - y[differs]), nan=np.inf, posinf=np.inf)
        relative = np.linalg.norm(gaps) / np.linalg.norm(y[np.isfinite(y)]) if gaps.size else 0
    return float(relative), float(gaps.max(initial=0))
