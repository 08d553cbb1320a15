"""Small weights, against unpacking that is written out in NumPy."""

import ml_dtypes
import numpy as np
import pytest

from satura.compiler.pipeline import compile_graph
from satura.composite import quantised
from satura.frontends.tensor import tracing
from satura.frontends.tensor.tensor import Tensor, node_of
from satura.ir.graph import reference
from satura.ir.graph.nodes import Graph
from satura.options import Options

FORMATS = ("bf16", "int8", "int4")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def unpacked(code):
    if code.format == "bf16":
        return code.parts[0].astype(np.float32)
    steps, scales = code.parts[0].astype(np.int32), code.parts[1].astype(np.float32)
    if code.format == "int4":
        steps = np.stack([((steps + 8) % 16 - 8) * 2.0**28, steps], axis=2)
    rows = (steps * scales[..., None]).reshape(len(steps), -1)
    return rows if code.along else rows.T


def encoded_graph(function, format, *inputs):
    with tracing.tracing(inputs, freeze=True) as trace:
        result = node_of(function(*map(Tensor, trace.inputs)))
    graph, weights = Graph(tuple(trace.inputs), (result,)), dict(enumerate(trace.captured, len(inputs)))
    encoded = quantised.encode_weights(graph, weights, format)
    return *quantised.with_encoded(graph, weights, encoded), encoded


@pytest.mark.parametrize(
    ("format", "bits", "error"), [("bf16", 16, 0.002), ("int8", 8.25, 0.007), ("int4", 4.5, 0.085)]
)
@pytest.mark.parametrize("along", [0, 1])
def test_a_format_has_its_size_and_its_error(format, bits, error, along):
    matrix = normal(320, 128)
    code = quantised.encode(matrix, format, along)
    assert sum(8 * part.nbytes for part in code.parts) == bits * matrix.size
    assert np.linalg.norm(unpacked(code) - matrix) < error * np.linalg.norm(matrix)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_extremes_odd_rows_and_nans_survive(format):
    matrix = normal(4, 64) * np.array([[0], [1e-20], [1e30], [1]], np.float32)
    found = unpacked(quantised.encode(matrix, format, 1))
    assert (np.abs(found - matrix).max(1) <= 0.15 * np.abs(matrix).max(1)).all()
    matrix[3, :2] = np.nan, -np.inf
    for awkward in (matrix, normal(4, 50)):
        wanted = awkward.astype(ml_dtypes.bfloat16).astype(np.float32)
        np.testing.assert_array_equal(unpacked(quantised.encode(awkward, format, 1)), wanted)


@pytest.mark.parametrize("format", FORMATS)
def test_the_graph_computes_with_the_unpacked_weights(format):
    tied, table, turned, bias = normal(37, 96), normal(20, 96), normal(96, 96), normal(96)
    tokens = np.array([[3, 0, 19], [7, 7, 1]])

    def model(tokens):
        return ((Tensor(tied)[tokens] + Tensor(table)[tokens]) @ turned + bias) @ Tensor(tied).T

    graph, weights, encoded = encoded_graph(model, format, tokens)
    assert [x.format for x in encoded.values()] == [format, "bf16", format]
    assert format == "bf16" or [x.along for x in encoded.values()] == [1, 1, 0]
    tied, table, turned = map(unpacked, encoded.values())
    (found,) = reference.evaluate(graph, [tokens, *(weights[at] for at in sorted(weights))])
    np.testing.assert_allclose(found, ((tied[tokens] + table[tokens]) @ turned + bias) @ tied.T, atol=2e-3)


@pytest.mark.parametrize("rows", [1, pytest.param(50, marks=pytest.mark.slow)])
@pytest.mark.parametrize("format", FORMATS)
def test_compiled_weights_stay_small(format, rows):
    x, matrix = normal(rows, 256), normal(384, 256)
    graph, weights, encoded = encoded_graph(lambda x: x @ Tensor(matrix).T, format, x)
    runnable = compile_graph(graph, Options(budget=0)).bind(weights)
    np.testing.assert_allclose(runnable.run([x.ctypes.data])[0], x @ unpacked(encoded[1]).T, atol=1e-4)
    assert sum(held.nbytes for held in runnable.memory.values()) < 1.2 * sum(x.nbytes for x in weights.values())
