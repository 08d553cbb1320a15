"""Computes plausible choices for a GPU, and settles their few decisions one after another by the cost model.
`ModelledSearch` takes a region's first plan from these."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple

from satura.egraph.choices import Choices, Tiles, default_places, tile
from satura.ir.dag import postorder
from satura.ir.index import Var
from satura.ir.tiles.gpu.instructions import INSTRUCTIONS
from satura.ir.tiles.gpu.layouts import by_name
from satura.ir.tiles.gpu.memory import contiguous_axis, narrowest
from satura.ir.tiles.gpu.program import LaunchConfig
from satura.ir.tiles.gpu.warpgroups import ROWS
from satura.ir.values.nodes import Apply, Band, Load, Rebased, Reduction, Running, Value, Write, volume, walk
from satura.search.modelled.gpu_moves import GpuMoves, share_of
from satura.search.modelled.moves import has_few_results

Price = Callable[[Choices], float]
Owner = Value | None  # what a kernel stores, or None for the region's results


class Shape(NamedTuple):
    """A tile of a product's results, and the threads that suit it. `across` is as in `LaunchConfig`."""

    rows: int
    columns: int
    threads: int
    across: int
    warpgroups: bool = False


_BY_WARPGROUPS = [Shape(128, n, 256, 2, True) for n in (256, 192, 128, 96, 64)]
_BY_WARPGROUPS += [Shape(128, 128, 128, 2, True), *(Shape(64, n, 128, 2, True) for n in (128, 96, 64, 32, 16))]
_BY_WARPS = [Shape(128, 128, 256, 3), Shape(128, 64, 128, 2), Shape(64, 64, 128, 2), Shape(64, 64, 128, 3)]
_BY_WARPS += [Shape(64, 32, 128, 2), Shape(32, 64, 128, 4), Shape(32, 32, 128, 3), Shape(16, 32, 64, 3)]
_BY_THREADS = [Shape(128, 128, 256, 4), Shape(64, 128, 128, 4), Shape(64, 64, 128, 3), Shape(32, 64, 128, 4)]
_BY_THREADS += [Shape(32, 32, 128, 3), Shape(16, 32, 128, 3), Shape(16, 16, 128, 2), Shape(4, 128, 128, 5)]
_ALONG_FOLDS = [Shape(16, 8, 256, 5), Shape(8, 8, 128, 5), Shape(4, 4, 128, 5), Shape(8, 8, 256, 5)]
_TRIED = 4  # shapes of each table, which are the best by a rough measure
_EDGE = 40  # results that take as long as the loads for one position along a tile's edge
_SHORT_FOLD = 256  # A product that feeds a fold in its kernel takes such a depth at once.
_RUN = 16  # elements
_LARGE, _MOST_SHARES = 4096, 16  # results of a tile that is worth a split of the depth, and its shares
_HOPELESS = 2.5  # A start that is this many times slower than the best program so far is given up.


class Sizes(NamedTuple):
    """The tiles of one kernel."""

    rows: int = 64
    columns: int = 64
    depth: int = 64  # along folds and streams, or 0 for no loop
    shares: int = 1  # into which its longest fold is split
    work: int = 4096  # positions of a group, if it has no product
    repeats: bool = True  # whether it also tiles the bands that some of its folds lack
    turned: bool = False  # whether its last two loops are swapped. With no product, whether its tiles are square.


@dataclass(frozen=True)
class Outline:
    cuts: tuple[Value, ...] = ()  # the values that get kernels of their own
    lanes: int = 0
    config: LaunchConfig = field(default_factory=LaunchConfig)
    usual: Sizes = Sizes()  # noqa: RUF009
    own: tuple[tuple[Owner, Sizes], ...] = ()

    def sizes(self, owner: Owner) -> Sizes:
        return dict(self.own).get(owner, self.usual)

    def resized(self, owner: Owner, **changes: int) -> "Outline":
        return replace(self, own=tuple((dict(self.own) | {owner: self.sizes(owner)._replace(**changes)}).items()))  # type: ignore[arg-type]


