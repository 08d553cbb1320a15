"""One compiled function among threads, in a forked child, and over very many calls.

Whatever forks or measures memory does so in a process of its own, which runs a function of this file.
"""

import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from processes import in_new_process

import satura
from satura.errors import DeviceError

THREADS = 8
RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((96, 96), np.float32) / 10


def chain(x, w, tanh):
    """Three products, so that calls have intermediates to spoil for each other."""
    return tanh(tanh(x @ w) @ w.T) @ w


def through_compile(x):
    return satura.compile(lambda x: chain(x, W, satura.Tensor.tanh), x, budget=0)


def through_torch(_, backend="satura"):
    import torch

    w, options = torch.from_numpy(W), {"budget": 0, "strict": True}
    fast = torch.compile(lambda x: chain(x, w, torch.tanh), backend=backend, options=options)
    return lambda x: fast(torch.from_numpy(x)).numpy()


def through_jax(_):
    import jax

    fast = satura.jax.jit(lambda x: chain(x, W, jax.numpy.tanh), budget=0, strict=True)
    return lambda x: np.asarray(fast(x))


def through_onnx(_):
    import onnx

    model = onnx.parser.parse_model("""<opset_import: ["": 17]> g (float[rows, 96] x) => (float[rows, 96] y) {
        a = MatMul(x, w)  b = Tanh(a)  c = Gemm<transB=1>(b, w)  d = Tanh(c)  y = MatMul(d, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    return satura.compile(model, budget=0)


WAYS = {"compile": through_compile, "onnx": through_onnx, "torch": through_torch, "jax": through_jax}


def example(rows=512):
    return RANDOM.standard_normal((rows, 96), np.float32)


def check(y, x):
    np.testing.assert_allclose(y, chain(x, W, np.tanh), atol=1e-4)


def printed_by(function, *args):
    """The words that a function of this file prints, in a process of its own."""
    return in_new_process(f"import test_concurrency as t; t.{function.__name__}(*{args!r})").stdout.split()


@pytest.mark.parametrize("way", ["compile", *(pytest.param(x, marks=pytest.mark.slow) for x in WAYS if x != "compile")])
def test_eight_threads_from_the_first_call_on(way):
    inputs = [[example(RANDOM.integers(1, 999) if way == "onnx" else 512) for _ in range(20)] for _ in range(THREADS)]
    fast, start = WAYS[way](inputs[0][0]), threading.Barrier(THREADS)

    def work(own):
        start.wait()
        return list(map(fast, own))

    with ThreadPoolExecutor(THREADS) as pool:
        for own, results in zip(inputs, list(pool.map(work, inputs)), strict=True):
            for x, y in zip(own, results, strict=True):
                check(y, x)


def in_child(work):
    """What a forked child's work came to: "works", "raises", "fails", or the signal that ended it."""
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            work()
            os._exit(0)
        except DeviceError:
            os._exit(1)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(2)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return ["works", "raises", "fails"][status] if status >= 0 else signal.Signals(-status).name


def fork_during(background, work, forks):
    stop = threading.Event()

    def busy():
        while not stop.is_set():
            background()

    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(busy) for _ in range(2)]
        outcomes = {in_child(work) for _ in range(forks)}
        stop.set()
        for future in running:
            future.result()
    print(*outcomes)


def fork_during_calls(way):
    x, graphs = example(), []

    def noting(module, inputs, options):
        from satura.torch.backend import backend

        graphs.append(partial(compiled := backend(module, inputs, options), *inputs))
        return compiled

    fast = through_torch(x, noting) if way == "torch" else WAYS[way](x)
    expected = fast(x)
    check(expected, x)
    # The other threads stay out of Dynamo's guards, whose lock a child inherits under any back end.
    fork_during(
        graphs[0] if way == "torch" else partial(fast, x), lambda: np.testing.assert_array_equal(fast(x), expected), 20
    )


@pytest.mark.parametrize(
    ("way", "outcome"),
    [
        ("compile", "works"),
        pytest.param("onnx", "works", marks=pytest.mark.slow),
        pytest.param("torch", "works", marks=pytest.mark.slow),
        pytest.param("jax", "raises", marks=pytest.mark.slow),
    ],
)
def test_a_child_forked_while_other_threads_are_in_calls(way, outcome):
    assert printed_by(fork_during_calls, way) == [outcome]


def compile_in_child(busy):
    def compile_and_call():
        x = example(int(np.random.default_rng().integers(8, 4000)))
        assert np.isfinite(through_compile(x)(x)).all()

    compile_and_call()
    if busy:
        fork_during(compile_and_call, compile_and_call, 4)
    else:
        print(in_child(compile_and_call))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("busy", "threads", "outcome"), [(False, 1, "works"), (True, 1, "works raises"), (False, 2, "raises")]
)
def test_a_child_forked_from_a_process_that_compiles(monkeypatch, busy, threads, outcome):
    monkeypatch.setenv("RAYON_NUM_THREADS", str(threads))
    assert set() < set(printed_by(compile_in_child, busy)) <= set(outcome.split())


def print_growth(way):
    x = example(8)
    fast = WAYS[way](x)

    def after(calls):
        for call in range(calls):
            y = fast(given := x[: 1 + call % 8] if way == "onnx" else x)
        check(y, given)
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return np.array([pages * os.sysconf("SC_PAGE_SIZE"), sys.getallocatedblocks()])

    before = after(5_000)
    print(*after(100_000) - before)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("way", WAYS)
def test_100000_calls_leak_no_memory(way):
    resident_bytes, python_objects = map(int, printed_by(print_growth, way))
    assert resident_bytes < 1 << 20  # The smallest allocation, lost in each call, would come to 3 MB.
    assert python_objects < 1000
