"""Host memory for executables and the search: aligned blocks, and output arrays that reuse those that were dropped."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from satura.errors import ShapeError
from satura.runtime.locks import Lock

ALIGNMENT = 64
HUGE_PAGE = 2 << 20
POOL_BLOCKS = 4


def check_fits(nbytes: int) -> None:
    """Refuse what the machine cannot hold. The system would grant the pages, and end the process as they are filled."""
    if nbytes > (most := _physical_bytes()):
        raise ShapeError(f"these sizes need {nbytes / 2**30:,.1f} GiB, and the machine has {most / 2**30:,.1f} GiB")


@functools.cache
def _physical_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def aligned(nbytes: int) -> NDArray[np.uint8]:
    """Uninitialised bytes that start on a cache line; a large block asks for huge pages, and starts on one."""
    if nbytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        try:
            pages = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"cannot allocate {nbytes} bytes") from error
        with contextlib.suppress(OSError):  # The kernel may have been built without huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
        block, alignment = np.frombuffer(pages, np.uint8), HUGE_PAGE
    else:
        block, alignment = np.empty(nbytes + ALIGNMENT, np.uint8), ALIGNMENT
    # In two slices, because NumPy does not move the pointer for an empty one.
    return block[-block.ctypes.data % alignment :][:nbytes]


def prefer_huge_pages(address: int, nbytes: int) -> None:
    """Ask for huge pages for a large block of another allocator's. A system that has none refuses, harmlessly."""
    if nbytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    copy = aligned(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class OutputPool:
    """Arrays of one shape and dtype. Fresh pages can cost more than the kernel that fills them, so it recycles.

    Each array is built on a lease: a new object that is not an array, and so stays the base of every view and is
    kept alive by every tensor made from one. A block is free once its lease has died. A lease also has a weak
    reference to its `pool`, and the `owner` of its memory if that was borrowed.
    """

    def __init__(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        self.shape = tuple(shape)
        self._dtype = np.dtype(dtype)
        self._nbytes = math.prod(self.shape) * self._dtype.itemsize
        fields = {"_type_": ctypes.c_char, "_length_": self._nbytes, "pool": weakref.ref(self), "owner": None}
        self._lease: Any = type("Lease", (ctypes.Array,), fields)
        self._lender: Callable[[], tuple[object, int]] | None = None
        self._blocks: list[tuple[memoryview, weakref.ref[Any]]] = []  # The one used last comes last.
        self._lock = Lock()

    def take(self) -> tuple[NDArray[Any], int]:
        """An uninitialised, writable, C-contiguous array that nothing else refers to, and its address."""
        if self._lender:
            owner, address = self._lender()
            lease = self._lease.from_address(address)
            lease.owner = owner
            return np.ndarray(self.shape, self._dtype, lease), address
        with self._lock.current:
            block = self._free_block()
            lease = self._lease.from_buffer(block)
            self._blocks.append((block, weakref.ref(lease)))
        return np.ndarray(self.shape, self._dtype, lease), ctypes.addressof(lease)

    def borrow_from(self, lender: Callable[[], tuple[object, int]]) -> None:
        """Use another library's memory from now on. `lender` gives an object that owns a block, and its address."""
        with self._lock.current:
            self._lender, self._blocks = lender, []

    def _free_block(self) -> memoryview:
        for position in reversed(range(len(self._blocks))):  # The latest is the likeliest to be in cache.
            if self._blocks[position][1]() is None:
                return self._blocks.pop(position)[0]
        if len(self._blocks) == POOL_BLOCKS:
            del self._blocks[0]  # Its lease keeps it for as long as the caller needs it.
        return aligned(self._nbytes).data
