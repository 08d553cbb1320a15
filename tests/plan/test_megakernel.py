"""Megakernels: their schedules, the static check, and their runs on any number of workers."""

import os
import subprocess
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from extraction import assert_matches_reference, bound, random_program, random_term, trace
from processes import in_new_process
from programs import random_function

from satura import Tensor
from satura.compiler.pipeline import compile_graph
from satura.errors import ScheduleError
from satura.options import Options
from satura.plan.megakernel import byte_ranges, split_kernels
from satura.plan.tasks import Access, SplitKernel, schedule
from satura.plan.verify import verify_tasks
from satura.runtime import toolchain
from satura.runtime.cpu import executable, launch
from satura.runtime.cpu.executable import CpuExecutable


def random_stages(random, workers):
    def touch(parts, writes):
        step, start = random.choice([0, 4, 8]), random.randrange(40)
        starts = start + step * np.arange(parts)
        return Access(random.choice("ab"), writes, starts, starts + random.randint(1, 12))

    counts = [random.choice([1, workers, random.randint(1, workers)]) for _ in range(random.randint(2, 14))]
    return [SplitKernel(n, random.random(), (touch(n, False), touch(n, False), touch(n, True))) for n in counts]


def is_safe(stages, tasks):
    """By brute force: there is a path of queues and waits between every two tasks that must not overlap."""
    before, queues = [], {}
    for number, task in enumerate(tasks):
        direct = queues.get(task.worker, [])[-1:] + [queues[worker][count - 1] for worker, count in task.waits]
        before.append(set(direct).union(*(before[x] for x in direct)))
        queues.setdefault(task.worker, []).append(number)

    def cells(task, only_writes):
        own = [x for x in stages[task.kernel].accesses if x.writes or not only_writes]
        return {(x.memory, at) for x in own for at in range(x.starts[task.part], x.ends[task.part])}

    return all(
        early in before[late] or not (cells(a, True) & cells(b, False) or cells(a, False) & cells(b, True))
        for late, b in enumerate(tasks)
        for early, a in enumerate(tasks)
        if a.kernel < b.kernel
    )


@pytest.mark.parametrize("workers", [2, 3, 8])
def test_schedules_are_safe_and_the_check_rejects_those_that_are_not(workers):
    random, rejected = Random(workers), 0
    for _ in range(25):
        stages = random_stages(random, workers)
        tasks = schedule(stages, workers, 0.1)
        assert is_safe(stages, tasks)
        verify_tasks(stages, tasks, workers)
        at = random.randrange(len(tasks))
        tasks[at] = replace(tasks[at], waits=tasks[at].waits[1:])
        if is_safe(stages, tasks):
            verify_tasks(stages, tasks, workers)
        else:
            rejected += 1
            with pytest.raises(ScheduleError, match="before an earlier task is done"):
                verify_tasks(stages, tasks, workers)
    assert rejected


def halves(writes, memory):
    return Access(memory, writes, np.array([0, 10]), np.array([10, 20]))


def test_a_tile_waits_only_for_the_tiles_that_it_reads():
    crossed = Access("b", False, np.array([10, 10]), np.array([20, 20]))
    chain = [(halves(True, "a"),), (halves(False, "a"), halves(True, "b")), (crossed,)]
    tasks = schedule([SplitKernel(2, 1.0, accesses) for accesses in chain], 2, 0.1)
    assert [task.waits for task in tasks] == [(), (), (), (), ((1, 2),), ()]


def test_the_check_rejects_a_cycle_and_a_missing_task():
    stages = [SplitKernel(2, 1.0, ())] * 2
    tasks = schedule(stages, 2, 0.1)
    with pytest.raises(ScheduleError, match="deadlock"):
        verify_tasks(stages, [replace(tasks[0], waits=((1, 1),)), replace(tasks[1], waits=((0, 1),)), *tasks[2:]], 2)
    with pytest.raises(ScheduleError, match="each once"):
        verify_tasks(stages, tasks[1:], 2)


