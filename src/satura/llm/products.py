"""Makes a graph read its matrices as `formats` stores them. All of it is written in primitives, for the search to fuse.

On a CPU, a product with coded rows rounds its other factor to eight bits, and runs on a dot-product instruction.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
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
_FASTEST_FIRST = ("dot_u8_i8", "dot_i8", "dot_u8_i7", "dot_i16")


class Matrix(NamedTuple):
    stored: Stored
    parts: Sequence[Node]

    def split(self) -> tuple[Sequence[Node], Node | None]:
        """The parts that lie in panels, and the factor of each column."""
        return (self.parts[:-1], self.parts[-1]) if self.stored.has_columns else (self.parts, None)


class Uses(NamedTuple):
    """How a graph reads its tensors."""

    summed: dict[Node, set[int]]  # the dims of each that some product is summed over
    factors: dict[Node, set[Hashable]]  # what it is multiplied by there
    looked_up: set[Node]  # those whose slices are looked up
    last: Node | None  # the weight in the last product on the way to the first output


def uses(outputs: Sequence[Node]) -> Uses:
    found, first = Uses(defaultdict(set), defaultdict(set), set(), None), set(walk(outputs[:1]))
    for node in walk(outputs):
        match node:
            case Reduce("add", Binary("mul", a, b) as product, over):
                folded = {dims(product.shape)[dim] for dim in over}
                for x, other in ((x, other) for x, other in ((a, b), (b, a)) if is_plain_view(x)):
                    assert isinstance(x, View)
                    tensor = x.x.x if isinstance(x.x, Gather) and _choice(x.x) else x.x
                    found.summed[tensor] |= {dim - len(x.index) for dim, at in enumerate(x.index) if at.vars & folded}
                    found.factors[tensor].add((other.x, other.index) if is_plain_view(other) else other)
                    if isinstance(tensor, Input) and tensor.frozen and node in first:
                        found = found._replace(last=tensor)
            case Gather(x) if _choice(node):
                found.looked_up.add(x)
    return found


def with_matrices(outputs: Sequence[Node], new: Mapping[Node, Node | Matrix], dots: Sequence[str] | None) -> list[Node]:
    """Replace the weights. `dots` are a CPU's dot-product instructions, and a GPU has None."""
    matrices = {old: x for old, x in new.items() if isinstance(x, Matrix)}
    done = {old: _unpacked(x) if isinstance(x, Matrix) else x for old, x in new.items()}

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
                        result = _product(views.take_one(done[x], at, 0), matrices[w.x], dots)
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
    stored, (parts, columns) = matrix.stored, matrix.split()
    if len(parts[0].shape) > 3:
        return _unpacked(Matrix(stored, [indexing.gather(x, indexing.advanced(x.shape, [chosen])) for x in parts]))
    if stored.is_transposed:
        return None
    panel = parts[0].shape[-1]
    at = [pw.binary("shr", chosen, panel.bit_length() - 1), None, pw.binary("and", chosen, panel - 1)]
    picked = [indexing.gather(x, indexing.advanced(x.shape, at)) for x in parts]
    row = _decoded(stored, [views.reshape(x, (*chosen.shape, 1, -1, 1)) for x in picked])
    return _times(views.reshape(row, (*chosen.shape, -1)), columns)


def _unpacked(matrix: Matrix) -> Node:
    """In float32, and in the model's own shape."""
    stored, (parts, columns) = matrix.stored, matrix.split()
    rows = _decoded(stored, parts)
    rows = views.reshape(rows, (*rows.shape[:-3], -1, rows.shape[-1]))
    rows = _times(views.narrow(rows, len(rows.shape) - 2, stored.first, stored.rows), columns)
    return views.transpose(rows, -1, -2) if stored.is_transposed else rows


