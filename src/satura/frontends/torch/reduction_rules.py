"""Rules that lower ATen's reductions, scans, losses and normalisations to primitives. See `table.py`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from satura.composite import indexing, reductions, sorting, views
from satura.composite import pointwise as pw
from satura.frontends.torch.specs import Spec
from satura.frontends.torch.table import lowers
from satura.ir.dtypes import DType
from satura.ir.graph.nodes import Iota, Node, constant

Dim = int | Sequence[int] | None


def _over(x: Node, dim: Dim) -> reductions.Dims:
    """To most of ATen, an empty list means every dim."""
    return views.axes(dim if isinstance(dim, int) else dim or None, len(x.shape))


def _fold(fn: str, out: Spec, x: Node, dim: Dim = None, *_: Any, **__: Any) -> Node:
    return views.reshape(reductions.fold(pw.cast(x, out.dtype), fn, _over(x, dim)), out.shape)


def _any_or_all(fn: str, out: Spec, x: Node, dim: Dim = None, keepdim: bool = False) -> Node:
    return views.reshape(reductions.fold(pw.cast(x, DType.bool), fn, views.axes(dim, len(x.shape))), out.shape)


def _arg(fn: str, out: Spec, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    if dim is None:
        x, dim = views.reshape(x, (x.size,)), 0
    return views.reshape(reductions.arg_extreme(x, fn, views.axis(dim, len(x.shape))), out.shape)


def _extreme(fn: str, out: list[Spec], x: Node, dim: int, keepdim: bool = False) -> list[Node]:
    return [_fold(fn, out[0], x, dim), _arg(fn, out[1], x, dim)]


def _scan(fn: str, out: Spec, x: Node, dim: int, **_: Any) -> Node:
    return reductions.scan(pw.cast(x, out.dtype), fn, views.axis(dim, len(x.shape)))


def _running_extreme(fn: str, out: list[Spec], x: Node, dim: int) -> list[Node]:
    values = _scan(fn, out[0], x, dim)
    position = Iota(x.shape, views.axis(dim, len(x.shape))) if x.shape else constant(0, DType.int64)
    return [values, _scan("max", out[1], pw.where(pw.either(pw.eq(x, values), pw.isnan(x)), position, 0), dim)]


def _softmax(op: Callable[..., Node], out: Spec, x: Node, dim: int, *_: Any) -> Node:
    return op(pw.cast(x, out.dtype), _over(x, dim))


for _fn, _names in {"add": "sum", "mul": "prod", "max": "amax max.default", "min": "amin min.default"}.items():
    lowers(_names)(partial(_fold, _fn))
for _fn in ("max", "min"):
    lowers(f"arg{_fn}")(partial(_arg, _fn))
    lowers(f"{_fn}.dim")(partial(_extreme, _fn))
    lowers(f"cum{_fn}")(partial(_running_extreme, _fn))
lowers("any")(partial(_any_or_all, "or"))
lowers("all")(partial(_any_or_all, "and"))
lowers("cumsum")(partial(_scan, "add"))
lowers("cumprod")(partial(_scan, "mul"))
lowers("logcumsumexp _logcumsumexp")(lambda out, x, dim: reductions.logcumsumexp(x, views.axis(dim, len(x.shape))))
lowers("_softmax softmax.int")(partial(_softmax, reductions.softmax))
lowers("_log_softmax log_softmax.int")(partial(_softmax, reductions.log_softmax))
lowers("aminmax")(lambda out, x, dim=None, keepdim=False: [_fold("min", out[0], x, dim), _fold("max", out[1], x, dim)])


@lowers("_safe_softmax")
def _safe_softmax(out: Spec, x: Node, dim: int, *_: Any) -> Node:
    x, over = pw.widen(pw.cast(x, out.dtype)), _over(x, dim)
    hidden = reductions.broadcast_back(pw.eq(reductions.fold(x, "max", over), float("-inf")), x, over)
    return pw.where(hidden, 0, reductions.softmax(x, over))


@lowers("mean")
def _mean(out: Spec, x: Node, dim: Dim = None, *_: Any, **__: Any) -> Node:
    return views.reshape(reductions.mean(pw.cast(x, out.dtype.widened), _over(x, dim)), out.shape)


@lowers("logsumexp")
def _logsumexp(out: Spec, x: Node, dim: Dim, keepdim: bool = False) -> Node:
    return views.reshape(reductions.logsumexp(pw.cast(x, out.dtype), _over(x, dim)), out.shape)


def _dispersion(op: Any, out: Spec, x: Node, dim: Dim = None, correction: float | None = None, **_: Any) -> Node:
    return views.reshape(op(x, _over(x, dim), 1 if correction is None else correction), out.shape)


def _dispersion_and_mean(op: Any, out: list[Spec], x: Node, dim: Dim = None, **kwargs: Any) -> list[Node]:
    return [_dispersion(op, out[0], x, dim, **kwargs), _mean(out[1], x, dim)]


for _name, _op in {"var": reductions.variance, "std": reductions.deviation}.items():
    lowers(f"{_name}.correction")(partial(_dispersion, _op))
    lowers(f"{_name}_mean.correction")(partial(_dispersion_and_mean, _op))


@lowers("linalg_vector_norm")
def _norm(out: Spec, x: Node, order: float = 2, dim: Dim = None, *_: Any, **__: Any) -> Node:
    return views.reshape(reductions.norm(pw.cast(x, out.dtype), _over(x, dim), order), out.shape)


def _statistics(out: list[Spec], x: Node, over: reductions.Dims, eps: float) -> list[Node]:
    x = pw.widen(x)
    both = reductions.mean(x, over), reductions.inverse_deviation(x, over, eps)
    return [views.reshape(node, spec.shape) for node, spec in zip(both, out[1:], strict=True)]


@lowers("native_layer_norm")
def _layer_norm(
    out: list[Spec], x: Node, shape: Sequence[int], weight: Node | None, bias: Node | None, eps: float
) -> list[Node]:
    over = _over(x, range(-len(shape), 0))
    return [reductions.layer_norm(x, over, weight, bias, eps), *_statistics(out, x, over, eps)]


@lowers("nll_loss_forward nll_loss2d_forward")
def _nll_loss(out: list[Spec], x: Node, target: Node, weight: Node | None, reduction: int, ignored: int) -> list[Node]:
    """`reduction` is 0 for none, 1 for the weighted mean and 2 for the sum."""
    classes = min(len(x.shape) - 1, 1)
    target = views.reshape(pw.cast(target, DType.int64), views.resized(x.shape, classes, 1))
    counted = pw.ne(target, ignored)
    target = pw.where(counted, target, 0)
    loss, share = pw.neg(pw.widen(sorting.take_along(x, classes, target))), counted
    if weight is not None:
        share = pw.where(counted, pw.widen(indexing.gather(weight, (target,))), 0)
        loss = pw.mul(loss, share)
    loss, over = pw.where(counted, loss, 0), _over(x, None)
    if reduction == 0 and classes:
        return [views.reshape(loss, out[0].shape), constant(0, loss.dtype)]
    total, shares = (reductions.fold(pw.cast(side, loss.dtype), "add", over) for side in (loss, share))
    return [pw.div(total, shares) if reduction == 1 else total, shares]


@lowers("native_group_norm")
def _group_norm(out: list[Spec], x: Node, weight: Node | None, bias: Node | None, *rest: Any) -> list[Node]:
    batch, channels, plane, groups, eps = rest
    grouped = views.reshape(x, (batch, groups, channels // groups * plane))
    return [reductions.group_norm(x, groups, weight, bias, eps), *_statistics(out, grouped, (2,), eps)]


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm(out: list[Spec], x: Node, weight: Node | None, bias: Node | None, *rest: Any) -> list[Node]:
    centre, var, _, eps = rest
    # On a CPU, the statistics that are kept for the backward op are empty.
    kept = [centre, pw.rsqrt(pw.add(pw.widen(var), eps))] if any(out[1].shape) else [constant(0, x.dtype, (0,))] * 2
    return [reductions.batch_norm(x, centre, var, weight, bias, eps), *kept]
