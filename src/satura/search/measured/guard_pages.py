"""Tensors that end where memory does, so that code which runs past a ragged edge crashes its worker."""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from satura.plan.plan import Plan
from satura.runtime.cpu.executable import bind


def run_guarded(plan: Plan, inputs: Sequence[NDArray[Any]]) -> None:
    """Run a plan that has no symbols and no frozen inputs, on copies with nothing after their last elements."""
    arrays = [*inputs, *(np.zeros(shape, dtype.numpy) for shape, dtype in plan.outputs)]
    fenced, executable = list(map(_fenced, arrays)), bind(plan, {}, threads=1)
    executable.launcher([0, *(x.ctypes.data for x in fenced)])


def _fenced(array: NDArray[Any]) -> NDArray[np.uint8]:
    end = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + end), ctypes.c_size_t(mmap.PAGESIZE), 0)
    copy = pages[end - array.nbytes : end]
    copy[:] = array.reshape(-1).view(np.uint8)
    return copy
