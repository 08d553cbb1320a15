"""PyTorch's unbacked symbols, the sizes that data decides, as the symbols of `ir/graph/decided.py`.

The partitioner lowers them if one piece computes and uses them all. Otherwise PyTorch runs the ops that have them.
"""

from collections.abc import Collection, Iterable
from math import prod
from typing import Any

import sympy
import torch
from torch import fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from satura.errors import UnsupportedError
from satura.frontends.tensor.named_sizes import is_tight
from satura.frontends.torch.specs import Describer, Spec
from satura.frontends.torch.steps import Partition, Piece
from satura.frontends.torch.symbols import Values
from satura.ir.dtypes import DType
from satura.ir.graph.decided import TYPICAL, Decisions, is_decided
from satura.ir.graph.specialise import symbols
from satura.ir.sizes import FIRST_DECIDED, evaluate, guarding, hint, symbol, symbols_in


class Unbacked:
    """The symbols of one graph. `given` has the values of those that its arguments bring."""

    def __init__(self, graph: fx.Graph, given: Values) -> None:
        self.decisions, self._given = Decisions(), given
        self.sizes: dict[sympy.Symbol, int] = {}
        self.makers: dict[fx.Node, int] = {}  # the op that decides each
        for node in graph.nodes:
            if isinstance(node.target, OpOverload) and torch.Tag.dynamic_output_shape in node.target.tags:
                tensors: Iterable[Any] = (x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor))
                for size in (size.node for x in tensors for size in x.shape if isinstance(size, torch.SymInt)):
                    if size.expr.is_Symbol and size.expr not in given and size.expr not in self.sizes:
                        self.makers[node] = self.sizes[size.expr] = self.decisions.reserve(
                            str(node.target), _typical(size, node, Describer(given))
                        )
        # The program's assertions join these guards. Each size has one, so that it is read even if no tensor has it.
        self.checks = list(self.sizes.values())

    def holds(self, condition: Any) -> bool:
        """Whether an assertion can be left to a guard. Unlike the rules, it does not take a size to be at least 1."""
        own = {
            x.number: symbol(x.number, x.hint, x.lo, x.hi)
            for x in symbols_in(*self._given.values(), *self.sizes.values())
        }
        loose = {name: symbol(x.number, x.hint, 0, x.hi) for name, size in self.sizes.items() for x in symbols_in(size)}
        with guarding() as guards:
            holds = Describer({**self._given, **loose})(condition) is True
        if holds := holds and all(x.number in own for x in symbols_in(*guards)):
            self.checks += [evaluate(guard, own) for guard in guards]
        return holds

    def check(self, parts: Partition, guards: Collection[int]) -> None:
        """Raise unless the partition is right for any data, since no call can go back and compile again."""
        users = [x.graph for x in parts.steps if isinstance(x, Piece) and (x.graph.decided or _has_decided(x))]
        if len(users) != 1 or any(
            x.device.type != "cpu" for step in parts.steps if isinstance(step, Piece) for _, x in step.inputs
        ):
            raise UnsupportedError("sizes that data decides in one piece are used in another")
        needed = symbols_in(*self.sizes.values(), *guards).union(symbols(users[0]))
        if not {x for x in needed if x.number >= FIRST_DECIDED} <= dict(users[0].decided).keys():
            raise UnsupportedError("PyTorch runs an op that decides a size")
        if any(is_decided(x) and x not in self.checks and not is_tight(x, guards) for x in guards):
            raise UnsupportedError("an op is lowered for only some of the sizes that data may give")


def _has_decided(piece: Piece) -> bool:
    return any(x.number >= FIRST_DECIDED for x in symbols(piece.graph))


def _typical(size: Any, node: fx.Node, describe: Describer) -> int:
    """Half of the elements of the op's mask, or else of its input, within the range that PyTorch knows."""
    specs = [x for x in (describe(x.meta.get("val")) for x in node.all_input_nodes) if isinstance(x, Spec)]
    counts = [hint(prod(x.shape)) for x in sorted(specs, key=lambda x: x.dtype is not DType.bool)]
    known = size.shape_env.var_to_range[size.expr]
    return max(int(min(max(counts[0] // 2 if counts else TYPICAL, 2, known.lower), known.upper)), 1)