class GpuTiles:
    def __init__(self, moves: GpuMoves, price: Price) -> None:
        self._moves, self._price, self._prices = moves, price, dict[Outline, float]()
        self._all_products = list(filter(_reuses, moves.contractions))
        in_a_call = (x for x in self._all_products if not x.fixed)  # The others run once, when weights are bound.
        self._largest = max(in_a_call, key=lambda fold: volume(fold.x.axes), default=None)
        factors = (x for fold in self._all_products for x in fold.x.operands)
        self._packed = [x for x in factors if isinstance(x, Load) and x.frozen and x.axes and _is_scattered(x)]
        usual = self._largest and moves.usual_lanes(self._largest)
        # Attention's products have to agree on their lanes, and so keep them.
        others = moves.lane_axes(self._largest) if self._largest and len(moves.streamed) == 0 else []
        self._favourites: list[Var | None] = [None, *dict.fromkeys(x for x in others if x is not usual)][:4]

    def settle(self, rival: float) -> float:
        """Price the likely programs, and give the seconds of the best. `rival` are those of another form's."""
        starts = [self._best(self._shaped(Outline(cuts), _TRIED)) for cuts in dict.fromkeys([self._boundaries(0), ()])]
        for lanes in range(1, len(self._favourites)):
            at = starts.index(self._best(starts))
            other = Outline(self._boundaries(lanes) if starts[at].cuts else (), lanes)
            starts[at] = self._best([starts[at], *self._shaped(other, _TRIED - 1)])
        best = rival
        for start in sorted(starts, key=self._seconds):
            if self._seconds(start) <= _HOPELESS * (rival if start.cuts else best):
                best = min(best, self._seconds(self._improved(start)))
        return best

    def _seconds(self, outline: Outline) -> float:
        if outline not in self._prices:
            self._prices[outline] = self._price(self._choices(outline))
        return self._prices[outline]

    def _best(self, outlines: Iterable[Outline]) -> Outline:
        return min(outlines, key=self._seconds)

    def _improved(self, best: Outline) -> Outline:
        def vary(owner: Owner, name: str, *values: int) -> Outline:
            return self._best([best, *(best.resized(owner, **{name: x}) for x in values)])

        for stored in (x for x in best.cuts if x in self._all_products):
            best = vary(stored, "shares", *self._share_counts(stored, best))
        for cut in (boundaries := self._boundaries(best.lanes)):
            flipped = tuple(x for x in boundaries if (x in best.cuts) != (x is cut))
            best = self._best([best, replace(best, cuts=flipped)])
        for owner in (*best.cuts, None):
            if not self._products(owner, best):
                best = vary(owner, "work", 1024, 16384)
                best = vary(owner, "turned", True)
                best = vary(owner, "shares", *self._share_counts(owner, best))
                continue
            best = vary(owner, "repeats", False)
            best = vary(owner, "shares", *self._share_counts(owner, best))
            if best.cuts or best.sizes(owner).shares > 1:
                config = best.config
                alike = [x for x in self._shapes(owner, best, 2 * _TRIED) if x[2:4] == (config.threads, config.across)]
                best = self._best([best, *(best.resized(owner, rows=x.rows, columns=x.columns) for x in alike)])
            best = vary(owner, "depth", 32, 64, 128, 256, 0)
            best = vary(owner, "turned", True)
        if self._largest and self._moves.gpu.copies_async:
            best = self._best(
                replace(best, config=replace(best.config, stages=x)) for x in (best.config.stages, 2, 3, 4, 6)
            )
        return self._best(
            [best, replace(best, config=replace(best.config, in_rows=bool(self._largest) and not best.config.in_rows))]
        )

    def _shaped(self, outline: Outline, count: int) -> Iterator[Outline]:
        gpu = self._moves.gpu
        if not self._largest:
            yield from (replace(outline, config=LaunchConfig(min(x, gpu.group_threads))) for x in (128, 256))
            return
        owner = next(x for x in (*outline.cuts, None) if self._largest in self._products(x, outline))
        itemsize = max(narrowest(x).itemsize for x in self._largest.x.operands)
        for shape in self._shapes(owner, outline, count):
            stages = (4 if shape.warpgroups and not self._moves.streamed else 3) if gpu.copies_async else 1
            config = LaunchConfig(min(shape.threads, gpu.group_threads), shape.across, stages, True, shape.warpgroups)
            config = replace(config, in_rows=shape in _BY_WARPGROUPS + _BY_WARPS)
            room = gpu.group_shared // (stages * (shape.rows + shape.columns + 16) * itemsize)
            depth = max(8, min(128 // itemsize, 1 << max(room, 1).bit_length() - 1))
            sizes = Sizes(shape.rows, shape.columns, 0 if shape in _ALONG_FOLDS else depth)
            yield replace(outline, config=config, usual=sizes)
        # Large tiles that are too few for the device may win once the depth is split.
        shares = min(
            self._moves.device.cores * _LARGE // volume(self._largest.axes), volume(self._largest.band) // _SHORT_FOLD
        )
        if shares > 1 and not self._moves.streamed and outline.sizes(owner).shares == 1:
            for each in self._shaped(outline.resized(owner, shares=min(shares, _MOST_SHARES)), 2):
                rough = replace(each, own=())
                yield rough.resized(owner, shares=next(iter(self._share_counts(owner, rough)), 1))

    def _shapes(self, owner: Owner, outline: Outline, count: int) -> list[Shape]:
        """Those that suit the device and a kernel's sizes."""
        moves, fold = self._moves, self._products(owner, outline)[-1]
        batch, rows, columns = self._bands(owner, outline)
        stored = {narrowest(x) for x in fold.x.operands}
        if self._lanes(outline.lanes)[fold.band] in fold.band and not moves.streamed:
            tables = [_ALONG_FOLDS]
        elif any(INSTRUCTIONS[x].stored in stored or INSTRUCTIONS[x].type[-3:] == "f32" for x in moves.gpu.matrix):
            is_tall = any(axis.size > ROWS // 4 and _waste(axis, ROWS) < 4 / len(x) for x in rows[:1] for axis in x)
            tables = [_BY_WARPGROUPS] * (moves.has_warpgroups and is_tall) + [_BY_WARPS]
        else:
            tables = [_BY_THREADS]
        height, width = (volume(x[0]) if x else 1 for x in (rows, columns))
        copies = prod(map(volume, (*batch, *rows[1:]))) * outline.sizes(owner).shares

        def roughly(shape: Shape) -> float:
            groups = copies * -(-height // shape.rows) * -(-width // shape.columns)
            across = shape.columns if columns else 64
            each = shape.rows * across + _EDGE * (shape.rows + across)
            return -(-groups // moves.device.cores) * each + (0 if columns else abs(shape.columns - 64))

        return [x for at, table in enumerate(tables) for x in sorted(table, key=roughly)[: count // (1 + at)]]

    def _share_counts(self, owner: Owner, outline: Outline) -> list[int]:
        """Splitting a fold pays only where the groups are too few."""
        if not (fold := self._longest_fold(owner, outline)):
            return []
        sizes = {axis: n for band, own in self._grid(owner, outline) for axis, n in zip(band, own, strict=True)}
        lacking = self._moves.device.cores / prod(-(-axis.size // n) for axis, n in sizes.items())
        counts = dict.fromkeys(min(int(lacking * x), volume(fold.band) // 128) for x in (1, 2, 4))
        return [x for x in counts if x > 1]

    def _lanes(self, number: int) -> dict[Band, Var]:
        moves, favourite = self._moves, self._favourites[number]
        return {
            x.band: favourite if favourite and favourite in moves.lane_axes(x) else moves.usual_lanes(x)
            for x in self._all_products
        }

    def _boundaries(self, lanes: int) -> tuple[Value, ...]:
        moves = self._moves
        defaults = default_places(moves.form, frozenset(self._lanes(lanes).items()), True)
        found = moves.kernel_boundaries(defaults, self._all_products)
        found += [
            x for fold in self._all_products for x in fold.x.operands if x in self._all_products and x not in found
        ]
        streamed = {axis for band in moves.streamed for axis in band}
        return tuple(x for x in found if not (x.fixed or isinstance(x, Load)) and streamed.isdisjoint(x.axes))

    def _inside(self, owner: Owner, outline: Outline) -> list[Value]:
        """What a kernel computes and reads."""
        roots = [owner] if owner else list(self._moves.form.roots)
        values = postorder(roots, lambda x: x.operands if x is owner or x not in outline.cuts else ())
        return [x for x in values if x is owner or x not in outline.cuts]

    def _products(self, owner: Owner, outline: Outline) -> list[Reduction | Rebased]:
        inside = self._inside(owner, outline)
        return [x for x in self._all_products if x in inside and not x.fixed]

    def _folds(self, owner: Owner, outline: Outline) -> list[Reduction | Rebased]:
        return [x for x in self._inside(owner, outline) if isinstance(x, Reduction | Rebased) and not x.fixed]

    def _longest_fold(self, owner: Owner, outline: Outline) -> Reduction | Running | None:
        inside = self._inside(owner, outline)
        states = [x for x in inside if isinstance(x, Running) and has_few_results(x)]
        sums = [] if self._moves.streamed else [x for x in inside if isinstance(x, Reduction) and not x.fixed]
        return states[0] if states else max(sums, key=lambda x: volume(x.x.axes), default=None)

    def _bands(self, owner: Owner, outline: Outline) -> tuple[list[Band], list[Band], list[Band]]:
        """Of a kernel with products: the bands that no factor is shared along, its rows, and its columns if any."""
        moves, products = self._moves, self._products(owner, outline)
        own = [band for band in moves.bands if band[0] in (owner.axes if owner else moves.root_axes)]
        batch = [band for band in own if all(band[0] in x.axes for fold in products for x in _factors(fold))]
        others = sorted((x for x in own if x not in batch and x not in moves.scanned), key=volume, reverse=True)
        lanes = self._lanes(outline.lanes)[products[-1].band]
        columns = [band for band in others if lanes in band] or others[1:2] * (lanes in products[-1].band)
        return batch, [band for band in others if band not in columns], columns

    def _grid(self, owner: Owner, outline: Outline) -> tuple[Tiles, ...]:
        sizes, folds = outline.sizes(owner), self._folds(owner, outline)
        if not self._products(owner, outline):
            return self._plain_grid(owner, outline)
        batch, rows, columns = self._bands(owner, outline)
        loops = [*(tile(x, 1) for x in rows[1:]), *(_padded(x, sizes.rows, None) for x in rows[:1])]
        lanes = self._lanes(outline.lanes)[self._products(owner, outline)[-1].band]
        loops += [_padded(x, sizes.columns, lanes if lanes in x else None) for x in columns]
        if not sizes.repeats or self._moves.streamed:
            loops = [loop for loop in loops if all(loop[0][0] in x.axes for x in folds)]
        loops = sorted([*(tile(band, 1) for band in batch), *loops], key=lambda loop: self._moves.bands.index(loop[0]))
        return (*loops[:-2], *loops[:-3:-1]) if sizes.turned else tuple(loops)  # Deep nests exist only in sorted order.

    def _plain_grid(self, owner: Owner, outline: Outline) -> tuple[Tiles, ...]:
        moves, sizes, folds = self._moves, outline.sizes(owner), self._folds(owner, outline)
        own = [band for band in moves.bands if band[0] in (owner.axes if owner else moves.root_axes)]
        tiled = [band for band in own if band not in moves.scanned and all(band[0] in x.axes for x in folds)]
        whole = {axis for band in own if band not in tiled for axis in band}.union(*(x.band for x in folds))
        tensors = [x.target if isinstance(x, Write) else x for x in self._inside(owner, outline)]
        dense = {contiguous_axis(x, ()) for x in tensors if isinstance(x, Load) and volume(x.axes) > sizes.work}
        if sizes.turned:  # Each axis along which a tensor is dense gets a run that fills its sectors.
            side = 32 if folds or sizes.work < 4096 else 64
            return tuple((band, tuple(min(x.size, side) if x in dense else 1 for x in band)) for band in tiled)
        positions, loops = max(1, sizes.work // volume(whole)), []
        for band in sorted(tiled, key=lambda band: (dense.isdisjoint(band), -tiled.index(band))):
            own_sizes = zip(band, tile(band, positions)[1], strict=True)  # Threads divide a power of two evenly.
            loops.append((band, tuple(n if n == axis.size else 1 << n.bit_length() - 1 for axis, n in own_sizes)))
            positions = max(1, positions // volume(band))
        return tuple(sorted(loops, key=lambda loop: own.index(loop[0])))

    def _choices(self, outline: Outline) -> Choices:
        moves, places = self._moves, dict.fromkeys((*outline.cuts, *self._packed), 0)
        loops: dict[Owner, tuple[Tiles, ...]] = {}
        for owner in (*outline.cuts, None):
            sizes, inside = outline.sizes(owner), self._inside(owner, outline)
            loops[owner] = grid = self._grid(owner, outline)
            folds, products = self._folds(owner, outline), self._products(owner, outline)
            for x in products if sizes.depth else ():
                feeds_a_fold = any(x in walk([other.x]) for other in folds)
                if isinstance(x, Reduction) and volume(x.band) > (_SHORT_FOLD if feeds_a_fold else sizes.depth):
                    loops[x] = (*loops.get(x, ()), _deep(x.band, sizes.depth))
            for state in (x for x in inside if isinstance(x, Running)):
                loops[state] = (tile(state.band, (sizes.depth or 256) if products else sizes.work),)
            if sizes.shares > 1 and (fold := self._longest_fold(owner, outline)):
                own = [loop for loop in grid if loop[0][0] in fold.axes]
                loops[fold] = (
                    share_of(fold.band, sizes.shares),
                    *own,
                    *loops.get(fold, ())[len(grid) * (fold is owner) :],
                )
                if isinstance(fold, Reduction):
                    places[fold] = 0
                if fold is not owner:  # What is left of this kernel only adds up the shares.
                    loops[owner] = self._plain_grid(
                        owner, replace(outline, cuts=(*outline.cuts, fold)).resized(owner, work=1024, turned=False)
                    )
        return Choices(moves.form, loops, places, self._lanes(outline.lanes), config=outline.config)


def _factors(fold: Reduction | Rebased) -> list[Value]:
    """A contraction's operands, or where both have all of its axes, as differences do, what they are made from."""
    if any(x.axes != fold.x.axes for x in fold.x.operands):
        return list(fold.x.operands)
    below = postorder([fold.x], lambda x: x.operands if isinstance(x, Apply) and x.axes == fold.x.axes else ())
    return [x for x in below if fold.band[0] in x.axes and not (isinstance(x, Apply) and x.axes == fold.x.axes)]


def _reuses(fold: Reduction | Rebased) -> bool:
    """Whether a contraction is a product of matrices or vectors, and no mere sum of squares."""
    whole = [x.axes == fold.x.axes for x in (*fold.x.operands, *_factors(fold))]
    return not all(whole[:2]) or not any(whole[2:])


def _is_scattered(weight: Load) -> bool:
    """Whether a copy with its last axis innermost would make runs of a weight long enough for vectors."""
    dense = contiguous_axis(weight, ())
    return (dense is None or dense.size < _RUN) and by_name(weight.axes)[-1].size >= _RUN


def _waste(axis: Var, unit: int) -> float:
    """How many times longer an axis gets as a multiple of `unit`."""
    return -(-axis.size // unit) * unit / axis.size


def _padded(band: Band, positions: int, lead: Var | None) -> Tiles:
    """A tile that takes first the axis along which instructions run, and then the innermost ones. Each counts as long
    as the next power of two."""
    lead = lead or min(reversed(band), key=lambda axis: round(_waste(axis, 16) * 3))
    sizes = {}
    for axis in (lead, *(x for x in reversed(band) if x is not lead)):
        sizes[axis] = max(1, min(axis.size, positions))
        positions //= 1 << (axis.size - 1).bit_length()
    return band, tuple(sizes[axis] for axis in band)


def _deep(band: Sequence[Var], positions: int) -> Tiles:
    """A tile of a fold. Matrix instructions run along a single axis, so it is the innermost that is long enough."""
    band = tuple(band)
    if (long := next((axis for axis in reversed(band) if axis.size >= _RUN), None)) in (None, band[-1]):
        return tile(band, positions)
    return band, tuple(min(axis.size, positions) if axis is long else 1 for axis in band)
