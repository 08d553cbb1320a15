"""Cheap bounds on the arithmetic and the bytes of regions. They keep hopeless alternatives from being searched."""

from collections.abc import Sequence
from functools import lru_cache

from satura.cost.arithmetic import least_work, scalar_work
from satura.cost.common import share_needed
from satura.ir.dag import postorder
from satura.ir.graph.nodes import Binary, Graph, Node, Reduce, Select, View, behind_views, is_materialised
from satura.ir.index import vars_in
from satura.ir.sizes import hint
from satura.ir.tiles.interiors import masked
from satura.ir.values.nodes import Apply, is_contraction, walk
from satura.partition.naming import name_axes
from satura.partition.prices import moving
from satura.rewrites.proposal import MatchContext, Proposal
from satura.search.modelled.draft import Draft
from satura.targets.device import Device

_BEST_EFFICIENCY = 0.9  # The model predicts hardly any kernel at a larger share of the peak.
_GPU_LANES = 128  # multiply-adds of one core in a cycle
_LAUNCH_SECONDS = 2e-6
_FULL_ROOM = 0.25  # the share of a region's time that is to be gained, at which it gets all of its effort
_LEAST_ROOM = 1 / 3  # The model may be wrong.


@lru_cache(maxsize=4096)
def rough_work(body: Graph, device: Device) -> float:
    """In multiply-adds: the least arithmetic, and a pass each to write the results and to read them again."""
    roots, saved = name_axes(body), 0.0
    for value in walk(roots):
        if isinstance(value, Apply) and (row := device.instruction(value.fn, on_matrices=True)) and not value.fixed:
            saved += scalar_work(value) * (1 - row.slots / (row.rows * row.lanes))
        if isinstance(value, Apply) and (interior := masked(value)) and is_contraction(interior.value):
            tile = tuple((axis, 1) for axis in sorted(vars_in(interior.bounds), key=repr))
            saved += scalar_work(interior.value.operands[0]) * (1 - share_needed(interior.bounds, tile))
    return least_work(roots) - saved + sum(2 * moving(_nbytes(x)) for x in body.outputs)


def added_work(proposals: Sequence[Proposal], context: MatchContext) -> float:
    """The same for what proposals add to a graph, by its plain sums of products and the tensors that it has stored."""
    roots = [node for x in proposals for node in x.replacements.values()]
    new = [x for x in postorder(roots, lambda x: () if x in context.nodes else x.operands) if x not in context.nodes]
    fixed, work = set(context.fixed), 0.0
    skipped = {x.x for x in new if isinstance(x, Select)}  # Much of a product under a mask may be.
    for node in new:
        if fixed.issuperset(node.operands):
            fixed.add(node)
        elif is_materialised(node) and behind_views(node.operands[0]) not in context.nodes:
            work += 0 if context.tolerance else 2 * moving(_nbytes(node))  # A lossy form may pay as a chain.
        elif isinstance(node, Reduce) and isinstance(node.x, Binary) and node.x.fn == "mul" and node not in skipped:
            # The rules of a region may split a sum of more factors into cheaper ones.
            work += hint(node.x.size) * all(isinstance(x, View) for x in node.x.operands)
    return work


def least_seconds(work: float, device: Device) -> float:
    lanes = _GPU_LANES if device.gpu else 2 * device.lanes
    return work / (lanes * device.cores * device.gigahertz * 1e9 * _BEST_EFFICIENCY)


def room_for_gain(draft: Draft, device: Device) -> float:
    """From 1, down to a third for a region near a CPU's peak of arithmetic, where no other program could gain much.
    Matrix instructions go beyond that peak, so it says nothing of them."""
    above = 1 - least_seconds(draft.operations / 2, device) / draft.seconds if draft.seconds else 1
    is_bounded = not device.gpu and above > _BEST_EFFICIENCY - 1
    return min(max(above / _FULL_ROOM, _LEAST_ROOM), 1) if is_bounded else 1


def copying_seconds(tensor: Node, device: Device) -> float:
    """About what it takes to copy a tensor into another layout: to read it, to fetch the lines, and to write them."""
    return _LAUNCH_SECONDS + least_seconds(3 * moving(_nbytes(tensor)), device)


def _nbytes(x: Node) -> int:
    return hint(x.size) * x.dtype.itemsize
