"""Programs of the kinds that compilers get wrong, as native code against eager PyTorch.

Each case gives a function and its arguments for a size `n`. With symbolic sizes, it is then called at a second size.
"""

import math

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import arange, rand, randint, randn, tensor
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.slow

INF, NAN = math.inf, math.nan
CASES = {}


def case(make_args):
    def enter(fn):
        CASES[fn.__name__] = fn, make_args
        return fn

    return enter


def odd(*shape):
    return tensor([NAN, INF, -INF, 0.0, -0.0, 1.0])[randint(6, shape)].where(rand(shape) < 0.3, randn(shape))


def windows(n, *starts, step=1):
    pool = randn(4 * n)
    return [pool[start : start + n * step : step] for start in starts]


@case(
    lambda n: [randint(-128, 128, (n,), dtype=torch.int8), randint(256, (n,), dtype=torch.uint8), tensor(2.5).double()]
)
def promotion(a, b, scalar):
    flag = a > 0
    return (
        a + b,
        a * scalar,
        b.half() * scalar,
        flag + flag,
        flag * 3,
        b - 1.5,
        a < b,
        torch.where(flag, a, 0.5),
        b > -1,
    )


@case(lambda n: [randint(-(2**62), 2**62, (n,)), randint(2**24, 2**31, (n,), dtype=torch.int32)])
def large_integers(a, b):
    return a + 1 > a, a * a, b * b // 7, b == b.float(), a.sum(), b.sum(), a % 2**40, a >> 61, (a + 2**53 + 1).int()


@case(lambda n: [randint(-50, 50, (n,)), randint(1, 9, (n,)) * (randint(2, (n,)) * 2 - 1)])
def integer_division(a, b):
    n = a.shape[0]
    return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b, -7 // b, a // -n, a % (3 - n), a // 4 * 4


@case(lambda n: [tensor([-128] * n, dtype=torch.int8), randint(1, 5, (n,), dtype=torch.int8)])
def least_integer(a, b):
    return a.abs(), -a, a // b, a % -b, a.abs() > 0, (a - b).float(), a << b, a >> (b + 6)


@case(lambda n: [arange(n) - 4])
def index_arithmetic_below_zero(x):
    at = arange(x.shape[0]) - 5
    return at // 3, at % -3, at.div(3, rounding_mode="trunc"), x[at], x[(at * 3) % x.shape[0]], (at * at).to(torch.int8)


@case(lambda n: [odd(n, 5), odd(n, 5)])
def special_values(a, b):
    return a - a, a / a, (a * 0).sum(1), a % b, a // b, a.pow(b), a != a, ~(a < b), a.clamp(b, b + 1), 1 / (0 - a * 0)


@case(lambda n: [odd(n, 7)])
def special_values_in_folds(x):
    orders = x.max(1), x.amin(0), x.cummax(0), x.sort(dim=1, stable=True)
    return *orders, x.softmax(1), x.logsumexp(1), x.var(1), x.nansum(0)


@case(lambda n: [odd(n, 6), odd(6, 3), rand(n, 6) > 0.5])
def special_values_in_products(a, b, keep):
    return a @ b, (a * keep) @ b, a.where(keep, 0) @ b, a.tril() @ b, F.pad(a[:, 1:], (1, 0)) @ b


@case(lambda n: [randn(n, 0), randn(0, 3), tensor([], dtype=torch.int64)])
def empty(a, b, at):
    joined = torch.cat([a, a.sum(1, keepdim=True)], 1)
    return a.mean(1), a.any(1), (a @ b).softmax(1), joined, b[at], (a @ b).index_add(0, at, b), a.cumsum(0), b.var(0)


@case(lambda n: [randn(n, 4)])
def slices_that_are_empty_at_one_size(x):
    return x[7:].sum(0), torch.cat([x[7:], x[:2]]) * 2, x[: x.shape[0] - 7].exp(), x[-9:].sum(1)


@case(lambda n: [tensor(-2.5), tensor(2), randn(n)])
def no_dims(s, at, x):
    x.index_put_((at,), s)
    s.mul_(x.take(at - 3))
    folds = s.sum(0), s.argmax(), s.var(), s.amax(-1)
    return *folds, s.flip(0), s.expand(3) + 1, x.index_select(0, at), s.unsqueeze(-1).squeeze(0)


@case(lambda n: [randn(n, 4), tensor([-1, 2, -1, 0, 2, -n])])
def repeated_and_negative_indices(x, at):
    rows = x[at]
    x.index_put_((at,), rows, accumulate=True)
    x[at, at % 4] += 1
    return (
        rows,
        x[at[:, None], at % 3 - 3],
        x.index_fill(0, at, 5),
        x.scatter_reduce(0, (at % 3).expand(4, 6).T, rows, "amax"),
    )


@case(lambda n: [torch.randperm(n)])
def an_index_that_is_written_through_itself(x):
    x[x.clone()] = arange(x.shape[0])
    return x[x]


@case(lambda n: [randn(n, 5), tensor([1, 3]), randn(2, 5)])
def state_read_before_and_after_a_scatter(x, at, new):
    before = x.sum(0)
    old = x[at]
    x[at] = new + old.flip(0)
    between = x.T @ x
    x[at + 1] = x[at] * 2
    return before, old, between, x.flip(0)


