"""Draws the random starting points and mutations of a form's choices on a GPU, for evolution.py.

They favour a grid over all results and short tiles along folds, and include a launch configuration.
"""

from dataclasses import replace
from math import prod
from random import Random

from satura.egraph.choices import Choices, Tiles, tile
from satura.egraph.forms import Form
from satura.ir.index import Var
from satura.ir.tiles.gpu.instructions import INSTRUCTIONS, WARPGROUP
from satura.ir.tiles.gpu.layouts import WARP
from satura.ir.tiles.gpu.memory import contiguous_axis, narrowest
from satura.ir.tiles.gpu.program import GpuProgram, LaunchConfig
from satura.ir.tiles.program import CpuProgram
from satura.ir.values.nodes import Band, Rebased, Reduction, Value, Write, volume, walk
from satura.search.modelled.moves import Moves
from satura.targets.device import Device

_SIDES = (16, 32, 32, 64, 64, 64, 128, 128, 128, 256)  # of a contraction's tile
_DEPTHS = (16, 32, 32, 64, 64, 128)  # of a tile along a contraction's fold
_SHARE_UNIT = 64  # positions of a depth, of which each share has a multiple
_WORK = (256, 1024, 2048, 4096, 8192, 32768)  # positions of a group with no contraction


def _can_split(fold: Value) -> bool:
    return isinstance(fold, Reduction) and not fold.fixed and volume(fold.band) >= 8 * _SHARE_UNIT


