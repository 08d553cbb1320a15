"""One training step of a small transformer, under Satura, Inductor and eager PyTorch, in alternating turns.

python bench/training.py [--budget 0] [--size small] [--dropout 0] [--turns 30]

A step is the forward pass, the loss, the backward pass and a fused AdamW update.
"""

import argparse
import copy
from functools import partial

import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn

from satura.search.measured.timing import time_calls, time_in_turns

# batch, length, width, heads, layers, vocabulary
SIZES = {"tiny": (8, 32, 64, 4, 2, 256), "small": (8, 128, 128, 4, 2, 1024), "medium": (4, 256, 384, 6, 4, 4096)}


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        parts = self.qkv(self.norms[0](x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.drop(self.mix(seen.transpose(1, 2).flatten(2)))
        return x + self.drop(self.feed(self.norms[1](x)))


class LanguageModel(nn.Module):
    def __init__(self, length, width, heads, layers, vocabulary, dropout=0.0):
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens, targets):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        return F.cross_entropy(self.head(self.blocks(x)).flatten(0, 1), targets.flatten())


def stepper(model, wrap, batch):
    model = copy.deepcopy(model)
    run, optimiser = wrap(model), torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        optimiser.zero_grad()
        loss = run(*batch)
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def second_step(step):
    """The seconds of the second of two steps, which finds the caches as a training loop has them."""
    return time_calls(step, 0, least=2)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--budget", type=float, default=0)
    parser.add_argument("--size", nargs="+", choices=SIZES, default=["small"])
    parser.add_argument("--dropout", type=float, default=0)
    parser.add_argument("--turns", type=int, default=30)
    args = parser.parse_args()
    options = {"budget": args.budget, "strict": True}
    contenders = {
        "satura": lambda model: torch.compile(model, backend="satura", dynamic=False, options=options),
        "inductor": lambda model: torch.compile(model, dynamic=False),
        "eager": lambda model: model,
    }
    for size in args.size:
        torch.manual_seed(0)
        batch, *shape = SIZES[size]
        model, text = LanguageModel(*shape, args.dropout), torch.randint(shape[-1], (2, batch, shape[0]))
        steps = {name: stepper(model, wrap, [side.clone() for side in text]) for name, wrap in contenders.items()}
        times = time_in_turns([partial(second_step, step) for step in steps.values()], args.turns)
        for (name, step), seconds in zip(steps.items(), times, strict=True):
            print(f"{size:7} {name:9} {seconds * 1e3:8.2f} ms {seconds / times[0]:5.2f}x   loss {step():.5f}")


if __name__ == "__main__":
    main()
