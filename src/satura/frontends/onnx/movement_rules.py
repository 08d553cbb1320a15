"""Lowering rules for ONNX's constants, shapes, views, slices and pads. `lowering.py` finds them in the table."""

import math
from collections.abc import Sequence

import numpy as np

from satura.composite import indexing, resampling, views
from satura.composite import pointwise as pw
from satura.errors import ShapeError
from satura.frontends.onnx import limits
from satura.frontends.onnx.table import Ints, Op, choose, element_type, lowers
from satura.ir.dtypes import DType
from satura.ir.graph import decided
from satura.ir.graph.decided import Amount, Data, is_decided
from satura.ir.graph.nodes import Constant, Iota, Node, constant, number
from satura.ir.sizes import Symbolic, equal, hint, symbols_in

_LITERALS = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}
_BORDERS = {"edge": resampling.clamped, "reflect": resampling.reflected, "wrap": resampling.wrapped}

lowers("Identity")(lambda x: x)
lowers("Size")(lambda x: number(x.size, DType.int64))
lowers("Transpose")(lambda x, perm=None: views.permute(x, perm or range(len(x.shape))[::-1]))


@lowers("Expand")
def _expand(op: Op, x: Node, shape: Node) -> Node:
    wanted = op.amounts(shape)
    own = (*[1] * len(wanted), *x.shape)[len(x.shape) :]
    # Against a dim that is not 1, a size that data decides can only be 1 or the same.
    sizes = [
        size if size != 1 and is_decided(new) else decided.size(new) for new, size in zip(wanted, own, strict=True)
    ]
    return views.broadcast(x, views.broadcast_shapes(x.shape, tuple(sizes)))


@lowers("Constant", takes=" ".join(_LITERALS))
def _constant(op: Op, value: Node | None = None, **literals: float | Sequence[float]) -> Node:
    [found] = [value] if value else [op.constants.add(np.array(x, _LITERALS[name])) for name, x in literals.items()]
    return found


@lowers("ConstantOfShape")
def _filled(op: Op, shape: Node, *, value: Node | None = None) -> Node:
    return views.broadcast(views.reshape(value or constant(0, DType.float32), ()), op.sizes(shape))


@lowers("EyeLike")
def _eye(x: Node, *, k: int, dtype: int | None = None) -> Node:
    return pw.cast(pw.eq(pw.add(Iota(x.shape, 0), k), Iota(x.shape, 1)), element_type(dtype) if dtype else x.dtype)