def share_of(band: Band, shares: int) -> Tiles:
    """The loop that splits a fold into at most so many shares."""
    return tile(band, -(-volume(band) // (shares * _SHARE_UNIT)) * _SHARE_UNIT)


class GpuMoves(Moves):
    sizes = tuple(2**power for power in range(21))
    folding = (0, 1, 1, 1, 1)

    def __init__(self, form: Form, device: Device, random: Random) -> None:
        super().__init__(form, device, random)
        assert device.gpu
        self.gpu = device.gpu
        stored = {narrowest(x) for fold in self.contractions for x in fold.x.operands}
        rows = (INSTRUCTIONS[name] for name in self.gpu.matrix)
        self.has_warpgroups = any(row.by_warpgroups and row.stored in stored for row in rows)
        # With lanes along a streamed axis, one product's results are laid out as the next one's left factor.
        self.streamed = list(dict.fromkeys(x.band for x in self.values if isinstance(x, Rebased)))
        self.bands = [*self.bands, *(band for band in self.streamed if band not in self.bands)]

    def plainest(self) -> Choices:
        return Choices(self.form, config=LaunchConfig())

    def seed(self) -> Choices:
        choices = super().seed()
        if self.random.random() < 0.12 and (deep := [x for x in self.contractions if _can_split(x)]):
            # Shares of the depth make more groups, so that a last wave leaves fewer multiprocessors idle.
            fold, shares = self.random.choice(deep), self.random.choice((2, 2, 3, 4, 6, 8))
            loop = share_of(fold.band, shares)
            choices = replace(choices, places={**choices.places, fold: 0}, loops={**choices.loops, fold: (loop,)})
        loops = dict(choices.loops)
        for value, own in choices.loops.items():
            # A contraction that is split along its fold needs a grid and short folds inside each share too.
            split = choices.places.get(value) == 0 if value else False
            if split and isinstance(value, Reduction) and own and own[0][0] == value.band:
                inner = [self._fold_loop(value.band)] * (value in self.contractions)
                loops[value] = (own[0], *self._outer_loops(value), *inner)
        usual = self.random.random() < 0.6
        lanes = {fold.band: self.usual_lanes(fold) for fold in self.contractions} if usual else choices.lanes
        config = self._launch_config()
        if usual and self.contractions:
            # If each row of a streamed fold stays within one warp, its maximum needs no barrier.
            threads = max(self._threads_for(loops[self._tiled_by(choices)]), WARPGROUP * config.warpgroups)
            config = replace(config, threads=threads, across=2 if self.streamed else config.across)
        return replace(choices, loops=loops, lanes=lanes, config=config)

    def _tiled_by(self, choices: Choices) -> Value | None:
        """The owner of the loops that tile the first contraction."""
        first = self.contractions[0]
        return first if choices.places.get(first) == 0 else None

    def _threads_for(self, loops: tuple[Tiles, ...]) -> int:
        """As many threads as leave each a useful share of a tile's results."""
        sizes = {axis: size for band, own in loops for axis, size in zip(band, own, strict=True)}
        results = prod(min(axis.size, sizes.get(axis, axis.size)) for axis in self.root_axes)
        threads = max(results // self.random.choice((32, 64, 64, 128)), 64)
        return min(1 << threads.bit_length() - 1, 256, self.gpu.group_threads)

    def usual_lanes(self, fold: Reduction | Rebased) -> Var:
        """The axis that a later contraction folds, or else the one along which the results are stored."""
        later = [x.band[-1] for x in self.contractions if x.band[-1] in fold.axes and fold in walk([x])]
        stored = [contiguous_axis(root.target, ()) for root in self.form.roots if isinstance(root, Write)]
        return next((axis for axis in (*later, *stored) if axis and axis in fold.axes), fold.band[-1])

    def neighbour(self, choices: Choices, program: CpuProgram | GpuProgram, pins: bool = False) -> Choices:
        if self.random.random() < 0.15:
            return self._rescale(choices)
        if self.random.random() < 0.25:
            assert choices.config
            names = (
                "threads",
                "threads",
                "across",
                "stages",
                "in_rows",
                *("warpgroups", "stages") * self.has_warpgroups,
            )
            name = self.random.choice(names if self.contractions else names[:1])
            choices = replace(choices, config=replace(choices.config, **{name: getattr(self._launch_config(), name)}))
            if self.random.random() < 0.6:
                return choices
        return super().neighbour(choices, program, pins)

    def _rescale(self, choices: Choices) -> Choices:
        """Double or halve the tile along one axis, and the threads with it, so that each thread keeps its share."""
        assert choices.config
        loops, factor = list(choices.loops.get(None, ())), self.random.choice((0.5, 2, 2))
        cut = [(at, n) for at, (_, sizes) in enumerate(loops) for n, size in enumerate(sizes) if size > 1]
        threads = int(choices.config.threads * factor)
        if not cut or not WARP <= threads <= self.gpu.group_threads:
            return choices
        at, n = self.random.choice(cut)
        band, sizes = loops[at]
        loops[at] = band, (*sizes[:n], int(sizes[n] * factor), *sizes[n + 1 :])
        return replace(self._with_loops(choices, None, loops), config=replace(choices.config, threads=threads))

    def _launch_config(self) -> LaunchConfig:
        random, gpu = self.random, self.gpu
        threads = min(random.choice((32, 64, 128, 128, 128, 256, 256, 256, 512)), gpu.group_threads)
        if not self.contractions:
            return LaunchConfig(threads)
        across = random.choice((2, 2, 2, 3, 4) if self.streamed else (2, 3, 3, 4, 4, 5))
        stages = random.choice((1, 2, 3, 3, 4)) if gpu.copies_async else 1
        in_rows = random.random() < 0.5
        if self.has_warpgroups and random.random() < 0.6:
            across, stages = random.choice((2, 2, 2, 3)), random.choice((2, 3, 4, 4, 5, 6))
            return LaunchConfig(random.choice((1, 2)) * WARPGROUP, across, stages, warpgroups=True, in_rows=in_rows)
        return LaunchConfig(threads, across, stages, in_rows=in_rows)

    def _size(self, length: int) -> int:
        return self.random.choice([size for size in self.sizes if length // 512 <= size < length] or [1])

    def _fold_loop(self, band: Band) -> Tiles:
        return self._tile(band, self.random.choice(_DEPTHS))

    def _tile(self, band: Band, positions: int) -> Tiles:
        """A tile of about `positions`: innermost axes first, or only the longest axis, or about equal along each."""
        longest, kind = max(reversed(band), key=lambda axis: axis.size), self.random.randrange(3)
        if len(band) == 1 or kind == 0:
            return tile(band, positions)
        if kind == 1:
            return band, tuple(min(axis.size, positions) if axis is longest else 1 for axis in band)
        sizes = dict.fromkeys(band, 1)
        while positions > 1 and (short := [axis for axis in band[-3:] if sizes[axis] < axis.size]):
            sizes[self.random.choice(short)] *= 2
            positions //= 2
        return band, tuple(min(size, axis.size) for axis, size in sizes.items())

    def _outer_loops(self, owner: Value | None) -> tuple[Tiles, ...]:
        random = self.random
        own = [band for band in self.bands if band[0] in (owner.axes if owner else self.root_axes)]
        folds = [x for x in (walk([owner]) if owner else self.values) if isinstance(x, Reduction | Rebased)]
        factors = [x for fold in folds if fold in self.contractions for x in fold.x.operands]
        # Where a fold is shared along a band, each tile of that band repeats the fold.
        tiled = [
            band for band in own if all(band[0] in x.axes for x in folds) or random.random() < (0.5 if factors else 0.1)
        ]
        if factors:
            batch = [band for band in tiled if all(band[0] in x.axes for x in factors)]
            sides = _SIDES if len(tiled) - len(batch) > 1 or len(folds) > 1 else (1, 2, 4, 8, 16, 32, 64, 128)
            others = (self._tile(band, random.choice(sides)) for band in tiled if band not in batch)
            return *(tile(band, 1) for band in batch), *others
        untiled = {axis for band in own if band not in tiled for axis in band}.union(*(x.band for x in folds))
        positions, loops = max(1, random.choice(_WORK) // volume(untiled)), []
        positions = max(positions, random.choice((1, 1, 8, 32)))
        for band in reversed(tiled):
            share = (
                positions if band is tiled[0] or random.random() < 0.5 else min(positions, random.choice((32, 64, 256)))
            )
            loops.append(self._tile(band, share))
            positions = max(1, positions // min(share, volume(band)))
        return tuple(reversed(loops))
