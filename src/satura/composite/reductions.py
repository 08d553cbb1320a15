"""Folds, scans and normalisations, for the front ends. Dims are counted from the front, in rising order."""

import math

from satura.composite import pointwise as pw
from satura.composite import views
from satura.composite.pointwise import widening
from satura.errors import DTypeError, ShapeError
from satura.ir.dtypes import DType
from satura.ir.functions import FOLDS, identity
from satura.ir.graph.nodes import Iota, LinearScan, Node, Reduce, Scan, constant
from satura.ir.sizes import at_most

Dims = tuple[int, ...]


def checked_fold(fn: str, dtype: DType) -> str:
    """The name of the fold `fn` for `dtype`, which differs for bool. Raises DTypeError if there is none."""
    fn = pw.ON_BOOL.get(fn, fn) if dtype is DType.bool else fn
    if dtype not in FOLDS[fn]:
        raise DTypeError(f"{fn} does not take {dtype.name}")
    return fn


@widening
def fold(x: Node, fn: str, over: Dims) -> Node:
    node = Reduce(checked_fold(fn, x.dtype), x, over)
    if x.size == 0:
        return constant(identity(node.fn, x.dtype), x.dtype, node.shape)
    return views.reshape(x, node.shape) if node.size == x.size else node


def fold_last(x: Node, fn: str, count: int) -> Node:
    """A fold over the last `count` dims."""
    return fold(x, fn, tuple(range(len(x.shape) - count, len(x.shape))))


def scan(x: Node, fn: str, dim: int) -> Node:
    if not x.shape or x.shape[dim] == 1 or x.size == 0:
        return x
    # Each prefix is rounded once, from a wider running value, as PyTorch does on a CPU.
    carried = DType.float64 if x.dtype is DType.float32 and fn in ("add", "mul") else x.dtype.widened
    return pw.cast(Scan(checked_fold(fn, x.dtype), pw.cast(x, carried), dim), x.dtype)


def broadcast_back(folded: Node, like: Node, over: Dims) -> Node:
    """The result of a fold of `like`, broadcast back."""
    return views.place(folded, like.shape, [dim for dim in range(len(like.shape)) if dim not in over])


def keep_dims(folded: Node, like: Node, over: Dims) -> Node:
    """The result of a fold of `like`, with size 1 in place of the folded dims."""
    return views.reshape(folded, [1 if dim in over else size for dim, size in enumerate(like.shape)])


def count(x: Node, over: Dims) -> int:
    return math.prod(x.shape[dim] for dim in over)


@widening
def mean(x: Node, over: Dims) -> Node:
    return pw.div(fold(x, "add", over), count(x, over))


@widening
def variance(x: Node, over: Dims, correction: float = 0) -> Node:
    centred = pw.sub(x, broadcast_back(mean(x, over), x, over))
    freedom = pw.maximum(pw.sub(pw.cast(count(x, over), DType.float64), correction), 0)
    return pw.div(fold(pw.mul(centred, centred), "add", over), pw.cast(freedom, x.dtype))


@widening
def deviation(x: Node, over: Dims, correction: float = 0) -> Node:
    return pw.sqrt(variance(x, over, correction))


@widening
def norm(x: Node, over: Dims, order: float = 2) -> Node:
    if order == 0:
        return fold(pw.cast(pw.ne(x, 0), x.dtype), "add", over)
    if math.isinf(order):
        return fold(pw.absolute(x), "max" if order > 0 else "min", over)
    return pw.power(fold(pw.power(x if order == 2 else pw.absolute(x), order), "add", over), 1 / order)


