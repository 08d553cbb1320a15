"""Lets Dynamo trace `nn.LSTM`, `nn.GRU` and `nn.RNN` for Satura. Its own switch for that would change what every
other back end in the process gets. `torch_backend.py` calls `trace_recurrent_layers` once."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch._dynamo import config, symbolic_convert
from torch._dynamo.variables.builder import VariableBuilder
from torch.autograd import forward_ad

from satura.frontends.torch.recurrent import trace_by_layer


def trace_recurrent_layers(backend: Callable[..., Any]) -> None:
    def is_ours() -> bool:
        """Whether Dynamo is tracing for `backend`, and in no mode that Satura's op has no rule for."""
        frame = getattr(symbolic_convert.tls, "current_tx", None)
        compiler = frame and frame.output.compiler_fn
        while inner := getattr(compiler, "_torchdynamo_orig_backend", None) or getattr(compiler, "compiler_fn", None):
            compiler = inner
        is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
        return compiler is backend and not (is_transformed or torch._C._is_any_autocast_enabled())

    wrap_module = VariableBuilder.wrap_module

    @wraps(wrap_module)
    def wrap(builder: VariableBuilder, module: torch.nn.Module) -> Any:
        if not (isinstance(module, torch.nn.RNNBase) and is_ours()):
            return wrap_module(builder, module)
        with config.patch(allow_rnn=True):
            return wrap_module(builder, module)

    VariableBuilder.wrap_module = wrap  # type: ignore[method-assign,assignment]
    trace_by_layer(is_ours)
