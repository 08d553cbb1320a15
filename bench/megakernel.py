"""Programs of many small dependent kernels, as a megakernel and with a barrier after each of the same kernels.

    python bench/megakernel.py [PROGRAM ...] [--workers 16 64]

The two take turns on this machine's cores. Each column of `--workers` is not measured: it is what the schedule's
simulation predicts, for kernels that the cost model has chosen for that many cores.
"""

import argparse
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np

from satura import Tensor
from satura.compiler import pipeline
from satura.frontends.tensor.tensor import node_of
from satura.frontends.tensor.tracing import tracing
from satura.ir.graph.nodes import Graph
from satura.ir.graph.specialise import hints
from satura.ir.sizes import guarding, hint, symbol
from satura.options import Options
from satura.runtime.cpu import executable
from satura.search.graph import launch_mode
from satura.search.measured.timing import median_time, time_in_turns
from satura.targets.host import host

NUMBERS = np.random.default_rng(0)


def weight(rows, columns):
    return Tensor(NUMBERS.standard_normal((rows, columns), np.float32) / np.float32(rows**0.5))


def residual(x):
    width = x.shape[-1]
    for _ in range(24):
        x = x + (x.layer_norm() @ weight(width, 2 * width)).tanh() @ weight(2 * width, width)
    return x


def encoder(x):
    length, width = x.shape
    for _ in range(8):
        normal = x.layer_norm()
        q, k, v = ((normal @ weight(width, width)).reshape(length, 4, -1).permute(1, 0, 2) for _ in range(3))
        seen = (q @ k.permute(0, 2, 1) / 4).softmax(-1) @ v
        x = x + seen.permute(1, 0, 2).reshape(length, width) @ weight(width, width)
        x = x + (x.layer_norm() @ weight(width, 2 * width)).relu() @ weight(2 * width, width)
    return x


def scans(x):
    """Each column is a chain of its own, which only boxes show."""
    for _ in range(40):
        x = (x.cumsum(0) / 8).tanh()
    return x


def recurrent(x):
    """Every kernel needs all of the one before it, so there is no wait to save."""
    matrix = weight(x.shape[-1], x.shape[-1])
    for _ in range(60):
        x = (x @ matrix).tanh()
    return x


PROGRAMS = {
    "residual": (residual, (24, 32)),
    "wider": (residual, (64, 48)),
    "symbolic": (residual, (symbol(0, 24), 32)),
    "encoder": (encoder, (32, 64)),
    "scans": (scans, (4, 512)),
    "recurrent": (recurrent, (1, 128)),
}


def forecast(graph, device):
    """The plan with barriers, the megakernel, and the prediction."""
    patch = mock.patch.object
    with (
        patch(pipeline, "describe", lambda _: device),
        patch(launch_mode, "forecast", wraps=launch_mode.forecast) as seen,
    ):
        pipeline.compile_graph(graph, Options(budget=0))
    fused, timeline = launch_mode.forecast(apart := seen.call_args.args[0], device)
    return apart, replace(fused, megakernel=True), timeline


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--workers", nargs="*", type=int, default=[16, 64])
    given = parser.parse_args()

    heads = ["program", "kernels", "waits", "barriers, µs", "megakernel, µs", "gain", "predicted"]
    heads += [f"predicted for {count}" for count in given.workers]
    print(f"{host().cores} cores of {host().name}\n\n| {' | '.join(heads)} |\n{'| --- ' * len(heads)}|")
    for name in given.programs:
        function, shape = PROGRAMS[name]
        x = NUMBERS.standard_normal(tuple(map(hint, shape)), np.float32)
        with guarding() as guards, tracing([x], True, [shape]) as traced:
            output = node_of(function(Tensor(traced.inputs[0])))
        graph = Graph(tuple(traced.inputs), (output,), tuple(guards))
        *plans, timeline = forecast(graph, host())
        bound = [executable.bind(plan, dict(enumerate(traced.captured, 1)), host().cores) for plan in plans]
        calls = [partial(each.run, [x.ctypes.data], hints(graph)) for each in bound]
        np.testing.assert_array_equal(*(call() for call in calls))
        apart, fused = time_in_turns([partial(median_time, call, 0.02) for call in calls], 25)
        timelines = [timeline, *(forecast(graph, replace(host(), cores=count))[2] for count in given.workers)]
        gains = [apart / fused, *(each.predicted[0] / each.predicted[1] for each in timelines)]
        cells = [name, len(bound[0].steps), timeline.waits, f"{apart * 1e6:.0f}", f"{fused * 1e6:.0f}"]
        print("|", " | ".join([*map(str, cells), *(f"{gain:.2f}x" for gain in gains)]), "|", flush=True)


if __name__ == "__main__":
    main()
