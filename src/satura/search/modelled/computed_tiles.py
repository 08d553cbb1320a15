"""Computes plausible choices for a CPU from a form's sizes and the device's, with nothing drawn at random.
`ModelledSearch` takes a region's first plan from these."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

from satura.egraph.choices import Choices, Tiles, default_places, tile
from satura.ir.dag import postorder
from satura.ir.index import Var
from satura.ir.tiles.matrices import SIDE
from satura.ir.values.lookups import parallel_axes
from satura.ir.values.nodes import (
    Apply,
    Band,
    Load,
    Prefix,
    Rebased,
    Reduction,
    Running,
    Update,
    Value,
    Write,
    tensors_of,
    volume,
    walk,
)
from satura.schedule.lower import MOST_SHARES
from satura.search.modelled.moves import Moves, has_few_results
from satura.targets.device import CACHE_LINE

_TASKS = 8  # for each core, so that one which is late holds the others up little
_ROWS = 6  # of a register tile, about
_STREAM_TILES = (128, 32)  # A short one lets a mask skip more.
_PLAIN_STREAM_TILES = (2048, 256)  # with no product in the loop
_FOLD_TILE = 256


class Outline(NamedTuple):
    """The few decisions that sizes do not settle. Each counts its alternatives, the likeliest first."""

    apart: int = 0  # whether contractions get kernels of their own
    lanes: int = 0  # the vector axis
    band: int = 0  # the band that the cores share
    grain: int = 0  # which of two sizes its tiles have
    folds: int = 0  # whether long folds get short tiles
    shares: int = 0  # whether states and scans with few results are split


class ComputedTiles:
    def __init__(self, moves: Moves) -> None:
        self._moves, self._device = moves, moves.device
        self.may_split = any(isinstance(x, Running | Prefix) and has_few_results(x) for x in moves.values)
        terms = (x.x for x in moves.contractions if isinstance(x.x, Apply))
        self._matrix = next(filter(None, (moves.device.instruction(x.fn, on_matrices=True) for x in terms)), None)

    def alternatives(self, outline: Outline, decision: str) -> Iterator[Outline]:
        """The outlines that differ from this one in one decision."""
        counts = {"lanes": len(self._favourites), "band": min(len(self._moves.bands), 3) or 1}
        return (outline._replace(**{decision: n}) for n in range(counts.get(decision, 2)))

    def choices(self, outline: Outline) -> Choices:
        moves = self._moves
        favourite = self._favourites[outline.lanes % len(self._favourites)]
        lanes = {x.band: favourite if favourite in (own := self._lane_axes(x)) else own[0] for x in moves.contractions}
        defaults = default_places(moves.form, frozenset(lanes.items()), False)
        places = dict.fromkeys(moves.kernel_boundaries(defaults) if outline.apart else (), 0)
        loops: dict[Value | None, tuple[Tiles, ...]] = {None: self._root_loops(places, lanes, outline)}
        for owner in (x for x in places if not x.fixed):
            loops[owner] = self._outer_loops([owner], owner.axes, places, lanes, outline)
        for value in (x for x in moves.values if not x.fixed):
            if isinstance(value, Running):
                longest = (_STREAM_TILES if moves.contractions else _PLAIN_STREAM_TILES)[outline.folds]
                loops[value] = (tile(value.band, min(longest, max(volume(value.band) // 2, 32))),)
                if outline.shares and has_few_results(value):
                    loops[value] = (*moves.around_shares(value, self._share(value.band, longest)), *loops[value])
            elif isinstance(value, Prefix) and outline.shares and has_few_results(value):
                loops[None] = (tile(value.band, self._share(value.band, CACHE_LINE)), *loops[None])
            elif isinstance(value, Reduction) and outline.folds and volume(value.band) > 2 * _FOLD_TILE:
                if value in moves.contractions and _is_tiled(value):
                    loops[value] = (*loops.get(value, ()), tile(value.band, _FOLD_TILE))
                elif volume(value.band) > volume(value.axes):  # It has too few results to share, so the fold is.
                    places[value] = 0
                    loops[value] = (tile(value.band, self._fold_share(value, outline.grain)),)
        return Choices(moves.form, loops, places, lanes)

    def _fold_share(self, fold: Reduction, is_fine: int) -> int:
        """The positions in each share of a split fold. A fine one is short enough to be prefetched as a whole."""
        row = max(volume(x.axes.difference(fold.band)) * x.dtype.itemsize for x in fold.x.operands or [fold.x])
        fine = max(self._device.caches[1] // 8 // row, -(-volume(fold.band) // MOST_SHARES))
        return min(self._share(fold.band, 1), fine) if is_fine else self._share(fold.band, 1)

    def _share(self, band: Band, unit: int) -> int:
        """The positions in each share of a split fold, which are a multiple of `unit`."""
        return -(-volume(band) // (2 * self._device.cores * unit)) * unit

    @cached_property
    def _favourites(self) -> list[Var | None]:
        """Vector axes, those of the largest contraction first."""
        folds = sorted(self._moves.contractions, key=lambda fold: -volume(fold.x.axes))
        axes: list[Var | None] = [*dict.fromkeys(axis for fold in folds for axis in self._lane_axes(fold))]
        return axes[:4] or [None]

    def _lane_axes(self, fold: Reduction | Rebased) -> list[Var]:
        """A contraction's vector axes, by the elements that each leaves to be transposed or wastes in padding."""
        lanes, work = self._device.lanes, volume(fold.x.axes)
        tensors = [x for x in walk([fold.x]) if isinstance(x, Load) and not x.frozen]
        tensors += [x.target for x in self._moves.form.roots if isinstance(x, Write) and x.axes <= fold.axes]

        def waste(axis: Var) -> float:
            moved = sum(volume(x.axes) for x in tensors if axis in x.axes and x.address.stride(axis) != 1)
            summed = lanes * volume(fold.axes) if axis in fold.band else 0
            return moved + summed + work / lanes * (-axis.size % lanes) / axis.size

        return sorted(dict.fromkeys(self._moves.lane_axes(fold)), key=waste)

    def _root_loops(self, stored: dict[Value, int], lanes: dict[Band, Var], outline: Outline) -> tuple[Tiles, ...]:
        """Roots that fill parts of one tensor, or update it, run over axes of their own and need loops for those."""
        moves, groups = self._moves, dict[frozenset[Var], list[Value]]()
        roots = [x for x in moves.form.roots if isinstance(x, Write | Update)]
        if len({x.target.slot for x in roots}) == len(roots):
            return self._outer_loops(roots, moves.root_axes, stored, lanes, outline)
        for root in roots:
            groups.setdefault(parallel_axes(root), []).append(root)
        loops: dict[Band, tuple[int, ...]] = {}
        for axes, group in groups.items():
            for band, sizes in self._outer_loops(group, axes, stored, lanes, outline):
                loops.setdefault(band, sizes)
        return tuple(loops.items())

    def _outer_loops(
        self,
        roots: Sequence[Value],
        axes: frozenset[Var],
        stored: dict[Value, int],
        lanes: dict[Band, Var],
        outline: Outline,
    ) -> tuple[Tiles, ...]:
        """The loops of one kernel: band after band, until the cores have enough tasks and a task fits a cache."""
        moves, device = self._moves, self._device
        values = postorder(roots, lambda x: x.operands if x in roots or x not in stored else ())
        inside = [x for x in values if x in roots or x not in stored]
        folds = [x for x in inside if isinstance(x, Reduction | Rebased)]
        vectors = {lanes[x.band] for x in folds if x in moves.contractions}
        own = [band for band in moves.bands if band[0] in axes and band not in moves.scanned]
        tensors = [x for x in values if isinstance(x, Load | Reduction | Rebased) or x in stored]
        products = [x.x for x in folds if x in moves.contractions]
        factors = [x for product in products for x in product.operands]

        def repeated(band: Band) -> tuple[bool, int]:
            """What each tile of a band would compute again, and what it would read again."""
            lacking = [x for x in (*folds, *factors) if band[0] not in x.axes]
            return any(x in folds and not x.fixed for x in lacking), sum(volume(x.axes) for x in lacking)

        own.sort(key=repeated)
        own = own[outline.band :] + own[: outline.band]
        # A contraction's tiles should stay in L2, and others in L1, with room for what is computed from them.
        room = device.caches[1] // 4 if vectors else device.caches[0] // 6
        cut = (x.band for x in folds if outline.folds and x in moves.contractions and _is_tiled(x))
        sizes = {axis: size for band in cut for axis, size in zip(*tile(band, _FOLD_TILE), strict=True)}
        loops, tasks = list[Tiles](), 1
        for band in own:
            varying = (x for x in tensors if band[0] in x.axes and not x.fixed)
            held = sum(prod(sizes.get(axis, axis.size) for axis in x.axes) * x.dtype.itemsize for x in varying)
            wanted = max(-(-_TASKS * device.cores // tasks), -(-held // room))
            if loops and (repeated(band)[0] or (tasks >= 2 * device.cores and held <= 4 * room)):
                break
            if isinstance(roots[0], Update) and roots[0].target.address.stride(band[-1]) == 1:
                # Each tile walks all of the indices again, and two tiles should not share a cache line.
                line = CACHE_LINE // roots[0].target.stored.itemsize
                loops.append(self._rows(band, -(-device.cores // tasks), line))
            elif vectors.intersection(band) and len(band) > 1 and not any(repeated(x)[1] for x in own if x != band):
                # No other band shares a factor, so the rows of a register tile have to come from this one.
                loops.append(tile(band, 2 * _ROWS * band[-1].size))
            elif vectors.intersection(band):
                loops.append(self._panels(band, vectors, outline.grain))
            elif vectors and not repeated(band)[1]:
                loops.append(tile(band, 1))  # No factor is shared along it, so a larger tile would gain nothing.
            elif vectors:
                loops.append(self._rows(band, wanted, SIDE * self._matrix.rows if self._matrix else 2 * _ROWS))
            elif outline.grain and len(band) > 1:  # Squares suit tensors that lie along different axes.
                loads = tensors_of(values)
                sides = [x for x in band if any(load.address.stride(x) == 1 for load in loads)]
                sides = sides if len(sides) > 1 else list(band[-2:])
                loops.append((band, tuple(min(x.size, 2 * device.lanes) if x in sides else 1 for x in band)))
            else:
                loops.append(self._rows(band, wanted, device.lanes if outline.grain else 1))
            sizes |= zip(*loops[-1], strict=True)
            tasks *= prod(-(-axis.size // sizes[axis]) for axis in band)
        return tuple(loops)

    def _panels(self, band: Band, vectors: set[Var], skip: int) -> Tiles:
        """Tiles as wide as one register tile along the band's vector axis."""
        device, axis = self._device, next(x for x in band if x in vectors)
        widths = [n * device.lanes for n in ((3, 4, 2) if device.registers > 16 else (2, 3))]
        widths = [n * SIDE * device.lanes for n in (2, 1)] if self._matrix else widths
        others = volume(band) // axis.size
        ranked = sorted(widths, key=lambda n: _busiest(axis.size, n, others, device.cores) * (1 + widths.index(n) / 12))
        return band, tuple(min(ranked[skip], x.size) if x is axis else 1 for x in band)

    def _rows(self, band: Band, count: int, unit: int) -> Tiles:
        """About `count` tiles, each a multiple of `unit`, in a number that the cores share evenly."""
        length, inner = volume(band), band[-1].size
        size = -(-length // (count * unit)) * unit
        if len(band) > 1:
            return tile(band, max(size, inner) if inner <= 2 * size else size)
        near = range(size, size + size // 2 + 1, max(1, size // (16 * unit)) * unit)
        return tile(band, min(near, key=lambda n: _busiest(length, n, 1, self._device.cores)))


def _is_tiled(fold: Reduction | Rebased) -> bool:
    """Whether a contraction is long enough for short tiles, and has enough results for the cores to share."""
    return isinstance(fold, Reduction) and volume(fold.axes) > volume(fold.band) > 2 * _FOLD_TILE


def _busiest(length: int, size: int, repeats: int, cores: int) -> int:
    """The positions that the busiest core gets, if ragged tiles take as long as whole ones."""
    return -(-repeats * -(-length // size) // cores) * min(size, length)
