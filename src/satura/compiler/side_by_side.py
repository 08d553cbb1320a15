"""Compiles the segments of a program on all cores. Much of one graph's compilation is Python, and uses only one."""

import pickle
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from satura.compiler import pipeline
from satura.compiler.pipeline import CompiledGraph
from satura.compiler.predefined import any_registered
from satura.ir.graph.nodes import Graph, walk
from satura.options import Options
from satura.search.measured.worker import Worker, WorkerError
from satura.targets.host import host

_TIMED_SHARE = 0.75  # The largest segments, which make up this much of the work, have the whole budget.
_DOUBT = 4  # A segment is searched as if it had this many times its share, since the sizes that data gives are guesses.
_LEAST_NODES = 500  # Less than this would be compiled before a worker had started.
_MOST_WORKERS = 3  # Each starts searchers and C compilers of its own.


def compile_all(shares: Mapping[Graph, float], options: Options) -> dict[Graph, CompiledGraph]:
    """`shares` has each graph's part of a call's work. This process takes the graphs from the largest down, and workers
    take those that get no budget, since they time nothing."""
    order, timed, covered = sorted(shares, key=lambda x: -shares[x]), list[Graph](), 0.0
    for graph in order:
        timed += [graph] if covered < _TIMED_SHARE and shares[graph] else []
        covered += shares[graph]
    budgets = {x: options.budget * shares[x] / sum(shares[y] for y in timed) for x in timed}
    nodes = {x: walk(x.outputs) for x in order[max(len(timed), 1) :]}
    is_shared = (
        options.device in (None, "cpu") and not any_registered() and sum(map(len, nodes.values())) > _LEAST_NODES
    )
    count, workers = min(host().cores - 1, _MOST_WORKERS) * is_shared, dict[int, Worker]()

    def arguments(graph: Graph) -> tuple[Graph, Options, None, float]:
        return graph, replace(options, budget=budgets.get(graph, 0)), None, min(1, _DOUBT * shares[graph])

    def in_worker(graph: Graph) -> CompiledGraph | None:
        worker = workers.setdefault(threading.get_ident(), Worker(_Compiler))
        try:
            worker.call("begin", timeout=None)
            # With the nodes listed first, leaves before their users, pickling a deep graph needs no deep recursion.
            found: CompiledGraph = worker.call("compile", pickle.dumps((nodes[graph], arguments(graph))), timeout=None)
        except (WorkerError, OSError):
            return None  # Compiling it again in this process raises the error itself.
        return found

    threads, compiled = ThreadPoolExecutor(max(count, 1)), {}
    try:
        given = {x: threads.submit(in_worker, x) for x in sorted(nodes, key=lambda x: -len(nodes[x])) if count}
        for graph in [*(x for x in order if x not in given), *reversed(given)]:
            found = given[graph].result() if graph in given and not given[graph].cancel() else None
            compiled[graph] = found or pipeline.compile_graph(*arguments(graph))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(workers.values()):
            worker.interrupt()
        threads.shutdown()
        for worker in workers.values():
            worker.close()
    return compiled


class _Compiler:
    """What a worker runs."""

    def compile(self, request: bytes) -> CompiledGraph:
        return pipeline.compile_graph(*pickle.loads(request)[1])
