"""Values as text in index notation, for `repr` and the printer of tile programs."""

from collections.abc import Callable
from typing import Any

from satura.ir.values import nodes
from satura.ir.values.nodes import Value, band_name, walk

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
    "and": "&",
    "or": "|",
}
_FOLDS = {"add": "sum", "mul": "prod", "and": "all", "or": "any"}
_WIDEST = 400  # An expression with much sharing is far longer as text than as a graph.


def show(value: Value, name: Callable[[Any], str | None] = lambda _: None) -> str:
    """A value in index notation, cut short if it is long. `name` may give a text to print in place of a part."""
    texts: dict[Value, str] = {}
    for x in walk([value]):
        text = name(x) or _spell(x, texts)
        texts[x] = text if len(text) <= _WIDEST else text[:_WIDEST] + " ..."
    return texts[value]


def _spell(value: Value, texts: dict[Value, str]) -> str:
    def inner(x: Value) -> str:
        return (
            f"({texts[x]})"
            if isinstance(x, nodes.IndexTest) or (isinstance(x, nodes.Apply) and x.fn in _INFIX)
            else texts[x]
        )

    match value:
        case nodes.Load(slot, address):
            return f"arg{slot}[{address}]"
        case nodes.Literal(number):
            return f"{number.value:.6g}" if number.dtype.is_float else str(number.value)
        case nodes.Position(index):
            return f"({index})"
        case nodes.IndexTest(index):
            return f"{index} >= 0"
        case nodes.Apply(fn, (x, y)) if fn in _INFIX:
            return f"{inner(x)} {_INFIX[fn]} {inner(y)}"
        case nodes.Lookup(base, offset):
            return f"arg{base.slot}[{base.address} + {inner(offset)}]"
        case nodes.At(over, index, x):
            return f"({texts[x]}) at {', '.join(f'{axis} = {at}' for axis, at in zip(over, index, strict=True))}"
        case nodes.Reduction(fn, band) | nodes.PartialFold(fn, band):
            head = f"{_FOLDS.get(fn, fn)}<{band_name(band)}>"
        case nodes.Prefix(fn, band):
            head = f"cumulative_{_FOLDS.get(fn, fn)}<{band_name(band)}>"
        case nodes.Running(band) | nodes.Final(band) | nodes.Rebased(band):
            head = f"{type(value).__name__.lower()}<{band_name(band)}>"
        case nodes.Apply(fn) | nodes.Update(fn):
            head = fn
        case nodes.Predefined(site):
            head = str(site.op)
        case _:
            head = type(value).__name__.lower()
    return f"{head}({', '.join(texts[x] for x in value.operands)})"
