"""The ops that ONNX Runtime defines, against its own kernels."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper
from test_onnx_ops import assert_agrees, case, floats, interpreted, rng, small

import satura
from satura.errors import UnsupportedError
from satura.ir.dtypes import numpy_dtype


def contrib(op, *inputs, domain="com.microsoft", frozen=(), skipped=(), **attributes):
    """`frozen` has the inputs that ONNX Runtime wants as weights, and `skipped` the outputs that it leaves unset."""
    param = case(op, 13, *inputs, **attributes)
    model, feeds = param.values
    model.graph.node[0].domain = domain
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    for name in (f"x{at}" for at in frozen):
        model.graph.initializer.append(onnx.numpy_helper.from_array(feeds.pop(name), name))
        model.graph.input.remove(next(x for x in model.graph.input if x.name == name))
    for at in reversed(skipped):
        model.graph.node[0].output[at] = ""
        del model.graph.output[at]
    return param


def norms():
    x, row = floats(2, 5, 8), lambda: floats(8)
    yield contrib("LayerNormalization", x, row(), row(), domain="", epsilon=1e-3)
    yield contrib("SimplifiedLayerNormalization", x, row(), domain="", axis=-1, epsilon=1e-3)
    yield contrib("SkipLayerNormalization", x, floats(5, 8), row())
    yield contrib("SkipLayerNormalization", x, floats(2, 5, 8), row(), row(), row(), outputs=4, skipped=(1, 2))
    yield contrib("SkipSimplifiedLayerNormalization", x, floats(1, 5, 8), row(), row(), outputs=4, skipped=(1, 2))
    tokens, mask = rng.integers(0, 7, (2, 5), np.int32), np.int32([[1, 1, 1, 0, 0], [1] * 5])
    tables = floats(7, 8), floats(9, 8)
    yield contrib("EmbedLayerNormalization", tokens, tokens % 2, *tables, floats(2, 8), row(), row(), mask, outputs=3)
    yield contrib("EmbedLayerNormalization", tokens, None, *tables, None, row(), row(), None, tokens[:1], outputs=2)


def fused():
    x = floats(2, 3, 4) * 2
    yield from (contrib(op, x) for op in ("Gelu", "FastGelu", "QuickGelu"))
    yield from (contrib(op, x, floats(4)) for op in ("BiasGelu", "FastGelu"))
    yield contrib("QuickGelu", x, alpha=1.0)
    yield contrib("FusedMatMul", x, floats(2, 5, 3), transA=1, transB=1, alpha=0.5)
    yield contrib("FusedMatMul", floats(3, 2, 4), floats(5, 2, 4), transBatchA=1, transBatchB=1, transB=1)
    yield contrib("FusedGemm", x[0], floats(5, 4), floats(5), transB=1, activation="LeakyRelu", activation_alpha=0.3)
    image, kernel = floats(1, 3, 5, 5), floats(4, 3, 3, 3)
    yield contrib("FusedConv", image, kernel, floats(4), floats(1, 4, 5, 5), pads=[1] * 4, activation="Relu")
    yield contrib("FusedConv", image, kernel, activation="Clip", activation_params=[0.0, 2.0])
    yield contrib("FusedConv", image, kernel, activation="HardSigmoid", activation_params=[0.1, 0.4])


def attentions():
    x, weight, bias = floats(2, 3, 8), floats(8, 24) / 3, floats(24)
    raw = np.int32([[1, 1, 0], [0, 1, 1]])
    for mask in (None, np.int32([2, 3]), np.int32([2, 3, 0, 1]), raw, rng.integers(0, 2, (2, 3, 3), np.int32) | raw[0]):
        yield contrib("Attention", x, weight, bias, mask, num_heads=2)
    yield contrib("Attention", x, floats(8, 20), floats(20), num_heads=2, qkv_hidden_sizes=[4, 4, 12], scale=0.3)
    past, padded = floats(2, 2, 2, 2, 4), np.int32([[0, 1, 1, 1, 1], [1] * 5])
    yield contrib("Attention", x, weight, bias, padded, past, num_heads=2, unidirectional=1, outputs=2)
    yield contrib("Attention", x, weight, bias, raw, None, floats(1, 2, 3, 3), num_heads=2)
    k, v = floats(2, 5, 8), floats(2, 5, 12)
    yield contrib("MultiHeadAttention", x, k, v, floats(28), np.int32([4, 5]), num_heads=2)
    yield contrib("MultiHeadAttention", x, k, v, None, padded, floats(2, 1, 3, 5), num_heads=2, mask_filter_value=-3.0)
    yield contrib("MultiHeadAttention", x, floats(2, 2, 5, 4), floats(2, 2, 5, 4), bias, num_heads=2)
    yield contrib("MultiHeadAttention", x, -x, x * 2, bias, None, None, *past, num_heads=2, unidirectional=1, outputs=3)


def grouped():
    tables = np.cos(angles := floats(20, 8)), np.sin(angles)

    def step(count, past, lasts, *more, total=None, packed=False, **attributes):
        given = [floats(len(lasts), count, 16 * heads) for heads in (4, 2, 2)]
        given = [np.concatenate(given, 2), None, None] if packed else given
        caches = floats(2, len(lasts), 2, past, 16)
        lengths = np.int32(lasts), np.int32(total or max(lasts) + 1)
        heads = {"num_heads": 4, "kv_num_heads": 2}
        return contrib("GroupQueryAttention", *given, *caches, *lengths, *more, outputs=3, **heads, **attributes)

    yield step(5, 0, [4, 4])
    yield step(1, 6, [6, 3], scale=0.2, softcap=1.5)
    yield step(3, 4, [6], packed=True, local_window_size=2)
    yield step(1, 9, [4, 2], smooth_softmax=1)  # The cache is longer than the text.
    yield step(1, 4, [4], None, None, None, floats(1, 4, 1, 5), floats(4))
    for interleaved in (0, 1):
        yield step(4, 0, [3, 3], *tables, do_rotary=1, rotary_interleaved=interleaved)
        yield step(1, 6, [6, 3], *tables, do_rotary=1, rotary_interleaved=interleaved)
        for x, positions in itertools.product((floats(2, 3, 32), floats(2, 2, 3, 16)), ([4], [[0, 5, 2], [7, 1, 1]])):
            yield contrib("RotaryEmbedding", x, np.int64(positions), *tables, interleaved=interleaved)
        halves = (x[:, :4] for x in tables)
        partly = {"rotary_embedding_dim": 8, "num_heads": 2, "interleaved": interleaved}
        yield contrib("RotaryEmbedding", floats(1, 3, 32), np.int64([2]), *halves, **partly)
    yield step(1, 6, [6, 3], *tables, np.int64([[9], [2]]), do_rotary=1)


def narrow():
    for bits, (k, block) in itertools.product((2, 4, 8), ((64, 32), (40, 16))):
        blocks = -(-k // block)
        given = floats(2, 3, k), small(np.uint8, 5, blocks, block * bits // 8), floats(5, blocks) / 2**bits
        sizes = {"K": k, "N": 5, "bits": bits, "block_size": block}
        yield contrib("MatMulNBits", *given, **sizes)
        yield contrib("MatMulNBits", *given, small(np.uint8, 5, -(-blocks * bits // 8)), None, floats(5), **sizes)
        if bits == 4:
            if k % block == 0:
                yield contrib("MatMulNBits", *given, accuracy_level=4, frozen=(1, 2), **sizes)
            yield contrib("MatMulNBits", *given, floats(5, blocks), **sizes)
            yield contrib("MatMulNBits", *given, None, rng.integers(0, blocks, k, np.int32), **sizes)
    index, scales = np.int64([[3, -1], [0, 3]]), floats(6, 2)
    for bits in (4, 8):
        table, zeros = small(np.uint8, 6, 4 * bits), small(np.uint8, 6, bits // 4)
        yield contrib("GatherBlockQuantized", table, index, scales, bits=bits, block_size=16)
        yield contrib("GatherBlockQuantized", table, index, scales, zeros, bits=bits, block_size=16)
    table, zeros = (rng.integers(-8, 8, (6, n)).astype(numpy_dtype("int4")) for n in (32, 2))
    yield contrib("GatherBlockQuantized", table, index, scales, zeros, block_size=16, frozen=(0, 3))


def quantised():
    x, weight = small(np.uint8, 2, 3, 8), small(np.int8, 8, 24) // 2  # Or ONNX Runtime's own sums may saturate.
    scale, zero, columns = np.float32(0.013), np.uint8(121), abs(floats(24)) / 100
    own, result = (scale, zero), (np.float32(0.0217), np.uint8(100))
    yield contrib("MatMulIntegerToFloat", x, weight, scale, columns, zero, None, floats(24))
    yield contrib("DynamicQuantizeMatMul", floats(2, 3, 8), weight, columns, np.zeros(24, np.int8), floats(24))
    yield contrib("QAttention", x, weight, floats(24), scale, columns, np.int32([2, 3]), zero, num_heads=2)
    yield contrib("QGemm", x[0], *own, weight.T, scale, np.int8(0), small(np.int16, 24).astype(np.int32), transB=1)
    yield contrib("QGemm", x[0], *own, weight, scale, np.int8(0), None, *result)
    yield from (contrib(f"QLinear{op}", x, *own, x[0, ::-1], *own, *result) for op in ("Add", "Mul"))
    weights, scaling = (
        (small(np.int8, 2, n, 12) // 2 for n in (8, 3)),
        (abs(floats(2, 12)) / 100, np.zeros((2, 12), np.int8)),
    )
    given = floats(6, 1, 8), *weights, floats(2, 24), *[None] * 4, *scaling, *scaling
    yield contrib("DynamicQuantizeLSTM", *given, hidden_size=3, direction="bidirectional", outputs=3)
    yield contrib("QLinearSigmoid", x, *own, *result)
    yield contrib("QLinearLeakyRelu", x, *own, *result, alpha=0.2)
    yield from (contrib("QLinearSoftmax", x, *own, np.float32(1 / 256), np.uint8(0), axis=1, opset=n) for n in (11, 13))
    yield from (contrib("QLinearGlobalAveragePool", x[None], *own, *result, channels_last=n) for n in (0, 1))
    yield contrib("QLinearAveragePool", x[None], *own, *result, kernel_shape=[2, 2])
    yield contrib("QLinearConcat", *result, x, *own, x, *result, axis=1)
    yield contrib("QLinearWhere", x > 99, x, *own, x[0], *result, *result)
    yield contrib("QuantizeLinear", floats(3, 4) * 99, scale, np.uint16(30000))
    yield contrib("DequantizeLinear", small(np.int16, 3, 4), columns[:3], axis=0)


CASES = [x for make in (norms, fused, attentions, grouped, narrow, quantised) for x in make()]


@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_a_lowering_agrees_with_onnx_runtime(model, feeds):
    assert_agrees(interpreted(model, feeds), model, feeds)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "feeds"), CASES)
def test_a_compiled_op_agrees_with_onnx_runtime(model, feeds):
    assert_agrees(satura.onnx.Backend.run_model(model, feeds, budget=0, strict=True), model, feeds)


def test_the_ops_of_diffusion_models_are_what_onnx_writes_out():
    """ONNX Runtime has them only for GPUs."""
    x, gain, shift, kernel = floats(2, 3, 5, 8), floats(8), floats(8), floats(4, 2, 2, 8)
    planes = x.transpose(0, 3, 1, 2)

    def agree(op, written_out):
        np.testing.assert_allclose(interpreted(*op.values)[0], written_out, rtol=1e-4, atol=1e-5)

    [normal] = interpreted(*case("GroupNormalization", 21, planes, gain, shift, num_groups=2).values)
    agree(
        contrib("GroupNorm", x, gain, shift, groups=2, activation=1),
        (normal / (1 + np.exp(-normal))).transpose(0, 2, 3, 1),
    )
    [convolved] = interpreted(*case("Conv", 13, planes, kernel.transpose(0, 3, 1, 2)).values)
    agree(contrib("NhwcConv", x, kernel), convolved.transpose(0, 2, 3, 1))
    [gate] = interpreted(*case("Gelu", 20, (x + shift)[0, ..., 4:]).values)
    agree(contrib("BiasSplitGelu", x[0], shift), (x + shift)[0, ..., :4] * gate)
    agree(contrib("BiasAdd", x[0], shift, x[1]), x[0] + shift + x[1])


def test_a_variant_that_is_lacking_is_refused_and_not_passed_over():
    with pytest.raises(UnsupportedError, match=r"com\.microsoft\.Attention: .*do_rotary"):
        interpreted(*contrib("Attention", floats(1, 3, 8), floats(8, 24), num_heads=2, do_rotary=1).values)
