"""`group-rows` and `gather-first`: each keeps the results, and is proposed only where it may be."""

import numpy as np
import pytest
from test_gpu_programs import DEVICES

from satura.compiler.pipeline import compile_graph
from satura.composite import indexing, linalg, reductions, selection, views
from satura.composite import pointwise as pw
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input, Iota, walk
from satura.ir.graph.reference import evaluate
from satura.ir.graph.specialise import shape_at, specialised
from satura.ir.graph.verify import verify
from satura.ir.sizes import guarding, symbol
from satura.options import Options
from satura.partition.regions import partition
from satura.rewrites.gathered_sums import gather_first
from satura.rewrites.grouping import group_rows
from satura.rewrites.proposal import MatchContext, rewritten

EXPERTS, ROWS = 5, symbol(0, 23)


def varying(*shape, dtype=DType.float32):
    return shape, dtype, False


def frozen(*shape, dtype=DType.float32):
    return shape, dtype, True


def choices(*shape):
    return varying(*shape, dtype=DType.int64)


def take(table, index):
    return indexing.gather(table, indexing.advanced(table.shape, [index]))


def routed(equation):
    return lambda x, index, w: [linalg.einsum(equation, x, take(w, index))]


def as_batched_product(x, index, w):
    """What PyTorch makes of an einsum."""
    matrices = views.reshape(take(w, index), (x.shape[0], -1, x.shape[1]))
    return [linalg.matmul(views.unsqueeze(x, 1), views.transpose(matrices, 1, 2))]


def dequantised(x, index, w, scales):
    matrices = pw.mul(pw.cast(take(w, index), DType.float32), views.repeat_each(take(scales, index), 2, 4))
    return [linalg.einsum("td,thd->th", x, pw.mul(matrices, 0.5))]


def top_matches(q, keys, bias):
    return selection.top_k(linalg.linear(q, keys, bias), 3, 1)


def nearest(q, keys):
    return selection.top_k(linalg.distances(q, keys), 2, 1, largest=False)


def some_columns(x, index, w):
    return [indexing.gather(y := linalg.matmul(x, w), indexing.advanced(y.shape, [None, index]))]


def picked_logarithms(x, index):
    return [indexing.gather(reductions.log_softmax(x, (1,)), (Iota(index.shape, 0), index))]


HALF, BYTE = DType.bfloat16, DType.int8
CASES = {
    "two experts for each token": (routed("td,tehd->teh"), varying(19, 8), choices(19, 2), frozen(EXPERTS, 48, 8)),
    "merged dims": (as_batched_product, varying(ROWS, 8), choices(ROWS, 2), frozen(EXPERTS, 32, 8)),
    "summed over the choices": (routed("ted,tedh->th"), varying(19, 2, 8), choices(19, 2), frozen(EXPERTS, 8, 17)),
    "with heads": (routed("tad,tahd->ath"), varying(19, 3, 8), choices(19), frozen(EXPERTS, 3, 16, 8)),
    "two column dims": (routed("td,tabd->tba"), varying(19, 8), choices(19), frozen(EXPERTS, 4, 8, 8)),
    "weights that change": (routed("td,thd->th"), varying(19, 8), choices(19), varying(EXPERTS, 32, 8)),
    "one row for all": (routed("d,thd->th"), varying(8), choices(19), frozen(EXPERTS, 32, 8)),
    "bfloat16": (routed("td,thd->th"), varying(19, 8, dtype=HALF), choices(19), frozen(EXPERTS, 32, 8, dtype=HALF)),
    "symbolic tokens": (routed("td,tehd->teh"), varying(ROWS, 8), choices(ROWS, 2), frozen(EXPERTS, 32, 8)),
    "quantised": (
        dequantised,
        varying(9, 8),
        choices(9),
        frozen(EXPERTS, 32, 8, dtype=BYTE),
        frozen(EXPERTS, 32, 2),
    ),
    "top matches": (top_matches, varying(ROWS, 8), frozen(3001, 8), frozen(3001)),
    "nearest": (nearest, varying(3, 8), varying(2048, 8)),
    "some columns": (some_columns, varying(4, 8), choices(3), frozen(8, 90)),
    "cross-entropy": (picked_logarithms, varying(ROWS, 90), choices(ROWS)),
}


