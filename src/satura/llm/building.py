"""Compiles a published model when `loading` finds none cached: it traces, lowers, quantises, searches and packs."""

from dataclasses import replace

from satura.compiler.pipeline import compile_graph
from satura.composite import quantised
from satura.errors import UnsupportedError
from satura.ir.dtypes import Array
from satura.ir.graph.nodes import Graph
from satura.ir.graph.specialise import all_guards
from satura.ir.sizes import evaluate
from satura.llm import published, tracing
from satura.llm.compiled import Compiled, Contents, Phase, pooled
from satura.llm.graphs import Graphs
from satura.llm.sources import Source
from satura.llm.text import Language
from satura.options import Options
from satura.plan.plan import Place, Plan
from satura.runtime.binding import host_memory
from satura.runtime.cpu.launch import build_driver

_STEP_SHARE = 0.75  # of the budget. Most of a generation's time goes to its steps.


def build(source: Source, language: Language, format: str, sizes: tuple[int, int] | None, options: Options) -> Compiled:
    """With `sizes`, the plans serve a prompt and a cache of just those lengths."""
    model = published.load_model(source)
    try:
        graphs = Graphs(tracing.export(model, language.context), language.context)
        length, capacity = sizes or (None, None)
        step, prompt = graphs.step(capacity), graphs.prompt(length)
        for guard in (*all_guards(step), *all_guards(prompt)):
            if any(evaluate(guard, [size, 0]) < 0 for size in range(1, language.context + 1)):
                raise UnsupportedError(f"its step holds only for lengths s0 at which {guard} >= 0")
    except UnsupportedError as error:
        raise published.unsupported(source, model.config, error) from error
    encoded = quantised.encode_weights(step, graphs.weights, format)
    bound = [
        _bound(*quantised.with_encoded(graph, graphs.weights, encoded), replace(options, budget=options.budget * share))
        for graph, share in ((step, _STEP_SHARE), (prompt, 1 - _STEP_SHARE))
    ]
    weights, places = pooled(*(memory for _, memory, _ in bound))
    of_step, of_prompt = (Phase(plan, at, text) for (plan, _, text), at in zip(bound, places, strict=True))
    drivers = tuple(build_driver(openmp) or b"" for openmp in (True, False)) if options.device == "cpu" else ()
    return Compiled(Contents(tuple(graphs.entries), sizes, of_prompt, of_step, drivers), weights)


def _bound(graph: Graph, weights: dict[int, Array], options: Options) -> tuple[Plan, dict[Place, Array], str]:
    compiled = compile_graph(graph, options)
    runnable = compiled.bind(weights)
    return runnable.plan, host_memory(runnable), compiled.explain()
