"""A pass from graph to graph that fits sorts to a device, which the compiler runs first. A CPU has code that sorts one
line on one core, so a long line is cut into pieces. A GPU has none, so its sorts are written in other primitives."""

from math import log2, prod
from typing import TypeGuard

from satura.composite import keys, reductions, sorting, views
from satura.composite import pointwise as pw
from satura.ir.dag import rewrite
from satura.ir.dtypes import DType
from satura.ir.functions import ORDERINGS, REINTERPRETED, identity
from satura.ir.graph.layers import rebuilt
from satura.ir.graph.nodes import Binary, Constant, Graph, Iota, Node, Scan, walk
from satura.ir.index import Index
from satura.ir.sizes import at_most, hint
from satura.rewrites.proposal import materialised, rewritten
from satura.targets.device import Device

_LEAST_PIECE = 4096  # keys. A shorter piece would not pay for the kernels that merge it.
_MERGE_PASSES = 2  # over a piece, in each round of merges
_LONGEST_RANKED = 2048  # keys. Past this, comparing all pairs takes longer than the many kernels of a radix sort.
_DIGIT = 4  # bits


def fitted_sorts(graph: Graph, device: Device) -> Graph:
    every = set(walk(graph.outputs))
    if not any(map(_is_ordering, every)):
        return graph

    def fitted(old: Node, new: Node) -> Node:
        if not _is_ordering(new):
            return new
        last = len(new.shape) - 1
        lines = views.transpose(new.x, new.dim, last)
        if device.gpu:
            lines = _selected(lines) if new.fn == "select" else _sorted(lines, _bits_in_order(new))
        elif new.fn == "sort" and (pieces := _piece_count(lines, device.cores)) > 1:
            lines = _in_pieces(lines, pieces)
        else:
            return new
        return views.transpose(lines, new.dim, last)

    graph = rewritten(graph, {x: same for x in every if (same := _by_positions(x, every))})
    done: dict[Node, Node] = {}
    outputs = rewrite(graph.outputs, fitted, done)
    return rebuilt(graph, outputs, done, [old for old, new in done.items() if _is_ordering(old) and new is not old])


def _is_ordering(node: Node) -> TypeGuard[Scan]:
    return isinstance(node, Scan) and node.fn in ORDERINGS


def _by_positions(node: Node, every: set[Node]) -> Node | None:
    """Sorted keys as a gather, if the graph also finds their positions."""
    if not isinstance(node, Scan) or node.fn != "sort":
        return None
    real = REINTERPRETED[node.dtype]
    orders = (sorting.order_of(x, node.dim) for x in (node.x, keys.tied(node.x, real), keys.tied(node.x, real, True)))
    return next((sorting.take_along(node.x, node.dim, order) for order in orders if order in every), None)


