"""Megakernels: their schedules, the static check, and their runs on any number of workers."""

import os
import subprocess
from dataclasses import replace
from math import prod
from random import Random

import numpy as np
import pytest
from extraction import assert_matches_reference, bound, random_program, random_term, trace
from msgspec import structs
from processes import in_new_process
from programs import random_function
from symbolic_programs import random_graph

from satura import Tensor
from satura.codegen.source import Footprint
from satura.compiler.pipeline import compile_graph
from satura.errors import ScheduleError
from satura.frontends.tensor.tensor import node_of
from satura.frontends.tensor.tracing import tracing
from satura.ir.graph.nodes import Graph
from satura.ir.graph.specialise import shape_at
from satura.ir.sizes import evaluate, guarding, hint, symbol
from satura.options import Options
from satura.plan.megakernel import at_sizes, split_kernels, tasks_of
from satura.plan.memory import LiveRange
from satura.plan.placing import placed_for_tasks
from satura.plan.plan import Call, Place, Plan
from satura.plan.tasks import Access, SplitKernel, schedule
from satura.plan.verify import verify_tasks
from satura.runtime import toolchain
from satura.runtime.cpu import executable, launch, queues
from satura.runtime.cpu.executable import CpuExecutable


def random_stages(random, workers):
    def touch(parts, writes):
        step, start = random.choice([0, 4, 8]), random.randrange(40)
        starts, columns = start + step * np.arange(parts), np.array([random.randrange(4) for _ in range(parts)])
        if random.random() < 0.3:  # Whole rows of four bytes, of which each part has some columns.
            starts, box = starts // 4 * 4, {(0, 4): (columns, np.minimum(columns + random.randint(1, 2), 4))}
            return Access(random.choice("ab"), writes, starts, starts + 4 * random.randint(1, 6), box)
        starts, length = starts // 4 * 4, 4 * random.randint(1, 3)
        return Access(random.choice("ab"), writes, starts, starts + length)

    counts = [random.choice([1, workers, random.randint(1, workers)]) for _ in range(random.randint(2, 14))]
    stages = [SplitKernel(n, random.random() ** 3, (touch(n, False), touch(n, False), touch(n, True))) for n in counts]
    return stages + random.choices(stages, k=4)  # Layers repeat.


def cells_of(starts, ends, box, part):
    at = np.arange(starts[part], ends[part])
    for (offset, row), (firsts, lasts) in box.items():
        at = at[(firsts[part] <= (at - offset) % row) & ((at - offset) % row < lasts[part])]
    return at


def is_safe(stages, tasks):
    """By brute force: there is a path of queues and waits between every two tasks that must not overlap."""
    before, owned = [], {}
    for number, task in enumerate(tasks):
        direct = owned.get(task.worker, [])[-1:] + [owned[worker][count - 1] for worker, count in task.waits]
        before.append(set(direct).union(*(before[x] for x in direct)))
        owned.setdefault(task.worker, []).append(number)

    def cells(task, only_writes):
        own = [x for x in stages[task.kernel].accesses if x.writes or not only_writes]
        return {(x.memory, at) for x in own for at in cells_of(x.starts, x.ends, x.box, task.part).tolist()}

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


def test_a_kernel_too_short_to_hand_over_stays_on_one_worker_unless_it_may_grow():
    first = SplitKernel(1, 1.0, (Access("a", True, np.array([0]), np.array([20])),))
    for seconds, may_grow, workers in [(0.01, False, [0, 0]), (0.01, True, [0, 1]), (1.0, False, [0, 1])]:
        tasks = schedule([first, SplitKernel(2, seconds, (halves(False, "a"),), may_grow)], 2, 0.1)
        assert [task.worker for task in tasks[1:]] == workers


def chain_of_scans(columns):
    with guarding() as guards, tracing([np.zeros((4, hint(columns)), np.float32)], True, [(4, columns)]) as traced:
        x = Tensor(traced.inputs[0])
        for _ in range(12):
            x = (x.cumsum(0) / 8).tanh()
        return Graph(tuple(traced.inputs), (node_of(x),), tuple(guards))


@pytest.mark.parametrize("columns", [2048, symbol(0, 2048)], ids=["static", "symbolic"])
def test_tiles_of_columns_wait_for_nothing_although_their_bytes_interleave(columns):
    plan = compile_graph(chain_of_scans(columns), Options(budget=0)).plan
    calls = at_sizes(plan.calls, [2048])
    assert len(calls) > 2
    assert not any(task.waits for task in tasks_of(calls, 2))
    bare = [structs.replace(x, footprints=tuple(replace(y, box=()) for y in x.footprints)) for x in calls]
    assert any(task.waits for task in tasks_of(bare, 2))


