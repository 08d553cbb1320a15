"""Lowering rules for ONNX Runtime's fused norms, activations, products and convolutions."""

from collections.abc import Sequence
from typing import Any

from satura.composite import linalg, reductions, resampling, views
from satura.composite import pointwise as pw
from satura.composite.pointwise import widening
from satura.frontends.onnx.table import Op, choose, lowers
from satura.frontends.onnx.window_rules import GEOMETRY
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Iota, Node

# The attributes that an activation's parameters stand for. Those of Clip are inputs.
_ACTIVATIONS = {"Clip": (), "LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Selu": ("alpha", "gamma")}
_ACTIVATIONS |= dict.fromkeys(("Elu", "ThresholdedRelu"), ("alpha",))
_ACTIVATIONS |= dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ())


@widening
def _sum(x: Node, *others: Node | None) -> Node:
    for other in filter(None, others):
        x = pw.add(x, other)
    return x


def _last(x: Node) -> tuple[int]:
    return (len(x.shape) - 1,)


@lowers("ai.onnx.LayerNormalization", takes="axis epsilon stash_type")
def _early_layer_norm(op: Op, *inputs: Node | None, **attributes: Any) -> list[Node]:
    """ONNX Runtime wrote this op into older opsets, before ONNX took it up."""
    return op.standard("LayerNormalization", *inputs, outputs=3, **attributes)


@lowers("ai.onnx.SimplifiedLayerNormalization", ignores="stash_type")
def _simplified_norm(x: Node, gain: Node, *, axis: int = -1, epsilon: float = 1e-5) -> list[Node]:
    over, wide = tuple(range(views.axis(axis, len(x.shape)), len(x.shape))), pw.widen(x)
    inverse = pw.rsqrt(pw.add(reductions.mean(pw.mul(wide, wide), over), epsilon))
    return [pw.cast(reductions.rms_norm(wide, over, gain, epsilon), gain.dtype), reductions.keep_dims(inverse, x, over)]


@lowers("com.microsoft.SkipLayerNormalization")
def _skip_norm(
    x: Node, skip: Node, gain: Node, shift: Node | None = None, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Node]:
    total, over = _sum(x, skip, bias), _last(x)
    statistics = reductions.mean(pw.widen(total), over), reductions.inverse_deviation(pw.widen(total), over, epsilon)
    kept = (reductions.keep_dims(each, total, over) for each in statistics)
    return [reductions.layer_norm(total, over, gain, shift, epsilon), *kept, total]


@lowers("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_simplified_norm(
    x: Node, skip: Node, gain: Node, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Node]:
    result, inverse = _simplified_norm(total := _sum(x, skip, bias), gain, epsilon=epsilon)
    return [result, views.broadcast(pw.cast(0, inverse.dtype), inverse.shape), inverse, total]


@lowers("com.microsoft.EmbedLayerNormalization", ignores="mask_index_type")
def _embed(
    tokens: Node,
    segments: Node | None,
    words: Node,
    places: Node,
    kinds: Node | None,
    gain: Node,
    shift: Node,
    mask: Node | None = None,
    positions: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    looked_up = ((words, tokens), (places, positions or Iota(tokens.shape, 1)), (kinds, segments))
    total = _sum(*(resampling.take(table, 0, pw.cast(at, DType.int64)) for table, at in looked_up if table and at))
    is_real = pw.eq(mask, 1) if mask else views.broadcast(pw.cast(False, DType.bool), tokens.shape)
    lengths = reductions.fold(pw.cast(is_real, DType.int32), "add", (1,))
    return [reductions.layer_norm(total, (2,), gain, shift, epsilon), lengths, total]


def _group_norm(
    x: Node, gain: Node, shift: Node, *, groups: int, activation: int, channels_last: int = 1, epsilon: float = 1e-5
) -> Node:
    planes = views.permute(x, (0, 3, 1, 2)) if channels_last else x
    result = reductions.group_norm(pw.widen(planes), groups, gain, shift, epsilon)
    result = pw.cast(pw.silu(result) if activation else result, x.dtype)
    return views.permute(result, (0, 2, 3, 1)) if channels_last else result


lowers("com.microsoft.GroupNorm")(_group_norm)
lowers("com.microsoft.Gelu com.microsoft.BiasGelu")(lambda x, bias=None: pw.gelu(_sum(x, bias)))
lowers("com.microsoft.FastGelu")(lambda x, bias=None: pw.gelu(_sum(x, bias), "tanh"))
lowers("com.microsoft.GemmFastGelu")(lambda x, y, bias=None: pw.gelu(_sum(linalg.matmul(x, y), bias), "tanh"))
lowers("com.microsoft.BiasAdd")(_sum)


@lowers("com.microsoft.QuickGelu")
@widening
def _quick_gelu(x: Node, alpha: float = 1.702) -> Node:
    return pw.mul(x, pw.sigmoid(pw.mul(x, alpha)))


@lowers("com.microsoft.BiasSplitGelu")
def _split_gelu(x: Node, bias: Node) -> Node:
    value, gate = views.split(_sum(x, bias), *_last(x), [x.shape[-1] // 2] * 2)
    return pw.mul(value, pw.gelu(gate))


@lowers("com.microsoft.FusedMatMul com.microsoft.TransposeMatMul")
def _fused_matmul(
    x: Node,
    y: Node,
    *,
    alpha: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Node:
    def factor(x: Node, is_transposed: int, has_rows_first: int) -> Node:
        rank = len(x.shape)
        x = views.permute(x, [*range(1, rank - 1), 0, rank - 1]) if has_rows_first else x
        return pw.widen(views.transpose(x, -1, -2) if is_transposed and rank > 1 else x)

    return pw.cast(
        pw.mul(linalg.matmul(factor(x, trans_a, trans_batch_a), factor(y, trans_b, trans_batch_b)), alpha), x.dtype
    )


@lowers("com.microsoft.FusedConv", takes=f"{GEOMETRY} group")
def _fused_conv(
    op: Op,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    added: Node | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> list[Node]:
    total = _sum(*op.standard("Conv", x, weight, bias, **attributes), added)
    if not activation:
        return [total]
    if activation == "Clip":
        return [pw.clamp(total, *activation_params)]
    names = choose("activation", activation, _ACTIVATIONS)
    return op.standard(activation, total, **dict(zip(names, activation_params, strict=False)))


@lowers("com.microsoft.FusedGemm", takes="activation_alpha activation_beta activation_gamma")
def _fused_gemm(
    op: Op,
    *inputs: Node | None,
    activation: str = "",
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
    **parameters: float,
) -> list[Node]:
    result = op.standard("Gemm", *inputs, alpha=alpha, beta=beta, transA=trans_a, transB=trans_b)
    if not activation:
        return result
    names = choose("activation", activation, _ACTIVATIONS)
    given = {name: parameters[key] for name in names if (key := f"activation_{name}") in parameters}
    return op.standard(activation, *result, **given)


@lowers("com.microsoft.NhwcConv", takes=f"{GEOMETRY} group")
def _channels_last_conv(op: Op, x: Node, weight: Node, bias: Node | None = None, **attributes: Any) -> Node:
    rank = len(x.shape)
    x, weight = (views.permute(y, (0, rank - 1, *range(1, rank - 1))) for y in (x, weight))
    return views.permute(op.standard("Conv", x, weight, bias, **attributes)[0], (0, *range(2, rank), 1))
