"""Runs a functional ATen graph on PyTorch tensors: compiled pieces, and between them what PyTorch must do."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from satura.errors import ShapeError
from satura.frontends.torch import trained
from satura.frontends.torch.addresses import reads_by_address
from satura.frontends.torch.partition import all_left, leaving, partition
from satura.frontends.torch.specs import TORCH_DTYPES, Describer, Spec
from satura.frontends.torch.steps import Alias, Fallback, Partition, Piece, draw
from satura.frontends.torch.symbols import Symbols
from satura.frontends.torch.writes import is_write
from satura.ir.graph.nodes import walk
from satura.options import Options
from satura.runtime.locks import Lock
from satura.torch.fallback import is_for_the_user, refuse
from satura.torch.piece import CompiledPiece, laid_out, placement

logger = logging.getLogger("satura")

Run = Callable[[Sequence[Any]], Sequence[Any]]
_REMEMBERED_SIZES = 256


@dataclass(frozen=True)
class Variant:
    """A graph's compiled steps, for all sizes that its partition serves."""

    parts: Partition
    steps: tuple[CompiledPiece | Alias | Fallback, ...]


class Program:
    """An ATen graph. It is compiled on first use, and again only for sizes that no earlier variant serves."""

    def __init__(self, module: fx.GraphModule, options: Options, frozen: Collection[int] = ()) -> None:
        self._module, self._options, self._frozen = module, options, frozen
        self._symbols = Symbols(module.graph.find_nodes(op="placeholder"))
        self._by_address = reads_by_address(module.graph)
        if frozen:
            trained.watch_optimisers()
        self._variants: defaultdict[tuple[Any, ...], list[Variant]] = defaultdict(list)
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._only: Run | None = None  # what all calls run, if no size or offset varies and no weight is trained
        self._warned: set[str] = set()
        self._compiling = Lock()

    def __call__(self, *args: Any) -> Sequence[Any]:
        if self._only and not (self._frozen and trained.begun):
            return self._only(args)
        return self.plan(args).run(args)

    def plan(self, args: Sequence[Any]) -> "Plan":
        values = self._symbols.values(args)
        # If one weight is trained, its neighbours may change unseen, as BatchNorm's statistics do.
        thawed = bool(self._frozen) and trained.any_of(args[n] for n in self._frozen)
        offsets = tuple(map(_offset, args)) if self._by_address else ()
        key = thawed, offsets, values and repr(values)  # As text, -0.0 is not 0.0 and NaN is itself.
        if plan := self._plans.get(key):
            return plan
        # Lowering traces decompositions, which a mode of the caller's or of AOTAutograd's would break.
        with self._compiling.current, _disable_current_modes(), torch._C.DisableTorchFunction():
            variants = self._variants[thawed, offsets]
            found = next((each for each in variants if each.parts.serves(values)), None)
            variant = found or self._compile(args, values, () if thawed else self._frozen)
            if len(self._plans) >= _REMEMBERED_SIZES:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = plan = Plan(self._module.graph, variant, values, Describer(self._symbols.at(values)))
            if not any(key):
                self._only = plan.run
            if not found:
                variants.append(variant)
                if logger.isEnabledFor(logging.INFO):
                    logger.info("%s", plan.explain())
        return plan

    def _compile(self, args: Sequence[Any], values: Sequence[Any], weights: Collection[int]) -> Variant:
        # A tensor made in inference mode keeps no count of writes, so a change to it would go unseen.
        frozen = [n for n in weights if isinstance(args[n], torch.Tensor) and not args[n].is_inference()]
        traced = tree_leaves([node.meta.get("val") for node in self._module.graph.nodes])
        devices = {x.device for x in traced if isinstance(x, torch.Tensor)}
        on_cpu = placement(devices, self._options.device).target == "cpu"
        left: dict[fx.Node, Fallback] = {}
        while True:
            try:
                parts = partition(self._module, args, frozen, on_cpu, in_place=on_cpu and not left, left=left)
            except Exception as fault:
                parts = all_left(self._module, values, fault)
            if self._options.strict:
                self._complain(parts)
            steps, failed = self._build(parts, args, values)
            if not failed:
                self._complain(parts)
                return Variant(parts, steps)
            left |= failed

    def _complain(self, parts: Partition) -> None:
        for op, step in parts.complaints.items():
            if op not in self._warned:
                refuse(step.complaint, self._options, step.node, step.fault)
                self._warned.add(op)

    def _build(
        self, parts: Partition, args: Sequence[Any], values: Sequence[Any]
    ) -> tuple[tuple[CompiledPiece | Alias | Fallback, ...], dict[fx.Node, Fallback]]:
        """The steps with their pieces compiled, and the steps that must take the place of pieces which failed."""
        nodes = {id(step): len(walk(step.graph.outputs)) for step in parts.steps if isinstance(step, Piece)}
        share = self._options.budget / max(sum(nodes.values()), 1)
        given = parts.known | dict(zip(self._module.graph.find_nodes(op="placeholder"), args, strict=True))
        # A tolerance is for the whole graph, and can only be held where that is one piece with nothing after it.
        examples = given if len(nodes) == 1 and not parts.complaints else {}
        steps: list[CompiledPiece | Alias | Fallback] = []
        failed: dict[fx.Node, Fallback] = {}
        for step in parts.steps:
            if not isinstance(step, Piece):
                steps.append(step)
                continue
            options = replace(self._options, budget=share * nodes[id(step)])
            try:
                steps.append(CompiledPiece(step, options, examples, values))
            except Exception as fault:
                if options.strict or is_for_the_user(fault):
                    raise
                # A piece with no ops of its own only writes to arguments.
                failed |= leaving(step.nodes or list(filter(is_write, self._module.graph.nodes)), fault)
        return tuple(steps), failed


