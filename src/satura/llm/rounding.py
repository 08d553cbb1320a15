"""Rounds rows of floats to the codes of `int8` and `int4`, for `weights`.

With the moments of the other factor, it minimises the error of the product and not that of the matrix. Columns that
meet large numbers are stretched, as in AWQ, and each column's error is passed on to those not yet rounded, as in GPTQ.
"""

from math import gcd

import numpy as np

from satura.ir.dtypes import Array, DType
from satura.llm.formats import Coded

LEAST_GROUP = 16
_SHRINKS = (-1.0, -0.5, 0.0, 0.5, 1.0)  # steps by which a group's extreme may pass the last code, for finer steps
_STRETCH = 0.3  # the power of a column's typical factor
_FLOOR = 0.01  # of the median, added to each column's importance, since another text may use what this one did not
_DAMPING = 0.2  # the share by which the diagonal is raised, for the same reason
_BLOCK = 64  # columns whose errors are passed on in one product


class Importance:
    """What `calibration` has seen of the factor that a matrix is multiplied by."""

    def __init__(self, moments: Array) -> None:
        squares = (moments.diagonal() if moments.ndim == 2 else moments).astype(np.float64)
        squares += _FLOOR * (np.median(squares) or squares.mean())
        stretch = (squares / np.median(squares)) ** (_STRETCH / 2)
        weights = squares / stretch**2
        self.stretch, self.weights = stretch.astype(np.float32), (weights / weights.max()).astype(np.float32)
        self.order, self.feedback = np.argsort(weights), None
        if moments.ndim == 2:
            damped = (moments + np.diag(_DAMPING * squares)) / np.outer(stretch, stretch)
            root = np.linalg.cholesky(damped[np.ix_(self.order, self.order)])
            # Row `i` has the share of each later column's error that column `i` makes up for.
            self.feedback = np.ascontiguousarray((root / root.diagonal()).T, np.float32)


def rounded(rows: Array, bits: int, importance: Importance | None = None) -> Coded:
    """The length of a row must be a multiple of `LEAST_GROUP`. The codes stand for the rows times any `stretch`."""
    rows = rows.astype(np.float32) * (importance.stretch if importance else 1)
    groups = rows.reshape(len(rows), -1, gcd(rows.shape[1], 64 if bits > 4 else 32))
    zero = 2 ** (bits - 1)
    scales = _scales(groups, zero, importance.weights.reshape(groups.shape[1:]) if importance else 1)
    units = _units(scales)
    if importance and importance.feedback is not None:
        units = np.broadcast_to(units, groups.shape).reshape(rows.shape)
        steps = _with_feedback(rows, units, zero, importance.order, importance.feedback)
    else:
        steps = _nearest(groups / units, zero)
    return Coded((steps + zero).astype(np.uint8).reshape(rows.shape), bits, zero, (scales,))


def _units(scales: Array) -> Array:
    return np.where(scales == 0, 1, scales.astype(np.float32))[..., None]


def _nearest(x: Array, zero: int) -> Array:
    steps: Array = np.rint(x)
    return np.minimum(np.maximum(steps, -zero, out=steps), zero - 1, out=steps)


def _scales(groups: Array, zero: int, weights: Array | int) -> Array:
    least, most = groups.min(-1), groups.max(-1)
    extremes = np.where(most > -least, most, least)
    tried = np.array([extremes / -(zero + x) for x in (_SHRINKS if zero < 128 else (-1.0,))]).astype(
        DType.bfloat16.numpy
    )
    if len(tried) == 1:
        return np.asarray(tried[0])
    errors = []
    for scales in tried:
        units = _units(scales)
        miss = groups / units
        miss -= _nearest(miss, zero)
        errors.append(np.vecdot(miss * weights, miss) * (units[..., 0] / np.where(extremes, extremes, 1)) ** 2)
    return np.take_along_axis(tried, np.argmin(errors, 0)[None], 0)[0]  # type: ignore[no-any-return]


def _with_feedback(rows: Array, units: Array, zero: int, order: Array, feedback: Array) -> Array:
    """The most important column goes first, since it has the most others to make up for it."""
    columns, units = rows.T[order], units.T[order]
    steps, errors = np.empty_like(columns), np.empty_like(columns)
    for end in range(len(order), 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        goals = columns[start:end] + feedback[start:end, end:] @ errors[end:]
        for at in reversed(range(start, end)):
            goal = goals[at - start] + feedback[at, at + 1 : end] @ errors[at + 1 : end]
            steps[at] = _nearest(goal / units[at], zero)
            errors[at] = columns[at] - steps[at] * units[at]
    return steps[np.argsort(order)].T
