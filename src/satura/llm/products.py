"""Makes a graph read its matrices as `formats` stores them. All of it is written in primitives, for the search to fuse.

On a CPU, a product with coded rows rounds its other factor to eight bits, and runs on a dot-product instruction.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from satura.composite import indexing, reductions, views
from satura.composite import pointwise as pw
from satura.ir.dag import rewrite
from satura.ir.dtypes import DType
from satura.ir.functions import DOTS
from satura.ir.graph.nodes import (
    Binary,
    Cast,
    Gather,
    Input,
    Iota,
    Node,
    Reduce,
    View,
    constant,
    dims,
    is_plain_view,
    walk,
)
from satura.ir.index import Index, const, vars_in
from satura.llm.formats import Stored

_BYTES = 0x01010101  # a one in each byte of a word


class Matrix(NamedTuple):
    stored: Stored
    parts: Sequence[Node]


def uses(outputs: Sequence[Node]) -> tuple[dict[Node, set[int]], set[Node]]:
    """The dims of each tensor that some product is summed over, and the tensors whose slices are looked up."""
    summed: dict[Node, set[int]] = defaultdict(set)
    looked_up: set[Node] = set()
    for node in walk(outputs):
        match node:
            case Reduce("add", Binary("mul") as product, over):
                folded = {dims(product.shape)[dim] for dim in over}
                for x in filter(is_plain_view, product.operands):
                    along = {dim - len(x.index) for dim, position in enumerate(x.index) if position.vars & folded}
                    summed[x.x.x if isinstance(x.x, Gather) and _choice(x.x) else x.x] |= along
            case Gather(x) if _choice(node):
                looked_up.add(x)
    return summed, looked_up


def with_matrices(outputs: Sequence[Node], new: Mapping[Node, Node | Matrix], dots: Sequence[str] | None) -> list[Node]:
    """Replace the weights. `dots` are a CPU's dot-product instructions, and a GPU has None."""
    matrices = {old: x for old, x in new.items() if isinstance(x, Matrix)}
    done = {old: _unpacked(x) if isinstance(x, Matrix) else x for old, x in new.items()}
    dot = None if dots is None else next((x for x in dots if not DOTS[x][0].is_float), "dot_u8_i8")

    def rule(old: Node, node: Node) -> Node:
        match old:
            case Gather(table) if table in matrices and _choice(old):
                # The choice comes first, or the entire table would be stored unpacked.
                assert isinstance(node, Gather)
                if found := _looked_up(matrices[table], _first(node.indices[0], len(table.shape) - 1)):
                    return found
            case Reduce("add", Binary("mul", a, b), over) if over == (len(a.shape) - 1,):
                for x, w in ((a, b), (b, a)):
                    if is_plain_view(w) and w.x in matrices and (at := _column(x, w, matrices[w.x].stored)) is not None:
                        result = _product(views.take_one(done[x], at, 0), matrices[w.x], dot)
                        last = len(result.shape) - 1
                        return views.permute(result, [*range(at), last, *range(at, last)])
            case View(x, shape, index, ()) if node is not old:
                return views.view(done[x], shape, index)
        return node

    return rewrite(outputs, rule, done)


def _choice(gather: Gather) -> bool:
    """Whether it takes entire slices along the first dim, as an embedding or a choice of experts does."""
    chosen, *others = gather.indices
    first = len(gather.shape) - len(others)
    if not others or gather.shape[first:] != gather.x.shape[1:] or not is_plain_view(chosen):
        return False
    is_whole = all(x == Iota(gather.shape, dim) for dim, x in enumerate(others, first))
    return is_whole and vars_in(chosen.index).isdisjoint(dims(gather.shape)[first:])


def _first(x: Node, count: int) -> Node:
    """`x` at the first position of its last `count` dims."""
    return reduce(lambda x, _: views.take_one(x, len(x.shape) - 1, 0), range(count), x)


