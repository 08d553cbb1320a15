"""Symbolic sizes against the same arithmetic on plain integers."""

import operator
from itertools import product
from random import Random

import pytest

from satura.errors import ShapeError
from satura.ir.graph.specialise import solve
from satura.ir.index import Var, flatten, unflatten
from satura.ir.sizes import at_most, equal, evaluate, guarding, symbol

A, B = symbol(0, 3, hi=9), symbol(1, 5, lo=2, hi=12)
POINTS = list(product(range(1, 10), range(2, 13)))


def random_size(random, depth):
    """A size, and a function that computes it from the symbols' values."""
    if depth == 0:
        n = random.randint(-4, 9)
        return random.choice([(A, lambda a, b: a), (B, lambda a, b: b), (n, lambda a, b: n)])
    x, f = random_size(random, depth - 1)
    op = random.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
    y, g = random_size(random, random.randrange(depth))
    if op in (operator.floordiv, operator.mod) and min(g(*point) for point in POINTS) < 1:
        op = operator.add
    return op(x, y), lambda a, b: op(f(a, b), g(a, b))


@pytest.mark.parametrize("seed", range(4))
def test_arithmetic_and_proofs_hold_at_every_point(seed):
    random = Random(seed)
    for _ in range(100):
        size, exact = random_size(random, 3)
        values = [exact(*point) for point in POINTS]
        assert [evaluate(size, point) for point in POINTS] == values
        assert not at_most(min(values) + 1, size)
        assert not at_most(size, max(values) - 1)


@pytest.mark.parametrize("ask", [operator.lt, operator.le, operator.gt, operator.ge, equal, lambda x, y: int(x)])
def test_an_answer_holds_wherever_its_guards_do(ask):
    random = Random(0)
    for _ in range(40):
        (x, f), (y, g) = random_size(random, 2), random_size(random, 1)
        with guarding() as guards:
            answer = ask(x, y)
        served = [point for point in POINTS if all(evaluate(guard, point) >= 0 for guard in guards)]
        assert (3, 5) in served
        assert {ask(f(*point), g(*point)) for point in served} == {answer}


def test_what_can_be_proved_needs_no_guard():
    with guarding() as guards:
        assert A * B >= A
        assert B // 2 * 2 <= B
        assert (6 * A * B + 6 * B) // (2 * B) == 3 * A + 3
        assert (A * B - 1) // B == A - 1
        assert not equal(A + B, 2)
    assert not guards


def test_a_question_that_cannot_be_proved_is_an_error_outside_a_trace():
    with pytest.raises(ShapeError, match="only known at run time"):
        assert A < 4


def test_a_reshape_and_its_inverse_leave_no_division():
    shape = (A, B + 1, 8)
    index = tuple(Var(name, 0, size - 1).index for name, size in zip("ijk", shape, strict=True))
    assert unflatten(flatten(index, shape), shape) == index


def test_symbols_are_read_off_shapes():
    assert solve([(2 * A + 1, 7), (A * B, B)], [(9, 7), (24, 6)]) == [4, 6]
