"""The input to the search of one region. `PartitionedGraph` makes it, and the memo files outcomes under it."""

from dataclasses import dataclass, field

from satura.ir.graph.nodes import Graph
from satura.ir.values.nodes import Predefined
from satura.targets.device import Device


@dataclass(frozen=True)
class Problem:
    body: Graph  # of a region
    device: Device
    weights: int  # bytes in all the graph's frozen inputs, which decide whether the region's stay in cache
    lossy: bool = False  # whether to search only the forms that need a tolerance
    calls: tuple[Predefined, ...] = ()  # of the predefined ops that fit it
    # Its unfrozen inputs that the rest of a call pushes out of the cache, as weights that are passed in are.
    cold: tuple[int, ...] = field(default=(), compare=False)

    @property
    def arguments(self) -> int:
        return len(self.body.inputs) + len(self.body.outputs)
