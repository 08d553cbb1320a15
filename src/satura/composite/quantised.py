"""Weight quantisation, for `satura.llm`: takes a graph and its weights, encodes the large matrices in fewer bits,
and returns a graph that decodes them in primitives."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd

import numpy as np

from satura.composite import indexing, views
from satura.composite import pointwise as pw
from satura.ir.dag import rewrite
from satura.ir.dtypes import Array, DType
from satura.ir.graph.nodes import Binary, Gather, Graph, Input, Iota, Node, Reduce, View, dims, walk

GROUPS = {"int8": 64, "int4": 32}  # numbers that share a scale
_LEAST_GROUP = 16
_LOW_SHIFT = 28
_LEAST_SIZE = 1024  # A smaller matrix takes no time to read.
_ROWS_AT_ONCE = 256  # while encoding, so that the temporaries stay in the cache
# What a group's extreme may become in int4, whose range is -8 to 7. Past -8 it is clipped, for finer steps.
_INT4_EXTREMES = (-7.0, -7.5, -8.0, -8.5, -9.0)


@dataclass(frozen=True)
class Encoded:
    """A matrix in a format. The rows of `parts` run along its dim `along`, which is the one that products sum over.

    In bf16 the one part has the numbers. In int8 the parts are `[row, group, member]` and the scales `[row, group]`.

    In int4 each byte holds a member of two groups, and the scales are `[row, pair, 2]`. The first group's member is
    the low half, shifted to the top of an int32. The second's is the entire byte, whose high half was chosen knowing
    the low one. So unpacking needs no mask.
    """

    format: str
    along: int
    parts: tuple[Array, ...]


def encode_weights(graph: Graph, weights: Mapping[int, Array], format: str) -> dict[int, Encoded]:
    """Encode, by input position, the large float32 matrices that are summed over or looked up."""
    summed, looked_up = _uses(graph)
    encoded = {}
    for x in graph.inputs if format != "f32" else ():
        if x.frozen and x.dtype is DType.float32 and len(x.shape) == 2 and x.size >= _LEAST_SIZE:
            if len(summed[x]) == 1 and (x not in looked_up or summed[x] == {1}):
                encoded[x.position] = encode(weights[x.position], format, *summed[x])
            elif summed[x] or x in looked_up:
                # A table costs one row a token, so fewer bits would lose accuracy and gain no time.
                encoded[x.position] = encode(weights[x.position], "bf16", 1)
    return encoded


def encode(matrix: Array, format: str, along: int) -> Encoded:
    """Rows that do not split into groups, and numbers that are not finite, fall back on bf16."""
    rows = matrix if along else matrix.T
    per_byte = 2 if format == "int4" else 1
    group = gcd(rows.shape[1], GROUPS.get(format, 1) * per_byte) // per_byte
    if group < _LEAST_GROUP or not np.isfinite(rows).all():
        return Encoded("bf16", 1, (matrix.astype(DType.bfloat16.numpy),))
    chunks = (rows[at : at + _ROWS_AT_ONCE] for at in range(0, len(rows), _ROWS_AT_ONCE))
    coded = [(_int4 if format == "int4" else _int8)(chunk.reshape(len(chunk), -1, group)) for chunk in chunks]
    return Encoded(format, along, tuple(np.ascontiguousarray(np.concatenate(x)) for x in zip(*coded, strict=True)))


def _int8(groups: Array) -> tuple[Array, Array]:
    scales = (np.abs(groups).max(-1) / 127).astype(DType.bfloat16.numpy)
    return np.clip(np.rint(_in_units(groups, scales)), -127, 127).astype(np.int8), scales


def _int4(groups: Array) -> tuple[Array, Array]:
    low, low_scales = _nibbles(groups[:, 0::2], 0)
    low_bits = low & 15
    high, high_scales = _nibbles(groups[:, 1::2], low_bits.astype(np.float32) / 16)
    scales = np.stack([low_scales / 2**_LOW_SHIFT, high_scales / 16], -1)
    return high << 4 | low_bits, scales.astype(DType.bfloat16.numpy)


def _nibbles(groups: Array, offsets: Array | float) -> tuple[Array, Array]:
    """Steps from -8 to 7, and for each group the scale at which `(steps + offsets) * scale` errs least."""
    extremes = np.take_along_axis(groups, np.abs(groups).argmax(-1)[..., None], -1)[..., 0]

    def misses(scales: Array) -> tuple[Array, Array]:
        wanted = _in_units(groups, scales) - offsets
        steps = np.clip(np.rint(wanted), -8, 7)
        return steps, wanted - steps

    tried = np.stack([(extremes / step).astype(DType.bfloat16.numpy).astype(np.float32) for step in _INT4_EXTREMES])
    errors = [
        np.vecdot(miss, miss) / step**2 for (_, miss), step in zip(map(misses, tried), _INT4_EXTREMES, strict=True)
    ]
    scales = np.take_along_axis(tried, np.argmin(errors, 0)[None], 0)[0]
    return misses(scales)[0].astype(np.int8), scales


def _in_units(groups: Array, scales: Array) -> Array:
    wide = scales.astype(np.float32)[..., None]
    return groups / np.where(wide == 0, 1, wide)


def with_encoded(
    graph: Graph, weights: Mapping[int, Array], encoded: Mapping[int, Encoded]
) -> tuple[Graph, dict[int, Array]]:
    """The graph on encoded weights, and all its frozen inputs. A matrix keeps its position, and scales come last."""
    inputs, arrays = list(graph.inputs), dict(weights)
    parts: dict[Node, list[Input]] = {}
    new: dict[Node, Node] = {}
    for position, code in encoded.items():
        old = graph.inputs[position]
        places = [position, *range(len(inputs), len(inputs) + len(code.parts) - 1)]
        parts[old] = [Input(at, x.shape, DType.of(x.dtype), True) for at, x in zip(places, code.parts, strict=True)]
        inputs[position], *scales = parts[old]
        inputs += scales
        arrays.update(zip(places, code.parts, strict=True))
        rows = _decoded(code.format, parts[old])
        new[old] = rows if code.along else views.transpose(rows, 0, 1)

    def rule(old: Node, node: Node) -> Node:
        match old:
            case Gather(Input(position) as table) if table in parts and _takes_rows(old):
                # Rows are looked up and then unpacked. The other order would store the entire table unpacked.
                chosen = views.take_one(new[old.indices[0]], len(old.shape) - 1, 0)
                picked = [indexing.gather(x, indexing.advanced(x.shape, [chosen])) for x in parts[table]]
                return _decoded(encoded[position].format, picked)
            case View(x, shape, index, ()) if node is not old:
                return views.view(new[x], shape, index)
        return node

    return replace(graph, inputs=tuple(inputs), outputs=tuple(rewrite(graph.outputs, rule, new))), arrays


def _decoded(format: str, parts: Sequence[Node]) -> Node:
    """Rows in float32, from their parts. Leading dims stay as they are."""
    if format == "bf16":
        return pw.cast(parts[0], DType.float32)
    steps, scales = parts[0], pw.cast(parts[1], DType.float32)
    *rows, groups, members = steps.shape
    if format == "int4":
        shape = (*rows, groups, 2, members)
        both = views.broadcast(views.unsqueeze(pw.cast(steps, DType.int32), -2), shape)
        second = pw.cast(Iota(shape, len(shape) - 2), DType.int32)
        steps = pw.binary("shl", both, pw.mul(pw.sub(1, second), _LOW_SHIFT))
    return views.reshape(pw.mul(pw.cast(steps, DType.float32), views.unsqueeze(scales, -1)), (*rows, -1))


def _takes_rows(gather: Gather) -> bool:
    """Whether it takes entire rows of a matrix, as an embedding does."""
    match gather.indices:
        case (View(_, shape, index, ()), Iota(_, dim)) if dim == len(shape) - 1 and shape[-1] == gather.x.shape[1]:
            return all(dims(shape)[-1] not in position.vars for position in index)
    return False


def _uses(graph: Graph) -> tuple[dict[Node, set[int]], set[Node]]:
    """The dims of each input that some product is summed over, and the inputs whose rows are looked up."""
    summed: dict[Node, set[int]] = defaultdict(set)
    looked_up: set[Node] = set()
    for node in walk(graph.outputs):
        match node:
            case Reduce("add", Binary("mul") as product, over):
                folded = {dims(product.shape)[dim] for dim in over}
                for x in product.operands:
                    if isinstance(x, View):
                        summed[x.x] |= {dim for dim, position in enumerate(x.index) if position.vars & folded}
            case Gather(x) if _takes_rows(node):
                looked_up.add(x)
    return summed, looked_up
