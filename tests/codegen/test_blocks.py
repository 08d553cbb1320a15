"""The scheduler's decisions about inner loops show in the C at every vector width, and leave the answer right."""

import re
from dataclasses import replace

import numpy as np
import pytest
from extraction import run, trace
from numpy.lib.stride_tricks import sliding_window_view

from satura import Tensor
from satura.composite import indexing
from satura.cost.cpu.traffic import shared_out
from satura.frontends.tensor.tensor import node_of
from satura.ir.tiles.program import blocks, is_prefetched
from satura.partition.regions import partition
from satura.search.backends import generate_source
from satura.search.modelled.evolution import ModelledSearch
from satura.targets.device import described

NUMBERS = np.random.default_rng(0)
pytestmark = pytest.mark.parametrize(("lanes", "registers"), [(8, 16), (16, 32)], ids=["AVX2", "AVX-512"])


def normal(*shape):
    return NUMBERS.standard_normal(shape, np.float32)


def chosen(function, x, expected, lanes, registers):
    """The program that the model picks and its C. It must give `expected`."""
    graph, inputs = trace(function, x)
    (region,), _ = partition(graph)
    device = replace(described("cpu"), cores=2, lanes=lanes, registers=registers)
    program = ModelledSearch(region.body, device).run().program
    [found] = run(graph, inputs, lambda _: program)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    return program, generate_source(program, len(region.inputs + region.outputs), device).source.text


def folding(program):
    [block] = [x for kernel in program.kernels for x in blocks(kernel.body) if x.folds]
    return block


def weight_panel(program):
    [weight] = [x for x in program.layouts if is_prefetched(x, program)]
    return program.layouts[weight].panel


def test_a_short_window_is_fully_unrolled(lanes, registers):
    x, w = normal(1, 24, 16, 34), normal(64, 24, 3, 3)
    expected = np.einsum("nchwij,ocij->nohw", sliding_window_view(x.astype(float), (3, 3), (2, 3)), w)
    _, source = chosen(lambda x: x.conv(w), x, expected, lanes, registers)
    assert "unroll 9" in source
    assert "fma_in_place_f32" in source


def test_a_fold_follows_the_memory_of_its_varying_operand(lanes, registers):
    x, w = normal(1, 12, 12, 32), normal(48, 32, 3, 3)
    expected = np.einsum("nhwcij,ocij->nohw", sliding_window_view(x.astype(float), (3, 3), (1, 2)), w)
    program, _ = chosen(lambda x: x.permute(0, 3, 1, 2).conv(w), x, expected, lanes, registers)
    assert [axis.size for axis in folding(program).fold_axes] == [3, 3, 32]


def test_weights_that_are_used_once_come_in_several_streams(lanes, registers):
    x, w = normal(1, 1000), normal(1000, 1536)
    program, _ = chosen(lambda x: x @ Tensor(w), x, x.astype(float) @ w, lanes, registers)
    assert weight_panel(program) == 16 < program.tilings[folding(program)].vectors * lanes


def test_a_reused_panel_is_prefetched_no_faster_than_it_is_used_up(lanes, registers):
    x, w = normal(96, 6000), normal(6000, 384)
    program, source = chosen(lambda x: x @ Tensor(w), x, x.astype(float) @ w, lanes, registers)
    strides = [int(n) for n in re.findall(r"ahead\w* \+= (\d+);", source)]
    assert 0 < max(strides) < 4 * weight_panel(program)


def test_a_product_stores_groups_of_rows_into_a_transposed_result(lanes, registers):
    x, w = normal(7, 300), normal(300, 200)
    _, source = chosen(lambda x: (x @ Tensor(w)).transpose(0, 1), x, (x.astype(float) @ w).T, lanes, registers)
    assert "store_across_f32" in source


@pytest.mark.parametrize("padding", [0, 1])
def test_a_transpose_takes_squares_at_ragged_and_padded_borders(lanes, registers, padding):
    x = normal(23, 29, 31)
    expected = np.pad(x, [(0, 0), (padding, padding), (padding, padding)]).transpose(1, 2, 0)
    _, source = chosen(lambda x: x.pad([(padding, padding)] * 2).permute(1, 2, 0), x, expected, lanes, registers)
    assert "transpose_f32" in source
    assert ("copy_square" in source) == bool(padding)
    assert source.count("each[LANES]") < 4 * lanes  # Whole squares of checked gathers would keep gcc busy for seconds.


def test_a_product_fetches_the_next_tile_of_a_large_input(lanes, registers):
    x, w = normal(30_000, 40), normal(40, 48)
    program, source = chosen(lambda x: x @ Tensor(w), x, x.astype(float) @ w, lanes, registers)
    assert any(tile.is_next for _, fetches in program.fetches.values() for tile in fetches.tiles)
    assert "PREFETCH(line" in source


def test_an_exp_reaches_down_to_zero_unless_it_is_only_added_to_one(lanes, registers):
    x = 30 * normal(40, 64)
    e = np.exp(-np.abs(x), dtype=float)
    assert "exp_beside_one" in chosen(lambda x: x.abs().sigmoid(), x, 1 / (e + 1), lanes, registers)[1]
    shared = chosen(lambda x: (y := (-x.abs()).exp()) / (y + 1), x, e / (e + 1), lanes, registers)
    assert "exp_beside_one" not in shared[1]


def test_a_product_skips_the_register_tiles_that_its_mask_replaces(lanes, registers):
    x, w = normal(150, 40), normal(40, 200)
    lower = np.arange(150)[:, None] >= np.arange(200) + 3

    def function(x):
        return (Tensor.arange(150)[:, None] >= Tensor.arange(200) + 3).where(x @ Tensor(w), 7.0)

    _, source = chosen(function, x, np.where(lower, x.astype(float) @ w, 7), lanes, registers)
    assert re.search(r">= 0\) \{\s+vf32 sum", source)


