"""Index arithmetic against plain integers."""

import itertools
import pickle
import random

import pytest

from satura.ir.index import Var, const, flatten, unflatten


def variables(rng):
    starts = [rng.choice([0, 0, 0, -3, 2]) for _ in range(3)]
    return [Var(name, lo, lo + rng.choice([0, 1, 2, 3, 5, 7])) for name, lo in zip("abc", starts, strict=True)]


def expression(rng, names, depth):
    """An Index, and the same arithmetic as a function of a point."""
    if depth == 0:
        var, n = rng.choice(names), rng.randint(-9, 9)
        return (var.index, lambda at: at[var]) if rng.random() < 0.85 else (const(n), lambda at: n)
    x, f = expression(rng, names, depth - 1)
    y, g = expression(rng, names, rng.randrange(depth))
    n, by = rng.choice([-8, -3, -1, 0, 2, 3, 4, 6, 8, 12]), rng.choice([1, 2, 3, 4, 6, 8, 12])
    return rng.choice(
        [
            (x + y, lambda at: f(at) + g(at)),
            (x - y, lambda at: f(at) - g(at)),
            (n - x, lambda at: n - f(at)),
            (x * n + y, lambda at: f(at) * n + g(at)),
            (x // by, lambda at: f(at) // by),
            (x % by, lambda at: f(at) % by),
            (x // by * by + x % by + y, lambda at: f(at) + g(at)),
        ]
    )


def points(names):
    for values in itertools.product(*(range(var.lo, var.hi + 1) for var in names)):
        yield dict(zip(names, values, strict=True))


@pytest.mark.parametrize("seed", range(10))
def test_simplified_expressions_keep_their_value_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(100):
        names = variables(rng)
        index, exact = expression(rng, names, 5)
        for at in points(names):
            assert index.lo <= index.evaluate(at) == exact(at) <= index.hi


@pytest.mark.parametrize("seed", range(5))
def test_substitution_is_composition(seed):
    rng = random.Random(seed)
    for _ in range(60):
        names = variables(rng)
        inner = [expression(rng, names, 2) for _ in range(2)]
        holes = [Var(f"h{n}", index.lo, index.hi) for n, (index, _) in enumerate(inner)]
        outer, exact = expression(rng, holes, 4)
        composed = outer.substitute({hole: index for hole, (index, _) in zip(holes, inner, strict=True)})
        for at in points(names):
            want = exact({hole: f(at) for hole, (_, f) in zip(holes, inner, strict=True)})
            assert composed.lo <= composed.evaluate(at) == want <= composed.hi


@pytest.mark.parametrize("there", [(120,), (4, 30), (5, 24), (2, 2, 2, 15), (10, 3, 4), (1, 120, 1)])
def test_a_reshape_and_its_inverse_leave_no_division(there):
    shape = (4, 5, 6)
    index = tuple(Var(f"d{dim}", 0, size - 1).index for dim, size in enumerate(shape))
    assert unflatten(flatten(unflatten(flatten(index, shape), there), there), shape) == index


def test_stride_is_unknown_inside_a_division():
    a, b, c = (Var(name, 0, 9) for name in "abc")
    index = a.index * 3 + b.index // 2
    assert (index.stride(a), index.stride(b), index.stride(c)) == (3, None, 0)


def test_equal_indices_are_one_object():
    a, b = Var("a", 0, 9).index, Var("b", 0, 9).index
    assert a + b is b + a
    assert pickle.loads(pickle.dumps((a + b) // 4)) is (a + b) // 4


def test_division_needs_a_positive_divisor():
    with pytest.raises(ValueError, match="positive"):
        Var("a", 0, 9).index // 0
