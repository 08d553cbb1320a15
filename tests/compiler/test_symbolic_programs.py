"""One plan at many sizes, and state that is updated in place."""

import math
from random import Random

import numpy as np
import pytest
from extraction import assert_matches_reference, bound, random_program, random_term
from seeds import seeds
from symbolic_programs import decode_step, random_graph

import satura
from satura.compiler import saved
from satura.compiler.pipeline import compile_graph
from satura.composite import pointwise as pw
from satura.composite import reductions, views
from satura.egraph.choices import Choices, tile
from satura.egraph.extract import extract
from satura.egraph.space import SearchSpace
from satura.errors import ShapeError
from satura.ir.dtypes import DType
from satura.ir.graph import nodes
from satura.ir.graph.nodes import Binary, Graph, Input, Scatter
from satura.ir.graph.specialise import all_guards, hints, shape_at, specialised
from satura.ir.sizes import evaluate, symbol, symbols_in
from satura.ir.values.nodes import Load, Reduction, walk
from satura.options import Options
from satura.partition.naming import name_axes
from satura.plan.linking import link_alone
from satura.search.backends import generate_source, schedule_term
from satura.targets.host import host

F32 = DType.float32


def ten_times(graph):
    """Both hints at once, or one at a time where the reference could not hold the tensors."""
    a, b = (max(1, x) for x in [*hints(graph), 1, 1][:2])
    largest = max(evaluate(node.size, (10 * a, 10 * b)) for node in nodes.walk(graph.outputs))
    return [(10 * a, 10 * b)] if largest < 1 << 24 else [(10 * a, b), (a, 10 * b)]


def assert_right_at_many_sizes(graph, frozen, executable, random):
    assert not all_guards(graph)
    numbers = np.random.default_rng(0)
    for sizes in [(1, 1), (2, 37), (19, 3), (16, 16), [random.randint(1, 40) for _ in "ab"], *ten_times(graph)]:
        given = [numbers.standard_normal(shape_at(x.shape, sizes), np.float32) for x in graph.inputs[:2]]
        found = executable.run([array.ctypes.data for array in given], sizes)
        assert_matches_reference(specialised(graph, sizes), [*given, *frozen], found)


@pytest.mark.parametrize("seed", seeds(10, 900))
def test_a_randomly_extracted_program_is_right_at_other_sizes(seed):
    random = Random(seed)
    graph, frozen = random_graph(random)
    executable = bound(graph, [None, None, *frozen], lambda space: random_program(*random_term(space, random), random))
    assert_right_at_many_sizes(graph, frozen, executable, random)


@pytest.mark.parametrize("seed", seeds(4, 100))
def test_a_searched_program_is_right_at_other_sizes(seed):
    random = Random(-1 - seed)
    graph, frozen = random_graph(random)
    executable = compile_graph(graph, Options(budget=0)).bind(dict(enumerate(frozen, 2)))
    assert_right_at_many_sizes(graph, frozen, executable, random)


@pytest.mark.parametrize("budget", [0, 1])
def test_a_cache_is_updated_in_place(budget):
    compiled = compile_graph(decode_step(), Options(budget=budget))
    assert compiled.plan.arena < 4096
    assert all(len(set(call.args)) == len(call.args) for call in compiled.plan.calls)  # None copies onto itself.
    step, numbers = compiled.bind({}), np.random.default_rng(0)
    keys, values = np.full((2, 2, 300, 32), np.nan, np.float32)
    for past in range(300):
        q, k, v = (numbers.standard_normal((heads, 1, 32), np.float32) for heads in (6, 2, 2))
        [found] = step.run([x.ctypes.data for x in (keys, values, q, k, v)], [past])
        assert (keys[:, past] == k[:, 0]).all()
        weights = np.exp(q @ keys[:, : past + 1].repeat(3, 0).mT / math.sqrt(32))
        wanted = weights / weights.sum(-1, keepdims=True) @ values[:, : past + 1].repeat(3, 0)
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    with pytest.raises(ShapeError, match="does not serve these sizes"):
        step.run([x.ctypes.data for x in (keys, values, q, k, v)], [300])


def test_an_index_out_of_range_leaves_state_that_it_does_not_name_alone():
    state, places, new = Input(0, (6,), F32, False), Input(1, (3,), DType.int64, False), Input(2, (3,), F32, False)
    graph = Graph((state, places, new), (Scatter("set", state, (places,), new),), (), ((0, 0),))
    given = np.ones(6, np.float32), np.array([4, 6, -1]), np.zeros(3, np.float32)
    with pytest.raises(IndexError):
        compile_graph(graph, Options(budget=0)).bind({}).run([x.ctypes.data for x in given])
    assert (np.delete(given[0], 4) == 1).all()


def test_weights_are_folded_with_enough_scratch_where_that_of_a_call_is_symbolic():
    x, w = Input(0, (symbol(0, 50), 8), F32, False), Input(1, (8, 200), F32, True)
    graph = Graph((x, w), (Binary("add", x, views.place(reductions.fold(w, "add", (1,)), x.shape, [1])),))
    form = next((space := SearchSpace(name_axes(graph))).forms())
    (total,) = (value for value in walk(form.roots) if isinstance(value, Reduction))
    loops = (tile(tuple(total.axes), 4),)
    staged = {value: 1 for value in walk(form.roots) if isinstance(value, Load)}
    choices = Choices(form, {None: loops, total: loops}, staged | {total: 0})
    binary = generate_source(schedule_term(extract(space, choices), choices, host(), 0)[0], 3, host())
    assert symbols_in(binary.source.scratch)
    assert link_alone(graph, binary).scratch >= 4 * 200 * F32.itemsize


def test_state_is_read_before_it_is_replaced():
    a, b, c = (Input(at, (40, 40), F32, False) for at in range(3))
    total = reductions.fold(Binary("add", a, c), "add", (1,))
    graph = Graph((a, b, c), (b, a, views.transpose(c, 0, 1), total), (), ((0, 0), (1, 1), (2, 2)))
    state = np.random.default_rng(0).standard_normal((3, 40, 40), np.float32)
    before = state.copy()
    [found] = compile_graph(graph, Options(budget=0)).bind({}).run([x.ctypes.data for x in state])
    np.testing.assert_allclose(found, (before[0] + before[2]).sum(1), atol=1e-4)
    np.testing.assert_array_equal(state, [before[1], before[0], before[2].T])


def test_symbols_survive_a_plan_file(tmp_path):
    rows, columns = symbol(0, 8), symbol(1, 20, hi=100)
    x = Input(0, (rows, columns), F32, False)
    compiled = compile_graph(Graph((x,), (pw.exp(views.transpose(x, 0, 1)),)), Options(budget=0))
    result = saved.Result(0, (columns, rows), (rows, 1), 0)
    argument = saved.Argument(x.shape, F32, 0, (0, 1))
    saved.save(tmp_path / "plan", compiled.bind({}), {}, [argument], result, compiled.summary)
    loaded = satura.load(tmp_path / "plan")
    for shape in [(1, 1), (70, 33)]:
        given = np.random.default_rng(0).standard_normal(shape, np.float32)
        np.testing.assert_allclose(loaded(given), np.exp(given.T), rtol=1e-5)
    with pytest.raises(ShapeError, match="outside its range of 1 to 100"):
        loaded(np.zeros((2, 101), np.float32))
    with pytest.raises(ShapeError, match="shape"):
        loaded(np.zeros(5, np.float32))
