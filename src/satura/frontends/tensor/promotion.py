"""The dtype that each `Tensor` op computes in. The rules are PyTorch's, but a 0-d tensor counts like any other."""

from functools import reduce

import numpy as np

from satura.composite.pointwise import Operand
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node
from satura.ir.sizes import Size


def _kind(dtype: DType) -> int:
    return 2 if dtype.is_float else dtype.is_integer


def _join(first: DType, second: DType) -> DType:
    if _kind(first) != _kind(second) or first is second:
        return max(first, second, key=_kind)
    if first.is_float:
        return max(first.widened, second.widened, key=lambda dtype: dtype.itemsize)
    return DType.of(np.promote_types(first.numpy, second.numpy))


def of_number(number: float) -> DType:
    return DType.bool if isinstance(number, bool) else DType.int64 if isinstance(number, Size) else DType.float32


def common(*operands: Operand) -> DType:
    """A Python number only counts if it is of a higher kind (bool, integer, float) than every tensor."""
    tensors = reduce(_join, (x.dtype for x in operands if isinstance(x, Node)), DType.bool)
    numbers = reduce(_join, (of_number(x) for x in operands if not isinstance(x, Node)), DType.bool)
    return max(tensors, numbers, key=_kind)


def floating(dtype: DType) -> DType:
    return dtype if dtype.is_float else DType.float32


def summing(dtype: DType) -> DType:
    return dtype if dtype.is_float else DType.int64
