"""Compiled sorts on each kind of device, against NumPy's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from test_gpu_programs import DEVICES

from satura.compiler.pipeline import compile_graph
from satura.composite import selection, sorting
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input, Scan, walk
from satura.ir.graph.reference import evaluate
from satura.ir.graph.specialise import shape_at, specialised
from satura.ir.graph.verify import verify
from satura.ir.sizes import guarding, symbol
from satura.options import Options
from satura.rewrites.sorts import fitted_sorts
from satura.runtime.gpu.devices import describe
from satura.targets.host import host

slow = pytest.mark.slow


def graph_of(function, shape, dtype=DType.float32):
    x = Input(0, shape, dtype, False)
    with guarding() as guards:
        return Graph((x,), tuple(function(x)), tuple(guards))


def numbers(shape, dtype=DType.float32):
    random = np.random.default_rng(0)
    if dtype is DType.int64:
        return random.integers(-9, 9, shape) * (2**58 + 2**29)
    x = random.standard_normal(shape).round(2).astype(dtype.numpy)
    return np.where(random.random(shape) < 0.01, np.nan, x).astype(dtype.numpy)


def sorts(graph):
    return [x for x in walk(graph.outputs) if isinstance(x, Scan) and x.fn == "sort"]


# Each is a function of nodes, and the same of arrays and their stable order. Both work along the first dim.
PROGRAMS = {
    "values": (lambda x: sorting.sort(x, 0, stable=False)[:1], lambda values, order: [values]),
    "both": (lambda x: sorting.sort(x, 0, stable=False), lambda values, order: [values, order]),
    "top": (lambda x: selection.top_k(x, 2, 0, largest=False), lambda values, order: [values[:2], order[:2]]),
    "middle": (
        lambda x: selection.select(x, x.shape[0] // 2, 0),
        lambda values, order: [y[len(y) // 2][None] for y in (values, order)],
    ),
}


def assert_right(name, x, found):
    order = np.argsort(x, 0, kind="stable")
    for got, wanted in zip(found, PROGRAMS[name][1](np.take_along_axis(x, order, 0), order), strict=True):
        np.testing.assert_array_equal(got, wanted)


def check_compiled(name, shape, dtype=DType.float32, device="cpu", every=((),), budget=0):
    graph = graph_of(PROGRAMS[name][0], shape, dtype)
    executable = compile_graph(graph, Options(device=device, budget=budget)).bind({})
    for sizes in every:
        x = numbers(shape_at(shape, sizes), dtype)
        assert_right(name, x, executable.run([x.ctypes.data], sizes))


@pytest.mark.parametrize("cores", [2, 3, 8, 64])
def test_pieces_of_a_long_line_merge_at_any_length(cores):
    graph = fitted_sorts(graph_of(PROGRAMS["values"][0], (symbol(0, 1 << 20),)), replace(host(), cores=cores))
    verify(graph)
    assert len(sorts(graph)) > 1
    for length in (1, 5, 64, 1001):
        x = numbers(length)
        assert_right("values", x, evaluate(specialised(graph, [length]), [x]))


def test_lines_that_keep_all_cores_busy_are_not_cut():
    graph = graph_of(PROGRAMS["values"][0], (100_000, 8))
    assert fitted_sorts(graph, replace(host(), cores=8)).outputs == graph.outputs


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(("dtype", "passes"), [(DType.float32, 1), (DType.int16, 1), (DType.float64, 2)])
def test_values_cost_no_sort_beside_their_positions(dtype, passes, descending):
    graph = graph_of(lambda x: sorting.sort(x, 0, descending, stable=False), (100,), dtype)
    assert len(sorts(fitted_sorts(graph, host()))) == passes


@pytest.mark.parametrize("length", [7, 2100])
@pytest.mark.parametrize("dtype", [DType.float32, DType.int64])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_gpu_gets_no_sort(name, dtype, length):
    graph = fitted_sorts(graph_of(PROGRAMS[name][0], (length, 2), dtype), describe("cuda:emulated"))
    verify(graph)
    assert not sorts(graph)
    x = numbers((length, 2), dtype)
    assert_right(name, x, evaluate(graph, [x]))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("values", (20_001,), DType.float32),
        ("middle", (700, 3), DType.float32),
        pytest.param("both", (300, 5, 2), DType.float32, marks=slow),
        pytest.param("both", (20_001,), DType.int64, marks=slow),
        pytest.param("top", (3001, 4), DType.float64, marks=slow),
        pytest.param("top", (3001, 4), DType.float16, marks=slow),
    ],
)
def test_on_the_cpu(name, shape, dtype):
    check_compiled(name, shape, dtype)


@slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_measured_search(name):
    check_compiled(name, (600, 40), budget=3)


@slow
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("rows", [(), (symbol(1, 3),)])
def test_one_plan_takes_any_length(name, rows):
    every = [sizes[: 1 + len(rows)] for sizes in [(2, 1), (37, 5), (20_000, 2), (100_003, 1)]]
    check_compiled(name, (symbol(0, 20_000, lo=2), *rows), every=every)


@slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "length"), [("both", 40), ("both", 2060), ("top", 1500), ("middle", 33)])
def test_on_a_gpu(name, length, device):
    check_compiled(name, (length, 2), device=device)


@slow
@pytest.mark.parametrize("device", DEVICES)
def test_one_gpu_plan_takes_any_length(device):
    check_compiled("values", (symbol(0, 50), 2), device=device, every=[(1,), (301,)])


def test_sorts_of_two_lengths_share_a_file():
    x = np.random.default_rng(0).standard_normal((3, 5), np.float32)
    fast = torch.compile(lambda x: x.sort(0)[0] + x.sort(1)[0], backend="satura", options={"budget": 0, "strict": True})
    np.testing.assert_array_equal(fast(torch.from_numpy(x)), np.sort(x, 0) + np.sort(x, 1))
