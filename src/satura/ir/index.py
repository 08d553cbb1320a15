"""Quasi-affine index arithmetic, for the views of graphs and the addresses of values and tile programs. Every
operation simplifies with the variables' bounds, so that a reshape and its inverse leave no division behind."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from satura.ir.interned import Interned
from satura.ir.sizes import Symbol, Symbolic, at_most, divide, gcd, hint, symbols_in

_LONGEST = 48  # atoms, in an index that may still be divided again


class Var(Interned):
    """An integer in `lo..hi`, both included: a position on an axis, or a loop counter."""

    name: str
    lo: int
    hi: int

    def __post_init__(self) -> None:
        length = self.hi - self.lo + 1
        symbolic = isinstance(length, Symbolic)
        self.derive(length=length, is_symbolic=symbolic, size=max(hint(length), 2) if symbolic else length)

    length = 0  # how many values it takes
    size = 0  # the same as a plain number, which for a symbolic length is only typical
    is_symbolic = False

    @property
    def index(self) -> Index:
        return Index((), self.lo) if self.lo == self.hi else Index(((self, 1),), 0)

    def __repr__(self) -> str:
        return self.name


class Quotient(Interned):
    x: Index
    by: int

    @property
    def lo(self) -> int:
        return self.x.lo // self.by

    @property
    def hi(self) -> int:
        return self.x.hi // self.by

    def __repr__(self) -> str:
        return f"(({self.x}) // {_divisor(self.by)})"


class Remainder(Interned):
    x: Index
    by: int

    lo = 0

    @property
    def hi(self) -> int:
        return self.by - 1

    def __repr__(self) -> str:
        return f"(({self.x}) % {_divisor(self.by)})"


Atom = Var | Quotient | Remainder


class Index(Interned):
    """`offset + sum(factor * atom)` in a normal form. Build one from `Var.index`, `const` and the operators.

    Any number in it may be a symbolic size. A factor is a multiple of a tensor's sizes, so it has its hint's sign.
    """

    terms: tuple[tuple[Atom, int], ...]
    offset: int

    @cached_property
    def lo(self) -> int:
        return self.offset + sum(n * (atom.lo if hint(n) > 0 else atom.hi) for atom, n in self.terms)

    @cached_property
    def hi(self) -> int:
        return self.offset + sum(n * (atom.hi if hint(n) > 0 else atom.lo) for atom, n in self.terms)

    @cached_property
    def vars(self) -> frozenset[Var]:
        return frozenset().union(*({atom} if isinstance(atom, Var) else atom.x.vars for atom, _ in self.terms))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The symbols in its coefficients and in the bounds of its variables."""
        own = (symbols_in(x.hi) if isinstance(x, Var) else x.x.symbols | symbols_in(x.by) for x, _ in self.terms)
        return symbols_in(self.offset, *(n for _, n in self.terms)).union(*own)

    @cached_property
    def length(self) -> int:
        """How many atoms it has when written out."""
        return sum(1 if isinstance(atom, Var) else 1 + atom.x.length for atom, _ in self.terms)

    @property
    def is_long(self) -> bool:
        """Whether it is too long to divide again. Each reshape repeats the dividend, so chains grow exponentially."""
        return self.length > _LONGEST

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Var) for atom, _ in self.terms)

    def is_within(self, lo: int, hi: int) -> bool:
        """Whether its bounds prove that it stays in `lo..hi`, both included."""
        return at_most(lo, self.lo) and at_most(self.hi, hi)

    def stride(self, var: Var) -> int | None:
        """How much one step of `var` adds, or None if it stands inside a division."""
        if any(not isinstance(atom, Var) and var in atom.x.vars for atom, _ in self.terms):
            return None
        return next((n for atom, n in self.terms if atom is var), 0)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            return _normal(self.terms + other.terms, self.offset + other.offset)
        return Index(self.terms, self.offset + other)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        terms = tuple((atom, n * factor) for atom, n in self.terms) if factor else ()
        return Index(terms, self.offset * factor)

    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, by: int) -> Index:
        return _divide(self, by)[0]

    def __mod__(self, by: int) -> Index:
        return _divide(self, by)[1]

    def substitute(self, values: Mapping[Var, Index]) -> Index:
        """Replace variables, all at once, and simplify."""
        if self.vars.isdisjoint(values):
            return self
        terms: list[tuple[Atom, int]] = []
        offset = self.offset
        for atom, n in self.terms:
            match atom:
                case Var():
                    value = values.get(atom) or atom.index
                case Quotient(x, by):
                    value = x.substitute(values) // by
                case Remainder(x, by):
                    value = x.substitute(values) % by
            terms += [(inner, m * n) for inner, m in value.terms]
            offset += value.offset * n
        return _normal(terms, offset)

    def evaluate(self, values: Mapping[Var, Any]) -> Any:
        """The value at integers, or at NumPy arrays of them, which broadcast."""
        total: Any = self.offset
        for atom, n in self.terms:
            match atom:
                case Var():
                    total = total + n * values[atom]
                case Quotient(x, by):
                    total = total + n * (x.evaluate(values) // by)
                case Remainder(x, by):
                    total = total + n * (x.evaluate(values) % by)
        return total

    def __repr__(self) -> str:
        parts = [f"{atom}" if n == 1 else f"-{atom}" if n == -1 else f"{_factor(n)}*{atom}" for atom, n in self.terms]
        if self.offset or not parts:
            parts.append(str(self.offset))
        return " + ".join(parts).replace("+ -", "- ")


def _factor(n: int) -> str:
    return f"({n})" if isinstance(n, Symbolic) and len(n.terms) > 1 else str(n)


def _divisor(n: int) -> str:
    return f"({n})" if isinstance(n, Symbolic) else str(n)


def const(value: int) -> Index:
    return Index((), value)


def vars_in(indices: Iterable[Index]) -> frozenset[Var]:
    return frozenset[Var]().union(*(index.vars for index in indices))


def flatten(index: Sequence[Index], shape: Sequence[int]) -> Index:
    """The row-major address of an element."""
    address = const(0)
    for position, size in zip(index, shape, strict=True):
        address = address * size + position
    return address


def unflatten(address: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The element at a row-major address. No size may be zero."""
    index = []
    for size in reversed(shape[1:]):
        index.append(address % size)
        address = address // size
    return (address, *reversed(index)) if shape else ()


def _normal(terms: Iterable[tuple[Atom, int]], offset: int) -> Index:
    factors: dict[Atom, int] = {}
    for atom, n in terms:
        factors[atom] = factors.get(atom, 0) + n
    for atom, n in factors.items():
        if n and isinstance(atom, Remainder):
            # by * (x // by) + x % by is x.
            quotient = atom.x // atom.by
            if quotient.terms and all(factors.get(part) == m * n * atom.by for part, m in quotient.terms):
                expanded = (atom.x - quotient * atom.by) * n
                rest = [term for term in factors.items() if term[0] is not atom]
                return _normal([*rest, *expanded.terms], offset + expanded.offset)
    nonzero = sorted((term for term in factors.items() if term[1]), key=lambda term: (repr(term[0]), hint(term[0].hi)))
    return Index(tuple(nonzero), offset)


def _split(x: Index, by: int) -> tuple[Index, Index]:
    """`(a, b)` with `x = by * a + b`, where `a` takes the terms that divide evenly."""
    parts = [(atom, n, *divide(n, by)) for atom, n in x.terms]
    exact = tuple((atom, quotient) for atom, _, quotient, left in parts if left == 0)
    rest = tuple((atom, n) for atom, n, _, left in parts if left != 0)
    quotient, left = divide(x.offset, by)
    return Index(exact, quotient), Index(rest, left)


@lru_cache(maxsize=1 << 14)
def _divide(x: Index, by: int) -> tuple[Index, Index]:
    if hint(by) <= 0:
        raise ValueError(f"an index can only be divided by a positive number, not by {by}")
    exact, rest = _split(x, by)
    if rest.lo // by == rest.hi // by:
        return exact + rest.lo // by, rest - rest.lo // by * by
    # A small part that cannot carry drops out: (8*a + b) // 16 is a // 2 when b < 8.
    for unit in sorted({gcd(n, by) for _, n in rest.terms} - {1}, key=lambda n: (-hint(n), repr(n))):
        large, small = _split(rest, unit)
        carry = small.lo // unit
        if carry == small.hi // unit:
            quotient, remainder = _divide(large + carry, divide(by, unit)[0])
            return exact + quotient, remainder * unit + small - carry * unit
    quotient, remainder = Index(((Quotient(rest, by), 1),), 0), Index(((Remainder(rest, by), 1),), 0)
    match rest:
        case Index(((Quotient(inner, first), 1),), offset):
            quotient = (inner + offset * first) // (first * by)
        case Index(((Remainder(inner, first), 1),), offset) if first % by == 0:
            remainder = (inner + offset) % by
    return exact + quotient, remainder
