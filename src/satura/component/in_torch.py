"""A component as an op of PyTorch, with its gradient."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad

from satura import arrays
from satura.component.core import Component, find
from satura.errors import DTypeError, UnsupportedError
from satura.frontends.torch.specs import TORCH_DTYPES
from satura.frontends.torch.table import lowers
from satura.ir.nodes import Node
from satura.ir.specialise import shape_at

_NUMPY_DTYPES = {theirs: ours.numpy for ours, theirs in TORCH_DTYPES.items()}
# A traced graph names a component without holding it, and nothing tells when the last such graph is gone.
_traced: set[Component] = set()


def is_watching(inputs: Sequence[Any]) -> bool:
    """Whether PyTorch is tracing the call, or has to differentiate or to batch it."""
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return True
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)


def call(component: Component, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
    return _call(component.key, [torch.as_tensor(x) for x in inputs])


def _call(key: str, inputs: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    # A graph needs an op. Outside one, only a Function works with torch.func, and refuses forward mode.
    apply: Any = _Function.apply
    outputs: Sequence[torch.Tensor] = _op(key, inputs) if torch.compiler.is_compiling() else apply(key, *inputs)
    return outputs


def _run(key: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(arrays.to_torch, find(key).run(inputs)))


_op = torch.library.custom_op("satura::component", _run, mutates_args=())


@_op.register_fake
def _describe(key: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    component = find(key)
    _traced.add(component)
    for position, x in enumerate(inputs):
        if x.dtype not in _NUMPY_DTYPES:
            raise DTypeError(f"input {position} has dtype {x.dtype}, which is not supported")
    given = [SimpleNamespace(shape=tuple(map(int, x.shape)), dtype=_NUMPY_DTYPES[x.dtype]) for x in inputs]
    sizes, outputs = component.check(given), component.graph.outputs
    return [torch.empty(shape_at(y.shape, sizes), dtype=TORCH_DTYPES[y.dtype], device="cpu") for y in outputs]


@lowers("satura::component")
def _lower(out: Any, key: str, inputs: list[Node], hold: Callable[[torch.Tensor, bool], Node]) -> list[Node]:
    """Where Satura compiles the caller, the component's primitives join the caller's."""
    component = find(key)
    if component.options.device not in (None, "cpu"):
        raise UnsupportedError(f"a component for {component.options.device}")
    weights = []
    for position, array in enumerate(component.weights, len(component.arguments)):
        frozen = position in component.frozen
        shareable = array.flags.writeable and min(array.strides, default=0) >= 0
        if not shareable and not frozen:
            raise UnsupportedError("a weight that may change, in an array that is read-only or reversed")
        with torch.inference_mode(False):  # A tensor made in that mode would be packed anew in each call.
            weights.append(hold(arrays.to_torch(array if shareable else array.copy()), frozen))
    return component.apply([*inputs, *weights])


def _remember(ctx: Any, inputs: tuple[str, Sequence[torch.Tensor]], output: Any) -> None:
    key, tensors = inputs
    ctx.component = find(key)
    ctx.sizes = ctx.component.sizes([tuple(map(int, x.shape)) for x in tensors])
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, wanted: Sequence[bool], cotangents: Sequence[torch.Tensor | None], apply: Any) -> list[Any]:
    outputs = ctx.component.graph.outputs
    given = [g is not None and y.dtype.is_float for g, y in zip(cotangents, outputs, strict=True)]
    tensors = [*ctx.saved_tensors, *(g for g, is_given in zip(cotangents, given, strict=True) if is_given)]
    found = iter(apply(ctx.component.gradient(wanted, given, ctx.sizes).key, tensors))
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _backward(ctx: Any, cotangents: Sequence[torch.Tensor | None]) -> tuple[None, list[Any]]:
    return None, _gradients(ctx, ctx.needs_input_grad[1], cotangents, _op)


_op.register_autograd(_backward, setup_context=_remember)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(key: str, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_run(key, list(inputs)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, (inputs[0], inputs[1:]), output)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        return None, *_gradients(ctx, ctx.needs_input_grad[1:], cotangents, _call)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise UnsupportedError("a function from satura.compile has derivatives in reverse mode only")

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], key: str, *inputs: torch.Tensor) -> tuple[Any, int]:
        """The code is for one shape, so it runs on each member of the batch."""
        pairs = list(zip(inputs, dims[1:], strict=True))
        rows = [_call(key, [x if d is None else x.select(d, n) for x, d in pairs]) for n in range(info.batch_size)]
        return tuple(map(torch.stack, zip(*rows, strict=True))), 0