def test_sizes_that_keep_coming_get_a_schedule_of_their_own(monkeypatch):
    monkeypatch.setattr(queues, "_CALLS_TO_REPAY", 3)
    plan = replace(compile_graph(chain_of_scans(symbol(0, 2048)), Options(budget=0)).plan, megakernel=True)
    apart, fused = executable.bind(plan, {}, 1), executable.bind(plan, {}, 2)
    waits = []
    for columns in (5000, 1, 5000, 1, 5000, 1, 2048, 77):
        x = np.random.default_rng(columns).standard_normal((4, columns), np.float32)
        np.testing.assert_array_equal(*(each.run([x.ctypes.data], [columns]) for each in (apart, fused)))
        waits.append(len(fused.launcher._queues.waits))
    assert waits[0] == waits[2] == waits[7] > waits[4] == waits[6]


def test_memory_is_reused_only_where_that_adds_no_wait():
    """Each worker has a chain of its own. The packed arena gives the third tensor the place of the first, and the
    third is smaller, so a worker would write where the other may still be reading."""

    def call(*tensors):
        halves = (Footprint(at, at == len(tensors) - 1, 0, n // 2, (n // 2,), n) for at, (_, n) in enumerate(tensors))
        return Call(0, "", tuple(x for x, _ in tensors), 2, False, None, (2,), tuple(halves), 1.0)

    tensors = [(Place("arena", 0), 1024), (Place("arena", 1024), 1024), (Place("arena", 0), 512)]
    calls = (call(tensors[0]), call(*tensors[:2]), call(*tensors[1:]))
    tenants = tuple((x, LiveRange(n, at, min(at + 1, 2))) for at, (x, n) in enumerate(tensors))
    packed = Plan((), (), (), calls, (), 2048, 0, tenants=tenants)
    roomy = placed_for_tasks(packed, 2, 0.1)
    assert [sum(len(x.waits) for x in tasks_of(plan.calls, 2)) for plan in (packed, roomy)] == [1, 0]
    assert roomy.arena == 2560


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
    graph, inputs, apart = drawn(seed)
    fused = CpuExecutable(replace(apart.plan, megakernel=True), apart.memory, 3)
    assert_matches_reference(graph, inputs, fused.run([x.ctypes.data for x in inputs[:2]]))
    assert_within_footprints(apart, inputs, ())


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(x, marks=pytest.mark.slow) for x in range(3, 150))])
def test_a_task_of_symbolic_size_stays_within_its_footprint(seed):
    random, numbers = Random(seed), np.random.default_rng(0)
    graph, frozen = random_graph(random)
    apart = bound(graph, [None, None, *frozen], lambda space: random_program(*random_term(space, random), random))
    for sizes in [(1, 2), (random.randint(1, 40), random.randint(1, 40))]:
        inputs = [numbers.standard_normal(shape_at(x.shape, sizes), np.float32) for x in graph.inputs[:2]]
        assert_within_footprints(apart, inputs, sizes)


