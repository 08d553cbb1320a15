"""Runs the steps of a graph for `satura.profile`, and tells the recorder their times and their layers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch import fx, nn

from satura.compiler.gpu_kernel_times import gpu_kernel_times
from satura.compiler.recording import EagerRun, Recorder
from satura.frontends.torch.layers import layer_of, op_name
from satura.frontends.torch.steps import Alias, Fallback
from satura.ir.graph.layers import printable
from satura.plan.plan import Place
from satura.torch.piece import CompiledPiece, SegmentedPiece, on_host

T = TypeVar("T")
RANGE = "satura step"  # In PyTorch's profiler, the ops under a range of this name are accounted for.


class Watcher:
    """For one run of a graph."""

    def __init__(self, recorder: Recorder, graph: fx.Graph, sizes: Sequence[int]) -> None:
        self._recorder, self._sizes, self._places = recorder, sizes, _places(recorder)
        self._names = recorder.once((graph, *self._places.items()), partial(_renamed, graph, self._places))

    def step(self, step: CompiledPiece | Alias | Fallback, values: Mapping[fx.Node, Any], call: Callable[[], T]) -> T:
        if isinstance(step, Fallback) and step.why:
            op, layer = op_name(step.node), layer_of(step.node, self._places)
            return eagerly(self._recorder, op, "" if layer == op else layer, step.why, call)
        with torch.profiler.record_function(RANGE):
            if not isinstance(step, CompiledPiece) or isinstance(step, SegmentedPiece):  # Segments record themselves.
                return call()
            summary, plan, on_gpu = step.compiled.summary, step.compiled.plan, partial(_on_gpu, step, values)
            return self._recorder.watch(call, summary, plan, self._sizes, on_gpu, self._names)


def eagerly(recorder: Recorder, op: str, layer: str, why: str, call: Callable[[], T]) -> T:
    with torch.profiler.record_function(RANGE):
        synchronise()
        start = perf_counter()
        result = call()
        synchronise()
        recorder.runs.append(EagerRun(op, printable(layer), printable(why), perf_counter() - start))
    return result


def synchronise() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


def _on_gpu(step: CompiledPiece, values: Mapping[fx.Node, Any]) -> list[float]:
    plan, arrays = step.compiled.plan, [on_host(values[node], step.specs[node]) for node in step.reads]
    memory = {Place("input", at): array for at, array in enumerate(arrays) if at not in plan.inputs}
    return gpu_kernel_times(plan, memory, step.sizes, [arrays[at].ctypes.data for at in plan.inputs])


def _places(recorder: Recorder) -> dict[str, str]:
    """For each variable of the calling frames that holds a module, its path from the outermost module being called.

    After a graph break Dynamo compiles a submodule's `forward` alone, and runs that graph for all its instances.
    """
    frame, held = inspect.currentframe(), list[tuple[str, nn.Module]]()
    while frame and not frame.f_globals.get("__name__", "").startswith("satura.profiling"):
        held += [(name, x) for name, x in frame.f_locals.items() if issubclass(type(x), nn.Module)]
        frame = frame.f_back
    root = next((x for name, x in reversed(held) if name == "self"), None)
    if root is None:
        return {}
    _, paths = recorder.once(id(root), lambda: (root, {id(x): path for path, x in root.named_modules()}))
    return {name: paths[id(x)] for name, x in reversed(held) if id(x) in paths}


def _renamed(graph: fx.Graph, places: Mapping[str, str]) -> dict[str, str]:
    return {printable(layer_of(node)): printable(layer_of(node, places)) for node in graph.nodes}