class Plan:
    """A variant's steps at one value of each symbol."""

    def __init__(self, graph: fx.Graph, variant: Variant, sizes: Sequence[Any], describe: Describer) -> None:
        self.variant, self.sizes = variant, sizes
        self.steps = steps = [_at(step, sizes) for step in variant.steps]
        self.known = variant.parts.known | {node: describe(node.meta["val"]) for node in variant.parts.numbers}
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
                        values[node] = _view(tensor, base_spec, spec)
                    case Fallback(fx.Node(args=(Spec() as spec, float(chance))) as node):
                        values[node] = draw(spec.at(self.sizes), chance)
                    case Fallback(node):
                        op_args, op_kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                        values[node] = node.target(*op_args, **op_kwargs)  # type: ignore[operator]
                for node in spent:
                    del values[node]
        return list(fx.node.map_arg(self.results, values.__getitem__))


def _view(base: torch.Tensor, traced: Spec, spec: Spec) -> torch.Tensor:
    """The view of `base` that `spec` describes. `base` may lie at another offset than when it was `traced`."""
    shift = int(base.storage_offset()) - traced.offset
    if spec.dtype is traced.dtype:
        return base.as_strided(spec.shape, spec.strides, spec.offset + shift)
    shift, rest = divmod(shift * traced.dtype.itemsize, spec.dtype.itemsize)
    if rest:
        raise ShapeError(f"a tensor at offset {base.storage_offset()} cannot be viewed as {spec.dtype.name}")
    empty = base.new_empty(0, dtype=TORCH_DTYPES[spec.dtype])
    return empty.set_(base.untyped_storage(), spec.offset + shift, spec.shape, spec.strides)


def _offset(arg: Any) -> int:
    return int(arg.storage_offset()) if isinstance(arg, torch.Tensor) and arg.layout is torch.strided else 0


def _at(step: CompiledPiece | Alias | Fallback, sizes: Sequence[int]) -> CompiledPiece | Alias | Fallback:
    if isinstance(step, Alias):
        return replace(step, spec=step.spec.at(sizes), base_spec=step.base_spec.at(sizes))
    return step.at(sizes) if isinstance(step, CompiledPiece) else step


def _reads(step: CompiledPiece | Alias | Fallback) -> Sequence[fx.Node]:
    if isinstance(step, CompiledPiece):
        return step.reads
    return [step.base] if isinstance(step, Alias) else step.node.all_input_nodes


def _picker(positions: list[int]) -> Run:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))
