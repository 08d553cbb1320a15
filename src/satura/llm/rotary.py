"""Rotary embeddings that rescale with the length: the context that they allow, and a way to trace them."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from satura.llm.text import Rescaling


def context(config: Any, stated: int) -> int:
    """The longest sequence. These scalings state the length that the model was trained on, and stretch it."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("linear", "dynamic", "yarn") or not rope.get("factor"):
        return stated
    trained = rope.get("original_max_position_embeddings") if rope["rope_type"] == "yarn" else None
    return max(stated, int((trained or stated) * rope["factor"]))


def rescaling(config: Any) -> Rescaling | None:
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(x for x in rope.values() if isinstance(x, dict))):
        if each.get("rope_type") == "dynamic":
            return Rescaling(config.max_position_embeddings, is_gradual=True)
        if each.get("rope_type") == "longrope":
            # Transformers reads everything again at the switch for the models that have this setting.
            rereads = hasattr(config, "original_max_position_embeddings")
            return Rescaling(each["original_max_position_embeddings"], rereads=rereads)
    return None


@contextmanager
def at_length(model: torch.nn.Module, extent: torch.Tensor) -> Iterator[None]:
    """Have the frequencies follow `extent`. Left alone they follow a call's positions, and go to a buffer."""
    with ExitStack() as patches:
        for module in model.modules():
            kinds = getattr(module, "rope_type", None)
            if {"dynamic", "longrope"} & set(kinds.values() if isinstance(kinds, dict) else [kinds]):
                patches.enter_context(mock.patch.object(module, "forward", partial(_rescaled, module, extent)))
        yield


def _rescaled(module: Any, extent: torch.Tensor, x: Any, position_ids: Any, layer_type: str | None = None) -> Any:
    layer = {"layer_type": layer_type} if layer_type else {}
    kind = module.rope_type[layer_type] if layer_type else module.rope_type
    name = f"{layer_type}_inv_freq" if layer_type else "inv_freq"
    frequencies = getattr(module, name)
    if kind == "dynamic":
        frequencies, _ = ROPE_INIT_FUNCTIONS[kind](module.config, x.device, seq_len=extent, **layer)
    elif kind == "longrope":
        rope = module.config.rope_parameters
        trained = (rope[layer_type] if layer_type else rope)["original_max_position_embeddings"]
        long, _ = ROPE_INIT_FUNCTIONS[kind](module.config, x.device, seq_len=trained + 1, **layer)
        frequencies = torch.where(extent > trained, long, frequencies)
    return inspect.unwrap(type(module).forward)(_Overlay(module, name, frequencies), x, position_ids, **layer)


class _Overlay:
    """A module with one attribute replaced."""

    def __init__(self, module: Any, name: str, value: Any) -> None:
        self._module = module
        setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
