"""What `make bench` times. Each entry builds a module and its inputs."""

import torch
import transformers
from torch import nn
from torch.nn import functional


class Layers(nn.Module):
    """A function of the inputs and some layers, whose weights every compiler may pack ahead of time."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def randn(*shapes):
    return tuple(torch.randn(shape) for shape in shapes)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def windowed(q, k, v):
    position = torch.arange(q.shape[-2])
    behind = position[:, None] - position
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return torch.where((behind >= 0) & (behind < 256), scores, -torch.inf).softmax(-1) @ v


def grouped(q, k, v):
    k, v = (x.repeat_interleave(4, 1) for x in (k, v))
    return (q @ k.mT / 8).softmax(-1) @ v


def published(kind, name, example):
    def first_output(x, model):
        return model(x, **({"use_cache": False} if "CausalLM" in kind else {}))[0]

    return Layers(first_output, getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)), (example,)


LIBRARY = {
    "matmul, 768 x 1000 x 900": lambda: (Layers(torch.matmul), randn((768, 1000), (1000, 900))),
    "3x3 convolution, 96 x 48 x 48": lambda: (nn.Conv2d(96, 96, 3, padding=1), randn((2, 96, 48, 48))),
    "layer norm, 4096 x 512": lambda: (nn.LayerNorm(512), randn((4096, 512))),
    "attention, 6 x 768 x 64": lambda: (Layers(functional.scaled_dot_product_attention), randn(*[(1, 6, 768, 64)] * 3)),
}
FUSABLE = {
    "windowed attention, 4 x 1536 x 64": lambda: (Layers(windowed), randn(*[(1, 4, 1536, 64)] * 3)),
    "grouped decoding, 3000 keys": lambda: (Layers(grouped), randn((1, 16, 1, 64), *[(1, 4, 3000, 64)] * 2)),
    "linear attention, 4 x 768 x 48": lambda: (
        Layers(lambda q, k, v: q.sigmoid() @ k.sigmoid().mT @ v),
        randn(*[(4, 768, 48)] * 3),
    ),
    "LoRA of rank 64, 48 x 1024 x 1024": lambda: (
        Layers(lambda x, w, a, b: w(x) + b(a(x)) / 2, linear(1024, 1024), linear(1024, 64), linear(64, 1024)),
        randn((48, 1024)),
    ),
    "nearest of 500 points in L1": lambda: (
        Layers(lambda x, y: (x[:, None] - y).abs().sum(-1).amin(-1)),
        randn((2000, 24), (500, 24)),
    ),
}
MODELS = {
    "MiniLM, 128 tokens": lambda: published(
        "AutoModel", "sentence-transformers/all-MiniLM-L6-v2", torch.randint(30000, (1, 128))
    ),
    "GPT-2, 64 tokens": lambda: published(
        "AutoModelForCausalLM", "openai-community/gpt2", torch.randint(50000, (1, 64))
    ),
    "ResNet-50, one image": lambda: published(
        "AutoModelForImageClassification", "microsoft/resnet-50", torch.randn(1, 3, 224, 224)
    ),
}
GROUPS = {"library kernels": LIBRARY, "fusable programs": FUSABLE, "published models": MODELS}
EVERY = LIBRARY | FUSABLE | MODELS
