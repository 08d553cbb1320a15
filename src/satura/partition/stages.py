"""Joins a chain of regions into one whose tiles each compute what they need of the tensors in between, halo included.

Such a tensor is a *stage*: in the joined body it is marked as stored, and `naming` gives it axes of its own. This lists
the chains that a rough price finds promising, and the search weighs each against the regions that it replaces.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

from satura.composite import views
from satura.ir.dag import rewrite
from satura.ir.functions import DIVISIONS
from satura.ir.graph import nodes
from satura.ir.graph.nodes import Cast, Graph, Input, Node, View, behind_views, is_materialised, walk
from satura.ir.index import vars_in
from satura.ir.sizes import hint
from satura.ir.values import nodes as values
from satura.partition.frames import as_one_view, frame_of, inside_of, interior
from satura.partition.naming import RepeatedWorkError, name_axes
from satura.partition.regions import MAX_CONTRACTIONS, Region


class Chain(NamedTuple):
    members: tuple[Region, ...]  # in order. Only the last one's results are read outside the chain.
    joined: Region


def chains_ending(regions: Sequence[Region], at: int, needed: frozenset[Node]) -> Iterator[tuple[Region, ...]]:
    """The members of ever longer chains that end in one region. The tensors `needed` must be stored in any case."""
    if not _may_join(regions[at]):
        return
    readers: dict[Node, set[int]] = defaultdict(set)
    for number, region in enumerate(regions):
        for x in region.inputs:
            readers[x].add(number)
    inside = {at}
    for number in range(at, -1, -1):
        region = regions[number]
        is_private = all(x not in needed and readers[x] and readers[x] <= inside for x in region.outputs)
        if number == at or (is_private and _may_join(region)):
            inside.add(number)
            yield tuple(regions[n] for n in sorted(inside))


def with_chains(regions: Sequence[Region], chains: Sequence[Chain]) -> list[Region]:
    """The regions, with each chain in the place of its last member."""
    places = {x.outputs: chain.joined if x is chain.members[-1] else None for chain in chains for x in chain.members}
    return [new for old in regions if (new := places.get(old.outputs, old))]


def _may_join(region: Region) -> bool:
    is_state = isinstance(region.outputs[0], nodes.Carried)  # Several regions write that.
    return not (region.fixed or region.loops or is_state) and _is_harmless(region.body)


@lru_cache(maxsize=4096)
def _is_harmless(body: Graph) -> bool:
    """A stage is also computed where padding will replace it, so nothing in it may raise or depend on an order."""

    def is_harmless(node: Node) -> bool:
        divides = isinstance(node, nodes.Binary) and node.fn in DIVISIONS and node.dtype.is_integer
        return not (divides or isinstance(node, nodes.Gather | nodes.Scatter | nodes.Scan))

    return all(map(is_harmless, walk(body.outputs)))


def chain_of(members: tuple[Region, ...]) -> Chain | None:
    """None if it would neither have a stage nor spare the copy of a padding."""
    whole, inputs, done = _joined(members)
    is_framed = frame_of(whole) and only_pads(members[-1])
    made = [x for region in members[:-1] for x in region.outputs]
    body = _staged(whole, frozenset(done[x] for x in made if not (is_framed and x in members[-1].inputs)))
    return Chain(members, replace(members[-1], body=body, inputs=inputs)) if body else None


def streamed(members: tuple[Region, ...]) -> Chain | None:
    """A softmax and the product that folds it, as one region with no stage. A single pass can then make both."""
    if len(members) != 2 or not any(x.fn == "max" for x in _folds(members[0].body)):
        return None
    whole, inputs, _ = _joined(members)
    try:
        folds = _folds(whole)
    except RepeatedWorkError:
        return None
    products = list(filter(values.is_contraction, folds))
    streams = 0 < len(products) <= MAX_CONTRACTIONS and any(
        x.fn == "max" and x.band == products[-1].band for x in folds
    )
    return Chain(members, replace(members[-1], body=whole, inputs=inputs)) if streams else None


def _folds(body: Graph) -> list[values.Reduction]:
    return [x for x in values.walk(name_axes(body)) if isinstance(x, values.Reduction)]


def _joined(members: tuple[Region, ...]) -> tuple[Graph, tuple[Node, ...], dict[Node, Node]]:
    """One body for them all, the tensors that it reads, and its node for each tensor that a member reads or makes."""
    made = [x for region in members[:-1] for x in region.outputs]
    read = {x: own for region in members for x, own in zip(region.inputs, region.body.inputs, strict=True)}
    outside = {x: own for x, own in read.items() if x not in made}
    inputs = {x: Input(at, x.shape, x.dtype, own.frozen) for at, (x, own) in enumerate(outside.items())}
    done: dict[Node, Node] = dict(inputs)
    for region in members:
        given: dict[Node, Node] = {own: done[x] for x, own in zip(region.inputs, region.body.inputs, strict=True)}
        done |= zip(region.outputs, rewrite(region.body.outputs, _unmarked, given), strict=True)
    outputs = tuple(as_one_view(done[x]) for x in members[-1].outputs)
    return Graph(tuple(inputs.values()), outputs), tuple(inputs), done


def only_pads(region: Region) -> bool:
    """Whether it is a copy of one tensor with padding around it."""
    [output, *others] = map(as_one_view, rewrite(region.body.outputs, _unmarked))
    return not others and isinstance(output, View) and isinstance(output.x, Input) and bool(interior(output))


def _unmarked(_: Node, new: Node) -> Node:
    """A stage's layout is the scheduler's choice, so earlier requests for one are dropped."""
    if isinstance(new, View):
        return views.view(new.x, new.shape, new.index, new.valid, new.fill.value if new.fill else 0)
    return new.operands[0] if is_materialised(new) else new


@lru_cache(maxsize=1024)
def _staged(body: Graph, borders: frozenset[Node]) -> Graph | None:
    """The body with its stages marked: the borders, and whatever is read at more than one position."""
    order, frame = walk(body.outputs), frame_of(body)
    if any(isinstance(x, Input) for x in body.outputs) or len(set(body.outputs)) < len(body.outputs):
        return None
    reading: set[Node] = set()  # These depend on an input that changes. The others are folded or cheap.
    seen: dict[Node, set[Node]] = defaultdict(set)  # The views of each node, and the node itself if an op reads it.
    for node in order:
        if (isinstance(node, Input) and not node.frozen) or not reading.isdisjoint(node.operands):
            reading.add(node)
        for x in node.operands if node is not frame else ():
            seen[x].add(node if isinstance(node, View) else x)
    stages = {behind_views(x) for x in borders}
    stages |= {behind_views(x) for x, own in seen.items() if len(own) > 1 or any(map(_is_window, own - {x}))}
    # Under a padding, a window may reach outside an input. A copy of its tile has the bounds checked only once.
    below = walk(x.x for x in order if isinstance(x, View) and x.valid and x is not frame)
    straying = {x.x for x in below if isinstance(x, View) and not x.valid and _is_window(x)}
    stages = {x for x in stages & reading if x in straying or not isinstance(x, Input)}
    while stages.isdisjoint(body.outputs) and (stages or frame):
        marked, origins = _marked(body, stages)
        try:
            name_axes(marked)
        except RepeatedWorkError as error:
            if (repeated := origins.get(error.args[0])) is None or repeated in stages:
                return None
            stages.add(repeated)
        else:
            return marked
    return None


def _is_window(node: Node) -> bool:
    return isinstance(node, View) and hint(prod(axis.length for axis in vars_in(node.index))) > hint(node.x.size)


def _marked(body: Graph, stages: set[Node]) -> tuple[Graph, dict[Node, Node]]:
    """A padded stage also serves those who read the tensor inside it, which then needs no buffer of its own."""
    around = {x.x: x for x in walk(body.outputs) if x in stages and isinstance(x, View) and inside_of(x)}
    done: dict[Node, Node] = {}

    def rule(old: Node, new: Node) -> Node:
        if padded := around.get(old):
            done[padded] = Cast(padded.with_operands((new,)), new.dtype)
            return views.view(done[padded], old.shape, inside_of(padded))
        return Cast(new, new.dtype) if old in stages else new

    outputs = rewrite(body.outputs, rule, done)
    return Graph(body.inputs, tuple(outputs)), {new: old for old, new in done.items()}
