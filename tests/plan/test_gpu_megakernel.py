"""A whole plan as one cooperative launch on CUDA."""

from dataclasses import replace
from itertools import groupby
from random import Random
from unittest import mock

import numpy as np
import pytest
from extraction import LIMITS, assert_matches_reference, random_gpu_program, trace
from mock_devices import driver  # noqa: F401
from msgspec import structs
from programs import random_function

import satura
from satura.codegen.gpu.megakernel import device_functions
from satura.compiler.pipeline import compile_graph
from satura.egraph.space import SearchSpace
from satura.errors import DeviceError
from satura.options import Options
from satura.partition.naming import name_axes
from satura.partition.regions import partition
from satura.plan import gpu_megakernel
from satura.plan.linking import link
from satura.plan.plan import Library
from satura.runtime.binding import bind
from satura.runtime.cuda import nvrtc
from satura.runtime.gpu.devices import build, describe
from satura.runtime.gpu.executable import GpuExecutable
from satura.search.backends import build_binary, generate_source
from satura.search.graph import end_to_end, gpu_launch_mode
from satura.search.modelled.evolution import ModelledSearch

EMULATED = describe("cuda:emulated")
NUMBERS = np.random.default_rng(0)
X, W = NUMBERS.standard_normal((1, 96), np.float32), NUMBERS.standard_normal((3, 96, 96), np.float32) / 10


def layers(x):
    for weight in W:
        x = (x @ weight.copy()).cumsum(-1) / 10
    return x


def wanted(x):
    for weight in W:
        x = (x @ weight).cumsum(-1) / 10
    return x


@pytest.fixture(scope="module")
def example():
    """A plan, its weights, and the device functions that its megakernel was made of."""
    graph, inputs = trace(layers, X)
    with mock.patch.object(gpu_megakernel, "fuse", wraps=gpu_megakernel.fuse) as fuse:
        plan = compile_graph(graph, Options(device="cuda:emulated", budget=0)).plan
    return plan, dict(enumerate(inputs[1:], 1)), fuse.call_args.args[1]


def on_workers(plan, functions, workers, change=lambda tasks: tasks, threads=0):
    device, calls = replace(EMULATED, cores=workers), [call for call in plan.calls if not call.once]
    tasks = change(gpu_megakernel.checked_tasks(calls, workers, 1e-6))
    threads = max(threads, *(call.launch.threads for call in calls))
    source, call = gpu_megakernel.fuse(plan, functions, calls, tasks, threads, device)
    return replace(gpu_launch_mode.with_megakernel(plan, source, call, device), megakernel=True)


def test_a_chain_of_small_kernels_is_one_launch(example):
    plan, weights, _ = example
    program = bind(plan, weights, 1)
    program.run([X.ctypes.data])  # The first call also packs the weights.
    program.queue.transactions = {}
    for scale in (1, -2, 3):  # The counters are never reset.
        x = X * scale
        np.testing.assert_allclose(program.run([x.ctypes.data])[0], wanted(x), atol=1e-4)
    assert list(program.queue.transactions) == ["megakernel"]


def test_regions_from_the_memo_make_the_same_megakernel(monkeypatch):
    graph, options = trace(lambda x: x.cumsum(-1)[:, ::2].exp(), X)[0], Options(device="cuda:emulated", budget=0)
    searched = compile_graph(graph, options).plan
    monkeypatch.delattr(ModelledSearch, "run")
    remembered = compile_graph(graph, options).plan
    assert remembered.megakernel
    assert remembered.libraries[-1].source == searched.libraries[-1].source


def test_a_missing_wait_is_a_race(example):
    plan, weights, functions = example

    def without_one(tasks):
        at = next(at for at, task in enumerate(tasks) if task.waits)
        return [*tasks[:at], replace(tasks[at], waits=tasks[at].waits[1:]), *tasks[at + 1 :]]

    with pytest.raises(DeviceError, match=r"race .* another group"):
        bind(on_workers(plan, functions, 3, without_one), weights, 1).run([X.ctypes.data])


@pytest.mark.slow
def test_a_wait_that_cannot_end_is_a_deadlock(example):
    plan, weights, functions = example
    broken = on_workers(plan, functions, 3, lambda tasks: [replace(x, waits=((x.worker, 2),)) for x in tasks])
    with pytest.raises(DeviceError, match="deadlock"):
        bind(broken, weights, 1).run([X.ctypes.data])


