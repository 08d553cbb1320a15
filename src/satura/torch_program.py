"""Runs a functional ATen graph on PyTorch tensors: compiled pieces, and between them what PyTorch must do."""

import logging
import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from satura.errors import UnsupportedError
from satura.frontends.torch import trained
from satura.frontends.torch.partition import Alias, Fallback, Piece, partition, reads_by_address
from satura.frontends.torch.specs import is_symbolic
from satura.ir.nodes import walk
from satura.options import Options
from satura.torch_piece import CompiledPiece, laid_out

logger = logging.getLogger("satura")

Run = Callable[[Sequence[Any]], Sequence[Any]]


def refuse(what: str, options: Options) -> None:
    """Say that PyTorch runs `what`, or raise if that is not allowed."""
    if options.strict:
        raise UnsupportedError(f"Satura cannot compile {what}; without strict=True, PyTorch would run it")
    warnings.warn(f"Satura cannot compile {what}, so PyTorch runs it", stacklevel=2)


class Program:
    """An ATen graph, compiled on first use for each set of shapes and numbers that it is called with."""

    def __init__(self, module: fx.GraphModule, options: Options, frozen: Collection[int] = ()) -> None:
        self._module, self._options, self._frozen = module, options, frozen
        examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        self._by_address = reads_by_address(module.graph)
        self._varying = [n for n, example in enumerate(examples) if self._by_address or is_symbolic(example)]
        if frozen:
            trained.watch_optimisers()
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._warned: set[str] = set()
        self._compiling = threading.Lock()

    def __call__(self, *args: Any) -> Sequence[Any]:
        return self.plan(args).run(args)

    def plan(self, args: Sequence[Any]) -> "Plan":
        key = tuple([self._signature(args[n]) for n in self._varying]) if self._varying else ()
        # If one weight is trained, its neighbours may change unseen, as BatchNorm's statistics do.
        thawed = bool(self._frozen) and trained.any_of(args[n] for n in self._frozen)
        key = (thawed, key)
        if key not in self._plans:
            # Lowering traces decompositions, which a mode of the caller's or of AOTAutograd's would break.
            with self._compiling, _disable_current_modes(), torch._C.DisableTorchFunction():
                if key not in self._plans:
                    self._plans[key] = self._compile(args, () if thawed else self._frozen)
        return self._plans[key]

    def _signature(self, arg: Any) -> Any:
        if not isinstance(arg, torch.Tensor):
            return repr(arg) if isinstance(arg, float) else arg
        if arg.layout is not torch.strided:
            return arg.shape
        return arg.shape, arg.stride(), self._by_address and arg.storage_offset()

    def _compile(self, args: Sequence[Any], weights: Collection[int]) -> "Plan":
        # A tensor made in inference mode keeps no count of writes, so a change to it would go unseen.
        frozen = [n for n in weights if isinstance(args[n], torch.Tensor) and not args[n].is_inference()]
        parts = partition(self._module, args, frozen)
        complaints = {
            str(step.node.target): step.complaint
            for step in parts.steps
            if isinstance(step, Fallback) and step.complaint
        }
        for op, complaint in complaints.items():
            if op not in self._warned:
                refuse(complaint, self._options)
                self._warned.add(op)
        sizes = {id(step): len(walk(step.graph.outputs)) for step in parts.steps if isinstance(step, Piece)}
        share = self._options.budget / max(sum(sizes.values()), 1)
        values = parts.known | dict(zip(self._module.graph.find_nodes(op="placeholder"), args, strict=True))
        # A tolerance is for the whole graph, and can only be held where that is one piece with nothing after it.
        whole = len(sizes) == 1 and not any(isinstance(step, Fallback) and step.complaint for step in parts.steps)
        steps = [
            CompiledPiece(step, replace(self._options, budget=share * sizes[id(step)]), values if whole else {})
            if isinstance(step, Piece)
            else step
            for step in parts.steps
        ]
        plan = Plan(self._module.graph, steps, parts.known)
        if logger.isEnabledFor(logging.INFO):
            logger.info("%s", plan.explain())
        return plan


class Plan:
    """The steps for one set of shapes."""

    def __init__(
        self, graph: fx.Graph, steps: Sequence[CompiledPiece | Alias | Fallback], known: dict[fx.Node, Any]
    ) -> None:
        self.steps, self.known = steps, known
        self.placeholders = graph.find_nodes(op="placeholder")
        self.results: Any = graph.output_node().args[0]
        last_use = {node: n for n, step in enumerate(steps) for node in _reads(step)}
        kept = set(graph.output_node().all_input_nodes)
        self._spent: list[list[fx.Node]] = [[] for _ in steps]
        for node, n in last_use.items():
            if node not in kept:
                self._spent[n].append(node)
        self.run: Run = self._shortcut() or self.interpret

    def explain(self) -> str:
        parts = [
            step.compiled.explain() if isinstance(step, CompiledPiece) else f"PyTorch runs {step.complaint}"
            for step in self.steps
            if isinstance(step, CompiledPiece) or (isinstance(step, Fallback) and step.complaint)
        ]
        return "\n\n".join(parts) or "Nothing is computed: the results are views of the inputs."

    def _shortcut(self) -> Run | None:
        """The usual case needs no bookkeeping: one piece that goes from the arguments to the results."""
        match self.steps:
            case [CompiledPiece() as step] if set(step.writes) == set(self.results) and not step.moves:
                pass
            case _:
                return None
        constants = tuple(self.known[node] for node in step.reads if node in self.known)
        nodes = [*self.placeholders, *(node for node in step.reads if node in self.known)]
        position = {node: n for n, node in enumerate(nodes)}
        variable, frozen = (_picker([position[node] for node in side]) for side in (step.variable, step.frozen))
        results = _picker([step.writes.index(node) for node in self.results])

        def run(args: Sequence[Any]) -> Sequence[Any]:
            if constants:
                args = (*args, *constants)
            return results(step.run(variable(args), frozen(args)))

        return run

    def interpret(self, args: Sequence[Any]) -> Sequence[Any]:
        """Like `run`, but it does not trust the arguments to have the layout that was traced."""
        values = self.known | dict(zip(self.placeholders, args, strict=True))
        # The graph already holds the casts of autocast, and needs no gradients.
        with torch.no_grad(), torch._C._DisableAutocast():
            for step, spent in zip(self.steps, self._spent, strict=True):
                match step:
                    case CompiledPiece():
                        values.update(zip(step.writes, step.run_anywhere(values), strict=True))
                    case Alias(node, spec, base, base_spec):
                        tensor = values[base] = laid_out(values[base], base_spec, base_spec.device)
                        start = tensor.storage_offset() + spec.offset - base_spec.offset
                        values[node] = tensor.as_strided(spec.shape, spec.strides, start)
                    case Fallback(node):
                        op_args, op_kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                        values[node] = node.target(*op_args, **op_kwargs)  # type: ignore[operator]
                for node in spent:
                    del values[node]
        return list(fx.node.map_arg(self.results, values.__getitem__))


def _reads(step: CompiledPiece | Alias | Fallback) -> Sequence[fx.Node]:
    if isinstance(step, CompiledPiece):
        return step.reads
    return [step.base] if isinstance(step, Alias) else step.node.all_input_nodes


def _picker(positions: list[int]) -> Run:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
