"""Joins regions that each compute the same wide tensor, so that one pass over it serves all of their sums.

Such a region can be shared among cores only along the axes that none of its sums fold. So the search weighs it
against the regions that it replaces, as it does a rewrite.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from satura.ir.dag import postorder, rewrite
from satura.ir.graph.nodes import Graph, Input, Node, Reduce
from satura.ir.values.nodes import Reduction, volume, walk
from satura.partition.naming import RepeatedWorkError, name_axes
from satura.partition.regions import Region


def joinable(regions: Sequence[Region], cores: int) -> list[Graph]:
    """The bodies of the joined regions that would have a task for each core."""
    bodies = dict.fromkeys(region.body for _, _, region in _pairs(regions))
    return [body for body in bodies if _tasks(body) >= cores]


def joined(regions: Sequence[Region], bodies: Collection[Graph]) -> list[Region]:
    """The regions, with each pair that makes one of `bodies` joined."""
    places: dict[int, Region | None] = {}
    for kept, dropped, region in _pairs(regions):
        if region.body in bodies:
            places |= {kept: region, dropped: None}
    return [new for at, old in enumerate(regions) if (new := places.get(at, old))]


def _pairs(regions: Sequence[Region]) -> Iterator[tuple[int, int, Region]]:
    """The place that a joined region takes, the place that it frees, and the region. No region is in two pairs."""
    first_to_compute: dict[Node, int] = {}
    paired: set[int] = set()
    for later, region in enumerate(regions):
        for total in _inner_sums(region):
            earlier = first_to_compute.setdefault(total, later)
            if (
                earlier != later
                and paired.isdisjoint((earlier, later))
                and _may_run_early(regions[earlier : later + 1])
            ):
                paired |= {earlier, later}
                yield earlier, later, _join(regions[earlier], region)


def _inner_sums(region: Region) -> list[Node]:
    if region.fixed or region.loops or not all(isinstance(x, Reduce) for x in region.outputs):
        return []
    inputs = set(region.inputs)
    inside = postorder(region.outputs, lambda x: () if x in inputs else x.operands)
    return [x for x in inside if isinstance(x, Reduce) and x not in inputs]


def _may_run_early(span: Sequence[Region]) -> bool:
    """Whether the last of these regions could run in the place of the first."""
    *others, last = span
    return not any(region.loops or set(region.outputs).intersection(last.inputs) for region in others)


def _join(first: Region, second: Region) -> Region:
    read = dict(zip((*first.inputs, *second.inputs), (*first.body.inputs, *second.body.inputs), strict=True))
    inputs = {x: Input(at, x.shape, x.dtype, old.frozen) for at, (x, old) in enumerate(read.items())}
    outputs = (*first.outputs, *second.outputs)
    body = Graph(tuple(inputs.values()), tuple(rewrite(outputs, done=dict[Node, Node](inputs))))
    return replace(first, body=body, inputs=tuple(inputs), outputs=outputs)


def _tasks(body: Graph) -> int:
    try:
        roots = name_axes(body)
    except RepeatedWorkError:
        return 0
    return volume(frozenset.intersection(*(x.axes for x in walk(roots) if isinstance(x, Reduction))))
