"""Runs a plan for `Harness` with an unreadable page after each tensor, so that code which overruns one crashes."""

import ctypes
import mmap
from collections.abc import Sequence

import numpy as np

from satura.ir.dtypes import Array
from satura.plan.plan import Plan
from satura.runtime.cpu.executable import bind


def run_guarded(plan: Plan, inputs: Sequence[Array]) -> None:
    """The plan must have no symbols and no frozen inputs."""
    arrays = [*inputs, *(np.zeros(shape, dtype.numpy) for shape, dtype in plan.outputs)]
    guarded, executable = list(map(_guarded, arrays)), bind(plan, {}, threads=1)
    executable.launcher([0, *(x.ctypes.data for x in guarded)])


def _guarded(array: Array) -> Array:
    end = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + end), ctypes.c_size_t(mmap.PAGESIZE), 0)
    copy = pages[end - array.nbytes : end]
    copy[:] = array.reshape(-1).view(np.uint8)
    return copy
