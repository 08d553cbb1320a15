"""Runs a functional ATen graph on PyTorch's tensors: it compiles the pieces, and has PyTorch run the ops between them.
The back end and `CompiledModule` make an `AtenRunner` for each graph.
"""

import logging
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils._python_dispatch import _disable_current_modes

from satura.compiler import background, pipeline
from satura.compiler.pipeline import CompiledGraph
from satura.compiler.segmented import compile_segments
from satura.frontends.torch.as_strided import uses_as_strided
from satura.frontends.torch.partition import eager_partition, fallback_steps, partition
from satura.frontends.torch.specs import Describer
from satura.frontends.torch.steps import Fallback, Partition, Piece
from satura.frontends.torch.symbols import Symbols
from satura.frontends.torch.writes import is_write
from satura.ir.dtypes import Array
from satura.ir.graph.nodes import walk
from satura.options import Options
from satura.runtime.locks import Lock
from satura.search.garbage import without_full_collection
from satura.torch import ceding, frozen
from satura.torch.direct import Run
from satura.torch.fallback import is_setup_error, report_fallback
from satura.torch.piece import CompiledPiece, Request, SegmentedPiece, on_host, request
from satura.torch.variants import Specialisation as Specialisation
from satura.torch.variants import Variant

logger = logging.getLogger("satura")

_REMEMBERED_SIZES = 256


@dataclass(eq=False)
class _Awaited:
    """A partition whose pieces compile in the background. `current` stands for it among `variants` meanwhile."""

    parts: Partition
    jobs: dict[int, background.Job]  # by the number of the step
    variants: list[Variant]
    current: Variant


