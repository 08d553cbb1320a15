"""Computes choices for a region whose sums cross: some run along the rows of a tensor that they share, and the others
along its columns. One pass serves them all only if their loops agree, which random moves would seldom find."""

from collections.abc import Iterator
from itertools import permutations, product

from satura.egraph.choices import Choices, Tiles, tile
from satura.ir.values.nodes import Band, Reduction, Value, walk
from satura.search.modelled.moves import Moves

_PANELS = 12  # vectors in a tile of the outer band, which is a whole number of register tiles of any width
_INNER_TILES = (48, 96)


def crossed_choices(moves: Moves) -> Iterator[Choices]:
    """Both bands take a turn as the outer one. It yields nothing for any other region."""
    sums = [x for x in moves.values if isinstance(x, Reduction)]
    for outer, inner in permutations(dict.fromkeys(x.band for x in moves.contractions), 2):
        along_outer, along_inner = (
            [x for x in sums if x.band == folded and kept[0] in x.axes]
            for folded, kept in ((outer, inner), (inner, outer))
        )
        if not _share_a_sum(along_outer, along_inner, outer, inner):
            continue
        batch = [band for band in moves.bands if all(band[0] in x.axes for x in sums)]
        # The sums along the outer band cannot have it as their vector axis, and take one of their own.
        own = [x for x in moves.lane_axes(along_outer[0]) if x not in inner and not any(x in band for band in batch)]
        lanes = {x.band: own[0] if x.band == outer else outer[-1] for x in moves.contractions if own}
        for panels, length in product((_PANELS, _PANELS // 2), _INNER_TILES) if lanes else ():
            first, second = tile(outer, panels * moves.device.lanes), tile(inner, length)
            loops: dict[Value | None, tuple[Tiles, ...]] = {None: (*(tile(band, 1) for band in batch), first)}
            loops |= dict.fromkeys(along_outer, (first, second)) | dict.fromkeys(along_inner, (second,))
            yield Choices(moves.form, loops, {}, lanes)


def _share_a_sum(some: list[Reduction], others: list[Reduction], *both: Band) -> bool:
    """Whether neither kind waits for the other, and both read a sum that has the two bands."""
    below, beside = (set(walk(x.x for x in sums)) for sums in (some, others))
    shared = (x for x in below & beside if isinstance(x, Reduction))
    apart = below.isdisjoint(others) and beside.isdisjoint(some)
    return apart and any(all(band[0] in x.axes for band in both) for x in shared)
