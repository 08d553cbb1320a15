"""Programs as a PyTorch user writes them, and how to run them with Satura."""

import copy
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F  # noqa: N812

from gpu_parts import Setting
from satura.runtime.gpu.devices import open_queue
from satura.torch.backend import backend

Shape = tuple[int, ...]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}  # on the norm of the error, relative


class Module(nn.Module):
    def __init__(self, function: Callable[..., Tensor], weights: list[Tensor]) -> None:
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(weights)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(*inputs, *self.weights.parameters())


@dataclass(frozen=True)
class Workload:
    function: Callable[..., Tensor]  # of the inputs, and then the weights
    inputs: list[Shape]
    weights: tuple[Shape, ...] = ()
    dtype: torch.dtype = torch.float16

    def make(self, setting: Setting) -> tuple[nn.Module, list[Tensor]]:
        torch.manual_seed(0)
        weights = [
            torch.randn(shape, device=torch_device(setting)) / math.sqrt(math.prod(shape[1:])) for shape in self.weights
        ]
        module = Module(self.function, weights).to(torch_device(setting), self.dtype)
        return module, [torch.randn(shape).to(torch_device(setting), self.dtype) for shape in self.inputs]


def torch_device(setting: Setting) -> torch.device:
    """Where the tensors are. Any device but a CUDA one takes them from the host."""
    return torch.device("cuda", open_queue(setting.device).number) if setting.on_cuda else torch.device("cpu")


def compiled(module: Callable[..., Any], setting: Setting, budget: float = 0) -> Callable[..., Any]:
    torch.compiler.reset()
    options = {"device": setting.device, "budget": budget, "strict": True, "freeze": True}
    return torch.compile(module, backend=backend, dynamic=False, options=options)


@contextmanager
def explanations() -> Iterator[list[str]]:
    """What Satura logs meanwhile, which is the explanation of each plan. The list is filled at the end."""
    logger, handler, texts = logging.getLogger("satura"), BufferingHandler(10_000), list[str]()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield texts
    finally:
        logger.removeHandler(handler)
        texts += [record.getMessage() for record in handler.buffer]


def checked_error(found: Tensor, module: nn.Module, inputs: list[Tensor]) -> float:
    """Against PyTorch in float64. It raises if that is more than the dtype explains, and twice eager's own."""
    exact = copy.deepcopy(module).double()(*(x.double() if x.is_floating_point() else x for x in inputs))
    assert (found.shape, found.device) == (exact.shape, exact.device), (found.shape, found.device)
    error, eager = (float((x.double() - exact).norm() / exact.norm()) for x in (found, module(*inputs)))
    assert error <= max(TOLERANCE[found.dtype], 2 * eager), (
        f"the relative error is {error:.2g}, and eager's {eager:.2g}"
    )
    return error


def decoder(setting: Setting) -> dict[str, Workload]:
    """One token through the layers of a language model with a billion weights, and a cache of 256 positions."""
    width, heads, layers = setting.size(2048, 64), setting.size(32, 4), setting.size(16, 1)
    head, shared, hidden = width // heads, heads // 4, 4 * width
    cache, keys = (shared, setting.size(256, 8), head), (shared * head, width)
    layer = (width,), (width, width), keys, keys, cache, cache, (width, width)
    layer += (width,), (hidden, width), (hidden, width), (width, hidden)

    def step(x: Tensor, *weights: Tensor) -> Tensor:
        for first in range(0, len(weights), len(layer)):
            gain, to_q, to_k, to_v, k, v, out, second_gain, gate, up, down = weights[first : first + len(layer)]
            y = F.rms_norm(x, (width,), gain)
            k, v = (old + F.linear(y, w).view(shared, 1, head) for old, w in ((k, to_k), (v, to_v)))
            x = x + F.linear(attention(F.linear(y, to_q).view(shared, -1, head), k, v).view(1, width), out)
            y = F.rms_norm(x, (width,), second_gain)
            x = x + F.linear(F.silu(F.linear(y, gate)) * F.linear(y, up), down)
        return x

    return {"decoding": Workload(step, [(1, width)], layer * layers)}


def attention(q: Tensor, k: Tensor, v: Tensor, window: int = 0, cap: float = 0) -> Tensor:
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if cap:
        scores = torch.tanh(scores / cap) * cap
    if window:
        steps = torch.arange(k.shape[-2], device=k.device)
        back = steps[:, None] - steps
        scores = torch.where((back >= 0) & (back < window), scores, -math.inf)
    return torch.softmax(scores, -1) @ v


def matmuls(setting: Setting) -> dict[str, Workload]:
    """Eager PyTorch gives these to cuBLAS."""
    n, odd = setting.size(4096, 64), setting.size(2003, 37)
    return {
        "matmul, large": Workload(torch.matmul, [(n, n), (n, n)]),
        "matmul, small": Workload(torch.matmul, [(n // 4, n // 4)] * 2),
        "matmul, linear layer": Workload(F.linear, [(n // 2, n // 4)], ((n, n // 4),)),
        "matmul, ragged": Workload(torch.matmul, [(odd, odd + 5), (odd + 5, odd + 13)]),
    }


def fusable(setting: Setting) -> dict[str, Workload]:
    """The fastest program is not the one that was written."""
    length, width, heads, head = (
        setting.size(2048, 48),
        setting.size(4096, 64),
        setting.size(16, 2),
        setting.size(64, 16),
    )
    qkv, cache = [(2, heads, length, head)] * 3, (4, 2, 4 * length, head)
    return {
        "permute and pointwise": Workload(
            lambda x: F.silu(x.transpose(1, 3)).sin().contiguous(), [(heads, head, head, 2 * head)], (), torch.float32
        ),
        "causal attention": Workload(lambda q, k, v: attention(q, k, v, length), qkv),
        "capped, windowed attention": Workload(lambda q, k, v: attention(q, k, v, length // 8, 20), qkv),
        "grouped-query decode": Workload(
            lambda q, k, v: attention(q, k.repeat_interleave(heads, 1), v.repeat_interleave(heads, 1)),
            [(4, 2 * heads, 1, head), cache, cache],
        ),
        "linear attention": Workload(lambda q, k, v: q.relu() @ k.relu().mT @ v, qkv, (), torch.float32),
        "norm and linear": Workload(
            lambda x, gain, w: F.linear(F.rms_norm(x, (width,), gain), w), [(16, width)], ((width,), (width, width))
        ),
        "gated layer": Workload(
            lambda x, gate, up, down: (F.silu(x @ gate.T) * (x @ up.T)) @ down.T,
            [(32, width // 4)],
            ((width, width // 4), (width, width // 4), (width // 4, width)),
        ),
        "low-rank adapter": Workload(
            lambda x, w, a, b: x @ w.T + x @ a.T @ b.T, [(16, width)], ((width, width), (16, width), (width, 16))
        ),
        "linear and logsumexp": Workload(
            lambda x, w: torch.logsumexp(x @ w.T, -1), [(length, 2 * head)], ((8 * width, 2 * head),)
        ),
        "nearest centre": Workload(
            lambda x, c: (x[:, None] - c).square().sum(2).amin(1), [(8 * length, 32)], ((8 * head, 32),), torch.float32
        ),
    }
