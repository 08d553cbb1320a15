"""Decomposes the `_foreach_` ops of optimisers into the plain op on each member of their lists, for `lowering.py`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

_PREFIX = "aten::_foreach_"
# The plain op is the function of the same name in `torch`, but for these, where that differs or does not exist.
_PLAIN: dict[str, Callable[..., Any]] = {
    "addcmul": lambda x, y, z, value=1: torch.addcmul(x, y, z, value=value),
    "addcdiv": lambda x, y, z, value=1: torch.addcdiv(x, y, z, value=value),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": torch.linalg.vector_norm,
    "copy": torch.ops.aten.copy,
    "zero": torch.zeros_like,
}


def foreach_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """A decomposition of `op`, or None if it is not a `_foreach_` op that has one."""
    name = op._schema.name.removeprefix(_PREFIX)
    # These two overloads take one tensor with a number for each member, which is not to be broadcast.
    if name == op._schema.name or op._name in (f"{_PREFIX}addcmul.Tensor", f"{_PREFIX}addcdiv.Tensor"):
        return None
    plain = _PLAIN.get(name) or getattr(torch, name, None)
    return plain and partial(_mapped, plain)


def _mapped(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Any]:
    count = next(len(arg) for arg in args if isinstance(arg, list))
    return [plain(*(arg[n] if isinstance(arg, list) else arg for arg in args), **kwargs) for n in range(count)]
