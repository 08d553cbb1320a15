"""Dims that an ONNX model leaves open: one plan serves all their sizes, but never one that it is wrong for."""

import os
from pathlib import Path

import numpy as np
import pytest
from test_onnx import close, compiles, floats, parse  # noqa: F401
from test_onnx_ops import CASES, assert_agrees

import satura
from satura.errors import SaturaError, ShapeError
from satura.frontends.onnx import symbolic_dims
from satura.frontends.onnx.lowering import unflatten
from satura.frontends.onnx.model import read
from satura.ir.graph.reference import evaluate
from satura.ir.graph.specialise import all_guards, shape_at, solve, specialised, symbols
from satura.ir.sizes import evaluate as size_at
from satura.ir.sizes import symbol

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
ort = pytest.importorskip("onnxruntime")


def by_peer(model, *inputs):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {x.name: array for x, array in zip(session.get_inputs(), inputs, strict=True)})


def interpreted(lowered, inputs):
    """The results at the inputs' sizes, or None if the graph does not serve them."""
    graph = lowered.graph
    shapes = [x.shape for x in graph.inputs[: len(inputs)]]
    sizes = solve(shapes, [x.shape for x in inputs])
    if [shape_at(x, sizes) for x in shapes] != [x.shape for x in inputs]:
        return None
    if any(size_at(guard, sizes) < 0 for guard in all_guards(graph)):
        return None
    return unflatten(evaluate(specialised(graph, sizes), [*inputs, *lowered.arrays[len(inputs) :]]), lowered.results)


def ints(**named):
    return {name: np.array(value, np.int64) for name, value in named.items()}


NUMBERS = ints(zero=0, one=1, two=2, zeros=[0], ones=[1], twos=[2], last=[-1], end=[2**63 - 1], start=[-(2**63)])
SIZES = (
    "shape = Shape(x) b = Gather(shape, zero) n = Gather(shape, one) bs = Unsqueeze(b, zeros) ns = Unsqueeze(n, zeros)"
)
EVERY = [(1, 1), (1, 5), (3, 1), (4, 4), (2, 70), (7, 8)]


@pytest.mark.parametrize(
    ("body", "served"),
    [
        ("s = Concat<axis=0>(ns, last) y = Reshape(x, s)", EVERY),
        ("s = Concat<axis=0>(zeros, ns, twos, last) y = Reshape(x, s)", EVERY),
        ("m = Mul(bs, ns) s = Concat<axis=0>(m, last) y = Reshape(x, s)", EVERY),
        ("m = ReduceProd(shape) y = Reshape(x, m)", EVERY),
        ("m = Size(x) h = Div(m, two) hs = Unsqueeze(h, zeros) s = Concat<axis=0>(twos, hs) y = Reshape(x, s)", EVERY),
        (  # PyTorch's `expand(b, -1, -1)`
            """s = Concat<axis=0>(bs, last, last) r = Shape(s) o = ConstantOfShape<value=int64[1] {1}>(r) m = Neg(o)
            kept = Equal(s, m) t = Where(kept, o, s) first = Slice(x, zeros, ones) y = Expand(first, t)""",
            EVERY,
        ),
        ("m = Add(n, b) r = Range(b, m, one) c = Cast<to=1>(r) u = Unsqueeze(c, ones) y = Add(x, u)", EVERY),
        ("r = Range(n, zero, minus) c = Cast<to=1>(r) u = Unsqueeze(c, ones) y = Add(x, u)", EVERY),
        ("p = Slice(table, zeros, ns) y = Add(x, p)", EVERY),
        ("y = Slice(x, last, end, ones)", EVERY),
        ("y = Slice(x, last, start, ones, last)", EVERY),
        ("y = Slice(x, zeros, end, ones, twos)", EVERY),
        ("y = Gather<axis=1>(x, minus)", EVERY),
        ("c = Cast<to=1>(n) r = Sqrt(c) y = Div(x, r)", EVERY),
        ("d = Sub(n, two) m = Min(d, b) c = Cast<to=1>(m) y = Mul(x, c)", EVERY),
        ("c = Cast<to=6>(shape) s = Cast<to=7>(c) y = ConstantOfShape(s)", EVERY),
        ("y = Cast<to=1>(shape)", EVERY),
        ("s = Concat<axis=0>(ones, bs, ones) y = Tile(x, s)", EVERY),
        ("s = Concat<axis=0>(zeros, bs, zeros, zeros, ns, zeros) y = Pad(x, s)", EVERY),
        ("j = Concat<axis=1>(x, x) y = ReduceMean<axes=[1]>(j)", EVERY),
        ("t = Transpose<perm=[0, 2, 1]>(x) y = Conv<strides=[2], pads=[1, 1]>(t, kernel)", EVERY),
        ("t = Transpose<perm=[0, 2, 1]>(x) y = MaxPool<kernel_shape=[3], strides=[2], pads=[1, 1]>(t)", EVERY),
        ("t = Transpose<perm=[0, 2, 1]>(x) y = AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1]>(t)", EVERY),
        ('y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", doubling)', EVERY),
        # These hold only for some sizes.
        ("y = Slice(x, ones, end, ones)", [(1, 5), (4, 4), (2, 70), (7, 8)]),
        ("y = Squeeze(x)", [(4, 4), (2, 70), (7, 8)]),
        ("m = Min(ns, eight) y = Slice(x, zeros, m, ones)", [(2, 70), (7, 8)]),
        (
            """same = Equal(b, n) y = If(same) <then_branch = p () => (float[] u) { u = Neg(x) },
            else_branch = q () => (float[] v) { v = Abs(x) }>""",
            [(1, 5), (3, 1), (2, 70), (7, 8)],
        ),
    ],
)
def test_shape_arithmetic_stays_symbolic_and_guards_what_it_assumes(body, served):
    weights = {"table": floats(200, 4), "kernel": floats(3, 4, 3), "doubling": np.float32([1, 2, 1])}
    weights |= NUMBERS | ints(minus=-1, eight=[8])
    model = parse(f"g (float[batch, length, 4] x) => (float[] y) {{ {SIZES} {body} }}", **weights)
    lowered = symbolic_dims.lower_declared(read(model))
    inputs = {size: floats(*size, 4) for size in EVERY}
    found = {size: results for size, x in inputs.items() if (results := interpreted(lowered, [x]))}
    assert list(found) == served
    for size, [y] in found.items():
        close(y, by_peer(model, inputs[size])[0])


