"""Symbolic sizes as users meet them: `Size` in the shape of a `Tensor`, and their own names in error messages."""

import operator
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from satura.ir.sizes import Symbolic, at_most, equal

# Lower bounds on the hints of (the first dim, any other dim), tried in order. Code tuned for a tiny example is slow on
# large inputs, and a hint of 1 looks like a size that broadcasts. But a program may trace only at its examples' sizes.
HINT_FLOORS = (2, 64), (2, 2), (1, 1)


def is_tight(guard: int, guards: Collection[int]) -> bool:
    """Whether `guard >= 0` is in effect `guard == 0`, given the other guards."""
    return -guard in guards or at_most(guard, 0)


def with_names(text: str, names: Sequence[str]) -> str:
    """`text` with each symbol's name in place of its number."""
    return re.sub(r"\bs(\d+)\b", lambda found: names[int(found[1])], text) if names else text


def shown(size: Any) -> Any:
    """A size as the user's function sees it. `plain` is the inverse."""
    return Size(size) if isinstance(size, Symbolic) else size


def plain(size: Any) -> Any:
    return size.value if isinstance(size, Size) else size


def _forward(op: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        numbers = [x.item() if isinstance(x, np.generic) else plain(x) for x in operands]
        return shown(op(*numbers)) if all(isinstance(x, int | float | Symbolic) for x in numbers) else NotImplemented

    return apply


def _both_ways(op: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _forward(op), _forward(lambda x, y: op(y, x))


class Size:
    """A size that varies. Unlike a `Symbolic`, it records a guard for `==` too, since users may branch on it."""

    __array_ufunc__ = None  # Makes `numpy_integer + size` call `__radd__`.

    def __init__(self, value: Symbolic) -> None:
        self.value = value

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)
    __pow__, __neg__, __abs__ = _forward(operator.pow), _forward(operator.neg), _forward(abs)
    __eq__ = _forward(lambda x, y: x <= y <= x if isinstance(y, float) else equal(x, y))

    def __bool__(self) -> bool:
        return not equal(self.value, 0)

    def __index__(self) -> int:
        return int(self.value)

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(self.value)
