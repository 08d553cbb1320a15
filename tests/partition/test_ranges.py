"""The range analysis narrows integers and drops checks, and changes no result."""

from random import Random

import numpy as np
import pytest
from extraction import trace
from seeds import seeds

import satura
from satura import Tensor
from satura.ir.dtypes import DType
from satura.ir.values.nodes import Apply, Lookup, walk
from satura.partition.naming import name_axes

TABLE = np.arange(50, dtype=np.float32)
EXTREMES = np.int64([0, 1, -1, 49, 50, 2**31 - 1, 2**31, -(2**31) - 1, 2**32 + 3, 2**63 - 1, -(2**63)])


def values_of(function, *arrays):
    return walk(name_axes(trace(function, *arrays)[0]))


@pytest.mark.parametrize(
    ("index", "is_checked"),
    [
        (lambda i: i, True),
        (lambda i: i.clamp(0, 49), False),
        (lambda i: i.clamp(0, 50), True),
        (lambda i: i % 50, False),
        (lambda i: i.abs().clamp(max=49), True),  # The lowest integer is its own absolute value.
        (lambda i: i.astype(np.uint8).astype(np.int64) // 6, False),
        (lambda i: (Tensor.arange(11).astype(np.float32) * 4.9).astype(np.int64), False),
        (lambda i: (Tensor.arange(11).astype(np.float32) * 5).astype(np.int64), True),
        (lambda i: i.astype(np.float32).exp().clamp(0, 49).astype(np.int64), True),  # It might be NaN.
    ],
)
def test_only_an_index_that_may_be_out_of_range_is_checked(index, is_checked):
    values = values_of(lambda x, i: x.gather(0, index(i)), TABLE, EXTREMES)
    assert any(isinstance(x, Apply) and x.fn == "below" for x in values) == is_checked
    assert [x.offset.dtype for x in values if isinstance(x, Lookup)] == [DType.int32]


@pytest.mark.parametrize("shape", [(50,), (50, 16)])
def test_an_index_is_checked_before_it_is_narrowed(shape):
    x, index = np.zeros(shape, np.float32), np.zeros(20, np.int64)
    fast = satura.compile(lambda x, i: x[i], x, index, budget=0)
    for bad in (50, -51, 2**32 + 3, -(2**63)):
        index[11] = bad
        with pytest.raises(IndexError):
            fast(x, index)


def random_arithmetic(seed, x, position, where):
    """int64 arithmetic whose ranges lie around the limits of 32 bits, for NumPy and for Tensor."""
    random, made = Random(seed), [x, position]
    numbers = [1, 3, 50, 46341, 2**30, 2**31 - 1, 2**31, 2**40]

    def clip(a, low, high):
        return a.clamp(low, high) if isinstance(a, Tensor) else a.clip(low, high)

    for _ in range(30):
        a, b, n = random.choice(made), random.choice(made), random.choice(numbers)
        steps = [a + b, a - b, a * b, a + n, a * n, -a, abs(a), a // n, a % n, a & n, clip(a, -n, n), clip(a, 0, n)]
        steps += [where(a < b, a, n), where(a <= n, b, a), a.astype(np.int16).astype(np.int64)]
        made.append(random.choice([*steps, clip(a, -n, n).sum(0) + b]))
    return made[-8:]


@pytest.mark.parametrize("seed", seeds(2, 100))
def test_random_arithmetic_near_the_limits(seed):
    def function(x):
        return random_arithmetic(seed, x, Tensor.arange(11), lambda c, a, b: c.where(a, b))

    found = satura.compile(function, EXTREMES, budget=0)(EXTREMES)
    with np.errstate(over="ignore"):
        np.testing.assert_equal(list(found), random_arithmetic(seed, EXTREMES, np.arange(11), np.where))
