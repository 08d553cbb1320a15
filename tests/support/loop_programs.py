"""Graphs with loops, each with a NumPy function that says what it computes."""

import numpy as np

from satura.composite import indexing, linalg, loops, reductions, views
from satura.composite import pointwise as pw
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input, constant

F32 = DType.float32


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32) / 2


def graph_of(build, arrays, frozen=(), shapes=None):
    shapes = shapes or [x.shape for x in arrays]
    inputs = [Input(at, shapes[at], DType[x.dtype.name], at in frozen) for at, x in enumerate(arrays)]
    return Graph(tuple(inputs), tuple(build(*inputs)))


def total(x):
    return reductions.fold(x, "add", tuple(range(len(x.shape))))


def recurrence(x, w, reverse=False):
    projected = linalg.linear(x, w)

    def step(turn, state):
        h = pw.tanh(pw.add(loops.at_turn(projected, 0, turn), linalg.linear(state[0], pw.mul(w, 0.5))))
        return [h], [h]

    last, every = loops.scan(step, [constant(0, F32, x.shape[1:])], x.shape[0], reverse)
    return [*last, *every]


def recurrence_in_numpy(x, w):
    h, every = np.zeros(x.shape[1:], np.float32), []
    for row in x:
        every.append(h := np.tanh(row @ w.T + h @ w.T / 2))
    return [h, np.stack(every)]


def rotation(a, b):
    """The states change places, two start from one tensor, and one is only written."""
    state, _ = loops.scan(lambda _, s: ([s[1], pw.add(s[0], s[2]), s[0], pw.mul(s[1], 2)], []), [a, b, a, b], 7)
    return [*state, a]


def rotation_in_numpy(a, b):
    s = [a, b, a, b]
    for _ in range(7):
        s = [s[1], s[0] + s[2], s[0], s[1] * 2]
    return [*s, a]


def halving(x, table, at):
    """It may have no turn, and must not look anything up then."""

    def step(state):
        y = pw.mul(state[0], indexing.gather(table, (at,)))
        return pw.lt(1, total(pw.mul(y, y))), [y, pw.add(state[1], 1)]

    return loops.while_loop(step, pw.lt(1, total(pw.mul(x, x))), [x, constant(0, DType.int64)], [table, at])


def halving_in_numpy(x, table, at):
    turns = 0
    while (x * x).sum() > 1:
        x, turns = x * table[at], turns + 1
    return [x, np.int64(turns)]


def nested(x, shift):
    """A branch, in a loop that counts down, in a loop."""

    def outer(turn, state):
        row = pw.mul(loops.at_turn(x, 0, turn), 2)

        def inner(at, own):
            odd = pw.eq(pw.binary("mod", pw.add(at, turn), 2), 1)
            sides = (lambda: [pw.add(own[0], row)]), (lambda: [pw.mul(views.flip(own[0], [0]), pw.tanh(shift))])
            return loops.branch(odd, *sides, [*own, row, shift]), [total(own[0])]

        return loops.scan(inner, state, 5, reverse=True)

    last, sums = loops.scan(outer, [shift], x.shape[0])
    return [pw.add(last[0], 1), *sums]


def nested_in_numpy(x, shift):
    y, sums = shift, np.zeros((len(x), 5), np.float32)
    for turn, row in enumerate(x):
        for at in reversed(range(5)):
            sums[turn, at] = y.sum()
            y = y + row * 2 if (at + turn) % 2 else y[::-1] * np.tanh(shift)
    return [y + 1, sums]


TABLE = np.float32([0.5, 0.9])
PROGRAMS = {
    "recurrence": (recurrence, recurrence_in_numpy, [normal(9, 3, 16), normal(16, 16)], [1]),
    "rotation": (rotation, rotation_in_numpy, [normal(5), normal(6)[1:].copy()], []),
    "halving": (halving, halving_in_numpy, [normal(40) * 9, TABLE, np.array(1)], []),
    "no turn": (halving, halving_in_numpy, [normal(40) / 99, TABLE, np.array(2)], []),
    "nested": (nested, nested_in_numpy, [normal(4, 6), normal(6)], []),
}


def assert_close(found, wanted):
    for x, y in zip(found, wanted, strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4, strict=True)
