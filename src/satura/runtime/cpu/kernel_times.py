"""Times each kernel of a CPU plan inside a real call, so that each finds the caches as the one before left them.
It needs no C compiler, and works with the drivers of old plan files."""

import ctypes
from array import array
from collections.abc import Sequence
from contextvars import ContextVar
from operator import sub
from time import perf_counter

from satura.runtime.cpu.launch import Launcher

# While this holds a list, an executable leaves the seconds of its kernels there.
wanted: ContextVar[list[float] | None] = ContextVar("kernel_times", default=None)


def launch(launcher: Launcher, bases: Sequence[int]) -> list[float]:
    """Run the launcher's steps with a barrier after each, and give their seconds, over all turns of their loops."""
    stamps = [array("d") for _ in range(len(launcher))]
    # A callback notes the time and returns no faults. It runs no bytecode, in which a Ctrl-C would be lost.
    marks = [
        ctypes.CFUNCTYPE(ctypes.c_int)(map(bool, map(x.append, iter(perf_counter, None))).__next__) for x in stamps
    ]
    nothing, *around = (ctypes.cast(x, ctypes.c_void_p).value or 0 for x in (ctypes.CDLL(None).sched_yield, *marks))
    launcher.interleaved(around, nothing)(bases)
    return [sum(map(sub, own[1::2], own[::2]), 0.0) for own in stamps]