def arg_extreme(x: Node, fn: str, dim: int) -> Node:
    """The first position of the "max" or "min" along `dim`. NaN counts as more extreme than any number."""
    if not x.shape:
        return constant(0, DType.int64)
    if x.shape[dim] == 0:
        raise ShapeError(f"an empty dim has no arg{fn}")
    found = pw.either(pw.eq(x, broadcast_back(fold(x, fn, (dim,)), x, (dim,))), pw.isnan(x))
    counter = DType.int32 if at_most(x.shape[dim], 2**31 - 1) else DType.int64
    first = fold(pw.where(found, pw.cast(Iota(x.shape, dim), counter), identity("min", counter)), "min", (dim,))
    return pw.minimum(pw.cast(first, DType.int64), x.shape[dim] - 1)  # So it is a valid index, whatever was found.


def below_peak(x: Node, over: Dims) -> Node:
    """`x` less its maximum."""
    return pw.sub(x, broadcast_back(fold(x, "max", over), x, over))


@widening
def softmax(x: Node, over: Dims) -> Node:
    weights = pw.exp(below_peak(x, over))
    return pw.mul(weights, broadcast_back(pw.recip(fold(weights, "add", over)), x, over))


@widening
def log_softmax(x: Node, over: Dims) -> Node:
    centred = below_peak(x, over)
    return pw.sub(centred, broadcast_back(pw.log(fold(pw.exp(centred), "add", over)), x, over))


@widening
def logsumexp(x: Node, over: Dims) -> Node:
    peak = fold(x, "max", over)
    return pw.where(pw.isinf(peak), peak, pw.add(peak, pw.log(fold(pw.exp(below_peak(x, over)), "add", over))))


@widening
def logcumsumexp(x: Node, dim: int) -> Node:
    """Each prefix is summed against its own maximum. That is a recurrence whose factors are at most one."""
    if not x.shape or x.shape[dim] == 1 or x.size == 0:
        return x
    # With a whole number for the maximum, nearly all factors are exactly one, and their errors do not add up.
    peak = pw.unary("ceil", scan(x, "max", dim))
    base = pw.where(pw.isinf(peak), 0, peak)
    before = views.pad(base, [(1, -1)] + [(0, 0)] * (len(x.shape) - dim - 1))
    terms, factors = (pw.cast(pw.exp(pw.minimum(pw.sub(y, base), 0)), DType.float64) for y in (x, before))
    return pw.add(peak, pw.log(pw.cast(LinearScan("linear", terms, dim, factors), x.dtype)))


def affine(x: Node, weight: Node | None, bias: Node | None) -> Node:
    x = x if weight is None else pw.mul(x, pw.cast(weight, x.dtype))
    return x if bias is None else pw.add(x, pw.cast(bias, x.dtype))


@widening
def inverse_deviation(x: Node, over: Dims, eps: float) -> Node:
    return pw.rsqrt(pw.add(variance(x, over), eps))


@widening
def layer_norm(x: Node, over: Dims, weight: Node | None, bias: Node | None, eps: float) -> Node:
    centred = pw.sub(x, broadcast_back(mean(x, over), x, over))
    return affine(pw.mul(centred, broadcast_back(inverse_deviation(x, over, eps), x, over)), weight, bias)


@widening
def rms_norm(x: Node, over: Dims, weight: Node | None, eps: float) -> Node:
    return affine(pw.mul(x, broadcast_back(pw.rsqrt(pw.add(mean(pw.mul(x, x), over), eps)), x, over)), weight, None)


@widening
def group_norm(x: Node, groups: int, weight: Node | None, bias: Node | None, eps: float) -> Node:
    grouped = views.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    normal = views.reshape(layer_norm(grouped, tuple(range(2, len(grouped.shape))), None, None, eps), x.shape)
    return affine(normal, weight and views.place(weight, x.shape, [1]), bias and views.place(bias, x.shape, [1]))


@widening
def batch_norm(x: Node, centre: Node, var: Node, weight: Node | None, bias: Node | None, eps: float) -> Node:
    """With given statistics, for channels in dim 1: one multiply and one add for each element."""
    scale = affine(pw.rsqrt(pw.add(var, eps)), weight, None)
    shift = affine(pw.neg(pw.mul(centre, scale)), None, bias)
    return affine(x, views.place(scale, x.shape, [1]), views.place(shift, x.shape, [1]))
