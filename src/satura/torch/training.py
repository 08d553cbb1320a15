"""Training: AOTAutograd's forward and backward graphs, each as a Program."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import min_cut_rematerialization_partition

from satura.frontends.torch import trained
from satura.options import Options
from satura.torch.program import Program

Boxed = Callable[[list[Any]], list[Any]]

# It saves as little as it can for the backward graph, which computes pointwise ops again.
split = min_cut_rematerialization_partition


def boxed(run: Callable[[list[Any]], Sequence[Any]]) -> Boxed:
    """AOTAutograd passes the arguments as one list."""

    def call(args: list[Any]) -> list[Any]:
        return list(run(args))

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def forward(module: fx.GraphModule, options: Options) -> Boxed:
    """Nothing is frozen in it, and the weights that it differentiates are never frozen elsewhere."""
    program = Program(module, options)

    def run(args: list[Any]) -> Sequence[Any]:
        trained.mark(arg for arg in args if isinstance(arg, torch.nn.Parameter) and arg.requires_grad)
        return program(*args)

    return boxed(run)


def backward(module: fx.GraphModule, options: Options) -> Boxed:
    program = Program(module, options)
    # Autograd may call this while Dynamo is watching. Hooks on saved tensors may have changed their strides.
    run = torch.compiler.disable(lambda args: program.plan(args).interpret(args))  # type: ignore[no-untyped-call]
    return boxed(run)