def graph_of(function, *specs):
    inputs = tuple(Input(n, *spec) for n, spec in enumerate(specs))
    with guarding() as guards:
        return Graph(inputs, tuple(function(*inputs)), tuple(guards))


def proposals(graph):
    context = MatchContext(graph, frozenset(x for region in partition(graph)[0] for x in region.outputs))
    with guarding() as guards:
        found = [*group_rows(context), *gather_first(context)]
    assert not guards
    return found


def taken(graph):
    [proposal] = proposals(graph)
    new = rewritten(graph, proposal.replacements)
    verify(new)
    return new


def arrays(graph, sizes, experts=EXPERTS):
    random = np.random.default_rng(0)
    shapes = [(shape_at(x.shape, sizes), x.dtype) for x in graph.inputs]
    return [(random.normal(size=s) if t.is_float else random.choice(experts, s)).astype(t.numpy) for s, t in shapes]


def assert_same(found, graph, sizes, inputs):
    for got, wanted in zip(found, evaluate(specialised(graph, sizes), inputs), strict=True):
        tolerance = 1e-2 if got.dtype == HALF.numpy else 1e-5
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), tolerance, tolerance)


@pytest.mark.parametrize("name", CASES)
def test_a_rule_applies_once_and_keeps_the_results(name):
    graph = graph_of(*CASES[name])
    new = taken(graph)
    assert not proposals(new)
    for sizes, experts in [([1], EXPERTS), ([40], EXPERTS), ([40], 1)]:
        inputs = arrays(graph, sizes, experts)
        assert_same(evaluate(specialised(new, sizes), inputs), graph, sizes, inputs)


def run(graph, inputs, sizes, device="cpu"):
    compiled = compile_graph(graph, Options(device=device, budget=0))
    executable = compiled.bind({x.position: inputs[x.position] for x in graph.inputs if x.frozen})
    return executable.run([inputs[at].ctypes.data for at in executable.plan.inputs], sizes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device"),
    [*((name, "cpu") for name in CASES), *((name, x) for name in ("symbolic tokens", "top matches") for x in DEVICES)],
)
def test_compiled(name, device):
    graph = graph_of(*CASES[name])
    sizes = [9] * (ROWS in graph.inputs[0].shape)
    inputs = arrays(graph, sizes)
    assert_same(run(taken(graph), inputs, sizes, device), graph, sizes, inputs)


@pytest.mark.parametrize("name", ["two experts for each token", "some columns"])
@pytest.mark.parametrize("bad", [-1, 90])
def test_an_index_out_of_range_still_raises(name, bad):
    graph = graph_of(*CASES[name])
    inputs = arrays(graph, [])
    inputs[1].flat[2] = bad
    with pytest.raises(IndexError):
        evaluate(taken(graph), inputs)


def test_packing_does_not_undo_quantisation():
    new = taken(graph_of(*CASES["quantised"]))
    stored = [x for region in partition(new)[0] if region.fixed for x in region.outputs]
    assert stored
    assert all(x.size * x.dtype.itemsize <= EXPERTS * 32 * 8 for x in stored)


def test_the_scores_of_a_top_k_are_not_stored():
    new = taken(graph_of(top_matches, varying(4, 8), frozen(3001, 8), frozen(3001)))
    assert any(x.size == 4 * 3001 for x in walk(new.outputs))
    assert max(x.size for region in partition(new)[0] if not region.fixed for x in region.outputs) < 3001


@pytest.mark.parametrize(
    "use",
    [
        lambda scores, best: [pw.lt(scores, views.narrow(best, 1, 2, 1))],
        lambda scores, best: [best, reductions.fold_last(scores, "max", 1)],
        lambda scores, best: [best, scores],
    ],
)
def test_sums_that_are_also_read_elsewhere_are_not_computed_twice(use):
    def function(q, keys):
        return use(scores := linalg.linear(q, keys), selection.top_k(scores, 3, 1)[0])

    assert not proposals(graph_of(function, varying(4, 8), frozen(3001, 8)))


@pytest.mark.slow
def test_the_search_groups_many_tokens_and_not_one():
    for tokens in (1, 200):
        graph = graph_of(routed("td,tehd->teh"), varying(tokens, 256), choices(tokens, 2), frozen(8, 4096, 256))
        assert ("group-rows" in compile_graph(graph, Options(budget=0)).explain()) == (tokens > 1)
