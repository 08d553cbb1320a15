"""Extraction from the e-graph of a whole graph: the cheapest set of offers that makes every tensor that is needed.

It is dynamic programming from the results back to the inputs. A state is the set of tensors that are still to be
made, so a tensor that several offers read is paid for once. Programs are long and narrow, and few states are alive.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from heapq import nsmallest
from typing import Generic, NamedTuple, TypeVar

from satura.ir.dag import postorder

T = TypeVar("T", bound=Hashable)
Order = tuple[int, ...]  # of a tensor's dims in memory. It is empty for the order in which they are written.

_MOST_STATES = 200  # The result is exact while there are no more than these.


class Offer(NamedTuple, Generic[T]):
    price: float
    reads: Sequence[tuple[T, Order]]
    writes: Sequence[tuple[T, Order]]


class _Path(NamedTuple):
    price: float
    offer: int = -1
    rest: "_Path | None" = None


def cheapest_cover(
    offers: Sequence[Offer[T]], needed: Iterable[tuple[T, Order]], copying: Callable[[T], float]
) -> list[int] | None:
    """The positions of the chosen offers, in an order that can run. None if they can only make each other.

    A tensor that no offer writes is given. To read one in another order than it was written in costs `copying`.
    """
    needed, count = list(needed), len(offers)
    written = {tensor for offer in offers for tensor, _ in offer.writes}
    read = dict.fromkeys([*needed, *(x for offer in offers for x in offer.reads)])
    given = dict.fromkeys(tensor for tensor, order in read if order and tensor not in written)
    offers = [*offers, *(Offer(0.0, (), [(tensor, ())]) for tensor in given)]
    bits = {x: 1 << at for at, x in enumerate(x for x in read if x[0] in written or x[0] in given)}
    forms: dict[T, int] = defaultdict(int)
    for (tensor, _), bit in bits.items():
        forms[tensor] |= bit
    order = _in_order(offers, [tensor for tensor, _ in needed])
    last_chance = {tensor: at for at in reversed(order) for tensor, _ in offers[at].writes}
    states = {sum({bits.get(x, 0) for x in needed}): _Path(0.0)}
    passed = 0  # the tensors that no offer is left to make
    for at in reversed(order):
        price, reads, writes = offers[at]
        asks, gives = (sum({bits.get(x, 0) for x in side}) for side in (reads, writes))
        tensors = dict.fromkeys(tensor for tensor, _ in writes)
        makes = sum(forms[tensor] for tensor in tensors)
        passed |= sum(forms[tensor] for tensor in tensors if last_chance[tensor] == at)
        following = {wanted: path for wanted, path in states.items() if not wanted & passed}
        for wanted, path in states.items():
            if wanted & makes and not (left := wanted & ~makes | asks) & passed:
                copies = ((x, (wanted & forms[x] & ~gives).bit_count()) for x in tensors)
                total = path.price + price + sum(n * copying(x) for x, n in copies if n)
                if left not in following or total < following[left].price:
                    following[left] = _Path(total, at, path)
        states = dict(nsmallest(_MOST_STATES, following.items(), key=lambda item: item[1].price))
    if (best := states.get(0)) is None:
        return None
    chosen = []
    while best.rest:
        chosen.append(best.offer)
        best = best.rest
    return [at for at in chosen if at < count]


def _in_order(offers: Sequence[Offer[T]], needed: Sequence[T]) -> list[int]:
    """Each offer after all that make what it reads. A short branch comes just before its reader, so that whatever
    depends on a choice in it is soon settled."""
    makers: dict[T, list[int]] = defaultdict(list)
    for at, offer in enumerate(offers):
        for tensor, _ in offer.writes:
            makers[tensor].append(at)
    roots = [at for tensor in needed for at in makers[tensor]]
    sources = [[at for tensor, _ in offer.reads for at in makers[tensor]] for offer in offers]
    depth: dict[int, int] = {}
    for at in postorder(roots, sources.__getitem__):
        depth[at] = 1 + max((depth.get(x, 0) for x in sources[at]), default=0)
    return postorder(roots, lambda at: sorted(sources[at], key=lambda x: -depth[x]))
