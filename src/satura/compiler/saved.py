"""Saves an executable with its calling convention, and loads it as a callable program.
The `save` methods of compiled programs and `satura.load` call it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import msgspec
import numpy as np

from satura.compiler import arrays, segmented
from satura.compiler.segmented import Runnable, SegmentedExecutable
from satura.errors import FileFormatError, ShapeError, UnsupportedError
from satura.explain.summary import Summary
from satura.ir.dtypes import Array, DType, numpy_dtype
from satura.ir.graph.nodes import Shape
from satura.ir.graph.specialise import Values, shape_at
from satura.ir.sizes import Size, evaluate
from satura.ir.steps import Steps
from satura.options import check_seed
from satura.plan.plan import Place, Plan
from satura.runtime import plan_files
from satura.runtime.binding import host_memory
from satura.runtime.segmented import Generator

Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Argument:
    shape: Shape
    dtype: DType
    position: int | None  # among the plan's inputs. None if the plan does not read it.
    order: tuple[int, ...]  # its dims, outermost in memory first
    outer: str = ""  # NumPy's name for the caller's type, if the plan only holds its bits

    @property
    def numpy(self) -> np.dtype[Any]:
        return numpy_dtype(self.outer) if self.outer else self.dtype.numpy


@dataclass(frozen=True)
class Result:
    """A view of one of the plan's outputs. Strides and the offset count elements."""

    output: int
    shape: Shape
    strides: tuple[Size, ...]
    offset: Size
    outer: str = ""  # as in `Argument`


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
    steps: Steps | None = None  # With these, it takes a plan of the file for each of `segments`, and else just one.
    segments: tuple[Summary, ...] = ()
    values: tuple[tuple[int, bytes], ...] = ()  # It serves only these contents of the arguments with these numbers.
    others: tuple["Interface", ...] = ()  # of the plans for the calls that this one does not serve

    @property
    def is_extended(self) -> bool:
        """Whether there is more to it than one call of one plan."""
        is_typed = any(x.outer for x in self.arguments) or any(x.outer for x in self.results)
        return bool(self.steps or self.values or self.others or is_typed)


@dataclass(frozen=True)
class Program:
    """What serves some of the calls of a saved program. `weights` are inputs of its plans that the file keeps."""

    runnable: Runnable
    interface: Interface
    weights: Mapping[int, Array] = field(default_factory=dict)

    def plans(self) -> list[tuple[Plan, Mapping[Place, Array]]]:
        if isinstance(self.runnable, SegmentedExecutable):
            return [(x.plan, host_memory(x)) for x in self.runnable.executables]
        plan, kept = self.runnable.plan, {Place("input", position): array for position, array in self.weights.items()}
        plan = replace(plan, inputs=tuple(position for position in plan.inputs if position not in self.weights))
        return [(plan, host_memory(self.runnable) | kept)]


def described(
    runnable: Runnable,
    arguments: Sequence[Argument],
    results: Any,
    summary: Summary,
    names: Names = UNNAMED,
    values: Mapping[int, bytes] | None = None,
) -> Interface:
    """`results` has a `Result` in place of each array."""
    structure = _skeleton(results, found := list[Result]())
    plain = Interface(tuple(arguments), tuple(found), structure, summary, names, values=tuple((values or {}).items()))
    if isinstance(runnable, SegmentedExecutable):
        return replace(plain, steps=runnable.steps, segments=tuple(runnable.summaries))
    return plain


def save(
    path: Path,
    runnable: Runnable,
    weights: Mapping[int, Array],
    arguments: Sequence[Argument],
    results: Any,
    summary: Summary,
    names: Names = UNNAMED,
) -> None:
    save_all(path, [Program(runnable, described(runnable, arguments, results, summary, names), weights)])


def save_all(path: Path, programs: Sequence[Program]) -> None:
    """A call of the loaded program goes to the first of these that serves it."""
    interface = replace(programs[0].interface, others=tuple(x.interface for x in programs[1:]))
    if not (plans := [plan for x in programs for plan in x.plans()]):
        raise UnsupportedError("the program cannot be saved, because it computes nothing")
    plan_files.save(path, plans, interface, interface.is_extended)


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


