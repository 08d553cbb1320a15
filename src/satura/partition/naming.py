"""Takes a region's graph and returns its roots as values over named axes, for partitioning and the search. Indices
are pulled from the outputs back to the inputs. Where two users read one node at different indices, their axes are
unified, so that the node becomes one shared value."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache, reduce
from math import prod

from satura.composite.views import positions, resized
from satura.ir.dag import postorder, rewrite
from satura.ir.dtypes import DType
from satura.ir.functions import identity
from satura.ir.graph import nodes
from satura.ir.graph.nodes import Graph, Node
from satura.ir.index import Index, Var, const, flatten, vars_in
from satura.ir.sizes import at_most
from satura.ir.values import scalars
from satura.ir.values.bands import axis_name, canonicalise
from satura.ir.values.halos import Follower, covering_axis, leaders
from satura.ir.values.nodes import (
    At,
    LinearPrefix,
    Load,
    Lookup,
    Prefix,
    Reduction,
    Update,
    Value,
    Write,
    apply,
    literal,
    walk,
)
from satura.partition.frames import fills, frame_of, interior
from satura.partition.pieces import FEW_PARTS, in_pieces, is_better, obstacles, part_counts, seams, side_taken, spans
from satura.partition.ranges import narrowed
from satura.partition.unify import AxisUnifier

Place = tuple[Index, ...]  # the position of one element of a node


class RepeatedWorkError(Exception):
    """In one region, a reduction, a long index or a concatenation would be computed many times. It has to be stored."""


@lru_cache(maxsize=1024)
def name_axes(region: Graph) -> tuple[Value, ...]:
    """The roots of a region. Its inputs are the first slots, and its outputs are the slots after them."""
    order = nodes.walk(region.outputs)
    if stages := [x for x in order if nodes.is_materialised(x) and x not in region.outputs]:
        return *_in_stages(region, stages), *fills(region)
    roots = in_pieces(_Naming(region).roots())
    if obstacles(roots) and any(spans(output)[1] for output in region.outputs):
        # Parts that were reshaped split the joined axis, each in a way of its own. So each needs axes of its own first.
        apart = in_pieces(_Naming(region, by_parts=True).roots())
        roots = apart if is_better(apart, roots) else roots
    # Unless it is written piece by piece, a concatenation computes all of its parts for each element.
    counts = {x: count for x, count in part_counts(order).items() if count > FEW_PARTS}
    inner = {x for node in counts for x in node.operands}
    if (joins := [x for x in counts if x not in inner and x not in region.outputs]) and len(seams(roots)) >= FEW_PARTS:
        raise RepeatedWorkError(joins[-1])
    return *canonicalise(narrowed(roots)), *fills(region)


def _in_stages(region: Graph, stages: Sequence[Node]) -> tuple[Value, ...]:
    """A tensor that is marked as stored inside a region is a stage. Each is named apart, after all its readers, with
    axes that cover what those read. Until then a stand-in takes its place."""
    stand_ins = {x: Load(-at, const(0), 1, x.dtype, False, False) for at, x in enumerate(stages, 1)}
    roots = canonicalise(narrowed(_Naming(region, stand_ins=stand_ins).roots()))
    results = frozenset.intersection(*(root.axes for root in roots))
    named, reads = dict[Value, tuple[list[tuple[Var, int]], Value]](), walk(roots)
    for number, stage in reversed(list(enumerate(stages))):
        if not (own := [x.index for x in reads if isinstance(x, At) and x.x is stand_ins[stage]]):
            continue
        body = replace(region, outputs=stage.operands)
        _, value = named[stand_ins[stage]] = _stage(body, stand_ins, own, results, str(number))
        reads += walk([value])
    done: dict[Value, Value] = {}

    def rule(old: Value, new: Value) -> Value:
        if not isinstance(old, At):
            return new
        covers, value = named[old.x]
        pairs = [(axis, at - start) for (axis, start), at in zip(covers, old.index, strict=True) if axis in value.axes]
        return At(tuple(axis for axis, _ in pairs), tuple(at for _, at in pairs), done[value])

    for _, value in reversed(named.values()):
        rewrite([value], rule, done)
    return tuple(rewrite(roots, rule, done))


def _stage(
    body: Graph, stand_ins: Mapping[Node, Load], reads: Sequence[Place], results: frozenset[Var], suffix: str
) -> tuple[list[tuple[Var, int]], Value]:
    """For each dim of a stage its axis and first position, and then its value."""
    whole: set[int] = set()  # An axis that the stage folds is needed whole, as a softmax's is.
    while True:
        found = (
            covering_axis(axis_name(dim, suffix), each, frozenset() if dim in whole else results)
            for dim, each in enumerate(zip(*reads, strict=True))
        )
        covers = [cover for cover in found if cover]
        # A loop over a symbolic axis must not compute a stage again, or the work would grow faster than the sizes.
        followed = leaders(axis for axis, _ in covers)
        if len(covers) < len(reads[0]) or any(axis.is_symbolic for axis in results - followed):
            raise RepeatedWorkError(None)
        axes = [axis for axis, _ in covers]
        at = [axis.index + start for axis, start in covers]
        [value] = narrowed([_Naming(body, stand_ins=stand_ins).stage(at, axes)])
        folded = {
            axis for x in walk([value]) if isinstance(x, Reduction) for axis in x.band if isinstance(axis, Follower)
        }
        if any(axis.length != 1 and axis not in value.axes for axis in axes):
            raise RepeatedWorkError(None)  # It is a broadcast, and its readers have been given axes that it lacks.
        if not folded:
            return covers, canonicalise([value], axes, suffix)[0]
        whole.update(map(axes.index, folded))


class _Naming:
    def __init__(self, region: Graph, by_parts: bool = False, stand_ins: Mapping[Node, Load] | None = None) -> None:
        self.region, self.by_parts, self.stand_ins = region, by_parts, stand_ins or {}
        self.axes = AxisUnifier()
        self.folded: dict[Node, list[Var]] = {}  # The axes that a reduction or a scatter runs over.
        self.values: dict[tuple[Node, Place], Value] = {}
        self.frame = frame_of(region)
        paddings = (x for x in nodes.walk(region.outputs) if isinstance(x, nodes.View) and x.valid)
        self.padded = set(nodes.walk(x for x in paddings if x is not self.frame))
        self.starts = [(number, at) for number, output in enumerate(region.outputs) for at in self._starts(output)]

    def roots(self) -> list[Value]:
        self._unify_axes()
        roots: list[Value] = []
        for number, start in self.starts:
            output, at = self.region.outputs[number], self.axes.resolve(start)
            slot = len(self.region.inputs) + number
            target = Load(slot, flatten(at, output.shape), output.size, output.dtype, False, False)
            roots.append(Write(target, self._value(output, at)))
            if isinstance(output, nodes.Scatter) and output.updates.size:
                at = tuple(axis.index for axis in self.folded[output])
                indices = [self._value(index, at) for index in output.indices]
                place = _lookup(target, in_memory(output)[1], output.shape, indices)
                order = self.axes.parts(self.folded[output])
                roots.append(Update(output.fn, place.base, order, place.offset, self._value(output.updates, at)))
        return roots

    def stage(self, at: Sequence[Index], axes: Sequence[Var]) -> Value:
        """The value of the one output at `at`, which may lie outside its shape."""
        self.axes.pinned.update(axes)
        self.axes.keep_apart(axes)
        self.padded, self.starts = set(self.region.inputs), [(0, tuple(at))]
        self._unify_axes()
        return self._value(self.region.outputs[0], tuple(at))

    def _starts(self, output: Node) -> Iterator[Place]:
        """The positions that an output's roots write."""
        if frame := self.frame:
            starts, lengths = zip(*interior(frame), strict=True)
            yield tuple(axis.index + start for axis, start in zip(self._fresh_axes(lengths), starts, strict=True))
            return
        dim, stretches = spans(output) if self.by_parts else (0, [])
        for start, end in stretches:
            axes = self._fresh_axes(resized(output.shape, dim, end - start))
            yield tuple(axis.index + start * (at == dim) for at, axis in enumerate(axes))
        if not stretches:
            yield tuple(axis.index for axis in self._fresh_axes(output.shape))

    def _fresh_axes(self, shape: nodes.Shape, beside: frozenset[Var] = frozenset()) -> list[Var]:
        fresh = [self.axes.fresh(size) for size in shape]
        self.axes.keep_apart([*beside, *fresh])
        return fresh

    def _unify_axes(self) -> None:
        """Visit users before operands. Nodes that depend on a reduction go first, since only they must be shared."""
        order = nodes.walk(self.region.outputs)
        rank: dict[Node, int] = {}
        for node in order:
            own = 2 if isinstance(node, nodes.Reduce | nodes.Scan | nodes.Scatter) else isinstance(node, nodes.Input)
            rank[node] = max([own, *(rank[x] for x in node.operands)])
        asked: dict[Node, list[Place]] = defaultdict(list)
        for number, start in self.starts:
            asked[self.region.outputs[number]].append(start)
        for node in sorted(order, key=rank.__getitem__)[::-1]:
            distinct: list[Place] = []
            for at in asked[node] if rank[node] else ():
                if not any(self.axes.unify(other, at) for other in distinct):
                    distinct.append(at)
            if distinct and isinstance(node, nodes.Reduce | nodes.Scatter):
                self._bind(node, distinct)
            if distinct and isinstance(node, nodes.Scan):
                self._pin(node, distinct)
            for at in distinct:
                for operand, index in self._reads(node, self.axes.resolve(at)):
                    self.axes.split_divisions(index)
                    asked[operand].append(index)

    def _bind(self, node: nodes.Reduce | nodes.Scatter, asked: list[Place]) -> None:
        """Give a reduction or a scatter the axes that it runs over."""
        if isinstance(node, nodes.Scatter):
            self.folded[node] = self._fresh_axes(node.updates.shape)
            self.axes.pinned.update(self.folded[node])
            return
        at = self.axes.resolve(asked[0])
        if len(asked) > 1 or any(map(_may_repeat, at, node.shape)):
            raise RepeatedWorkError(node)
        self.folded[node] = self._fresh_axes(tuple(node.x.shape[dim] for dim in node.dims), vars_in(at))

    def _pin(self, scan: nodes.Scan, asked: list[Place]) -> None:
        """A scan joins the region of its reader only if that reads each line whole, in order, along one axis."""
        others = list(self.axes.resolve(asked[0]))
        repeats = len(asked) > 1 or any(map(_may_repeat, others, scan.shape))
        along = others.pop(scan.dim)
        is_whole = any(along is axis.index and axis.length == scan.shape[scan.dim] for axis in along.vars)
        is_own = along.vars.isdisjoint(vars_in(others)) and (is_whole or scan.shape[scan.dim] == 1)
        if repeats or not is_own or any(isinstance(x, nodes.Scatter) for x in self.region.outputs):
            raise RepeatedWorkError(scan)
        self.axes.pinned.update(along.vars)

    def _reads(self, node: Node, at: Place) -> list[tuple[Node, Place]]:
        """The elements of its operands that the element `at` of a node is made of."""
        match node:
            case _ if node in self.stand_ins:
                return []
            case nodes.View(x, shape, index):
                if any(position.is_long for position in at) and not all(position.is_affine for position in index):
                    raise RepeatedWorkError(node)
                return [(x, nodes.substituted(index, shape, at))] if x.size else []
            case nodes.Reduce(_, x, over):
                free, bound = iter(at), (axis.index for axis in self.folded[node])
                return [(x, tuple(next(bound if dim in over else free) for dim in range(len(x.shape))))] * bool(x.size)
            case nodes.Select() if self.by_parts and (side := side_taken(node, at)):
                return [(side, at)]
            case nodes.Gather(_, indices):
                return [(index, at) for index in indices]
            case nodes.Scatter(_, x, indices, updates):
                own = tuple(axis.index for axis in self.folded[node])
                return [(x, at), *((y, own) for y in (*indices, updates) if updates.size)]
        return [(x, at) for x in node.operands]

    def _value(self, node: Node, at: Place) -> Value:
        @cache
        def reads(element: tuple[Node, Place]) -> list[tuple[Node, Place]]:
            return [(x, self.axes.resolve(index)) for x, index in self._reads(*element)]

        root = (node, self.axes.resolve(at))
        for element in postorder([root], lambda element: () if element in self.values else reads(element)):
            if element not in self.values:
                self.values[element] = self._build(*element, [self.values[x] for x in reads(element)])
        return self.values[root]

    def _build(self, node: Node, at: Place, operands: list[Value]) -> Value:
        match node:
            case _ if node in self.stand_ins:
                return At((), at, self.stand_ins[node])
            case nodes.Input():
                return self._load(node, flatten(at, node.shape))
            case nodes.Constant():
                return literal(node.value, node.dtype.widened)
            case nodes.Iota(_, dim):
                return scalars.as_int64(at[dim])
            case nodes.View(_, shape, _, valid, fill) if fill is not None:
                tests = map(scalars.at_least_zero, nodes.substituted(valid, shape, at))
                inside = reduce(lambda a, b: scalars.binary("and", a, b), tests)
                outside = literal(fill.value, node.dtype.widened)
                return scalars.select(inside, operands[0], outside) if operands else outside
            case nodes.Cast(_, dtype):
                return scalars.cast(operands[0], dtype)
            case nodes.Unary(fn):
                return scalars.unary(fn, *operands)
            case nodes.Binary(fn):
                return scalars.binary(fn, *operands)
            case nodes.Select() if len(operands) > 1:
                return scalars.select(*operands)
            case nodes.Reduce(fn):
                if not operands:
                    return literal(identity(fn, node.dtype), node.dtype.widened)
                band = self.axes.parts(self.folded[node])
                return Reduction(fn, band, operands[0]) if band else operands[0]
            case nodes.Scan(fn, _, dim) if at[dim].vars:
                kind = LinearPrefix if isinstance(node, nodes.LinearScan) else Prefix
                return kind(fn, tuple(at[dim].vars), *operands)
            case nodes.Gather(x):
                source, address = in_memory(x)
                assert isinstance(source, nodes.Input), "the source of a gather ends a region"
                return _lookup(self._load(source, address), address, x.shape, operands)
        return operands[0]

    def _load(self, node: nodes.Input, address: Index) -> Load:
        return Load(node.position, address, node.size, node.dtype, node.frozen, node in self.padded)