def drawn(seed):
    random = Random(seed)
    function, arrays = random_function(random)
    graph, inputs = trace(function, *arrays)
    return graph, inputs, bound(graph, inputs, lambda space: random_program(*random_term(space, random), random))


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(x, marks=pytest.mark.slow) for x in range(8, 300))])
def test_a_task_stays_within_its_footprint(seed):
    """With all other memory poisoned, a part must write the same, and only within its footprint."""
    graph, inputs, apart = drawn(seed)
    fused = CpuExecutable(replace(apart.plan, megakernel=True), apart.memory, 3)
    assert_matches_reference(graph, inputs, fused.run([x.ctypes.data for x in inputs[:2]]))
    plan, numbers = apart.plan, np.random.default_rng(0)
    memory = {place: array.reshape(-1).view(np.uint8) for place, array in apart.memory.items()}
    memory |= {("input", at): inputs[at].reshape(-1).view(np.uint8) for at in plan.inputs}
    memory |= {
        ("output", at): np.zeros(int(np.prod(shape)) * 8, np.uint8) for at, (shape, _) in enumerate(plan.outputs)
    }
    memory["arena", 0] = np.zeros(plan.arena, np.uint8)

    def run(call, tasks, memory):
        places = [memory["arena", 0][x.at :] if x.kind == "arena" else memory[x] for x in call.args]
        addresses, scratch = np.array([x.ctypes.data for x in places]), np.zeros(plan.scratch + 64, np.uint8)
        kernel = toolchain.load(plan.libraries[call.library].code)[call.name]
        kernel.argtypes = [np.ctypeslib.ndpointer(), np.ctypeslib.ndpointer(), np.ctypeslib.ctypes.c_int64]
        for task in tasks:
            kernel(addresses, scratch[-scratch.ctypes.data % 64 :], task)

    for call in plan.calls:
        parts = min(3, call.tasks)
        for part in range(parts):
            said = {writes: {key: np.zeros(len(x), bool) for key, x in memory.items()} for writes in (False, True)}
            for footprint in call.footprints:
                place, (starts, ends) = call.args[footprint.arg], byte_ranges(footprint, call.grid, parts)
                key, offset = (("arena", 0), place.at) if place.kind == "arena" else (place, 0)
                for writes in {False, footprint.writes}:
                    said[writes][key][offset + starts[part] : offset + ends[part]] = True
            noise = {key: numbers.integers(256, size=len(x), dtype=np.uint8) for key, x in memory.items()}
            poisoned = {key: np.where(said[False][key], x, noise[key]) for key, x in memory.items()}
            before = {key: x.copy() for key, x in poisoned.items()}
            tasks = range(call.tasks * part // parts, call.tasks * (part + 1) // parts)
            run(call, tasks, memory)
            run(call, tasks, poisoned)
            for key, x in memory.items():
                np.testing.assert_array_equal(poisoned[key], np.where(said[True][key], x, before[key]))


def layers():
    """A few residual blocks on a short input, whose kernels are small enough for their waits to matter."""
    numbers = np.random.default_rng(0)

    def function(x, chosen):
        for _ in range(3):
            up, gate, down = (numbers.standard_normal((256, 256), np.float32) / 16 for _ in range(3))
            normal = x.layer_norm()
            x = x + ((normal @ Tensor(up)).tanh() * (normal @ Tensor(gate)).cumsum(-1).sin()) @ Tensor(down)
        return x[chosen]

    graph, inputs = trace(function, numbers.standard_normal((2, 256), np.float32), np.array([1, 0]))
    return graph, inputs, compile_graph(graph, Options(budget=0))


def run_many(steps):
    graph, inputs, compiled = layers()
    apart = executable.bind(replace(compiled.plan, megakernel=False), dict(enumerate(inputs[2:], 2)), 1)
    given = [inputs[0], -inputs[0]]
    wanted = [apart.run([x.ctypes.data, inputs[1].ctypes.data])[0] for x in given]
    assert_matches_reference(graph, inputs, wanted[:1])
    for workers in (1, 2, 3, 8):
        fused = CpuExecutable(replace(apart.plan, megakernel=True), apart.memory, workers)
        for step in range(steps):
            [found] = fused.run([given[step % 2].ctypes.data, inputs[1].ctypes.data])
            assert found.tobytes() == wanted[step % 2].tobytes()
        bad = np.array([0, 7])
        with pytest.raises(IndexError):
            fused.run([given[0].ctypes.data, bad.ctypes.data])


@pytest.mark.parametrize(
    ("steps", "limit"), [(300, "8"), (300, "3"), pytest.param(10_000, "8", marks=pytest.mark.slow)]
)
def test_any_number_of_workers_gives_the_same_bits(steps, limit):
    script = f"import test_megakernel as t; t.run_many({steps})"
    in_new_process(script, OMP_NUM_THREADS="8", OMP_THREAD_LIMIT=limit, OMP_WAIT_POLICY="passive")


@pytest.mark.skipif(os.cpu_count() < 2, reason="one core needs no schedule")
def test_small_kernels_become_a_megakernel_that_explain_draws():
    _, _, compiled = layers()
    assert compiled.plan.megakernel
    text = compiled.explain()
    assert "one launch: a megakernel of" in text
    assert "worker 1  |" in text


HARNESS = """
#include <pthread.h>
#include <string.h>
static Worker workers[WORKERS];
static Team team = {&plan, workers};
static void *work(void *thread) { run_queues(&team, (intptr_t)thread, WORKERS); return 0; }
int main(void) {
    for (int step = 0; step < 20; step++) {
        pthread_t threads[WORKERS];
        memset(workers, 0, sizeof workers);
        for (intptr_t at = 0; at < WORKERS; at++) pthread_create(&threads[at], 0, work, (void *)at);
        for (int at = 0; at < WORKERS; at++) pthread_join(threads[at], 0);
    }
    return team.faults;
}
"""


def sanitized(plan, inputs, rows, waits, workers, folder):
    """Runs the plan's own kernels and queues on plain threads, since ThreadSanitizer cannot see into OpenMP."""
    command = [*toolchain.require_compiler(), "-fsanitize=thread", "-O1", "-w", "-Wno-psabi", f"-I{toolchain.INCLUDE}"]
    objects = [folder / f"{number}.o" for number in range(len(plan.libraries))]
    for number, (library, built) in enumerate(zip(plan.libraries, objects, strict=True)):
        if not built.exists():
            source = library.source.replace("int kernel", f"int library{number}_kernel")
            subprocess.run([*command, "-c", "-xc", "-", "-o", built], input=source, text=True, check=True)

    def table(kind, name, rows):
        return f"{kind} {name}[] = {{{', '.join('{' + ', '.join(map(str, row)) + '}' for row in rows)}}};"

    sizes = {f"constant{at}": size for at, size in enumerate(plan.constants)} | {"arena": plan.arena, "output0": 4096}
    sizes |= {f"input{at}": x.nbytes for at, x in enumerate(inputs)} | {"scratch": workers * (plan.scratch + 128)}
    names = [f"library{call.library}_{call.name}" for call in plan.calls]
    firsts = np.cumsum([0, *(len(call.args) for call in plan.calls)])
    args = [f"arena + {x.at}" if x.kind == "arena" else f"{x.kind}{x.at}" for call in plan.calls for x in call.args]
    lines = [launch.driver_source(), f"#define WORKERS {workers}"]
    lines += [f"static _Alignas(64) char {name}[{size}];" for name, size in sizes.items()]
    lines += [f"int {name}(void *const *, char *, int64_t);" for name in set(names)]
    lines += [table("Step", "steps", zip(names, firsts, (call.tasks for call in plan.calls), strict=False))]
    lines += [table("Part", "parts", rows), table("Wait", "waits", waits), f"void *args[] = {{{', '.join(args)}}};"]
    stride = -(-plan.scratch // 64) * 64
    lines += [f"Plan plan = {{steps, 0, args, scratch, 0, 0, {stride}, parts, waits, {len(rows)}, WORKERS}};", HARNESS]
    program = [*command, *objects, "-xc", "-", "-o", folder / "run", "-lm", "-lpthread"]
    subprocess.run(program, input="\n".join(lines), text=True, check=True)
    # Without a fixed address space, the sanitizer of gcc 12 cannot start on a recent kernel.
    return subprocess.run(["setarch", "-R", folder / "run"], capture_output=True, text=True, timeout=300, check=False)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 3, 8])
def test_thread_sanitizer_finds_no_race_until_the_waits_are_removed(workers, tmp_path):
    _, inputs, compiled = layers()
    plan = replace(compiled.plan, calls=tuple(call for call in compiled.plan.calls if not call.once))
    assert any(stage.parts > 1 for stage in split_kernels(plan.calls, workers))
    parts, waits = launch.queues_of(plan.calls, set(), workers)
    clean = sanitized(plan, inputs, parts, waits, workers, tmp_path)
    assert (clean.returncode, clean.stderr) == (0, "")
    parts[:-workers, 5] = 0  # wait_count, in all but the last entry of each queue
    assert "data race" in sanitized(plan, inputs, parts, waits, workers, tmp_path).stderr
