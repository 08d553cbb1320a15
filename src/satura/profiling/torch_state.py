"""PyTorch's part of a `State`: tensors with their gradients, modules, optimisers and random numbers."""

from functools import partial
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_any, tree_map

from satura.errors import UnsupportedError
from satura.profiling.state import Found, Restore, generator
from satura.torch.export import CompiledModule


def save(x: Any) -> Found | None:
    """None for an object that is not PyTorch's."""
    match x:
        case torch.nn.UninitializedParameter() | torch.nn.UninitializedBuffer():
            raise UnsupportedError("the model has a lazy module, whose first call cannot be undone: call it once first")
        case torch.Tensor():
            return _tensor(x)
        case torch.nn.Module() | torch.optim.Optimizer() | LRScheduler() | torch.amp.GradScaler():
            return [], [vars(x), type(x)]
        case torch.Generator():
            return [generator(x.get_state, x.set_state)], []
        case CompiledModule():
            return [], [*x.weights(), x.program]
    return None


def random_state() -> Restore:
    on_cuda = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]

    def put(states: tuple[torch.Tensor, list[torch.Tensor]]) -> None:
        torch.set_rng_state(states[0])
        torch.cuda.set_rng_state_all(states[1])

    return generator(lambda: (torch.get_rng_state(), torch.cuda.get_rng_state_all() if on_cuda else []), put)


def without_history(inputs: Any) -> Any:
    """The inputs, with a copy of each that autograd has computed. A call could change or use up the user's graph."""

    def has_history(x: Any) -> bool:
        return isinstance(x, torch.Tensor) and x.grad_fn is not None

    if not torch.is_grad_enabled() or not tree_any(has_history, inputs):
        return inputs
    return tree_map(lambda x: x.detach().requires_grad_().clone() if has_history(x) else x, inputs)


def _tensor(x: torch.Tensor) -> Found:
    has_grad = x.is_leaf or x.retains_grad
    restores: list[Restore] = [partial(_restore_grad, x, x.grad)] if has_grad else []
    held = [x.grad] if has_grad else []
    if hasattr(x, "__tensor_flatten__"):
        return restores, held + [getattr(x, name) for name in x.__tensor_flatten__()[0]]
    if x.layout is not torch.strided or x.is_nested or x.is_quantized:
        return [*restores, partial(_restore_whole, x, x.detach().clone(), _version(x))], held
    if not x.is_meta:
        alias = x.detach()
        restores.append(partial(_restore_dense, x, alias, _bytes(alias).clone()))
    return restores, held


def _restore_grad(x: torch.Tensor, grad: torch.Tensor | None) -> bool:
    changed = x.grad is not grad
    if changed:
        x.grad = grad
    return changed


def _restore_dense(x: torch.Tensor, alias: torch.Tensor, saved: torch.Tensor) -> bool:
    """It compares bytes, since BatchNorm, fused optimisers and writes to `.data` leave the version as it is."""
    moved = (x.data_ptr(), x.shape, x.stride(), x.dtype) != (alias.data_ptr(), alias.shape, alias.stride(), alias.dtype)
    if moved:
        x.data = alias
    if written := not torch.equal(memory := _bytes(alias), saved):
        memory.copy_(saved)
        increment_version(x)  # Whatever was packed from the other values is stale now.
    return moved or written


def _restore_whole(x: torch.Tensor, saved: torch.Tensor, version: int) -> bool:
    changed = _version(x) != version
    if changed:
        with torch.no_grad():
            x.copy_(saved)
    return changed


def _version(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _bytes(x: torch.Tensor) -> torch.Tensor:
    """The part of its storage from its first element to its last."""
    reach = x.numel() and 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    empty = torch.empty(0, dtype=torch.uint8, device=x.device)
    return empty.set_(x.untyped_storage(), x.storage_offset() * x.itemsize, (reach * x.itemsize,), (1,))
