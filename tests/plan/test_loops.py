"""Loops from the graph to the runtimes, against NumPy's."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
import safetensors
from loop_programs import F32, PROGRAMS, TABLE, assert_close, graph_of, halving, normal, recurrence, recurrence_in_numpy
from seeds import seeds

from satura.compiler.pipeline import compile_graph
from satura.composite import linalg, loops, views
from satura.composite import pointwise as pw
from satura.errors import DTypeError, ShapeError
from satura.ir.graph.nodes import Carried, Final, Graph, Input, Loop, Reduce, constant, walk
from satura.ir.graph.printing import show
from satura.ir.graph.reference import evaluate
from satura.ir.graph.verify import verify
from satura.ir.sizes import symbol
from satura.options import Options
from satura.partition.regions import partition
from satura.runtime import plan_files
from satura.runtime.binding import host_memory

GPUS = ["cuda:emulated", "metal:emulated", "webgpu"]


@pytest.fixture(autouse=True)
def cache():
    """The tests share one memo, since most of their regions are the same few copies and counters."""


def built(graph, arrays, device="cpu"):
    compiled = compile_graph(graph, Options(budget=0, device=device))
    return compiled, compiled.bind({x.position: arrays[x.position] for x in graph.inputs if x.frozen})


def call(executable, arrays, *sizes):
    return executable.run([arrays[at].ctypes.data for at in executable.plan.inputs], sizes)


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_reference_runs_loops(name):
    build, in_numpy, arrays, frozen = PROGRAMS[name]
    verify(graph := graph_of(build, arrays, frozen))
    assert_close(evaluate(graph, arrays), in_numpy(*arrays))


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("device", ["cpu", *(pytest.param(x, marks=pytest.mark.slow) for x in GPUS)])
def test_a_plan_runs_loops(device, name):
    build, in_numpy, arrays, frozen = PROGRAMS[name]
    _, executable = built(graph_of(build, arrays, frozen), arrays, device)
    for _ in range(2):
        assert_close(call(executable, arrays), in_numpy(*arrays))


@pytest.mark.parametrize("device", ["cpu", *(pytest.param(x, marks=pytest.mark.slow) for x in GPUS)])
def test_one_saved_plan_serves_every_count(device, tmp_path, monkeypatch):
    x, w = normal(9, 3, 16), normal(16, 16) / 2
    graph = graph_of(recurrence, [x, w], [1], [(symbol(0, 9), 3, 16), w.shape])
    compiled, executable = built(graph, [x, w], device)
    assert "loop 1: s0 turns" in compiled.explain()
    plan_files.save(path := tmp_path / "plan", [(executable.plan, host_memory(executable))], None)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["version"] == "4"
    if device == "cpu":
        monkeypatch.setenv("CC", "false")
    [loaded], _ = plan_files.load(path)
    for count in (9, 1, 150):
        x = normal(count, 3, 16)
        assert_close(call(loaded, [x], count), recurrence_in_numpy(x, w))


def test_a_plan_does_not_grow_with_the_count_and_copies_no_stack_in_a_turn():
    arrays = [normal(900, 3, 16), normal(16, 16)]
    plan = built(graph_of(recurrence, arrays, [1]), arrays)[0].plan
    [loop], calls = plan.loops, [x for x in plan.calls if not x.once]
    assert (loop.count, len(calls) < 15) == (900, True)
    assert sum(("output", 1) in x.args for x in calls[loop.first : loop.end]) == 1


def test_what_no_turn_changes_is_computed_before_the_loop():
    def build(x, w):
        return loops.scan(lambda _, s: ([pw.mul(s[0], pw.tanh(linalg.linear(x, w)))], []), [x], 9)[0]

    regions, _ = partition(graph_of(build, [normal(3, 16), normal(16, 16)]))
    assert [x.loops for x in regions if any(isinstance(node, Reduce) for node in walk(x.body.outputs))] == [()]


def test_a_stack_that_nothing_reads_is_not_made():
    arrays = [normal(900, 3, 16), normal(16, 16) / 2]
    compiled, executable = built(graph_of(lambda *x: recurrence(*x)[:1], arrays, [1]), arrays)
    assert compiled.plan.arena < 1.5 * arrays[0].nbytes
    assert_close(call(executable, arrays), recurrence_in_numpy(*arrays)[:1])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:emulated", marks=pytest.mark.slow)])
def test_a_fault_ends_a_loop(device):
    arrays = [normal(40) * 9, TABLE + 1, np.array(2)]
    with pytest.raises(IndexError):
        call(built(graph_of(halving, arrays), arrays, device)[1], arrays)


def test_an_input_is_updated_in_place_through_a_loop():
    def build(x):
        return loops.scan(lambda _, s: ([pw.add(s[0], 1)], []), [x], 9)[0]

    x = np.zeros(5000, np.float32)
    compiled, executable = built(replace(graph_of(build, [x]), updates=((0, 0),)), [x])
    assert (call(executable, [x]), compiled.plan.arena, set(x)) == ([], 0, {9})


@pytest.mark.parametrize("seed", seeds(4, 40))
def test_random_nests_keep_every_tensor_until_its_last_reader(seed):
    """All tensors have one shape, so any may take the memory of any other, and few kernels have to be built."""
    random, arrays = Random(seed), [normal(8), normal(9)[1:].copy()]

    def grow(known, depth):
        known = list(known)
        for _ in range(random.randint(1, 3)):
            x, y, kind = *random.choices(known, k=2), random.random()
            if kind < 0.5 or depth == 3:
                new = pw.add(views.flip(x, [0]), y) if kind < 0.25 else pw.tanh(x)
                known.append(pw.Cast(new, F32))
                continue
            initial = random.choices(known, k=random.randint(1, 3))

            def step(_, state, known=known):
                return random.choices([*grow([*known, *state], depth + 1)[len(known) - 1 :]], k=len(state)), []

            if kind < 0.85:
                known += loops.scan(step, initial, 4)[0]
            else:
                sides = [lambda: step(None, initial)[0]] * 2  # noqa: B023
                known += loops.branch(pw.lt(views.take_one(y, 0, 0), 0), *sides, known)
        return known

    graph = graph_of(lambda *inputs: grow(grow(inputs, 0), 0)[-4:], arrays)
    assert_close(call(built(graph, arrays)[1], arrays), evaluate(graph, arrays))


def test_a_body_is_printed_inside_its_loop():
    x = Input(0, (2,), F32, False)
    state = Carried(0, (2,), F32, False, 1)
    graph = Graph((x,), (Final(Loop((state,), (x,), (pw.mul(state, pw.exp(x)),), 5, None), 0),))
    assert show(graph).splitlines()[1:] == [
        "  t0: f32[2] = state 0",
        "t1: f32[2] = exp(in0)",
        "  t2: f32[2] = mul(t0, t1)",
        "t3 = loop 5 times (t0 = in0 then t2)",
        "t4: f32[2] = state 0 after t3",
        "return t4",
    ]


def test_a_loop_that_is_put_together_wrongly_is_refused():
    x, state = Input(0, (2,), F32, False), Carried(0, (2,), F32, False, 1)
    good = {"state": (state,), "initial": (x,), "following": (pw.exp(state),), "count": 5, "condition": None}
    for change, error, message in [
        ({"following": (constant(0, F32, (3,)),)}, ShapeError, "one shape"),
        ({"initial": (state,)}, ShapeError, "outside the turns"),
        ({"count": None}, ShapeError, "a count of 1 or more, or a condition"),
        ({"condition": 0}, DTypeError, "one bool"),
    ]:
        with pytest.raises(error, match=message):
            verify(Graph((x,), (Final(Loop(*(good | change).values()), 0),)))
    with pytest.raises(ShapeError, match="outside the turns"):
        verify(Graph((x,), (pw.add(Final(Loop(*good.values()), 0), state),)))
    with pytest.raises(ShapeError, match=r"gives shape \(1,\) in place of \(2,\)"):
        loops.scan(lambda _, s: ([views.narrow(s[0], 0, 0, 1)], []), [x], 9)
