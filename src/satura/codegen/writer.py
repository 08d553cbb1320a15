"""C text: indented lines, fresh names, index arithmetic, and where the enclosing loops stand."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from math import isinf, isnan

from satura.ir.dtypes import DType
from satura.ir.index import Atom, Index, Quotient, Remainder, Var, const
from satura.ir.nodes import Constant


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0
        self._numbers = count()

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def let(self, dtype: DType, expression: str, stem: str = "t") -> str:
        """A new vector variable."""
        name = self.name(stem)
        self.line(f"v{dtype.value} {name} = {expression};")
        return name

    @contextmanager
    def braces(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")


@dataclass(frozen=True)
class Span:
    """The current tile of one axis."""

    offsets: tuple[tuple[int, Index], ...]  # What each enclosing loop adds to the position, with the loop's depth.
    length: str  # in C
    lengths: frozenset[int]  # all that it can be

    @staticmethod
    def whole(axis: Var) -> Span:
        return Span((), str(axis.size), frozenset([axis.size]))

    def start(self, depth: int = 0) -> Index:
        """Where the tile starts, counted from the start of the tile `depth` loops deep."""
        return sum((offset for level, offset in self.offsets if level >= depth), const(0))

    def shifted(self, depth: int, offset: Index) -> Span:
        return replace(self, offsets=(*self.offsets, (depth, offset)))


def c_index(index: Index) -> str:
    parts = [_atom(atom) if factor == 1 else f"{factor} * {_atom(atom)}" for atom, factor in index.terms]
    if index.offset or not parts:
        parts.append(str(index.offset))
    return " + ".join(parts).replace("+ -", "- ")


def _atom(atom: Atom) -> str:
    if isinstance(atom, Var):
        return atom.name
    # C rounds towards zero, so the dividend is first moved to where that is the same as rounding down.
    shift = max(0, -(atom.x.lo // atom.by))
    dividend = f"(uint64_t)({c_index(atom.x + shift * atom.by)})"
    match atom:
        case Quotient(_, by):
            return f"((int64_t)({dividend} / {by}){f' - {shift}' if shift else ''})"
        case Remainder(_, by):
            return f"(int64_t)({dividend} % {by})"


def c_number(number: Constant) -> str:
    value = number.value
    if not number.dtype.is_float:
        return f"({value + 1}LL - 1)" if value == -(2**63) else str(int(value))
    suffix = "f" if number.dtype is DType.float32 else ""
    if isnan(value):
        return f'__builtin_nan{suffix}("")'
    if isinf(value):
        return f"{'-' if value < 0 else ''}__builtin_inf{suffix}()"
    return f"{number.dtype.numpy.type(value)!s}{suffix}"
