"""Measures the most that this machine's cores can compute and read in a second, for profiles and benchmarks."""

import ctypes
from pathlib import Path
from time import perf_counter

import numpy as np

from satura.ir.dtypes import Array
from satura.runtime.cpu.launch import Launcher, Step
from satura.runtime.memory import aligned
from satura.runtime.toolchain import build
from satura.targets.host import host

_CALLS = 5
_STEPS, _CHAINS = 50_000, 12
_PAGE = 4096
_MOST_BYTES = 512 << 20  # A larger block comes from main memory just as this one does.
_LEAST_READ = 16 << 20  # bytes for each core in a call, so that starting the threads does not count
READERS = [(streams, ahead) for streams in (1, 2, 4, 8) for ahead in (0, _PAGE // streams)]


def source(lanes: int) -> str:
    lines = [f"#define LANES {lanes}", f"#define CHAINS {_CHAINS}", f"#define STEPS {_STEPS}"]
    lines.append(Path(__file__).with_suffix(".c").read_text(encoding="utf-8"))
    return "\n".join(lines + [f"READER({streams}, {ahead})" for streams, ahead in READERS])


def least_seconds(name: str, tasks: int, *arrays: Array) -> float:
    """Of a function of the probe, on all cores."""
    function = ctypes.cast(ctypes.CDLL(str(build(source(host().lanes))))[name], ctypes.c_void_p).value or 0
    launch = Launcher([Step(function, tuple((at, 0) for at in range(len(arrays))), tasks)], _PAGE, host().cores)
    bases, times = [x.ctypes.data for x in arrays], []
    for _ in range(_CALLS):
        start = perf_counter()
        launch(bases)
        times.append(perf_counter() - start)
    return min(times)


def operations_per_second() -> float:
    """Of float32 multiply-adds, each of which counts as two."""
    tasks = 16 * host().cores
    return tasks * 2 * host().lanes * _CHAINS * _STEPS / least_seconds("multiply", tasks, np.zeros(64, np.float32))


def bytes_per_second(size: float) -> float:
    """The fastest way found to read `size` bytes over and over, from whichever cache holds that many."""
    cores = host().cores
    piece = max(int(min(size, _MOST_BYTES)) // cores // _PAGE, 1) * _PAGE
    passes, block = -(-_LEAST_READ // piece), aligned(piece * cores)
    block[...] = 1  # Pages that were never written would all be one page of zeros.
    arrays = block, np.array([piece, passes], np.int64), np.zeros((cores, host().lanes), np.int32)
    return piece * cores * passes / min(least_seconds(f"read_{s}_{ahead}", cores, *arrays) for s, ahead in READERS)