def _times(x: Node, columns: Node | None) -> Node:
    return x if columns is None else pw.mul(x, columns)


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
        count = pw.cast(views.view(Iota((32,), 0), shape, [down]), DType.int32)
        if low:  # One shift, in whichever direction, takes the field to its place above the lower planes.
            up, back = pw.binary("shl", word, pw.sub(low, count)), pw.binary("shr", word, pw.sub(count, low))
            word = pw.where(pw.le(count, low), up, back)
        elif down != const(0):
            word = pw.binary("shr", word, count)
        found.append(word if (bits, ones) == (8, _BYTES) else pw.binary("and", word, ones * (2**bits - 1) << low))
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


def _product(x: Node, matrix: Matrix, dots: Sequence[str] | None) -> Node:
    """`x`'s last dim times each row."""
    stored, (parts, columns) = matrix.stored, matrix.split()
    (panels, _, panel), leading, x = parts[0].shape, x.shape[:-1], _times(x, columns)
    if stored.planes and dots is not None:
        # `dot_u8_i7` saturates, which a pair of products with codes of up to seven bits never makes it do.
        usable = (x for x in _FASTEST_FIRST if x in dots and (x != "dot_u8_i7" or sum(stored.planes) < 8))
        sums = _by_instruction(x, stored, parts, next(usable, _FASTEST_FIRST[0]))
    else:
        shape = (*leading, panels, panel, x.shape[-1])
        rows = views.broadcast(_decoded(stored, parts), shape)
        if not stored.planes:  # Widened after the view, the matrix is no tensor that could be stored wide.
            rows = pw.cast(views.broadcast(views.transpose(parts[0], -1, -2), shape), DType.float32)
        sums = reductions.fold_last(pw.mul(views.reshape(x, (*leading, 1, 1, -1)), rows), "add", 1)
    sums = sums if panels * panel == stored.rows else _in_memory(sums)
    return views.narrow(views.reshape(sums, (*leading, panels * panel)), len(leading), stored.first, stored.rows)


def _by_instruction(x: Node, stored: Stored, parts: Sequence[Node], dot: str) -> Node:
    planes, scales, offsets = _sorted(stored, parts)
    (panels, groups, panel), leading = scales[0].shape, x.shape[:-1]
    halves = DOTS[dot][0].itemsize  # An instruction on 16-bit members takes the even bytes, and then the odd ones.
    words, units, totals = _rounded(x, groups, dot)
    outer = (*leading, panels, panel, groups)
    inner = (*outer, words.shape[-1])
    *at, which, row, group, step = views.positions(inner)
    turn = step if (stored.planes, halves) == ((8,), 1) else _unsplit(step, inner[-1])
    four, ones = group * (inner[-1] // halves) + turn // halves, _BYTES if halves == 1 else 0x00010001
    codes = _words(stored, planes, inner, [which, four, row], turn % halves * 8, ones)
    zero = stored.zero
    if DOTS[dot][0] is DType.int8 and stored.planes == (8,):
        codes, zero = pw.binary("xor", codes, -0x7F7F7F80), zero - 128  # This takes 128 from each byte.
    sums = reductions.fold_last(Binary(dot, codes, views.view(words, inner, [*at, group, step])), "add", 1)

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


def _unsplit(position: Index, length: int) -> Index:
    """The same position, in a form whose divisions do not split its axis. A sum over a split axis becomes sums of
    sums, and those over the few fields of a word would each be too short to keep in registers."""
    return position * (2 * length + 1) // (2 * length)


def _rounded(x: Node, groups: int, dot: str) -> tuple[Node, Node, Node]:
    """`x` in steps from -127 to 127: the words `[..., group, word]`, and each group's step and sum of steps."""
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
    words = _in_memory(views.reshape(reduce(lambda a, b: pw.binary("or", a, b), members), (*leading, groups, -1)))
    ones = constant(_BYTES if halves == 1 else 0x00010001, DType.int32, words.shape)
    return words, units, reductions.fold_last(Binary(dot, ones, words), "add", 1)


def _in_memory(x: Node) -> Node:
    """A cast to a tensor's own type asks for it to be stored."""
    return x if isinstance(x, Input) else Cast(x, x.dtype)
