"""Runs a model in parts: ONNX Runtime has the nodes that Satura cannot compile, and Satura has those between them."""

import contextlib
import inspect
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from satura.compiler import saved
from satura.errors import FileFormatError, UnsupportedError
from satura.frontends.onnx import definitions
from satura.frontends.onnx.blockers import BlockedError, Blockers, listed
from satura.frontends.onnx.lowering import Feeds
from satura.frontends.onnx.model import InputType, Model, reads_of
from satura.ir.dag import postorder
from satura.onnx import original
from satura.onnx.planned import PlannedModel
from satura.options import Options
from satura.runtime.locks import Lock
from satura.runtime.segmented import Generator

_OF_SHAPES = ("Shape", "Size")
_DRAWING = ("Random", "Bernoulli", "Multinomial", "Dropout")


class DividedModel:
    """A part is compiled at its first call, since only then are the types of its inputs known."""

    def __init__(self, model: Model, blockers: Blockers, options: Options, generator: Generator) -> None:
        self._model, self._options, self._generator, self._lock = model, options, generator, Lock()
        self._blockers: Blockers = {}
        self._cede(blockers)
        _warn(f"ONNX Runtime runs what Satura cannot compile, which is {listed(blockers)}")

    def prepare(self, feeds: Feeds | None) -> None:
        if feeds is not None:
            self.run(feeds)

    def run(self, feeds: Feeds) -> tuple[Any, ...]:
        values: dict[str, Any] = dict(feeds)
        for part in self._parts:
            try:
                values |= part.run(values, self._options, self._generator)
            except BlockedError as error:  # The true types of what ONNX Runtime gives can show further blockers.
                self._cede({part.positions[at]: found for at, found in error.blockers.items()})
                return self.run(feeds)
        made = {name for part in self._parts for name in part.outputs}
        found = {**self._model.weights, **values}
        return tuple(found[name] if name in made else _copied(found[name]) for name in self._model.outputs)

    def explain(self) -> str:
        texts = (f"part {at} of {len(self._parts)}: {x.explain()}" for at, x in enumerate(self._parts, 1))
        return "\n\n".join([f"ONNX Runtime runs {listed(self._blockers)}", *texts])

    def save(self, _: saved.Path) -> None:
        raise UnsupportedError(f"the model cannot be saved, because ONNX Runtime runs {listed(self._blockers)}")

    def _cede(self, more: Blockers) -> None:
        with self._lock.current:
            blockers = {**self._blockers, **more}
            if why := _why_no_fallback(self._model, blockers, self._options):
                raise BlockedError(blockers, why) from None
            self._blockers, self._parts = blockers, _divided(self._model, blockers)


def _warn(text: str) -> None:
    """At the user's own line."""
    own = Path(__file__).parents[1], Path(contextlib.__file__)
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(inspect.currentframe()))
    warnings.warn(
        text, stacklevel=next((at for at, x in enumerate(files, 1) if not any(map(x.is_relative_to, own))), 1)
    )


def _copied(value: Any) -> Any:
    return [x.copy() for x in value] if isinstance(value, tuple) else None if value is None else value.copy()


def _why_no_fallback(model: Model, blockers: Blockers, options: Options) -> str:
    if not original.is_installed():
        return "With the package onnxruntime installed, and without `strict`, ONNX Runtime would be given those."
    if options.strict:
        return "Without `strict`, ONNX Runtime would be given those."
    opsets, lacking = definitions.opsets_of(model.proto), set()
    for node, own in (x for at in blockers for x in definitions.reached(model, model.proto.graph.node[at], opsets)):
        domain = definitions.domain_of(node.domain)
        if original.known_ops().get((domain, node.op_type), np.inf) > own.get(domain, 0):
            lacking.add(definitions.op_of(node))
    return f"ONNX Runtime lacks {', '.join(sorted(lacking))} too." if lacking else ""


