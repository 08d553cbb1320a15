"""Runs a sequence of compiled kernels on all cores, in one call to driver.c."""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from satura.runtime.cpu import openmp as omp
from satura.runtime.memory import aligned
from satura.runtime.toolchain import build, load

INDEX_FAULT = 1
DIVISION_FAULT = 2
_MAX_TASKS = 2**32 - 1  # The driver counts the tasks of a range in half a word.
_FETCHED = 128 << 10  # bytes of weights, at most, which must stay in L2 until their part starts
_SCRATCH_SPACING = 128  # Threads share no cache line, nor a pair of lines that is fetched together.


@dataclass(frozen=True)
class Step:
    """One kernel, `int kernel(void *const *args, char *scratch, int64_t task)`, run for each task in any order."""

    function: int
    """The kernel's address. It returns a mask of INDEX_FAULT and DIVISION_FAULT."""
    args: tuple[tuple[int, int], ...]
    """For each argument, an index into the table of base addresses, and an offset in bytes."""
    tasks: int


@dataclass(frozen=True)
class QueueEntry:
    """One task of a megakernel: the tasks of a step from `tasks * part // parts` on."""

    step: int
    part: int
    parts: int
    worker: int
    waits: tuple[tuple[int, int], ...]
    """Workers, each with the number of its parts that must be done first."""
    weights: tuple[int, int, int] = (0, 0, 0)
    """What to prefetch while it waits: an argument, an offset and a number of bytes."""


class Launcher:
    """Steps made ready to run, on at most `threads` threads. Calls to one launcher must not overlap."""

    def __init__(
        self,
        steps: Sequence[Step],
        scratch_bytes: int,
        threads: int,
        drivers: tuple[bytes, ...] = (),
        parts: Sequence[QueueEntry] = (),
    ) -> None:
        """`drivers` are builds of driver.c with OpenMP and without, for a machine that may have no compiler.

        With `parts`, for `threads` workers, the steps run as a megakernel.
        """
        rows: list[tuple[int, int, int]] = []
        args: list[tuple[int, int]] = []
        for step in steps:
            if not 0 <= step.tasks <= _MAX_TASKS:
                raise ValueError(f"a step has from 0 to {_MAX_TASKS} tasks, not {step.tasks}")
            rows.append((step.function, len(args), step.tasks))
            args += step.args
        self._most_threads = max(threads, 1)
        self._base_count = max((base + 1 for base, _ in args), default=0)
        self._pack = struct.Struct(f"{self._base_count}P").pack
        # The plan only points to these, so they are kept here.
        self._steps = np.array(rows, np.int64).reshape(-1, 3)
        self._args, self._addresses = np.array(args, np.int64), np.zeros(len(args), np.int64)
        self._parts, self._waits = tables_of(parts, self._most_threads)
        self._scratch, self._threads, self._plan = aligned(0), 1, b""
        self.resize(self._steps[:, 2], scratch_bytes)
        self._launch = _driver(drivers)

    def resize(self, tasks: NDArray[np.int64], scratch_bytes: int) -> None:
        """Give the steps other numbers of tasks."""
        if (most := int(tasks.max(initial=0))) > _MAX_TASKS:
            raise ValueError(f"a step has from 0 to {_MAX_TASKS} tasks, not {most}")
        self._steps[:, 2], self._threads = tasks, self._most_threads if most > 1 or len(self._parts) else 1
        stride = -(-scratch_bytes // _SCRATCH_SPACING) * _SCRATCH_SPACING
        if stride * self._threads > self._scratch.nbytes:
            self._scratch = aligned(stride * self._threads)
        # The fields of Plan in steps.h, in order.
        tables = (table.ctypes.data for table in (self._steps, self._args, self._addresses, self._scratch))
        self._plan = struct.pack("4P3q", *tables, len(self._steps), len(self._args), stride)
        queues = self._parts.ctypes.data, self._waits.ctypes.data, len(self._parts), self._most_threads
        self._plan += struct.pack("2P2q", *queues)

    @property
    def native(self) -> tuple[Callable[..., int], bytes, int]:
        """For a caller in C: `satura_launch`, its plan and its number of threads. They last as long as this does."""
        return self._launch, self._plan, 1 if _forked else self._threads

    def __call__(self, bases: Sequence[int]) -> None:
        """Run the steps in order. After a step with a fault, raise and run no more."""
        faults = self._launch(self._plan, self._pack(*bases[: self._base_count]), 1 if _forked else self._threads)
        if faults & INDEX_FAULT:
            raise IndexError("index out of range in a gather or scatter")
        if faults & DIVISION_FAULT:
            raise ZeroDivisionError("integer division by zero")


def tables_of(parts: Sequence[QueueEntry], workers: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The Part and Wait structures. A worker that has run out of parts waits for the others, and so helps them."""
    totals = Counter(part.worker for part in parts)
    ends = [QueueEntry(0, 0, 0, worker, tuple(totals.items())) for worker in range(workers if parts else 0)]
    rows, waits = [], list[tuple[int, int]]()
    for x in (*parts, *ends):
        arg, offset, nbytes = x.weights
        rows.append((x.step, x.part, x.parts, x.worker, len(waits), len(x.waits), arg, offset, min(nbytes, _FETCHED)))
        waits += x.waits
    return np.array(rows, np.int64), np.array(waits, np.int64)


def driver_source() -> str:
    names = ("steps.h", "queues.h", "driver.c")
    return "\n".join(Path(__file__).with_name(name).read_text(encoding="utf-8") for name in names)


@functools.cache
def build_driver(openmp: bool) -> bytes | None:
    """The native code of driver.c, or None if the compiler has no OpenMP."""
    return omp.build(driver_source()) if openmp else build(driver_source()).read_bytes()


@functools.cache
def _driver(prebuilt: tuple[bytes, ...]) -> Callable[[bytes, bytes, int], int]:
    # With no argtypes, ctypes passes bytes as pointers and ints as ints, and does so fastest.
    with contextlib.suppress(OSError):
        if parallel := prebuilt[0] if prebuilt else build_driver(openmp=True):
            return omp.load(parallel).satura_launch
    serial = load(prebuilt[1] if prebuilt else build_driver(openmp=False))
    warnings.warn(
        "there is no OpenMP, so Satura runs on one core; install gcc or libgomp, or libomp for clang "
        "(on a Mac: brew install libomp)",
        RuntimeWarning,
        stacklevel=3,
    )
    return serial.satura_launch


def _began_as_fork() -> bool:
    """Whether Linux says that this process was forked, and has run no new program since."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except (OSError, IndexError, ValueError):
        return False
    return bool(flags & 0x40)  # PF_FORKNOEXEC


def _note_fork() -> None:
    global _forked  # noqa: PLW0603
    _forked = True


# A forked child has its parent's OpenMP team on record but none of its threads, and would wait for them forever.
# The team may be PyTorch's, from before this module was imported.
_forked = _began_as_fork()
os.register_at_fork(after_in_child=_note_fork)
