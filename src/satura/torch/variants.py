"""One compilation of an ATen graph, and how its steps run on PyTorch's tensors. `AtenRunner` makes them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

import torch
from torch import fx

from satura.compiler import recording
from satura.errors import ShapeError
from satura.frontends.torch.specs import TORCH_DTYPES, Describer, Spec
from satura.frontends.torch.steps import Alias, Fallback, Partition, dropout_mask
from satura.ir.graph.decided import is_decided
from satura.ir.sizes import evaluate
from satura.plan.plan import why_unserved
from satura.torch.direct import Run, direct_call
from satura.torch.piece import CompiledPiece, SegmentedPiece, with_layout
from satura.torch.watcher import Watcher

CompiledStep = CompiledPiece | Alias | Fallback
T = TypeVar("T")
_SIZES: Any = "sizes"  # Among the values of a call, those of the symbols once data has decided some.


class StepWatcher(Protocol):
    def step(self, step: CompiledStep, values: Mapping[fx.Node, Any], call: Callable[[], T], /) -> T: ...


@dataclass(frozen=True)
class Variant:
    """One compilation of a graph: a partition, and its steps with the pieces compiled."""

    parts: Partition
    steps: tuple[CompiledStep, ...]
    ceded: tuple[str, ...] = ()  # For `explain`: what PyTorch runs because it is faster.
    unceded: "Variant | None" = None  # If there is any of that, the variant without it, which can be saved.

    def serves(self, values: Sequence[Any]) -> bool:
        """A GPU's kernels have limits of their own, beside the partition's."""
        plans = (step.compiled.plan for step in self.steps if isinstance(step, CompiledPiece))
        return self.parts.serves(values) and not any(why_unserved(plan, values) for plan in plans)


class Specialisation:
    """A variant's steps at one value of each symbol, ready to run."""

    def __init__(self, graph: fx.Graph, variant: Variant, sizes: Sequence[Any], describe: Describer) -> None:
        self.variant, self.sizes, self.graph, self.describe = variant, sizes, graph, describe
        self.steps = steps = [_at(step, sizes) for step in variant.steps]
        self.known = variant.parts.known | {node: describe(node.meta["val"]) for node in variant.parts.numbers}
        self.placeholders = graph.find_nodes(op="placeholder")
        self.results: Any = graph.output_node().args[0]
        last_use = {node: n for n, step in enumerate(steps) for node in _reads(step)}
        kept = set(graph.output_node().all_input_nodes)
        self._dead: list[list[fx.Node]] = [[] for _ in steps]  # The tensors to drop after each step.
        for node, n in last_use.items():
            if node not in kept:
                self._dead[n].append(node)

    def of(self, variant: Variant) -> "Specialisation":
        """Another variant of the graph, at the same sizes."""
        return Specialisation(self.graph, variant, self.sizes, self.describe)

    def explain(self) -> str:
        parts = [
            step.compiled.explain() if isinstance(step, CompiledPiece) else f"PyTorch runs {step.complaint}"
            for step in self.steps
            if isinstance(step, CompiledPiece) or (isinstance(step, Fallback) and step.complaint)
        ]
        return "\n\n".join([*parts, *self.variant.ceded]) or "Nothing is computed: the results are views of the inputs."

    @cached_property
    def run(self) -> Run:
        """The usual case needs no bookkeeping: one piece that goes from the arguments to the results."""
        step = self.steps[0] if len(self.steps) == 1 else None
        if type(step) is not CompiledPiece or set(step.writes) != set(self.results) or step.crosses_devices:
            return self.interpret
        return direct_call(step, self.placeholders, self.known, self.results, self.interpret)

    def interpret(self, args: Sequence[Any], watcher: StepWatcher | None = None) -> Sequence[Any]:
        """Like `run`, but it does not trust the arguments to have the layout that was traced."""
        values = self.known | dict(zip(self.placeholders, args, strict=True))
        if not watcher and (recorder := recording.current.get()):
            watcher = Watcher(recorder, self.graph, self.sizes)
        # The graph already holds the casts of autocast, and needs no gradients.
        with torch.no_grad(), torch._C._DisableAutocast():
            for step, dead in zip(self.steps, self._dead, strict=True):
                if watcher:
                    watcher.step(step, values, partial(self._take, step, values))
                else:
                    self._take(step, values)
                for node in dead:
                    del values[node]
        return list(fx.node.map_arg(self.results, values.__getitem__))

    def _take(self, step: CompiledStep, values: dict[fx.Node, Any]) -> None:
        match step:
            case SegmentedPiece():
                results, values[_SIZES] = step.decide(values)
                values.update(zip(step.writes, results, strict=True))
                values.update((node, evaluate(size, values[_SIZES])) for node, size in self.variant.parts.decided)
            case Alias(node, spec, base, base_spec) if _is_decided(step):
                self._take(Alias(node, spec.at(values[_SIZES]), base, base_spec.at(values[_SIZES])), values)
            case CompiledPiece():
                values.update(zip(step.writes, step.run_anywhere(values), strict=True))
            case Alias(node, spec, base, base_spec):
                tensor = values[base] = with_layout(values[base], base_spec, base_spec.device)
                values[node] = _view(tensor, base_spec, spec)
            case Fallback(fx.Node(args=(Spec() as spec, float(chance))) as node):
                values[node] = dropout_mask(spec.at(self.sizes), chance)
            case Fallback(node):
                op_args, op_kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*op_args, **op_kwargs)  # type: ignore[operator]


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


def _is_decided(alias: Alias) -> bool:
    return any(is_decided(*x.shape, *x.strides, x.offset) for x in (alias.spec, alias.base_spec))


def _at(step: CompiledStep, sizes: Sequence[int]) -> CompiledStep:
    if isinstance(step, Alias):
        return (
            step if _is_decided(step) else replace(step, spec=step.spec.at(sizes), base_spec=step.base_spec.at(sizes))
        )
    return step.at(sizes) if isinstance(step, CompiledPiece) else step


def _reads(step: CompiledStep) -> Sequence[fx.Node]:
    if isinstance(step, CompiledPiece):
        return step.reads
    return [step.base] if isinstance(step, Alias) else step.node.all_input_nodes