@pytest.mark.parametrize(
    ("inputs", "body", "example", "other", "count"),
    [
        ("float[?, 3] x, float[?, 3] z", "y = Add(x, z)", [(1, 3), (1, 3)], [(5, 3), (5, 3)], 1),
        ("float[?, 3] x, float[?, 3] z", "y = Add(x, z)", [(1, 3), (4, 3)], [(1, 3), (9, 3)], 1),
        ("float[n] x, float[n] z", "y = Concat<axis=0>(x, z)", [(2,), (3,)], [(7,), (1,)], 2),
        ("float[n, k] x", "y = MatMul(x, w)", [(1, 4)], [(9, 4)], 1),
        ("float[b, 4, n] x", 'y = Resize<mode="linear">(x, "", s)', [(1, 4, 6)], [(3, 4, 9)], 2),
        (
            "float[past] x, float[new] z, float[total] mask",
            "j = Concat<axis=0>(x, z) y = Mul(j, mask)",
            [(6,), (1,), (7,)],
            [(1,), (3,), (4,)],
            2,
        ),
    ],
)
def test_dims_that_must_be_equal_share_their_symbols(inputs, body, example, other, count):
    model = parse(f"g ({inputs}) => (float[] y) {{ {body} }}", w=floats(4, 3), s=np.float32([1, 1, 1.5]))
    parsed = read(model)
    lowered = symbolic_dims.lower_symbolic(
        parsed, {name: floats(*x) for name, x in zip(parsed.required, example, strict=True)}
    )
    assert len(symbols(lowered.graph)) == count
    for shapes in (example, other):
        given = [floats(*shape) for shape in shapes]
        close(interpreted(lowered, given)[0], by_peer(model, *given)[0])


def test_a_dim_that_is_declared_open_but_has_one_possible_size_needs_no_example():
    model = parse("g (float[n, width] x) => (float[] y) { y = MatMul(x, w) }", w=floats(4, 3))
    close(interpreted(symbolic_dims.lower_declared(read(model)), [x := floats(9, 4)])[0], by_peer(model, x)[0])


def lowered_elsewhere(model, feeds):
    """Results from graphs that were lowered with other sizes for hints, where their guards admit these."""
    parsed, given = read(model), list(feeds.values())
    actual = sorted({size for x in given if x.dtype.kind == "f" for size in x.shape if size})
    for grow in (lambda n: n * 2, lambda n: n + 1, lambda n: n + 2 * (n == actual[-1]), lambda n: max(n, 2)):
        sizes = {size: symbol(number, grow(size)) for number, size in enumerate(actual)}
        shapes = {name: tuple(sizes.get(n, n) for n in x.shape) for name, x in feeds.items() if x.dtype.kind == "f"}
        try:
            lowered = symbolic_dims._lower_unifying(parsed, feeds, shapes, actual, shapes_only=False)
        except SaturaError:
            continue
        yield interpreted(lowered, given)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_no_op_takes_a_hint_for_the_size(model, feeds):
    for results in lowered_elsewhere(model, feeds):
        assert_agrees(results, model, feeds)


@pytest.mark.slow
def test_no_node_test_takes_a_hint_for_the_size(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "suites")
    import onnx_nodes

    checked, wrong = 0, []
    for case in onnx_nodes.cases():
        inputs, expected = map(onnx_nodes.plain, map(list, case.data_sets[0]))
        if all(isinstance(x, np.ndarray) for x in inputs) and "expanded" not in case.name:
            feeds = dict(zip((x.name for x in case.model.graph.input), inputs, strict=True))
            try:
                for results in lowered_elsewhere(case.model, feeds):
                    checked += 1
                    onnx_nodes.compare(expected, results, case)
            except AssertionError:
                wrong.append(case.name)
            except SaturaError:
                continue
    assert checked > 1000
    assert not wrong


def test_one_saved_plan_serves_every_size_with_no_compiler(tmp_path, monkeypatch, compiles):  # noqa: F811
    text = """g (float[batch, length, 4] x) => (float[] y) {
        shape = Shape<start=1, end=2>(x)  p = Slice(table, zeros, shape)  q = Add(x, p)
        k = Transpose<perm=[0, 2, 1]>(q)  scores = MatMul(q, k)  weights = Softmax(scores)  y = MatMul(weights, q)
    }"""
    model = parse(text, table=floats(77, 4), **NUMBERS)
    fast = satura.compile(model, budget=0)
    fast.save(tmp_path / "plan")
    monkeypatch.setenv("CC", "no-such-cc")
    loaded = satura.load(tmp_path / "plan")
    for size in [*EVERY, (3, 77)]:
        x = floats(*size, 4)
        close(fast(x), by_peer(model, x)[0])
        np.testing.assert_array_equal(loaded(x), fast(x))
    assert len(compiles) == 1
    with pytest.raises(ShapeError, match=r"\(1, 78, 4\) and \(77, 4\) do not broadcast"):
        fast(floats(1, 78, 4))
    with pytest.raises(ShapeError, match=r"length.*77.*length = 78"):
        loaded(floats(1, 78, 4))
