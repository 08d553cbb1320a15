"""Writes a compiled module's plan and weights to a file that loads without PyTorch. `CompiledModule.save` calls it."""

from dataclasses import replace
from typing import Any

from msgspec import structs
from torch import fx
from torch.utils._pytree import tree_unflatten

from satura.compiler import saved
from satura.compiler.segmented import SegmentedGraph
from satura.errors import UnsupportedError
from satura.frontends.torch.exported import FunctionalGraph
from satura.frontends.torch.specs import Spec
from satura.frontends.torch.steps import Alias, Fallback
from satura.ir.graph.specialise import solve
from satura.ir.sizes import symbols_in
from satura.torch.piece import CompiledPiece, on_host
from satura.torch.runner import Specialisation


def save(path: saved.Path, sized: Specialisation, source: FunctionalGraph) -> None:
    """The file serves all the sizes that the variant serves, and not only those of `sized`."""
    steps, parts = sized.variant.steps, sized.variant.parts
    if fallback := next((step for step in steps if isinstance(step, Fallback)), None):
        raise _refusal(f"PyTorch runs {fallback.complaint or 'a check, a view or a random draw'}")
    pieces = [step for step in steps if isinstance(step, CompiledPiece)]
    if len(pieces) != 1:
        raise _refusal("it computes nothing")
    (piece,) = pieces
    values = parts.known | dict(zip(sized.placeholders, source.weights(), strict=False))
    memory = {at: on_host(values[node], piece.specs[node]) for at, node in enumerate(piece.reads) if node in values}
    frozen = {piece.reads.index(node) for node in piece.frozen}

    arguments, first = [], len(source.weights)
    for node, spec in zip(sized.placeholders[first:], parts.arguments[first:], strict=True):
        if isinstance(spec, Spec):
            if node in piece.specs and not spec.is_dense:
                raise _refusal("it was exported for an input with gaps")
            position = piece.reads.index(node) if node in piece.specs else None
            arguments.append(saved.Argument(spec.shape, spec.dtype, position, tuple(spec.order)))

    views = {node: saved.Result(at, x.shape, x.strides, 0) for at, (node, x) in enumerate(piece.outputs)}
    for step in steps:
        if isinstance(step, Alias) and (base := views.get(step.base)):
            if step.spec.dtype is not step.base_spec.dtype:
                raise _refusal(f"it returns a view of {step.base_spec.dtype.name} as {step.spec.dtype.name}")
            offset = base.offset + step.spec.offset - step.base_spec.offset
            views[step.node] = saved.Result(base.output, step.spec.shape, step.spec.strides, offset)

    def result(node: fx.Node) -> Any:
        if (node in parts.numbers and symbols_in(*parts.values)) or node in dict(parts.decided):
            raise _refusal("it returns a symbolic size as a number")
        if node not in views and not isinstance(sized.known.get(node), int | float):
            raise _refusal("it returns a view of an input or a weight")
        return views.get(node) or sized.known[node]

    # A loaded program has only its plan to check its inputs by, so that takes every symbol and every guard.
    shapes = [argument.shape for argument in arguments]
    symbols = symbols_in(*(size for shape in shapes for size in shape)).union(piece.compiled.plan.symbols)
    solved = solve(shapes, [x.at(sized.sizes).shape for x in parts.arguments[first:] if isinstance(x, Spec)])
    if any(x.number >= len(solved) or solved[x.number] != sized.sizes[x.number] for x in symbols):
        raise _refusal("it has a symbolic size that no input's shape gives")
    guards = (*parts.guards, *source.guards_on(parts.arguments[first:]))
    served: dict[str, Any] = {"symbols": tuple(sorted(symbols, key=lambda x: x.number)), "guards": guards}
    live = {at: array for at, array in memory.items() if at not in frozen}
    whole: Any = piece.compiled
    if not isinstance(whole, SegmentedGraph):
        whole = replace(whole, plan=replace(whole.plan, **served))
    elif live:
        raise _refusal("data decides some of its sizes, and its weights are not frozen")
    else:
        whole = replace(whole, steps=structs.replace(whole.steps, **served))

    executable = whole.bind({at: array for at, array in memory.items() if at in frozen})
    results = tree_unflatten([result(x) if isinstance(x, fx.Node) else x for x in sized.results], source.results)
    saved.save(path, executable, live, arguments, results, piece.compiled.summary)


def _refusal(cause: str) -> UnsupportedError:
    return UnsupportedError(f"the program cannot be saved, because {cause}")
