"""Exports an `nn.Module`, or takes an `ExportedProgram`, and gives a functional ATen graph like AOTAutograd's.
`CompiledModule` compiles that graph, and checks each call's inputs against it.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils._pytree import TreeSpec, tree_map_only

from satura.errors import DTypeError, ShapeError, UnsupportedError
from satura.frontends.torch.recurrent import exporting_by_layer
from satura.frontends.torch.specs import Spec
from satura.frontends.torch.symbols import TorchSizes
from satura.frontends.torch.weights import Weights, with_aliases
from satura.ir.sizes import guarding

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_WRITES = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")


@dataclass(frozen=True)
class FunctionalGraph:
    """The graph's arguments are the weights and then the inputs. It ends by copying into those that it writes to."""

    module: fx.GraphModule
    weights: Weights  # Calling it gives the tensors that the module has now.
    written: tuple[int, ...]  # The positions of the arguments that it writes to.
    results: TreeSpec
    program: ExportedProgram
    assume: Callable[..., None] | None  # Asserts export's guards on the inputs, other than the ranges of sizes.

    def check(self, inputs: Sequence[Any]) -> None:
        """Raise unless the program was exported for such inputs."""
        first = len(self.weights)
        nodes = self.module.graph.find_nodes(op="placeholder")[first:]
        specs = self.program.graph_signature.input_specs[first:]
        if len(inputs) != len(nodes):
            raise ShapeError(f"the program was exported for {len(nodes)} inputs, but was given {len(inputs)}")
        fits = partial(_fits, self.program, {})
        for position, (node, spec, given) in enumerate(zip(nodes, specs, inputs, strict=True)):
            traced = node.meta.get("val")
            if isinstance(spec.arg, ConstantArgument):
                if type(given) is not type(spec.arg.value) or given != spec.arg.value:
                    raise DTypeError(f"input {position} must stay {spec.arg.value!r}, as it was exported")
            elif isinstance(traced, torch.Tensor):
                if not isinstance(given, torch.Tensor) or given.dtype != traced.dtype:
                    found = given.dtype if isinstance(given, torch.Tensor) else type(given).__name__
                    raise DTypeError(f"input {position} must be an array of {traced.dtype}, not {found}")
                if given.ndim != traced.ndim or not all(map(fits, traced.shape, given.shape)):
                    shape, wanted = tuple(given.shape), self._allowed(traced.shape)
                    raise ShapeError(f"input {position} has shape {shape}, but {wanted} was exported")
            elif isinstance(traced, torch.SymInt) and not (type(given) is int and fits(traced, given)):
                raise ShapeError(f"input {position} is {given!r}, but {self._allowed([traced])} was exported")
        try:
            if self.assume:
                self.assume(*inputs)
        except AssertionError as error:
            raise ShapeError(f"the program was not exported for inputs of these shapes. {error}") from None

    def guards_on(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        """The conditions of `assume`, as Satura's guards on the symbols in `inputs`, which are Specs."""
        sizes, nodes = TorchSizes(), self.module.graph.find_nodes(op="placeholder")[len(self.weights) :]
        with guarding() as guards:
            if self.assume:
                with FakeTensorMode(shape_env=sizes.env):
                    pairs = zip(inputs, nodes, strict=True)
                    self.assume(
                        *(sizes.tensor(x.shape) if isinstance(x, Spec) else node.meta["val"] for x, node in pairs)
                    )
                sizes.keep_guards()
        return tuple(guards)

    def _allowed(self, sizes: Sequence[Any]) -> str:
        """`sizes` and the ranges of their symbols, for an error message."""
        used = {x for size in sizes if isinstance(size, torch.SymInt) for x in size.node.expr.free_symbols}
        ranges = [(x, found) for x, found in self.program.range_constraints.items() if x in used]
        limits = "".join(f", {x.lower} <= {name} <= {x.upper}" for name, x in ranges)
        return f"{tuple(sizes)}{limits.replace(' <= int_oo', '')}{',' * bool(limits)}"


def functional_graph(program: torch.nn.Module | ExportedProgram, inputs: tuple[Any, ...]) -> FunctionalGraph:
    owner = None if isinstance(program, ExportedProgram) else program
    with (
        torch.no_grad(),
        warnings.catch_warnings(),
        nullcontext() if owner is None else with_aliases(owner),
        exporting_by_layer(),
    ):
        warnings.simplefilter("ignore", FutureWarning)  # Export warns of its own use of deprecated parts.
        if not isinstance(program, ExportedProgram):
            # Copies, or export would take two examples that are one tensor for one input.
            program = torch.export.export(program, tree_map_only(torch.Tensor, torch.clone, inputs))
        assume = getattr(program.module(), "_guards_fn", None) if program._guards_code else None
        exported = program.run_decompositions({})
    specs = exported.graph_signature.input_specs
    named = () if owner is None else (*owner.named_parameters("", True, False), *owner.named_buffers("", True, False))
    names, held = dict(named).keys(), [spec for spec in specs if spec.kind is not InputKind.USER_INPUT]
    weights = Weights(owner, [spec.target if spec.target in names else _weight(exported, spec) for spec in held])
    for name in names:  # The aliases must not keep the memory of weights that are replaced later.
        exported.state_dict.pop(name, None)
    position = {spec.target or spec.arg.name: n for n, spec in enumerate(specs)}

    graph, written, results = exported.graph, [], []
    arguments, output = graph.find_nodes(op="placeholder"), graph.output_node()
    for spec, value in zip(exported.graph_signature.output_specs, output.args[0], strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            results.append(value)
        elif spec.kind.name in _WRITES and spec.target is not None:
            written.append(position[spec.target])
            with graph.inserting_before(output):
                write = graph.call_function(torch.ops.aten.copy_.default, (arguments[written[-1]], value))
            write.meta["val"] = arguments[written[-1]].meta["val"]
        else:
            raise UnsupportedError(f"an exported program with a result of kind {spec.kind.name}")
    output.args = (tuple(results),)
    return FunctionalGraph(
        exported.graph_module, weights, tuple(written), exported.call_spec.out_spec, exported, assume and assume.forward
    )


def _weight(exported: ExportedProgram, spec: Any) -> Any:
    if spec.kind not in _WEIGHTS:
        raise UnsupportedError(f"an exported program with an input of kind {spec.kind.name}")
    return exported.state_dict[spec.target] if spec.target in exported.state_dict else exported.constants[spec.target]


def _fits(exported: ExportedProgram, sizes: dict[Any, int], traced: Any, size: int) -> bool:
    if not isinstance(traced, torch.SymInt):
        return bool(traced == size)
    expr = traced.node.expr
    allowed = exported.range_constraints.get(expr)
    # Tracing assumes that every size is at least 2. PyTorch's own check ignores that bound too.
    if allowed is not None and ((allowed.lower > 2 and size < allowed.lower) or size > allowed.upper):
        return False
    value = sizes.setdefault(expr, size) if expr.is_Symbol else expr.subs(sizes)
    return bool(value == size or getattr(value, "free_symbols", None))
