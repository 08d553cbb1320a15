"""Lowering rules for ONNX's random ops. `lowering.py` finds them in the table."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from satura.composite import pointwise as pw
from satura.composite import random, reductions, views
from satura.errors import DTypeError
from satura.frontends.onnx.table import Op, element_type, lowers
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node, constant


def _key(op: Op, seed: float | None) -> random.Words:
    """A key for this call, this node and this turn of its loops. A node's own seed takes the program's place."""
    start, call = (views.take_one(op.constants.generator_state(), 0, at) for at in (0, 1))
    if seed is not None:
        start = constant(np.float64(seed).view(np.int64).item(), DType.int64)
    key = random.derived(random.words(start), pw.add(call, op.serial << 40))
    for turn in op.turns:
        key = random.derived(key, turn)
    return key


@lowers("RandomNormal RandomNormalLike RandomUniform RandomUniformLike", takes="mean scale low high")
def _random(
    op: Op,
    like: Node | None = None,
    *,
    shape: Sequence[int] = (),
    dtype: int = 0,
    seed: float | None = None,
    **given: Any,
) -> Node:
    kind, sizes = element_type(dtype) if dtype or not like else like.dtype, like.shape if like else tuple(shape)
    if not kind.is_float:
        raise DTypeError(f"it draws floats, not {kind.name}")
    if "Normal" in op.name:
        drawn, first, width = random.normal(_key(op, seed), sizes, kind), given["mean"], given["scale"]
    else:
        drawn, first, width = random.uniform(_key(op, seed), sizes, kind), given["low"], given["high"] - given["low"]
    return pw.cast(pw.add(pw.mul(pw.widen(drawn), width), first), kind)


@lowers("Bernoulli")
def _bernoulli(op: Op, chance: Node, *, dtype: int = 0, seed: float | None = None) -> Node:
    drawn = random.uniform(_key(op, seed), chance.shape, chance.dtype.widened)
    return pw.cast(pw.lt(drawn, pw.widen(chance)), element_type(dtype) if dtype else chance.dtype)


@lowers("Multinomial")
def _multinomial(op: Op, logits: Node, *, dtype: int, sample_size: int, seed: float | None = None) -> Node:
    batch, classes = logits.shape
    totals = reductions.scan(pw.exp(reductions.below_peak(pw.widen(logits), (1,))), "add", 1)
    drawn = pw.mul(
        random.uniform(_key(op, seed), (batch, sample_size), totals.dtype), views.narrow(totals, 1, classes - 1, 1)
    )
    passed = pw.cast(pw.le(views.unsqueeze(totals, 1), views.unsqueeze(drawn, 2)), DType.int32)
    return pw.cast(pw.minimum(reductions.fold_last(passed, "add", 1), classes - 1), element_type(dtype))


@lowers("Dropout")
def _dropout(
    op: Op,
    x: Node,
    ratio: Node | float | None = None,
    training: Node | None = None,
    *,
    is_test: int = 1,
    seed: float | None = None,
) -> list[Node]:
    kept: Node = constant(True, DType.bool, x.shape)
    if not is_test or (training and op.number(training)):
        chance = pw.cast(
            views.reshape(ratio, ()) if isinstance(ratio, Node) else 0.5 if ratio is None else ratio, DType.float32
        )
        kept = pw.le(chance, random.uniform(_key(op, seed), x.shape, DType.float32))
        scaled = pw.div(pw.widen(x), pw.cast(pw.sub(1, chance), x.dtype.widened))
        x = pw.cast(pw.where(kept, scaled, 0), x.dtype)
    return [x, pw.cast(kept, x.dtype if op.version < 10 else DType.bool)]