def _looked_up(matrix: Matrix, chosen: Node) -> Node | None:
    stored, parts = matrix
    if len(parts[0].shape) > 3:
        return _unpacked(Matrix(stored, [indexing.gather(x, indexing.advanced(x.shape, [chosen])) for x in parts]))
    if stored.is_transposed:
        return None
    panel = parts[0].shape[-1]
    at = [pw.binary("shr", chosen, panel.bit_length() - 1), None, pw.binary("and", chosen, panel - 1)]
    picked = [indexing.gather(x, indexing.advanced(x.shape, at)) for x in parts]
    row = _decoded(stored, [views.reshape(x, (*chosen.shape, 1, -1, 1)) for x in picked])
    return views.reshape(row, (*chosen.shape, -1))


def _unpacked(matrix: Matrix) -> Node:
    """In float32, and in the model's own shape."""
    rows = _decoded(*matrix)
    rows = views.reshape(rows, (*rows.shape[:-3], -1, rows.shape[-1]))
    rows = views.narrow(rows, len(rows.shape) - 2, 0, matrix.stored.rows)
    return views.transpose(rows, -1, -2) if matrix.stored.is_transposed else rows


def _decoded(stored: Stored, parts: Sequence[Node]) -> Node:
    """`[..., panel, row, position]` in float32."""
    if not stored.planes:
        return pw.cast(views.transpose(parts[0], -1, -2), DType.float32)
    planes, scales, offsets = _sorted(stored, parts)
    *leading, groups, panel = scales[0].shape
    shape = (*leading, panel, groups, 4, _fours(stored, parts) // groups)
    *at, row, group, byte, four = views.positions(shape)
    words = _words(stored, planes, shape, [*at, group * shape[-1] + four, row], byte * 8, 1)
    numbers = pw.mul(
        pw.cast(pw.sub(words, stored.zero), DType.float32), _factor(scales, shape, [*at, group, row], groups)
    )
    if offsets:
        numbers = pw.sub(numbers, _factor(offsets, shape, [*at, group, row], groups))
    return views.reshape(numbers, (*leading, panel, -1))


def _sorted(stored: Stored, parts: Sequence[Node]) -> tuple[Sequence[Node], Sequence[Node], Sequence[Node]]:
    planes, scales = len(stored.planes), len(stored.planes) + stored.scales
    return parts[:planes], parts[planes:scales], parts[scales:]


def _fours(stored: Stored, parts: Sequence[Node]) -> int:
    """A quarter of the length of a row."""
    return parts[0].shape[-2] * 8 // stored.planes[0]


def _words(
    stored: Stored, planes: Sequence[Node], shape: Sequence[int], index: Sequence[Index], shift: Index, ones: int
) -> Node:
    """The codes of the four at `index`, moved down by `shift` bits, in those bytes of a word that `ones` has."""
    *at, four, row = index
    found, low = [], 0
    for plane, bits in zip(planes, stored.planes, strict=True):
        word, down = views.view(plane, shape, [*at, four // (8 // bits), row]), four % (8 // bits) * bits + shift
        if down != const(0):
            word = pw.binary("shr", word, pw.cast(views.view(Iota((32,), 0), shape, [down]), DType.int32))
        if (bits, ones) != (8, _BYTES):
            word = pw.binary("and", word, ones * (2**bits - 1))
        found.append(pw.binary("shl", word, low) if low else word)
        low += bits
    return reduce(lambda a, b: pw.binary("or", a, b), found)


def _factor(factors: Sequence[Node], shape: Sequence[int], index: Sequence[Index], groups: int) -> Node:
    """The product of the factors at `index`, which counts the shortest groups."""
    *at, group, row = index
    each = (views.view(x, shape, [*at, group // (groups // x.shape[-2]), row]) for x in factors)
    return reduce(pw.mul, (pw.cast(x, DType.float32) for x in each))


def _column(x: Node, w: View, stored: Stored) -> int | None:
    """The dim of a product's result that runs over the matrix's rows, if it is all of a matmul with `x`."""
    here = views.positions(w.shape)
    if len(w.index) != 2 or not is_plain_view(x):
        return None
    row, position = w.index[::-1] if stored.is_transposed else w.index
    if row not in here[:-1] or position != here[-1] or not row.vars.isdisjoint(vars_in(x.index)):
        return None
    return here.index(row) if w.shape[here.index(row)] * w.shape[-1] == w.x.size else None


def _product(x: Node, matrix: Matrix, dot: str | None) -> Node:
    """`x`'s last dim times each row."""
    stored, parts = matrix
    (panels, _, panel), leading = parts[0].shape, x.shape[:-1]
    if stored.planes and dot:
        sums = _by_instruction(x, stored, parts, dot)
    else:
        shape = (*leading, panels, panel, x.shape[-1])
        rows = views.broadcast(_decoded(stored, parts), shape)
        if not stored.planes:  # Widened after the view, the matrix is no tensor that could be stored wide.
            rows = pw.cast(views.broadcast(views.transpose(parts[0], -1, -2), shape), DType.float32)
        sums = reductions.fold_last(pw.mul(views.reshape(x, (*leading, 1, 1, -1)), rows), "add", 1)
    sums = sums if panels * panel == stored.rows else _in_memory(sums)
    return views.narrow(views.reshape(sums, (*leading, panels * panel)), len(leading), 0, stored.rows)


def _by_instruction(x: Node, stored: Stored, parts: Sequence[Node], dot: str) -> Node:
    planes, scales, offsets = _sorted(stored, parts)
    (panels, groups, panel), leading = scales[0].shape, x.shape[:-1]
    halves = DOTS[dot][0].itemsize  # An instruction on 16-bit members takes the even bytes, and then the odd ones.
    words, units, totals = _rounded(x, groups, dot)
    outer = (*leading, panels, panel, groups)
    inner = (*outer, words.shape[-2], halves)
    *at, which, row, group, four, half = views.positions(inner)
    ones = _BYTES if halves == 1 else 0x00010001
    codes = _words(stored, planes, inner, [which, group * inner[-2] + four, row], half * 8, ones)
    zero = stored.zero
    if DOTS[dot][0] is DType.int8 and stored.planes == (8,):
        codes, zero = pw.binary("xor", codes, -0x7F7F7F80), zero - 128  # This takes 128 from each byte.
    sums = reductions.fold_last(Binary(dot, codes, views.view(words, inner, [*at, group, four, half])), "add", 2)

    def of_x(node: Node) -> Node:
        return views.place(node, outer, [*range(len(leading)), len(outer) - 1])

    *_, which, row, group = views.positions(outer)
    centred = pw.sub(sums, of_x(_in_memory(pw.mul(totals, zero)))) if zero else sums
    terms = pw.mul(pw.cast(centred, DType.float32), of_x(units))
    result = reductions.fold_last(pw.mul(terms, _factor(scales, outer, [which, group, row], groups)), "add", 1)
    if not offsets:
        return result
    plain = of_x(_in_memory(pw.mul(pw.cast(totals, DType.float32), units)))
    return pw.sub(
        result, reductions.fold_last(pw.mul(plain, _factor(offsets, outer, [which, group, row], groups)), "add", 1)
    )


def _rounded(x: Node, groups: int, dot: str) -> tuple[Node, Node, Node]:
    """`x` in steps from -127 to 127: the words `[..., group, four, half]`, and each group's step and sum of steps."""
    leading, halves = x.shape[:-1], DOTS[dot][0].itemsize
    x = views.reshape(_in_memory(x), (*leading, groups, -1))
    units = _in_memory(pw.mul(reductions.fold_last(pw.unary("abs", x), "max", 1), 1 / 127))
    # The bound keeps the reciprocal finite. A NaN reaches the result through `units`.
    scale = views.unsqueeze(pw.unary("recip", pw.maximum(units, 1e-30)), -1)
    shape, bits = (*leading, groups, x.shape[-1] // 4, halves), 8 * halves
    *at, four, half = views.positions(shape)
    members = []
    for n in range(4 // halves):
        index = [*at, (half + n * halves) * shape[-2] + four]
        steps = pw.mul(views.view(x, shape, index), views.view(scale, shape, [*at, const(0)]))
        member = pw.binary("and", pw.cast(pw.unary("round", steps), DType.int32), 2**bits - 1)
        members.append(pw.binary("shl", member, bits * n) if n else member)
    words = _in_memory(reduce(lambda a, b: pw.binary("or", a, b), members))
    ones = constant(_BYTES if halves == 1 else 0x00010001, DType.int32, shape)
    return words, units, reductions.fold_last(Binary(dot, ones, words), "add", 2)


def _in_memory(x: Node) -> Node:
    """A cast to a tensor's own type asks for it to be stored."""
    return x if isinstance(x, Input) else Cast(x, x.dtype)
