"""Says which of the user's layers each region and each kernel of a plan computes, for `summarise`."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec import Struct

from satura.codegen.source import SIZES, Source
from satura.ir.dag import postorder
from satura.ir.graph.layers import computes
from satura.ir.graph.nodes import Node
from satura.ir.sizes import Size, hint, symbols_in
from satura.partition.regions import Region


class KernelCall(Struct, frozen=True):
    """One kernel of a call."""

    report: int  # its region's position in `Summary.reports`
    kernel: int  # its position in that report
    layers: tuple[str, ...] = ()  # those with the most work first
    # A report counts at the hints. Where sizes vary, these tell how its operations and its bytes grow.
    work: Size = 0
    nbytes: Size = 0
    turns: Size | None = 1  # how often loops run it in a call, unless data decides that


def layers_of(region: Region) -> tuple[str, ...]:
    return _ranked(region, _needs(region))


def kernel_calls(region: Region, source: Source, report: int) -> list[KernelCall]:
    """An entry for each function of `source`.

    The e-graph keeps no trace of nodes, so a node is put down to the first kernel that has seen all its inputs.
    """
    needs, tensors = _needs(region), (*region.inputs, *region.outputs)
    nbytes = [*(x.size * x.dtype.itemsize for x in tensors), *(size for size, _ in source.buffers)]
    holds = {slot: 1 << slot for slot in range(len(region.inputs))}  # for each slot, the inputs behind its contents
    left, calls = {node: mask for node, mask in needs.items() if mask and computes(node)}, []
    for number, function in enumerate(source.functions):
        slots, seen = [slot for slot in function.args if slot != SIZES], 0
        for slot in slots:
            seen |= holds.get(slot, 0)
        holds = dict.fromkeys(slots, seen) | holds
        own = {node: mask for node, mask in left.items() if not mask & ~seen}
        left = {node: mask for node, mask in left.items() if node not in own}
        moved = _total(nbytes[slot] for slot in slots)
        work = _total(node.size for node in own) or moved
        growth = (work, moved) if symbols_in(work, moved) else (0, 0)
        calls.append(KernelCall(report, number, _ranked(region, own) or _ranked(region, needs), *growth))
    return calls


def _needs(region: Region) -> dict[Node, int]:
    """The region's own nodes in order, each with a bit for every input of the region that it depends on."""
    bits = {x: 1 << slot for slot, x in enumerate(region.inputs)}
    needs: dict[Node, int] = {}
    for node in postorder(region.outputs, lambda node: () if node in bits or not node.size else node.operands):
        if node not in bits:
            needs[node] = 0
            for x in node.operands:
                needs[node] |= bits.get(x) or needs.get(x, 0)
    return needs


def _ranked(region: Region, needs: dict[Node, int]) -> tuple[str, ...]:
    # What reads no input, such as a mask, is one node for all layers, and is labelled with the first of them.
    chosen = [node for node, mask in needs.items() if mask and computes(node)]
    written = [x for x in region.outputs if x in needs]
    return _by_work(region, chosen) or _by_work(region, written) or _by_work(region, region.inputs if written else ())


def _by_work(region: Region, nodes: Sequence[Node]) -> tuple[str, ...]:
    work: Counter[str] = Counter()
    for node in nodes:
        for name in region.layers.get(node, ()):
            work[name] += hint(node.size)
    return tuple(name for name, _ in work.most_common())


def _total(sizes: Iterable[Size]) -> Size:
    return sum(size * count for size, count in Counter(sizes).items())  # Sums of symbols are slow.
