"""Takes the addresses of kernels and of their arguments, and runs them on all cores in one call to driver.c.
Each CPU executable has one launcher."""

import contextlib
import copy
import functools
import os
import struct
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from satura.runtime.cpu import openmp as omp
from satura.runtime.cpu.queues import Queues
from satura.runtime.faults import raise_faults
from satura.runtime.memory import aligned
from satura.runtime.toolchain import build, load

_MAX_TASKS = 2**32 - 1  # The driver packs both ends of a span of tasks into one word.
_ENDLESS = 2**63 - 1
_SCRATCH_SPACING = 128  # Threads share no cache line, nor a pair of lines that is fetched together.
_NO_QUEUES = Queues(*[np.zeros(0, np.int64)] * 3)


@dataclass(frozen=True)
class Step:
    """One kernel, `int kernel(void *const *args, char *scratch, int64_t task)`, run for each task in any order."""

    function: int  # the kernel's address. It returns a mask of faults.
    args: tuple[tuple[int, int], ...]  # for each, an index into the table of base addresses, and an offset in bytes
    tasks: int


@dataclass(frozen=True)
class Loop:
    """The steps from `first` up to `end`, at most `count` times, and only while the bool at `condition` is true."""

    first: int
    end: int
    count: int | None
    condition: tuple[int, int] | None  # as an argument of a step


class Launcher:
    """Steps made ready to run, on at most `threads` threads. Calls to one launcher must not overlap."""

    def __init__(
        self,
        steps: Sequence[Step],
        scratch_bytes: int,
        threads: int,
        drivers: tuple[bytes, ...] = (),
        queues: Queues | None = None,
        loops: Sequence[Loop] = (),
    ) -> None:
        """`drivers` are builds of driver.c with OpenMP and without, for a machine that may have no compiler.

        With `queues`, which are for `threads` workers, the steps run as a megakernel. Then there are no `loops`.
        """
        rows: list[tuple[int, int, int]] = []
        args: list[tuple[int, int]] = []
        for step in steps:
            if not 0 <= step.tasks <= _MAX_TASKS:
                raise ValueError(f"a step has from 0 to {_MAX_TASKS} tasks, not {step.tasks}")
            rows.append((step.function, len(args), step.tasks))
            args += step.args
        self._loops = np.zeros((len(loops), 4), np.int64)
        for row, loop in zip(self._loops, loops, strict=True):
            row[:] = (
                loop.first,
                loop.end,
                _ENDLESS if loop.count is None else loop.count,
                len(args) if loop.condition else -1,
            )
            args += [loop.condition] if loop.condition else []
        self._most_threads = max(threads, 1)
        self._base_count = max((base + 1 for base, _ in args), default=0)
        self._pack = struct.Struct(f"{self._base_count}P").pack
        # The driver's plan holds only pointers to these tables, so they are kept alive here.
        self._steps = np.array(rows, np.int64).reshape(-1, 3)
        self._args, self._addresses = np.array(args, np.int64), np.zeros(len(args), np.int64)
        self._queues = queues or _NO_QUEUES
        self._scratch, self._threads, self._plan = aligned(0), 1, b""
        self.resize(self._steps[:, 2], scratch_bytes)
        self._launch = _driver(drivers)

    def resize(self, tasks: NDArray[np.int64], scratch_bytes: int) -> None:
        """Give the steps other numbers of tasks."""
        if (most := int(tasks.max(initial=0))) > _MAX_TASKS:
            raise ValueError(f"a step has from 0 to {_MAX_TASKS} tasks, not {most}")
        self._steps[:, 2] = tasks
        self._threads = self._most_threads if most > 1 or len(self._queues.parts) else 1
        stride = -(-scratch_bytes // _SCRATCH_SPACING) * _SCRATCH_SPACING
        if stride * self._threads > self._scratch.nbytes:
            self._scratch = aligned(stride * self._threads)
        self._stride = stride
        self._describe()

    def use_scratch_of(self, other: "Launcher") -> None:
        """The other has the same steps, and the two must not run at once."""
        self._scratch = other._scratch
        self._describe()

    def follow(self, queues: Queues) -> None:
        """Give a megakernel another schedule."""
        if queues is not self._queues:
            self._queues = queues
            self._describe()

    def _describe(self) -> None:
        """Pack the fields of Plan in steps.h, in order."""
        tables = (table.ctypes.data for table in (self._steps, self._args, self._addresses, self._scratch))
        parts, waits, paces = (table.ctypes.data for table in self._queues)
        counts, loops = (len(self._steps), len(self._args), self._stride), (self._loops.ctypes.data, len(self._loops))
        queues = parts, waits, len(self._queues.parts), self._most_threads
        self._plan = struct.pack("4P3q2P2qPqP", *tables, *counts, *queues, *loops, paces)

    def recount(self, loop: int, count: int) -> None:
        """Give a loop, by its position, another count."""
        self._loops[loop, 2] = count

    def __len__(self) -> int:
        return len(self._steps)

    def interleaved(self, around: Sequence[int], opening: int) -> "Launcher":
        """A launcher on the same memory, with barriers, whose first thread runs `around[n]` before and after step `n`.

        Those are kernels that take no arguments. So is `opening`, which is shared out first to wake all threads.
        """
        other, marks = copy.copy(self), np.array([(kernel, 0, 1) for kernel in around], np.int64).reshape(-1, 3)
        marked = np.stack([marks, self._steps, marks], axis=1).reshape(-1, 3)
        other._steps = np.concatenate([np.array([(opening, 0, self._threads)], np.int64), marked])
        other._loops = self._loops * (3, 3, 1, 1) + (1, 1, 0, 0)
        other._queues = _NO_QUEUES
        other.resize(other._steps[:, 2], self._stride)
        return other

    @property
    def native(self) -> tuple[Callable[..., int], bytes, int]:
        """For a caller in C: `satura_launch`, its plan and its number of threads. They last as long as this does."""
        return self._launch, self._plan, 1 if _forked else self._threads

    def __call__(self, bases: Sequence[int]) -> None:
        """Run the steps in order. After a step with a fault, raise and run no more."""
        if faults := self._launch(self._plan, self._pack(*bases[: self._base_count]), 1 if _forked else self._threads):
            raise_faults(faults)


def driver_source() -> str:
    names = ("steps.h", "queues.h", "driver.c")
    return "\n".join(Path(__file__).with_name(name).read_text(encoding="utf-8") for name in names)


@functools.cache
def build_driver(openmp: bool) -> bytes | None:
    """The native code of driver.c. It is None if OpenMP is asked for and the compiler has none."""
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
