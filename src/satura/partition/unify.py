"""Unification of axes: takes pairs of indices, and renames and splits axes to make them equal. `naming` calls it."""

from collections.abc import Iterable, Sequence
from itertools import count
from math import prod

from satura.ir.index import Index, Var
from satura.ir.sizes import divide, gcd


class AxisUnifier:
    """The axes of one region, each either still in use or replaced by an index of others."""

    def __init__(self) -> None:
        self._numbers = count()
        self._replaced: dict[Var, Index] = {}
        self._scopes: list[Sequence[Var]] = []
        self.pinned: set[Var] = set()  # Axes whose order matters. They stay as they are.

    def fresh(self, size: int) -> Var:
        return Var(f"a{next(self._numbers):03}", 0, size - 1)

    def keep_apart(self, axes: Iterable[Var]) -> None:
        """These axes vary at the same time, so no two of them may become one."""
        self._scopes.append(list(axes))

    def resolve(self, index: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(position.substitute(self._replaced) for position in index)

    def parts(self, axes: Iterable[Var]) -> tuple[Var, ...]:
        """The axes that `axes` have been renamed or split into, outermost first."""
        resolved = self.resolve([axis.index for axis in axes])
        return tuple(part for position in resolved for part in reversed(_digits(position) or []))

    def split_divisions(self, index: Sequence[Index]) -> None:
        """Split axes until no division in `index` can be removed that way."""
        while split := next(filter(None, map(self._useful_split, self.resolve(index))), None):
            self._split(*split)

    def unify(self, first: Sequence[Index], second: Sequence[Index]) -> bool:
        """Make two indices equal by renaming and splitting axes, or change nothing."""
        before = dict(self._replaced)
        if all(map(self._unify, first, second)) and all(map(self._is_apart, self._scopes)):
            return True
        self._replaced = before
        return False

    def _is_apart(self, scope: Sequence[Var]) -> bool:
        """Whether the scope still has all of its positions: no two axes, nor two parts of one, have become one."""
        return prod(part.length for part in set(self.parts(scope))) == prod(axis.length for axis in scope)

    def _unify(self, first: Index, second: Index) -> bool:
        while True:
            first, second = self.resolve((first, second))
            if first is second:
                return True
            left, right = _digits(first), _digits(second)
            if left is None or right is None or first.hi != second.hi:
                return False
            pair = next((a, b) for a, b in zip(left, right, strict=False) if a is not b)
            small, large = sorted(pair, key=lambda axis: (axis.size, axis not in self.pinned, axis.name))
            if not _divides(small.length, large.length):
                small, large = large, small  # Two symbolic lengths may have one hint.
            if large in self.pinned or not _divides(small.length, large.length) or (small in left and small in right):
                return False
            if large.length == small.length:
                self._replace(large, small.index)
            else:
                self._split(large, small.length)

    def _useful_split(self, index: Index) -> tuple[Var, int] | None:
        """An axis, and the length of an inner part, whose split would simplify a division in `index`."""
        for division, _ in index.terms:
            if isinstance(division, Var):
                continue
            for axis, factor in division.x.terms:
                period = divide(division.by, gcd(factor, division.by))[0]
                if not isinstance(axis, Var) or axis in self.pinned:
                    continue
                if period not in (1, axis.length) and _divides(period, axis.length):
                    return axis, period
            if split := self._useful_split(division.x):
                return split
        return None

    def _split(self, axis: Var, inner: int) -> None:
        self._replace(axis, self.fresh(divide(axis.length, inner)[0]).index * inner + self.fresh(inner).index)

    def _replace(self, axis: Var, index: Index) -> None:
        change = {axis: index}
        self._replaced = {old: new.substitute(change) for old, new in self._replaced.items()} | change


def _digits(index: Index) -> list[Var] | None:
    """The axes of an index that counts 0, 1, 2 and so on, innermost first. None for any other index."""
    digits: list[Var] = []
    axes, expected = {factor: axis for axis, factor in index.terms}, 1
    while isinstance(axis := axes.get(expected), Var):
        digits.append(axis)
        expected *= axis.length
    return digits if len(digits) == len(index.terms) and index.offset == 0 else None


def _divides(part: int, total: int) -> bool:
    return divide(total, part)[1] == 0
