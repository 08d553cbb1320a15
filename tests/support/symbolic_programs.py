"""Random tensor programs whose sizes are symbols."""

import math
from unittest.mock import patch

import numpy as np
from programs import Builder

from satura import Tensor
from satura.composite import indexing, linalg, views
from satura.frontends.tensor.tensor import node_of
from satura.frontends.tensor.tracing import tracing
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Graph, Input, Iota, Scatter, number
from satura.ir.index import const, flatten
from satura.ir.sizes import guarding, hint, symbol, symbols_in

F32 = DType.float32
POOL = 997


class SymbolicBuilder(Builder):
    """Its steps write their views in positions, so that a size stays symbolic through them."""

    def __init__(self, random, x, pool, sizes):
        super().__init__(random, x, pool)
        self.sizes = sizes

    def size(self):
        return self.random.choice(self.sizes) if self.random.random() < 0.3 else super().size()

    def operand(self, *shape):
        if not symbols_in(*shape):
            return super().operand(*shape)
        same = [x for x in self.made if x.shape == shape]
        if same and self.random.random() < 0.7:
            return self.random.choice(same)
        return Tensor(views.view(node_of(self.pool), shape, [flatten(views.positions(shape), shape) % POOL]))

    def along(self, x, size, position, valid=lambda here, size: (), dim=None):
        dim = self.dim(x) if dim is None else dim
        shape = views.resized(x.shape, dim, size(x.shape[dim]))
        index = views.positions(shape)
        tests = valid(index[dim], x.shape[dim])
        index[dim] = position(index[dim], x.shape[dim])
        return Tensor(views.view(node_of(x), shape, index, tests, 0.5))

    def slice(self, x):
        return self.along(x, lambda n: (n + 1) // 2, lambda here, n: here * 2)

    def flip(self, x):
        return self.along(x, lambda n: n, lambda here, n: const(n - 1) - here)

    def pad(self, x):
        return self.along(x, lambda n: n + 3, lambda here, n: here - 1, lambda here, n: (here - 1, const(n) - here))

    def repeat(self, x):
        return self.along(x, lambda n: 2 * n, self.random.choice([lambda here, n: here // 2, lambda here, n: here % n]))

    def reshape(self, x):
        sizes = self.random.sample(x.shape, x.ndim)
        return Tensor(views.reshape(node_of(x), sizes if x.ndim < 3 else (sizes[0] * sizes[1], *sizes[2:])))

    def reduce(self, x):
        dim = self.dim(x)
        total = x.sum(dim, keepdim=True) / Tensor(number(x.shape[dim], F32))
        folded = self.random.choice([total, x.max(dim, keepdim=True), x.logsumexp(dim, keepdim=True)])
        return folded if self.random.random() < 0.4 else x - folded

    def normalise(self, x):
        return x.softmax(self.dim(x)) * 3

    def scan(self, x):
        return x.cumsum(self.dim(x)) / 4

    def linear(self, x):
        return x @ self.operand(x.shape[-1], self.size()) / 4

    def attend(self, x):
        keys = self.size()
        scores = x @ self.operand(*x.shape[:-2], keys, x.shape[-1]).mT / 4
        if self.random.random() < 0.5:
            row, column = (Tensor(Iota(scores.shape, scores.ndim - back)) for back in (2, 1))
            scores = scores.masked_fill(column > row + Tensor(number(keys // 2, DType.int64)), -math.inf)
        return scores.softmax(-1) @ self.operand(*x.shape[:-2], keys, self.size())

    def gram(self, x):
        """Linear in the rows, though the other order of its two products is quadratic."""
        return x @ (x.mT @ x / Tensor(number(x.shape[-2], F32))) / Tensor(number(x.shape[-1], F32))

    def window(self, x):
        """The largest of each run of elements, where the length of a run is a symbol too."""
        dim, width = self.dim(x), self.random.choice(self.sizes)
        repeated = self.along(x, lambda n: n + width - 1, lambda here, n: here % n, dim=dim)
        folded = (repeated[..., None] * self.operand(3)).sum(-1) / 2
        shape = (*x.shape, width)
        *index, tap = views.positions(shape)
        index[dim] += tap
        return Tensor(views.view(node_of(folded), shape, index)).max(-1)

    def index(self, x):
        dim = self.dim(x)
        chosen = node_of((x.abs() * 100).astype(np.int64) % Tensor(number(x.shape[dim], DType.int64)))
        indices = tuple(chosen if at == dim else Iota(x.shape, at) for at in range(x.ndim))
        return Tensor(indexing.gather(node_of(x), indices)) if x is self.made[0] else x

    def step(self):
        x = self.made[-1] if self.random.random() < 0.85 else self.random.choice(self.made)
        often = [self.pointwise, self.combine, self.reduce, self.linear, self.attend, self.normalise, self.permute]
        others = [self.reshape, self.reshape, self.slice, self.flip, self.pad, self.repeat, self.scan, self.index]
        others += [self.gram, self.window]
        made = self.random.choice(often + others)(x)
        if hint(math.prod(made.shape)) <= 20_000 and len(made.shape) >= 2:
            self.made.append(made)


@patch("satura.frontends.tensor.tensor.shown", lambda size: size)  # The builder hands shapes to the composites.
def random_graph(random, kind=SymbolicBuilder, steps=(1, 5)):
    a, b = (symbol(at, random.choice([1, 2, 3, 8, 17, 33])) for at in range(2))
    shape = tuple(random.sample([a, b, random.choice([3, 16, 20, a + 1, a + b])], random.choice([2, 3])))
    with guarding() as guards, tracing([np.zeros(0, np.float32), np.zeros(POOL, np.float32)], freeze=True) as traced:
        traced.inputs[0] = Input(0, shape, F32, False)
        builder = kind(random, Tensor(traced.inputs[0]), Tensor(traced.inputs[1]), [a, b])
        for _ in range(random.randint(*steps)):
            builder.step()
        output = node_of(builder.made[-1])
    return Graph(tuple(traced.inputs), (output,), tuple(guards)), traced.captured


def decode_step(capacity=300):
    """A new key and value go into their caches, and a query attends to all that are there."""
    past = symbol(0, 200, lo=0)
    keys, values = (Input(at, (2, capacity, 32), F32, False) for at in (0, 1))
    q, k, v = (Input(at, (heads, 1, 32), F32, False) for at, heads in ((2, 6), (3, 2), (4, 2)))
    at = (Iota(k.shape, 0), number(past, DType.int64, k.shape), Iota(k.shape, 2))
    new = [Scatter("set", cache, at, x) for cache, x in ((keys, k), (values, v))]
    shape = (2, past + 1, 32)
    result = linalg.attention(q, *(views.view(x, shape, views.positions(shape)) for x in new))
    return Graph((keys, values, q, k, v), (result, *new), (capacity - 1 - past,), ((1, 0), (2, 1)))
