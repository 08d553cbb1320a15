"""Which tensors are being trained, and so must not be frozen.

A tensor's count of writes does not tell: fused optimisers, updates through `.data` and BatchNorm's
running statistics all leave it as it was.
"""

import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
begun = False  # whether anything was ever marked


def mark(tensors: Iterable[torch.Tensor]) -> None:
    global begun  # noqa: PLW0603
    begun = True
    _storages.update(tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided)


def any_of(values: Iterable[Any]) -> bool:
    if not _storages:
        return False
    return any(
        isinstance(x, torch.Tensor) and x.layout is torch.strided and x.untyped_storage() in _storages for x in values
    )


@cache
def watch_optimisers() -> None:
    """From now on, mark whatever any optimiser steps."""

    def stepped(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        mark(weight for group in optimiser.param_groups for weight in group["params"])

    register_optimizer_step_post_hook(torch.compiler.disable(stepped))  # type: ignore[no-untyped-call]
