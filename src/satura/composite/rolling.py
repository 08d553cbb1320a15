"""Rolls up what a Python loop has unrolled: tensors that are one expression at moving positions become one tensor,
and a linear recurrence among them becomes a scan. Concatenation calls it, and `rewrites/recurrences.py`."""

from collections.abc import Iterator, Sequence
from itertools import product

from satura.composite import pointwise as pw
from satura.composite import views
from satura.ir.graph import nodes
from satura.ir.graph.nodes import Binary, Iota, LinearScan, Node, View, substituted

FEWEST = 8  # Fewer parts cost little as they are, and what other nodes read of them would be computed twice.
_MOST_NODES = 96  # of one expression

Turns = tuple[Node, ...]  # a node for each turn of the loop
Sides = tuple[int, int]  # which operand of a step's sum is the product, and which of that is the earlier state
SIDES: list[Sides] = list(product((0, 1), (0, 1)))


class _UnalikeError(Exception):
    """The turns are not one expression."""


def rolled(parts: Sequence[Node]) -> Node | None:
    """The parts along a new first dim, or None if they are not one expression."""
    if len(parts) < FEWEST:
        return None
    try:
        return _Rolling().of(tuple(parts))
    except _UnalikeError:
        return None


def concatenated(parts: Sequence[Node], dim: int) -> Node | None:
    last, shape = parts[-1], parts[-1].shape
    if len(parts) < FEWEST or any(part.shape != shape for part in parts):
        return None
    # A stack reshapes each part, which hides a first state that is itself a view.
    if isinstance(last, View) and last.size == last.x.size and views.reshape(last.x, shape) is last:
        parts = [views.reshape(part, last.x.shape) for part in parts]
    if (whole := rolled(parts)) is None:
        return None
    whole = views.reshape(whole, (len(parts), *shape))
    order = [*range(1, dim + 1), 0, *range(dim + 1, len(whole.shape))]
    return views.reshape(views.permute(whole, order), views.resized(shape, dim, len(parts) * shape[dim]))


def step_of(node: Node, sides: Sides) -> tuple[Node, Node, Node] | None:
    """The earlier state, the factor and the offset, if a node is `factor * state + offset` in that order."""
    if isinstance(node, Binary) and node.fn == "add" and node.dtype.is_float:
        scaled, offset = node.operands[sides[0]], node.operands[1 - sides[0]]
        if isinstance(scaled, Binary) and scaled.fn == "mul":
            return scaled.operands[sides[1]], scaled.operands[1 - sides[1]], offset
    return None


class _Rolling:
    def __init__(self) -> None:
        self._done: dict[Turns, Node] = {}
        self._visited = 0

    def of(self, turns: Turns) -> Node:
        if turns not in self._done:
            self._visited += 1
            first = turns[0]
            if self._visited > _MOST_NODES or any((x.shape, x.dtype) != (first.shape, first.dtype) for x in turns):
                raise _UnalikeError
            self._done[turns] = next(self._recurrences(turns), None) or self._alike(turns)
        return self._done[turns]

    def _recurrences(self, turns: Turns) -> Iterator[Node]:
        for sides in SIDES:
            first, *later = (step_of(x, sides) for x in turns)
            steps = [step for step, before in zip(later, turns, strict=False) if step and step[0] is before]
            if len(steps) < len(later):
                continue
            # The first turn stands as it is. If it is a step too, nothing needs to be padded in its place.
            _, *columns = zip(*([first, *steps] if first else steps), strict=True)
            widths = [(0 if first else 1, 0)] + [(0, 0)] * len(turns[0].shape)
            factor, offset = (views.pad(self.of(column), widths) for column in columns)
            starts = pw.lt(Iota(factor.shape, 0), 1)
            yield LinearScan("linear", pw.where(starts, turns[0], offset), 0, pw.where(starts, 0, factor))

    def _alike(self, turns: Turns) -> Node:
        first, shape = turns[0], (len(turns), *turns[0].shape)
        if all(x is first for x in turns):
            return views.broadcast(first, shape)
        if not all(type(x) is type(first) for x in turns):
            raise _UnalikeError
        if isinstance(first, View):
            return self._views([x for x in turns if isinstance(x, View)])
        is_plain = isinstance(first, nodes.Cast | nodes.Unary | Binary | nodes.Select | nodes.Reduce)
        if not is_plain or any(x.with_operands(first.operands) is not first for x in turns):
            raise _UnalikeError
        operands = tuple(map(self.of, zip(*(x.operands for x in turns), strict=True)))
        if isinstance(first, nodes.Reduce):
            return nodes.Reduce(first.fn, operands[0], tuple(dim + 1 for dim in first.dims))
        return first.with_operands(operands)

    def _views(self, turns: Sequence[View]) -> Node:
        """Each turn's index must be that of the first, moved by a multiple of one step."""
        first, shape = turns[0], (len(turns), *turns[0].shape)
        if any((x.valid, x.fill, x.x.shape) != (first.valid, first.fill, first.x.shape) for x in turns):
            raise _UnalikeError
        steps = [second - own for own, second in zip(first.index, turns[1].index, strict=True)]
        moves = (tuple(own + step * n for own, step in zip(first.index, steps, strict=True)) for n in range(len(turns)))
        if any(step.terms for step in steps) or any(x.index != moved for x, moved in zip(turns, moves, strict=True)):
            raise _UnalikeError
        turn, *here = views.positions(shape)
        index = [
            own + turn * step.offset
            for own, step in zip(substituted(first.index, first.shape, here), steps, strict=True)
        ]
        valid, fill = substituted(first.valid, first.shape, here), first.fill.value if first.fill else 0
        if all(x.x is first.x for x in turns):
            return views.view(first.x, shape, index, valid, fill)
        return views.view(self.of(tuple(x.x for x in turns)), shape, [turn, *index], valid, fill)
