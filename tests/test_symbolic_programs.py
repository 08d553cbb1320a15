"""One plan at many sizes, and state that is updated in place."""

import math
from random import Random
from unittest.mock import patch

import numpy as np
import pytest
from extraction import assert_matches_reference, bound, random_program, random_term
from programs import Builder

import satura
from satura import Tensor, saved
from satura.cost.device import host
from satura.errors import ShapeError
from satura.frontends import indexing, linalg, reductions, views
from satura.frontends import pointwise as pw
from satura.frontends.tensor import node_of
from satura.frontends.tracing import tracing
from satura.ir.dtypes import DType
from satura.ir.index import const, flatten
from satura.ir.nodes import Binary, Graph, Input, Iota, Scatter, number
from satura.ir.sizes import guarding, hint, symbol, symbols_in
from satura.ir.specialise import all_guards, shape_at, specialised
from satura.options import Options
from satura.pipeline import compile_graph
from satura.rewrite.naming import name_axes
from satura.rewrite.space import Space
from satura.rewrite.values import Load, Reduction, walk
from satura.runtime.linking import link_alone
from satura.search.choices import Choices, tile
from satura.search.extract import extract
from satura.search.targets import scheduled, written

F32 = DType.float32
POOL = 997


class SymbolicBuilder(Builder):
    """Its steps write their views in positions, so that a size stays symbolic through them."""

    def __init__(self, random, x, pool, sizes):
        super().__init__(random, x, pool)
        self.sizes = sizes

    def size(self):
        return self.random.choice(self.sizes) if self.random.random() < 0.3 else super().size()

    def operand(self, *shape):
        if not symbols_in(*shape):
            return super().operand(*shape)
        same = [x for x in self.made if x.shape == shape]
        if same and self.random.random() < 0.7:
            return self.random.choice(same)
        return Tensor(views.view(node_of(self.pool), shape, [flatten(views.positions(shape), shape) % POOL]))

    def along(self, x, size, position, valid=lambda here, size: ()):
        dim = self.dim(x)
        shape = views.resized(x.shape, dim, size(x.shape[dim]))
        index = views.positions(shape)
        tests = valid(index[dim], x.shape[dim])
        index[dim] = position(index[dim], x.shape[dim])
        return Tensor(views.view(node_of(x), shape, index, tests, 0.5))

    def slice(self, x):
        return self.along(x, lambda n: (n + 1) // 2, lambda here, n: here * 2)

    def flip(self, x):
        return self.along(x, lambda n: n, lambda here, n: const(n - 1) - here)

    def pad(self, x):
        return self.along(x, lambda n: n + 3, lambda here, n: here - 1, lambda here, n: (here - 1, const(n) - here))

    def repeat(self, x):
        return self.along(x, lambda n: 2 * n, self.random.choice([lambda here, n: here // 2, lambda here, n: here % n]))

    def reshape(self, x):
        sizes = self.random.sample(x.shape, x.ndim)
        return Tensor(views.reshape(node_of(x), sizes if x.ndim < 3 else (sizes[0] * sizes[1], *sizes[2:])))

    def reduce(self, x):
        dim = self.dim(x)
        total = x.sum(dim, keepdim=True) / Tensor(number(x.shape[dim], F32))
        folded = self.random.choice([total, x.max(dim, keepdim=True), x.logsumexp(dim, keepdim=True)])
        return folded if self.random.random() < 0.4 else x - folded

    def normalise(self, x):
        return x.softmax(self.dim(x)) * 3

    def scan(self, x):
        return x.cumsum(self.dim(x)) / 4

    def linear(self, x):
        return x @ self.operand(x.shape[-1], self.size()) / 4

    def attend(self, x):
        keys = self.size()
        scores = x @ self.operand(*x.shape[:-2], keys, x.shape[-1]).mT / 4
        if self.random.random() < 0.5:
            row, column = (Tensor(Iota(scores.shape, scores.ndim - back)) for back in (2, 1))
            scores = scores.masked_fill(column > row + Tensor(number(keys // 2, DType.int64)), -math.inf)
        return scores.softmax(-1) @ self.operand(*x.shape[:-2], keys, self.size())

    def index(self, x):
        dim = self.dim(x)
        chosen = node_of((x.abs() * 100).astype(np.int64) % Tensor(number(x.shape[dim], DType.int64)))
        indices = tuple(chosen if at == dim else Iota(x.shape, at) for at in range(x.ndim))
        return Tensor(indexing.gather(node_of(x), indices)) if x is self.made[0] else x

    def step(self):
        x = self.made[-1] if self.random.random() < 0.85 else self.random.choice(self.made)
        often = [self.pointwise, self.combine, self.reduce, self.linear, self.attend, self.normalise, self.permute]
        others = [self.reshape, self.reshape, self.slice, self.flip, self.pad, self.repeat, self.scan, self.index]
        made = self.random.choice(often + others)(x)
        if hint(math.prod(made.shape)) <= 20_000 and len(made.shape) >= 2:
            self.made.append(made)


@patch("satura.frontends.tensor.shown", lambda size: size)  # The builder hands shapes to the composites.
def random_graph(random):
    a, b = (symbol(at, random.choice([1, 2, 3, 8, 17, 33])) for at in range(2))
    shape = tuple(random.sample([a, b, random.choice([3, 16, 20, a + 1, a + b])], random.choice([2, 3])))
    with guarding() as guards, tracing([np.zeros(0, np.float32), np.zeros(POOL, np.float32)], freeze=True) as traced:
        traced.inputs[0] = Input(0, shape, F32, False)
        builder = SymbolicBuilder(random, Tensor(traced.inputs[0]), Tensor(traced.inputs[1]), [a, b])
        for _ in range(random.randint(1, 5)):
            builder.step()
        output = node_of(builder.made[-1])
    return Graph(tuple(traced.inputs), (output,), tuple(guards)), traced.captured


def assert_right_at_many_sizes(graph, frozen, executable, random):
    assert not all_guards(graph)
    numbers = np.random.default_rng(0)
    for sizes in [(1, 1), (2, 37), (19, 3), (16, 16), *([random.randint(1, 40) for _ in "ab"] for _ in range(2))]:
        given = [numbers.standard_normal(shape_at(x.shape, sizes), np.float32) for x in graph.inputs[:2]]
        found = executable.run([array.ctypes.data for array in given], sizes)
        assert_matches_reference(specialised(graph, sizes), [*given, *frozen], found)


def seeds(quick, every):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, every))]


@pytest.mark.parametrize("seed", seeds(16, 400))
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


def decode_step(capacity=300):
    """A new key and value go into their caches, and a query attends to all that are there."""
    past = symbol(0, 200, lo=0)
    keys, values = (Input(at, (2, capacity, 32), F32, False) for at in (0, 1))
    q, k, v = (Input(at, (heads, 1, 32), F32, False) for at, heads in ((2, 6), (3, 2), (4, 2)))
    at = (Iota(k.shape, 0), number(past, DType.int64, k.shape), Iota(k.shape, 2))
    new = [Scatter("set", cache, at, x) for cache, x in ((keys, k), (values, v))]
    shape = (2, past + 1, 32)
    result = linalg.attention(q, *(views.view(x, shape, views.positions(shape)) for x in new))
    return Graph((keys, values, q, k, v), (result, *new), (capacity - 1 - past,), ((1, 0), (2, 1)))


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
    form = next((space := Space(name_axes(graph))).forms())
    (total,) = (value for value in walk(form.roots) if isinstance(value, Reduction))
    loops = (tile(tuple(total.axes), 4),)
    staged = {value: 1 for value in walk(form.roots) if isinstance(value, Load)}
    choices = Choices(form, {None: loops, total: loops}, staged | {total: 0})
    binary = written(scheduled(extract(space, choices), choices, host(), 0)[0], 3, host())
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