class AtenRunner:
    """An ATen graph. It is compiled on first use, and again only for sizes that no earlier variant serves."""

    def __init__(self, module: fx.GraphModule, options: Options, weights: Collection[int] = ()) -> None:
        """`weights` are the positions of the arguments to freeze."""
        self._module, self._options, self._weights = module, options, weights
        self._symbols = Symbols(module.graph.find_nodes(op="placeholder"))
        self.uses_as_strided = uses_as_strided(module.graph)
        if weights:
            frozen.watch_optimisers()
        self._variants: defaultdict[tuple[Any, ...], list[Variant]] = defaultdict(list)
        self._specialisations: dict[tuple[Any, ...], Specialisation] = {}
        self._only: Run | None = None  # What all calls run, if no size or offset varies and no weight is trained.
        self.further: Sequence[Sequence[Any]] = ()  # other arguments, on which a tolerance is checked too
        self._warned: set[str] = set()
        self._awaited: list[_Awaited] = []
        self._compiling = Lock()

    def __call__(self, *args: Any) -> Sequence[Any]:
        if self._only and not (self._weights and frozen.training_seen):
            return self._only(args)
        return self.specialise(args).run(args)

    def specialise(self, args: Sequence[Any]) -> "Specialisation":
        """The steps for the sizes of `args`, compiled now if need be."""
        if self._awaited:
            self._collect()
        values = self._symbols.values(args)
        # If one weight is trained, its neighbours may change unseen, as BatchNorm's statistics do.
        thawed = bool(self._weights) and frozen.any_trained(args[n] for n in self._weights)
        offsets = tuple(map(_offset, args)) if self.uses_as_strided else ()
        key = thawed, offsets, values and repr(values)  # As text, -0.0 is not 0.0 and NaN is itself.
        if sized := self._specialisations.get(key):
            return sized
        # Lowering traces decompositions, which a mode of the caller's or of AOTAutograd's would break.
        with self._compiling.current, _disable_current_modes(), torch._C.DisableTorchFunction():
            variants = self._variants[thawed, offsets]
            found = next((each for each in variants if each.serves(values)), None)
            describe = Describer(self._symbols.at(values))
            variant = found or self._new_variant(args, values, describe, () if thawed else self._weights, variants)
            if not found:
                variants.append(variant)
            if len(self._specialisations) >= _REMEMBERED_SIZES:
                del self._specialisations[next(iter(self._specialisations))]
            self._specialisations[key] = sized = Specialisation(self._module.graph, variant, values, describe)
            if not any(key) and not self._awaited:
                self._only = sized.run
            if not found and logger.isEnabledFor(logging.INFO) and all(x.current is not variant for x in self._awaited):
                logger.info("%s", sized.explain())
        return sized

    @without_full_collection()
    def _new_variant(
        self,
        args: Sequence[Any],
        values: Sequence[Any],
        describe: Describer,
        weights: Collection[int],
        variants: list[Variant],
    ) -> Variant:
        # A tensor made in inference mode has no version counter, so a change to it would go unseen.
        weights = [n for n in weights if isinstance(args[n], torch.Tensor) and not args[n].is_inference()]
        options, excluded = self._options, dict[fx.Node, Fallback]()
        build = partial(self._compile, args, values, weights, variants)
        if not ceding.applies(options, args):
            return build(options, excluded)
        seconds = ceding.BUDGET_SHARE * options.budget
        variant = build(replace(options, budget=options.budget - seconds), excluded)
        sized = Specialisation(self._module.graph, variant, values, describe)
        # The memo has the regions that stay as they are, and the others get their first plans.
        return ceding.fastest(sized, args, seconds, lambda ceded: build(replace(options, budget=0), excluded | ceded))

    def _compile(
        self,
        args: Sequence[Any],
        values: Sequence[Any],
        weights: Collection[int],
        variants: list[Variant],
        options: Options,
        excluded: dict[fx.Node, Fallback],
    ) -> Variant:
        """`excluded` has the ops that PyTorch is to run, and gains those that fail to compile."""
        while True:  # The ops of a piece that fails to compile are left to PyTorch in the next round.
            try:
                parts = partition(
                    self._module,
                    args,
                    weights,
                    symbolic=True,
                    in_place=not excluded,
                    excluded=excluded,
                    deciding=not self._options.background,
                )
            except Exception as fault:
                parts = eager_partition(self._module, values, fault)
            if self._options.strict or self._options.background:
                self._report(parts)
            requests = self._requests(parts, args, values, options, not excluded)
            if self._options.background and requests:
                eager = replace(eager_partition(self._module, values, None), values=parts.values, guards=parts.guards)
                jobs = {at: background.submit(*request) for at, request in requests.items()}
                self._awaited.append(_Awaited(parts, jobs, variants, self._variant(eager, {})))
                return self._awaited[-1].current
            compiled, failed = self._build(parts, requests)
            if not failed:
                self._report(parts)
                return self._variant(parts, compiled)
            excluded |= failed

    def _report(self, parts: Partition) -> None:
        for op, step in parts.fallback_ops.items():
            if op not in self._warned:
                report_fallback(step.complaint, self._options, step.node, step.fault)
                self._warned.add(op)

    def _requests(
        self, parts: Partition, args: Sequence[Any], values: Sequence[Any], options: Options, is_whole: bool
    ) -> dict[int, Request]:
        """What to compile for each piece, by the number of its step. The pieces share the budget by their size."""
        pieces = {at: step for at, step in enumerate(parts.steps) if isinstance(step, Piece)}
        nodes = {at: len(walk(piece.graph.outputs)) for at, piece in pieces.items()}
        share = options.budget / max(sum(nodes.values()), 1)
        given = parts.known | dict(zip(self._module.graph.find_nodes(op="placeholder"), args, strict=True))
        # A tolerance bounds the error of the whole graph, which can be measured only if that is a single piece.
        examples = given if is_whole and len(pieces) == 1 and not parts.fallback_ops else {}
        if examples and options.tolerance:
            [piece] = pieces.values()
            options = replace(options, further=tuple(self._arrays(piece, x) for x in self.further))
        return {
            at: request(piece, replace(options, budget=share * nodes[at]), examples, values)
            for at, piece in pieces.items()
        }

    def _arrays(self, piece: Piece, args: Sequence[Any]) -> dict[int, Array]:
        given = dict(zip(self._module.graph.find_nodes(op="placeholder"), args, strict=True))
        own = ((x.position, *piece.inputs[x.position]) for x in piece.graph.inputs if not x.frozen)
        return {at: on_host(given[x], spec.at(self._symbols.values(args))) for at, x, spec in own if x in given}

    def _build(
        self, parts: Partition, requests: Mapping[int, Request]
    ) -> tuple[dict[int, Any], dict[fx.Node, Fallback]]:
        """The pieces that compile, and the steps that must take the place of those which fail."""
        compiled, failed = dict[int, Any](), dict[fx.Node, Fallback]()
        for at, step in enumerate(parts.steps):
            if not isinstance(step, Piece):
                continue
            try:
                graph, options, examples = requests[at]
                compiled[at] = (
                    compile_segments(graph, options)
                    if graph.decided
                    else pipeline.compile_graph(graph, options, examples)
                )
            except Exception as fault:
                if self._options.strict or is_setup_error(fault):
                    raise
                # A piece with no ops of its own only writes to arguments.
                failed |= fallback_steps(step.nodes or list(filter(is_write, self._module.graph.nodes)), fault)
        return compiled, failed

    def _variant(self, parts: Partition, compiled: Mapping[int, CompiledGraph]) -> Variant:
        steps = (
            (SegmentedPiece if step.graph.decided else CompiledPiece)(step, self._options, compiled[at])
            if isinstance(step, Piece)
            else step
            for at, step in enumerate(parts.steps)
        )
        return Variant(parts, tuple(steps))

    def _collect(self) -> None:
        """Take up the plans that the background has made since the last call."""
        with self._compiling.current:
            for awaited in list(self._awaited):
                jobs = awaited.jobs
                # This is read first, so that no later plan is missed. One piece without a plan ends the wait for all.
                failed = any(job.error and not job.compiled for job in jobs.values())
                is_last = failed or all(job.done for job in jobs.values())
                for job in jobs.values():
                    job.ensure_queued()
                    job.budget = 0 if failed else job.budget
                    while job.warnings:
                        warnings.warn(*job.warnings.pop(0), stacklevel=1)
                compiled = {at: job.compiled for at, job in jobs.items() if job.compiled}
                running = [x.compiled for x in awaited.current.steps if isinstance(x, CompiledPiece)]
                is_new = list(map(id, running)) != list(map(id, compiled.values()))
                # Each change packs the weights again, so after the first one it waits for all measured searches.
                if len(compiled) == len(jobs) and is_new and (is_last or not running):
                    at = next(at for at, x in enumerate(awaited.variants) if x is awaited.current)
                    awaited.variants[at] = awaited.current = self._variant(awaited.parts, compiled)
                    self._specialisations.clear()
                    for each in compiled.values() if logger.isEnabledFor(logging.INFO) else ():
                        logger.info("%s", each.explain())
                if is_last:
                    self._awaited.remove(awaited)
                    self._specialisations.clear()  # The next one can then become the only one.
                    _report_errors(list(jobs.values()))


def _report_errors(jobs: Sequence[background.Job]) -> None:
    if fatal := next((job.error for job in jobs if job.error and not job.compiled), None):
        report_fallback("a graph in the background", Options(), fault=fatal)
    elif error := next((job.error for job in jobs if job.error), None):
        warnings.warn(f"Satura failed to tune a graph ({error}), and keeps its first plan", stacklevel=1)


def _offset(arg: Any) -> int:
    return int(arg.storage_offset()) if isinstance(arg, torch.Tensor) and arg.layout is torch.strided else 0