def load(path: Path, seed: int | None = None) -> "LoadedProgram":
    """Open a plan that `save` wrote. It holds native code, which will run: open only files that you trust.

    With a `seed`, the random numbers that it draws are the same each time that it is opened.
    """
    check_seed(seed)
    executables, stored = plan_files.load(path)
    try:
        first = msgspec.convert(stored, Interface)
    except msgspec.ValidationError as error:
        raise FileFormatError(f"{path} is damaged: {error}") from error
    left, programs = iter(executables), []
    for x in (first, *first.others):
        own = list(islice(left, len(x.segments) if x.steps else 1))
        programs.append(Program(SegmentedExecutable(x.steps, own, x.segments) if x.steps else own[0], x))
    return LoadedProgram(programs, seed)


class LoadedProgram:
    """A saved program. Call it with the arrays of its inputs in order and unnested, or by name if it is from ONNX."""

    def __init__(self, programs: Sequence[Program], seed: int | None = None) -> None:
        self._programs, self.interface, self._generator = programs, programs[0].interface, Generator(seed)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        names = self.interface.names
        if named or (names.inputs and len(inputs) == 1):
            inputs = arrays.in_order(names.inputs, inputs, named)
        arrays.check_count(len(inputs), len(self.interface.arguments))
        given = [arrays.to_numpy(value, number) for number, value in enumerate(inputs)]
        (program, sizes), held = self._serving(given), {}
        interface = program.interface
        for array, argument in zip(given, interface.arguments, strict=True):
            held[argument.position] = arrays.dense(array.transpose(argument.order), argument.numpy)
        addresses = [held[position].ctypes.data for position in program.runnable.plan.inputs]
        outputs, values = segmented.run(program.runnable, interface.summary, addresses, sizes, self._generator)
        convert = arrays.converter_like(inputs[0] if inputs else None)
        return _filled(interface.structure, [convert(_view(outputs, x, values)) for x in interface.results])

    def _serving(self, given: Sequence[Array]) -> tuple[Program, list[int]]:
        """The first program that serves these inputs, and the values of its symbols."""
        faults, others = [], []
        for program in self._programs:
            plan, interface = program.runnable.plan, program.interface
            if unmet := _unmet_value(interface, given):
                others.append(ShapeError(unmet))
                continue
            try:
                shapes, found = [x.shape for x in interface.arguments], [x.shape for x in given]
                sizes = arrays.sizes_of(plan, shapes, found, interface.names.symbols) if plan.symbols else []
                for number, (array, argument) in enumerate(zip(given, interface.arguments, strict=True)):
                    arrays.check(array, number, shape_at(argument.shape, sizes), argument.numpy)
            except ShapeError as fault:
                faults.append(fault)
            else:
                return program, sizes
        raise [*faults, *others][0]

    def explain(self) -> str:
        return segmented.explained([y for x in self._programs for y in x.interface.segments or [x.interface.summary]])

    def save(self, path: Path) -> None:
        save_all(path, self._programs)


def _unmet_value(interface: Interface, given: Sequence[Array]) -> str:
    for at, data in interface.values:
        wanted = np.frombuffer(data, interface.arguments[at].numpy)
        if given[at].dtype.name == wanted.dtype.name and arrays.dense(given[at], wanted.dtype).tobytes() != data:
            name = repr(interface.names.inputs[at]) if interface.names.inputs else at
            return (
                f"input {name} is {given[at].ravel().tolist()[:64]}, but the program was compiled for {wanted.tolist()}"
            )
    return ""


def _view(outputs: Sequence[Array], result: Result, sizes: Values) -> Array:
    output, shape = outputs[result.output], shape_at(result.shape, sizes)
    dtype = numpy_dtype(result.outer) if result.outer else output.dtype
    if 0 in shape:
        return np.empty(shape, dtype)
    strides = [stride * output.itemsize for stride in shape_at(result.strides, sizes)]
    start = evaluate(result.offset, sizes) * output.itemsize
    return np.ndarray(shape, dtype, output.reshape(-1).view(np.uint8), start, strides)
