"""Rounds rows of floats to the codes of `int8` and `int4`, for `weights`."""

from math import gcd

import numpy as np

from satura.ir.dtypes import Array, DType
from satura.llm.formats import Coded

LEAST_GROUP = 16
_SHRINKS = (-1.0, -0.5, 0.0, 0.5, 1.0)  # steps by which a group's extreme may pass the last code, for finer steps


def rounded(rows: Array, bits: int) -> Coded:
    """The length of a row must be a multiple of `LEAST_GROUP`."""
    groups = rows.astype(np.float32).reshape(len(rows), -1, gcd(rows.shape[1], 64 if bits > 4 else 32))
    zero = 2 ** (bits - 1)
    extremes = np.take_along_axis(groups, np.abs(groups).argmax(-1)[..., None], -1)[..., 0]
    tried = [(extremes / -(zero + x)).astype(DType.bfloat16.numpy) for x in (_SHRINKS if bits < 8 else (-1.0,))]

    def steps(scales: Array) -> Array:
        wide = scales.astype(np.float32)[..., None]
        return np.clip(np.rint(groups / np.where(wide == 0, 1, wide)), -zero, zero - 1)

    def error(scales: Array) -> Array:
        miss = (steps(scales) * scales.astype(np.float32)[..., None] - groups) / np.where(extremes, extremes, 1)[
            ..., None
        ]
        return np.asarray(np.vecdot(miss, miss))

    scales = (
        np.choose(np.argmin([error(x) for x in tried], 0), [x.view(np.uint16) for x in tried]).view(tried[0].dtype)
        if bits < 8
        else tried[0]
    )
    return Coded((steps(scales) + zero).astype(np.uint8).reshape(rows.shape), bits, zero, (scales,))
