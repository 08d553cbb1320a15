"""The most that this machine's cores can compute and read in a second, and shares of that."""

import ctypes
import functools

import numpy as np

from satura.runtime.cpu.launch import Launcher, Step
from satura.runtime.memory import aligned
from satura.runtime.toolchain import build
from satura.search.measured.timing import median_time
from satura.targets.host import host

CALLS = 5
STEPS, CHAINS = 200_000, 12
PAGE = 4096
MOST_BYTES = 512 << 20  # A larger block comes from main memory just as this one does.
LEAST_READ = 64 << 20  # bytes in a call, so that starting the threads does not count
READERS = [(streams, ahead) for streams in (1, 2, 4) for ahead in (0, PAGE // streams)]

# The vectors must be as wide as the machine's registers. The compiler would keep a wider one on the stack, and the
# probe would time that.
SOURCE = f"""
#define LANES {host().lanes}
#include "vector.h"
int multiply(void *const *args, char *scratch, int64_t task) {{
    vf32 x = load_f32(args[0]), sums[{CHAINS}];
    UNROLL for (int i = 0; i < {CHAINS}; i++) sums[i] = splat_f32(i);
    for (int step = 0; step < {STEPS}; step++)
        UNROLL for (int i = 0; i < {CHAINS}; i++) sums[i] = fma_f32(x, x, sums[i]);
    UNROLL for (int i = 0; i < {CHAINS}; i++) store_f32((float *)scratch + i * LANES, sums[i]);
    return 0;
}}

// A task reads its piece of the block in several streams, two cache lines of each at a time.
#define READER(streams, ahead) \\
int read_##streams##_##ahead(void *const *args, char *scratch, int64_t task) {{ \\
    const int64_t piece = ((int64_t *)args[1])[0] / 4, passes = ((int64_t *)args[1])[1], length = piece / streams; \\
    const float *own = (float *)args[0] + task * piece; \\
    vi32 seen[4] = {{0}}; \\
    for (int64_t pass = 0; pass < passes; pass++) \\
        for (int64_t at = 0; at < length; at += 32) \\
            UNROLL for (int s = 0; s < streams; s++) \\
                UNROLL for (int i = 0; i < 32; i += LANES) {{ \\
                    const float *x = own + s * length + at + i; \\
                    if (ahead && i % 16 == 0) __builtin_prefetch(x + ahead / 4, 0, 2); \\
                    seen[(s * 32 + i) / LANES % 4] |= (vi32)load_f32(x); \\
                }} \\
    store_f32((float *)args[2] + task * LANES, (vf32)(seen[0] | seen[1] | seen[2] | seen[3])); \\
    return 0; \\
}}
""" + "\n".join(f"READER({streams}, {ahead})" for streams, ahead in READERS)


def seconds(call, *args):
    """The time of one call."""
    return median_time(functools.partial(call, *args), 0)


def least_seconds(name, tasks, *arrays):
    """Of a function of the probe, on all cores."""
    function = ctypes.cast(ctypes.CDLL(str(build(SOURCE)))[name], ctypes.c_void_p).value
    launch = Launcher([Step(function, tuple((at, 0) for at in range(len(arrays))), tasks)], PAGE, host().cores)
    return min(seconds(launch, [x.ctypes.data for x in arrays]) for _ in range(CALLS))


def operations_per_second():
    """Of float32 multiply-adds, each of which counts as two."""
    tasks = 16 * host().cores
    return tasks * 2 * host().lanes * CHAINS * STEPS / least_seconds("multiply", tasks, np.zeros(64, np.float32))


@functools.cache
def _memory():
    block = aligned(MOST_BYTES)
    block[...] = 1  # Pages that were never written would all be one page of zeros.
    return block


def bytes_per_second(size):
    """The fastest way found to read `size` bytes over and over, from whichever cache holds that many."""
    cores = host().cores
    piece = max(int(min(size, MOST_BYTES)) // cores // PAGE, 1) * PAGE
    passes = -(-LEAST_READ // (piece * cores))
    arrays = _memory(), np.array([piece, passes], np.int64), np.zeros((cores, host().lanes), np.int32)
    return piece * cores * passes / min(least_seconds(f"read_{s}_{ahead}", cores, *arrays) for s, ahead in READERS)


class Shares:
    """Prints shares of a roof. Nothing can pass its roof, so a share above 100% shows a faulty measurement."""

    def __init__(self):
        self.faults = []

    def text(self, what, share):
        if share <= 1:
            return f"{share:.0%}"
        self.faults.append(f"{what} ({share:.1%})")
        return "fault"

    def check(self):
        """End the program with an error if there was a fault."""
        if self.faults:
            cause = "the probe reads too little, the machine's speed changed, or the work is overcounted"
            raise SystemExit(f"above the roof: {'; '.join(self.faults)}. Either {cause}.")
