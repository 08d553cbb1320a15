"""Where a program's time goes: each kernel, timed in its place, as a share of this machine's roofline.

    python bench/roofline.py MiniLM --budget 60

The roofs are measured first: the rate of multiply-adds, and that of reading as many bytes as each kernel touches.
"""

import argparse
import functools
import statistics
from collections import defaultdict
from unittest import mock

import numpy as np
import torch
from roofs import MOST_BYTES, Shares, bytes_per_second, operations_per_second, seconds
from workloads import EVERY

from satura.compiler.pipeline import CompiledGraph
from satura.runtime.cpu.executable import CpuExecutable
from satura.runtime.cpu.launch import Launcher
from satura.targets.host import host

CALLS = 15


def timed(executable, addresses):
    """The seconds of each kernel. They run in order, so each finds the caches as it does in a call."""
    held = [np.empty(shape, dtype.numpy) for shape, dtype in executable.plan.outputs]
    bases = [0, *addresses, *(x.ctypes.data for x in held)]
    alone = [Launcher([step], executable.plan.scratch, host().cores) for step in executable.steps]
    calls = [[seconds(launch, bases) for launch in alone] for _ in range(CALLS)]
    return list(map(statistics.median, zip(*calls, strict=True)))


def print_shares(executable, summary, addresses, shown, shares):
    plan, peak, bandwidth = executable.plan, operations_per_second(), functools.cache(bytes_per_second)
    kernels = defaultdict(list)
    for call, took in zip(plan.calls, timed(executable, addresses), strict=True):
        region = summary.sources.index(plan.libraries[call.library].source)
        kernels[region, int(call.name.removeprefix("kernel"))].append(took)
    print(f"roofs: {peak / 1e9:.0f} Gop/s and {bandwidth(MOST_BYTES) / 1e9:.1f} GB/s from main memory")
    print("| region, kernel | axes | runs | ms | predicted | Gop/s | GB/s | of the roofline |")
    print("|" + " --- |" * 8)
    least = 0
    for rank, ((region, number), times) in enumerate(sorted(kernels.items(), key=lambda pair: -sum(pair[1]))):
        report, each = summary.reports[region], statistics.mean(times)
        kernel = report.kernels[number]
        # A kernel's bytes may be in a cache, so their roof is the rate at which a block of that size can be read.
        bound = max(kernel.operations / peak, kernel.far_bytes / bandwidth(kernel.far_bytes))
        share = shares.text(f"region {region + 1}, kernel {number}", bound / each)
        least += bound * len(times)
        if rank < shown:
            axes = " x ".join(str(size) for _, size in report.axes)
            took = f"{1e3 * sum(times):.3f} | {1e3 * kernel.predicted * len(times):.3f}"
            rates = f"{kernel.operations / each / 1e9:.0f} | {kernel.far_bytes / each / 1e9:.1f}"
            print(f"| {region + 1}, {number} | {axes} | {len(times)} | {took} | {rates} | {share} |")
    total = sum(map(sum, kernels.values()))
    share = shares.text("all kernels", least / total)
    print(f"all {len(plan.calls)} kernels: {1e3 * total:.3f} ms, {share} of the roofline")


def compiled(module, inputs, options):
    """The module as one graph: its executable, its summary, and the addresses of its inputs."""
    fast = torch.compile(module.eval(), backend="satura", fullgraph=True, options={"freeze": True, **options})
    with (
        mock.patch.object(CompiledGraph, "bind", autospec=True, side_effect=CompiledGraph.bind) as bind,
        mock.patch.object(CpuExecutable, "__init__", autospec=True, side_effect=CpuExecutable.__init__) as made,
    ):
        fast(*inputs)
    with mock.patch.object(Launcher, "__call__", autospec=True, side_effect=Launcher.__call__) as launch:
        fast(*inputs)
    launcher, bases = launch.call_args.args
    executable = next(call.args[0] for call in made.call_args_list if call.args[0].launcher is launcher)
    return executable, bind.call_args.args[0].summary, bases[1 : 1 + len(executable.plan.inputs)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("word", help="profile the programs of `make bench` whose names hold this")
    parser.add_argument("--budget", type=float, default=10)
    parser.add_argument("--tolerance", type=float, default=0)
    parser.add_argument("--rows", type=int, default=12, help="how many of the longest kernels to list")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    shares = Shares()
    for name in (x for x in EVERY if args.word in x):
        print(name)
        module, inputs = EVERY[name]()
        torch.compiler.reset()
        print_shares(*compiled(module, inputs, {"budget": args.budget, "tolerance": args.tolerance}), args.rows, shares)
    shares.check()


if __name__ == "__main__":
    main()
