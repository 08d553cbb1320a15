"""Gathers and scatters under random tilings, against loops in NumPy."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from extraction import random_gpu_program, random_program, random_term, run, trace
from seeds import seeds

import satura
from satura import Tensor
from satura.composite import indexing
from satura.frontends.tensor.tensor import node_of
from satura.ir.tiles.program import all_blocks
from satura.ir.values.nodes import Lookup
from satura.partition.regions import partition
from satura.runtime.gpu.devices import describe
from satura.search.modelled.evolution import ModelledSearch
from satura.targets.host import host

FOLDS = {"set": lambda _, new: new, "add": np.add, "max": np.maximum}
DEVICES = ["cpu", *(pytest.param(x, marks=pytest.mark.slow) for x in ("cuda:emulated", "metal:emulated", "webgpu"))]


def drawn(function, arrays, device, random):
    gpu = None if device == "cpu" else describe(device)

    def pick(space):
        return random_gpu_program(space, random, gpu) if gpu else random_program(*random_term(space, random), random)

    return run(*trace(function, *arrays), pick, gpu)[0]


def random_case(random):
    """A tensor, a dim, an index that varies along some of its dims, and the shape that the index is repeated to."""
    numbers, shape = np.random.default_rng(random.getrandbits(32)), random.sample([3, 8, 11, 21], random.randint(1, 3))
    dim, dtype = random.randrange(len(shape)), random.choice([np.float32, np.float32, np.int64, np.int8, np.float16])
    full = [random.choice([8, 37]) if n == dim else size for n, size in enumerate(shape)]
    index = numbers.integers(shape[dim], size=[x if n == dim else random.choice([1, 1, x]) for n, x in enumerate(full)])
    return numbers.integers(-9, 9, shape).astype(dtype), dim, index, full


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", seeds(4, 60))
def test_a_scatter_folds_its_updates_in_order(seed, device):
    random = Random(seed)
    (x, dim, index, full), fn = random_case(random), random.choice(list(FOLDS))
    updates = np.random.default_rng(seed).integers(-9, 9, full).astype(x.dtype)

    def function(x, index, updates):
        indices = indexing.along(x.shape, dim, node_of(index.expand(full)))
        return Tensor(indexing.scatter(node_of(x), fn, indices, node_of(updates)))

    wanted, every = x.copy(), np.broadcast_to(index, full)
    for at in np.ndindex(*full):
        place = (*at[:dim], every[at], *at[dim + 1 :])
        wanted[place] = FOLDS[fn](wanted[place], updates[at])
    np.testing.assert_equal(drawn(function, [x, index, updates], device, random), wanted)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", seeds(4, 60))
def test_a_gather_by_data_or_by_positions(seed, device):
    random = Random(seed)
    x, dim, index, full = random_case(random)
    slope, last, line = random.choice([0.25, 0.5, 1, 1.5]), x.shape[dim] - 1, [-1] + [1] * (x.ndim - 1 - dim)
    regular = (np.arange(full[dim]) * slope).astype(np.int64).clip(0, last).reshape(line)

    def function(x, index):
        computed = (Tensor.arange(full[dim]).astype(np.float32) * slope).astype(np.int64).clamp(0, last).reshape(line)
        return x.gather(dim, (computed if seed % 2 else index).expand(full))

    wanted = np.take_along_axis(x, np.broadcast_to(regular if seed % 2 else index, full), dim)
    np.testing.assert_equal(drawn(function, [x, index], device, random), wanted)


def add_rows(x, index, rows):
    return x.scatter_add(0, index[:, None].expand(rows.shape), rows)


def test_a_scatter_of_rows_is_parallel_and_vectorised():
    graph, _ = trace(
        add_rows, np.zeros((900, 512), np.float32), np.zeros(800, np.int64), np.zeros((800, 512), np.float32)
    )
    [region] = partition(graph)[0]
    device = replace(host(), cores=4)
    program = ModelledSearch(region.body, device).run(0).program
    [update] = (x for x in all_blocks(program.kernels[-1:]) if isinstance(x.target, Lookup))
    assert program.kernels[-1].parallel
    assert program.tilings[update].lanes.size == 512


def test_a_scatter_raises_for_a_bad_index():
    x, index, rows = np.zeros((9, 64), np.float32), np.zeros(30, np.int64), np.ones((30, 64), np.float32)
    fast = satura.compile(add_rows, x, index, rows, budget=0)
    index[17] = 2**32
    with pytest.raises(IndexError):
        fast(x, index, rows)
