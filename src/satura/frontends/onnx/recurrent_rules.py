"""The lowering rule that makes loops of ONNX's RNN, GRU and LSTM. `lowering.py` finds it in the table."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from satura.composite import indexing, linalg, loops, reductions, views
from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.frontends.onnx.pointwise_rules import elu, hard_sigmoid, softplus, softsign, thresholded_relu
from satura.frontends.onnx.table import Op, choose, lowers
from satura.ir.graph.nodes import Node, constant

Activation = Callable[[Node], Node]

# Each activation, with its defaults for alpha and beta if it takes them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Node], tuple[float, ...]]] = {
    "relu": (pw.relu, ()),
    "tanh": (pw.tanh, ()),
    "sigmoid": (pw.sigmoid, ()),
    "softsign": (softsign, ()),
    "softplus": (softplus, ()),
    "leakyrelu": (pw.leaky_relu, (0.01,)),
    "thresholdedrelu": (thresholded_relu, (1,)),
    "elu": (elu, (1,)),
    "hardsigmoid": (hard_sigmoid, (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: pw.add(pw.mul(x, alpha), beta), (1, 0)),
    "scaledtanh": (lambda x, alpha, beta: pw.mul(pw.tanh(pw.mul(x, beta)), alpha), (1, 1)),
}
_DEFAULT_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


@dataclass(frozen=True)
class _Cell:
    """One direction of the op. `rnn`, `gru` and `lstm` take the projected input and a state, and give the next."""

    weight: Node
    bias: Node | None
    past: Callable[[Node], Node]  # the product of `h` and `weight`, with `bias`
    peepholes: Node | None
    activations: Sequence[Activation]
    clip: float | None
    linear_before_reset: bool

    def activate(self, which: int, x: Node) -> Node:
        return self.activations[which](x if self.clip is None else pw.clamp(x, -self.clip, self.clip))

    def rnn(self, x: Node, h: Node) -> list[Node]:
        return [self.activate(0, pw.add(x, self.past(h)))]

    def gru(self, x: Node, h: Node) -> list[Node]:
        (x_update, x_reset, x_new), past = _gates(x, 3), _gates(self.past(h), 3)
        update, reset = self.activate(0, pw.add(x_update, past[0])), self.activate(0, pw.add(x_reset, past[1]))
        if self.linear_before_reset:
            kept = pw.mul(reset, past[2])
        else:
            kept = linalg.linear(pw.mul(reset, h), _gates(self.weight, 3, 0)[2], self.bias and _gates(self.bias, 3)[2])
        return [pw.add(pw.mul(pw.sub(1, update), self.activate(1, pw.add(x_new, kept))), pw.mul(update, h))]

    def lstm(self, x: Node, h: Node, c: Node) -> list[Node]:
        sums = _gates(pw.add(x, self.past(h)), 4)  # input, output, forget, cell

        def gate(n: int, c: Node) -> Node:
            total = pw.add(sums[n], pw.mul(_gates(self.peepholes, 3)[n], c)) if self.peepholes else sums[n]
            return self.activate(0, total)

        c = pw.add(pw.mul(gate(2, c), c), pw.mul(gate(0, c), self.activate(1, sums[3])))
        return [pw.mul(gate(1, c), self.activations[2](c)), c]


def _gates(x: Node, count: int, axis: int = -1) -> list[Node]:
    dim = views.axis(axis, len(x.shape))
    return views.split(x, dim, [x.shape[dim] // count] * count)


def _activations(names: Sequence[str], *parameters: Sequence[float]) -> Iterator[Activation]:
    """The alphas and the betas go, in order, to the functions that take them."""
    pools = list(map(iter, parameters))
    for name in names:
        fn, defaults = choose("an activation", name.lower(), _ACTIVATIONS)
        taken = [next(pool, default) for pool, default in zip(pools, defaults, strict=False)]
        yield lambda x, fn=fn, taken=taken: fn(x, *taken)  # type: ignore[misc]


def _over_time(
    cell: Callable[..., list[Node]], x: Node, initial: list[Node], lengths: Node | None, reverse: bool
) -> list[Node]:
    """Every step's output, and then the last state. A row past its length keeps its state and gives zeros."""

    def step(time: Node, state: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        new = cell(loops.at_turn(x, 0, time), *state)
        if not lengths:
            return new, new[:1]
        running = views.unsqueeze(pw.lt(time, pw.cast(lengths, time.dtype)), 1)
        return [pw.where(running, *pair) for pair in zip(new, state, strict=True)], [pw.where(running, new[0], 0)]

    last, every = loops.scan(step, initial, x.shape[0], reverse)
    return [*every, *last]


@lowers("RNN GRU LSTM", ignores="hidden_size output_sequence")
def recurrent_layer(
    op: Op,
    x: Node,
    weight: Node,
    recurrent: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    h: Node | None = None,
    c: Node | None = None,
    peepholes: Node | None = None,
    *,
    direction: str,
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    linear_before_reset: int = 0,
    input_forget: int = 0,
    product: Callable[[Node, int, int], Node] | None = None,
) -> list[Node]:
    """No attribute is called `product`. It multiplies by a direction's weights of the input (0) or of the past (1)."""
    if input_forget:
        raise UnsupportedError("input_forget is not supported")
    orders = choose("direction", direction, {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]})
    if layout:
        x, h, c = views.transpose(x, 0, 1), h and views.transpose(h, 0, 1), c and views.transpose(c, 0, 1)
    defaults, zeros = _DEFAULT_ACTIVATIONS[op.name], constant(0, x.dtype, (len(orders), x.shape[1], recurrent.shape[2]))
    functions = list(_activations(activations or defaults * len(orders), activation_alpha, activation_beta))

    def linear(which: int, n: int, bias: Node | None, x: Node) -> Node:
        if product:
            return reductions.affine(product(x, which, n), None, bias)
        return linalg.linear(x, pw.widen(views.take_one((weight, recurrent)[which], 0, n)), bias)

    passes = []
    for n, order in enumerate(orders):
        r = pw.widen(views.take_one(recurrent, 0, n))
        b, p = (y and pw.widen(views.take_one(y, 0, n)) for y in (bias, peepholes))
        state = [pw.widen(views.take_one(y or zeros, 0, n)) for y in ((h, c) if op.name == "LSTM" else (h,))]
        w_bias, r_bias = _gates(b, 2) if b else (None, None)
        cell = _Cell(
            r, r_bias, partial(linear, 1, n, r_bias), p, functions[n * len(defaults) :], clip, bool(linear_before_reset)
        )
        projected = linear(0, n, w_bias, pw.widen(x))  # One product serves all steps.
        passes.append(_over_time(getattr(cell, op.name.lower()), projected, state, lengths, order < 0))
    every, *last = (pw.cast(indexing.stack(parts, 0), x.dtype) for parts in zip(*passes, strict=True))
    if layout:
        return [views.permute(every, (2, 1, 0, 3)), *(views.transpose(y, 0, 1) for y in last)]
    return [views.transpose(every, 0, 1), *last]
