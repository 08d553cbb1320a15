"""Saves an executable with its calling convention, and loads it as a callable program.
The `save` methods of compiled programs and `satura.load` call it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from satura.compiler import arrays, recording
from satura.errors import FileFormatError, UnsupportedError
from satura.explain.summary import Summary
from satura.ir.dtypes import Array, DType
from satura.ir.graph.nodes import Shape
from satura.ir.graph.specialise import shape_at
from satura.ir.sizes import Size, evaluate
from satura.plan.plan import Place
from satura.runtime import plan_files
from satura.runtime.binding import AnyExecutable, host_memory

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Argument:
    shape: Shape
    dtype: DType
    position: int | None  # among the plan's inputs. None if the plan does not read it.
    order: tuple[int, ...]  # its dims, outermost in memory first


@dataclass(frozen=True)
class Result:
    """A view of one of the plan's outputs. Strides and the offset count elements."""

    output: int
    shape: Shape
    strides: tuple[Size, ...]
    offset: Size


@dataclass(frozen=True)
class Names:
    """The names that the source program gave to its inputs and symbols, if it gave any."""

    inputs: tuple[str, ...] = ()
    symbols: tuple[str, ...] = ()


UNNAMED = Names()


@dataclass(frozen=True)
class Interface:
    """How a saved plan is called. It is stored as JSON in the file's header."""

    arguments: tuple[Argument, ...]
    results: tuple[Result, ...]
    structure: Any  # [kind, content], where the kind is result, value, float, tuple, list or dict
    summary: Summary
    names: Names = UNNAMED


def save(
    path: Path,
    executable: AnyExecutable,
    weights: Mapping[int, Array],
    arguments: Sequence[Argument],
    results: Any,
    summary: Summary,
    names: Names = UNNAMED,
) -> None:
    """`weights` are inputs of the plan that the file keeps. `results` has a `Result` in place of each array."""
    plan, found = executable.plan, list[Result]()
    structure = _skeleton(results, found)
    plan = replace(plan, inputs=tuple(position for position in plan.inputs if position not in weights))
    memory = host_memory(executable) | {Place("input", position): array for position, array in weights.items()}
    plan_files.save(path, plan, memory, Interface(tuple(arguments), tuple(found), structure, summary, names))


def _skeleton(value: Any, found: list[Result]) -> Any:
    """The nesting of a program's results as JSON. Each `Result` goes to `found`, and leaves its number there."""
    match value:
        case Result():
            found.append(value)
            return ["result", len(found) - 1]
        case None | bool() | int() | str():
            return ["value", value]
        case float():
            return ["float", repr(value)]
        case Mapping():
            return ["dict", [[_skeleton(key, found), _skeleton(part, found)] for key, part in value.items()]]
        case list() | tuple():
            return ["list" if isinstance(value, list) else "tuple", [_skeleton(part, found) for part in value]]
    raise UnsupportedError(f"a program whose result holds a {type(value).__name__} cannot be saved")


def _filled(skeleton: Any, results: Sequence[Any]) -> Any:
    match skeleton:
        case ["result", number]:
            return results[number]
        case ["float", text]:
            return float(text)
        case ["dict", items]:
            return {_filled(key, results): _filled(part, results) for key, part in items}
        case ["list" | "tuple" as kind, parts]:
            return (list if kind == "list" else tuple)(_filled(part, results) for part in parts)
    return skeleton[1]


def load(path: Path) -> "LoadedProgram":
    """Open a plan that `save` wrote. It holds native code, which will run: open only files that you trust."""
    executable, described = plan_files.load(path)
    try:
        return LoadedProgram(executable, msgspec.convert(described, Interface))
    except msgspec.ValidationError as error:
        raise FileFormatError(f"{path} is damaged: {error}") from error


class LoadedProgram:
    """A saved program. Call it with the arrays of its inputs in order and unnested, or by name if it is from ONNX."""

    def __init__(self, executable: AnyExecutable, interface: Interface) -> None:
        self._executable, self.interface = executable, interface

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        arguments, names = self.interface.arguments, self.interface.names
        if named or (names.inputs and len(inputs) == 1):
            inputs = arrays.in_order(names.inputs, inputs, named)
        arrays.check_count(len(inputs), len(arguments))
        given = [arrays.to_numpy(value, number) for number, value in enumerate(inputs)]
        plan, held = self._executable.plan, {}
        shapes = [x.shape for x in arguments]
        sizes = arrays.sizes_of(plan, shapes, [x.shape for x in given], names.symbols) if plan.symbols else []
        for number, (array, argument) in enumerate(zip(given, arguments, strict=True)):
            arrays.check(array, number, shape_at(argument.shape, sizes), argument.dtype.numpy)
            held[argument.position] = arrays.dense(array.transpose(argument.order), argument.dtype.numpy)
        addresses = [held[position].ctypes.data for position in plan.inputs]
        outputs = recording.run(self._executable, self.interface.summary, addresses, sizes)
        convert = arrays.converter_like(inputs[0] if inputs else None)
        return _filled(self.interface.structure, [convert(_view(outputs, x, sizes)) for x in self.interface.results])

    def explain(self) -> str:
        return str(self.interface.summary)

    def save(self, path: Path) -> None:
        plan_files.save(path, self._executable.plan, host_memory(self._executable), self.interface)


def _view(outputs: Sequence[Array], result: Result, sizes: Sequence[int]) -> Array:
    output, shape = outputs[result.output], shape_at(result.shape, sizes)
    if 0 in shape:
        return np.empty(shape, output.dtype)
    strides = [stride * output.itemsize for stride in shape_at(result.strides, sizes)]
    start = evaluate(result.offset, sizes) * output.itemsize
    return np.ndarray(shape, output.dtype, output.reshape(-1).view(np.uint8), start, strides)
