"""What one search is about."""

from dataclasses import dataclass

from satura.ir.graph.nodes import Graph
from satura.ir.values.nodes import Predefined
from satura.targets.device import Device


@dataclass(frozen=True)
class Problem:
    body: Graph  # of a region
    device: Device
    weights: int  # The bytes of the whole graph's frozen inputs, which say how cold the region's own will be.
    lossy: bool = False  # Only the forms that a tolerance admits are wanted.
    calls: tuple[Predefined, ...] = ()  # of the predefined ops that fit it

    @property
    def arguments(self) -> int:
        return len(self.body.inputs) + len(self.body.outputs)
