"""What a partitioned graph is made of: pieces for the core, views, and ops that are left to PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from satura.frontends.torch.specs import TORCH_DTYPES, Spec
from satura.ir.graph.nodes import Graph
from satura.ir.sizes import evaluate, symbols_in


@dataclass(frozen=True)
class Piece:
    """A graph for the core, with the tensors whose memory its inputs and outputs are. Its updates come after those."""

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
    """PyTorch runs `node`. `complaint` names the op, and is empty for mere bookkeeping."""

    node: fx.Node
    complaint: str
    fault: Exception | None = None  # What went wrong, if Satura should have been able to compile it.


Step = Piece | Alias | Fallback


@dataclass(frozen=True)
class Partition:
    steps: tuple[Step, ...]
    known: dict[fx.Node, Any]  # Attributes of the module and plain numbers: the same in every call.
    numbers: tuple[fx.Node, ...]  # Those that follow from the symbols, and that PyTorch or the caller needs.
    arguments: tuple[Any, ...]  # The Spec of each that is a tensor.
    values: tuple[Any, ...] = ()  # For each of `Symbols`, the core's symbol or the one value that the steps are for.
    guards: tuple[int, ...] = ()

    def serves(self, values: Sequence[Any]) -> bool:
        for own, given in zip(self.values, values, strict=True):
            if not (symbol := next(iter(symbols_in(own)), None)):
                if repr(own) != repr(given):
                    return False
            elif type(given) is not int or not symbol.lo <= given <= symbol.hi:
                return False
        return all(evaluate(guard, values) >= 0 for guard in self.guards)

    @property
    def complaints(self) -> dict[str, Fallback]:
        """The first step for each op that PyTorch must run, by the op's name."""
        left = [x for x in self.steps if isinstance(x, Fallback) and x.complaint]
        return {str(x.node.target): x for x in reversed(left)}


def draw(spec: Spec, chance: float) -> torch.Tensor:
    """The op of a Fallback that makes a dropout mask."""
    dtype = TORCH_DTYPES[spec.dtype]
    return torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device=spec.device).bernoulli_(chance)
