"""What the partitioner gives `AtenRunner`: steps that are pieces to compile, views, or ops that are left to PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from satura.frontends.torch.specs import Spec
from satura.ir.graph.nodes import Graph
from satura.ir.sizes import evaluate, symbols_in


@dataclass(frozen=True)
class Piece:
    """A graph of primitives, and the FX node of each input and output. The graph's updates follow those outputs."""

    graph: Graph
    inputs: tuple[tuple[fx.Node, Spec], ...]
    outputs: tuple[tuple[fx.Node, Spec], ...]
    nodes: tuple[fx.Node, ...]  # The ops that it stands for.


@dataclass(frozen=True)
class Alias:
    """`node` is a view of `base`."""

    node: fx.Node
    spec: Spec
    base: fx.Node
    base_spec: Spec


@dataclass(frozen=True)
class Fallback:
    """PyTorch runs `node`. `complaint` names the op to the user, and is empty for a step that merits no warning."""

    node: fx.Node
    complaint: str
    fault: Exception | None = None  # What went wrong, if Satura should have been able to compile it.
    why: str = ""  # For a profile. It is empty for a step that computes nothing.


Step = Piece | Alias | Fallback


@dataclass(frozen=True)
class Partition:
    """The steps of a graph in order, and the sizes for which they hold."""

    steps: tuple[Step, ...]
    known: dict[fx.Node, Any]  # Attributes of the module and plain numbers: the same in every call.
    numbers: tuple[fx.Node, ...]  # Numbers computed from the symbols, which a Fallback or the caller needs.
    arguments: tuple[Any, ...]  # For each argument, its Spec if it is a tensor.
    values: tuple[Any, ...] = ()  # For each traced symbol, Satura's symbol or the value that it is fixed at.
    guards: tuple[int, ...] = ()
    decided: tuple[tuple[fx.Node, int], ...] = ()  # Like `numbers`, with the size that each is, where data decides it.

    def serves(self, values: Sequence[Any]) -> bool:
        """Whether the steps hold for these values of the traced symbols."""
        for own, given in zip(self.values, values, strict=True):
            if not (symbol := next(iter(symbols_in(own)), None)):
                if repr(own) != repr(given):
                    return False
            elif type(given) is not int or not symbol.lo <= given <= symbol.hi:
                return False
        return all(evaluate(guard, values) >= 0 for guard in self.guards)

    @property
    def fallback_ops(self) -> dict[str, Fallback]:
        """The first step for each op that PyTorch must run, by the op's name."""
        left = [x for x in self.steps if isinstance(x, Fallback) and x.complaint]
        return {str(x.node.target): x for x in reversed(left)}


def dropout_mask(spec: Spec, chance: float) -> torch.Tensor:
    """The target of the Fallback steps that draw a mask from PyTorch's generator."""
    return spec.empty(spec.device).bernoulli_(chance)