def _piece_count(lines: Node, cores: int) -> int:
    """The power of two that leaves the busiest core the least to do."""
    length, rows = hint(lines.shape[-1]), hint(prod(lines.shape[:-1]))

    def work(rounds: int) -> float:
        return -(-(rows << rounds) // cores) / (1 << rounds) * (log2(length) + _MERGE_PASSES * rounds)

    return 1 << min(range(max(1, (length // _LEAST_PIECE).bit_length())), key=work)


def _in_pieces(lines: Node, count: int) -> Node:
    """A bitonic sort whose last steps, those inside a piece, are a sort of that piece. A piece is bitonic by then,
    which the code for a line notices, so that it only merges."""
    *outer, length = lines.shape
    size, at = (length + count - 1) // count, len(outer)
    padded = views.pad(lines, [(0, count * size - length)], identity("min", lines.dtype))
    x: Node = Scan("sort", views.reshape(padded, (*outer, count, size)), at + 1)
    *rows, piece, column = views.positions(x.shape)

    def ordered(x: Node, distance: int, partner: list[Index]) -> Node:
        other = views.view(x, x.shape, [*rows, *partner])
        is_lower = pw.lt(pw.binary("mod", Iota(x.shape, at), 2 * distance), distance)
        return pw.where(is_lower, pw.minimum(x, other), pw.maximum(x, other))

    for bit in range(count.bit_length() - 1):
        run = 2 << bit
        x = ordered(x, run // 2, [piece // run * run + (run - 1) - piece % run, size - 1 - column])
        for distance in (1 << lower for lower in reversed(range(bit))):
            x = ordered(materialised(x), distance, [piece + distance - piece // distance % 2 * (2 * distance), column])
        x = Scan("sort", x, at + 1)
    return views.narrow(views.reshape(x, padded.shape), at, 0, length)


def _bits_in_order(scan: Scan) -> int:
    """How many low bits of the keys rise along each line already."""
    match scan.x:
        case Binary("or", Binary("shl", _, Constant() as shift), Iota(_, scan.dim)):
            return sorting.POSITION_BITS if shift.value == sorting.POSITION_BITS else 0
    return 0


def _selected(lines: Node) -> Node:
    last, length = len(lines.shape) - 1, lines.shape[-1] - 1
    rank = pw.clamp(views.narrow(lines, last, length, 1), 0, length - 1)
    return views.broadcast(sorting.take_along(_sorted(views.narrow(lines, last, 0, length)), last, rank), lines.shape)


def _sorted(lines: Node, bits_in_order: int = 0) -> Node:
    return _by_ranks(lines) if at_most(lines.shape[-1], _LONGEST_RANKED) else _by_digits(lines, bits_in_order)


def _by_ranks(lines: Node) -> Node:
    """A position gets the largest key that has no more smaller keys than the position has positions before it."""
    rank, pairs = len(lines.shape), (*lines.shape, lines.shape[-1])
    own, across = range(rank), [*range(rank - 1), rank]
    is_smaller = pw.lt(views.place(lines, pairs, across), views.place(lines, pairs, own))
    smaller = reductions.fold_last(pw.cast(is_smaller, DType.int32), "add", 1)
    fits = pw.le(views.place(smaller, pairs, across), pw.cast(Iota(pairs, rank - 1), DType.int32))
    fitting = pw.where(fits, views.place(lines, pairs, across), identity("max", lines.dtype))
    return reductions.fold_last(fitting, "max", 1)


def _by_digits(lines: Node, bits_in_order: int) -> Node:
    """A radix sort, from the lowest digit up. Its passes do not depend on the length, which may be symbolic.

    A pass counts the keys digit by digit, and each position searches the counts for the key that comes to it. So there
    is no scatter. The keys rotate by a digit in each pass, which makes all passes the same regions.
    """
    *outer, length = lines.shape
    last, width, sign = len(outer), 8 * lines.dtype.itemsize, identity("max", lines.dtype)
    table = (*outer, 1 << _DIGIT, length)

    def rotated(x: Node, bits: int) -> Node:
        low = pw.both(pw.binary("shr", x, bits), (1 << (width - bits)) - 1)
        return pw.either(low, pw.binary("shl", x, width - bits))

    x = pw.binary("xor", lines, sign)
    x = rotated(x, bits_in_order) if bits_in_order else x
    for _ in range(bits_in_order, width, _DIGIT):
        x = materialised(x)
        digits = views.unsqueeze(pw.both(pw.cast(x, DType.int32), (1 << _DIGIT) - 1), last)
        hits = pw.cast(pw.eq(digits, pw.cast(Iota(table, last), DType.int32)), DType.int32)
        counts = reductions.scan(views.reshape(hits, (*outer, length * table[last])), "add", last)
        found = sorting.search_sorted(counts, pw.cast(Iota(x.shape, last), DType.int32), right=True, guarded=False)
        x = rotated(sorting.take_along(x, last, pw.binary("mod", found, length)), _DIGIT)
    return pw.binary("xor", x, sign)
