"""A component as the custom op `satura::component`, with rules for both modes of autograd, for `vmap` and for Satura's
own lowering. `component.call` sends tensors here when PyTorch is tracing or transforming the call.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from types import SimpleNamespace
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from satura.compiler import arrays
from satura.component.core import Component, find
from satura.errors import DTypeError, UnsupportedError
from satura.frontends.torch.specs import TORCH_DTYPES
from satura.frontends.torch.table import lowers
from satura.ir.graph.nodes import Node
from satura.ir.graph.specialise import shape_at
from satura.torch.results import adopted

_NUMPY_DTYPES = {theirs: ours.numpy for ours, theirs in TORCH_DTYPES.items()}
# A traced graph names a component without holding it, and nothing tells when the last such graph is gone.
_traced: set[Component] = set()


def needs_dispatcher(inputs: Sequence[Any]) -> bool:
    """Whether PyTorch is tracing the call, or has to differentiate or to batch it."""
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
        return True
    return torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs)


def call(component: Component, inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
    outputs: Sequence[torch.Tensor] = _op(component.key, [torch.as_tensor(x) for x in inputs])
    return outputs


def _run(key: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(adopted, find(key).run(inputs)))


_library: Any = torch.library.Library("satura", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("component(str key, Tensor[] inputs) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
_library.impl("component", _disable_dynamo(_run), "CompositeExplicitAutograd")
_op = torch.ops.satura.component.default


@torch.library.register_fake(_op, lib=_library)  # type: ignore[untyped-decorator]
def _fake(key: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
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
    """Inline the component into a graph that Satura compiles. `hold` makes a weight an input of that graph."""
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


class _Derivatives(_SingleLevelFunction):
    """The op's derivatives at one level of differentiation.

    The dispatcher comes here once for each level, as it does for PyTorch's own ops, so transforms nest in any order.
    The rules that `torch.library.custom_op` takes fail under `torch.func`, and give no tangents.
    """

    @staticmethod
    def forward(call: tuple[str, Callable[..., Any]], *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(call[1]())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        (key, _), *tensors = inputs
        ctx.component = find(key)
        ctx.sizes = ctx.component.sizes([tuple(map(int, x.shape)) for x in tensors])
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        wanted, outputs = ctx.needs_input_grad[1:], ctx.component.graph.outputs
        given = [g is not None and y.dtype.is_float for g, y in zip(cotangents, outputs, strict=True)]
        gradient = ctx.component.gradient(wanted, given, ctx.sizes)
        return None, *_with_nones(_op(gradient.key, [*ctx.saved_tensors, *compress(cotangents, given)]), wanted)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        given = [tangent is not None for tangent in tangents]
        # PyTorch turns forward mode off here, but an outer level has to differentiate this rule too.
        with forward_ad._set_fwd_grad_enabled(True):
            primals = [forward_ad.unpack_dual(x, level=0).primal for x in ctx.saved_tensors]  # type: ignore[no-untyped-call]
            found = _op(ctx.component.tangent(given, ctx.sizes).key, [*primals, *compress(tangents, given)])
        return _with_nones(found, [y.dtype.is_float for y in ctx.component.graph.outputs])


def _with_nones(found: Sequence[torch.Tensor], places: Sequence[bool]) -> tuple[torch.Tensor | None, ...]:
    rest = iter(found)
    return tuple(next(rest) if is_filled else None for is_filled in places)


def _autograd_kernel(keys: Any, key: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    backward, forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def below() -> Any:
        # A Function turns both modes off, which would hide the call from the outer levels.
        with (
            torch.set_grad_enabled(backward),
            forward_ad._set_fwd_grad_enabled(forward),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return _op.redispatch(keys & torch._C._after_autograd_keyset, key, inputs)

    with enable_single_level_autograd_function():
        return list(_Derivatives.apply((key, below), *inputs))  # type: ignore[attr-defined]


def _vmap_rule(info: Any, dims: tuple[Any, ...], key: str, inputs: list[torch.Tensor]) -> tuple[Any, list[int]]:
    """The code is for one shape, so it runs on each member of the batch."""
    pairs = list(zip(inputs, dims[1], strict=True))
    rows = [_op(key, [x if d is None else x.select(d, n) for x, d in pairs]) for n in range(info.batch_size)]
    outputs = list(map(torch.stack, zip(*rows, strict=True)))
    return outputs, [0] * len(outputs)


_library.impl("component", _disable_dynamo(_autograd_kernel), "Autograd", with_keyset=True)
torch.library.register_vmap(_op, _disable_dynamo(_vmap_rule), lib=_library)
