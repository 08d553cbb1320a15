"""Replaces the calls in Dynamo's graph that AOTAutograd would trace badly. The back end applies it before tracing."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import fx
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout, scaled_dot_product_attention

# Tracing would decompose attention, with guards between its steps. As a custom op it stays whole.
torch.library.define(
    "satura::attention",
    "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False,"
    " *, float? scale=None, bool enable_gqa=False) -> Tensor",
)
torch.library.impl("satura::attention", "default", scaled_dot_product_attention)
torch.library.register_fake("satura::attention", scaled_dot_product_attention)


def _is_plain(x: torch.Tensor) -> bool:
    """Whether `satura::attention` may take `x`. The op has no rules for autograd, `vmap` or tensor subclasses.

    Under a transform, `requires_grad` speaks only for the innermost level, and says nothing of tangents.
    """
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    return not (torch.is_grad_enabled() and x.requires_grad) and not hasattr(x, "__tensor_flatten__")


def _attention(*args: Any, **kwargs: Any) -> Any:
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, torch.Tensor)]
    drops = args[4] if len(args) > 4 else kwargs.get("dropout_p", 0)
    device = tensors[0].device.type
    if device not in ("cpu", "cuda") or any(t.is_nested for t in tensors):
        return scaled_dot_product_attention(*args, **kwargs)
    if all(map(_is_plain, tensors)) and not (drops or torch.is_autocast_enabled(device)):
        return torch.ops.satura.attention(*args, **kwargs)
    # CUDA's fused kernels pass private state from the forward op to the backward one.
    with sdpa_kernel(SDPBackend.MATH) if device == "cuda" else nullcontext():
        return scaled_dot_product_attention(*args, **kwargs)


def _dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
    """Where nothing is dropped, eager gives back its argument, but tracing would give a copy."""
    return dropout(input, p, training, inplace) if training and p else input


# A key is a function, or the name of a method. Tracing does not know that the unsafe splits give views.
_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    scaled_dot_product_attention: _attention,
    dropout: _dropout,
    torch.unsafe_split: torch.ops.aten.split,
    torch.unsafe_chunk: torch.chunk,
    "unsafe_split": torch.ops.aten.split,
    "unsafe_chunk": torch.chunk,
}


def with_substitutes(gm: fx.GraphModule) -> fx.GraphModule:
    substitutes = dict(_SUBSTITUTES)
    # A graph opens a dual level without telling `forward_ad`, so `_is_plain` would not know of its tangents.
    if any(getattr(node.target, "__name__", "") == "_enter_dual_level" for node in gm.graph.nodes):
        del substitutes[scaled_dot_product_attention]
    for node in list(gm.graph.nodes):
        if node.op in ("call_function", "call_method") and (substitute := substitutes.get(node.target)):
            with gm.graph.inserting_after(node):
                call = gm.graph.call_function(substitute, node.args, node.kwargs)
            node.replace_all_uses_with(call, propagate_meta=True)
            gm.graph.erase_node(node)
    gm.recompile()
    return gm
