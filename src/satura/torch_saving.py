"""Saving a compiled module, so that it can be loaded without PyTorch."""

from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_unflatten

from satura import saved
from satura.errors import UnsupportedError
from satura.frontends.torch.exported import Functional
from satura.frontends.torch.partition import Alias, Fallback
from satura.frontends.torch.specs import dtype_of
from satura.torch_piece import CompiledPiece
from satura.torch_program import Plan


def save(path: saved.Path, plan: Plan, source: Functional) -> None:
    weights = source.weights
    if complaint := next(
        (step.complaint or "a check or a random draw" for step in plan.steps if isinstance(step, Fallback)), None
    ):
        raise UnsupportedError(f"the program cannot be saved, because PyTorch runs {complaint}")
    pieces = [step for step in plan.steps if isinstance(step, CompiledPiece)]
    if len(pieces) != 1:
        raise UnsupportedError("the program cannot be saved, because it computes nothing")
    (piece,) = pieces
    values = plan.known | dict(zip(plan.placeholders, weights, strict=False))
    memory = {at: piece.on_host(node, values[node]) for at, node in enumerate(piece.reads) if node in values}
    frozen = {piece.reads.index(node) for node in piece.frozen}

    arguments = []
    for node in plan.placeholders[len(weights) :]:
        spec = piece.specs.get(node)
        if spec and not spec.is_dense:
            raise UnsupportedError("the program cannot be saved, because it was exported for an input with gaps")
        if isinstance(given := node.meta["val"], torch.Tensor):
            position, order = (piece.reads.index(node), spec.order) if spec else (None, range(given.ndim))
            arguments.append(saved.Argument(tuple(given.shape), dtype_of(given.dtype), position, tuple(order)))

    views = {node: saved.Result(at, x.shape, x.strides, 0) for at, (node, x) in enumerate(piece.outputs)}
    for step in plan.steps:
        if isinstance(step, Alias) and (base := views.get(step.base)):
            offset = base.offset + step.spec.offset - step.base_spec.offset
            views[step.node] = saved.Result(base.output, step.spec.shape, step.spec.strides, offset)

    def result(node: fx.Node) -> Any:
        if node not in views and not isinstance(plan.known.get(node), int | float):
            raise UnsupportedError("the program cannot be saved, because it returns a view of an input or a weight")
        return views.get(node) or plan.known[node]

    executable = piece.compiled.bind({at: array for at, array in memory.items() if at in frozen})
    live = {at: array for at, array in memory.items() if at not in frozen}
    results = tree_unflatten([result(x) if isinstance(x, fx.Node) else x for x in plan.results], source.results)
    saved.save(path, executable, live, arguments, results, piece.compiled.summary)