@case(lambda n: [randn(n + 9, 6)])
def slices_written_from_their_neighbours(x):
    x[1:3] = x[:2].clone()
    x[0] = x[2] + x[-1]
    x[:, 1] = x[:, 0].flip(0)
    x[3][2:4].mul_(x[2, :2])
    x[-2:, ::2] += 1
    return x.sum(1)


@case(lambda n: [randn(n), randn(n), randn(n)])
def rotation_of_three(a, b, c):
    first = a.clone()
    a.copy_(b)
    b.copy_(c)
    c.copy_(first)
    return first, b


@case(lambda n: [randn(n), randn(n)])
def one_value_into_two_arguments(a, b):
    value = a * b
    a.copy_(value)
    b.copy_(value)
    return value, a[1:]


@case(lambda n: [randn(5, n).T, randn(n, 9)[:, 1::2], randint(9, (n,))])
def writes_to_strided_arguments(a, b, c):
    a[1] = 3
    a.add_(b[:, :1])
    b.mul_(a[:, 1:])
    c.copy_(a[:, 0] * 3)
    return a.sum(0)


@case(lambda n: [randn(n, n)])
def writes_through_views(x):
    x.diagonal().zero_()
    x.T[0].add_(x[1])
    x.view(-1)[::3] = 2
    x.unsqueeze(0).squeeze(0).flip(0).neg_()
    x.copy_(x.roll(1, 1).cumsum(0))
    return x.t()


@case(lambda n: windows(n, 0, 1, step=2))
def interleaved_arguments(even, others):
    even.add_(others)
    others.mul_(even)
    return even - others


@case(lambda n: windows(n, 0, n, 3))
def neighbouring_and_overlapping_arguments(a, b, both):
    a.mul_(2)
    seen = both.clone()
    b.zero_()
    return seen + both


@case(lambda n: [randn(n)] * 2)
def one_tensor_twice(a, b):
    a.add_(1)
    return a * b


@case(lambda n: [randn(n + 4).unfold(0, 5, 1), randn(n, 1).expand(n, 5), randn(3, n, 5)[1].flip(0)])
def inputs_that_overlap_themselves(a, b, c):
    return a @ b.T, (a + b).reshape(-1)[3:], b.contiguous(), b.sum(), c.T.reshape(-1) * 1


@case(lambda n: [randn(n, 4)])
def a_view_sees_a_later_write(x):
    y = x * 2
    row, whole = y[0], y.view(-1)
    y.relu_()
    whole[1] = 9
    return row, whole, y.clone().t_(), y.detach()


@case(lambda n: [randn(2, n, 3)])
def sizes_as_numbers(x):
    n = x.shape[1]
    return (
        x / math.sqrt(n),
        x * (n // 2 - 5),
        x.new_full((n % 3 + 1,), n),
        torch.linspace(0, 1, n),
        x.tril(4 - n),
        n / 2,
    )


@case(lambda n: [randn(1, 2, n, n + 3), randn(3, 2, 3, 3)])
def windows_over_odd_lengths(x, w):
    y = F.conv2d(x, w, stride=2, padding=1)
    back = F.conv_transpose2d(y, w, stride=2, padding=1)
    return back, F.max_pool2d(x, 3, 2, ceil_mode=True), F.adaptive_avg_pool2d(x, 3), F.interpolate(y, scale_factor=1.5)


@case(lambda n: [randn(n, 6)])
def reshapes_across_a_symbolic_size(x):
    flat = x.T.reshape(-1)
    return (
        flat.view(-1, 3).sum(0),
        flat.roll(4).view(x.shape) * 1,
        torch.cat(flat.chunk(4)[::-1]),
        x.repeat(2, 2).T.flatten(),
    )


@case(lambda n: [(randn(n, 300) * 100).half(), randn(n).bfloat16()])
def sixteen_bits(h, b):
    return (
        (h * h).isinf(),
        h.float().half().sum(1),
        (b + 256) - 256,
        b.to(torch.int8),
        h.amax(1) > 0.1,
        (h * 1000).bool(),
    )


def observed(fn, make_args, n):
    torch.manual_seed(n)
    args = make_args(n)
    found = tree_leaves([fn(*args), args])
    tensors = [x for x in found if isinstance(x, torch.Tensor) and x.numel()]
    return found, [[x.untyped_storage()._cdata == y.untyped_storage()._cdata for y in tensors] for x in tensors]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_it_behaves_as_in_eager(name, dynamic):
    fn, make_args = CASES[name]
    torch.compiler.reset()
    fast = torch.compile(fn, backend="satura", fullgraph=True, dynamic=dynamic, options={"budget": 0, "strict": True})
    for n in (19, 7) if dynamic else (19,):
        (got, got_sharing), (want, want_sharing) = observed(fast, make_args, n), observed(fn, make_args, n)
        torch.testing.assert_close(got, want, rtol=1e-3 if "sixteen" in name else 1e-4, atol=1e-5, equal_nan=True)
        assert got_sharing == want_sharing