def _may_repeat(position: Index, size: int) -> bool:
    """Whether many values of its axes may give one position, as those of a sliding window do."""
    if not position.is_affine:
        return True
    return len(position.vars) > 1 and not at_most(prod(axis.length for axis in position.vars), size)


def in_memory(node: Node) -> tuple[Node, Index]:
    """The tensor that holds a node's elements, and their address in it. Only a strided view is not its own tensor."""
    if nodes.is_plain_view(node) and (address := flatten(node.index, node.x.shape)).is_affine:
        return node.x, address
    return node, flatten(positions(node.shape), node.shape)


def _lookup(argument: Load, address: Index, shape: nodes.Shape, indices: list[Value]) -> Lookup:
    """An indexed element. Indices that are known to be in range go into the address; the rest are checked."""
    start = const(address.offset)
    steps: list[Value] = []
    for dim, size, index in zip(nodes.dims(shape), shape, indices, strict=True):
        stride, known = address.stride(dim) or 0, scalars.as_index(index)
        if known is not None and known.is_within(0, size - 1):
            start += known * stride
        else:
            checked = apply("below", index, scalars.as_int64(const(size)))
            steps.append(checked if stride == 1 else apply("mul", checked, scalars.as_int64(const(stride))))
    return Lookup(
        argument.at(start), reduce(lambda a, b: apply("add", a, b), steps) if steps else literal(0, DType.int64)
    )