@pytest.mark.slow
@pytest.mark.parametrize("after", ["epoch + waits[at].count);\n    }\n", "break;\n      }\n    }\n"])
def test_each_barrier_of_a_worker_is_needed(example, after):
    plan = on_workers(example[0], example[2], 3)
    source = plan.libraries[-1].source
    assert after + "    barrier();\n" in source
    source = source.replace(after + "    barrier();\n", after)
    broken = replace(plan, libraries=(*plan.libraries[:-1], Library(source, build(source, EMULATED))))
    with pytest.raises(DeviceError, match=r"race|divergence"):
        bind(broken, example[1], 1).run([X.ctypes.data])


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))])
def test_random_programs_on_any_number_of_workers(seed):
    random, calls = Random(f"megakernel {seed}"), []
    while len(calls) < 2:
        function, arrays = random_function(random)
        graph, inputs = trace(function, *arrays)
        regions, outputs = partition(graph)
        calls = [region for region in regions if not region.fixed]
    steps, functions = [], {}
    for region in regions:
        program = random_gpu_program(SearchSpace(name_axes(region.body), LIMITS), random, EMULATED)
        binary = generate_source(program, len(region.inputs + region.outputs), EMULATED)
        functions[binary.source.text] = device_functions(program)
        steps.append((region, build_binary(binary, EMULATED) if region.fixed or binary.source.buffers else binary))
    plan = link(graph.inputs, outputs, steps, "cuda:emulated")
    plan = on_workers(plan, functions, random.choice([1, 2, 3, 5, 17]), threads=random.choice([128, 256, 1024]))
    program = bind(plan, {x.position: inputs[x.position] for x in graph.inputs if x.frozen}, 1)
    for _ in range(2):
        assert_matches_reference(graph, inputs, program.run([inputs[at].ctypes.data for at in plan.inputs]))
        program.poison(0xFF)


@pytest.mark.parametrize("target", ["cuda:h100", pytest.param("cuda:a100", marks=pytest.mark.slow)])
def test_a_cubin_is_built_explained_and_saved(target, tmp_path):
    satura.compile(layers, X, device=target, budget=0).save(tmp_path / "plan")
    loaded = satura.load(tmp_path / "plan")
    plan = loaded._programs[0].runnable.plan
    assert "one launch: a megakernel" in loaded.explain()
    used = nvrtc.usage(plan.libraries[plan.cooperative.library].code)["megakernel"]
    assert used.spilled_bytes == 0
    assert used.registers * plan.cooperative.launch.threads <= 65536


def test_the_driver_gets_one_cooperative_launch_if_it_has_the_multiprocessors(example, driver):  # noqa: F811
    plan, weights = replace(example[0], target="cuda:h100"), example[1]
    driver.libraries.update({library.code: library for library in plan.libraries})
    bound = bind(plan, weights, 1)
    (x, _), (y, found) = driver.tensor(X[0]), driver.tensor(np.zeros(96, np.float32))
    bound.run_on_device([x], [y], 7)
    driver.finish()
    np.testing.assert_allclose(found, wanted(X)[0], atol=1e-4)
    packing = sum(call.once for call in plan.calls)
    assert (driver.calls["cuLaunchCooperativeKernel"], driver.calls["cuLaunchKernel"]) == (1, packing)
    driver.calls.clear()
    too_many = replace(plan, cooperative=structs.replace(plan.cooperative, tasks=133))
    np.testing.assert_allclose(GpuExecutable(too_many, bound.memory).run([X.ctypes.data])[0], wanted(X), atol=1e-4)
    assert not driver.calls["cuLaunchCooperativeKernel"]


def test_a_megakernel_and_its_rival_are_each_timed_as_one_call_with_a_cold_l2(example, driver, monkeypatch):  # noqa: F811
    plan, weights = replace(example[0], target="cuda:h100"), example[1]
    driver.libraries.update({library.code: library for library in plan.libraries})
    monkeypatch.setattr(end_to_end, "_TURNS", 1)
    rivals = [bind(replace(plan, megakernel=fused), weights, 1) for fused in (False, True)]
    end_to_end.time_pair([(rival, lambda rival: rival.run([X.ctypes.data])) for rival in rivals])
    events = [at for at, step in enumerate(driver.log) if step == "event"]
    starts, ends = events[::2], events[1::2]
    spans = [tuple(driver.log[start + 1 : end]) for start, end in zip(starts, ends, strict=True)]
    apart = tuple(call.name for call in plan.calls if not call.once)
    assert [span for span, _ in groupby(spans)] == [apart, ("megakernel",)] * 2
    [evicted] = {driver.log[start - 1] for start in starts}
    assert evicted >= driver.devices[0]["L2_CACHE_SIZE"]


@pytest.mark.parametrize(("measured", "fused"), [((2.0, 1.0), True), ((1.0, 2.0), False), (None, True)])
def test_the_clock_chooses_between_them_and_else_the_model(monkeypatch, measured, fused):
    monkeypatch.setattr(end_to_end.EndToEndTimer, "seconds", lambda self, key, rivals: measured)
    graph, _ = trace(lambda x: x.cumsum(-1)[:, ::2].exp(), X)
    assert compile_graph(graph, Options(device="cuda:emulated", budget=0)).plan.megakernel == fused


@pytest.mark.parametrize("target", ["metal:m2", "webgpu:baseline"])
def test_other_devices_promise_no_progress_between_groups(target):
    plan = compile_graph(trace(lambda x: x.cumsum(-1)[:, ::2].exp(), X)[0], Options(device=target, budget=0)).plan
    assert len(plan.calls) > 1
    assert (plan.megakernel, plan.cooperative) == (False, None)
