"""Programs at the edges of what the compiler handles: long chains, much sharing, tangled axes and mixed precision."""

from random import Random

import numpy as np
import pytest
from extraction import LIMITS, assert_matches_reference, random_program, random_term, run, trace

import satura
from satura import Tensor
from satura.egraph.space import SearchSpace
from satura.ir.graph.nodes import Graph
from satura.partition.naming import name_axes
from satura.partition.regions import partition
from satura.plan.linking import link_alone
from satura.search.backends import build_binary, generate_source
from satura.search.measured.harness import Harness
from satura.search.modelled.evolution import ModelledSearch
from satura.targets.host import host


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def repeated(step, times):
    def function(x):
        for _ in range(times):
            x = step(x)
        return x

    return function


def assert_agrees_with_numpy(function, *arrays):
    found = satura.compile(function, *arrays, budget=0)(*arrays)
    np.testing.assert_allclose(found, function(*arrays), rtol=1e-4, atol=1e-4)


def only_region(function, *arrays) -> Graph:
    [region] = partition(trace(function, *arrays)[0])[0]
    return region.body


def test_a_chain_that_uses_one_value_many_times_has_only_its_own_form():
    body = only_region(lambda x, c: repeated(lambda y: y + c, 40)(x), normal(9), normal(9))
    assert [form.roots for form in SearchSpace(name_axes(body), LIMITS).forms()] == [name_axes(body)]


def test_a_sum_with_one_factor_many_times_keeps_its_other_factor():
    signs = np.sign(normal(9, 1))
    assert_agrees_with_numpy(lambda x, c: repeated(lambda y: y * c, 30)(x).sum(1), normal(9, 200), signs)


def test_repeated_squaring_is_not_written_out_as_a_tree():
    x = np.sign(normal(9))
    fast = satura.compile(repeated(lambda y: y * y, 60), x, budget=0)
    np.testing.assert_equal(fast(x), np.ones(9))
    assert len(fast.explain()) < 5000


def test_a_long_path_beside_a_shortcut_needs_no_deep_recursion():
    def function(x):
        y = z = x * x
        for _ in range(9):
            z = repeated(lambda a: -a.T, 55)(z)
            z = z + z.T
        return y + z

    assert_agrees_with_numpy(function, normal(5, 5))


@pytest.mark.parametrize("shape", [(36,), (18, 2), (3, 12)])
def test_two_parts_of_one_axis_are_never_unified(shape):
    assert_agrees_with_numpy(lambda x: (x + x.T).reshape(shape) * 2, normal(6, 6))


def shuffle(x):
    return x.reshape(6, 35).T.reshape(10, 21).T.flatten()


@pytest.mark.parametrize("step", [shuffle, lambda x: shuffle(x) + 1], ids=["views", "views and ops"])
def test_a_chain_of_reshapes_that_never_simplifies(step):
    assert_agrees_with_numpy(repeated(step, 12), normal(210))


def test_a_long_chain_of_reshapes_with_several_readers():
    def function(x):
        y = repeated(shuffle, 7)(x.exp())
        return y + 1, shuffle(y) * 2, shuffle(shuffle(y)).reshape(14, 15).sum(0)

    random, (graph, inputs) = Random(0), trace(function, normal(210))
    found = run(graph, inputs, lambda space: random_program(*random_term(space, random), random))
    assert_matches_reference(graph, inputs, found)


def test_a_chain_of_divisions_of_a_position():
    scramble = repeated(lambda i: (i + i) % 7 + i // 3 + 11, 12)
    x = np.arange(50)
    np.testing.assert_equal(satura.compile(lambda y: y + scramble(Tensor.arange(50)), x, budget=0)(x), x + scramble(x))


def test_the_harness_allows_for_the_narrowest_type_on_the_way_and_no_more():
    def plan(function):
        body = only_region(function, normal(32, 64), normal(64, 32))
        return body, link_alone(
            body, build_binary(generate_source(ModelledSearch(body, host()).run().program, 3, host()), host())
        )

    body, right = plan(lambda x, y: (x @ y).astype(np.float64))
    harness = Harness(body, host(), 0)
    assert harness.check(0, right)
    assert not harness.check(1, plan(lambda x, y: (x @ y * 1.01).astype(np.float64))[1])
