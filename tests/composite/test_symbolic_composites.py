"""Each composite, lowered once for symbolic sizes, against the same composite lowered for concrete ones."""

import itertools

import numpy as np
import pytest

from satura.composite import adaptive, convolution, indexing, linalg, reductions, sorting, views
from satura.composite import pointwise as pw
from satura.errors import ShapeError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input, Iota, constant
from satura.ir.graph.reference import evaluate
from satura.ir.graph.specialise import all_guards, specialised
from satura.ir.graph.verify import verify
from satura.ir.sizes import evaluate as size_at
from satura.ir.sizes import guarding, symbol


def lowered(fn, batch, length):
    x = Input(0, (batch, 4, length), DType.float32, False)
    with guarding() as guards:
        result = fn(x)
    return Graph((x,), (result,), tuple(guards))


def weight(*shape):
    return views.reshape(pw.unary("sin", pw.cast(Iota((np.prod(shape).item(),), 0), DType.float32)), shape)


STRIDED = convolution.windows(1, 3, 2, 1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: reductions.variance(x, (0, 2), 1.0),
        lambda x: pw.add(pw.div(x, x.shape[2]), x.shape[0] - x.shape[2]),
        lambda x: pw.power(x, x.shape[0]),
        lambda x: views.flip(views.pad(x, [(x.shape[0], 2)]), [0, 2]),
        lambda x: views.take_one(views.tile(x, [2, 1, 3]), 2, -1),
        lambda x: views.narrow(x, 2, *views.sliced(x.shape[2], None, 2**63 - 1, 2)),
        lambda x: views.split(indexing.concatenate([x, pw.neg(x), x], 2), 2, [x.shape[2], 2 * x.shape[2]])[1],
        lambda x: indexing.replace_range(views.pad(x, [(2, 2)]), 2, x.shape[2], 1, views.narrow(x, 2, 0, 1)),
        lambda x: indexing.arange(x.shape[2], x.shape[0], 2, DType.int32),
        lambda x: linalg.attention(*[views.transpose(x, 1, 2)] * 3, causal=True),
        lambda x: convolution.conv(x, weight(2, 4, 3), None, STRIDED),
        lambda x: convolution.avg_pool(x, STRIDED, count_padding=False),
        lambda x: convolution.max_pool_positions(x, STRIDED),
        lambda x: adaptive.avg_pool(x, [3]),
        lambda x: sorting.argsort(x, 2),
    ],
)
def test_one_lowering_serves_every_size(fn):
    general = lowered(fn, symbol(0, 2), symbol(1, 9, hi=100))
    verify(general)
    assert not all_guards(general)
    for sizes in [(1, 1), (2, 9), (3, 2), (5, 14)]:
        x = np.random.default_rng(0).standard_normal((sizes[0], 4, sizes[1]), np.float32)
        found, wanted = (evaluate(graph, [x])[0] for graph in (specialised(general, sizes), lowered(fn, *sizes)))
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-6, strict=True)


def test_a_slice_is_pythons_wherever_its_guards_hold():
    for start, end, step in itertools.product([None, -9, -2, 0, 3, 9], [None, -9, -1, 4, 9], [1, 3, -1, -2]):
        with guarding() as guards:
            taken = views.sliced(symbol(0, 6), start, end, step)
        served = [size for size in range(1, 13) if all(size_at(guard, [size]) >= 0 for guard in guards)]
        assert 6 in served
        for size in served:
            first, count, _ = (size_at(x, [size]) for x in taken)
            assert [first + n * step for n in range(count)] == list(range(size)[start:end:step])


def test_sizes_that_must_match_are_guarded():
    a, b, c = symbol(0, 5), symbol(1, 5), symbol(2, 6)
    with guarding() as guards:
        assert pw.add(constant(1, DType.float32, (a,)), constant(1, DType.float32, (b,))).shape == (a,)
    assert set(guards) == {a - b, b - a}
    with guarding(), pytest.raises(ShapeError, match="broadcast"):
        views.broadcast_shapes((a,), (c,))
