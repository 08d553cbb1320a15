"""Compiles a published model when `loading` finds none cached: it traces, lowers, encodes the weights and searches."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from satura.compiler.pipeline import compile_graph
from satura.errors import UnsupportedError
from satura.ir.graph.nodes import Graph, Input, Node
from satura.ir.graph.specialise import all_guards
from satura.ir.sizes import at_most
from satura.llm import calibration, products, published, tracing, weights
from satura.llm.compiled import BLOCK, Phase, Task
from satura.llm.formats import Encoded, Part, Stored
from satura.llm.graphs import Graphs, Lowered
from satura.llm.sources import Source
from satura.llm.text import Language
from satura.options import Options
from satura.runtime.cpu.launch import build_driver
from satura.runtime.gpu.devices import describe


class Builder:
    """It traces the model once, with stand-ins for the weights, and lowers each task's graph from that."""

    def __init__(self, source: Source, language: Language) -> None:
        self._source, self._language, self._context = source, language, language.context
        self._lowered: dict[Task, Lowered] = {}

    def encoded(self, format: str, task: Task) -> Encoded:
        """The weights. Any task shows how they are used."""
        found, model = published.load_weights(self._source, self._config)
        observe = partial(calibration.moments, model, self._language) if model else None
        return weights.encoded(found, self._lower(task), format, observe)

    def phase(self, task: Task, table: Mapping[str, Stored], options: Options) -> Phase:
        graph, parts, constants = self.graph(task, table, options)
        compiled = compile_graph(graph, options)
        drivers = tuple(build_driver(openmp) or b"" for openmp in (True, False)) if options.device == "cpu" else ()
        spans = {at: (part.start, part.end) for at, part in parts.items()}
        return Phase(compiled.plan, self._graphs.kept, spans, constants, compiled.explain(), drivers)

    def graph(
        self, task: Task, table: Mapping[str, Stored], options: Options
    ) -> tuple[Graph, dict[int, Part], dict[int, bytes]]:
        """A task's graph on the stored weights, and what its further inputs are, by position."""
        (graph, named), device = self._lower(task), describe(options.device or "cpu")
        inputs, parts, constants = list(graph.inputs), dict[Part, Input](), dict[int, bytes]()
        new: dict[Node, Node | products.Matrix] = {}
        for old, name in named.items():
            if (stored := table.get(name)) is None:
                constants[len(inputs)] = self._graphs.value(name).tobytes()
                inputs.append(Input(len(inputs), old.shape, old.dtype, True))
                new[old] = inputs[-1]
                continue
            for part in (part for part in stored.parts if part not in parts):
                # A CPU's plan would pack a frozen matrix again, in a copy that the other plans could not share.
                parts[part] = Input(len(inputs), part.shape, part.dtype, bool(device.gpu) or not stored.rows)
                inputs.append(parts[part])
            own = [parts[part] for part in stored.parts]
            new[old] = products.Matrix(stored, own) if stored.rows else own[0]
        outputs = products.with_matrices(graph.outputs, new, None if device.gpu else device.dots)
        graph = replace(graph, inputs=tuple(inputs), outputs=tuple(outputs))
        return graph, {x.position: part for part, x in parts.items()}, constants

    @cached_property
    def _config(self) -> Any:
        return published.load_config(self._source)

    @cached_property
    def _graphs(self) -> Graphs:
        try:
            model = published.skeleton(self._source, self._config)
            return Graphs(tracing.export(model, -(-self._context // BLOCK) * BLOCK), self._context)
        except UnsupportedError as error:
            raise published.unsupported(self._source, self._config, error) from error

    def _lower(self, task: Task) -> Lowered:
        if task not in self._lowered:
            graphs = self._graphs
            try:
                lowered = graphs.lowered(task)
                if unproved := [guard for guard in all_guards(lowered.graph) if not at_most(0, guard)]:
                    raise UnsupportedError(f"its step holds only for sizes at which {unproved[0]} >= 0")
            except UnsupportedError as error:
                raise published.unsupported(self._source, self._config, error) from error
            self._lowered[task] = lowered
        return self._lowered[task]
