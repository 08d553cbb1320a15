"""`satura.compile`."""

import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from math import prod
from typing import Any, Protocol

from satura import arrays, component, saved
from satura.component.core import Component, dense
from satura.errors import DTypeError, UnsupportedError
from satura.frontends.tensor import Tensor, node_of
from satura.frontends.tracing import tracing
from satura.ir.nodes import Graph, Node
from satura.options import Options


class Compiled(Protocol):
    """A program for inputs of fixed shapes and dtypes."""

    def __call__(self, *inputs: Any) -> Any:
        """The program's results, as the kind of array that the first input is."""

    def explain(self) -> str:
        """The loop nests that were chosen, the rules behind them, and their predicted and measured time."""

    def save(self, path: saved.Path) -> None:
        """Write the native code and the weights to a file that `satura.load` opens."""


def compile(program: Any, *example_inputs: Any, **options: Any) -> Compiled:
    """Compile a function over `satura.Tensor`, an `nn.Module`, an `ExportedProgram`, or an ONNX model or its path.

    The examples are NumPy or DLPack arrays, and fix the shapes and dtypes. The options are
    `budget`, `freeze` (on by default here), `strict`, `tolerance`, `cluster` and `device`.
    """
    parsed = Options.parse({"freeze": True} | options)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(program, torch.nn.Module | torch.export.ExportedProgram):
        from satura.torch_export import CompiledModule

        return CompiledModule(program, example_inputs, parsed)
    onnx = sys.modules.get("onnx")
    if isinstance(program, str | os.PathLike) or (onnx is not None and isinstance(program, onnx.ModelProto)):
        model: Compiled = import_module("satura").onnx.CompiledModel(program, example_inputs, parsed)
        return model
    if not callable(program):
        kinds = "a function over satura.Tensor, an nn.Module, an ExportedProgram, or an ONNX model or its path"
        raise UnsupportedError(f"the program must be {kinds}, not {type(program).__name__}")
    return CompiledFunction(program, example_inputs, parsed)


class CompiledFunction:
    """A function over Tensor. The arrays that it closes over are its weights.

    PyTorch, JAX and other such functions can trace a call of it, and the first two can differentiate one.
    """

    def __init__(self, function: Callable[..., Any], examples: Sequence[Any], options: Options) -> None:
        given = [arrays.to_numpy(example, position) for position, example in enumerate(examples)]
        outputs: list[Node] = []
        with tracing(given, options.freeze) as trace:
            self._rebuild = _flatten(function(*map(Tensor, tuple(trace.inputs))), outputs)
        self._component = Component(Graph(tuple(trace.inputs), tuple(outputs)), trace.captured, options, given)

    def __call__(self, *inputs: Any) -> Any:
        return self._rebuild(component.call(self._component, inputs))

    def __deepcopy__(self, _: Any) -> "CompiledFunction":
        return self  # Like any function, it is shared by the copies of a module that holds it.

    def explain(self) -> str:
        return self._component.compiled.explain()

    def save(self, path: saved.Path) -> None:
        part = self._component
        arguments = [saved.Argument(x.shape, x.dtype, x.position, tuple(range(len(x.shape)))) for x in part.arguments]
        results = [
            saved.Result(at, shape, tuple(prod(shape[dim + 1 :]) for dim in range(len(shape))), 0)
            for at, (shape, _) in enumerate(part.executable.plan.outputs)
        ]
        weights = {position: dense(array) for position, array in part.live.items()}
        saved.save(path, part.executable, weights, arguments, self._rebuild(results), part.compiled.summary)


def _flatten(result: Any, outputs: list[Node]) -> Callable[[Sequence[Any]], Any]:
    """Add the tensors in `result` to `outputs`, and give a function that puts arrays in their places."""
    if result is None:
        return lambda _: None
    if isinstance(result, dict):
        values = _flatten(list(result.values()), outputs)
        keys = list(result)
        return lambda found: dict(zip(keys, values(found), strict=True))
    if isinstance(result, list | tuple):
        parts = [_flatten(part, outputs) for part in result]
        build = getattr(type(result), "_make", list if isinstance(result, list) else tuple)
        return lambda found: build([part(found) for part in parts])
    try:
        outputs.append(node_of(result))
    except DTypeError as error:
        raise DTypeError(f"the function must return Tensors, or tuples, lists or dicts of them: {error}") from None
    position = len(outputs) - 1
    return lambda found: found[position]
