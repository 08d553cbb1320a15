"""The cost model's proof: predicted against measured time for many candidates, and occupancy against the driver's."""

import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random
from typing import Any

import msgspec
import numpy as np
from extraction import trace
from scipy.stats import spearmanr
from test_gpu_programs import attention

from gpu_parts import Case, Row, Setting, Timed, verdict
from satura.cost.gpu.occupancy import resident
from satura.ir.graph.nodes import Graph
from satura.ir.values.nodes import volume, walk
from satura.partition.naming import name_axes
from satura.partition.regions import partition
from satura.plan.linking import link_alone
from satura.plan.plan import Binary, Library
from satura.runtime.gpu.devices import describe, open_queue
from satura.runtime.gpu.queue import Dispatch
from satura.search.backends import build_binary, generate_source
from satura.search.measured.harness import Harness
from satura.search.modelled.evolution import Candidate, ModelledSearch
from satura.search.modelled.saved_choices import save_choices
from satura.targets.device import Device, with_lossy_matrices

COLUMNS = ("candidates", "rank correlation", "pick over best", "predicted over measured", "occupancies as the driver's")
TIMES = True
_SLOWEST = 5  # Candidates predicted this many times slower than the pick are left out, to bound the run.


def programs(n: int) -> dict[str, tuple[Any, ...]]:
    """Each is a function, a dtype and the shapes of its inputs."""
    half, single, head = np.float16, np.float32, min(64, n // 4)
    return {
        "matmul, float16": (lambda a, b: a @ b, half, (n, n), (n, n)),
        "matmul, float32": (lambda a, b: a @ b, single, (n // 2, n // 2), (n // 2, n // 2)),
        "large matmul, float16": (lambda a, b: a @ b, half, *[(2 * n, 2 * n)] * 2),
        "linear layer, float16": (lambda x, w: x @ w.T, half, (n, n // 2), (2 * n, n // 2)),
        "small layer, float16": (lambda x, w: (x @ w.T).gelu(), half, (n // 8, n // 4), (n, n // 4)),
        "few rows, float16": (lambda x, w: x @ w.T, half, (16, 2 * n), (2 * n, 2 * n)),
        "matvec, float16": (lambda w, x: w @ x, half, (n, n), (n,)),
        "linear layer, TF32": (lambda x, w: x @ w.T, single, (n, n // 2), (n, n // 2)),
        "batched matmul": (lambda a, b: a @ b.mT, half, *[(head, n // 8, 2 * head)] * 2),
        "matvec": (lambda w, x: w @ x, single, (2 * n, n), (n,)),
        "attention": (attention, half, *[(head // 4, n // 2, head)] * 3),
        "convolution": (lambda x, w: x.conv(w).relu(), single, (4, head, head + 2, head + 2), (head, head, 3, 3)),
        "softmax": (lambda x: x.softmax(-1), single, (2 * n, n)),
        "layer norm": (lambda x, r, g: (x + r).layer_norm(g, g), single, (4 * n, n // 2), (4 * n, n // 2), (n // 2,)),
        "column variance": (lambda x: x.var(0), single, (4 * n, n // 2)),
        "transpose and add": (lambda a, b: (a.T + b).tanh(), single, (n, 2 * n), (2 * n, n)),
    }


def cases(setting: Setting) -> dict[str, Case]:
    return {name: partial(proof, setting, name) for name in programs(64)}


def verdicts(rows: dict[str, Row]) -> list[str]:
    found = [row["rank correlation"] for row in rows.values()]
    return [verdict(f"Median rank correlation of {len(found)}", statistics.median(found), 0.8)] if found else []


def proof(setting: Setting, name: str) -> Timed:
    function, dtype, *shapes = programs(setting.size(2048, 64))[name]
    regions, _ = partition(trace(function, *(np.zeros(shape, dtype) for shape in shapes))[0], narrow=True)
    body = max((x.body for x in regions), key=lambda body: sum(volume(x.axes) for x in walk(name_axes(body))))
    device = with_lossy_matrices(describe(setting.device)) if "TF32" in name else describe(setting.device)
    chosen = _sample(body, device, setting.size(40, 3))
    with ThreadPoolExecutor() as threads:
        binaries = list(threads.map(lambda binary: build_binary(binary, device), chosen))
    harness, names = Harness(body, device, 0), [str(number) for number in range(len(binaries))]
    for key, binary in zip(names, binaries, strict=True):
        assert harness.check(key, link_alone(body, binary, device.target)), f"candidate {key} gives a wrong answer"
    yield
    measured, predicted = harness.time(names, setting.size(5, 1)), [x.seconds for x in chosen.values()]
    figures = {
        "rank correlation": float(spearmanr(measured, predicted)[0]) if len(set(predicted)) > 1 else 0.0,
        "pick over best": measured[0] / min(measured),
        "predicted over measured": statistics.median(a / b for a, b in zip(predicted, measured, strict=True)),
        "predicted seconds": predicted,
        "measured seconds": measured,
        "choices": msgspec.to_builtins([save_choices(x.choices) for x in chosen.values()]),  # to fit the model again
    }
    row: Row = {"candidates": len(names)} | (figures if setting.real else {})
    if setting.on_cuda:
        same = [same for binary in binaries for same in occupancies_agree(binary, device)]
        row["occupancies as the driver's"] = f"{sum(same)} of {len(same)}"
    return row


def _sample(body: Graph, device: Device, count: int) -> dict[Binary, Candidate]:
    """The model's pick first, then a random sample of the distinct programs that the search came across."""
    search = ModelledSearch(body, device)
    pick = search.run()
    for _ in range(2 * count):  # Small searches see too few.
        search.neighbour(search.random.choice(search.ranked()[:count]), pins=True)
    pool = [x for x in search.seen.values() if x.seconds <= _SLOWEST * pick.seconds]
    Random(0).shuffle(pool)
    chosen: dict[Binary, Candidate] = {}
    for candidate in (pick, *pool):
        if len(chosen) < count:
            chosen.setdefault(generate_source(candidate.program, len(body.inputs + body.outputs), device), candidate)
    return chosen


def occupancies_agree(binary: Binary, device: Device) -> list[bool]:
    """For each kernel, whether the model and the driver find room for as many groups on a multiprocessor."""
    from cuda.bindings import driver

    from satura.runtime.cuda.nvrtc import usage
    from satura.runtime.cuda.status import checked

    queue, library, used, same = open_queue(device.target), Library("", binary.code), usage(binary.code), []
    for kernel in binary.source.functions:
        threads, shared, own = kernel.launch.threads, kernel.launch.shared, used[kernel.name]
        with queue.current():
            function = queue.function(Dispatch(library, kernel.name, (), kernel.tasks, threads, shared))
            groups = checked(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared))
        same.append(groups == resident(device.gpu, threads, own.registers, shared + own.shared))
    return same
