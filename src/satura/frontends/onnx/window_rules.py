"""Lowering rules for ONNX's convolutions and pools. `lowering.py` finds them in the table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

from satura.composite import convolution, indexing, reductions, views
from satura.composite import pointwise as pw
from satura.composite.convolution import Window
from satura.errors import ShapeError, UnsupportedError
from satura.frontends.onnx.table import Op, choose, lowers
from satura.ir.functions import identity
from satura.ir.graph.nodes import Iota, Node, Shape, constant
from satura.ir.index import flatten
from satura.ir.sizes import symbols_in

Sizes = Sequence[int]
Widths = list[tuple[int, int]]
GEOMETRY = "auto_pad ceil_mode dilations kernel_shape pads strides"


@dataclass(frozen=True)
class Sliding:
    """How a kernel slides over the spatial dims. ONNX may pad a dim's two ends differently, which `Window` cannot."""

    windows: list[Window]  # with no padding of their own
    pads: Widths  # the padding that the op asks for
    widths: Widths  # the padding that the windows read, which `ceil_mode` can make more and a stride less

    @staticmethod
    def of(
        lengths: Shape,
        kernel_shape: Sizes,
        strides: Sizes = (),
        dilations: Sizes = (),
        pads: Sizes = (),
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
    ) -> "Sliding":
        windows = convolution.windows(len(lengths), kernel_shape, strides or 1, 0, dilations or 1)
        stated, widths = _pad_pairs(pads, len(lengths)), []
        for dim, (w, length) in enumerate(zip(windows, lengths, strict=True)):
            if auto_pad not in ("NOTSET", ""):
                same = max((length - 1) // w.stride * w.stride + w.span - length, 0)
                stated[dim] = (0, 0) if auto_pad == "VALID" else _split_padding(same, auto_pad)
            before, after = stated[dim]
            ceil = bool(ceil_mode) and auto_pad in ("NOTSET", "")
            count = (length + before + after - w.span + (w.stride - 1) * ceil) // w.stride + 1
            count -= ceil and (count - 1) * w.stride >= length + before
            if count < 1:
                raise ShapeError(f"{w} does not fit a dim of size {length}")
            needed = (count - 1) * w.stride + w.span - before - length
            # With a symbolic length, the padding needed depends on a remainder. The stated one is always enough.
            widths.append((before, after if symbols_in(needed) and not ceil else max(needed, 0)))
        return Sliding(windows, stated, widths)

    def sums(self, x: Node) -> Node:
        return convolution.avg_pool(views.pad(x, self.widths), self.windows, divisor=1)


def _pad_pairs(pads: Sizes, rank: int) -> Widths:
    if pads and (len(pads) != 2 * rank or min(pads) < 0):
        raise ShapeError(f"pads must be {2 * rank} numbers, 0 or more, not {pads}")
    return list(zip(pads[:rank], pads[rank:], strict=True)) or [(0, 0)] * rank


def _split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    before = choose("auto_pad", auto_pad, {"SAME_UPPER": total // 2, "SAME_LOWER": total - total // 2})
    return before, total - before


def _kernel(weight: Node, stated: Sizes) -> Shape:
    if stated and tuple(stated) != weight.shape[2:]:
        raise ShapeError(f"kernel_shape {stated} does not fit weights of shape {weight.shape}")
    return weight.shape[2:]


@lowers("Conv", takes=GEOMETRY)
def conv(
    x: Node, weight: Node, bias: Node | None = None, *, group: int, kernel_shape: Sizes = (), **geometry: Any
) -> Node:
    sliding = Sliding.of(x.shape[2:], _kernel(weight, kernel_shape), **geometry)
    return convolution.conv(views.pad(x, sliding.widths), weight, bias, sliding.windows, group)


@lowers("ConvTranspose")
def _conv_transpose(
    op: Op,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
) -> Node:
    rank, lengths = len(x.shape) - 2, x.shape[2:]
    bare = convolution.windows(rank, _kernel(weight, kernel_shape), strides or 1, 0, dilations or 1)
    op.count_ops(math.prod(w.stride for w in bare))
    same = auto_pad in ("SAME_UPPER", "SAME_LOWER")
    wanted = output_shape[-rank:] or [length * w.stride for length, w in zip(lengths, bare, strict=True) if same]
    extras = convolution.per_dim(output_padding or 0, rank)
    windows, longer = [], []
    for dim, (w, stated) in enumerate(zip(bare, _pad_pairs(pads, rank), strict=True)):
        before, after = stated
        if wanted:
            total = (lengths[dim] - 1) * w.stride + w.span + extras[dim] - wanted[dim]
            before, after = _split_padding(total, auto_pad if same else "SAME_LOWER") if total > 0 else (0, total)
        windows.append(Window(w.size, w.stride, before, w.dilation))
        longer.append(extras[dim] + before - after)
    return convolution.conv_transpose(x, weight, bias, windows, longer, group)


@lowers("MaxPool", takes=GEOMETRY)
def _max_pool(op: Op, x: Node, *, storage_order: int = 0, **geometry: Any) -> list[Node]:
    plane = x.shape[2:]
    sliding = Sliding.of(plane, **geometry)
    padded = views.pad(x, sliding.widths, identity("max", x.dtype))
    peaks = convolution.max_pool(padded, sliding.windows)
    if op.outputs < 2:
        return [peaks]
    # ONNX counts positions in the whole unpadded input, with each plane in row-major or column-major order.
    found = convolution.max_pool_positions(padded, sliding.windows)
    position = pw.mul(pw.add(pw.mul(Iota(peaks.shape, 0), x.shape[1]), Iota(peaks.shape, 1)), math.prod(plane))
    for dim, (before, _) in enumerate(sliding.widths):
        inner = math.prod(padded.shape[dim + 3 :])
        along = pw.binary("mod", pw.binary("floordiv", found, inner), padded.shape[dim + 2])
        stride = math.prod(plane[:dim] if storage_order else plane[dim + 1 :])
        position = pw.add(position, pw.mul(pw.relu(pw.sub(along, before)), stride))
    return [peaks, position]


@lowers("AveragePool", takes=GEOMETRY)
def _average_pool(x: Node, *, count_include_pad: int = 0, **geometry: Any) -> Node:
    sliding = Sliding.of(x.shape[2:], **geometry)
    total = sliding.sums(pw.widen(x))
    counts: list[Node] = []
    for dim, (w, (before, after)) in enumerate(zip(sliding.windows, sliding.widths, strict=True), 2):
        first, last = (before, min(sliding.pads[dim - 2][1], after)) if count_include_pad else (0, 0)
        if count_include_pad and last < after and w.dilation > 1:
            raise UnsupportedError(
                "runtimes disagree on what a dilated window counts where ceil_mode takes it past the padding"
            )
        if (first, last) == (before, after):
            counts.append(constant(w.size, total.dtype, ()))
        else:
            ones = constant(1, total.dtype, (first + x.shape[dim] + last,))
            counted = views.pad(ones, [(before - first, after - last)])
            counts.append(views.place(convolution.avg_pool(counted, [w], divisor=1), total.shape, [dim]))
    return pw.cast(pw.div(total, reduce(pw.mul, counts)), x.dtype)


@lowers("LpPool", takes=GEOMETRY)
def _norm_pool(x: Node, *, p: float, **geometry: Any) -> Node:
    total = Sliding.of(x.shape[2:], **geometry).sums(pw.power(pw.absolute(pw.widen(x)), p))
    return pw.cast(pw.power(total, 1 / p), x.dtype)


@lowers("GlobalAveragePool GlobalMaxPool GlobalLpPool")
def _global_pool(op: Op, x: Node, *, p: float = 2) -> Node:
    over = tuple(range(2, len(x.shape)))
    if op.name == "GlobalMaxPool":
        return reductions.keep_dims(reductions.fold(x, "max", over), x, over)
    return reductions.keep_dims(reductions.norm(x, over, p) if "Lp" in op.name else reductions.mean(x, over), x, over)


@lowers("MaxUnpool")
def _max_unpool(
    op: Op,
    x: Node,
    index: Node,
    shape: Node | None = None,
    *,
    kernel_shape: Sizes,
    pads: Sizes = (),
    strides: Sizes = (),
) -> Node:
    rank = len(x.shape) - 2
    along = zip(x.shape[2:], convolution.windows(rank, kernel_shape, strides or 1), _pad_pairs(pads, rank), strict=True)
    sizes = op.numbers(shape or [*x.shape[:2], *((n - 1) * w.stride + w.size - sum(ends) for n, w, ends in along)])
    return views.reshape(indexing.scatter(constant(0, x.dtype, (math.prod(sizes),)), "set", (index,), x), sizes)


@lowers("Col2Im", takes=GEOMETRY)
def _columns_to_image(op: Op, x: Node, image_shape: Node, block_shape: Node, **geometry: Any) -> Node:
    image, block = tuple(op.numbers(image_shape)), op.numbers(block_shape)
    sliding = Sliding.of(image, block, **geometry)
    padded = tuple(length + sum(ends) for length, ends in zip(image, sliding.widths, strict=True))
    counts = [w.count(length) for w, length in zip(sliding.windows, padded, strict=True)]
    lead = (x.shape[0], x.shape[1] // math.prod(block))
    columns = views.reshape(x, (*lead, *block, *counts))
    here, rank = views.positions(columns.shape), len(image)
    inside = [here[2 + n] * w.dilation + here[2 + rank + n] * w.stride for n, w in enumerate(sliding.windows)]
    size = math.prod(lead + padded)
    target = views.view(Iota((size,), 0), columns.shape, [flatten(here[:2] + inside, lead + padded)])
    summed = views.reshape(indexing.scatter(constant(0, x.dtype, (size,)), "add", (target,), columns), lead + padded)
    return views.pad(summed, [(-before, -after) for before, after in sliding.widths])
