"""Wide tensors that several sums read: which are stored, which regions are joined, and that all of it is right."""

from dataclasses import replace

import numpy as np
import pytest
from extraction import trace

from satura.compiler.pipeline import compile_graph
from satura.ir.graph.reference import evaluate
from satura.options import Options
from satura.partition import prices
from satura.partition.joining import joinable, joined
from satura.partition.regions import partition
from satura.search.graph import borders
from satura.targets.host import host

BATCH, ROWS, COLUMNS = 4, 200, 170


@pytest.fixture(autouse=True)
def _nothing_is_cached(monkeypatch):
    monkeypatch.setattr(prices, "CACHED_BYTES", 0)


def arrays(depth=8):
    numbers = np.random.default_rng(0)
    return [numbers.standard_normal((BATCH, n, depth), np.float32) for n in (ROWS, COLUMNS)]


def kernel_sums(x, y):
    weights = (x @ y.transpose(-1, -2)).tanh()
    return weights @ y, weights.transpose(-1, -2) @ x, (weights * weights).transpose(-1, -2) @ x


def test_sums_along_the_same_axis_share_a_region():
    regions, _ = partition(trace(kernel_sums, *arrays())[0])
    assert sorted([x.shape[1] for x in region.outputs] for region in regions) == [[COLUMNS, COLUMNS], [ROWS]]


def test_a_deep_product_is_stored_since_that_costs_less(monkeypatch):
    monkeypatch.setattr(prices, "CACHED_BYTES", 1 << 20)
    regions, _ = partition(trace(kernel_sums, *arrays(depth=80))[0])
    assert BATCH * ROWS * COLUMNS in [x.size for region in regions for x in region.outputs]


def test_what_a_maximum_reads_is_computed_once():
    def fn(x, y):
        weights = (x @ y.transpose(-1, -2)).softmax(-1)
        return weights @ y, weights.transpose(-1, -2) @ x

    regions, _ = partition(trace(fn, *arrays())[0])
    assert sum({0, 1} <= {getattr(x, "position", None) for x in region.inputs} for region in regions) == 1


def test_regions_are_joined_only_with_a_task_for_each_core():
    regions, _ = partition(trace(kernel_sums, *arrays())[0])
    assert not joinable(regions, cores=BATCH + 1)
    (region,) = joined(regions, joinable(regions, cores=BATCH))
    assert len(region.outputs) == 3


@pytest.mark.slow
def test_one_pass_is_taken_and_is_right(monkeypatch):
    monkeypatch.setattr("satura.compiler.pipeline.describe", lambda _: replace(host(), cores=2))
    monkeypatch.setattr(borders, "LEAST_WORK", 0)
    graph, inputs = trace(kernel_sums, *arrays())
    compiled = compile_graph(graph, Options(budget=0))
    assert "one-pass" in compiled.explain()
    found = compiled.bind({}).run([x.ctypes.data for x in inputs])
    for got, want in zip(found, evaluate(graph, inputs), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-3)
