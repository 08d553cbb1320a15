"""`make bench`: Satura beside eager PyTorch, Inductor, ONNX Runtime and OpenVINO, in float32 on all cores.

Each contender has a process of its own, which is stopped while another is timed, since idle thread pools spin.
It prints the table of docs/performance.md and draws the README's chart.
"""

import argparse
import copy
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
sys.modules["openvino_telemetry"] = None

import torch  # noqa: E402
from workloads import EVERY, GROUPS  # noqa: E402

from satura.search.measured.timing import median_time, time_in_turns  # noqa: E402
from satura.targets.host import host  # noqa: E402

PEERS = ("eager", "Inductor", "ONNX Runtime", "OpenVINO")
TURNS, TURN_SECONDS = 7, 0.1
ACCURACY = 1e-4  # of the norm of eager's result in float64

prepared = []  # in a contender's process: the one function that it times


def exported(module, inputs):
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(module, inputs, Path(folder, "model.onnx"), dynamo=True, verbose=False, external_data=False)
        return Path(folder, "model.onnx").read_bytes()


def runner(contender, module, inputs, options):
    arrays = [x.numpy() for x in inputs]
    match contender:
        case "ONNX Runtime":
            import onnxruntime

            settings = onnxruntime.SessionOptions()
            settings.intra_op_num_threads = host().cores
            session = onnxruntime.InferenceSession(exported(module, inputs), settings)
            named = dict(zip((x.name for x in session.get_inputs()), arrays, strict=True))
            return lambda: session.run(None, named)[0]
        case "OpenVINO":
            import openvino

            core, settings = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": host().cores}
            request = core.compile_model(
                core.read_model(exported(module, inputs)), "CPU", settings
            ).create_infer_request()
            return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]
        case "Inductor":
            from torch._inductor import config

            config.freezing = True  # Dynamo reads this too, before the back end is given any options.
            module = torch.compile(module)
        case "Satura":
            module = torch.compile(module, backend="satura", options={"freeze": True, "strict": True, **options})
    return lambda: module(*inputs)


def prepare(contender, name, options):
    """Gives this process's number, and the relative error of its answer."""
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    module, inputs = EVERY[name]()
    exact = copy.deepcopy(module.eval()).double()(*(x.double() if x.is_floating_point() else x for x in inputs))
    prepared.append(runner(contender, module, inputs, options))
    return os.getpid(), float((torch.as_tensor(prepared[0]()) - exact).norm() / exact.norm())


def time_prepared():
    return median_time(prepared[0], TURN_SECONDS, least=3)


def time_in(pool, process):
    os.kill(process, signal.SIGCONT)
    seconds = pool.submit(time_prepared).result()
    os.kill(process, signal.SIGSTOP)
    return seconds


@contextmanager
def stopped(process):
    os.kill(process, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process, signal.SIGCONT)


def compare(name, contenders, options):
    """The milliseconds of each contender that gave the right answer."""
    with ExitStack() as stack:
        ready = {}
        for contender in contenders:
            pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            process, error = pool.submit(prepare, contender, name, options).result()
            stack.enter_context(stopped(process))
            if error <= max(ACCURACY, options["tolerance"] * (contender == "Satura")):
                ready[contender] = partial(time_in, pool, process)
            else:
                print(f"{contender} is left out of {name}: its relative error is {error:.1e}", file=sys.stderr)
        return {name: 1e3 * x for name, x in zip(ready, time_in_turns(list(ready.values()), TURNS), strict=True)}


def draw(gains, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 0.9 + 0.27 * len(gains)), layout="constrained")
    for group, members in GROUPS.items():
        own = {name: gain for name, gain in gains.items() if name in members}
        axes.bar_label(
            axes.barh(list(own), [x - 1 for x in own.values()], left=1, label=group),
            [f"{x:.2f}x" for x in own.values()],
            padding=3,
        )
    axes.set(
        xscale="log",
        xlabel=f"speed-up over the best peer, on {host().cores} cores",
        xlim=(min(1, *gains.values()) / 1.5, 1.5 * max(1, *gains.values())),
    )
    low, high = axes.get_xlim()
    ticks = [x for x in (0.25, 0.5, 1, 2, 4, 8, 16, 32) if low < x < high]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="time only the programs whose names hold one of these")
    parser.add_argument("--budget", type=float, default=10)
    parser.add_argument("--tolerance", type=float, default=0)
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS)
    parser.add_argument("--chart", type=Path, help="a PNG file to draw")
    args = parser.parse_args()
    print(f"| program, ms | Satura | {' | '.join(args.peers)} | speed-up |\n|{' --- |' * (len(args.peers) + 3)}")
    gains = {}
    for name in (x for x in EVERY if not args.words or any(word in x for word in args.words)):
        times = compare(name, ["Satura", *args.peers], {"budget": args.budget, "tolerance": args.tolerance})
        gains[name] = min(times[peer] for peer in args.peers if peer in times) / times["Satura"]
        cells = (f"{times[x]:.3g}" if x in times else "wrong" for x in ("Satura", *args.peers))
        print(f"| {name} | {' | '.join(cells)} | {gains[name]:.2f} |", flush=True)
    for group, members in GROUPS.items():
        if own := [gain for name, gain in gains.items() if name in members]:
            print(f"{group}: {statistics.geometric_mean(own):.2f}x (geometric mean)")
    if args.chart:
        draw(gains, args.chart)


if __name__ == "__main__":
    main()
