"""`satura.Tensor`: what a user's function computes with while it is traced. Each method adds nodes to the graph."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from satura.composite import convolution, indexing, linalg, reductions, views
from satura.composite import pointwise as pw
from satura.errors import DTypeError, ShapeError, UnsupportedError
from satura.frontends.tensor import promotion, tracing
from satura.frontends.tensor.named_sizes import Size, plain, shown
from satura.frontends.tensor.subscripts import subscript
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Node, number

Dims = int | Sequence[int] | None
Sizes = int | Sequence[int]


def _operand(value: Any) -> pw.Operand:
    if isinstance(value, Tensor):
        if value._trace is not tracing.current():
            raise UnsupportedError("this Tensor belongs to another call of satura.compile")
        return value._node
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int | float):
        return value
    if isinstance(value, Size):
        return value.value
    if isinstance(value, np.ndarray | list | tuple):
        return tracing.current().capture(np.asarray(value))
    raise DTypeError(f"expected a Tensor, a NumPy array or a real number, not {type(value).__name__}")


def node_of(value: Any) -> Node:
    """The graph node of a Tensor, an array or a number, in the function that is being traced."""
    operand = _operand(value)
    return operand if isinstance(operand, Node) else number(operand, promotion.of_number(operand))


def _promoted(*values: Any, floating: bool = False) -> list[Any]:
    """Tensors in their common type. Numbers and None stay as they are."""
    operands = [None if value is None else _operand(value) for value in values]
    dtype = promotion.common(*(operand for operand in operands if operand is not None))
    dtype = promotion.floating(dtype) if floating else dtype
    return [pw.cast(operand, dtype) if isinstance(operand, Node) else operand for operand in operands]


def _dtype(dtype: Any) -> DType:
    try:
        return DType.of(dtype)
    except TypeError as error:
        raise DTypeError(str(error)) from None


def _size(size: Any) -> int:
    return size.value if isinstance(size, Size) else operator.index(size)


def _sizes(given: tuple[Any, ...]) -> tuple[int, ...]:
    """Sizes or dims, given one by one or as a sequence."""
    return tuple(map(_size, given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given))


def _key(key: Any) -> Any:
    if isinstance(key, Tensor | np.ndarray | list | tuple):
        return node_of(key)
    if isinstance(key, slice):
        if key.step == 0:
            raise ShapeError("the step of a slice must not be 0")
        return slice(*(None if part is None else _size(part) for part in (key.start, key.stop, key.step)))
    return key if key is None or key is ... or isinstance(key, bool) else _size(key)


def _unary(op: str | Callable[[Node], Node], floating: bool = True) -> Callable[[Tensor], Tensor]:
    apply = partial(pw.unary, op) if isinstance(op, str) else op
    return lambda x: Tensor(apply(*_promoted(x, floating=floating)))


def _binary(op: str | Callable[..., Node], floating: bool = False) -> Callable[[Any, Any], Tensor]:
    apply = partial(pw.binary, op) if isinstance(op, str) else op
    return lambda x, y: Tensor(apply(*_promoted(x, y, floating=floating)))


def _both_ways(op: Callable[[Any, Any], Tensor]) -> tuple[Callable[[Any, Any], Tensor], Callable[[Any, Any], Tensor]]:
    return op, lambda x, y: op(y, x)


def _power(x: pw.Operand, y: pw.Operand) -> Node:
    return pw.power(pw.cast(x, promotion.common(x, y)), y)


class Tensor:
    """A tensor that records what is done to it. It is never changed in place, and holds no data.

    Operators broadcast and index as in NumPy, and promote as in PyTorch. NumPy arrays and Python
    numbers may stand wherever a Tensor may, and `Tensor(array)` makes one a Tensor.
    """

    __array_ufunc__ = None  # Makes `array + tensor` ask the tensor.

    def __init__(self, value: Any) -> None:
        self._node: Node = value if isinstance(value, Node) else node_of(value)
        self._trace = tracing.current()
        self._trace.label(self._node)

    @property
    def shape(self) -> tuple[int, ...]:
        """A size that was given a name is symbolic, and takes the arithmetic of an int."""
        return tuple(map(shown, self._node.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._node.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar Tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[n] for n in range(len(self)))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("a Tensor has no values while it is traced; use its methods, and where for a choice")

    __bool__ = __float__ = __int__ = __array__

    @staticmethod
    def arange(start: float, stop: float | None = None, step: float = 1, dtype: Any = None) -> Tensor:
        start, stop = (0, start) if stop is None else (start, stop)
        if step == 0:
            raise ShapeError("the step of arange must not be 0")
        found = promotion.common(*map(_operand, (start, stop, step))) if dtype is None else _dtype(dtype)
        count = -((start - stop) // step) if isinstance(stop - start, Size) else math.ceil((stop - start) / step)
        return Tensor(indexing.arange(plain(max(count, 0)), plain(start), plain(step), found))

    @staticmethod
    def full(shape: Sizes, value: float, dtype: Any = None) -> Tensor:
        return Tensor(value if dtype is None else number(plain(value), _dtype(dtype))).expand(shape)

    @staticmethod
    def zeros(shape: Sizes, dtype: Any = np.float32) -> Tensor:
        return Tensor.full(shape, 0, dtype)

    @staticmethod
    def ones(shape: Sizes, dtype: Any = np.float32) -> Tensor:
        return Tensor.full(shape, 1, dtype)

    __add__, __radd__ = _both_ways(_binary("add"))
    __sub__, __rsub__ = _both_ways(_binary("sub"))
    __mul__, __rmul__ = _both_ways(_binary("mul"))
    __truediv__, __rtruediv__ = _both_ways(_binary("div", floating=True))
    __floordiv__, __rfloordiv__ = _both_ways(_binary("floordiv"))
    __mod__, __rmod__ = _both_ways(_binary("mod"))
    __pow__, __rpow__ = _both_ways(_binary(_power))
    __and__, __rand__ = _both_ways(_binary("and"))
    __or__, __ror__ = _both_ways(_binary("or"))
    __xor__, __rxor__ = _both_ways(_binary("xor"))
    __lshift__, __rlshift__ = _both_ways(_binary("shl"))
    __rshift__, __rrshift__ = _both_ways(_binary("shr"))
    __matmul__, __rmatmul__ = _both_ways(lambda x, y: Tensor(linalg.matmul(*_promoted(Tensor(x), Tensor(y)))))
    __lt__, __gt__ = _both_ways(_binary("lt"))
    __le__, __ge__ = _both_ways(_binary("le"))
    __eq__, __ne__ = _binary("eq"), _binary("ne")  # type: ignore[assignment]
    __hash__ = object.__hash__
    maximum, minimum, matmul, pow = _binary("max"), _binary("min"), __matmul__, __pow__

    __neg__, __abs__, __invert__ = (_unary(fn, floating=False) for fn in ("neg", "abs", "not"))
    abs, floor, ceil, trunc, round = (_unary(fn, floating=False) for fn in ("abs", "floor", "ceil", "trunc", "round"))
    relu, sign, isnan, isinf = (_unary(op, floating=False) for op in (pw.relu, pw.sign, pw.isnan, pw.isinf))
    exp, expm1, log, log1p, sqrt, erf, erfc = map(_unary, ("exp", "expm1", "log", "log1p", "sqrt", "erf", "erfc"))
    sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
    sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
    reciprocal, rsqrt, sigmoid, silu = _unary(pw.recip), _unary(pw.rsqrt), _unary(pw.sigmoid), _unary(pw.silu)

    def gelu(self, approximate: str = "none") -> Tensor:
        return Tensor(pw.gelu(self._float, approximate))

    def clamp(self, min: Any = None, max: Any = None) -> Tensor:
        return Tensor(pw.clamp(*_promoted(self, min, max)))

    def astype(self, dtype: Any) -> Tensor:
        return Tensor(pw.cast(node_of(self), _dtype(dtype)))

    def where(self, x: Any, y: Any) -> Tensor:
        """`x` where this holds, and `y` elsewhere: `Tensor.where(condition, x, y)` reads as in NumPy."""
        dtype = promotion.common(_operand(x), _operand(y))
        return Tensor(pw.where(node_of(self), pw.cast(_operand(x), dtype), pw.cast(_operand(y), dtype)))

    def masked_fill(self, mask: Any, value: float) -> Tensor:
        return Tensor.where(mask, value, self)

    def __getitem__(self, key: Any) -> Tensor:
        return Tensor(subscript(node_of(self), [_key(part) for part in (key if isinstance(key, tuple) else [key])]))

    def reshape(self, *shape: Sizes) -> Tensor:
        return Tensor(views.reshape(node_of(self), _sizes(shape)))

    def flatten(self, start: int = 0, end: int = -1) -> Tensor:
        start, end = views.axis(start, self.ndim), views.axis(end, self.ndim) + 1
        return self.reshape(*self.shape[:start], math.prod(self.shape[start:end]), *self.shape[end:])

    def unsqueeze(self, dim: int) -> Tensor:
        return Tensor(views.unsqueeze(node_of(self), dim))

    def squeeze(self, dim: Dims = None) -> Tensor:
        over = views.axes(dim, self.ndim)
        return self.reshape([size for n, size in enumerate(self.shape) if n not in over or size != 1])

    def expand(self, *shape: Sizes) -> Tensor:
        sizes = _sizes(shape)
        if any(size < 0 for size in sizes):
            raise ShapeError(f"sizes must be 0 or more, not {sizes}")
        return Tensor(views.broadcast(node_of(self), sizes))

    def permute(self, *order: Sizes) -> Tensor:
        return Tensor(views.permute(node_of(self), _sizes(order)))

    def transpose(self, first: int, second: int) -> Tensor:
        """Swap two dims."""
        return Tensor(views.transpose(node_of(self), first, second))

    @property
    def T(self) -> Tensor:  # noqa: N802
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:  # noqa: N802
        return self.transpose(-1, -2)

    def flip(self, dim: Dims = None) -> Tensor:
        return Tensor(views.flip(node_of(self), views.axes(dim, self.ndim)))

    def pad(self, widths: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
        """`widths` has a pair (before, after) for each of the last dims."""
        return Tensor(views.pad(node_of(self), [(_size(before), _size(after)) for before, after in widths], value))

    def unfold(self, dim: int, size: int, step: int = 1) -> Tensor:
        return Tensor(views.unfold(node_of(self), self._axis(dim), _size(size), _size(step)))

    def repeat_interleave(self, count: int, dim: int) -> Tensor:
        return Tensor(views.repeat_each(node_of(self), self._axis(dim), _size(count)))

    def tril(self, diagonal: int = 0) -> Tensor:
        return Tensor(indexing.triangle(node_of(self), plain(diagonal), lower=True))

    def triu(self, diagonal: int = 0) -> Tensor:
        return Tensor(indexing.triangle(node_of(self), plain(diagonal), lower=False))

    @staticmethod
    def cat(parts: Sequence[Any], dim: int = 0) -> Tensor:
        if not len(parts):
            raise ShapeError("there is nothing to join")
        return Tensor(indexing.concatenate(_promoted(*map(Tensor, parts)), Tensor(parts[0])._axis(dim)))

    @staticmethod
    def stack(parts: Sequence[Any], dim: int = 0) -> Tensor:
        return Tensor.cat([Tensor(part).unsqueeze(dim) for part in parts], dim)

    def gather(self, dim: int, index: Any) -> Tensor:
        """As `torch.gather`: a negative index is out of range."""
        return Tensor(indexing.gather(node_of(self), indexing.along(self._node.shape, self._axis(dim), node_of(index))))

    def scatter_add(self, dim: int, index: Any, updates: Any) -> Tensor:
        indices = indexing.along(self._node.shape, self._axis(dim), node_of(index))
        return Tensor(indexing.scatter(node_of(self), "add", indices, node_of(updates)))

    def sum(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._fold("add", promotion.summing(self._node.dtype), dim, keepdim)

    def prod(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._fold("mul", promotion.summing(self._node.dtype), dim, keepdim)

    def max(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._fold("max", self._node.dtype, dim, keepdim)

    def min(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._fold("min", self._node.dtype, dim, keepdim)

    def any(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._fold("or", DType.bool, dim, keepdim)

    def all(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._fold("and", DType.bool, dim, keepdim)

    def mean(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduced(partial(reductions.mean, self._float), dim, keepdim)

    def var(self, dim: Dims = None, keepdim: bool = False, correction: float = 0) -> Tensor:
        return self._reduced(partial(reductions.variance, self._float, correction=correction), dim, keepdim)

    def std(self, dim: Dims = None, keepdim: bool = False, correction: float = 0) -> Tensor:
        return self._reduced(partial(reductions.deviation, self._float, correction=correction), dim, keepdim)

    def logsumexp(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return self._reduced(partial(reductions.logsumexp, self._float), dim, keepdim)

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._arg("max", dim, keepdim)

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        return self._arg("min", dim, keepdim)

    def cumsum(self, dim: int) -> Tensor:
        x = pw.cast(node_of(self), promotion.summing(self._node.dtype))
        return Tensor(reductions.scan(x, "add", self._axis(dim)))

    def softmax(self, dim: Dims = -1) -> Tensor:
        return Tensor(reductions.softmax(self._float, views.axes(dim, self.ndim)))

    def log_softmax(self, dim: Dims = -1) -> Tensor:
        return Tensor(reductions.log_softmax(self._float, views.axes(dim, self.ndim)))

    def layer_norm(self, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
        """Over the last dim."""
        x, weight, bias = _promoted(self, weight, bias, floating=True)
        return Tensor(reductions.layer_norm(x, (self._axis(-1),), weight, bias, eps))

    def rms_norm(self, weight: Any = None, eps: float = 1e-6) -> Tensor:
        """Over the last dim."""
        x, weight = _promoted(self, weight, floating=True)
        return Tensor(reductions.rms_norm(x, (self._axis(-1),), weight, eps))

    @staticmethod
    def einsum(equation: str, *operands: Any) -> Tensor:
        return Tensor(linalg.einsum(equation, *_promoted(*map(Tensor, operands))))

    def conv(
        self, weight: Any, bias: Any = None, stride: Sizes = 1, padding: Sizes = 0, dilation: Sizes = 1, groups: int = 1
    ) -> Tensor:
        """As PyTorch's `conv1d`, `conv2d` or `conv3d`, by the rank of `weight`."""
        x, weight, bias = _promoted(self, Tensor(weight), bias)
        along = self._windows(weight.shape[2:], stride, padding, dilation)
        return Tensor(convolution.conv(x, weight, bias, along, groups))

    def max_pool(self, size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> Tensor:
        """Over all dims after the batch and the channels."""
        return Tensor(convolution.max_pool(node_of(self), self._windows(size, stride or size, padding)))

    def avg_pool(self, size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> Tensor:
        """Over all dims after the batch and the channels. Padding counts as zeros."""
        return Tensor(convolution.avg_pool(self._float, self._windows(size, stride or size, padding)))

    @property
    def _float(self) -> Node:
        return pw.cast(node_of(self), promotion.floating(self._node.dtype))

    def _axis(self, dim: int) -> int:
        if not self.shape:
            raise ShapeError(f"a scalar has no dim {dim}")
        return views.axis(dim, self.ndim)

    def _windows(self, *fields: Sizes) -> list[convolution.Window]:
        if self.ndim < 3:
            raise ShapeError(f"expected a batch, channels and at least one more dim, not shape {self.shape}")
        return convolution.windows(self.ndim - 2, *fields)

    def _reduced(self, op: Callable[[reductions.Dims], Node], dim: Dims, keepdim: bool) -> Tensor:
        over = views.axes(dim, self.ndim)
        return Tensor(reductions.keep_dims(op(over), self._node, over) if keepdim else op(over))

    def _arg(self, fn: str, dim: int | None, keepdim: bool) -> Tensor:
        x, along = (self.reshape(-1), 0) if dim is None else (self, self._axis(dim))
        return self._reduced(lambda _: reductions.arg_extreme(node_of(x), fn, along), dim, keepdim)

    def _fold(self, fn: str, dtype: DType, dim: Dims, keepdim: bool) -> Tensor:
        if fn in ("max", "min") and not reductions.count(self._node, views.axes(dim, self.ndim)):
            raise ShapeError(f"an empty dim has no {fn}")
        return self._reduced(partial(reductions.fold, pw.cast(node_of(self), dtype), fn), dim, keepdim)
