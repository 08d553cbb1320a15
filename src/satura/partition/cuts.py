"""Takes a graph's nodes, and finds the tensors that must be materialised and those that may be. `regions` then
groups what lies between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from satura.ir.functions import DIVISIONS, PAIRS
from satura.ir.graph import nodes
from satura.ir.graph.constants import constant_nodes
from satura.ir.graph.nodes import Node, behind_views, is_materialised, is_plain_view, narrow_source
from satura.ir.index import vars_in
from satura.ir.sizes import hint, symbols_in
from satura.ir.values.nodes import SMALL_BYTES
from satura.partition.naming import in_memory
from satura.partition.pieces import is_join

MAX_OPS = 64  # in one expression
_JOIN_DEPTH = 16  # A tree of joins may add this many, so that its parts are cut and not its branches.
MAX_REDUCTIONS = 3
MAX_FOLDED_BYTES = 4 << 20  # A small constant may grow to this size by being computed ahead of time.
_WORDS = frozenset(name for name, _ in PAIRS.values())
_NOT_POINTWISE = (nodes.Reduce, nodes.Scan, nodes.Gather, nodes.Scatter)


@dataclass(frozen=True)
class Cuts:
    """The nodes at which a region must end, and those at which it may."""

    required: set[Node]  # Stored, and read by later regions only.
    optional: set[Node]  # Shared or broadcast. Stored unless it is merged into one region with its users.


def find_cuts(order: Sequence[Node], outputs: Sequence[Node], narrow: bool = False) -> Cuts:
    """The cuts among `order`, which lists operands first. With `narrow`, 16-bit floats are cut before they widen."""
    source = narrow_source if narrow else behind_views
    cuts, fixed = Cuts(set(), set(outputs)), constant_nodes(order)
    pointwise_fixed = constant_nodes(order, varying={x for x in order if isinstance(x, _NOT_POINTWISE)})
    free, weight = _cheap_and_largest(order)

    def cut(node: Node, kind: set[Node]) -> None:
        node = source(node)
        if isinstance(node, nodes.Binary) and node.fn in _WORDS:
            return  # One load reads it from its members.
        # A constant cut is computed once and stays in memory, so an optional one must not undo quantisation.
        if node not in free and node.size and not (kind is cuts.optional and dequantises(node) and node not in outputs):
            kind.add(node)

    def dequantises(node: Node) -> bool:
        """Whether it unpacks quantised weights, with at least a bit for each element, into much more memory."""
        is_unpacked = node in pointwise_fixed and node.size <= 8 * weight[node]
        return is_unpacked and SMALL_BYTES < weight[node] < node.size * node.dtype.itemsize / 1.5

    users = Counter(x for node in order for x in set(node.operands))
    users.update(outputs)
    for node in order:
        if users[node] > 1:
            cut(node, cuts.optional)
        match node:
            case nodes.Scatter():
                cut(node, cuts.required)
                # A scatter reads a sum from memory anyway, and a cut lets the sum be searched and timed on its own.
                if isinstance(behind_views(node.updates), nodes.Reduce):
                    cut(node.updates, cuts.required)
            case nodes.Cast() if is_materialised(node):
                cuts.required.add(node)
            case nodes.Gather(x):
                cuts.required.add(in_memory(x)[0])
            case nodes.View(x, _, index, ()):
                # A window or a repeat reads elements again in a way that no loop order can reuse.
                read = prod(axis.length for axis in vars_in(index))
                if hint(read) > hint(x.size):
                    cut(x, cuts.required)
                elif hint(node.size) > hint(x.size) or symbols_in(node.size) > symbols_in(x.size):
                    cut(x, cuts.optional)
        # Constants are precomputed, unless that would take much more memory than their inputs do.
        for x in map(source, node.operands) if node not in fixed else ():
            if x in fixed and x.size * x.dtype.itemsize <= (weight[x] if weight[x] > SMALL_BYTES else MAX_FOLDED_BYTES):
                cut(x, cuts.required)
    _bound_expressions(order, cuts, free)
    for kind in (cuts.required, cuts.optional):
        kind -= {node for node in kind if isinstance(node, nodes.Input)}
    return cuts


def _cheap_and_largest(order: Sequence[Node]) -> tuple[set[Node], dict[Node, int]]:
    """The nodes that cost less to compute than to load, and the bytes of the largest input under each node."""
    steps: dict[Node, int] = {}
    weight: dict[Node, int] = {}
    for node in order:
        if isinstance(node, nodes.Input):
            weight[node] = hint(node.size) * node.dtype.itemsize
            continue
        weight[node] = max((weight[x] for x in node.operands), default=0)
        costly = isinstance(node, _NOT_POINTWISE) or is_materialised(node)
        costly |= isinstance(node, nodes.Unary) and node.dtype.is_float
        if not costly and all(x in steps for x in node.operands):
            depth = 1 + max((steps[x] for x in node.operands), default=0)
            if depth <= MAX_OPS // 4:
                steps[node] = depth
    return set(steps), weight


def _bound_expressions(order: Sequence[Node], cuts: Cuts, free: set[Node]) -> None:
    """Cut expressions that are too long, and cut under a padding whatever is costly or may raise."""
    ops: dict[Node, int] = {}
    reductions: dict[Node, int] = {}
    unsafe: set[Node] = set()  # These must not be evaluated at the positions that padding replaces.
    for node in order:
        if isinstance(node, nodes.View) and node.valid and node.x in unsafe:
            cuts.required.add(behind_views(node.x))
        while True:
            inline = [x for x in dict.fromkeys(node.operands) if x not in cuts.required and x not in cuts.optional]
            # Each element of a join comes from one side, and an Iota only goes into an address.
            counts = [ops[x] for x in inline if not (isinstance(node, nodes.Gather) and isinstance(x, nodes.Iota))]
            ops[node] = (not is_plain_view(node)) + (max(counts, default=0) if is_join(node) else sum(counts))
            if is_plain_view(node) and node in free and hint(node.size) > hint(node.x.size):
                ops[node] = 1  # Arithmetic on the positions of fewer dims is a small table.
            reductions[node] = isinstance(node, nodes.Reduce | nodes.Scan) + sum(reductions[x] for x in inline)
            if ops[node] <= MAX_OPS + _JOIN_DEPTH * is_join(node) and reductions[node] <= MAX_REDUCTIONS:
                break
            largest = max(inline, key=lambda x: ops[x] + MAX_OPS * reductions[x])
            cuts.required.add(behind_views(largest))
            ops[largest] = reductions[largest] = 0
        raises = isinstance(node, nodes.Binary) and node.fn in DIVISIONS and node.dtype.is_integer
        below = any(x in unsafe and x not in cuts.required for x in node.operands)
        if raises or below or isinstance(node, nodes.Reduce | nodes.Scan | nodes.Gather):
            unsafe.add(node)
