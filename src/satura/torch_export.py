"""`satura.compile` of an `nn.Module` or an `ExportedProgram`."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from satura import arrays, saved, torch_saving
from satura.errors import DTypeError, ShapeError, UnsupportedError
from satura.frontends.torch.partition import reads_by_address
from satura.ir.arithmetic import Array
from satura.ir.dtypes import DType
from satura.options import Options
from satura.torch_program import Program

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_WRITES = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")


class CompiledModule:
    """The exported graph takes its weights as arguments, and gives back new values for those it writes to."""

    def __init__(self, program: torch.nn.Module | ExportedProgram, examples: Sequence[Any], options: Options) -> None:
        if isinstance(program, ExportedProgram) and not examples and program.example_inputs:
            examples = (*program.example_inputs[0], *program.example_inputs[1].values())
        leaves, self._structure = tree_flatten(tuple(examples))
        given = [arrays.to_numpy(leaf, n) if arrays.is_array(leaf) else leaf for n, leaf in enumerate(leaves)]
        self._expected = [(x.shape, x.dtype.newbyteorder("=")) if arrays.is_array(x) else x for x in given]
        inputs = [_tensor(x) if arrays.is_array(x) else x for x in given]
        exported = _functional(program, tree_unflatten(inputs, self._structure))
        specs = exported.graph_signature.input_specs
        self._weights = [_weight(exported, spec) for spec in specs if spec.kind is not InputKind.USER_INPUT]
        arrays.check_count(len(inputs), len(specs) - len(self._weights))
        _check_examples(exported, inputs)

        position = {spec.target or spec.arg.name: n for n, spec in enumerate(specs)}
        self._writes: list[int] = []
        for result in exported.graph_signature.output_specs:
            if result.kind.name in _WRITES and result.target is not None:
                self._writes.append(position[result.target])
            elif result.kind is not OutputKind.USER_OUTPUT:
                raise UnsupportedError(f"an exported program with a result of kind {result.kind.name}")
        self._results = exported.call_spec.out_spec
        frozen = [n for n in range(len(self._weights)) if options.freeze and n not in self._writes]
        self._program = Program(exported.graph_module, options, frozen)
        self._plan = self._program.plan([*self._weights, *inputs])
        self._by_address = reads_by_address(exported.graph)

    def __call__(self, *inputs: Any) -> Any:
        arrays.check_count(len(inputs), self._structure.num_children)
        leaves = tree_leaves(inputs)
        arrays.check_count(len(leaves), len(self._expected))
        given = [self._checked(leaf, position) for position, leaf in enumerate(leaves)]
        args = [*self._weights, *(_tensor(x) if isinstance(x, np.ndarray) else x for x in given)]
        self._check_memory(given)
        self._plan = plan = self._program.plan(args)  # It changes once the weights are trained.
        results = plan.interpret(args)
        with torch.no_grad():
            for position, value in zip(self._writes, results, strict=False):
                if position < len(self._weights):
                    args[position].copy_(value)
                else:
                    given[position - len(self._weights)][...] = arrays.to_numpy(value, position)
        first = next(filter(arrays.is_array, leaves), None)
        outputs = list(results[len(self._writes) :])
        if first is not None and not isinstance(first, torch.Tensor):
            convert = arrays.converter_like(first)
            outputs = [convert(arrays.to_numpy(x, 0)) if isinstance(x, torch.Tensor) else x for x in outputs]
        return tree_unflatten(outputs, self._results)

    def explain(self) -> str:
        return self._plan.explain()

    def save(self, path: saved.Path) -> None:
        if self._writes:
            raise UnsupportedError("the program cannot be saved, because it writes to its inputs or buffers")
        inputs = [(x[0], DType.of(x[1])) if isinstance(x, tuple) else None for x in self._expected]
        torch_saving.save(path, self._plan, self._weights, inputs, lambda found: tree_unflatten(found, self._results))

    def _checked(self, leaf: Any, position: int) -> Any:
        expected = self._expected[position]
        if isinstance(expected, tuple):
            array = arrays.to_numpy(leaf, position)
            arrays.check(array, position, *expected)
            return array
        if type(leaf) is not type(expected) or leaf != expected:
            raise DTypeError(f"input {position} is not an array, so it must stay {expected!r} as it was compiled")
        return leaf

    def _check_memory(self, given: list[Any]) -> None:
        if self._by_address and not all(x.flags.c_contiguous for x in given if isinstance(x, np.ndarray)):
            raise UnsupportedError("the program uses as_strided, so its inputs must be contiguous")
        for position in (n - len(self._weights) for n in self._writes if n >= len(self._weights)):
            others = [x for n, x in enumerate(given) if n != position and isinstance(x, np.ndarray)]
            if not given[position].flags.writeable or any(np.shares_memory(given[position], x) for x in others):
                raise UnsupportedError(f"input {position} is written to, but is read-only or overlaps another")


def _tensor(array: Array) -> Any:
    array = arrays.dense(array, array.dtype.newbyteorder("="))
    return arrays.to_torch(array if array.flags.writeable else array.copy())


def _functional(program: torch.nn.Module | ExportedProgram, inputs: tuple[Any, ...]) -> ExportedProgram:
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # Export warns of its own use of deprecated parts.
        if not isinstance(program, ExportedProgram):
            # Copies, or export would take two examples that are one tensor for one input.
            program = torch.export.export(program, tree_map(lambda x: x.clone() if arrays.is_array(x) else x, inputs))
        functional: ExportedProgram = program.run_decompositions({})
    return functional


def _weight(exported: ExportedProgram, spec: Any) -> Any:
    if spec.kind not in _WEIGHTS:
        raise UnsupportedError(f"an exported program with an input of kind {spec.kind.name}")
    return exported.state_dict[spec.target] if spec.target in exported.state_dict else exported.constants[spec.target]


def _check_examples(exported: ExportedProgram, inputs: list[Any]) -> None:
    """The examples must be ones that the program was exported for."""
    specs = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True)
    declared = [(node, spec.arg) for node, spec in specs if spec.kind is InputKind.USER_INPUT]
    fits = partial(_fits, exported, {})
    for position, ((node, argument), given) in enumerate(zip(declared, inputs, strict=True)):
        traced = node.meta.get("val")
        if isinstance(argument, ConstantArgument) and (arrays.is_array(given) or given != argument.value):
            raise DTypeError(f"input {position} must be {argument.value!r}, as it was exported")
        if not isinstance(traced, torch.Tensor):
            continue
        if not isinstance(given, torch.Tensor) or given.dtype != traced.dtype:
            raise DTypeError(f"input {position} must be an array of {traced.dtype}, as it was exported")
        if given.ndim != traced.ndim or not all(map(fits, traced.shape, given.shape)):
            raise ShapeError(f"input {position} has shape {tuple(given.shape)}, but {tuple(traced.shape)} was exported")


def _fits(exported: ExportedProgram, sizes: dict[Any, int], traced: Any, size: int) -> bool:
    if not isinstance(traced, torch.SymInt):
        return bool(traced == size)
    expr = traced.node.expr
    if expr in exported.range_constraints and size not in exported.range_constraints[expr]:
        return False
    value = sizes.setdefault(expr, size) if expr.is_Symbol else expr.subs(sizes)
    return bool(value == size or getattr(value, "free_symbols", None))
