"""Exports one step of a transformers model for `building`, with any number of new and of cached positions."""

import inspect
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import config as fx_config
from transformers import DynamicCache

from satura.errors import UnsupportedError, first_line
from satura.llm import rotary
from satura.llm.compiled import Kept

_PROBE = 5  # positions
_AGREEMENT = 1e-3  # of the largest logit
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # that `forward` has given its cache
_STATES = ("conv_states", "recurrent_states")

_Slot = tuple[int, str, int]  # a layer, one of `_STATES`, and which of those


class Where(NamedTuple):
    """Where a step stands. Each is an int64 scalar."""

    past: torch.Tensor  # the position of its first token
    dropped: torch.Tensor  # the position of the first entry that a sliding window's layer still has
    extent: torch.Tensor  # the length of the sequence, once all that is being read has been
    last: torch.Tensor  # which of its tokens to give the logits after


class Trace(NamedTuple):
    """A functional program of `(tokens, *Where, *kept)`. It gives the logits, and then a tensor for each of `kept`.

    Keys and values come in with the new ones among them, as `[position, head, feature]`, and the new ones alone go out.
    A recurrent state comes in and goes out whole, and then there is only one token.
    """

    program: ExportedProgram
    kept: tuple[Kept, ...]


class _Cache(DynamicCache):
    """It records each layer's new keys and values, and returns those in `seen`, or with none the new ones."""

    def __init__(self, config: Any, where: Where, seen: Sequence[torch.Tensor], is_windowed: Sequence[bool]) -> None:
        super().__init__(config=config)
        self.where, self.seen, self.is_windowed = where, seen, is_windowed
        self.new, self.windows = list[torch.Tensor](), list[int]()

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        for x in (key_states, value_states):
            self.new.append(x[0].transpose(0, 1).clone(memory_format=torch.contiguous_format))
            self.windows.append(self._window(layer_idx))
        return tuple(x.transpose(0, 1)[None] for x in (self.seen or self.new)[len(self.new) - 2 : len(self.new)])

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.where.past

    def get_mask_sizes(self, query_length: int | torch.Tensor, layer_idx: int) -> tuple[int, Any]:
        # Early releases of transformers 5 pass the queries' positions in place of their number.
        new = query_length.shape[0] if isinstance(query_length, torch.Tensor) else query_length
        is_windowed = bool(self._window(layer_idx))
        alike = (x for x, each in zip(self.seen, self.is_windowed, strict=True) if each == is_windowed)
        return next((x.shape[0] for x in alike), new), self.where.dropped if is_windowed else 0

    def _window(self, layer: int) -> int:
        return getattr(self.layers[layer], "sliding_window", 0) if layer < len(self.layers) else 0

    def states(self) -> dict[_Slot, torch.Tensor]:
        held = ((at, name, getattr(layer, name, {})) for at, layer in enumerate(self.layers) for name in _STATES)
        return {(at, name, n): x for at, name, states in held for n, x in states.items() if x is not None}

    def restore(self, slot: _Slot, state: torch.Tensor) -> None:
        at, name, n = slot
        layer: Any = self.layers[at]
        getattr(layer, name)[n] = state.clone()
        getattr(layer, f"is_{name}_initialized")[n] = layer.has_previous_state[n] = True
        if name == "conv_states":
            layer.conv_kernel_size[n] = state.shape[-1]


class _Step(torch.nn.Module):
    """Its first call, with nothing kept, finds out what the model keeps."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.windows, self.slots = model, list[int](), list[_Slot]()
        self.keyword = next((x for x in _CACHE_NAMES if x in inspect.signature(model.forward).parameters), None)

    def forward(self, tokens: torch.Tensor, where: tuple[torch.Tensor, ...], kept: list[torch.Tensor]) -> Any:
        at, count = Where(*where), len(self.windows)
        cache = _Cache(self.model.config, at, kept[:count], [x > 0 for x in self.windows])
        for slot, state in zip(self.slots, kept[count:], strict=True):
            cache.restore(slot, state)
        given = {self.keyword or _CACHE_NAMES[1]: cache, "use_cache": True, "logits_to_keep": at.last[None]}
        with rotary.at_length(self.model, at.extent):
            logits = self.model(input_ids=tokens[None], **given).logits
        states = cache.states()
        if not kept:
            self.windows, self.slots = cache.windows, list(states)
        contiguous = (x.clone(memory_format=torch.contiguous_format) for x in states.values())
        return logits[0, 0].clone(), *cache.new, *contiguous


def export(model: Any, context: int) -> Trace:
    try:
        return _export(model, context)
    except UnsupportedError:
        raise
    except Exception as error:  # A model that cannot take this cache, or cannot be traced, fails in its own way.
        raise UnsupportedError(f"its step cannot be traced ({type(error).__name__}: {first_line(error)})") from error


def _export(model: Any, context: int) -> Trace:
    step, tokens = _Step(model), torch.arange(1, _PROBE + 1) % model.get_input_embeddings().num_embeddings
    with torch.no_grad(), warnings.catch_warnings(), _without_stack_traces():
        warnings.simplefilter("ignore")
        wanted = model(input_ids=tokens[None], use_cache=False).logits[0]
        _, *kept = step(tokens, _where(0), [])
        if not kept:
            raise UnsupportedError("it keeps nothing in its cache")
        seen, states = kept[: len(step.windows)], [torch.zeros_like(x) for x in kept[len(step.windows) :]]
        # A recurrent layer's pass over many tokens is a loop in Python, which only a fixed number can be traced for.
        examples = (tokens[1 : 2 if states else 4].clone(), _where(1), [*seen, *states])
        new, total, near = (Dim(name, max=context) for name in ("new", "total", "near"))
        lengths = [*({0: near if window else total} for window in step.windows), *[None] * len(states)]
        sizes = (None if states else {0: new}, (None,) * len(Where._fields), lengths)
        exported: ExportedProgram = torch.export.export(step, examples, dynamic_shapes=sizes)
        if not _is_functional(exported):  # Making it so is a second trace, which takes longer than the first.
            exported = exported.run_decompositions({})
        if any(spec.kind is not OutputKind.USER_OUTPUT for spec in exported.graph_signature.output_specs):
            raise UnsupportedError("it keeps state outside its cache")
        # One token in the middle, with later entries in the cache: this fails for a model that looks ahead, that
        # remembers by other means, or whose trace holds only for the sizes of the examples.
        module = exported.module()
        for at in range(0 if states else 3, 4):
            found, *outputs = module(tokens[at : at + 1], _where(at), [*seen, *states])
            states = outputs[len(seen) :]
    if not (found - wanted[3]).abs().max() <= _AGREEMENT * wanted[3].abs().max():
        raise UnsupportedError("a step from its cache does not give the logits of a full pass")
    entries = (Kept(tuple(x.shape[1:]), window) for x, window in zip(seen, step.windows, strict=True))
    return Trace(exported, (*entries, *(Kept(tuple(x.shape), is_state=True) for x in states)))


def _where(past: int) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.tensor, (past, 0, _PROBE, 0)))


def _without_stack_traces() -> AbstractContextManager[Any]:
    """Nothing reads those of the ops, and recording them takes a sixth of the time."""
    return mock.patch.object(fx_config, "do_not_emit_stack_traces", True, create=True)


def _is_functional(exported: ExportedProgram) -> bool:
    """Whether it is one flat graph that writes to no tensor."""
    ops = (node.target for node in exported.graph.nodes)
    return not any(
        isinstance(x, HigherOrderOperator) or (isinstance(x, OpOverload) and x._schema.is_mutable) for x in ops
    )
