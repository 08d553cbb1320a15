"""Where a program's time goes: each kernel, timed in its place, as a share of this machine's roofline.

    python bench/roofline.py MiniLM --budget 60

The two roofs are measured here too, by a loop of multiply-adds and by a sum over main memory.
"""

import argparse
import ctypes
import statistics
import time
from collections import defaultdict
from unittest import mock

import numpy as np
import torch
from workloads import EVERY

from satura.cost.device import host
from satura.pipeline import CompiledGraph
from satura.runtime.executable import Executable
from satura.runtime.launch import Launcher, Step
from satura.runtime.memory import aligned
from satura.runtime.toolchain import build

CALLS = 15
STEPS, CHAINS = 200_000, 12
PIECE, PIECES = 1 << 20, 512  # bytes that a task sums, and how many of them

ROOFS = f"""
#define LANES {host().lanes}
#include "vector.h"
int multiply(void *const *args, char *scratch, int64_t task) {{
    vf32 x = load_f32(args[0]), sums[{CHAINS}];
    UNROLL for (int i = 0; i < {CHAINS}; i++) sums[i] = splat_f32(i);
    for (int step = 0; step < {STEPS}; step++)
        UNROLL for (int i = 0; i < {CHAINS}; i++) sums[i] = fma_f32(x, x, sums[i]);
    UNROLL for (int i = 0; i < {CHAINS}; i++) store_f32((float *)scratch + i * LANES, sums[i]);
    return 0;
}}
int stream(void *const *args, char *scratch, int64_t task) {{
    const float *x = (float *)args[0] + task * {PIECE // 4};
    vf32 sums[4] = {{0}};
    for (int at = 0; at < {PIECE // 16}; at += LANES)
        UNROLL for (int i = 0; i < 4; i++) sums[i] += load_f32(x + i * {PIECE // 16} + at);
    store_f32((float *)scratch, sums[0] + sums[1] + sums[2] + sums[3]);
    return 0;
}}
"""


def seconds(call, *args):
    start = time.perf_counter()
    call(*args)
    return time.perf_counter() - start


def roofs():
    """Operations and bytes in a second, on all cores."""
    library, memory = ctypes.CDLL(str(build(ROOFS))), aligned(PIECE * PIECES)
    memory[...] = 0

    def best(function, tasks):
        step = Step(ctypes.cast(function, ctypes.c_void_p).value, ((0, 0),), tasks)
        launch = Launcher([step], 4096, host().cores)
        return min(seconds(launch, [memory.ctypes.data]) for _ in range(CALLS)) / tasks

    operations = 2 * host().lanes * CHAINS * STEPS
    return operations / best(library.multiply, 16 * host().cores), PIECE / best(library.stream, PIECES)


def timed(executable, addresses):
    """The seconds of each kernel. They run in order, so each finds the caches as it does in a call."""
    held = [np.empty(shape, dtype.numpy) for shape, dtype in executable.plan.outputs]
    bases = [0, *addresses, *(x.ctypes.data for x in held)]
    alone = [Launcher([step], executable.plan.scratch, host().cores) for step in executable.steps]
    calls = [[seconds(launch, bases) for launch in alone] for _ in range(CALLS)]
    return list(map(statistics.median, zip(*calls, strict=True)))


def report(executable, summary, addresses, shown):
    plan, (peak, bandwidth) = executable.plan, roofs()
    kernels = defaultdict(list)
    for call, took in zip(plan.calls, timed(executable, addresses), strict=True):
        region = summary.sources.index(plan.libraries[call.library].source)
        kernels[region, int(call.name.removeprefix("kernel"))].append(took)
    print(f"roofs: {peak / 1e9:.0f} Gop/s and {bandwidth / 1e9:.1f} GB/s")
    print("| region, kernel | axes | runs | ms | predicted | Gop/s | GB/s | of the roofline |")
    print("|" + " --- |" * 8)
    least = 0
    for rank, ((region, number), times) in enumerate(sorted(kernels.items(), key=lambda pair: -sum(pair[1]))):
        account, each = summary.accounts[region], statistics.mean(times)
        kernel = account.kernels[number]
        # What stays in cache can pass the roof of main memory.
        bound = min(each, max(kernel.operations / peak, kernel.far_bytes / bandwidth))
        least += bound * len(times)
        if rank < shown:
            axes = " x ".join(str(size) for _, size in account.axes)
            took = f"{1e3 * sum(times):.3f} | {1e3 * kernel.predicted * len(times):.3f}"
            rates = f"{kernel.operations / each / 1e9:.0f} | {kernel.far_bytes / each / 1e9:.1f}"
            print(f"| {region + 1}, {number} | {axes} | {len(times)} | {took} | {rates} | {bound / each:.0%} |")
    total = sum(map(sum, kernels.values()))
    print(f"all {len(plan.calls)} kernels: {1e3 * total:.3f} ms, {least / total:.0%} of the roofline")


def compiled(module, inputs, options):
    """The module as one graph: its executable, its summary, and the addresses of its inputs."""
    fast = torch.compile(module.eval(), backend="satura", fullgraph=True, options={"freeze": True, **options})
    with mock.patch.object(CompiledGraph, "bind", autospec=True, side_effect=CompiledGraph.bind) as bind:
        fast(*inputs)
    with mock.patch.object(Executable, "run", autospec=True, side_effect=Executable.run) as run:
        fast(*inputs)
    executable, addresses, _ = run.call_args.args
    return executable, bind.call_args.args[0].summary, addresses


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("word", help="profile the programs of `make bench` whose names hold this")
    parser.add_argument("--budget", type=float, default=10)
    parser.add_argument("--tolerance", type=float, default=0)
    parser.add_argument("--rows", type=int, default=12, help="how many of the longest kernels to list")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for name in (x for x in EVERY if args.word in x):
        print(name)
        module, inputs = EVERY[name]()
        torch.compiler.reset()
        report(*compiled(module, inputs, {"budget": args.budget, "tolerance": args.tolerance}), args.rows)


if __name__ == "__main__":
    main()
