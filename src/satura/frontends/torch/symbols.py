"""Translates PyTorch's symbolic sizes, which are SymPy expressions, to Satura's and back, and reads their values from
a call's arguments. The partitioner, `lowering.py` and `AtenRunner` use it.
"""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from satura.composite import views
from satura.errors import UnsupportedError
from satura.ir.sizes import SYMBOL_LIMIT, Symbol, Symbolic, equal, symbol

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
Values = Mapping[sympy.Symbol, Any]
Reader = Callable[[Any], Any]


class Symbols:
    """The symbols of a traced graph, numbered in the order in which its arguments' shapes bring them."""

    def __init__(self, placeholders: Sequence[fx.Node]) -> None:
        self._readers: dict[sympy.Symbol, tuple[int, Reader]] = {}  # Each reads the argument at its position.
        self._ranges: list[tuple[int, int]] = []
        examples = list(enumerate(node.meta.get("val") for node in placeholders))
        tensors = [(n, x) for n, x in examples if isinstance(x, torch.Tensor) and x.layout is torch.strided]
        for n, x in tensors:
            for dim, size in enumerate(x.shape):
                self._add(size, n, operator.methodcaller("size", dim), 1)
        for n, example in examples:
            self._add(example, n, lambda number: number, 0)
        for n, x in tensors:
            for dim, stride in enumerate(x.stride()):
                self._add(stride, n, operator.methodcaller("stride", dim), 1)
            self._add(x.storage_offset(), n, operator.methodcaller("storage_offset"), 0)

    def _add(self, traced: Any, position: int, read: Reader, least: int) -> None:
        """If `traced` determines a new symbol, record how to get its value. `read` gets `traced` from an argument."""
        if not isinstance(traced, SYMBOLIC) or len((expr := traced.node.expr).free_symbols) != 1:
            return
        [found] = expr.free_symbols
        offset, term = expr.as_coeff_Add() if isinstance(traced, torch.SymInt) else (0, expr)
        factor, term = term.as_coeff_Mul() if isinstance(traced, torch.SymInt) else (1, expr)
        if found in self._readers or term != found:
            return
        # Export may give a size only as a multiple of a symbol, plus a number.
        times, plus = int(factor), int(offset)
        self._readers[found] = position, read if expr == found else lambda arg: (read(arg) - plus) // times
        known = traced.node.shape_env.var_to_range.get(found) if isinstance(traced, torch.SymInt) else None
        lower, upper = (known.lower, known.upper) if known and known.is_int else (least, SYMBOL_LIMIT)
        # Tracing assumes that every size is at least 2, so that bound says nothing.
        self._ranges.append((int(lower) if lower > 2 else least, int(min(upper, SYMBOL_LIMIT))))

    def values(self, args: Sequence[Any]) -> tuple[Any, ...]:
        return tuple([read(args[position]) for position, read in self._readers.values()])

    def at(self, values: Sequence[Any]) -> Values:
        return dict(zip(self._readers, values, strict=True))

    def symbolic(self, values: Sequence[Any], fixed: Collection[int]) -> list[Any]:
        """`values`, with each int that is in range as a symbol of that hint, unless its position is in `fixed`."""
        return [
            symbol(n, value, lo, hi) if n not in fixed and type(value) is int and lo <= value <= hi and hi else value
            for n, (value, (lo, hi)) in enumerate(zip(values, self._ranges, strict=True))
        ]


_FUNCTIONS: dict[str, Any] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": lambda *sizes: reduce(views.larger, sizes),
    "Min": lambda *sizes: reduce(views.smaller, sizes),
    "Identity": lambda x: x,
    "Equality": equal,
    "Unequality": lambda a, b: not equal(a, b),
    "LessThan": operator.le,
    "GreaterThan": operator.ge,
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}


def translated(expr: Any, values: Values) -> Any:
    """The value of `expr`, which is symbolic if it is index arithmetic. Anything else pins its symbols."""
    name, part = type(expr).__name__, partial(translated, values=values)
    if expr.is_Symbol:
        return values[expr]
    if expr.is_Integer:
        return int(expr)
    if name in ("And", "Or"):
        return (all if name == "And" else any)(map(part, expr.args))
    if name == "Not":
        return not part(expr.args[0])
    if name in _FUNCTIONS and all(x.is_integer for x in expr.args):
        return _FUNCTIONS[name](*map(part, expr.args))
    if name in ("Pow", "PowByNatural") and expr.args[0].is_integer and expr.args[1].is_Integer and expr.args[1] >= 0:
        return part(expr.args[0]) ** int(expr.args[1])
    if name in ("FloorToInt", "CeilToInt") and type(expr.args[0]).__name__ == "IntTrueDiv":
        x, by = map(part, expr.args[0].args)
        return x // by if name == "FloorToInt" else -(-x // by)
    found = expr.subs({x: int(values[x]) if isinstance(values[x], Symbolic) else values[x] for x in expr.free_symbols})
    return int(found) if found.is_Integer else found


class TorchSizes:
    """Turns Satura's sizes into SymInts, so that a decomposition or export's guards can be traced on them."""

    def __init__(self) -> None:
        self.env = ShapeEnv()
        self.values: dict[sympy.Symbol, Any] = {}
        self._made: dict[Symbol, Any] = {}

    def __call__(self, x: Any) -> Any:
        if not isinstance(x, Symbolic):
            return x
        return sum(n * math.prod(map(self._factor, product)) for product, n in x.terms)

    def tensor(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """A fake tensor of this shape. A FakeTensorMode must be active."""
        return torch.empty(list(map(self, shape)), dtype=dtype, device="cpu")

    def _factor(self, x: Any) -> Any:
        if not isinstance(x, Symbol):
            return self(x.x) // self(x.by)
        if x not in self._made:
            # As in any trace of PyTorch's, what is right for sizes from 2 is taken to be right for 1.
            typical = max(x.hint, 2)
            made = self.env.create_symbol(typical, ConstantSource(repr(x)), DimDynamic.DYNAMIC)
            self.values[made] = symbol(x.number, x.hint, x.lo, x.hi)
            self._made[x] = self.env.create_symintnode(made, hint=typical)
        return self._made[x]

    def keep_guards(self) -> None:
        """Record all that PyTorch assumed of the sizes as Satura's guards."""
        if not all(size >= 1 for size in self.values.values()):
            raise UnsupportedError("a size of 0")
        asserted = [each.expr for found in self.env.deferred_runtime_asserts.values() for each in found]
        for expr in [*(guard.expr for guard in self.env.guards), *asserted]:
            if not expr.free_symbols <= self.values.keys() or not translated(expr, self.values):
                raise UnsupportedError(f"sizes for which {expr} does not hold")