def assert_within_footprints(apart, inputs, sizes):
    """With all other memory poisoned, a part must write the same, and only within its footprint."""
    plan, numbers = apart.plan, np.random.default_rng(0)
    memory = {place: array.reshape(-1).view(np.uint8) for place, array in apart.memory.items()}
    memory |= {("input", at): inputs[at].reshape(-1).view(np.uint8) for at in plan.inputs}
    lengths = {("output", at): 8 * evaluate(prod(shape), sizes) for at, (shape, _) in enumerate(plan.outputs)}
    lengths |= {("slot", at): max(shape_at(slot, sizes)) for at, slot in enumerate(plan.slots)}
    memory |= {key: np.zeros(n, np.uint8) for key, n in (lengths | {("arena", 0): plan.arena}).items()}
    values, room = np.array(sizes, np.int64), max(plan.scratch, 0, *shape_at(plan.scratches, sizes))

    def run(call, tasks, memory):
        given = memory | {("sizes", 0): values}
        places = [given["arena", 0][x.at :] if x.kind == "arena" else given[x] for x in call.args]
        addresses, scratch = np.array([x.ctypes.data for x in places]), np.zeros(room + 64, np.uint8)
        kernel = toolchain.load(plan.libraries[call.library].code)[call.name]
        kernel.argtypes = [np.ctypeslib.ndpointer(), np.ctypeslib.ndpointer(), np.ctypeslib.ctypes.c_int64]
        for task in tasks:
            kernel(addresses, scratch[-scratch.ctypes.data % 64 :], task)

    for call, sized in zip(plan.calls, at_sizes(plan.calls, sizes), strict=True):
        # As if it wrote all of its arguments, so that no access is left out.
        every = structs.replace(sized, footprints=tuple(replace(x, writes=True) for x in sized.footprints))
        [kernel], count = split_kernels([every], 3), evaluate(call.tasks, sizes)
        for part in range(parts := kernel.parts):
            said = {writes: {key: np.zeros(len(x), bool) for key, x in memory.items()} for writes in (False, True)}
            for footprint, x in zip(sized.footprints, kernel.accesses, strict=True):
                cells = cells_of(x.starts, np.minimum(x.ends, len(memory[x.memory])), x.box, part)
                for writes in {False, footprint.writes}:
                    said[writes][x.memory][cells] = True
            noise = {key: numbers.integers(256, size=len(x), dtype=np.uint8) for key, x in memory.items()}
            poisoned = {key: np.where(said[False][key], x, noise[key]) for key, x in memory.items()}
            before = {key: x.copy() for key, x in poisoned.items()}
            tasks = range(count * part // parts, count * (part + 1) // parts)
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


def sanitized(plan, inputs, tables, workers, folder):
    """Runs the plan's own kernels and queues on plain threads, since ThreadSanitizer cannot see into OpenMP."""
    command = [*toolchain.require_compiler(), "-fsanitize=thread", "-O1", "-w", "-Wno-psabi", f"-I{toolchain.INCLUDE}"]
    objects = [folder / f"{number}.o" for number in range(len(plan.libraries))]
    for number, (library, built) in enumerate(zip(plan.libraries, objects, strict=True)):
        if not built.exists():
            source = library.source.replace("int kernel", f"int library{number}_kernel")
            subprocess.run([*command, "-c", "-xc", "-", "-o", built], input=source, text=True, check=True)

    def table(kind, name, rows):
        return f"{kind} {name}[] = {{{', '.join('{' + ', '.join(map(str, row)) + '}' for row in rows)}}};"

    sizes = {f"constant{at}": size for at, size in enumerate(plan.constants)} | {
        "arena": plan.arena,
        "output0": 1 << 16,
    }
    sizes |= {f"input{at}": x.nbytes for at, x in enumerate(inputs)} | {"scratch": workers * (plan.scratch + 128)}
    names = [f"library{call.library}_{call.name}" for call in plan.calls]
    firsts = np.cumsum([0, *(len(call.args) for call in plan.calls)])
    args = [f"arena + {x.at}" if x.kind == "arena" else f"{x.kind}{x.at}" for call in plan.calls for x in call.args]
    lines = [launch.driver_source(), f"#define WORKERS {workers}"]
    lines += [f"static _Alignas(64) char {name}[{size}];" for name, size in sizes.items()]
    lines += [f"int {name}(void *const *, char *, int64_t);" for name in set(names)]
    lines += [table("Step", "steps", zip(names, firsts, (call.tasks for call in plan.calls), strict=False))]
    lines += [
        table(kind, f"{kind.lower()}s", rows) for kind, rows in zip(["Part", "Wait", "Pace"], tables, strict=True)
    ]
    lines += [f"void *args[] = {{{', '.join(args)}}};"]
    stride = -(-plan.scratch // 64) * 64
    fields = f"steps, 0, args, scratch, 0, 0, {stride}, parts, waits, {len(tables.parts)}, WORKERS, 0, 0, paces"
    lines += [f"Plan plan = {{{fields}}};", HARNESS]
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
    tables = queues.queues_of(plan.calls, {Place("constant", at) for at in range(len(plan.constants))}, workers)
    clean = sanitized(plan, inputs, tables, workers, tmp_path)
    assert (clean.returncode, clean.stderr) == (0, "")
    tables.parts[:-workers, 5] = 0  # wait_count, in all but the last entry of each queue
    assert "data race" in sanitized(plan, inputs, tables, workers, tmp_path).stderr


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 3])
def test_thread_sanitizer_finds_no_race_between_boxes_that_do_not_meet(workers, tmp_path):
    plan = compile_graph(chain_of_scans(2048), Options(budget=0)).plan
    tables = queues.queues_of(plan.calls, set(), workers)
    assert not tables.parts[:-workers, 5].any()
    clean = sanitized(plan, [np.zeros((4, 2048), np.float32)], tables, workers, tmp_path)
    assert (clean.returncode, clean.stderr) == (0, "")
