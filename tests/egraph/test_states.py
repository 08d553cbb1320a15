"""Folds over a tuple of state, streamed and split, and scans: each against NumPy, on the data that is hard for it."""

import math
from itertools import islice
from random import Random

import numpy as np
import pytest
from extraction import random_gpu_program, random_program, random_term, run, trace

from satura import Tensor
from satura.ir.graph.nodes import LinearScan, walk
from satura.ir.tiles.nests import SHARE
from satura.ir.tiles.program import all_blocks
from satura.partition.regions import partition
from satura.rewrites.recurrences import reading_scans
from satura.runtime.gpu.devices import describe
from satura.search.modelled.evolution import ModelledSearch
from satura.targets.device import Device

LAPTOP = Device("a laptop", cores=8, lanes=8, registers=16, caches=(32 << 10, 256 << 10, 8 << 20), gigahertz=3)


def ties(numbers, shape):
    x = numbers.integers(-3, 4, shape).astype(np.float32)
    x[0], x[1] = -np.inf, np.inf
    x[2, numbers.integers(shape[1], size=2)] = np.nan
    x[3, -1] = 9
    return x


def far_from_zero(numbers, shape):
    x = (numbers.standard_normal(shape) + 1000).astype(np.float32)
    x[0] *= 1e15  # The square of its mean is near the limit of float32.
    x[1, 5] = np.inf
    return x


def masked(numbers, shape):
    x = (100 * numbers.standard_normal(shape)).astype(np.float32)
    x[0], x[1, :-1], x[2, 1:] = -np.inf, -np.inf, -np.inf
    return x


def softmax_mean(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights @ np.arange(x.shape[1]) / weights.sum(-1)


# For each: the program, its data, the answer for float64 data, and the rule that makes it one pass or scans it.
CASES = {
    "argmax": (lambda x: x.argmax(-1), ties, lambda x: x.argmax(-1), "locate"),
    "argmin": (lambda x: x.argmin(-1), ties, lambda x: x.argmin(-1), "locate"),
    "argmax of integers": (
        lambda x: x.argmax(-1),
        lambda numbers, shape: numbers.integers(-5, 0, shape, np.int32),
        lambda x: x.argmax(-1),
        "locate",
    ),
    "variance": (lambda x: x.var(-1, correction=0), far_from_zero, lambda x: x.var(-1), "deviate"),
    "softmax": (lambda x: (x.softmax(-1) * Tensor.arange(x.shape[1])).sum(-1), masked, softmax_mean, "telescope"),
    "cumsum": (lambda x: x.abs().cumsum(-1) * 2, masked, lambda x: abs(x).cumsum(-1) * 2, None),
}


def is_split(program):
    return any(getattr(block.target, "role", "") == SHARE for block in all_blocks(program.kernels))


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("device", ["cpu", "webgpu", pytest.param("cuda:emulated", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_a_fold_gives_numpys_answer_however_it_is_cut(name, device, split):
    function, data, answer, rule = CASES[name]
    if device == "webgpu" and name == "cumsum":
        function, answer = lambda x: (x > 0).astype(np.int32).cumsum(-1), lambda x: (x > 0).cumsum(-1)
    random = Random(f"{name} {device} {split}")
    x = data(np.random.default_rng(random.getrandbits(32)), (6, random.randint(40, 150)))
    graph, inputs = trace(function, x)
    target = describe(device)

    def pick(space):
        forms = [form for form in islice(space.forms(), 50) if not rule or rule in form.rules]
        while True:
            if target.gpu:
                program = random_gpu_program(space, random, target, forms)
            else:
                program = random_program(*random_term(space, random, forms), random)
            if is_split(program) == split:
                return program

    (found,) = run(graph, inputs, pick, target)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, answer(x.astype(np.float64)), rtol=1e-3 if name == "variance" else 1e-5)


@pytest.mark.parametrize(
    ("function", "shapes", "rule"),
    [
        (lambda q, k, v: (q @ k.mT).softmax(-1) @ v, [(16, 64), (30000, 64), (30000, 64)], "split"),
        (lambda x: x.argmax(0), [(20_000_000,)], "split"),
        (lambda x: x.var(0), [(20_000_000,)], "split"),
        (lambda x: x.cumsum(0), [(3_000_000,)], "split-scan"),
    ],
)
def test_a_first_plan_shares_one_long_fold_among_the_cores(function, shapes, rule):
    (region,), _ = partition(trace(function, *(np.broadcast_to(np.float32(0), shape) for shape in shapes))[0])
    assert rule in ModelledSearch(region.body, LAPTOP).run(effort=0).rules


def steps(gate, x, state):
    states = []
    for t in range(x.shape[1]):
        state = x[:, t] + state * gate[:, t]
        states.append(state)
    return states


def read_out(gate, x, start):
    states = steps(gate, x, start)
    return [state @ gate[0, t] for t, state in enumerate(states)], states[-1]


@pytest.mark.parametrize("device", ["cpu", "webgpu"])
def test_an_unrolled_recurrence_is_one_scan_whatever_its_length(device):
    def traced(length):
        numbers = np.random.default_rng(length)
        arrays = [numbers.standard_normal(shape, np.float32) for shape in [(3, length, 20)] * 2 + [(3, 20)]]

        def function(*xs):
            results, last = read_out(*xs)
            return Tensor.stack(results, -1), last

        graph, inputs = trace(function, *arrays)
        return reading_scans(graph), inputs

    (graph, inputs), random, target = traced(12), Random(device), describe(device)
    assert len(walk(graph.outputs)) == len(walk(traced(70)[0].outputs))
    assert sum(isinstance(x, LinearScan) for x in walk(graph.outputs)) == 1

    def pick(space):
        if target.gpu:
            return random_gpu_program(space, random, target)
        return random_program(*random_term(space, random), random)

    results, last = read_out(*inputs)
    for found, wanted in zip(run(graph, inputs, pick, target), (np.stack(results, -1), last), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


def test_factors_whose_product_overflows_leave_a_zero_state_zero():
    gate, x = np.full((1, 300), 1e4, np.float32), np.zeros((1, 300), np.float32)
    x[0, -2] = 1
    graph, inputs = trace(lambda gate, x: Tensor.stack(steps(gate, x, x[:, 0]), 1), gate, x)
    (found,) = run(graph, inputs, lambda space: random_program(*random_term(space, Random(0)), Random(0)))
    assert found.tolist() == [[0] * 298 + [1, 1e4]]


@pytest.mark.parametrize(
    "part",
    [
        lambda x, t: x[t] * x[t + 1].sum() + 1,
        lambda x, t: x[20 - 2 * t, ::2],
        lambda x, t: x[t * t % 11],
        lambda x, t: x[0] * t,
        lambda x, t: math.prod((x[n] for n in range(t)), start=x[20]),
    ],
)
def test_a_stack_is_right_whether_or_not_it_rolls_up(part):
    x = np.random.default_rng(0).standard_normal((21, 6), np.float32)
    graph, inputs = trace(lambda x: Tensor.stack([part(x, t) for t in range(10)], 1), x)
    (found,) = run(graph, inputs, lambda space: random_program(*random_term(space, Random(0)), Random(0)))
    np.testing.assert_allclose(found, np.stack([part(x, t) for t in range(10)], 1), rtol=1e-5, atol=1e-6)
