"""Quasi-affine index arithmetic, in a normal form with bounds.

An `Index` is a constant plus integer multiples of atoms, and an atom is a variable or the floor
quotient or remainder of an `Index` by a constant. Every operation simplifies with the variables'
bounds, so that a reshape and its inverse leave no division behind.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from math import gcd
from typing import Any

from satura.ir.interned import Interned

_LONGEST = 48  # atoms, in an index that may still be divided again


class Var(Interned):
    """An integer in `lo..hi`, both included: a position on an axis, a loop counter or a symbolic size."""

    name: str
    lo: int
    hi: int

    def __post_init__(self) -> None:
        self.derive(size=self.hi - self.lo + 1)

    size = 0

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
        return f"(({self.x}) // {self.by})"


class Remainder(Interned):
    x: Index
    by: int

    lo = 0

    @property
    def hi(self) -> int:
        return self.by - 1

    def __repr__(self) -> str:
        return f"(({self.x}) % {self.by})"


Atom = Var | Quotient | Remainder


class Index(Interned):
    """`offset + sum(factor * atom)`. Build one from `Var.index`, `const` and the operators."""

    terms: tuple[tuple[Atom, int], ...]
    offset: int

    @cached_property
    def lo(self) -> int:
        return self.offset + sum(n * (atom.lo if n > 0 else atom.hi) for atom, n in self.terms)

    @cached_property
    def hi(self) -> int:
        return self.offset + sum(n * (atom.hi if n > 0 else atom.lo) for atom, n in self.terms)

    @cached_property
    def vars(self) -> frozenset[Var]:
        return frozenset().union(*({atom} if isinstance(atom, Var) else atom.x.vars for atom, _ in self.terms))

    @cached_property
    def length(self) -> int:
        """How many atoms it has when written out."""
        return sum(1 if isinstance(atom, Var) else 1 + atom.x.length for atom, _ in self.terms)

    @property
    def is_long(self) -> bool:
        """A quotient and a remainder each repeat their dividend, so a chain of them must end before it explodes."""
        return self.length > _LONGEST

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Var) for atom, _ in self.terms)

    def stride(self, var: Var) -> int | None:
        """How much one step of `var` adds, or None if it stands inside a division."""
        if any(not isinstance(atom, Var) and var in atom.x.vars for atom, _ in self.terms):
            return None
        return next((n for atom, n in self.terms if atom is var), 0)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.offset + other)
        return _normal(self.terms + other.terms, self.offset + other.offset)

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
        parts = [f"{atom}" if n == 1 else f"-{atom}" if n == -1 else f"{n}*{atom}" for atom, n in self.terms]
        if self.offset or not parts:
            parts.append(str(self.offset))
        return " + ".join(parts).replace("+ -", "- ")


def const(value: int) -> Index:
    return Index((), value)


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
                whole = (atom.x - quotient * atom.by) * n
                rest = [term for term in factors.items() if term[0] is not atom]
                return _normal([*rest, *whole.terms], offset + whole.offset)
    kept = sorted((term for term in factors.items() if term[1]), key=lambda term: (repr(term[0]), term[0].hi))
    return Index(tuple(kept), offset)


def _split(x: Index, by: int) -> tuple[Index, Index]:
    """`(a, b)` with `x = by * a + b`, where `a` takes the terms that divide evenly."""
    whole = tuple((atom, n // by) for atom, n in x.terms if n % by == 0)
    rest = tuple((atom, n) for atom, n in x.terms if n % by)
    return Index(whole, x.offset // by), Index(rest, x.offset % by)


@lru_cache(maxsize=1 << 14)
def _divide(x: Index, by: int) -> tuple[Index, Index]:
    if by <= 0:
        raise ValueError(f"an index can only be divided by a positive number, not by {by}")
    whole, rest = _split(x, by)
    if rest.lo // by == rest.hi // by:
        return whole + rest.lo // by, rest - rest.lo // by * by
    # A small part that cannot carry drops out: (8*a + b) // 16 is a // 2 when b < 8.
    for unit in sorted({gcd(n, by) for _, n in rest.terms} - {1}, reverse=True):
        large, small = _split(rest, unit)
        carry = small.lo // unit
        if carry == small.hi // unit:
            quotient, remainder = _divide(large + carry, by // unit)
            return whole + quotient, remainder * unit + small - carry * unit
    quotient, remainder = Index(((Quotient(rest, by), 1),), 0), Index(((Remainder(rest, by), 1),), 0)
    match rest:
        case Index(((Quotient(inner, first), 1),), offset):
            quotient = (inner + offset * first) // (first * by)
        case Index(((Remainder(inner, first), 1),), offset) if first % by == 0:
            remainder = (inner + offset) % by
    return whole + quotient, remainder
