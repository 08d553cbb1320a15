"""The table of lowerings of JAX's primitives.

A rule takes the Spec of the primitive's first result, then nodes for its operands, then its
parameters by name. It may raise UnsupportedError.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node, Shape

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}

# Types that the primitives lack. Memory holds the signed type of the same width, and arithmetic is in int64.
_UNSIGNED = {"uint16": DType.int16, "uint32": DType.int32}


def lowers(names: str) -> Callable[[R], R]:
    def enter(rule: R) -> R:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return enter


@dataclass(frozen=True)
class Spec:
    """An array as JAX declares it, as memory holds it, and as its node has it."""

    shape: Shape
    declared: np.dtype[Any]
    stored: DType
    dtype: DType

    @staticmethod
    def of(aval: Any) -> "Spec":
        name = str(getattr(aval, "dtype", aval))
        if name not in _UNSIGNED and name not in DType.__members__:
            raise UnsupportedError(f"on {name}")
        if not all(isinstance(size, int) for size in aval.shape):
            raise UnsupportedError("on symbolic shapes")
        if name in _UNSIGNED:
            return Spec(aval.shape, aval.dtype, _UNSIGNED[name], DType.int64)
        return Spec(aval.shape, aval.dtype, DType[name], DType[name])

    def fit(self, x: Node) -> Node:
        """`x` as a node of this type. An unsigned value wraps around."""
        x = pw.cast(x, self.dtype)
        return x if self.stored is self.dtype else pw.both(x, np.iinfo(self.declared).max)
