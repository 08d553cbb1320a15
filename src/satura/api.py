"""`satura.compile`: it hands a user's program and example inputs to the right front end, and returns a callable."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, Protocol

from satura.compiler import saved
from satura.component.function import CompiledFunction, Shapes
from satura.errors import OptionError, UnsupportedError
from satura.options import Options
from satura.runtime.forks import compiling


class Compiled(Protocol):
    """A program for inputs of fixed dtypes, and of sizes that are fixed unless they have a name."""

    def __call__(self, *inputs: Any) -> Any:
        """The program's results, as the kind of array that the first input is."""

    def explain(self) -> str:
        """The loop nests that were chosen, the rules behind them, and their predicted and measured time."""

    def save(self, path: saved.Path) -> None:
        """Write the native code and the weights to a file that `satura.load` opens."""


@compiling()
def compile(
    program: Any,
    *example_inputs: Any,
    shapes: Shapes | None = None,
    examples: Sequence[Sequence[Any]] = (),
    **options: Any,
) -> Compiled:
    """Compile a function over `satura.Tensor`, an `nn.Module`, an `ExportedProgram`, or an ONNX model or its path.

    The examples are NumPy or DLPack arrays, and fix the shapes and dtypes. The options are
    `budget`, `freeze` (on by default here), `strict`, `tolerance`, `cluster`, `device` and `seed`.

    For a function, `shapes` has each input's shape with a name for every size that may vary, or None.
    `examples` has further tuples of inputs, on which a `tolerance` must hold too.
    """
    parsed = Options.parse({"freeze": True} | options)
    if not isinstance(examples, list | tuple) or not all(isinstance(x, list | tuple) for x in examples):
        raise OptionError("examples must be a list with a tuple of inputs for each example")
    if examples and not example_inputs:
        example_inputs, examples = tuple(examples[0]), examples[1:]
    torch = sys.modules.get("torch")
    from_torch = torch is not None and isinstance(program, torch.nn.Module | torch.export.ExportedProgram)
    if shapes is not None and (from_torch or not callable(program)):
        raise OptionError("shapes is for a function over satura.Tensor; a model's own dims may be symbolic")
    if from_torch:
        from satura.torch.export import CompiledModule

        return CompiledModule(program, example_inputs, parsed, examples)
    onnx = sys.modules.get("onnx")
    if isinstance(program, str | os.PathLike) or (onnx is not None and isinstance(program, onnx.ModelProto)):
        model: Compiled = import_module("satura").onnx.CompiledModel(program, example_inputs, parsed, examples)
        return model
    if not callable(program):
        kinds = "a function over satura.Tensor, an nn.Module, an ExportedProgram, or an ONNX model or its path"
        raise UnsupportedError(f"the program must be {kinds}, not {type(program).__name__}")
    return CompiledFunction(program, example_inputs, parsed, shapes, examples)
