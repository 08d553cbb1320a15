"""Facts about the addresses of gathers and scatters, for the stages that tile, price and print them."""

from collections.abc import Sequence

from satura.ir.dag import postorder
from satura.ir.dtypes import DType
from satura.ir.index import Index, Var
from satura.ir.sizes import at_most, hint
from satura.ir.values.nodes import Apply, Lookup, Update, Value, Write, walk

_STEPS = ("below", "add", "sub", "mul", "lt", "le", "min", "max", "select", "i32", "i64")
_ROW = 16  # elements


def distinct_axes(address: Index) -> frozenset[Var]:
    """The axes of an address, if no two of their positions give the same element. Otherwise none."""
    span = 0
    for atom, factor in sorted(address.terms, key=lambda term: abs(hint(term[1]))):
        step = -factor if hint(factor) < 0 else factor
        if not isinstance(atom, Var) or not at_most(span + 1, step):
            return frozenset()
        span += step * atom.hi
    return address.vars


def parallel_axes(root: Value) -> frozenset[Var]:
    """The axes along which a root's positions may run in any order.

    Updates cannot collide if the part of their address that does not depend on data differs.
    """
    if isinstance(root, Update):
        return distinct_axes(root.target.address)
    return root.axes if isinstance(root, Write) else frozenset()


def index_arithmetic(values: Sequence[Value]) -> set[Value]:
    """The steps that compute the offsets of lookups. They are worth a buffer, even if they read no memory."""
    return {x for x in walk(x.offset for x in values if isinstance(x, Lookup)) if isinstance(x, Apply)}


def is_outer_sum(value: Value) -> bool:
    """Whether it adds integers along different axes, as a row's offset and a column's. Those two are stored instead."""
    is_sum = isinstance(value, Apply) and value.fn == "add" and value.dtype.is_integer
    return is_sum and all(x.axes < value.axes for x in value.operands)


def inlined_offsets(values: Sequence[Value]) -> set[Value]:
    """The steps of offsets that gain nothing from a buffer: outer sums, and the few that find a long row."""
    rows = [x.offset for x in values if isinstance(x, Lookup | Update) and not x.offset.fixed and _takes_rows(x)]
    steps = postorder(rows, lambda x: x.operands if is_scalar_step(x) else ())
    return {*filter(is_scalar_step, steps), *filter(is_outer_sum, values)}


def is_scalar_step(value: Value) -> bool:
    """Whether it is a function of integers that takes an instruction or two, in a CPU's scalar registers too."""
    return isinstance(value, Apply) and value.fn in _STEPS and value.operands[-1].dtype in (DType.int32, DType.int64)


def _takes_rows(access: Lookup | Update) -> bool:
    place = access.base if isinstance(access, Lookup) else access.target
    return any(place.address.stride(axis) == 1 and axis.size >= _ROW for axis in place.axes - access.offset.axes)