@pytest.mark.parametrize(("dim", "parts"), [(0, 3), (1, 2), (1, 4)])
def test_a_tile_within_one_part_of_a_concatenation_reads_only_that(dim, parts, lanes, registers):
    x = normal(parts, 37, 83)

    def function(x):
        joined = Tensor(indexing.concatenate([node_of(x[at] * (at + 1.0)) for at in range(parts)], dim))
        return joined.softmax(-1)

    exact = np.exp(np.concatenate([x[at] * (at + 1.0) for at in range(parts)], dim), dtype=float)
    _, source = chosen(function, x, exact / exact.sum(-1, keepdims=True), lanes, registers)
    assert len(re.findall(r"else if \(.* < 0\) \{", source)) >= parts - 1


def test_no_two_cores_write_to_the_same_lines(lanes, registers):
    """The phases of a transposed convolution have weights of their own, but their results take turns in memory."""
    x, w = normal(900, 96), normal(64, 4, 96)
    expected = np.einsum("jl,ikl->ijk", x.astype(float), w)
    program, _ = chosen(lambda x: (x[None, :, None] * Tensor(w)[:, None]).sum(-1), x, expected, lanes, registers)
    axis, _ = shared_out(program.kernels[-1])
    assert axis.size > 4


def test_subnormal_weights_are_flushed_only_where_they_are_summed(lanes, registers):
    x, w = normal(40, 64), normal(64, 32)
    x[:, ::2] -= 92
    weights = np.exp(x - x.max(-1, keepdims=True), dtype=float)
    weights /= weights.sum(-1, keepdims=True)
    assert "exp_weight" in chosen(lambda x: x.softmax(-1) @ Tensor(w), x, weights @ w, lanes, registers)[1]
    assert "exp_weight" not in chosen(lambda x: x.softmax(-1), x, weights, lanes, registers)[1]


@pytest.mark.parametrize("stride", [1, 2])
def test_the_rows_of_a_depthwise_convolution_share_their_loads(lanes, registers, stride):
    x, w = normal(1, 33, 45, 48), normal(48, 1, 5, 5)
    windows = sliding_window_view(x.astype(float), (5, 5), (1, 2))[:, ::stride, ::stride]

    def depthwise(x):
        return x.permute(0, 3, 1, 2).conv(w, stride=stride, groups=48).permute(0, 2, 3, 1)

    _, source = chosen(depthwise, x, np.einsum("nhwcij,cij->nhwc", windows, w[:, 0]), lanes, registers)
    assert source.count("load_f32(&arg0") < 0.6 * source.count("= fma_")


def test_the_rows_of_a_stencil_share_their_loads(lanes, registers):
    def stencil(x):
        return x[:-4, :-1] + x[1:-3, :-1] - x[2:-2, :-1] + x[3:-1, :-1] * x[4:, 1:] + x[4:, :-1]

    x = normal(45, 77)
    program, source = chosen(stencil, x, stencil(x.astype(float)), lanes, registers)
    assert max(tile.height for tile in program.tilings.values()) > 1
    assert len(re.findall(r"= load_", source)) < 5 * len(re.findall(r"store_\w+\(", source))


@pytest.mark.parametrize(("rows", "columns"), [(70, 150), (3, 5)])
def test_a_mask_is_applied_only_where_it_changes_a_tile(lanes, registers, rows, columns):
    def masked(x):
        distance = Tensor.arange(rows)[:, None] - Tensor.arange(columns)
        return ((distance < -2) | (distance >= 1)).where(-7, x @ Tensor(w))

    x, w = normal(rows, 9), normal(9, columns)
    distance = np.arange(rows)[:, None] - np.arange(columns)
    _, source = chosen(
        masked, x, np.where((distance < -2) | (distance >= 1), -7, x.astype(float) @ w), lanes, registers
    )
    assert "select_f32" not in source.partition("int64_t edge")[0]
    assert "int64_t edge" in source


def test_a_matrix_that_few_rows_share_is_prefetched_a_tile_ahead(lanes, registers):
    x, w = normal(20_000, 64), normal(5, 20_000)
    program, source = chosen(lambda x: Tensor(w) @ x, x, w @ x.astype(float), lanes, registers)
    assert any(x.whole for bands in program.row_prefetches.values() for own in bands.values() for x in own)
    assert re.search(r"PREFETCH\(\(char \*\)ahead\d+, 0\)", source)


def test_the_taps_of_a_filter_share_one_prefetch_for_each_line(lanes, registers):
    def taps(x):
        return sum(x[:, at : at - 12] * (at + 2) for at in range(12))

    x = normal(24, 30_000)
    _, source = chosen(taps, x, taps(x.astype(float)), lanes, registers)
    assert 0 < source.count("PREFETCH(arg0") <= len(re.findall(r"(?:store|stream)_\w+\(", source))


def test_only_a_narrow_expression_is_interleaved_with_its_neighbours(lanes, registers):
    def wide(x):
        return sum((x + n) * (x - 2 * n) * (x + 3 * n) for n in (1, 2, 3, 4))

    def narrow(x):
        return (((((x * 2 + 3) * x + 4) * x + 5) * x + 6) * x + 7) * x

    x = normal(4096)
    for function, is_interleaved in ((wide, False), (narrow, True)):
        _, source = chosen(function, x, function(x.astype(float)), lanes, registers)
        assert source.count("store_f32(") > 1
        assert (source.partition("store_f32(")[0].count("= load_f32(") > 1) == is_interleaved
