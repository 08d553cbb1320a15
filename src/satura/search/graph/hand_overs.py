"""Prices the tensors that pass between regions. A region is priced alone, with its tensors in L3, but on their way to
the next one they change cores and share that cache with all the weights. That costs about as much again as storing
them."""

from satura.cost.common import miss_rate
from satura.ir.graph.nodes import Node
from satura.ir.sizes import hint
from satura.search.graph.partitioned import PartitionedGraph
from satura.targets.device import Device

_PASSES = 2.5  # over a stored tensor: its lines are fetched, written back, and read


def hand_overs(graph: PartitionedGraph) -> float:
    """The seconds that a call takes beyond those of its regions."""
    read = {x for region in graph.regions for x in region.inputs}
    made = ((graph.turns(region), x) for region in graph.regions if not region.fixed for x in region.outputs)
    return sum(turns * stored_seconds(x, graph.device) for turns, x in made if x in read)


def stored_seconds(tensor: Node, device: Device) -> float:
    """What it takes to write a tensor and to read it again, beyond the time that it would take within L2."""
    nbytes = hint(tensor.size) * tensor.dtype.itemsize
    _, from_l3, from_memory = device.rates.per_byte
    per_byte = from_l3 * miss_rate(4 * nbytes, device.cores * device.caches[1])
    per_byte += from_memory * miss_rate(3 * nbytes, device.caches[2])
    return _PASSES * nbytes * per_byte / (device.cores * device.gigahertz * 1e9)
