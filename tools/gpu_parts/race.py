"""The race against cuBLAS and torch.compile. Only a CUDA device has these peers; any other just gives its answers."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from gpu_parts import Case, Row, Setting, Timed, verdict, workloads
from gpu_parts.networks import Network, networks
from satura.runtime.gpu.devices import open_queue

COLUMNS = ("error", "compile, s", "peer", "Satura, us", "peer, us", "speed-up", "in a graph, us", "speed-up there")
TIMES = True
_TURNS, _CALLS = 9, 20


def cases(setting: Setting) -> dict[str, Case]:
    return {name: partial(race, setting, name) for name in _workloads(setting)}


def _workloads(setting: Setting) -> dict[str, workloads.Workload | Network]:
    return networks(setting) | workloads.matmuls(setting) | workloads.fusable(setting) | workloads.decoder(setting)


def verdicts(rows: dict[str, Row]) -> list[str]:
    lines = []
    for peer, goal in (("cuBLAS", 0.9), ("torch.compile", 1.5)):
        if own := [row for row in rows.values() if row.get("peer") == peer]:
            for column, how in (("speed-up", "called from Python"), ("speed-up there", "replayed in CUDA graphs")):
                mean = statistics.geometric_mean(row[column] for row in own)
                lines.append(verdict(f"Geometric mean of {len(own)} against {peer}, {how}", mean, goal))
    if row := rows.get("decoding", {}).get("weights, GB/s"):
        lines.append(verdict("Share of the bus's peak that decoding draws", row / rows["decoding"]["bus, GB/s"], 0.7))
    return lines


@torch.no_grad()
def race(setting: Setting, name: str) -> Timed:
    plain = workloads.matmuls(setting)
    module, inputs = _workloads(setting)[name].make(setting)
    ours, start = workloads.compiled(module, setting, setting.budget if setting.real else 0), time.perf_counter()
    with workloads.explanations() as plans:
        ours(*inputs)
    row: Row = {"compile, s": time.perf_counter() - start if setting.real else None, "plans": plans}
    inputs = [torch.randn_like(x) if x.is_floating_point() else x.flip(-1) for x in inputs]
    row["error"] = workloads.checked_error(ours(*inputs), module, inputs)
    if not setting.on_cuda:
        return row
    rival = "cuBLAS" if name in plain else "torch.compile" if name in workloads.fusable(setting) else "eager"
    peer = torch.compile(module, dynamic=False) if rival == "torch.compile" else module
    with torch.cuda.device(inputs[0].device):
        calls = [_repeated(partial(contender, *inputs)) for contender in (ours, peer)]
        graphs = list(map(_captured, calls))
        profiled = [partial(contender, *inputs) for contender in (ours, peer) if setting.profiles]
        list(map(_kernels, profiled[:1]))  # The profiler takes seconds to start.
        yield
        mine, theirs, my_graph, their_graph = _in_turns([*calls, *graphs])
        row["kernels"] = list(map(_kernels, profiled))
    return row | {
        "peer": rival,
        "weights, GB/s": sum(x.nbytes for x in module.parameters()) / my_graph / 1e3,
        "bus, GB/s": open_queue(setting.device).bus_rate() / 1e9,
        "Satura, us": mine,
        "peer, us": theirs,
        "speed-up": theirs / mine,
        "in a graph, us": my_graph,
        "speed-up there": their_graph / my_graph,
    }


def _kernels(call: Callable[[], object]) -> list[tuple[str, float, float]]:
    """The name, start and end of each kernel of one call, in microseconds, for the JSON file."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    graph.replay()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    on_device = (x for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA)
    return [(x.name[:80], x.time_range.start, x.time_range.end) for x in on_device]


def _repeated(call: Callable[[], object]) -> Callable[[], None]:
    def repeated() -> None:
        for _ in range(_CALLS):
            call()

    return repeated


def _captured(calls: Callable[[], None]) -> Callable[[], None]:
    """The same work without Python's share of it."""
    calls()  # Whatever compiles, tunes or allocates does so before the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        calls()
    return graph.replay


def _in_turns(contenders: list[Callable[[], None]]) -> list[float]:
    """The median microseconds of one call. They alternate, since clocks drift with heat."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(_TURNS):
        for calls, own in zip(contenders, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            calls()
            torch.cuda.synchronize()
            own.append((time.perf_counter() - start) / _CALLS * 1e6)
    return [statistics.median(own) for own in times]
