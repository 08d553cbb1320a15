"""Extraction from a graph's e-graph finds the cheapest cover, as trying every subset does."""

from itertools import combinations
from random import Random

import pytest

from satura.egraph.cover import Offer, cheapest_cover

FLIPPED = (1, 0)


def plain(*names):
    return [(name, ()) for name in names]


def price_of(chosen, every, needed, copying):
    """None if some tensor that is read is not made."""
    writable = {tensor for offer in every for tensor, _ in offer.writes}
    written = {x for offer in chosen for x in offer.writes}
    read = {*needed, *(x for offer in chosen for x in offer.reads)}
    if any(tensor in writable and all(tensor != x for x, _ in written) for tensor, _ in read):
        return None
    copies = [tensor for tensor, order in read - written if order or tensor in writable]
    return sum(offer.price for offer in chosen) + copying * len(copies)


def random_offers(random):
    def form(tensor):
        return tensor, random.choice([(), (), FLIPPED])

    return [
        Offer(random.uniform(1, 9), [form(x) for x in random.sample(range(made), min(made, 2))], [form(made)])
        for made in range(1, 6)
        for _ in range(random.randint(1, 2))
    ]


@pytest.mark.parametrize("seed", range(40))
def test_no_subset_is_cheaper(seed):
    offers, needed = random_offers(Random(seed)), plain(5, 3)
    subsets = (x for count in range(6) for x in combinations(offers, count))
    distinct = (x for x in subsets if len({offer.writes[0][0] for offer in x}) == len(x))
    best = min(price for x in distinct if (price := price_of(x, offers, needed, 2.0)) is not None)
    chosen = [offers[at] for at in cheapest_cover(offers, needed, lambda _: 2.0)]
    assert price_of(chosen, offers, needed, 2.0) == pytest.approx(best)
    made = [0, *(x.writes[0][0] for x in chosen)]
    assert all(tensor in made[: at + 1] for at, offer in enumerate(chosen) for tensor, _ in offer.reads)


def test_a_shared_tensor_is_paid_for_once():
    """Neither reader alone would pay for `shared`."""
    offers = [Offer(3, plain("x"), plain(name)) for name in "ab"]
    offers += [Offer(4, plain("x"), plain("shared")), *(Offer(0.5, plain("shared"), plain(name)) for name in "ab")]
    assert sorted(cheapest_cover(offers, plain("a", "b"), lambda _: 0)) == [2, 3, 4]


def test_a_thousand_choices_with_inputs_of_their_own_are_each_made_well():
    random, offers, best = Random(0), [], 0
    for layer in range(1000):
        direct, packing = random.random(), random.random()
        offers += [
            Offer(1 + direct, plain(layer, ("w", layer)), plain(layer + 1)),
            Offer(packing, plain(("w", layer)), plain(("packed", layer))),
            Offer(1, plain(("packed", layer), layer), plain(layer + 1)),
        ]
        best += 1 + min(direct, packing)
    assert sum(offers[at].price for at in cheapest_cover(offers, plain(1000), lambda _: 0)) == pytest.approx(best)


def test_tensors_that_only_make_each_other_have_no_cover():
    offers = [Offer(1, plain("a"), plain("b")), Offer(1, plain("b"), plain("a"))]
    assert cheapest_cover(offers, plain("a"), lambda _: 0) is None
