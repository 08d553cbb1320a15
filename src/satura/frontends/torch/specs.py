"""Describes the example values of a traced graph as Specs: a tensor's shape, dtype and strides, with Satura's symbols.
The partitioner and the rules read them, and `torch/` lays out real tensors by them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch

from satura.composite import views
from satura.errors import UnsupportedError
from satura.frontends.torch.symbols import SYMBOLIC, Values, translated
from satura.ir.dtypes import DType
from satura.ir.graph.decided import is_decided
from satura.ir.graph.nodes import Input, Node, Shape, constant
from satura.ir.graph.specialise import shape_at
from satura.ir.sizes import Symbolic, evaluate, symbols_in

TORCH_DTYPES: dict[DType, torch.dtype] = {dtype: getattr(torch, dtype.name) for dtype in DType}
_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"dtype {dtype}")
    return _DTYPES[dtype]


@dataclass(frozen=True)
class Spec:
    """A tensor in eager PyTorch's layout. Strides and the offset count elements."""

    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    offset: int
    device: torch.device

    @property
    def order(self) -> list[int]:
        """The dims from the outermost in memory to the innermost. Those of size 1 stay in place."""
        # A symbol counts as at least 2, so that strides which differ by it do not tie.
        steps = shape_at(self.strides, {x.number: max(x.hint, 2) for x in symbols_in(*self.strides)})
        long = iter(sorted((d for d, size in enumerate(self.shape) if size != 1), key=lambda d: -steps[d]))
        return [dim if size == 1 else next(long) for dim, size in enumerate(self.shape)]

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a stretch of memory, each place once."""
        step = 1
        for dim in reversed(self.order):
            if self.shape[dim] != 1 and self.strides[dim] != step:
                return 0 in self.shape
            step *= self.shape[dim]
        return True

    @property
    def memory_shape(self) -> Shape:
        """The shape of a row-major buffer that starts at the first element and holds them all."""
        if self.is_dense:
            return tuple(self.shape[dim] for dim in self.order)
        return (1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)),)

    def at(self, sizes: Sequence[int] | Mapping[int, int]) -> "Spec":
        """This Spec at the given value of each symbol."""
        if not symbols_in(*self.shape, *self.strides, self.offset):
            return self
        shape, strides = shape_at(self.shape, sizes), shape_at(self.strides, sizes)
        return Spec(shape, self.dtype, strides, evaluate(self.offset, sizes), self.device)

    def packed(self) -> "Spec":
        """The same order in memory, without gaps or overlaps."""
        if self.is_dense:
            return self
        steps = {dim: prod(self.shape[inner] for inner in self.order[n + 1 :]) for n, dim in enumerate(self.order)}
        return replace(self, strides=tuple(steps[dim] for dim in range(len(self.shape))), offset=0)

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=TORCH_DTYPES[self.dtype], device=device)

    def read(self, memory: Input) -> Node:
        """The tensor, given its buffer."""
        if not prod(self.shape):
            return constant(0, self.dtype, self.shape)
        if self.is_dense:
            return views.place(memory, self.shape, self.order)
        return views.strided(memory, self.shape, self.strides)

    def write(self, value: Node) -> Node:
        """The buffer of the packed tensor, given its value."""
        return views.permute(value, self.order)


@dataclass(frozen=True)
class Foreign:
    """A value that Satura cannot represent, such as a sparse tensor. An op that takes one is left to PyTorch."""

    reason: str


class Describer:
    """Turns the example values of a traced graph into Specs and numbers, given the value of each symbol."""

    def __init__(self, values: Values | None = None) -> None:
        self._values = values or {}
        self._known: dict[Any, Any] = {}

    def __call__(self, example: Any) -> Any:
        """A Spec, a number, a Foreign, or a list of those."""
        try:
            if isinstance(example, torch.Tensor):
                return self._spec(example)
            if isinstance(example, list | tuple):
                return [self(part) for part in example]
            return self._number(example)
        except UnsupportedError as error:
            return Foreign(str(error))

    def knows(self, number: Any) -> bool:
        """Whether a traced number follows from the symbols, and not from data."""
        return bool(number.node.expr.free_symbols <= self._values.keys())

    def _spec(self, tensor: torch.Tensor) -> Spec:
        if tensor.device.type not in ("cpu", "cuda"):
            raise UnsupportedError(f"device {tensor.device}")
        if tensor.layout is not torch.strided or tensor.is_neg():
            raise UnsupportedError("a tensor that is not plainly strided")
        shape, strides = tuple(map(self._number, tensor.shape)), tuple(map(self._stride, tensor.stride()))
        return Spec(shape, dtype_of(tensor.dtype), strides, self._number(tensor.storage_offset()), tensor.device)

    def _stride(self, stride: Any) -> Any:
        """A dim that data may leave empty counts as at least 1 in a stride, which matters to no element."""
        if not isinstance(stride, torch.SymInt) or not self.knows(stride):
            return self._number(stride)
        expr = stride.node.expr
        if not is_decided(*(self._values[x] for x in expr.free_symbols)):
            return self._number(stride)
        return translated(
            expr.replace(lambda x: type(x).__name__ == "Max" and x.args[:-1] == (1,), lambda x: x.args[-1]),
            self._values,
        )

    def _number(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        expr = number.node.expr
        if expr not in self._known:
            if not self.knows(number):
                raise UnsupportedError("a size or number that depends on data")
            self._known[expr] = translated(expr, self._values)
        found = self._known[expr]
        return found if isinstance(found, Symbolic) and isinstance(number, torch.SymInt) else number.node.pytype(found)
