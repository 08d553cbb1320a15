"""The functions of sort.h at each width of vector, against NumPy."""

import ctypes

import numpy as np
import pytest

from satura.runtime.toolchain import build
from satura.targets.host import host

SOURCE = """#define LANES {lanes}
#include "vector.h"
#define KEY {key}
#include "sort.h"
void run(int selects, {key}_t *keys, {key}_t *out, int64_t n) {{
    (selects ? select_rank_{key} : sort_{key})(keys, out, n);
}}
"""
GUARD = 77  # It lies on both sides of each array, and must stay.
WIDTHS = [pytest.param(lanes, marks=() if lanes == host().lanes else pytest.mark.slow) for lanes in (4, 8, 16)]


def lines(dtype):
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    for n in [*range(1, 140), *random.integers(140, 3000, 40), 40_000]:
        anything, turn = random.integers(limits.min, limits.max, n, dtype), random.integers(n)
        yield anything
        yield random.choice(np.array([limits.min, limits.max, -1, 0], dtype), n)
        yield np.roll(np.concatenate([np.sort(anything[:turn]), np.sort(anything[turn:])[::-1]]) >> 25, turn // 2)
        yield (np.arange(n) % (turn + 1)).astype(dtype)


@pytest.mark.parametrize("lanes", WIDTHS)
@pytest.mark.parametrize(("key", "dtype"), [("i32", np.int32), ("i64", np.int64)])
def test_sort_and_select(key, dtype, lanes):
    function = ctypes.CDLL(str(build(SOURCE.format(lanes=lanes, key=key)))).run
    function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]

    def run(selects, line):
        keys, out = (np.pad(x, 1, constant_values=GUARD) for x in (line, np.zeros_like(line)))
        function(selects, keys[1:].ctypes.data, out[1:].ctypes.data, len(line))
        assert keys[0] == keys[-1] == out[0] == out[-1] == GUARD
        return out[1:-1]

    for line in lines(dtype):
        wanted, n = np.sort(line), len(line)
        assert np.array_equal(run(False, line), wanted)
        for rank in (-1, n // 2, n + 5):
            assert (run(True, np.append(line, dtype(rank))) == wanted[np.clip(rank, 0, n - 1)]).all()
