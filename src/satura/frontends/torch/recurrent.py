"""PyTorch's recurrent layers as one op for each layer and direction, with its rules. PyTorch's own decompositions trace
every step, which takes time in proportion to the length and fixes it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload

from satura.composite import pointwise as pw
from satura.composite.recurrent import CELLS, Layer
from satura.frontends.torch.specs import Spec
from satura.frontends.torch.table import lowers
from satura.ir.graph.nodes import Node

# `x` is (time, batch, features), and `weights` are in the order of `torch.nn.LSTM`'s. It gives each step's `h`, and the
# last state. The backward op gives the gradients of `x`, the state and the weights.
_ARGUMENTS = "str cell, bool reverse, Tensor x, Tensor[] state, Tensor[] weights"
torch.library.define("satura::recurrent", f"({_ARGUMENTS}) -> Tensor[]")
torch.library.define("satura::recurrent_backward", f"({_ARGUMENTS}, Tensor every, Tensor[] grads) -> Tensor[]")

_OPS = {getattr(torch.ops.aten, cell).input: cell for cell in CELLS}
_exporting = ContextVar("exporting", default=False)


def _forward(cell: str, reverse: bool, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    hidden = [y.unsqueeze(0) for y in state]
    rest = weights, len(weights) >= 4, 1, 0.0, torch.is_grad_enabled(), False, False
    every, *last = getattr(torch, cell)(x.flip(0) if reverse else x, hidden if cell == "lstm" else hidden[0], *rest)
    return [(every.flip(0) if reverse else every).contiguous(), *(y[0].clone() for y in last)]


def _backward(
    cell: str, reverse: bool, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], _: Tensor, grads: Any
) -> list[Tensor]:
    # An op's kernel runs below autograd, which has to be let in again.
    with torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        leaves = [y.detach().requires_grad_() for y in (x, *state, *weights)]
        results = _forward(cell, reverse, leaves[0], leaves[1 : 1 + len(state)], leaves[1 + len(state) :])
        return [y.clone(memory_format=torch.contiguous_format) for y in torch.autograd.grad(results, leaves, grads)]


def _forward_shapes(cell: str, reverse: bool, x: Tensor, state: Sequence[Tensor], weights: Any) -> list[Tensor]:
    return [x.new_empty(x.shape[0], *state[0].shape), *(y.new_empty(y.shape) for y in state)]


def _backward_shapes(cell: str, reverse: bool, x: Tensor, state: Any, weights: Any, *_: Any) -> list[Tensor]:
    return [y.new_empty(y.shape) for y in (x, *state, *weights)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    ctx.cell, ctx.reverse, x, state, weights = inputs
    ctx.save_for_backward(output[0], x, *state, *weights)


def _differentiate(ctx: Any, grads: Sequence[Tensor]) -> tuple[Any, ...]:
    (every, x, *rest), states = ctx.saved_tensors, len(grads) - 1
    found = torch.ops.satura.recurrent_backward(ctx.cell, ctx.reverse, x, rest[:states], rest[states:], every, grads)
    return None, None, found[0], found[1 : 1 + states], found[1 + states :]


torch.library.impl("satura::recurrent", "default", _forward)
torch.library.impl("satura::recurrent_backward", "default", _backward)
torch.library.register_fake("satura::recurrent", _forward_shapes)
torch.library.register_fake("satura::recurrent_backward", _backward_shapes)
torch.library.register_autograd("satura::recurrent", _differentiate, setup_context=_save)


def _layer(cell: str, reverse: bool, weights: Sequence[Node]) -> Layer:
    wide = list(map(pw.widen, weights))
    biases = wide[2:4] if len(wide) >= 4 else [None, None]
    return Layer(cell, reverse, wide[0], wide[1], biases[0], biases[1], wide[-1] if len(wide) % 2 else None)


@lowers("satura::recurrent")
def _lower_forward(
    out: list[Spec], cell: str, reverse: bool, x: Node, state: Sequence[Node], weights: Sequence[Node]
) -> list[Node]:
    return _layer(cell, reverse, weights).forward(pw.widen(x), list(map(pw.widen, state)))


@lowers("satura::recurrent_backward")
def _lower_backward(
    out: list[Spec], cell: str, reverse: bool, x: Node, state: Any, weights: Sequence[Node], every: Node, grads: Any
) -> list[Node]:
    state, grads = (list(map(pw.widen, part)) for part in (state, grads))
    return _layer(cell, reverse, weights).backward(pw.widen(x), state, pw.widen(every), grads)


def _by_layer(
    cell: str,
    x: Tensor,
    hidden: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """What `torch.lstm` and its like compute."""
    hidden, ways = hidden if cell == "lstm" else [hidden], 1 + bidirectional
    x, each, last = x.transpose(0, 1) if batch_first else x, len(weights) // (layers * ways), []
    for layer in range(layers):
        if layer and train and dropout:
            x = torch.dropout(x, dropout, train=True)
        outputs = []
        for at in range(layer * ways, (layer + 1) * ways):
            own = [y[at] for y in hidden], weights[at * each : (at + 1) * each]
            every, *state = torch.ops.satura.recurrent(cell, at % ways == 1, x, *own)
            outputs.append(every)
            last.append(state)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*last, strict=True))


def recurrent_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return partial(_by_layer, _OPS[op]) if op in _OPS else None


@cache
def trace_by_layer(when: Callable[[], bool]) -> None:
    """From now on, PyTorch's tracers use the ops here whenever `when()` holds, and their own way otherwise."""

    def choose(cell: str, usual: Callable[..., Any], *args: Any) -> Any:
        return _by_layer(cell, *args) if when() else usual(*args)

    for op, cell in _OPS.items():
        for key in (DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd):
            if key in op.py_kernels:
                op.py_kernels[key] = partial(choose, cell, op.py_kernels[key])
        op._dispatch_cache.clear()


@contextmanager
def exporting_by_layer() -> Iterator[None]:
    trace_by_layer(_exporting.get)
    token = _exporting.set(True)
    try:
        yield
    finally:
        _exporting.reset(token)