@lowers("Range", ignores="stash_type")
def _range(op: Op, start: Node, limit: Node, delta: Node) -> Node:
    dtype = start.dtype
    [first], [end], [step] = found = [op.constants.elements(x) for x in (start, limit, delta)]
    if not any(isinstance(x, Node | Symbolic) for [x] in found):
        count = math.ceil((end - first) / step) if start.dtype.is_float else -((first - end) // step)
        return indexing.arange(max(count, 0), first, step, start.dtype)
    whole = [Data(pw.cast(x, DType.int64)) if isinstance(x, Node) else _whole(x) for [x] in found]
    wide = DType.float64 if start.dtype.is_float else DType.int64
    start, limit, delta = (pw.cast(views.reshape(x, ()), wide) for x in (start, limit, delta))
    if wide is DType.int64 or not any(isinstance(x, Data | float) for x in whole):
        first, end, step = whole
        steps = end - first if step == 1 else 0 - (first - end) // step
    else:
        # Clamping keeps a length that no integer holds, or a NaN, from passing for a small one.
        real = pw.unary("ceil", pw.div(pw.sub(limit, start), delta))
        steps = Data(pw.cast(pw.where(pw.lt(real, 2.0**62), pw.relu(real), 2.0**62), DType.int64))
    counter = pw.cast(Iota((decided.size(decided.greatest(steps, 0)),), 0), wide)
    return pw.cast(pw.add(pw.mul(counter, delta), start), dtype)


def _whole(x: float) -> float:
    return int(x) if isinstance(x, float) and x.is_integer() else x


@lowers("Shape")
def _shape(op: Op, x: Node, *, start: int = 0, end: int | None = None) -> Node:
    if symbols_in(*(sizes := x.shape[start:end])):
        return indexing.stack([number(size, DType.int64) for size in sizes], 0)
    return op.constants.add(np.array(sizes, np.int64))


@lowers("Reshape")
def _reshape(op: Op, x: Node, shape: Ints, *, allowzero: int = 0) -> Node:
    wanted = op.amounts(shape)
    limits.check_rank(len(wanted))
    # The special sizes 0 and -1 must be concrete, unless a kernel looks for them.
    wanted = [size if isinstance(size, Data) or size > 0 else int(size) for size in wanted]
    wanted = [size if size != 0 or allowzero else x.shape[dim] for dim, size in enumerate(wanted)]
    if open_dims := [dim for dim, size in enumerate(wanted) if isinstance(size, Data)]:
        for dim in (dim for dim in open_dims if dim < len(x.shape) and not allowzero):
            given = wanted[dim].node
            wanted[dim] = Data(pw.where(pw.eq(given, 0), decided.scalar(x.shape[dim]), given))
        # The product is negative if one of the sizes is -1.
        rest = x.size // decided.greatest(0 - math.prod(wanted), 1)
        for dim in open_dims if -1 not in wanted else ():
            given = wanted[dim].node
            wanted[dim] = Data(pw.where(pw.eq(given, -1), decided.scalar(rest), given))
        if -1 in wanted:
            wanted[wanted.index(-1)] = rest
    return views.reshape(x, decided.reshaped(wanted, x.size))


@lowers("Flatten")
def _flatten(x: Node, *, axis: int) -> Node:
    dim = axis if axis == len(x.shape) else views.axis(axis, len(x.shape))
    return views.reshape(x, (math.prod(x.shape[:dim]), math.prod(x.shape[dim:])))


@lowers("Squeeze")
def _squeeze(op: Op, x: Node, axes: Ints | None = None) -> Node:
    asked = views.axes(None if axes is None else op.numbers(axes), len(x.shape))
    over = tuple(dim for dim in asked if equal(x.shape[dim], 1))
    if axes is not None and over != asked:
        raise ShapeError(f"dims {asked} of shape {x.shape} do not all have size 1")
    return views.reshape(x, [size for dim, size in enumerate(x.shape) if dim not in over])


@lowers("Unsqueeze")
def _unsqueeze(op: Op, x: Node, axes: Ints) -> Node:
    added, sizes = op.numbers(axes), iter(x.shape)
    limits.check_rank(rank := len(x.shape) + len(added))
    new = views.axes(added, rank)
    return views.reshape(x, [1 if dim in new else next(sizes) for dim in range(rank)])


@lowers("Tile")
def _tile(op: Op, x: Node, repeats: Node) -> Node:
    if repeats.size != len(x.shape):
        raise ShapeError(f"shape {x.shape} cannot take {repeats.size} repeats")
    return views.tile(x, op.sizes(repeats))


@lowers("Concat")
def _concat(*parts: Node, axis: int = 1) -> Node:
    # Exporters start a KV cache from a tensor of shape (0,), whatever the rank of what is appended.
    filled = [part for part in parts if part.shape != (0,)] or parts
    return indexing.concatenate(filled, views.axis(axis, len(filled[0].shape)))


@lowers("Split")
def _split(op: Op, x: Node, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0) -> list[Node]:
    dim = views.axis(axis, len(x.shape))
    op.count_ops(op.outputs)
    length, each = x.shape[dim], -(-x.shape[dim] // op.outputs)
    sizes = _parts(op.amounts(split or ()), length)
    sizes = sizes or [max(min(each, length - n * each), 0) for n in range(op.outputs)]
    if {len(sizes), num_outputs or op.outputs} != {op.outputs}:
        raise ShapeError(f"it has {op.outputs} outputs for {num_outputs or len(sizes)} parts")
    return views.split(x, dim, sizes)


def _parts(wanted: Sequence[Amount], length: int) -> list[int]:
    """The sizes of the parts of a dim. Those that data decides get hints which add up to its length."""
    left = hint(length) - sum(hint(x) for x in wanted if not isinstance(x, Data))
    sizes, open_parts = [], sum(isinstance(x, Data) for x in wanted)
    for amount in wanted:
        sizes.append(decided.size(amount, left // max(open_parts, 1)))
        if isinstance(amount, Data):
            left, open_parts = left - hint(sizes[-1]), open_parts - 1
    return sizes


@lowers("Slice")
def _slice(op: Op, x: Node, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Node:
    first, last = op.amounts(starts), op.amounts(ends)
    dims, strides = op.numbers(axes or range(len(first))), op.numbers(steps or [1] * len(first))
    for start, end, axis, step in zip(first, last, dims, strides, strict=True):
        size = x.shape[dim := views.axis(axis, len(x.shape))]
        # Unlike Python's, a backward slice that starts before the first element takes it.
        inside = decided.greatest(start, -size) if step < 0 else start
        x = views.narrow(x, dim, *views.sliced(size, inside, end, step))
    return x


@lowers("Pad")
def _pad(
    op: Op, x: Node, pads: Ints, value: Node | float | None = None, axes: Node | None = None, *, mode: str
) -> Node:
    given, rank = op.amounts(pads), len(x.shape)
    dims = [views.axis(axis, rank) for axis in op.numbers(axes or range(rank))]
    pairs = dict(zip(dims, zip(given[: len(dims)], given[len(dims) :], strict=True), strict=True))
    widths = [pairs.get(dim, (0, 0)) for dim in range(rank)]
    if is_decided(*given):
        return _padded_by_data(x, widths, views.reshape(value, ()) if isinstance(value, Node) else value or 0, mode)
    if mode == "constant":
        if isinstance(value, Node) and not isinstance(value, Constant):
            inside = views.pad(constant(True, DType.bool, x.shape), widths, False)
            return pw.where(inside, views.pad(x, widths), views.reshape(value, ()))
        return views.pad(x, widths, value.value if isinstance(value, Constant) else value or 0)
    border = choose("mode", mode, _BORDERS)
    x = views.pad(x, [(min(before, 0), min(after, 0)) for before, after in widths])
    for dim, (before, after) in enumerate(widths):
        if max(before, after) > 0:
            wanted = indexing.arange(max(before, 0) + x.shape[dim] + max(after, 0), -max(before, 0), 1, DType.int64)
            x = resampling.take(x, dim, border(wanted, x.shape[dim]))
    return x


def _padded_by_data(x: Node, widths: Sequence[tuple[Amount, Amount]], fill: pw.Operand, mode: str) -> Node:
    border = choose("mode", mode, _BORDERS | {"constant": resampling.clamped})
    for dim, (before, after) in enumerate(widths):
        if (before, after) != (0, 0):
            length = decided.size(x.shape[dim] + before + after, hint(x.shape[dim]))
            # What a negative width crops is gone before the other end is filled.
            cut = [decided.greatest(0 - width, 0) for width in (before, after)]
            wanted = pw.sub(Iota((length,), 0), decided.scalar(before + cut[0]))
            read = border(wanted, decided.size(decided.greatest(x.shape[dim] - cut[0] - cut[1], 1), hint(x.shape[dim])))
            source = resampling.clamped(pw.add(read, decided.scalar(cut[0])), x.shape[dim])
            is_inside = pw.both(pw.le(0, wanted), pw.lt(wanted, decided.scalar(x.shape[dim] - cut[0] - cut[1])))
            x = resampling.take(x, dim, source)
            x = pw.where(views.place(is_inside, x.shape, [dim]), x, fill) if mode == "constant" else x
    return x


@lowers("Trilu")
def _triangle(op: Op, x: Node, k: Node | None = None, *, upper: int) -> Node:
    [offset] = op.amounts(k or 0)
    return indexing.triangle(x, offset.node if isinstance(offset, Data) else offset, lower=not upper)


@lowers("DepthToSpace")
def _depth_to_space(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    (batch, depth, height, width), b = x.shape, blocksize
    channels = depth // b**2
    modes = {"DCR": ((b, b, channels), (0, 3, 4, 1, 5, 2)), "CRD": ((channels, b, b), (0, 1, 4, 2, 5, 3))}
    split, order = choose("mode", mode, modes)
    blocks = views.permute(views.reshape(x, (batch, *split, height, width)), order)
    return views.reshape(blocks, (batch, channels, height * b, width * b))


@lowers("SpaceToDepth")
def _space_to_depth(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    (batch, channels, height, width), b = x.shape, blocksize
    order = choose("mode", mode, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)})
    blocks = views.permute(views.reshape(x, (batch, channels, height // b, b, width // b, b)), order)
    return views.reshape(blocks, (batch, channels * b * b, height // b, width // b))
