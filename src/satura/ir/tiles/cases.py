"""Splits a block that selects among the parts of a concatenation into a case for each part. A register tile that lies
within one part then computes only that, and reads no other."""

from functools import lru_cache
from typing import NamedTuple

from satura.ir.dag import postorder, rewrite
from satura.ir.index import Index
from satura.ir.sizes import symbols_in
from satura.ir.values import scalars
from satura.ir.values.nodes import Apply, IndexTest, Literal, Value

_MOST_CASES, _MOST_VALUES = 4, 60  # Each case is printed on its own.


class Case(NamedTuple):
    bounds: tuple[Index, ...]  # none of which is negative in it
    value: Value


@lru_cache(maxsize=1 << 10)
def cases_of(value: Value) -> tuple[Case, ...]:
    """They cover all positions. There are none if there would be just one, or too many."""
    pending, found = [Case((), value)], list[Case]()
    while pending and len(found) + len(pending) <= _MOST_CASES:
        case = pending.pop()
        if test := _seam(case.value):
            pending.append(Case((*case.bounds, -1 - test.index), _given(case.value, test, scalars.FALSE)))
            pending.append(Case((*case.bounds, test.index), _given(case.value, test, scalars.TRUE)))
        else:
            found.append(case)
    return () if pending or len(found) == 1 else tuple(found)


def _pointwise(value: Value) -> tuple[Value, ...]:
    return value.operands if isinstance(value, Apply) else ()


def _seam(value: Value) -> IndexTest | None:
    """The outermost test of positions that chooses between two computed values."""
    values = postorder([value], _pointwise)
    for each in reversed(values) if len(values) <= _MOST_VALUES else ():
        match each:
            case Apply("select", (IndexTest(index) as test, *sides)) if not any(isinstance(x, Literal) for x in sides):
                if index.is_affine and not symbols_in(*(step for _, step in index.terms)):
                    return test
    return None


def _given(value: Value, test: IndexTest, outcome: Value) -> Value:
    def rule(_: Value, new: Value) -> Value:
        return scalars.select(*new.operands) if isinstance(new, Apply) and new.fn == "select" else new

    known: dict[Value, Value] = {test: outcome}
    return rewrite([value], rule, known, is_leaf=lambda x: not _pointwise(x))[0]
