"""On random programs, the emulator reports a race exactly when two accesses are unordered by the definition."""

import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from gpu_kernels import library, run

from satura.errors import DeviceError

STEPS, GROUPS, THREADS = 6, 2, 64
NOTHING, SHUFFLE, WARP_BARRIER, BARRIER = range(4)  # What a warp does after a step.
SIZES = (1, 4, 16)


def interpreter(space):
    """A table gives each step of each thread a size in bytes (negative for a store), an offset, and a collective."""
    lines = [
        f"u8_t *const memory = {'(u8_t *)shared' if space == 'shared' else 'y'};",
        f"for (int step = 0; step < {STEPS}; step++) {{",
        f"const auto row = load_global_pack<4>(x, ((step * {GROUPS} + task) * {THREADS} + tid) * 4);",
        *(f"load_{space}_pack<{n}>(memory, row.at[1], row.at[0] == {n});" for n in SIZES),
        *(f"store_{space}_pack<{n}>(memory, row.at[1], Pack<u8_t, {n}>{{}}, row.at[0] == -{n});" for n in SIZES),
        f"if (row.at[2] == {SHUFFLE}) shuffle_xor_i32(0, 1);",
        f"if (row.at[2] == {WARP_BARRIER}) warp_barrier();",
        f"if (row.at[2] == {BARRIER}) barrier();",
        "}",
    ]
    return "const i32_t *x, u8_t *y", "\n".join(lines)


class Access(NamedTuple):
    step: int
    group: int
    thread: int
    writes: bool
    span: range


def random_program(rng):
    """Its accesses, and the table that the kernel reads."""
    table, accesses = np.zeros((STEPS, GROUPS, THREADS, 4), np.int32), {}
    after = rng.integers(NOTHING, BARRIER, (STEPS, GROUPS, THREADS // 32))
    after[rng.random((STEPS, GROUPS)) < 0.3] = BARRIER
    table[..., 2] = after.repeat(32, axis=2)
    for _ in range(rng.integers(2, 9)):
        who = int(rng.integers(STEPS)), int(rng.random() < 0.15), int(rng.choice([0, 1, 31, 31, 32, 33]))
        size, writes = int(rng.choice(SIZES)), rng.random() < 0.3
        start = int(rng.integers(16)) // size * size
        table[who][:2] = -size if writes else size, start
        accesses[who] = Access(*who, writes, range(start, start + size))
    return sorted(accesses.values(), key=lambda access: access.step), table


def races(first, second, table, space):
    if not (first.writes or second.writes) or set(first.span).isdisjoint(second.span):
        return False
    if first.group != second.group:
        return space == "global"
    between = table[first.step : second.step, first.group, first.thread, 2]
    in_warp = space == "shared" and first.thread // 32 == second.thread // 32 and WARP_BARRIER in between
    return not (first.thread == second.thread or BARRIER in between or in_warp)


@pytest.mark.parametrize("space", ["shared", "global"])
def test_races_are_found_and_none_is_made_up(space):
    built, rng, seen = library("cuda", {"program": interpreter(space)}), np.random.default_rng(0), Counter()
    for _ in range(1200):
        accesses, table = random_program(rng)
        expected = any(races(*pair, table, space) for pair in itertools.combinations(accesses, 2))
        try:
            run(built, "program", table, np.zeros(16, np.uint8), groups=GROUPS, threads=THREADS, shared=16)
            fault = ""
        except DeviceError as error:
            fault = str(error)
        assert fault.startswith("program: race") if expected else not fault, (fault, accesses)
        seen[expected] += 1
    assert min(seen[True], seen[False]) > 300
