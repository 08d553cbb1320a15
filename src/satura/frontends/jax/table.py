"""The table from the names of JAX's primitives to lowering rules. The `*_rules.py` fill it for `lowering.py`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from satura.composite import pointwise as pw
from satura.errors import UnsupportedError
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node, Shape

# A rule takes nodes for the operands, and the parameters by name. It may raise UnsupportedError.
# If it has a parameter `out`, that comes before the operands and is given the Spec of the first result.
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
    """The type of a JAX array. Its three dtypes differ only for the unsigned types that the primitives lack."""

    shape: Shape
    declared: np.dtype[Any]  # JAX's own
    stored: DType  # of the array in memory
    dtype: DType  # of its node in the graph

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

    def cast(self, x: Node) -> Node:
        """`x` as a node of this type. An unsigned value wraps around."""
        x = pw.cast(x, self.dtype)
        return x if self.stored is self.dtype else pw.both(x, np.iinfo(self.declared).max)
