"""Sizes that are only known at run time: polynomials of symbols, with floor divisions. Front ends compute with
them as with ints and collect guards. Later stages ask `at_most`, which only proves, or `hint`, which only guesses."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, cast

from msgspec import Struct

from satura.errors import ShapeError, UnsupportedError

SYMBOL_LIMIT = 2**29  # a symbol's usual limit, under which a sum of a few positions fits 32 bits
FIRST_DECIDED = 1 << 20  # Data decides the symbols from this number on, and the inputs' shapes those below it.
_HUGE = 2**44

if TYPE_CHECKING:
    _Number = int
else:
    _Number = Struct  # Not an int, so that nothing can take it for its hint unnoticed.


class Symbol(Struct, frozen=True, tag=True, cache_hash=True):
    """Entry `number` of the sizes that a call is given. Programs are tuned for `hint`."""

    number: int
    hint: int
    lo: int
    hi: int

    def __repr__(self) -> str:
        return f"s{self.number}"


class Floor(Struct, frozen=True, tag=True, cache_hash=True):
    """`x // by`, where `by` is positive."""

    x: Size
    by: Size

    def __repr__(self) -> str:
        return f"({_bracketed(self.x)} // {_bracketed(self.by)})"


Product = tuple[Symbol | Floor, ...]


class Symbolic(_Number, frozen=True, cache_hash=True, dict=True):  # type: ignore[call-arg]
    """A polynomial that stands wherever an int does. Build one from `symbol` and the operators.

    `==` means equal for all values of the symbols. A comparison, or `int()`, is proved from the symbols' ranges if
    it can be. Otherwise it is answered at the hints, and `guarding` records a guard; outside it, that is an error.
    """

    terms: tuple[tuple[Product, int], ...]

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        factors = {factor for product, _ in self.terms for factor in product}
        return frozenset[Symbol]().union(*({x} if isinstance(x, Symbol) else symbols_in(x.x, x.by) for x in factors))

    @cached_property
    def hint(self) -> int:
        return evaluate(self, {x.number: x.hint for x in self.symbols})

    def __add__(self, other: Any) -> Any:
        if not is_size(other):
            return float(self) + other if isinstance(other, float) else NotImplemented
        return _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Any) -> Any:
        if not is_size(other):
            return float(self) * other if isinstance(other, float) else NotImplemented
        return _sum((_times(a, b), m * n) for a, m in self.terms for b, n in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, by: Any) -> Any:
        return _floor(self, by) if is_size(by) or isinstance(by, float) else NotImplemented

    def __rfloordiv__(self, x: Any) -> Any:
        return _floor(x, self)

    def __mod__(self, by: Any) -> Any:
        return self - self // by * by

    def __rmod__(self, x: Any) -> Any:
        return x - x // self * self

    def __pow__(self, power: Any) -> Any:  # type: ignore[override]
        return math.prod([self] * power) if isinstance(power, int) and power >= 0 else float(self) ** power

    def __truediv__(self, by: Any) -> Any:
        return float(self) / by

    def __rtruediv__(self, x: Any) -> Any:
        return x / float(self)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __le__(self, other: Any) -> bool:
        return other > 0 if other in (math.inf, -math.inf) else _holds(_rounded(other, math.floor) - self)

    def __ge__(self, other: Any) -> bool:
        return other < 0 if other in (math.inf, -math.inf) else _holds(self - _rounded(other, math.ceil))

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __index__(self) -> int:
        if any(x.number >= FIRST_DECIDED for x in self.symbols):
            raise UnsupportedError("it needs a size while compiling that data decides")
        equal(self, self.hint)
        return self.hint

    def __repr__(self) -> str:
        parts = ["*".join([str(n)] * (n != 1 or not product) + list(map(repr, product))) for product, n in self.terms]
        return " + ".join(re.sub(r"^-1\*", "-", part) for part in parts).replace("+ -", "- ")


Size = int | Symbolic
Guards = dict[int, int | None]  # A guard that keeps two sizes apart has their difference as its value.

_guards: ContextVar[Guards | None] = ContextVar("guards", default=None)


def symbol(number: int, hint: int, lo: int = 1, hi: int | None = None) -> int:
    hi = min(hi or _HUGE, SYMBOL_LIMIT if hint <= SYMBOL_LIMIT else _HUGE)
    if not lo <= hint <= hi:
        raise ShapeError(f"a size of {hint} is outside its range, {lo} to {hi}")
    return _sum([((Symbol(number, hint, lo, hi),), 1)])


def is_size(x: object) -> bool:
    return hasattr(x, "__index__") and getattr(x, "ndim", 0) == 0


def symbols_in(*sizes: int) -> frozenset[Symbol]:
    return frozenset[Symbol]().union(*(x.symbols for x in sizes if isinstance(x, Symbolic)))


def hint(x: int) -> int:
    """A typical value, for choices that cannot make an answer wrong."""
    return x.hint if isinstance(x, Symbolic) else x


def evaluate(x: int, values: Sequence[int] | Mapping[int, int]) -> int:
    """`x`, given the value of each symbol by its number."""
    if not isinstance(x, Symbolic):
        return x
    total = 0
    for product, n in x.terms:
        term = n
        for each in product:
            if isinstance(each, Symbol):
                term *= values[each.number]
            else:
                term *= evaluate(each.x, values) // max(evaluate(each.by, values), 1)  # Guards refuse a divisor < 1.
        total += term
    return total


@contextmanager
def guarding() -> Iterator[Guards]:
    """Collect the guards that comparisons in the block rely on: sizes that must not be negative, as a dict's keys."""
    guards: Guards = {}
    token = _guards.set(guards)
    try:
        yield guards
    finally:
        _guards.reset(token)