def _divided(model: Model, blockers: Blockers) -> list["_Part"]:
    """Each node goes into the earliest part that can have it. Satura's parts have even numbers."""
    nodes, opsets = model.proto.graph.node, definitions.opsets_of(model.proto)
    reads = list(map(reads_of, nodes))
    makers: dict[str, int] = {}
    stages: list[int] = []
    # Constants and arithmetic on shapes are repeated in each part that needs them, where they are then not data.
    repeated: set[int] = set()
    for at, node in enumerate(nodes):
        for name in (
            name for name in reads[at] if not (name in makers or name in model.inputs or name in model.weights)
        ):
            raise FileFormatError(f"{node.op_type}: nothing defines {name!r} before it is read")
        stage = max((stages[makers[name]] for name in reads[at] if name in makers), default=0)
        is_fixed = all(makers.get(name) in repeated or name in model.weights for name in reads[at])
        draws = any(x.op_type.startswith(_DRAWING) for x, _ in definitions.reached(model, node, opsets))
        if at not in blockers and not draws and (is_fixed or node.op_type in _OF_SHAPES):
            repeated.add(at)
        stages.append(stage if at in repeated else stage + (stage % 2 != (at in blockers)))
        makers |= dict.fromkeys(filter(None, node.output), at)
    for name in (
        name for name in model.outputs if not (name in makers or name in model.inputs or name in model.weights)
    ):
        raise FileFormatError(f"nothing defines {name!r} before it is read")
    parts, wanted = [], dict.fromkeys(name for name in model.outputs if name in makers)
    for stage in reversed(range(max(stages) + 2)):
        outputs = [
            name
            for name in wanted
            if stages[makers[name]] + (makers[name] in repeated) * (stages[makers[name]] % 2) == stage
        ]

        def within(at: int, stage: int = stage) -> list[int]:
            found = (makers[name] for name in reads[at] if name in makers)
            return [x for x in found if x in repeated or stages[x] == stage]

        if positions := sorted(postorder(map(makers.__getitem__, outputs), within)):
            own = {name for at in positions for name in nodes[at].output}
            inputs = list(dict.fromkeys(name for at in positions for name in reads[at] if name not in own))
            wanted |= dict.fromkeys(name for name in inputs if name in makers)
            parts.append(_Part(model, positions, inputs, outputs, is_ceded=bool(stage % 2)))
    return parts[::-1]


class _Part:
    """Some of a model's nodes, as a model of their own. A dim of an input is open once it has been seen to change."""

    def __init__(
        self, model: Model, positions: Sequence[int], inputs: Sequence[str], outputs: Sequence[str], is_ceded: bool
    ) -> None:
        self.positions, self.outputs = positions, outputs
        self._whole, self._inputs, self._is_ceded = model, inputs, is_ceded
        self._made: tuple[Mapping[str, InputType], Any] | None = None  # the types that it is made for, and what runs it

    def run(self, values: Mapping[str, Any], options: Options, generator: Generator) -> dict[str, Any]:
        feeds = {name: _fed(values[name]) for name in self._inputs if name in values}
        known, runner = self._made or ({}, None)
        types = {name: self._type_of(x, known.get(name)) for name, x in feeds.items()}
        if runner is None or types != known:
            model = self._model(types)
            share = len(self.positions) / len(self._whole.proto.graph.node)
            # A tolerance bounds the error of the whole model, which no part can measure.
            own = replace(options, budget=options.budget * share, tolerance=0)
            runner = original.session_of(model) if self._is_ceded else PlannedModel(model, own, generator)
            self._made = types, runner
        return dict(
            zip(self.outputs, runner.run(feeds) if isinstance(runner, PlannedModel) else runner(feeds), strict=True)
        )

    def explain(self) -> str:
        if self._is_ceded:
            return f"{len(self.positions)} nodes in ONNX Runtime"
        return f"compiled\n{self._made[1].explain()}" if self._made and self._made[1].last else "not compiled yet"

    def _type_of(self, value: Any, known: InputType | None) -> InputType:
        if not isinstance(value, np.ndarray):
            dtype = value[0].dtype if value else known.dtype if known else np.dtype(np.float32)
            return InputType(dtype, None, sequence=value is not None, optional=value is None)
        if self._is_ceded or (known and (known.shape is None or len(known.shape) != value.ndim)):
            return InputType(value.dtype, None)
        before = known.shape if known and known.shape else value.shape
        return InputType(value.dtype, tuple(x if x == y else "" for x, y in zip(before, value.shape, strict=True)))

    def _model(self, types: Mapping[str, InputType]) -> Model:
        whole, helper = self._whole, onnx.helper
        graph = onnx.GraphProto(node=[whole.proto.graph.node[at] for at in self.positions])
        graph.output.extend(map(helper.make_empty_tensor_value_info, self.outputs))
        for name, x in types.items():
            kind = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), None)
            kind = helper.make_sequence_type_proto(kind) if x.sequence else kind
            graph.input.append(
                helper.make_value_info(name, helper.make_optional_type_proto(kind) if x.optional else kind)
            )
        proto = onnx.ModelProto(graph=graph, opset_import=whole.proto.opset_import, functions=whole.proto.functions)
        proto.ir_version = max(
            whole.proto.ir_version, onnx.IR_VERSION_2019_1_22
        )  # From there, weights need be no inputs.
        weights = {name: whole.weights[name] for name in self._inputs if name not in types}
        return replace(whole, proto=proto, weights=weights, inputs=types)


def _fed(value: Any) -> Any:
    return (
        tuple(map(_fed, value))
        if isinstance(value, list | tuple)
        else None
        if value is None
        else np.require(value, None, ("C", "A"))
    )
