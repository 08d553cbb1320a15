"""One direction of one recurrent layer as a loop, and its gradients as another, with PyTorch's order of gates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from satura.composite import indexing, linalg, loops, reductions, views
from satura.composite import pointwise as pw
from satura.composite.gradient import gradients
from satura.ir.dag import rewrite
from satura.ir.graph.nodes import Input, Node

Nodes = Sequence[Node]


def _lstm(x: Nodes, past: Nodes, state: Nodes) -> list[Node]:
    keep, forget, new, show = map(pw.add, x, past)
    c = pw.add(pw.mul(pw.sigmoid(forget), state[1]), pw.mul(pw.sigmoid(keep), pw.tanh(new)))
    return [pw.mul(pw.sigmoid(show), pw.tanh(c)), c]


def _gru(x: Nodes, past: Nodes, state: Nodes) -> list[Node]:
    reset, update = (pw.sigmoid(pw.add(x[n], past[n])) for n in range(2))
    new = pw.tanh(pw.add(x[2], pw.mul(reset, past[2])))
    return [pw.add(new, pw.mul(update, pw.sub(state[0], new)))]


# For each cell, its number of gates, and the next state from the gates' terms of the input and of the past.
CELLS: dict[str, tuple[int, Callable[[Nodes, Nodes, Nodes], list[Node]]]] = {
    "lstm": (4, _lstm),
    "gru": (3, _gru),
    "rnn_tanh": (1, lambda x, past, _: [pw.tanh(pw.add(x[0], past[0]))]),
    "rnn_relu": (1, lambda x, past, _: [pw.relu(pw.add(x[0], past[0]))]),
}


@dataclass(frozen=True)
class Layer:
    """Sequences have the shape (time, batch, features). The state is `h`, and for an LSTM then `c`."""

    cell: str
    reverse: bool
    input_weight: Node
    past_weight: Node
    input_bias: Node | None = None
    past_bias: Node | None = None
    projection: Node | None = None  # of an LSTM's `h`

    def forward(self, x: Node, initial: Nodes) -> list[Node]:
        """Each step's `h`, and then the last state."""
        terms = linalg.linear(x, self.input_weight, self.input_bias)  # One product serves all steps.

        def step(turn: Node, state: Nodes) -> tuple[Nodes, Nodes]:
            past = self._gates(linalg.linear(state[0], self.past_weight, self.past_bias))
            h, *rest = CELLS[self.cell][1](self._gates_at(terms, turn), past, state)
            h = linalg.linear(h, self.projection) if self.projection else h
            return [h, *rest], [h]

        last, every = loops.scan(step, initial, x.shape[0], self.reverse)
        return [*every, *last]

    def backward(self, x: Node, initial: Nodes, every: Node, cotangents: Nodes) -> list[Node]:
        """The gradients of `x`, the initial state and the weights that there are, in the order of the fields.

        `every` is the first result of `forward`. With all `h` known, one product gives the terms of the past.
        """
        count, cell = x.shape[0], CELLS[self.cell][1]
        parts = [views.unsqueeze(initial[0], 0), views.narrow(every, 0, int(self.reverse), count - 1)]
        before = indexing.concatenate(parts[::-1] if self.reverse else parts, 0)
        terms = linalg.linear(x, self.input_weight, self.input_bias)
        pasts = linalg.linear(before, self.past_weight, self.past_bias)

        def replay(turn: Node, rest: Nodes) -> tuple[Nodes, Nodes]:
            state = [loops.at_turn(before, 0, turn), *rest]
            return cell(self._gates_at(terms, turn), self._gates_at(pasts, turn), state)[1:], rest

        states = [before, *(loops.scan(replay, initial[1:], count, self.reverse)[1] if initial[1:] else ())]

        def step(turn: Node, later: Nodes) -> tuple[Nodes, Nodes]:
            of_h = pw.add(later[0], loops.at_turn(cotangents[0], 0, turn))
            of_cell = [linalg.matmul(of_h, self.projection) if self.projection else of_h, *later[1:]]
            given = (
                self._gates_at(terms, turn),
                self._gates_at(pasts, turn),
                [loops.at_turn(y, 0, turn) for y in states],
            )
            shown, (of_x, of_past, of_state) = _pulled_back(cell, given, of_cell)
            of_terms, of_pasts = (indexing.concatenate(gates, 1) for gates in (of_x, of_past))
            earlier = [pw.add(of_state[0], linalg.matmul(of_pasts, self.past_weight)), *of_state[1:]]
            return earlier, [of_terms, of_pasts, of_h, shown]

        of_initial, (of_terms, of_pasts, of_every, shown) = loops.scan(step, cotangents[1:], count, not self.reverse)
        found = [_outer(of_terms, x), _outer(of_pasts, before)]
        found += [reductions.fold(y, "add", (0, 1)) for y in (of_terms, of_pasts) if self.input_bias]
        found += [_outer(of_every, shown)] if self.projection else []
        return [linalg.matmul(of_terms, self.input_weight), *of_initial, *found]

    def _gates(self, x: Node) -> list[Node]:
        count = CELLS[self.cell][0]
        return views.split(x, len(x.shape) - 1, [x.shape[-1] // count] * count)

    def _gates_at(self, sequence: Node, turn: Node) -> list[Node]:
        return [loops.at_turn(gate, 0, turn) for gate in self._gates(sequence)]


def _outer(x: Node, y: Node) -> Node:
    return linalg.einsum("tbi,tbj->ij", x, y)


def _pulled_back(
    cell: Callable[..., Nodes], given: Sequence[Nodes], cotangents: Nodes
) -> tuple[Node, list[list[Node]]]:
    """A cell's first result, and the gradients of all that it is given. It is differentiated on stand-ins for those."""
    real: dict[Node, Node] = {}

    def stand_in(x: Node) -> Node:
        real[new := Input(len(real), x.shape, x.dtype, False)] = x
        return new

    *arguments, seeds = ([stand_in(x) for x in part] for part in (*given, cotangents))
    results = cell(*arguments)
    found = gradients(list(zip(results, seeds, strict=True)), [x for part in arguments for x in part])
    first, *flat = rewrite([results[0], *found], done=real)
    return first, [[flat.pop(0) for _ in part] for part in arguments]
