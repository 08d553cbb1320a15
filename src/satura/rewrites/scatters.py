"""The rule `private-copies`, which lets a scatter run in parallel along a dim that its index reads."""

from collections.abc import Iterator

from satura.composite import pointwise as pw
from satura.composite import reductions, views
from satura.ir.functions import identity
from satura.ir.graph.nodes import Constant, Iota, Node, Scatter, constant
from satura.ir.sizes import Symbolic, hint
from satura.rewrites.proposal import GATHER_WORK, MatchContext, Proposal

_LEAST_UPDATES = 4  # for each element of each copy. With fewer, filling and folding the copies takes too long.


def private_copies(context: MatchContext) -> Iterator[Proposal]:
    """Scatter runs of the updates into copies of their own, and fold those in a fixed order."""
    for node in context.order:
        if not isinstance(node, Scatter) or node.fn == "set" or node in context.fixed or _is_private(node):
            continue
        own = {index.dim for index in node.indices if isinstance(index, Iota)}
        shape = node.updates.shape
        dim = max((dim for dim in range(len(shape)) if dim not in own), key=lambda dim: hint(shape[dim]), default=None)
        if dim is None:
            continue
        most = min(context.workers, hint(node.updates.size) // (_LEAST_UPDATES * hint(node.size)), hint(shape[dim]))
        if most > 1:
            replacement = _in_copies(node, dim, _count(shape[dim], most))
            yield Proposal(("private-copies",), {node: replacement}, shape, GATHER_WORK * hint(node.updates.size))


def _is_private(node: Scatter) -> bool:
    """Whether this rule has made it, or it has as many separate parts anyway."""
    return isinstance(node.x, Constant) and node.indices[0] is Iota(node.updates.shape, 0)


def _count(length: int, most: int) -> int:
    """A number of copies that divides the updates evenly, if there is one not far below `most`."""
    counts = () if isinstance(length, Symbolic) else range(most, max(most // 2, 1), -1)
    return next((count for count in counts if length % count == 0), most)


def _in_copies(node: Scatter, dim: int, count: int) -> Node:
    neutral, length = identity(node.fn, node.dtype), node.updates.shape[dim]
    run = (length + count - 1) // count
    shape = (count, *views.resized(node.updates.shape, dim, run))
    copy, *index = views.positions(shape)
    index[dim] += copy * run

    def dealt(x: Node, fill: float) -> Node:
        """The last run is filled up with updates that change nothing."""
        return views.view(x, shape, index, [length - 1 - index[dim]], fill)

    indices = [Iota(shape, x.dim + 1) if isinstance(x, Iota) else dealt(x, 0) for x in node.indices]
    empty = constant(neutral, node.dtype, (count, *node.shape))
    copies = Scatter(node.fn, empty, (Iota(shape, 0), *indices), dealt(node.updates, neutral))
    return pw.binary(node.fn, node.x, reductions.fold(copies, node.fn, (0,)))
