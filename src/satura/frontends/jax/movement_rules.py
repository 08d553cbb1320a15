"""Lowering rules for JAX's views, slices, pads, gathers and scatters. `lowering.py` finds them in the table."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from jax import lax

from satura.composite import indexing, views
from satura.composite import pointwise as pw
from satura.composite.reductions import checked_fold
from satura.errors import UnsupportedError
from satura.frontends.jax.table import RULES, Spec, lowers
from satura.ir.dtypes import DType
from satura.ir.functions import identity
from satura.ir.graph.nodes import Constant, Iota, Node, Shape, constant

Dims = Sequence[int]
Mode = lax.GatherScatterMode

lowers("copy stop_gradient optimization_barrier")(lambda *operands: operands)
# ruff: noqa: PLW0108 (the lambdas are there to take JAX's names for the parameters)
RULES.update(
    name=lambda x, name: x,
    iota=lambda out, dimension: Iota(out.shape, dimension),
    broadcast_in_dim=lambda out, x, broadcast_dimensions: views.place(x, out.shape, broadcast_dimensions),
    squeeze=lambda out, x, dimensions: views.reshape(x, out.shape),
    transpose=lambda x, permutation: views.permute(x, permutation),
    rev=lambda x, dimensions: views.flip(x, dimensions),
    tile=lambda x, reps: views.tile(x, reps),
    concatenate=lambda *parts, dimension: indexing.concatenate(parts, dimension),
    stack=lambda *parts, axis: indexing.stack(parts, axis),
    split=lambda x, sizes, axis: views.split(x, axis, sizes),
    unstack=lambda x, axis: [views.take_one(x, axis, at) for at in range(x.shape[axis])],
)


@lowers("reshape")
def _reshape(out: Spec, x: Node, *, dimensions: Dims | None) -> Node:
    return views.reshape(x if dimensions is None else views.permute(x, dimensions), out.shape)


@lowers("slice")
def _slice(out: Spec, x: Node, *, start_indices: Dims, limit_indices: Dims, strides: Dims | None) -> Node:
    steps = zip(views.positions(out.shape), strides or [1] * len(out.shape), start_indices, strict=True)
    return views.view(x, out.shape, [here * step + start for here, step, start in steps])


def padded(x: Node, config: Sequence[Dims], fill: float) -> Node:
    """`config` gives, for each dim, what to add before, after and between the elements."""
    shape = [
        before + after + size + max(size - 1, 0) * between
        for size, (before, after, between) in zip(x.shape, config, strict=True)
    ]
    index, valid = [], []
    for here, size, (before, _, between) in zip(views.positions(shape), x.shape, config, strict=True):
        offset, step = here - before, between + 1
        index.append(offset // step)
        valid += [offset, (size - 1) * step - offset, -(offset % step)]
    return views.view(x, shape, index, valid, fill)


@lowers("pad")
def _pad(x: Node, fill: Node, *, padding_config: Sequence[Dims]) -> Node:
    if isinstance(fill, Constant):
        return padded(x, padding_config, fill.value)
    inside = padded(constant(True, DType.bool, x.shape), padding_config, False)
    return pw.where(inside, padded(x, padding_config, 0), fill)


def _clamped(start: Node, last: int) -> Node:
    """In JAX no index raises an error: it is clamped like this, or its element is filled or dropped."""
    return pw.clamp(pw.cast(start, DType.int64), 0, last) if last else constant(0, DType.int64, start.shape)


def _window(starts: Sequence[Node], shape: Shape) -> indexing.Indices:
    return tuple(pw.add(Iota(shape, dim), start) for dim, start in enumerate(starts))


@lowers("dynamic_slice")
def _dynamic_slice(out: Spec, x: Node, *given: Node, slice_sizes: Dims) -> Node:
    starts = [_clamped(start, whole - size) for start, whole, size in zip(given, x.shape, slice_sizes, strict=True)]
    for dim, start in enumerate(starts):
        if isinstance(start, Constant):
            x = views.take_range(x, dim, range(start.value, start.value + out.shape[dim]))
            starts[dim] = constant(0, DType.int64)
    return x if x.shape == out.shape else indexing.gather(x, _window(starts, out.shape))


@lowers("dynamic_update_slice")
def _dynamic_update_slice(x: Node, part: Node, *given: Node) -> Node:
    starts = [_clamped(start, whole - size) for start, whole, size in zip(given, x.shape, part.shape, strict=True)]
    known = [start.value for start in starts if isinstance(start, Constant)]
    if len(known) < len(starts):
        return indexing.scatter(x, "set", _window(starts, part.shape), part)
    config = [(start, whole - size - start, 0) for start, whole, size in zip(known, x.shape, part.shape, strict=True)]
    return pw.where(padded(constant(True, DType.bool, part.shape), config, False), padded(part, config, 0), x)


def _slice_indices(
    whole: Shape, starts: Node, shape: Shape, numbers: Sequence[Dims], mode: Mode
) -> tuple[indexing.Indices, Node]:
    """Where in `whole` each element of `shape` lies, and whether its slice is valid.

    `numbers` are the dimension numbers of a gather or a scatter, which have the same five fields.
    A slice that sticks out is moved inside, and is valid only if the mode clips.
    """
    if mode not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        raise UnsupportedError(f"in mode {mode.name}")
    window_dims, collapsed, indexed, batching, batching_in_starts = numbers
    batch_dims = [dim for dim in range(len(shape)) if dim not in window_dims]
    runs_along = dict(zip((d for d in range(len(whole)) if d not in (*collapsed, *batching)), window_dims, strict=True))
    runs_along |= {dim: batch_dims[other] for dim, other in zip(batching, batching_in_starts, strict=True)}
    indices: list[Node] = [
        Iota(shape, runs_along[dim]) if dim in runs_along else constant(0, DType.int64, shape)
        for dim in range(len(whole))
    ]
    tests: list[Node] = [constant(True, DType.bool, starts.shape[:-1])]
    for number, dim in enumerate(indexed):
        start = pw.cast(views.take_one(starts, len(batch_dims), number), DType.int64)
        inside = _clamped(start, whole[dim] - (shape[runs_along[dim]] if dim in runs_along else 1))
        tests += [] if mode is Mode.CLIP else [pw.eq(start, inside)]
        placed = views.place(inside, shape, batch_dims)
        indices[dim] = pw.add(indices[dim], placed) if dim in runs_along else placed
    return tuple(indices), views.place(reduce(pw.both, tests), shape, batch_dims)


@lowers("gather")
def _gather(
    out: Spec, x: Node, starts: Node, *, dimension_numbers: Any, slice_sizes: Dims, mode: Mode, fill_value: Any
) -> Node:
    mode = Mode.CLIP if mode is Mode.PROMISE_IN_BOUNDS else mode
    indices, valid = _slice_indices(x.shape, starts, out.shape, dimension_numbers, mode)
    found = indexing.gather(x, indices) if indices else x
    return found if mode is Mode.CLIP else pw.where(valid, found, constant(fill_value, x.dtype))


def _scatter(
    fn: str,
    x: Node,
    starts: Node,
    updates: Node,
    *,
    dimension_numbers: Any,
    mode: Mode,
    update_jaxpr: Any,
    update_consts: Any,
) -> Node:
    if fn == "set" and update_jaxpr is not None:
        raise UnsupportedError("with a function to apply")
    if fn == "sub":
        fn, updates = "add", pw.neg(updates)
    indices, valid = _slice_indices(x.shape, starts, updates.shape, dimension_numbers, mode)
    if not indices:
        raise UnsupportedError("into a scalar")
    if fn != "set":
        nothing = -0.0 if fn == "add" else identity(checked_fold(fn, x.dtype), x.dtype)
        return indexing.scatter(x, fn, indices, pw.where(valid, updates, nothing))
    if isinstance(valid, Constant):
        return indexing.scatter(x, fn, indices, updates) if valid.value else x
    # Dropped updates go to a spare slice that is cut off afterwards. Along the longest dim, it is smallest.
    size, dim = max((size, dim) for dim, size in enumerate(x.shape))
    longer = padded(x, [(0, int(other == dim), 0) for other in range(len(x.shape))], 0)
    indices = (*indices[:dim], pw.where(valid, indices[dim], size), *indices[dim + 1 :])
    return views.take_range(indexing.scatter(longer, fn, indices, updates), dim, range(size))


RULES.update({f"scatter_{fn}": partial(_scatter, fn) for fn in ("add", "sub", "mul", "min", "max")})
RULES.update(scatter=partial(_scatter, "set"))
