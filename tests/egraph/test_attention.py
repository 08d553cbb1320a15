"""Flash attention is derived by the rules and chosen by the cost model, however attention is spelled."""

import math
import subprocess
import sys

import numpy as np
import pytest
from extraction import trace

import satura
from satura import Tensor
from satura.egraph.saturate import Limits
from satura.ir.tiles.program import For, blocks, nbytes, statements
from satura.ir.values.nodes import Load
from satura.partition.regions import partition
from satura.search.modelled.evolution import ModelledSearch
from satura.targets.device import Device

AVX2 = Device("AVX2", cores=2, lanes=8, registers=16, caches=(32 << 10, 512 << 10, 32 << 20), gigahertz=3)
AVX512 = Device("AVX-512", cores=16, lanes=16, registers=32, caches=(48 << 10, 1 << 20, 32 << 20), gigahertz=3)
TOKENS = 8192


def textbook(q, k, v):
    return (q @ k.T).softmax(-1) @ v


def causal(q, k, v):
    i = Tensor.arange(q.shape[0])
    return (q @ k.T / 8).masked_fill(i[:, None] < i[None, :], -math.inf).softmax(-1) @ v


def soft_capped(q, k, v):
    return (30 * (q @ k.T / 240).tanh()).softmax(-1) @ v


def hand_spelled(q, k, v):
    scores = (q[:, None, :] * k[None, :, :]).sum(-1)
    weights = (scores - scores.max(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def with_logsumexp(q, k, v):
    scores = q @ k.T
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def searched(function, device=AVX2, without=()):
    graph, _ = trace(function, *[np.ones((TOKENS, 64), np.float32)] * 3)
    (region,), _ = partition(graph)
    return ModelledSearch(region.body, device, limits=Limits(without=frozenset(without))).run()


def streams(program):
    """Whether one kernel makes one pass over the keys, and never holds a whole row of scores."""
    if len(program.kernels) != 1:
        return False
    body = program.kernels[0].body
    passes = [loop for loop in statements(body) if isinstance(loop, For) and loop.level.carried]
    if len(passes) != 1:
        return False
    keys = set(passes[0].level.band)
    outside = [block for block in blocks(body) if block not in blocks(passes)]
    # Outside the pass, keys and values may be packed, and nothing else may run along them.
    along = [block for block in outside if keys & {*block.axes, *block.fold_axes}]
    small = all(nbytes(program, buffer) <= 4 * TOKENS * 64 * 2 for buffer in program.layouts)
    return small and all(isinstance(block.expression, Load) for block in along)


@pytest.mark.parametrize(
    ("function", "device"),
    [
        pytest.param(x, device, id=f"{device.name}-{x.__name__}", marks=[pytest.mark.slow] * ((at + other) % 2))
        for at, x in enumerate([textbook, causal, soft_capped, hand_spelled, with_logsumexp])
        for other, device in enumerate([AVX512, AVX2])
    ],
)
def test_attention_becomes_one_streaming_kernel(function, device):
    best = searched(function, device)
    assert streams(best.program)
    assert {"recentre", "telescope", "hoist"} <= set(best.choices.form.rules)


@pytest.mark.parametrize("rule", ["recentre", "telescope", "hoist"])
def test_without_a_rule_that_kernel_is_gone(rule):
    assert not streams(searched(textbook, without=[rule]).program)


def test_a_mask_skips_tiles():
    (kernel,) = searched(causal).program.kernels
    assert any(loop.needed for loop in statements(kernel.body) if isinstance(loop, For))


def test_a_streamed_kernel_is_right():
    q, k, v = np.random.default_rng(0).standard_normal((3, 3001, 40), np.float32)
    fast = satura.compile(with_logsumexp, q, k, v, budget=0)
    scores = q.astype(np.float64) @ k.T
    logsumexp = np.log(np.exp(scores).sum(-1))
    found = fast(q, k, v)
    np.testing.assert_allclose(found[0], np.exp(scores - logsumexp[:, None]) @ v, atol=1e-4)
    np.testing.assert_allclose(found[1], logsumexp, rtol=1e-5)


LONG = """
import torch
q, k, v = torch.randn(3, 24_000, 64)
attend = lambda q, k, v: (q @ k.T).softmax(-1) @ v
found = torch.compile(attend, backend="satura", options={"budget": 0, "strict": True})(q, k, v)
torch.testing.assert_close(found[-40:], attend(q[-40:], k, v), atol=1e-3, rtol=0)
status = dict(line.split(":") for line in open("/proc/self/status"))
print(int(status["VmHWM"].split()[0]) * 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_24000_tokens_fit_in_little_memory():
    """The scores alone would take 2.3 GB."""
    peak = subprocess.run([sys.executable, "-c", LONG], check=True, capture_output=True, text=True).stdout
    assert int(peak) < 1.2e9
