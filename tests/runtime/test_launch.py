import ctypes
import functools
import sys

import numpy as np
import pytest
from processes import in_new_process

from satura.runtime.cpu.launch import Launcher, Step
from satura.runtime.faults import DIVISION_FAULT, INDEX_FAULT
from satura.runtime.toolchain import build, require_compiler

SOURCE = """
#include <sched.h>
#include <stdint.h>
#define KERNEL(name) int name(void *const *args, char *scratch, int64_t task)
#define ARG(i) ((int64_t *)args[i])
KERNEL(count) { __atomic_fetch_add(ARG(0) + task, 1, __ATOMIC_RELAXED); return 0; }
KERNEL(mirror) { ARG(0)[task] = ARG(1)[-task] + 1; return 0; }
KERNEL(fault) { return ARG(0)[task]; }
KERNEL(note_scratch) { ARG(0)[task] = (int64_t)scratch; sched_yield(); return 0; }
// Tasks 0 and 1 are in one thread's share, and each ends only after the other has begun.
KERNEL(wait_for_next) {
    __atomic_store_n(ARG(0) + task, (int64_t)scratch, __ATOMIC_RELAXED);
    while (task < 2 && !__atomic_load_n(ARG(0) + 1 - task, __ATOMIC_RELAXED)) sched_yield();
    return 0;
}
"""


@functools.cache
def kernel(name):
    return ctypes.cast(ctypes.CDLL(str(build(SOURCE)))[name], ctypes.c_void_p).value


def run(name, tasks, threads, scratch_bytes=100):
    out = np.zeros(tasks, np.int64)
    Launcher([Step(kernel(name), ((0, 0),), tasks)], scratch_bytes, threads)([out.ctypes.data])
    return out


def threads_used(threads):
    return len(set(run("note_scratch", 2000, threads)))


def check_chain(threads):
    """Each step reads what the other end of the team wrote in the step before."""
    sizes = [64, 1, 1, 7, 0, 64, 2, 1, 33] * 20
    data, expected = np.zeros((2, 2, 64), np.int64)
    steps = []
    for number, size in enumerate(sizes):
        steps.append(Step(kernel("mirror"), ((number % 2, 0), (1 - number % 2, 63 * 8)), size))
        expected[number % 2, :size] = expected[1 - number % 2, ::-1][:size] + 1
    launcher = Launcher(steps, 0, threads)
    for _ in range(5):
        data[:] = 0
        launcher([row.ctypes.data for row in data])
        np.testing.assert_array_equal(data, expected)


def check_faults(threads):
    faults, counts = np.zeros((2, 50), np.int64)
    for size in (1, 50):
        before, after = Step(kernel("count"), ((1, 0),), size), Step(kernel("count"), ((1, 0),), size)
        launcher = Launcher([before, Step(kernel("fault"), ((0, 0),), size), after], 0, threads)
        for fault, error, message in [
            (INDEX_FAULT, IndexError, "index out of range"),
            (DIVISION_FAULT, ZeroDivisionError, "division by zero"),
        ] * 20:
            faults[size - 1], counts[:] = fault, 0
            with pytest.raises(error, match=message):
                launcher([faults.ctypes.data, counts.ctypes.data])
            assert (counts[:size] == 1).all()
        faults[:] = 0
        launcher([faults.ctypes.data, counts.ctypes.data])
        assert (counts[:size] == 3).all()


def check_all(threads):
    for tasks in (0, 1, 2, 3, 17, 100_003):
        assert (run("count", tasks, threads) == 1).all()
    check_chain(threads)
    check_faults(threads)


@functools.cache
def has_openmp():
    return "no OpenMP" not in in_new_process("import test_launch as t; t.run('count', 1, 1)").stderr


@pytest.fixture
def _openmp():
    if not has_openmp():
        pytest.skip("the compiler has no OpenMP")


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_tasks_run_once_and_steps_in_order_until_a_fault(threads):
    check_all(threads)


@pytest.mark.parametrize("limit", ["3", "9"], ids=["fewer than asked", "more than cores"])
def test_any_size_of_team(limit):
    in_new_process("import test_launch as t; t.check_all(9)", OMP_NUM_THREADS="9", OMP_THREAD_LIMIT=limit)


def test_no_steps():
    assert Launcher([], 0, 2)([]) is None


def test_too_many_tasks_are_refused():
    with pytest.raises(ValueError, match="tasks"):
        Launcher([Step(kernel("count"), (), 2**32)], 0, 2)


@pytest.mark.usefixtures("_openmp")
def test_an_idle_thread_steals_and_has_scratch_of_its_own():
    printed = in_new_process("import test_launch as t; print(*t.run('wait_for_next', 4, 2))").stdout
    stuck, stolen, *_ = map(int, printed.split())
    assert abs(stuck - stolen) >= 100
    assert stuck % 64 == stolen % 64 == 0


@pytest.mark.usefixtures("_openmp")
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_threads_start_only_when_there_is_work_to_share():
    script = """
        import os, test_launch as t
        before = len(os.listdir("/proc/self/task"))
        for tasks, threads in (1, 2), (9, 1), (9, 2):
            t.run("count", tasks, threads)
            print(len(os.listdir("/proc/self/task")) - before)
    """
    assert in_new_process(script).stdout.split() == ["0", "0", "1"]


@pytest.mark.usefixtures("_openmp")
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_beside_pytorch():
    script = """
        import os, torch
        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()

        def in_child():
            if os.fork() == 0:
                import signal, test_launch as t
                signal.alarm(60)
                t.check_all(2)
                raise SystemExit
            assert os.wait()[1] == 0

        in_child()  # Forked before Satura was imported.
        import test_launch as t
        before = set(os.listdir("/proc/self/task"))
        t.run("wait_for_next", 4, 2)
        assert set(os.listdir("/proc/self/task")) == before, "it did not join PyTorch's team"
        in_child()
        torch.set_num_threads(1)
        print(t.threads_used(2))
    """
    assert in_new_process(script).stdout.split() == ["1"]


def test_without_openmp_it_warns_once_and_runs_on_one_thread(tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text(f'case "$*" in *-fopenmp*) exit 1;; esac\nexec {" ".join(require_compiler())} "$@"\n')
    script = "import test_launch as t; t.check_all(2); print(t.threads_used(2))"
    result = in_new_process(script, CC=f"sh {compiler}", PYTHONWARNINGS="always")
    assert result.stderr.count("no OpenMP") == 1
    assert result.stdout.split() == ["1"]
