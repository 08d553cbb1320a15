"""Stored matrices and their products, against NumPy and the `gguf` package's own unpacking."""

from dataclasses import replace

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


@pytest.mark.parametrize("dots", [None, ["dot_u8_i8"], ["dot_i16"], ["dot_i8"], ["dot_i16", "dot_u8_i7"]], ids=str)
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


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_zeros_and_extremes_survive_rounding(bits):
    numbers = normal(4, 64) * np.array([[0], [1e-20], [1e30], [1]], np.float32)
    found = rounding.rounded(numbers, bits).numbers()
    assert (np.abs(found - numbers).max(1) <= 0.15 * np.abs(numbers).max(1)).all()


def test_moments_of_the_other_factor_shrink_the_error_of_the_product():
    """Its columns are correlated, and a few are large, as a language model's are."""
    random, numbers = np.random.default_rng(0), normal(ROWS, LENGTH)
    mixing = (normal(16, LENGTH), np.where(np.arange(LENGTH) % 100, 1, 30))
    seen, unseen = ((random.standard_normal((n, 16)) @ mixing[0] + normal(n, LENGTH)) * mixing[1] for n in (2000, 99))
    errors = []
    for moments in (None, np.square(seen).sum(0), seen.T @ seen):
        importance = None if moments is None else rounding.Importance(moments)
        found = rounding.rounded(numbers, 4, importance).numbers() / (importance.stretch if importance else 1)
        errors.append(np.linalg.norm(unseen @ (found - numbers).T))
    assert errors[2] < 0.7 * errors[1] < 0.5 * errors[0]


@pytest.mark.parametrize("dots", [None, ["dot_u8_i8"]], ids=str)
def test_joined_matrices_with_stretched_columns_keep_their_own_rows(dots):
    counts, factors = (ROWS, 50), np.linspace(0.5, 2, LENGTH, dtype=np.float32)
    readers = [lambda at, n=n: rounding.rounded(normal(n, LENGTH)[at], 6) for n in counts]
    stored, arrays = formats.packed(formats.joined(readers, counts), (sum(counts), LENGTH), formats.PANEL, False)
    stored, arrays = formats.with_columns(stored, arrays, factors)
    x, matrices = (
        Input(0, (3, LENGTH), DType.float32, False),
        [Input(9, (n, LENGTH), DType.float32, True) for n in counts],
    )
    parts = [Input(at, part.shape, part.dtype, False) for at, part in enumerate(stored.parts, 1)]
    spans = zip(matrices, counts, (0, ROWS), strict=True)
    new = {w: products.Matrix(replace(stored, rows=n, first=first), parts) for w, n, first in spans}
    outputs = products.with_matrices([*(linalg.linear(x, w) for w in matrices), *matrices], new, dots)
    found = reference.evaluate(Graph((x, *parts), tuple(outputs)), [given := normal(3, LENGTH), *arrays])
    for at, read in enumerate(readers):
        numbers = read(slice(None)).numbers()
        check(found[at], (in_eight_bits(given * factors, 64) if dots else given * factors) @ numbers.T)
        check(found[2 + at], numbers * factors)
