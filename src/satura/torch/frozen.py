"""Tells when frozen weights have changed, without getting in the way of whatever changes them."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from math import prod
from operator import attrgetter

import torch

_SAMPLE_BYTES = 64
_version = attrgetter("_version")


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
        # A write through `data` or NumPy is not counted, but one that loads a whole tensor shows in any part of it.
        self._windows = [_window(tensor) for tensor in tensors if tensor.is_cpu and tensor.numel()]
        self._sample = b"".join(self._windows)

    def holds_for(self, tensors: Sequence[torch.Tensor]) -> bool:
        if (ids := list(map(id, tensors))) != self._ids:
            if any(x.untyped_storage() is not storage() for x, storage in zip(tensors, self._storages, strict=True)):
                return False
            self._ids = ids
        try:
            return list(map(_version, tensors)) == self._versions and b"".join(self._windows) == self._sample
        except RuntimeError:  # An inference tensor has no version, so it is bound anew each time.
            return False

    def is_outdated_by(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether it is of these very tensors, or of a storage that has moved, as by `share_memory_` or `resize_`."""
        if list(map(id, tensors)) == self._ids:
            return True
        pairs = zip((storage() for storage in self._storages), self._starts, strict=True)
        return any(storage is None or storage.data_ptr() != start for storage, start in pairs)


def _window(tensor: torch.Tensor) -> memoryview:
    """A few bytes from the middle, since the first row of an embedding is often all zeros."""
    dense = tensor.is_contiguous() or prod(tensor.shape) == 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    span = tensor.nbytes if dense else tensor.itemsize
    count = min(span, _SAMPLE_BYTES)
    return memoryview((ctypes.c_char * count).from_address(tensor.data_ptr() + (span - count) // 2))
