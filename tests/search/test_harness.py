"""The check of candidates: it rejects programs that are wrong in ways that small inputs hide, and no right ones."""

import math
from dataclasses import replace
from random import Random

import ml_dtypes
import numpy as np
import pytest
from extraction import LIMITS, random_program, random_term, trace
from msgspec import structs
from programs import random_function

from satura import Tensor
from satura.egraph.choices import Choices
from satura.egraph.extract import extract
from satura.egraph.space import SearchSpace
from satura.ir.graph.reference import evaluate
from satura.ir.values.nodes import RunningMax, apply, literal, walk
from satura.partition.naming import name_axes
from satura.partition.regions import partition
from satura.plan.linking import link_alone
from satura.runtime.cpu import executable
from satura.runtime.emulator.queue import EmulatedQueue
from satura.runtime.gpu.devices import describe
from satura.schedule import states
from satura.search.backends import build_binary, generate_source, schedule_term
from satura.search.measured.harness import Harness
from satura.search.modelled.evolution import ModelledSearch
from satura.targets.host import host


def floats(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def integers(*shape, dtype=np.int64):
    return np.ones(shape, dtype)


def bodies(function, *arrays):
    return [region.body for region in partition(trace(function, *arrays)[0])[0] if not region.fixed]


def plan_of(body, program=None, device=None):
    device = device or host()
    binary = generate_source(
        program or ModelledSearch(body, device).run().program, len(body.inputs + body.outputs), device
    )
    return link_alone(body, build_binary(binary, device), device.target)


def passes(function, candidate, *arrays):
    """Whether the program of one function passes as a candidate for another."""
    [body], [other] = bodies(function, *arrays), bodies(candidate, *arrays)
    assert [(x.shape, x.dtype) for x in body.inputs] == [(x.shape, x.dtype) for x in other.inputs]
    return Harness(body, host(), 0).check("", plan_of(other))


def attention(q, k, v):
    return (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v


def qkv(dtype):
    return [floats(n, 32, dtype=dtype) for n in (21, 90, 90)]


def softmax_less(shift):
    def softmax(x):
        terms = (x - shift(x)).exp()
        return terms / terms.sum(-1, keepdim=True)

    return softmax


@pytest.mark.parametrize(
    ("shift", "right"),
    [
        pytest.param(lambda x: x.max(-1, keepdim=True), True, id="the maximum"),
        pytest.param(lambda x: 0, False, id="no maximum"),
        pytest.param(lambda x: x.max(-1, keepdim=True).relu(), False, id="a maximum that starts at zero"),
        pytest.param(lambda x: x[:, :1], False, id="a maximum that never moves"),
    ],
)
def test_a_softmax_must_subtract_its_maximum(shift, right):
    assert passes(lambda x: x.softmax(-1), softmax_less(shift), floats(20, 70)) == right


# What a faulty program takes for `exp(step)`, the factor on earlier terms when the running maximum rises by `-step`.
DECAYS = {
    "right": lambda step: apply("exp", step),
    "left out": lambda step: literal(1, step.dtype),
    "right for small steps only": lambda step: apply("exp", apply("max", step, literal(-1, step.dtype))),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("decay", DECAYS)
def test_streamed_attention_must_rescale_its_sums(dtype, decay, monkeypatch):
    [body] = bodies(attention, *qkv(dtype))
    space = SearchSpace(name_axes(body), LIMITS)
    form = next(form for form in space.forms() if "telescope" in form.rules)
    tiles = {x: ((x.band, (16,)),) for x in walk(form.roots) if isinstance(x, RunningMax)}
    choices = Choices(form, tiles)
    monkeypatch.setattr(states, "apply", lambda fn, *x: DECAYS[decay](*x) if fn == "exp" else apply(fn, *x))
    program, _ = schedule_term(extract(space, choices), choices, host(), 0)
    assert Harness(body, host(), 0).check("", plan_of(body, program)) == (decay == "right")


TABLE, ROWS = floats(50, 12), integers(40)


@pytest.mark.parametrize(
    ("index", "right"),
    [
        pytest.param(lambda i: i, True, id="right"),
        pytest.param(lambda i: i * i % 50, False, id="a stride that grows"),
        pytest.param(lambda i: i % 32, False, id="an offset that wraps"),
        pytest.param(lambda i: (i > 48).where(48, i), False, id="no last row"),
        pytest.param(lambda i: i.abs() % 50, False, id="no counting from the end"),
    ],
)
def test_a_gather_is_checked_on_all_of_its_rows(index, right):
    def lookup(index):
        return lambda table, i: table[index(i)]

    assert passes(lookup(lambda i: i), lookup(index), TABLE, ROWS) == right


@pytest.mark.parametrize(("stride", "right"), [(8, True), (4, False)])
def test_a_wrong_stride_between_the_pages_of_a_gather_is_rejected(stride, right):
    def paged(stride):
        return lambda table, i: table[i // 8 * stride + i % 8]

    assert passes(paged(8), paged(stride), TABLE, ROWS) == right


def test_a_scatter_is_checked_on_all_of_its_rows():
    def counts(index):
        return lambda x, i, y: x.scatter_add(0, index(i), y)

    assert not passes(counts(lambda i: i), counts(lambda i: i % 2), floats(9, 4), integers(30, 4), floats(30, 4))


def test_integer_arithmetic_is_checked_on_both_signs():
    assert not passes(lambda a, b: a // b, lambda a, b: a.abs() // b.abs(), integers(60), integers(60))


@pytest.mark.parametrize(
    ("index", "dtype", "lo", "hi"),
    [
        (lambda i: i, np.int64, -50, 49),
        (lambda i: i + 7, np.int32, -57, 42),
        (lambda i: i - 100, np.int64, 50, 149),
        (lambda i: i // 4, np.int64, -200, 199),
        (lambda i: i * 3, np.int8, None, None),
        (lambda i: i % 50, np.int64, -100, 100),
        (lambda i: i.astype(np.int64), np.uint8, 0, 49),
    ],
)
def test_an_index_input_spans_what_the_region_allows(index, dtype, lo, hi):
    [body] = bodies(lambda table, i: table[index(i)], TABLE, integers(400, dtype=dtype))
    inputs = Harness(body, host(), 0).inputs
    evaluate(body, inputs)  # It would raise for an index that is out of range.
    [drawn] = (x for x in inputs if x.dtype == dtype)
    assert len(np.unique(drawn)) > 25
    assert lo is None or (drawn.min(), drawn.max()) == (lo, hi)


def causal(q, k, v):
    later = Tensor.arange(q.shape[0])[:, None] < Tensor.arange(k.shape[0])[None]
    return (q @ k.mT).masked_fill(later, -math.inf).softmax(-1) @ v


WEIGHT = np.ones((70, 33), np.float32)
RIGHT = {
    "attention": (attention, *qkv(np.float32)),
    "causal": (causal, *qkv(np.float32)),
    "float16 attention": (attention, *qkv(np.float16)),
    "bfloat16 attention": (causal, *qkv(ml_dtypes.bfloat16)),
    "padded": (lambda x, mask: (x + (1 - mask).astype(np.float32) * -3e38).softmax(-1), floats(9, 70), integers(70)),
    "bare softmax": (lambda x: softmax_less(lambda x: 0)(x) @ WEIGHT, floats(9, 70)),
    "logsumexp": (lambda x: (x @ WEIGHT).logsumexp(-1), floats(9, 70)),
    "norms": (lambda x: (x.layer_norm() @ WEIGHT).gelu().rms_norm(), floats(9, 70)),
    "float16 squares": (lambda x: (x * x).sum(-1).sigmoid() * (x * x).sum(-1), floats(9, 70, dtype=np.float16)),
    "embedding": (lambda i: Tensor(WEIGHT)[i].softmax(-1), integers(5, 7)),
    "division": (lambda table, a, b: table[a // b] * (a % b)[:, None], TABLE, ROWS, ROWS),
    "steps": (lambda x: ((x @ WEIGHT).exp() * 3).floor(), floats(9, 70)),
    "argmax": (lambda x: (x @ WEIGHT).softmax(-1).argmax(-1), floats(9, 70)),
    "logit": (lambda x: (x.log() - (1 - x).log()).sum(-1), floats(9, 70)),
    "float index": (lambda table, x: table[(x.tanh() * x * 40).astype(np.int64)], TABLE, floats(30)),
}


def assert_random_programs_pass(body, random, count):
    harness, space = Harness(body, host(), 0), SearchSpace(name_axes(body), LIMITS)
    for number in range(count):
        assert harness.check(str(number), plan_of(body, random_program(*random_term(space, random), random)))
    return harness


@pytest.mark.parametrize("count", [1, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", RIGHT)
def test_right_programs_pass_on_inputs_that_tell_something(name, count):
    for body in bodies(*RIGHT[name]):
        harness = assert_random_programs_pass(body, Random(name), count)
        # NaNs would make the check empty, and denormals would slow the timed calls.
        for array in (*harness.inputs, *harness.first):
            sizes = np.abs(array.astype(np.float64))
            assert ((sizes == 0) | (sizes > 1e-30) & (sizes < math.inf)).all()
        assert len(harness.cases.wide) >= (2 if "attention" in name else 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_right_programs_of_random_regions_pass(seed):
    random = Random(f"region {seed}")
    function, arrays = random_function(random)
    for body in bodies(function, *arrays):
        assert_random_programs_pass(body, random, 2)


def test_a_gpu_candidate_cannot_pass_on_what_another_left_in_memory(monkeypatch):
    """A driver hands out freed memory as it was, which the emulator is made to do here."""
    device, memory, allocate = describe("cuda:emulated"), {}, EmulatedQueue.allocate

    def recycled(queue, nbytes):
        queue.count = getattr(queue, "count", 0) + 1
        return memory.setdefault((queue.count, nbytes), allocate(queue, nbytes))

    monkeypatch.setattr(EmulatedQueue, "allocate", recycled)
    [body] = bodies(lambda x: x * 2, floats(64, 64))
    harness, right = Harness(body, device, 0), plan_of(body, device=device)
    idle = replace(right, calls=tuple(structs.replace(call, tasks=call.tasks - 1) for call in right.calls))
    assert harness.check("right", right)
    assert not harness.check("idle", idle)


def test_the_copies_of_cold_weights_take_turns_in_one_output():
    weight = np.ones((64, 64), np.float32)
    [body] = bodies(lambda x: x @ Tensor(weight), floats(8, 64))
    plan, x = plan_of(body), floats(8, 64)
    first = executable.bind(plan, {1: weight}, 1)
    second = executable.bind(plan, {1: 2 * weight}, 1, twin=first)
    found = [(y.ctypes.data, float(y[0, 0])) for y in first.run([x.ctypes.data])]
    found += [(y.ctypes.data, float(y[0, 0])) for y in second.run([x.ctypes.data])]
    assert found == [(found[0][0], 64), (found[0][0], 128)]
