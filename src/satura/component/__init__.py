"""Compiled functions over `satura.Tensor`. Each is a *component*: it runs alone, or as an op inside a PyTorch or JAX
program or another such function. `function.py` is the entry, and `call` picks the way from the kind of the inputs.
"""

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from satura.compiler import arrays
from satura.component.core import Component
from satura.frontends.tensor.tensor import Tensor, node_of


def call(component: Component, inputs: Sequence[Any]) -> Sequence[Any]:
    """Run it, or add it as an op to whatever traces or differentiates the inputs. Dynamo traces this function."""
    arrays.check_count(len(inputs), len(component.arguments))
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch is not None and any(isinstance(x, torch.Tensor) for x in inputs):
        from satura.component import in_torch

        if in_torch.needs_dispatcher(inputs):
            return in_torch.call(component, inputs)
    elif jax is not None and any(isinstance(x, jax.core.Tracer) for x in inputs):
        from satura.component import in_jax

        return in_jax.call(component, inputs)
    elif any(isinstance(x, Tensor) for x in inputs):
        nodes = [node_of(x) for x in (*inputs, *component.weights)]
        component.check([SimpleNamespace(shape=x.shape, dtype=x.dtype.numpy) for x in nodes[: len(inputs)]])
        return list(map(Tensor, component.apply(nodes)))
    return list(map(arrays.converter_like(inputs[0] if inputs else None), component.run(inputs)))
