"""A fixture that puts the NumPy reference in the compiler's place, for quick tests of what lies around a plan."""

import ctypes
from math import prod
from types import SimpleNamespace

import numpy as np
import pytest

from satura.compiler import pipeline, segmented
from satura.ir.graph.reference import evaluate
from satura.ir.graph.specialise import all_guards, specialised, symbols
from satura.ir.graph.verify import verify
from satura.plan.plan import why_unserved


def _at(address, x):
    memory = ctypes.string_at(address, prod(x.shape) * x.dtype.itemsize)
    return np.frombuffer(memory, x.dtype.numpy).reshape(x.shape)


def _bound(plan, frozen, *_):
    def run(addresses, sizes=()):
        assert not why_unserved(plan, sizes)
        graph, given = specialised(plan.graph, sizes), iter(addresses)
        arrays = [frozen[x.position] if x.frozen else _at(next(given), x) for x in graph.inputs]
        return [np.array(x, order="C") for x in evaluate(graph, arrays)]

    def run_into(addresses, outputs, sizes=()):
        for address, x in zip(outputs, run(addresses, sizes), strict=True):
            ctypes.memmove(address, x.ctypes.data, x.nbytes)

    return SimpleNamespace(plan=plan, run=run, run_into=run_into)


@pytest.fixture
def interpreting(monkeypatch):
    """Gives the graphs that would have been compiled."""
    graphs = []

    def compile_graph(graph, *_):
        verify(graph)
        graphs.append(graph)
        plan = SimpleNamespace(graph=graph, symbols=symbols(graph), guards=all_guards(graph))
        return SimpleNamespace(plan=plan, summary=summary, bind=lambda frozen: _bound(plan, frozen))

    summary = SimpleNamespace(device=SimpleNamespace(cores=1))
    monkeypatch.setattr(pipeline, "compile_graph", compile_graph)
    monkeypatch.setattr(segmented, "bind", _bound)
    monkeypatch.setattr(segmented, "joined", lambda _: summary)
    return graphs
