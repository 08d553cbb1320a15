"""Gives results as ordinary tensors, in PyTorch's own memory, for `CompiledPiece` and for `arrays.converter_like`.

A tensor on borrowed memory can never grow, and fresh pages can cost more than the kernel, so the memory is pooled.
"""

import ctypes
from functools import cache
from math import prod
from sys import getrefcount
from typing import Any
from weakref import getweakrefcount

import numpy as np
import torch
from torch._C import _storage_Use_Count

from satura.ir.dtypes import Array
from satura.runtime.locks import Lock
from satura.runtime.memory import POOL_BLOCKS, prefer_huge_pages

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # The shape and the strides of a tensor that has no gaps.

_LARGE = 128 << 10  # From this many bytes on, malloc may take new pages from the system.
_in_inference_mode = torch.is_inference_mode_enabled


class _Block:
    """A pooled storage. Its `template` tensor is never handed out: results are shallow copies of it."""

    def __init__(self, nbytes: int) -> None:
        self.storage, self.nbytes = torch.UntypedStorage(nbytes, device="cpu"), nbytes  # type: ignore[no-untyped-call]
        prefer_huge_pages(self.storage.data_ptr(), nbytes)
        self.handle = self.storage._cdata
        self.form: tuple[Layout, bool] | None = None  # The template's layout, and its inference mode.

    def arrange(self, dtype: torch.dtype, form: tuple[Layout, bool]) -> None:
        """Make the template. The storage must be unused, since this records the reference counts of an idle block."""
        self.template, self.form = torch.empty(0, dtype=dtype, device="cpu").set_(self.storage, 0, *form[0]), form
        self.idle = _storage_Use_Count(self.handle), getrefcount(self.storage)


class TensorPool:
    """The tensors for one output of a plan. Its size may vary from call to call."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._blocks: list[_Block] = []
        self._latest = 0  # The bytes that the newest block was made for.
        self._lock = Lock()

    def take(self, layout: Layout) -> torch.Tensor:
        """An uninitialised tensor whose storage nothing else refers to."""
        form = layout, _in_inference_mode()
        with self._lock.current:
            for block in self._blocks:
                if (_storage_Use_Count(block.handle), getrefcount(block.storage)) != block.idle:
                    continue
                # Its last user may have resized it, have fixed its size by `numpy` or `share_memory_`, or hold a weak
                # reference that should die with it.
                storage = block.storage
                intact = storage.resizable() and storage.nbytes() == block.nbytes and not getweakrefcount(storage)
                del storage
                if intact and block.form == form:
                    return block.template.data
                if intact and self._fits(block.nbytes, layout):
                    block.arrange(self._dtype, form)
                    return block.template.data
                self._blocks.remove(block)
                del block  # If it is freed first, malloc gives its memory to the new block.
                break
            return self._add(form).template.data

    def _fits(self, capacity: int, layout: Layout) -> bool:
        """A small result has a storage of just its own size, and a large one leaves at most half unused."""
        nbytes = prod(layout[0]) * self._dtype.itemsize
        return nbytes == capacity or _LARGE <= nbytes <= capacity <= 2 * nbytes

    def _add(self, form: tuple[Layout, bool]) -> _Block:
        nbytes = prod(form[0][0]) * self._dtype.itemsize
        # Sizes that creep up, as the length of a text does, should seldom need new memory.
        grows = _LARGE <= self._latest < nbytes
        block, self._latest = _Block(nbytes + nbytes // 4 if grows else nbytes), nbytes
        block.arrange(self._dtype, form)
        self._blocks = [block, *self._blocks[: POOL_BLOCKS - 1]]
        return block


def adopted(array: Array) -> torch.Tensor:
    """An array that a plan gave, or a view of one, as a tensor.

    The first such array from an OutputPool is copied. The pool is then told to lend PyTorch's memory, so that later
    ones are not.
    """
    lease: Any = array.base
    while isinstance(lease, np.ndarray):
        lease = lease.base
    if not array.size or not hasattr(lease, "owner"):
        return _copied(array)
    if lease.owner is None:
        lease.owner = _lend(lease, _dtype(array.dtype))
    owner: torch.Tensor = lease.owner
    if array.flags.c_contiguous and owner.shape == array.shape and owner.dtype is _dtype(array.dtype):
        return owner
    if owner.dtype is not _dtype(array.dtype) or min(array.strides, default=0) < 0:
        return _copied(array)
    start = 0 if array.nbytes == len(lease) else (array.ctypes.data - ctypes.addressof(lease)) // array.itemsize
    return owner.data.as_strided_(array.shape, [stride // array.itemsize for stride in array.strides], start).data


@cache
def _dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def _copied(array: Array) -> torch.Tensor:
    made = torch.empty(array.shape, dtype=_dtype(array.dtype), device="cpu")
    dense = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    ctypes.memmove(made.data_ptr(), dense.ctypes.data, array.nbytes)
    return made


def _lend(lease: Any, dtype: torch.dtype) -> torch.Tensor:
    """A copy of what is leased, from a TensorPool that the lease's own pool will draw on from now on."""
    tensors, pool = TensorPool(dtype), lease.pool()
    shape = pool.shape if pool else (len(lease) // dtype.itemsize,)
    layout = shape, tuple(prod(shape[dim + 1 :]) for dim in range(len(shape)))

    def lender() -> tuple[torch.Tensor, int]:
        tensor = tensors.take(layout)
        return tensor, tensor.data_ptr()

    if pool:
        pool.borrow_from(lender)
    copy, address = lender()
    ctypes.memmove(address, lease, len(lease))
    return copy
