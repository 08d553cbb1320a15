"""No plan does asymptotically more work in a symbolic size than its program. Work is counted here, never timed."""

from itertools import islice
from math import prod
from random import Random

import pytest
from extraction import LIMITS, random_term
from seeds import seeds
from symbolic_programs import F32, SymbolicBuilder, random_graph

from satura.composite import linalg, reductions, views
from satura.composite import pointwise as pw
from satura.egraph.space import SearchSpace
from satura.ir.graph.nodes import Graph, Input, Reduce, View, walk
from satura.ir.sizes import evaluate, symbol
from satura.ir.tiles.program import blocks
from satura.partition.naming import name_axes
from satura.partition.regions import partition
from satura.schedule.lower import lower
from satura.search.modelled.evolution import ModelledSearch
from satura.targets.host import host

# Two symbols: the first grows, the second, or both. Both ends are far above any tile size or constant factor.
BIG, HUGE = 10**9, 10**14
GROWTHS = [((BIG, 2), (HUGE, 2)), ((2, BIG), (2, HUGE)), ((BIG, BIG), (HUGE, HUGE))]


def program_work(graph, sizes):
    """The elements that an eager framework computes. For a view that is no output it computes none."""
    computed = (x for x in walk(graph.outputs) if not isinstance(x, View) or x in graph.outputs)
    return sum(evaluate(x.x.size if isinstance(x, Reduce) else x.size, sizes) for x in computed)


def block_work(block, sizes):
    """A block covers its own axes once, and does so again in each turn of a loop over any other axis."""
    own = {*block.axes, *block.fold_axes}
    tiles = {}
    for level in block.nest:
        for axis, size in zip(level.band, level.sizes, strict=True):
            tiles[axis] = min(size, tiles.get(axis, size))
    turns = (-(-evaluate(axis.length, sizes) // size) for axis, size in tiles.items() if axis not in own)
    return prod(turns) * prod(evaluate(axis.length, sizes) for axis in own)


def assert_grows_no_faster(kernels, graph):
    every = [block for kernel in kernels for block in blocks(kernel.body)]
    for small, large in GROWTHS:
        ratios = [sum(block_work(x, sizes) for x in every) / program_work(graph, sizes) for sizes in (small, large)]
        assert ratios[1] < 10 * ratios[0], f"the plan's work is {ratios[1]:.3g} times the program's at {large}"


def assert_no_term_grows_faster(graph, random, terms):
    for region in partition(graph)[0]:
        space = SearchSpace(name_axes(region.body), LIMITS)
        forms = list(islice(space.forms(), 50))
        for _ in range(terms):
            assert_grows_no_faster(lower(random_term(space, random, forms)[1]), region.body)


class FoldsBuilder(SymbolicBuilder):
    """Most of its programs are one region, in which folds over one symbol meet loops over another."""

    def step(self):
        x = self.made[-1]
        folded = self.random.choice([x.sum, x.max, x.logsumexp])(self.dim(x), keepdim=True)
        steps = [lambda x: x.tanh() - folded] * 4 + [self.normalise, self.linear, self.gram, self.window, self.permute]
        self.made.append(self.random.choice(steps)(x))


@pytest.mark.parametrize("kind", [SymbolicBuilder, FoldsBuilder])
@pytest.mark.parametrize("seed", seeds(12, 300))
def test_no_term_of_a_random_program_outgrows_it(seed, kind):
    random = Random(seed)
    assert_no_term_grows_faster(random_graph(random, kind, (1, 3))[0], random, terms=25)


def column_means(x):
    scores = reductions.softmax(linalg.matmul(x, Input(1, (128, 128), F32, True)), (1,))
    return pw.add(scores, reductions.broadcast_back(reductions.mean(x, (0,)), x, (0,)))


def linear_attention(x):
    """For two rows, the quadratic order of the two products is far cheaper."""
    q, k, v = (Input(at, x.shape, F32, False) for at in range(3))
    return linalg.matmul(q, linalg.matmul(views.transpose(k, 0, 1), v))


def pooled_rows(x):
    """The column sums are of a softmax over the rows, which streams."""
    weighted = reductions.fold(pw.mul(reductions.softmax(x, (0,)), x), "add", (0,))
    return pw.add(linalg.matmul(x, Input(1, (128, 128), F32, True)), reductions.broadcast_back(weighted, x, (0,)))


def windows_of_sums(x):
    """Each column sum lies in as many windows as a window is wide, and the width's hint is 1."""
    rows, width = x.shape[0], symbol(1, 1)
    totals = reductions.fold(Input(1, (rows, rows + width - 1), F32, False), "add", (0,))
    start, tap = views.positions((rows, width))
    return reductions.fold(views.view(totals, (rows, width), [start + tap]), "max", (1,))


@pytest.mark.parametrize("function", [column_means, linear_attention, pooled_rows, windows_of_sums])
def test_a_plan_that_is_tuned_for_two_rows_does_not_outgrow_its_program(function):
    output = function(Input(0, (symbol(0, 2), 128), F32, False))
    inputs = sorted((x for x in walk([output]) if isinstance(x, Input)), key=lambda x: x.position)
    graph = Graph(tuple(inputs), (output,))
    for region in partition(graph)[0]:
        search = ModelledSearch(region.body, host())
        search.run()
        for candidate in search.ranked():
            assert_grows_no_faster(candidate.program.kernels, graph)
    assert_no_term_grows_faster(graph, Random(0), terms=40)
