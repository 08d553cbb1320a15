"""Tells whether weights may stay frozen: `AtenRunner` asks if they are being trained, and `CompiledPiece` if they
have changed since it packed them. Neither check gets in the way of whatever changes them.
"""

import ctypes
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_SAMPLE_BYTES = 64
_version = attrgetter("_version")
_trained: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
training_seen = False  # Whether anything was ever marked as trained.


def mark_trained(tensors: Iterable[torch.Tensor]) -> None:
    """Never freeze these. Fused optimisers, `.data` updates and BatchNorm's statistics escape the version counter."""
    global training_seen  # noqa: PLW0603
    training_seen = True
    _trained.update(tensor.untyped_storage() for tensor in tensors if tensor.layout is torch.strided)


def any_trained(values: Iterable[Any]) -> bool:
    strided = (x for x in values if isinstance(x, torch.Tensor) and x.layout is torch.strided)
    return bool(_trained) and any(x.untyped_storage() in _trained for x in strided)


@cache
def watch_optimisers() -> None:
    """From now on, mark whatever any optimiser steps."""

    def stepped(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        mark_trained(weight for group in optimiser.param_groups for weight in group["params"])

    register_optimizer_step_post_hook(torch.compiler.disable(stepped))  # type: ignore[no-untyped-call]


class Snapshot:
    """The state of some tensors, to compare with that of tensors at the same addresses later on.

    It holds neither the tensors nor their memory. Even a weak reference to a tensor would stop `swap_tensors`, so it
    watches their storages, and calls `ended` when one of those is freed.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], ended: Callable[[], object]) -> None:
        self._ids = list(map(id, tensors))
        self._storages = [weakref.ref(tensor.untyped_storage(), lambda _: ended()) for tensor in tensors]
        self._starts = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        self._versions = None if any(tensor.is_inference() for tensor in tensors) else list(map(_version, tensors))
        # A write through `.data` or NumPy keeps the version, but if it loads a whole tensor, any sample shows it.
        self._windows = [_window(tensor) for tensor in tensors if tensor.is_cpu and tensor.numel()]
        self._sample = b"".join(self._windows)

    def holds_for(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether `tensors` have the same storages, versions and sampled bytes."""
        if (ids := list(map(id, tensors))) != self._ids:
            if any(x.untyped_storage() is not storage() for x, storage in zip(tensors, self._storages, strict=True)):
                return False
            self._ids = ids
        try:
            return list(map(_version, tensors)) == self._versions and b"".join(self._windows) == self._sample
        except RuntimeError:  # An inference tensor has no version, so it is bound anew each time.
            return False

    def is_outdated_by(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether it can be dropped: it was taken of `tensors`, or `share_memory_` or `resize_` has moved a storage."""
        if list(map(id, tensors)) == self._ids:
            return True
        pairs = zip((storage() for storage in self._storages), self._starts, strict=True)
        return any(storage is None or storage.data_ptr() != start for storage, start in pairs)


def _window(tensor: torch.Tensor) -> memoryview:
    """A few bytes from the middle, since the first row of an embedding is often all zeros."""
    reach = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    span = tensor.nbytes if reach == tensor.numel() else tensor.itemsize
    count = min(span, _SAMPLE_BYTES)
    return memoryview((ctypes.c_char * count).from_address(tensor.data_ptr() + (span - count) // 2))
