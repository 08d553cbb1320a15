"""Looks ahead to `borders`, for `rewriting`: a rewrite with large tensors between its regions, as Winograd's on a
large image, may pay only once those regions are a chain."""

from typing import NamedTuple

from satura.egraph.graphs import Step, Swap
from satura.ir.dag import postorder
from satura.ir.graph.nodes import Graph
from satura.ir.sizes import hint
from satura.partition.stages import chain_of, chains_ending
from satura.targets.device import Device


class Fusion(NamedTuple):
    steps: list[Step]
    body: Graph  # of the one region that could replace them


def fusion_of(swap: Swap, device: Device) -> Fusion | None:
    """The longest chain at the end of the new steps, if the tensors inside it are too large to stay in L3."""
    makers = {x: step for step in swap.new for x in step.region.outputs}
    steps = postorder(swap.new, lambda step: [makers[x] for x in step.region.inputs if x in makers])
    replaced = {x.tensor for step in swap.old for x in step.writes}
    needed = frozenset(
        x for step in steps if any(y.tensor in replaced for y in step.writes) for x in step.region.outputs
    )
    chains = chains_ending([step.region for step in steps], len(steps) - 1, needed) if steps and not device.gpu else ()
    members = max(chains, key=len, default=())
    between = sum(hint(x.size) * x.dtype.itemsize for region in members[:-1] for x in region.outputs)
    chain = chain_of(members) if between > device.caches[2] / 4 else None
    return chain and Fusion([step for step in steps if step.region in members], chain.joined.body)
