"""Decides for linking.py which tensors take the memory of others, so that results are made in place."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from satura.ir.graph.nodes import Carried, Final, Input, Loop, Node
from satura.partition.regions import Region
from satura.plan.plan import Binary

Steps = Sequence[tuple[Region, Binary]]


class _Span(NamedTuple):
    first: int
    last: int


def _loop_spans(steps: Steps) -> dict[Loop, _Span]:
    """The steps of each loop. A loop comes before those inside it."""
    spans: dict[Loop, _Span] = {}
    for number, (region, _) in enumerate(steps):
        spans |= {loop: _Span(spans[loop].first if loop in spans else number, number) for loop in region.loops}
    return spans


def held_in(tensor: Node) -> Node:
    """What a loop ends with lies where its turns kept it."""
    return tensor.state if isinstance(tensor, Final) else tensor


class Sharing:
    """Gives each tensor an owner, whose memory it lies in. The `placed` ones have memory that is the caller's."""

    def __init__(self, steps: Steps, placed: Collection[Node], updates: Sequence[tuple[Node, Input]]) -> None:
        self._steps, self._placed = steps, set(map(held_in, placed))
        self._placed |= {x for region, _ in steps if region.fixed for x in region.outputs}
        self._owners: dict[Node, Node] = {}
        self._made: dict[Node, int] = {}  # the step that first writes each tensor
        for number, (region, _) in enumerate(steps):
            self._made |= {x: number for x in region.outputs if x not in self._made}
        self._last_reader = self._last_readers()
        self._replaced = self._replaceable()
        copies = [region for region, _ in steps if region.outputs and isinstance(region.outputs[0], Carried)]
        turn_ends = [x for x in copies if x.loops and x.outputs[0] in x.loops[-1].state]
        for new, old in updates:
            self._owners |= dict.fromkeys([new, *self._chain(new.operands[0].operands[0], old)], old)
        for region in turn_ends:
            [new], [state] = region.inputs, region.outputs
            self._owners |= dict.fromkeys(self._chain(new, state) or self._made_late(new, state), state)
        for state in dict.fromkeys(x.outputs[0] for x in copies):
            # A first value that nothing else needs is computed where the state lies, and need not be copied.
            if first := next(filter(self._is_free, self._replaced[state]), None):
                self._owners[held_in(first)] = state
        self._overwrite_the_dead()

    def _overwrite_the_dead(self) -> None:
        """Let each other result take the memory of an input that dies with it. A state's memory is wanted back."""
        spare = {x for x in self._last_reader if self._is_free(x)}
        for written in filter(self._is_free, self._made):
            if read := next((x for x in self._replaced[written] if x in spare), None):
                spare.remove(read)
                self._owners[written] = held_in(read)

    def owner(self, tensor: Node) -> Node:
        tensor = held_in(tensor)
        while tensor in self._owners:
            tensor = self._owners[tensor]
        return tensor

    def _is_free(self, tensor: Node) -> bool:
        """Whether its memory is still to be chosen."""
        return not (isinstance(tensor, Input) or held_in(tensor) in self._owners or held_in(tensor) in self._placed)

    def _last_readers(self) -> dict[Node, float]:
        """For each tensor, the last step that reads it. One from outside a loop is read until that loop has ended."""
        spans, found = _loop_spans(self._steps), dict[Node, float]()
        for number, (region, _) in enumerate(self._steps):
            for x in region.inputs:
                made = self._made.get(held_in(x), -1)
                left = [loop for loop in region.loops if made < spans[loop].first and x not in loop.state]
                found[x] = max(found.get(x, 0), spans[left[0]].last + 0.5 if left else number)
        return found

    def _replaceable(self) -> dict[Node, list[Node]]:
        """For each tensor, the inputs of its region that it may overwrite and that no later region reads."""
        found: dict[Node, list[Node]] = {x: [] for x in self._made}
        for number, (region, binary) in enumerate(self._steps):
            tensors = [*region.inputs, *region.outputs]
            for written, read in binary.overwritable if not region.fixed else ():
                if self._last_reader[tensors[read]] == number == self._made[tensors[written]]:
                    found[tensors[written]].append(tensors[read])
        return found

    def _chain(self, new: Node, old: Node) -> list[Node]:
        """Tensors from `old` to `new`, each of which may overwrite the one before it."""
        chains = {new: [held_in(new)]} if self._is_free(new) else {}
        for tensor in (queue := list(chains)):
            for earlier in self._replaced.get(held_in(tensor), ()):
                if earlier is old:
                    return chains[tensor]
                if self._is_free(earlier) and earlier not in chains:
                    chains[earlier] = [*chains[tensor], held_in(earlier)]
                    queue.append(earlier)
        return []

    def _made_late(self, new: Node, state: Node) -> list[Node]:
        """The next state, if it is computed in the turn, and only when nothing needs the last one any more."""
        made = self._made.get(new, -1)
        is_late = made > max(self._last_reader.get(state, -1), self._made[state])
        is_inside = made >= 0 and any(state in loop.state for loop in self._steps[made][0].loops)
        return [new] if is_late and is_inside and self._is_free(new) else []
