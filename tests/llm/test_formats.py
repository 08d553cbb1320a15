"""Stored matrices and their products, against NumPy and the `gguf` package's own unpacking."""

import gguf
import numpy as np
import pytest

from satura.compiler.pipeline import compile_graph
from satura.composite import indexing, linalg
from satura.ir.dtypes import DType
from satura.ir.graph import reference
from satura.ir.graph.nodes import Graph, Input
from satura.llm import formats, gguf_blocks, products, rounding
from satura.options import Options

ROWS, LENGTH = 37, 512


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def random_blocks(kind):
    """Any bytes are valid blocks. These have no infinite scales, and as few huge ones as may be."""
    size, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    data = np.random.default_rng(0).integers(256, size=(ROWS, LENGTH // size, nbytes), dtype=np.uint8)
    for at in {"Q2_K": (81, 83), "Q3_K": (109,), "Q6_K": (209,)}.get(kind, (1, 3)):
        data[..., at] = data[..., at] & 0x87 | 0x20
    data = data.reshape(ROWS, -1)
    return lambda at: gguf_blocks.coded(kind, data[at], nbytes), gguf.dequantize(data, gguf.GGMLQuantizationType[kind])


def graph_of(read, dots, is_transposed=False):
    """A product, some looked-up rows, and the whole matrix."""
    stored, arrays = formats.packed(read, (ROWS, LENGTH), formats.PANEL, is_transposed)
    x, chosen = Input(0, (3, LENGTH), DType.float32, False), Input(1, (2,), DType.int64, False)
    matrix = Input(2, (LENGTH, ROWS) if is_transposed else (ROWS, LENGTH), DType.float32, True)
    product = linalg.matmul(x, matrix) if is_transposed else linalg.linear(x, matrix)
    outputs = [product, indexing.gather(matrix, indexing.advanced(matrix.shape, [chosen])), matrix]
    parts = [Input(at, part.shape, part.dtype, False) for at, part in enumerate(stored.parts, 2)]
    outputs = products.with_matrices(outputs, {matrix: products.Matrix(stored, parts)}, dots)
    return Graph((x, chosen, *parts), tuple(outputs)), [normal(3, LENGTH), np.array([36, 1]), *arrays]


def in_eight_bits(x, group):
    groups = x.reshape(len(x), -1, group)
    units = np.abs(groups).max(-1, keepdims=True) / 127
    return (np.rint(groups / units) * units).reshape(x.shape)


def check(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=1e-4 * np.abs(wanted).max())


@pytest.mark.parametrize("dots", [None, ["dot_u8_i8"], ["dot_i16"], ["dot_i8"]], ids=str)
@pytest.mark.parametrize("kind", gguf_blocks.KINDS)
def test_a_gguf_type_keeps_its_numbers_and_its_size(kind, dots):
    read, numbers = random_blocks(kind)
    graph, inputs = graph_of(read, dots)
    product, rows, whole = reference.evaluate(graph, inputs)
    check(whole, numbers)
    check(rows, numbers[[36, 1]])
    x = in_eight_bits(inputs[0], 16 if kind in ("Q2_K", "Q3_K", "Q6_K") else 32) if dots else inputs[0]
    check(product, x @ numbers.T)
    size, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    assert sum(x.nbytes for x in inputs[2:]) <= 1.2 * 64 * LENGTH * nbytes / size


@pytest.mark.parametrize(
    "kind", [x if x == "Q5_0" else pytest.param(x, marks=pytest.mark.slow) for x in gguf_blocks.KINDS]
)
@pytest.mark.parametrize("dot", ["dot_u8_i8", pytest.param("dot_i16", marks=pytest.mark.slow)])
def test_a_compiled_product_is_that_of_the_graph(kind, dot):
    graph, inputs = graph_of(random_blocks(kind)[0], [dot])
    graph = Graph(graph.inputs, graph.outputs[:2])
    found = compile_graph(graph, Options(budget=0)).bind({}).run([x.ctypes.data for x in inputs])
    for each, wanted in zip(found, reference.evaluate(graph, inputs), strict=True):
        check(each, wanted)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_floats_are_exact(is_transposed):
    numbers = normal(ROWS, LENGTH).astype(np.float16)
    graph, inputs = graph_of(numbers.__getitem__, [], is_transposed)
    product, _, whole = reference.evaluate(graph, inputs)
    np.testing.assert_array_equal(whole, numbers.T if is_transposed else numbers)
    check(product, inputs[0] @ numbers.astype(np.float32).T)


def test_zeros_and_a_nan_in_the_other_factor_survive_its_rounding():
    graph, inputs = graph_of(random_blocks("Q4_0")[0], ["dot_u8_i8"])
    inputs[0][0], inputs[0][1, 5] = 0, np.nan
    product = reference.evaluate(graph, inputs)[0]
    assert (product[0] == 0).all()
    assert np.isnan(product[1]).all()


@pytest.mark.parametrize(("bits", "kind"), [(4, "Q4_0"), (5, "Q5_0"), (8, "Q8_0")])
def test_our_rounding_errs_about_as_little_as_that_of_gguf(bits, kind):
    numbers, kind = normal(64, 256), gguf.GGMLQuantizationType[kind]
    coded, theirs = rounding.rounded(numbers, bits), gguf.quantize(numbers, kind)
    assert coded.codes.size * bits / 8 + sum(x.nbytes for x in coded.scales + coded.offsets) <= theirs.nbytes
    errors = [np.linalg.norm(x - numbers) for x in (coded.numbers(), gguf.dequantize(theirs, kind))]
    assert errors[0] < errors[1] * (1 if bits == 4 else 1.12)


@pytest.mark.parametrize("bits", [4, 5, 8])
def test_zeros_and_extremes_survive_rounding(bits):
    numbers = normal(4, 64) * np.array([[0], [1e-20], [1e30], [1]], np.float32)
    found = rounding.rounded(numbers, bits).numbers()
    assert (np.abs(found - numbers).max(1) <= 0.15 * np.abs(numbers).max(1)).all()
