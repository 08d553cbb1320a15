"""The programs that the cost model is measured on. Each is one region, or has a main one."""

import math

import numpy as np

from satura import Tensor
from satura.frontends.tensor.tensor import node_of
from satura.frontends.tensor.tracing import tracing
from satura.ir.graph.nodes import Graph
from satura.ir.values.nodes import volume, walk
from satura.partition.naming import name_axes
from satura.partition.regions import partition
from satura.search.problem import Problem
from satura.targets.host import host


def weight(*shape):
    return np.ones(shape, np.float32)


def attention(q, k, v, window=None):
    scores = q @ k.mT / 8
    if window:
        distance = Tensor.arange(q.shape[-2])[:, None] - Tensor.arange(k.shape[-2])
        scores = scores.masked_fill((distance < 0) | (distance >= window), -math.inf)
    return scores.softmax(-1) @ v


# Programs of these kinds were looked at while the model's constants were set.
SEEN = {
    "matmul": (lambda a, b: a @ b, (512, 512), (512, 512)),
    "ragged matmul": (lambda a, b: a @ b, (253, 387), (387, 509)),
    "linear": (lambda x: x @ weight(1536, 768).T, (64, 768)),
    "convolution": (lambda x: x.conv(weight(64, 64, 3, 3)).relu(), (1, 64, 58, 58)),
    "attention": (attention, *[(4, 384, 64)] * 3),
    "softmax": (lambda x: x.softmax(-1), (1024, 1024)),
    "norm and linear": (lambda x: x.rms_norm(weight(1024)) @ weight(2048, 1024).T, (16, 1024)),
    "batched matmul": (lambda a, b: a @ b.mT, (24, 96, 160), (24, 112, 160)),
    "matvec": (lambda x: weight(3000, 1500) @ x, (1500,)),
    "strided convolution": (lambda x: x.conv(weight(96, 48, 5), stride=2).gelu(), (2, 48, 2003)),
    "depthwise convolution": (lambda x: x.conv(weight(96, 1, 5, 5), groups=96), (1, 96, 60, 60)),
    "windowed attention": (lambda q, k, v: attention(q, k, v, 128), *[(2, 1024, 32)] * 3),
    "layer norm": (lambda x, r: (x + r).layer_norm(weight(640), weight(640)), (1500, 640), (1500, 640)),
    "column variance": (lambda x: x.var(0), (3000, 500)),
    "transpose and add": (lambda a, b: (a.T + b).tanh(), (900, 1100), (1100, 900)),
    "nearest neighbour": (lambda x: (x[:, None] - weight(200, 40)).abs().sum(-1).min(-1), (2000, 40)),
    "two layers": (lambda x: (x @ weight(48, 192)).relu() @ weight(192, 48), (4000, 48)),
}
# No candidates of these were compared until the constants were fixed.
HELD_OUT = {
    "grouped convolution": (lambda x: x.conv(weight(96, 12, 3, 3), groups=8), (2, 96, 42, 42)),
    "dilated convolution": (lambda x: x.conv(weight(40, 72, 3), dilation=9).tanh(), (3, 72, 1800)),
    "cosine similarity": (lambda a, b: (a / (a * a).sum(-1, keepdim=True).sqrt()) @ b.T, (700, 200), (330, 200)),
    "product and logsumexp": (lambda x: (x @ weight(3000, 56).T).logsumexp(-1), (300, 56)),
    "few queries": (attention, (6, 5, 96), (6, 2500, 96), (6, 2500, 96)),
    "gated product": (lambda x: (x @ weight(320, 700)).silu() * (x @ weight(320, 700)), (150, 320)),
    "channel statistics": (lambda x: (x - x.mean((0, 2), keepdim=True)) / x.var((0, 2), keepdim=True), (24, 80, 900)),
}


def problem(name):
    """The region of a program that does the most work."""
    function, *shapes = (SEEN | HELD_OUT)[name]
    with tracing([weight(*shape) for shape in shapes], freeze=True) as trace:
        output = node_of(function(*map(Tensor, tuple(trace.inputs))))
    regions, _ = partition(Graph(tuple(trace.inputs), (output,)))
    body = max((x.body for x in regions), key=lambda body: sum(volume(x.axes) for x in walk(name_axes(body))))
    return Problem(body, host(), sum(array.nbytes for array in trace.captured))
