"""Exports one step of a transformers model for `building`, with any number of new and of cached positions."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import config as fx_config
from transformers import Cache

from satura.errors import UnsupportedError, first_line

_PROBE = 5  # positions
_AGREEMENT = 1e-3  # of the largest logit


class _Cache(Cache):
    """It records each layer's new keys and values, and returns those in `seen`, which must include the new ones.

    Its tensors are `[position, head, feature]`. With no `seen`, the new ones are all that there is.
    """

    def __init__(self, past: torch.Tensor, seen: Sequence[torch.Tensor]) -> None:
        super().__init__(layers=[])
        self.past, self.seen, self.new = past, seen, list[torch.Tensor]()

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> Any:
        for x in (key_states, value_states):
            self.new.append(x[0].transpose(0, 1).clone(memory_format=torch.contiguous_format))
        return tuple(x.transpose(0, 1)[None] for x in (self.seen or self.new)[len(self.new) - 2 : len(self.new)])

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.past

    def get_mask_sizes(self, query_length: int | torch.Tensor, layer_idx: int) -> tuple[int, int]:
        # Early releases of transformers 5 pass the queries' positions in place of their number.
        new = query_length.shape[0] if isinstance(query_length, torch.Tensor) else query_length
        return self.seen[0].shape[0] if self.seen else new, 0


class _Step(torch.nn.Module):
    """The logits after `tokens[last]`, and the new keys and values. The first token stands at position `past`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, tokens: torch.Tensor, past: torch.Tensor, last: torch.Tensor, seen: list[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        cache = _Cache(past, seen)
        logits = self.model(input_ids=tokens[None], past_key_values=cache, use_cache=True, logits_to_keep=last).logits
        return logits[0, 0].clone(), *cache.new


def export(model: Any, context: int) -> ExportedProgram:
    """A functional program of `(tokens, past, last, seen)`, as `_Step` describes it."""
    try:
        return _export(model, context)
    except UnsupportedError:
        raise
    except Exception as error:  # A model that cannot take this cache, or cannot be traced, fails in its own way.
        raise UnsupportedError(f"its step cannot be traced ({type(error).__name__}: {first_line(error)})") from error


def _export(model: Any, context: int) -> ExportedProgram:
    step, tokens = _Step(model), torch.arange(1, _PROBE + 1) % model.get_input_embeddings().num_embeddings
    with torch.no_grad(), warnings.catch_warnings(), _without_stack_traces():
        warnings.simplefilter("ignore")
        wanted = model(input_ids=tokens[None], use_cache=False).logits[0]
        _, *seen = step(tokens, torch.tensor(0), torch.tensor([0]), [])
        if not seen:
            raise UnsupportedError("it keeps no cache of keys and values")
        new, total = Dim("new", max=context), Dim("total", max=context)
        examples = (tokens[1:-1].clone(), torch.tensor(1), torch.tensor([1]), seen)
        sizes = ({0: new}, None, None, [{0: total}] * len(seen))
        exported: ExportedProgram = torch.export.export(step, examples, dynamic_shapes=sizes)
        if not _is_functional(exported):  # Making it so is a second trace, which takes longer than the first.
            exported = exported.run_decompositions({})
        if any(spec.kind is not OutputKind.USER_OUTPUT for spec in exported.graph_signature.output_specs):
            raise UnsupportedError("it keeps state outside its cache of keys and values")
        # One token in the middle, with later entries in the cache: this fails for a model that looks ahead, that
        # remembers by other means, or whose trace holds only for the sizes of the examples.
        found = exported.module()(tokens[3:4], torch.tensor(3), torch.tensor([0]), seen)[0]
    if not (found - wanted[3]).abs().max() <= _AGREEMENT * wanted[3].abs().max():
        raise UnsupportedError("a step from its cache does not give the logits of a full pass")
    return exported


def _without_stack_traces() -> AbstractContextManager[Any]:
    """Nothing reads those of the ops, and recording them takes a sixth of the time."""
    return mock.patch.object(fx_config, "do_not_emit_stack_traces", True, create=True)


def _is_functional(exported: ExportedProgram) -> bool:
    """Whether it is one flat graph that writes to no tensor."""
    ops = (node.target for node in exported.graph.nodes)
    return not any(
        isinstance(x, HigherOrderOperator) or (isinstance(x, OpOverload) and x._schema.is_mutable) for x in ops
    )
