"""Builds C-like text for every back end: indented lines, fresh names, index arithmetic and numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from math import isinf, isnan

from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Constant
from satura.ir.index import Atom, Index, Quotient, Var
from satura.ir.sizes import Symbol, Symbolic, at_most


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

    def least(self, name: str, left: str, size: int) -> None:
        """Declare the lesser of two lengths, in C."""
        self.line(f"const int64_t {name} = {left} < {size} ? {left} : {size};")

    @contextmanager
    def braces(self, head: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")


def c_index(index: Index, unsigned: bool = True) -> str:
    """With `unsigned`, 64-bit divisions are spelled so that the compiler knows their dividends not to be negative."""
    atoms = [(_atom(atom, unsigned), factor) for atom, factor in index.terms]
    parts = [atom if factor == 1 else f"{c_size(factor)} * {atom}" for atom, factor in atoms]
    if index.offset or not parts:
        parts.append(c_size(index.offset))
    return " + ".join(parts).replace("+ -", "- ")


def c_size(size: int) -> str:
    """A size as an expression. The kernel must have declared a variable for each symbol."""
    if not isinstance(size, Symbolic):
        return str(size)
    terms = []
    for product, n in size.terms:
        factors = [str(x) if isinstance(x, Symbol) else f"floor_div({c_size(x.x)}, {c_size(x.by)})" for x in product]
        terms.append(" * ".join([str(n)] * (n != 1 or not product) + factors))
    text = " + ".join(terms).replace("+ -", "- ")
    return text if text.isidentifier() else f"({text})"


def _atom(atom: Atom, unsigned: bool) -> str:
    if isinstance(atom, Var):
        return atom.name
    if isinstance(atom.by, Symbolic) or isinstance(atom.x.lo, Symbolic):
        dividend, by, sign = c_index(atom.x, unsigned), c_size(atom.by), "/" if isinstance(atom, Quotient) else "%"
        if at_most(0, atom.x.lo):
            return f"(int64_t)((uint64_t)({dividend}) {sign} {by})" if unsigned else f"(({dividend}) {sign} {by})"
        return f"{'floor_div' if isinstance(atom, Quotient) else 'floor_mod'}({dividend}, {by})"
    # C rounds towards zero, so the dividend is first moved to where that is the same as rounding down.
    shift = max(0, -(atom.x.lo // atom.by))
    dividend = c_index(atom.x + shift * atom.by, unsigned)
    dividend = dividend if dividend.isidentifier() else f"({dividend})"
    sign = "/" if isinstance(atom, Quotient) else "%"
    result = f"(int64_t)((uint64_t){dividend} {sign} {atom.by})" if unsigned else f"({dividend} {sign} {atom.by})"
    return f"({result} - {shift})" if shift and sign == "/" else result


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
