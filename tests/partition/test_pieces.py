"""Concatenations are written part by part, and give what NumPy's do."""

from functools import partial
from itertools import pairwise
from random import Random

import numpy as np
import pytest
from extraction import random_gpu_program, random_program, random_term, run, trace
from seeds import seeds

import satura
from satura import Tensor
from satura.compiler.pipeline import compile_graph
from satura.composite import indexing
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input, Unary
from satura.ir.sizes import symbol
from satura.ir.values.nodes import IndexTest, Load, walk
from satura.options import Options
from satura.partition.naming import name_axes
from satura.partition.regions import partition
from satura.runtime.gpu.devices import describe


def named_regions(function, *shapes):
    graph, _ = trace(function, *(np.zeros(shape, np.float32) for shape in shapes))
    return [name_axes(region.body) for region in partition(graph)[0]]


def has_tests(roots):
    return any(isinstance(x, IndexTest) for x in walk(roots))


@pytest.mark.parametrize("dim", [0, 1])
def test_any_number_of_parts_is_one_region_with_a_write_for_each(dim):
    shapes = [(n % 5 + 1, 7) if dim == 0 else (7, n % 5 + 1) for n in range(80)]
    [roots] = named_regions(lambda *xs: Tensor.cat([x.exp() for x in xs], dim), *shapes)
    assert len(roots) == 80
    assert not has_tests(roots)


@pytest.mark.parametrize(
    ("join", "shapes"),
    [
        (lambda cat, *xs: cat([x[:, 1:, 1:].reshape(-1) for x in xs], 0), [(3, 5, 7), (2, 6, 4), (4, 3, 9)]),
        (lambda cat, *xs: cat([x.T.reshape(-1, 3) for x in xs], 0) * 2, [(12, 5), (18, 7)]),
    ],
)
def test_reshaped_parts_are_read_with_no_division(join, shapes):
    [roots] = named_regions(partial(join, Tensor.cat), *shapes)
    assert not has_tests(roots)
    assert all(x.address.is_affine for x in walk(roots) if isinstance(x, Load))
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    fast = satura.compile(partial(join, Tensor.cat), *arrays, budget=0)
    np.testing.assert_array_equal(fast(*arrays), join(np.concatenate, *arrays))


def test_a_rotary_embedding_is_two_writes_that_share_their_axes():
    [(low, high)] = named_regions(lambda x, c: x * c + Tensor.cat([-x[:, 8:], x[:, :8]], 1) * c, (5, 16), (5, 16))
    assert low.axes == high.axes
    assert not has_tests([low, high])


@pytest.mark.parametrize(("count", "regions"), [(2, 1), (9, 2)])
def test_a_fold_selects_from_few_parts_and_reads_many_from_memory(count, regions):
    assert len(named_regions(lambda *xs: Tensor.cat(xs, 1).sum(1), *[(4, 9)] * count)) == regions


def random_joins(random):
    """Nested concatenations of one input's slices, as a function for NumPy and for Tensor."""
    seed = random.random()

    def function(x, cat):
        random = Random(seed)

        def piece(rows, columns, depth):
            dim = random.randrange(2)
            length = (rows, columns)[dim]
            if not depth or length == 1:
                top, left = random.choice([0, random.randint(0, 24 - rows)]), random.randint(0, 24 - columns)
                part = x[top : top + rows, left : left + columns]
                return part * random.randint(2, 9) if random.random() < 0.5 else part
            edges = [0, *sorted(random.sample(range(1, length), min(length - 1, random.choice([1, 2, 6])))), length]
            sizes = [(b - a, columns) if dim == 0 else (rows, b - a) for a, b in pairwise(edges)]
            joined = cat([piece(*size, random.randrange(depth)) for size in sizes], dim)
            return joined + piece(rows, columns, 0) if random.random() < 0.3 else joined

        y = piece(24, 24, 2)
        return random.choice([y, y.T, y[3:, ::-1], y.reshape(-1, 8), y.sum(0)])

    return function


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:emulated", marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", seeds(2, 60))
def test_random_programs_for_nested_concatenations(seed, device):
    random = Random(seed)
    function, x = random_joins(random), np.arange(24 * 24, dtype=np.float32).reshape(24, 24)
    graph, inputs = trace(lambda x: function(x, Tensor.cat), x)
    gpu = None if device == "cpu" else describe(device)

    def pick(space):
        return random_gpu_program(space, random, gpu) if gpu else random_program(*random_term(space, random), random)

    np.testing.assert_equal(run(graph, inputs, pick, gpu)[0], function(x, np.concatenate))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:emulated", marks=pytest.mark.slow)])
@pytest.mark.parametrize("keeps_front", [False, True])
def test_parts_do_not_overwrite_a_tensor_that_other_parts_read(keeps_front, device):
    def function(x, cat):
        y = x.cumsum(0)  # It is stored, and dies with the concatenation.
        parts = [y[:3000], y[1500:3500]] if keeps_front else [y[2500:4500], y[2000:]]
        return cat(parts, 0).cumsum(0)

    x = np.random.default_rng(0).integers(-3, 4, 5000).astype(np.int32)
    executable = compile_graph(trace(lambda x: function(x, Tensor.cat), x)[0], Options(device=device, budget=0)).bind(
        {}
    )
    np.testing.assert_equal(executable.run([x.ctypes.data])[0], function(x, np.concatenate))


def test_parts_of_symbolic_lengths():
    a, b = symbol(0, 5), symbol(1, 9)
    x, y = (Input(n, (3, size), DType.float32, False) for n, size in enumerate((a, b)))
    parts = [x, y, Unary("neg", x), y, x, y]
    graph = Graph((x, y), (indexing.concatenate(parts, 1),))
    assert not has_tests(name_axes(graph))
    executable = compile_graph(graph, Options(budget=0)).bind({})
    for sizes in [(1, 1), (5, 9), (70, 2)]:
        p, q = (np.random.default_rng(size).standard_normal((3, size), np.float32) for size in sizes)
        [found] = executable.run([p.ctypes.data, q.ctypes.data], sizes)
        np.testing.assert_equal(found, np.concatenate([p, q, -p, q, p, q], 1))