def at_most(a: int, b: int) -> bool:
    """Whether `a <= b` can be proved for all values of the symbols."""
    gap = b - a
    return gap.hint >= 0 and _least(gap) >= 0 if isinstance(gap, Symbolic) else gap >= 0


def equal(a: int, b: int) -> bool:
    """Whether two sizes are equal at the hints, with a guard that keeps it so."""
    gap = a - b
    if hint(gap) == 0:
        return gap >= 0 and gap <= 0
    if not (at_most(gap, -1) or at_most(1, gap)):
        _holds(apart := gap * gap - 1)
        if (guards := _guards.get()) and apart in guards:
            del guards[apart]  # It goes last, where a front end looks for the cause of an error.
            guards[apart] = gap
    return False


def divide(x: int, by: int) -> tuple[int, int]:
    """`(q, r)` with `x = q * by + r`, and no new floor in either. For two ints that is `divmod`."""
    if not isinstance(x, Symbolic) and not isinstance(by, Symbolic):
        return divmod(x, by)
    (lead, unit), quotient = _terms(by)[0], 0
    while found := next(((p, n) for p, n in _terms(x) if _goes_into(lead, p) and (n % unit == 0 or not p)), None):
        step = _sum([(_without(found[0], lead), found[1] // unit)])
        if step == 0:
            break
        quotient, x = quotient + step, x - step * by
    return quotient, x


def gcd(a: int, b: int) -> int:
    """A common divisor: the greatest, if one divides the other or each has a single term."""
    if not isinstance(a, Symbolic) and not isinstance(b, Symbolic):
        return math.gcd(a, b)
    for small, large in ((a, b), (b, a)):
        if small != 0 and divide(large, small)[1] == 0:
            return small if hint(small) >= 0 else -small
    terms = [*_terms(a), *_terms(b)]
    shared = terms[0][0]
    for product, _ in terms:
        shared = _without(shared, _without(shared, product))
    return _sum([(tuple(x for x in shared if isinstance(x, Symbol) and x.lo > 0), math.gcd(*(n for _, n in terms)))])


def _holds(x: int) -> bool:
    """Whether `x >= 0` at the hints. Unless that can be proved, a guard is recorded."""
    holds = hint(x) >= 0
    guard = x if holds else -1 - x
    if not at_most(0, guard):
        if (guards := _guards.get()) is None:
            raise ShapeError(f"whether {x} >= 0 is only known at run time")
        guards.setdefault(guard)
    return holds


def _rounded(x: Any, rounding: Any) -> int:
    return cast(int, x if isinstance(x, Symbolic) else rounding(x))


def _terms(x: int) -> Sequence[tuple[Product, int]]:
    return x.terms if isinstance(x, Symbolic) else [((), operator.index(x))]


def _sum(terms: Iterable[tuple[Product, int]]) -> int:
    """The normal form of a sum. Terms of highest degree come first, which is the order that long division needs."""
    totals: dict[Product, int] = {}
    for product, n in terms:
        totals[product] = totals.get(product, 0) + n
    nonzero = [(product, n) for product, n in totals.items() if n]
    if not any(product for product, _ in nonzero):
        return totals.get((), 0)
    return Symbolic(tuple(sorted(nonzero, key=_rank) if len(nonzero) > 1 else nonzero))  # type: ignore[call-overload,no-any-return]


def _rank(term: tuple[Product, int]) -> tuple[int, list[str]]:
    return -len(term[0]), list(map(_name, term[0]))


_name = lru_cache(maxsize=1 << 10)(repr)


def _times(a: Product, b: Product) -> Product:
    return tuple(sorted(a + b, key=_name)) if a and b else a + b


def _without(product: Product, part: Product) -> Product:
    rest = list(product)
    for factor in part:
        if factor in rest:
            rest.remove(factor)
    return tuple(rest)


def _goes_into(part: Product, product: Product) -> bool:
    return len(_without(product, part)) == len(product) - len(part)


def _floor(x: int, by: int) -> int:
    if hint(by) < 0:
        return _floor(-x, -by)
    # Past the front ends, a divisor is made of a graph's sizes, which its guards keep positive.
    if hint(by) == 0 or (_guards.get() is not None and by <= 0):
        raise ZeroDivisionError(f"{x} is divided by zero")
    return _simplified_floor(x, by)


@lru_cache(maxsize=1 << 12)
def _simplified_floor(x: int, by: int) -> int:
    quotient, rest = divide(x, by)
    for carry in (0, -1, 1):
        left = rest - carry * by
        # A divisor is at least one, so whatever is at least `by - 1` is not negative.
        if (at_most(0, left) or at_most(by - 1, left)) and (left == 0 or at_most(left, by - 1)):
            return quotient + carry
    if (common := gcd(rest, by)) != 1:
        return quotient + divide(rest, common)[0] // divide(by, common)[0]
    match _terms(rest):
        case [((Floor(inner, first),), 1), *others] if not any(product for product, _ in others):
            return quotient + (inner + _sum(others) * first) // (first * by)
    return quotient + _sum([((Floor(rest, by),), 1)])


@lru_cache(maxsize=1 << 14)
def _least(x: int) -> int:
    """A lower bound. Taken as linear in one factor, `x` is least at one end of that factor's range."""
    if not isinstance(x, Symbolic):
        return x
    factors = [factor for product, _ in x.terms for factor in product]
    factor = next((each for each in factors if isinstance(each, Floor)), factors[0])
    slope = _sum((_without(product, (factor,)), n) for product, n in x.terms if factor in product)
    rest = _sum(term for term in x.terms if factor not in term[0])
    bound = min(_least(rest + slope * end) for end in _range(factor))
    if isinstance(factor, Floor) and isinstance(by := factor.by, int):
        # by * (x // by) lies between x - by + 1 and x.
        for sign, edge in ((1, factor.x - by + 1), (-1, factor.x)):
            if _least(slope * sign) >= 0:
                bound = max(bound, -(-_least(rest * by + slope * edge) // by))
    return bound


def _range(factor: Symbol | Floor) -> tuple[int, int]:
    if isinstance(factor, Symbol):
        return factor.lo, factor.hi
    divisors = max(_least(factor.by), 1), max(-_least(-factor.by), 1)
    ends = [x // by for x in (_least(factor.x), -_least(-factor.x)) for by in divisors]
    return min(ends), max(ends)


def _bracketed(x: int) -> str:
    return f"({x})" if isinstance(x, Symbolic) and (len(x.terms) > 1 or "*" in repr(x)) else repr(x)
