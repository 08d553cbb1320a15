"""Random tensor programs with ragged sizes. Each step keeps its numbers near one, so that errors stay small."""

import math

import numpy as np

from satura import Tensor

SIZES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 17, 24, 31, 33, 40]
LARGEST = 20_000  # elements


class Builder:
    """Grows a program from one input. Other operands are further inputs, frozen weights or earlier results."""

    def __init__(self, random, x, pool):
        self.random, self.pool = random, pool
        self.numbers = np.random.default_rng(random.getrandbits(32))
        self.made = [x]

    def size(self):
        return self.random.choice(SIZES)

    def dim(self, x):
        return self.random.randrange(x.ndim)

    def operand(self, *shape):
        same = [x for x in self.made if x.shape == shape]
        if same and self.random.random() < 0.5:
            return self.random.choice(same)
        count = math.prod(shape)
        if self.random.random() < 0.5 and count <= self.pool.shape[0]:
            start = self.random.randint(0, self.pool.shape[0] - count)
            return self.pool[start : start + count].reshape(shape)
        return Tensor(self.numbers.standard_normal(shape, np.float32))

    def pointwise(self, x):
        steps = [Tensor.tanh, Tensor.sin, Tensor.gelu, Tensor.relu, Tensor.sigmoid, lambda x: (x * x + 1).log()]
        return self.random.choice([*steps, lambda x: x / 3 - 0.5, lambda x: (-x.abs()).exp()])(x)

    def combine(self, x):
        y = self.operand(*(size if self.random.random() < 0.7 else 1 for size in x.shape))
        steps = [lambda: x + y, lambda: x * y.tanh(), lambda: x / (y.abs() + 1), lambda: x.maximum(y) - y]
        return self.random.choice(steps)()

    def permute(self, x):
        return x.permute(self.random.sample(range(x.ndim), x.ndim))

    def reshape(self, x):
        total = math.prod(x.shape)
        first = self.random.choice([n for n in range(1, min(total, 64) + 1) if total % n == 0])
        second = self.random.choice([n for n in range(1, min(total, 8) + 1) if total // first % n == 0])
        return x.reshape(self.random.choice([(first, -1), (first, second, -1), (-1, first)]))

    def slice(self, x):
        dim = self.dim(x)
        part = slice(self.random.randrange(x.shape[dim]), None, self.random.choice([1, 1, 2, 3]))
        return x[(slice(None),) * dim + (part,)]

    def flip(self, x):
        return x.flip(self.dim(x))

    def pad(self, x):
        widths = [(self.random.choice([0, 0, 1, 3]), self.random.choice([0, 0, 2])) for _ in x.shape]
        return x.pad(widths, self.random.choice([0, 0.5]))

    def cat(self, x):
        return Tensor.cat([x, self.operand(*x.shape)], self.dim(x))

    def repeat(self, x):
        return x.repeat_interleave(self.random.choice([2, 3]), self.dim(x))

    def window(self, x):
        dim = self.dim(x)
        windows = x.unfold(dim, self.random.randint(1, min(4, x.shape[dim])), self.random.choice([1, 2]))
        return self.random.choice([windows.max, windows.mean])(-1)

    def reduce(self, x):
        dims = tuple(self.random.sample(range(x.ndim), self.random.randint(1, min(2, x.ndim))))
        folded = self.random.choice([x.mean, x.max, x.min, x.logsumexp, x.var])(dims, keepdim=True)
        return folded if self.random.random() < 0.4 else x - folded

    def normalise(self, x):
        return self.random.choice([x.softmax(self.dim(x)) * 3, x.log_softmax(self.dim(x)) / 3, x.layer_norm(eps=0.1)])

    def scan(self, x):
        dim = self.dim(x)
        return x.cumsum(dim) / math.sqrt(x.shape[dim])

    def linear(self, x):
        inner, outer = x.shape[-1], self.size()
        weight = self.operand(inner, outer) if self.random.random() < 0.5 else self.operand(outer, inner).mT
        return x @ weight / math.sqrt(inner)

    def gram(self, x):
        return x @ x.mT / x.shape[-1] if x.shape[-2] <= 64 else x

    def attend(self, x):
        keys = self.size()
        scores = x @ self.operand(*x.shape[:-2], keys, x.shape[-1]).mT / math.sqrt(x.shape[-1])
        if self.random.random() < 0.5:
            later = Tensor.arange(keys)[None, :] > Tensor.arange(x.shape[-2])[:, None] + self.random.randint(0, 3)
            scores = scores.masked_fill(later, -math.inf)
        weights = scores.softmax(-1) if self.random.random() < 0.8 else scores.tanh().tril() / keys
        return weights @ self.operand(*x.shape[:-2], keys, self.size())

    def convolve(self, x):
        x = x if x.ndim > 2 else x[None]
        kernel = [self.random.randint(1, 3) for _ in x.shape[2:]]
        weight = self.operand(self.size(), x.shape[1], *kernel) / math.sqrt(x.shape[1] * math.prod(kernel))
        return x.conv(weight, stride=self.random.choice([1, 2]), padding=1)

    def index(self, x):
        dim = self.dim(x)
        chosen = self.numbers.integers(x.shape[dim], size=x.shape)
        steps = [lambda: x.gather(dim, chosen), lambda: x.scatter_add(dim, chosen, self.operand(*x.shape)) / 2]
        return self.random.choice([*steps, lambda: x[self.numbers.integers(x.shape[0], size=self.size())]])()

    def count(self, x):
        whole = Tensor(self.numbers.integers(-99, 99, x.shape).astype(self.random.choice([np.int8, np.int32])))
        mixed = (whole * 7 + Tensor.arange(x.shape[-1]).astype(whole.dtype)) // 3 % 5
        return (mixed > 1).where(x, mixed.sum(-1, keepdim=True).astype(np.float32) / x.shape[-1])

    def widen(self, x):
        return (x.astype(np.float64) * 1.5).mean(self.dim(x), keepdim=True).astype(np.float32) + x

    def step(self):
        x = self.made[-1] if self.random.random() < 0.85 else self.random.choice(self.made)
        often = [self.pointwise, self.combine, self.reduce, self.linear, self.attend, self.normalise, self.permute]
        views = [self.reshape, self.slice, self.flip, self.pad, self.cat, self.repeat, self.window]
        others = [self.scan, self.gram, self.convolve, self.index, self.count, self.widen]
        made = self.random.choice(often * 2 + views + others)(x)
        if math.prod(made.shape) <= LARGEST:
            self.made.append(made)


def random_function(random):
    """A function over Tensor, and arrays to call it with."""
    numbers = np.random.default_rng(random.getrandbits(32))
    shape = [random.choice([1, 2, 3])] * random.randint(0, 2) + [random.choice(SIZES), random.choice(SIZES)]

    def function(x, pool):
        builder = Builder(random, x, pool)
        for _ in range(random.randint(1, 6)):
            builder.step()
        return [builder.made[-1], *random.sample(builder.made, random.choice([0, 0, 1]))]

    return function, [numbers.standard_normal(shape, np.float32), numbers.standard_normal(4000, np.float32)]
