"""Prints the offset of a lookup, for `expressions.py`. What all lanes share is computed in scalar registers."""

from __future__ import annotations

from functools import reduce
from typing import TYPE_CHECKING

from satura.codegen.cpu.access import Offset, element
from satura.codegen.source import FAULTS
from satura.codegen.writer import c_index, c_number
from satura.ir.dtypes import DType
from satura.ir.tiles.nests import Buffer
from satura.ir.tiles.offsets import is_regular
from satura.ir.values.lookups import is_scalar_step
from satura.ir.values.nodes import Apply, Literal, Load, Lookup, Position, Value, apply

if TYPE_CHECKING:
    from satura.codegen.cpu.expressions import Point, Scope

_OPERATORS = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "lt": "{0} < {1}", "le": "{0} <= {1}",
    "min": "{0} < {1} ? {0} : {1}", "max": "{0} < {1} ? {1} : {0}", "select": "{0} ? {1} : {2}",
    "i32": "{0}", "i64": "{0}",
}  # fmt: skip


def offset(scope: Scope, value: Value, point: Point) -> Offset:
    terms = _terms(value)
    varying = [x for x in terms if scope.tiling.lanes in x.axes]
    shared = " + ".join(f"(int64_t){_scalar(scope, x, point)}" for x in terms if x not in varying)
    match varying:
        case []:
            return Offset(shared)
        case [Apply("i64", (each,))] if each.dtype is DType.int32:
            pass
        case _:
            each = reduce(lambda x, y: apply("add", x, y), varying)
    return Offset(shared, scope.value(each, point), each.dtype, is_regular(each))


def _terms(value: Value) -> list[Value]:
    """An offset is within its tensor, so a sum at its top has not wrapped around and may be taken in any width."""
    if isinstance(value, Apply) and value.fn == "add":
        return [term for x in value.operands for term in _terms(x)]
    return [value]


def _scalar(scope: Scope, value: Value, point: Point) -> str:
    """A number that is the same in all lanes."""
    key = (value, (point[0] if scope.tiling.rows in value.axes else 0, 0, 0))  # No vector has this point.
    if key not in scope.known:
        text, name = _expression(scope, value, point), scope.out.name("n")
        scope.out.line(f"{'int' if value.dtype is DType.bool else value.dtype.value + '_t'} {name} = {text};")
        if isinstance(value, Apply) and value.fn == "below":
            is_bad = f"(uint64_t){name} >= (uint64_t){_scalar(scope, value.operands[1], point)}"
            scope.out.line(f"if (UNLIKELY({is_bad})) faults |= {FAULTS['below']}, {name} = 0;")
        scope.known[key] = name
    return scope.known[key]


def _expression(scope: Scope, value: Value, point: Point) -> str:
    match value:
        case Literal(number):
            return c_number(number)
        case Position(index):
            return c_index(scope.locate(index, point)[0])
        case Buffer() | Load() | Lookup() if (where := scope.access(value, point)).bound is None:
            return f"{where.pointer}[{where.at(0)}]"
        case Apply("below", (x, _)):
            return _scalar(scope, x, point)
        case Apply(fn, operands) if is_scalar_step(value):
            return _OPERATORS[fn].format(*(_scalar(scope, x, point) for x in operands))
    return element(scope.value(value, point), value.dtype, 0)
